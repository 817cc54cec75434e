"""Classifying a capture: named features, and one ordered decision table."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from seethru._core.images import ImageStack
from seethru._core.stage_logging import log_stage
from seethru._imgproc.patch_alignment import detect_aligned_images
from seethru._imgproc.registration import MIN_REGISTRATION_SIDE
from seethru._motion.analysis import MotionAnalysis, UnusableSequence, analyze_motion
from seethru._motion.sequence import MIN_FRAME_COUNT
from seethru._pipeline.load import Capture, sort_stack
from seethru._pipeline.reconstruction import CaptureType
from seethru._pipeline.request import Request
from seethru._separation.demosaicing import is_polarization_mosaic
from seethru._separation.downsampling import subsample_stack
from seethru._separation.fitting.quantization import infer_tone_curve

_logger = logging.getLogger(__name__)

_MIN_TEXTURED_FRACTION = 0.02  # with fewer values that differ from the median, a frame has no usable white level

ObstructionType = Literal["reflection", "occluder", "auto"]
"""What a method is to remove. With "auto", telling the two apart is part of the reconstruction."""


@dataclass(frozen=True, eq=False)
class CaptureInfo:
    """How a scene was captured, and what to remove from it.

    Attributes:
        capture_type: The capture type. Only the layer fit tells a flash pair from other "fixed" photos.
        obstruction_type: What to remove.
        features: The features that were measured, for the method to reuse. None for light fields.
    """

    capture_type: CaptureType
    obstruction_type: ObstructionType
    features: StackFeatures | None = None


class StackFeatures:
    """The features of a stack of images. Each is computed when a rule or a method first needs it."""

    def __init__(self, stack: ImageStack, request: Request) -> None:
        self.stack, self.request = stack, request
        self.image_count = len(stack.pixels)

    @cached_property
    def is_mosaic(self) -> bool:
        """Whether the only image is a polarization sensor's raw frame."""
        return self.image_count == 1 and is_polarization_mosaic(
            self.stack.pixels[0, ..., 0], self.request.config.separation
        )

    @cached_property
    def is_static(self) -> bool:
        """Whether the images are already aligned, or too small to align."""
        if self.image_count == 1 or min(self.stack.pixels.shape[1:3]) < MIN_REGISTRATION_SIDE:
            return True
        return bool(detect_aligned_images(self.stack.pixels, self.stack.valid_mask).all())

    @cached_property
    def is_two_sided(self) -> bool:
        """Whether the images are the front and the back of one page."""
        if self.image_count != 2 or self.is_static:
            return False
        from seethru._separation.show_through import is_recto_verso_pair

        return is_recto_verso_pair(self.stack.pixels, self.request.config.separation)

    @cached_property
    def sorted_stack(self) -> ImageStack:
        """The images in the order of capture."""
        return sort_stack(self.stack)

    @cached_property
    def sweep_analysis(self) -> MotionAnalysis | UnusableSequence:
        """The motion relative to a sweep's reference frame, by default the middle one."""
        return analyze_stack(self.sorted_stack, self.request, self.image_count // 2)

    @cached_property
    def fixed_analysis(self) -> MotionAnalysis | UnusableSequence:
        """The motion relative to a fixed camera's reference photo, by default the first."""
        return analyze_stack(self.stack, self.request, 0)

    @property
    def is_sweep(self) -> bool:
        """Whether the camera moved past the scene. A video whose frames cannot be tracked is still a sweep."""
        if self.image_count < MIN_FRAME_COUNT or self.is_static:
            return False
        analysis = self.sweep_analysis
        return self.stack.is_sequence if isinstance(analysis, UnusableSequence) else analysis.has_parallax

    @property
    def has_transient_occluders(self) -> bool:
        """Whether objects pass through a static scene."""
        analysis = self.fixed_analysis if self.image_count >= MIN_FRAME_COUNT else None
        return isinstance(analysis, MotionAnalysis) and analysis.has_transient_occluders

    @property
    def has_moving_foreground(self) -> bool:
        """Whether an obstruction moves although the scene does not, as in a stabilized sweep."""
        analysis = self.fixed_analysis if self.image_count >= MIN_FRAME_COUNT else None
        return isinstance(analysis, MotionAnalysis) and analysis.has_parallax


class _Rule(NamedTuple):
    """A row of the decision table. It is considered only if the requested capture is in `requested_captures`."""

    name: str
    requested_captures: tuple[str, ...]
    applies: Callable[[StackFeatures], bool]
    capture_type: CaptureType
    obstruction_type: ObstructionType | None  # None keeps the requested one


def _is_linear_mixture_requested(features: StackFeatures) -> bool:
    return features.request.fit.method == "cyclic" or features.request.fit.layers not in (None, 2)


def _is_aligned_mixture(features: StackFeatures) -> bool:
    is_channels = bool(features.stack.encoding.channel_names) and features.request.obstruction != "occluder"
    return is_channels or not features.request.may_align


def _is_occluder_requested(features: StackFeatures) -> bool:
    return features.request.obstruction == "occluder" and features.image_count >= MIN_FRAME_COUNT


def _has_transients(features: StackFeatures) -> bool:
    return features.request.obstruction == "auto" and features.has_transient_occluders


def _is_stabilized_sweep(features: StackFeatures) -> bool:
    # `separate` takes aligned photos as a mixture without this test, which costs more than the separation.
    return features.request.splits_reference and features.has_moving_foreground


_DECISION_TABLE = (
    _Rule("requested sweep", ("moving",), lambda _: True, "moving", None),
    _Rule("requested flash pair", ("flash",), lambda _: True, "flash", "reflection"),
    _Rule("requested mosaic", ("mosaic",), lambda _: True, "mosaic", "reflection"),
    _Rule("requested page", ("two-sided",), lambda _: True, "two-sided", "reflection"),
    _Rule("polarization mosaic", ("auto",), lambda features: features.is_mosaic, "mosaic", "reflection"),
    _Rule("options of a linear mixture", ("auto",), _is_linear_mixture_requested, "fixed", "reflection"),
    _Rule("channels or aligned images", ("auto", "fixed"), _is_aligned_mixture, "fixed", "reflection"),
    _Rule("two sides of a page", ("auto",), lambda features: features.is_two_sided, "two-sided", "reflection"),
    _Rule("camera motion", ("auto",), lambda features: features.is_sweep, "moving", None),
    _Rule("requested occluder", ("auto", "fixed"), _is_occluder_requested, "fixed", "occluder"),
    _Rule("transient occluders", ("auto", "fixed"), _has_transients, "fixed", "occluder"),
    _Rule("stabilized sweep", ("auto",), _is_stabilized_sweep, "moving", None),
    _Rule("fixed camera", ("auto", "fixed"), lambda _: True, "fixed", "reflection"),
)


def classify_capture(capture: Capture, request: Request) -> CaptureInfo:
    """Decide how `capture` was shot and what to remove, by the first rule of the decision table that applies.

    Args:
        capture: The loaded capture.
        request: The options. An explicit capture type or obstruction is respected.
    """
    if not isinstance(capture, ImageStack):
        return CaptureInfo("light-field", request.obstruction)
    with log_stage(_logger, "classify capture") as values:
        features = StackFeatures(capture, request)
        rule = next(
            rule for rule in _DECISION_TABLE if request.capture in rule.requested_captures and rule.applies(features)
        )
        info = CaptureInfo(rule.capture_type, rule.obstruction_type or request.obstruction, features)
        values.update(rule=repr(rule.name), capture_type=info.capture_type, obstruction_type=info.obstruction_type)
    return info


def analyze_stack(
    stack: ImageStack, request: Request, default_reference_index: int
) -> MotionAnalysis | UnusableSequence:
    """Analyze the motion in `stack`, whose images are in the order of capture.

    Args:
        stack: The frames.
        request: Gives the reference frame, the tone curve and the thresholds.
        default_reference_index: The reference frame if the request names none.
    """
    reference_index = default_reference_index if request.reference_index is None else request.reference_index
    config = request.config
    subsampled = subsample_stack(stack, config.blend)
    reference = subsampled.pixels[reference_index]
    if 0 < np.mean(reference != np.median(reference)) < _MIN_TEXTURED_FRACTION:
        return UnusableSequence("the reference frame is almost uniform; use another frame as the reference")
    curve = infer_tone_curve(subsampled, request.fit.tone, config.separation)
    return analyze_motion(stack, reference_index, curve, config.motion)
