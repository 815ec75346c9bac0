"""PointNet++'s ball query in standard operations."""

from typing import Any

import tensorflow as tf
from keras import KerasTensor

from tf_util import modes
from tf_util.base import Layer, is_symbolic, register
from tf_util.neighbors import PADDING_VALUE, search_in_tiles
from tf_util.tensors import get_shape, to_float32, xla_function

WORD_BIT_COUNT = 32


def query_ball_point(radius: float, nsample: int, xyz1: tf.Tensor, xyz2: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Find the first points, in index order, within a radius of each center. The arguments are the reference's.

    Args:
        radius: The exclusive upper bound on the distance.
        nsample: k, the group size.
        xyz1: The points, [B, N, 3].
        xyz2: The centers, [B, R, 3].

    Returns:
        int32 point indices [B, R, k], and the number of points found [B, R], at most k. The remaining slots repeat
        the first point found, or point 0 if the ball is empty.
    """
    if not radius > 0 or nsample < 1:
        raise ValueError(f"radius and nsample must be positive, received {radius} and {nsample}")
    if is_symbolic(xyz1, xyz2):
        return BallQuery(radius, nsample)(xyz1, xyz2)
    points = tf.stop_gradient(to_float32(xyz1))
    centers = tf.stop_gradient(to_float32(xyz2))
    squared_radius = tf.constant(radius * radius, tf.float32)

    def search_with_top_k(centers: tf.Tensor, points: tf.Tensor) -> tf.Tensor:
        return _search_with_top_k(centers, points, squared_radius, nsample)

    if modes.get_current_mode().portable:
        indices = search_with_top_k(centers, points)
    elif modes.get_current_mode().compiled:
        indices = _search_with_bitsets(centers, points, squared_radius, nsample)
    else:
        indices = search_in_tiles(search_with_top_k, centers, points)
    batch_size, point_count, _ = get_shape(points)
    indices = tf.reshape(indices, [batch_size, get_shape(centers)[1], nsample])
    is_found = indices < point_count
    first_indices = tf.where(is_found[..., :1], indices[..., :1], 0)
    return tf.where(is_found, indices, first_indices), tf.reduce_sum(tf.cast(is_found, tf.int32), 2)


@register
class BallQuery(Layer):
    """`query_ball_point` as a layer: points [B, N, 3] and centers [B, R, 3] -> indices [B, R, k] and counts [B, R].

    Args:
        radius: The exclusive upper bound on the distance.
        group_size: k.
    """

    def __init__(self, radius: float, group_size: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.radius = radius
        self.group_size = group_size

    def call(self, points: tf.Tensor, centers: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Return each ball's point indices and their count."""
        return query_ball_point(self.radius, self.group_size, points, centers)

    def compute_output_spec(self, points: KerasTensor, centers: KerasTensor) -> tuple[KerasTensor, KerasTensor]:
        """Return int32 [B, R, k] and [B, R]."""
        return KerasTensor((*centers.shape[:2], self.group_size), "int32"), KerasTensor(centers.shape[:2], "int32")


def _search_with_top_k(centers: tf.Tensor, points: tf.Tensor, squared_radius: tf.Tensor, group_size: int) -> tf.Tensor:
    """Map centers [..., R, 3] and points [..., N, 3] to sorted indices [..., R, k], with N in the unfilled slots."""
    point_count = tf.shape(points)[-2]
    coordinate_pairs = zip(tf.unstack(centers, 3, -1), tf.unstack(points, 3, -1), strict=True)
    squared_distances = sum(
        tf.square(tf.expand_dims(center, -1) - tf.expand_dims(point, -2)) for center, point in coordinate_pairs
    )
    # Earlier points score higher, and points outside the ball score 0. The padding covers N < k.
    scores = to_float32(squared_distances < squared_radius) * to_float32(point_count - tf.range(point_count))
    scores = tf.pad(scores, [[0, 0]] * (scores.shape.rank - 1) + [[0, group_size]])
    return point_count - tf.cast(tf.math.top_k(scores, group_size).values, tf.int32)


@xla_function
def _search_with_bitsets(
    centers: tf.Tensor, points: tf.Tensor, squared_radius: tf.Tensor, group_size: int
) -> tf.Tensor:
    """Map centers [B, R, 3] and points [B, N, 3] to sorted indices [B, R, k], at least N in the unfilled slots.

    Each ball's membership is packed into a bitset, so no [B, R, N] tensor is materialized. Slot j then holds the
    position of the set bit of rank j. Every step is vectorized over the centers.
    """
    batch_size, point_count, _ = get_shape(points)
    center_count = get_shape(centers)[1]
    points = tf.pad(points, [[0, 0], [0, -point_count % WORD_BIT_COUNT], [0, 0]], constant_values=PADDING_VALUE)
    points = tf.reshape(points, [batch_size, -1, WORD_BIT_COUNT, 3])
    word_count = get_shape(points)[1]
    squared_distances = sum(tf.square(points[..., axis, None] - centers[:, None, None, :, axis]) for axis in range(3))
    bit_values = tf.constant([[1 << bit] for bit in range(WORD_BIT_COUNT)], tf.uint32)
    words = tf.reduce_sum(tf.where(squared_distances < squared_radius, bit_values, 0), 2)  # [B, words, R]

    ranks = tf.range(group_size)[:, None]
    cumulative_counts = tf.cumsum(_count_bits(words), 1)
    word_indices = tf.reduce_sum(tf.cast(cumulative_counts[:, None] <= ranks[:, None], tf.int32), 2)  # [B, k, R]
    word_rows = tf.range(batch_size)[:, None, None] * word_count + tf.minimum(word_indices, word_count - 1)
    flat_indices = tf.cast(word_rows, tf.int64) * tf.cast(center_count, tf.int64) + tf.range(
        center_count, dtype="int64"
    )
    selected_words = tf.gather(tf.reshape(words, [-1]), flat_indices)
    preceding_counts = tf.gather(tf.reshape(cumulative_counts, [-1]), flat_indices) - _count_bits(selected_words)
    indices = word_indices * WORD_BIT_COUNT + _find_set_bit(selected_words, ranks - preceding_counts)
    return tf.transpose(indices, [0, 2, 1])


def _count_bits(words: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.raw_ops.PopulationCount(x=words), tf.int32)


def _find_set_bit(words: tf.Tensor, ranks: tf.Tensor) -> tf.Tensor:
    """Return the position of the set bit of rank `ranks` in each of the uint32 `words`, by binary search."""
    positions = tf.zeros_like(words)
    for step in (16, 8, 4, 2, 1):
        lower_bits = tf.bitwise.left_shift(words, WORD_BIT_COUNT - step - positions)
        positions = tf.where(_count_bits(lower_bits) <= ranks, positions + step, positions)
    return tf.cast(positions, tf.int32)
