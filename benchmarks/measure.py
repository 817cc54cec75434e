"""One measurement, in a separate process so that peak memory is isolated: `measure.py STEP CASE [VALUE]`."""

import json
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path

from cases import CASES

_TIME_BUDGET_SECONDS = 2.0
_MIN_RUN_COUNT = 2  # the first run has cold caches
_MAX_RUN_COUNT = 20


def measure_min_seconds(function: Callable[[], object]) -> float:
    """Return the shortest duration of `function`, over as many runs as fit in `_TIME_BUDGET_SECONDS`."""
    durations: list[float] = []
    while len(durations) < _MIN_RUN_COUNT or (
        sum(durations) < _TIME_BUDGET_SECONDS and len(durations) < _MAX_RUN_COUNT
    ):
        start = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start)
    return min(durations)


def measure(step: str, name: str = "", value: str = "") -> object:
    """Run one step.

    Args:
        step: "list" describes the cases, "make" writes one's inputs, and "time" returns its duration in seconds.
        name: The key in `CASES`.
        value: For "make", the scale. For "time", the name of a peer, or empty for seethru.
    """
    if step == "list":
        return {
            name: {
                "inputs": case.write_inputs.__name__,
                "call": bool(case.call),
                "command": case.command,
                "peers": [*case.peers],
            }
            for name, case in CASES.items()
        }
    case = CASES[name]
    if step == "make":
        return case.write_inputs(Path(), float(value))
    function = case.peers.get(value) or case.call
    loaded = case.load_inputs()
    with warnings.catch_warnings(action="ignore"):
        return measure_min_seconds(lambda: function(loaded))


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:])))
