"""Objects and occluders for `pick_up`, such as the scene of Lee, Liliana and Shin: a face behind a tree."""

from seethru._core.arrays import Array
from seethru._core.fork_safety import block_forks
from seethru.simulation import occluders
from seethru.simulation.pickup import Plane
from seethru.simulation.pictures import picture

OBJECT_DISTANCE_MM = 45.0
OCCLUDER_DISTANCE_MM = 18.0

_SUBJECT_SHAPE = (240, 240)
_OCCLUDER_SHAPE = (480, 480)
_GREEN_TINT = (0.2, 0.34, 0.14)
_GRAY_TINT = 0.25


@block_forks
def subject(name: str = "face", *, colour: bool = False) -> Array:
    """Load a bundled picture as an object to occlude.

    Args:
        name: One of `PICTURES`.
        colour: Return RGB rather than grayscale.

    Returns:
        (240, 240[, 3]) float32 in [0, 1].

    Examples:
        >>> subject("cat face", colour=True).shape
        (240, 240, 3)
    """
    return picture(name, _SUBJECT_SHAPE, colour=colour)


@block_forks
def tree(seed: int = 0, *, z_mm: float = OCCLUDER_DISTANCE_MM, colour: bool = False, foliage: float = 1.0) -> Plane:
    """Generate a tree as an occluding plane as wide as the array.

    Args:
        seed: The random seed for its shape and texture.
        z_mm: Its distance from the pinholes.
        colour: Use a green RGB texture rather than a grayscale one.
        foliage: The probability that an outer branch has a leaf, from 0 to 1.

    Examples:
        >>> tree(z_mm=20).z_mm
        20
    """
    return _make_textured_plane(occluders.tree(_OCCLUDER_SHAPE, foliage=foliage, seed=seed), z_mm, colour, seed)


def make_leaves_plane(seed: int = 0, *, z_mm: float = OCCLUDER_DISTANCE_MM, colour: bool = False) -> Plane:
    """Generate scattered leaves that block about half of the rays. The arguments are those of `tree`."""
    return _make_textured_plane(occluders.leaves(_OCCLUDER_SHAPE, cover=0.5, size=40, seed=seed), z_mm, colour, seed)


def make_fence_plane(seed: int = 0, *, z_mm: float = OCCLUDER_DISTANCE_MM, colour: bool = False) -> Plane:
    """Generate a chain-link fence as wide as the array. The arguments are those of `tree`."""
    return _make_textured_plane(occluders.fence(_OCCLUDER_SHAPE, spacing=44, thickness=9), z_mm, colour, seed)


def _make_textured_plane(opacity: Array, z_mm: float, is_color: bool, seed: int) -> Plane:
    tint = _GREEN_TINT if is_color else _GRAY_TINT
    texture = occluders.texture(_OCCLUDER_SHAPE, tint=tint, contrast=0.25, grain=6, seed=seed)
    return Plane(texture, z_mm, opacity=opacity)
