"""A batch's summary, as a table in the terminal and as summary.csv. Resuming never reads it."""

import csv
import hashlib
import io
import itertools
import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from seethru._cli.batch.scenes import SceneResult
from seethru._cli.terminal import escape_terminal_text
from seethru._io.writing import format_csv, write_csv

_CSV_COLUMNS = ("scene", "status", "seconds", "message")
_CHECKSUM_COLUMN = "checksum"
_CHECKSUM_LENGTH = 12  # hexadecimal digits
_MAX_NAME_COLUMN_WIDTH = 40  # characters; a longer name shifts only its own row


def format_result_table(results: Sequence[SceneResult]) -> list[str]:
    """Return the lines of a table with a row for each of `results`, followed by the count of each status."""
    rows = [("scene", "status", "grade", "seconds", "message")]
    for result in results:
        seconds = "" if result.seconds is None else f"{result.seconds:.1f}"
        grade = result.metrics.get("trust", "")
        rows.append((escape_terminal_text(result.scene), result.status, grade, seconds, result.message))
    name_width = min(max(len(row[0]) for row in rows), _MAX_NAME_COLUMN_WIDTH)
    counts = Counter(result.status for result in results)
    return [
        *("{:<{}}  {:<7}  {:<5}  {:>7}  {}".format(name, name_width, *cells) for name, *cells in rows),
        "",
        f"{counts['done']} done, {counts['skipped']} skipped as already finished, {counts['failed']} failed.",
    ]


def build_summary_row(result: SceneResult) -> dict[str, Any]:
    """Return the standard columns, followed by the scene's metrics."""
    columns = {name: getattr(result, name) for name in _CSV_COLUMNS}
    return columns | {name: value for name, value in result.metrics.items() if name not in columns}


def write_summary(path: Path, results: Sequence[SceneResult]) -> Path | None:
    """Write `results` as a CSV file, whose last column is a checksum that reveals later edits.

    Returns:
        The path to which an existing file was renamed, if it is not exactly a table that a batch wrote.
    """
    backup_path = None
    if path.is_file() and not _is_unedited(path):
        candidates = (path.with_stem(f"{path.stem}-edited-{number}") for number in itertools.count(1))
        backup_path = path.rename(next(candidate for candidate in candidates if not candidate.exists()))
    rows = [build_summary_row(result) for result in results]
    checksum = _compute_checksum(_parse_csv(format_csv(rows)))
    columns = dict.fromkeys((name for row in rows for name in row), "")
    write_csv(path, [columns | row | {_CHECKSUM_COLUMN: checksum} for row in rows], force=True)
    return backup_path


def _is_unedited(path: Path) -> bool:
    """A spreadsheet's own quoting, line endings and byte order mark are not edits."""
    try:
        table = _parse_csv(path.read_bytes().decode("utf-8-sig"))
        checksum = _compute_checksum([row[:-1] for row in table])
    except UnicodeDecodeError, csv.Error:
        return False
    return len(table) > 1 and [row[-1] for row in table] == [_CHECKSUM_COLUMN, *[checksum] * (len(table) - 1)]


def _parse_csv(text: str) -> list[list[str]]:
    return [row for row in csv.reader(io.StringIO(text, newline="")) if row]


def _compute_checksum(table: list[list[str]]) -> str:
    """The leading letter keeps a spreadsheet from reading it as a number."""
    return "x" + hashlib.sha256(json.dumps(table).encode()).hexdigest()[:_CHECKSUM_LENGTH]
