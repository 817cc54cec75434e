"""Normalized correlation between small patches of two images, and its derivatives with respect to displacement.

Photos through glass contain the same layers with different weights. In most small patches one layer has nearly all the
detail, so there one image is a multiple of the other. Each patch therefore has its own gain and its own brightness
plane, and is weighted by how well those explain it.
"""

from dataclasses import dataclass

import numpy as np

from seethru._core.arrays import Array

PATCH_SIDE = 8

_PATCH_AREA = PATCH_SIDE * PATCH_SIDE
_PADDED_PATCH_SIDE = PATCH_SIDE + 2  # with a one-pixel border for gradients
_CENTERED_ROWS, _CENTERED_COLUMNS = np.indices((PATCH_SIDE, PATCH_SIDE)).reshape(2, -1) - (PATCH_SIDE - 1) / 2
_PLANE_BASIS = np.linalg.qr(np.stack([np.ones(_PATCH_AREA), _CENTERED_ROWS, _CENTERED_COLUMNS], 1))[0]
_DETREND_MATRIX = (np.eye(_PATCH_AREA) - _PLANE_BASIS @ _PLANE_BASIS.T).astype(np.float32)
_CANDIDATES_PER_CELL = 6
_CONTRAST_PROBES = np.array([[3, 3], [0, 3], [7, 4], [4, 0], [3, 7]])  # (y, x) of a patch's center, then of its sides
_MIN_RELATIVE_CONTRAST = 1e-5  # of the strongest patch's; a patch with less is textureless
_EPSILON = 1e-30


@dataclass(frozen=True, eq=False)
class PatchComparison:
    """The comparison of P pairs of patches.

    Attributes:
        correlation: (P,) normalized correlation of the detrended patches.
        gradient: (P, 2) gradient of the match with respect to a shift (x, y), weighted by the match's quality.
        hessian: (P, 2, 2) matrices such that `hessian @ shift = gradient` for a patch that is misaligned by `shift`.
    """

    correlation: Array
    gradient: Array
    hessian: Array

    @property
    def mean_correlation(self) -> float:
        """The mean correlation: 0 for unrelated images, and near 1 for aligned ones."""
        return float(self.correlation.mean()) if len(self.correlation) else 0.0

    @property
    def z_score(self) -> float:
        """The mean correlation, in standard errors above zero."""
        return float(self.correlation.sum() / np.sqrt(np.square(self.correlation).sum() + _EPSILON))


class ReferencePatches:
    """Patches of a reference image, prepared for repeated comparison.

    Args:
        patches: (P, PATCH_SIDE + 2, PATCH_SIDE + 2) patches from `extract_patches`.
        min_residual: The lower bound on a patch's unexplained fraction of variance, which limits its weight.

    Attributes:
        is_textured: (P,) booleans, false for a patch without detail.
    """

    def __init__(self, patches: Array, min_residual: float) -> None:
        self._min_residual = min_residual
        detail = _subtract_plane_fit(patches[:, 1:-1, 1:-1])
        norm = np.sqrt(np.einsum("np,np->n", detail, detail))
        self._unit_detail = detail / (norm[:, None] + _EPSILON)
        x_differences = _subtract_plane_fit(patches[:, 1:-1, 2:] - patches[:, 1:-1, :-2])
        y_differences = _subtract_plane_fit(patches[:, 2:, 1:-1] - patches[:, :-2, 1:-1])
        gradients = np.stack([x_differences, y_differences], 1) / (2 * norm[:, None, None] + _EPSILON)
        # The component along the patch itself is indistinguishable from a change of gain.
        self._gradients = gradients - (gradients @ self._unit_detail[..., None]) * self._unit_detail[:, None]
        self._structure_tensors = np.einsum("nip,njp->nij", self._gradients, self._gradients)
        self.is_textured = norm > _MIN_RELATIVE_CONTRAST * norm.max(initial=0)

    def compare(self, patches: Array, is_valid: Array) -> PatchComparison:
        """Compare with (P, PATCH_SIDE, PATCH_SIDE) patches of another image, where the (P,) `is_valid` is true."""
        detail = _subtract_plane_fit(patches)
        detail /= np.sqrt(np.einsum("np,np->n", detail, detail))[:, None] + _EPSILON
        correlation = np.einsum("np,np->n", detail, self._unit_detail)[is_valid].astype(np.float64)
        gain = correlation.clip(0, 1)
        weight = gain / (1 - gain**2 + self._min_residual)
        gradient = -weight[:, None] * np.einsum("nip,np->ni", self._gradients, detail)[is_valid]
        hessian = (weight * gain)[:, None, None] * self._structure_tensors[is_valid]
        return PatchComparison(correlation, gradient, hessian)


def select_textured_patches(image: Array, patch_count: int) -> Array:
    """Select the highest-contrast patch among a few seeded random candidates in each cell of a grid.

    Args:
        image: (H, W, C) pixels of any dtype.
        patch_count: The approximate number of patches. A small image yields fewer.

    Returns:
        (P, 2) top-left corners (y, x).
    """
    extent = np.array(image.shape[:2]) - _PADDED_PATCH_SIDE
    cell_side = max(float(np.sqrt(extent.prod() / patch_count)), PATCH_SIDE * 0.75)
    grid_shape = np.clip(np.round(extent / cell_side).astype(int), 1, patch_count)
    jitter = np.random.default_rng(0).random((2, grid_shape.prod(), _CANDIDATES_PER_CELL))
    candidates = np.indices(grid_shape).reshape(2, -1, 1) + jitter
    y, x = (candidates * (extent / grid_shape)[:, None, None]).astype(np.intp) + 1
    probe_y, probe_x = y + _CONTRAST_PROBES[:, :1, None], x + _CONTRAST_PROBES[:, 1:, None]
    samples = image[probe_y, probe_x, image.shape[2] // 2].astype(np.float32)
    best_candidates = np.abs(samples[1:] - samples[0]).sum(0).argmax(1)
    return np.stack([y, x], -1)[np.arange(len(best_candidates)), best_candidates]


def extract_patches(image: Array, corners: Array) -> Array:
    """Extract patches with a one-pixel border.

    Args:
        image: (H, W, C) pixels of any dtype.
        corners: (P, 2) top-left corners (y, x), excluding the border.

    Returns:
        (P, PATCH_SIDE + 2, PATCH_SIDE + 2) float32 sums over the channels.
    """
    channels = image.shape[2]
    windows = np.lib.stride_tricks.sliding_window_view(image, (_PADDED_PATCH_SIDE, _PADDED_PATCH_SIDE, channels))
    return windows[corners[:, 0] - 1, corners[:, 1] - 1, 0].astype(np.float32) @ np.ones(channels, np.float32)


def _subtract_plane_fit(patches: Array) -> Array:
    """Return flattened patches minus their least-squares planes."""
    flat_patches = patches.reshape(len(patches), _PATCH_AREA)
    return (flat_patches - flat_patches[:, :1]) @ _DETREND_MATRIX
