"""Rendering arrays of any dtype and range for display: thumbnails, overlays, labeled montages and color maps."""

import importlib.metadata
import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from seethru._core.arrays import Array, normalize_to_float, quantize_image
from seethru._core.images import Encoding
from seethru._imgproc.filters import limit_shape, resize_image
from seethru._io.color import convert_to_srgb
from seethru._io.image_writer import encode_png

INPAINTED_COLOR = (255, 0, 160)
"""The RGB color that marks pixels that are occluded in every view."""
MAX_TILE_SIDE = 760
"""The maximum longer side of a montage tile, in pixels."""

# An image whose highlights are below this level is underexposed, or uses fewer bits than its dtype has.
_MIN_HIGHLIGHT_LEVEL = 0.3
_TARGET_MEDIAN = 0.15  # gamma correction raises a stretched image's median toward this level
_MAX_GAMMA = 2.2
_RANGE_SAMPLE_COUNT = 50_000
_CLIP_PERCENT = 0.2  # of the samples, at each end of a stretched range
_THUMBNAIL_OVERSAMPLING = 3  # input samples per output pixel on each axis, enough to suppress aliasing

_MAX_PREVIEW_PIXELS = 50_000_000  # a browser page holds several images, at four bytes per pixel
_OVERLAY_PIXELS = 700_000  # about the displayed size, so that an outline is one screen pixel wide
_OUTLINE_ALPHA = 235
_FILL_ALPHA = 36

_BACKGROUND_COLOR = (22, 24, 29)
_LABEL_COLOR = (226, 229, 235)
# Lengths in pixels.
_TILE_SPACING = 16
_LABEL_HEIGHT = 32
_FONT_SIZE = 16
_MONTAGE_WIDTH = 1600
_MIN_TILE_SIDE = 280
_MIN_COLORBAR_WIDTH = 400  # narrower maps are upscaled, so that the tick labels fit
_MIN_COLORBAR_FONT_SIZE = 13
_MAX_TICK_COUNT = 7
_CYCLIC_LIGHTNESS, _CYCLIC_CHROMA = 72, 42  # about the most saturated circle of hues that fits in sRGB


def make_thumbnail(image: Array, side: int) -> Array:
    """Resize an image without reading every pixel of a large one.

    Args:
        image: (H, W[, C]) samples of any dtype. Non-finite values become 0.
        side: The longer side of the result, in pixels.

    Returns:
        (h, w, C) float32 values, with an integer dtype's range scaled to [0, 1].
    """
    scale = side / max(image.shape[:2])
    height, width = (max(1, round(length * scale)) for length in image.shape[:2])
    stride = max(1, int(1 / (_THUMBNAIL_OVERSAMPLING * scale)))
    subsample = np.ascontiguousarray(normalize_to_float(image[::stride, ::stride]), np.float32)
    np.nan_to_num(subsample, copy=False, posinf=0, neginf=0)
    interpolation = cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR
    return cv2.resize(subsample, (width, height), interpolation=interpolation).reshape(height, width, -1)


