import keras
import numpy as np
import pytest
import tensorflow as tf

import pointnet_tf
from pointnet_tf.config.groups import OptimizerSettings
from pointnet_tf.training.optimizers import Adam, Momentum, Muon, find_hidden_kernels, orthogonalize_blocks

LEARNING_RATES = (0.1, 0.1, 0.01, 0.01)
GRADIENTS = np.random.default_rng(0).normal(size=(4, 3)).astype("float32") * [1, 1e-4, 1e-7]


def apply_gradients(optimizer):
    weight = keras.Variable(np.zeros(3, "float32"))
    optimizer.build([weight])
    apply_gradient = tf.function(lambda gradient: optimizer.apply([gradient], [weight]))
    for learning_rate, gradient in zip(LEARNING_RATES, GRADIENTS, strict=True):
        optimizer.learning_rate.assign(learning_rate)
        apply_gradient(tf.constant(gradient, tf.float32))
    return weight.numpy()


def test_momentum_matches_tf1_across_a_learning_rate_change():
    expected = velocity = 0
    for learning_rate, gradient in zip(LEARNING_RATES, GRADIENTS, strict=True):
        velocity = 0.8 * velocity + gradient
        expected = expected - learning_rate * velocity
    optimizer = Momentum.from_settings(OptimizerSettings(momentum=0.8), model=None)
    np.testing.assert_allclose(apply_gradients(optimizer), expected, rtol=1e-5)
    assert not np.allclose(apply_gradients(keras.optimizers.SGD(momentum=0.8)), expected, rtol=0.05)


@pytest.mark.parametrize("optimizer_class", [Adam, Muon])
def test_adam_matches_tf1_and_muon_uses_it_for_other_weights(optimizer_class):
    expected = first_moment = second_moment = 0
    for step, (learning_rate, gradient) in enumerate(zip(LEARNING_RATES, GRADIENTS, strict=True), 1):
        first_moment = 0.9 * first_moment + 0.1 * gradient
        second_moment = 0.999 * second_moment + 0.001 * gradient**2
        corrected_rate = learning_rate * np.sqrt(1 - 0.999**step) / (1 - 0.9**step)
        expected = expected - corrected_rate * first_moment / (np.sqrt(second_moment) + 1e-8)
    np.testing.assert_allclose(apply_gradients(optimizer_class()), expected, rtol=1e-4)


@pytest.mark.parametrize("optimizer_class", [Adam, Momentum])
def test_learning_rate_multiplier_applies_to_its_variables_only(optimizer_class):
    weights = [keras.Variable([0.0]), keras.Variable([0.0])]
    optimizer = optimizer_class(0.1)
    optimizer.set_learning_rate_multiplier(weights[1:], 0.25)
    optimizer.apply([tf.ones(1)] * 2, weights)
    np.testing.assert_allclose(np.ravel(weights), [-0.1, -0.025], rtol=1e-5)


def test_muon_matches_keras_on_a_kernel_of_one_block():
    initial_value, *gradients = np.random.default_rng(0).normal(size=(4, 48, 32)).astype("float32")
    actual = keras.Variable(initial_value[None, None])
    expected = keras.Variable(initial_value)
    optimizer = Muon(0.1, weight_decay=0.05)
    keras_optimizer = keras.optimizers.Muon(0.1, weight_decay=0.05, rms_rate=0.3)
    optimizer.add_orthogonalized_kernels([actual])
    for gradient in map(tf.constant, gradients):
        optimizer.apply([gradient[None, None]], [actual])
        keras_optimizer.apply([gradient], [expected])
    np.testing.assert_allclose(actual.numpy()[0, 0], expected.numpy(), atol=1e-4)


@pytest.mark.parametrize("rank", [0, 3, 128])
def test_each_block_keeps_its_singular_vectors_and_gets_similar_singular_values(rank):
    rng = np.random.default_rng(0)
    left, right = (np.linalg.qr(rng.normal(size=(2, size, 128)))[0][..., :rank] for size in (128, 400))
    blocks = left * np.geomspace(1, 0.05, rank) @ right.mT * [[[1e-4]], [[100]]]
    matrix = tf.constant(blocks.reshape(256, 400).T, tf.float32)
    actual = orthogonalize_blocks(matrix, 1 / 20).numpy().T.reshape(2, 128, 400)
    singular_values = np.diagonal(left.mT @ actual @ right, axis1=1, axis2=2)
    assert ((singular_values > 0.65) & (singular_values < 1.25)).all()
    np.testing.assert_allclose(actual, left * singular_values[:, None] @ right.mT, atol=5e-3)


def test_input_and_output_layers_are_not_orthogonalized():
    model = pointnet_tf.create_model("pointnet_cls")
    kernel_paths = {weight.path for weight in model.weights if weight.name == "weights"}
    other_paths = kernel_paths - {weight.path for weight in find_hidden_kernels(model)}
    assert {path.split("/")[0] for path in other_paths} == {
        "transform_net1.tconv1",
        "transform_net1.transform_XYZ",
        "conv1",
        "transform_net2.transform_feat",
        "fc3",
    }
