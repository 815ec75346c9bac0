"""Exact nearest neighbor search in standard operations. Selecting the top k costs more than the distances."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from keras import KerasTensor

from tf_util import modes
from tf_util.base import Layer, is_symbolic, register
from tf_util.bitonic_sort import select_smallest_keys
from tf_util.gather import gather_points
from tf_util.tensors import ceil_divide, get_shape, to_float32, xla_function

CPU_TILE_DISTANCE_COUNT = 1 << 19  # Distances in memory at a time, so that memory never grows with N squared.
GPU_TILE_DISTANCE_COUNT = 1 << 26
MIN_TILE_QUERY_COUNT = 32  # Fewer would leave SIMD lanes idle.
GROUP_SIZE_BITS = 4
GROUP_SIZE = 1 << GROUP_SIZE_BITS
PADDING_VALUE = 3e38


def nearest_neighbours(queries: tf.Tensor, points: tf.Tensor, k: int, ordered: bool = True) -> tf.Tensor:
    """Find the `k` nearest points to each query.

    Args:
        queries: [B, Q, 3].
        points: [B, N, 3].
        k: The number of neighbors. If N is less than `k`, the sorted neighbors repeat cyclically.
        ordered: Sort the neighbors by increasing distance. Otherwise their order is unspecified.

    Returns:
        int32 point indices, [B, Q, k]. They have no gradient.
    """
    if is_symbolic(queries, points):
        return NearestNeighbors(k, ordered)(queries, points)
    queries = tf.stop_gradient(to_float32(queries))
    points = tf.stop_gradient(to_float32(points))
    batch_size, point_count, _ = get_shape(points)
    distinct_count = min(k, point_count) if isinstance(point_count, int) else tf.minimum(k, point_count)
    has_enough_points = isinstance(distinct_count, int) and distinct_count == k
    ordered = ordered or not has_enough_points

    def search_with_top_k(queries: tf.Tensor, points: tf.Tensor) -> tf.Tensor:
        return tf.math.top_k(_compute_scores(queries, points), distinct_count, ordered).indices

    def search_with_group_maxima(queries: tf.Tensor, points: tf.Tensor) -> tf.Tensor:
        return _select_top_k_by_groups(_compute_scores(queries, points, min_group_count=k), k, ordered)

    def search_hierarchically(queries: tf.Tensor, points: tf.Tensor) -> tf.Tensor:
        return _search_hierarchically(queries, points, k)

    if modes.get_current_mode().portable:
        indices = search_with_top_k(queries, points)
    elif not modes.is_tiled():
        indices = search_in_tiles(search_with_top_k, queries, points)
    elif modes.get_current_mode().compiled:
        indices = search_in_tiles(search_hierarchically, queries, points)
    else:
        indices = search_in_tiles(search_with_group_maxima, queries, points)
    if not has_enough_points:
        indices = tf.gather(indices, tf.range(k) % distinct_count, axis=2)
    return tf.reshape(indices, [batch_size, get_shape(queries)[1], k])


@register
class NearestNeighbors(Layer):
    """`nearest_neighbours` as a layer: queries [B, Q, 3] and points [B, N, 3] -> int32 indices [B, Q, k]."""

    def __init__(self, k: int, ordered: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.k = k
        self.ordered = ordered

    def call(self, queries: tf.Tensor, points: tf.Tensor) -> tf.Tensor:
        """Return the indices of each query's nearest points."""
        return nearest_neighbours(queries, points, self.k, self.ordered)

    def compute_output_spec(self, queries: KerasTensor, points: KerasTensor) -> KerasTensor:
        """Return int32 [B, Q, k]."""
        return KerasTensor((*queries.shape[:2], self.k), "int32")


