"""The setup of the experiments of Lee, Liliana and Shin, and one simulated capture of an object behind a tree."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import harmonic_mean

import numpy as np

from seethru import paper, reveal
from seethru._cli.reproduce.plotting import CIIR_LABEL, DEFAULT_METHOD_LABEL
from seethru._core.arrays import Array, quantize_image
from seethru._core.errors import InputError
from seethru._core.geometry import LensArray
from seethru._core.light_field import LightField
from seethru.simulation.hidden_object import OBJECT_DISTANCE_MM, OCCLUDER_DISTANCE_MM, tree
from seethru.simulation.pickup import PAPER_PIXELS_PER_LENS

ITERATION_COUNT = 70
_TEST_DISTANCES_MM = (39, 42, 45, 48, 51, 54)
_FAR_DISTANCE_MM = 51
# At this density, plain CIIR of a face has about the PSNR that the paper reports.
_FOLIAGE_DENSITY = 0.1
# Block matching is coarse, so only what is nearer than this fraction of the object's distance is removed.
_CUT_DISTANCE_FRACTION = 0.7
_MIN_LENS_COUNT = 2  # along each axis
_MIN_PIXELS_PER_LENS = 6  # the paper's 6 x 6 sub-images need one pixel each
_MIN_DISTANCE_IN_GAPS = 1.5  # block matching searches two thirds of an elemental image


@dataclass(frozen=True, kw_only=True)
class PickupSetup:
    """The rig and the scene of the experiments. Distances are in millimeters from the pinholes.

    Attributes:
        array: The pinhole array.
        pixels_per_lens: The side of an elemental image.
        z_mm: The distance at which the objects are enrolled and tested.
        occluder_z_mm: The distance of the tree.
        test_distances_mm: The distances of the plot of PSNR against distance, in increasing order.
        far_z_mm: The one of `test_distances_mm` whose restoration is drawn.
        noise_std: The noise of an occluded capture, as a fraction of the white level.
        seed: The random seed of the trees and the noise.
    """

    array: LensArray
    pixels_per_lens: int
    z_mm: float
    occluder_z_mm: float
    test_distances_mm: tuple[float, ...]
    far_z_mm: float
    noise_std: float
    seed: int

    def simulate_capture(self, planes: list[paper.Plane], noise_seed: int | None = None) -> LightField:
        """Return an 8-bit capture of `planes`, with noise only if there is a `noise_seed`."""
        views = paper.pick_up(planes, self.array, pixels=self.pixels_per_lens).views
        if noise_seed is not None and self.noise_std:
            views = views + self.noise_std * np.random.default_rng(noise_seed).standard_normal(views.shape, np.float32)
        return LightField(quantize_image(views.clip(0, 1), np.uint8), self.array)


def create_pickup_setup(
    array: LensArray,
    *,
    pixels_per_lens: int | None,
    z_mm: float | None,
    occluder_z_mm: float | None,
    test_distances_mm: Sequence[float] | None,
    noise_std: float,
    seed: int,
) -> PickupSetup:
    """Return a validated `PickupSetup`. Each None selects the paper's value, with distances in proportion to `z_mm`."""
    pixels_per_lens = pixels_per_lens or PAPER_PIXELS_PER_LENS
    z_mm = z_mm or OBJECT_DISTANCE_MM
    occluder_z_mm = occluder_z_mm or z_mm * OCCLUDER_DISTANCE_MM / OBJECT_DISTANCE_MM
    if array.positions is not None or min(array.lenses) < _MIN_LENS_COUNT:
        raise InputError(f"the paper's block matching needs at least {_MIN_LENS_COUNT} rows and columns of lenses")
    if pixels_per_lens < _MIN_PIXELS_PER_LENS:
        raise InputError(f"--pixels must be at least {_MIN_PIXELS_PER_LENS}, not {pixels_per_lens}")
    if occluder_z_mm >= (nearest_z_mm := min([z_mm, *(test_distances_mm or ())])):
        raise InputError(f"--occluder-mm {occluder_z_mm:g} must be less than the object's distance, {nearest_z_mm:g}")
    if occluder_z_mm < (min_z_mm := _MIN_DISTANCE_IN_GAPS * array.gap_mm):
        raise InputError(
            f"an occluder at {occluder_z_mm:g} mm is too near for block matching with a gap of {array.gap_mm:g} mm; "
            f"--occluder-mm must be at least {min_z_mm:g}"
        )
    if test_distances_mm:
        far_z_mm = max(test_distances_mm)
    else:
        far_z_mm = z_mm * _FAR_DISTANCE_MM / OBJECT_DISTANCE_MM
        scaled_distances_mm = (z_mm * distance / OBJECT_DISTANCE_MM for distance in _TEST_DISTANCES_MM)
        test_distances_mm = [distance for distance in scaled_distances_mm if distance > occluder_z_mm]
    return PickupSetup(
        array=array,
        pixels_per_lens=pixels_per_lens,
        z_mm=z_mm,
        occluder_z_mm=occluder_z_mm,
        test_distances_mm=tuple(sorted(set(test_distances_mm))),
        far_z_mm=far_z_mm,
        noise_std=noise_std,
        seed=seed,
    )


