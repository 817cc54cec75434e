"""Baselines for the speed benchmarks: other libraries, and direct implementations of the papers."""

import cv2
import numpy as np

from seethru._core.arrays import Array
from seethru._recognition.eigenspace import Eigenspace


def run_fastica(mixtures: Array) -> Array:
    """scikit-learn's FastICA, with its defaults."""
    from sklearn.decomposition import FastICA

    return FastICA(random_state=0).fit_transform(mixtures.reshape(len(mixtures), -1).T.astype(np.float32))


def run_picard(mixtures: Array) -> Array:
    """Picard, with its defaults."""
    from picard import picard

    return picard(mixtures.reshape(len(mixtures), -1).astype(np.float32), random_state=0)[2]


def run_cyclic_on_pixels(mixtures: Array, cycles: int = 20) -> Array:
    """The cyclic method as published: every step filters the full images again."""
    images = list(mixtures / 255)

    def compute_local_covariance(first: Array, second: Array) -> Array:
        return cv2.blur(first * second, (5, 5)) - cv2.blur(first, (5, 5)) * cv2.blur(second, (5, 5))

    for _ in range(cycles * len(images)):
        *others, last = images
        weight = np.prod([compute_local_covariance(image, image) for image in others], 0)
        sums = np.array(
            [[np.vdot(compute_local_covariance(row, column), weight) for column in images] for row in others]
        )
        images = [last - np.tensordot(np.linalg.solve(sums[:, :-1], sums[:, -1]), others, 1), *others]
    return np.array(images)


def refocus_with_opencv(views: Array, disparity: float) -> Array:
    """Shift each view with warpAffine, and accumulate."""
    rows, columns, height, width = views.shape[:4]
    mean = np.zeros(views.shape[2:], np.float32)
    for row, column in np.ndindex(rows, columns):
        translation = np.c_[np.eye(2), [disparity * (column - columns // 2), disparity * (row - rows // 2)]]
        cv2.accumulate(cv2.warpAffine(views[row, column], translation, (width, height)), mean)
    return mean / (rows * columns)


def compute_ciir_with_numpy(views: Array, step: int) -> Array:
    """Sum the elemental images at integer offsets of `step` pixels, and divide by the overlap count."""
    rows, columns, height, width = views.shape
    total, overlap = np.zeros((2, step * rows + height, step * columns + width))
    for row, column in np.ndindex(rows, columns):
        window = np.s_[step * row : step * row + height, step * column : step * column + width]
        total[window] += views[row, column]
        overlap[window] += 1
    return total / overlap.clip(1)


def run_batched_recursive_pca(sub_images: Array, occlusion_mask: Array, space: Eigenspace, iterations: int) -> Array:
    """Recursive PCA as published: each iteration projects and reconstructs all sub-images in one product."""
    missing = occlusion_mask.reshape(-1, space.mean.size)
    images = np.where(missing, 0, sub_images.reshape(missing.shape) / np.float32(255))
    mean = space.mean.ravel()
    for _ in range(iterations):
        images = np.where(missing, mean + (images - mean) @ space.basis @ space.basis.T, images)
    return images


def run_sequential_recursive_pca(
    sub_images: Array, occlusion_mask: Array, space: Eigenspace, iterations: int
) -> list[Array]:
    """Recursive PCA as published, on one sub-image at a time."""
    indices = np.ndindex(sub_images.shape[:2])
    return [run_batched_recursive_pca(sub_images[index], occlusion_mask[index], space, iterations) for index in indices]
