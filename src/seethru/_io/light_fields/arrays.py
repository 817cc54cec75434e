"""Light fields as arrays: packing views into one image, inferring axis order, and NumPy, HDF5 and MATLAB files.

An array's shape is read and validated before its data, and nothing is unpickled.
"""

import math
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from seethru._core.arrays import Array
from seethru._core.errors import InputError, require_extra
from seethru._io.limits import check_declared_size
from seethru._io.reading import translate_read_errors

IMAGE_LAYOUTS = ("tiles", "lenslets", "elemental")
"""The layouts that pack all views into one image."""
METADATA_KEY = "seethru"
"""The name of the array that holds `LightFieldMetadata`, as JSON bytes, in files that seethru writes."""

# Axis orders in published data sets, by dimension count, commonest first. R and C index the views, and K the channels.
_AXIS_ORDERS = {4: ("RCHW", "HWRC"), 5: ("RCHWK", "HWRCK", "HWKRC", "RCKHW", "KWHCR", "KCRWH")}
_MAX_CHANNEL_COUNT = 4
_MAX_PLENOPTIC_GRID_SIDE = 17  # views; an image's side is longer than this, and a plenoptic camera's grid is not
_MIN_IMAGE_SIDE = 8  # pixels; smaller arrays in a file are calibration data, not views
_MIN_RAY_WEIGHT = 0.1  # fraction of the largest weight; weaker rays are mostly noise and crosstalk

_VIEWS_KEY = "LF"  # the Light Field Toolbox's variable name
_MAX_METADATA_BYTES = 1 << 25
_MAT_73_HEADER_BYTES = 512
_MAX_MAT_5_BYTES = 2**31
_MAT_DTYPES = {"double": "f8", "single": "f4", "logical": "u1"} | {
    f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}


def is_divisible_by_grid(image: Array, grid: tuple[int, int]) -> bool:
    """Return whether the height and width of an (H, W, ...) `image` are multiples of `grid`'s rows and columns."""
    return image.shape[0] % grid[0] == 0 and image.shape[1] % grid[1] == 0


