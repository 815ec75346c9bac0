"""HDF5 and NPZ files of many clouds [B, N, K], with a label per cloud or per point, as in ScanObjectNN."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pointnet_tf.card import TaskName
from pointnet_tf.datasets.class_names import find_names_file
from pointnet_tf.datasets.failures import FailureCollector
from pointnet_tf.datasets.labels import Label, decode_strings, escape_name, normalize_name, parse_cloud_labels
from pointnet_tf.datasets.listing import CloudEntry, DatasetRequest, Listing
from pointnet_tf.datasets.spec import TRAIN
from pointnet_tf.datasets.split_names import create_ambiguous_split_error, find_split_names, parse_split_directories
from pointnet_tf.errors import UserError
from pointnet_tf.io.arrays import open_hdf5
from pointnet_tf.io.cloud import Cloud
from pointnet_tf.io.columns import ColumnHints
from pointnet_tf.io.fields import LABEL_FIELD_NAMES
from pointnet_tf.io.read import read_clouds, read_table_summary, wrap_read_errors
from pointnet_tf.tasks.registry import TASKS

_SUFFIXES = (".h5", ".hdf5", ".npz")


@dataclasses.dataclass(frozen=True)
class Archive:
    """A file of many clouds.

    Attributes:
        cloud_labels: The label of each cloud, if the file has those.
        has_point_labels: Whether it has an array with a label per point.
    """

    path: Path
    cloud_count: int
    cloud_labels: Sequence[Label | None] | None
    has_point_labels: bool


@contextlib.contextmanager
def _open_arrays(path: Path) -> Iterator[Mapping[str, Any]]:
    if path.suffix.lower() != ".npz":
        with open_hdf5(path) as file:
            yield file
        return
    with wrap_read_errors(path), path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
        yield archive


def inspect_archive(path: Path) -> Archive | None:
    """Return what the file at `path` contains, or None if it is not many clouds."""
    with _open_arrays(path) as file:
        arrays = {name.lower(): file[name] for name in file}
        shapes = {name: array.shape for name, array in arrays.items() if getattr(array, "shape", None)}
        batch_shape = next((shape[:2] for shape in shapes.values() if len(shape) == 3 and shape[2] >= 3), None)
        if not batch_shape:
            return None
        cloud_labels = None
        has_point_labels = False
        for name in reversed([name for name in LABEL_FIELD_NAMES if name in shapes]):
            if shapes[name] in (batch_shape[:1], (batch_shape[0], 1)):
                cloud_labels = parse_cloud_labels(decode_strings(arrays[name][...], path).ravel().tolist(), path)
            elif shapes[name] in (batch_shape, (*batch_shape, 1)):
                has_point_labels = True
            else:
                raise UserError(
                    f"{path} has {batch_shape[0]} clouds of {batch_shape[1]} points, but `{name}` has shape "
                    f"{shapes[name]}; store one label per cloud or per point"
                )
    return Archive(path, batch_shape[0], cloud_labels, has_point_labels)


def require_archive(path: Path) -> Archive:
    """Return `inspect_archive(path)`, or raise `UserError` if the file is not many clouds."""
    if archive := inspect_archive(path):
        return archive
    raise UserError(f"{path} must contain an array of shape [clouds, points, channels], like the dataset's other files")


class ArchiveReader:
    """Creates the entries of archives. It keeps the clouds of the one that was read last."""

    def __init__(self) -> None:
        self._read_clouds = functools.lru_cache(1)(read_clouds)

    def create_entries(self, archive: Archive, name: str, split: str) -> list[CloudEntry]:
        """Return an entry `name[row]` for each cloud of `archive`, with the cloud's label."""
        return [
            CloudEntry(
                f"{escape_name(name)}[{row}]",
                partial(self._read_row, archive.path, row),
                lambda: [read_table_summary(archive.path)],
                (archive.path,),
                split=split,
                row=row,
                label=archive.cloud_labels[row] if archive.cloud_labels else None,
                supplies_labels=archive.has_point_labels,
            )
            for row in range(archive.cloud_count)
        ]

    def _read_row(self, path: Path, row: int, hints: ColumnHints) -> Cloud:
        return self._read_clouds(path, hints)[row]


def select_archive_tasks(archive: Archive, request: DatasetRequest) -> tuple[TaskName, ...]:
    """Return the requested tasks that `archive` has labels for, or else the task that it does have labels for."""
    point_tasks = request.select_tasks(has_point_labels=True)
    if archive.has_point_labels and point_tasks:
        return point_tasks
    if archive.cloud_labels and not request.settings.label_field:
        return ("classification",)
    return point_tasks or (("scenes",) if archive.has_point_labels else ("classification",))


def open_archives(directory: Path, paths: Sequence[Path], request: DatasetRequest) -> Listing | None:
    """List `paths` if the first has many clouds. A split is named by a directory, or by a word of a file's name."""
    if any(path.suffix.lower() not in _SUFFIXES for path in paths):
        return None
    try:
        first_archive = inspect_archive(paths[0])
    except UserError:
        if len(paths) == 1:
            raise
        first_archive = None  # It is reported with every other unusable file.
    if not first_archive or (first_archive.cloud_count == 1 and not first_archive.cloud_labels):
        return None
    tasks = select_archive_tasks(first_archive, request)
    has_class_directories = not TASKS[tasks[0]].has_point_labels and not first_archive.cloud_labels
    locations = parse_split_directories(directory, paths, has_class_directories, has_class_directories)
    file_splits = _find_file_splits(paths)

    reader = ArchiveReader()
    failures = FailureCollector()
    entries = []
    for path, (split, names) in zip(paths, locations, strict=True):
        with failures.collect():
            split = file_splits.get(path.stem, TRAIN) if split == TRAIN else split
            for entry in reader.create_entries(require_archive(path), path.relative_to(directory).as_posix(), split):
                if has_class_directories and not names:
                    raise UserError(f"{path} has no labels; add an array `label`, or put it in its class's directory")
                label = normalize_name(names[0]) if has_class_directories else entry.label
                entries.append(dataclasses.replace(entry, label=label, category="" if label is None else str(label)))
    failures.raise_errors()
    return Listing("files of many clouds", tasks, entries, names_path=find_names_file(directory))


def _find_file_splits(paths: Sequence[Path]) -> dict[str, str]:
    stems = {path.stem for path in paths}
    splits = find_split_names(stems, allows_other_words=True)
    training_stems = {path.parent: path.stem for path in paths if splits.get(path.stem) == TRAIN}
    for path in paths:
        if path.stem not in splits and path.parent in training_stems:
            raise create_ambiguous_split_error(path, training_stems[path.parent])
    return splits
