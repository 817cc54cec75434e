"""Atomic output of files and directories, and the CSV and JSON text formats.

Output is written in a hidden staging directory and then renamed, so a failed run leaves no partial result. An existing
result is replaced only with `force`, and an input is never replaced.
"""

import csv
import hashlib
import io
import json
import os
import re
import secrets
import shutil
import socket
import stat
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seethru._core.errors import OutputError
from seethru._io.paths import (
    MANIFEST_FILENAME,
    REPORT_FILENAME,
    PathLike,
    list_output_names,
    read_manifest,
    write_manifest,
)

_MAX_NAME_PREFIX_LENGTH = 40  # characters of the output name in a hidden name, which must stay within 255 bytes
_SUMMARY_FILENAMES = {REPORT_FILENAME, "summary.png"}  # stale once the results that they describe are removed
_STAGING_NAME_PATTERN = re.compile(
    r"\.(?P<name>.*)\.partial-(?P<process_id>\d{1,9})-(?P<owner_hash>[0-9a-f]{12})-[0-9a-f]{8}", re.DOTALL
)
_LOCK_TIMEOUT_SECONDS = 1800
_FORMULA_PREFIXES = ("=", "+", "-", "@")
_UNCHANGED_OWNER_ID = -1  # as an argument of os.chown


def check_output_file(path: PathLike, *, force: bool = False, inputs: Iterable[PathLike] = ()) -> None:
    """Raise the OutputError that `stage_file` would raise for the same arguments, before any computation starts."""
    path = Path(path)
    with _translate_write_errors(path):
        if path.is_dir():
            raise OutputError(f"{path} is a directory; give a file name")
        if path.exists() and not path.is_file():
            raise OutputError(f"{path} is not a regular file; give another name")
        _check_replaceable([path] if os.path.lexists(path) else [], force, inputs)
        _check_writable(path.parent, path)


def check_output_directory(
    path: PathLike,
    *,
    force: bool = False,
    inputs: Iterable[PathLike] = (),
    exclusive_pattern: str = "",
    output_pattern: str = "",
) -> None:
    """Raise the OutputError that `stage_directory` would raise for the same arguments, before any computation."""
    path = Path(path)
    with _translate_write_errors(path):
        _check_writable(path, path)
        conflicting_names = _match_filenames(path, f"{exclusive_pattern}|{output_pattern}")
        if force:
            conflicting_names &= list_output_names(path)
        _check_replaceable([path / name for name in sorted(conflicting_names)], force, inputs)


@contextmanager
def stage_file(path: PathLike, *, force: bool = False, inputs: Iterable[PathLike] = ()) -> Iterator[Path]:
    """Yield a hidden path with the same suffix, which is renamed to `path` if the block succeeds.

    Args:
        path: The output file. Missing parent directories are created.
        force: Replace an existing file.
        inputs: Files, or directories of files, that are never replaced.

    Raises:
        OutputError: `path` exists without `force`, is an input, or cannot be written.
    """
    path, inputs = Path(path), list(inputs)
    check_output_file(path, force=force, inputs=inputs)
    with _translate_write_errors(path), _create_staging_directory(path, path.parent) as staging:
        yield staging.staged_path
        staging.validate_exists()
        check_output_file(path, force=force, inputs=inputs)
        path.parent.mkdir(parents=True, exist_ok=True)
        _copy_permissions(path, staging.staged_path)
        staging.staged_path.replace(path)


