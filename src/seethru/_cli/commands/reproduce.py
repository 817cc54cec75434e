"""`seethru reproduce`: rerun the experiments of both papers, or of one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter

from seethru._cli.execution import run_job
from seethru._cli.options import GridOption, ImageOutputOptions, OutputOptions, flatten_options
from seethru._cli.terminal import format_flag
from seethru._core.errors import InputError
from seethru._core.options import validate_positive, validate_positive_integer
from seethru._core.progress import ProgressCallback, discard_progress, scale_progress

if TYPE_CHECKING:
    from seethru._cli.reproduce.lee_trial import PickupSetup
    from seethru._core.arrays import Array


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class PickupOptions:
    """The rig and the distances of the integral-imaging experiments. None selects the paper's value."""

    rig: Path | None = None
    "A file that describes a square lens array."
    grid: GridOption = None
    "Rows and columns of pinholes. By default 30x30."
    pitch_mm: float | None = None
    "The distance between adjacent pinholes. By default 1.08."
    gap_mm: float | None = None
    "The distance from the pinholes to the sensor. By default 3."
    pixels: int | None = None
    "The width of an elemental image in pixels. By default 30."
    z_mm: float | None = None
    "The distance at which the objects are enrolled and tested. By default 45."
    occluder_mm: float | None = None
    "The occluder's distance. By default 0.4 times --z-mm, which is 18 for the paper's setup."
    test_z_mm: Annotated[tuple[float, ...] | None, Parameter(consume_multiple=True, negative="")] = None
    "The distances for the plot of PSNR against distance. By default six, from 0.87 to 1.2 times --z-mm."


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class ReproduceOptions:
    """The options of `seethru reproduce`."""

    paper: Literal["both", "hara", "lee"] = "both"
    "The layer separation of Hara, Inoue and Urahama, the integral imaging of Lee, Liliana and Shin, or both."
    noise: float = 0.0
    "The standard deviation of the noise added to mixtures and occluded captures, as a fraction of the white level."
    seed: int = 0
    "The random seed of the mixing matrices, the occluders and the noise."
    pickup: PickupOptions = PickupOptions()


def run_reproduce(
    inputs: Sequence[Path],
    output: OutputOptions,
    options: ReproduceOptions,
    *,
    progress: ProgressCallback = discard_progress,
) -> str:
    """Write the figures, their data and the comparison with the papers.

    Args:
        inputs: A directory of face photos, or nothing for the bundled images.
        output: The output directory.
        options: The command's options.
        progress: Receives the stage and the completed fraction.

    Returns:
        The verdict.
    """
    from seethru._cli.reproduce import comparison, hara, lee
    from seethru._cli.reproduce.plotting import FigureWriter
    from seethru._cli.results import open_result_directory

    _validate_options(options, inputs)
    setup = _resolve_pickup_setup(options)
    with open_result_directory(
        ImageOutputOptions(output.path, output.force),
        inputs,
        job="reproduce",
        options=options,
        file_stem_pattern="(hara|lee)-.+|papers",
    ) as results:
        subjects = lee.load_face_images(inputs[0]) if inputs else lee.load_bundled_subjects()
        sections = []
        sentences = []
        summary_images: dict[str, Array] = {}
        metrics: dict[str, Any] = {}
        is_reproduced = True
        if options.paper != "lee":
            progress("separating mixtures", 0)
            figures = FigureWriter(results.path, "hara", "Illustration on bundled images")
            separation = hara.run_experiments(figures, noise_std=options.noise, seed=options.seed)
            sections.append(comparison.format_hara_section(separation, options.noise, options.seed))
            sentences.append(f"Four mixed layers were recovered at {separation.four_layers_db:.1f} dB.")
            summary_images |= separation.summary_images
            metrics |= vars(separation)
            is_reproduced &= separation.four_layers_db > separation.four_mixtures_db
        if options.paper != "hara":
            source = f"{len(subjects) - 1} real faces" if inputs else "bundled images, as an illustration"
            note = f"On {source}" if inputs else "Illustration on bundled images, not on faces"
            experiment = lee.RestorationExperiment(subjects, setup, FigureWriter(results.path, "lee", note))
            restoration = experiment.run(scale_progress(progress, 0.15 if sections else 0, 1))
            sections.append(comparison.format_lee_section(restoration, setup, source))
            sentences.append(
                f"On {source}, recursive PCA went from {restoration.format_psnr('before_db', 1)} to "
                f"{restoration.format_psnr('after_db', 1)} (the paper: 19.46 to 36.81 dB)."
            )
            summary_images |= restoration.summary_images
            metrics |= vars(restoration)
            is_reproduced &= restoration.after_db > restoration.before_db
            is_reproduced &= restoration.match_peak > restoration.stranger_peak

        (results.path / "papers.md").write_text("\n".join(["# Comparison with the papers\n", *sections]), "utf-8")
        results.write_summary(summary_images, column_count=3)
        verdict = " ".join([*sentences, "See papers.md."])
        del metrics["summary_images"]
        trust = "good" if is_reproduced else "poor"
        results.write_report({"trust": trust, "verdict": verdict, "illustration": not inputs, **metrics})
    return verdict


def _validate_options(options: ReproduceOptions, inputs: Sequence[Path]) -> None:
    """Raise InputError for an option that is out of range, or that the selected paper does not use."""
    if not 0 <= options.noise <= 1:
        raise InputError(f"--noise must be from 0 to 1, not {options.noise:g}")
    if options.seed < 0:
        raise InputError(f"--seed must not be negative, but is {options.seed}")
    pickup = options.pickup
    lee_option_names = [*flatten_options(pickup), *(["faces"] if inputs else [])]
    if options.paper == "hara" and lee_option_names:
        raise InputError(f"{format_flag(lee_option_names[0], ...)} does not apply to --paper hara")
    validate_positive(z_mm=pickup.z_mm, occluder_mm=pickup.occluder_mm)
    validate_positive_integer(pixels=pickup.pixels)
    if not all(0 < z_mm < math.inf for z_mm in pickup.test_z_mm or ()):
        raise InputError("every distance of --test-z-mm must be positive and finite")


def _resolve_pickup_setup(options: ReproduceOptions) -> PickupSetup:
    """Fill in the paper's values, scaled to the objects' distance, and check that the scene can be captured."""
    from seethru._cli.inputs import resolve_lens_array
    from seethru._cli.reproduce.lee_trial import create_pickup_setup

    pickup = options.pickup
    return create_pickup_setup(
        resolve_lens_array(pickup.rig, pickup.grid, pickup.pitch_mm, pickup.gap_mm),
        pixels_per_lens=pickup.pixels,
        z_mm=pickup.z_mm,
        occluder_z_mm=pickup.occluder_mm,
        test_distances_mm=pickup.test_z_mm,
        noise_std=options.noise,
        seed=options.seed,
    )


def reproduce(
    *,
    output: OutputOptions = OutputOptions(Path("reproduced")),
    faces: Path | None = None,
    options: ReproduceOptions = ReproduceOptions(),
) -> None:
    """Rerun the experiments of both papers, with their setup or with your own.

    Writes each figure as PNG, SVG and PDF, its data as CSV, and papers.md: what each paper states, and what was used.

    Args:
        faces: A directory of face photos, or of one subdirectory for each person. Ten people are enrolled, and one more
            is the impostor. By default, bundled images are used and the figures are labelled as illustrations.
    """
    run_job("reproduce", [faces] if faces else [], output, options)
