"""Parallel maps over threads, with results that do not depend on the thread count."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

from seethru._core.errors import InputError
from seethru._core.fork_safety import allow_forks, block_forks


def get_thread_count() -> int:
    """Return SEETHRU_THREADS if it is set, and otherwise the number of cores that this process may use."""
    if setting := os.environ.get("SEETHRU_THREADS"):
        if not setting.isdecimal() or int(setting) < 1:
            raise InputError(f"SEETHRU_THREADS must be a positive whole number, not {setting!r}")
        return int(setting)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_threads[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Call a function on each item in parallel.

    Another thread may fork between two items (see `fork_safety`), so the caller must not hold a global lock.

    Args:
        function: The work for one item. It may call `map_threads` itself.
        items: The arguments.

    Returns:
        The results, in the order of `items`.
    """
    items = list(items)
    worker_count = min(get_thread_count(), len(items))
    process_item = block_forks(function)
    with allow_forks():
        if worker_count <= 1:
            return [process_item(item) for item in items]
        # A pool per call costs 0.1 ms. A shared pool would lose its threads in a fork, and deadlock on nested calls.
        with ThreadPoolExecutor(worker_count) as pool:
            return list(pool.map(process_item, items))


def map_row_bands[Result](
    function: Callable[[int, int], Result], row_count: int, band_height: int = 32
) -> list[Result]:
    """Call a function on each band of rows in parallel.

    The bands do not depend on the thread count, so sums over the results do not either.

    Args:
        function: Called as `function(start, stop)`, where `stop` is exclusive.
        row_count: The total number of rows.
        band_height: The number of rows in each band but the last.

    Returns:
        The result for each band, from the top.
    """
    starts = range(0, row_count, band_height)
    return map_threads(lambda start: function(start, min(start + band_height, row_count)), starts)
