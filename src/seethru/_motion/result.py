"""The result of the motion engine."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from seethru._core.arrays import Array, normalize_to_float
from seethru._motion.config import MotionConfig
from seethru._motion.layer_motion import LayerMotion
from seethru._motion.planes import LayerPlanes
from seethru._motion.sequence import FrameSequence

ObstructionType = Literal["reflection", "occluder", "both", "passers-by", "masked"]
"""An additive layer, a static occluder, both, transient occluders, or the pixels that the input marks as missing."""


@dataclass(frozen=True, eq=False, kw_only=True)
class MotionReconstruction:
    """The layers of the reference frame, and the metrics from which they are assessed. Magnitudes are in sRGB.

    Attributes:
        layers: (2, H, W, C) floats in the frames' encoding: the scene, and what was removed.
        visibility: (H, W) fraction of the frames that observed the scene; zero where it is inpainted.
        opacity: (H, W) opacity of the occluder.
        obstruction_type: What was removed, or None if the frame is unchanged.
        sequence: The frames that were used, and their gains.
        scene_motion: The scene's motion, at the coarse resolution.
        planes: The layers' planes, at the coarse resolution.
        removed_magnitude: The magnitude of what was removed. For an occluder, it is averaged over the occluded pixels.
        predicted_error: The expected error of the scene, over the same pixels.
        explained_fraction: The fraction of the aligned frames' differences that one moving reflection explains.
        unremoved_fraction: The fraction of the frame that shows a moving object which could not be removed.
        is_incomplete: Whether a reflection was only weakly confirmed, or was left along many depth edges.
        is_order_ambiguous: Whether the reflection is nearly as prominent as the scene.
        is_inconsistent: Whether the frames differ although nothing was removed.
    """

    layers: Array
    visibility: Array
    opacity: Array
    obstruction_type: ObstructionType | None
    sequence: FrameSequence
    scene_motion: LayerMotion
    planes: LayerPlanes
    removed_magnitude: float
    predicted_error: float
    explained_fraction: float = 0.0
    unremoved_fraction: float = 0.0
    is_incomplete: bool = False
    is_order_ambiguous: bool = False
    is_inconsistent: bool = False

    @classmethod
    def from_reference_frame(cls, sequence: FrameSequence, scene_motion: LayerMotion) -> MotionReconstruction:
        """Return a result whose scene is the unchanged reference frame. The arguments are the fields of that name."""
        frame = normalize_to_float(sequence.pixels[sequence.frame_indices[0]])
        return cls(
            layers=np.stack([frame, np.zeros_like(frame)]),
            visibility=np.ones(sequence.shape, np.float32),
            opacity=np.zeros(sequence.shape, np.float32),
            obstruction_type=None,
            sequence=sequence,
            scene_motion=scene_motion,
            planes=LayerPlanes(scene_motion.homographies),
            removed_magnitude=0.0,
            predicted_error=0.0,
        )

    @property
    def exposures(self) -> Array:
        """(F, C) exposure of each input frame relative to the reference frame, interpolated for unused frames."""
        order = np.argsort(self.sequence.frame_indices)
        used_indices = self.sequence.frame_indices[order]
        all_indices = np.arange(len(self.sequence.pixels))
        return np.column_stack(
            [np.interp(all_indices, used_indices, gains[0] / gains[order]) for gains in self.sequence.gains.T]
        )

    @property
    def error_ratio(self) -> float:
        """The predicted error divided by the magnitude of what was removed."""
        return self.predicted_error / max(self.removed_magnitude, 1e-9)

    def get_error_ratio_thresholds(self, config: MotionConfig) -> tuple[float, float]:
        """Return the lower and upper thresholds of `error_ratio` for this obstruction type."""
        if self.obstruction_type == "reflection":
            return config.reflection_error_ratio_thresholds
        return config.occluder_error_ratio_thresholds
