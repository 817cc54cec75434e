"""Small captures for command tests, and readers of results that are independent of seethru."""

import json
import time
from functools import cache

import cv2
import imagecodecs
import numpy as np
import pytest

from seethru.simulation import glass_photos, obstructed_light_field


@cache
def make_glass_photos(color=True):
    return glass_photos(shape=(121, 163), colour=color, noise=0)


@cache
def make_fence_field():
    return obstructed_light_field("fence", shape=(96, 112))


def quantize_to_uint8(image):
    return np.rint(image.clip(0, 1) * 255).astype(np.uint8)


def save_image(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(imagecodecs.png_encode(np.ascontiguousarray(image)))
    return path


def save_photos(directory, photos):
    return [save_image(directory / f"{number}.png", photo) for number, photo in enumerate(photos)]


def save_views(directory, views, name="{row}_{column}.png"):
    """Save (rows, columns, H, W[, C]) `views`. `name` is a format string, or a function of the row and column."""
    for number, (row, column) in enumerate(np.ndindex(views.shape[:2])):
        file = name(row, column) if callable(name) else name.format(row=row, column=column, number=number)
        save_image(directory / file, views[row, column])
    return directory


def read_encoded_image(path):
    """Read an image with OpenCV, as gray or RGB values of the file's dtype."""
    image = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
    return image[..., 2::-1] if image.ndim == 3 else image


def read_float_image(path):
    """Read an image, and scale unsigned integers to [0, 1]."""
    image = read_encoded_image(path)
    return image / np.iinfo(image.dtype).max if image.dtype.kind == "u" else image


def read_report(directory):
    return json.loads((directory / "report.json").read_text())


def list_file_names(directory):
    return {path.name for path in directory.iterdir()}


def wait_until(predicate):
    """Poll `predicate` until it is true, and fail the test after about two minutes."""
    for _ in range(60_000):
        if predicate():
            return
        time.sleep(0.002)
    pytest.fail("timed out waiting for the predicate to become true")
