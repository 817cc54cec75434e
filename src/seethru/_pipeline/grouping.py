"""Grouping the files of a camera card into scenes, and rejecting several scenes where one is expected."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from seethru._core.arrays import Array
from seethru._core.errors import InputError, SeethruError
from seethru._core.progress import ProgressCallback, discard_progress
from seethru._core.stage_logging import log_stage
from seethru._core.threads import map_threads
from seethru._imgproc.similarity import THUMBNAIL_SIDE, ImageSignature, compute_signature
from seethru._io.image_reader import (
    ARRAY_SUFFIXES,
    IMAGE_SUFFIXES,
    LYTRO_SUFFIXES,
    VIDEO_SUFFIXES,
    find_live_photo_clips,
    has_clip,
    is_video,
    open_images,
    select_photos,
)
from seethru._io.light_fields.detection import is_light_field
from seethru._io.light_fields.options import extract_light_field_metadata
from seethru._io.light_fields.poses import find_pose_file
from seethru._io.light_fields.view_grid import select_view_files
from seethru._io.live_photos import is_live_photo_clip
from seethru._io.metadata import read_capture_time
from seethru._io.paths import get_natural_sort_key, list_derived_output_names, list_files
from seethru._io.reading import translate_read_errors
from seethru._io.rig import BENCHMARK_PARAMETERS_FILENAME, RIG_FILENAME
from seethru._io.thumbnails import make_gray_thumbnail, read_reduced_samples
from seethru._pipeline.clustering import GroupingConfig, cluster_by_content, split_at_pauses
from seethru._separation.demosaicing import is_polarization_mosaic

_logger = logging.getLogger(__name__)

CAPTURE_SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES | ARRAY_SUFFIXES | LYTRO_SUFFIXES | {".svs"}

# Refusing one real scene is worse than processing two as one, so weaker evidence joins photos here.
_REJECTION_CONFIG = GroupingConfig(
    min_peak_height=7, min_keypoint_matches=10, min_burst_correlation=0.5, conclusive_brightness_correlation=0.85
)
_MIN_COMPARABLE_SIDE = 48  # pixels; smaller images, such as a lens array's views, match too weakly to be told apart
_MAX_DECODED_PIXEL_COUNT = 160_000_000  # larger images are streamed, and must not be decoded here
_MAX_SAMPLE_COUNT = 8
_MAX_NAMED_SCENES = 5
_FILES_PER_PROGRESS_STEP = 32


@dataclass(frozen=True)
class SceneFiles:
    """The files of one scene.

    Attributes:
        paths: Photos in the order of capture, one file that is a whole capture, or a Live Photo's still and video.
        is_lone_photo: It is one ordinary photo, from which nothing can be recovered.
    """

    paths: tuple[Path, ...]
    is_lone_photo: bool = False


@dataclass(frozen=True, eq=False)
class _FileInfo:
    """What grouping needs of a file.

    Attributes:
        path: The file.
        is_whole_capture: It is not one ordinary photo. An unreadable file counts too, so that its job reports it.
        image_format: The upright height and width, and whether it is RAW. The photos of a scene agree in these.
        signature: What its first image shows; None if it was not decoded.
        capture_time: The camera, and its clock's reading in seconds; None without EXIF.
    """

    path: Path
    is_whole_capture: bool
    image_format: tuple[int, int, bool] = (0, 0, False)
    signature: ImageSignature | None = None
    capture_time: tuple[str, float] | None = None


def select_capture_files(paths: Iterable[Path]) -> list[Path]:
    """Return `paths` in natural order, without sidecars, masks, earlier results and the JPEG of a RAW+JPEG pair."""
    paths_by_directory = defaultdict(list)
    for path in dict.fromkeys(paths):
        if path.suffix.lower() in CAPTURE_SUFFIXES and not path.name.startswith("."):
            paths_by_directory[path.parent].append(path)
    selected_paths = []
    for directory, candidates in paths_by_directory.items():
        output_names = list_derived_output_names(directory)
        inputs = [path for path in candidates if path.name not in output_names]
        selected_paths += select_photos([path for path in inputs if _is_image(path)])
        selected_paths += [path for path in inputs if not _is_image(path)]
    return sorted(selected_paths, key=get_natural_sort_key)


def group_files(
    paths: Sequence[Path], config: GroupingConfig = GroupingConfig(), progress: ProgressCallback = discard_progress
) -> list[SceneFiles]:
    """Group files into scenes.

    Args:
        paths: Files, as from `select_capture_files`.
        config: The thresholds.
        progress: Receives the fraction of the files that have been read.

    Returns:
        The scenes, in the natural order of their first files' names. Each of `paths` is in one, except the videos of
        Live Photos whose stills form a burst.
    """
    with log_stage(_logger, "group files") as values:
        clips = find_live_photo_clips([path for path in paths if os.access(path, os.R_OK)])  # others fail as scenes
        clip_paths = set(clips.values())
        files = _read_file_infos([path for path in paths if path not in clip_paths], progress)
        scenes = [SceneFiles((file.path,)) for file in files if file.is_whole_capture]
        for cluster in _cluster_files([file for file in files if not file.is_whole_capture], config):
            for burst in _split_by_time(cluster, config):
                scenes += _split_clips([file.path for file in burst], clips, config)
        values.update(file_count=len(paths), scene_count=len(scenes))
    return sorted(scenes, key=lambda scene: get_natural_sort_key(scene.paths[0]))


def reject_multiple_scenes(inputs: Sequence[Path]) -> None:
    """Raise InputError, naming the scenes, if `inputs` hold more than one.

    Only what the photos show counts, since one scene may be shot over hours or by several cameras. A lone photo is not
    counted, because each method drops or names a photo that does not belong.

    Args:
        inputs: One directory, or files.
    """
    paths = _list_scene_candidates(inputs)
    clip_paths = {*find_live_photo_clips(paths).values(), *filter(is_live_photo_clip, filter(is_video, paths))}
    paths = [path for path in paths if path not in clip_paths]
    if len(paths) < 2 or (len(paths) < 4 and all(map(_is_color_photo, paths))):  # each scene needs two photos
        return
    with log_stage(_logger, "count scenes") as values:
        # Most inputs are one scene, which a few of their photos show at a fraction of the cost.
        margin, sample_count = len(paths) // 30, min(3 + len(paths) // 6, _MAX_SAMPLE_COUNT)
        sample_indices = set(np.linspace(margin, len(paths) - 1 - margin, sample_count).round().astype(int).tolist())
        is_sampled = [index in sample_indices or not _is_image(path) for index, path in enumerate(paths)]
        files = _read_file_infos([path for path, flag in zip(paths, is_sampled, strict=True) if flag])
        strict_config = replace(_REJECTION_CONFIG, min_burst_length=1)  # a sample has one photo of each burst
        if len(_cluster_files(files, strict_config)) > 1:
            files += _read_file_infos([path for path, flag in zip(paths, is_sampled, strict=True) if not flag])
        files.sort(key=lambda file: get_natural_sort_key(file.path))
        scenes = [cluster for cluster in _cluster_files(files, _REJECTION_CONFIG) if _is_certain_scene(cluster)]
        if _are_interleaved(scenes):  # a camera numbers a scene's photos consecutively, so this needs more evidence
            config = replace(
                _REJECTION_CONFIG, conclusive_brightness_correlation=_REJECTION_CONFIG.min_brightness_correlation
            )
            scenes = [cluster for cluster in _cluster_files(files, config) if _is_certain_scene(cluster)]
        values.update(compared_count=len(files), scene_count=len(scenes))
    if len(scenes) > 1:
        raise _make_multiple_scenes_error(inputs, [[file.path for file in scene] for scene in scenes])


def _describe_files(paths: Sequence[Path]) -> str:
    """Return the name of the only file, or the first and the last name."""
    return paths[0].name if len(paths) == 1 else f"{paths[0].name} to {paths[-1].name}"


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def _is_color_photo(path: Path) -> bool:
    """Return whether the header shows that `path` is no video, stack or mosaic."""
    images = open_images([path]) if _is_image(path) else []
    return len(images) == 1 and images[0].is_color


def _list_scene_candidates(inputs: Sequence[Path]) -> list[Path]:
    """Return the photos and videos among `inputs`, or nothing if a rig or pose file declares them one capture."""
    if len(inputs) == 1 and inputs[0].is_dir():
        directory = inputs[0]
        has_rig = any((directory / name).is_file() for name in (RIG_FILENAME, BENCHMARK_PARAMETERS_FILENAME))
        if has_rig or find_pose_file(directory):
            return []
        paths = list_files(directory, IMAGE_SUFFIXES | VIDEO_SUFFIXES)
    else:
        paths = [path for path in inputs if (_is_image(path) or is_video(path)) and path.is_file()]
    paths = select_capture_files(paths)
    if len(paths) > 1 and all(map(_is_image, paths)) and is_light_field(list(inputs)):
        with suppress(InputError):  # depth maps beside the views are not another scene
            paths = select_view_files(paths)
    return paths


def _is_certain_scene(cluster: Sequence[_FileInfo]) -> bool:
    first = cluster[0]
    if first.signature is None:
        return is_video(first.path)
    return (len(cluster) > 1 or first.is_whole_capture) and min(first.image_format[:2]) >= _MIN_COMPARABLE_SIDE


def _are_interleaved(scenes: Sequence[Sequence[_FileInfo]]) -> bool:
    keys = sorted(sorted(get_natural_sort_key(file.path) for file in scene) for scene in scenes)
    return any(following[0] < preceding[-1] for preceding, following in pairwise(keys))


def _make_multiple_scenes_error(inputs: Sequence[Path], scenes: list[list[Path]]) -> InputError:
    scenes = sorted(scenes, key=lambda paths: get_natural_sort_key(paths[0]))
    names = [_describe_files(paths) for paths in scenes[:_MAX_NAMED_SCENES]]
    if len(scenes) > _MAX_NAMED_SCENES:
        names.append(f"and {len(scenes) - _MAX_NAMED_SCENES} more")
    subject = f"{inputs[0]} holds" if len(inputs) == 1 else "the files are"
    return InputError(
        f"{subject} {len(scenes)} scenes ({'; '.join(names)}); give the files of one, or process them all with: "
        f"seethru batch clear {scenes[0][0].parent} -o OUTPUT"
    )


def _split_clips(photos: list[Path], clips: dict[Path, Path], config: GroupingConfig) -> list[SceneFiles]:
    """Return matching `photos` as one scene or, if they are too few for a sweep and all have clips, as one each."""
    is_burst = len({clips.get(path, path) for path in photos}) >= config.min_burst_length
    if is_burst or not all(path in clips or has_clip(path) for path in photos):
        return [SceneFiles(tuple(photos), is_lone_photo=len(photos) == 1)]
    stills = {clips.get(path, path): path for path in photos}  # one still may be exported in two formats
    return [SceneFiles(tuple(dict.fromkeys((still, clip)))) for clip, still in stills.items()]


def _read_file_infos(paths: Sequence[Path], progress: ProgressCallback = discard_progress) -> list[_FileInfo]:
    files = []
    for start in range(0, len(paths), _FILES_PER_PROGRESS_STEP):
        progress("Grouping the photos", start / len(paths))
        files += map_threads(_read_file_info, paths[start : start + _FILES_PER_PROGRESS_STEP])
    return files


def _read_file_info(path: Path) -> _FileInfo:
    if _is_image(path):
        with suppress(SeethruError), translate_read_errors(path):
            image, *other_images = open_images([path])
            if image.shape[0] * image.shape[1] <= _MAX_DECODED_PIXEL_COUNT:
                samples = read_reduced_samples(path, image, THUMBNAIL_SIDE)
                is_light_field_image = extract_light_field_metadata(image.encoding, path)[1] is not None
                is_reduced = image.is_color and samples.shape[2] == 1
                return _FileInfo(
                    path,
                    bool(other_images) or is_light_field_image or (not is_reduced and _is_mosaic(samples)),
                    (*image.shape, image.encoding.raw),
                    compute_signature(make_gray_thumbnail(samples, image.shape, THUMBNAIL_SIDE)),
                    read_capture_time(image.encoding.exif),
                )
    return _FileInfo(path, is_whole_capture=True)


def _is_mosaic(samples: Array) -> bool:
    """A sensor's frame has one channel, which some programs save three times."""
    is_gray = samples.shape[2] < 3 or np.array_equal(samples[::8, :, 0], samples[::8, :, 1])
    return is_gray and is_polarization_mosaic(samples[..., 0])


def _cluster_files(files: Sequence[_FileInfo], config: GroupingConfig) -> list[list[_FileInfo]]:
    """Cluster files, given in natural order, by their format and content. One that was not decoded stays alone."""
    clusters = [[file] for file in files if file.signature is None]
    files_by_format = defaultdict(list)
    for file in files:
        if file.signature is not None:
            files_by_format[file.image_format].append(file)
    for members in files_by_format.values():
        if all(file.capture_time for file in members):
            members.sort(key=lambda file: file.capture_time or ())
        signatures = [file.signature for file in members if file.signature]
        clusters += [[members[index] for index in indices] for indices in cluster_by_content(signatures, config)]
    return clusters


def _split_by_time(cluster: list[_FileInfo], config: GroupingConfig) -> list[list[_FileInfo]]:
    """Split the photos of one subject into bursts. The clocks of different cameras are not comparable."""
    times = [file.capture_time for file in cluster if file.capture_time]
    if len(times) < len(cluster) or len({camera for camera, _ in times}) > 1:
        return [cluster]
    seconds = [time for _, time in times]
    files = [cluster[index] for index in np.argsort(seconds, kind="stable")]
    return [files[burst] for burst in split_at_pauses(sorted(seconds), config)]
