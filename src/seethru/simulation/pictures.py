"""Sample photographs for building scenes. All are in scikit-image's wheel, so nothing is downloaded."""

import cv2
import numpy as np

from seethru._core.arrays import Array, normalize_to_float
from seethru._core.errors import InputError
from seethru._core.fork_safety import block_forks

# The loader in skimage.data for each public name. Color images come first.
_SKIMAGE_NAMES = {
    "astronaut": "astronaut",
    "cat": "chelsea",
    "coffee": "coffee",
    "rocket": "rocket",
    "motorcycle": "stereo_motorcycle",
    "tissue": "immunohistochemistry",
    "retina": "retina",
    "galaxies": "hubble_deep_field",
    "cameraman": "camera",
    "coins": "coins",
    "brick": "brick",
    "grass": "grass",
    "gravel": "gravel",
    "moon": "moon",
    "page": "page",
}
# The source image and the crop for each head.
_FACE_CROPS = {
    "face": ("astronaut", np.s_[20:230, 120:330]),
    "cat face": ("cat", np.s_[:, 90:390]),
    "profile": ("cameraman", np.s_[55:215, 140:300]),
}
PICTURES = (*_SKIMAGE_NAMES, *_FACE_CROPS)
COLOR_IMAGE_NAMES = PICTURES[:8]


@block_forks
def picture(name: str, shape: tuple[int, int] = (256, 256), *, colour: bool = True) -> Array:
    """Load a bundled photograph, scaled to cover `shape` and center-cropped.

    Args:
        name: One of `PICTURES`. "face" is a frontal human face.
        shape: Height and width in pixels.
        colour: Return RGB rather than grayscale. A grayscale original then has three equal channels.

    Returns:
        (H, W, 3) or (H, W) float32 in [0, 1], sRGB-encoded.

    Examples:
        >>> picture("face", (60, 50), colour=False).shape
        (60, 50)
    """
    if name not in PICTURES:
        raise InputError(f"there is no bundled picture called {name!r}; choose from {', '.join(PICTURES)}")
    if min(shape) < 1:
        raise InputError(f"shape must be a positive height and width, not {shape!r}")
    source_name, crop = _FACE_CROPS.get(name, (name, np.s_[:, :]))
    image = _crop_and_resize(normalize_to_float(_load_sample_image(source_name)[crop]), shape)
    if colour == (image.ndim == 3):
        return image
    return cv2.cvtColor(image, cv2.COLOR_GRAY2RGB if colour else cv2.COLOR_RGB2GRAY)


@block_forks
def pictures(count: int, shape: tuple[int, int] = (256, 256), *, colour: bool = True, seed: int = 0) -> Array:
    """Load distinct bundled photographs in random order: the eight color originals, then the seven grayscale ones.

    Args:
        count: The number of images, from 1 to 15.
        shape: Height and width in pixels.
        colour: Return RGB rather than grayscale.
        seed: The random seed for the order.

    Returns:
        (count, H, W[, 3]) float32 in [0, 1], sRGB-encoded.
    """
    if not 1 <= count <= len(_SKIMAGE_NAMES):
        raise InputError(f"count must be from 1 to {len(_SKIMAGE_NAMES)}, not {count!r}")
    rng = np.random.default_rng(seed)
    gray_names = PICTURES[len(COLOR_IMAGE_NAMES) : len(_SKIMAGE_NAMES)]
    names = [*rng.permutation(COLOR_IMAGE_NAMES), *rng.permutation(gray_names)]
    return np.stack([picture(str(name), shape, colour=colour) for name in names[:count]])


def _load_sample_image(name: str) -> Array:
    from skimage import data

    image = getattr(data, _SKIMAGE_NAMES[name])()
    return image[0] if isinstance(image, tuple) else image  # the left image of a stereo pair


def _crop_and_resize(image: Array, shape: tuple[int, int]) -> Array:
    scale = max(shape[0] / image.shape[0], shape[1] / image.shape[1])
    height, width = (max(1, round(side / scale)) for side in shape)
    top, left = (image.shape[0] - height) // 2, (image.shape[1] - width) // 2
    crop = np.ascontiguousarray(image[top : top + height, left : left + width])
    interpolation = cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC
    return cv2.resize(crop, (shape[1], shape[0]), interpolation=interpolation).clip(0, 1)
