"""Matching a plane image against templates, and deciding whether the best match is genuine.

`TemplateMatcher` minimizes |p - t|^2 / (|p|^2 + |t|^2) over a rotation and a shift of the probe, and a small shift of
each descriptor block, where p and t are the descriptors of the probe's visible pixels and of a template. A descriptor
holds the local gradient magnitude in eight orientations, as in SIFT (Lowe, 2004), and is nearly invariant to lighting.
The block shifts absorb small changes of pose.

Blur and noise increase the distance to all templates alike. The open-set decision therefore uses the margin of the
best label over the other labels. The required margin is calibrated by treating each enrolled label as an impostor.

The paper's method instead uses cross-correlation: equation 14 of Lee, Liliana and Shin.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import cv2
import numpy as np

from seethru._core.arrays import Array
from seethru._core.threads import map_threads
from seethru._imgproc.warping import make_translation_matrix
from seethru._recognition.config import RecognitionConfig
from seethru._recognition.plane_image import PlaneImage, PlaneWindow, compute_bounding_box

# The descriptor layout.
_CELL_SIZE = 3  # working pixels
_CELLS_PER_BLOCK = 3  # along each axis
_BORDER_SIZE = 3  # working pixels between the bounding box and the outermost cells
_SHIFT_STEP = 2  # working pixels between the shifts that are tried

_ORIENTATION_ANGLES = np.arange(8) * np.pi / 4
_ORIENTATION_VECTORS = np.array([np.cos(_ORIENTATION_ANGLES), np.sin(_ORIENTATION_ANGLES)], np.float32)
_RGB_TO_CHROMA = np.array([[1, -1, 0], [0.5, 0.5, -1]], np.float32).T
_HIDDEN_BLOCK_PENALTY = np.float32(1e3)  # stops a block from lowering its cost by shifting onto hidden pixels
_MIN_DESCRIPTOR_ENERGY = 1e-3  # with less, there is no texture to compare
_TEMPLATE_BATCH_SIZE = 32  # keeps the cost table in the CPU cache
_MAX_IMPOSTOR_TRIALS = 100


@dataclass(frozen=True, eq=False)
class Correlation:
    """The cross-correlation of an (H, W) image with an (h, w) template.

    Attributes:
        surface: (H + h - 1, W + w - 1), the correlation at every shift.
        peak: The maximum of `surface`.
        shift: The (y, x) offset of the peak from the center of `surface`: how many pixels down and to the right the
            template appears in the image.
    """

    surface: Array
    peak: float
    shift: tuple[float, float]


def compute_cross_correlation(image: Array, template: Array, *, normalize: bool) -> Correlation:
    """Cross-correlate two images, which are zero outside their bounds.

    Args:
        image: (H, W, C) floats.
        template: (h, w, C) floats.
        normalize: Whether to subtract both means and divide by both norms, instead of dividing by `image.size`.

    Returns:
        The correlation surface and its peak.
    """
    scale = 1 / image.size
    if normalize:
        image = image - image.mean((0, 1))
        template = template - template.mean((0, 1))
        scale = 1 / max(float(np.linalg.norm(image) * np.linalg.norm(template)), 1e-9)
    height, width = template.shape[:2]
    padded = np.pad(image.astype(np.float32), ((height - 1,) * 2, (width - 1,) * 2, (0, 0)))
    surface = scale * cv2.matchTemplate(padded, template.astype(np.float32), cv2.TM_CCORR)
    y, x = np.array(np.unravel_index(surface.argmax(), surface.shape)) - (np.array(surface.shape) - 1) / 2
    return Correlation(surface, float(surface.max()), (float(y), float(x)))


@dataclass(frozen=True, eq=False)
class TemplateComparison:
    """The comparison of a probe with every template.

    Attributes:
        distances: (templates,), 0 for identical images, and above about 0.15 for unrelated ones.
        shifts_mm: (templates, 2), the (x, y) offset of the probe's object from each template's object.
        visible_fraction: The fraction of the objects' bounding box that could be compared.
        probe: The probe, with the rotation at which it was compared.
        rotation_degrees: The clockwise rotation of the object relative to the templates.
    """

    distances: Array
    shifts_mm: Array
    visible_fraction: float
    probe: PlaneImage
    rotation_degrees: float = 0.0


class TemplateMatcher:
    """Compares probes with the precomputed descriptors of templates.

    Args:
        templates: The enrolled objects.
        config: The thresholds.
        use_color: Whether descriptors include chroma. The templates and probes must then have three channels.

    Attributes:
        object_size_mm: The longer side of the templates' common bounding box.
    """

    def __init__(self, templates: list[PlaneImage], config: RecognitionConfig, *, use_color: bool) -> None:
        self._config = config
        self._use_color = use_color
        self._global_steps = config.max_global_shift // _SHIFT_STEP
        self._block_steps = config.max_block_shift // _SHIFT_STEP

        center_mm, size_mm = compute_bounding_box(templates, config)
        self.object_size_mm = float(size_mm.max())
        pixel_mm = self.object_size_mm / config.object_size
        block_size = _CELL_SIZE * _CELLS_PER_BLOCK
        block_counts = np.maximum(np.round((size_mm[::-1] / pixel_mm - 2 * _BORDER_SIZE) / block_size), 1).astype(int)
        border = _BORDER_SIZE + config.search_border
        height, width = (block_counts * block_size + 2 * border).tolist()
        self._window = PlaneWindow(pixel_mm, (height, width), make_translation_matrix(*center_mm))
        self._cell_centers = [border + 1 + _CELL_SIZE * np.arange(count * _CELLS_PER_BLOCK) for count in block_counts]

        # The boundary of a template image does not occlude the object, so the validity of its cells is ignored.
        zero_shift = np.zeros(1, int)
        cells = np.concatenate(
            [self._extract_blocks(self._compute_descriptors(template)[0], zero_shift) for template in templates], 1
        )
        self._template_energy = np.square(cells).sum(3)
        self._template_features = cells.reshape(*cells.shape[:2], -1)

    def compare_with_rotations(self, probe: PlaneImage) -> TemplateComparison:
        """Run `compare` at each rotation, and return the unrotated result unless another is clearly better."""
        unrotated = self.compare(probe)
        center_mm = self._window.transform[:2, 2]
        rotated = (
            replace(self.compare(probe.rotate(degrees, center_mm)), rotation_degrees=degrees)
            for degrees in self._config.rotation_angles
        )
        best = min(rotated, key=lambda comparison: comparison.distances.min())
        is_better = best.distances.min() < self._config.max_rotated_distance_ratio * unrotated.distances.min()
        return best if is_better else unrotated

    def compare(self, probe: PlaneImage) -> TemplateComparison:
        """Return the distance from `probe` to each template, at the best shift for that template."""
        config = self._config
        features, valid_weight = self._compute_descriptors(probe)
        total_steps = self._global_steps + self._block_steps
        shifts = _SHIFT_STEP * np.arange(-total_steps, total_steps + 1)
        visible_mask = _apply_blur(valid_weight, config.pooling_sigma) > config.min_cell_visibility
        cell_weights = self._extract_blocks(visible_mask[..., None].astype(np.float32), shifts)
        cells = self._extract_blocks(features, shifts) * cell_weights

        template_count = self._template_energy.shape[1]
        batch_distances = [
            self._compare_batch(cells, cell_weights[..., 0], slice(start, start + _TEMPLATE_BATCH_SIZE))
            for start in range(0, template_count, _TEMPLATE_BATCH_SIZE)
        ]
        distances = np.concatenate(batch_distances, 2).reshape(-1, template_count)
        rows, columns = np.divmod(distances.argmin(0), 2 * self._global_steps + 1)
        shifts_mm = (np.stack([columns, rows], 1) - self._global_steps) * _SHIFT_STEP * self._window.pixel_mm
        zero_shift_index = cell_weights.shape[1] // 2
        visible_fraction = float(cell_weights[:, zero_shift_index].mean())
        return TemplateComparison(distances.min(0).clip(0, 1), shifts_mm, visible_fraction, probe)

    def _compare_batch(self, cells: Array, cell_weights: Array, batch: slice) -> Array:
        """Return the (y shifts, x shifts, templates) distances at each global shift, for the templates in `batch`."""
        block_steps = self._block_steps
        shift_count = 2 * (self._global_steps + block_steps) + 1
        grid_shape = (len(cells), shift_count, shift_count, -1)
        global_shifts = np.s_[:, block_steps:-block_steps, block_steps:-block_steps]
        min_cell_count = cell_weights.shape[2] / 2

        # The mean squared difference of each block, at each shift.
        features = cells.reshape(*cells.shape[:2], -1)
        probe_energy = np.einsum("bsf,bsf->bs", features, features)[..., None]
        energy = cell_weights @ self._template_energy[:, batch].mT + probe_energy
        cell_count = cell_weights.sum(2, keepdims=True)
        cost = (energy - 2 * features @ self._template_features[:, batch].mT) / np.maximum(cell_count, 1)
        cost += _HIDDEN_BLOCK_PENALTY * (cell_count < min_cell_count)

        # A minimum filter selects each block's best shift around every global shift.
        cost = cost.reshape(grid_shape)
        for _ in range(block_steps):
            cost = np.minimum(np.minimum(cost[:, :-2], cost[:, 2:]), cost[:, 1:-1])
            cost = np.minimum(np.minimum(cost[:, :, :-2], cost[:, :, 2:]), cost[:, :, 1:-1])

        cell_count = (cell_count * (cell_count >= min_cell_count)).reshape(grid_shape)[global_shifts]
        total_energy = (energy.reshape(grid_shape)[global_shifts] * (cell_count > 0)).sum(0)
        total_cell_count = cell_count.sum(0)
        is_comparable = (total_cell_count > total_cell_count.max() / 2) & (total_energy > _MIN_DESCRIPTOR_ENERGY)
        return np.where(is_comparable, (cost * cell_count).sum(0) / (total_energy + 1e-9), 1)

    def _compute_descriptors(self, plane_image: PlaneImage) -> tuple[Array, Array]:
        """Return the (H, W, features) dense descriptors in the working window, and their (H, W) validity in 0..1."""
        config = self._config
        image, valid_weight = plane_image.resample(self._window)
        gray = image.mean(2)
        smoothed = _apply_blur(gray, config.gradient_sigma)
        gradient = np.dstack([np.gradient(smoothed, axis=axis) for axis in (1, 0)])
        projection = np.maximum(gradient @ _ORIENTATION_VECTORS, 0)
        # This is |gradient| * cos(angle)^3, for the angle between the gradient and each orientation.
        response = projection * projection * projection / (np.square(gradient).sum(2, keepdims=True) + 1e-20)
        histogram = _apply_blur(response, config.pooling_sigma)

        contrast = histogram.sum(2)
        border = config.search_border
        median_contrast = np.median(contrast[border:-border, border:-border])
        normalizer = _apply_blur(contrast, config.contrast_sigma) + median_contrast / 2 + 1e-4 * gray.max() + 1e-20
        features = np.sqrt(histogram / normalizer[..., None])
        if self._use_color:
            chroma = _apply_blur(image @ _RGB_TO_CHROMA, config.pooling_sigma)
            brightness = _apply_blur(gray, config.pooling_sigma) + gray.mean() + 1e-9
            features = np.dstack([features, chroma / brightness[..., None]])
        return features.astype(np.float32), valid_weight

    def _extract_blocks(self, features: Array, shifts: Array) -> Array:
        """Sample (H, W, features) as (blocks, shifts^2, cells, features), at every (y, x) pair of `shifts`."""
        rows, columns = (
            (shifts[:, None] + centers).reshape(len(shifts), -1, _CELLS_PER_BLOCK).transpose(1, 0, 2)
            for centers in self._cell_centers
        )
        samples = features[rows[:, None, :, None, :, None], columns[None, :, None, :, None, :]]
        return samples.reshape(len(rows) * len(columns), len(shifts) ** 2, _CELLS_PER_BLOCK**2, -1)


def _apply_blur(image: Array, sigma: float) -> Array:
    return cv2.GaussianBlur(image, (0, 0), sigma)


def convert_distance_to_score(distance: float, config: RecognitionConfig) -> float:
    """Return a score of 1 for identical images, about 0.4 for similar objects, and near 0 for unrelated ones."""
    return math.exp(-distance / config.impostor_distance)


def compute_min_distance_per_label(distances: Array, labels: Array) -> Array:
    """Reduce (templates,) `distances` to their minimum for each of the 0-based (templates,) `labels`."""
    label_distances = np.ones(labels.max() + 1)
    np.minimum.at(label_distances, labels, distances)
    return label_distances


def calibrate_margin(
    compare: Callable[[PlaneImage], TemplateComparison],
    templates: list[PlaneImage],
    labels: Array,
    config: RecognitionConfig,
) -> float:
    """Estimate the margin that an impostor is very unlikely to reach, by leaving out one label at a time.

    Args:
        compare: Compares a probe with `templates`.
        templates: The enrolled objects.
        labels: (templates,), the 0-based label of each template.
        config: The thresholds.

    Returns:
        The required margin, as a difference of log distances.
    """
    if labels.max() < 2 or len(labels) < config.min_calibration_entries:
        return config.min_margin

    def compute_impostor_margin(index: int) -> float:
        label_distances = compute_min_distance_per_label(compare(templates[index]).distances, labels)
        other_distances = np.delete(label_distances, labels[index])
        best_log_distance = math.log(other_distances.min() + config.distance_floor)
        return _estimate_impostor_log_distance(other_distances, config) - best_log_distance

    trial_indices = np.linspace(0, len(labels) - 1, min(len(labels), _MAX_IMPOSTOR_TRIALS)).round().astype(int)
    # Negative margins come from objects that resemble no other, and would only inflate the standard deviation.
    margins = np.array(map_threads(compute_impostor_margin, trial_indices)).clip(0)
    margins = margins[margins < config.duplicate_margin]
    required_margin = margins.mean() + config.margin_std_count * margins.std() if margins.size else 0
    return float(np.clip(required_margin, config.min_margin, config.duplicate_margin))


def compute_distance_threshold(
    label_distances: Array, required_margin: float, visible_fraction: float, config: RecognitionConfig
) -> float:
    """Compute the largest distance at which the best label is accepted.

    Args:
        label_distances: (labels,), the distance to each label's nearest template.
        required_margin: The result of `calibrate_margin`.
        visible_fraction: The visible fraction of the object. The margin grows as it falls, because a chance match is
            then more likely.
        config: The thresholds.

    Returns:
        The distance threshold.
    """
    margin = required_margin / math.sqrt(max(visible_fraction, 1e-4))
    return math.exp(_estimate_impostor_log_distance(label_distances, config) - margin) - config.distance_floor


def _estimate_impostor_log_distance(label_distances: Array, config: RecognitionConfig) -> float:
    """Return the mean log distance of all labels except the best."""
    virtual_distances = [config.impostor_distance] * config.virtual_impostor_count
    other_distances = np.concatenate([np.sort(label_distances)[1:], virtual_distances])
    mean_log_distance = float(np.log(other_distances + config.distance_floor).mean())
    return min(mean_log_distance, math.log(config.max_impostor_distance + config.distance_floor))
