"""Behavior that every command shares: help, errors, logging, progress and atomic output."""

import errno
import io
import logging
import os
import re
import subprocess
import sys
from pathlib import Path

import numba
import pytest
from helpers.command_files import list_file_names, read_report, wait_until

import seethru
from seethru._api.result_files import ResultWriter
from seethru._cli import terminal
from seethru._cli.options import ImageOutputOptions
from seethru._cli.results import open_result_directory
from seethru._cli.terminal import (
    format_error_message,
    format_flag,
    open_progress_display,
    print_log_records,
    print_result,
    report_jit_compilation,
)

COMMANDS = sorted(file.stem for file in (Path(seethru.__file__).parent / "_cli" / "commands").glob("[a-z]*.py"))


def test_help_of_every_command_loads_no_numpy():
    script = (
        "import sys; from seethru._cli.main import run_command_line as run\n"
        f"assert not any([run(['--help']), *(run([name, '--help']) for name in {COMMANDS})])\n"
        "assert 'numpy' not in sys.modules"
    )
    help_text = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert all(f"Usage: seethru {name}" in help_text for name in COMMANDS)
    assert help_text.count("--verbose") >= len(COMMANDS)


def test_python_m_seethru_runs_the_command():
    process = subprocess.run([sys.executable, "-m", "seethru", "--version"], capture_output=True, text=True, check=True)
    assert process.stdout.strip() == seethru.__version__


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        ("sepparate a", "separate"),
        ("separate a --layers two", "--layers"),
        ("separate a --capture sweep", "moving"),
        ("reveal a --grid 5", "5x11"),
        ("reveal a --grid 0x3", "5x11"),
        ("refocus a --disparity 1,5", "1.5"),
        ("refocus a --disparity 0:1:0.1", "counts the planes"),
        ("refocus a --disparity 0:1:nan", "counts the planes"),
        ("refocus a --disparity 0:1:2:3", "FIRST:LAST"),
        ("refocus a --intrinsics a,b", "numbers"),
    ],
)
def test_invalid_option_prints_one_line_and_exits_with_status_2(command, output_directory, arguments, expected_text):
    assert expected_text in command.expect_error(*arguments.split(), output=output_directory, status=2)


def test_file_name_in_an_error_is_complete_and_escaped(command, output_directory, photo_paths):
    name = "[bold]a long name " * 9 + "\x1b[2J.png"
    line = command.expect_error("separate", photo_paths[0], output_directory.parent / name, output=output_directory)
    assert name.replace("\x1b", r"\x1b") in line


def test_library_keywords_are_printed_as_flags(command, view_directory, output_directory):
    assert "--cut-mm needs" in command.expect_error("reveal", view_directory, "--cut-mm", 4, output=output_directory)
    assert format_error_message(seethru.InputError("z_mm=4 in a/z_mm z_mm.png")) == "--z-mm 4 in a/z_mm z_mm.png"


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("scene", 2, "--scene 2"),
        ("capture", "fixed", "--capture fixed"),
        ("force", True, "--force"),
        ("denoise", False, "--no-denoise"),
        ("cut_disparity", ..., "--cut-disparity"),
        ("geometry", ..., "--rig"),
        ("flatten", ..., "--flatten-corners"),
        ("flatten", True, "--flatten"),
    ],
)
def test_suggested_option_is_formatted_as_a_flag(name, value, expected):
    assert format_flag(name, value) == expected
    assert format_error_message(seethru.InputError("cause", **{name: value})) == f"cause ({expected})"


@pytest.mark.parametrize(
    ("arguments", "is_verbose"),
    [("gallery list a --verbose", True), ("--verbose gallery list a", True), ("gallery list -- --verbose", False)],
)
def test_verbose_prints_log_records_while_native_output_is_captured(arguments, is_verbose):
    script = (
        "import logging, os; from seethru._cli import main; from seethru._cli.commands import gallery\n"
        "def list_gallery(_):\n"
        "    os.write(2, b'native text'); logging.getLogger('seethru.engine').info('stage record'); return []\n"
        "gallery.format_gallery_listing = list_gallery; main.main()"
    )
    process = subprocess.run(
        [sys.executable, "-c", script, *arguments.split()], capture_output=True, text=True, check=True
    )
    expected = ["seethru: stage record"] * is_verbose + ["seethru: a library reported: native text"]
    assert (process.stdout, process.stderr.splitlines()) == ("", expected)


def test_verbose_reaches_worker_processes_and_ends_with_the_command():
    script = (
        "import logging; from seethru._cli.execution import initialize_worker_process\n"
        "initialize_worker_process(); logging.getLogger('seethru.engine').info('stage record')"
    )
    with print_log_records():
        assert subprocess.run([sys.executable, "-c", script], capture_output=True).stderr.count(b"stage record") == 1
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stderr == b""
    assert not logging.getLogger("seethru").isEnabledFor(logging.INFO)


