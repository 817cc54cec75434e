"""The options for reading a light field, and the embedded metadata that supplies their defaults.

Options come from the caller, a rig file and the metadata that seethru embeds in the files that it writes, in that
order of precedence.
"""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from PIL import ExifTags

from seethru._core.arrays import Array
from seethru._core.errors import InputError
from seethru._core.geometry import Geometry, LensArray, Poses, Sweep
from seethru._core.images import Encoding, ImageStack
from seethru._core.progress import ProgressCallback
from seethru._io.limits import MAX_VIEWS, check_item_count
from seethru._io.metadata import parse_exif_directories, serialize_exif
from seethru._io.reading import read_json, translate_read_errors
from seethru._io.rig import build_geometry, format_rig, parse_geometry, parse_grid, parse_rig_settings

_EXIF_IFD = ExifTags.IFD.Exif
_USER_COMMENT_TAG = ExifTags.Base.UserComment
_ASCII_PREFIX = b"ASCII\0\0\0"  # the character code that begins an EXIF UserComment
_METADATA_PREFIX = b'{"seethru light field": '


@dataclass(frozen=True)
class LightFieldMetadata:
    """What seethru embeds in a light field's file so that it can be read with no options.

    Attributes:
        layout: "views" or one of `IMAGE_LAYOUTS`.
        grid: Rows and columns of views.
        geometry: The capture geometry; None for an uncalibrated grid.
    """

    layout: str
    grid: tuple[int, int]
    geometry: Geometry | None

    def to_bytes(self) -> bytes:
        """Serialize as JSON."""
        values = {"layout": self.layout, "grid": self.grid, "rig": json.loads(format_rig(self.geometry))}
        return _METADATA_PREFIX + json.dumps(values).encode() + b"}"


def parse_light_field_metadata(text: bytes | None, source_name: object) -> LightFieldMetadata | None:
    """Parse the output of `LightFieldMetadata.to_bytes`.

    Args:
        text: The serialized metadata.
        source_name: The file's name, for error messages.

    Returns:
        The metadata, or None if `text` is anything else.
    """
    if not text or not text.startswith(_METADATA_PREFIX):
        return None
    with translate_read_errors(source_name):
        (values,) = json.loads(text).values()
        return LightFieldMetadata(
            str(values["layout"]), parse_grid(values["grid"]), parse_geometry(values["rig"], source_name)
        )


def add_light_field_metadata(encoding: Encoding, metadata: LightFieldMetadata) -> Encoding:
    """Return a copy of `encoding` whose EXIF UserComment holds `metadata`."""
    tags = parse_exif_directories(encoding.exif)
    tags[_EXIF_IFD][_USER_COMMENT_TAG] = _ASCII_PREFIX + metadata.to_bytes()
    return replace(encoding, exif=serialize_exif(tags))


def extract_light_field_metadata(encoding: Encoding, source_name: object) -> tuple[Encoding, LightFieldMetadata | None]:
    """Remove the metadata from an encoding, so that results which inherit it are not read as light fields.

    Args:
        encoding: An input image's encoding.
        source_name: The file's name, for error messages.

    Returns:
        The encoding without the metadata, and the metadata or None.
    """
    if not encoding.exif or _METADATA_PREFIX not in encoding.exif:
        return encoding, None
    tags = parse_exif_directories(encoding.exif)
    comment = tags[_EXIF_IFD].pop(_USER_COMMENT_TAG, None)
    text = comment.removeprefix(_ASCII_PREFIX) if isinstance(comment, bytes) else None
    metadata = parse_light_field_metadata(text, source_name)
    return replace(encoding, exif=serialize_exif(tags)), metadata


