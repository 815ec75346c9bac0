"""Gathering points by index."""

import tensorflow as tf
from keras import KerasTensor

from tf_util.base import Layer, is_symbolic, register
from tf_util.tensors import flatten_to_rows, get_shape


def gather_points(values: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    """Gather rows of each cloud.

    Args:
        values: [B, N, C].
        indices: int32 point indices, [B, ...].

    Returns:
        [B, ..., C].
    """
    if is_symbolic(values, indices):
        return GatherPoints()(values, indices)
    return tf.gather(flatten_to_rows(values), get_row_indices(values, indices))


def get_row_indices(values: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    """Convert each cloud's point `indices` [B, ...] to indices into the B * N rows of `values` [B, N, C]."""
    batch_size, point_count, _ = get_shape(values)
    row_offsets = tf.reshape(tf.range(batch_size) * point_count, [-1] + [1] * (indices.shape.rank - 1))
    return indices + row_offsets


@register
class GatherPoints(Layer):
    """`gather_points` as a layer: values [B, N, C] and indices [B, ...] -> [B, ..., C]."""

    def call(self, values: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
        """Gather the rows `indices` of each cloud's `values`."""
        return gather_points(values, indices)

    def compute_output_spec(self, values: KerasTensor, indices: KerasTensor) -> KerasTensor:
        """Return [B, ..., C] in the dtype of `values`."""
        return KerasTensor((*indices.shape, values.shape[-1]), values.dtype)
