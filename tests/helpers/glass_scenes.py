"""Simulated captures through glass and of two-sided pages, with ground truth."""

import cv2
import numpy as np

from seethru._core.srgb import from_linear, to_linear
from seethru.simulation.pictures import picture

PAPER_LEVEL = 235


def load_linear_image(name, shape, colour=True):
    """Return a sample image as (H, W, C) linear float32."""
    return to_linear(np.atleast_3d(picture(name, shape, colour=colour)), "srgb").astype(np.float32)


def encode_srgb_uint8(linear, noise_std=0.0, seed=0):
    """Add Gaussian noise to linear values, and encode them as 8-bit sRGB."""
    noisy = linear + np.random.default_rng(seed).normal(0, noise_std, linear.shape)
    return np.round(255 * from_linear(noisy.clip(0, 1), "srgb")).astype(np.uint8)


def transform_image(image, degrees=0.0, shift=(0.0, 0.0)):
    """Return the image rotated about its center and shifted, and the 2 x 3 matrix from input to output pixels."""
    height, width = image.shape[:2]
    matrix = cv2.getRotationMatrix2D((width / 2, height / 2), degrees, 1)
    matrix[:, 2] += shift
    warped = cv2.warpAffine(image, matrix, (width, height), flags=cv2.INTER_LANCZOS4, borderMode=cv2.BORDER_REFLECT)
    return warped.reshape(image.shape), matrix


def simulate_polarizer_pair(shape=(192, 256), colour=True):
    """Return two linear images at different polarizer angles, and the linear scene."""
    scene = 0.5 * load_linear_image("coffee", shape, colour)
    reflection = load_linear_image("astronaut", shape, colour)
    return np.stack([scene + 0.12 * reflection, scene + 0.45 * reflection]), scene


def simulate_flash_pair(exposure=1.0, shape=(180, 240), colour=True):
    """Return 8-bit images without and with a flash that falls off radially, and the sRGB scene without flash."""
    y, x = np.meshgrid(np.linspace(-1, 1, shape[0]), np.linspace(-1, 1, shape[1]), indexing="ij")
    albedo = 0.05 + 0.9 * load_linear_image("coffee", shape, colour)
    scene = albedo * (0.3 + 0.08 * x)[..., None]
    ambient = scene + 0.2 * load_linear_image("motorcycle", shape, colour)
    flash = albedo * (0.45 * np.exp(-0.4 * (x * x + y * y)))[..., None]
    return encode_srgb_uint8(np.stack([ambient, exposure * (ambient + flash)]), 0.001), from_linear(scene, "srgb")


def simulate_mosaic_frame(shape=(240, 320), degrees=(90, 45, 135, 0), colours=None, degree=0.7, direction=30.0):
    """Return a polarization sensor's raw frame as floats, and the linear scene.

    Args:
        shape: The height and width.
        degrees: The polarizer angles of a 2 x 2 cell, in row-major order.
        colours: The Bayer pattern of the cells, such as "RGGB", or None for a monochrome sensor.
        degree: The reflection's degree of linear polarization.
        direction: The reflection's angle of linear polarization, in degrees.
    """
    scene, reflection = (
        np.atleast_3d(cv2.GaussianBlur(load_linear_image(name, shape, colours is not None), (0, 0), 1))
        for name in ("coffee", "astronaut")
    )
    transmittance = 1 + degree * np.cos(2 * np.radians(np.array(degrees) - direction))
    angle_images = 0.5 * scene + 0.2 * transmittance[:, None, None, None] * reflection
    y, x = np.indices(shape)
    channel = 0
    if colours is not None:
        channel = np.array(["RGB".index(letter) for letter in colours])[y // 2 % 2 * 2 + x // 2 % 2]
    frame = angle_images[y % 2 * 2 + x % 2, y, x, channel]
    return (frame + np.random.default_rng(0).normal(0, 0.001, shape)).astype(np.float32), 0.5 * scene


def render_printed_page(seed, shape=(220, 260)):
    """Return a grayscale page of random text, with values in [0, 1]."""
    rng = np.random.default_rng(seed)
    page = np.full(shape, PAPER_LEVEL, np.uint8)
    for row in range(int(rng.integers(14, 30)), shape[0], 26 + seed):
        text = "".join(rng.choice(list("aeghknrstwy  "), 24 * shape[1] // 260))
        cv2.putText(page, text, (4, row), cv2.FONT_HERSHEY_SIMPLEX, 0.6, 20, 1, cv2.LINE_AA)
    return page / np.float32(255)


def simulate_two_sided_scans(flip_slices=np.s_[:, ::-1], seed=1, shape=(220, 260)):
    """Return 8-bit scans of both sides of a page, misaligned and with show-through, and the two clean sides."""
    recto, verso = render_printed_page(seed, shape), render_printed_page(seed + 1, shape)
    warped_verso, matrix = transform_image(verso[flip_slices].copy(), 0.8, (3.4, -2.2))
    flags = cv2.WARP_INVERSE_MAP | cv2.INTER_CUBIC
    warped_recto = cv2.warpAffine(recto, matrix, recto.shape[::-1], flags=flags, borderValue=PAPER_LEVEL / 255)
    absorptances = [
        cv2.GaussianBlur(1 - (side.clip(0) * 255 / PAPER_LEVEL) ** 2.2, (0, 0), 1.5)
        for side in (warped_verso, warped_recto[flip_slices])
    ]
    sides = np.stack([recto, verso])
    scans = sides * (1 - 0.25 * np.stack(absorptances))
    return np.round(255 * scans + np.random.default_rng(0).normal(0, 0.7, scans.shape)).astype(np.uint8), sides
