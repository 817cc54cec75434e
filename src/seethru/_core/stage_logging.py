"""Logging what each processing stage decided, and how long it took."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral, Real


@contextmanager
def log_stage(logger: logging.Logger, stage: str) -> Iterator[dict[str, object]]:
    """Yield a dictionary for the stage's decisions and values, and log it at level INFO when the block ends.

    Args:
        logger: The calling module's logger.
        stage: What the block does, such as "classify capture".
    """
    values: dict[str, object] = {}
    start_time = time.perf_counter()
    yield values
    if logger.isEnabledFor(logging.INFO):
        text = "".join(f" {name}={_format_value(value)}" for name, value in values.items())
        logger.info("%s (%.2f s)%s", stage, time.perf_counter() - start_time, text)


def _format_value(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, Real) and not isinstance(value, Integral) else str(value)
