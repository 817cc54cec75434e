"""Terminal output: results go to stdout; errors, notices, progress and log records go to stderr."""

import json
import logging
import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from cyclopts import CycloptsError

from seethru._core.errors import SeethruError
from seethru._core.progress import ProgressCallback

if TYPE_CHECKING:
    import rich.progress

EXPECTED_ERRORS = (SeethruError, OSError, MemoryError)
"""Failures that the input or the machine causes. Any other exception is a bug."""

VERBOSE_ENVIRONMENT_VARIABLE = "SEETHRU_VERBOSE"
"""Set to "1" while a command runs with `--verbose`, so that its worker processes print their log records too."""

QUIET_ENVIRONMENT_VARIABLE = "SEETHRU_QUIET"
"""Set to "1" while a command runs with `--quiet`, so that its worker processes print no notices either."""

# A library keyword in the text of an error message, optionally followed by "=". Path components do not match.
_KEYWORD_PATTERN = re.compile(
    r"(?<!\S)((?:z|cut|extent|pitch|gap|focal|sensor_width|converge)_mm|cut_disparity|black_level)(?:(=)|(?=[ ,;]|$))"
)
_FLAG_NAMES = {"geometry": "rig"}  # keywords whose flag has another name
_CONTROL_CHARACTER_PATTERN = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_PROGRESS_DELAY_SECONDS = 2.0  # a shorter job shows no progress
_PROGRESS_LINES_PER_JOB = 10  # without a bar, a stage prints a line at each tenth of the job

_package_logger = logging.getLogger("seethru")
_json_document: ContextVar[dict[str, Any] | None] = ContextVar("json_document", default=None)


def escape_terminal_text(line: str, encoding: str = "utf-8") -> str:
    """Escape text so that a file name in it cannot move the cursor, start another line or fail to encode.

    Args:
        line: Untrusted text.
        encoding: The encoding of the output stream.

    Returns:
        `line`, with backslash escapes for control characters and for characters that `encoding` lacks.
    """
    escaped = _CONTROL_CHARACTER_PATTERN.sub(lambda match: match[0].encode("unicode_escape").decode(), line)
    return escaped.encode(encoding, "backslashreplace").decode(encoding)


def print_result(*lines: str) -> None:
    """Write `lines` to stdout, without wrapping them or interpreting markup. `--json` and `--quiet` divert them."""
    if (document := _json_document.get()) is not None:
        document.setdefault("messages", []).extend(lines)
    elif not _is_quiet():
        sys.stdout.writelines(f"{escape_terminal_text(line, sys.stdout.encoding or 'utf-8')}\n" for line in lines)


def add_json_fields(**fields: object) -> None:
    """Add JSON values or paths to the object that `--json` prints. Without that flag, do nothing."""
    if (document := _json_document.get()) is not None:
        document.update(fields)


@contextmanager
def print_json_document() -> Iterator[None]:
    """Collect a command's results, and print them as one JSON object if the block completes."""
    document: dict[str, Any] = {}
    with _json_document.set(document):
        yield
    if document:
        sys.stdout.write(json.dumps(document, indent=2, default=os.fspath) + "\n")


@contextmanager
def suppress_messages() -> Iterator[None]:
    """Print no results, notices or progress until the block ends. Errors are still printed."""
    os.environ[QUIET_ENVIRONMENT_VARIABLE] = "1"
    try:
        yield
    finally:
        os.environ.pop(QUIET_ENVIRONMENT_VARIABLE, None)


def _is_quiet() -> bool:
    return os.environ.get(QUIET_ENVIRONMENT_VARIABLE) == "1"


def print_notice(line: str) -> None:
    """Write `line` to stderr as `print_error` does, unless `--quiet` is set."""
    if not _is_quiet():
        print_error(line)


def print_error(line: str) -> None:
    """Write `line` to stderr, prefixed with the program's name."""
    sys.stderr.write(f"seethru: {escape_terminal_text(line)}\n")


def format_flag(name: str, value: object) -> str:
    """Spell a library keyword as the command line does, such as `--scene 2` for `scene=2`.

    Args:
        name: The keyword's name.
        value: Its value. True and `...` (any value) give the bare flag, and False gives the `--no-` flag.

    Returns:
        The flag, followed by its value if it has one.
    """
    if (name, value) == ("layout", "sweep"):
        return "--capture moving"
    if name == "flatten" and value is ...:
        return "--flatten-corners"
    flag = _FLAG_NAMES.get(name, name).replace("_", "-")
    if value is True or value is ...:
        return f"--{flag}"
    if value is False:
        return f"--no-{flag}"
    if isinstance(value, tuple | list):
        value = ",".join(map(str, value))
    return f"--{flag} {value}"


