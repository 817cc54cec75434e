"""Pairing the still image and the clip of a Live Photo, whatever an export has named them."""

import re
from collections.abc import Sequence
from pathlib import Path

from seethru._io.containers import iterate_boxes, map_file
from seethru._io.reading import translate_read_errors

_IDENTIFIER_KEY = b"com.apple.quicktime.content.identifier"
_UUID_PATTERN = re.compile(rb"[0-9A-F]{8}(?:-[0-9A-F]{4}){3}-[0-9A-F]{12}")
_STILL_HEADER_BYTES = 1 << 18  # the identifier is in the maker's note, which is part of the EXIF block


def pair_live_photos(stills: Sequence[Path], videos: Sequence[Path]) -> dict[Path, Path]:
    """Return the clip of each of `stills` that has one among `videos`.

    A clip has its still's name, perhaps with an addition as in IMG_1_HEVC.MOV or IMG_1.HEIC.MOV, or its still's content
    identifier. Where an export removed the still's identifier, a lone still and a lone Live Photo clip also pair.
    """
    stills_by_stem: dict[tuple[Path, str], list[Path]] = {}
    for still in stills:
        stills_by_stem.setdefault((still.parent, still.stem.casefold()), []).append(still)
    clips: dict[Path, Path] = {}
    for video in sorted(videos, key=lambda path: len(path.stem)):
        stem = video.stem.casefold()
        prefixes = [stem[: match.start()] for match in re.finditer(r"[\W_]|$", stem)]
        matches = (stills_by_stem.get((video.parent, prefix)) for prefix in reversed(prefixes))
        for still in next(filter(None, matches), []):
            clips.setdefault(still, video)
    unpaired_stills, paired_videos = [still for still in stills if still not in clips], set(clips.values())
    live_clips = {
        video: identifiers
        for video in videos
        if unpaired_stills and video not in paired_videos and (identifiers := _read_identifiers(video)) is not None
    }
    if len(stills) == len(live_clips) == 1:
        return {stills[0]: next(iter(live_clips))}
    clips_by_identifier = {identifier: video for video, identifiers in live_clips.items() for identifier in identifiers}
    for still in unpaired_stills if clips_by_identifier else ():
        with translate_read_errors(still), map_file(still) as content:
            identifiers = _UUID_PATTERN.findall(content[:_STILL_HEADER_BYTES])
        if matching_keys := clips_by_identifier.keys() & identifiers:
            clips[still] = clips_by_identifier[min(matching_keys)]
    return clips


def is_live_photo_clip(video: Path) -> bool:
    """Return whether a video has Apple's Live Photo tag."""
    return _read_identifiers(video) is not None


def _read_identifiers(video: Path) -> list[bytes] | None:
    """Return the UUIDs that follow the content identifier's key in the movie's header, or None without that key."""
    with translate_read_errors(video), map_file(video) as content:
        for box in iterate_boxes(content):
            if box.type == b"moov" and (offset := content.find(_IDENTIFIER_KEY, box.start, box.stop)) >= 0:
                return _UUID_PATTERN.findall(content[offset : box.stop])
    return None
