"""Matching a probe against templates of any size, each at a resolution that suits it.

Templates of similar size form a group, which shares one working resolution and one set of probe descriptors. An object
that fills little of its group's window is located by cross-correlation, and is then compared alone, without its
surroundings.
"""

from dataclasses import replace

import cv2
import numpy as np

from seethru._core.arrays import Array
from seethru._recognition.config import RecognitionConfig
from seethru._recognition.matching import TemplateComparison, TemplateMatcher
from seethru._recognition.plane_image import PlaneImage, PlaneWindow, crop_to_foreground

_SEARCH_OBJECT_SIZE = 20  # pixels along the longer side of a small object, while it is located
_MAX_SEARCH_RADIUS = 128  # pixels
_MIN_RELATIVE_VARIANCE = 0.01  # of the object's; keeps a uniform region of the probe from correlating by chance


def group_templates_by_size(templates: list[PlaneImage], config: RecognitionConfig) -> Array:
    """Return the (templates,) 0-based group of each template. Sizes in a group are within `max_size_ratio`."""
    sizes_mm = np.array([max(template.size_mm) for template in templates])
    size_groups = np.full(len(templates), -1)
    while (unassigned_mask := size_groups < 0).any():
        max_size_mm = config.max_size_ratio * sizes_mm[unassigned_mask].min()
        size_groups[unassigned_mask & (sizes_mm <= max_size_mm)] = size_groups.max() + 1
    return size_groups


class GalleryMatcher:
    """Compares probes with all templates of a gallery.

    Args:
        templates: The enrolled objects.
        size_groups: (templates,), the result of `group_templates_by_size`.
        config: The thresholds.
        use_color: As for `TemplateMatcher`.
    """

    def __init__(
        self, templates: list[PlaneImage], size_groups: Array, config: RecognitionConfig, *, use_color: bool
    ) -> None:
        self._config = config
        self._template_count = len(templates)
        self._groups: list[tuple[Array, TemplateMatcher]] = []
        self._small_objects: dict[int, tuple[PlaneImage, TemplateMatcher]] = {}
        for size_group in range(size_groups.max() + 1):
            indices = np.flatnonzero(size_groups == size_group)
            matcher = TemplateMatcher([templates[index] for index in indices], config, use_color=use_color)
            self._groups.append((indices, matcher))
            for index in indices.tolist():
                foreground = crop_to_foreground(templates[index], config)
                if max(foreground.size_mm) < config.max_small_object_fraction * matcher.object_size_mm:
                    self._small_objects[index] = foreground, TemplateMatcher([foreground], config, use_color=use_color)

    def compare(self, probe: PlaneImage) -> TemplateComparison:
        """Return the distance from `probe` to each template, at the best shift for that template."""
        return self._compare_all(probe, use_rotations=False)

    def compare_with_rotations(self, probe: PlaneImage) -> TemplateComparison:
        """Like `compare`, at the best rotation. The rotation and the visible fraction are the nearest template's."""
        return self._compare_all(probe, use_rotations=True)

    def _compare_all(self, probe: PlaneImage, *, use_rotations: bool) -> TemplateComparison:
        parts = [
            part
            for indices, matcher in self._groups
            for part in self._compare_group(probe, indices, matcher, use_rotations=use_rotations)
        ]
        # A small probe covers only a few cells of a much larger template, and these often match by chance.
        min_fraction = self._config.min_relative_visibility * max(part.visible_fraction for _, part in parts)
        parts = [(indices, part) for indices, part in parts if part.visible_fraction >= min_fraction]
        distances = np.ones(self._template_count)
        shifts_mm = np.zeros((self._template_count, 2))
        for indices, part in parts:
            distances[indices] = part.distances
            shifts_mm[indices] = part.shifts_mm
        nearest_part = min((part for _, part in parts), key=lambda part: part.distances.min())
        return replace(nearest_part, distances=distances, shifts_mm=shifts_mm)

    def _compare_group(
        self, probe: PlaneImage, indices: Array, matcher: TemplateMatcher, *, use_rotations: bool
    ) -> list[tuple[Array, TemplateComparison]]:
        """Return comparisons for disjoint subsets of the templates `indices`, each with its subset."""
        comparison = matcher.compare_with_rotations(probe) if use_rotations else matcher.compare(probe)
        is_small = np.isin(indices, list(self._small_objects))
        if not is_small.any():
            return [(indices, comparison)]

        ranking = np.flatnonzero(is_small)[np.argsort(comparison.distances[is_small], kind="stable")]
        refined_positions = ranking[: self._config.max_refined_count]
        parts = []
        for position in refined_positions:
            foreground, small_matcher = self._small_objects[indices[position]]
            shift_mm = _locate_template(foreground, probe, matcher.object_size_mm / 2)
            compare = small_matcher.compare_with_rotations if use_rotations else small_matcher.compare
            part = compare(probe.translate(-shift_mm))
            part = replace(part, shifts_mm=part.shifts_mm + shift_mm, probe=part.probe.translate(shift_mm))
            parts.append((indices[[position]], part))

        is_remaining = ~np.isin(np.arange(len(indices)), refined_positions)
        if is_remaining.any():
            # Small objects look alike at the group's resolution, so one that was not refined must not rank first.
            min_distance = max(self._config.impostor_distance, *(part.distances[0] for _, part in parts))
            distances = np.where(is_small, np.maximum(comparison.distances, min_distance), comparison.distances)
            part = replace(comparison, distances=distances[is_remaining], shifts_mm=comparison.shifts_mm[is_remaining])
            parts.append((indices[is_remaining], part))
        return parts


def _locate_template(template: PlaneImage, probe: PlaneImage, max_shift_mm: float) -> Array:
    """Return the (x, y) shift of `template`, in millimeters, that maximizes its normalized correlation with `probe`."""
    pixel_mm = max(template.size_mm) / _SEARCH_OBJECT_SIZE
    width, height = np.ceil(np.divide(template.size_mm, pixel_mm)).astype(int).tolist()
    radius = min(round(max_shift_mm / pixel_mm), _MAX_SEARCH_RADIUS)
    kernel = template.resample(PlaneWindow(pixel_mm, (height, width), template.transform))[0].mean(2)
    search_window = PlaneWindow(pixel_mm, (height + 2 * radius, width + 2 * radius), template.transform)
    image = probe.resample(search_window)[0].mean(2)
    box_kernel = np.full_like(kernel, 1 / kernel.size)
    local_mean, local_power = (cv2.matchTemplate(values, box_kernel, cv2.TM_CCORR) for values in (image, image * image))
    variance = np.maximum(local_power - local_mean**2, 0) + _MIN_RELATIVE_VARIANCE * kernel.var() + 1e-20
    correlation = cv2.matchTemplate(image, kernel - kernel.mean(), cv2.TM_CCORR) / np.sqrt(variance)
    row, column = np.unravel_index(correlation.argmax(), correlation.shape)
    return (np.array([column, row]) - radius) * pixel_mm
