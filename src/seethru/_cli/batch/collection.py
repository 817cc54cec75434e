"""Collecting a batch's finished images in one directory, under the names of their reference photos."""

import filecmp
import json
import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from seethru._cli.batch.scenes import SceneTask
from seethru._io.paths import MANIFEST_FILENAME, REPORT_FILENAME, read_manifest, write_manifest
from seethru._io.writing import stage_file

_IMAGE_STEM = "clear"


@dataclass(frozen=True)
class Collection:
    """What was collected.

    Attributes:
        paths: Each scene's file in the collection, by the scene's name.
        retained_paths: Those of `paths` that differ from their scene's result and were not replaced.
    """

    paths: dict[str, Path] = field(default_factory=dict)
    retained_paths: list[Path] = field(default_factory=list)


def collect_images(scenes: Sequence[SceneTask], directory: Path, replaceable_names: set[str]) -> Collection:
    """Copy each scene's image into `directory`. A file that no batch collected is never replaced.

    Args:
        scenes: Finished scenes of `batch clear`.
        directory: The destination.
        replaceable_names: The scenes whose collected file may be replaced. Another scene's file differs from its result
            only if it was edited, as a photo catalogue does when it stores a rating.
    """
    images = {scene.name: _find_image(scene) for scene in scenes}
    stem_counts = Counter(stem.casefold() for _, stem in images.values())
    listed_names = read_manifest(directory / MANIFEST_FILENAME) - {MANIFEST_FILENAME}
    collection = Collection()
    assigned_names: set[str] = set()
    for scene_name, (source, reference_stem) in images.items():
        qualified_stem = f"{scene_name}-{reference_stem}" if scene_name != reference_stem else reference_stem
        stem = reference_stem if stem_counts[reference_stem.casefold()] == 1 else qualified_stem
        if f"{qualified_stem}{source.suffix}" in listed_names:  # a name stays when the scene that it clashed with goes
            stem = qualified_stem
        target = directory / f"{stem}{source.suffix}"
        while target.name.casefold() in assigned_names or (target.exists() and target.name not in listed_names):
            target = target.with_stem(f"{target.stem}-{_IMAGE_STEM}")
        assigned_names.add(target.name.casefold())
        collection.paths[scene_name] = target
        if target.exists() and filecmp.cmp(source, target, shallow=False):
            continue
        if target.exists() and scene_name not in replaceable_names:
            collection.retained_paths.append(target)
            continue
        with stage_file(target, force=True) as staged_path:
            shutil.copyfile(source, staged_path)
            # The manifest comes first, so that an interrupted run never leaves a result that is read as a photo.
            listed_names.add(target.name)
            directory.mkdir(parents=True, exist_ok=True)
            write_manifest(directory, listed_names)
    return collection


def _find_image(scene: SceneTask) -> tuple[Path, str]:
    """Return the scene's image, and the stem of its reference photo or, for a whole capture, the scene's name."""
    report = json.loads((scene.output.path / REPORT_FILENAME).read_bytes())
    name = next(name for name in report["files"] if Path(name).stem == _IMAGE_STEM)
    reference_file = report["result"].get("reference_file")
    return scene.output.path / name, Path(reference_file).stem if reference_file else scene.name
