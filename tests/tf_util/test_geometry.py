"""Sampling, neighbor search and interpolation against SciPy."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

import tf_util
from tf_util import neighbors


def create_clouds(batch_size, point_count, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, (batch_size, point_count, 3)).astype("float32")


@pytest.mark.parametrize("mode", [{}, {"compiled": False}, {"tiled": False}, {"portable": True}], ids=str)
@pytest.mark.parametrize(
    "points",
    [create_clouds(2, 1003) + 50, np.tile(create_clouds(2, 90), (1, 9, 1))],
    ids=["far_from_origin", "duplicate_points"],
)
def test_nearest_neighbors_match_kd_tree(monkeypatch, mode, points):
    monkeypatch.setattr(neighbors, "CPU_TILE_DISTANCE_COUNT", 50_000)
    queries = points[:, :211] + np.float32(0.01)

    @tf.function(input_signature=[tf.TensorSpec([None, None, 3])] * 2, autograph=False)
    def search(queries, points):
        return tf_util.nearest_neighbours(queries, points, 30)

    with tf_util.mode(**mode):
        actual = search(queries, points).numpy()
    for cloud_queries, cloud, indices in zip(queries, points, actual, strict=True):
        distances = np.linalg.norm(cloud[indices] - cloud_queries[:, None], axis=2)
        np.testing.assert_allclose(distances, KDTree(cloud).query(cloud_queries, 30)[0], atol=1e-4)
        assert all(len(set(row)) == 30 for row in indices.tolist())


@pytest.mark.parametrize(("point_count", "k"), [(1, 1), (17, 16), (100, 3), (9001, 64)])
def test_hierarchical_search_is_exact_for_every_tree_shape(point_count, k):
    points = create_clouds(1, point_count)
    queries = create_clouds(1, 37, seed=1)
    actual = tf_util.nearest_neighbours(queries, points, k).numpy()[0]
    np.testing.assert_array_equal(actual, cdist(queries[0], points[0]).argsort(1)[:, :k])


def test_indices_repeat_when_cloud_has_too_few_points():
    points = tf.constant([[[0.0, 0, 0], [3, 0, 0], [1, 0, 0]]])
    assert tf_util.nearest_neighbours(points[:, :1], points, 5).numpy().tolist() == [[[0, 2, 1, 0, 2]]]
    assert tf_util.farthest_point_sample(points, 5).numpy().tolist() == [[0, 1, 2, 0, 0]]


@pytest.mark.parametrize("compiled", [True, False])
def test_farthest_point_sample_matches_greedy_reference(compiled):
    points = create_clouds(3, 200)
    with tf_util.mode(compiled=compiled):
        actual = tf_util.farthest_point_sample(tf.constant(points), 40).numpy()
    for cloud, indices in zip(points, actual, strict=True):
        expected = [0]
        while len(expected) < 40:
            expected.append(cdist(cloud, cloud[expected]).min(1).argmax())
        assert indices.tolist() == expected


def test_geometry_functions_accept_keras_inputs_and_serialize(tmp_path):
    def apply_geometry(points):
        centers = tf_util.gather_points(points, tf_util.farthest_point_sample(points, 6))
        neighbor_points = tf_util.gather_points(points, tf_util.nearest_neighbours(centers, points, 4))
        return [neighbor_points, tf_util.interpolate(centers, *tf_util.interpolation_weights(points, centers))]

    inputs = keras.Input((None, 3))
    model = keras.Model(inputs, apply_geometry(inputs))
    assert model.output_shape == [(None, 6, 4, 3), (None, None, 3)]
    model.save(tmp_path / "model.keras")
    points = tf.constant(create_clouds(2, 20))
    outputs = keras.saving.load_model(tmp_path / "model.keras")(points)
    for actual, expected in zip(outputs, apply_geometry(points), strict=True):
        np.testing.assert_array_equal(actual, expected)
