"""Everything that the user chooses for a capture. Each choice records the files for which it was made, its owners.

An option expires when none of its owners is listed any more, and an edit history when any of its owners is not. So no
choice reaches another capture, in whichever order the files are added and removed.
"""

import secrets
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

from seethru._cli.viewer.files import FileSignature
from seethru._cli.viewer.models import EditHistory, OptionsForm

Owners = frozenset[FileSignature]


class CaptureSettings:
    """The options and the edit histories of the listed files.

    Attributes:
        options: The values of the options form.
        capture_id: Changes when the capture is replaced. The page then resets its display settings, such as the wipe.
    """

    def __init__(self, options: OptionsForm) -> None:
        self.options = options
        self.capture_id = secrets.token_hex(8)
        self._files: Owners = frozenset()
        self._capture_owners = self._files
        # An option that is set before there are files has no owners, and belongs to the first files that are added.
        self._option_owners = dict.fromkeys(OptionsForm.model_fields, self._files)
        self._histories: dict[Hashable, tuple[Owners, EditHistory]] = {}

    @property
    def has_edits(self) -> bool:
        """Whether any image has been edited, including those that are not displayed."""
        return any(len(history.states) > 1 for _, history in self._histories.values())

    def set_files(self, files: Owners) -> None:
        """Replace the set of listed files, and discard whatever belongs to files that are gone."""
        if files == self._files:
            return
        expired_names = {name for name, owners in self._option_owners.items() if owners and owners.isdisjoint(files)}
        if self._files:
            expired_names.add("reference")  # an index, which any change of the list invalidates
        self._files = files
        self._option_owners = {name: owners or files for name, owners in self._option_owners.items()}
        self._set_options({name: OptionsForm.model_fields[name].default for name in expired_names})
        self._histories = {key: entry for key, entry in self._histories.items() if entry[0] <= files}
        if self._capture_owners.isdisjoint(files):
            self._capture_owners = files
            self.capture_id = secrets.token_hex(8)

    def update_options(self, values: Mapping[str, Any]) -> set[str]:
        """Set options by name, and return the names of those whose value changed."""
        changes = {name: value for name, value in values.items() if value != getattr(self.options, name)}
        self._set_options(changes)
        return set(changes)

    def get_history(self, frame_name: str | None, frame_path: Path | None, shape: tuple[int, ...]) -> EditHistory:
        """Return the edit history of a reference frame, and create it if necessary.

        Args:
            frame_name: The frame's name, or None for a light field's default view.
            frame_path: Its absolute path, if it has one. Otherwise it belongs to all the listed files.
            shape: Its height and width.
        """
        owners = frozenset(file for file in self._files if file.path == frame_path) or self._files
        return self._histories.setdefault((frame_name, shape), (owners, EditHistory(shape)))[1]

    def _set_options(self, values: Mapping[str, Any]) -> None:
        self.options = self.options.model_copy(update=values)
        self._option_owners |= dict.fromkeys(values, self._files)
