"""The reference's HDF5 files: preprocessed clouds of one size, named by list files."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from pointnet_tf.card import Axis
from pointnet_tf.datasets.spec import DatasetRecord
from pointnet_tf.errors import UserError
from pointnet_tf.io.arrays import open_hdf5
from pointnet_tf.io.cloud import Cloud
from pointnet_tf.io.fields import LABEL
from pointnet_tf.io.text import read_names

INSPECTED_CLOUD_COUNT = 64
MAX_NORMALIZATION_ERROR = 0.1

type StoredLoader = Callable[[], tuple[np.ndarray, np.ndarray | None]]


def read_file_list(list_path: Path) -> list[Path]:
    """Return the files of a list. Its paths start at the reference's repository, so look beside the list first."""
    paths = []
    for line in read_names(list_path):
        if line.startswith("#"):
            continue
        parts = PureWindowsPath(line.strip('"')).parts  # It accepts both kinds of slash.
        candidates = [list_path.parent.joinpath(*parts[start:]) for start in range(len(parts))] + [Path(line)]
        path = next((candidate for candidate in candidates if candidate.is_file()), None)
        if not path:
            raise UserError(f"{candidates[-2]} is missing, although {list_path.name} lists it")
        paths.append(path)
    if not paths:
        raise UserError(f"{list_path} lists no files")
    return paths


def read_first_clouds(path: Path, *keys: str) -> list[np.ndarray] | None:
    """Return the first rows of `data` and of the arrays `keys`, or None unless the file has the reference's form."""
    with open_hdf5(path) as file:
        if any(key not in file for key in ("data", *keys)) or file["data"].ndim != 3 or not file["data"].size:
            return None
        return [file[key][:INSPECTED_CLOUD_COUNT] for key in ("data", *keys)]


def are_normalized(clouds: np.ndarray) -> bool:
    """Return whether most of `clouds` [B, N, K] reach the unit sphere and no further, as the benchmarks' objects do."""
    radii = np.linalg.norm(clouds[..., :3], axis=2).max(1)
    return bool((np.abs(radii - 1) < MAX_NORMALIZATION_ERROR).mean() > 0.75)


def check_finite(values: np.ndarray, source: str | Path, unit: str = "row") -> None:
    """Raise `UserError` naming the first `unit` of a benchmark's `values` that is not finite."""
    is_finite = np.isfinite(values).reshape(len(values), -1).all(1)
    if not is_finite.all():
        raise UserError(f"{source}, {unit} {is_finite.argmin() + 1}: a value is NaN or infinite; fix or remove it")


def read_hdf5_arrays(path: Path, *keys: str) -> list[np.ndarray]:
    """Return `data`, float32 [B, N, K], and the arrays `keys`, which must have a row for each cloud."""
    with open_hdf5(path, "data", *keys) as file:
        data, *others = (file[key][...] for key in ("data", *keys))
    if data.ndim != 3 or data.shape[2] < 3 or not data.size:
        raise UserError(f"{path}: `data` must have shape [clouds, points, channels], not {data.shape}")
    check_finite(data, path, "cloud")
    for key, array in zip(keys, others, strict=True):
        if len(array) != len(data):
            raise UserError(f"{path} has {len(data)} clouds, but {len(array)} rows of `{key}`")
    data = data.astype(np.float32, copy=False)
    data.flags.writeable = False  # Examples are views of it.
    return [data, *others]


def create_stored_cloud(name: str, load: StoredLoader, channels: Sequence[str], up_axis: Axis) -> Cloud:
    """Return the cloud whose points [N, K], with the columns `channels`, and labels `load` returns."""
    points, labels = load()
    fields = dict(zip(channels[3:], points.T[3:], strict=False))
    if labels is not None:
        fields[LABEL] = labels
    return Cloud(name, points[:, :3].astype(np.float64), fields, up_axis=up_axis, color_range=1)


def create_stored_record(
    name: str, path: Path, row: int, load: StoredLoader, channels: Sequence[str], up_axis: Axis, **attributes: Any
) -> DatasetRecord:
    """Return the record of one `row` of the HDF5 file at `path`. `attributes` are `DatasetRecord`'s."""
    read = partial(create_stored_cloud, name, load, channels, up_axis)
    return DatasetRecord(name, read, (path,), read_key="stored", row=row, load_stored=load, **attributes)


def get_stored_row(data: np.ndarray, labels: np.ndarray | None, row: int) -> tuple[np.ndarray, np.ndarray | None]:
    """Return one cloud of `data` [B, N, K], and of any `labels` [B, N]."""
    return data[row], None if labels is None else labels[row]
