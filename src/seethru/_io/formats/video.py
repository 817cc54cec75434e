"""Selecting and decoding sharp, evenly spaced frames of a video, through the `video` extra.

There are three passes. The first indexes the packets without decoding them. The second scans downscaled frames for
motion and sharpness, with approximate decoding if the video is large. The third decodes the selected frames exactly.
"""

import logging
import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass, field
from io import BytesIO
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from seethru._core.arrays import Array
from seethru._core.errors import InputError, require_extra
from seethru._core.images import ImageStack
from seethru._core.progress import ProgressCallback, discard_progress
from seethru._core.stage_logging import log_stage
from seethru._core.threads import get_thread_count
from seethru._io.containers import locate_clip
from seethru._io.formats.video_frames import DisplayGeometry, convert_frame, set_scalable_matrix
from seethru._io.lazy_image import decode_stack, make_corrupt_file_error
from seethru._io.limits import MAX_VIDEO_FRAMES, check_item_count, check_pixel_count
from seethru._io.reading import translate_read_errors

_logger = logging.getLogger(__name__)

# Playlist formats are excluded, because they would make FFmpeg open other files and URLs.
_ALLOWED_CONTAINERS = "mov,mp4,matroska,webm,avi,mpegts,mpeg,asf"
_BROADCAST_CONTAINERS = ("mpegts", "mpeg")
_ZEROED_BLOCK = bytes(64)
_MIN_DURATION_RATIO = 0.99  # of the declared duration; a shorter file is truncated
_MICROSECONDS_PER_SECOND = 1e6
_PROGRESS_STAGE = "choosing frames"
_SCAN_PROGRESS_FRACTION = 0.6


@dataclass(frozen=True)
class VideoConfig:
    """Thresholds for scanning a video and selecting its frames."""

    selected_frame_count: int = 7
    """Maximum number of frames to return."""
    max_baseline: float = 0.25
    """Maximum motion across the selected frames, as a fraction of the longer side, so that they mostly overlap."""
    max_static_motion: float = 0.005
    """Maximum motion of a camera on a tripod, as a fraction of the longer side."""
    max_camera_shake: float = 0.1
    """Maximum motion that can be camera shake in front of a distant scene, as a fraction of the longer side."""
    min_path_straightness: float = 0.4
    """Minimum ratio of extent to path length at which motion below `max_camera_shake` counts as translation."""
    path_point_count: int = 24
    """Maximum number of positions from which the path length is measured."""
    position_tolerance: float = 0.35
    """Maximum distance of a sharper frame from its target position, as a fraction of the target spacing."""
    sharpness_side: int = 640
    """Maximum longer side of the frames on which sharpness is measured, in pixels."""
    flow_side: int = 160
    """Side of the square frames on which optical flow is measured, in pixels."""
    max_reference_displacement: float = 2
    """Displacement at which a frame becomes the new optical flow reference, in pixels at `flow_side`."""
    max_full_decode_pixels: float = 3e8
    """Pixels in all frames above which decoding skips non-reference frames, and the scan skips the loop filter."""
    max_scan_pixels: float = 1.5e9
    """Pixels in all frames above which the scan decodes only a run after each keyframe: about 6 s of 4K."""
    min_run_count: int = 8
    """Minimum number of keyframes for such a partial scan."""
    min_run_length: int = 4
    """Minimum number of packets in each run."""


@dataclass(frozen=True)
class _PacketIndex:
    """A video's packets, in decoding order.

    Attributes:
        frame_indices: Each packet's 0-based index in presentation order.
        milliseconds: Each packet's time after the first frame that is shown.
        keyframe_packets: The indices of the packets at which decoding can start.
        pixel_count: The total over all frames.
    """

    frame_indices: list[int]
    milliseconds: list[int]
    keyframe_packets: list[int]
    pixel_count: int


@dataclass
class _VideoScan:
    """Each scanned frame's packet index, (x, y) position and sharpness, and the packets of intra-coded keyframes."""

    packets: list[int] = field(default_factory=list)
    positions: list[Array] = field(default_factory=list)
    sharpness: list[float] = field(default_factory=list)
    keyframe_packets: list[int] = field(default_factory=list)