def search_in_tiles(
    search: Callable[[tf.Tensor, tf.Tensor], tf.Tensor], queries: tf.Tensor, points: tf.Tensor
) -> tf.Tensor:
    """Run `search` on one slice of one cloud's queries at a time. All slices have one size, as XLA requires.

    Args:
        search: Maps queries [q, 3] and one cloud's points [N, 3] to int32 indices [q, k].
        queries: [B, Q, 3].
        points: [B, N, 3].

    Returns:
        [B, Q, k].
    """
    batch_size, query_count, _ = get_shape(queries)
    point_count = get_shape(points)[1]
    distance_count = CPU_TILE_DISTANCE_COUNT if modes.is_tiled() else GPU_TILE_DISTANCE_COUNT
    tiles_per_cloud = ceil_divide(query_count, tf.maximum(distance_count // point_count, MIN_TILE_QUERY_COUNT))
    tile_size = ceil_divide(query_count, tiles_per_cloud)
    padded_count = tiles_per_cloud * tile_size
    padded_queries = tf.pad(queries, [[0, 0], [0, padded_count - query_count], [0, 0]])
    tiles = tf.reshape(padded_queries, [batch_size * tiles_per_cloud, tile_size, 3])
    cloud_indices = tf.range(batch_size * tiles_per_cloud) // tiles_per_cloud

    def search_tile(arguments: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
        tile, cloud_index = arguments
        return search(tile, tf.gather(points, cloud_index))

    indices = tf.map_fn(
        search_tile,
        (tiles, cloud_indices),
        fn_output_signature=tf.int32,
        parallel_iterations=1 if tf.executing_eagerly() else 2,
    )
    return tf.reshape(indices, [batch_size, padded_count, -1])[:, :query_count]


def _compute_scores(queries: tf.Tensor, points: tf.Tensor, min_group_count: int = 0) -> tf.Tensor:
    """Return q.p - p.p / 2, [..., Q, N], which decreases with the distance and is one matrix product.

    Args:
        queries: [..., Q, 3].
        points: [..., N, 3].
        min_group_count: If positive, pad N to a multiple of `GROUP_SIZE`, and to at least this many groups, with
            scores that rank last. This requires unbatched inputs.
    """
    centroid = tf.reduce_mean(points, -2, keepdims=True)  # Centering avoids cancellation far from the origin.
    queries = queries - centroid
    points = points - centroid
    queries = tf.concat([queries, tf.ones_like(queries[..., :1])], -1)
    points = tf.concat([points, -0.5 * tf.reduce_sum(points * points, -1, keepdims=True)], -1)
    if min_group_count:
        point_count = tf.shape(points)[0]
        group_count = tf.maximum(ceil_divide(point_count, GROUP_SIZE), min_group_count)
        padding = tf.tile([[0, 0, 0, -PADDING_VALUE]], [group_count * GROUP_SIZE - point_count, 1])
        points = tf.concat([points, padding], 0)
    return tf.matmul(queries, tf.linalg.matrix_transpose(points))


def _select_top_k_by_groups(scores: tf.Tensor, k: int, ordered: bool) -> tf.Tensor:
    """Return the top-k indices of `scores` [Q, N] without XLA, in half the time of `top_k` on a CPU.

    The cost of `top_k` grows with its heap insertions. The k highest scores lie in the k groups with the highest
    maxima, and none is below the k-th of those maxima, so all other scores can be excluded or clamped first.
    """
    query_count = tf.shape(scores)[0]
    groups = tf.reshape(scores, [-1, GROUP_SIZE])
    group_maxima = tf.reshape(tf.reduce_max(groups, 1), [query_count, -1])
    threshold = tf.raw_ops.NthElement(input=group_maxima, n=k - 1, reverse=True)[:, None]
    top_groups = tf.math.top_k(tf.sign(group_maxima - threshold), k, sorted=False).indices
    candidates = gather_points(tf.reshape(groups, [query_count, -1, GROUP_SIZE]), top_groups)
    candidates = tf.maximum(tf.reshape(candidates, [query_count, -1]), tf.math.nextafter(threshold, -PADDING_VALUE))
    top_candidates = tf.math.top_k(candidates, k, ordered).indices
    group_rank = tf.bitwise.right_shift(top_candidates, GROUP_SIZE_BITS)
    index_in_group = tf.bitwise.bitwise_and(top_candidates, GROUP_SIZE - 1)
    group_starts = tf.reshape(top_groups * GROUP_SIZE, [-1])
    return tf.gather(group_starts, group_rank + tf.range(query_count)[:, None] * k) + index_in_group


@xla_function
def _search_hierarchically(queries: tf.Tensor, points: tf.Tensor, k: int) -> tf.Tensor:
    """Map queries [Q, 3] and points [N, 3] to indices [Q, k] without data-dependent branches, vectorized over Q.

    The points form a three-level tree in which a node's key is the least distance below it. The k nearest nodes of
    one level are children of the k nearest nodes of the level above, so three short sorts find the neighbors.
    """
    point_count = tf.shape(points)[0]
    query_count = tf.shape(queries)[0]
    # This branching factor balances the lengths of the three sorts.
    branching = _round_up_to_power_of_two(to_float32(point_count) ** (1 / 3) / (2.9 * k) ** (1 / 3))
    root_count = tf.maximum(ceil_divide(point_count, branching * branching), k)
    padding_count = root_count * branching * branching - point_count
    points = tf.pad(points, [[0, padding_count], [0, 0]], constant_values=PADDING_VALUE)
    squared_distances = sum(tf.square(points[:, axis, None] - queries[:, axis]) for axis in range(3))
    level_keys = [tf.bitcast(tf.abs(squared_distances), tf.int32)]  # Non-negative floats sort like their bits.
    for node_count in (root_count * branching, root_count):
        level_keys.append(tf.reduce_min(tf.reshape(level_keys[-1], [branching, node_count, query_count]), 0))

    nearest_nodes = select_smallest_keys(level_keys.pop(), tf.range(root_count)[:, None], k)
    for node_count in (root_count, root_count * branching):
        children = nearest_nodes + node_count * tf.range(branching)[:, None, None]
        children = tf.reshape(children, [branching * k, query_count])
        child_keys = tf.gather(tf.reshape(level_keys.pop(), [-1]), children * query_count + tf.range(query_count))
        nearest_nodes = select_smallest_keys(child_keys, children, k)
    return tf.transpose(tf.minimum(nearest_nodes, point_count - 1))  # Padding is selected only ahead of NaN.


def _round_up_to_power_of_two(value: tf.Tensor) -> tf.Tensor:
    powers = tf.constant([1 << bit for bit in range(31)])
    return tf.reduce_min(tf.where(tf.cast(powers, value.dtype) >= value, powers, powers[-1]))
