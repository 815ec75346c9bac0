"""Arrays in memory and in NPY files. Each is one cloud [N, K] or several [B, N, K]."""

import contextlib
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from pointnet_tf.card import COLORS, NORMALS
from pointnet_tf.errors import UserError, summarize_error
from pointnet_tf.io.cloud import Cloud, check_point_count, create_cloud, create_truncation_error
from pointnet_tf.io.columns import ColumnHints
from pointnet_tf.io.table_cloud import UnnamedTable, create_table_cloud
from pointnet_tf.io.table_summary import TableSummary

POINTCEPT_COORDINATES = "coord.npy"
_POINTCEPT_FIELDS = ("color", "normal", "strength", "segment", "segment20", "segment200", "instance")
_TRIPLE_NAMES = {
    **dict.fromkeys(["color", "colors", "colour", "colours", "rgb", "rgba"], COLORS),
    **dict.fromkeys(["normal", "normals"], NORMALS),
}
_MAX_USUAL_WIDTH = 16
_MIN_MAPPED_SIZE = 2**24  # A mapping keeps a file descriptor open for as long as its array exists.

type Fields = Mapping[str, np.ndarray]


def create_clouds(source: str, points: np.ndarray, fields: Fields, hints: ColumnHints) -> list[Cloud]:
    """Return the clouds of an array.

    Args:
        source: The array's name in messages.
        points: A structured array, a table [N, K], or a batch [B, N, K] whose columns are named once for all.
        fields: Per-point arrays that are stored beside `points`: [N] or [B, N].
        hints: What is known about the columns.
    """
    if points.dtype.names:
        columns: dict[str, np.ndarray] = {}
        for name in points.dtype.names:
            columns |= split_field(name, points[name], points.shape)
        return [create_cloud(source, {name: values.ravel() for name, values in {**columns, **fields}.items()})]
    names = _create_unnamed_table(source, points, fields).resolve_names(hints)
    if points.ndim == 2:
        return [create_table_cloud(source, names, list(points.T), fields)]
    return [
        create_table_cloud(
            f"{source}[{index}]", names, list(table.T), {name: values[index] for name, values in fields.items()}
        )
        for index, table in enumerate(points)
    ]


def summarize_points(source: str, points: np.ndarray, fields: Fields) -> TableSummary | None:
    """Return the summary of the arguments of `create_clouds`, or None if they leave no column to be named."""
    if points.dtype.names or (fields and points.shape[-1] == 3):
        return None
    return _create_unnamed_table(source, points, fields).summarize()


def _create_unnamed_table(source: str, points: np.ndarray, fields: Fields) -> UnnamedTable:
    if points.ndim not in (2, 3) or points.shape[-1] < 3 or points.dtype.kind not in "fiu":
        raise UserError(f"{source} must have one row of x, y, z per point, not {points.dtype} of shape {points.shape}")
    if not points.size:
        raise UserError(f"{source} contains no points")
    if 3 <= points.shape[-2] <= _MAX_USUAL_WIDTH < points.shape[-1]:
        raise UserError(f"{source} has shape {points.shape}; transpose it, so that each row is a point")
    return UnnamedTable(source, list(points.reshape(-1, points.shape[-1]).T), fields)


def is_point_field(name: str, shape: tuple[int, ...], point_shape: tuple[int, ...]) -> bool:
    """Return whether the array `name` of `shape` has a value or a known triple for each point of `point_shape`."""
    is_triple = name.lower() in _TRIPLE_NAMES and shape in ((*point_shape, 3), (*point_shape, 4))
    return is_triple or shape in (point_shape, (*point_shape, 1))


def split_field(name: str, array: np.ndarray, point_shape: tuple[int, ...]) -> dict[str, np.ndarray]:
    """Return the scalar fields, each of `point_shape`, of a per-point `array`."""
    if array.dtype.kind in "OSU":
        array = array.astype(np.bytes_) if array.dtype.kind == "O" else array  # As h5py returns strings.
        array = np.strings.decode(array, "utf-8") if array.dtype.kind == "S" else array
        array = array.astype(np.dtypes.StringDType())
    components = np.moveaxis(array.reshape(*point_shape, -1), -1, 0)
    if len(components) == 1:
        return {name.lower(): components[0]}
    names = _TRIPLE_NAMES.get(name.lower()) or [f"{name}_{index}" for index in range(len(components))]
    return dict(zip(names, components, strict=False))


