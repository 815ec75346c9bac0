"""A few stray or invalid points must not change the network's input for any other point."""

import numpy as np
import pytest

from pointnet_tf import ModelCard, UserError
from pointnet_tf.card import ROOM_XYZ, XYZ
from pointnet_tf.io.cloud import Cloud
from pointnet_tf.preprocessing.outliers import compute_scene_bounds, find_object_outliers
from pointnet_tf.tasks.registry import create_preprocessor

CARDS = {
    "classification": ModelCard("classification", ("a", "b"), sample_size=256),
    "parts": ModelCard("parts", ("a", "b")),
    "scenes": ModelCard("scenes", ("a", "b"), channels=XYZ + ROOM_XYZ, up_axis="z", block_size=2.0),
}


def create_box_surface(rng, point_count, size):
    xyz = rng.uniform(-0.5, 0.5, (point_count, 3))
    xyz[np.arange(point_count), rng.integers(0, 3, point_count)] = rng.choice([-0.5, 0.5], point_count)
    return xyz * size


def load_inputs_by_point(card, cloud):
    """Return the network input that labels each point, by the point's index."""
    preprocessor = create_preprocessor(card)
    arrays = preprocessor.prepare(cloud)
    inputs = {}
    for segment in preprocessor.list_segments(arrays):
        points = segment.load_points()
        inputs |= dict.fromkeys(arrays["point_indices"][segment.rows].tolist(), points)
    return inputs


@pytest.mark.parametrize("task", CARDS)
@pytest.mark.parametrize("seed", range(12))
def test_stray_and_invalid_points_change_no_other_input(task, seed):
    rng = np.random.default_rng(seed)
    size = rng.uniform(3, 8, 3)
    xyz = create_box_surface(rng, rng.integers(500, 3000), size)
    directions = rng.normal(size=(rng.integers(1, 13), 3))
    distances = np.linalg.norm(size) * 10 ** rng.uniform(0.1, 3, (len(directions), 1))
    stray_xyz = directions / np.linalg.norm(directions, axis=1, keepdims=True) * distances
    invalid_xyz = [(np.nan, 0, 0), (0, np.inf, 0), (0, 0, -3.4e38), (0.1, 0.2, 0.3)]
    all_xyz = np.vstack([xyz, stray_xyz, invalid_xyz])
    is_withheld = np.arange(len(all_xyz)) == len(all_xyz) - 1

    expected = load_inputs_by_point(CARDS[task], Cloud("clean", xyz))
    actual = load_inputs_by_point(CARDS[task], Cloud("noisy", all_xyz, is_invalid=is_withheld))
    for point_index in list(expected)[::37]:
        np.testing.assert_array_equal(actual[point_index], expected[point_index])
    assert len(actual) == (1 if task == "classification" else len(xyz) + len(stray_xyz))
    assert max(np.abs(points).max() for points in actual.values()) < 300


@pytest.mark.parametrize("depth", [0.3, 1, 3, 25])
def test_a_point_under_the_floor_does_not_move_it(depth):
    xyz = create_box_surface(np.random.default_rng(0), 20_000, (5, 4, 3))
    bounds, is_outlier = compute_scene_bounds(np.vstack([xyz, [0, 0, -1.5 - depth]]))
    np.testing.assert_array_equal(bounds, [[-2.5, -2, -1.5], [2.5, 2, 1.5]])
    assert np.flatnonzero(is_outlier).tolist() == [20_000]


def test_thin_extremities_and_detached_parts_belong_to_the_object():
    rng = np.random.default_rng(0)
    body = create_box_surface(rng, 2000, (1, 1, 1))
    antenna = np.linspace((0, 0.5, 0), (0, 3, 0), 40)
    satellite = create_box_surface(rng, 60, (0.1, 0.1, 0.1)) + np.array([3, 0, 0])
    assert find_object_outliers(np.vstack([body, antenna])) is None
    assert find_object_outliers(np.vstack([body, satellite])) is None


def test_real_rooms_have_no_outliers(extracted_data_directory):
    paths = sorted(extracted_data_directory.glob("**/stanford_indoor3d/*.npy"))
    assert len(paths) == 34
    assert [path.name for path in paths if compute_scene_bounds(np.load(path)[:, :3])[1] is not None] == []


@pytest.mark.parametrize("xyz", [[(1, 2, 3)], [(0, 0, 0)] * 50, [(665187.1, 5648349.7, 0.3)] * 500])
def test_an_object_without_extent_is_rejected(xyz):
    with pytest.raises(UserError, match="has no shape"):
        create_preprocessor(CARDS["classification"]).prepare(Cloud("dot", np.array(xyz, float)))