def test_verbose_progress_and_log_records_are_on_separate_lines(monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(terminal, "_PROGRESS_DELAY_SECONDS", 0)
    with print_log_records(), open_progress_display() as progress:
        progress("reading", 0.5)
        wait_until(lambda: "reading" in stream.getvalue())
        logging.getLogger("seethru.engine").info("stage record")
    assert stream.getvalue().splitlines()[-2:] == ["seethru:  50% reading", "seethru: stage record"]


def test_unexpected_exception_prints_one_line():
    script = "from seethru._cli import main; main.run_command_line = lambda _: 1 / 0; main.main()"
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (process.returncode, len(process.stderr.splitlines())) == (1, 1)
    assert "ZeroDivisionError" in process.stderr


def test_unencodable_characters_are_escaped(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", newline=""))
    print_result("窓\udcff")
    sys.stdout.flush()
    assert sys.stdout.buffer.getvalue() == b"\\u7a93\\udcff\n"


@pytest.mark.parametrize("job", ["separate", "reveal", "disparity"])
def test_existing_output_directory_is_rejected_before_reading_input(command, output_directory, job):
    output_directory.mkdir()
    (output_directory / "report.json").write_text("{}")
    assert "--force" in command.expect_error(job, "absent", output=output_directory)


@pytest.mark.parametrize("arguments", ["refocus absent --disparity 1", "convert absent"])
def test_existing_output_file_is_rejected_before_reading_input(command, tmp_path, arguments):
    (tmp_path / "out.png").touch()
    assert "--force" in command.expect_error(*arguments.split(), output=tmp_path / "out.png")


def test_force_replaces_only_earlier_results(command, output_directory, photo_paths):
    command("separate", *photo_paths, "-o", output_directory, "--format", "jpeg")
    user_files = {"layer-1.tif", "layer-7.png", "mixing.csv", "notes.txt"}
    for name in user_files:
        (output_directory / name).write_text("the user's")
    command("separate", *photo_paths, "-o", output_directory, "--force")
    assert (
        list_file_names(output_directory)
        == {"layer-1.png", "layer-2.png", "mixing.json", "summary.png", "report.json"} | user_files
    )


def test_input_file_is_never_replaced(command, output_directory, photo_paths):
    command("separate", *photo_paths, "-o", output_directory)
    assert "never" in command.expect_error(
        "separate", output_directory / "layer-1.png", photo_paths[1], "--force", output=output_directory
    )
    assert "never" in command.expect_error(
        "separate", *photo_paths, "--model", output_directory / "mixing.json", "--force", output=output_directory
    )


def test_read_only_output_directory_is_rejected(command, output_directory, photo_paths, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_: False)  # file permissions would have no effect if root runs the tests
    assert "read-only" in command.expect_error("separate", *photo_paths, output=output_directory)


@pytest.mark.parametrize(
    ("error", "status", "expected_text"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), 1, "No space left"),
        (MemoryError(), 1, "memory"),
        (KeyboardInterrupt(), 130, "interrupted"),
    ],
)
def test_failed_run_leaves_no_output(command, output_directory, photo_paths, monkeypatch, error, status, expected_text):
    def raise_error(*_):
        raise error

    monkeypatch.setattr(ResultWriter, "write_report", raise_error)
    assert expected_text in command.expect_error("separate", *photo_paths, output=output_directory, status=status)


def test_report_is_strict_json(output_directory):
    with open_result_directory(ImageOutputOptions(output_directory), [Path("é")], job="demo") as results:
        results.write_report({"far": float("inf")})
    assert "Infinity" not in (output_directory / "report.json").read_text()
    assert (read_report(output_directory)["result"], read_report(output_directory)["inputs"]) == ({"far": None}, ["é"])


def test_short_job_shows_no_progress(capsys, monkeypatch):
    monkeypatch.setattr(terminal, "_PROGRESS_DELAY_SECONDS", 3600)
    with open_progress_display() as progress:
        progress("reading", 0.5)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("is_terminal", [False, True])
def test_long_job_shows_progress_on_stderr(monkeypatch, is_terminal):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(terminal, "_PROGRESS_DELAY_SECONDS", 0)
    with open_progress_display() as progress:
        progress("reading [/b]", 0.5)
        wait_until(lambda: "reading" in stream.getvalue())
    assert re.search(r"50%.*reading \[/b\]", stream.getvalue())


def test_jit_compilation_is_reported_once(capsys):
    with report_jit_compilation():
        assert numba.njit(lambda: 1)() + numba.njit(lambda: 2)() == 3
    captured = capsys.readouterr().err
    assert captured.count("compiling") == 1
    assert "NUMBA_CACHE_DIR" in captured  # these two have no cache, as in a read-only install
