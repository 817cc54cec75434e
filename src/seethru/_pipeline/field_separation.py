"""Separating light fields that were captured at several polarizer angles, with one mixing for all views."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from seethru._core.arrays import Array, get_result_dtype, normalize_to_float
from seethru._core.errors import InputError
from seethru._core.geometry import LensArray
from seethru._core.images import ImageStack, stack_masks
from seethru._core.light_field import LightField
from seethru._core.progress import ProgressCallback, scale_progress
from seethru._core.threads import map_threads
from seethru._imgproc.warping import Window
from seethru._io.light_fields.arrays import pack_views, unpack_views
from seethru._pipeline.fixed_camera import SeparationPlan, fit_separator, plan_separation
from seethru._pipeline.reconstruction import Reconstruction
from seethru._pipeline.request import Request
from seethru._separation.assessment import validate_mixing_shape
from seethru._separation.config import FitOptions
from seethru._separation.fitting.estimation import fit_linear_model
from seethru._separation.fitting.sampling import PatchSample, merge_samples, sample_patches
from seethru._separation.preprocessing import PreparedStack, prepare_stack
from seethru._separation.separator import Separator

# Views with a shorter side, in pixels, hold too few patches, so they are processed as one montage.
_MIN_VIEW_SIDE = 64
_SAMPLED_FRAME_COUNT = 4
_BATCH_SIZE = 8


def separate_light_fields(fields: Sequence[LightField], request: Request, progress: ProgressCallback) -> Reconstruction:
    """Fit one linear mixing to `fields`, and apply it to every view.

    Args:
        fields: Two or more light fields from one rig.
        request: The options.
        progress: Receives each stage and the finished fraction.

    Returns:
        The layers as `layer_fields`, and their reference views as `layers`.
    """
    for index, field in enumerate(fields):
        if field.views.shape != fields[0].views.shape:
            raise InputError(
                f"light field {index + 1} has shape {field.views.shape} but the first has {fields[0].views.shape}; "
                "all must come from one rig"
            )
    if request.denoise is None and isinstance(fields[0].geometry, LensArray):
        # A plane image is the mean of hundreds of rays, which removes the noise but would keep the denoiser's blur.
        request = replace(request, denoise=False)
    progress("Fitting the mixing", 0)
    frames = _FieldFrames(fields, request)
    channel_count = frames.frame_shape[2]
    if request.saved_mixing:
        validate_mixing_shape(request.saved_mixing.model, len(fields), channel_count)
    plan = plan_separation(frames, fit_separator(frames, request), request, channel_count)
    layer_fields = frames.unmix_fields(plan, scale_progress(progress, 0.2, 1))
    reference_views = np.stack([field.stack[field.reference] for field in layer_fields])
    return plan.to_reconstruction(reference_views, layer_fields=layer_fields)


class _FieldFrames:
    """Light fields as `AlignedImages`: one stack for each view, or one stack of montages if the views are small."""

    def __init__(self, fields: Sequence[LightField], request: Request) -> None:
        first = fields[0]
        self._first_field, self._request = first, request
        self._uses_montage = min(first.view_shape) < _MIN_VIEW_SIDE
        self._pixels = [self._to_frames(field.stack) for field in fields]
        self._valid_masks = [
            None if field.valid_stack is None else self._to_frames(field.valid_stack[..., None]) for field in fields
        ]
        self._dtype = np.result_type(*(get_result_dtype(field.views.dtype) for field in fields))
        self.names = tuple(f"light field {index + 1}" for index in range(len(fields)))
        self.encoding = replace(first.encoding, bits=max(field.encoding.bits for field in fields))
        self.frame_count, *self.frame_shape = self._pixels[0].shape
        # The rig moved as a whole or not at all, so one view shows whether the others need aligning.
        self.motion_px = [0.0] * len(fields)
        prepared = self._prepare_stack(self._get_stack(0 if self._uses_montage else first.reference))
        if prepared.motion_px and not self._uses_montage:
            self.motion_px = prepared.motion_px

    def get_patch_sample(self) -> PatchSample:
        """Return patches from a few evenly spaced frames."""
        positions = (np.arange(_SAMPLED_FRAME_COUNT) + 0.5) * self.frame_count / _SAMPLED_FRAME_COUNT
        indices = np.unique(positions.astype(int))
        config = self._request.config.separation
        return merge_samples(
            sample_patches(stack.pixels, stack.valid_mask, sample_fraction=1 / len(indices), config=config)
            for stack in map(self._get_stack, indices)
        )

    def build_separator(self, options: FitOptions) -> Separator:
        """Fit a linear mixing. The learned blend would make a point look different in each view."""
        config = self._request.config.separation
        fit = fit_linear_model(
            self.get_patch_sample(),
            self.names,
            options,
            encoding=self.encoding,
            is_resampled=any(self.motion_px),
            config=config,
        )
        return Separator(fit=fit, config=config)

    def unmix_fields(self, plan: SeparationPlan, progress: ProgressCallback) -> tuple[LightField, ...]:
        """Return one light field for each layer, with the first input's geometry."""
        layer_count = plan.summary.mixing_weights.shape[1]
        layers = np.empty((layer_count, self.frame_count, *self.frame_shape), self._dtype)
        valid_frames = np.ones(layers.shape[1:4], bool)
        window = Window.from_frame_shape(layers.shape[2:])

        def unmix_frame(index: int) -> None:
            stack = self._get_stack(index)
            layers[:, index] = plan.separator.compute_layers(
                stack.pixels, stack.valid_mask, window, denoise=plan.summary.is_denoised
            )
            if stack.valid_mask is not None:
                valid_frames[index] = stack.valid_mask.all(0)

        for start in range(0, self.frame_count, _BATCH_SIZE):
            progress("Separating the views", start / self.frame_count)
            map_threads(unmix_frame, range(self.frame_count)[start : start + _BATCH_SIZE])
        progress("Separating the views", 1)
        valid_mask = None if valid_frames.all() else self._to_views(valid_frames[..., None])[..., 0]
        return tuple(
            LightField(self._to_views(frames), self._first_field.geometry, valid=valid_mask, encoding=self.encoding)
            for frames in layers
        )

    def _get_stack(self, index: int) -> ImageStack:
        """Return frame `index` of every light field, aligned."""
        images = [pixels[index] for pixels in self._pixels]
        if len({image.dtype for image in images}) > 1:
            images = [normalize_to_float(image) for image in images]
        valid_mask = stack_masks([None if masks is None else masks[index, ..., 0] for masks in self._valid_masks])
        stack = ImageStack(np.stack(images), self.names, self.encoding, valid_mask)
        return self._prepare_stack(stack).stack if any(self.motion_px) else stack

    def _prepare_stack(self, stack: ImageStack) -> PreparedStack:
        config, is_known_rig = self._request.config, self._request.saved_mixing is not None
        return prepare_stack(
            stack, "fixed", is_known_rig=is_known_rig, config=config.separation, blend_config=config.blend
        )

    def _to_frames(self, stack: Array) -> Array:
        if not self._uses_montage:
            return stack
        views = _mirror_alternate_views(stack.reshape(*self._first_field.grid, *stack.shape[1:]))
        return pack_views(views, "tiles")[None]

    def _to_views(self, frames: Array) -> Array:
        if self._uses_montage:
            return _mirror_alternate_views(unpack_views(frames[0], "tiles", self._first_field.grid))
        return frames.reshape(*self._first_field.grid, *frames.shape[1:])


def _mirror_alternate_views(views: Array) -> Array:
    """Mirror every second row and column of views. Neighbouring views are similar, so they then join without seams."""
    mirrored = views.copy()
    mirrored[1::2] = views[1::2, :, ::-1]
    mirrored[:, 1::2] = mirrored[:, 1::2, :, ::-1]
    return mirrored
