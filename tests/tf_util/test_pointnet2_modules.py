"""PointNet++'s layers: the ball query against SciPy, and the fused layers against the unfused ones."""

from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy.spatial.distance import cdist

import tf_util
from tests.helpers import compute_relative_error
from tests.tensorflow_helpers import assign_golden_weights
from tests.tf_util.comparison import assert_results_match, build_model, compute_results
from tf_util import group_tiles

SEARCH_MODES = [{}, {"compiled": False}, {"portable": True}]


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(group_tiles, "TILE_ELEMENT_COUNT", 1)


def create_points(batch_size, point_count, channel_count=3):
    rng = np.random.default_rng(point_count)
    return rng.uniform(-1, 1, (batch_size, point_count, channel_count)).astype("float32")


def query_ball_with_scipy(radius, group_size, points, centers):
    indices = []
    counts = []
    for distances in cdist(centers, points):
        members = np.flatnonzero(distances < radius)[:group_size].tolist()
        counts.append(len(members))
        indices.append(members + (members[:1] or [0]) * (group_size - len(members)))
    return indices, counts


@pytest.mark.parametrize("mode", SEARCH_MODES, ids=str)
@pytest.mark.parametrize(("point_count", "radius"), [(301, 0.45), (64, 9.0), (5, 1.5)])
def test_ball_query_matches_scipy(mode, point_count, radius):
    points = create_points(2, point_count) + 100
    centers = create_points(2, 37) + 100
    centers[:, 0] = 0  # An empty ball.

    @tf.function(input_signature=[tf.TensorSpec([None, None, 3])] * 2, autograph=False)
    def search(points, centers):
        return tf_util.query_ball_point(radius, 12, points, centers)

    with tf_util.mode(**mode):
        indices, counts = search(points, centers)
    for cloud in range(2):
        expected_indices, expected_counts = query_ball_with_scipy(radius, 12, points[cloud], centers[cloud])
        assert indices[cloud].numpy().tolist() == expected_indices
        assert counts[cloud].numpy().tolist() == expected_counts


@pytest.mark.parametrize("mode", SEARCH_MODES, ids=str)
def test_ball_excludes_points_at_exactly_the_radius(mode):
    points = tf.constant([[[0.5, 0, 0], [0, 0, 0], [0, 0.25, 0]]])
    with tf_util.mode(**mode):
        indices, counts = tf_util.query_ball_point(0.5, 4, points, tf.zeros([1, 1, 3]))
    assert indices.numpy().tolist() == [[[1, 2, 1, 1]]]
    assert counts.numpy().tolist() == [[2]]


def test_invalid_arguments_are_rejected():
    xyz = keras.Input((None, 3))
    with pytest.raises(ValueError, match="radius and nsample must be positive"):
        tf_util.pointnet_sa_module(xyz, None, 4, 0, 4, [8])
    with pytest.raises(ValueError, match="one entry per scale"):
        tf_util.pointnet_sa_module_msg(xyz, None, 4, [0.1, 0.2], [4], [[8], [8]])
    with pytest.raises(ValueError, match="pooling must be one of"):
        tf_util.pointnet_sa_module(xyz, None, 4, 1, 4, [8], pooling="sum")


def apply_single_scale(points, widths=(8, 8, 16), **options):
    return tf_util.pointnet_sa_module(points[..., :3], points[..., 3:], 20, 0.7, 12, widths, scope="sa", **options)[1]


def apply_multi_scale(points):
    widths = [[8, 16], [8, 8, 8, 16]]  # No hidden layer, and two.
    return tf_util.pointnet_sa_module_msg(points[..., :3], points[..., 3:], 20, [0.3, 0.7], [6, 12], widths)[1]


def apply_encoder_and_decoder(points):
    xyz = points[..., :3]
    centers, features, _ = tf_util.pointnet_sa_module(xyz, None, 20, 0.7, 12, [8, 8, 16], scope="sa")
    origin, global_feature, _ = tf_util.pointnet_sa_module(
        centers, features, None, None, None, [8, 16], group_all=True, scope="all"
    )
    features = tf_util.pointnet_fp_module(centers, origin, features, global_feature, [16], scope="fp1")
    features = tf_util.pointnet_fp_module(xyz, centers, points, features, [16], scope="fp2")
    return tf_util.pointnet_fp_module(centers, xyz, None, features, [8, 16], scope="fp3") + global_feature


