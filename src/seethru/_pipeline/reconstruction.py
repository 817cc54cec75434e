"""What every method returns."""

from dataclasses import dataclass, field
from typing import Literal

from seethru._core.arrays import Array
from seethru._core.diagnostics import Diagnostic
from seethru._core.images import Encoding
from seethru._core.light_field import LightField
from seethru._core.metrics import Metrics
from seethru._separation.mixing_file import MixingRecord

CaptureType = Literal["fixed", "flash", "mosaic", "two-sided", "moving", "light-field"]
RemovedObstruction = Literal["reflection", "occluder", "both", "none"]


@dataclass(frozen=True, eq=False, kw_only=True)
class Reconstruction:
    """A scene without its obstruction. Images are floats in the capture's encoding, where 1 is full scale.

    Attributes:
        capture_type: How the scene was captured.
        obstruction: What was removed.
        layers: (K, H, W, C), the scene first.
        encoding: How the layers are encoded.
        diagnostics: What was done, and what limits the result's reliability.
        metrics: What each stage measured or assumed.
        visibility: (H, W), the fraction of the images that show each scene pixel; zero where it is filled in. None if
            it is 1 everywhere.
        opacity: (H, W), the opacity of the removed occluder; None for methods that remove none.
        reference_index: The input image in whose coordinates the layers are; None for a light field.
        reference_image: (H, W, C), that image as captured. Present if the request has `splits_reference`.
        aligned_images: With `keep_aligned`, the (H, W, C) aligned inputs by index.
        back_image: (H, W, C), the other side of a two-sided page, if the request has `splits_reference`.
        extra_images: Further (H, W[, 3]) maps by name, such as the degree of polarization.
        mixing_weights: (images, K, C), each layer's weight in each image, in linear light.
        mixing: The linear model, if other images from the same rig can reuse it.
        layer_fields: For light fields that were separated, every view of each layer.
        z_mm: The distance of the scene, if the geometry gives one.
    """

    capture_type: CaptureType
    obstruction: RemovedObstruction
    layers: Array
    encoding: Encoding
    diagnostics: tuple[Diagnostic, ...]
    metrics: tuple[Metrics, ...]
    visibility: Array | None = None
    opacity: Array | None = None
    reference_index: int | None = None
    reference_image: Array | None = None
    aligned_images: dict[int, Array] = field(default_factory=dict)
    back_image: Array | None = None
    extra_images: dict[str, Array] = field(default_factory=dict)
    mixing_weights: Array | None = None
    mixing: MixingRecord | None = None
    layer_fields: tuple[LightField, ...] = ()
    z_mm: float | None = None
