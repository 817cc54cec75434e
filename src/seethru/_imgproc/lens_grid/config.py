"""The thresholds of lens-grid calibration."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class LensGridConfig:
    """Thresholds, grouped by stage.

    A comb score is the sum, over the harmonics of a period, of their log power relative to the noise floor. A strip is
    a band in which the scene does not repeat from one elemental image to the next (see `seams`).
    """

    # Detection from vignetting
    min_pitch_px: float = 4.0
    """The smallest pitch. A finer pattern is a color filter array or an artifact."""
    min_lenses_per_side: int = 4
    """The number of lenses that must span the image for their grid to appear in its spectrum."""
    min_peak_prominence: float = 30.0
    """A spectral peak's power relative to its neighborhood. In noise, one bin in a million reaches 14."""
    max_lattice_rotation: float = math.radians(15)
    """The largest angle between the lens rows and the pixel rows, in radians."""
    min_vignetting_amplitude: float = 0.01
    """The amplitude of the brightness variation at the pitch, as a fraction of the mean."""
    peak_search_radius: float = 0.75
    """The radius within which a spectral peak is refined, in frequency bins."""

    # Detection from seams
    min_seam_gradient_ratio: float = 1.5
    """For an image that divides exactly: the mean gradient at the seams, relative to any other offset in a lens."""
    min_region_brightness: float = 0.15
    """A region is illuminated from this fraction of the brightest region's level above black."""
    max_sparse_fraction: float = 0.4
    """If the illuminated regions fit in this fraction of the frame, the seams are fitted to them alone."""
    max_seam_rotation: float = math.radians(10)
    """The largest angle between the seams and the pixel axes, in radians."""
    min_frequency: float = 0.1
    """The lowest frequency for estimating the angle, in cycles per pixel. The scene dominates lower ones."""
    max_frequency: float = 0.4
    """The highest frequency of a harmonic, in cycles per pixel."""
    harmonic_penalty: float = 1.1
    """Subtracted from each harmonic's contribution to a comb score; slightly more than noise contributes."""
    comb_search_radius: float = 0.15
    """The radius within which a comb's frequency is refined, in frequency bins."""
    min_seam_score: float = 4.5
    """The comb score that indicates real seams."""
    min_secondary_score: float = 3.0
    """The same for a search over a narrow range of pitches, where chance scores are lower."""
    min_missed_grid_score: float = 5.5
    """The strip comb score that indicates a missed grid. Beside the true grid, the scene's echoes reach 5."""
    max_echo_fraction: float = 0.4
    """That limit rises to this fraction of the comb score of the strips that support the fit."""
    min_strip_fit_score: float = 7.0
    """The comb score from which the strips determine the seams' positions, and not only the pitch."""
    min_strip_width_px: float = 1.5
    """A narrower strip cannot be distinguished from the edge at a seam."""
    max_period_ratio: float = 1.35
    """The largest ratio of the scene's period to the pitch: an object at three times the lens-to-sensor gap."""
    min_period_difference_px: float = 0.5
    """The difference at which two periods are distinguishable."""
    max_agreement_offset_px: float = 0.8
    """Two fits agree if their seams are closer than this."""
    min_conflict_offset_px: float = 2.0
    """Two fits conflict if their seams are further apart than this."""
    max_skew: float = 0.012
    """The largest difference between the two axes' lattice vectors, as a fraction of the pitch."""
    seam_log_offset: float = 0.05
    """Added before the logarithm for seam detection, as a fraction of the intensity range."""
    strip_log_offset: float = 0.1
    """The same for strip detection."""
    min_ratio_intensity: float = 0.08
    """Darker pixels are excluded from vignetting ratios, as a fraction of the intensity range."""
    min_log_ratio_range: float = 0.1
    """A lens whose log intensity ratio varies less than this has no vignetting."""
    blur_sigma_px: float = 0.7
    """The blur that allows an image to be shifted by a fraction of a pixel."""
    gradient_tolerance: float = 0.05
    """The periodicity error that a slightly wrong period explains, as a fraction of the gradient."""
    error_floor_fraction: float = 0.3
    """Regions with less periodicity error than this fraction of the mean are downweighted."""
    strong_vignetting_level: float = 0.3
    """If a seam is darker than this fraction of a lens's center, the vignetting determines its position."""
    dark_gap_level: float = 0.12
    """If a seam is darker than this fraction of a lens's center, it is a gap and shows no step edge."""
    seam_margin_px: float = 2.0
    """The distance on each side of a seam that its step edge affects."""

    min_cell_correlation: float = 0.4
    """The correlation of adjacent cells' gradients above which a photograph was taken through a lens array."""

    # The extent of the array
    max_corner_error_px: float = 0.6
    """The largest distance between a measured corner and that of a pixel-aligned grid."""
    max_overhang: float = 0.15
    """How far a lens may extend beyond the image and still be included, in pitches."""
    min_row_brightness: float = 0.3
    """A darker row or column of lenses is outside the array, as a fraction of the median row."""
    min_dim_lens_brightness: float = 0.02
    """A lens that images only the edge of an object on black reaches this fraction of the brightest lens."""
    max_center_offset: float = 0.05
    """An array this close to the image's center is assumed to be centered, in pitches."""

    # Flat-field correction
    min_flat_field: float = 0.3
    """The lowest valid response, as a fraction of a lens's center. Dividing by less would amplify noise."""
    bright_lens_fraction: float = 0.05
    """The fraction of lenses, brightest first, that substitute for a missing white frame."""
    uniform_response_level: float = 0.8
    """Lenses whose response stays above this fraction of their center are treated as uniform."""

    # Hexagonal grids
    illumination_threshold: float = 0.6
    """A pixel is illuminated if it exceeds this fraction of the local maximum."""
    center_distance_fraction: float = 0.8
    """Pixels this far from any dark pixel form a lens's center, as a fraction of the lens radius."""
    min_hexatic_order: float = 0.8
    """The sixfold bond-orientational order of the lens centers, from 0 to 1."""
    min_illuminated_fraction: float = 0.4
    """The fraction of a lens that must be illuminated for it to be included."""
