"""Statistics of the global batch when a `tf.distribute` strategy shards it across replicas."""

import tensorflow as tf


def get_replica_count() -> int:
    """Return the number of replicas of the current strategy."""
    return tf.distribute.get_strategy().num_replicas_in_sync


def get_replica_index() -> tf.Tensor:
    """Return the calling replica's index as an int32 scalar, or 0 outside a replica context."""
    context = tf.distribute.get_replica_context()
    return tf.cast(context.replica_id_in_sync_group if context else 0, tf.int32)


def _is_batch_sharded() -> bool:
    return get_replica_count() > 1 and tf.distribute.get_replica_context() is not None


def sum_over_replicas(values: tf.Tensor) -> tf.Tensor:
    """Sum `values`, of any shape, over the replicas in one differentiable all-reduce."""
    if not _is_batch_sharded():
        return values
    return tf.distribute.get_replica_context().all_reduce(tf.distribute.ReduceOp.SUM, values)


def batch_average(values: tf.Tensor, row_count: tf.Tensor) -> tf.Tensor:
    """Average per-replica means over the global batch, in one differentiable all-reduce.

    Args:
        values: This replica's means, of any shape.
        row_count: The number of rows that `values` averages, which is this replica's weight.
    """
    if not _is_batch_sharded():
        return values
    row_count = tf.cast(row_count, values.dtype)
    sums = sum_over_replicas(tf.concat([tf.reshape(values, [-1]) * row_count, row_count[None]], 0))
    return tf.reshape(sums[:-1] / sums[-1], tf.shape(values))


def synchronize_moments(mean: tf.Tensor, variance: tf.Tensor, row_count: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Combine each replica's `mean` and biased `variance` [C] of `row_count` rows into those of the global batch."""
    if not _is_batch_sharded():
        return mean, variance
    # In float64, the cancellation in E[x^2] - E[x]^2 stays below float32 precision.
    mean = tf.cast(mean, tf.float64)
    mean_square = tf.cast(variance, tf.float64) + tf.square(mean)
    mean, mean_square = tf.unstack(batch_average(tf.stack([mean, mean_square]), row_count), 2)
    return tf.cast(mean, tf.float32), tf.cast(mean_square - tf.square(mean), tf.float32)
