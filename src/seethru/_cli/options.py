"""Options that several commands share. Each dataclass is a group of flags, and an argument of the command's job.

The string after a field is its help text.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, is_dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Group, Parameter, Token

from seethru._core.options import OutputFormat, StorageLayout, parse_grid_shape

# The sections of a command's help, in order.
_OUTPUT_GROUP = Group.create_ordered("Output")
BATCH_GROUP = Group.create_ordered("Batch")
JOB_GROUP = Group.create_ordered("Options")
RECURSIVE_PCA_GROUP = Group.create_ordered("The recursive-pca method")
LIGHT_FIELD_GROUP = Group.create_ordered("Light-field files")
GEOMETRY_GROUP = Group.create_ordered("Geometry")

_DEFAULT_PLANE_COUNT = 21
_MAX_PLANE_COUNT = 1000


@Parameter(name="*", group=_OUTPUT_GROUP)
@dataclass(frozen=True)
class OutputOptions:
    """The destination of a command whose output format is fixed, or follows from the path's suffix."""

    path: Annotated[Path, Parameter(name=("--output", "-o"))]
    "Where to write the result."
    force: bool = False
    "Replace earlier results. An input is never replaced."


@Parameter(name="*", group=_OUTPUT_GROUP)
@dataclass(frozen=True)
class ImageOutputOptions(OutputOptions):
    """An output directory, and the format of the images in it."""

    format: OutputFormat | None = None
    "The format of the images. By default PNG, or TIFF for RAW, float and streamed input."
    fingerprint: Annotated[str | None, Parameter(parse=False)] = field(default=None, kw_only=True)
    "A hash of the inputs and options. The report stores it, so that a batch can detect an outdated result."


@Parameter(name="*", group=BATCH_GROUP)
@dataclass(frozen=True, kw_only=True)
class BatchOptions:
    """Where a batch runs, and which scenes it runs again."""

    workers: int | None = None
    "The number of single-threaded processes on this machine. By default, one for each core."
    scheduler: Annotated[str | None, Parameter(metavar="ADDRESS")] = None
    "Run on the Dask cluster at this address. Its workers must see the files under the same paths."
    update: bool = False
    "Replace the results of scenes whose inputs or options have changed. --force runs every scene again."


def flatten_options(options: object) -> dict[str, Any]:
    """Flatten a dataclass of options.

    Args:
        options: A dataclass, whose fields may be nested dataclasses.

    Returns:
        Every value that is not None, by field name.
    """
    values_by_name: dict[str, Any] = {}
    for name, value in vars(options).items():
        values_by_name |= flatten_options(value) if is_dataclass(value) else {name: value}
    return {name: value for name, value in values_by_name.items() if value is not None}


def list_option_paths(options: object) -> list[Path]:
    """Return the paths among the values of the dataclass `options`, such as a rig file or a gallery."""
    return [value for value in flatten_options(options).values() if isinstance(value, Path)]


def _parse_grid_option(_type: object, tokens: Sequence[Token]) -> tuple[int, int]:
    """Parse ROWSxCOLUMNS."""
    grid = parse_grid_shape(tokens[0].value)
    if grid is None or 0 in grid:
        raise ValueError("Give rows x columns, such as 5x11.")
    return grid


def _parse_number_list_option(_type: object, tokens: Sequence[Token]) -> tuple[float, ...]:
    """Parse numbers that are separated by spaces, commas, semicolons or brackets."""
    try:
        return tuple(map(float, re.findall(r"[^\s,;()\[\]]+", " ".join(token.value for token in tokens))))
    except ValueError:
        raise ValueError("Give numbers with spaces or commas between them.") from None


