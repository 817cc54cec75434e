"""A microscope's channels and slices in OME-TIFF and in ImageJ hyperstacks. tifffile maps the axes to pages."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import tifffile

from seethru._core.arrays import Array

_MICROMETERS_PER_UNIT = {"nm": 1e-3, "µm": 1.0, "um": 1.0, "mm": 1e3, "cm": 1e4, "m": 1e6}
_MICROMETERS_PER_INCH = 25_400
_IMAGEJ_UNITS = {"nm": "nm", "mm": "mm"} | dict.fromkeys(["micron", "um", "µm", r"\u00B5m"], "µm")
_SPACING_KEYS = ("PhysicalSizeZ", "PhysicalSizeZUnit", "TimeIncrement", "TimeIncrementUnit")
_MAX_CLASSIC_TIFF_BYTES = 2**31  # offsets have 32 bits, and compression slightly expands noise


@dataclass(frozen=True)
class ChannelLayout:
    """How a file arranges its slices. A slice is the images of all channels at one depth, time and stage position.

    Attributes:
        channel_names: The name of each channel.
        series_count: The number of stage positions.
        axes: The axes along which each position has slices, such as "TZ"; empty if it has one slice.
        shape: The length of each of `axes`.
        spacing: The OME attributes that give the distance and the time between slices.
        dpi: The pixels per inch (x, y) in the specimen, if the OME metadata has them.
    """

    channel_names: tuple[str, ...]
    series_count: int = 1
    axes: str = ""
    shape: tuple[int, ...] = ()
    spacing: dict[str, str] = field(default_factory=dict)
    dpi: tuple[float, float] | None = None

    @property
    def slice_count(self) -> int:
        return self.series_count * math.prod(self.shape)


def read_channel_layout(tiff: tifffile.TiffFile) -> tuple[ChannelLayout, list[int]] | None:
    """Find the channels that a TIFF file declares.

    Returns:
        The layout, and the file offset of each page, by slice and then by channel. None unless the file itself holds
        two or more grayscale channels.
    """
    root = ElementTree.fromstring(tiff.ome_metadata) if tiff.is_ome else None
    imagej = tiff.imagej_metadata or {}
    if root is None and not _has_imagej_channels(imagej):
        return None
    # tifffile would open the other files of a multi-file data set, whose pages are each read as one image instead.
    if root is not None and len({element.get("FileName") for element in root.iterfind(".//{*}UUID")}) > 1:
        return None
    first = max(tiff.series, key=lambda series: series.keyframe.size)
    indices = [index for index, series in enumerate(tiff.series) if series.shape == first.shape]
    pages = [page for index in indices for page in tiff.series[index].pages]
    page_axes, page_shape = first.axes[:-2], first.shape[:-2]
    if not first.axes.endswith("YX") or not {"C"} <= set(page_axes) <= set("TZC"):
        return None
    if len(pages) != len(indices) * math.prod(page_shape) or any(page is None for page in pages):
        return None
    offsets = np.reshape([page.offset for page in pages], (-1, *page_shape))
    offsets = np.moveaxis(offsets, 1 + page_axes.index("C"), -1)
    if root is None:
        names, spacing, dpi = [], _get_imagej_spacing(imagej), None
    else:
        pixels = root.findall("{*}Image/{*}Pixels")[indices[0]]
        names = [channel.get("Name") or channel.get("Fluor") for channel in pixels.iterfind("{*}Channel")]
        spacing, dpi = {key: pixels.attrib[key] for key in _SPACING_KEYS if key in pixels.attrib}, _read_dpi(pixels)
    names_by_index = dict(enumerate(names))
    channel_names = tuple(names_by_index.get(index) or f"Channel {index + 1}" for index in range(offsets.shape[-1]))
    layout = ChannelLayout(channel_names, len(indices), page_axes.replace("C", ""), offsets.shape[1:-1], spacing, dpi)
    return layout, offsets.ravel().tolist()


def _has_imagej_channels(metadata: dict[str, object]) -> bool:
    """tifffile labels the pages of any plain stack as channels. ImageJ also stores each channel's range or color."""
    is_hyperstack = metadata.get("images") != metadata.get("channels")
    return "channels" in metadata and (is_hyperstack or "Ranges" in metadata or "LUTs" in metadata)


def _get_imagej_spacing(metadata: dict[str, object]) -> dict[str, str]:
    unit = _IMAGEJ_UNITS.get(str(metadata.get("unit")))
    has_depth = unit and "spacing" in metadata
    spacing = {"PhysicalSizeZ": str(metadata["spacing"]), "PhysicalSizeZUnit": str(unit)} if has_depth else {}
    return spacing | ({"TimeIncrement": str(metadata["finterval"])} if "finterval" in metadata else {})


def _read_dpi(pixels: ElementTree.Element) -> tuple[float, float] | None:
    width, height = (
        float(pixels.get(f"PhysicalSize{axis}", 0))
        * _MICROMETERS_PER_UNIT.get(pixels.get(f"PhysicalSize{axis}Unit", "µm"), 0)
        for axis in "XY"
    )
    return (_MICROMETERS_PER_INCH / width, _MICROMETERS_PER_INCH / height) if width > 0 and height > 0 else None


def write_ome_tiff(
    path: Path,
    slices: Iterable[Sequence[Array] | Array],
    layout: ChannelLayout,
    shape: tuple[int, ...],
    dtype: np.dtype,
) -> None:
    """Write a Deflate-compressed OME-TIFF, holding one slice in memory at a time.

    Args:
        path: The output file.
        slices: Each slice's (H, W) images, one for each channel, in the order of `layout`.
        layout: The names, the axes and the calibration.
        shape: (H, W).
        dtype: The dtype of the images.
    """
    series_shape = (*layout.shape, len(layout.channel_names), *shape)
    metadata = {"axes": f"{layout.axes}CYX", "Channel": {"Name": list(layout.channel_names)}, **layout.spacing}
    if layout.dpi:
        sizes = (f"{_MICROMETERS_PER_INCH / density:.9g}" for density in layout.dpi)
        metadata |= dict(zip(("PhysicalSizeX", "PhysicalSizeY"), sizes, strict=True))
    pages = (image for images in slices for image in images)
    is_bigtiff = layout.series_count * math.prod(series_shape) * dtype.itemsize > _MAX_CLASSIC_TIFF_BYTES
    with tifffile.TiffWriter(path, ome=True, bigtiff=is_bigtiff) as writer:
        for _ in range(layout.series_count):
            writer.write(
                itertools.islice(pages, math.prod(series_shape[:-2])),
                shape=series_shape,
                dtype=dtype,
                photometric="minisblack",
                compression="zlib",
                compressionargs={"level": 1},
                metadata=metadata,
            )
