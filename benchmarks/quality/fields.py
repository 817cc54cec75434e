"""python -m benchmarks.quality.fields [KIND ...]: quality of `reveal` and of disparity, on generated light fields."""

import cyclopts
import numpy as np

import seethru
from benchmarks.quality.field_scenes import KINDS, Scene, generate_textureless_room
from benchmarks.quality.scores import Score, compute_psnr, format_summary_row, format_table_header
from seethru._imgproc.filters import resize_image

_TEXTURELESS_KIND = "plain room"
_MAX_DISPARITY_ERROR = 0.07  # pixels per view step, as in the 4D Light Field Benchmark
_MAX_DISTANCE_ERROR = 0.04  # as a fraction of the true distance


def score_scene(scene: Scene) -> tuple[Score, float | None]:
    """Return the score of `reveal`, and the relative error of its distance if the scene has one."""
    before = compute_psnr(scene.before, scene.truth)
    try:
        result = seethru.reveal(scene.field)
    except seethru.InputError:
        return Score(before, before, "refused"), scene.z_mm and 1.0
    # The size of a lens array's plane image depends on the estimated distance.
    after = compute_psnr(resize_image(result.image, scene.truth.shape), scene.truth)
    return Score(before, after, result.trust), scene.z_mm and abs((result.z_mm or 0) / scene.z_mm - 1)


def run(*kinds: str, seed: int = 0, scenes: int = 8) -> None:
    """Print a row for each kind of light field and one for all, then the distance and disparity errors.

    Args:
        kinds: The kinds to run. By default, all.
        seed: The random seed of the scenes.
        scenes: The number of scenes of each kind.
    """
    scene_seeds = range(1000 * seed, 1000 * seed + scenes)
    kinds = kinds or (*KINDS, _TEXTURELESS_KIND)
    all_scores, notes = [], []
    print(format_table_header())
    for kind in kinds:
        if kind == _TEXTURELESS_KIND:
            continue
        scores, errors = zip(*(score_scene(KINDS[kind](scene_seed)) for scene_seed in scene_seeds), strict=True)
        print(format_summary_row(kind, scores), flush=True)
        all_scores += scores
        if None not in errors:
            outlier_count = np.count_nonzero(np.array(errors) > _MAX_DISTANCE_ERROR)
            notes.append(
                f"{kind}: median error of distance {np.median(errors):.1%}; "
                f"{outlier_count} of {scenes} over {_MAX_DISTANCE_ERROR:.0%}"
            )
    if all_scores:
        print(format_summary_row("all", all_scores))
    if _TEXTURELESS_KIND in kinds:
        rates = [
            np.mean(np.abs(seethru.estimate_disparity(field) - truth) > _MAX_DISPARITY_ERROR)
            for field, truth in map(generate_textureless_room, scene_seeds)
        ]
        notes.append(
            f"{_TEXTURELESS_KIND}: {np.mean(rates):.1%} of disparities are bad, and {max(rates):.1%} in the worst scene"
        )
    print("", *notes, sep="\n")


if __name__ == "__main__":
    cyclopts.run(run)