def read_video(
    path: Path,
    *,
    progress: ProgressCallback = discard_progress,
    config: VideoConfig = VideoConfig(),
) -> ImageStack:
    """Select and decode frames of a video.

    Args:
        path: A video file or a Motion Photo.
        progress: Called with the stage name and the completed fraction.
        config: The selection thresholds.

    Returns:
        Up to `config.selected_frame_count` upright (H, W, 3) frames, in presentation order, named by their times.

    Raises:
        InputError: The file is corrupt, truncated or in an unsupported format, or exceeds a limit.
    """
    with translate_read_errors(path):
        with log_stage(_logger, "select video frames") as values:
            packet_index = _build_packet_index(path)
            scan = _scan_video(path, packet_index, progress, config)
            selected_indices = select_frames(np.array(scan.positions), np.array(scan.sharpness), config)
            selected_packets = [scan.packets[index] for index in selected_indices]
            values.update(
                frame_count=len(packet_index.frame_indices),
                scanned_count=len(scan.packets),
                selected_packets=selected_packets,
            )
        with _open_video(path) as (_, stream):
            geometry = DisplayGeometry.from_stream(stream)
        images = {}
        for frame in _decode_exact_frames(path, packet_index, selected_packets, set(scan.keyframe_packets), config):
            name = f"{path} (at {packet_index.milliseconds[frame.pts]} ms)"
            images[frame.pts] = convert_frame(frame, name, geometry)
            decoded_fraction = len(images) / len(selected_packets)
            progress(_PROGRESS_STAGE, _SCAN_PROGRESS_FRACTION + (1 - _SCAN_PROGRESS_FRACTION) * decoded_fraction)
        return decode_stack([images[packet] for packet in selected_packets])


def select_frames(positions: Array, sharpness: Array, config: VideoConfig) -> list[int]:
    """Select the sharpest frame near each of several evenly spaced positions on the camera's path.

    If the image motion does not indicate camera translation, the positions are evenly spaced in time.

    Args:
        positions: (N, 2) cumulative image motion, as a fraction of the longer image side.
        sharpness: (N,) scores that increase with sharpness.
        config: The selection thresholds.

    Returns:
        At most `config.selected_frame_count` indices, in ascending order.
    """
    if len(positions) <= config.selected_frame_count:
        return list(range(len(positions)))
    centered_positions = positions - positions.mean(0)
    principal_axis = np.linalg.svd(centered_positions, full_matrices=False)[2][0]
    coordinates = centered_positions @ principal_axis
    if not _is_camera_translation(positions, float(np.ptp(coordinates)), config):
        coordinates = np.linspace(0, config.max_baseline, len(positions))
    # Use one pass of a back-and-forth motion, so that temporal order equals spatial order.
    first_index, last_index = sorted((int(coordinates.argmin()), int(coordinates.argmax())))
    coordinates = coordinates[first_index : last_index + 1]
    baseline = min(float(np.ptp(coordinates)), config.max_baseline)
    tolerance = config.position_tolerance * baseline / (config.selected_frame_count - 1)
    center = (coordinates[0] + coordinates[-1]) / 2
    selected_indices = set()
    for target in center + baseline * np.linspace(-0.5, 0.5, config.selected_frame_count):
        distances = np.abs(coordinates - target)
        candidates = first_index + np.flatnonzero(distances <= max(tolerance, distances.min()))
        selected_indices.add(int(candidates[sharpness[candidates].argmax()]))
    return sorted(selected_indices)


def _is_camera_translation(positions: Array, extent: float, config: VideoConfig) -> bool:
    """Return whether motion of this `extent` along its principal axis is translation rather than camera shake."""
    stride = math.ceil(len(positions) / config.path_point_count)
    path_length = np.linalg.norm(np.diff(positions[::stride], axis=0), axis=1).sum()
    min_extent = max(config.min_path_straightness * path_length, config.max_static_motion)
    return bool(extent > min(min_extent, config.max_camera_shake))


@contextmanager
def _open_video(path: Path) -> Iterator[tuple[Any, Any]]:
    """Yield the PyAV container and its main video stream."""
    with require_extra("video", f"Reading {path}"):
        import av

    clip = locate_clip(path)
    with (
        BytesIO(path.read_bytes()[clip]) if clip and clip.start else path.open("rb") as file,
        av.open(file, "r", container_options={"format_whitelist": _ALLOWED_CONTAINERS}) as container,
    ):
        if (stream := container.streams.best("video")) is None:
            raise InputError(f"{path} contains no video stream")
        if clip and clip.start:  # a Motion Photo may have a second track of a few larger frames
            stream = max(container.streams.video, key=lambda track: track.frames)
        if stream.codec_context is None:
            raise InputError(f"{path} uses a codec that FFmpeg cannot decode; convert it to H.264")
        yield container, stream


