"""Fixtures for the viewer's tests."""

import json

import numpy as np
import pytest

import seethru
from seethru._core.images import Encoding
from seethru._io.color import make_linear_encoding
from seethru._io.image_writer import write_image
from seethru.simulation.light_fields import obstructed_light_field
from seethru.simulation.mixtures import glass_photos as simulate_glass_photos
from seethru.simulation.pictures import picture


@pytest.fixture(scope="session")
def glass_photos(tmp_path_factory):
    directory = tmp_path_factory.mktemp("glass")
    for index, photo in enumerate(simulate_glass_photos(shape=(150, 200), strengths=(0.3, 0.6)).photos):
        write_image(directory / f"shot {index}.png", photo)
    return sorted(directory.iterdir())


@pytest.fixture(scope="session")
def fence():
    return obstructed_light_field("fence", shape=(128, 160), seed=2)


@pytest.fixture(scope="session")
def fence_views(tmp_path_factory, fence):
    directory = tmp_path_factory.mktemp("field") / "views"
    directory.mkdir()
    for row, column in np.ndindex(fence.field.grid):
        write_image(directory / f"{row}_{column}.png", fence.field.views[row, column])
    return directory


@pytest.fixture(scope="session")
def dim_views(tmp_path_factory, fence):
    """The fence in 16 bits with a narrow range, as a thermal camera records it, and with both axes reversed."""
    directory = tmp_path_factory.mktemp("dim") / "views"
    directory.mkdir()
    views = 0.1 + 0.02 * fence.field.views[::-1, ::-1].mean(4)
    for row, column in np.ndindex(fence.field.grid):
        write_image(directory / f"{row}_{column}.png", views[row, column], Encoding(bits=16))
    return directory


@pytest.fixture(scope="session")
def linear_photos(tmp_path_factory):
    """Photos through glass as linear 16-bit files, whose profile makes them legible."""
    directory = tmp_path_factory.mktemp("linear")
    encoding = make_linear_encoding(Encoding(bits=16), is_color=True)
    for index, photo in enumerate(simulate_glass_photos(shape=(96, 128), strengths=(0.3, 0.6)).photos):
        write_image(directory / f"shot {index}.png", 0.25 * photo**2.2, encoding)
    return sorted(directory.iterdir())


@pytest.fixture(scope="session")
def posed_views(tmp_path_factory):
    """Views of gravel at 25 m for a focal length of 100 pixels, with a pose file that lacks the intrinsics."""
    directory = tmp_path_factory.mktemp("flight")
    ground = picture("gravel", (96, 160), colour=False)
    images = [
        {"imagefile": f"view{index}.png", "M3x4": np.c_[np.eye(3), [3 - index, 0, 0]].tolist()} for index in range(7)
    ]
    for index, image in enumerate(images):
        write_image(directory / image["imagefile"], np.roll(ground, 4 * (3 - index), axis=1))
    (directory / "poses.json").write_text(json.dumps({"images": images}))
    return directory


@pytest.fixture(scope="session")
def lens_array_files(tmp_path_factory):
    """A lens-array capture of the cat behind a tree, and a gallery in which its name contains HTML markup."""
    from seethru.simulation.hidden_object import subject, tree
    from seethru.simulation.pickup import Plane, pick_up

    directory = tmp_path_factory.mktemp("lenses")
    names = {"<b>cat</b>": "cat", "astronaut": "astronaut"}
    examples = {name: [pick_up([Plane(subject(subject_name), 45)])] for name, subject_name in names.items()}
    seethru.Gallery.train(examples, z_mm=45).save(directory / "known.gallery")
    board = Plane(subject("astronaut"), 18, width_mm=13, centre_mm=(7, 7))  # wide enough that no lens sees behind it
    views = pick_up([Plane(subject("cat"), 45), tree(0), board]).views
    write_image(directory / "capture.png", views[:, :, ::-1, ::-1].swapaxes(1, 2).reshape(900, 900))
    return directory / "capture.png", directory / "known.gallery"
