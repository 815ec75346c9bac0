"""Farthest point sampling in standard operations."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from keras import KerasTensor

from tf_util import modes
from tf_util.base import Layer, is_symbolic, register
from tf_util.tensors import Size, get_shape, to_float32, xla_function

INITIAL_DISTANCE = 3e38
GROUP_SIZE = 32  # Points per group in the first stage of the argmax.


def farthest_point_sample(points: tf.Tensor, sample_count: int) -> tf.Tensor:
    """Sample points from point 0 onward, each the farthest from those already sampled.

    Once every distinct point has been sampled, point 0 repeats.

    Args:
        points: [B, N, 3].
        sample_count: R.

    Returns:
        int32 indices, [B, R]. They have no gradient.
    """
    if is_symbolic(points):
        return FarthestPointSampling(sample_count)(points)
    sample = _sample_compiled if modes.get_current_mode().compiled else _sample
    indices = sample(tf.stop_gradient(to_float32(points)), sample_count)
    return tf.ensure_shape(indices, [points.shape[0], sample_count])


@register
class FarthestPointSampling(Layer):
    """`farthest_point_sample` as a layer: points [B, N, 3] -> int32 indices [B, `sample_count`]."""

    def __init__(self, sample_count: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.sample_count = sample_count

    def call(self, points: tf.Tensor) -> tf.Tensor:
        """Return the indices of the sampled points."""
        return farthest_point_sample(points, self.sample_count)

    def compute_output_spec(self, points: KerasTensor) -> KerasTensor:
        """Return int32 [B, R]."""
        return KerasTensor((points.shape[0], self.sample_count), "int32")


def _run_sampling_loop(
    sample_next: Callable[..., tuple[tf.Tensor, ...]], batch_size: Size, point_count: Size, sample_count: int
) -> tf.Tensor:
    """Iterate `sample_next` on the step, the last index [B], the distances [B, N] and the indices [R, B]."""
    initial_state = (
        1,
        tf.zeros([batch_size], tf.int32),
        tf.fill([batch_size, point_count], INITIAL_DISTANCE),
        tf.zeros([sample_count, batch_size], tf.int32),
    )
    state_shapes = tuple(tf.TensorShape(shape) for shape in ([], [None], [None, None], [sample_count, None]))
    *_, indices = tf.while_loop(
        lambda step, *_: step < sample_count, sample_next, initial_state, state_shapes, parallel_iterations=1
    )
    return tf.reshape(tf.transpose(indices), [batch_size, sample_count])


def _sample(points: tf.Tensor, sample_count: int) -> tf.Tensor:
    """Sample in operations that every export format supports."""
    batch_size, point_count, _ = get_shape(points)
    rows = tf.reshape(points, [-1, 3, 1])
    coordinates = tf.transpose(points, [0, 2, 1])
    row_offsets = tf.range(batch_size) * point_count
    sample_positions = tf.range(sample_count)[:, None]

    def sample_next(
        step: tf.Tensor, last_index: tf.Tensor, min_distances: tf.Tensor, indices: tf.Tensor
    ) -> tuple[tf.Tensor, ...]:
        last_point = tf.gather(rows, last_index + row_offsets)
        min_distances = tf.minimum(min_distances, tf.reduce_sum(tf.square(coordinates - last_point), 1))
        next_index = tf.argmax(min_distances, 1, tf.int32)
        indices = tf.where(tf.equal(sample_positions, step), next_index[None], indices)
        return step + 1, next_index, min_distances, indices

    return _run_sampling_loop(sample_next, batch_size, point_count, sample_count)


@xla_function
def _sample_compiled(points: tf.Tensor, sample_count: int) -> tf.Tensor:
    """Compute `_sample` under XLA, with a two-stage argmax: XLA vectorizes an integer max, but not an argmax."""
    batch_size, point_count, _ = get_shape(points)
    padding = tf.tile(points[:, :1], [1, -point_count % GROUP_SIZE, 1])  # Copies of point 0 are never the first argmax.
    points = tf.concat([points, padding], 1)
    padded_count = get_shape(points)[1]
    rows = tf.reshape(points, [-1, 3])
    coordinates = tf.unstack(points, 3, 2)
    row_offsets = tf.range(batch_size) * padded_count

    def sample_next(
        step: tf.Tensor, last_index: tf.Tensor, min_distances: tf.Tensor, indices: tf.Tensor
    ) -> tuple[tf.Tensor, ...]:
        last_point = tf.gather(rows, last_index + row_offsets)
        distances = sum(tf.square(coordinates[axis] - last_point[:, axis, None]) for axis in range(3))
        min_distances = tf.minimum(min_distances, distances)
        # Non-negative floats sort like their bits.
        groups = tf.reshape(tf.bitcast(min_distances, tf.int32), [batch_size, -1, GROUP_SIZE])
        group_index = tf.argmax(tf.reduce_max(groups, 2), 1, tf.int32)
        group = tf.gather(tf.reshape(groups, [-1, GROUP_SIZE]), group_index + row_offsets // GROUP_SIZE)
        next_index = group_index * GROUP_SIZE + tf.argmax(group, 1, tf.int32)
        return step + 1, next_index, min_distances, tf.tensor_scatter_nd_update(indices, [[step]], next_index[None])

    return _run_sampling_loop(sample_next, batch_size, padded_count, sample_count)