def stretch_contrast(image: Array, reference_image: Array | None = None) -> Array:
    """Map the value range to [0, 1] if the image would otherwise display as black, low in contrast or clipped.

    Args:
        image: A float image or stack of any shape.
        reference_image: Determines the range instead of `image`, so that the two remain comparable.

    Returns:
        The stretched array, or the `image` object itself if it needs no stretching.
    """
    range_image = image if reference_image is None else reference_image
    samples = range_image.reshape(-1)[:: range_image.size // _RANGE_SAMPLE_COUNT | 1]
    samples = samples[samples != 0]  # zero marks pixels that no view covers
    if samples.size == 0:
        return image
    low, high = np.percentile(samples, [_CLIP_PERCENT, 100 - _CLIP_PERCENT])
    is_displayable = (
        low > -_MIN_HIGHLIGHT_LEVEL
        and _MIN_HIGHLIGHT_LEVEL <= high <= 1 + _MIN_HIGHLIGHT_LEVEL
        and high - low > _MIN_HIGHLIGHT_LEVEL / 3
    )
    return image if is_displayable or high <= low else ((image - low) / (high - low)).clip(0, 1)


def render_for_display(image: Array) -> Array:
    """Convert an (H, W, 1 or 3) float image of any range to (H, W, 3) uint8 RGB, stretching it if necessary."""
    stretched = stretch_contrast(image)
    if stretched is not image:  # most pixels of linear data are still near black
        median = np.median(stretched[::3, ::3]).clip(_TARGET_MEDIAN**_MAX_GAMMA, _TARGET_MEDIAN)
        stretched = stretched ** (math.log(_TARGET_MEDIAN) / math.log(median))
    return _convert_to_rgb8(stretched)


def _convert_to_rgb8(image: Array) -> Array:
    return np.broadcast_to(quantize_image(image, np.uint8), (*image.shape[:2], 3)).copy()


def encode_preview_png(image: Array, encoding: Encoding) -> bytes:
    """Return an 8-bit PNG of an image for a browser.

    Args:
        image: (H, W[, C]) samples of any dtype.
        encoding: The bit depth, tone curve and profile of `image`.
    """
    preview = np.atleast_3d(resize_image(image, limit_shape(image.shape, _MAX_PREVIEW_PIXELS)))
    if encoding.tone == "linear":  # linear data in 8 bits has banding in the shadows
        return encode_png(convert_to_srgb(preview, encoding))
    return encode_png(preview, Encoding(bits=8, profile=encoding.profile))


def encode_alpha_png(alpha: Array, color: tuple[int, int, int] = (255, 255, 255)) -> bytes:
    """Return an RGBA PNG of one 8-bit RGB `color`, with the (H, W) uint8 opacity `alpha`."""
    return encode_png(cv2.merge([*(np.full_like(alpha, level) for level in color), alpha]))


def encode_outline_png(mask: Array, color: tuple[int, int, int]) -> bytes:
    """Return a screen-sized RGBA PNG that outlines and tints an (H, W) boolean `mask` in an 8-bit RGB `color`."""
    scale = (_OVERLAY_PIXELS / mask.size) ** 0.5
    shape = tuple(max(1, round(side * scale)) for side in mask.shape)
    # The threshold of zero preserves components that are smaller than one output pixel.
    interior = np.uint8(resize_image(mask.astype(np.float32), shape, cv2.INTER_NEAREST) > 0)
    outline = cv2.dilate(interior, np.ones((3, 3), np.uint8)) - interior
    return encode_alpha_png(outline * _OUTLINE_ALPHA + interior * _FILL_ALPHA, color)


def encode_montage_png(images: Mapping[str, Array], *, column_count: int | None = None, input_count: int = 0) -> bytes:
    """Return the result of `render_montage` for the same arguments as a PNG."""
    return encode_png(render_montage(images, column_count=column_count, input_count=input_count))


def render_montage(images: Mapping[str, Array], *, column_count: int | None = None, input_count: int = 0) -> Array:
    """Arrange images in a grid, each below its label.

    Args:
        images: (H, W[, 1 or 3]) images of any size, by label. Dtypes other than uint8 are stretched if necessary.
        column_count: The number of tiles in a row. The default depends on the number of images.
        input_count: The number of leading images that get separate rows.

    Returns:
        (height, width, 3) uint8 RGB.
    """
    if not column_count:
        max_group_size = max(input_count, len(images) - input_count)
        column_count = min(max_group_size, 4) if input_count else _choose_column_count(len(images))
    empty_cell_count = -input_count % column_count  # completes the last row of inputs
    cell_indices = [index if index < input_count else index + empty_cell_count for index in range(len(images))]
    row_count = cell_indices[-1] // column_count + 1

    max_tile_width = (_MONTAGE_WIDTH - _TILE_SPACING) // column_count - _TILE_SPACING
    max_shape = np.max([image.shape[:2] for image in images.values()], 0)
    tile_side = min(max(int(max_shape.max()), _MIN_TILE_SIDE), MAX_TILE_SIDE, max_tile_width)
    tiles = [_render_tile(image, max_shape * tile_side / max_shape.max()) for image in images.values()]
    cell_height = max(tile.shape[0] for tile in tiles) + _LABEL_HEIGHT + _TILE_SPACING // 2
    cell_width = max(*(tile.shape[1] for tile in tiles), tile_side * 2 // 3) + _TILE_SPACING

    size = column_count * cell_width + _TILE_SPACING, row_count * cell_height + _TILE_SPACING
    montage = Image.new("RGB", size, _BACKGROUND_COLOR)
    draw = ImageDraw.Draw(montage)
    font = _load_label_font(_FONT_SIZE)
    for cell_index, label, tile in zip(cell_indices, images, tiles, strict=True):
        row, column = divmod(cell_index, column_count)
        left = _TILE_SPACING + column * cell_width
        top = _TILE_SPACING // 2 + row * cell_height
        text = _truncate_label(" ".join(label.split()), draw, font, cell_width - _TILE_SPACING)
        draw.text((left, top + _LABEL_HEIGHT // 2), text, _LABEL_COLOR, font, anchor="lm")
        montage.paste(Image.fromarray(tile), (left, top + _LABEL_HEIGHT))
    return np.asarray(montage)


def _render_tile(image: Array, max_shape: Array) -> Array:
    """Scale an image to fit in a (height, width) box, as uint8 RGB."""
    scale = (max_shape / image.shape[:2]).min()
    thumbnail = make_thumbnail(image, max(1, round(scale * max(image.shape[:2]))))
    return _convert_to_rgb8(thumbnail) if image.dtype == np.uint8 else render_for_display(thumbnail)


def _choose_column_count(image_count: int) -> int:
    """Fill the minimum number of rows evenly, with at most 4 columns (6 for over 12 images). Four images are 2 x 2."""
    if image_count == 4:
        return 2
    row_count = math.ceil(image_count / (4 if image_count <= 12 else 6))
    return math.ceil(image_count / row_count)


def _load_label_font(size: int) -> ImageFont.FreeTypeFont:
    """Load Matplotlib's DejaVu Sans without importing Matplotlib. Pillow's default font lacks accented letters."""
    file = importlib.metadata.distribution("matplotlib").locate_file("matplotlib/mpl-data/fonts/ttf/DejaVuSans.ttf")
    return ImageFont.truetype(str(file), size)


def _truncate_label(label: str, draw: ImageDraw.ImageDraw, font: ImageFont.FreeTypeFont, max_width: int) -> str:
    """Elide the center of a long label, because the file names of one series differ at their ends."""
    if draw.textlength(label, font) <= max_width:
        return label
    candidates = (
        f"{label[:length]}\N{HORIZONTAL ELLIPSIS}{label[-length:]}" for length in range(max_width // 8, 0, -1)
    )
    return next(text for text in candidates if draw.textlength(text, font) <= max_width)


def render_with_colorbar(values: Array, limits: tuple[float, float], title: str, *, reverse: bool = False) -> Array:
    """Render a scalar map in false color above a labeled color bar.

    Args:
        values: The (H, W) map. NaN is rendered as the upper limit.
        limits: The values at the blue and red ends of the color bar.
        title: The caption of the color bar.
        reverse: Map the lower limit to red instead.

    Returns:
        (height, width, 3) uint8 RGB.
    """
    low, high = limits if limits[1] - limits[0] > 1e-6 else (limits[0] - 0.5, limits[1] + 0.5)
    levels = (np.nan_to_num(values, nan=high).clip(low, high) - low) / (high - low)
    colorize = partial(apply_colormap, reverse=reverse)
    return _append_colorbar(colorize(levels), colorize, (low, high), _compute_ticks(low, high), title)


def render_polarization_angle(degrees: Array) -> Array:
    """Render an angle of polarization in a cyclic color map, above its scale.

    Args:
        degrees: (H, W[, 3]) angles from 0 to 180. Of a color image, the green channel is shown.

    Returns:
        (height, width, 3) uint8 RGB, of about the size of a montage tile.
    """
    doubled_angle = np.atleast_3d(degrees)[..., degrees.ndim - 2] * np.float32(np.pi / 90)
    side = min(max(doubled_angle.shape), MAX_TILE_SIDE)
    # Averaging unit vectors keeps a mixture of 1 and 179 degrees near 0.
    cosine, sine = (make_thumbnail(function(doubled_angle), side)[..., 0] for function in (np.cos, np.sin))
    image = _apply_cyclic_colormap(np.arctan2(sine, cosine) / (2 * np.pi))
    return _append_colorbar(image, _apply_cyclic_colormap, (0, 180), range(0, 181, 45), "Degrees")


def _apply_cyclic_colormap(turns: Array) -> Array:
    """Map (H, W) fractions of a cycle to uint8 RGB hues of equal CIELAB lightness and chroma."""
    hue = np.linspace(0, 2 * np.pi, 256, endpoint=False)
    lab = np.dstack([np.full(256, _CYCLIC_LIGHTNESS), _CYCLIC_CHROMA * np.cos(hue), _CYCLIC_CHROMA * np.sin(hue)])
    table = quantize_image(cv2.cvtColor(np.float32(lab), cv2.COLOR_Lab2RGB), np.uint8)[0]
    return table[np.rint(256 * turns).astype(int) % 256]


def _append_colorbar(
    image: Array, colorize: Callable[[Array], Array], limits: tuple[float, float], ticks: Iterable[float], title: str
) -> Array:
    """Return a uint8 RGB `image` above a bar of the colors that `colorize` gives to levels from 0 to 1."""
    low, high = limits
    upscale_factor = math.ceil(_MIN_COLORBAR_WIDTH / image.shape[1])
    image = image.repeat(upscale_factor, 0).repeat(upscale_factor, 1)
    font_size = max(_MIN_COLORBAR_FONT_SIZE, image.shape[1] // 36)  # the unit of the legend's layout
    legend = Image.new("RGB", (image.shape[1], 5 * font_size), _BACKGROUND_COLOR)
    margin = 2 * font_size
    bar_width = legend.width - 2 * margin
    bar = colorize(np.tile(np.linspace(0, 1, bar_width), (font_size, 1)))
    legend.paste(Image.fromarray(bar), (margin, font_size * 2 // 3))
    draw = ImageDraw.Draw(legend)
    font = _load_label_font(font_size)
    for tick in ticks:
        x = margin + (tick - low) / (high - low) * (bar_width - 1)
        draw.line([(x, 1.67 * font_size), (x, 2 * font_size)], _LABEL_COLOR)
        draw.text((x, 2.1 * font_size), f"{tick:g}", _LABEL_COLOR, font, anchor="ma")
    draw.text((legend.width / 2, 3.5 * font_size), title, _LABEL_COLOR, font, anchor="ma")
    return np.concatenate([image, np.asarray(legend)])


def apply_colormap(levels: Array, reverse: bool = False) -> Array:
    """Map (H, W) `levels` in [0, 1] to (H, W, 3) uint8 Turbo colors: blue to red, or red to blue if `reverse`."""
    indices = np.rint(255 * (1 - levels if reverse else levels)).astype(np.uint8)
    return cv2.cvtColor(cv2.applyColorMap(indices, cv2.COLORMAP_TURBO), cv2.COLOR_BGR2RGB)


def _compute_ticks(low: float, high: float) -> list[float]:
    """Return the multiples in [low, high] of a step of 1, 2 or 5 times a power of ten."""
    decade = 10 ** math.floor(math.log10((high - low) / _MAX_TICK_COUNT))
    candidate_steps = [decade * mantissa for mantissa in (1, 2, 5, 10)]
    step = next(step for step in candidate_steps if (high - low) / step <= _MAX_TICK_COUNT)
    return [index * step for index in range(math.ceil(low / step), math.floor(high / step) + 1)]
