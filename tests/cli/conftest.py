"""Fixtures that run command lines in the test process, and small inputs for them."""

from dataclasses import dataclass

import pytest
from helpers.command_files import make_fence_field, make_glass_photos, quantize_to_uint8, save_photos, save_views

from seethru._cli.batch import runner
from seethru._cli.batch.scenes import run_scene
from seethru._cli.main import run_command_line


@dataclass
class CommandRunner:
    """Runs command lines in this process."""

    capsys: pytest.CaptureFixture

    def __call__(self, *arguments, status=0):
        """Assert that the command exits with `status`, and return its captured stdout and stderr."""
        actual_status = run_command_line([str(argument) for argument in arguments])
        captured = self.capsys.readouterr()
        assert actual_status == status, captured.out + captured.err
        return captured

    def expect_error(self, *arguments, output, status=1):
        """Assert that the command prints one error line and creates no file beside `output`. Return that line."""
        initial_paths = set(output.parent.rglob("*"))
        captured = self(*arguments, "-o", output, status=status)
        lines = [line for line in captured.err.splitlines() if not _is_progress_line(line)]
        assert (captured.out, len(lines)) == ("", 1), captured
        assert set(output.parent.rglob("*")) == initial_paths
        return lines[0]


def _is_progress_line(line):
    return "compiling" in line or "% " in line[: len("seethru: 100% ")]


@pytest.fixture
def command(capsys):
    return CommandRunner(capsys)


@pytest.fixture
def in_process_executor(monkeypatch):
    """Run scenes in the test process, to avoid starting workers where only the scheduling is tested."""
    monkeypatch.setattr(runner, "run_scenes_locally", lambda scenes, _: (run_scene(scene) for scene in scenes))


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def photo_paths(tmp_path):
    return save_photos(tmp_path / "photos", make_glass_photos().photos)


@pytest.fixture
def view_directory(tmp_path):
    return save_views(tmp_path / "views", quantize_to_uint8(make_fence_field().field.views))
