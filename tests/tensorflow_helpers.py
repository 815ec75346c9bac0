"""Helpers that need TensorFlow, for the tests of several packages. .ci/try_install imports them without any extra."""

import csv
import re
from pathlib import Path

import numpy as np
import tensorflow as tf

import tf_util
from tests.golden.weights import golden_weight

GOLDEN_DIRECTORY = Path(__file__).parent / "golden"
POINTNETS = ["pointnet_cls", "pointnet_cls_basic", "pointnet_seg", "pointnet_part_seg", "pointnet_sem_seg"]


def read_golden_table(network):
    """Return each tensor's weight name, checkpoint key and shape, as the reference wrote them."""
    with (GOLDEN_DIRECTORY / f"{network}.tsv").open() as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    return [(row["name"], row["checkpoint_key"], tuple(map(int, row["shape"].split(",")))) for row in rows]


def create_golden_tensors(network):
    """Return the golden weights of a PointNet by the reference's checkpoint keys."""
    return {key: golden_weight(name, shape) for name, key, shape in read_golden_table(network)}


def assign_golden_weights(model):
    """Set every weight of `model` to its golden value, and return the model."""
    for name, weight in tf_util.scoped_weights(model).items():
        weight.assign(golden_weight(re.sub("(lstm|output)_", r"\1/", name), tuple(weight.shape)))
    return model


def disable_dropout(model):
    """Make every dropout layer of `model` the identity, and return the model."""
    for layer in tf_util.nested_layers(model):
        if isinstance(layer, tf_util.Dropout):
            layer.keep_prob = 1
    return model


def create_random_inputs(model, batch_size, point_count, seed=0):
    """Return points [B, N, K] or, if `model` takes a category, a dict with one of ShapeNet's 16 per cloud."""
    rng = np.random.default_rng(seed)
    inputs = model.input if isinstance(model.input, dict) else {"points": model.input}
    points = rng.uniform(-1, 1, (batch_size, point_count, inputs["points"].shape[-1])).astype("float32")
    if len(inputs) == 1:
        return points
    return {"points": points, "category": rng.integers(0, 16, batch_size).astype("int32")}


def write_tf1_checkpoint(prefix, tensors, version=2):
    """Write `tensors` by key with the operations behind TF1's saver, and return `prefix`."""
    prefix.parent.mkdir(parents=True, exist_ok=True)
    keys = list(tensors)
    values = [tf.constant(value) for value in tensors.values()]
    slices = [""] * len(values)
    if version == 1:
        tf.raw_ops.SaveSlices(filename=str(prefix), tensor_names=keys, shapes_and_slices=slices, data=values)
    else:
        tf.raw_ops.SaveV2(prefix=str(prefix), tensor_names=keys, shape_and_slices=slices, tensors=values)
    return prefix


def create_tensors_like(checkpoint_directory):
    """Return positive values for the keys and shapes of a checkpoint that has only its index file."""
    [index_path] = checkpoint_directory.glob("*.index")
    shapes = tf.train.load_checkpoint(str(index_path.with_suffix(""))).get_variable_to_shape_map()
    rng = np.random.default_rng(0)
    return {key: rng.uniform(0.01, 0.02, shape).astype("float32") for key, shape in sorted(shapes.items())}
