"""The thresholds of object recognition."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RecognitionConfig:
    """The thresholds of recognition. Those of the decision were tuned on the ORL faces (Olivetti Research Laboratory).

    Lengths in working pixels refer to the resampled image in which an object is `object_size` pixels wide or high.
    Distances are descriptor distances from 0 to 1, and margins are differences of their natural logarithms.
    """

    # Descriptors and matching
    object_size: int = 60
    """The longer side of the objects' bounding box, in working pixels."""
    background_level: float = 0.03
    """Pixels darker than this fraction of the image's maximum are background."""
    gradient_sigma: float = 0.8
    """The standard deviation of the blur before differentiation, in working pixels."""
    pooling_sigma: float = 1.5
    """The standard deviation of the window that pools the gradients of one orientation, in working pixels."""
    contrast_sigma: float = 4.0
    """The standard deviation of the window of contrast normalization, in working pixels."""
    max_global_shift: int = 10
    """The largest offset of the object from its enrolled position, in working pixels."""
    max_block_shift: int = 4
    """The largest additional offset of each descriptor block, in working pixels."""
    rotation_angles: tuple[float, ...] = (-20, -10, 10, 20)
    """The rotations that are tried in addition to zero, in degrees."""
    max_rotated_distance_ratio: float = 0.9
    """A rotation is accepted only if its distance is below this fraction of the unrotated distance."""
    min_cell_visibility: float = 0.75
    """The fraction of a cell's pooling window that must be visible for the cell to be compared."""
    max_size_ratio: float = 2.0
    """Templates whose longer sides differ by more than this factor are compared at separate working resolutions."""
    max_small_object_fraction: float = 0.6
    """An object is small if its foreground, with margins, is shorter than this fraction of its size group's box."""
    max_refined_count: int = 8
    """How many of the nearest small objects of a size group are compared again at their own resolution."""
    min_relative_visibility: float = 0.25
    """A size group is not scored if its visible fraction is below this fraction of the most visible group's."""

    # Open-set decision
    impostor_distance: float = 0.11
    """The typical distance between the faces of two people."""
    virtual_impostor_count: int = 2
    """How many labels at `impostor_distance` are added to the gallery's, so that one label can be tested too."""
    max_impostor_distance: float = 0.13
    """The cap on the other labels' typical distance. Without it, dissimilar labels would admit any similar impostor."""
    distance_floor: float = 0.005
    """The distance that resampling alone causes. It is added to distances before their logarithm is taken."""
    margin_std_count: float = 3.5
    """The required margin is this many standard deviations above the mean margin of impostors."""
    min_calibration_entries: int = 8
    """The number of gallery entries that calibration of the margin requires."""
    min_margin: float = 0.55
    """The lower bound of the required margin."""
    duplicate_margin: float = 0.8
    """A larger impostor margin means that one object has two labels. It is also the required margin's upper bound."""
    ambiguity_margin: float = 0.1
    """A match within this margin of the threshold or of the second best label is ambiguous."""
    min_visible_fraction: float = 0.5
    """The fraction of the object that must be visible for a good grade."""
    min_correlation_peak: float = 0.9
    """The normalized correlation at which the paper's method accepts a label."""
    ambiguity_peak_difference: float = 0.02
    """A correlation peak this close to `min_correlation_peak` or to the second best label's peak is ambiguous."""

    # Locating the object
    object_depth_ratio: float = 0.85
    """Surfaces whose distance ratio to the object lies between this value and its inverse belong to the object."""
    plane_half_widths: tuple[float, ...] = (0.08, 0.16)
    """The half-widths of the disparity intervals in which objects are searched for, as fractions of the disparity."""
    min_object_fraction: float = 0.02
    """The fraction of the frame by which an object's disparity interval must exceed both adjacent intervals."""
    max_size_error: float = 0.05
    """A disparity is refined if half a step of the plane sweep changes the object's size by more than this fraction."""
    foreground_tail_fraction: float = 0.05
    """The fraction of a template's squared contrast with its border that may lie beyond each side of its foreground."""
    foreground_margin: float = 0.25
    """The margin that is added to each side of the foreground, as a fraction of its longer side."""
    min_backdrop_fraction: float = 0.5
    """The fraction of a lens array's frame around the object that must be textured to count as a backdrop."""
    min_occupancy_fraction: float = 0.3
    """Rows and columns with fewer object pixels than this fraction of the maximum are outside the bounding box."""
    gradient_scale_fraction: float = 0.02
    """The gradient scale is the magnitude that this fraction of the pixels exceeds."""
    min_relative_gradient: float = 0.125
    """A pixel is textured if its gradient magnitude exceeds this fraction of the gradient scale."""
    occluder_depth_ratio: float = 0.7
    """The paper's method removes what is nearer than this fraction of the object's distance. Its depth is coarse."""

    # Inpainting from templates
    inpainting_template_count: int = 12
    """The number of nearest templates that contribute detail."""
    detail_sigma_factor: float = 1.5
    """The high-pass filter's standard deviation, as a multiple of a hole pixel's mean distance to a valid pixel."""
    context_sigma_fraction: float = 0.07
    """How much wider the fitting window around the holes is than that filter, as a fraction of the image height."""
    min_context_weight: float = 0.1
    """The local alignment uses the pixels whose weight in that window exceeds this fraction of the maximum."""
    max_affine_deviation: float = 0.25
    """The largest accepted deviation of any entry of an alignment's 2 x 2 matrix from the identity."""

    @property
    def search_border(self) -> int:
        """The border that matching needs on each side of the object, in working pixels."""
        return self.max_global_shift + 2 * self.max_block_shift

    @property
    def search_window_scale(self) -> float:
        """The size of the window that matching reads, as a multiple of the object's size."""
        return 1 + 2 * self.search_border / self.object_size
