"""ModelNet as HDF5, as resampled text and as raw meshes, and a user's data in the first two layouts."""

import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from pointnet_tf.benchmark_metadata import MODELNET40
from pointnet_tf.card import NORMALS, XYZ, Axis, ModelCard
from pointnet_tf.datasets.class_names import find_names_file, read_class_names
from pointnet_tf.datasets.labels import validate_label_range
from pointnet_tf.datasets.layouts import hdf5
from pointnet_tf.datasets.layouts.archives import ArchiveReader, require_archive, select_archive_tasks
from pointnet_tf.datasets.layouts.tables import create_shape_cloud, read_benchmark_table
from pointnet_tf.datasets.listing import DatasetRequest, Listing, create_file_entry
from pointnet_tf.datasets.spec import SPLITS, TEST, TRAIN, DatasetRecord, DatasetSpec
from pointnet_tf.errors import UserError
from pointnet_tf.io.arrays import open_hdf5
from pointnet_tf.io.cloud import Cloud
from pointnet_tf.io.read import read_cloud
from pointnet_tf.io.tables import read_table
from pointnet_tf.io.text import read_names
from pointnet_tf.preprocessing.base import Conventions

MIN_BENCHMARK_CLASS_COUNT = 10  # Fewer names, such as chair and table, could be anyone's.
_SHAPE_NAME = re.compile(r"(.+)_\d+")


def _are_modelnet_names(names: Sequence[str]) -> bool:
    return len(set(names)) >= MIN_BENCHMARK_CLASS_COUNT and set(names) <= set(MODELNET40)


def open_modelnet_hdf5(directory: Path, request: DatasetRequest) -> DatasetSpec | Listing | None:
    """Read the HDF5 files that train_files.txt and test_files.txt list."""
    list_paths = {split: path for split in SPLITS if (path := directory / f"{split}_files.txt").is_file()}
    files = {split: hdf5.read_file_list(path) for split, path in list_paths.items()}
    if not files:
        return None
    for split, paths in files.items():
        # The lists must not be ignored, or their test files would be trained on.
        if any(path.suffix.lower() not in (".h5", ".hdf5") for path in paths):
            raise UserError(
                f"{list_paths[split]} must list HDF5 files of many clouds; for other files, delete the lists and move "
                "the files into the directories train and test"
            )
    names_path = find_names_file(directory)
    names = read_class_names(names_path) if names_path else []
    first_path = files.get(TEST, next(iter(files.values())))[0]
    first_clouds = (
        request.allows_benchmark and _are_modelnet_names(names) and hdf5.read_first_clouds(first_path, "label")
    )
    if not first_clouds or not hdf5.are_normalized(first_clouds[0]):
        return _list_own_hdf5(directory, files, names_path, request)

    channels = (*XYZ, *(f"channel{index}" for index in range(3, first_clouds[0].shape[2])))
    with open_hdf5(first_path) as file:
        has_normals = "normal" in file and channels == XYZ

    @functools.cache
    def list_records(split: str) -> list[DatasetRecord]:
        return [
            record
            for path in files[split]
            for record in _read_hdf5_records(path, _get_file_name(path, directory), len(names), channels, has_normals)
        ]

    return DatasetSpec(
        "ModelNet HDF5",
        ModelCard("classification", names, channels=channels),
        {split: partial(list_records, split) for split in files},
        conventions=Conventions(is_benchmark=True, is_preprocessed=True, use_first_points=True),
        is_benchmark=True,
        file_counts={split: len(paths) for split, paths in files.items()},
    )


def _get_file_name(path: Path, directory: Path) -> str:
    return (path.relative_to(directory) if path.is_relative_to(directory) else path).as_posix()


def _read_hdf5_records(
    path: Path, file_name: str, class_count: int, channels: Sequence[str], has_normals: bool
) -> list[DatasetRecord]:
    data, labels, *normals = hdf5.read_hdf5_arrays(path, *(("label", "normal") if has_normals else ("label",)))
    if labels.size != len(data):
        raise UserError(f"{path}: `label` must have one class per cloud, not shape {labels.shape}")
    labels = validate_label_range(labels.ravel(), range(class_count), path)
    records = []
    for row, label in enumerate(labels.tolist()):
        load = partial(hdf5.get_stored_row, data, None, row)
        record = hdf5.create_stored_record(f"{file_name}[{row}]", path, row, load, channels, "y", label=label)
        if normals:  # They are channels only if --channels names them.
            record = dataclasses.replace(record, read=partial(_add_normals, record, normals[0][row]))
        records.append(record)
    return records


def _add_normals(record: DatasetRecord, normals: np.ndarray) -> Cloud:
    return record.read().replace(fields=dict(zip(NORMALS, normals.T, strict=True)))


