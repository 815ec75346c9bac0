"""Dropout by keep probability, with an independent mask on every replica."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_util.base import Layer, Shape, register
from tf_util.replicas import get_replica_index
from tf_util.tensors import to_float32, xla_function


def _hash_uint32(bits: tf.Tensor) -> tf.Tensor:
    """Apply a 32-bit integer hash with the constants of MurmurHash3's finalizer."""
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        shifted = tf.bitwise.right_shift(bits, tf.constant(shift, tf.uint32))
        bits = tf.bitwise.bitwise_xor(bits, shifted) * tf.constant(multiplier, tf.uint32)
    return bits


@xla_function
def _apply_mask(x: tf.Tensor, key: tf.Tensor, keep_prob: float, broadcast_axes: tuple[int, ...]) -> tf.Tensor:
    # Hashing each element's index is one vectorized pass, and the backward pass need not store the mask.
    mask_shape = [1 if axis in broadcast_axes else tf.shape(x)[axis] for axis in range(x.shape.rank)]
    element_indices = tf.cast(tf.reshape(tf.range(tf.reduce_prod(mask_shape)), mask_shape), tf.uint32)
    random_bits = _hash_uint32(_hash_uint32(element_indices + key[0]) + key[1])
    keep_mask = random_bits < tf.constant(int(keep_prob * 2**32), tf.uint32)
    return tf.cast(tf.where(keep_mask, to_float32(x) * (1 / keep_prob), 0.0), x.dtype)


@register
class Dropout(Layer):
    """Inverted dropout on a tensor of any shape.

    Args:
        keep_prob: The probability that an element is kept in training. Kept elements are divided by it.
        noise_shape: The mask's shape, one size per axis. The mask is broadcast along axes of size 1.
    """

    def __init__(self, keep_prob: float = 0.5, noise_shape: Sequence[int | None] | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not 0 < keep_prob <= 1:
            raise ValueError(f"keep_prob must be above 0 and at most 1, received {keep_prob}")
        self.keep_prob = keep_prob
        self.noise_shape = None if noise_shape is None else tuple(noise_shape)
        self.seed_generator = keras.random.SeedGenerator()

    def call(self, x: tf.Tensor, training: bool = False) -> tf.Tensor:
        """Apply a new random mask in training; return `x` unchanged otherwise."""
        if not training or self.keep_prob == 1:
            return x
        seed = tf.random.fold_in(tf.cast(self.seed_generator.next(), tf.int32), get_replica_index())
        key = tf.bitcast(seed, tf.uint32)
        broadcast_axes = tuple(axis for axis, size in enumerate(self.noise_shape or ()) if size == 1)

        def apply_mask(values: tf.Tensor) -> tf.Tensor:
            return _apply_mask(values, key, self.keep_prob, broadcast_axes)

        @tf.custom_gradient
        def apply_dropout(x: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
            return apply_mask(x), apply_mask

        return apply_dropout(x)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        """Return `input_shape`."""
        return input_shape
