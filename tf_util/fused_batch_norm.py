"""Batch statistics of per-point layers in few passes over memory, with custom gradients.

Matrix products use TensorFlow's own kernels, which are faster than XLA's on a CPU. Chains of elementwise operations
are small XLA functions, which contain no all-reduce and so run under every strategy.
"""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_util.batch_norm import EPSILON
from tf_util.replicas import batch_average, synchronize_moments
from tf_util.tensors import to_float32, xla_function

# The largest ratio of squared mean to variance at which the uncentered covariance is accurate enough.
# The output of batch norm and ReLU starts at about 0.5.
MAX_SQUARED_MEAN_RATIO = 4


@xla_function
def _compute_mean(x: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(to_float32(x), 0)


def _compute_second_moment(x: tf.Tensor) -> tf.Tensor:
    return tf.matmul(x, x, transpose_a=True) / to_float32(tf.shape(x)[0])


@tf.custom_gradient
def compute_mean_and_covariance(x: tf.Tensor) -> tuple[tuple[tf.Tensor, tf.Tensor], Callable[..., Any]]:
    """Return the float32 mean [K] and biased covariance [K, K] of the rows of `x` [M, K]."""
    row_count = to_float32(tf.shape(x)[0])
    mean = _compute_mean(x)
    one_pass_covariance = _compute_second_moment(to_float32(x)) - mean[:, None] * mean
    # That difference loses digits only if x is far from zero, which is rare. Then x is centered in a second pass.
    is_accurate = tf.reduce_sum(mean * mean) <= MAX_SQUARED_MEAN_RATIO * tf.linalg.trace(one_pass_covariance)
    covariance = tf.cond(is_accurate, lambda: one_pass_covariance, lambda: _compute_second_moment(to_float32(x) - mean))

    def compute_gradient(d_mean: tf.Tensor, d_covariance: tf.Tensor) -> tf.Tensor:
        slope, offset = compute_moment_gradient(mean, d_mean, d_covariance, row_count, x.dtype)
        return tf.nn.bias_add(tf.matmul(x, slope), offset)

    return (mean, covariance), compute_gradient


def compute_moment_gradient(
    mean: tf.Tensor, d_mean: tf.Tensor, d_covariance: tf.Tensor, row_count: tf.Tensor, dtype: tf.DType
) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the slope [K, K] and offset [K] for which `x @ slope + offset` is the gradient of x through its moments.

    Args:
        mean: The mean of the rows of x, [K].
        d_mean: The gradient of that mean.
        d_covariance: The gradient of the covariance, [K, K].
        row_count: The number of rows, as float32.
        dtype: The dtype of x and of the results.
    """
    slope = tf.cast((d_covariance + tf.transpose(d_covariance)) / row_count, dtype)
    offset = d_mean / row_count - tf.reduce_sum(mean[:, None] * to_float32(slope), 0)
    return slope, tf.cast(offset, dtype)


def compute_product_moments(mean: tf.Tensor, covariance: tf.Tensor, kernel: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the mean and variance [C] of `x @ kernel`, given the `mean` [K] and `covariance` [K, K] of x."""
    return tf.reduce_sum(mean[:, None] * kernel, 0), tf.reduce_sum(tf.matmul(covariance, kernel) * kernel, 0)


@xla_function
def _compute_moments(z: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    mean = tf.reduce_mean(to_float32(z), 0)
    return mean, tf.reduce_mean(tf.square(to_float32(z) - mean), 0)


@xla_function
def _compute_activation(z: tf.Tensor, mean: tf.Tensor, scale: tf.Tensor, beta: tf.Tensor, activation: str) -> tf.Tensor:
    return tf.cast(keras.activations.get(activation)((to_float32(z) - mean) * scale + beta), z.dtype)


@xla_function
def _compute_activation_gradient(
    dy: tf.Tensor, z: tf.Tensor, mean: tf.Tensor, scale: tf.Tensor, beta: tf.Tensor, activation: str
) -> tf.Tensor:
    normalized = (to_float32(z) - mean) * scale + beta
    with tf.GradientTape() as tape:
        tape.watch(normalized)
        y = keras.activations.get(activation)(normalized)
    return tf.cast(tape.gradient(y, normalized, to_float32(dy)), dy.dtype)


@xla_function
def compute_gradient_sums(d_normalized: tf.Tensor, z: tf.Tensor, mean: tf.Tensor) -> tf.Tensor:
    """Return the column sums of `d_normalized` [M, C] and of its product with `z` - `mean`, stacked as [2, C]."""
    d_normalized = to_float32(d_normalized)
    return tf.stack([tf.reduce_sum(d_normalized, 0), tf.reduce_sum(d_normalized * (to_float32(z) - mean), 0)])


@xla_function
def _compute_input_gradient(
    d_normalized: tf.Tensor, z: tf.Tensor, mean: tf.Tensor, scale: tf.Tensor, offset: tf.Tensor, slope: tf.Tensor
) -> tf.Tensor:
    return tf.cast(scale * (to_float32(d_normalized) - offset - (to_float32(z) - mean) * slope), z.dtype)


def normalize_and_activate(
    z: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor, activation: str
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Apply training-mode batch norm and an activation.

    Args:
        z: [M, C].
        gamma: The scale, [C].
        beta: The shift, [C].
        activation: The name of a Keras activation.

    Returns:
        The output [M, C], and the global batch's mean and biased variance [C], which have no gradient.
    """

    @tf.custom_gradient
    def forward(z: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor) -> tuple[Any, Callable[..., Any]]:
        row_count = tf.shape(z)[0]
        mean, variance = _compute_moments(z)
        mean, variance = synchronize_moments(mean, variance, row_count)
        inverse_variance = 1 / (variance + EPSILON)
        scale = gamma * tf.sqrt(inverse_variance)

        def compute_gradient(dy: tf.Tensor, *_: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
            d_normalized = _compute_activation_gradient(dy, z, mean, scale, beta, activation)
            sums = compute_gradient_sums(d_normalized, z, mean)
            averages = batch_average(sums / to_float32(row_count), row_count)
            dz = _compute_input_gradient(d_normalized, z, mean, scale, averages[0], averages[1] * inverse_variance)
            return dz, sums[1] * tf.sqrt(inverse_variance), sums[0]

        return (_compute_activation(z, mean, scale, beta, activation), mean, variance), compute_gradient

    return forward(z, tf.convert_to_tensor(gamma), tf.convert_to_tensor(beta))
