"""Partitioning photos of one size into scenes, by what they show and when they were taken."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from seethru._core.arrays import Array
from seethru._core.threads import map_threads
from seethru._imgproc.similarity import (
    ImageSignature,
    correlate_brightness,
    correlate_mirrored_phases,
    correlate_phases,
    count_keypoint_matches,
)


@dataclass(frozen=True, kw_only=True)
class GroupingConfig:
    """The thresholds for grouping photos into scenes."""

    min_peak_height: float = 8
    "Phase correlation peak, in standard deviations. Unrelated photos give 4.5, and one pair in 1,000 exceeds 6.6."
    min_keypoint_matches: int = 12
    "Consistent keypoint matches. One unrelated pair in 100 exceeds 4."
    min_brightness_correlation: float = 0.5
    "Coarse brightness correlation above which photos with a common layer show the same view."
    conclusive_brightness_correlation: float = 2
    "Coarse brightness correlation above which photos show the same view without a common layer. Above 1, never."
    neighbor_count: int = 3
    "Each photo is compared with this many preceding photos, and with as many that look most alike."
    min_burst_length: int = 3
    "Photos of one view. Two such sets that have only a layer in common, such as a fence, are different scenes."
    min_burst_correlation: float = 0.6
    "Coarse brightness correlation above which a match joins even two bursts. A common reflection can give 0.5."
    max_interval_seconds: float = 300
    "The longest time between consecutive photos of a scene."
    min_pause_seconds: float = 30
    "The shortest pause that can divide two bursts of one subject."
    min_pause_ratio: float = 10
    "How many times longer than the median interval such a pause is."


def cluster_by_content(signatures: Sequence[ImageSignature], config: GroupingConfig) -> list[list[int]]:
    """Return the connected components of the photos that match, as ascending indices.

    Args:
        signatures: Photos of one size, in the order of capture as far as it is known.
        config: The thresholds.
    """
    labels = np.arange(len(signatures))
    weak_links = []
    # Most photos match their predecessor, which makes most of the later comparisons unnecessary.
    for is_first_pass in (True, False):
        pairs = list(pairwise(range(len(labels)))) if is_first_pass else _list_open_pairs(signatures, labels, config)
        correlations = map_threads(lambda pair: _match_photos(signatures, *pair, config), pairs)
        for (first, second), correlation in zip(pairs, correlations, strict=True):
            if correlation is None:
                continue
            if correlation >= config.min_burst_correlation:
                labels[labels == labels[second]] = labels[first]
            elif correlation >= config.min_brightness_correlation or second - first <= config.neighbor_count:
                weak_links.append((correlation, first, second))
    has_burst = np.bincount(labels) >= config.min_burst_length
    for correlation, first, second in sorted(weak_links, reverse=True):
        first_label, second_label = labels[first], labels[second]
        if not (has_burst[first_label] and has_burst[second_label]):
            labels[labels == second_label] = first_label
            is_same_view = correlation >= config.min_brightness_correlation
            is_long = np.count_nonzero(labels == first_label) >= config.min_burst_length
            has_burst[first_label] |= has_burst[second_label] or (is_same_view and is_long)
    return [np.flatnonzero(labels == label).tolist() for label in dict.fromkeys(labels)]


def split_at_pauses(times: Sequence[float], config: GroupingConfig) -> list[slice]:
    """Divide the ascending capture `times` of one subject, in seconds, into bursts."""
    intervals = np.diff(times)
    is_boundary = intervals > config.max_interval_seconds
    if not is_boundary.all():
        typical_interval = np.quantile(intervals[~is_boundary], 0.5, method="lower")
        is_pause = intervals > max(config.min_pause_seconds, config.min_pause_ratio * typical_interval)
        # A photographer may wait for one more photo. A new burst has short intervals on both sides of the pause.
        is_short = np.pad(~is_pause & ~is_boundary, 1)
        is_boundary |= is_pause & is_short[:-2] & is_short[2:]
    return [slice(start, stop) for start, stop in pairwise([0, *(np.flatnonzero(is_boundary) + 1), len(times)])]


def _list_open_pairs(
    signatures: Sequence[ImageSignature], labels: Array, config: GroupingConfig
) -> list[tuple[int, int]]:
    """List the pairs with different `labels`, except consecutive photos, that are near in order or in appearance."""
    vectors = np.stack([signature.coarse_image.ravel() for signature in signatures])
    pairs = set()
    for index, vector in enumerate(vectors):
        correlations = np.where(labels == labels[index], -1, vectors @ vector)
        similar_indices = np.argsort(-correlations, kind="stable")[: config.neighbor_count]
        similar_indices = similar_indices[correlations[similar_indices] >= config.min_brightness_correlation]
        for other in (*range(max(index - config.neighbor_count, 0), index), *similar_indices.tolist()):
            if abs(index - other) > 1 and labels[index] != labels[other]:
                pairs.add((min(index, other), max(index, other)))
    return sorted(pairs)


def _match_photos(
    signatures: Sequence[ImageSignature], first_index: int, second_index: int, config: GroupingConfig
) -> float | None:
    """Return the coarse brightness correlation of two photos that match, or None if they do not."""
    first, second = signatures[first_index], signatures[second_index]
    peak_height, displacement = correlate_phases(first, second)
    has_peak = peak_height >= config.min_peak_height
    correlation = correlate_brightness(first, second, displacement if has_peak else np.zeros(2))
    is_match = (
        has_peak
        or correlation >= config.conclusive_brightness_correlation
        or count_keypoint_matches(first, second) >= config.min_keypoint_matches
        or (second_index == first_index + 1 and correlate_mirrored_phases(first, second) >= config.min_peak_height)
    )
    return correlation if is_match else None