@contextmanager
def stage_directory(
    path: PathLike,
    *,
    force: bool = False,
    inputs: Iterable[PathLike] = (),
    exclusive_pattern: str = "",
    output_pattern: str = "",
) -> Iterator[Path]:
    """Yield a hidden directory whose files are moved into `path` if the block succeeds.

    A new directory appears in one rename. In an existing one, files that are not results are left unchanged.

    Args:
        path: The output directory.
        force: Replace earlier results.
        inputs: Files, or directories of files, that are never replaced.
        exclusive_pattern: As `output_pattern`, for files that are read as a set, such as views. A matching file that
            is not a result is an error even with `force`.
        output_pattern: A regular expression for the full name of any file that this type of job writes. Matching
            files are rejected before the block starts or, with `force`, removed if an earlier run listed them.

    Raises:
        OutputError: An existing file conflicts with the results, or `path` cannot be written.
    """
    path, inputs = Path(path), list(inputs)
    check_output_directory(
        path, force=force, inputs=inputs, exclusive_pattern=exclusive_pattern, output_pattern=output_pattern
    )
    with _translate_write_errors(path), _create_staging_directory(path, path) as staging:
        staged_directory = staging.staged_path
        staged_directory.mkdir()
        yield staged_directory
        staging.validate_exists()
        replaced_names = _find_replaced_files(path, staged_directory, f"{exclusive_pattern}|{output_pattern}")
        _check_replaceable(sorted(path / name for name in replaced_names), force, inputs)
        if unrelated_names := _match_filenames(path, exclusive_pattern) - replaced_names:
            raise OutputError(
                f"{path / min(unrelated_names)} would be read as part of the result; move it or write elsewhere"
            )
        _stage_manifest(path, staged_directory, replaced_names)
        if path.exists():
            replaced_names |= _match_filenames(path, re.escape(MANIFEST_FILENAME))
            _swap_files(path, staged_directory, staging.backup_directory, replaced_names)
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            staged_directory.rename(path)


@contextmanager
def lock_file(path: Path) -> Iterator[None]:
    """Hold an exclusive lock on `path` across processes and hosts, so that no concurrent update is lost.

    Raises:
        OutputError: Another run holds the lock for longer than the timeout.
    """
    from filelock import SoftFileLock, Timeout  # a soft lock works across hosts and leaves no file behind

    lock_path = _find_existing_ancestor(path.parent) / _format_hidden_name(path, "lock")
    try:
        acquired_lock = SoftFileLock(lock_path, timeout=_LOCK_TIMEOUT_SECONDS).acquire()
    except Timeout as error:
        raise OutputError(f"another run is changing {path}; if none is, remove {lock_path}") from error
    with acquired_lock:
        yield


def remove_abandoned_staging(
    directory: Path, output_names: Iterable[str] = (), *, finished_names: Iterable[str] = ()
) -> None:
    """Remove the staging directories in `directory` that belong to killed runs on this host.

    Args:
        directory: The directory to search, which need not exist.
        output_names: The outputs that may have been staged. Only a long name, which is cut short, must be listed.
        finished_names: Outputs that exist by now. Their staging directories are removed whichever host made them,
            because a run that is still alive there would only repeat finished work.
    """
    known_hashes = set(map(_compute_owner_hash, output_names))
    finished_names = {name for name in finished_names if len(name) < _MAX_NAME_PREFIX_LENGTH}
    for path in directory.glob(".*.partial-*"):
        if match := _STAGING_NAME_PATTERN.fullmatch(path.name):
            is_local = match["owner_hash"] in {*known_hashes, _compute_owner_hash(match["name"])}
            if not _is_process_running(int(match["process_id"])) if is_local else match["name"] in finished_names:
                _StagingDirectory(directory / match["name"], path).remove()


def write_bytes(path: PathLike, content: bytes, *, force: bool = False, inputs: Iterable[PathLike] = ()) -> None:
    """Write `content` to one file atomically. The other arguments are those of `stage_file`."""
    with stage_file(path, force=force, inputs=inputs) as staged_path:
        staged_path.write_bytes(content)


def write_csv(path: PathLike, rows: Sequence[Mapping[str, object]], *, force: bool = False) -> None:
    """Write a UTF-8 table atomically, escaping text that a spreadsheet would evaluate as a formula.

    Args:
        path: The output file.
        rows: Cell values by column name. The header is the union of all rows' keys.
        force: Replace an existing file.
    """
    write_bytes(path, format_csv(rows).encode(), force=force)


def format_csv(rows: Sequence[Mapping[str, object]]) -> str:
    """Return the text that `write_csv` writes for `rows`."""
    columns = list(dict.fromkeys(name for row in rows for name in row))
    text = io.StringIO(newline="")
    # Quoting all text also stops a spreadsheet that splits at semicolons from finding a formula inside a cell.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_escape_formula, columns))
    writer.writerows([_escape_formula(row.get(name, "")) for name in columns] for row in rows)
    return text.getvalue().encode(errors="backslashreplace").decode()


def format_json_object(entries: Mapping[str, Any]) -> str:
    """Return `entries` as a JSON object with one top-level entry on each line. NaN raises ValueError."""
    lines = [f"  {json.dumps(name)}: {json.dumps(value, allow_nan=False)}" for name, value in entries.items()]
    return "{\n" + ",\n".join(lines) + "\n}\n"


