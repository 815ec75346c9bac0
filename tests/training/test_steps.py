"""Several replicas, XLA and mixed precision give the step of one float32 device."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

import pointnet_tf
import tf_util
from pointnet_tf.networks.registry import NETWORKS
from pointnet_tf.training.losses import Loss
from pointnet_tf.training.optimizers import Muon
from pointnet_tf.training.pipeline import ValidationBatches, distribute_batches
from tests.helpers import compute_relative_error
from tests.tensorflow_helpers import assign_golden_weights, disable_dropout
from tests.training.helpers import IndexedExamples, create_step_functions, distribute_arrays, get_strategy

POINT_COUNT = 70
# One PointNet++ stands for all five: it has set abstraction with and without features, and every other kind of layer.
NETWORK_NAMES = [name for name in NETWORKS if name == "pointnet2_part_seg" or not name.startswith("pointnet2")]
NETWORK_OPTIONS = {"pointnet2_part_seg": {"center_counts": (16, 4), "radii": (0.5, 1), "group_sizes": (8, 8)}}


def read_weights(model):
    return {name: weight.numpy() for name, weight in tf_util.scoped_weights(model).items()}


def assert_replicas_agree(variables):
    for variable in variables:
        assert all(np.array_equal(copy, variable.numpy()) for copy in variable.value.values), variable.path


@functools.cache
def run_single_step(name, replica_count=1, precision="float32", **mode):
    """Return the terms of the loss, and the change of each weight and moving average."""
    strategy = get_strategy(replica_count)
    with strategy.scope(), tf_util.mode(**mode):
        model = pointnet_tf.create_model(name, num_channels=3, **NETWORK_OPTIONS.get(name, {}))
        disable_dropout(assign_golden_weights(model))
        tf_util.set_weight_decay(model, 0.01)
        if name == "cacnn":  # With one matrix for all clouds, rounding in the T-Net cannot change the neighborhoods.
            model.get_layer("transform_net1.transform_XYZ").kernel.assign(np.zeros((256, 9)))
        loss = Loss(category_weight=0.3)
        steps = create_step_functions(model, loss, precision, optimizer="momentum", learning_rate=0.1)
    if steps.loss_scaler:  # The initial scale is meant to overflow.
        steps.loss_scaler.dynamic_scale.assign(64)

    rng = np.random.default_rng(0)
    points = (rng.uniform(-1, 1, (8, POINT_COUNT, 3)) * rng.uniform(0.2, 1, (8, 1, 3))).astype("float32")
    labels = rng.integers(0, 13, (8, POINT_COUNT)[: model.output.ndim - 1]).astype("int32")
    labels[:2] = -1  # The replicas then have unequal label counts, and the first of four has none.
    batch = distribute_arrays(strategy, (points, labels, rng.integers(0, 16, 8).astype("int32")))
    initial_weights = read_weights(model)
    with tf_util.mode(**mode):
        terms, _ = steps.run_train_step(batch)
    if replica_count > 1:
        assert_replicas_agree(model.weights)
    return terms, {name: value - initial_weights[name] for name, value in read_weights(model).items()}


def assert_same_step(actual, expected):
    actual_terms, actual_changes = actual
    expected_terms, expected_changes = expected
    assert actual_terms == pytest.approx(expected_terms, rel=1e-4, abs=1e-6)
    for name, expected_change in expected_changes.items():
        tolerance = 1e-3 if name.endswith(("mean", "variance")) else 2e-2
        is_negligible = np.abs(actual_changes[name] - expected_change).max() < 1e-5  # A bias before batch norm.
        assert is_negligible or compute_relative_error(actual_changes[name], expected_change) < tolerance, name


@pytest.mark.slow
@pytest.mark.parametrize(("name", "replica_count"), [*((name, 2) for name in NETWORK_NAMES), ("pointnet_cls_basic", 4)])
def test_replicas_give_the_one_device_step(name, replica_count):
    assert_same_step(run_single_step(name, replica_count), run_single_step(name))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pointnet_cls", "pointnet2_part_seg", "cacnn_lite"])
def test_the_gpu_configuration_of_one_tile_under_xla(name):
    assert_same_step(run_single_step(name, tiled=False), run_single_step(name))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "precision"),
    # Emulated bfloat16 is very slow, so it gets the smallest network.
    [
        ("pointnet_cls_basic", "mixed_bfloat16"),
        ("pointnet_part_seg", "mixed_float16"),
        ("pointnet2_part_seg", "mixed_float16"),
        ("cacnn_lite", "mixed_float16"),
    ],
)
def test_mixed_precision_gives_a_similar_step(name, precision):
    actual_terms, actual_changes = run_single_step(name, precision=precision)
    expected_terms, expected_changes = run_single_step(name)
    assert actual_terms["cross_entropy"] != expected_terms["cross_entropy"]
    assert actual_terms["cross_entropy"] == pytest.approx(expected_terms["cross_entropy"], rel=0.05)
    actual, expected = (
        np.concatenate([change.ravel() for name, change in changes.items() if name.endswith("weights")])
        for changes in (actual_changes, expected_changes)
    )
    assert np.corrcoef(actual, expected)[0, 1] > 0.9


@pytest.mark.parametrize("replica_count", [1, 2])
def test_a_float16_overflow_on_the_last_replica_skips_the_step(replica_count):
    strategy = get_strategy(replica_count)
    with strategy.scope():
        inputs = keras.Input((None, 3))
        feature = tf_util.point_conv_max(tf_util.point_conv(inputs, 8, "conv1", bn=False), 8, "conv2", bn=False)
        logits = tf_util.fully_connected(feature, 2, "fc", activation_fn=None)
        model = pointnet_tf.assemble(pointnet_tf.ModelCard("classification", ("a", "b")), inputs, logits)
        steps = create_step_functions(assign_golden_weights(model), precision="mixed_float16")
    points = np.random.default_rng(0).uniform(-0.1, 0.1, (4, 10, 3)).astype("float32")
    labels = np.int32([-1, -1, 0, 1])  # The first of two replicas has zero gradients, which never overflow.
    batch = distribute_arrays(strategy, (points, labels, np.zeros(4, "int32")))

    def read_state():
        return np.concatenate([np.ravel(variable.numpy()) for variable in steps.variables[:-2]])

    initial_state = read_state()
    steps.loss_scaler.dynamic_scale.assign(2.0**8)
    steps.run_train_step(batch)
    state = read_state()
    assert not np.array_equal(state, initial_state)

    # With nonzero moments, even a zero gradient would move the weights.
    steps.loss_scaler.dynamic_scale.assign(2.0**40)
    steps.run_train_step(batch)
    np.testing.assert_array_equal(read_state(), state)
    assert steps.loss_scaler.dynamic_scale.numpy() == 2.0**39
    if replica_count > 1:
        assert_replicas_agree(steps.variables)


def test_muon_orthogonalizes_the_sum_of_the_replicas_gradients():
    gradients = tf.constant(np.random.default_rng(0).normal(size=(2, 40, 32)), tf.float32)

    def run_two_steps(replica_count):
        strategy = get_strategy(replica_count)
        with strategy.scope():
            kernel = keras.Variable(np.zeros((40, 32), "float32"))
            optimizer = Muon(0.1)
            optimizer.add_orthogonalized_kernels([kernel])
            optimizer.build([kernel])

        def apply_gradient():
            replica_index = tf.distribute.get_replica_context().replica_id_in_sync_group
            optimizer.apply([gradients[replica_index] if replica_count > 1 else tf.reduce_sum(gradients, 0)], [kernel])

        run_step = tf.function(lambda: strategy.run(apply_gradient))
        run_step()
        run_step()
        return strategy.experimental_local_results(kernel.value)

    [expected] = run_two_steps(1)
    for actual in run_two_steps(2):
        np.testing.assert_allclose(actual.numpy(), expected.numpy(), atol=1e-5)


def test_dropout_masks_differ_between_replicas():
    strategy = get_strategy(2)
    with strategy.scope():
        layer = tf_util.Dropout(0.5)
    first, second = tf.function(lambda: strategy.run(lambda: layer(tf.ones(4000), training=True)))().values
    assert np.mean(first == second) == pytest.approx(0.5, abs=0.05)


def test_validation_counts_each_example_once_when_the_last_shards_are_padding():
    strategy = get_strategy(4)
    with strategy.scope():
        steps = create_step_functions(pointnet_tf.create_model("pointnet_cls_basic", 9))
    batches = distribute_batches(strategy, ValidationBatches(IndexedExamples(9), 8, 5), range(2), steps.card)
    labels = np.concatenate([steps.run_validation_step(batch)["labels"] for batch in batches])
    assert labels.ravel().tolist() == [*range(9), *[-1] * 7]
