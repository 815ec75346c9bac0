"""The CACNN networks against the literal implementation, and their invariants."""

import math

import keras
import numpy as np
import pytest
import tensorflow as tf

import cacnn_tf
import tf_util
from benchmarks.literal_cacnn import HEAD_COUNT, LiteralCACNN
from tests.helpers import compute_relative_error
from tests.tensorflow_helpers import assign_golden_weights, disable_dropout

TIE_FREE_SEED = 1  # No two neighbor distances of this input are within rounding error at a selection boundary.


def build_model(network, class_count=50, channel_count=3):
    points = keras.Input((None, channel_count))
    model = keras.Model(points, network(points, class_count)["logits"])
    assign_golden_weights(model)
    return model


def create_points(batch_size, point_count, channel_count=3, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, (batch_size, point_count, channel_count)).astype("float32")


def count_trainable_parameters(model):
    return sum(math.prod(weight.shape) for weight in model.trainable_weights)


def compute_logits_and_gradients(model, points, labels):
    """Return the training-mode logits, and the gradients by the `id` of their weight."""

    @tf.function(autograph=False)
    def run_training_pass(points):
        with tf.GradientTape() as tape:
            logits = model(points, training=True)
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
        return logits, tape.gradient(loss, model.trainable_variables)

    logits, gradients = run_training_pass(points)
    return logits.numpy(), dict(zip(map(id, model.trainable_variables), gradients, strict=True))


@pytest.mark.slow
def test_logits_and_gradients_match_literal_implementation():
    model = build_model(cacnn_tf.cacnn, class_count=7, channel_count=6)
    disable_dropout(model)
    literal_model = LiteralCACNN(model, dropout=False)
    points = tf.constant(create_points(4, 450, 6, TIE_FREE_SEED))
    labels = np.random.default_rng(0).integers(0, 7, (4, 450))
    assert compute_relative_error(tf.function(model)(points), tf.function(literal_model)(points)) < 1e-4

    logits, gradients = compute_logits_and_gradients(model, points, labels)
    expected_logits, literal_gradients = compute_logits_and_gradients(literal_model, points, labels)
    assert compute_relative_error(logits, expected_logits) < 1e-4
    assert all(gradient is not None for gradient in gradients.values())

    weights = tf_util.scoped_weights(model)
    lstm_cell = literal_model.lstm.cell
    expected_gradients = {
        "cac/context/lstm_weights": np.concatenate(
            [literal_gradients[id(lstm_cell.kernel)], literal_gradients[id(lstm_cell.recurrent_kernel)]]
        ),
        "cac/context/output_weights": literal_gradients[id(literal_model.projection)],
    }
    for name in weights:
        if name.endswith("/weights"):
            scope = name.removesuffix("/weights")
            scopes = [f"{scope}{head}" for head in range(HEAD_COUNT)] if "attention" in scope else [scope]
            kernels = [literal_model.get_block(block_scope)[0].kernel for block_scope in scopes]
            expected_gradients[name] = np.concatenate([literal_gradients[id(kernel)] for kernel in kernels], 1)
    for name, expected in expected_gradients.items():
        assert np.linalg.norm(expected) > 1e-5, name
        assert compute_relative_error(np.reshape(gradients[id(weights[name])], expected.shape), expected) < 0.03, name


def test_feature_widths_and_parameter_counts():
    points = keras.Input((None, 3))
    model = keras.Model(points, cacnn_tf.cacnn(points, 50))
    assert [tensor.shape[-1] for tensor in model.get_layer("cac").output] == [176, 48]
    assert model.output["point_features"].shape[-1] == 179
    assert count_trainable_parameters(model) == 1_662_381
    assert count_trainable_parameters(build_model(cacnn_tf.cacnn_lite)) <= 1_662_381 / 3


@pytest.mark.parametrize(
    ("options", "feature_width"),
    [
        ({"context": False}, 51),
        ({"heads": 1, "residual": False, "score_relu": True}, 147),
        ({"attention": False}, 131),
        ({"attention": False, "context": False}, 3),
    ],
)
def test_ablation_options(options, feature_width):
    inputs = [keras.Input((None, 3)), keras.Input((16,))]
    model = keras.Model(inputs, cacnn_tf.cacnn(inputs[0], 50, one_hot=inputs[1], **options))
    assign_golden_weights(model)
    outputs = model([create_points(2, 70), np.eye(2, 16, dtype="float32")])
    assert outputs["point_features"].shape == (2, 70, feature_width)
    assert np.isfinite(outputs["logits"]).all()


@pytest.mark.slow
@pytest.mark.parametrize("network", [cacnn_tf.cacnn, cacnn_tf.cacnn_lite])
def test_tiny_clouds_and_duplicate_points(network):
    model = build_model(network)
    predict = tf.function(model, autograph=False).get_concrete_function(tf.TensorSpec([None, None, 3]))
    for point_count in (1, 2, 20):
        assert np.isfinite(predict(tf.constant(create_points(2, point_count)))).all()
    duplicate_points = tf.constant(np.tile(create_points(2, 10), (1, 2, 1)))
    logits = predict(duplicate_points).numpy()
    np.testing.assert_allclose(logits[:, :10], logits[:, 10:], atol=1e-4)
    _, gradients = compute_logits_and_gradients(model, duplicate_points, np.zeros((2, 20), int))
    assert all(np.isfinite(tf.convert_to_tensor(gradient)).all() for gradient in gradients.values())


def test_equivariant_to_permutations_that_fix_the_first_point():
    model = build_model(cacnn_tf.cacnn)
    points = create_points(1, 500)
    permutation = np.concatenate([[0], 1 + np.random.default_rng(0).permutation(499)])
    assert compute_relative_error(model(points[:, permutation]), model(points).numpy()[:, permutation]) < 1e-3
