"""The list of input files that the page shows, and the command's inputs that follow from it."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from seethru._cli.viewer.uploads import FileRole, UploadStore
from seethru._core.errors import InputError
from seethru._io.image_reader import ARRAY_SUFFIXES, list_images
from seethru._io.light_fields.detection import is_light_field
from seethru._io.light_fields.poses import find_pose_file
from seethru._io.paths import get_natural_sort_key, list_subdirectories
from seethru._io.rig import BENCHMARK_PARAMETERS_FILENAME, RIG_FILENAME

_MAX_LISTED_IMAGES = 30  # a directory with more images is listed as a single entry
_MIN_GRID_VIEW_COUNT = 9  # directories that all hold the same number of images, at least this many, are light fields
_MAX_SIGNATURE_DEPTH = 2
_MAX_NAMED_FILES = 3


class FileSignature(NamedTuple):
    """Identifies one version of a file."""

    path: Path
    size: int
    modified_ns: int


class InputFiles:
    """The list of input files. Paths from the command line are absolute; uploads are relative to `uploads.directory`.

    Attributes:
        entries: The capture's files and directories.
        auxiliary_files: The file of each other role, by role.
    """

    def __init__(self, uploads: UploadStore, paths: Iterable[Path], auxiliary_files: Mapping[str, Path | None]) -> None:
        self.uploads = uploads
        self.entries = [path.absolute() for path in paths]
        self.auxiliary_files = {role: path.absolute() for role, path in auxiliary_files.items() if path}

    def add_path(self, role: FileRole, name: Path) -> bool:
        """Add the uploaded file `name` to the list, and return whether the list changed."""
        if role != "capture":
            previous_path = self.auxiliary_files.get(role)
            self.auxiliary_files[role] = name
            self.entries = [entry for entry in self.entries if entry != name]
            if previous_path:
                self.discard_unlisted(previous_path)
            return previous_path != name
        top_level_path = Path(name.parts[0])
        if top_level_path in self.entries:
            return False
        local_paths = [entry for entry in self.entries if entry.is_absolute()]
        uploaded_paths = [
            entry for entry in self.entries if not entry.is_absolute() and not entry.is_relative_to(top_level_path)
        ]
        self.entries = local_paths + sorted([*uploaded_paths, top_level_path], key=get_natural_sort_key)
        return True

    def remove_path(self, path: Path) -> None:
        """Remove `path` from the list. If it is an image in a listed directory, the other images replace that entry."""
        if path in self.auxiliary_files.values():
            self.auxiliary_files = {role: other for role, other in self.auxiliary_files.items() if other != path}
        elif path in self.entries:
            self.entries = [entry for entry in self.entries if entry != path]
        elif path.parent in self.entries and path in (image_paths := self._list_removable_images(path.parent)):
            index = self.entries.index(path.parent)
            self.entries[index : index + 1] = [image_path for image_path in image_paths if image_path != path]
        else:
            raise InputError(f"{path.name} is not in the list of files")

    def discard_unlisted(self, path: Path) -> None:
        """Delete the upload `path`, and its top-level directory, unless a listed path still needs them."""
        for target_path in (path, Path(path.parts[0])):
            if not any(
                listed_path.is_relative_to(target_path)
                for listed_path in (*self.entries, *self.auxiliary_files.values())
            ):
                self.uploads.delete_file(target_path)

    def remove_capture(self) -> None:
        """Remove all entries, delete their uploads, and keep the auxiliary files."""
        removed_entries, self.entries = self.entries, []
        for entry in removed_entries:
            self.discard_unlisted(entry)

    def remove_all(self) -> None:
        """Empty the list, and delete all uploads."""
        self.entries, self.auxiliary_files = [], {}
        self.uploads.delete_all_files()

    def resolve_path(self, path: Path) -> Path:
        """Return the absolute path of a listed file."""
        return self.uploads.directory / path

    def read_signatures(self) -> frozenset[FileSignature]:
        """Return the signatures of the capture's files, including those in its directories."""
        return frozenset(
            signature for entry in self.entries for signature in _iterate_signatures(self.resolve_path(entry))
        )

    def get_input_paths(self) -> list[Path]:
        """Return the command's inputs, which are one directory, several light fields, or files.

        Raises:
            InputError: A directory that describes its own views is listed together with other files.
        """
        if len(self.entries) < 2:
            return list(self.entries)
        is_uploaded = not any(entry.is_absolute() for entry in self.entries)
        if is_uploaded and _has_pose_or_parameter_file(self.uploads.directory):
            return [Path()]
        directories = [entry for entry in self.entries if self.resolve_path(entry).is_dir()]
        if not directories or self._are_light_fields(directories):
            return list(self.entries)
        paths = [entry for entry in self.entries if entry not in directories]
        for directory in directories:
            if not (image_paths := self._list_removable_images(directory)):
                other = next(entry for entry in self.entries if entry != directory)
                raise InputError(f"{directory} is not a directory of plain photos, so {other} cannot be added to it")
            paths += image_paths
        has_unique_names = len({path.name for path in paths}) == len(paths)
        return sorted(paths, key=lambda path: get_natural_sort_key(Path(path.name) if has_unique_names else path))

    def find_named_files(self, message: str) -> list[Path]:
        """Return the first few removable paths that an error `message` names, by their name or their role."""
        directories = [entry for entry in self.entries if self.resolve_path(entry).is_dir()]
        files = [entry for entry in self.entries if entry not in directories] + list(self.auxiliary_files.values())
        files += [path for directory in directories for path in self._list_removable_images(directory)]
        paths_by_text = self.auxiliary_files | {path.name: path for path in files} | {str(path): path for path in files}
        alternatives = "|".join(map(re.escape, sorted(paths_by_text, key=len, reverse=True))) or "(?!)"
        named_paths = [paths_by_text[text] for text in re.findall(rf"(?<![\w.-])({alternatives})(?![\w/-])", message)]
        # A directory's name may be an ordinary word, such as "photos", so it counts only as the message's subject.
        subjects = [directory for directory in directories if message.startswith((f"{directory} ", f"{directory}:"))]
        return list(dict.fromkeys(subjects + named_paths))[:_MAX_NAMED_FILES]

    def serialize_entries(self) -> list[dict[str, Any]]:
        """Return each listed file or directory as a JSON object."""
        return [
            *map(self.serialize_entry, self.entries),
            *(self.serialize_entry(path, role) for role, path in self.auxiliary_files.items()),
        ]

    def serialize_entry(self, path: Path, role: str = "capture") -> dict[str, Any]:
        """Return one file or directory as a JSON object."""
        is_directory = self.resolve_path(path).is_dir()
        children = self._list_removable_images(path) if is_directory else []
        return {
            "path": str(path),
            "name": path.name + "/" * is_directory,
            "role": role,
            "is_uploaded": not path.is_absolute(),
            "children": list(map(self.serialize_entry, children)) if len(children) <= _MAX_LISTED_IMAGES else [],
        }

    def _are_light_fields(self, directories: list[Path]) -> bool:
        """Return whether each entry is a light field, as for the angles of a polarizer."""
        if any(entry not in directories and entry.suffix.lower() not in ARRAY_SUFFIXES for entry in self.entries):
            return False
        image_counts = {len(self._list_removable_images(directory)) for directory in directories}
        has_equal_grids = len(image_counts) == 1 and min(image_counts) >= _MIN_GRID_VIEW_COUNT
        return has_equal_grids or any(is_light_field([self.resolve_path(entry)]) for entry in self.entries)

    def _list_removable_images(self, entry: Path) -> list[Path]:
        """Return a directory's images, or nothing if they depend on its light-field metadata."""
        directory = self.resolve_path(entry)
        with suppress(InputError, OSError):
            if not ((directory / RIG_FILENAME).is_file() or _has_pose_or_parameter_file(directory)):
                return [entry / image_path.name for image_path in list_images(directory)]
        return []


def _has_pose_or_parameter_file(directory: Path) -> bool:
    return (directory / BENCHMARK_PARAMETERS_FILENAME).is_file() or bool(find_pose_file(directory))


def _iterate_signatures(path: Path, depth: int = _MAX_SIGNATURE_DEPTH) -> Iterator[FileSignature]:
    """Yield the signature of a file, or those of a directory's images. Results that are saved there do not count."""
    children: list[Path] = []
    with suppress(InputError, OSError):  # the run reports these errors
        if not path.is_dir():
            status = path.stat()
            yield FileSignature(path, status.st_size, status.st_mtime_ns)
            return
        with suppress(InputError):
            children = list_images(path)
        if depth and not children:
            children = list_subdirectories(path)
    if not children:
        yield FileSignature(path, 0, 0)
    for child in children:
        yield from _iterate_signatures(child, depth - 1)
