"""Measure each feature's time and peak memory as a function, as a command and in its peers. Linux only."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import cyclopts
from viewer import measure_focus_seconds

Size = Literal["small", "usual", "tenfold"]
_SCALES = {"small": 0.1, "usual": 1.0, "tenfold": 10.0}
_MEASURE_SCRIPT = Path(__file__).resolve().with_name("measure.py")
_VIEWER_FEATURE = "viewer focus"


@dataclass(frozen=True)
class ProcessResult:
    """A child process's time, peak memory and output."""

    seconds: float
    gigabytes: float
    output: str


def run_python(*arguments: object, directory: Path, **environment: str) -> ProcessResult:
    """Run Python in `directory`. A child inherits its parent's peak memory, so this module imports little."""
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as errors:
        command = [sys.executable, *map(str, arguments)]
        child = subprocess.Popen(
            command, cwd=directory, env=os.environ | environment, stdout=subprocess.PIPE, stderr=errors, text=True
        )
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            errors.seek(0)
            raise SystemExit(f"{' '.join(command)} failed:\n{errors.read()}")
    return ProcessResult(time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9, output)


def run_command(arguments: str, directory: Path, **environment: str) -> ProcessResult:
    """Run a seethru command, and remove what it wrote."""
    result = run_python("-m", "seethru", *arguments.split(), directory=directory, **environment)
    for path in directory.glob("out*"):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    return result


def format_duration(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


def measure_row(name: str, case: dict[str, Any], size: Size, directory: Path) -> list[str]:
    """Return a row's cells. Compilation is timed only on the small input, and peers on all but the largest."""
    cells = dict.fromkeys(["function", "memory", "command", "command memory", "first run", "peers"], "")
    if size == "small":
        with tempfile.TemporaryDirectory() as empty_cache:
            cells["first run"] = format_duration(
                run_command(case["command"], directory, NUMBA_CACHE_DIR=empty_cache).seconds
            )
    if case["call"]:
        call_result = run_python(_MEASURE_SCRIPT, "time", name, directory=directory)
        call_seconds = json.loads(call_result.output)
        cells |= {"function": format_duration(call_seconds), "memory": f"{call_result.gigabytes:.2f}"}
        peer_names = [] if size == "tenfold" else case["peers"]
        peer_seconds = {
            peer: json.loads(run_python(_MEASURE_SCRIPT, "time", name, peer, directory=directory).output)
            for peer in peer_names
        }
        cells["peers"] = "; ".join(
            f"{peer} {format_duration(seconds)} ({seconds / call_seconds:.1f}x)"
            for peer, seconds in peer_seconds.items()
        )
    runs = [run_command(case["command"], directory) for _ in range(2 if size == "small" else 1)]
    cells |= {
        "command": format_duration(min(run.seconds for run in runs)),
        "command memory": f"{runs[-1].gigabytes:.2f}",
    }
    return [name, size, *cells.values()]


def main(*features: str, size: tuple[Size, ...] = ("small", "usual", "tenfold")) -> None:
    """Print a Markdown table of timings.

    Args:
        features: The rows to measure, by name. By default all.
        size: The input sizes: a tenth of the usual, the usual, and ten times it.
    """
    print("| Feature | Input | Function | GB | Command | GB | First run | Peers |\n|---|---|--:|--:|--:|--:|--:|---|")
    with tempfile.TemporaryDirectory() as temporary_directory:
        cases = json.loads(run_python(_MEASURE_SCRIPT, "list", directory=Path(temporary_directory)).output)

        def prepare_inputs(name: str, size: Size) -> Path:
            directory = Path(temporary_directory, f"{cases[name]['inputs']}-{size}")
            if not directory.exists():
                directory.mkdir()
                run_python(_MEASURE_SCRIPT, "make", name, _SCALES[size], directory=directory)
            return directory

        for name in features or [*cases, _VIEWER_FEATURE]:
            for input_size in size:
                if name == _VIEWER_FEATURE:
                    seconds = measure_focus_seconds(prepare_inputs("refocus", input_size) / "in.npy")
                    cells = [name, input_size, "", "", format_duration(seconds), "", "", ""]
                else:
                    cells = measure_row(name, cases[name], input_size, prepare_inputs(name, input_size))
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    cyclopts.run(main)