def _parse_plane_range_option(_type: object, tokens: Sequence[Token]) -> tuple[float, ...]:
    """Parse FIRST[:LAST[:COUNT]] into evenly spaced values."""
    text = tokens[0].value.replace("\N{MINUS SIGN}", "-")
    try:
        numbers = [float(part) for part in text.split(":")]
        if len(numbers) == 1:
            numbers += [numbers[0], 1]
        elif len(numbers) == 2:
            numbers.append(_DEFAULT_PLANE_COUNT)
        start, stop, count = numbers
    except ValueError:
        raise ValueError("Give a number such as 1.5, or FIRST:LAST[:COUNT] such as -2:2:21.") from None
    if not (1 <= count <= _MAX_PLANE_COUNT and count == int(count)):
        raise ValueError(f"The third number counts the planes: an integer from 1 to {_MAX_PLANE_COUNT}.")
    return tuple(start + (stop - start) * index / max(count - 1, 1) for index in range(int(count)))


LightFieldPaths = Annotated[
    list[Path], Parameter(help="A directory of views or their files, one image of all views, an array file or a sweep.")
]
PlaneRangeOption = Annotated[
    tuple[float, ...] | None,
    Parameter(converter=_parse_plane_range_option, n_tokens=1, metavar="FIRST[:LAST[:COUNT]]"),
]
NumberListOption = Annotated[
    tuple[float, ...] | None, Parameter(converter=_parse_number_list_option, consume_multiple=1)
]
GridOption = Annotated[
    tuple[int, int] | None, Parameter(converter=_parse_grid_option, n_tokens=1, metavar="ROWSxCOLUMNS")
]


@Parameter(name="*", group=LIGHT_FIELD_GROUP)
@dataclass(frozen=True, kw_only=True)
class LightFieldOptions:
    """How a light field is stored, and the geometry of its views."""

    grid: GridOption = None
    "Rows and columns of views or lenses, if neither the file names nor the rig give them."
    layout: StorageLayout | None = None
    "The layout of a single image file: one view per page, tiled views, lenslets, or elemental images."
    views: Annotated[str | None, Parameter(metavar="ROWSxCOLUMNS|A:B,C:D")] = None
    "Use only the central views, such as 9x9, or rows A up to B and columns C up to D, counted from 0."
    key: str | None = None
    "The array to read from a .mat, .h5 or .npz file that holds several."
    white: Path | None = None
    "An image of uniform white through the same lenses. The lens grid is calibrated from it."
    dark: Path | None = None
    "A dark frame to subtract."
    corners: Annotated[NumberListOption, Parameter(metavar="X,Y X,Y X,Y X,Y")] = None
    "The lens array's four outer corners in pixels, in any order."
    upright: bool = False
    "The elemental images are upright, not inverted as a sensor records them."
    rig: Annotated[Path | None, Parameter(group=GEOMETRY_GROUP)] = None
    "A file that describes the lens array, camera grid or poses."
    pitch_mm: Annotated[float | None, Parameter(group=GEOMETRY_GROUP)] = None
    "The distance between adjacent lenses or cameras."
    gap_mm: Annotated[float | None, Parameter(group=GEOMETRY_GROUP)] = None
    "Lens array: the distance from the lenses to the sensor."
    focal_mm: Annotated[float | None, Parameter(group=GEOMETRY_GROUP)] = None
    "Camera grid: the focal length."
    sensor_width_mm: Annotated[float | None, Parameter(group=GEOMETRY_GROUP)] = None
    "Camera grid: the sensor's width."
    converge_mm: Annotated[float | None, Parameter(group=GEOMETRY_GROUP)] = None
    "Camera grid: the distance of zero disparity, if the cameras converge."
    intrinsics: Annotated[NumberListOption, Parameter(group=GEOMETRY_GROUP, metavar="FX FY CX CY")] = None
    "Posed views: the focal length in pixels; or FX, FY and the principal point, from the first pixel's centre."
    distortion: Annotated[NumberListOption, Parameter(group=GEOMETRY_GROUP, metavar="K1 K2 ...")] = None
    "Posed views: OpenCV's k1, k2, then any of p1, p2, k3 to k6."
    reference: Annotated[str | None, Parameter(group=GEOMETRY_GROUP, metavar="VIEW")] = None
    "Posed views: the view that results are aligned to, by file name or counted from 0."
