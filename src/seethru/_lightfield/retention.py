"""The rule that decides, for every geometry, whether an object in front of the scene is kept or removed.

An occluder is what hides something else, so an object that hides only empty background is kept. An object that does
hide something is kept only if it seems to be the subject of the capture: it is solid rather than ragged, and the
views cannot see behind it, or it stands among other solid objects, or it is compact and framed against a backdrop.
"""

from dataclasses import dataclass
from enum import Enum, auto

import cv2
import numpy as np

from seethru._core.arrays import Array
from seethru._imgproc.filters import average_channels
from seethru._lightfield.config import LightFieldConfig


class ObjectRole(Enum):
    """What an object in front of the scene is. Only an occluder is removed."""

    OCCLUDER = auto()
    SUBJECT = auto()
    NEIGHBOR = auto()
    """It hides only empty background."""


@dataclass(frozen=True, kw_only=True)
class ObjectEvidence:
    """Measurements of one object. One that was not made keeps its default, which is no reason to keep the object.

    Attributes:
        outline_ratio: The silhouette's squared perimeter, relative to that of a disc of equal area.
        is_framed: Whether the object is inside the frame, and the scene behind it fills the frame.
        is_among_solid_objects: Whether objects that stand on the ground are at the same depth.
        unseen_fraction: The fraction of the silhouette behind which no view sees the scene.
        hidden_detail_ratio: The scene's detail power behind the silhouette, relative to its mean over the frame.
        hidden_contrast_ratio: The RMS detail of the scene behind the silhouette, relative to the object's own.
    """

    outline_ratio: float
    is_framed: bool = False
    is_among_solid_objects: bool = False
    unseen_fraction: float = 0.0
    hidden_detail_ratio: float = 1.0
    hidden_contrast_ratio: float = 1.0


def classify_object(evidence: ObjectEvidence, config: LightFieldConfig) -> ObjectRole:
    """Apply the rule of this module to one object's `evidence`."""
    is_solid = evidence.outline_ratio < config.max_object_outline_ratio
    if evidence.hidden_detail_ratio < config.min_hidden_detail_ratio:
        return ObjectRole.NEIGHBOR
    if is_solid and evidence.hidden_contrast_ratio < config.min_hidden_contrast_ratio:
        return ObjectRole.NEIGHBOR
    if is_solid and (evidence.is_among_solid_objects or evidence.unseen_fraction > config.max_unseen_fraction):
        return ObjectRole.SUBJECT
    if evidence.is_framed and evidence.outline_ratio < config.max_framed_object_outline_ratio:
        return ObjectRole.SUBJECT
    return ObjectRole.OCCLUDER


def measure_removed_object(scene: Array, removed_mask: Array, visibility: Array) -> ObjectEvidence:
    """Measure an object on the result of removing it.

    Args:
        scene: The (H, W, C) float image without the object.
        removed_mask: (H, W) booleans, the object's silhouette.
        visibility: (H, W), zero where no view sees the scene.
    """
    seen_mask = removed_mask & (visibility > 0)
    gray = average_channels(scene).astype(np.float32)
    power = np.square(cv2.Sobel(gray, -1, 1, 0)) + np.square(cv2.Sobel(gray, -1, 0, 1))
    return ObjectEvidence(
        outline_ratio=compute_outline_ratio(removed_mask),
        unseen_fraction=float(1 - seen_mask.sum() / max(removed_mask.sum(), 1)),
        hidden_detail_ratio=float(power[seen_mask].mean() / (power.mean() + 1e-20)) if seen_mask.any() else 1.0,
    )


def compute_outline_ratio(mask: Array) -> float:
    """Return an (H, W) mask's squared perimeter relative to that of a disc of equal area; infinite for thin lines."""
    smoothed_mask = cv2.medianBlur(mask.view(np.uint8), 5)
    area = np.count_nonzero(smoothed_mask)
    perimeter = np.count_nonzero(smoothed_mask != cv2.erode(smoothed_mask, None))
    return float(perimeter**2 / (4 * np.pi * area)) if area else np.inf


def create_border_mask(shape: tuple[int, ...], config: LightFieldConfig) -> Array:
    """Return booleans of `shape`, true along the top and the sides, from where an occluder enters the frame."""
    rim = max(round(config.max_rim_fraction * min(shape)), 1)
    border_mask = np.ones(shape, bool)
    border_mask[rim:, rim:-rim] = False
    return border_mask


def select_framed_components(object_mask: Array, config: LightFieldConfig) -> Array:
    """Return the large components of an (H, W) `object_mask` that stay away from the frame's top and sides."""
    component_count, components = cv2.connectedComponents(
        cv2.medianBlur(object_mask.view(np.uint8), config.window_size)
    )
    areas = np.bincount(components.ravel(), minlength=component_count)
    border_areas = np.bincount(components[create_border_mask(object_mask.shape, config)], minlength=component_count)
    is_framed = border_areas < config.outlier_fraction * areas
    is_framed &= areas > config.min_foreground_object_fraction * object_mask.size
    is_framed[0] = False
    return is_framed[components] & object_mask
