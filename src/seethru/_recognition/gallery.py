"""A gallery's entries, and the models that are computed from them on demand."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from seethru._core.arrays import Array, drop_singleton_channel, normalize_to_float
from seethru._core.errors import InputError
from seethru._core.geometry import LensArray
from seethru._core.stage_logging import log_stage
from seethru._core.threads import map_threads
from seethru._imgproc.warping import make_translation_matrix
from seethru._lightfield.block_matching import convert_views_to_sub_images
from seethru._lightfield.gather import gather_rays
from seethru._lightfield.projection import compute_lens_array_disparity, make_lens_array_projection
from seethru._recognition.config import RecognitionConfig
from seethru._recognition.eigenspace import Eigenspace, fit_eigenspace
from seethru._recognition.gallery_matcher import GalleryMatcher, group_templates_by_size
from seethru._recognition.matching import calibrate_margin
from seethru._recognition.plane_image import (
    PlaneImage,
    PlaneWindow,
    compute_bounding_box,
    convert_channels,
    crop_plane_image,
)

_MAX_TRAINING_BYTES = 8 << 30  # PCA holds all sub-images as float32
_MAX_TRAINING_IMAGES = 12_000  # the time of PCA grows as the cube of this count
_MAX_TEMPLATE_SIDE = 16_384  # pixels
_TEMPLATE_WINDOW_SIDE = 128  # pixels

_logger = logging.getLogger(__name__)

_EigenspaceKey = tuple[str, int, int | None, bool]
"""The type of training image, its block size or size group, the number of components, and whether it is in color."""


@dataclass(frozen=True, eq=False)
class GalleryEntry:
    """One capture of an enrolled object.

    Attributes:
        name: The object's name.
        views: (rows, columns, h, w, 1 or 3) in the capture's dtype: upright elemental images, or a single image.
        z_mm: The object's distance, in millimeters.
        width_mm: The width of the entry's image of the object's plane, in millimeters.
        array: The lens array that recorded `views`, or None if they are a single image.
        box: For elemental images, the object's (left, top, right, bottom) as fractions of that image's width and
            height, or None if the template is the whole image.
    """

    name: str
    views: Array
    z_mm: float
    width_mm: float
    array: LensArray | None = None
    box: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        if self.array is None:
            return
        array_width, array_height = self.array.size_mm
        disparity = compute_lens_array_disparity(self.array, self.view_shape, self.z_mm)
        template_width = self.width_mm / self.array.pitch_mm * disparity
        if template_width * max(1, array_height / array_width) > _MAX_TEMPLATE_SIDE:
            raise InputError(
                f"a plane {self.width_mm:g} mm wide at a distance of {self.z_mm:g} mm exceeds the limit of "
                f"{_MAX_TEMPLATE_SIDE} pixels per side; check the distance and the width",
                z_mm=...,
                extent_mm=...,
            )

    @property
    def view_shape(self) -> tuple[int, int]:
        """The height and width of one view."""
        height, width = self.views.shape[2:4]
        return height, width

    def build_template(self) -> PlaneImage:
        """Return the image of the object's plane."""
        if self.array is None:
            image = normalize_to_float(self.views[0, 0]).astype(np.float32)
            return PlaneImage(image, np.ones(image.shape[:2], bool), self.width_mm)
        projection = make_lens_array_projection(self.array, self.view_shape, self.z_mm, extent_mm=self.width_mm)
        views = self.views.reshape(-1, *self.views.shape[2:])
        focused = gather_rays(views, projection, compute_lens_array_disparity(self.array, self.view_shape, self.z_mm))
        plane_image = PlaneImage(focused.image.astype(np.float32), focused.coverage_count > 0, self.width_mm)
        if self.box is None:
            return plane_image
        left, top, right, bottom = self.box
        height, width = projection.shape
        rows = slice(math.floor(top * height), math.ceil(bottom * height))
        columns = slice(math.floor(left * width), math.ceil(right * width))
        return crop_plane_image(plane_image, (rows, columns))


