"""Thresholds and working resolutions of the motion engine.

Unless a field states otherwise, lengths are pixels at the coarse resolution, intensities are sRGB values in [0, 1], and
pixel counts refer to one frame.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class EvidenceConfig:
    """Settings of the tests that confirm an obstruction. Losses, evidence and scores are in nats per pixel."""

    error_scale: float = 0.01
    "Scale of the Cauchy distribution of prediction errors."
    region_cost: float = 0.25
    "Loss reduction that a region must exceed to count as local evidence."
    max_opaque_loss: float = 1.5
    "Loss above which the frames do not show one rigid scene."
    min_occluder_score: float = 0.27
    "Score that confirms an occluder. A sharp reflection reaches about half of it."
    decisive_occluder_score: float = 1.0
    "Score above which an occluder is not compared with a reflection."
    min_local_occluder_evidence: float = 0.012
    "Local evidence that confirms a small occluder. A deep scene without one reaches about half of it."
    opacity_prior_weight: float = 2.0
    "Score that an occluder gains per fraction of the frame that the network predicts to be opaque."
    opaque_fraction_range: tuple[float, float] = (0.04, 0.1)
    "The largest such fraction that is typical of a reflection, and the smallest that is typical of a fence."
    min_relative_evidence: float = 0.004
    "Local evidence that confirms a reflection, as a fraction of the opaque scene's loss."
    noise_loss: float = 0.4
    "The least loss to which that fraction is applied."
    nonrigid_loss: float = 1.8
    "Loss above which the scene probably moves, so that the required evidence rises steeply."
    good_reflection_strength: float = 2.0
    "Multiple of that evidence below which a result is at best fair."
    sweep_strength: float = 10.0
    "Multiple of it above which frames are a sweep, although they resemble a fixed camera's."
    decisive_reflection_evidence: float = 0.15
    "Local evidence above which no other plane is searched for."
    min_second_layer_evidence: float = 0.03
    "Local evidence that confirms a reflection behind an occluder, whose removal leaves errors of its own."
    search_penalty: float = 0.01
    "Score by which a plane from the second search must beat those of the first."
    transparency_weight: float = 0.1
    "Evidence for a reflection per fraction of the frame whose intensity changes under an aligned texture."
    texture_correlation_range: tuple[float, float] = (0.5, 0.7)
    "Correlations between which a texture goes from changed to aligned."
    min_intensity_change: float = 0.017
    "Change between frames, under an aligned texture, above which light was added."
    transparency_noise: float = 0.15
    "Fraction of the frames in which an opaque scene may show such a change."
    max_flow_range: float = 4.0
    "Range of the flow in a small window, in pixels, above which the window has a depth edge."


@dataclass(frozen=True)
class DepthConfig:
    """Settings of the scene's depth map. Matching costs are in 0..1."""

    coarse_pixel_count: int = 28_000
    "Resolution at which the whole range of disparities is searched."
    range_padding: float = 0.1
    "Disparity that is searched beyond the range of the optical flow, as a fraction of the longer image side."
    max_label_count: int = 64
    "Number of disparities above which they are spaced by more than one pixel."
    plane_prior_weight: float = 0.1
    "Cost of the disparity that is farthest from the main plane."
    exclusion_radius: float = 0.5
    "Distance from an obstruction's disparity within which the scene is penalized, as a fraction of that disparity."
    exclusion_cost: float = 0.25
    "Cost of the obstruction's own disparity."
    coarse_penalties: tuple[float, float] = (0.2, 2.0)
    "Semi-global matching's costs of a step by one disparity, and of a larger jump, in the full search."
    fine_penalties: tuple[float, float] = (0.1, 0.8)
    "The same, in the refinement."
    edge_contrast: float = 12
    "Difference between adjacent 8-bit pixels at which the cost of a jump is halved."
    contrast_floor: float = 0.01
    "Local contrast below which detail is not amplified for matching."
    intensity_weight: float = 1.5
    "Weight of the intensity in the matched feature, relative to the normalized detail."


