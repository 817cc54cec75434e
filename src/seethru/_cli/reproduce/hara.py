"""The experiments of Hara, Inoue and Urahama. The paper shows only images, so the scores are defined here."""

import importlib.util
import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from scipy.optimize import linear_sum_assignment

from seethru import paper, separate
from seethru._cli.reproduce.plotting import FigureWriter, TableRow
from seethru._core.arrays import Array
from seethru.simulation.mixtures import mix_layers, random_mixing
from seethru.simulation.pictures import picture

_IMAGE_SHAPE = (256, 256)
_CAMERA_NOISE_STD = 0.001  # of the simulated photos, before any requested noise
_SOURCE_IMAGE_NAMES = ("astronaut", "cat", "coffee", "cameraman")
# The distance of each nearly singular matrix from one with identical rows.
_SINGULARITY_DISTANCES = {"A": 1e-2, "B": 1e-5}
# The weights of the postcard and of the front and rear panes' reflections, for three positions of a polarizer.
_TWO_PANE_MIXING_WEIGHTS = {"in front": (0.45, 0.06, 0.12), "between": (0.45, 0.36, 0.06), "behind": (0.30, 0.30, 0.38)}


@dataclass(frozen=True)
class SeparationResults:
    """Mean PSNRs in dB. The names of the numeric fields are report keys.

    Attributes:
        four_layers_db: The cyclic method on four mixed layers.
        four_mixtures_db: Those mixtures themselves, scored like a result.
        fastica_db: FastICA on the same mixtures, or None if scikit-learn is not installed.
        nearly_singular_db: The cyclic method on the worse of two nearly singular mixtures.
        two_panes_db: The cyclic method on simulated photos through two panes.
        summary_images: (H, W) images for summary.png, by label.
    """

    four_layers_db: float
    four_mixtures_db: float
    fastica_db: float | None
    nearly_singular_db: float
    two_panes_db: float
    summary_images: dict[str, Array]


def run_experiments(figures: FigureWriter, *, noise_std: float, seed: int) -> SeparationResults:
    """Write the three figures and their tables, and return their scores.

    Args:
        figures: The destination.
        noise_std: The noise that is added to every mixture, as a fraction of the white level.
        seed: The random seed of the mixing matrices and the noise.
    """
    sources = np.array([picture(name, _IMAGE_SHAPE, colour=False) for name in _SOURCE_IMAGE_NAMES], np.float64)
    mixtures = mix_layers(sources, random_mixing(4, 4, seed=seed), noise=noise_std, seed=seed)
    methods: dict[str, Callable[[Array], Array]] = (
        {"FastICA": _unmix_fastica} if importlib.util.find_spec("sklearn") else {}
    )
    methods["Cyclic"] = _unmix_cyclic
    rows = {"Mixtures": mixtures} | {name: method(mixtures) for name, method in methods.items()}
    mean_psnrs = _compare_methods(figures, "four-layers", "Four mixed layers (figure 1)", sources, rows)
    summary_images = {
        "One of four mixtures": mixtures[0],
        "Its layer, by the cyclic method": _match_layers_to_sources(rows["Cyclic"], sources)[0],
        "The true layer": sources[0],
    }
    return SeparationResults(
        four_layers_db=mean_psnrs["Cyclic"],
        four_mixtures_db=float(
            np.mean(list(map(paper.psnr, sources, _match_layers_to_sources(mixtures, sources), strict=True)))
        ),
        fastica_db=mean_psnrs.get("FastICA"),
        nearly_singular_db=_run_nearly_singular_experiment(figures, sources, noise_std, seed),
        two_panes_db=_run_two_pane_experiment(figures, noise_std, seed),
        summary_images=summary_images,
    )