def _escape_formula(cell: object) -> object:
    """Prefix an apostrophe, which marks a cell as text, if the cell could be evaluated as a formula."""
    # Some spreadsheets skip leading whitespace, and treat full-width signs as ASCII ones.
    if isinstance(cell, str) and unicodedata.normalize("NFKC", cell).lstrip().startswith(_FORMULA_PREFIXES):
        return f"'{cell}"
    return cell


@dataclass(frozen=True)
class _StagingDirectory:
    """The private `directory` in which one run prepares `output_path`."""

    output_path: Path
    directory: Path

    @property
    def staged_path(self) -> Path:
        """The path to write the output to."""
        return self.directory / f"new{self.output_path.suffix[:_MAX_NAME_PREFIX_LENGTH]}"

    @property
    def backup_directory(self) -> Path:
        """Holds the replaced files until the replacement has succeeded."""
        return self.directory / "old"

    def validate_exists(self) -> None:
        """Raise OutputError if the directory was removed. Writers recreate missing parents, which would hide that."""
        if not self.backup_directory.is_dir():
            raise OutputError(
                f"cannot write {self.output_path}: another program removed its temporary files; run it again"
            )

    def remove(self) -> None:
        """Delete the directory, starting with the backup so that a running owner's `validate_exists` fails."""
        shutil.rmtree(self.backup_directory, ignore_errors=True)
        shutil.rmtree(self.directory, ignore_errors=True)


@contextmanager
def _create_staging_directory(output_path: Path, target_directory: Path) -> Iterator[_StagingDirectory]:
    """Yield a temporary directory on the target's file system, after removing those of killed runs."""
    parent = _find_existing_ancestor(target_directory)
    remove_abandoned_staging(parent, [output_path.name])
    prefix, owner_hash = _format_hidden_name(output_path, "partial"), _compute_owner_hash(output_path.name)
    staging = _StagingDirectory(output_path, parent / f"{prefix}-{os.getpid()}-{owner_hash}-{secrets.token_hex(4)}")
    try:
        staging.directory.mkdir()
        with suppress(OSError):  # some file systems have no permissions
            # The replaced files may be private.
            staging.directory.chmod(staging.directory.stat().st_mode & ~(stat.S_IRWXG | stat.S_IRWXO))
        staging.backup_directory.mkdir()
        yield staging
    finally:
        staging.remove()


def _compute_owner_hash(output_name: str) -> str:
    """A process ID is meaningful only on its host, and several hosts may share a directory."""
    return hashlib.sha256(os.fsencode(f"{socket.gethostname()}/{output_name}")).hexdigest()[:12]


def _format_hidden_name(output_path: Path, purpose: str) -> str:
    return f".{output_path.name[:_MAX_NAME_PREFIX_LENGTH]}.{purpose}"


