"""`preprocessing.outliers.find_object_outliers` in TensorFlow operations. That module explains the rule."""

import math
import sys

import tensorflow as tf

from pointnet_tf.preprocessing import outliers

_CELL_INDEX_LIMIT = 2**19
_TILE_SIZE = 1024  # Queries per distance matrix, which bounds the memory.


def find_object_outliers(xyz: tf.Tensor) -> tf.Tensor:
    """Return bool [N] for the points of `xyz`, float64 [N, 3], that are far out and detached."""
    point_count = tf.shape(xyz)[0]
    low, high = compute_trimmed_limits(tf.transpose(xyz), outliers.OBJECT_TAIL_FRACTION)
    center = tf.reduce_mean(tf.clip_by_value(xyz, low, high), 0)
    radii = tf.norm(xyz - center, axis=1)
    _, bulk_radius = compute_trimmed_limits(radii, outliers.OBJECT_TAIL_FRACTION)
    is_candidate = radii > outliers.OBJECT_MARGIN * bulk_radius

    def find_detached_candidates() -> tf.Tensor:
        indices = tf.where(radii >= 0.5 * bulk_radius)
        is_detached = _find_detached_points(
            tf.gather_nd(xyz, indices), tf.gather_nd(radii, indices), tf.gather_nd(is_candidate, indices), point_count
        )
        is_outlier = tf.tensor_scatter_nd_update(is_candidate, indices, is_detached)
        return is_outlier & (radii > outliers.OBJECT_MARGIN * tf.reduce_max(tf.boolean_mask(radii, ~is_outlier)))

    has_candidates = (point_count >= outliers.MIN_POINT_COUNT) & (bulk_radius > 0) & tf.reduce_any(is_candidate)
    return tf.cond(has_candidates, find_detached_candidates, lambda: tf.zeros_like(is_candidate))