def _build_packet_index(path: Path) -> _PacketIndex:
    """Index the packets, since the header's frame rate is unreliable, and reject a corrupt or truncated file."""
    timestamps: list[int] = []
    keyframe_packets = []
    is_displayed = []
    end_seconds = 0.0
    with _open_video(path) as (container, stream):
        check_pixel_count(path, stream.codec_context.height, stream.codec_context.width)
        # The HEVC decoder accepts corrupt data, but outside broadcast streams valid data has no long runs of zeros.
        is_escaped = stream.codec_context.name == "hevc" and container.format.name not in _BROADCAST_CONTAINERS
        for packet in container.demux():
            if (timestamp := packet.dts if packet.pts is None else packet.pts) is not None:
                end_seconds = max(end_seconds, float((timestamp + (packet.duration or 0)) * packet.time_base))
            if packet.stream is stream and packet.size:
                if packet.is_corrupt or (is_escaped and _ZEROED_BLOCK in bytes(packet).rstrip(b"\0")):
                    raise make_corrupt_file_error(path)
                if packet.is_keyframe:
                    keyframe_packets.append(len(timestamps))
                timestamps.append(packet.pts)
                is_displayed.append(bool(keyframe_packets) and not packet.is_discard)
                check_item_count(path, len(timestamps), MAX_VIDEO_FRAMES, "frames")
        declared_seconds = _get_declared_duration(container, stream)
        pixel_count = len(timestamps) * stream.codec_context.height * stream.codec_context.width
        # An MPEG program stream has timestamps for only some frames.
        has_timestamps = None not in timestamps and container.format.name != "mpeg"
        presentation_order = np.argsort(timestamps, kind="stable") if has_timestamps else np.arange(len(timestamps))
        max_frame_seconds = end_seconds / max(len(timestamps), 1)
        frame_seconds = 1 / float(stream.guessed_rate or 1)
        tick_seconds = float(stream.time_base)
        if has_timestamps and len(timestamps) > 1:
            max_frame_seconds = float(np.diff(np.sort(timestamps)).max() * stream.time_base)
    if not keyframe_packets or end_seconds + 2 * max_frame_seconds < _MIN_DURATION_RATIO * declared_seconds:
        raise make_corrupt_file_error(path)
    frame_indices = np.empty(len(timestamps), int)
    frame_indices[presentation_order] = np.cumsum(np.array(is_displayed)[presentation_order]) - 1
    seconds = frame_indices * frame_seconds
    if has_timestamps and len(set(timestamps)) == len(timestamps) and any(is_displayed):
        seconds = (np.array(timestamps) - np.array(timestamps)[is_displayed].min()) * tick_seconds
    milliseconds = np.rint(1000 * seconds).astype(int).tolist()
    start_packets = keyframe_packets if has_timestamps else keyframe_packets[:1]
    return _PacketIndex(frame_indices.tolist(), milliseconds, start_packets, pixel_count)


def _get_declared_duration(container: Any, stream: Any) -> float:
    """Return the header's duration in seconds, or 0 if the format has none."""
    if container.format.name in _BROADCAST_CONTAINERS:
        return 0
    if container.format.name == "avi":  # FFmpeg shortens the container's duration to match a truncated file
        return float(stream.frames * stream.time_base)
    return float((container.duration or 0) + min(container.start_time or 0, 0)) / _MICROSECONDS_PER_SECOND


def _scan_video(path: Path, packet_index: _PacketIndex, progress: ProgressCallback, config: VideoConfig) -> _VideoScan:
    """Measure mean optical flow and Laplacian sharpness on downscaled frames."""
    from av.video.frame import PictureType
    from av.video.reformatter import VideoReformatter

    flow_estimator = cv2.DISOpticalFlow_create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
    flow_estimator.setFinestScale(1)
    reformatter = VideoReformatter()
    scan = _VideoScan()
    reference_image = None
    reference_position = np.zeros(2)
    for frame in _iterate_scan_frames(path, packet_index, config):
        downscale_factor = max(1.0, max(frame.width, frame.height) / config.sharpness_side)
        width, height = (max(1, round(side / downscale_factor)) for side in (frame.width, frame.height))
        set_scalable_matrix(frame)
        gray_image = reformatter.reformat(frame, width, height, "gray", interpolation="AREA").to_ndarray()
        flow_image = cv2.resize(gray_image, (config.flow_side, config.flow_side), interpolation=cv2.INTER_AREA)
        # Flow is measured from a reference frame, because the errors of many small steps would accumulate as drift.
        displacement = np.zeros(2)
        if reference_image is not None:
            displacement = np.array(cv2.mean(flow_estimator.calc(reference_image, flow_image, None))[:2])
        position = reference_position + displacement * (width, height) / (config.flow_side * max(width, height))
        scan.packets.append(frame.pts)
        scan.positions.append(position)
        scan.sharpness.append(cv2.meanStdDev(cv2.Laplacian(gray_image, cv2.CV_16S))[1].item())
        if frame.key_frame and frame.pict_type == PictureType.I:
            scan.keyframe_packets.append(frame.pts)
        if reference_image is None or np.abs(displacement).max() > config.max_reference_displacement:
            reference_image, reference_position = flow_image, position
        scanned_fraction = packet_index.frame_indices[frame.pts] / len(packet_index.frame_indices)
        progress(_PROGRESS_STAGE, _SCAN_PROGRESS_FRACTION * scanned_fraction)
    if not scan.packets:
        raise InputError(f"{path} has no frame that FFmpeg can decode; convert it to H.264")
    return scan


