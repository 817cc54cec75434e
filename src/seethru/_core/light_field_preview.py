"""The image of a light field that a notebook shows."""

from io import BytesIO

import numpy as np
from PIL import Image

from seethru._core.arrays import Array, normalize_to_float, quantize_image
from seethru._core.images import Encoding

_PANEL_SIDE = 400  # pixels
_PANEL_SPACING = 8
_MAX_VIEWS_PER_AXIS = 7
_RANGE_PERCENTILES = (0.2, 99.8)
_DISPLAY_GAMMA = 2.2


def encode_light_field_png(views: Array, reference_view: Array, encoding: Encoding) -> bytes:
    """Return a PNG of the reference view beside a montage of evenly spaced views.

    Args:
        views: (rows, columns, H, W, 1 or 3) samples of any dtype. A single row is wrapped into several.
        reference_view: (H, W, 1 or 3).
        encoding: The tone curve and profile. Samples of more than 8 bits are stretched from black to white.
    """
    if min(views.shape[:2]) == 1:
        sequence = views[0] if len(views) == 1 else views[:, 0]
        selected_views = [sequence[index] for index in _space_evenly(len(sequence), _MAX_VIEWS_PER_AXIS**2)]
        column_count = int(np.ceil(np.sqrt(len(selected_views))))
    else:
        rows, columns = (_space_evenly(count, _MAX_VIEWS_PER_AXIS) for count in views.shape[:2])
        selected_views = [views[row, column] for row in rows for column in columns]
        column_count = len(columns)
    row_count = -(-len(selected_views) // column_count)
    height, width = (max(1, side * _PANEL_SIDE // max(reference_view.shape[:2])) for side in reference_view.shape[:2])
    value_range = np.array([0, 1])
    if encoding.bits > 8:
        value_range = np.percentile(_subsample(reference_view, _PANEL_SIDE), _RANGE_PERCENTILES)

    def render_view(view: Array, size: tuple[int, int]) -> Image.Image:
        low, high = value_range if value_range[1] > value_range[0] else (0, 1)
        levels = ((_subsample(view, max(size)) - low) / (high - low)).clip(0, 1)
        pixels = quantize_image(levels ** (1 / _DISPLAY_GAMMA) if encoding.tone == "linear" else levels, np.uint8)
        return Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0]).resize(size)

    divisor = max(row_count, column_count)
    tile_width, tile_height = max(1, width // divisor), max(1, height // divisor)
    canvas = Image.new("RGB", (width + _PANEL_SPACING + column_count * (tile_width + 1), height + row_count))
    canvas.paste(render_view(reference_view, (width, height)))
    for index, view in enumerate(selected_views):
        row, column = divmod(index, column_count)
        position = width + _PANEL_SPACING + column * (tile_width + 1), row * (tile_height + 1)
        canvas.paste(render_view(view, (tile_width, tile_height)), position)
    file = BytesIO()
    canvas.save(file, "PNG")
    return file.getvalue()


def _space_evenly(count: int, max_count: int) -> list[int]:
    return np.linspace(0, count - 1, min(count, max_count)).round().astype(int).tolist()


def _subsample(view: Array, side: int) -> Array:
    """Return floats with at least twice `side` pixels along the longer side, without reading all of a large view."""
    stride = max(1, max(view.shape[:2]) // (2 * side))
    return normalize_to_float(view[::stride, ::stride])
