"""The capture geometries of a light field. An uncalibrated regular grid has the geometry None."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from seethru._core.arrays import Array
from seethru._core.errors import InputError
from seethru._core.options import validate_positive

Positions = Sequence[Sequence[float]]
_POSE_SHAPES: dict[str, list[tuple[int, ...]]] = {
    "world_to_camera": [(3, 4)],
    "intrinsics": [(3, 3)],
    "distortion": [(4,), (5,), (8,)],
}


@dataclass(frozen=True, kw_only=True)
class LensArray:
    """An array of lenses or pinholes in front of one sensor.

    Attributes:
        lenses: Rows and columns of lenses.
        pitch_mm: The distance between the centres of adjacent lenses.
        gap_mm: The distance from the lenses to the sensor.
        positions: Each lens's (x, y) in pitches, right and down, row by row, for lenses that are not on a square
            grid, such as hexagonally packed ones. None for a square grid.
    """

    lenses: tuple[int, int]
    pitch_mm: float
    gap_mm: float
    positions: Positions | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        lenses = np.asarray(self.lenses)
        if lenses.shape != (2,) or lenses.dtype.kind not in "iu" or lenses.min() < 1:
            raise InputError(f"lenses must be (rows, columns), two positive whole numbers, not {self.lenses!r}")
        object.__setattr__(self, "lenses", tuple(lenses.tolist()))
        validate_positive(pitch_mm=self.pitch_mm, gap_mm=self.gap_mm)
        if self.positions is not None:
            object.__setattr__(self, "positions", _validate_positions(self.positions))
            if len(self.positions) != lenses.prod():
                raise InputError(f"there are {len(self.positions)} positions for {self.lenses} lenses")

    @property
    def centres(self) -> Array:
        """(lenses, 2): each lens's (x, y) in pitches from the centre of the array, row by row."""
        positions = np.indices(self.lenses).reshape(2, -1).T[:, ::-1] if self.positions is None else self.positions
        return np.subtract(positions, (np.min(positions, 0) + np.max(positions, 0)) / 2)

    @property
    def size_mm(self) -> tuple[float, float]:
        """The array's width and height."""
        width, height = (np.ptp(self.centres, axis=0) + 1) * self.pitch_mm
        return float(width), float(height)


@dataclass(frozen=True, kw_only=True)
class Viewpoints:
    """Parallel views from arbitrary positions in one plane, at an unknown scale.

    Attributes:
        positions: Each view's (x, y) in view steps, right and down. The most central view is the reference.
    """

    positions: Positions

    def __post_init__(self) -> None:
        object.__setattr__(self, "positions", _validate_positions(self.positions))


def _validate_positions(raw_positions: object) -> Positions:
    """Return the positions as a hashable tuple of (x, y) pairs, or raise InputError."""
    try:
        positions = np.array(raw_positions, np.float64)
    except (TypeError, ValueError):
        positions = np.zeros(0)
    if (
        positions.shape[1:] != (2,)
        or not np.isfinite(positions).all()
        or len(np.unique(positions, axis=0)) < len(positions)
    ):
        raise InputError("positions must be a different, finite (x, y) for each view")
    return tuple(map(tuple, positions.tolist()))


@dataclass(frozen=True, kw_only=True)
class CameraGrid:
    """Identical cameras with parallel axes, on a square grid.

    Attributes:
        pitch_mm: The distance between adjacent cameras.
        focal_mm: The lenses' focal length.
        sensor_width_mm: The width of sensor that a view spans.
        converge_mm: The distance of zero disparity, if the sensors are shifted to converge.
    """

    pitch_mm: float
    focal_mm: float
    sensor_width_mm: float
    converge_mm: float | None = None

    def __post_init__(self) -> None:
        validate_positive(pitch_mm=self.pitch_mm, focal_mm=self.focal_mm, sensor_width_mm=self.sensor_width_mm)
        validate_positive(converge_mm=self.converge_mm)


@dataclass(frozen=True, kw_only=True, eq=False)
class Poses:
    """Calibrated cameras, in OpenCV's convention: x right, y down, z forward.

    Attributes:
        world_to_camera: (views, 3, 4) matrices [R | t].
        intrinsics: (3, 3), or one per view, in pixels; the first pixel's centre is (0, 0).
        distortion: OpenCV's (k1, k2, p1, p2[, k3, k4, k5, k6]), or one row per view; None if undistorted.
        unit_mm: The length of the poses' unit: 1000 for metres.
        reference: The index of the view whose frame the results are in; None for the central view.
    """

    world_to_camera: Array
    intrinsics: Array
    distortion: Array | None = None
    unit_mm: float = 1000.0
    reference: int | None = None

    def __post_init__(self) -> None:
        validate_positive(unit_mm=self.unit_mm)
        view_count = len(self.world_to_camera)
        for name, allowed_shapes in _POSE_SHAPES.items():
            if name != "distortion" or self.distortion is not None:
                object.__setattr__(self, name, _expand_per_view(name, getattr(self, name), view_count, allowed_shapes))
        rotations = self.world_to_camera[:, :, :3]
        if not np.allclose(rotations @ rotations.transpose(0, 2, 1), np.eye(3), atol=0.02):
            raise InputError("the first three columns of each world_to_camera matrix must be a rotation")
        if (self.intrinsics[:, [0, 1, 2], [0, 1, 2]] <= 0).any():
            raise InputError("the focal lengths in intrinsics must be positive")
        if self.reference is not None and self.reference not in range(view_count):
            raise InputError(f"reference must be a view from 0 to {view_count - 1}, not {self.reference!r}")

    def of_views(self, view_indices: list[int]) -> "Poses":
        """Return the poses of the given views, which must include `reference` if it is set."""
        if self.reference is not None and self.reference not in view_indices:
            raise InputError(f"the reference, view {self.reference}, is not among the selected views")
        selected_fields = {
            name: getattr(self, name)[view_indices] for name in _POSE_SHAPES if getattr(self, name) is not None
        }
        return replace(
            self, **selected_fields, reference=None if self.reference is None else view_indices.index(self.reference)
        )


def _expand_per_view(name: str, values: Array, view_count: int, shapes: list[tuple[int, ...]]) -> Array:
    """Broadcast a shared or per-view value that has one of `shapes` to one float64 entry per view."""
    values = np.array(values, np.float64)
    if not np.isfinite(values).all():
        raise InputError(f"{name} holds a value that is not a finite number")
    for shape in shapes:
        if values.shape in (shape, (view_count, *shape)):
            return np.broadcast_to(values, (view_count, *shape))
    raise InputError(f"{name} must have shape {shapes[0]} for each of {view_count} views, not {values.shape}")


@dataclass(frozen=True)
class Sweep:
    """Frames from a camera moved by hand, in order. Their motion is estimated from the images."""


Geometry = LensArray | CameraGrid | Viewpoints | Poses | Sweep
