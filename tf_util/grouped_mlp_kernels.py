"""XLA kernels of `grouped_mlp`, each on one tile. See `group_tiles` for the shapes.

XLA fuses elementwise chains and compiles loops of sparse updates well. Matrix products stay outside it, in oneDNN.
"""

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from tf_util.tensors import ceil_divide, flatten_to_rows, get_shape, to_float32, xla_function

UNROLLED_GROUP_COUNT = 8


@xla_function
def compute_first_activation(
    offsets: tf.Tensor, point_rows: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor, dtype: tf.DType
) -> tf.Tensor:
    """Return the first layer's output [T, C] in `dtype`. The arguments are one tile of `grouped_mlp.FirstLayer`."""
    row_biases = bias if bias.shape.rank == 1 else tf.gather(flatten_to_rows(bias), point_rows)
    z = row_biases + sum(offsets[:, axis, None] * kernel[axis] for axis in range(3))
    return tf.cast(tf.nn.relu(z), dtype)


@xla_function
def sum_rows_by_point(
    values: tf.Tensor, point_rows: tf.Tensor, point_biases: tf.Tensor, max_cloud_count: int
) -> tuple[tf.Tensor, tf.Tensor]:
    """Sum a tile's `values` [T, C] by their `point_rows` [T], within the few clouds that the tile spans.

    Args:
        values: The tile's gradient.
        point_rows: Indices into the B * N points.
        point_biases: Gives the shape [B, N, C].
        max_cloud_count: An upper bound on the number of consecutive clouds in a tile.

    Returns:
        Cloud indices [b] and their sums [b, N, C].
    """
    batch_size, point_count, channel_count = get_shape(point_biases)
    cloud_count = tf.minimum(max_cloud_count, batch_size)
    first_cloud = tf.minimum(point_rows[0] // point_count, batch_size - cloud_count)
    window_rows = point_rows - first_cloud * point_count
    sums = tf.scatter_nd(window_rows[:, None], values, [cloud_count * point_count, channel_count])
    return first_cloud + tf.range(cloud_count), tf.reshape(sums, [cloud_count, point_count, channel_count])


@xla_function
def compute_activation(z: tf.Tensor, scale: tf.Tensor, shift: tf.Tensor) -> tf.Tensor:
    """Return ReLU(`z` [T, C] * `scale` [C] + `shift` [C])."""
    return tf.cast(tf.nn.relu(to_float32(z) * scale + shift), z.dtype)


@xla_function
def compute_squared_deviations(z: tf.Tensor, mean: tf.Tensor) -> tf.Tensor:
    """Return the float32 squares of `z` [T, C] - `mean` [C]."""
    return tf.square(to_float32(z) - mean)


@xla_function
def center_and_weight(x: tf.Tensor, center: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    """Return the float32 rows of `x` [T, K], less `center` [K], times the square roots of `weights` [T]."""
    return (to_float32(x) - center) * tf.sqrt(weights)[:, None]


@xla_function
def compute_group_max_and_argmax(
    z: tf.Tensor, starts: tf.Tensor, sizes: tf.Tensor, group_count: tf.Tensor, group_size: int
) -> tuple[tf.Tensor, tf.Tensor]:
    """Reduce each group's rows of `z` [T, C].

    Args:
        z: The tile's products.
        starts: Each slot's first row, [g].
        sizes: Each slot's number of rows, [g].
        group_count: The number of slots in use.
        group_size: k, the upper bound of `sizes`.

    Returns:
        The float32 maxima and their first rows, both [g, C].
    """
    channel_count = z.shape[1]
    positions = tf.range(group_size)[:, None]

    def reduce_group(slot: tf.Tensor, keys: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        start = tf.gather(starts, slot)
        window = to_float32(xla.dynamic_slice(z, [start, 0], [group_size, channel_count]))
        # XLA vectorizes an integer max but not an argmax, so the value and the row are packed into one integer.
        values = tf.cast(_flip_negative_magnitudes(tf.bitcast(window, tf.int32)), tf.int64)
        row_keys = values * (1 << 32) + tf.cast(tf.int32.max - start - positions, tf.int64)
        max_keys = tf.reduce_max(tf.where(positions < tf.gather(sizes, slot), row_keys, tf.int64.min), 0)
        return slot + 1, xla.dynamic_update_slice(keys, max_keys[None], [slot, 0])

    initial_keys = tf.fill([starts.shape[0], channel_count], tf.constant(tf.int32.max, tf.int64))  # 0.0 at row 0.
    _, keys = tf.while_loop(lambda slot, _: slot < group_count, reduce_group, (0, initial_keys))
    values = tf.cast(tf.bitwise.right_shift(keys, 32), tf.int32)
    rows = tf.int32.max - tf.cast(tf.bitwise.bitwise_and(keys, tf.int32.max), tf.int32)
    return tf.bitcast(_flip_negative_magnitudes(values), tf.float32), rows


def _flip_negative_magnitudes(bits: tf.Tensor) -> tf.Tensor:
    """Map the int32 bits of floats to integers of the same order. The mapping is its own inverse."""
    return tf.bitwise.bitwise_xor(bits, tf.bitwise.bitwise_and(tf.bitwise.right_shift(bits, 31), tf.int32.max))


@xla_function
def compute_pooled_kernel_gradient(
    x: tf.Tensor, argmax_rows: tf.Tensor, d_maxima: tf.Tensor, group_count: tf.Tensor
) -> tf.Tensor:
    """Return the gradient [C, K] of a transposed kernel, given `d_maxima` at the `argmax_rows` [g, C] of `x` [T, K]."""
    slot_count, channel_count = d_maxima.shape
    d_maxima = tf.where(tf.range(slot_count)[:, None] < group_count, d_maxima, 0.0)
    block_shape = [-1, UNROLLED_GROUP_COUNT, channel_count]
    padding = [[0, -slot_count % UNROLLED_GROUP_COUNT], [0, 0]]
    row_blocks = tf.reshape(tf.pad(argmax_rows, padding), block_shape)
    gradient_blocks = tf.reshape(tf.pad(d_maxima, padding), block_shape)

    def add_block(block: tf.Tensor, d_kernel: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        # Unrolled, the sum fuses with the gathers.
        groups = zip(
            tf.unstack(tf.gather(row_blocks, block)), tf.unstack(tf.gather(gradient_blocks, block)), strict=True
        )
        return block + 1, d_kernel + sum(
            gradient[:, None] * to_float32(tf.gather(x, rows)) for rows, gradient in groups
        )

    block_count = ceil_divide(group_count, UNROLLED_GROUP_COUNT)
    return tf.while_loop(lambda block, _: block < block_count, add_block, (0, tf.zeros([channel_count, x.shape[1]])))[1]


@xla_function
def compute_pooled_input_gradient(
    d_statistics: tf.Tensor,
    weights: tf.Tensor,
    x: tf.Tensor,
    argmax_rows: tf.Tensor,
    d_maxima: tf.Tensor,
    group_count: tf.Tensor,
    transposed_kernel: tf.Tensor,
) -> tf.Tensor:
    """Return the gradient [T, K] of the input of the ReLU that precedes the pooled layer.

    Args:
        d_statistics: The gradient that each member receives through the batch statistics, [T, K].
        weights: Members per row, [T].
        x: The ReLU's output, [T, K].
        argmax_rows: [g, C].
        d_maxima: [g, C].
        group_count: The number of slots in use.
        transposed_kernel: The pooled layer's kernel, [C, K].
    """

    def scatter_group(slot: tf.Tensor, dx: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        updates = tf.gather(d_maxima, slot)[:, None] * transposed_kernel
        return slot + 1, tf.tensor_scatter_nd_add(dx, tf.gather(argmax_rows, slot)[:, None], updates)

    dx = to_float32(d_statistics) * weights[:, None]
    _, dx = tf.while_loop(lambda slot, _: slot < group_count, scatter_group, (0, dx))
    return tf.cast(tf.where(x > 0, dx, 0.0), x.dtype)


@xla_function
def compute_product_gradient(
    d_normalized: tf.Tensor,
    z: tf.Tensor,
    weights: tf.Tensor,
    mean: tf.Tensor,
    scale: tf.Tensor,
    offset: tf.Tensor,
    slope: tf.Tensor,
) -> tf.Tensor:
    """Backpropagate `d_normalized` [T, C] through batch norm to its input `z`, whose rows have `weights` [T]."""
    d_statistics = weights[:, None] * (offset + (to_float32(z) - mean) * slope)
    return tf.cast(scale * (to_float32(d_normalized) - d_statistics), z.dtype)
