"""`seethru batch` with local workers: scheduling, resuming and the summary."""

import csv
import os
import signal
import subprocess
import sys
from dataclasses import replace

import pytest
from helpers.command_files import (
    list_file_names,
    make_fence_field,
    make_glass_photos,
    quantize_to_uint8,
    read_report,
    save_photos,
    save_views,
    wait_until,
)

from seethru import Gallery, write_light_field
from seethru._cli.batch.discovery import find_scenes
from seethru._cli.batch.executors import run_scenes_locally
from seethru._cli.batch.scenes import load_completed_result
from seethru._cli.commands.reveal import RevealOptions
from seethru._cli.commands.separate import SeparateOptions
from seethru._cli.options import ImageOutputOptions, LightFieldOptions
from seethru._cli.results import open_result_directory
from seethru._core.diagnostics import Diagnostic, DiagnosticCode
from seethru.simulation import PAPER_ARRAY, Plane, pick_up, subject, tree


@pytest.fixture
def scene_directory(tmp_path):
    for name in ("a", "b"):
        save_photos(tmp_path / "scenes" / name, make_glass_photos().photos)
    return tmp_path / "scenes"


def read_summary_rows(output_directory):
    with (output_directory / "summary.csv").open(encoding="utf-8", newline="") as file:
        return {row["scene"]: row for row in csv.DictReader(file)}


def read_statuses(output_directory):
    return {name: row["status"] for name, row in read_summary_rows(output_directory).items()}


def test_workers_match_the_single_command_and_survive_a_bad_scene(command, scene_directory, output_directory, tmp_path):
    (scene_directory / "=bad.png").write_text("not a picture")
    (scene_directory / "Thumbs.db").touch()
    captured = command(
        "batch", "separate", scene_directory, "-o", output_directory, "--workers", 2, "--tone", "srgb", status=1
    )
    assert read_statuses(output_directory) == {"'=bad": "failed", "a": "done", "b": "done"}
    assert list_file_names(output_directory) == {"a", "b", "summary.csv"}
    assert "2 done, 0 skipped as already finished, 1 failed" in captured.out
    assert "=bad.png" in captured.err
    assert read_summary_rows(output_directory)["a"]["layers"] == "2"
    single_output = command("separate", scene_directory / "a", "-o", tmp_path / "single", "--tone", "srgb")
    assert read_summary_rows(output_directory)["a"]["message"] in single_output.out
    assert (output_directory / "a" / "layer-1.png").read_bytes() == (tmp_path / "single" / "layer-1.png").read_bytes()


class CrashOnUnpickle:
    """Exits the process that unpickles it, as a crash in a decoder would."""

    def __reduce__(self):
        return os._exit, (1,)


def test_summary_spells_suggested_options_as_flags(scene_directory, output_directory):
    scene, _ = find_scenes("separate", scene_directory, ImageOutputOptions(output_directory), SeparateOptions()).scenes
    diagnostics = [
        Diagnostic(DiagnosticCode.LAYER_ORDER_AMBIGUOUS, suggested_option=("scene", 2)),
        Diagnostic(DiagnosticCode.NO_FRAME_FOUND, suggested_option=("flatten", ...)),
    ]
    with open_result_directory(scene.output, [], job="separate") as writer:
        writer.write_report({"verdict": "", "diagnostics": [diagnostic.to_json() for diagnostic in diagnostics]})
    message = load_completed_result(scene, "done").message
    assert "--scene 2" in message
    assert "--flatten-corners" in message


def test_worker_modules_load_no_numerical_library():
    script = "import sys, seethru._cli.batch.executors; assert 'numpy' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_worker_crash_fails_only_its_scene(scene_directory, output_directory):
    first, second = find_scenes(
        "separate", scene_directory, ImageOutputOptions(output_directory), SeparateOptions()
    ).scenes
    results = run_scenes_locally([replace(first, options=CrashOnUnpickle()), second], 1)
    assert [(result.scene, result.status) for result in results] == [("b", "done"), ("a", "failed")]


