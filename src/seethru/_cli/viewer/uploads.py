"""Uploaded files, in a temporary directory with a quota.

An upload is a transaction: its files are staged where no run can read them, and are stored only once all have arrived.
"""

import filecmp
import secrets
import shutil
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Literal

from seethru._core.errors import InputError
from seethru._io.rig import RIG_FILENAME

MAX_UPLOAD_BYTES = 4 << 30
MAX_UPLOAD_FILES = 10_000
_MAX_PATH_DEPTH = 6

FileRole = Literal["capture", "gallery", "rig", "white", "dark"]


class UploadTooLargeError(InputError):
    """The uploads exceed `MAX_UPLOAD_BYTES` or `MAX_UPLOAD_FILES`."""


@dataclass(eq=False)
class StagedFile:
    """A file of an upload that is not committed yet.

    Attributes:
        role: What the file is used for.
        name: Its original relative path.
        path: Its temporary path.
        size: The number of bytes received.
    """

    role: FileRole
    name: Path
    path: Path
    size: int = 0


class UploadStore:
    """Stores uploaded files in `directory`, under their original relative paths."""

    def __init__(self, temp_directory: Path) -> None:
        # A pose file's images are searched for up to two levels above it, which must be inside `temp_directory`.
        self.directory = temp_directory / "uploads" / "files"
        self.directory.mkdir(parents=True)
        self._staging_directory = temp_directory / "staging"
        self._staging_directory.mkdir()
        self._file_sizes: dict[Path, int] = {}
        self._staged_files: dict[str, list[StagedFile]] = {}
        self._staged_bytes = 0

    async def stage_file(
        self, upload_id: str, role: FileRole, name: str, content_length: int, chunks: AsyncIterator[bytes]
    ) -> None:
        """Receive one file of an upload.

        Args:
            upload_id: The upload's identifier, which the page chooses.
            role: The requested role. For "capture", a rig file or a gallery is recognized by its name.
            name: The file's relative POSIX path.
            content_length: Its declared size in bytes, or 0 if that is unknown.
            chunks: Its content.

        Raises:
            InputError: `name` is not a path inside `directory`, or the quota is exceeded.
        """
        path = self._validate_file_name(name)
        file = StagedFile(_detect_role(role, path), path, self._staging_directory / secrets.token_hex(8))
        stored_bytes = sum(self._file_sizes.values())
        self._check_quota(stored_bytes + content_length)
        upload = self._staged_files.setdefault(upload_id, [])
        try:
            with file.path.open("xb") as stream:
                async for chunk in chunks:
                    self._check_quota(stored_bytes + len(chunk))
                    self._staged_bytes += len(chunk)
                    file.size += len(chunk)
                    stream.write(chunk)
            if self._staged_files.get(upload_id) is not upload:
                raise InputError("the upload was cancelled")
        except BaseException:
            self._delete_staged_file(file)
            raise
        upload.append(file)

    @contextmanager
    def open_upload(self, upload_id: str, file_count: int) -> Iterator[list[StagedFile]]:
        """Yield the files of an upload if there are `file_count` of them. Those that are not stored are deleted."""
        try:
            files = self._staged_files.get(upload_id, [])
            if len(files) != file_count:
                raise InputError(f"only {len(files)} of {file_count} files arrived, so none was added")
            yield files
        finally:
            self.discard_upload(upload_id)

    def discard_upload(self, upload_id: str) -> None:
        """Delete the staged files of one upload."""
        for file in self._staged_files.pop(upload_id, []):
            self._delete_staged_file(file)

    def store_file(self, file: StagedFile) -> bool:
        """Move a staged file into `directory`, and return False if an identical file is already there."""
        target_path = self.directory / file.name
        if target_path.is_file() and filecmp.cmp(file.path, target_path, shallow=False):
            return False
        if target_path.exists() or any((self.directory / parent).is_file() for parent in file.name.parents):
            raise InputError(f"{file.name} was not added, because another file has that name; remove it, or rename one")
        target_path.parent.mkdir(parents=True, exist_ok=True)
        file.path.replace(target_path)
        self._file_sizes[file.name] = file.size
        return True

    def delete_file(self, name: Path) -> None:
        """Delete a stored file or directory. Absolute paths are the user's originals, and are never deleted."""
        if name.is_absolute():
            return
        self._file_sizes = {path: size for path, size in self._file_sizes.items() if not path.is_relative_to(name)}
        if (self.directory / name).is_dir():
            shutil.rmtree(self.directory / name)
        else:
            (self.directory / name).unlink(missing_ok=True)

    def delete_all_files(self) -> None:
        """Delete every stored and staged file."""
        for upload_id in list(self._staged_files):
            self.discard_upload(upload_id)
        for path in list(self.directory.iterdir()):
            self.delete_file(Path(path.name))

    def _validate_file_name(self, name: str) -> Path:
        path = PurePosixPath(name)
        is_valid = 0 < len(path.parts) <= _MAX_PATH_DEPTH and "\0" not in name and ".." not in path.parts
        if (
            not is_valid
            or path.is_absolute()
            or self.directory.resolve() not in (self.directory / name).resolve().parents
        ):
            raise InputError(f"{name} cannot be used as a file name")
        return Path(name)

    def _delete_staged_file(self, file: StagedFile) -> None:
        self._staged_bytes -= file.size
        file.path.unlink(missing_ok=True)

    def _check_quota(self, required_bytes: int) -> None:
        file_count = len(self._file_sizes) + sum(map(len, self._staged_files.values()))
        if required_bytes + self._staged_bytes > MAX_UPLOAD_BYTES or file_count >= MAX_UPLOAD_FILES:
            raise UploadTooLargeError(
                f"the page accepts up to {MAX_UPLOAD_BYTES / (1 << 30):g} GB in {MAX_UPLOAD_FILES:,} files; "
                "for more, give the path to seethru view"
            )


def _detect_role(role: FileRole, name: Path) -> FileRole:
    if role != "capture" or len(name.parts) > 1:
        return role
    if name.name == RIG_FILENAME or name.name.endswith(f".{RIG_FILENAME}"):
        return "rig"
    return "gallery" if name.suffix == ".gallery" else role
