"""The experiments of Lee, Liliana and Shin, run through the public steps in `seethru.paper`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from seethru import paper
from seethru._cli.inputs import list_paths_by_label
from seethru._cli.reproduce.lee_trial import ITERATION_COUNT, PickupSetup, Trial
from seethru._cli.reproduce.plotting import (
    ALL_COMPONENTS_LABEL,
    CIIR_LABEL,
    DEFAULT_METHOD_LABEL,
    METHOD_COLORS,
    UNOCCLUDED_LABEL,
    FigureWriter,
    MeanPsnr,
    TableRow,
    average_psnrs,
)
from seethru._core.arrays import Array, normalize_to_float
from seethru._core.errors import InputError
from seethru._core.progress import ProgressCallback, scale_progress
from seethru._core.threads import map_threads
from seethru._io.image_reader import IMAGE_SUFFIXES
from seethru._io.image_stack import load_images
from seethru._io.light_fields.arrays import pack_views
from seethru._io.paths import list_files
from seethru.simulation.hidden_object import subject

_BUNDLED_SUBJECT_NAMES = (
    "face",
    "cat face",
    "coffee",
    "rocket",
    "motorcycle",
    "tissue",
    "retina",
    "cameraman",
    "coins",
    "moon",
    "profile",
)
_MIN_SUBJECT_COUNT = 3
_MEASURED_ITERATIONS = (1, 5, 10, 20, 30, 50, ITERATION_COUNT)
_PLOTTED_ITERATIONS = (1, 5, 10, 30)
_ITERATION_LINE_STYLES = (":", "-.", "--", "-")
_FACES_PER_DEPTH = 2
# The paper shows 144 eigenvectors but does not state how many it uses, so these counts are compared with all.
_TRUNCATED_COMPONENT_COUNTS = (144, 250)


def load_bundled_subjects() -> list[Array]:
    """Return eleven (H, W) gray images in [0, 1]: ten to enroll, then the impostor."""
    return [subject(name) for name in _BUNDLED_SUBJECT_NAMES]


def load_face_images(directory: Path) -> list[Array]:
    """Load up to eleven faces.

    Args:
        directory: Holds photos, or one subdirectory for each person, of which the first photo is used.

    Returns:
        (H, W) gray images in [0, 1]. The last is the impostor.
    """
    paths = list_files(directory, IMAGE_SUFFIXES)
    if len(paths) < _MIN_SUBJECT_COUNT and any(path.is_dir() for path in directory.iterdir()):
        paths = [person_paths[0] for person_paths in list_paths_by_label([directory]).values()]
    if len(paths) < _MIN_SUBJECT_COUNT:
        raise InputError(
            f"{directory} must hold photos of at least {_MIN_SUBJECT_COUNT} people, or one subdirectory for each"
        )
    return [normalize_to_float(load_images([path]).pixels[0]).mean(2) for path in paths[: len(_BUNDLED_SUBJECT_NAMES)]]


@dataclass(frozen=True)
class RestorationResults:
    """Mean PSNRs of the plane images in dB, and correlation peaks. The names of the numeric fields are report keys.

    Attributes:
        before_db: Plain CIIR of the occluded capture.
        after_db: Recursive PCA with all components.
        after_with_144_db: Recursive PCA with 144 components.
        default_db: `reveal` without a gallery.
        farther_db: Recursive PCA of objects at the setup's `far_z_mm`.
        match_peak: The normalized correlation peak of an enrolled object with its template.
        stranger_peak: That of the impostor with the same template.
        capped_keys: The names of the PSNR fields that are lower bounds, because a trial exceeded the cap.
        summary_images: (H, W) images for summary.png, by label.
    """

    before_db: float
    after_db: float
    after_with_144_db: float
    default_db: float
    farther_db: float
    match_peak: float
    stranger_peak: float
    capped_keys: tuple[str, ...]
    summary_images: dict[str, Array]

    def format_psnr(self, key: str, decimal_count: int = 2) -> str:
        """Return the PSNR field `key` with its unit, marked if it is a lower bound."""
        return MeanPsnr(getattr(self, key), self.capped_keys.count(key)).format_value(decimal_count)


class RestorationExperiment:
    """Enrolls every subject but the last, which is the impostor, and measures restoration and recognition."""

    def __init__(self, subjects: list[Array], setup: PickupSetup, figures: FigureWriter) -> None:
        *self._enrolled, self._impostor = subjects
        self._setup = setup
        self._figures = figures
        captures = (setup.simulate_capture([paper.Plane(subject, setup.z_mm)]) for subject in self._enrolled)
        self._space = paper.train_pca(map(paper.sub_images_from_field, captures))

    def run(self, progress: ProgressCallback) -> RestorationResults:
        """Write every figure and table, and return their scores."""
        self._draw_eigenvectors()
        first_trial = Trial(self._setup, self._enrolled[0], self._setup.z_mm, 0)
        restoration = first_trial.restore_sub_images(self._space)
        self._draw_removal(first_trial)
        self._draw_iterations(first_trial, restoration, "figures 9 and 10")
        if self._setup.far_z_mm != self._setup.z_mm:
            far_trial = Trial(self._setup, self._enrolled[0], self._setup.far_z_mm, 0)
            self._draw_iterations(far_trial, far_trial.restore_sub_images(self._space), "figures 11 and 12")
        final_psnrs = self._plot_psnr_by_iteration(scale_progress(progress, 0.1, 0.55))
        psnrs_by_depth = self._plot_psnr_by_depth(scale_progress(progress, 0.55, 0.95))
        match_peak, impostor_peak = self._plot_correlation(first_trial, restoration)
        means = {
            "before_db": final_psnrs[CIIR_LABEL],
            "after_db": final_psnrs[ALL_COMPONENTS_LABEL],
            "after_with_144_db": final_psnrs[f"{_TRUNCATED_COMPONENT_COUNTS[0]} components"],
            "default_db": final_psnrs[DEFAULT_METHOD_LABEL],
            "farther_db": psnrs_by_depth[self._setup.far_z_mm][ALL_COMPONENTS_LABEL],
        }
        return RestorationResults(
            **{key: mean.value_db for key, mean in means.items()},
            capped_keys=tuple(key for key, mean in means.items() if mean.capped_count),
            match_peak=match_peak,
            stranger_peak=impostor_peak,
            summary_images={
                "Behind a tree: plain CIIR": first_trial.occluded_plane,
                "Recursive PCA": first_trial.reconstruct_plane(restoration, ITERATION_COUNT),
                UNOCCLUDED_LABEL: first_trial.truth,
            },
        )

    def _draw_eigenvectors(self) -> None:
        vectors = self._space.eigenvectors
        side = min(12, int(np.sqrt(len(vectors))))
        # Map 3.5 standard deviations on either side of zero to [0, 1].
        normalized_vectors = 0.5 + vectors[: side**2] / (7 * vectors[: side**2].std((1, 2), keepdims=True))
        montage = pack_views(normalized_vectors.reshape(side, side, *vectors.shape[1:]), "tiles")
        title = f"The first {side**2} of {len(vectors)} eigenvectors (figure 7)"
        self._figures.plot_image_grid("eigenvectors", title, {"": [("", montage)]}, inches=10)
        values = enumerate(self._space.eigenvalues.tolist(), 1)
        self._figures.write_table(
            "eigenvectors", [{"component": number, "eigenvalue": value} for number, value in values]
        )

    def _draw_removal(self, trial: Trial) -> None:
        stages = {
            "Sub-images": trial.sub_images / 255,
            "Depth map (white is far)": trial.depth_mm / (1.3 * trial.z_mm),
            "Occluder removed": trial.sub_images * ~trial.occluder / 255,
        }
        panels = [("Elemental images", paper.elemental_from_field(trial.field) / 255)]
        panels += [(stage, pack_views(images, "tiles")) for stage, images in stages.items()]
        self._figures.plot_image_grid(
            "removal", "Occlusion removal (figure 8)", {"": panels[:2], " ": panels[2:]}, inches=5.5
        )

    def _draw_iterations(self, trial: Trial, restoration: paper.Restoration, figure_numbers: str) -> None:
        center_index = tuple(side // 2 for side in trial.occluder.shape[:2])
        planes = [
            trial.occluded_plane,
            *(trial.reconstruct_plane(restoration, iteration) for iteration in _PLOTTED_ITERATIONS),
        ]
        sub_image_panels = [("As captured", trial.sub_images[center_index] / 255)]
        for iteration in _PLOTTED_ITERATIONS:
            sub_image_panels.append((f"Iteration {iteration}", restoration.sub_images(iteration)[center_index]))
        rows = {
            "A central sub-image": sub_image_panels,
            "Plane image": [(average_psnrs([trial.compute_psnr(plane)]).format_value(1), plane) for plane in planes],
        }
        self._figures.plot_image_grid(
            f"iterations-{trial.z_mm:g}mm", f"Restoration at {trial.z_mm:g} mm ({figure_numbers})", rows
        )

    def _plot_psnr_by_iteration(self, progress: ProgressCallback) -> dict[str, MeanPsnr]:
        """Plot figure 13, and return each method's mean PSNR at the last iteration."""
        full_space = self._space
        spaces = {ALL_COMPONENTS_LABEL: full_space} | {
            f"{count} components": replace(
                full_space, basis=full_space.basis[:, :count].copy(), eigenvalues=full_space.eigenvalues[:count]
            )
            for count in _TRUNCATED_COMPONENT_COUNTS
        }

        def compute_curves(index: int) -> list[dict[str, float]]:
            progress("restoring each enrolled object", index / len(self._enrolled))
            trial = Trial(self._setup, self._enrolled[index], self._setup.z_mm, index)
            baselines = trial.compute_baseline_psnrs()
            restorations = {name: trial.restore_sub_images(space) for name, space in spaces.items()}
            return [
                {name: trial.compute_restored_psnr(result, iteration) for name, result in restorations.items()}
                | baselines
                for iteration in _MEASURED_ITERATIONS
            ]

        by_iteration = zip(*map_threads(compute_curves, range(len(self._enrolled))), strict=True)
        rows: dict[float, dict[str, MeanPsnr]] = dict(
            zip(_MEASURED_ITERATIONS, map(_average_trials, by_iteration), strict=True)
        )
        published_points = {"Published, before": (0.0, 19.46), "Published, after": (float(ITERATION_COUNT), 36.81)}
        title = "PSNR against iteration (figure 13)"
        self._figures.plot_psnr_curves("psnr-iteration", title, "Iteration", rows, published_points)
        return rows[ITERATION_COUNT]

    def _plot_psnr_by_depth(self, progress: ProgressCallback) -> dict[float, dict[str, MeanPsnr]]:
        """Plot PSNR against the object's distance, and return each method's mean PSNR by distance in mm."""

        def compute_psnrs(z_mm: float, index: int) -> dict[str, float]:
            trial = Trial(self._setup, self._enrolled[index], z_mm, index)
            psnr = trial.compute_restored_psnr(trial.restore_sub_images(self._space), ITERATION_COUNT)
            return {ALL_COMPONENTS_LABEL: psnr} | trial.compute_baseline_psnrs()

        mean_psnrs: dict[float, dict[str, MeanPsnr]] = {}
        for z_mm in self._setup.test_distances_mm:
            progress("moving the object", len(mean_psnrs) / len(self._setup.test_distances_mm))
            mean_psnrs[z_mm] = _average_trials(map_threads(partial(compute_psnrs, z_mm), range(_FACES_PER_DEPTH)))
        title = f"PSNR against distance: {_FACES_PER_DEPTH} objects enrolled at {self._setup.z_mm:g} mm"
        self._figures.plot_psnr_curves("psnr-depth", title, "Object's distance (mm)", mean_psnrs, {})
        return mean_psnrs

    def _plot_correlation(self, enrolled_trial: Trial, restoration: paper.Restoration) -> tuple[float, float]:
        """Plot figure 14, and return the final peaks of the enrolled object and the impostor against one template."""
        impostor = Trial(self._setup, self._impostor, self._setup.z_mm, 0)
        cases = {
            "Match": (enrolled_trial, restoration),
            "Not a match": (impostor, impostor.restore_sub_images(self._space)),
        }
        table: list[TableRow] = []
        peaks = []
        with self._figures.open_figure("correlation", "Correlation with a template (figure 14)", (11, 4.8)) as figure:
            for axes, (case, (trial, restored)) in zip(figure.subplots(1, 2, sharey=True), cases.items(), strict=True):
                planes = {UNOCCLUDED_LABEL: trial.truth, CIIR_LABEL: trial.occluded_plane}
                planes |= {
                    f"Iteration {iteration}": trial.reconstruct_plane(restored, iteration)
                    for iteration in _PLOTTED_ITERATIONS
                }
                for (label, plane), line_style in zip(planes.items(), ("-", "-", *_ITERATION_LINE_STYLES), strict=True):
                    normalized = paper.correlate(plane, enrolled_trial.truth, normalised=True)
                    unnormalized = paper.correlate(plane, enrolled_trial.truth, normalised=False)
                    shift_y, shift_x = normalized.shift
                    profile = normalized.surface[len(normalized.surface) // 2 + round(shift_y)]
                    shifts = np.arange(len(profile)) - len(profile) // 2
                    color = METHOD_COLORS.get(label, METHOD_COLORS[ALL_COMPONENTS_LABEL])
                    axes.plot(shifts, profile, line_style, color=color, label=f"{label}: {normalized.peak:.3f}")
                    row: TableRow = {
                        "case": case,
                        "picture": label,
                        "peak": normalized.peak,
                        "equation 14": unnormalized.peak,
                        "shift y": shift_y,
                        "shift x": shift_x,
                    }
                    table.append(row)
                axes.set(title=case, xlabel="Shift (pixels), through the peak", ylabel="Normalised correlation")
                axes.legend(fontsize="small", loc="upper left")
                peaks.append(normalized.peak)
        self._figures.write_table("correlation", table)
        return peaks[0], peaks[1]


def _average_trials(trials: Sequence[dict[str, float]]) -> dict[str, MeanPsnr]:
    """Return each method's mean PSNR over `trials`, each of which holds one PSNR for each method."""
    return {method: average_psnrs([trial[method] for trial in trials]) for method in trials[0]}
