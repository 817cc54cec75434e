"""Helpers for all readers: error translation, size-limited text and JSON input, and format version checks."""

import json
import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from seethru._core.errors import InputError, SeethruError
from seethru._io.containers import is_truncated
from seethru._io.limits import MAX_TEXT_BYTES

_MAX_ERROR_DETAIL_LENGTH = 120  # characters of a decoder's message
# FFmpeg's "invalid data" counts only from a codec; a demuxer says it of any other format.
_DAMAGE_PATTERN = re.compile(
    r"(?i)truncat|corrupt|premature|end of (file|data)|"
    r"\beof\b|\bcrc|checksum|bad.data|not enough|invalid data.*avcodec_"
)
_JSON_EXCERPT_RADIUS = 12  # characters on each side of a syntax error


@contextmanager
def translate_read_errors(name: object) -> Iterator[None]:
    """Convert any exception in the block to a one-line InputError, since decoders raise arbitrary types.

    Args:
        name: The input that the block reads, as the message names it.
    """
    try:
        yield
    except SeethruError:
        raise
    except FileNotFoundError as error:
        raise InputError(f"{name} does not exist") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{name} contains text that is not UTF-8; save it as UTF-8") from error
    except MemoryError as error:
        raise InputError(f"{name} does not fit in the available memory; use fewer or smaller images") from error
    except (PermissionError, IsADirectoryError, NotADirectoryError) as error:
        raise InputError(f"{name} cannot be read: {error.strerror}") from error
    except Exception as error:
        detail = " ".join(str(error).split())[:_MAX_ERROR_DETAIL_LENGTH] or type(error).__name__
        if _shows_damage(name, error):
            raise InputError(f"{name} is damaged or cut short ({detail})") from error
        raise InputError(f"{name} could not be decoded ({detail}); convert it to another format") from error


def _shows_damage(name: object, error: Exception) -> bool:
    """Return whether there is evidence of damage. A decoder also fails on intact files whose features it lacks."""
    if isinstance(error, EOFError | struct.error | zlib.error) or _DAMAGE_PATTERN.search(
        str(error).replace(str(name), "")
    ):
        return True
    with suppress(OSError, ValueError):
        return is_truncated(Path(str(name)))
    return False


def read_text(path: Path) -> str:
    """Read a UTF-8 text file, with or without a byte order mark, of at most `MAX_TEXT_BYTES`."""
    with translate_read_errors(path):
        return _read_limited_bytes(path).decode("utf-8-sig")


def read_json(path: Path) -> Any:
    """Parse a JSON file in UTF-8, UTF-16 or UTF-32. Conflicting duplicate keys raise InputError."""

    def reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, value in pairs:
            if key in values and values[key] != value:
                raise InputError(f"{path} gives {key!r} twice; remove one")
            values[key] = value
        return values

    with translate_read_errors(path):
        try:
            return json.loads(_read_limited_bytes(path), object_pairs_hook=reject_duplicate_keys)
        except json.JSONDecodeError as error:
            if not error.doc.strip():
                raise InputError(f"{path} is empty") from error
            excerpt = error.doc[max(error.pos - _JSON_EXCERPT_RADIUS, 0) : error.pos + _JSON_EXCERPT_RADIUS]
            raise InputError(
                f"{path} is not valid JSON at line {error.lineno}, column {error.colno}, near {excerpt!r}: {error.msg} "
                "(JSON has no comments, trailing commas or decimal commas)"
            ) from error


def _read_limited_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        content = file.read(MAX_TEXT_BYTES + 1)
    if len(content) > MAX_TEXT_BYTES:
        raise InputError(f"{path} is past the limit of {MAX_TEXT_BYTES >> 20} MiB for a text file")
    return content


def check_format_version(name: object, file_type: str, version: object, max_version: int) -> None:
    """Raise InputError unless this release can read the format version.

    Args:
        name: The file, as the message names it.
        file_type: The noun for the format, such as "rig file".
        version: The unvalidated value of the file's "version" key.
        max_version: The latest supported version.
    """
    if not isinstance(version, int | float) or not version >= 1:
        raise InputError(f'{name}: "version" must be a number such as {max_version}, not {version!r}')
    if version > max_version:
        raise InputError(f"{name} is a {file_type} of version {version!r}, from a newer seethru; upgrade to read it")
