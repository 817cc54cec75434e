"""The fitted linear mixing model of a set of images, and the metrics of the fit.

The field names are keys in saved models and reports, so they must not change. In shapes, N is the number of images, K
the number of layers and C the number of channels."""

from dataclasses import dataclass, replace

import numpy as np

from seethru._core.arrays import Array
from seethru._core.images import Tone
from seethru._core.srgb import IDENTITY_TONE_COEFFICIENTS, ToneCoefficients
from seethru._core.tone_curve import ToneCurve


@dataclass(frozen=True, eq=False, kw_only=True)
class LayerModel:
    """The parameters that convert images from one rig into layers, at a constant scale.

    The matrices are defined at the nodes of a grid that spans the frame from corner to corner, and are interpolated
    between them. A spatially constant mixing has one node.

    Attributes:
        mixing: (rows, columns, C, N, K) weight of each layer in each image, in linear light.
        unmixing: (rows, columns, C, K, N) matrices; the layers are `unmixing @ linear_images - black`.
        black: (C, K) black level of each layer.
        tone: The curve between encoded values and linear light.
        bend: The coefficients of the camera's addition to the sRGB curve.
        white: The encoded value that the curve treats as full scale, where the dtype's maximum is 1.
        ceiling: (N,) saturation level, as an encoded value; infinite for an image that does not clip.
        noise: (N,) standard deviation of the noise in linear light, at medium brightness.
        growth: Signal-dependent noise: the variance is multiplied by growth[0] + growth[1] * (mean linear value).
        compression: (N, 8, 8) variance of the JPEG error at each DCT frequency, in linear light; None if lossless.
        bounded: Whether to constrain the layers to physically possible values. The paper's method does not.
    """

    mixing: Array
    unmixing: Array
    black: Array
    tone: Tone
    bend: ToneCoefficients = IDENTITY_TONE_COEFFICIENTS
    white: float
    ceiling: Array
    noise: Array
    growth: tuple[float, float]
    compression: Array | None
    bounded: bool

    @property
    def curve(self) -> ToneCurve:
        """The tone curve that `tone`, `white` and `bend` define."""
        return ToneCurve(self.tone, float(self.white), self.bend)

    @property
    def mean_mixing(self) -> Array:
        """(N, K, C) mixing weights, averaged over the frame."""
        return self.mixing.mean((0, 1)).transpose(1, 2, 0)

    @property
    def layer_noise_coefficients(self) -> Array:
        """(K + 1,) `growth` as a function of the layers' linear values, for the denoiser."""
        return np.r_[self.growth[0], self.growth[1] * self.mean_mixing.mean((0, 2)).clip(0)]

    @property
    def scene_noise_std(self) -> float:
        """The standard deviation of the noise in the first unmixed layer, in linear light."""
        return float(np.linalg.norm(self.unmixing[..., 0, :].mean((0, 1, 2)) * self.noise))

    @property
    def total_noise_std(self) -> float:
        """The standard deviation of the images' noise and compression error together, in linear light."""
        return float(np.sqrt(np.mean(self.noise**2) + (0 if self.compression is None else self.compression.mean())))

    def match_exposure(self, image_index: int) -> "LayerModel":
        """Return the model rescaled so that each layer has, at every node, its brightness in the given image."""
        mixing_weights = np.maximum(self.mixing[..., image_index, :], 1e-3)
        mixing = self.mixing / mixing_weights[..., None, :]
        unmixing = self.unmixing * mixing_weights[..., None]
        return replace(self, mixing=mixing, unmixing=unmixing, black=self.black * mixing_weights.mean((0, 1)))

    @property
    def has_drift(self) -> bool:
        """Whether the mixing changes across the frame."""
        return self.mixing.shape[:2] != (1, 1)


@dataclass(frozen=True, kw_only=True)
class FitMetrics:
    """Measures of the quality of a fit.

    Attributes:
        method: "auto" or "cyclic".
        shared: The mean squared local correlation of the two most similar layers, from 0 to 1.
        shared_before: The same measure for the input images.
        unexplained: The fraction of the images' variation that the layers do not explain.
        layer_noise: The scene layer's noise before denoising, as a fraction of its contrast.
        clipped: The fraction of pixels that are saturated or missing in any image.
        scene_tie: Whether another layer is almost as likely to be the scene.
        iterations: The number of optimizer steps; for the cyclic method, of complete cycles.
        converged: Whether the fit met its tolerance before the iteration limit.
        faint_layers: The number of requested layers that are below the noise level.
        history: For the cyclic method, the objective after each cycle, as a fraction of its initial value.
    """

    method: str
    shared: float
    shared_before: float
    unexplained: float
    layer_noise: float
    clipped: float
    scene_tie: bool
    iterations: int
    converged: bool
    faint_layers: int = 0
    history: tuple[float, ...] = ()
