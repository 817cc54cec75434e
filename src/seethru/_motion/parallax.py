"""The epipolar geometry of a sweep, in plane-plus-parallax form.

Once the frames are aligned on a plane, a static point at normalized position p moves in frame n by

    u_n(p) = q_n(p) + disparity(p) (t_n - z_n p)

where (t_n, z_n) is the frame's epipole and q_n is a quadratic correction of its homography. The epipoles and
corrections are fitted to sampled optical flow by robust alternating least squares.

References:
    Irani, Anandan and Cohen, "Direct recovery of planar-parallax from multiple frames", 2002.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from seethru._core.arrays import Array, Shape, quantize_image, to_float32
from seethru._imgproc.filters import apply_gaussian_blur, compute_gradient, map_stack, resize_image
from seethru._imgproc.warping import make_pixel_grid
from seethru._motion.layer_motion import remap_image, remap_weight

_SAMPLE_COUNT = 2500
_PROPOSAL_COUNT = 60
_FIT_TOLERANCES_PX = (1.5, 1.0, 1.0, 0.7, 0.7, 0.5, 0.5, 0.5)
_GRADIENT_NOISE = 0.006  # sRGB per pixel
_RANGE_QUANTILES = (0.004, 0.996)
_NODE_SHAPE = (24, 24)
_EXCLUSION_RADIUS = 0.4  # around an obstruction's flow, as a fraction of its length
_PLANE, _EPIPOLE = slice(0, 8), slice(8, 11)  # the terms of the basis
# Where the samples leave it open, the correction is zero and the epipole is a sideways translation.
_RIDGE = np.diag([0.1] * 6 + [1.0] * 4 + [30.0])
_IS_TRANSLATION = np.array([0] * 8 + [1, 1, 0])


@dataclass(frozen=True, eq=False)
class ParallaxModel:
    """The flows that a rigid scene can have, between frames that are aligned on a plane.

    Attributes:
        plane_flows: (N, h, w, 2) flows at zero disparity, in pixels. They span the frame, at any resolution.
        directions: Likewise, the flows per unit of disparity. The largest are about one pixel long.
        disparity_range: The smallest and the largest disparity that the optical flow shows.
    """

    plane_flows: Array
    directions: Array
    disparity_range: tuple[float, float]

    def resample_flows(self, shape: Shape) -> tuple[Array, Array]:
        """Return `plane_flows` and `directions` at the resolution `shape`, in the same units."""
        plane_flows, directions = (
            np.stack([resize_image(flow, shape) for flow in flows]) for flows in (self.plane_flows, self.directions)
        )
        return plane_flows, directions

    def project_flows(self, flows: Array) -> tuple[Array, Array]:
        """Return the disparity that best explains (N, h, w, 2) `flows`, and the RMS residual, on a coarse grid."""
        offsets = np.stack([resize_image(flow, _NODE_SHAPE) for flow in flows]) - self.plane_flows
        disparity = np.einsum("nyxk,nyxk->yx", offsets, self.directions)
        disparity /= np.einsum("nyxk,nyxk->yx", self.directions, self.directions) + 1e-9
        residuals = offsets - self.directions * disparity[..., None]
        return disparity, np.sqrt(np.einsum("nyxk,nyxk->yx", residuals, residuals) / (len(flows) - 1))


def compute_dense_flows(luminance: Array) -> Array:
    """Return the (N, h, w, 2) optical flow from the first of (N, h, w) sRGB frames to each, by dense inverse search."""
    reference = quantize_image(luminance[0], np.uint8)

    def compute_flow(index: int) -> Array:
        if index == 0:
            return np.zeros((*reference.shape, 2), np.float32)
        estimator = cv2.DISOpticalFlow_create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
        estimator.setVariationalRefinementIterations(2)
        return estimator.calc(reference, quantize_image(luminance[index], np.uint8), None)

    return map_stack(compute_flow, len(luminance))


@dataclass(frozen=True, eq=False)
class FlowSamples:
    """Optical flow at S points of M = N - 1 frames.

    Attributes:
        shape: The height and width of the frames.
        stride: The spacing of the points, in pixels.
        flows: (M, S, 2) displacements in pixels.
        confidence: (M, S) in 0..1.
        whitening: (S, 2, 2) square roots of the structure tensors. An edge constrains the flow only across itself, so
            residuals are measured after this transform.
    """

    shape: Shape
    stride: int
    flows: Array
    confidence: Array
    whitening: Array


def sample_flows(luminance: Array, weights: Array) -> FlowSamples:
    """Measure the optical flow from the reference frame, on a sparse grid.

    Args:
        luminance: (N, h, w) sRGB frames that are aligned on a plane, the reference first.
        weights: (N, h, w), zero where a frame does not show the scene.
    """
    height, width = luminance.shape[1:]
    stride = max(1, round((height * width / _SAMPLE_COUNT) ** 0.5))
    flows = compute_dense_flows(luminance)
    eigenvalues, eigenvectors = np.linalg.eigh(
        _subsample_maps(_compute_structure_tensors(luminance[0], weights[0])[None], stride)[0]
    )
    return FlowSamples(
        shape=(height, width),
        stride=stride,
        flows=_subsample_maps(flows[1:], stride),
        confidence=_subsample_maps(_compute_flow_confidence(luminance, weights, flows), stride),
        whitening=np.sqrt(eigenvalues.clip(0))[..., None] * eigenvectors.swapaxes(1, 2),
    )


def fit_parallax_model(samples: FlowSamples, excluded_flows: Array | None) -> ParallaxModel:
    """Fit the epipolar geometry to sampled flow.

    Args:
        samples: From `sample_flows`.
        excluded_flows: (N, h, w, 2) flows of an obstruction. Samples that move like it are ignored.
    """
    confidence = samples.confidence
    if excluded_flows is not None:
        excluded = _subsample_maps(excluded_flows[1:], samples.stride)
        distances = np.linalg.norm(samples.flows - excluded, axis=2)
        confidence = confidence * (distances > _EXCLUSION_RADIUS * np.linalg.norm(excluded, axis=2))
    points = _normalize_points(samples.shape)
    basis = samples.whitening @ _build_basis(_subsample_maps(points[None], samples.stride)[0])
    targets = np.einsum("sij,nsj->nsi", samples.whitening, samples.flows)
    coefficients = np.zeros((len(targets), basis.shape[2]))
    coefficients[:, _EPIPOLE][:, :2] = _propose_epipoles(samples, targets, confidence)

    weights = confidence
    for tolerance in _FIT_TOLERANCES_PX:
        directions = np.tensordot(coefficients[:, _EPIPOLE], basis[..., _EPIPOLE], (1, 2))
        offsets = targets - np.tensordot(coefficients[:, _PLANE], basis[..., _PLANE], (1, 2))
        information = np.einsum("ns,nsi,nsi->s", weights, directions, directions)
        disparity = np.einsum("ns,nsi,nsi->s", weights, directions, offsets) / (information + 1e-3)
        errors = np.square(offsets - directions * disparity[:, None]).sum(2)
        # A point that is an outlier in one frame is suspect in all.
        errors = (errors + (confidence * errors).sum(0) / (confidence.sum(0) + 1e-6)) / 2
        weights = confidence / np.square(1 + errors / tolerance**2)
        design = np.concatenate([basis[..., _PLANE], basis[..., _EPIPOLE] * disparity[:, None, None]], 2)
        design = design.reshape(-1, basis.shape[2])
        for index, frame_weights in enumerate(weights):
            weighted_design = design.T * np.repeat(frame_weights, 2)
            prior_mean = coefficients[index] * _IS_TRANSLATION
            coefficients[index] = np.linalg.solve(
                weighted_design @ design + _RIDGE, weighted_design @ targets[index].ravel() + _RIDGE @ prior_mean
            )
        scale = max(np.linalg.norm(coefficients[:, _EPIPOLE], axis=1).max(), 1e-6)
        coefficients[:, _EPIPOLE] /= scale
        disparity *= scale

    support = weights.mean(0) * information / (information + 0.3) + 1e-9
    low, high = np.quantile(disparity, _RANGE_QUANTILES, weights=support, method="inverted_cdf")
    node_basis = _build_basis(resize_image(points, _NODE_SHAPE).reshape(-1, 2))

    def expand_flows(terms: slice) -> Array:
        nodes = np.tensordot(coefficients[:, terms], node_basis[..., terms], (1, 2)).reshape(-1, *_NODE_SHAPE, 2)
        return to_float32(np.concatenate([np.zeros_like(nodes[:1]), nodes]))

    return ParallaxModel(expand_flows(_PLANE), expand_flows(_EPIPOLE), (float(low), float(high)))


def _subsample_maps(maps: Array, stride: int) -> Array:
    """Return (N, S, ...) samples of (N, h, w, ...) `maps`."""
    return maps[:, stride // 2 :: stride, stride // 2 :: stride].reshape(len(maps), -1, *maps.shape[3:]).astype(float)


def _normalize_points(shape: Shape) -> Array:
    center = (np.array(shape[::-1], np.float32) - 1) / 2
    return (make_pixel_grid(shape) - center) / center.max()


def _build_basis(points: Array) -> Array:
    """Return the (S, 2, 11) flows of a homography's 8 small changes, and of an epipole's 3 entries."""
    x, y = points.T
    one, zero = np.ones_like(x), np.zeros_like(x)
    flow_x = [one, x, y, zero, zero, zero, x * x, x * y, one, zero, -x]
    flow_y = [zero, zero, zero, one, x, y, x * y, y * y, zero, one, -y]
    return np.array([flow_x, flow_y]).transpose(2, 0, 1)


def _compute_structure_tensors(image: Array, weight: Array) -> Array:
    """Return (h, w, 2, 2) tensors whose trace is near 1 wherever the image has more than noise."""
    gradient = compute_gradient(image) * weight[..., None]
    x, y = gradient[..., 0], gradient[..., 1]
    xx, xy, yy = (apply_gaussian_blur(product, 2) for product in (x * x, x * y, y * y))
    return (np.dstack([xx, xy, xy, yy]) / (xx + yy + _GRADIENT_NOISE**2)[..., None]).reshape(*image.shape, 2, 2)


def _compute_flow_confidence(luminance: Array, weights: Array, flows: Array) -> Array:
    """Return (N - 1, h, w) in 0..1: the correlation of each warped frame's detail with the reference frame's."""
    grid = make_pixel_grid(luminance.shape[1:])
    reference = luminance[0] - apply_gaussian_blur(luminance[0], 2)

    def compute_confidence(index: int) -> Array:
        coordinates = grid + flows[index + 1]
        warped = remap_image(luminance[index + 1], coordinates)
        warped -= apply_gaussian_blur(warped, 2)
        error = apply_gaussian_blur(np.square(warped - reference), 2)
        energy = apply_gaussian_blur(np.square(warped) + np.square(reference), 2)
        weight = apply_gaussian_blur(weights[0] * remap_weight(weights[index + 1], coordinates), 2)
        return np.square(weight * (1 - error / (energy + 1e-9)).clip(0))

    return map_stack(compute_confidence, len(flows) - 1)


def _propose_epipoles(samples: FlowSamples, targets: Array, confidence: Array) -> Array:
    """Return the (M, 2) flows of the one corner whose direction of motion explains the most other samples."""
    lengths = np.linalg.norm(samples.flows, axis=2).max(0)
    cornerness = np.square(samples.whitening[:, 0]).sum(1)
    odds = confidence.min(0) * cornerness * np.minimum(lengths, 3) ** 2 + 1e-12
    indices = np.random.default_rng(0).choice(len(odds), _PROPOSAL_COUNT, p=odds / odds.sum())
    proposals = (samples.flows[:, indices] / (lengths[indices, None] + 1e-9)).swapaxes(0, 1)
    tensors = samples.whitening.swapaxes(1, 2) @ samples.whitening
    moments = np.einsum("sij,nsi,ns->nsj", samples.whitening, targets, confidence)
    projections = np.tensordot(proposals, moments, ((1, 2), (0, 2)))
    outer_products = proposals[..., :, None] * proposals[..., None, :]
    information = np.tensordot(outer_products, confidence[..., None, None] * tensors, ((1, 2, 3), (0, 2, 3)))
    errors = np.einsum("ns,nsi,nsi->s", confidence, targets, targets) - np.square(projections) / (information + 0.02)
    return proposals[np.log1p(errors.clip(0) / len(targets)).clip(0, 2).sum(1).argmin()]
