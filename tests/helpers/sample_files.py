"""Generators of small images, light fields, RAW files and videos for tests."""

import cv2
import imagecodecs
import numpy as np
import tifffile

from seethru._io.formats.png import HEADER_END, serialize_chunk
from seethru._io.image_writer import write_image

SRGB_FROM_XYZ = np.array([[3.2406, -1.5372, -0.4986], [-0.9689, 1.8758, 0.0415], [0.0557, -0.2040, 1.0570]])


def make_texture(shape=(41, 53), channels=3, seed=0, blur=1.5):
    """Return a smooth random (H, W, channels) float32 image that spans [0, 1]."""
    noise = np.random.default_rng(seed).random((*shape, channels), np.float32)
    smooth = cv2.GaussianBlur(noise, (0, 0), blur) + 3 * cv2.GaussianBlur(noise, (0, 0), 4 * blur)
    return ((smooth - smooth.min()) / np.ptp(smooth)).reshape(*shape, channels)


def quantize(image, dtype=np.uint8):
    return np.rint(image * np.iinfo(dtype).max).astype(dtype)


def shift_image(image, dx, dy):
    matrix = np.array([[1, 0, dx], [0, 1, dy]], float)
    return cv2.warpAffine(image, matrix, image.shape[1::-1], borderMode=cv2.BORDER_REFLECT).reshape(image.shape)


def make_grid_views(grid=(3, 5), shape=(48, 64), disparities=(1.5, 0.4), channels=3, dtype=np.uint8, seed=0):
    """Return (rows, columns, H, W, C) views whose left and right halves have the two `disparities`."""
    scene = make_texture(shape, channels, seed)
    half_width = shape[1] // 2
    views = np.empty((*grid, *shape, channels), np.float32)
    for row, column in np.ndindex(grid):
        offset_x, offset_y = grid[1] // 2 - column, grid[0] // 2 - row
        left, right = (shift_image(scene, disparity * offset_x, disparity * offset_y) for disparity in disparities)
        views[row, column] = np.hstack([left[:, :half_width], right[:, half_width:]])
    return views if dtype == np.float32 else quantize(views, dtype)


def save_views(directory, views, format_name):
    """Write each view as `directory / format_name(row, column)`."""
    for row, column in np.ndindex(views.shape[:2]):
        write_image(directory / format_name(row, column), views[row, column])
    return directory


def write_png_with_chunk(path, pixels, chunk_type, data, offset=HEADER_END):
    """Write a PNG with an extra chunk at byte `offset`: after the header by default, or before IEND for -12."""
    content = imagecodecs.png_encode(np.ascontiguousarray(pixels))
    path.write_bytes(content[:offset] + serialize_chunk(chunk_type, data) + content[offset:])
    return path


def write_dng(
    path, linear_image, *, neutral=(0.5, 1.0, 0.8), orientation=1, stops=0, pixel_shape=(1, 1), extra_tags=()
):
    """Write a linear sRGB image as a 12-bit Bayer DNG, with the white balance `neutral` and a gain of `stops`."""
    black_level, white_level = 64, 4095
    response = np.array([0.5, 1.0, 0.8])
    channel = np.tile([[0, 1], [1, 2]], (linear_image.shape[0] // 2, linear_image.shape[1] // 2))
    mosaic = np.take_along_axis(linear_image * response, channel[..., None], 2)[..., 0]

    def encode_rationals(values):
        return [part for value in np.ravel(values) for part in (round(10000 * value), 10000)]

    tags = [
        (tifffile.TIFF.TAGS["Make"], "s", 0, "Maker"),
        (tifffile.TIFF.TAGS["Model"], "s", 0, "Model 7"),
        (tifffile.TIFF.TAGS["Orientation"], "H", 1, orientation),
        (tifffile.TIFF.TAGS["CFARepeatPatternDim"], "H", 2, (2, 2)),
        (tifffile.TIFF.TAGS["CFAPattern"], "B", 4, (0, 1, 1, 2)),
        (tifffile.TIFF.TAGS["DNGVersion"], "B", 4, (1, 4, 0, 0)),
        (tifffile.TIFF.TAGS["UniqueCameraModel"], "s", 0, "Maker Model 7"),
        (tifffile.TIFF.TAGS["BlackLevel"], "H", 1, black_level),
        (tifffile.TIFF.TAGS["WhiteLevel"], "H", 1, white_level),
        (tifffile.TIFF.TAGS["DefaultScale"], "2I", 2, encode_rationals(pixel_shape)),
        (tifffile.TIFF.TAGS["ColorMatrix1"], "2i", 9, encode_rationals(response[:, None] * SRGB_FROM_XYZ)),
        (tifffile.TIFF.TAGS["AsShotNeutral"], "2I", 3, encode_rationals(neutral)),
        (tifffile.TIFF.TAGS["BaselineExposure"], "2i", 1, encode_rationals(stops)),
        (tifffile.TIFF.TAGS["CalibrationIlluminant1"], "H", 1, 21),
    ]
    counts = np.rint(black_level + (white_level - black_level) * mosaic).astype(np.uint16)
    tifffile.imwrite(path, counts, photometric="cfa", extratags=[*tags, *extra_tags], subfiletype=0, metadata=None)
    return path


def write_video(
    path, frames, degrees=0, *, mirrored=False, codec="mpeg4", rate=30, tags=(), options=(), **codec_attributes
):
    """Write a nearly lossless video whose display matrix rotates counterclockwise by `degrees`, then mirrors."""
    import av

    flags = {"movflags": "faststart+use_metadata_tags"} if path.suffix.lower() in (".mp4", ".mov") else {}
    with av.open(str(path), "w", container_options=flags) as container:
        container.metadata.update(tags)
        stream = container.add_stream(codec, rate=rate, options={"qmin": "1", "qmax": "2", **dict(options)})
        frames = [
            av.VideoFrame.from_ndarray(frame, format="rgb24") if isinstance(frame, np.ndarray) else frame
            for frame in frames
        ]
        stream.codec_context.height, stream.codec_context.width = frames[0].height, frames[0].width
        for name, value in codec_attributes.items():
            setattr(stream.codec_context, name, value)
        for index, frame in enumerate(frames):
            frame.pts = index * rate // 30
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    if degrees or mirrored:
        cosine, sine = round(np.cos(np.radians(degrees))), round(np.sin(np.radians(degrees)))
        scale_x = (-1) ** mirrored
        matrix = np.array([scale_x * cosine, -sine, 0, scale_x * sine, cosine]) << 16  # 16.16 fixed point
        content = bytearray(path.read_bytes())
        matrix_offset = content.index(b"tkhd") + 44
        content[matrix_offset : matrix_offset + 20] = matrix.astype(">i4").tobytes()
        path.write_bytes(content)
    return path
