"""The viewer's state, which all browser tabs share: the files, their settings, and the run on exactly those.

Any change to the files or options cancels the run and hides its result, so a stale result is never displayed. Only the
event loop's thread mutates the state, and never across an `await`, so no lock is needed.
"""

import asyncio
import logging
import secrets
import shutil
import tempfile
from collections.abc import Coroutine, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from seethru._cli.options import LightFieldOptions
from seethru._cli.terminal import EXPECTED_ERRORS
from seethru._cli.viewer.capture_settings import CaptureSettings
from seethru._cli.viewer.editing import EditableResult
from seethru._cli.viewer.files import InputFiles
from seethru._cli.viewer.messages import format_page_error
from seethru._cli.viewer.models import OptionsForm
from seethru._cli.viewer.tasks import generate_demo_capture, process_capture
from seethru._cli.viewer.uploads import UploadStore
from seethru._cli.viewer.worker import WorkerProcess
from seethru._core.errors import InputError

_INTERNAL_ERROR_MESSAGE = "seethru had an internal error; the terminal that started it shows the details"
# The user chooses these depths on the result, so a rejected value is reverted and the result stays available.
_DEPTH_OPTION_NAMES = {"cut_disparity", "z_mm"}
_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LaunchOptions:
    """The arguments of `seethru view`."""

    paths: Sequence[Path] = ()
    gallery: Path | None = None
    options: LightFieldOptions = field(default_factory=LightFieldOptions)


@dataclass(frozen=True)
class _Checkpoint:
    """The last successful run on the current files, kept until a run with other options succeeds."""

    run_id: str
    options: OptionsForm
    result: EditableResult


@dataclass(frozen=True)
class _Failure:
    """A run's error, with the listed files that it names and whether the same run could succeed."""

    message: str = ""
    named_paths: Sequence[Path] = ()
    can_retry: bool = False


