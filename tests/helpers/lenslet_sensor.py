"""A lens array's image as a real sensor records it: offset, rotated, vignetted and noisy."""

from dataclasses import dataclass

import cv2
import numpy as np

from seethru._io.light_fields.arrays import pack_views

DARK_LEVEL = 0.02
_OVERSAMPLING = 3


@dataclass
class SensorFrames:
    capture: np.ndarray
    white: np.ndarray
    dark: np.ndarray
    corners: np.ndarray  # (4, 2) outer corners as (x, y), clockwise from the top left


def record_lenslet_frames(
    views, layout, *, pitch, degrees=0.0, margin=(9.3, 14.6), vignetting=0.5, noise=0.003, seed=0
):
    """Render (rows, columns, H, W[, 3]) float views as 16-bit capture, white and dark frames.

    `pitch` and the (x, y) `margin` are in pixels. `vignetting` is the fraction of light lost at the edge of a lens.
    """
    ideal = pack_views(np.asarray(views, np.float32), layout)
    lens_counts = np.array(views.shape[:2] if layout == "elemental" else views.shape[2:4])
    cell_side = len(ideal) // lens_counts[0]
    squared_offsets = np.linspace(-1, 1, 2 * cell_side + 1)[1::2] ** 2
    falloff = np.clip(1 - vignetting * (squared_offsets[:, None] + squared_offsets), 0, 1).astype(np.float32)
    shading = np.tile(falloff, lens_counts)
    shading = shading if ideal.ndim == 2 else np.dstack([shading] * 3)

    cosine, sine = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    lattice_basis = pitch * np.array([[cosine, -sine], [sine, cosine]])
    corners = np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * lens_counts[::-1] @ lattice_basis.T
    corners += np.array(margin) - corners.min(0)
    size = np.ceil(corners.max(0) + np.mean(margin)).astype(int)
    matrix = _OVERSAMPLING * np.column_stack(
        [lattice_basis / cell_side, corners[0] + 0.5 + lattice_basis.sum(1) / (2 * cell_side)]
    )
    matrix[:, 2] -= 0.5
    rng = np.random.default_rng(seed)

    def simulate_exposure(radiance):
        oversampled = cv2.warpAffine(radiance, matrix, size * _OVERSAMPLING, flags=cv2.INTER_LINEAR)
        signal = 0.9 * cv2.resize(oversampled, size, interpolation=cv2.INTER_AREA) + DARK_LEVEL
        return np.rint(65535 * rng.normal(signal, noise).clip(0, 1)).astype(np.uint16)

    return SensorFrames(
        simulate_exposure(ideal * shading), simulate_exposure(shading), simulate_exposure(0 * shading), corners
    )
