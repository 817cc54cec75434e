"""The individual steps of the two papers that seethru implements, for researchers to call separately.

Hara, Inoue and Urahama separate mixed images: `gngc`, `mgngc`, `local_covariances` and the `cyclic_` functions. Lee,
Liliana and Shin restore and recognize an occluded object: all other functions, from `pick_up` to `correlate`.
"""

from seethru._api.paper.integral_imaging import (
    ciir,
    correlate,
    depth_sweep,
    elemental_from_field,
    field_from_sub_images,
    match_blocks,
    psnr,
    restore,
    segment_occluder,
    sub_images_from_field,
    train_pca,
)
from seethru._api.paper.layer_separation import (
    cyclic_coefficients,
    cyclic_step,
    cyclic_unmixing,
    gngc,
    local_covariances,
    mgngc,
)
from seethru._recognition.eigenspace import Eigenspace, Restoration
from seethru._recognition.matching import Correlation
from seethru._separation.fitting.cyclic import CyclicResult
from seethru.simulation.pickup import Plane, pick_up

__all__ = [
    "Correlation",
    "CyclicResult",
    "Eigenspace",
    "Plane",
    "Restoration",
    "ciir",
    "correlate",
    "cyclic_coefficients",
    "cyclic_step",
    "cyclic_unmixing",
    "depth_sweep",
    "elemental_from_field",
    "field_from_sub_images",
    "gngc",
    "local_covariances",
    "match_blocks",
    "mgngc",
    "pick_up",
    "psnr",
    "restore",
    "segment_occluder",
    "sub_images_from_field",
    "train_pca",
]
