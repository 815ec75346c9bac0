import numpy as np
import pytest
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist

from pointnet_tf.reports.detection import Box, compute_average_precision, find_clusters


def create_box(x, score=1.0, room="a"):
    return Box(room, "chair", (x, 0, 0), (x + 1, 1, 1), score)


def test_clusters_are_the_connected_components():
    rng = np.random.default_rng(0)
    xyz = (rng.uniform(0, 2.5, (250, 1, 3)) + rng.normal(0, 0.03, (250, 6, 3))).reshape(-1, 3)
    component_count, components = connected_components(cdist(xyz, xyz) <= 0.2)
    assert 20 < component_count < 200
    expected = sorted(np.flatnonzero(components == index).tolist() for index in range(component_count))
    assert sorted(indices.tolist() for indices in find_clusters(xyz, 0.2)) == expected


def test_average_precision_matches_a_manual_calculation():
    assert create_box(0).compute_iou(create_box(0.5)) == pytest.approx(1 / 3, abs=1e-3)
    # By score: a match, the same chair again, the wrong room, a match, too little overlap.
    predicted_boxes = [
        create_box(5.2, 0.6),
        create_box(0, 0.9),
        create_box(0.1, 0.8),
        create_box(5, 0.7, "b"),
        create_box(9.5, 0.5),
    ]
    true_boxes = [create_box(0), create_box(5), create_box(9)]
    assert compute_average_precision(predicted_boxes, true_boxes) == pytest.approx((1 + 2 / 4) / 3)
    assert compute_average_precision([], true_boxes) == 0
