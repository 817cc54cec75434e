"""Resolving input paths to image files, and dispatching each file to the reader for its format."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from seethru._core.errors import InputError
from seethru._io.containers import locate_clip
from seethru._io.formats.codecs import (
    open_avif,
    open_bmp,
    open_exr,
    open_gif,
    open_heic,
    open_jpeg_xl,
    open_netpbm,
    open_webp,
)
from seethru._io.formats.jpeg import open_jpeg
from seethru._io.formats.png import open_png
from seethru._io.formats.raw import RAW_SIGNATURE, open_raw
from seethru._io.lazy_image import LazyImage
from seethru._io.limits import MAX_VIEWS, check_declared_size, check_item_count, check_pixel_count
from seethru._io.live_photos import is_live_photo_clip, pair_live_photos
from seethru._io.masks import drop_masks
from seethru._io.paths import (
    PathLike,
    expand_wildcards,
    is_sidecar,
    list_derived_output_names,
    list_files,
    sort_naturally,
)
from seethru._io.reading import translate_read_errors

_SIGNATURE_BYTES = 32


def _parse_suffixes(names: str) -> frozenset[str]:
    return frozenset(f".{name}" for name in names.split())


RAW_SUFFIXES = _parse_suffixes(
    "dng cr2 cr3 crw nef nrw arw sr2 srf raf orf rw2 rwl pef srw 3fr fff iiq erf mef mos mrw raw"
)
LYTRO_SUFFIXES = _parse_suffixes("lfp lfr")
_STILL_SUFFIXES = _parse_suffixes("jpg jpeg heic heif hif png avif jxl")  # of a Live Photo
IMAGE_SUFFIXES = (
    RAW_SUFFIXES
    | _STILL_SUFFIXES
    | _parse_suffixes("png jpe jfif tif tiff btf tf8 bmp gif webp pgm ppm pnm pfm hif avif jxl exr")
)
VIDEO_SUFFIXES = _parse_suffixes("mp4 mov m4v avi mkv webm mts m2ts ts mpg mpeg 3gp wmv heics")
ARRAY_SUFFIXES = _parse_suffixes("npy npz mat h5 hdf5 hdf")


def _open_tiff(path: Path) -> list[LazyImage]:
    from seethru._io.formats.tiff import open_tiff

    return open_tiff(path)


def _reject_lytro(path: Path) -> list[LazyImage]:
    raise InputError(
        f"{path} is an undecoded Lytro file; decode it first, with PlenoptiCam or the Light Field Toolbox, "
        "and give its views, ESLF image or .mat file"
    )


# Readers are selected by file signature, because downloads and exports often have the wrong suffix.
_READERS_BY_SIGNATURE = {
    rb"\x89PNG": open_png,
    rb"\xff\xd8\xff": open_jpeg,
    rb"II[*+]\0|MM\0[*+]": _open_tiff,
    rb"BM": open_bmp,
    rb"GIF8": open_gif,
    rb"RIFF....WEBP": open_webp,
    rb"P[2356fF]\s": open_netpbm,
    rb"....ftyp(....)*avi[fs]": open_avif,
    rb"....ftyp(hei|hev|mif1|msf1)": open_heic,
    rb"\xff\x0a|....JXL ": open_jpeg_xl,
    rb"v/1\x01": open_exr,
    rb"\x89LFP": _reject_lytro,
}


def is_video(path: Path) -> bool:
    """Return whether `path` has a video suffix and is not a directory."""
    return path.suffix.lower() in VIDEO_SUFFIXES and not path.is_dir()


def select_photos(paths: list[Path]) -> list[Path]:
    """Return the image files `paths` without masks and without the JPEG of a RAW+JPEG pair."""
    raw_stems = {path.with_suffix("") for path in paths if _is_raw(path)}
    return drop_masks([path for path in paths if _is_raw(path) or path.with_suffix("") not in raw_stems], open_images)


def list_images(directory: Path) -> list[Path]:
    """List the input files of a directory, excluding seethru's results, masks and the JPEG of a RAW+JPEG pair.

    Returns:
        The images in natural order; or the video, if there are no images or the directory holds one Live Photo.

    Raises:
        InputError: The directory has no input, or only several videos.
    """
    all_image_paths = list_files(directory, IMAGE_SUFFIXES)
    output_names = list_derived_output_names(directory)
    image_paths = select_photos([path for path in all_image_paths if path.name not in output_names])
    other_paths = list_files(directory, VIDEO_SUFFIXES | LYTRO_SUFFIXES)
    if image_paths:
        return other_paths if _is_live_photo(image_paths + other_paths) else image_paths
    if len(other_paths) > 1 and is_video(other_paths[0]):
        raise InputError(f"{directory} contains {len(other_paths)} videos and no images; name one of them")
    if not other_paths:
        contents = "only seethru's own results" if all_image_paths else "no images in a format that seethru reads"
        raise InputError(f"{directory} contains {contents}; give the directory of the photos, or the files")
    return other_paths


def has_clip(path: Path) -> bool:
    """Return whether `path`, if it is the only input, is read as a video: also a Motion Photo or a misnamed MP4."""
    with translate_read_errors(path):
        return is_video(path) or locate_clip(path) is not None


def find_live_photo_clips(paths: Sequence[Path]) -> dict[Path, Path]:
    """Return the clip of each still image among `paths` that is part of a Live Photo."""
    stills = [path for path in paths if path.suffix.lower() in _STILL_SUFFIXES]
    return pair_live_photos(stills, list(filter(is_video, paths)))


def _resolve_live_photos(paths: list[Path]) -> list[Path]:
    """Keep only the video of a single Live Photo, or only the still images of several."""
    videos = list(filter(is_video, paths))
    if len(videos) in (0, len(paths)) or _is_live_photo(paths):
        return videos or paths
    clips = {*find_live_photo_clips(paths).values(), *filter(is_live_photo_clip, videos)}
    return [path for path in paths if path not in clips]


def _is_live_photo(paths: list[Path]) -> bool:
    """Return whether `paths` are one video and the still image that was recorded with it, in one or more formats."""
    return sum(map(is_video, paths)) == 1 and 0 < len(find_live_photo_clips(paths)) == len(paths) - 1


def open_images(paths: Sequence[Path]) -> list[LazyImage]:
    """Read the headers of image files and check them against the limits.

    Args:
        paths: The files. All RAW files use the white balance of the first one.

    Returns:
        One undecoded image for each file, TIFF page or burst frame, in order.
    """
    first_raw_path = next(filter(_is_raw, paths), Path())
    images: list[LazyImage] = []
    for path in paths:
        with translate_read_errors(path):
            file_images = _open_image_file(path, first_raw_path, read_burst=len(paths) == 1)
            for image in file_images:
                check_pixel_count(image.name, *image.shape)
            sample_count = sum(image.shape[0] * image.shape[1] * (3 if image.is_color else 1) for image in file_images)
            check_declared_size(path, [sample_count], file_images[0].dtype)
        images += file_images
        check_item_count(path, len(images), MAX_VIEWS, "images")
    return images


def _is_raw(path: Path) -> bool:
    return path.suffix.lower() in RAW_SUFFIXES


def _open_image_file(path: Path, first_raw_path: Path, read_burst: bool) -> list[LazyImage]:
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a file; give either one directory or a list of image files")
    with path.open("rb") as file:
        header = file.read(_SIGNATURE_BYTES)
    if _is_raw(path) and re.match(RAW_SIGNATURE, header, re.DOTALL):
        return open_raw(path, first_raw_path)
    for signature, reader in _READERS_BY_SIGNATURE.items():
        if re.match(signature, header, re.DOTALL):
            return open_heic(path, read_burst=read_burst) if reader is open_heic else reader(path)
    if not header:
        raise InputError(f"{path} is empty")
    if _is_raw(path):
        raise InputError(
            f"{path} has no header that gives its size and pixel format; if it is a sensor's dump, "
            "read it with numpy.fromfile and save it as TIFF"
        )
    if is_video(path):
        raise InputError(f"{path} is a video; give it alone, not among other files")
    raise InputError(f"{path} is not an image in a format that seethru reads, such as PNG, JPEG, TIFF, HEIC or RAW")


def resolve_input_paths(inputs: Iterable[PathLike], *, is_sequence: bool = False) -> list[Path]:
    """Expand directories and wildcards to image files, or to one video.

    Args:
        inputs: Files, wildcards, or one directory.
        is_sequence: The files are frames, which are sorted naturally even if their numbers are not consecutive.

    Returns:
        The files. A shell's order of consecutively numbered files is replaced by natural order. Other lists, such as
        polarizer angles 0, 135, 45 and 90, keep their order, because the rows of a mixing matrix follow it.
    """
    paths = expand_wildcards(inputs)
    if len(paths) == 1:
        return list_images(paths[0]) if paths[0].is_dir() else paths
    paths = [path for path in paths if not is_sidecar(path)] or paths
    paths = select_photos(_resolve_live_photos(_drop_previous_outputs(paths)))
    return sort_naturally(paths) if is_sequence or _has_consecutive_numbers(paths) else paths


def _drop_previous_outputs(paths: list[Path]) -> list[Path]:
    """Drop earlier results if all of them are listed, as by a wildcard. A subset is a deliberate selection."""
    if len({path.parent for path in paths}) > 1:
        return paths
    directory = paths[0].parent
    suffixes = {path.suffix for path in paths}
    output_names = list_derived_output_names(directory)
    output_paths = {directory / name for name in output_names if Path(name).suffix in suffixes and name[0] != "."}
    input_paths = [path for path in paths if path not in output_paths]
    includes_all_outputs = set(filter(Path.exists, output_paths)) <= set(paths)
    return input_paths if len(input_paths) > 1 and includes_all_outputs else paths


def _has_consecutive_numbers(paths: list[Path]) -> bool:
    """Return whether there are at least three paths, and some numeric field of theirs has consecutive values."""
    numbers_by_path = [re.findall("[0-9]+", str(path.with_suffix(""))) for path in paths if path.name]
    fields = [{int(number) for number in field} for field in zip(*numbers_by_path, strict=False)]
    return len(paths) > 2 and any(number + 1 in field for field in fields for number in field)
