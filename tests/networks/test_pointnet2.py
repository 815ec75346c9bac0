"""The PointNet++ networks: sizes, geometry options, degenerate clouds and explanations."""

import math

import numpy as np
import pytest

import pointnet_tf
import tf_util
from pointnet_tf import UserError, create_model
from pointnet_tf.networks.registry import build_model, create_benchmark_card
from tests.networks.golden import create_golden_model, load_golden_values, select_stored_logits
from tests.tensorflow_helpers import assign_golden_weights, create_random_inputs

SMALL_GEOMETRY = {"center_counts": (16, 4), "radii": (0.5, 1), "group_sizes": (8, 8)}


@pytest.mark.parametrize(
    ("name", "parameter_count"),
    [
        ("pointnet2_cls_ssg", 1_475_688),
        ("pointnet2_cls_msg", 1_747_368),
        ("pointnet2_part_seg", 1_409_202),
        ("pointnet2_part_seg_msg_one_hot", 1_740_958),
        ("pointnet2_sem_seg", 969_013),
    ],
)
def test_parameter_count_and_initial_moving_variance(name, parameter_count):
    model = create_model(name)
    assert sum(math.prod(weight.shape) for weight in model.trainable_weights) == parameter_count
    variances = [weight for key, weight in tf_util.scoped_weights(model).items() if key.endswith("/variance")]
    assert (np.concatenate(variances) == 1).all()


def test_scene_network_gives_the_reference_logits_in_any_unit():
    golden = load_golden_values("pointnet2_sem_seg")
    model = assign_golden_weights(build_model(create_benchmark_card("pointnet2_sem_seg").replace(block_size=1500)))
    logits = model(golden["points"] * 1000)
    np.testing.assert_allclose(select_stored_logits(logits, golden), golden["infer_logits"], atol=1e-4)


def test_geometry_options_reach_each_scale_in_order():
    radii = [1, 2, 3, 4, 5]
    model = create_model(
        "pointnet2_part_seg_msg_one_hot", center_counts="9,8", radii=radii, group_sizes=[7, 6, 5, 4, 3], xyz_scale=10
    )
    layers = [model.get_layer("layer1"), model.get_layer("layer2")]
    assert [layer.center_count for layer in layers] == [9, 8]
    assert [layer.list_balls() for layer in layers] == [[(10, 7), (20, 6), (30, 5)], [(40, 4), (50, 3)]]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("pointnet2_cls_ssg", {"radii": [0.1]}, "--radii of pointnet2_cls_ssg takes 2 values, such as 0.2,0.4, not 1"),
        ("pointnet2_cls_ssg", {"radii": [0.1, 0]}, "--radii"),
        ("pointnet2_cls_ssg", {"group_sizes": [8, 2.5]}, "--group_sizes"),
        ("pointnet2_sem_seg", {"last_skip": "xyz"}, "last_skip must be one of"),
        ("pointnet_cls", {"radii": [0.1]}, "has no option radii"),
    ],
)
def test_invalid_options_are_rejected(name, options, message):
    with pytest.raises(UserError, match=message):
        create_model(name, **options)


@pytest.mark.parametrize("point_count", [1, 2, 30])
def test_sparse_clouds_with_duplicates_match_the_unfused_network(point_count):
    with tf_util.mode(plain=True):
        unfused_model = create_golden_model("pointnet2_part_seg")
    model = create_golden_model("pointnet2_part_seg")
    points = create_random_inputs(model, 1, point_count)[:, np.arange(60) % point_count]
    logits = model(points).numpy()
    assert np.isfinite(logits).all()
    np.testing.assert_allclose(logits, unfused_model(points), atol=1e-4)
    np.testing.assert_allclose(logits[:, :30], logits[:, 30:], atol=1e-5)


@pytest.mark.parametrize(("name", "point_count"), [("pointnet2_cls_ssg", 700), ("pointnet2_part_seg", 2500)])
def test_explain_finds_exactly_the_points_that_move_the_global_feature(tmp_path, name, point_count):
    model = assign_golden_weights(create_model(name, num_channels=4, **SMALL_GEOMETRY))
    cloud = np.random.default_rng(0).uniform(-1, 1, (point_count, 4))
    explanation = pointnet_tf.explain(model, cloud, output=tmp_path, columns="x,y,z,channel3")
    assert len(explanation.points) == min(point_count, pointnet_tf.card_of(model).num_point)
    np.testing.assert_array_equal(explanation.upper_bound, explanation.points)
    assert 16 <= len(explanation.critical) <= 16 * 9  # At most the centers and the members of their balls.
    assert (tmp_path / "critical.ply").exists()
    if name != "pointnet2_cls_ssg":
        return

    def compute_embedding(cloud):
        return pointnet_tf.predict(model, cloud, embedding=True, columns="x,y,z,channel3").embedding

    # The fourth channel affects neither the normalization nor the groups.
    is_critical = np.isin(cloud[:, 3].astype("float32"), explanation.critical[:, 3])
    offsets = np.array([0, 0, 0, 1e-4])
    np.testing.assert_array_equal(compute_embedding(cloud + ~is_critical[:, None] * offsets), compute_embedding(cloud))
    assert (compute_embedding(cloud + is_critical[:, None] * offsets) != compute_embedding(cloud)).any()
