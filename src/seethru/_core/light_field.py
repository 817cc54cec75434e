"""The light field container: views of one scene, their geometry and their validity masks."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace

import numpy as np

from seethru._core.arrays import Array
from seethru._core.errors import InputError
from seethru._core.geometry import Geometry, LensArray, Poses, Sweep, Viewpoints
from seethru._core.images import (
    Encoding,
    convert_input_pixels,
    infer_encoding,
    split_masked_array,
    split_pixels_and_validity,
)


@dataclass(frozen=True, eq=False, repr=False)
class LightField:
    """Views of one scene from several viewpoints.

    View (r, c) shows a point of disparity d displaced by -d (r - r0) in y and -d (c - c0) in x, where (r0, c0) is the
    reference view. Nearer points have larger disparities.

    Attributes:
        views: (rows, columns, H, W) or (rows, columns, H, W, 3), kept in their dtype. An alpha channel,
            NaN and a masked array's mask become `valid`. Posed views and sweeps are one row.
        geometry: Where the views were taken from; None for a plain grid.
        valid: (rows, columns, H, W) booleans, false where a pixel is missing; None if all are valid.
        encoding: The bit depth, tone curve and metadata of the source files.
    """

    views: Array
    geometry: Geometry | None = None
    _: KW_ONLY
    valid: Array | None = None
    encoding: Encoding = field(default_factory=Encoding)

    def __post_init__(self) -> None:
        views, missing_mask = split_masked_array(self.views)
        views = convert_input_pixels(views)
        if views.ndim not in (4, 5) or views.size == 0:
            raise InputError(f"views must have shape (rows, columns, H, W[, channels]), not {views.shape}")
        if views.ndim == 4 and views.shape[3] <= 4:
            raise InputError(
                f"views of shape {views.shape} look like a stack of colour images; reshape them to "
                "(rows, columns, H, W, channels), or use LightField.from_sweep"
            )
        if self.valid is not None and np.shape(self.valid) != views.shape[:4]:
            raise InputError(f"valid must have shape {views.shape[:4]}, not {np.shape(self.valid)}")
        if self.encoding == Encoding():
            object.__setattr__(self, "encoding", infer_encoding(views.dtype))
        pixels, valid = split_pixels_and_validity(views if views.ndim == 5 else views[..., None], "views")
        unmasked = None if missing_mask is None else ~missing_mask.reshape(*views.shape[:4], -1).any(4)
        for extra_mask in (self.valid, unmasked):
            if extra_mask is not None:
                valid = np.ascontiguousarray(extra_mask if valid is None else np.logical_and(valid, extra_mask), bool)
        object.__setattr__(self, "views", pixels[..., 0] if pixels.shape[4] == 1 else pixels)
        object.__setattr__(self, "valid", valid)
        self._validate_geometry()

    def _validate_geometry(self) -> None:
        view_count = self.grid[0] * self.grid[1]
        if view_count < 2:
            raise InputError("a light field needs at least two views")
        if not isinstance(self.geometry, Geometry | None):
            raise InputError(
                f"geometry must be a LensArray, CameraGrid, Viewpoints, Poses or Sweep, not {self.geometry!r}"
            )
        if isinstance(self.geometry, LensArray) and self.geometry.lenses != self.grid:
            raise InputError(f"the array has {self.geometry.lenses} lenses but there are {self.grid} views")
        if isinstance(self.geometry, Poses) and len(self.geometry.world_to_camera) != view_count:
            raise InputError(f"there are {len(self.geometry.world_to_camera)} poses but {view_count} views")
        if isinstance(self.geometry, Viewpoints) and len(self.geometry.positions) != view_count:
            raise InputError(f"there are {len(self.geometry.positions)} positions but {view_count} views")

    def __repr__(self) -> str:
        geometry_name = "plain grid" if self.geometry is None else type(self.geometry).__name__
        return f"LightField(shape={self.views.shape}, dtype={self.views.dtype}, geometry={geometry_name})"

    def _repr_png_(self) -> bytes:
        from seethru._core.light_field_preview import encode_light_field_png

        views = self.views if self.views.ndim == 5 else self.views[..., None]
        return encode_light_field_png(views, views[divmod(self.reference, self.grid[1])], self.encoding)

    @property
    def grid(self) -> tuple[int, int]:
        """Rows and columns of views."""
        return self.views.shape[0], self.views.shape[1]

    @property
    def view_shape(self) -> tuple[int, int]:
        """A view's height and width."""
        return self.views.shape[2], self.views.shape[3]

    @property
    def stack(self) -> Array:
        """The views row by row as (views, H, W, 1 or 3), without a copy."""
        return self.views.reshape(self.grid[0] * self.grid[1], *self.view_shape, -1)

    @property
    def valid_stack(self) -> Array | None:
        """`valid` as (views, H, W), in the order of `stack`."""
        return None if self.valid is None else self.valid.reshape(-1, *self.view_shape)

    @property
    def reference(self) -> int:
        """The index in `stack` of the view whose frame results are in."""
        if isinstance(self.geometry, Poses) and self.geometry.reference is not None:
            return self.geometry.reference
        if isinstance(self.geometry, Viewpoints | LensArray) and (positions := self.geometry.positions) is not None:
            return int(np.linalg.norm(positions - np.mean(positions, 0), axis=1).argmin())
        rows, columns = self.grid
        return rows // 2 * columns + columns // 2

    def subset(self, rows: slice, columns: slice) -> "LightField":
        """Return the light field of a contiguous range of rows and columns, with its geometry.

        Examples:
            >>> LightField(np.zeros((9, 9, 20, 30))).subset(slice(2, 7), slice(1, -1)).grid
            (5, 7)
        """
        if not all(isinstance(selection, slice) and selection.step in (None, 1) for selection in (rows, columns)):
            raise InputError(f"rows and columns must be slices with no step, not {rows!r} and {columns!r}")
        view_indices = np.arange(len(self.stack)).reshape(self.grid)[rows, columns]
        geometry = self.geometry
        if view_indices.size < 2:
            raise InputError(
                f"the subset has {view_indices.size} of {self.grid[0]} x {self.grid[1]} views; keep at least two"
            )
        if isinstance(geometry, LensArray | Viewpoints) and geometry.positions is not None:
            positions = np.array(geometry.positions)[view_indices.ravel()].tolist()
            if isinstance(geometry, LensArray):
                geometry = replace(geometry, lenses=view_indices.shape, positions=positions)
            else:
                geometry = Viewpoints(positions=positions)
        elif isinstance(geometry, LensArray):
            geometry = replace(geometry, lenses=view_indices.shape)
        elif isinstance(geometry, Poses):
            geometry = geometry.of_views(view_indices.ravel().tolist())
        valid = None if self.valid is None else self.valid[rows, columns]
        return LightField(self.views[rows, columns], geometry, valid=valid, encoding=self.encoding)

    @classmethod
    def from_elemental(cls, image: Array, array: LensArray, *, upright: bool = False) -> "LightField":
        """Split a lens array's sensor image into one view per lens.

        Args:
            image: (H, W[, C]), with an integer number of pixels per lens. `read_light_field` calibrates other grids.
            array: The lens array's geometry.
            upright: Whether the elemental images are already upright, not inverted as a sensor records them.
        """
        image = np.asanyarray(image)
        rows, columns = array.lenses
        if array.positions is not None:
            raise InputError("from_elemental needs a square lens grid; use read_light_field with a white frame")
        if image.ndim not in (2, 3) or image.shape[0] % rows or image.shape[1] % columns or image.size == 0:
            raise InputError(
                f"an image of shape {image.shape} does not divide into {rows} x {columns} elemental images; "
                'read_light_field(path, layout="elemental") measures the lens grid'
            )
        views = image.reshape(rows, len(image) // rows, columns, image.shape[1] // columns, -1).swapaxes(1, 2)
        return cls(views if upright else views[:, :, ::-1, ::-1], array)

    @classmethod
    def from_poses(cls, views: Array | Sequence[Array], poses: Poses) -> "LightField":
        """Create a light field from calibrated cameras' views, each (H, W[, C])."""
        return cls(_stack_as_row(views), poses)

    @classmethod
    def from_sweep(cls, frames: Array | Sequence[Array]) -> "LightField":
        """Create a light field from a handheld camera's frames, each (H, W[, C]), in capture order."""
        return cls(_stack_as_row(frames), Sweep())


def validate_light_field(field: object) -> LightField:
    """Return a public function's `field` argument, or raise InputError if it is not a LightField."""
    if not isinstance(field, LightField):
        raise InputError(f"field must be a LightField, as from read_light_field, not {type(field).__name__}")
    return field


def _stack_as_row(frames: Array | Sequence[Array]) -> Array:
    """Stack frames into a (1, N, H, W[, C]) array, preserving NumPy masks."""
    shapes_and_dtypes = {(np.shape(frame), np.asarray(frame).dtype.name) for frame in frames}
    if len(shapes_and_dtypes) != 1 or len(next(iter(shapes_and_dtypes))[0]) not in (2, 3):
        raise InputError(
            f"frames must be image arrays of one shape and type, not {sorted(shapes_and_dtypes)}; "
            "read_light_field reads files"
        )
    pixels, missing_mask = split_masked_array(frames)
    return pixels[None] if missing_mask is None else np.ma.array(pixels, mask=missing_mask)[None]
