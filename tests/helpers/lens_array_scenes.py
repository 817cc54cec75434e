"""Simulated captures through a lens array that is a quarter of the size of the paper's."""

from functools import cache

import numpy as np

from seethru import Gallery, LensArray, LightField
from seethru.simulation import Plane, occluders, pick_up, subject

ARRAY = LensArray(lenses=(18, 18), pitch_mm=1.8, gap_mm=5.0)
OTHER_ARRAY = LensArray(lenses=(17, 21), pitch_mm=2.0, gap_mm=6.0)
PIXELS = 24
Z_MM, NEAR_MM = 60.0, 24.0  # disparities of 2 and 5 pixels per lens
ENROLLED_NAMES = ("face", "cat face", "coffee")


def simulate_capture(*planes, array=ARRAY, pixels=PIXELS, samples=1, noise=0.0):
    views = pick_up(planes, array, pixels=pixels, samples=samples).views
    views = views + np.random.default_rng(0).normal(0, noise, views.shape)
    return LightField(np.rint(255 * views.clip(0, 1)).astype(np.uint8), array)


@cache
def make_object_plane(name="face", z_mm=Z_MM, *, colour=False, **plane_options):
    return Plane(subject(name, colour=colour), z_mm, **plane_options)


def make_card_plane(z_mm=NEAR_MM, *, plain=False):
    """Return an occluder that hides the center of the object from every lens."""
    texture = np.full((8, 8), 0.2) if plain else occluders.texture((200, 200), tint=0.25, grain=8)
    return Plane(texture, z_mm, width_mm=22)


@cache
def build_gallery():
    return Gallery.train({name: [simulate_capture(make_object_plane(name))] for name in ENROLLED_NAMES}, z_mm=Z_MM)