@dataclass(frozen=True)
class ReflectionConfig:
    """Settings of the reflection solver, and of the fusion after it. Weights are relative to the data term."""

    coarse_pixel_count: int = 7000
    "Resolution of the first iterations."
    iteration_count: int = 12
    "Conjugate gradient steps per iteration."
    noise_std: float = 0.004
    "Noise at the solver's resolution."
    alignment_error: float = 0.3
    "Expected misalignment of the scene, in pixels."
    outlier_exponent: float = 0.25
    "Exponent by which the weight of a large residual falls faster than under an L1 penalty."
    smoothness_weight: float = 0.05
    "Weight of the penalty on the reflection's gradients."
    scene_smoothness_weight: float = 0.025
    "Weight of the penalty on the scene's gradients."
    gradient_noise: float = 0.002
    "Intensity difference between adjacent pixels below which a gradient is noise."
    sparsity_exponent: float = 0.4
    "Exponent by which the penalty on strong gradients is reduced, so that each edge is assigned to one layer."
    sparsity_weight: float = 1e-4
    "Weight of the penalty on the reflection's intensity."
    bound_weight: float = 0.3
    "Weight of the penalty on a reflection that is negative or brighter than the frame."
    zero_quantile: float = 0.1
    "Fraction of the frame in which the reflection is assumed to be zero. Motion cannot reveal a uniform part."
    min_tone_curve_gain: float = 0.025
    "Gain in the explained fraction for which the camera's typical contrast is assumed."
    motion_damping: float = 0.03
    "Levenberg damping of the steps in the reflection's homographies."
    flow_smoothness: float = 0.15
    "Smoothness weight of both layers' flows, relative to the data term of a well-textured image."
    reflectance_penalties: tuple[float, float] = (0.6, 2.0)
    "Semi-global matching's costs of a step and of a jump in the reflectance, which ends at the edge of the glass."
    min_signal_to_noise: float = 2.5
    "Ratio to its noise below which an unconfirmed part of the reflection is zero. It is kept whole at twice that."
    max_noise: float = 0.004
    "Largest noise of the reflection, in linear light. Stronger detail is real, even if it is not confirmed."
    min_intensity: float = 0.02
    "Intensity of the reflection at which it half supports the fusion's change."
    min_transparency: float = 0.02
    "Transparency that fully supports it, if the reflection has no rigid motion."
    max_unsupported_change: float = 0.08
    "Change by fusion that is accepted without support. Twice as much is rejected entirely."
    depth_edge_fraction_range: tuple[float, float] = (0.3, 0.55)
    "Fractions of the frame near depth edges, between which they go from ignored to decisive where there is support."


@dataclass(frozen=True)
class OccluderConfig:
    """Settings of an occluder's mask. A pixel's score is the frames' vote, in -1..1, plus the priors."""

    opacity_threshold: float = 0.4
    "Predicted opacity above which a pixel is occluded, before the frames vote."
    min_fraction: float = 0.003
    "Fraction of the frame below which a detected occluder is attributed to the network's error."
    min_rigid_overlap: float = 0.35
    "An occluder is rigid if one mask explains this fraction of the occluded pixels of all frames."
    max_transmittance: float = 0.7
    "Largest fraction of the scene that an occluder transmits, as ink, dirt and blurred edges do."
    outlier_error: float = 0.14
    "Prediction error above which the scene is simply wrong, and a larger error is no further evidence."
    opacity_weight: float = 1.25
    "Score per unit of predicted opacity."
    neutral_opacity: float = 0.09
    "Predicted opacity that adds no score."
    density_weight: float = 0.6
    "Score that a pixel loses if its whole neighborhood is occluded."
    score_thresholds: tuple[float, float] = (0.15, 0.4)
    "Hysteresis thresholds: a region above the first is occluded if it reaches the second."
    flow_smoothness: float = 0.5
    "Smoothness weight of the occluder's flow, relative to the data term of a well-textured image."
    scene_flow_smoothness: float = 0.1
    "Smoothness weight of the scene's flow behind it, on the same scale."
    max_relative_disparity: float = 0.35
    "Disparity, from 0 at the scene's plane to 1 at the occluder's, above which a flow may have tracked the occluder."
    min_depth_gain: float = 0.2
    "Reduction of the matching loss, in nats, for which the depth map replaces the smooth flow."
    max_seam_error_ratio: float = 3.0
    "A replacement is rejected if its squared error beside the occluder exceeds this multiple of the local variance."
    min_visibility_sum: float = 0.03
    "Visibility, summed over the frames, below which a pixel was not observed even through an occluder's blurred edge."


