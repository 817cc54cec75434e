"""Progress reporting for long-running jobs."""

from collections.abc import Callable

from seethru._core.fork_safety import allow_forks

ProgressCallback = Callable[[str, float], None]
"""Called with a description of the current stage and the completed fraction of the entire job, from 0 to 1."""


def discard_progress(_stage: str, _fraction: float) -> None:
    """Ignore a progress report."""


def resolve_progress_callback(progress: ProgressCallback | None) -> ProgressCallback:
    """Convert a public function's `progress` argument to a callback that the engines can call.

    Args:
        progress: The user's callback, or None.

    Returns:
        A callback that lets other threads fork while the user's code runs, since that code may wait for them.
    """
    if progress is None:
        return discard_progress

    def report_progress(stage: str, fraction: float) -> None:
        with allow_forks():
            progress(stage, fraction)

    return report_progress


def scale_progress(progress: ProgressCallback | None, start: float, end: float) -> ProgressCallback:
    """Create the progress callback for one step of a job.

    Args:
        progress: The job's callback, or None.
        start: The completed fraction of the job when the step begins.
        end: The completed fraction when the step ends.

    Returns:
        A callback that maps the step's fractions from [0, 1] to [start, end].
    """
    report_progress = resolve_progress_callback(progress)
    return lambda stage, fraction: report_progress(stage, start + (end - start) * fraction)
