"""The bundled images and the generated occluders."""

import socket

import numpy as np
import pytest

from seethru import InputError
from seethru.simulation.occluders import fence, leaves, texture, tree
from seethru.simulation.pictures import PICTURES, picture, pictures


def test_every_image_loads_without_a_network(monkeypatch):
    monkeypatch.delattr(socket, "socket")
    for name in PICTURES:
        image = picture(name, (33, 47))
        assert (image.shape, image.dtype) == ((33, 47, 3), np.float32)
        assert 0 <= image.min() < image.max() <= 1


def test_image_is_cropped_to_keep_its_aspect_ratio():
    square, strip = picture("astronaut", (128, 128), colour=False), picture("astronaut", (32, 128), colour=False)
    np.testing.assert_allclose(strip, square[48:80], atol=1e-6)


def test_seeded_images_are_distinct_and_reproducible():
    images = pictures(4, (20, 20), seed=3)
    assert len({image.tobytes() for image in images}) == 4
    np.testing.assert_array_equal(images, pictures(4, (20, 20), seed=3))


def test_occluders_cover_the_requested_fraction():
    assert fence((200, 200), spacing=20, thickness=4).mean() == pytest.approx(1 - 0.8**2, abs=0.01)
    assert leaves((300, 300), cover=0.4).mean() == pytest.approx(0.4, abs=0.05)
    assert 0.1 < tree((120, 120), foliage=0).mean() < tree((120, 120), foliage=1).mean() < 0.5


def test_texture_has_the_requested_tint_and_contrast():
    surface = texture((64, 64), tint=0.5, contrast=0.1)
    assert (surface.mean(), surface.std()) == pytest.approx((0.5, 0.05), abs=1e-3)


@pytest.mark.parametrize(
    "generate",
    [
        lambda: picture("teapot"),
        lambda: picture("cat", (0, 5)),
        lambda: pictures(99),
        lambda: fence((9, 9), spacing=4, thickness=4),
        lambda: leaves((9, 9), cover=1),
    ],
)
def test_invalid_arguments_are_rejected(generate):
    with pytest.raises(InputError):
        generate()
