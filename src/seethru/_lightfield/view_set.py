"""A light field as pinhole views with a projection and per-view gains, and the selection of subsets of those views."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from seethru._core.arrays import Array, get_full_scale
from seethru._imgproc.warping import make_resize_matrix
from seethru._lightfield.config import LightFieldConfig
from seethru._lightfield.projection import Projection

_INTENSITY_SAMPLE_COUNT = 20011  # prime, so that the sampling stride does not alias with the image width
_INNER_RING_FACTOR = 1.5  # above sqrt(2), to include the diagonal neighbors of a grid


@dataclass(frozen=True, eq=False)
class ViewSet:
    """Pinhole views and their geometry.

    Attributes:
        views: (N, H, W, C) in their input dtype.
        valid_mask: (N, H, W) booleans, false where a pixel is missing or masked; None if all are valid.
        projection: Maps a point of the reference view, at any disparity, into each view.
        reference_index: The index of the reference view.
        gains: (N, C) factors that match each view's brightness to the reference; zero for an excluded view.
        config: The thresholds of every stage that processes these views.
    """

    views: Array
    valid_mask: Array | None
    projection: Projection
    reference_index: int
    gains: Array
    config: LightFieldConfig

    @property
    def shape(self) -> tuple[int, int]:
        """A view's height and width."""
        return self.views.shape[1], self.views.shape[2]

    @property
    def active_indices(self) -> Array:
        """The indices of the views that are not excluded."""
        return np.flatnonzero(self.gains[:, 0])

    @cached_property
    def baselines(self) -> Array:
        """(N, 2): each view's (x, y) displacement per unit of disparity, at the image center, with rotation removed."""
        parallax = np.linalg.solve(self.projection.base, self.projection.parallax[..., None])[..., 0]
        return parallax[:, :2] - np.divide(self.shape[::-1], 2) * parallax[:, 2:]

    @cached_property
    def intensity_range(self) -> tuple[float, float]:
        """The reference view's black and white levels. Thermal and 12-bit views use a small part of their dtype."""
        pixels = self.views[self.reference_index].reshape(-1, self.views.shape[3])
        stride = 1 + len(pixels) // _INTENSITY_SAMPLE_COUNT
        sample = pixels[::stride]
        if self.valid_mask is not None:
            sample = sample[self.valid_mask[self.reference_index].ravel()[::stride]]
        low, high = (float(sample.min()), float(sample.max())) if sample.size else (0.0, 0.0)
        return low, high if high > low else low + get_full_scale(self.views.dtype)

    @property
    def inner_ring_radius(self) -> float:
        """The baseline, along either axis, that contains the first ring of views around the reference."""
        other_indices = self.active_indices[self.active_indices != self.reference_index]
        return compute_inner_ring_radius(np.abs(self.baselines[other_indices]).max(1, initial=0))

    def select_distributed_views(self, max_count: int, radius: float = np.inf) -> Array:
        """Select views by farthest-point sampling.

        Args:
            max_count: The maximum number of views.
            radius: The maximum baseline along either axis.

        Returns:
            The view indices, starting with the reference.
        """
        candidates = self.active_indices[np.abs(self.baselines[self.active_indices]).max(1) <= radius]
        selected_indices = [self.reference_index]
        min_distances = np.full(len(candidates), np.inf)
        while len(selected_indices) < min(max_count, len(candidates)):
            distances = np.linalg.norm(self.baselines[candidates] - self.baselines[selected_indices[-1]], axis=1)
            min_distances = np.minimum(min_distances, distances.round(3))
            min_distances[candidates == selected_indices[-1]] = -1
            selected_indices.append(candidates[min_distances.argmax()])
        return np.array(selected_indices)

    def select_nearest_views(self, max_count: int) -> Array:
        """Return the indices of the reference and then of the views nearest to it, at most `max_count` in total."""
        distances = np.linalg.norm(self.baselines[self.active_indices], axis=1).round(3)
        is_reference = self.active_indices == self.reference_index
        return self.active_indices[np.argsort(distances - is_reference, kind="stable")[:max_count]]

    def scale_projection(self, shape: tuple[int, int]) -> Projection:
        """Return the projection for views resized to `shape`, (height, width). Disparities keep their values."""
        upscale = make_resize_matrix(*np.divide(self.shape, shape)[::-1])
        downscale = np.linalg.inv(upscale)
        # Rounding keeps a pure translation exact, which the kernels process much faster.
        base = (downscale @ self.projection.base @ upscale).round(13)
        return Projection(base, self.projection.parallax @ downscale.T, shape)

    def flip_disparity_sign(self) -> ViewSet:
        """Return the same views with disparity negated."""
        return replace(self, projection=replace(self.projection, parallax=-self.projection.parallax))

    def transform_to_reference(self, view_index: int) -> ViewSet:
        """Return the same views and planes with view `view_index` as the reference."""
        base, parallax = self.projection.base, self.projection.parallax
        inverse_base = np.linalg.inv(base[view_index])
        relative_parallax = parallax - base @ (inverse_base @ parallax[view_index])
        projection = Projection(base @ inverse_base, relative_parallax, self.projection.shape)
        gains = self.gains / self.gains[view_index]
        return replace(self, projection=projection, reference_index=view_index, gains=gains)


def compute_inner_ring_radius(radii: Array) -> float:
    """Return a radius that contains the nearest views and their diagonals, given (N,) distances from the reference."""
    nonzero_radii = np.sort(radii[radii > 1e-9 * radii.max(initial=0)])
    return _INNER_RING_FACTOR * float(nonzero_radii[:2].mean()) if nonzero_radii.size else 1e-9


def create_view_set(
    views: Array, valid_mask: Array | None, projection: Projection, reference_index: int, config: LightFieldConfig
) -> ViewSet:
    """Return an uncalibrated `ViewSet`, with all gains 1. The arguments are its attributes."""
    return ViewSet(views, valid_mask, projection, reference_index, np.ones((len(views), views.shape[3])), config)
