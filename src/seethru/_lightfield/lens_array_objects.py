"""Sorting the depth layers of a lens array's scene into the objects that are kept and the occluders that are removed.

Layers are visited from far to near, and each is compared with the kept objects behind it by the rule of `retention`.
"Behind" means along the optical axis, as in the orthographic output image.
"""

import logging
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from seethru._core.arrays import Array
from seethru._core.stage_logging import log_stage
from seethru._lightfield.config import LightFieldConfig
from seethru._lightfield.lens_array_planes import BinnedViews, PlaneProjector, split_view_groups
from seethru._lightfield.lens_array_visibility import RayVisibility
from seethru._lightfield.retention import (
    ObjectEvidence,
    ObjectRole,
    classify_object,
    compute_outline_ratio,
    create_border_mask,
    select_framed_components,
)

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SceneObject:
    """One depth layer and its role.

    Attributes:
        disparity: The layer's plane, in pixels per lens.
        role: Whether and why it is kept.
        is_compact: Whether its silhouette is compact, unlike that of foliage or a fence.
        is_backdrop: Whether it is the farthest layer, and extends beyond the field of view or is very faint.
    """

    disparity: float
    role: ObjectRole
    is_compact: bool = True
    is_backdrop: bool = False


class _PlaneDetail:
    """The detail that is in focus on a plane, from the rays with a nonzero (N, h, w, 1) `weight`."""

    def __init__(self, views: BinnedViews, plane: PlaneProjector, weight: Array) -> None:
        self.plane = plane
        self._views, self._weight = views, weight

    @cached_property
    def ray_count(self) -> Array:
        """(H, W) float32, the number of rays that reach each point."""
        return self.plane.sum_rays(self._weight)[..., 0]

    @cached_property
    def power(self) -> Array:
        """(H, W) covariance of the gradients of two groups of views, to which noise adds nothing."""
        first, second = self._group_sums
        products = (first[..., :2] * second[..., :2]).sum(2)
        return cv2.blur(products, (3, 3)).clip(0) / (cv2.blur(first[..., 2] * second[..., 2], (3, 3)) + 1)

    @cached_property
    def gradient(self) -> Array:
        """(H, W, 2) mean gradient of the rays through each point."""
        total = np.add(*self._group_sums)
        return total[..., :2] / (total[..., 2:] + 1)

    @cached_property
    def _group_sums(self) -> list[Array]:
        """For each group of views, the (H, W, 3) sums of the x gradient, the y gradient and the weight.

        Gradients are taken within each view, so that an undetected textureless part of an occluder has no edges.
        """
        gray, weight = self._views.gray, self._weight[..., 0]
        rays = np.zeros((*gray.shape, 3), np.float32)
        rays[:, :-1, :-1, 2] = valid_weight = weight[:, :-1, :-1] * weight[:, 1:, :-1] * weight[:, :-1, 1:]
        rays[:, :-1, :-1, 0] = (gray[:, :-1, 1:] - gray[:, :-1, :-1]) * valid_weight
        rays[:, :-1, :-1, 1] = (gray[:, 1:, :-1] - gray[:, :-1, :-1]) * valid_weight
        return [self.plane.accumulate_rays(rays, group)[0] for group in split_view_groups(self._views.baselines)]

    def refocus(self, plane: PlaneProjector) -> _PlaneDetail:
        """Return the detail of the same rays on another plane."""
        return _PlaneDetail(self._views, plane, self._weight)