@pytest.mark.skipif(os.name != "posix", reason="needs process groups")
@pytest.mark.parametrize("signal_name", ["SIGKILL", "SIGINT"])
@pytest.mark.slow
def test_interrupted_batch_resumes(command, scene_directory, output_directory, in_process_executor, signal_name):
    for number in range(20):
        save_photos(scene_directory / f"c{number}", make_glass_photos().photos)
    arguments = ["batch", "separate", str(scene_directory), "-o", str(output_directory), "--workers", "1"]
    with subprocess.Popen(
        [sys.executable, "-m", "seethru", *arguments], stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as batch:
        wait_until(lambda: (output_directory / "a").exists() or batch.poll() is not None)
        (os.kill if signal_name == "SIGKILL" else os.killpg)(batch.pid, getattr(signal, signal_name))
        assert "Traceback" not in batch.stderr.read()  # returns only after the worker has exited too
    report_inodes = {
        directory.name: (directory / "report.json").stat().st_ino for directory in output_directory.glob("[a-c]*")
    }
    assert 0 < len(report_inodes) < 22
    command(*arguments)
    assert read_statuses(output_directory) == {
        name: "skipped" if name in report_inodes else "done" for name in list_file_names(scene_directory)
    }
    assert list_file_names(output_directory) == list_file_names(scene_directory) | {"summary.csv"}
    assert all(
        (output_directory / name / "report.json").stat().st_ino == inode for name, inode in report_inodes.items()
    )


@pytest.mark.parametrize("change", ["input", "option", "result"])
def test_outdated_result_is_replaced_only_with_update_or_force(
    command, scene_directory, output_directory, in_process_executor, change
):
    arguments = ["batch", "separate", scene_directory, "-o", output_directory]
    command(*arguments)
    if change == "input":
        save_photos(scene_directory / "a", make_glass_photos().photos[::-1])
    elif change == "option":
        arguments.append("--no-denoise")
    else:
        (output_directory / "a" / "layer-2.png").unlink()
    previous_report = read_report(output_directory / "a")
    assert "--update" in command(*arguments, status=1).err
    assert read_report(output_directory / "a") == previous_report
    command(*arguments, "--update")
    assert read_statuses(output_directory) == {"a": "done", "b": "done" if change == "option" else "skipped"}
    command(*arguments)
    assert read_statuses(output_directory) == {"a": "skipped", "b": "skipped"}
    command(*arguments, "--force")
    assert read_statuses(output_directory) == {"a": "done", "b": "done"}


def test_update_keeps_files_that_no_report_lists(command, scene_directory, output_directory, in_process_executor):
    (output_directory / "a").mkdir(parents=True)
    (output_directory / "a" / "layer-1.png").write_text("the user's")
    command("batch", "separate", scene_directory, "-o", output_directory, "--update", status=1)
    assert read_statuses(output_directory) == {"a": "failed", "b": "done"}
    assert (output_directory / "a" / "layer-1.png").read_text() == "the user's"


def test_batch_reveal_applies_its_options(command, tmp_path, output_directory, in_process_executor):
    save_views(tmp_path / "scenes" / "yard", quantize_to_uint8(make_fence_field().field.views), "{number}.png")
    command("batch", "reveal", tmp_path / "scenes", "-o", output_directory, "--grid", "5x5", "--format", "tiff")
    assert (output_directory / "yard" / "revealed.tif").exists()
    assert float(read_summary_rows(output_directory)["yard"]["hidden_share"]) == pytest.approx(
        make_fence_field().occluder.mean(), abs=0.1
    )


@pytest.mark.slow
def test_batch_recognize_writes_names_to_the_summary(command, tmp_path, output_directory, in_process_executor):
    labels_by_image = {"face": "astronaut", "cat face": "=cat", "profile": "cameraman"}
    Gallery.train(
        {name: [subject(image_name)] for image_name, name in labels_by_image.items()}, z_mm=45, array=PAPER_ARRAY
    ).save(tmp_path / "known.gallery")
    write_light_field(pick_up([Plane(subject("face"), 45), tree(1)]), tmp_path / "scenes" / "file.png")
    write_light_field(pick_up([Plane(subject("cat face"), 45), tree(2)]), tmp_path / "scenes" / "folder" / "shot.png")
    command("batch", "recognize", tmp_path / "scenes", "-o", output_directory, "--gallery", tmp_path / "known.gallery")
    assert {scene: row["name"] for scene, row in read_summary_rows(output_directory).items()} == {
        "file": "astronaut",
        "folder": "'=cat",
    }


def test_output_directory_names_are_unique(scene_directory):
    for name in ("a.tif", "c.mp4", "d.tif", "D.png", "summary.csv.tif", "rig.json", ".DS_Store"):
        (scene_directory / name).touch()
    (scene_directory / "results").mkdir()
    options = RevealOptions(field=LightFieldOptions(rig=scene_directory / "rig.json"))
    scenes = find_scenes("reveal", scene_directory, ImageOutputOptions(scene_directory / "results"), options).scenes
    assert [scene.name for scene in scenes] == ["a", "a.tif", "b", "c", "D.png", "d.tif", "summary.csv.scene"]


def test_invalid_batch_reports_the_cause(command, scene_directory, output_directory, tmp_path):
    (tmp_path / "empty").mkdir()
    assert "no scenes" in command.expect_error("batch", "separate", tmp_path / "empty", output=output_directory)
    assert "absent" in command.expect_error("batch", "separate", tmp_path / "absent", output=output_directory)
    assert "absent" in command.expect_error(
        "batch", "recognize", scene_directory, "--gallery", tmp_path / "absent", output=output_directory
    )
    assert "workers" in command.expect_error(
        "batch", "separate", scene_directory, "--workers", 0, output=output_directory
    )
    assert "elsewhere" in command.expect_error("batch", "separate", scene_directory, output=scene_directory)
    assert "directory" in command.expect_error("batch", "clear", scene_directory, output=tmp_path / "clean.mp4")
