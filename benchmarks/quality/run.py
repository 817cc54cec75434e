"""python -m benchmarks.quality.run [KIND ...]: quality on generated photos and sweeps."""

from collections.abc import Callable

import cyclopts

from benchmarks.quality import deep_scenes, series, sweeps
from benchmarks.quality.scores import Score, format_summary_row, format_table_header
from benchmarks.quality.source_images import create_sampler
from training.simulator.sampler import SceneSampler

_SHAPE = (192, 256)
# For each kind: the function that generates and scores one scene, and the default number of scenes.
KINDS: dict[str, tuple[Callable[[SceneSampler], Score], int]] = {
    "fixed": (series.score_fixed_capture, 120),
    "flash": (series.score_flash_pair, 60),
    "mosaic": (series.score_mosaic, 30),
    "clean": (series.score_exact_mixture, 50),
    "many-layers": (series.score_many_layers, 20),
    "linear": (series.score_linear_method, 60),
    "window": (sweeps.score_window_sweep, 40),
    "fence": (sweeps.score_fence_sweep, 30),
    "open-view": (sweeps.score_unobstructed_sweep, 10),
    "deep-window": (deep_scenes.score_window_sweep, 20),
    "deep-fence": (deep_scenes.score_fence_sweep, 20),
    "deep-open-view": (deep_scenes.score_unobstructed_sweep, 10),
}


def score_scenes(kind: str, seed: int, fraction: float = 1) -> list[Score]:
    """Score the first `fraction` of the scenes of `kind`, and at least one."""
    score_scene, default_count = KINDS[kind]
    scene_count = max(1, round(default_count * fraction))
    return [score_scene(create_sampler(_SHAPE, seed, index)) for index in range(scene_count)]


def run(*kinds: str, seed: int = 0, fraction: float = 1) -> None:
    """Print a row for each kind of capture.

    Args:
        kinds: The kinds to run. By default, all.
        seed: The random seed of the scenes.
        fraction: The fraction of the default number of scenes to run.
    """
    print(format_table_header())
    for kind in kinds or KINDS:
        print(format_summary_row(kind, score_scenes(kind, seed, fraction)), flush=True)


if __name__ == "__main__":
    cyclopts.run(run)
