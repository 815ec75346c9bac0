"""Partial sorting with Batcher's bitonic network, which XLA vectorizes across columns."""

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from tf_util.tensors import ceil_divide, get_shape


def select_smallest_keys(keys: tf.Tensor, values: tf.Tensor, k: int) -> tf.Tensor:
    """Return the values of the `k` smallest keys in each column, in increasing key order. Requires XLA.

    Runs of about `k` rows are sorted, and each run is then merged into the smallest pairs so far.

    Args:
        keys: int32, [n, Q].
        values: Non-negative int32 that broadcasts to [n, Q]. The smaller value wins a tie.
        k: At most n.

    Returns:
        int32, [k, Q].
    """
    row_count, column_count = get_shape(keys)
    stage_count = (k - 1).bit_length()
    run_length = 1 << stage_count
    run_count = ceil_divide(row_count, run_length)
    pairs = tf.cast(keys, tf.int64) * (1 << 32) + tf.cast(values, tf.int64)
    pairs = tf.pad(pairs, [[0, run_count * run_length - row_count], [0, 0]], constant_values=tf.int64.max)
    for stage in range(stage_count):
        pairs = _merge_bitonic_runs(_compare_and_swap(pairs, (2 << stage) - 1), stage)
    runs = tf.reshape(pairs, [run_count, run_length, column_count])

    def merge_run(run_index: tf.Tensor, smallest: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        bitonic_run = tf.minimum(smallest, tf.reverse(tf.gather(runs, run_index), [0]))
        return run_index + 1, _merge_bitonic_runs(bitonic_run, stage_count)

    _, smallest = tf.while_loop(lambda run_index, _: run_index < run_count, merge_run, (1, runs[0]))
    return tf.cast(tf.bitwise.bitwise_and(smallest[:k], (1 << 32) - 1), tf.int32)


def _merge_bitonic_runs(pairs: tf.Tensor, stage_count: int) -> tf.Tensor:
    """Sort each bitonic run of 2 ** `stage_count` rows."""
    for stage in reversed(range(stage_count)):
        pairs = _compare_and_swap(pairs, 1 << stage)
    return pairs


def _compare_and_swap(pairs: tf.Tensor, mask: int) -> tf.Tensor:
    """Order each row i and row i ^ `mask`."""
    [pairs] = xla.optimization_barrier(pairs)  # Fused into this stage, the previous one would be computed twice.
    row_indices = tf.range(tf.shape(pairs)[0])
    partner_indices = tf.bitwise.bitwise_xor(row_indices, mask)
    partners = tf.gather(pairs, partner_indices)
    is_lower_row = (row_indices < partner_indices)[:, None]
    return tf.where(is_lower_row, tf.minimum(pairs, partners), tf.maximum(pairs, partners))
