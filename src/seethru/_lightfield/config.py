"""The thresholds of the light-field engine.

The docstrings use four units:

- Pixels of parallax: the relative displacement of two points in the outermost view. Depth differences in this unit do
  not depend on the number of views or on the geometry.
- Levels: 1/255 of the reference view's intensity range.
- Cost: from 0, where all rays agree, to 1.
- Labels: the indices of the planes of a plane sweep.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class LightFieldConfig:
    """The thresholds, grouped by the stage that uses them."""

    # Several stages
    min_layer_parallax: float = 2.5
    """Pixels of parallax from which one surface counts as occluding another."""
    object_depth_ratio: float = 0.85
    """Ratio of distances, nearer to farther, above which two surfaces belong to one object."""
    min_occluder_fraction: float = 0.002
    """Smallest occluder, as a fraction of the frame or of the rays."""
    min_enclosed_fraction: float = 0.8
    """Fraction of a textureless region's boundary that must be occluder for its interior to be occluder too."""
    max_unseen_fraction: float = 0.4
    """Fraction of the area behind an object. If more is seen by no view, the object is the subject and is kept."""
    min_hidden_detail_ratio: float = 0.1
    """The scene's detail power behind an object relative to its mean, below which the object hides nothing."""
    min_hidden_contrast_ratio: float = 0.1
    """The scene's contrast behind a solid object relative to the object's own, below which it hides nothing."""
    min_foreground_object_fraction: float = 0.02
    """Smallest subject, as a fraction of the frame."""
    max_object_outline_ratio: float = 20.0
    """Squared perimeter relative to that of a disc of equal area, above which a region is foliage."""
    max_framed_object_outline_ratio: float = 3.5
    """The same ratio, below which an object inside the frame is the subject even if the views see behind it."""
    min_views_for_fixed_pattern: int = 16
    """Number of views from which their mean is the sensor's fixed pattern rather than the scene."""
    min_peak_significance: float = 7.0
    """Standard deviations of chance agreement by which a plane's focus score must stand out."""
    window_size: int = 11
    """Side in pixels of a corner's tracking window, and of other local windows."""

    # Rig calibration
    max_view_count: int = 49
    """Number of views that are calibrated and gathered from."""
    max_corner_count: int = 200
    """Number of corners that are tracked."""
    corner_spacing_ratio: float = 0.4
    """Minimum distance between corners, as a fraction of the spacing of a uniform distribution."""
    min_corner_quality: float = 0.003
    """Minimum corner response, as a fraction of the strongest."""
    min_track_count: int = 12
    """Number of corners below which the input geometry is not corrected."""
    min_track_error: float = 0.05
    """Lower bound on the assumed error of a track, in pixels."""
    inlier_quantile: float = 0.25
    """Quantile of the track errors that rates a fit. It is low because in dense occlusion most corners mix motions."""
    max_stretch_residual_ratio: float = 0.8
    """Residual of a rescaled baseline relative to that of a shift, below which the former initializes a view."""
    axis_transform_margin: float = 0.02
    """Fraction of the motion that another axis order must explain, beyond twice what the input order explains."""
    min_gain_difference: float = 0.015
    """Relative difference in brightness below which views are not equalized."""
    min_view_brightness: float = 0.4
    """Brightness relative to the reference view, below which a view is excluded."""
    max_baseline_shortfall: float = 0.08
    """Fraction by which outer views may move less than their baseline predicts before they are excluded."""

    # Matching
    coarse_pixel_count: int = 66_000
    """Number of pixels to which views are downsampled for coarse matching."""
    max_neighbor_disparity: float = 48.0
    """Search range in pixels between neighboring views of up to 1024 pixels. It grows with larger views."""
    alias_penalty: float = 0.25
    """Cost added at the ends of that range, against false matches of periodic patterns."""
    alias_fraction: float = 0.05
    """Fraction of the coarse disparities at each extreme that may be false, and so exclude no view."""
    min_coarse_cost_margin: float = 0.3
    """Cost by which a coarse match must be below the pixel's mean cost to be reliable."""
    uniqueness_radius: int = 3
    """Labels around a coarse match that the uniqueness check ignores."""
    range_margin_fraction: float = 0.06
    """Margin at each end of the coarse disparity range, as a fraction of that range."""
    min_range_margin: float = 0.3
    """Lower bound on that margin, in pixels of the coarse views."""
    max_parallel_angle: float = 0.02
    """Rotation in radians up to which views count as sharing the plane at infinity."""
    min_parallax_span: float = 7.0
    """Minimum sweep range in pixels of parallax. Even a flat scene needs wrong planes to measure confidence against."""
    plane_spacing: float = 0.8
    """Pixels of parallax between adjacent planes."""
    max_swept_view_count: int = 25
    """Number of views in a plane sweep. The kernel's accumulators hold at most 32."""
    noise_quantile: float = 0.12
    """Quantile of the matching errors that is taken as the noise."""
    noise_tolerance: float = 3.0
    """Multiple of the noise level at which the difference between two rays is truncated."""
    misalignment_tolerance: float = 0.5
    """Pixels of misalignment whose effect on intensity is added to that truncation threshold."""
    hidden_tolerance_factor: float = 2.0
    """Factor on the truncation threshold where the reference view does not see the point."""
    unobserved_cost: float = 0.6
    """Cost of a point that no ray reaches."""
    half_aperture_weight: float = 0.25
    """Weight, from 0 to 1, of the half of the aperture with the lowest cost."""
    sgm_step_penalty: float = 0.25
    """Cost of a change of one label between neighboring pixels."""
    sgm_jump_penalty: float = 2.5
    """Cost of a larger change. It is doubled for a hidden surface."""
    sgm_edge_contrast: float = 5.0
    """Contrast in levels that halves `sgm_jump_penalty`."""
    plausible_cost_fraction: float = 0.5
    """Fraction of the interval from a pixel's selected cost to the maximum, below which another plane is plausible."""
    min_confidence: float = 0.2
    """Confidence, from 0 to 1, above which a disparity is supported by the pixel's own texture."""
    outlier_fraction: float = 0.02
    """Fraction of outliers: of the confident pixels at each end of their range, and of an object's area."""
    max_opposite_sign_fraction: float = 0.1
    """Fraction of the confident pixels. If more have each sign of disparity, zero disparity is not infinity."""
    min_reversed_vote_ratio: float = 1.3
    """Ratio of occlusion votes from which smaller disparities count as nearer."""

    # Disparity refinement
    min_discontinuity_parallax: float = 1.2
    """Pixels of parallax from which neighboring pixels lie on different surfaces."""
    outlier_noise_ratio: float = 6.0
    """Multiple of the noise level at which a ray's weight falls to a quarter."""
    detail_split_sigma: float = 1.0
    """Standard deviation in pixels of the blur that separates fine detail from coarse detail."""
    regression_window_size: int = 7
    """Side in pixels of the window over which the residual of the gradient regression is measured."""
    noise_gradient_power: float = 1.5
    """Gradient power due to noise, as a multiple of that residual. Neighboring views share some of their noise."""
    min_information: float = 3.0
    """Inverse variance, in pixels of parallax, from which a pixel needs no slanted-plane prior."""
    max_clutter_fraction: float = 0.06
    """Fraction of nearby pixels on a large discontinuity, above which no slanted plane is used."""
    smoothness_weight: float = 30.0
    """Inverse variance, in pixels of parallax, of the difference between neighboring pixels."""
    min_plane_error: float = 0.1
    """Lower bound on a surface's deviation from its slanted plane, in pixels of parallax."""
    plane_error_factor: float = 4.0
    """That deviation as a multiple of the deviation of confident pixels from their neighbors."""
    plane_outlier_cost: float = 0.055
    """Cost of a pixel that contradicts its slanted plane. Selecting no plane costs half as much."""
    plane_edge_contrast: float = 1.5
    """Contrast, as a multiple of the noise level, that halves the cost of changing slanted planes."""
    guide_sigma: float = 0.7
    """Standard deviation in pixels of the blur before that contrast is measured."""
    textureless_noise_ratio: float = 1.5
    """Multiple of the noise level within which nearby pixels have the color of one textureless surface."""
    min_ramp_ratio: float = 0.2
    """Depth change within 3 pixels relative to that within 15, above which it is a blurred discontinuity."""

    # An occluder in the reference view
    min_detached_parallax: float = 3.5
    """Pixels of parallax in front of the background from which a pixel is detached from it."""
    background_step_penalty: float = 0.4
    """Like `sgm_step_penalty`, for the background's sweep over every second plane."""
    max_rim_fraction: float = 0.06
    """Widest rim of a solid object that other views see behind, as a fraction of the shorter image side."""
    max_object_width_fraction: float = 0.4
    """Widest solid object, as a fraction of the image width. Anything wider is ground."""
    solid_pixel_weight: float = 0.16
    """Weight of a solid pixel against a depth cut, relative to that of a detached pixel in its favor."""
    near_best_cut_ratio: float = 0.9
    """Fraction of the best depth cut's score from which other cuts count as equally good."""
    min_grounded_outline_fraction: float = 0.5
    """Fraction of an object's outline at the cut that must continue smoothly for it to be connected to the ground."""
    min_grounded_outline_length: float = 0.1
    """Lower bound on the length of that smooth outline, as a fraction of the shorter image side."""
    layer_extension_size: int = 9
    """Side in pixels of the window by which a farther occluder layer is extended behind a nearer one."""
    min_mask_fill_fraction: float = 0.05
    """Fraction of a loosely drawn mask that the occluder is assumed to fill."""
    min_difference_ratio: float = 3.5
    """Multiple of the noise by which an occluder's pixel, or an outlier, differs from the scene."""
    soft_edge_decay: float = 1.6
    """Factor by which that difference falls over two pixels inside an occluder's soft edge."""
    max_edge_width: int = 10
    """Widest soft edge, in pixels."""
    target_ray_count: int = 8
    """Number of unoccluded rays at which gathering stops for a pixel."""
    min_ray_count: float = 2.5
    """Number of unoccluded rays below which a pixel is checked against the median of its neighbors."""

    # Dense occlusion, such as a forest canopy
    dense_discontinuity_fraction: float = 0.84
    """Fraction of the textured pixels next to a depth discontinuity, above which occlusion is dense."""
    dense_max_confident_fraction: float = 0.55
    """Confident fraction of those pixels above which it is not. A fine mesh is as discontinuous, but matches well."""
    unmatched_discontinuity_fraction: float = 0.6
    """Replaces `dense_discontinuity_fraction` if almost no pixel is confident. Otherwise it raises a diagnostic."""
    band_pass_sigma: float = 0.7
    """The matched band lies between Gaussian blurs of this standard deviation in pixels and of three times it."""
    focus_pooling_sigma: float = 7.0
    """Standard deviation in pixels over which focus scores are pooled."""
    max_peak_width: int = 17
    """Widest focus peak, in planes. A wider one comes from an edge parallel to the camera path."""
    min_ground_support: float = 3.0
    """Summed weight below which the farthest focus peaks may be chance. A barely significant peak has the weight 1."""
    max_chance_support: float = 0.05
    """Such peaks are ignored if they have less than this fraction of the weight of the next surface."""
    ground_search_range: tuple[float, float] = (1 / 6, 2.5)
    """Range of the ground's displacement over the entire camera path, in frames."""
    ground_relief_fraction: float = 0.12
    """Height range of the ground, as a fraction of its disparity."""
    ground_biweight_cutoff: float = 0.7
    """Height at which a point's biweight reaches zero, as a fraction of the relief."""
    ground_slope_penalty: float = 0.1
    """Penalty in reliefs of height per squared relief of slope over the frame."""
    ground_slope_ridge: float = 4.0
    """Ridge weight on the ground's slope, in units of focus peaks at the frame's corner."""
    max_pose_shift_fraction: float = 0.04
    """Largest shift that aligns a view on the ground, as a fraction of the shorter image side."""
    max_pose_rotation_degrees: float = 1.0
    """Largest rotation that aligns a view on the ground."""
    occlusion_view_count: int = 5
    """Number of views, including itself, from which each view's occluded rays are estimated."""
    occluded_ray_weight: float = 0.05
    """Weight of an occluded ray in the integral image. It is not zero, because matching misses small gaps."""

    # Lens arrays
    trial_step: float = 1.3
    """Pixels by which the outermost ray through a point moves between trial planes."""
    gradient_clip_factor: float = 2.0
    """Multiple of the median gradient at which gradients are clipped."""
    layer_residual_range: tuple[float, float] = (0.004, 0.12)
    """Bounds on the focus score that a subtracted layer leaves at other depths, as fractions of its strength."""
    peak_exclusion_radius: float = 1.5
    """Distance from a layer, in trial steps, within which no other layer is searched for."""
    comparable_peak_ratio: float = 0.4
    """Fraction of the highest peak from which a nearer peak is selected first."""
    min_remaining_peak_ratio: float = 0.3
    """Fraction of a peak's initial height that must remain after other layers are subtracted."""
    min_reliable_layer_strength: float = 0.02
    """Focus score that chance and periodic patterns do not reach."""
    weak_layer_strength: float = 0.001
    """Focus score that crosstalk between real lenses reaches. Only one weaker layer is found, and it is verified."""
    min_visible_ray_fraction: float = 0.03
    """Fraction of the rays that must reach a plane for it not to be a false peak."""
    convergence_tolerance: float = 0.1
    """Disparity update, in pixels of defocus, below which depth refinement stops."""
    min_defocus_error_ratio: float = 1.1
    """Factor by which the error must grow at `min_layer_parallax` from a real plane."""
    min_solid_error_ratio: float = 1.75
    """Error of a point's rays against the object, relative to their variance, above which the point is solid."""
    pooled_ray_count: int = 24
    """Number of rays from which a variance is estimated."""
    max_ray_error_ratio: float = 12.0
    """Value at which a ray's normalized squared error is clipped before averaging."""
    max_inlier_deviation: float = 2.5
    """Standard deviations from the object within which a possibly occluded ray is kept."""
    min_backdrop_detail_ratio: float = 0.3
    """A layer's detail power at the border of the field of view relative to its mean, above which it is a backdrop."""
    min_copy_correlation: float = 0.4
    """Correlation of the gradients on two planes, above which the farther shows a defocused copy of the nearer."""
    surface_depth_range: float = 2.0
    """Factor by which a pixel may be nearer or farther than the main object, even if no layer was found there."""
    sub_aperture_noise_level: float = 2.0
    """Typical difference in levels between two sub-aperture views of one point."""
    off_plane_cost: float = 0.04
    """Cost added to a depth next to the plane of a kept object. It grows with the distance from that plane."""

    # Diagnostics
    min_confident_fraction: float = 0.15
    """Fraction of the textured pixels that must be confident for the views to count as matched."""
    max_sparse_view_count: int = 4
    """Number of views up to which finding no occluder is graded only "fair"."""
    max_baseline_error: float = 0.3
    """Largest error in the motion of the nearest views, as a fraction of their baselines."""
    max_pose_drift: float = 5.0
    """Largest correction of posed views, in pixels, that does not lower the grade."""
    max_ray_scatter: float = 0.25
    """Largest deviation among the rays that replace an occluder, as a fraction of the removed contrast."""
    max_unexplained_variance: float = 0.05
    """Largest fraction of an object's variance that its plane may leave unexplained."""
    max_surface_residual: float = 0.08
    """Largest fraction of the reference view's detail power that the outer views of an opaque surface may lack."""
    textured_fraction: float = 0.3
    """Fraction of the image, with the most detail, on which that residual is measured."""
    surface_residual_quantile: float = 0.25
    """Quantile of that residual that is used. It is low because occlusion boundaries raise part of any image."""
    max_inpainted_fraction: float = 0.1
    """Largest fraction of the image that may be occluded in every view without lowering the grade."""
    poor_grade_factor: float = 2.5
    """Multiple of any of these limits from which the grade is "poor" rather than "fair"."""
