"""Scoring one result, and aggregating scores into a table."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from seethru._core.arrays import Array

# Above this PSNR two images look identical, so a higher value would only reward an easy scene.
_MAX_VISIBLE_DB = 42.0
_MIN_LOSS_DB = 1.0  # a larger loss counts as "made worse"
_MIN_GAIN_DB = 2.0  # a larger gain counts as a success
_COLUMNS = (
    "Kind",
    "Scenes",
    "Input, dB",
    "Mean, dB",
    "Worst tenth, gain",
    "Made worse",
    "Good but worse",
    "Successes called good",
    "Worst damage",
)


@dataclass(frozen=True)
class Score:
    """One scene's PSNR in dB before and after, and the result's `trust`, which is "refused" after an InputError.

    `damaged_fraction` is the part of the unobstructed area that changed visibly, where that area is known.
    """

    before: float
    after: float
    trust: str
    report: dict[str, Any] = field(default_factory=dict)
    damaged_fraction: float | None = None

    @property
    def gain(self) -> float:
        """The improvement in dB, up to the limit of visibility."""
        return min(self.after, _MAX_VISIBLE_DB) - min(self.before, _MAX_VISIBLE_DB)


def compute_psnr(image: Array, truth: Array, *, fit_gain: bool = False) -> float:
    """Return the PSNR in dB of (H, W[, C]) images in [0, 1]. `fit_gain` first fits a gain to each channel."""
    image, truth = np.atleast_3d(image).astype(np.float64), np.atleast_3d(truth)
    if fit_gain:
        image = image * (image * truth).sum((0, 1)) / np.maximum((image * image).sum((0, 1)), 1e-30)
    return float(-10 * np.log10(np.mean((image - truth) ** 2) + 1e-7))


def format_table_header() -> str:
    """Return the two lines that start the Markdown table."""
    return f"| {' | '.join(_COLUMNS)} |\n{'|---' * len(_COLUMNS)}|"


def format_summary_row(kind: str, scores: Sequence[Score]) -> str:
    """Return the table row that aggregates `scores`, labeled `kind`."""
    gains = np.array([score.gain for score in scores])
    is_good = np.array([score.trust == "good" for score in scores])
    is_worse = gains < -_MIN_LOSS_DB
    is_success = gains > _MIN_GAIN_DB
    worst_gains = np.sort(gains)[: max(1, len(gains) // 10)]
    damaged_fractions = [score.damaged_fraction for score in scores if score.damaged_fraction is not None]
    cells = [
        f"{np.mean([score.before for score in scores]):.2f}",
        f"{np.mean([score.after for score in scores]):.2f}",
        f"{worst_gains.mean():+.2f}",
        *map(format_rate, (is_worse, is_worse[is_good], is_good[is_success])),
        f"{max(damaged_fractions):.1%}" if damaged_fractions else "",
    ]
    return f"| {kind} | {len(scores)} | {' | '.join(cells)} |"


def format_rate(mask: Array) -> str:
    """Return the percentage of `mask` that is true, or an empty string if `mask` is empty."""
    return f"{mask.mean():.0%}" if mask.size else ""
