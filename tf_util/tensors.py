"""Shape and compilation utilities for traced code."""

from typing import Any

import tensorflow as tf

type Size = Any  # An int where it is known at trace time, otherwise a scalar tensor.

xla_function = tf.function(jit_compile=True, autograph=False)


def get_shape(tensor: tf.Tensor) -> list[Size]:
    """Return the size of each axis: an int where it is static, otherwise a scalar tensor."""
    return [tf.shape(tensor)[axis] if size is None else size for axis, size in enumerate(tensor.shape)]


def flatten_to_rows(tensor: tf.Tensor) -> tf.Tensor:
    """Reshape [..., C] to [M, C]."""
    return tf.reshape(tensor, [-1, tensor.shape[-1]])


def to_float32(tensor: tf.Tensor) -> tf.Tensor:
    """Cast `tensor` to float32."""
    return tf.cast(tensor, tf.float32)


def ceil_divide(dividend: Size, divisor: Size) -> Size:
    """Divide positive integers, rounding up."""
    return (dividend + divisor - 1) // divisor