@dataclass(frozen=True, eq=False, kw_only=True)
class LightFieldReadOptions:
    """The validated options of `read_light_field`, with auxiliary images decoded.

    Attributes:
        source_name: The input's name, for error messages.
        grid: Rows and columns of views.
        layout: "views", "sweep" or one of `IMAGE_LAYOUTS`.
        geometry: The capture geometry.
        lens_dimensions_mm: `pitch_mm` and `gap_mm` of a lens array whose lens count is not yet determined.
        white_frames: Flat-field frames.
        dark_frames: Dark frames.
        corners: (4, 2) outer corners of the lens array as (x, y), in pixels.
        upright: Elemental images are not inverted.
        masks: Occlusion masks, laid out as the views are.
        array_key: The array's name in a file that holds several.
        progress: The progress callback.
        camera_settings: Arguments of `Poses` that complete or override those of a pose file.
        is_exact: seethru wrote the file, so its lens grid and view order need no estimation.
    """

    source_name: str
    grid: tuple[int, int] | None
    layout: str | None
    geometry: Geometry | None
    lens_dimensions_mm: dict[str, Any] | None
    white_frames: ImageStack | None
    dark_frames: ImageStack | None
    corners: Array | None
    upright: bool
    masks: ImageStack | None
    array_key: str | None
    progress: ProgressCallback
    camera_settings: dict[str, Any] = field(default_factory=dict)
    is_exact: bool = False

    def apply_rig_file(self, path: Path) -> LightFieldReadOptions:
        """Return a copy with the geometry of the rig file at `path`.

        Poses go into `camera_settings`, because their matrices may be in another file.
        """
        geometry_type, settings = parse_rig_settings(read_json(path), path)
        if geometry_type is Poses:
            return replace(self, camera_settings=settings | self.camera_settings)
        return self.apply_defaults(geometry=build_geometry(geometry_type, settings, path) if geometry_type else None)

    def apply_metadata(self, metadata: LightFieldMetadata | None) -> LightFieldReadOptions:
        """Return a copy whose unset options come from a file's embedded `metadata`."""
        if metadata is None:
            return self
        matches_metadata = self.layout in (None, metadata.layout) and self.grid in (None, metadata.grid)
        is_exact = matches_metadata and not self.has_sensor_calibration
        options = replace(self, layout=self.layout or metadata.layout, is_exact=is_exact)
        return options.apply_defaults(metadata.grid, metadata.geometry)

    def apply_defaults(
        self, grid: tuple[int, int] | None = None, geometry: Geometry | None = None
    ) -> LightFieldReadOptions:
        """Return a copy that uses `grid` and `geometry` where they are unset. A lens array also determines the grid."""
        if self.geometry is not None or self.lens_dimensions_mm or self.layout == "sweep":
            geometry = self.geometry
        grid = self.grid or (geometry.lenses if isinstance(geometry, LensArray) else grid)
        if isinstance(geometry, LensArray) and grid and grid != geometry.lenses:
            raise InputError(f"the grid is {grid[0]}x{grid[1]} but the lens array has {geometry.lenses} lenses")
        if grid:
            check_item_count(f"a grid of {grid[0]}x{grid[1]}", grid[0] * grid[1], MAX_VIEWS, "views")
        return replace(self, grid=grid, geometry=geometry)

    @property
    def is_sequence(self) -> bool:
        """Whether the views are frames from a handheld camera."""
        return self.layout == "sweep" or isinstance(self.geometry, Sweep)

    @property
    def is_lens_array(self) -> bool:
        """Whether each view is the elemental image of one lens."""
        return isinstance(self.geometry, LensArray) or self.lens_dimensions_mm is not None

    @property
    def has_positions(self) -> bool:
        """Whether the geometry lists each view's position, in file order."""
        return getattr(self.geometry, "positions", None) is not None

    @property
    def has_sensor_calibration(self) -> bool:
        """Whether white frames, dark frames or corners are set, which apply only to a lens array's sensor image."""
        return self.white_frames is not None or self.dark_frames is not None or self.corners is not None

    def resolve_geometry(self, grid: tuple[int, int]) -> Geometry | None:
        """Return the geometry for `grid` rows and columns of views."""
        return LensArray(lenses=grid, **self.lens_dimensions_mm) if self.lens_dimensions_mm else self.geometry