def _iterate_scan_frames(path: Path, packet_index: _PacketIndex, config: VideoConfig) -> Iterator[Any]:
    """Yield frames from the entire video in presentation order; for a large video, an approximate subset."""
    starts = packet_index.keyframe_packets
    stops = [*starts[1:], len(packet_index.frame_indices)]
    fraction = min(config.max_scan_pixels / packet_index.pixel_count, 1) if len(starts) >= config.min_run_count else 1
    if fraction < 1 and not list(_decode_packet_runs(path, [range(starts[-1], starts[-1] + 1)], packet_index, {})):
        fraction = 1  # the keyframes cannot be decoded independently
    runs = []
    for start, stop in zip(starts, stops, strict=True):
        run_length = max(round(fraction * (stop - start)), config.min_run_length)
        runs.append(range(start, min(start + run_length, stop)))
    is_large = packet_index.pixel_count > config.max_full_decode_pixels
    decoder_options = {"skip_frame": "noref", "skip_loop_filter": "all"} if is_large else {}
    for frame in _decode_packet_runs(path, runs, packet_index, decoder_options):
        if frame.is_corrupt:
            raise make_corrupt_file_error(path)
        yield frame


def _decode_exact_frames(
    path: Path, packet_index: _PacketIndex, packets: Sequence[int], intra_packets: Set[int], config: VideoConfig
) -> Iterator[Any]:
    """Yield the frames of `packets`, each decoded from the last intra-coded keyframe that is displayed no later.

    A stream with periodic intra refresh also marks incomplete frames as keyframes; `intra_packets` excludes them.
    """
    keyframes = packet_index.keyframe_packets
    starts = [keyframes[0], *(packet for packet in keyframes if packet in intra_packets)]
    start_frame_indices = [packet_index.frame_indices[start] for start in starts]
    stops_by_start: dict[int, int] = {}
    for packet in packets:
        start = starts[max(bisect_right(start_frame_indices, packet_index.frame_indices[packet]) - 1, 0)]
        stops_by_start[start] = max(stops_by_start.get(start, 0), packet + 1)
    decoder_options = {"skip_frame": "noref"} if packet_index.pixel_count > config.max_full_decode_pixels else {}
    runs = [range(start, stop) for start, stop in sorted(stops_by_start.items())]
    return (frame for frame in _decode_packet_runs(path, runs, packet_index, decoder_options) if frame.pts in packets)


def _decode_packet_runs(
    path: Path, runs: Sequence[range], packet_index: _PacketIndex, decoder_options: dict[str, str]
) -> Iterator[Any]:
    """Decode runs of packets that each start at a keyframe. Each frame's `pts` is set to its packet's index."""
    requested_indices = {index for run in runs for index in run}
    with _open_video(path) as (container, stream):
        decoder = stream.codec_context
        decoder.thread_type = "AUTO"
        decoder.thread_count = get_thread_count()
        decoder.options = decoder_options
        if decoder.name != "h264":  # H.264 flags corrupt frames itself, and "explode" would reject a valid cut
            decoder.options = decoder_options | {"err_detect": "explode"}
        first_frame_index = None  # of the current run
        for index, packet in enumerate(packet for packet in container.demux(stream) if packet.size):
            if index in requested_indices:
                if first_frame_index is None:
                    first_frame_index = packet_index.frame_indices[index]
                # A frame that is displayed before its keyframe depends on the previous group of pictures.
                if packet_index.frame_indices[index] >= first_frame_index:
                    packet.pts = index  # the file's timestamps may be missing or duplicated
                    yield from decoder.decode(packet)
            elif first_frame_index is not None:
                yield from decoder.decode(None)
                decoder.flush_buffers()
                first_frame_index = None
        yield from decoder.decode(None)
