"""A result's output directory: its images, summary.png and report.json, written atomically."""

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from seethru import __version__
from seethru._core.arrays import Array
from seethru._core.errors import OutputError
from seethru._core.images import Encoding
from seethru._core.options import FORMAT_SUFFIXES, OutputFormat
from seethru._io.image_reader import VIDEO_SUFFIXES
from seethru._io.image_writer import ENCODING_8_BIT, select_lossless_suffix, write_image
from seethru._io.paths import REPORT_FILENAME
from seethru._io.preview import encode_montage_png
from seethru._io.writing import stage_directory


class ResultWriter:
    """Writes a result's files.

    Attributes:
        path: The staging directory. A job may also write files into it directly.
        format: The requested format of the images, or None for a lossless one.
    """

    def __init__(self, path: Path, format: OutputFormat | None, header: dict[str, Any]) -> None:
        self.path = path
        self.format = format
        self._suffix = FORMAT_SUFFIXES.get(format or "")
        self._header = header
        self._map_encoding = ENCODING_8_BIT
        self._start_time = time.perf_counter()

    def get_image_path(self, name: str, encoding: Encoding) -> Path:
        """Return the path for the stem `name`, in the requested format or else one that is lossless for `encoding`."""
        return self.path / f"{name}{self._suffix or select_lossless_suffix(encoding)}"

    def write_image(self, name: str, image: Array, encoding: Encoding = ENCODING_8_BIT) -> None:
        """Write an (H, W[, C]) `image` with the bit depth and profile of `encoding`. Later maps take its DPI."""
        self._map_encoding = Encoding(bits=8, dpi=encoding.dpi)
        write_image(self.get_image_path(name, encoding), image, encoding)

    def write_fraction_map(self, name: str, fraction: Array) -> None:
        """Write an (H, W) map in [0, 1] as `<name>.png`, which is black only where `fraction` is exactly zero."""
        write_image(
            self.path / f"{name}.png", np.where(fraction > 0, np.maximum(fraction, 1 / 255), 0), self._map_encoding
        )

    def write_summary(self, images: Mapping[str, Array], *, column_count: int | None = None, inputs: int = 0) -> None:
        """Write summary.png, a labeled montage.

        Args:
            images: (H, W[, 3]) sRGB images by label, such as `render_preview` returns.
            column_count: The number of columns. By default it follows from the images.
            inputs: How many of the leading images are inputs. The results then start a new row.
        """
        (self.path / "summary.png").write_bytes(
            encode_montage_png(images, column_count=column_count, input_count=inputs)
        )

    def write_report(self, result: Mapping[str, Any]) -> None:
        """Write report.json, with the request, the file names, the duration and `result`. Call this last."""
        file_names = sorted(file.name for file in self.path.iterdir())
        seconds = round(time.perf_counter() - self._start_time, 3)
        report = {**self._header, "files": file_names, "seconds": seconds, "result": result}
        # JSON has no NaN or infinity; reading them back as null keeps the file valid for every parser.
        finite_report = json.loads(json.dumps(report, default=_convert_to_json_value), parse_constant=lambda _: None)
        (self.path / REPORT_FILENAME).write_text(json.dumps(finite_report, indent=2) + "\n", "ascii")


@contextmanager
def stage_result_directory(
    output_directory: Path,
    header: Mapping[str, Any],
    *,
    format: OutputFormat | None = None,
    force: bool = False,
    protected_paths: Sequence[Path] = (),
    file_stem_pattern: str = "",
) -> Iterator[ResultWriter]:
    """Stage a result, which moves to `output_directory` only if the block completes.

    Args:
        output_directory: The destination.
        header: The report's leading entries, such as "job", "inputs" and "options".
        format: The format of the images, or None for a lossless one.
        force: Replace an existing result, which is otherwise rejected before the block runs.
        protected_paths: Files, or directories of files, that are never replaced.
        file_stem_pattern: A regular expression for the stems of the files, except the summary and the report.

    Yields:
        The writer of the staging directory.
    """
    output_pattern = r"summary\.png|report\.json"
    if file_stem_pattern:
        output_pattern += rf"|({file_stem_pattern})\.(png|tif|jpg|pfm|json|csv|npz|gif|webp|svg|pdf|md)"
    with stage_directory(
        output_directory, force=force, inputs=protected_paths, output_pattern=output_pattern
    ) as staging_directory:
        yield ResultWriter(staging_directory, format, {"seethru": __version__, **header})


def validate_output_directory_name(path: Path) -> None:
    """Raise OutputError if a directory would be created under a video's name, such as clean.mp4.

    An image's name is allowed, because scripts name each result directory after its input.
    """
    if path.suffix.lower() in VIDEO_SUFFIXES and not path.exists():
        raise OutputError(
            f"{path} is the name of a video, but the result is a directory of still images; "
            f"give a directory's name, such as {path.with_suffix('')}"
        )


def _convert_to_json_value(value: object) -> object:
    """Convert a NumPy value to lists and numbers, and anything else to a string."""
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)
