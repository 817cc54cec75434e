"""The tasks that run in the worker process: clearing a capture, and generating a demo capture."""

from collections.abc import Sequence
from contextlib import chdir, suppress
from dataclasses import dataclass
from pathlib import Path

from seethru._api.cleared import Cleared
from seethru._api.focus import measure_focus
from seethru._api.gallery import Gallery
from seethru._api.recognize import Match, recognize
from seethru._cli.commands.clear import ClearOptions, clear_files
from seethru._cli.inputs import read_input_light_field
from seethru._core.errors import InputError
from seethru._core.progress import ProgressCallback, scale_progress
from seethru._lightfield.refocusing import FocusMap


@dataclass(frozen=True, eq=False)
class RunOutput:
    """The results of one run.

    Attributes:
        cleared: The result of `clear`, without edits.
        focus_map: The data for refocusing, if the input is a single light field.
        match: The result of `recognize`, if there is also a gallery.
    """

    cleared: Cleared
    focus_map: FocusMap | None = None
    match: Match | None = None

    def require_focus_map(self) -> FocusMap:
        """Return `focus_map`, or raise `InputError` if there is none."""
        if self.focus_map is None:
            raise InputError("these files are not a single light field, so they cannot be refocused")
        return self.focus_map


def process_capture(
    directory: Path, inputs: Sequence[Path], options: ClearOptions, progress: ProgressCallback
) -> RunOutput:
    """Run `seethru clear`, and for a light field also prepare refocusing and recognition.

    Args:
        directory: The working directory, so that messages show the relative paths that the user uploaded.
        inputs: The capture's files and directories.
        options: The options of the command.
        progress: Receives the stage and the completed fraction.

    Returns:
        The results.
    """
    with chdir(directory):
        cleared = clear_files(inputs, options, scale_progress(progress, 0, 0.85))
        field = focus_map = match = None
        if cleared.capture == "light-field":
            with suppress(InputError):  # several light fields cannot be refocused together, but `cleared` is valid
                field = read_input_light_field(inputs, options.field, scale_progress(progress, 0.85, 0.87))
                focus_map = measure_focus(field, cleared, scale_progress(progress, 0.87, 0.96))
        if field and options.gallery:
            gallery = Gallery.load(options.gallery)
            match = recognize(field, gallery, z_mm=options.z_mm, progress=scale_progress(progress, 0.96, 1))
    return RunOutput(cleared, focus_map, match)


def generate_demo_capture(name: str, directory: Path, progress: ProgressCallback) -> Path:
    """Write the demo scene `name` into the empty `directory`, and return the path of its capture."""
    from seethru._cli.demo_scenes import DEMO_SCENES

    if name not in DEMO_SCENES:
        raise InputError(f"there is no demo scene called {name}")
    progress("making the demo scene", 0)
    DEMO_SCENES[name](directory / name)
    return next(directory.glob(f"{name}*"))
