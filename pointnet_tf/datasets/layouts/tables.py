"""The text tables and arrays of the benchmarks, whose columns are known."""

from pathlib import Path

import numpy as np

from pointnet_tf.card import COLORS, NORMALS, XYZ
from pointnet_tf.datasets.labels import validate_label_range
from pointnet_tf.datasets.layouts.hdf5 import check_finite
from pointnet_tf.errors import UserError
from pointnet_tf.io.arrays import load_npy
from pointnet_tf.io.cloud import Cloud, create_cloud
from pointnet_tf.io.fields import LABEL
from pointnet_tf.io.read import wrap_read_errors
from pointnet_tf.io.tables import read_table

ROOM_COLUMN_COUNT = 7


def read_benchmark_table(path: Path, column_names: str) -> np.ndarray:
    """Return the finite values [N, K] of a text file that must have the space-separated `column_names`."""
    with wrap_read_errors(path):
        values = read_table(path).values
    if values.shape[1] != len(column_names.split()):
        raise UserError(f"{path}, line 1: expected {column_names}, found {values.shape[1]} values")
    check_finite(values, path)
    return values


def create_shape_cloud(path: Path, values: np.ndarray) -> Cloud:
    """Return the y-up cloud of `values` [N, K]: x, y, z and, if there are more, the normals."""
    return create_cloud(str(path), dict(zip(XYZ + NORMALS, values.T, strict=False)), up_axis="y")


def create_room_cloud(path: Path, values: np.ndarray, labels: np.ndarray) -> Cloud:
    """Return the z-up cloud of `values` [N, K], which start with x y z r g b, and `labels` [N]."""
    fields = dict(zip(COLORS, np.clip(values[:, 3:6], 0, 255).astype(np.uint8).T, strict=True))
    xyz = np.asarray(values[:, :3], np.float64)
    return Cloud(str(path), xyz, fields | {LABEL: labels}, up_axis="z", color_range=255)


def are_byte_colors(colors: np.ndarray) -> bool:
    """Return whether `colors` [N, 3] are on the scale from 0 to 255."""
    return bool(colors.min() >= 0 and 1 < colors.max() <= 255)


def load_room_table(path: Path) -> np.ndarray:
    """Return the array of an .npy file."""
    with wrap_read_errors(path):
        return load_npy(path)


def is_room_table(table: np.ndarray, label_count: int) -> bool:
    """Return whether `table` has rows of x y z, byte colors, and a label below `label_count`."""
    if table.ndim != 2 or table.shape[1] != ROOM_COLUMN_COUNT or not table.size:
        return False
    return are_byte_colors(table[:, 3:6]) and bool(np.isin(table[:, 6], range(label_count)).all())


def read_npy_room(path: Path, class_count: int, absent_label_count: int = 0) -> Cloud:
    """Return a benchmark's room. The `absent_label_count` labels after the classes become -1."""
    table = load_room_table(path)
    if not table.size:
        raise UserError(f"{path} is an empty room")
    if table.ndim != 2 or table.shape[1] != ROOM_COLUMN_COUNT:
        raise UserError(f"{path} must have rows of x y z r g b label, not shape {table.shape}")
    check_finite(table, path)
    labels = validate_label_range(table[:, 6], range(class_count + absent_label_count), path)
    return create_room_cloud(path, table, np.where(labels < class_count, labels, np.int32(-1)))
