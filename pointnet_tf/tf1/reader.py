"""Reads the tensors of a TF1 checkpoint."""

import dataclasses
import glob
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import tensorflow as tf

from pointnet_tf.errors import UserError, summarize_error
from pointnet_tf.tf1.checkpoint import find_checkpoint

type Shapes = Mapping[str, tuple[int, ...]]


@dataclasses.dataclass(frozen=True)
class TF1Checkpoint:
    """A checkpoint's shapes and values by key. `values` is None if only the index file exists."""

    prefix: str
    shapes: Shapes
    values: Mapping[str, np.ndarray] | None

    def get_value(self, key: str) -> np.ndarray:
        """Return the tensor `key`, or raise `UserError` if the data file is missing."""
        if self.values is None:
            raise UserError(f"{self.prefix}.data-00000-of-00001 is missing: the index contains no weights; copy it too")
        return self.values[key]


def read_checkpoint(path: Path) -> TF1Checkpoint:
    """Read the checkpoint that `path` names. See `find_checkpoint`."""
    if not (prefix := find_checkpoint(path)):
        raise UserError(f"{path} is not a TF1 checkpoint, or its .index file is missing; name its prefix or directory")
    try:
        reader = tf.compat.v1.train.NewCheckpointReader(prefix)
        shapes = {key: tuple(shape) for key, shape in reader.get_variable_to_shape_map().items()}
    except (tf.errors.OpError, RuntimeError, ValueError) as error:
        raise UserError(f"{prefix} is truncated or corrupt ({summarize_error(error)}); copy it again") from error
    if "_CHECKPOINTABLE_OBJECT_GRAPH" in shapes:
        raise UserError(f"{prefix} is an object-based TF2 checkpoint, not a TF1 checkpoint of PointNet")
    if Path(f"{prefix}.index").is_file() and not glob.glob(f"{glob.escape(prefix)}.data-*"):
        return TF1Checkpoint(prefix, shapes, None)
    try:
        return TF1Checkpoint(prefix, shapes, {key: np.asarray(reader.get_tensor(key)) for key in shapes})
    except (tf.errors.OpError, RuntimeError, ValueError, IndexError) as error:
        raise UserError(
            f"the data file of {prefix} is truncated or corrupt ({summarize_error(error)}); copy it again"
        ) from error
