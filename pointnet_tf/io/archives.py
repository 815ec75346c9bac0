"""NPZ and HDF5: named arrays, one of which has the points of one cloud [N, K] or of several [B, N, K]."""

import contextlib
import math
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np

from pointnet_tf.card import XYZ
from pointnet_tf.errors import UserError, format_names
from pointnet_tf.io import arrays
from pointnet_tf.io.cloud import Cloud, check_point_count
from pointnet_tf.io.columns import ColumnHints
from pointnet_tf.io.table_summary import TableSummary

_POINT_KEYS = ("points", "xyz", "data", "coord", "pos", "vertices")

# The shape of each array, which is known without loading it, and a function that loads one by name.
type Archive = tuple[Mapping[str, tuple[int, ...]], Callable[[str], np.ndarray]]


def read_clouds(path: Path, hints: ColumnHints) -> list[Cloud]:
    """Return the clouds of an archive. Its other per-point arrays become fields."""
    return arrays.create_clouds(str(path), *_load_points_and_fields(path), hints)


def read_table_summary(path: Path) -> TableSummary | None:
    """Return the summary of an archive's table of points, or None if all of its fields are named."""
    return arrays.summarize_points(str(path), *_load_points_and_fields(path))


@contextlib.contextmanager
def _open_npz(path: Path) -> Iterator[Archive]:
    with zipfile.ZipFile(path) as archive:
        shapes = {}
        for member in archive.infolist():
            if member.filename.endswith(".npy"):
                with archive.open(member) as file:
                    shape, _, dtype = arrays.read_npy_header(path, file, member.file_size)
                shapes[member.filename.removesuffix(".npy")] = () if dtype.hasobject else shape

        def load(name: str) -> np.ndarray:
            with archive.open(f"{name}.npy") as file:
                return np.lib.format.read_array(file)

        yield shapes, load


@contextlib.contextmanager
def _open_hdf5(path: Path) -> Iterator[Archive]:
    with arrays.open_hdf5(path) as file:

        def load(name: str) -> np.ndarray:
            arrays.check_hdf5_dataset(path, file[name])
            return file[name][...]

        yield {name: getattr(node, "shape", None) or () for name, node in file.items()}, load


def _load_points_and_fields(path: Path) -> tuple[np.ndarray, arrays.Fields]:
    open_archive = _open_npz if path.suffix.lower() == ".npz" else _open_hdf5
    with open_archive(path) as (shapes, load):
        keys = {name.lower(): name for name, shape in shapes.items() if shape}
        point_keys = _find_point_keys(path, keys, shapes)
        shape = shapes[point_keys[0]]
        check_point_count(path, math.prod(shape[:-1]) if len(shape) > 1 else shape[0])
        points = load(point_keys[0]) if len(point_keys) == 1 else np.stack([load(key) for key in point_keys], -1)
        point_shape = points.shape if points.dtype.names else points.shape[:-1]
        fields: dict[str, np.ndarray] = {}
        for name in keys.values():
            if name not in point_keys and arrays.is_point_field(name, shapes[name], point_shape):
                fields |= arrays.split_field(name, load(name), point_shape)
    return points, fields


def _find_point_keys(path: Path, keys: Mapping[str, str], shapes: Mapping[str, tuple[int, ...]]) -> list[str]:
    """Return the name of the array of points, or those of x, y and z. `keys` has each name by its lower case."""
    if keys.keys() >= set(XYZ):
        return [keys[axis] for axis in XYZ]
    if key := next((keys[name] for name in _POINT_KEYS if name in keys), None):
        return [key]
    tables = [name for name in keys.values() if len(shapes[name]) > 1 and shapes[name][-1] >= 3] or list(keys.values())
    if len(tables) != 1:
        contents = format_names(shapes) or "no arrays"
        raise UserError(f"{path} contains {contents}; store the points as an array of numbers named `points`")
    return tables