def _list_own_hdf5(
    directory: Path, files: Mapping[str, Sequence[Path]], names_path: Path | None, request: DatasetRequest
) -> Listing:
    archives = {path: require_archive(path) for paths in files.values() for path in paths}
    reader = ArchiveReader()
    entries = [
        entry
        for split, paths in files.items()
        for path in paths
        for entry in reader.create_entries(archives[path], _get_file_name(path, directory), split)
    ]
    if names_path and not (names := read_class_names(names_path))[0][0].isdigit():
        for path, archive in archives.items():
            labels = np.array([label or 0 for label in archive.cloud_labels or ()])
            if labels.dtype.kind == "i" and not all(labels):  # Without a 0, they may count from 1.
                validate_label_range(labels, range(len(names)), path)
    return Listing(
        "HDF5 files in ModelNet's layout",
        select_archive_tasks(next(iter(archives.values())), request),
        entries,
        names_path=names_path,
        file_counts={split: len(paths) for split, paths in files.items()},
    )


def open_modelnet_text(directory: Path, request: DatasetRequest) -> DatasetSpec | Listing | None:
    """Read PointNet++'s modelnet40_normal_resampled: rows of x, y, z, nx, ny, nz in farthest-point order."""
    prefixes = [
        prefix for prefix in ("modelnet40", "modelnet10") if (directory / f"{prefix}_shape_names.txt").is_file()
    ]
    if not prefixes:
        return None
    names_path = directory / f"{prefixes[0]}_shape_names.txt"
    names = read_class_names(names_path)
    shapes = []  # The split, class index and file of each.
    for split in (TRAIN, TEST):
        list_path = directory / f"{prefixes[0]}_{split}.txt"
        for shape in read_names(list_path):
            match = _SHAPE_NAME.fullmatch(shape)
            if not match or match[1] not in names:
                raise UserError(f"{list_path} lists {shape}, whose class is not in {names_path.name}")
            shapes.append((split, names.index(match[1]), directory / match[1] / f"{shape}.txt"))
    if not shapes:
        raise UserError(f"{directory}: the train and test lists are empty")

    if not (request.allows_benchmark and _are_modelnet_names(names) and _has_unit_normals(shapes[0][2])):
        entries = [create_file_entry(path.stem, path, split=split, label=label) for split, label, path in shapes]
        return Listing("text files in ModelNet's layout", ("classification",), entries, names_path=names_path)

    def list_records(split: str) -> list[DatasetRecord]:
        return [
            DatasetRecord(path.stem, partial(_read_resampled, path), (path,), read_key="resampled", label=label)
            for shape_split, label, path in shapes
            if shape_split == split
        ]

    return DatasetSpec(
        "ModelNet resampled text",
        ModelCard("classification", names, channels=XYZ + NORMALS),
        {split: partial(list_records, split) for split in (TRAIN, TEST)},
        conventions=Conventions(is_benchmark=True, use_first_points=True),
        is_benchmark=True,
    )


def _has_unit_normals(path: Path) -> bool:
    values = read_table(path).values
    return values.shape[1] == 6 and abs(np.median(np.linalg.norm(values[:, 3:], axis=1)) - 1) < 0.01


def _read_resampled(path: Path) -> Cloud:
    return create_shape_cloud(path, read_benchmark_table(path, "x y z nx ny nz"))


def open_modelnet_meshes(listing: Listing, request: DatasetRequest) -> DatasetSpec | None:
    """Return raw ModelNet, if every file is CLASS/SPLIT/CLASS_NNNN.off of one of its classes."""
    for entry in listing.entries:
        if entry.label not in MODELNET40:
            return None
        if not re.fullmatch(rf"{entry.label}/(train|test)/{entry.label}_\d{{4}}\.off", entry.name):
            return None
    if not request.allows_benchmark:
        return None
    up_axis = request.settings.up_axis or "z"
    names = sorted({str(entry.label) for entry in listing.entries})

    def list_records(split: str) -> list[DatasetRecord]:
        return [
            DatasetRecord(
                entry.name,
                partial(_read_mesh, entry.files[0], up_axis),
                entry.files,
                read_key=("mesh", up_axis),
                label=names.index(str(entry.label)),
            )
            for entry in listing.entries
            if entry.split == split
        ]

    return DatasetSpec(
        "ModelNet meshes",
        ModelCard("classification", names, up_axis=up_axis, converts_up_axis=False),
        {split: partial(list_records, split) for split in {entry.split: None for entry in listing.entries}},
        conventions=Conventions(is_benchmark=True),
        is_benchmark=True,
        accepted_options=("up_axis",),
    )


def _read_mesh(path: Path, up_axis: Axis) -> Cloud:
    return read_cloud(path).replace(up_axis=up_axis)
