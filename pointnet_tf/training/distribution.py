"""Selects the `tf.distribute` strategy, and explains the errors of its devices and workers."""

import contextlib
import functools
import json
import os
from collections.abc import Iterator

import tensorflow as tf

from pointnet_tf.errors import UserError, summarize_error

# A second strategy in one process would reuse the first one's all-reduce keys, and the two would collide.
_get_mirrored_strategy = functools.cache(tf.distribute.MirroredStrategy)
_get_multi_worker_strategy = functools.cache(tf.distribute.MultiWorkerMirroredStrategy)


def select_strategy(name: str) -> tf.distribute.Strategy:
    """Return the strategy for `--strategy name`, or the one whose scope the caller has entered."""
    if tf.distribute.has_strategy():
        return tf.distribute.get_strategy()
    if name == "multi_worker" or (name == "auto" and os.environ.get("TF_CONFIG")):
        try:
            json.loads(os.environ.get("TF_CONFIG", ""))["cluster"]  # TensorFlow would silently train alone.
            return _get_multi_worker_strategy()
        except (ValueError, KeyError, TypeError, RuntimeError) as error:
            raise UserError(
                f"multi_worker needs a valid TF_CONFIG, before any other use of TensorFlow ({summarize_error(error)}); "
                "see docs/distributed.md"
            ) from error
    gpus = tf.config.list_logical_devices("GPU")
    if name == "mirrored" or len(gpus) > 1:
        return _get_mirrored_strategy(tuple(gpus or tf.config.list_logical_devices("CPU")))
    return tf.distribute.get_strategy()


def is_chief(strategy: tf.distribute.Strategy) -> bool:
    """Return whether this process is the one that writes the run directory."""
    resolver = strategy.cluster_resolver
    if resolver is None or not resolver.task_type:
        return True
    chief_type = "chief" if "chief" in resolver.cluster_spec().jobs else "worker"
    return resolver.task_type == chief_type and resolver.task_id == 0


def check_batch_size(batch_size: int, replica_count: int) -> None:
    """Raise `UserError` unless batch norm can use `batch_size` and it divides evenly among the replicas."""
    if batch_size < 2:
        raise UserError("a batch of one has no variance for batch norm to use; raise --batch_size to 2 or more")
    if remainder := batch_size % replica_count:
        nearest_sizes = (batch_size - remainder, batch_size - remainder + replica_count)
        suggestion = " or ".join(str(size) for size in nearest_sizes if size)
        raise UserError(
            f"{replica_count} replicas cannot share a batch of {batch_size} evenly; set --batch_size to {suggestion}"
        )


@contextlib.contextmanager
def wrap_device_errors(strategy: tf.distribute.Strategy) -> Iterator[None]:
    """Convert TensorFlow's errors for exhausted memory and for an unreachable worker to `UserError`."""
    try:
        yield
    except tf.errors.ResourceExhaustedError as error:
        raise UserError(
            "out of memory; start again with --overwrite and a lower --batch_size or --num_point"
        ) from error
    except (tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.CancelledError) as error:
        if not isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
            raise
        raise UserError("lost contact with another worker; restart all of them with --resume") from error
