"""TIFF files that are too large for memory: reading them in bands of rows, and writing them in tiles."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import imagecodecs
import numpy as np
import tifffile
from tifffile import PHOTOMETRIC

from seethru._core.arrays import Array, quantize_image
from seethru._core.errors import InputError
from seethru._core.images import Encoding, split_pixels_and_validity, stack_masks
from seethru._core.threads import map_threads
from seethru._io.formats.tiff import convert_photometric, has_alpha, open_tiff, write_tiff_with_metadata
from seethru._io.image_writer import drop_incompatible_profile, get_storage_dtype
from seethru._io.lazy_image import get_channel_names
from seethru._io.limits import MAX_BYTES, MAX_IMAGES, check_array_size, check_declared_size
from seethru._io.reading import translate_read_errors

TILE_SIZE = 256
"""The side of an output tile, in pixels."""
MAX_STREAMED_SIDE = 500_000
"""The maximum height and width of a streamed input, in pixels."""

_MAX_CLASSIC_TIFF_BYTES = 2**31  # offsets have 32 bits, and compression slightly expands noise
_GRAY_PHOTOMETRICS = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
_STREAMABLE_PHOTOMETRICS = (*_GRAY_PHOTOMETRICS, PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR)


class TiledTiffWriter:
    """Writes a tiled, compressed TIFF from regions that arrive in any order.

    tifffile pulls one file's tiles from an iterator, but several layers are computed together. So tifffile writes only
    the directory, with placeholder tiles. `write_region` appends tiles, and `finish` records their offsets.

    Args:
        path: The output file.
        shape: (H, W, 1 or 3).
        encoding: The bit depth, profile and metadata.
        background: The value of the tiles that are never written, in [0, 1].
    """

    def __init__(self, path: Path, shape: tuple[int, int, int], encoding: Encoding, background: float = 0) -> None:
        height, width, channel_count = shape
        grid_shape = math.ceil(height / TILE_SIZE), math.ceil(width / TILE_SIZE)
        tile_count = math.prod(grid_shape)
        self._path = path
        self._dtype = get_storage_dtype(encoding).newbyteorder("<")
        self._tile_offsets = np.zeros(grid_shape, np.int64)
        self._tile_byte_counts = np.zeros(grid_shape, np.int64)
        self._is_bigtiff = tile_count * TILE_SIZE**2 * channel_count * self._dtype.itemsize > _MAX_CLASSIC_TIFF_BYTES
        write_tiff_with_metadata(
            path,
            itertools.repeat(b"\0", tile_count),
            drop_incompatible_profile(encoding, channel_count),
            is_bigtiff=self._is_bigtiff,
            shape=shape if channel_count == 3 else shape[:2],
            dtype=self._dtype,
            photometric="rgb" if channel_count == 3 else "minisblack",
            tile=(TILE_SIZE, TILE_SIZE),
            predictor=self._dtype.kind == "u",
        )
        # Every tile points to one background tile until it is written.
        self.write_region(np.full((TILE_SIZE, TILE_SIZE, channel_count), background, np.float32), 0, 0)
        self._tile_offsets[:] = self._tile_offsets[0, 0]
        self._tile_byte_counts[:] = self._tile_byte_counts[0, 0]

    def write_region(self, region: Array, top: int, left: int) -> None:
        """Compress and append the tiles of one region.

        Args:
            region: (h, w, C) floats that end at tile boundaries or at the image's edges.
            top: The region's first row, a multiple of `TILE_SIZE`.
            left: The region's first column, a multiple of `TILE_SIZE`.
        """
        pixels = quantize_image(region, self._dtype)
        origins = list(itertools.product(range(0, pixels.shape[0], TILE_SIZE), range(0, pixels.shape[1], TILE_SIZE)))
        encoded_tiles = map_threads(
            self._encode_tile, [pixels[y : y + TILE_SIZE, x : x + TILE_SIZE] for y, x in origins]
        )
        with self._path.open("ab") as file:
            for (y, x), encoded_tile in zip(origins, encoded_tiles, strict=True):
                tile_index = (top + y) // TILE_SIZE, (left + x) // TILE_SIZE
                self._tile_offsets[tile_index] = file.tell()
                self._tile_byte_counts[tile_index] = file.write(encoded_tile)

    def finish(self) -> None:
        """Write the tile offsets and byte counts to the directory. The file is invalid until then."""
        with tifffile.TiffFile(self._path, mode="r+") as tiff:
            for name, values in (("TileOffsets", self._tile_offsets), ("TileByteCounts", self._tile_byte_counts)):
                tiff.pages.first.tags[name].overwrite(values.ravel().tolist(), dtype="Q" if self._is_bigtiff else "I")

    def _encode_tile(self, pixels: Array) -> bytes:
        tile = np.zeros((TILE_SIZE, TILE_SIZE, pixels.shape[2]), self._dtype)
        tile[: pixels.shape[0], : pixels.shape[1]] = pixels
        if self._dtype.kind == "u":  # TIFF's horizontal differencing predictor
            tile[:, 1:] = np.diff(tile, axis=1)
        return bytes(imagecodecs.deflate_encode(tile, level=1))


class _PageReader:
    """Reads the rows of one page. Each tile or strip is decoded once if rows are requested in ascending order."""

    def __init__(self, path: Path, page: tifffile.TiffPage) -> None:
        self.path = path
        self.page = page
        self._plane_count, _, self._height, self._width, self._interleaved_count = page.shaped
        # An uncompressed page is often a single strip, but it allows random access to rows.
        self._is_contiguous = page.is_final
        if self._is_contiguous:
            self.band_height = TILE_SIZE
        else:
            self.band_height = page.tilelength if page.is_tiled else page.rowsperstrip
        self._segments_per_band = math.ceil(self._width / page.tilewidth) if page.is_tiled else 1
        self._cached_bands: dict[int, Array] = {}
        self.is_gray = page.photometric in _GRAY_PHOTOMETRICS
        self.image_count = page.samplesperpixel if self.is_gray and not has_alpha(page) else 1

    def read_rows(self, start: int, stop: int) -> list[tuple[Array, Array | None]]:
        """Return (rows, W, 1 or 3) pixels and a validity mask or None, for each image on the page."""
        band_indices = range(start // self.band_height, (stop - 1) // self.band_height + 1)
        with translate_read_errors(self.path):
            self._cached_bands = {index: band for index, band in self._cached_bands.items() if index in band_indices}
            row_blocks = []
            for index in band_indices:
                if index not in self._cached_bands:
                    self._cached_bands[index] = self._decode_band(index)
                top = index * self.band_height
                row_blocks.append(self._cached_bands[index][max(start - top, 0) : stop - top])
            images = np.split(np.concatenate(row_blocks), self.image_count, -1)
            return [
                split_pixels_and_validity(convert_photometric(image, self.page), str(self.path)) for image in images
            ]

    def _decode_band(self, band_index: int) -> Array:
        """Return the (rows, W, samples) values of one strip or one row of tiles."""
        page = self.page
        file = page.parent.filehandle
        top = band_index * self.band_height
        row_count = min(self.band_height, self._height - top)
        band_count = math.ceil(self._height / self.band_height)
        planes = np.zeros((self._plane_count, row_count, self._width, self._interleaved_count), page.dtype)
        for plane_index, plane in enumerate(planes):
            if self._is_contiguous:
                file.seek(page.dataoffsets[0] + (plane_index * self._height + top) * plane[0].nbytes)
                plane[:] = file.read_array(page.parent.byteorder + page.dtype.char, plane.size).reshape(plane.shape)
                continue
            first_index = (plane_index * band_count + band_index) * self._segments_per_band
            encoded_segments = []
            for index in range(first_index, first_index + self._segments_per_band):
                file.seek(page.dataoffsets[index])
                encoded_segments.append((file.read(page.databytecounts[index]) or None, index))
            for segment, (_, _, _, left, _), _ in map_threads(self._decode_segment, encoded_segments):
                if segment is not None:
                    plane[:, left : left + segment.shape[2]] = segment[0, :row_count, : self._width - left]
        return np.moveaxis(planes, 0, 2).reshape(row_count, self._width, -1)

    def _decode_segment(self, segment: tuple[bytes | None, int]) -> tuple[Array | None, tuple[int, ...], object]:
        return self.page.decode(*segment, jpegtables=self.page.jpegtables, jpegheader=self.page.jpegheader)


class TiffStackReader:
    """Reads the same rows of several images of one size and dtype from open TIFF files.

    Attributes:
        shape: (N, H, W, C).
        names: Identify the images in messages.
        encoding: The encoding of the first image.
        is_tiled: Whether all pages are stored in tiles.
    """

    def __init__(self, readers: Sequence[_PageReader], encoding: Encoding) -> None:
        self._readers = readers
        paths = [reader.path for reader in readers for _ in range(reader.image_count)]
        self.names = tuple(
            f"{path} (page {paths[: index + 1].count(path)})" if paths.count(path) > 1 else str(path)
            for index, path in enumerate(paths)
        )
        first_page = readers[0].page
        self.shape = (len(paths), first_page.imagelength, first_page.imagewidth, 1 if readers[0].is_gray else 3)
        self.encoding = encoding
        self.is_tiled = all(reader.page.is_tiled for reader in readers)

    def read_rows(self, start: int, stop: int) -> tuple[Array, Array | None]:
        """Return the (N, rows, W, C) pixels of rows [start, stop), and an (N, rows, W) validity mask or None."""
        images = [image for reader in self._readers for image in reader.read_rows(start, stop)]
        pixels, valid_masks = zip(*images, strict=True)
        return np.stack(pixels), stack_masks(valid_masks)


@contextmanager
def open_tiff_stack(paths: Sequence[Path]) -> Iterator[TiffStackReader | None]:
    """Open TIFF files for streaming.

    Args:
        paths: The files, each with one or more pages.

    Yields:
        A reader, or None unless there are 2 to `MAX_IMAGES` upright grayscale or RGB images of one size, dtype and
        profile.

    Raises:
        InputError: A file is corrupt or exceeds a limit.
    """
    with ExitStack() as open_files:
        readers = []
        images = []
        for path in paths:
            with translate_read_errors(path):
                images += open_tiff(path)  # also rejects a corrupt file
                pages = [page.aspage() for page in open_files.enter_context(tifffile.TiffFile(path)).pages]
                # The smaller pages of a whole-slide image are its pyramid levels, label and thumbnail.
                readers += [
                    _PageReader(path, page) for page in pages if page.shape == pages[0].shape and not page.is_mask
                ]
        page_formats = {
            (reader.page.imagelength, reader.page.imagewidth, reader.page.dtype, reader.is_gray, reader.page.iccprofile)
            for reader in readers
        }
        is_stack = len(page_formats) == 1 and 2 <= sum(reader.image_count for reader in readers) <= MAX_IMAGES
        encoding = replace(images[0].encoding, channel_names=get_channel_names(images))
        is_stack = is_stack and not any(image.slice_index for image in images)
        yield TiffStackReader(readers, encoding) if is_stack and all(map(_is_streamable, readers)) else None


def _is_streamable(reader: _PageReader) -> bool:
    """Return whether a page's layout supports streaming. Raise InputError if its size is invalid."""
    page = reader.page
    if (
        page.photometric not in _STREAMABLE_PHOTOMETRICS
        or page.imagedepth != 1
        or page.tags.valueof("Orientation", 1) != 1
    ):
        return False
    size = f"{page.imagewidth} x {page.imagelength}"
    if max(page.imagelength, page.imagewidth) > MAX_STREAMED_SIDE:
        raise InputError(f"{reader.path} is {size}, past the limit of {MAX_STREAMED_SIDE:,} pixels per side")
    if len(page.dataoffsets) < np.prod(page.chunked):
        raise InputError(f"{reader.path} declares {size} pixels but lacks most of them")
    # Only one band has to fit in memory, but the file must be large enough for the entire page.
    check_array_size(reader.path, (reader.band_height, page.imagewidth, page.samplesperpixel), page.dtype)
    check_declared_size(reader.path, [min(page.size, MAX_BYTES // page.dtype.itemsize)], page.dtype)
    return True