def classify_layers(visibility: RayVisibility) -> list[SceneObject]:
    """Assign a role to the farthest layer and to each layer that blocks some of its rays.

    Args:
        visibility: The rays' visibility on the farthest real layer.

    Returns:
        The objects, nearest first.
    """
    views, target = visibility.target.views, visibility.target
    config = views.config
    if not visibility.occluders:
        return [SceneObject(target.plane.disparity, ObjectRole.SUBJECT)]
    farthest = _PlaneDetail(views, target.plane, visibility.visible_mask[..., None].astype(np.float32))
    border_power = farthest.power[create_border_mask(farthest.power.shape, config)].mean()
    fills_frame = bool(border_power > config.min_backdrop_detail_ratio * farthest.power.mean())

    kept_details, objects, is_faint = [farthest], [], False
    for occluder in reversed(visibility.occluders):
        with log_stage(_logger, "classify layer") as values:
            detail = _PlaneDetail(views, occluder.plane, occluder.incident_weight)
            silhouette = occluder.occupancy > 0
            measurements = [
                _measure_object(silhouette, detail, hidden, config, is_backdrop=fills_frame and hidden is farthest)
                for hidden in kept_details
            ]
            roles = {classify_object(evidence, config) for evidence in measurements}
            role = next(role for role in ObjectRole if role in roles)
            values.update(disparity=occluder.plane.disparity, role=role.name, evidence=measurements)
        if role is not ObjectRole.OCCLUDER:
            kept_details.append(detail)
            is_faint |= detail.power.max() * config.min_hidden_contrast_ratio**2 > farthest.power.max()
        is_compact = measurements[0].outline_ratio < config.max_framed_object_outline_ratio
        objects.append(SceneObject(occluder.plane.disparity, role, is_compact))
    is_backdrop = len(kept_details) > 1 and (fills_frame or bool(is_faint))
    return [*reversed(objects), SceneObject(target.plane.disparity, ObjectRole.SUBJECT, is_backdrop=is_backdrop)]


def _measure_object(
    silhouette: Array, detail: _PlaneDetail, hidden: _PlaneDetail, config: LightFieldConfig, *, is_backdrop: bool
) -> ObjectEvidence:
    """Measure the object with `silhouette` and `detail` against the `hidden` layer behind it."""
    hidden_power = detail.plane.resample_from(hidden.plane, hidden.power)
    ray_count = detail.plane.resample_from(hidden.plane, hidden.ray_count)
    is_copy = _find_defocused_copies(detail, hidden, config)
    power_behind = (hidden_power * ray_count * ~is_copy)[silhouette].sum() / (ray_count[silhouette].sum() + 1e-6)
    framed_mask = select_framed_components(silhouette, config)
    return ObjectEvidence(
        outline_ratio=compute_outline_ratio(silhouette),
        is_framed=is_backdrop and bool(framed_mask[silhouette].mean() > config.min_enclosed_fraction),
        unseen_fraction=float(np.mean(ray_count[silhouette] < 0.5)),
        hidden_detail_ratio=float(power_behind / (hidden_power.mean() + 1e-20)),
        hidden_contrast_ratio=float(np.sqrt(power_behind / (detail.power[silhouette].mean() + 1e-20))),
    )


def _find_defocused_copies(detail: _PlaneDetail, hidden: _PlaneDetail, config: LightFieldConfig) -> Array:
    """Return booleans on the object's plane, true where the `hidden` plane shows only the object itself, defocused.

    That happens through rays that the silhouette missed. They are sharper on the object's plane, or resemble it.
    """

    def pool(values: Array) -> Array:
        return cv2.blur(values, (config.window_size,) * 2)

    def pool_power(source: _PlaneDetail) -> Array:
        power, ray_count = (detail.plane.resample_from(source.plane, item) for item in (source.power, source.ray_count))
        return pool(power * ray_count) / (pool(ray_count) + 1e-6)

    near = cv2.GaussianBlur(detail.gradient, (0, 0), 1)
    far = detail.plane.resample_from(hidden.plane, hidden.gradient)
    norm = np.sqrt((pool(np.square(near).sum(2)) * pool(np.square(far).sum(2))).clip(0))
    is_similar = pool((near * far).sum(2)) > config.min_copy_correlation * norm
    return is_similar | (pool_power(hidden.refocus(detail.plane)) > pool_power(hidden))
