"""The rule for which objects are kept, and the detection of the ground."""

import numpy as np
import pytest

from seethru._lightfield.config import LightFieldConfig
from seethru._lightfield.occluder_detection import _find_ground_connected_labels
from seethru._lightfield.retention import ObjectRole, classify_object, measure_removed_object

CONFIG = LightFieldConfig()


@pytest.mark.parametrize(
    ("left", "visibility", "expected"),
    [(10, 1, ObjectRole.OCCLUDER), (10, 0, ObjectRole.SUBJECT), (70, 1, ObjectRole.NEIGHBOR)],
)
def test_role_of_solid_object_depends_on_what_it_hides(left, visibility, expected):
    scene = np.zeros((80, 110, 3), np.float32)
    scene[:, :50] = np.random.default_rng(0).random((80, 50, 1))
    removed_mask = np.zeros((80, 110), bool)
    removed_mask[20:60, left : left + 30] = True
    evidence = measure_removed_object(scene, removed_mask, np.where(removed_mask, visibility, 1))
    assert classify_object(evidence, CONFIG) is expected


def test_table_with_long_cliff_edges_is_ground_but_floating_board_is_not():
    labels = np.zeros((200, 200), np.uint8)
    labels[80:, 40:160] = 10 + np.arange(120)[:, None] // 4
    labels[10:30, 20:180] = 30
    grounded = _find_ground_connected_labels(labels, 15, 3, CONFIG)
    assert np.array_equal(grounded[80:], labels[80:])
    assert not grounded[:80].any()
