"""Max pooling over the points of a wide matrix product, without materializing the product."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_util import modes
from tf_util.tensors import Size, ceil_divide, flatten_to_rows, get_shape, to_float32, xla_function

TILE_ELEMENT_COUNT = 1 << 20  # Of one tile's product: 4 MB, which is read back from cache.
GROUP_SIZE = 32  # Points per group in the first stage of a two-stage max.
MAX_DENSE_POINT_COUNT = 64  # Up to this many points, as in a neighborhood, dense passes are faster than sparse ones.
MAX_UNROLLED_BATCH_SIZE = 64


def _is_small_set(point_count: Size) -> bool:
    return isinstance(point_count, int) and point_count <= MAX_DENSE_POINT_COUNT


def _count_slices(point_count: Size, channel_count: int) -> Size:
    """Return the number of slices per cloud at which each slice's product fits in a tile."""
    return ceil_divide(point_count, max(TILE_ELEMENT_COUNT // channel_count, 1))


def _compute_slice_start(slice_index: tf.Tensor, point_count: Size, slice_count: Size) -> tf.Tensor:
    slice_length = ceil_divide(point_count, slice_count)
    return tf.minimum(slice_index * slice_length, point_count - slice_length)


def _reduce_in_tiles(
    reduce_tile: Callable[[tf.Tensor], Sequence[tf.Tensor]],
    x: tf.Tensor,
    channel_count: int,
    dtypes: Sequence[tf.DType],
    slice_count: Size,
) -> list[tf.Tensor]:
    """Apply `reduce_tile` to a few clouds of `x` [B, N, K] at a time, or to `slice_count` slices of each cloud.

    `reduce_tile` maps [b, n, K] to one [b, C] tensor per entry of `dtypes`. Each result is returned as
    [B * slice_count, C]. A cloud's last slice may overlap the previous one.
    """
    batch_size, point_count, input_width = get_shape(x)
    clouds_per_tile = tf.maximum(TILE_ELEMENT_COUNT // channel_count // point_count, 1)
    slice_length = ceil_divide(point_count, slice_count)
    tile_count = ceil_divide(batch_size, clouds_per_tile) * slice_count

    def process_tile(index: tf.Tensor, arrays: list[tf.TensorArray]) -> tuple[tf.Tensor, list[tf.TensorArray]]:
        first_cloud = index // slice_count * clouds_per_tile
        first_point = _compute_slice_start(index % slice_count, point_count, slice_count)
        cloud_count = tf.minimum(clouds_per_tile, batch_size - first_cloud)
        tile = tf.slice(x, [first_cloud, first_point, 0], [cloud_count, slice_length, input_width])
        tile.set_shape([None, slice_length if isinstance(slice_length, int) else None, input_width])
        return index + 1, [array.write(index, result) for array, result in zip(arrays, reduce_tile(tile), strict=True)]

    arrays = [
        tf.TensorArray(dtype, tile_count, element_shape=[None, channel_count], infer_shape=False) for dtype in dtypes
    ]
    # With two parallel iterations, one tile's reduction overlaps the next tile's product.
    _, arrays = tf.while_loop(lambda index, _: index < tile_count, process_tile, (0, arrays), parallel_iterations=2)
    return [array.concat() for array in arrays]


def compute_product_max(x: tf.Tensor, transposed_kernel: tf.Tensor) -> tf.Tensor:
    """Return the max over the points of `x` [B, N, K] times a kernel given as [C, K]: [B, C]."""
    channel_count = transposed_kernel.shape[0]
    if modes.get_current_mode().points_last and not _is_small_set(x.shape[1]):
        return tf.reduce_max(tf.matmul(transposed_kernel, tf.transpose(x, [0, 2, 1])), 2)
    if not modes.is_tiled():
        return compute_max_over_points(_multiply(x, transposed_kernel))

    def reduce_tile(tile: tf.Tensor) -> list[tf.Tensor]:
        if _is_small_set(x.shape[1]):
            return [tf.reduce_max(_multiply(tile, transposed_kernel), 1)]
        # The max is much faster along the last axis, so the product has its points there.
        product = tf.matmul(transposed_kernel, flatten_to_rows(tile), transpose_b=True)
        product = tf.reshape(product, [channel_count, *get_shape(tile)[:2]])
        return [tf.transpose(tf.reduce_max(product, 2))]

    batch_size, point_count, _ = get_shape(x)
    slice_count = _count_slices(point_count, channel_count)
    [slice_maxima] = _reduce_in_tiles(reduce_tile, x, channel_count, [x.dtype], slice_count)
    return tf.reduce_max(tf.reshape(slice_maxima, [batch_size, slice_count, channel_count]), 1)


def _multiply(x: tf.Tensor, transposed_kernel: tf.Tensor) -> tf.Tensor:
    product = tf.matmul(flatten_to_rows(x), tf.transpose(transposed_kernel))
    return tf.reshape(product, [*get_shape(x)[:2], transposed_kernel.shape[0]])


def compute_max_over_points(y: tf.Tensor) -> tf.Tensor:
    """Reduce [B, N, C] to [B, C]."""
    if modes.get_current_mode().points_last:
        return tf.reduce_max(tf.transpose(y, [0, 2, 1]), 2)
    if not modes.is_tiled():
        return tf.reduce_max(y, 1)
    # One long reduction strides across the entire tensor; short ones, then one over their results, stay in cache.
    batch_size, point_count, channel_count = get_shape(y)
    power_of_two_divisor = tf.bitwise.bitwise_and(point_count, -point_count)  # The largest one.
    groups = tf.reshape(y, [batch_size, -1, tf.minimum(power_of_two_divisor, GROUP_SIZE), channel_count])
    return tf.reduce_max(tf.reduce_max(groups, 2), 1)


def _compute_dense_max_and_argmax(y: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the max and the first argmax over axis 1 of [B, n, C], in operations that XLA vectorizes."""
    length = tf.shape(y)[1]
    maxima = tf.reduce_max(y, 1)
    distance_from_end = to_float32(length - tf.range(length))[:, None]
    argmax_distance = tf.reduce_max(tf.where(y >= maxima[:, None], distance_from_end, 1.0), 1)
    return maxima, length - tf.cast(argmax_distance, tf.int32)


def compute_group_element_indices(group_indices: tf.Tensor, group_count: Size) -> tf.Tensor:
    """Return flat indices into [B, group_count, GROUP_SIZE, C] of the group that each cloud and channel selects.

    Args:
        group_indices: int32, [B, C].
        group_count: Groups per cloud.

    Returns:
        [B, GROUP_SIZE, C], as int64 because the indexed tensor can exceed 2 ** 31 elements.
    """
    batch_size, channel_count = get_shape(group_indices)
    first_rows = (tf.range(batch_size)[:, None] * group_count + group_indices) * GROUP_SIZE
    rows = tf.cast(first_rows[:, None] + tf.range(GROUP_SIZE)[:, None], tf.int64)
    return rows * channel_count + tf.range(channel_count, dtype=tf.int64)


@xla_function
def compute_max_and_argmax(y: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the float32 max over the points of `y` [B, N, C] and the first int32 argmax, both [B, C]."""
    batch_size, point_count, channel_count = get_shape(y)
    if _is_small_set(point_count):
        return _compute_dense_max_and_argmax(to_float32(y))
    y = tf.pad(y, [[0, 0], [0, -point_count % GROUP_SIZE], [0, 0]], constant_values=tf.cast(-np.inf, y.dtype))
    groups = tf.reshape(y, [batch_size, -1, GROUP_SIZE, channel_count])
    # One pass finds the group that contains each channel's max; only that group is searched for the point.
    maxima, group_indices = _compute_dense_max_and_argmax(to_float32(tf.reduce_max(groups, 2)))
    element_indices = compute_group_element_indices(group_indices, tf.shape(groups)[1])
    _, index_in_group = _compute_dense_max_and_argmax(to_float32(tf.gather(tf.reshape(y, [-1]), element_indices)))
    return maxima, group_indices * GROUP_SIZE + index_in_group


def compute_product_max_and_argmax(x: tf.Tensor, kernel: tf.Tensor) -> Sequence[tf.Tensor]:
    """Return `compute_max_and_argmax` of `x` [B, N, K] times `kernel` [K, C], without a gradient."""
    channel_count = kernel.shape[1]
    x = tf.stop_gradient(x)
    kernel = tf.stop_gradient(kernel)

    def reduce_tile(tile: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        product = tf.matmul(flatten_to_rows(tile), kernel)
        return compute_max_and_argmax(tf.reshape(product, [*get_shape(tile)[:2], channel_count]))

    if not modes.is_tiled():
        return reduce_tile(x)
    batch_size, point_count, _ = get_shape(x)
    slice_count = _count_slices(point_count, channel_count)
    results = _reduce_in_tiles(reduce_tile, x, channel_count, [tf.float32, tf.int32], slice_count)
    if isinstance(slice_count, int) and slice_count == 1:
        return [tf.reshape(result, [batch_size, channel_count]) for result in results]
    slice_maxima, slice_argmax = (tf.reshape(result, [batch_size, slice_count, channel_count]) for result in results)
    slice_argmax += _compute_slice_start(tf.range(slice_count), point_count, slice_count)[:, None]
    maxima = tf.reduce_max(slice_maxima, 1)
    return maxima, tf.reduce_min(tf.where(slice_maxima < maxima[:, None], point_count - 1, slice_argmax), 1)


@xla_function
def _add_sparse_input_gradient(
    dx: tf.Tensor, argmax_rows: tf.Tensor, dz: tf.Tensor, transposed_kernel: tf.Tensor
) -> tf.Tensor:
    updates = tf.reshape(dz[:, :, None] * transposed_kernel, [-1, dx.shape[-1]])
    return tf.cast(tf.tensor_scatter_nd_add(to_float32(dx), tf.reshape(argmax_rows, [-1, 1]), updates), dx.dtype)


@xla_function
def _compute_sparse_kernel_gradient(x: tf.Tensor, argmax_rows: tf.Tensor, dz: tf.Tensor) -> tf.Tensor:
    def compute_terms(argmax_rows: tf.Tensor, dz: tf.Tensor) -> tf.Tensor:
        return dz[..., None] * to_float32(tf.gather(x, argmax_rows))

    batch_size = argmax_rows.shape[0]
    if batch_size is None or batch_size > MAX_UNROLLED_BATCH_SIZE:
        return tf.reduce_sum(compute_terms(argmax_rows, dz), 0)
    # Unrolled over the clouds, the sum fuses with the gather, and no [B, C, K] tensor is allocated.
    return sum(map(compute_terms, tf.unstack(argmax_rows), tf.unstack(dz), strict=True))


def scatter_to_argmax(values: tf.Tensor, argmax: tf.Tensor, point_count: int) -> tf.Tensor:
    """Return the gradient of a max: [B, N, C], with `values` [B, C] at the points `argmax` [B, C] and 0 elsewhere."""
    return tf.where(tf.equal(tf.range(point_count)[:, None], argmax[:, None]), values[:, None], 0.0)


@xla_function
def _compute_dense_product_gradient(dz: tf.Tensor, argmax: tf.Tensor, point_count: int, dtype: tf.DType) -> tf.Tensor:
    return flatten_to_rows(tf.cast(scatter_to_argmax(dz, argmax, point_count), dtype))


def attach_argmax_gradient(
    x: tf.Tensor, kernel: tf.Tensor, products: tf.Tensor, argmax: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Make `products` differentiable with respect to `x` and `kernel`.

    Args:
        x: [B, N, K].
        kernel: [K, C].
        products: The elements of `x @ kernel` at the points `argmax`, [B, C].
        argmax: int32 point indices, [B, C].

    Returns:
        `x` as [M, K], and `products`. Other consumers of `x` should use the returned tensor: the sparse gradient
        is then added to theirs, instead of to a tensor of zeros.
    """
    batch_size, point_count, _ = get_shape(x)
    argmax_rows = argmax + point_count * tf.range(batch_size)[:, None]

    @tf.custom_gradient
    def forward(x: tf.Tensor, transposed_kernel: tf.Tensor) -> tuple[Any, Callable[..., Any]]:
        def compute_gradient(dx: tf.Tensor, dz: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            if not _is_small_set(point_count):
                dx = _add_sparse_input_gradient(dx, argmax_rows, dz, transposed_kernel)
                return dx, _compute_sparse_kernel_gradient(x, argmax_rows, dz)
            d_product = _compute_dense_product_gradient(dz, argmax, point_count, x.dtype)
            d_transposed_kernel = to_float32(tf.matmul(d_product, x, transpose_a=True))
            # With a bias, even a zero one, oneDNN fuses the product and the following sum into one pass.
            dx_from_max = tf.nn.bias_add(tf.matmul(d_product, tf.cast(transposed_kernel, x.dtype)), 0 * x[0])
            return dx_from_max + dx, d_transposed_kernel

        return (tf.identity(x), tf.identity(products)), compute_gradient

    return forward(flatten_to_rows(x), tf.transpose(kernel))
