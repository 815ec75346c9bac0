"""Compares fused layers with the unfused ones that they replace."""

import keras
import numpy as np
import tensorflow as tf

import tf_util
from tests.helpers import compute_relative_error
from tests.tensorflow_helpers import assign_golden_weights


def build_model(apply_layers, input_shape, is_plain=False):
    """Return the model of `apply_layers`, with golden weights."""
    with tf_util.mode(plain=is_plain):
        inputs = keras.Input(input_shape)
        return assign_golden_weights(keras.Model(inputs, apply_layers(inputs)))


def compute_results(model, x):
    """Return both outputs, the gradients, and the moving averages after one training pass, by name."""
    weights = tf_util.scoped_weights(model)
    trainable_weights = {name: weight for name, weight in weights.items() if weight.trainable}

    @tf.function(autograph=False)
    def run_model(x):
        inference_output = model(x)
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = model(x, training=True)
            loss = tf.reduce_sum(y * tf.random.stateless_normal(y.shape, [1, 2]))
        gradients = tf.nest.map_structure(tf.convert_to_tensor, tape.gradient(loss, {"input": x, **trainable_weights}))
        return {"inference": inference_output, "training": y, **gradients}

    results = run_model(tf.constant(x))
    return results | {name: weight.numpy() for name, weight in weights.items() if not weight.trainable}


def assert_results_match(actual, expected, tolerance=2e-4):
    assert actual.keys() == expected.keys()
    for name in expected:
        if name.endswith("/biases") and name.replace("/biases", "/bn/gamma") in expected:
            # Batch norm cancels the bias; the unfused layers' gradient is rounding noise.
            assert np.abs(actual[name]).max() < 1e-4, name
        else:
            assert compute_relative_error(actual[name], expected[name]) < tolerance, name