@dataclass(frozen=True, eq=False)
class GalleryIndex:
    """The enrolled objects. Every model is derived from the attributes, so adding entries equals retraining.

    Attributes:
        array: The lens array through which photos are rendered; None if they are enrolled as single images.
        view_shape: The height and width of a rendered elemental image; (0, 0) if `array` is None.
        extent_mm: The width of a photo, in millimeters.
        entries: The captures.
        config: The thresholds of every recognition step. The cached models depend on them.
    """

    array: LensArray | None
    view_shape: tuple[int, int]
    extent_mm: float
    entries: tuple[GalleryEntry, ...]
    config: RecognitionConfig
    _matchers: dict[bool, GalleryMatcher] = field(default_factory=dict, init=False)
    _margins: dict[bool, float] = field(default_factory=dict, init=False)
    _eigenspaces: dict[_EigenspaceKey, Eigenspace] = field(default_factory=dict, init=False)

    @cached_property
    def elemental_entries(self) -> list[GalleryEntry]:
        """The entries that hold elemental images."""
        return [entry for entry in self.entries if entry.array is not None]

    @cached_property
    def common_rig(self) -> tuple[LensArray | None, tuple[int, int]] | None:
        """The lens array and the view shape that all `elemental_entries` share, or None if there is no such pair."""
        rigs = {(entry.array, entry.view_shape) for entry in self.elemental_entries}
        return rigs.pop() if len(rigs) == 1 else None

    @cached_property
    def size_mm(self) -> tuple[float, float]:
        """The width and height of the rectangle around the optical axis that holds all templates, in millimeters."""
        sizes_mm = [2 * np.abs(template.transform[:2, 2]) + template.size_mm for template in self.templates]
        width, height = np.max(sizes_mm, 0)
        return float(width), float(height)

    @property
    def is_color(self) -> bool:
        """Whether every entry is in color."""
        return all(entry.views.shape[4] == 3 for entry in self.entries)

    @cached_property
    def names(self) -> list[str]:
        """The distinct names, in order of first occurrence."""
        return list(dict.fromkeys(entry.name for entry in self.entries))

    @cached_property
    def labels(self) -> Array:
        """(entries,), the index of each entry's name in `names`."""
        label_by_name = {name: label for label, name in enumerate(self.names)}
        return np.array([label_by_name[entry.name] for entry in self.entries])

    @cached_property
    def templates(self) -> list[PlaneImage]:
        """The plane image of each entry."""
        return map_threads(GalleryEntry.build_template, self.entries)

    @cached_property
    def size_groups(self) -> Array:
        """(entries,), the 0-based group of each template. The templates of a group have similar sizes."""
        return group_templates_by_size(self.templates, self.config)

    def compute_template_window(self, size_group: int) -> PlaneWindow:
        """Return the window in which recursive PCA restores an object of `size_group` from the templates."""
        templates = self._select_templates(size_group)
        center_mm, size_mm = compute_bounding_box(templates, self.config)
        finest_pixel_mm = min(template.window.pixel_mm for template in templates)
        pixel_mm = max(size_mm.max() / _TEMPLATE_WINDOW_SIDE, finest_pixel_mm)
        width, height = np.maximum(np.round(size_mm / pixel_mm), 1).astype(int).tolist()
        return PlaneWindow(pixel_mm, (height, width), make_translation_matrix(*center_mm))

    def get_matcher(self, *, is_color: bool) -> GalleryMatcher:
        """Return the matcher for a color or grayscale probe. It compares color only if the gallery has color too."""
        use_color = is_color and self.is_color
        if use_color not in self._matchers:
            self._matchers[use_color] = GalleryMatcher(
                self.templates, self.size_groups, self.config, use_color=use_color
            )
        return self._matchers[use_color]

    def get_required_margin(self, *, is_color: bool) -> float:
        """Return the log-distance margin that the best label needs over the others, for a color or grayscale probe."""
        if is_color not in self._margins:
            with log_stage(_logger, "calibrate margin") as values:
                matcher = self.get_matcher(is_color=is_color)
                self._margins[is_color] = calibrate_margin(matcher.compare, self.templates, self.labels, self.config)
                values.update(entry_count=len(self.entries), required_margin=self._margins[is_color])
        return self._margins[is_color]

    def get_sub_image_eigenspace(self, block_size: int, component_count: int | None, *, is_color: bool) -> Eigenspace:
        """Return the eigenspace of the sub-images of `elemental_entries`, which must have a `common_rig`.

        Args:
            block_size: The side of the block that each elemental image contributes to a sub-image, in pixels.
            component_count: The maximum number of components, or None for the default.
            is_color: Whether the eigenspace has three channels instead of one.
        """
        key = ("sub-images", block_size, component_count, is_color)
        return self._get_cached_eigenspace(key, lambda: self._stack_sub_images(block_size, 3 if is_color else 1))

    def get_template_eigenspace(self, size_group: int, component_count: int | None, *, is_color: bool) -> Eigenspace:
        """Return the eigenspace of some templates in their window, augmented with small shifts and scalings.

        Args:
            size_group: Selects the templates. See `size_groups` and `compute_template_window`.
            component_count: The maximum number of components, or None for the default.
            is_color: Whether the eigenspace has three channels instead of one.
        """
        key = ("templates", size_group, component_count, is_color)
        return self._get_cached_eigenspace(
            key, lambda: self._stack_augmented_templates(size_group, 3 if is_color else 1)
        )

    def _select_templates(self, size_group: int) -> list[PlaneImage]:
        return [self.templates[index] for index in np.flatnonzero(self.size_groups == size_group)]

    def _get_cached_eigenspace(self, key: _EigenspaceKey, build_images: Callable[[], Array]) -> Eigenspace:
        """Fit the eigenspace unless it is cached. Only the latest is cached, because each is large."""
        if (eigenspace := self._eigenspaces.get(key)) is None:
            with log_stage(_logger, "fit eigenspace") as values:
                images = build_images()
                eigenspace = fit_eigenspace(images, component_count=key[2])
                values.update(training_shape=images.shape, component_count=len(eigenspace.eigenvalues))
            self._eigenspaces.clear()
            self._eigenspaces[key] = eigenspace
        return eigenspace

    def _stack_sub_images(self, block_size: int, channel_count: int) -> Array:
        """Return the sub-images of all entries as (count, H, W[, 3]) float32."""
        entries = self.elemental_entries
        row_count, column_count, height, width, _ = convert_views_to_sub_images(entries[0].views, block_size).shape
        _validate_training_size(len(entries) * row_count * column_count, (height, width), channel_count)
        images = np.empty((len(entries), row_count, column_count, height, width, channel_count), np.float32)
        for index, entry in enumerate(entries):
            sub_images = convert_views_to_sub_images(entry.views, block_size)
            images[index] = convert_channels(normalize_to_float(sub_images), channel_count)
        return drop_singleton_channel(images.reshape(-1, height, width, channel_count))

    def _stack_augmented_templates(self, size_group: int, channel_count: int) -> Array:
        """Return a group's templates, shifted and scaled by one working pixel, as (count, H, W[, 3]) float32."""
        templates = self._select_templates(size_group)
        base_window = self.compute_template_window(size_group)
        object_size = self.config.object_size
        step_mm = max(max(template.size_mm) for template in templates) / object_size
        windows = [base_window.translate(step_mm * np.subtract(offset, 1)) for offset in np.ndindex(3, 3)]
        windows += [replace(base_window, pixel_mm=base_window.pixel_mm * (1 + sign / object_size)) for sign in (-1, 1)]
        _validate_training_size(len(templates) * len(windows), base_window.shape, channel_count)
        images = [
            convert_channels(template.resample(window)[0], channel_count)
            for template in templates
            for window in windows
        ]
        return drop_singleton_channel(np.array(images))


def _validate_training_size(image_count: int, shape: tuple[int, int], channel_count: int) -> None:
    value_count = shape[0] * shape[1] * channel_count
    byte_count = np.dtype(np.float32).itemsize * image_count * value_count
    if byte_count > _MAX_TRAINING_BYTES or min(image_count, value_count) > _MAX_TRAINING_IMAGES:
        raise InputError(
            f"{image_count:,} sub-images of {shape[1]} x {shape[0]} pixels exceed the limit for PCA "
            f"({_MAX_TRAINING_IMAGES:,} sub-images, {_MAX_TRAINING_BYTES >> 30} GB); "
            "use fewer captures or a larger block"
        )
