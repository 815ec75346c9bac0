"""The training values of PointNet++'s golden files, with and without the reference's summation error.

TensorFlow 1.15's fused batch norm adds up its 100,000 or more rows one after another in float32. That rounding error
moves the training logits by up to 0.05, far more than the golden tolerances, so only an implementation with the same
order of summation reproduces them. The unfused networks are therefore run twice. With sequential sums they must
reproduce the reference's values. With float64 sums they give the expected values of the fused networks, which

    python -m tests.networks.pointnet2_golden

writes to tests/golden/NAME_float64_sums.npz.
"""

from functools import partial
from unittest import mock

import numpy as np
import tensorflow as tf

import tf_util
from pointnet_tf.networks.pointnet2 import LEVELS
from tests.networks.golden import (
    assert_training_values_match,
    compute_training_values,
    create_golden_model,
    load_golden_values,
)
from tests.tensorflow_helpers import GOLDEN_DIRECTORY


def get_learning_rate(network):
    return 0.001 if "cls" in network else 0.01


def assert_pointnet2_values_match(model, actual, golden):
    # The gradient of a bias before batch norm is rounding noise.
    weight_names = tf_util.scoped_weights(model)
    ignored_names = [name.replace("/bn/gamma", "/biases") for name in weight_names if name.endswith("/bn/gamma")]
    assert_training_values_match(model, actual, golden, loss_tolerance=1e-2, ignored_names=ignored_names)


def _compute_moments(compute_moments, sum_dtype, x, axes):
    """Return the moments of a convolution's output from NumPy's column sums, which add the rows in order."""
    mean, variance = compute_moments(x, axes)
    if x.ndim != 4:
        return mean, variance
    rows = x.numpy().reshape(-1, x.shape[-1])
    summed_mean = (rows.sum(0, sum_dtype) / len(rows)).astype("float32")
    summed_variance = (np.square(rows - summed_mean).sum(0, sum_dtype) / len(rows)).astype("float32")
    # The values are NumPy's, and the gradients TensorFlow's.
    return summed_mean + (mean - tf.stop_gradient(mean)), summed_variance + (variance - tf.stop_gradient(variance))


def compute_unfused_values(network, sum_dtype):
    """Return the unfused model of `network`, and its training values with batch norm's sums in `sum_dtype`."""
    with tf_util.mode(plain=True):
        model = create_golden_model(network)
    golden = load_golden_values(network)
    with mock.patch.object(tf.nn, "moments", partial(_compute_moments, tf.nn.moments, sum_dtype)):
        return model, compute_training_values(model, golden, get_learning_rate(network), is_eager=True)


def write_expected_values():
    for network in LEVELS:
        assert_pointnet2_values_match(*compute_unfused_values(network, "float32"), load_golden_values(network))
        _, values = compute_unfused_values(network, "float64")
        np.savez_compressed(GOLDEN_DIRECTORY / f"{network}_float64_sums.npz", **values)
        print(f"{network} reproduces the reference with sequential sums; wrote its values with float64 sums")


if __name__ == "__main__":
    write_expected_values()