def read_npy_header(source: object, file: IO[bytes], file_size: int) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Return the shape, the Fortran-order flag and the dtype of an open NPY file, after checking its `file_size`."""
    if file.read(6) != np.lib.format.MAGIC_PREFIX:
        raise UserError(f"{source} is not an NPY file; is its suffix wrong?")
    is_version_1 = file.read(2)[:1] == b"\x01"
    read_header = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
    shape, is_fortran_order, dtype = read_header(file)
    if not dtype.hasobject and math.prod(shape) * dtype.itemsize > file_size - file.tell():
        raise create_truncation_error(source, math.prod(shape), "values")
    return shape, is_fortran_order, dtype


def load_npy(path: Path) -> np.ndarray:
    """Return the array of an NPY file, read-only. A large one is memory-mapped."""
    with path.open("rb") as file:
        shape, is_fortran_order, dtype = read_npy_header(path, file, os.fstat(file.fileno()).st_size)
        if dtype.hasobject:
            raise UserError(f"{path} contains pickled objects, which are never loaded; save an array of numbers")
        if dtype.names and not "".join(dtype.names).isascii():
            return np.load(path)  # Only NumPy's own reader decodes the UTF-8 header of format 3.
        order: Any = "F" if is_fortran_order else "C"
        byte_count = math.prod(shape) * dtype.itemsize
        if byte_count < _MIN_MAPPED_SIZE:
            return np.frombuffer(file.read(byte_count), dtype).reshape(shape, order=order)
        return np.asarray(np.memmap(file, dtype, "r", file.tell(), shape, order))


@contextlib.contextmanager
def open_hdf5(path: Path, *keys: str) -> Iterator[Any]:
    """Open an HDF5 file that must contain the datasets `keys`, and name it in any error while it is read."""
    import h5py

    if not path.is_file():
        raise UserError(f"{path} is missing")
    try:
        with h5py.File(path, "r", locking=False) as file:
            if missing := [key for key in keys if key not in file]:
                raise UserError(f"{path} has no array {', '.join(missing)}; it contains {', '.join(file)}")
            for key in keys:
                check_hdf5_dataset(path, file[key])
            yield file
    except OSError as error:
        raise UserError(f"{path} is truncated or is not HDF5 ({summarize_error(error)}); copy it again") from error


def check_hdf5_dataset(path: Path, dataset: Any) -> None:
    """Reject, from its header, a dataset that exceeds the limit, or that is large and was never written."""
    shape = getattr(dataset, "shape", None)
    if not shape:
        return
    check_point_count(path, max(math.prod(shape[:-1]), math.prod(shape) // _MAX_USUAL_WIDTH, *shape))
    # No filter compresses points 10,000 times, but reading would fill the chunks that were never written.
    if not dataset.is_virtual and dataset.nbytes > max(10_000 * dataset.id.get_storage_size(), 2**28):
        raise create_truncation_error(path, dataset.size, f"values in {dataset.name}")


def list_files(path: Path) -> list[Path]:
    """Return `path`, and if it has the coordinates of a scene in Pointcept's layout, the files of its fields."""
    if path.name != POINTCEPT_COORDINATES:
        return [path]
    siblings = [path.with_name(f"{name}.npy") for name in _POINTCEPT_FIELDS]
    return [path, *filter(Path.is_file, siblings)]


def _load_points_and_fields(path: Path) -> tuple[np.ndarray, Fields]:
    points = load_npy(path)
    point_shape = points.shape if points.dtype.names else points.shape[:-1]
    check_point_count(path, math.prod(point_shape))
    fields: dict[str, np.ndarray] = {}
    for field_path in list_files(path)[1:]:
        array = load_npy(field_path)
        if not is_point_field(field_path.stem, array.shape, point_shape):
            raise UserError(f"{field_path} has shape {array.shape}, but {path.name} beside it has {points.shape}")
        fields |= split_field(field_path.stem, array, point_shape)
    return points, fields


def read_clouds(path: Path, hints: ColumnHints) -> list[Cloud]:
    """Return the clouds of an NPY file."""
    return create_clouds(str(path), *_load_points_and_fields(path), hints)


def read_table_summary(path: Path) -> TableSummary | None:
    """Return the summary of an NPY file's table, or None if all of its fields are named."""
    return summarize_points(str(path), *_load_points_and_fields(path))