class Trial:
    """One object behind a tree, processed as far as the segmentation of the occluder.

    Args:
        setup: The rig and the scene.
        subject: The object's (H, W) image.
        z_mm: The object's distance.
        index: Selects the tree and the noise, together with the seed of `setup`.
    """

    def __init__(self, setup: PickupSetup, subject: Array, z_mm: float, index: int) -> None:
        seed = (setup.seed << 16) + index
        object_plane = paper.Plane(subject, z_mm)
        occluder_plane = tree(seed, z_mm=setup.occluder_z_mm, foliage=_FOLIAGE_DENSITY)
        self.z_mm = z_mm
        self.field = setup.simulate_capture([object_plane, occluder_plane], noise_seed=seed)
        self.truth = paper.ciir(setup.simulate_capture([object_plane]), z_mm=z_mm)
        self.occluded_plane = paper.ciir(self.field, z_mm=z_mm)
        self.sub_images = paper.sub_images_from_field(self.field)
        self.depth_mm = paper.match_blocks(self.field)
        # The harmonic mean is halfway in disparity. It keeps the cut behind a tree that is close to the object.
        cut_mm = max(_CUT_DISTANCE_FRACTION * z_mm, harmonic_mean([setup.occluder_z_mm, z_mm]))
        self.occluder = paper.segment_occluder(self.depth_mm, cut_mm=cut_mm)

    def restore_sub_images(self, space: paper.Eigenspace) -> paper.Restoration:
        """Run all `ITERATION_COUNT` iterations of recursive PCA."""
        return paper.restore(self.sub_images, self.occluder, space, threshold=0, iterations=ITERATION_COUNT)

    def reconstruct_plane(self, restoration: paper.Restoration, iteration: int) -> Array:
        """Return the (H, W) plane image of the sub-images after `iteration`."""
        field = paper.field_from_sub_images(restoration.sub_images(iteration), like=self.field)
        return paper.ciir(field, z_mm=self.z_mm)

    def compute_psnr(self, plane: Array) -> float:
        """Return the PSNR of a plane image in dB, which is infinite for an exact one."""
        return paper.psnr(self.truth, plane)

    def compute_restored_psnr(self, restoration: paper.Restoration, iteration: int) -> float:
        """Return the PSNR of the plane image after `iteration`."""
        return self.compute_psnr(self.reconstruct_plane(restoration, iteration))

    def compute_baseline_psnrs(self) -> dict[str, float]:
        """Return the PSNR of the methods that use no gallery, by label."""
        return {
            DEFAULT_METHOD_LABEL: self.compute_psnr(reveal(self.field, z_mm=self.z_mm).image),
            CIIR_LABEL: self.compute_psnr(self.occluded_plane),
        }