def compute_trimmed_limits(values: tf.Tensor, trim_fraction: float | tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the lowest and highest of `values` [..., N] along the last axis, without `trim_fraction` at each end."""
    value_count = tf.shape(values)[-1]
    trim_count = tf.cast(tf.math.ceil(trim_fraction * tf.cast(value_count, tf.float64)), tf.int32)
    trim_count = tf.minimum(trim_count, value_count - 1)
    low = tf.raw_ops.NthElement(input=values, n=trim_count)
    high = tf.raw_ops.NthElement(input=values, n=trim_count, reverse=True)
    return low, high


def _find_detached_points(
    xyz: tf.Tensor, radii: tf.Tensor, is_candidate: tf.Tensor, point_count: tf.Tensor
) -> tf.Tensor:
    cell_size = outliers.OBJECT_LINK_FRACTION * tf.reduce_max(tf.boolean_mask(radii, ~is_candidate)) / 4
    cells = tf.floor((xyz - tf.gather(xyz, tf.argmin(radii))) / cell_size)
    candidate_flags = tf.cast(is_candidate, tf.float64)
    cell_indices, cell_count = _index_cells(cells, tf.cast(is_candidate, tf.int64))
    cell_counts = tf.math.unsorted_segment_sum(tf.ones_like(radii), cell_indices, cell_count)
    cell_xyz = tf.math.unsorted_segment_mean(xyz, cell_indices, cell_count)
    cell_radii = tf.math.unsorted_segment_mean(radii, cell_indices, cell_count)
    component_size = tf.maximum(
        outliers.MIN_COMPONENT_FRACTION * tf.cast(point_count, tf.float64), outliers.MIN_COMPONENT_POINTS
    )

    def grow_object(is_detached: tf.Tensor, min_link_length: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, ...]:
        indices = tf.where(is_detached)
        detached_xyz = tf.gather_nd(cell_xyz, indices)
        attached_xyz = tf.boolean_mask(cell_xyz, ~is_detached)
        attached_radii = tf.boolean_mask(cell_radii, ~is_detached)
        link_length = tf.maximum(outliers.OBJECT_LINK_FRACTION * tf.reduce_max(attached_radii), min_link_length)
        is_linked = _compute_nearest_distances(detached_xyz, attached_xyz) <= link_length

        def attach_cells(is_attached: tf.Tensor) -> tuple[tf.Tensor, ...]:
            remaining = tf.tensor_scatter_nd_update(is_detached, indices, ~is_attached)
            return remaining, min_link_length, tf.reduce_any(is_attached) & tf.reduce_any(remaining)

        def lengthen_links() -> tuple[tf.Tensor, ...]:
            spacing = _measure_spacing(attached_xyz, attached_radii)
            return is_detached, outliers.OBJECT_LINK_SPACINGS * spacing, tf.constant(True)

        def attach_components() -> tuple[tf.Tensor, ...]:
            group_sizes = _count_points_within(detached_xyz, tf.gather_nd(cell_counts, indices), link_length)
            return attach_cells(group_sizes >= component_size)

        branches = [(tf.reduce_any(is_linked), lambda: attach_cells(is_linked)), (min_link_length == 0, lengthen_links)]
        return tuple(tf.case(branches, attach_components))

    is_candidate_cell = tf.math.unsorted_segment_max(candidate_flags, cell_indices, cell_count) > 0
    is_detached, _, _ = tf.while_loop(
        lambda _is_detached, _min_link_length, is_growing: is_growing,
        grow_object,
        (is_candidate_cell, tf.zeros([], tf.float64), tf.constant(True)),
        shape_invariants=(tf.TensorShape([None]), tf.TensorShape([]), tf.TensorShape([])),
    )
    return tf.gather(is_detached, cell_indices)


def _index_cells(cells: tf.Tensor, flags: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Number the distinct pairs of grid `cells` [n, 3] and `flags` [n], 0 or 1. Return indices [n] and their count."""
    cells = tf.cast(tf.clip_by_value(cells, -_CELL_INDEX_LIMIT, _CELL_INDEX_LIMIT - 1), tf.int64) + _CELL_INDEX_LIMIT
    keys, indices = tf.unique(tf.reduce_sum(cells * tf.constant([1 << 41, 1 << 21, 1 << 1], tf.int64), 1) + flags)
    return indices, tf.size(keys)


def _compute_distances(queries: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    return tf.sqrt(tf.add_n([tf.square(queries[:, axis, None] - targets[:, axis]) for axis in range(3)]))


def _compute_nearest_distances(queries: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    def append_tile(distances: tf.Tensor) -> list[tf.Tensor]:
        start = tf.size(distances)
        tile_distances = _compute_distances(queries[start : start + _TILE_SIZE], targets)
        return [tf.concat([distances, tf.reduce_min(tile_distances, 1)], 0)]

    [distances] = tf.while_loop(
        lambda distances: tf.size(distances) < tf.shape(queries)[0],
        append_tile,
        [tf.zeros([0], tf.float64)],
        shape_invariants=[tf.TensorShape([None])],
    )
    return distances


def _measure_spacing(xyz: tf.Tensor, radii: tf.Tensor) -> tf.Tensor:
    outermost = tf.gather(xyz, tf.argsort(radii)[-outliers.MIN_POINT_COUNT :])
    distances = _compute_distances(outermost, xyz)
    nearest = tf.sort(tf.reduce_min(tf.where(distances > 0, distances, tf.constant(math.inf, tf.float64)), 1))
    count = tf.size(nearest)
    median = (nearest[(count - 1) // 2] + nearest[count // 2]) / 2
    # TensorFlow flushes subnormal numbers to zero, so the smallest normal one means no spacing.
    return tf.where(tf.math.is_finite(median), median, tf.constant(sys.float_info.min, tf.float64))


def _count_points_within(xyz: tf.Tensor, counts: tf.Tensor, distance: tf.Tensor) -> tf.Tensor:
    group_sizes = []
    for shift in (0, 0.5):
        cells = tf.floor(xyz / (2 * distance) + shift)
        unique_cells, cell_indices = tf.raw_ops.UniqueV2(x=cells, axis=[0])
        cell_sums = tf.math.unsorted_segment_sum(counts, cell_indices, tf.shape(unique_cells)[0])
        group_sizes.append(tf.gather(cell_sums, cell_indices))
    return tf.maximum(*group_sizes)
