"""Rig descriptions and pose files that several test modules use."""

import json
from pathlib import Path

import numpy as np
from helpers.sample_files import make_grid_views, save_views
from scipy.spatial.transform import Rotation

VIEWS = make_grid_views((1, 3), (24, 32))
ROTATIONS = Rotation.from_rotvec([[0.1, 0.2, 0.3], [0, -0.4, 0.1], [2, 0, 1]])
MATRICES = np.dstack([ROTATIONS.as_matrix(), np.arange(9).reshape(3, 3)])

VERSION_1 = Path(__file__).parents[1] / "io" / "fixtures" / "rig-version-1.json"
INTRINSICS = [[50, 0, 15.5], [0, 51, 11.5], [0, 0, 1]]


def write_matrix_list(directory, names=("shot 0.png", "shot 1.png", "shot 2.png")):
    """Write `VIEWS` and a JSON list of `MATRICES` that refers to them by `names`, and return `directory`."""
    save_views(directory / "images", VIEWS, lambda r, c: f"shot {c}.png")
    entries = [{"imagefile": name, "M3x4": matrix.tolist()} for name, matrix in zip(names, MATRICES, strict=True)]
    (directory / "4.json").write_text(json.dumps({"images": entries}))
    (directory / "labels.json").write_text('{"Labels": []}')
    return directory


def write_colmap_model(directory, camera="OPENCV 32 24 50 51 16 12 -0.2 0.1 0 0"):
    """Write `VIEWS` and a COLMAP text model with one `camera`, and return `directory`."""
    save_views(directory / "images", VIEWS, lambda r, c: f"shot {c}.png")
    model = directory / "sparse" / "0"
    model.mkdir(parents=True)
    (model / "cameras.txt").write_text(f"# cameras\n7 {camera}\n")
    lines = ["# images"]
    for index in (2, 0, 1):
        pose = [*ROTATIONS[index].as_quat(scalar_first=True), *MATRICES[index, :, 3]]
        lines += [f"{index} {' '.join(map(str, pose))} 7 shot {index}.png", "1.5 2.5 -1 " * 4 * index]
    (model / "images.txt").write_text("\r\n".join(lines))
    return directory


PARAMETERS = """[intrinsics]
focal_length_mm = 100.0
image_resolution_x_px = 64
image_resolution_y_px = 48
sensor_size_mm = 35.0
[extrinsics]
num_cams_x = 11
num_cams_y = 3
baseline_mm = 25.0
focus_distance_m = 4.25
"""
