"""The public `Gallery` class.

`clear` and `reveal` import this module for their signatures, so the engines are imported inside the methods.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from seethru._api.examples import Examples, validate_examples
from seethru._core.arrays import Array, drop_singleton_channel
from seethru._core.errors import InputError
from seethru._core.fork_safety import block_forks
from seethru._core.geometry import LensArray
from seethru._core.options import reject_unused_options, validate_positive, validate_positive_integer
from seethru._core.progress import ProgressCallback
from seethru._io.limits import check_item_count
from seethru._io.paths import PathLike
from seethru._recognition.eigenspace import Eigenspace

if TYPE_CHECKING:
    from seethru._recognition.gallery import GalleryIndex

_MAX_PREVIEW_NAMES = 24


class Gallery:
    """Known objects, for `recognize` and for inpainting pixels that no view shows. Create one with `train` or `load`.

    Examples:
        >>> from seethru.simulation import subject
        >>> gallery = Gallery.train({"astronaut": [subject("face")]}, z_mm=45)
        >>> gallery.add({"cat": [subject("cat face")]}).names
        ['astronaut', 'cat']
    """

    def __init__(self, index: Any) -> None:  # `Any`, so that the signature resolves without importing the engine
        self._index: GalleryIndex = index

    @classmethod
    @block_forks
    def train(
        cls,
        examples: Examples,
        *,
        z_mm: float | None = None,
        array: LensArray | None = None,
        pixels: int | None = None,
        extent_mm: float | None = None,
        progress: ProgressCallback | None = None,
    ) -> Gallery:
        """Enroll objects in a new gallery.

        Args:
            examples: For each name, its unobstructed captures (by any lens arrays, camera grids or posed
                cameras), or photos (arrays or files).
            z_mm: The objects' distance. By default it is estimated in each capture.
            array: The lens array through which photos are rendered. By default that of the first lens-array capture,
                or without any captures that of the paper.
            pixels: The side of a rendered elemental image, in pixels, with the same defaults.
            extent_mm: The width of a photo, and of a lens array's plane image. By default the width of each array, or
                without one the mean width of the objects that cameras captured.
            progress: Called with the stage and the completed fraction.

        Returns:
            The gallery.
        """
        from seethru._pipeline.enrollment import build_gallery_index

        validate_positive(z_mm=z_mm, extent_mm=extent_mm)
        validate_positive_integer(pixels=pixels)
        if not isinstance(array, LensArray | None):
            raise InputError(f"a gallery needs a LensArray, not a {type(array).__name__}")
        return cls(build_gallery_index(validate_examples(examples), z_mm, array, pixels, extent_mm, progress))

    @block_forks
    def add(
        self, examples: Examples, *, z_mm: float | None = None, progress: ProgressCallback | None = None
    ) -> Gallery:
        """Enroll more examples, under new or existing names, as if they had been passed to `train`.

        Args:
            examples: As for `train`.
            z_mm: The objects' distance. By default it is estimated in each capture, and is `self.z_mm` for photos.
            progress: Called with the stage and the completed fraction.

        Returns:
            This gallery.
        """
        from seethru._pipeline.enrollment import add_gallery_entries
        from seethru._recognition.gallery_file import MAX_CAPTURES

        validate_positive(z_mm=z_mm)
        named_examples = validate_examples(examples)
        check_item_count("the gallery", len(self._index.entries) + len(named_examples), MAX_CAPTURES, "captures")
        self._index = add_gallery_entries(self._index, named_examples, z_mm, z_mm or self.z_mm, progress)
        return self

    @block_forks
    def remove(self, name: str) -> Gallery:
        """Remove an object and all its captures.

        Args:
            name: An enrolled name. At least one other name must remain.

        Returns:
            This gallery.

        Examples:
            >>> from seethru.simulation import subject
            >>> Gallery.train({"astronaut": [subject("face")], "cat": [subject("cat face")]}).remove("cat").names
            ['astronaut']
        """
        if name not in self._index.names:
            similar_names = get_close_matches(name, self._index.names, n=1) if isinstance(name, str) else []
            suggestion = f"; did you mean {similar_names[0]!r}?" if similar_names else ""
            raise InputError(f"the gallery has no name {name!r}{suggestion}")
        entries = tuple(entry for entry in self._index.entries if entry.name != name)
        if not entries:
            raise InputError(f"{name!r} is the only remaining name, and a gallery needs at least one")
        self._index = replace(self._index, entries=entries)
        return self

    @block_forks
    def save(self, path: PathLike, *, force: bool = False, inputs: Iterable[PathLike] = ()) -> None:
        """Write the gallery to one file, atomically.

        Args:
            path: The output file.
            force: Whether an existing file may be replaced.
            inputs: Files that are never replaced, even with `force`.
        """
        from seethru._recognition.gallery_file import write_gallery

        write_gallery(path, self._index, force=force, inputs=inputs)

    @classmethod
    @block_forks
    def load(cls, path: PathLike) -> Gallery:
        """Read a file that `save` wrote."""
        from seethru._recognition.gallery_file import read_gallery

        return cls(read_gallery(Path(path)))

    @property
    def names(self) -> list[str]:
        """The enrolled names."""
        return list(self._index.names)

    @property
    def counts(self) -> dict[str, int]:
        """The number of captures of each name."""
        return dict(Counter(entry.name for entry in self._index.entries))

    @property
    def array(self) -> LensArray | None:
        """The lens array through which photos are rendered, by default the first capture's; None for cameras."""
        return self._index.array

    @property
    def z_mm(self) -> float:
        """The median distance of the enrolled objects."""
        return float(np.median([entry.z_mm for entry in self._index.entries]))

    @property
    def templates(self) -> dict[str, list[Array]]:
        """The (H, W[, 3]) plane images of each name, one for each capture."""
        templates: dict[str, list[Array]] = {name: [] for name in self.names}
        for entry, template in zip(self._index.entries, self._index.templates, strict=True):
            templates[entry.name].append(drop_singleton_channel(template.image.copy()))
        return templates

    @block_forks
    def eigenspace(self, *, block: int | None = None, components: int | None = None) -> Eigenspace:
        """Return the principal components of the captures' sub-images, as `method="recursive-pca"` uses them.

        If the captures do not come from one lens array, these are the components of the templates instead, without
        those whose size differs much from the first one's.

        Args:
            block: The side of the block that each elemental image contributes to a sub-image, in pixels.
            components: The maximum number of components.
        """
        from seethru._lightfield.block_matching import resolve_block_size

        validate_positive_integer(components=components)
        index = self._index
        if index.common_rig is None:
            reject_unused_options("unless the captures come from one lens array", block=block)
            return index.get_template_eigenspace(int(index.size_groups[0]), components, is_color=index.is_color)
        _, view_shape = index.common_rig
        return index.get_sub_image_eigenspace(
            resolve_block_size(view_shape, block), components, is_color=index.is_color
        )

    def __repr__(self) -> str:
        return f"Gallery(names={len(self.names)}, captures={len(self._index.entries)}, array={self.array})"

    def _repr_png_(self) -> bytes:
        from seethru._io.preview import encode_montage_png

        return encode_montage_png(
            {name: images[0] for name, images in list(self.templates.items())[:_MAX_PREVIEW_NAMES]}
        )


def get_gallery_index(gallery: object) -> GalleryIndex:
    """Return the current, immutable contents of `gallery`, or raise `InputError` if it is not a `Gallery`."""
    if not isinstance(gallery, Gallery):
        raise InputError(f"gallery must come from Gallery.train or Gallery.load, not be a {type(gallery).__name__}")
    return gallery._index
