"""Validating the captures and photos that a gallery is given.

`Gallery` imports this module for its type aliases, so readers and engines are imported inside the functions.
"""

import os
from collections.abc import Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, cast

import numpy as np

from seethru._core.arrays import Array
from seethru._core.errors import InputError
from seethru._core.images import ImageStack
from seethru._core.light_field import LightField
from seethru._io.limits import check_item_count
from seethru._io.paths import PathLike

if TYPE_CHECKING:
    from seethru._pipeline.enrollment import ImageLoader, NamedExample

Example = LightField | Array | PathLike
"""A capture, or a photo as an (H, W[, 3]) array or a file."""
Examples = Mapping[str, Example | Iterable[Example]]


def validate_examples(examples: Examples) -> list[NamedExample]:
    """Validate and flatten the `examples` argument of `Gallery.train` and `Gallery.add`.

    Args:
        examples: One example or several, by name.

    Returns:
        One (name, example) pair for each example. A photo is replaced by a function that reads it.
    """
    from seethru._recognition.gallery_file import MAX_CAPTURES

    if not isinstance(examples, Mapping) or not examples:
        raise InputError('give the objects as {"name": [capture or photo, ...]}, with at least one name')
    pairs: list[tuple[str, Example]] = []
    for name, value in examples.items():
        if not isinstance(name, str) or not name.strip():
            raise InputError(f"a name must be text that is not blank, not {name!r}")
        name_examples = [cast(Example, value)] if _is_single_example(value) else list(cast(Iterable[Example], value))
        if not name_examples:
            raise InputError(f"{name!r} has no captures or photos")
        pairs += [(name, example) for example in name_examples]
    check_item_count("the gallery", len(pairs), MAX_CAPTURES, "captures")
    return [(name, _prepare_example(name, example)) for name, example in pairs]


def _prepare_example(name: str, example: Example) -> ImageLoader | LightField:
    from seethru._lightfield.ray_geometry import require_depth_scale

    if not isinstance(example, LightField):
        return partial(_load_single_photo, example)
    require_depth_scale(example, f"{name!r}: a gallery")
    return example


def _load_single_photo(example: Array | PathLike) -> ImageStack:
    from seethru._io.image_stack import load_images

    stack = load_images([example])
    if len(stack.pixels) > 1:
        raise InputError(f"{example} contains {len(stack.pixels)} images; give each photo as a separate file")
    return stack


def _is_single_example(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim <= 2 or (value.ndim == 3 and value.shape[2] <= 4)
    return isinstance(value, str | os.PathLike) or not isinstance(value, Iterable)