def _run_nearly_singular_experiment(figures: FigureWriter, sources: Array, noise_std: float, seed: int) -> float:
    """Return the lower mean PSNR of two nearly singular mixtures."""
    rows: dict[str, Array] = {}
    for case_seed, (name, distance) in enumerate(_SINGULARITY_DISTANCES.items(), seed + 1):
        mixing = (1 - distance) / 4 + distance * random_mixing(4, 4, seed=case_seed)
        mixtures = mix_layers(sources, mixing, noise=noise_std, seed=case_seed)
        rows |= {
            f"Mixtures {name}, condition {np.linalg.cond(mixing):.0e}": mixtures,
            f"Cyclic, {name}": _unmix_cyclic(mixtures),
        }
    return min(
        _compare_methods(figures, "nearly-singular", "Nearly singular mixtures (last figure)", sources, rows).values()
    )


def _run_two_pane_experiment(figures: FigureWriter, noise_std: float, seed: int) -> float:
    """Return the cyclic method's mean PSNR on three simulated 8-bit photos."""
    sources = np.array([picture(name, _IMAGE_SHAPE) for name in ("coffee", "astronaut", "motorcycle")])
    mixing = np.array(list(_TWO_PANE_MIXING_WEIGHTS.values()))
    images = mix_layers(sources, mixing, noise=math.hypot(_CAMERA_NOISE_STD, noise_std), bits=8, seed=seed)
    rows = {
        "Mixtures (three photos)": images / 255,
        "Cyclic": separate(images, method="cyclic", tone="linear").layers,
        "seethru's default": separate(images, layers=3).layers,
    }
    title = "A postcard in a case with two panes (simulated)"
    return _compare_methods(figures, "two-panes", title, sources, rows)["Cyclic"]


def _unmix_cyclic(mixtures: Array) -> Array:
    """Separate (N, H, W) mixtures with the paper's method."""
    return np.tensordot(paper.cyclic_unmixing(mixtures).unmixing, mixtures, 1)


def _unmix_fastica(mixtures: Array) -> Array:
    """Separate (N, H, W) mixtures with scikit-learn's FastICA."""
    from sklearn.decomposition import FastICA

    with warnings.catch_warnings(action="ignore"):  # it may not converge, which is part of the result
        return FastICA(random_state=0).fit_transform(mixtures.reshape(len(mixtures), -1).T).T.reshape(mixtures.shape)


def _compare_methods(
    figures: FigureWriter, name: str, title: str, sources: Array, rows: Mapping[str, Array]
) -> dict[str, float]:
    """Plot rows of mixtures and results under their sources, and return each result's mean PSNR by label."""
    panels = {"Sources": [("", source) for source in sources]}
    mean_psnrs = {}
    table: list[TableRow] = []
    for label, images in rows.items():
        if label.startswith("Mixtures"):
            panels[label] = [("", image) for image in images]
            continue
        matched_layers = _match_layers_to_sources(images, sources)
        scores = [paper.psnr(source, layer) for source, layer in zip(sources, matched_layers, strict=True)]
        panels[label] = [(f"{score:.1f} dB", layer) for score, layer in zip(scores, matched_layers, strict=True)]
        table += [{"method": label, "layer": layer, "PSNR (dB)": score} for layer, score in enumerate(scores, 1)]
        mean_psnrs[label] = float(np.mean(scores))
    figures.plot_image_grid(name, title, panels)
    figures.write_table(name, table)
    return mean_psnrs


def _match_layers_to_sources(layers: Array, sources: Array) -> list[Array]:
    """Resolve the order, gain and offset of `layers`, which no blind method can determine, from `sources`."""
    fitted = [[_fit_gain_and_offset(layer, source) for layer in layers] for source in sources]
    scores = [[paper.psnr(source, candidate) for candidate in row] for source, row in zip(sources, fitted, strict=True)]
    return [fitted[row][column] for row, column in zip(*linear_sum_assignment(scores, maximize=True), strict=True)]


def _fit_gain_and_offset(layer: Array, source: Array) -> Array:
    """Return the least-squares affine fit of `layer` to `source`, per channel."""
    centered = layer - layer.mean((0, 1))
    return source.mean((0, 1)) + centered * (centered * source).sum((0, 1)) / np.square(centered).sum((0, 1))