def unpack_views(image: Array, layout: str, grid: tuple[int, int]) -> Array:
    """Reshape a packed image into its views, without a copy.

    Args:
        image: (rows * h, columns * w, ...) pixels.
        layout: "tiles" (views side by side), "elemental" (tiles rotated by 180 degrees) or "lenslets" (each
            rows x columns block holds one pixel of every view).
        grid: Rows and columns of views.

    Returns:
        (rows, columns, h, w, ...) views that share memory with `image`.
    """
    rows, columns = grid
    height, width, *channel_shape = image.shape
    if layout == "lenslets":
        cells = image.reshape(height // rows, rows, width // columns, columns, *channel_shape)
        return np.moveaxis(cells, (1, 3), (0, 1))
    views = image.reshape(rows, height // rows, columns, width // columns, *channel_shape).swapaxes(1, 2)
    return views[:, :, ::-1, ::-1] if layout == "elemental" else views


def pack_views(views: Array, layout: str) -> Array:
    """Pack views into one image; the inverse of `unpack_views`.

    Args:
        views: (rows, columns, h, w, ...) pixels.
        layout: One of `IMAGE_LAYOUTS`.

    Returns:
        A new (rows * h, columns * w, ...) image.
    """
    rows, columns, height, width, *channel_shape = views.shape
    image = np.empty((rows * height, columns * width, *channel_shape), views.dtype)
    unpack_views(image, layout, (rows, columns))[:] = views
    return image


def normalize_view_axes(array: Array, grid: tuple[int, int] | None, source_name: object) -> Array:
    """Infer the axis order of an array of views, and transpose it to the standard order without a copy.

    Args:
        array: Three to five dimensions: a stack of views, or a grid in one of `_AXIS_ORDERS`.
        grid: The expected rows and columns of views, if specified.
        source_name: The file's name, for error messages.

    Returns:
        (rows, columns, H, W, C) for a grid, or (N, H, W, C) for a stack.
    """
    shape = array.shape
    if array.size == 0 or array.ndim not in (3, 4, 5) or (array.ndim == 3 and shape[2] <= _MAX_CHANNEL_COUNT):
        raise InputError(
            f"{source_name} holds an array of shape {shape}, not (rows, columns, H, W[, channels]); "
            "if it is one image of many views, specify its layout and grid",
            layout=...,
            grid=...,
        )
    ends_with_grid_axes = array.ndim == 4 and grid is not None and sorted(shape[2:]) == sorted(grid)
    if array.ndim == 3 or (array.ndim == 4 and shape[3] <= _MAX_CHANNEL_COUNT and not ends_with_grid_axes):
        return array.reshape(*shape[:3], -1)
    axis_sizes = {order: dict(zip(order, shape, strict=True)) for order in _AXIS_ORDERS[array.ndim]}
    candidate_orders = [order for order, sizes in axis_sizes.items() if sizes.get("K", 1) <= _MAX_CHANNEL_COUNT]
    if not candidate_orders:
        raise InputError(f"{source_name} holds an array of shape {shape}, which has no axis of 1 to 4 channels")

    def compute_penalty(order: str) -> tuple[bool, bool]:
        sizes = axis_sizes[order]
        grid_shape = sizes["R"], sizes["C"]
        view_shape = sizes["H"], sizes["W"]
        contradicts_grid = grid is not None and sorted(grid_shape) != sorted(grid)
        resembles_grid = min(view_shape) <= _MAX_PLENOPTIC_GRID_SIDE and math.prod(view_shape) < math.prod(grid_shape)
        return contradicts_grid, resembles_grid or min(view_shape) <= _MAX_CHANNEL_COUNT

    best_order = min(candidate_orders, key=compute_penalty)
    views = array.transpose([best_order.index(axis) for axis in "RCHWK"[: array.ndim]])
    return views if array.ndim == 5 else views[..., None]


def mask_low_weight_rays(pixels: Array) -> Array:
    """Mark the low-weight rays of a decoded plenoptic image as missing, in place.

    Args:
        pixels: (..., H, W, C). A fourth channel is the ray weight; other channel counts are not modified.

    Returns:
        `pixels`, with weights below `_MIN_RAY_WEIGHT` of the maximum set to zero.
    """
    if pixels.shape[-1] == 4 and pixels.ndim > 2:
        weights = pixels[..., 3]
        weights[weights < _MIN_RAY_WEIGHT * weights.max()] = 0
    return pixels


@dataclass(frozen=True)
class _LazyArray:
    """The header of an array in a file, and a function that reads its data."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    load: Callable[[], Array]


def read_array(path: Path, key: str | None, dimension_counts: tuple[int, ...]) -> tuple[Array, bytes | None]:
    """Read one numeric array from a NumPy, HDF5 or MATLAB file.

    Args:
        path: The file. Its signature, not its suffix, determines the format.
        key: The array's name; None selects the only array that can hold views.
        dimension_counts: The values of `ndim` that such an array can have.

    Returns:
        The array, and the serialized `LightFieldMetadata` if the file has it.
    """
    with translate_read_errors(path), _open_array_file(path) as arrays:
        metadata = arrays.pop(METADATA_KEY, None)
        selected = arrays[_select_array_name(path, arrays, key, dimension_counts)]
        check_declared_size(path, selected.shape, selected.dtype)
        if selected.dtype.kind not in "biuf":
            raise InputError(f"{path} holds {selected.dtype} values; save the pixels as plain numbers")
        array = selected.load()
        if metadata and metadata.dtype == np.uint8 and np.prod(metadata.shape, dtype=float) < _MAX_METADATA_BYTES:
            return array, metadata.load().tobytes()
        return array, None


def write_array(path: Path, views: Array, metadata: bytes) -> None:
    """Write views as an array file.

    Args:
        path: The output file. Its suffix selects NPY, NPZ, MATLAB 5 or HDF5.
        views: The array to write.
        metadata: Serialized `LightFieldMetadata`. NPY holds only one array, so it omits this.
    """
    suffix = path.suffix.lower()
    arrays = {_VIEWS_KEY: views, METADATA_KEY: np.frombuffer(metadata, np.uint8)}
    if suffix == ".mat" and views.nbytes >= _MAX_MAT_5_BYTES:
        raise InputError("a .mat file holds at most 2 GiB in one array; write .h5, which MATLAB's h5read opens")
    with path.open("w+b") as file:
        if suffix == ".npy":
            np.save(file, views)
        elif suffix == ".npz":
            np.savez(file, allow_pickle=False, **arrays)
        elif suffix == ".mat":
            from scipy.io import savemat

            savemat(file, arrays)
        else:
            with _import_h5py(f"Writing a {suffix} file").File(file, "w") as hdf5_file:
                hdf5_file.update(arrays)


def _select_array_name(
    path: Path, arrays: dict[str, _LazyArray], key: str | None, dimension_counts: tuple[int, ...]
) -> str:
    """Return `key` if it exists, or else the name of the only array whose shape suits a light field."""

    def format_names(names: list[str]) -> str:
        return ", ".join(f"{name!r} {arrays[name].shape}" for name in names[:10]) or "nothing"

    if key is not None:
        if key.lstrip("/") not in arrays:
            raise InputError(f"{path} has no array {key!r}; it holds {format_names(list(arrays))}")
        return key.lstrip("/")
    candidates = [
        name
        for name, array in arrays.items()
        if len(array.shape) in dimension_counts and sorted(array.shape)[-2] >= _MIN_IMAGE_SIDE
    ]
    candidates = [name for name in candidates if len(arrays[name].shape) > 3] or candidates or list(arrays)
    if len(candidates) != 1:
        raise InputError(f"{path} holds {format_names(candidates)}; specify which array is the light field", key=...)
    return candidates[0]


@contextmanager
def _open_array_file(path: Path) -> Iterator[dict[str, _LazyArray]]:
    """Yield the file's arrays by name, without reading their data."""
    with path.open("rb") as file:
        header = file.read(_MAT_73_HEADER_BYTES + 4)
        file.seek(0)
        if header.startswith(b"\x93NUMPY"):
            yield {path.stem: _LazyArray(*_read_npy_header(file), partial(np.load, path, allow_pickle=False))}
        elif header.startswith(b"PK"):
            with zipfile.ZipFile(file) as archive:
                member_names = [name for name in archive.namelist() if name.endswith(".npy")]
                yield {name.removesuffix(".npy"): _open_npz_member(archive, name) for name in member_names}
        elif b"\x89HDF" in (header[:4], header[_MAT_73_HEADER_BYTES:]):
            # With a file object, HDF5 takes no lock, and the mode need not match other open handles of the file.
            with _import_h5py(f"Reading {path}").File(file, "r") as hdf5_file:
                yield _list_hdf5_datasets(hdf5_file)
        elif header.startswith(b"MATLAB"):
            yield _list_mat_variables(file)
        else:
            raise InputError(f"{path} is not a NumPy, HDF5 or MATLAB file")


def _read_npy_header(file: IO[bytes]) -> tuple[tuple[int, ...], np.dtype[Any]]:
    is_version_1 = np.lib.format.read_magic(file) == (1, 0)
    read_header = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
    shape, _, dtype = read_header(file)
    return shape, dtype


def _open_npz_member(archive: zipfile.ZipFile, name: str) -> _LazyArray:
    def load_member() -> Array:
        with archive.open(name) as member:
            return np.lib.format.read_array(member, allow_pickle=False)

    with archive.open(name) as member:
        return _LazyArray(*_read_npy_header(member), load_member)


def _import_h5py(purpose: str) -> Any:
    with require_extra("hdf5", purpose):
        import h5py
    return h5py


def _list_hdf5_datasets(hdf5_file: Any) -> dict[str, _LazyArray]:
    datasets = {}

    def add_dataset(name: str, item: Any) -> None:
        # A virtual or external dataset would read other files, which the user did not specify.
        if getattr(item, "shape", None) is None or item.is_virtual or item.external:
            return
        axis_step = -1 if "MATLAB_class" in item.attrs else 1  # MATLAB stores its axes in reverse order
        datasets[name] = _LazyArray(
            item.shape[::axis_step], item.dtype, lambda: item[...].transpose(range(item.ndim)[::axis_step])
        )

    hdf5_file.visititems(add_dataset)
    return datasets


def _list_mat_variables(file: IO[bytes]) -> dict[str, _LazyArray]:
    from scipy.io import loadmat, whosmat

    def load_variable(name: str, dtype: str) -> Array:
        # MATLAB stores integer-valued doubles in narrower types; mat_dtype restores the declared type.
        return np.asarray(loadmat(file, variable_names=[name], mat_dtype=True)[name], dtype)

    return {
        name: _LazyArray(shape, np.dtype(dtype), partial(load_variable, name, dtype))
        for name, shape, matlab_class in whosmat(file)
        if (dtype := _MAT_DTYPES.get(matlab_class))
    }