def _is_process_running(process_id: int) -> bool:
    if os.name != "posix":  # on Windows, signal 0 is Ctrl-C
        return True
    try:
        os.kill(process_id, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True


def _find_replaced_files(directory: Path, staged_directory: Path, output_pattern: str) -> set[str]:
    """Return the names that the staged files overwrite, and the other results of the same type of job."""
    listed_names = list_output_names(directory)
    overwritten_names = {
        name for name in _list_files_recursively(staged_directory) if os.path.lexists(directory / name)
    }
    # Without a manifest, results are indistinguishable from other files, and `force` replaces those of the same name.
    unlisted_names = [name for name in overwritten_names if Path(name).parts[0] not in listed_names]
    if listed_names and unlisted_names:
        raise OutputError(
            f"{directory / min(unlisted_names)} is not among the earlier results; move it or write elsewhere"
        )
    stale_names = _match_filenames(directory, output_pattern) & listed_names
    if stale_names:
        stale_names |= {name for name in _SUMMARY_FILENAMES & listed_names if (directory / name).is_file()}
    return overwritten_names | stale_names


def _stage_manifest(directory: Path, staged_directory: Path, replaced_names: set[str]) -> None:
    """Write a manifest of the retained and staged results that the staged report does not list, if there are any."""
    earlier_names = list_output_names(directory) - replaced_names - {MANIFEST_FILENAME}
    retained_names = {name for name in earlier_names if (directory / name).exists()}
    staged_names = {file.name for file in staged_directory.iterdir()}
    if unreported_names := (retained_names | staged_names) - read_manifest(staged_directory / REPORT_FILENAME):
        write_manifest(staged_directory, unreported_names)


def _swap_files(directory: Path, staged_directory: Path, backup_directory: Path, replaced_names: set[str]) -> None:
    """Move the replaced files out, the report first, and then the staged files in, the report last."""
    staged_names = sorted(_list_files_recursively(staged_directory), key=_is_report)
    for name in staged_names:
        _copy_permissions(directory / name, staged_directory / name)
    backup_names = sorted(replaced_names, key=_is_report, reverse=True)
    renames = [(directory / name, backup_directory / str(index)) for index, name in enumerate(backup_names)]
    renames += [(staged_directory / name, directory / name) for name in staged_names]
    _rename_with_rollback(renames)


def _is_report(name: str) -> bool:
    return name == REPORT_FILENAME


def _list_files_recursively(directory: Path) -> list[str]:
    return [str(file.relative_to(directory)) for file in directory.rglob("*") if not file.is_dir()]


def _copy_permissions(source: Path, target: Path) -> None:
    """Copy the owner, mode and access control list, as far as the user's rights and the file system allow."""
    if not source.is_file():
        return
    if hasattr(os, "chown"):
        # Set the group alone first, because only an administrator may change the owner.
        for owner_id in (_UNCHANGED_OWNER_ID, source.stat().st_uid):
            with suppress(OSError):
                os.chown(target, owner_id, source.stat().st_gid)
    with suppress(OSError):
        shutil.copystat(source, target)
    os.utime(target)


def _rename_with_rollback(renames: list[tuple[Path, Path]]) -> None:
    """Apply all (source, target) renames or, after any exception, revert the completed ones."""
    started_renames = []
    try:
        for source, target in renames:
            target.parent.mkdir(parents=True, exist_ok=True)
            started_renames.append((source, target))
            source.replace(target)
    except BaseException:
        for source, target in reversed(started_renames):
            if not os.path.lexists(source):
                target.replace(source)
        raise


def _match_filenames(directory: Path, pattern: str) -> set[str]:
    if not directory.is_dir():
        return set()
    return {file.name for file in directory.iterdir() if re.fullmatch(pattern, file.name) and not file.is_dir()}


def _find_existing_ancestor(directory: Path) -> Path:
    """Return the directory if it exists, or else its nearest existing ancestor."""
    directory = directory.absolute()
    return next(path for path in (directory, *directory.parents) if path.exists())


def _check_writable(directory: Path, output_path: Path) -> None:
    ancestor = _find_existing_ancestor(directory)
    if not ancestor.is_dir():
        raise OutputError(f"cannot write {output_path}: {ancestor} is a file, not a directory")
    if not os.access(ancestor, os.W_OK | os.X_OK):
        raise OutputError(f"cannot write {output_path}: {ancestor} is read-only; choose another directory")


def _get_file_id(path: Path) -> tuple[int, int] | None:
    """Return the device and inode, which identify a file regardless of links and letter case."""
    with suppress(OSError):
        status = path.stat()
        return status.st_dev, status.st_ino
    return None


def _check_replaceable(existing_paths: list[Path], force: bool, inputs: Iterable[PathLike]) -> None:
    if not existing_paths:
        return
    # Any file in an input directory may have been read.
    input_files = [file for path in map(Path, inputs) for file in (path.iterdir() if path.is_dir() else [path])]
    input_ids = set(map(_get_file_id, input_files)) - {None}
    for path in existing_paths:
        if _get_file_id(path) in input_ids:
            raise OutputError(f"{path} is among the inputs, and is never overwritten; write the result elsewhere")
        if path.is_dir():
            raise OutputError(f"{path} is a directory with the name of a result file; move it or write elsewhere")
    if not force:
        raise OutputError(f"{existing_paths[0]} already exists; write elsewhere, or replace it", force=True)


@contextmanager
def _translate_write_errors(path: Path) -> Iterator[None]:
    """Convert an OSError to an OutputError that names `path`, the user's path, rather than a staging path."""
    try:
        yield
    except OSError as error:
        if isinstance(error, OutputError) and error.__cause__ is None:
            raise
        cause = error.__cause__ if isinstance(error, OutputError) else error
        raise OutputError(f"cannot write {path}: {getattr(cause, 'strerror', None) or cause}") from cause
