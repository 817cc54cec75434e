"""Compare `seethru.compute_polarization` with polanalyser on a simulated sensor. Needs the `peers` extra."""

import time
from collections.abc import Callable

import cv2
import cyclopts
import numpy as np
import polanalyser

import seethru
from seethru._core.arrays import Array

Measurement = tuple[Array, Array, Array, Array]
"""The angle images, the Stokes images, and the degree and the angle (in degrees) of linear polarization."""

_ANGLES = np.radians([0, 45, 90, 135])
_CELL_ANGLE_INDICES = np.array([[2, 1], [3, 0]])  # Sony's sensors
_CELL_COLORS = np.array([[0, 1], [1, 2]])
_COLOR_RESPONSES = np.array([0.7, 1.0, 0.55])  # a raw frame has no white balance
_SENSOR_SHAPE = (2048, 2448)  # Sony's IMX250MZR and IMX250MYR
_SCENE_SHAPE = (384, 512)
_MIN_DOLP = 0.1  # the angle's error is measured where the light is at least this polarized


def simulate_sensor(rng: np.random.Generator, *, is_color: bool, blur_px: float) -> tuple[Array, Measurement]:
    """Return the 16-bit raw frame of an unpolarized scene behind a polarized reflection, and the true values."""
    names = rng.choice(seethru.simulation.PICTURES, 2, replace=False)
    scene, reflection = (
        np.atleast_3d(seethru.simulation.picture(name, _SCENE_SHAPE, colour=is_color)) ** 2.2 for name in names
    )
    y, x = np.indices(_SCENE_SHAPE)
    doubled_angle = (rng.uniform(0, 2 * np.pi) + 2 * x / _SCENE_SHAPE[1])[..., None]
    polarized = 0.5 * rng.uniform(0.4, 1) * reflection
    components = 0.02 + scene + 0.5 * reflection, polarized * np.cos(doubled_angle), polarized * np.sin(doubled_angle)
    stokes = np.array([cv2.GaussianBlur(image, (0, 0), blur_px).reshape(image.shape) for image in components])
    stokes = stokes * (_COLOR_RESPONSES if is_color else 1)
    angle_images = np.tensordot(np.c_[np.ones(4), np.cos(2 * _ANGLES), np.sin(2 * _ANGLES)] / 2, stokes, 1)
    radiance = angle_images[_CELL_ANGLE_INDICES[y % 2, x % 2], y, x, _CELL_COLORS[y // 2 % 2, x // 2 % 2] * is_color]
    frame = np.uint16((rng.poisson(10_000 * radiance) / 10_000).clip(0, 1) * 65535)
    dolp = np.hypot(stokes[1], stokes[2]) / stokes[0]
    return frame, (angle_images, stokes, dolp, np.degrees(np.arctan2(stokes[2], stokes[1])) / 2)


def run_seethru(frame: Array, _is_color: bool) -> Measurement:
    """The time includes detecting whether the sensor has colour filters, which polanalyser is told."""
    result = seethru.compute_polarization(frame)
    return result.angle_images, result.stokes, result.dolp, result.aolp_degrees


def run_polanalyser(frame: Array, is_color: bool) -> tuple[list[Array], Array, Array, Array]:
    """The steps of polanalyser's README."""
    images = polanalyser.demosaicing(frame, polanalyser.COLOR_PolarRGB if is_color else polanalyser.COLOR_PolarMono)
    stokes = polanalyser.calcStokes(images, _ANGLES)
    return images, stokes, polanalyser.cvtStokesToDoLP(stokes), polanalyser.cvtStokesToAoLP(stokes)


def run_polanalyser_in_common_units(frame: Array, is_color: bool) -> Measurement:
    """Convert its raw levels, radians and BGR order."""
    images, stokes, dolp, aolp = run_polanalyser(frame, is_color)
    arrays = np.array(images) / 65535, np.moveaxis(stokes, -1, 0) / 65535, dolp.clip(0, 1), np.degrees(aolp)
    return tuple(array[..., ::-1] if is_color else array for array in arrays)


def compute_errors(actual: Measurement, expected: Measurement) -> list[float]:
    """Return the RMS errors of the four quantities, without a border of 8 pixels."""
    errors = [
        (array.reshape(truth.shape) - truth)[..., 8:-8, 8:-8, :] for array, truth in zip(actual, expected, strict=True)
    ]
    errors[3] = ((errors[3] + 90) % 180 - 90)[expected[2][8:-8, 8:-8] > _MIN_DOLP]
    return [float(np.sqrt(np.mean(error**2))) for error in errors]


def measure_cpu_seconds(function: Callable[[Array, bool], object], frame: Array, is_color: bool) -> float:
    """Return the lowest processor time of three calls, summed over all threads."""
    durations = []
    for _ in range(3):
        start = time.process_time()
        function(frame, is_color)
        durations.append(time.process_time() - start)
    return min(durations)


def main(*, seed: int = 0, scenes: int = 6) -> None:
    """Print the mean RMS errors, and the processor time for 5 megapixels.

    Args:
        seed: Selects the scenes.
        scenes: The number of scenes for each sensor. Their optical blur ranges from 0.3 to 1.2 pixels.
    """
    print("| Sensor | Library | Angle images | Stokes | DoLP | AoLP, degrees | CPU, ms |")
    print("|---|---|--:|--:|--:|--:|--:|")
    rng = np.random.default_rng(seed)
    for sensor, is_color in {"mono": False, "colour": True}.items():
        cases = [simulate_sensor(rng, is_color=is_color, blur_px=blur) for blur in np.linspace(0.3, 1.2, scenes)]
        full_frame = np.tile(cases[0][0], (6, 5))[: _SENSOR_SHAPE[0], : _SENSOR_SHAPE[1]].copy()
        for name, measure, timed_function in (
            ("seethru", run_seethru, run_seethru),
            ("polanalyser", run_polanalyser_in_common_units, run_polanalyser),
        ):
            errors = np.mean([compute_errors(measure(frame, is_color), truth) for frame, truth in cases], 0)
            milliseconds = 1000 * measure_cpu_seconds(timed_function, full_frame, is_color)
            print(f"| {sensor} | {name} | {' | '.join(f'{error:.3g}' for error in errors)} | {milliseconds:.0f} |")


if __name__ == "__main__":
    cyclopts.run(main)