def compute_fused_and_unfused_results(apply_layers, points, mode=None, **options):
    apply_layers = partial(apply_layers, **options)
    with tf_util.mode(**mode or {}):
        actual = compute_results(build_model(apply_layers, (None, 5)), points)
    with tf_util.mode(compiled=False):
        expected = compute_results(build_model(apply_layers, (None, 5), is_plain=True), points)
    return actual, expected


@pytest.mark.parametrize("apply_layers", [apply_single_scale, apply_multi_scale, apply_encoder_and_decoder])
def test_fused_matches_unfused(apply_layers):
    assert_results_match(*compute_fused_and_unfused_results(apply_layers, create_points(3, 70, 5)))


@pytest.mark.parametrize(
    "options", [{"mode": {"tiled": False}}, {"widths": [8]}, {"bn": False}], ids=["untiled", "one_block", "no_bn"]
)
def test_dense_path_matches_unfused(options):
    assert_results_match(*compute_fused_and_unfused_results(apply_single_scale, create_points(3, 70, 5), **options))


def test_fewer_points_than_centers_with_duplicates():
    points = np.tile(create_points(3, 7, 5), (1, 2, 1))
    actual, expected = compute_fused_and_unfused_results(apply_single_scale, points)
    for results in (actual, expected):  # Duplicates tie in the max, so only the sum of their gradients is defined.
        results["input"] = results["input"][:, :7] + results["input"][:, 7:]
    assert_results_match(actual, expected)


def test_two_sources_are_weighted_once_each():
    sources = tf.constant([[[0.0, 0, 0], [3, 0, 0]]])
    indices, weights = tf_util.interpolation_weights(tf.constant([[[1.0, 0, 0]]]), sources)
    actual = tf_util.interpolate(tf.constant([[[10.0], [20.0]]]), indices, weights)
    np.testing.assert_allclose(actual, [[[(10 / 1 + 20 / 4) / (1 / 1 + 1 / 4)]]], rtol=1e-6)


def test_unfused_options_match_numpy():
    inputs = keras.Input((None, 5))
    options = {"mlp2": [3], "bn": False, "pooling": "avg", "knn": True, "use_xyz": False}
    model = keras.Model(
        inputs, tf_util.pointnet_sa_module(inputs[..., :3], inputs[..., 3:], 6, None, 4, [8], **options)
    )
    assign_golden_weights(model)
    points = create_points(1, 30, 5)
    centers, features, indices = (output.numpy()[0] for output in model(points))
    kernel, bias, post_kernel, post_bias = (weight.squeeze() for weight in model.get_weights())
    np.testing.assert_array_equal(indices, cdist(centers, points[0, :, :3]).argsort(1)[:, :4])
    pooled = np.maximum(points[0, indices, 3:] @ kernel + bias, 0).mean(1)
    np.testing.assert_allclose(features, np.maximum(pooled @ post_kernel + post_bias, 0), atol=1e-5)


@pytest.mark.parametrize("apply_layers", [apply_multi_scale, apply_encoder_and_decoder])
def test_layers_reload_and_agree_in_export_modes(tmp_path, apply_layers):
    model = build_model(apply_layers, (None, 5))
    points = tf.constant(create_points(3, 70, 5))
    expected = model(points)
    model.save(tmp_path / "model.keras")
    loaded_model = keras.saving.load_model(tmp_path / "model.keras", safe_mode=True)
    for mode in ({"tiled": True}, {"portable": True, "points_last": True}):
        with tf_util.mode(frozen=True, compiled=False, **mode):
            predict = tf.function(loaded_model, autograph=False).get_concrete_function(tf.TensorSpec([None, None, 5]))
        assert not predict.captured_inputs
        assert compute_relative_error(predict(points), expected) < 1e-5
