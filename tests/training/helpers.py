"""Helpers for the training tests."""

import dataclasses
import functools
import itertools
from types import SimpleNamespace

import keras
import numpy as np
import tensorflow as tf

import pointnet_tf
from pointnet_tf.config.groups import OptimizerSettings
from pointnet_tf.training.losses import Loss
from pointnet_tf.training.optimizers import create_optimizer
from pointnet_tf.training.steps import StepFunctions
from tests.helpers import read_history

SMALL_RUN = {"model": "pointnet_cls_basic", "num_point": 32, "batch_size": 8, "max_epoch": 1}


def format_flags(options):
    return [f"--{name}={value}" for name, value in options.items()]


@dataclasses.dataclass
class IndexedExamples:
    """An `ExampleDataset` of random clouds whose label is their index."""

    example_count: int

    def __len__(self):
        return self.example_count

    def sample_training_example(self, index, point_count, rng):
        return SimpleNamespace(points=rng.normal(size=(point_count, 3)), labels=np.array(index), category=0)

    def sample_validation_example(self, index, point_count):
        return self.sample_training_example(index, point_count, np.random.default_rng(index))


@functools.cache
def get_strategy(replica_count):
    if replica_count == 1:
        return tf.distribute.get_strategy()
    # Strategies in one process must not share the keys of their all-reduces. TensorFlow's own tests do this too.
    tf.distribute.MirroredStrategy._collective_key_base += 100_000
    return tf.distribute.MirroredStrategy([f"CPU:{index}" for index in range(replica_count)])


def distribute_arrays(strategy, arrays):
    shards = [np.split(array, strategy.num_replicas_in_sync) for array in arrays]
    return strategy.experimental_distribute_values_from_function(
        lambda context: tuple(tf.constant(parts[context.replica_id_in_sync_group]) for parts in shards)
    )


def create_step_functions(model, loss=None, precision="float32", **settings):
    return StepFunctions(model, create_optimizer(OptimizerSettings(**settings), model), loss or Loss(), precision)


def create_batch_callback(batch_number, action):
    """Return a callback that calls `action` after the batch `batch_number`, counted from 0 over all epochs."""
    batch_numbers = itertools.count()

    def call_action(batch, logs):
        if next(batch_numbers) == batch_number:
            action()

    return keras.callbacks.LambdaCallback(on_train_batch_end=call_action)


def write_class_directories(directory, cloud_count=10, seed=0):
    """Write two classes of .npy clouds that differ in height."""
    rng = np.random.default_rng(seed)
    for name, height in (("ball", 1), ("rod", 4)):
        (directory / name).mkdir(parents=True)
        for index in range(cloud_count):
            np.save(directory / name / f"{index}.npy", rng.uniform(-1, 1, (64, 3)) * [1, height, 1])
    return directory


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def assert_same_run(actual_directory, expected_directory):
    directories = (actual_directory, expected_directory)
    assert read_history(actual_directory) == read_history(expected_directory)
    # The first line lists the settings of the first process, which may have planned fewer epochs.
    actual_log, expected_log = (
        (directory / "log_train.txt").read_text().replace(str(directory), "").splitlines()[1:]
        for directory in directories
    )
    assert actual_log == expected_log
    actual_weights, expected_weights = (pointnet_tf.load_model(directory).get_weights() for directory in directories)
    for actual, expected in zip(actual_weights, expected_weights, strict=True):
        np.testing.assert_array_equal(actual, expected)
    assert not list(actual_directory.rglob(".*"))
