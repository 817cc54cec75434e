"""Listing and sorting input files, and the manifests that distinguish seethru's results from them.

A file name alone does not identify a result, because users keep their edits in the same directory.
"""

import glob
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path

from seethru._core.errors import InputError
from seethru._io.reading import translate_read_errors

PathLike = str | os.PathLike[str]

REPORT_FILENAME = "report.json"
"""Marks an output directory as complete, so it is removed first and written last."""
MANIFEST_FILENAME = ".seethru-results.json"
"""Lists the results that the directory's report does not list, or all of them if there is no report."""
BATCH_SUMMARY_FILENAME = "summary.csv"

_CAPTURE_NAME_PATTERN = re.compile(r"view_\d|capture\.")  # outputs of `convert` and `simulate`, which are valid inputs
_WILDCARD_PATTERN = re.compile(r"[*?]|\[.+]")
# Written beside captures by cameras (telemetry, proxies, thumbnails, voice memos), editors and seethru.
_SIDECAR_PATTERN = re.compile(
    r"\.(xmp|aae|srt|lrf|lrv|thm|wav|xml|json|txt|csv|md|pp3|dop|on1|acr|arp|gpx)", re.IGNORECASE
)
_SYSTEM_FILENAMES = {"thumbs.db", "desktop.ini", "__macosx"}
# Locales sort punctuation by its code point, before all digits, or not at all. Each replacement emulates one rule.
_PUNCTUATION_REPLACEMENTS = (r"\g<0>", " ", "")


def read_manifest(path: Path) -> set[str]:
    """Return the file names in a report or manifest, including its own; empty for a missing or unrelated file."""
    try:
        content = json.loads(path.read_bytes())
        return {path.name, *map(str, content["files"])} if "seethru" in content else set()
    except OSError, ValueError, LookupError, TypeError, RecursionError:
        return set()


def write_manifest(directory: Path, names: Iterable[str]) -> None:
    """Write the file `MANIFEST_FILENAME` in `directory`, listing `names` as results."""
    manifest = {"seethru": "These are results, which a forced run may replace.", "files": sorted(names)}
    temporary_path = directory / f"{MANIFEST_FILENAME}.new"  # an interrupted write must not lose the earlier list
    temporary_path.write_text(json.dumps(manifest, indent=2) + "\n", "ascii")
    temporary_path.replace(directory / MANIFEST_FILENAME)


def list_output_names(directory: Path) -> set[str]:
    """Return the names of the files and subdirectories that seethru wrote in `directory`."""
    return read_manifest(directory / REPORT_FILENAME) | read_manifest(directory / MANIFEST_FILENAME)


def list_derived_output_names(directory: Path) -> set[str]:
    """Return the names of the results in `directory`, except converted or simulated captures."""
    return {name for name in list_output_names(directory) if not _CAPTURE_NAME_PATTERN.match(name)}


def is_output_directory(path: Path) -> bool:
    """Return whether a directory holds only results: a job's, a batch's, or collected images.

    Users often keep one next to their captures.
    """
    try:
        entries = [entry for entry in path.iterdir() if is_user_file(entry)]
    except OSError:
        return False
    contents = [entry for entry in entries if not is_sidecar(entry)]  # a photo catalogue may have added sidecars
    if output_names := list_derived_output_names(path):
        return all(entry.name in output_names for entry in contents)
    return all(map(is_output_directory, contents)) if contents else path / BATCH_SUMMARY_FILENAME in entries


def is_user_file(path: Path) -> bool:
    """Return False for hidden files and for the metadata files of file managers and archivers."""
    return not path.name.startswith(".") and path.name.casefold() not in _SYSTEM_FILENAMES


def is_sidecar(path: Path) -> bool:
    """Return whether `path` is a file that describes a capture, or the file manager's own."""
    return bool(_SIDECAR_PATTERN.fullmatch(path.suffix)) or path.name.casefold() in _SYSTEM_FILENAMES


def get_natural_sort_key(path: Path) -> tuple[list[str | int], str]:
    """Return a sort key that compares runs of digits as numbers, so that frame2 precedes frame10."""
    parts = re.split(r"([0-9]+)", str(path).casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], str(path)


def sort_naturally(paths: list[Path]) -> list[Path]:
    """Undo a shell's lexicographic order, which puts frame10 before frame2.

    Args:
        paths: Files in the order in which they were passed.

    Returns:
        The paths in natural order if they form one numbered series and are sorted as in some locale. Otherwise the
        order may be intentional, and `paths` is returned unchanged.
    """
    series_names = {re.sub(r"[\W\d_]", "", str(path).casefold().removesuffix(path.suffix.casefold())) for path in paths}
    if len(series_names) != 1:
        return paths
    for replacement in _PUNCTUATION_REPLACEMENTS:
        collation_keys = [re.sub(r"[\W_]", replacement, str(path).casefold()) for path in paths]
        if collation_keys == sorted(collation_keys):
            return sorted(paths, key=get_natural_sort_key)
    return paths


def expand_wildcards(patterns: Iterable[PathLike]) -> list[Path]:
    """Replace each wildcard by its matches, because Windows shells leave that to the program.

    Args:
        patterns: Paths or glob patterns. The name of an existing file is never treated as a pattern.

    Returns:
        The paths in the same order, with each pattern's matches in natural order.

    Raises:
        InputError: A pattern matches no file.
    """
    paths = []
    for path in map(Path, patterns):
        if os.path.lexists(path) or not _WILDCARD_PATTERN.search(str(path)[len(path.drive) :]):
            paths.append(path)
            continue
        # A bracket either opens a character class or is a literal part of a directory name.
        matching_names = glob.glob(str(path)) or glob.glob(str(path).replace("[", "[[]"))  # noqa: PTH207
        matching_paths = sorted(filter(is_user_file, map(Path, matching_names)), key=get_natural_sort_key)
        if not matching_paths:
            raise InputError(f"no file matches {path}")
        paths += matching_paths
    return paths


def select_input_paths(inputs: object) -> tuple[Path, ...]:
    """Return the absolute paths, with wildcards expanded, in an argument that may also be or hold arrays or None."""
    items = inputs if isinstance(inputs, list | tuple) else [inputs]
    paths = expand_wildcards(item for item in items if isinstance(item, str | os.PathLike))
    return tuple(path.absolute() for path in paths)


def is_same_file(first: PathLike, second: PathLike) -> bool:
    """Return whether two paths lead to one existing file, however they are spelled."""
    try:
        return Path(first).samefile(second)
    except OSError, ValueError:
        return False


def list_files(directory: Path, suffixes: frozenset[str]) -> list[Path]:
    """List a directory's files in natural order, without hidden ones such as macOS's `._` files.

    Args:
        directory: The directory to list, without its subdirectories.
        suffixes: The accepted suffixes, in lower case and with the dot.
    """
    with translate_read_errors(directory):
        paths = [path for path in directory.iterdir() if path.suffix.lower() in suffixes and path.name[0] != "."]
        return sorted((path for path in paths if not path.is_dir()), key=get_natural_sort_key)


def list_subdirectories(parent: Path) -> list[Path]:
    """List the subdirectories of `parent` in natural order, without hidden, system and output directories."""
    with translate_read_errors(parent):
        directories = (path for path in parent.iterdir() if path.is_dir() and is_user_file(path))
        return sorted((path for path in directories if not is_output_directory(path)), key=get_natural_sort_key)
