"""Running a command's job, and configuring the processes that run jobs.

A worker imports this module before it limits its threads, so it must not import a numerical library.
"""

import gc
import importlib
import io
import json
import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from seethru._cli.options import OutputOptions
from seethru._cli.terminal import (
    VERBOSE_ENVIRONMENT_VARIABLE,
    add_json_fields,
    install_log_handler,
    open_progress_display,
    print_result,
    report_jit_compilation,
)
from seethru._core.progress import ProgressCallback

CLEANUP_TIMEOUT_SECONDS = 3
"""How long a stopped worker may take to remove its partial output."""

_GC_THRESHOLD = 100_000  # allocations; at the default threshold, collection takes a tenth of a short run
_DECODER_LOGGER_NAMES = ("tifffile", "imagecodecs", "PIL", "libav")
_THREAD_LIMIT_VARIABLES = (
    "SEETHRU_THREADS",
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENCV_FOR_THREADS_NUM",
)


def configure_process() -> None:
    """Apply process-wide settings in a process that seethru owns. The library never calls this."""
    gc.set_threshold(_GC_THRESHOLD)
    # Decoders warn about every unusual file. What matters reaches the user as an error or a diagnostic.
    if not sys.warnoptions:
        warnings.simplefilter("ignore")
    for logger_name in _DECODER_LOGGER_NAMES:
        logging.getLogger(logger_name).addHandler(logging.NullHandler())
    if os.environ.get(VERBOSE_ENVIRONMENT_VARIABLE) == "1":
        install_log_handler()


def load_job_function(job: str) -> Callable[..., str]:
    """Import commands/<job>.py.

    Args:
        job: The command's name.

    Returns:
        Its `run_<job>(inputs, output, options, *, progress)`, which writes the output and returns the line to print.
    """
    return getattr(importlib.import_module(f"seethru._cli.commands.{job}"), f"run_{job}")


def run_job(job: str, inputs: Sequence[Path], output: OutputOptions, options: object) -> None:
    """Run a job with a progress display, then print its verdict, its grade and its output path.

    Args:
        job: The command's name.
        inputs: The command's positional paths.
        output: Where the job writes.
        options: The command's dataclass of options, or None.
    """
    with open_job_context() as progress:
        verdict = load_job_function(job)(inputs, output, options, progress=progress)
    print_result(verdict)
    add_json_fields(job=job)
    if report := read_job_report(output.path, job):
        add_json_fields(**report)
        print_result(f"Grade: {report['result']['trust']}")
    print_output_path(output.path)


def read_job_report(output_path: Path, job: str) -> dict[str, Any] | None:
    """Return the report that `job` has just written in `output_path`, or None if that job writes none."""
    from seethru._io.paths import REPORT_FILENAME, read_manifest

    report_path = output_path / REPORT_FILENAME
    report = json.loads(report_path.read_bytes()) if read_manifest(report_path) else {}
    return report if report.get("job") == job else None


def print_output_path(output_path: Path) -> None:
    """Print a command's last line, which names `output_path` and its summary image if it has one."""
    add_json_fields(output=output_path)
    summary_path = output_path / "summary.png"
    print_result(f"Wrote {output_path}" + (f"; look at {summary_path} first." if summary_path.exists() else ""))


@contextmanager
def open_job_context() -> Iterator[ProgressCallback]:
    """Yield a job's progress callback. Until the block ends, report JIT compilation and discard stdout."""
    # OpenEXR prints a warning to sys.stdout before it fails, and a job itself never prints there.
    with open_progress_display() as progress, report_jit_compilation(), redirect_stdout(io.StringIO()):
        yield progress


def initialize_worker_process() -> None:
    """Limit this process to one thread, and make it exit when its parent terminates it or dies."""
    os.environ.update(dict.fromkeys(_THREAD_LIMIT_VARIABLES, "1"))  # for libraries that are not imported yet
    threadpool_limits(1)  # for libraries that are, such as NumPy
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the process group, and the parent handles it
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    configure_process()
    threading.Thread(target=_wait_for_parent_exit, daemon=True).start()


def _wait_for_parent_exit() -> None:
    """Exit when the parent does, so that a killed run's workers never write concurrently with the next run's."""
    if parent := multiprocessing.parent_process():
        parent.join()
        signal.raise_signal(signal.SIGTERM)
        time.sleep(CLEANUP_TIMEOUT_SECONDS)
        os._exit(1)
