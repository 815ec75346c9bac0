"""Reading clouds from any supported file or array."""

import contextlib
import errno
import importlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import numpy as np

from pointnet_tf.errors import UserError, summarize_error
from pointnet_tf.io import arrays
from pointnet_tf.io.cloud import Cloud
from pointnet_tf.io.columns import ColumnHints
from pointnet_tf.io.nodata_heights import mark_nodata_heights
from pointnet_tf.io.origin_points import mark_origin_points
from pointnet_tf.io.table_summary import TableSummary

# The module of each suffix, which is imported on first use. It defines `read_clouds(path, hints)`, and may define
# `read_table_summary(path)` and `list_files(path)`.
READER_MODULES = {
    ".ply": "ply",
    **dict.fromkeys((".off", ".obj", ".stl"), "meshes"),
    **dict.fromkeys((".glb", ".gltf"), "gltf"),
    ".pcd": "pcd",
    **dict.fromkeys((".las", ".laz"), "las"),
    ".e57": "e57",
    ".bin": "kitti",
    ".npy": "arrays",
    **dict.fromkeys((".npz", ".h5", ".hdf5"), "archives"),
    **dict.fromkeys((".xyz", ".txt", ".csv", ".tsv", ".pts", ".asc", ".xyzn", ".xyzrgb"), "text_cloud"),
}
_NO_HINTS = ColumnHints()


@contextlib.contextmanager
def wrap_read_errors(path: Path) -> Iterator[None]:
    """Convert whatever a library raises while it reads `path` into a `UserError` that names the file."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except UserError:
        raise
    except BaseException as error:
        # A panic in an extension that is written in Rust is not an `Exception`.
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise UserError(_describe_read_error(path, error)) from error


def _describe_read_error(path: Path, error: BaseException) -> str:
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        return f"out of memory while reading {path}; split it into smaller files, or free memory"
    if isinstance(error, OSError):
        return f"cannot read {path}: {error.strerror or summarize_error(error)}"
    return f"{path} is truncated, corrupt or not {path.suffix[1:].upper()} ({summarize_error(error)})"


def is_cloud_file(path: Path) -> bool:
    """Return whether `path` has the suffix of a supported format."""
    return path.suffix.lower() in READER_MODULES


def _import_reader(path: Path) -> ModuleType:
    if not path.stat().st_size:
        raise UserError(f"{path} is empty")
    if not is_cloud_file(path):
        raise UserError(f"{path} has no suffix of a point cloud; these are read: {' '.join(READER_MODULES)}")
    return importlib.import_module(f"pointnet_tf.io.{READER_MODULES[path.suffix.lower()]}")


def _mark_absent_points(cloud: Cloud) -> Cloud:
    return mark_origin_points(mark_nodata_heights(cloud))


def read_clouds(path: Path, hints: ColumnHints = _NO_HINTS) -> list[Cloud]:
    """Return a file's cloud, or each cloud of an array [B, N, K]. `hints` apply to tables, arrays and .bin files."""
    with wrap_read_errors(path):
        return [_mark_absent_points(cloud) for cloud in _import_reader(path).read_clouds(path, hints)]


def read_cloud(path: Path, hints: ColumnHints = _NO_HINTS) -> Cloud:
    """Return the cloud of a file that must contain exactly one."""
    clouds = read_clouds(path, hints)
    if len(clouds) > 1:
        raise UserError(f"{path} contains {len(clouds)} clouds, but one is expected")
    return clouds[0]


def read_table_summary(path: Path) -> TableSummary | None:
    """Return the summary of a file's headerless table, or None if the file or its format names the fields."""
    with wrap_read_errors(path):
        reader = _import_reader(path)
        return reader.read_table_summary(path) if hasattr(reader, "read_table_summary") else None


def list_cloud_files(path: Path) -> list[Path]:
    """Return `path`, then the other files that are part of its cloud: Pointcept's fields, or glTF's buffers."""
    if path.name != arrays.POINTCEPT_COORDINATES and path.suffix.lower() != ".gltf":
        return [path]
    with wrap_read_errors(path):
        return _import_reader(path).list_files(path)


def read_array(source: str, array: np.ndarray, hints: ColumnHints = _NO_HINTS) -> Cloud:
    """Return the cloud of a table [N, K] or a structured array. `source` is its name in messages."""
    if array.ndim != 2 and not array.dtype.names:
        raise UserError(f"{source} must have one row of x, y, z per point, not shape {array.shape}")
    return _mark_absent_points(arrays.create_clouds(source, array, {}, hints)[0])


def summarize_array(source: str, array: np.ndarray) -> TableSummary | None:
    """Return the summary of a table [N, K] or a batch [B, N, K], or None for a structured array."""
    return arrays.summarize_points(source, array, {})
