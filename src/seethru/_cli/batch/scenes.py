"""A batch's scenes: checking whether their results are current, and running one.

A worker imports this module before it limits its threads, so `_io`, which loads NumPy, is imported inside functions.
"""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from seethru._cli.execution import load_job_function
from seethru._cli.options import ImageOutputOptions
from seethru._cli.terminal import format_error_message, format_flag
from seethru._core.diagnostics import Diagnostic, DiagnosticCode
from seethru._core.messages import format_verdict

JobName = Literal["clear", "separate", "reveal", "recognize"]
SceneStatus = Literal["done", "skipped", "failed"]


@dataclass(frozen=True)
class SceneTask:
    """Everything that a worker needs. The paths are absolute, because a cluster's workers run in other directories."""

    job: JobName
    sources: tuple[Path, ...]
    output: ImageOutputOptions
    options: Any

    @property
    def name(self) -> str:
        """The name of the scene's output directory."""
        return self.output.path.name


@dataclass(frozen=True)
class SceneResult:
    """How a scene ended.

    Attributes:
        scene: The scene's name.
        status: Whether it ran, already had a current result, or failed.
        message: The job's verdict or the error.
        seconds: The job's duration, or None if it failed.
        metrics: The scalar values of its report, by name.
    """

    scene: str
    status: SceneStatus
    message: str
    seconds: float | None = None
    metrics: dict[str, Any] = field(default_factory=dict)


def load_completed_result(scene: SceneTask, status: SceneStatus) -> SceneResult | None:
    """Read a scene's result from its report.

    Args:
        scene: The scene.
        status: The status to give the result.

    Returns:
        None if an output file is missing, or if the report came from other inputs or options.
    """
    from seethru._io.paths import REPORT_FILENAME

    directory = scene.output.path
    try:
        report = json.loads((directory / REPORT_FILENAME).read_bytes())
        if report["fingerprint"] != scene.output.fingerprint:
            return None
        if not all((directory / name).exists() for name in report["files"]):
            return None
        metrics = {name: value for name, value in report["result"].items() if not isinstance(value, list | dict)}
        del metrics["verdict"]
        return SceneResult(scene.name, status, _format_report_verdict(report["result"]), report["seconds"], metrics)
    except OSError, ValueError, LookupError, TypeError:  # no report, or one that a batch did not write
        return None


def run_scene(scene: SceneTask) -> SceneResult:
    """Run the job of `scene`. An exception becomes a failed result, so that it does not stop other scenes."""
    # A cluster runs a scene again if its worker died between writing the result and reporting it.
    if not scene.output.force and (result := load_completed_result(scene, "done")):
        return result
    try:
        with suppress(OSError):  # so that the scene is staged there; the job reports any failure
            scene.output.path.parent.mkdir(parents=True, exist_ok=True)
        load_job_function(scene.job)(list(scene.sources), scene.output, scene.options)
    except Exception as error:
        return SceneResult(scene.name, "failed", format_error_message(error))
    result = load_completed_result(scene, "done")
    return result or SceneResult(scene.name, "failed", "its results were removed while it ran")


def _format_report_verdict(result: dict[str, Any]) -> str:
    """Return the verdict of a report's `result`, with its suggested options spelled as flags."""
    try:
        return format_verdict(map(_parse_diagnostic, result["diagnostics"]), format_flag)
    except LookupError, TypeError, ValueError:  # another version wrote the report
        return result["verdict"]


def _parse_diagnostic(fields: dict[str, Any]) -> Diagnostic:
    """Invert `Diagnostic.to_json`."""
    arguments: dict[str, Any] = fields | {"code": DiagnosticCode(fields["code"])}
    if "suggested_option" in fields:
        ((name, value),) = fields["suggested_option"].items()
        arguments["suggested_option"] = (name, ... if value is None else value)
    return Diagnostic(**arguments)
