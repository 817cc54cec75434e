"""The illuminated regions of a capture of objects on black. Only they show the lens grid."""

import cv2
import numpy as np

from seethru._core.arrays import Array
from seethru._imgproc.lens_grid.config import LensGridConfig

Box = tuple[int, int, int, int]
"""The left, top, right and bottom of a rectangle of pixels. Right and bottom are exclusive."""

_BLOCKS_PER_SIDE = 96  # along the longer side
_BLUR_SIGMA = 1.0  # blocks; averages over the lenses


def find_illuminated_boxes(image: Array, config: LensGridConfig) -> list[Box]:
    """Return the box around all illuminated regions, followed by that of the brightest one if there are several.

    Args:
        image: The (H, W) float32 capture.
        config: The thresholds.

    Returns:
        One or two boxes. A uniform image gives its entire frame.
    """
    block_size = max(max(image.shape) // _BLOCKS_PER_SIDE, 1)
    rows, columns = (max(length // block_size, 1) for length in image.shape)
    blocks = cv2.resize(image[: rows * block_size, : columns * block_size], (columns, rows), None, 0, 0, cv2.INTER_AREA)
    brightness = cv2.GaussianBlur(blocks, (0, 0), _BLUR_SIGMA)
    brightness -= np.quantile(brightness, 0.1)
    illuminated_mask = (brightness >= config.min_region_brightness * brightness.max()).view(np.uint8)
    _, components = cv2.connectedComponents(illuminated_mask)
    brightest_index = np.bincount(components.ravel(), (brightness * illuminated_mask).ravel()).argmax()
    boxes = []
    for mask in (illuminated_mask, (components == brightest_index).view(np.uint8)):
        left, top, width, height = (block_size * value for value in cv2.boundingRect(cv2.dilate(mask, None)))
        boxes.append((left, top, left + width, top + height))
    return list(dict.fromkeys(boxes))