def format_error_message(error: BaseException) -> str:
    """Describe an exception for the user of a command.

    Args:
        error: Any exception. One that is neither a usage error nor in `EXPECTED_ERRORS` is labeled as unexpected.

    Returns:
        One line, in which library keywords are spelled as flags.
    """
    if isinstance(error, MemoryError):
        return "there is not enough memory; close other programs, or use smaller or fewer images"
    if isinstance(error, OSError) and error.filename and not isinstance(error, SeethruError):
        return f"{error.filename}: {error.strerror}"
    message = error.format_message(format_flag) if isinstance(error, SeethruError) else str(error)
    line = " ".join(part.strip() for part in message.splitlines())
    if not isinstance(error, (*EXPECTED_ERRORS, CycloptsError)):
        return f"unexpected {type(error).__name__}: {line}"
    return _KEYWORD_PATTERN.sub(lambda match: format_flag(match[1], ...) + (" " if match[2] else ""), line)


class _TerminalLogHandler(logging.Handler):
    """Prints records to the current `sys.stderr`, which is replaced while native output is captured."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            print_error(self.format(record))
        except Exception:  # a logging failure must not stop the job
            self.handleError(record)


_log_handler = _TerminalLogHandler()


def install_log_handler() -> None:
    """Print the INFO records of the `seethru` logger on stderr from now on. A repeated call has no effect."""
    _package_logger.setLevel(logging.INFO)
    _package_logger.addHandler(_log_handler)


@contextmanager
def print_log_records() -> Iterator[None]:
    """Print the INFO records of this process, and of the workers that it starts, until the block ends."""
    previous_level = _package_logger.level
    os.environ[VERBOSE_ENVIRONMENT_VARIABLE] = "1"
    install_log_handler()
    try:
        yield
    finally:
        os.environ.pop(VERBOSE_ENVIRONMENT_VARIABLE, None)
        _package_logger.removeHandler(_log_handler)
        _package_logger.setLevel(previous_level)


@contextmanager
def open_progress_display() -> Iterator[ProgressCallback]:
    """Yield a progress callback that starts to print on stderr after `_PROGRESS_DELAY_SECONDS`."""
    display = _ProgressDisplay()
    timer = threading.Timer(_PROGRESS_DELAY_SECONDS, display.start)
    timer.start()
    try:
        yield display.update
    finally:
        timer.cancel()
        timer.join()
        display.stop()


@contextmanager
def report_jit_compilation() -> Iterator[None]:
    """Print one notice if Numba starts compiling, which it does only for kernels that are not in its cache."""
    from numba.core import event

    notice_lock = threading.Lock()  # never released, so that only the first compilation prints

    class CompilationListener(event.Listener):
        def on_start(self, start_event: event.Event) -> None:
            if notice_lock.acquire(blocking=False):
                has_cache = start_event.data["dispatcher"].stats.cache_path is not None
                hint = "later runs start faster" if has_cache else "to cache the result, set NUMBA_CACHE_DIR"
                print_notice(f"compiling for this computer; {hint}")

        def on_end(self, _end_event: event.Event) -> None:
            pass

    with event.install_listener("numba:compile", CompilationListener()):
        yield


class _ProgressDisplay:
    """Shows progress as a bar in a terminal, and otherwise as lines."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._stage = "working"
        self._fraction = 0.0
        self._is_started = False
        self._last_printed_step: tuple[str, int] | None = None
        self._bar: rich.progress.Progress | None = None

    def update(self, stage: str, fraction: float) -> None:
        with self._lock:
            stage = stage[:1].lower() + stage[1:]
            self._stage = stage
            self._fraction = fraction
            step = (stage, int(fraction * _PROGRESS_LINES_PER_JOB))
            if self._bar is not None:
                self._bar.update(self._bar.task_ids[0], description=escape_terminal_text(stage), completed=fraction)
            elif self._is_started and step != self._last_printed_step:
                self._last_printed_step = step
                print_error(f"{fraction:4.0%} {stage}")

    def start(self) -> None:
        if _is_quiet():
            return
        # Worker processes print their log records directly, which would corrupt a bar.
        if sys.stderr.isatty() and _log_handler not in _package_logger.handlers:
            from rich.console import Console
            from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

            stage_column = TextColumn("{task.description}", markup=False)
            columns = BarColumn(), TaskProgressColumn(), TimeElapsedColumn(), stage_column
            bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
            bar.add_task("", total=1)
            bar.start()
            self._bar = bar
        self._is_started = True
        self.update(self._stage, self._fraction)

    def stop(self) -> None:
        if self._bar is not None:
            self._bar.stop()