class ViewerState:
    """The state of the viewer.

    Attributes:
        temp_directory: The directory that contains every file that the viewer writes.
        files: The input files.
        run_id: The identifier of the run that produced, or will produce, `result`.
        result: The finished run, if any.
    """

    def __init__(self, temp_directory: Path, launch_options: LaunchOptions) -> None:
        auxiliary_files = {"gallery": launch_options.gallery} | {
            role: getattr(launch_options.options, role) for role in ("rig", "white", "dark")
        }
        self.temp_directory = temp_directory
        self.files = InputFiles(UploadStore(temp_directory), launch_options.paths, auxiliary_files)
        self.run_id = secrets.token_hex(8)
        self.result: EditableResult | None = None
        self._settings = CaptureSettings(OptionsForm.from_options(launch_options.options))
        self._settings.set_files(self.files.read_signatures())
        self._worker = WorkerProcess()
        self._task: asyncio.Task[None] | None = None
        self._stage = ""
        self._progress = 0.0
        self._failure = _Failure()
        self._checkpoint: _Checkpoint | None = None
        self._is_demo = False
        self._frame_names: tuple[str, ...] = ()

    def serialize_state(self) -> dict[str, Any]:
        """Return everything that the page displays, except images, as JSON values."""
        return {
            "phase": self._get_phase(),
            "capture_id": self._settings.capture_id,
            "run_id": self.run_id,
            "stage": self._stage if self._task else "",
            "progress": self._progress if self._task else 0,
            "error": self._failure.message,
            "error_files": list(map(self.files.serialize_entry, self._failure.named_paths)),
            "can_retry": self._failure.can_retry,
            "can_restore": self._checkpoint is not None,
            "has_edits": self._settings.has_edits,
            "option_hint": self._settings.options.get_option_hint(self.files.auxiliary_files),
            "files": self.files.serialize_entries(),
            "is_demo": self._is_demo,
            "frame_names": [Path(name).name for name in self._frame_names],
            "options": dict(self._settings.options),
            "result": self.result and self.result.serialize_result(),
        }

    def commit_upload(self, upload_id: str, file_count: int) -> None:
        """Add the files of a complete upload, and start a run. A capture's files replace a demo scene.

        Raises:
            InputError: Fewer than `file_count` files arrived, and none was added. Or some names are already in use,
                and only the other files were added.
        """
        errors = []
        has_changed = False
        with self.files.uploads.open_upload(upload_id, file_count) as staged_files:
            if self._is_demo and any(file.role == "capture" for file in staged_files):
                self._discard_run()
                self.files.remove_capture()
                self._handle_file_change()
            for file in staged_files:
                try:
                    has_changed |= self.files.uploads.store_file(file)
                    has_changed |= self.files.add_path(file.role, file.name)
                except EXPECTED_ERRORS as error:
                    errors.append(format_page_error(error))
        if has_changed:
            self._handle_file_change()
        self.start_run()
        if errors:
            raise InputError(errors[0] + (f" (nor were {len(errors) - 1} more files)" if len(errors) > 1 else ""))

    def remove_file(self, path: Path) -> None:
        """Remove `path` from the list, and start a run on the remaining files."""
        self.files.remove_path(path)
        self._handle_file_change()
        self.files.discard_unlisted(path)  # after the worker has stopped, because Windows cannot delete open files
        self.start_run()

    def update_options(self, update: OptionsForm) -> None:
        """Copy the explicitly set fields of `update` into the options, and start a run."""
        self._settings.set_files(self.files.read_signatures())
        checkpoint = self.result and _Checkpoint(self.run_id, self._settings.options, self.result)
        if self._settings.update_options({name: getattr(update, name) for name in update.model_fields_set}):
            self._checkpoint = checkpoint or self._checkpoint
            self._discard_run()
        self.start_run()

    def restore_result(self) -> None:
        """Return to the last result on these files, and to its options. Any error is dismissed."""
        if checkpoint := self._checkpoint:
            self.cancel_run()
            self._settings.update_options(dict(checkpoint.options))
            self.run_id, self.result, self._checkpoint = checkpoint.run_id, checkpoint.result, None
        if self.result:
            self._failure = _Failure()

    def start_run(self) -> None:
        """Start a run, unless there are no files, a run is in progress, or its result exists."""
        if self.files.entries and not (self._task or self.result):
            self._start_task(self._run_clear())

    def open_demo(self, name: str) -> None:
        """Generate and process the demo scene `name`, unless that would replace the user's files."""
        if not (self.files.entries or self._task):
            self.reset()
            self._start_task(self._run_demo(name))

    def cancel_run(self) -> None:
        """Cancel any run in progress, and keep the files and options."""
        if self._task:
            self._task.cancel()
            self._worker.stop()
        self._task = None

    def reset(self) -> None:
        """Discard all files, options, edits and results."""
        self._discard_run()
        self.files.remove_all()
        self._settings = CaptureSettings(OptionsForm())
        self._handle_file_change()

    def close(self) -> None:
        """Cancel any run, and stop the worker process."""
        self.cancel_run()
        self._worker.stop()

    def _get_phase(self) -> str:
        if self._task:
            return "running"
        if self.result:
            return "done"
        if not self.files.entries:
            return "empty"
        return "failed" if self._failure.message else "idle"

    def _discard_run(self) -> None:
        self.cancel_run()
        self.run_id = secrets.token_hex(8)
        self.result = None
        self._failure = _Failure()

    def _handle_file_change(self) -> None:
        """Discard everything that was derived from the previous list. Every change of the list ends here."""
        self._discard_run()
        self._checkpoint = None
        self._frame_names = ()
        self._is_demo &= bool(self.files.entries)
        self._settings.set_files(self.files.read_signatures())

    def _start_task(self, coroutine: Coroutine[None, None, None]) -> None:
        self._stage = "starting"
        self._progress = 0.0
        self._failure = _Failure()
        self._task = asyncio.create_task(coroutine)
        self._task.add_done_callback(self._handle_task_done)

    def _handle_task_done(self, task: asyncio.Task[None]) -> None:
        error = None if task.cancelled() else task.exception()
        if task is not self._task:
            return
        self._task = None
        if isinstance(error, InputError):
            self._handle_input_error(format_page_error(error))
        elif isinstance(error, EXPECTED_ERRORS):
            self._failure = _Failure(format_page_error(error), can_retry=True)
        elif error:
            _logger.error("the run failed", exc_info=error)
            self._failure = _Failure(_INTERNAL_ERROR_MESSAGE, can_retry=True)

    def _handle_input_error(self, message: str) -> None:
        previous_options = self._checkpoint.options if self._checkpoint else self._settings.options
        changed_names = {name for name, value in previous_options if value != getattr(self._settings.options, name)}
        if changed_names and changed_names <= _DEPTH_OPTION_NAMES:
            self.restore_result()
            self._failure = _Failure(f"that depth was not applied, and the previous result is shown: {message}")
            return
        named_paths = self.files.find_named_files(message)
        # The same input gives the same error, unless the user changes a local directory's content.
        has_local_paths = any(entry.is_absolute() for entry in self.files.entries)
        self._failure = _Failure(message, named_paths, can_retry=has_local_paths and not named_paths)

    def _update_progress(self, stage: str, fraction: float) -> None:
        self._stage = stage
        self._progress = max(fraction, self._progress)

    async def _run_clear(self) -> None:
        self._settings.set_files(self.files.read_signatures())  # local files may have changed on disk
        inputs = self.files.get_input_paths()
        options = self._settings.options.to_clear_options(self.files.auxiliary_files)
        output = await self._worker.run_task(
            partial(process_capture, self.files.uploads.directory, inputs, options), self._update_progress
        )
        cleared = output.cleared
        frame_name = options.field.reference if cleared.reference is None else cleared.names[cleared.reference]
        frame_path = self.files.resolve_path(Path(frame_name)) if frame_name else None
        history = self._settings.get_history(frame_name, frame_path, cleared.seen.shape)
        self.result = EditableResult(output, inputs, options, history)
        self._frame_names = cleared.names
        self._checkpoint = None

    async def _run_demo(self, name: str) -> None:
        directory = Path(tempfile.mkdtemp(dir=self.temp_directory))
        try:
            capture_path = await self._worker.run_task(
                partial(generate_demo_capture, name, directory), self._update_progress
            )
            capture_path.rename(self.files.uploads.directory / capture_path.name)
        finally:
            shutil.rmtree(directory, ignore_errors=True)
        self.files.add_path("capture", Path(capture_path.name))
        self._is_demo = True
        await self._run_clear()