@dataclass(frozen=True)
class MotionConfig:
    """Settings of the motion engine."""

    evidence: EvidenceConfig = EvidenceConfig()
    depth: DepthConfig = DepthConfig()
    occluder: OccluderConfig = OccluderConfig()
    reflection: ReflectionConfig = ReflectionConfig()
    light_field_reflection: ReflectionConfig = ReflectionConfig(
        smoothness_weight=0.07, scene_smoothness_weight=0.07, sparsity_weight=3e-4, zero_quantile=0.02, bound_weight=0.1
    )
    "The layers of a light field move so little that the priors decide more."

    # Working resolutions
    max_frame_count: int = 9
    "Maximum number of frames used. Longer sequences are subsampled evenly."
    coarse_pixel_count: int = 110_000
    "Resolution of motion estimation. It resolves a wire whose width is 1/500 of the frame's."
    low_resolution_pixel_count: int = 30_000
    "Resolution at which the models are compared, and the highest at which a sweep's reflection is solved for."
    weak_layer_pixel_count: int = 20_000
    "Resolution of the search for a faint or blurred reflection."
    light_field_pixel_count: int = 300_000
    "Maximum resolution of the reflection solver for a light field, whose layers move only a few pixels apart."
    fine_pixel_count: int = 750_000
    "Maximum resolution at which the occluder mask is refined."
    fusion_pixel_count_range: tuple[int, int] = (70_000, 200_000)
    "Resolution range of the final fusion. Higher resolutions remove no more reflection and preserve less scene."
    max_fused_pixel_count: int = 1_000_000
    "Resolution above which the detail behind a reflection comes from the reference frame alone."

    # Image model
    noise_std: float = 0.015
    "Intensity difference between frames that compression, resampling and gloss cause even without sensor noise."
    camera_contrast: float = 0.6
    "Contrast that a typical camera adds to the sRGB curve, as the first of `ToneCurve.tone_coefficients`."
    exposure_tolerance: float = 0.05
    "Relative difference in mean intensity between frames that errors in the exposure gains can explain."

    # Homography search
    max_displacement: float = 0.24
    "Maximum displacement between neighboring frames, as a fraction of the geometric mean of the image sides."
    max_affine_distortion: float = 0.25
    "Maximum rotation, in radians, or relative scaling between neighboring frames."
    min_frame_correlation: float = 0.12
    "Gradient correlation above which two frames show the same layer. Unrelated frames give about 0.06."
    min_second_layer_correlation: float = 0.1
    "Correlation of the first layer's residual gradients above which they form a second layer."
    min_relative_motion: float = 0.008
    "Minimum displacement between layers, as a fraction of the longer image side."
    max_camera_shake: float = 0.05
    "Maximum displacement of a handheld camera that is meant to be still, as a fraction of the longer image side."
    max_canvas_margin: float = 0.3
    "Maximum distance outside the reference frame at which the foreground is tracked, as a fraction of the image side."
    decisive_prominence_ratio: float = 2.0
    "Ratio of the two layers' scores above which the higher-scoring layer is unambiguously the scene."
    max_swapped_prominence_ratio: float = 3.5
    "Ratio of their prominence above which the less prominent layer is not tried as the scene behind a reflection."

    # Optical flow
    residual_flow_smoothness_factor: int = 20
    "Factor on the smoothness weight for the component of a flow that depth does not explain."

    # Reflections
    min_explained_fraction: float = 0.4
    "Fraction of the differences between a light field's views that a reflection must explain to be subtracted."
    min_single_layer_residual: float = 0.15
    "Fraction of a light field's detail that one opaque surface must leave unexplained for a reflection to be tested."
    max_two_layer_residual_ratio: float = 0.5
    "A light field has two layers if their residual is less than this fraction of the single-surface residual."
    inpainted_luminance_ratio: float = 0.9
    "A pixel that is clipped in every frame counts as inpainted if the scene has less than this fraction of its value."

    # Occluders
    occluded_fraction_threshold: float = 0.05
    "Fraction of the frame that must be predicted opaque for its edges to determine a plane."

    # Transient occluders
    min_transient_contrast: float = 0.1
    "Intensity by which a transient occluder makes one frame darker than the others, which must agree."
    min_transient_fraction: float = 0.035
    "Fraction of the differing pixels that must have that contrast for transient occluders to be detected."
    max_transient_coverage: float = 0.3
    "Maximum fraction of the frame that transient occluders with a common motion may cross. A fence crosses more."
    min_rigid_coverage: float = 0.6
    "Fraction of the transient occluders' area that a rigid occluder must cover to be preferred."
    alignment_tolerance: float = 0.5
    "Residual misalignment between aligned frames, in pixels."
    similarity_sigma: float = 1.5
    "Gaussian sigma, in pixels, of the window in which frames are compared."
    selection_sigma: float = 3.0
    "Gaussian sigma, in pixels, of the window in which one source frame is selected."
    context_distance_weight: float = 4.0
    "Weight of a frame's color distance from the surrounding scene, relative to its visibility nearby."
    min_seam_similarity: float = 0.05
    "Similarity in [0, 1] below which a boundary between two source frames is a visible seam."
    max_relative_seam_length: float = 0.6
    "A transient occluder is not removed if the seams behind it are longer than this fraction of its width."

    # Assessment
    max_depth_edge_fraction: float = 0.42
    "Maximum fraction of the frame near depth edges, where a reflection is only partly removed, in a good result."
    max_single_frame_fraction: float = 0.5
    "Maximum fraction of the occluded pixels that a good result may take from a single frame."
    reflection_error_ratio_thresholds: tuple[float, float] = (0.6, 0.9)
    "Predicted error divided by the reflection's magnitude, above which a result is fair, and poor."
    occluder_error_ratio_thresholds: tuple[float, float] = (0.25, 0.5)
    "Disagreement of the unoccluded frames divided by the occluder's contrast, above which a result is fair, and poor."
    inpainted_fraction_thresholds: tuple[float, float] = (0.045, 0.1)
    "Fraction of the pixels that no frame observed, above which a result is fair, and poor."
