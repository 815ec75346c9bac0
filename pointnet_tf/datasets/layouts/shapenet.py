"""ShapeNet Parts as the reference's hdf5_data, as .pts and .seg files and as text with normals, and data like it."""

import dataclasses
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from pointnet_tf.benchmark_metadata import BENCHMARK_CARDS, SHAPENET_CATEGORIES, SHAPENET_SYNSETS
from pointnet_tf.card import NORMALS, XYZ
from pointnet_tf.datasets.class_names import find_names_file
from pointnet_tf.datasets.labels import attach_labels, validate_label_range
from pointnet_tf.datasets.layouts import hdf5
from pointnet_tf.datasets.layouts.archives import ArchiveReader, require_archive
from pointnet_tf.datasets.layouts.tables import create_shape_cloud, read_benchmark_table
from pointnet_tf.datasets.listing import DatasetRequest, Listing, create_file_entry
from pointnet_tf.datasets.sidecars import add_sidecar
from pointnet_tf.datasets.spec import SPLITS, TEST, DatasetRecord, DatasetSpec
from pointnet_tf.errors import UserError
from pointnet_tf.io.cloud import Cloud
from pointnet_tf.io.read import wrap_read_errors
from pointnet_tf.io.tables import read_table
from pointnet_tf.io.text import read_names, read_text
from pointnet_tf.preprocessing.base import Conventions
from pointnet_tf.preprocessing.geometry import normalize_to_unit_sphere

_CARD = BENCHMARK_CARDS["parts"]
_CATEGORY_NAMES = list(SHAPENET_CATEGORIES)
_CATEGORIES_BY_SYNSET = {synset: name for name, synset in SHAPENET_SYNSETS.items()}
_PART_RANGES = {name: range(parts[0], parts[-1] + 1) for name, parts in SHAPENET_CATEGORIES.items()}


def _read_category_file(path: Path) -> dict[str, str] | None:
    """Return the category name of each directory ID from lines such as `Chair 03001627`, or None without the file."""
    if not path.is_file():
        return None
    rows = [line.rsplit(None, 1) for line in read_names(path)]
    return {row[-1]: row[0] for row in rows}


def _are_official_categories(categories: Mapping[str, str]) -> bool:
    return all(_CATEGORIES_BY_SYNSET.get(synset, "").lower() == name.lower() for synset, name in categories.items())


def _read_shape(files: Sequence[Path], category: str) -> Cloud:
    """A .seg file counts a category's parts from 1. The last column of a text file counts all 50 parts from 0."""
    parts = _PART_RANGES[category]
    if len(files) == 2:
        values = read_benchmark_table(files[0], "x y z")
        with wrap_read_errors(files[1]):
            part_numbers = read_table(files[1], min_columns=1).values[:, 0]
        labels = validate_label_range(part_numbers, range(1, len(parts) + 1), files[1]) - 1 + parts.start
    else:
        values = read_benchmark_table(files[0], "x y z nx ny nz part")
        labels = validate_label_range(values[:, 6], parts, files[0])
    return attach_labels(create_shape_cloud(files[0], values), labels, files[-1])


def _create_shape_record(
    files: tuple[Path, ...], category: str, split: str, read: Callable[[], Cloud]
) -> DatasetRecord:
    # The official lists have a few shapes in two splits, and the official scores include them.
    group = f"{split}/{files[0].stem}"
    return DatasetRecord(files[0].stem, read, files, read_key=("shapenet", category), category=category, group=group)


def open_shapenet_hdf5(directory: Path, request: DatasetRequest) -> DatasetSpec | Listing | None:
    """Read the HDF5 files that SPLIT_hdf5_file_list.txt list: `data`, the category in `label`, and parts in `pid`."""
    list_paths = {split: path for split in SPLITS if (path := directory / f"{split}_hdf5_file_list.txt").is_file()}
    if not list_paths:
        return None
    files = {split: hdf5.read_file_list(path) for split, path in list_paths.items()}
    categories = _read_category_file(directory / "all_object_categories.txt")
    if not request.allows_benchmark or not _is_benchmark_hdf5(next(iter(files.values()))[0], categories):
        return _list_own_hdf5(directory, files, list((categories or {}).values()))

    splits = {split: functools.cache(partial(_read_hdf5_records, paths)) for split, paths in files.items()}
    whole_shapes_path = directory.absolute().parent / "testing_ply_file_list.txt"
    if whole_shapes_path.is_file() and whole_shapes_path.with_name("PartAnnotation").is_dir():
        splits[TEST] = functools.cache(partial(_list_whole_shapes, whole_shapes_path))
    conventions = Conventions(is_benchmark=True, is_preprocessed=True)
    return DatasetSpec("ShapeNet Parts HDF5", _CARD, splits, conventions=conventions, is_benchmark=True)


def _is_benchmark_hdf5(path: Path, categories: Mapping[str, str] | None) -> bool:
    arrays = hdf5.read_first_clouds(path, "label", "pid")
    if not arrays or not hdf5.are_normalized(arrays[0]):
        return False
    if categories is not None:
        return _are_official_categories(categories) and list(categories) == list(_CATEGORIES_BY_SYNSET)
    # Without the names, the parts must be those of each category. Any data could have parts 0 to 3 in category 0.
    _, labels, parts = arrays
    if not labels.any() or not np.isin(labels, range(len(_CATEGORY_NAMES))).all():
        return False
    ranges = (_PART_RANGES[_CATEGORY_NAMES[int(label)]] for label in labels.ravel())
    return all(np.isin(row, part_range).all() for row, part_range in zip(parts, ranges, strict=False))


def _read_hdf5_records(paths: Sequence[Path]) -> list[DatasetRecord]:
    records = []
    for path in paths:
        data, labels, parts = hdf5.read_hdf5_arrays(path, "label", "pid")
        if parts.shape != data.shape[:2]:
            raise UserError(f"{path} has {data.shape[1]} points per shape, but `pid` has shape {parts.shape}")
        labels = validate_label_range(labels.ravel(), range(len(_CATEGORY_NAMES)), path)
        part_bytes = parts.astype(np.uint8)
        for row, label in enumerate(labels.tolist()):
            name = f"{path.name}[{row}]"
            category = _CATEGORY_NAMES[label]
            validate_label_range(parts[row], _PART_RANGES[category], name)
            load = partial(hdf5.get_stored_row, data, part_bytes, row)
            records.append(hdf5.create_stored_record(name, path, row, load, XYZ, "y", category=category))
    return records


def _list_whole_shapes(list_path: Path) -> list[DatasetRecord]:
    """List the reference's test shapes: lines of a .pts path, a .seg path and a synset."""
    records = []
    for line_number, line in enumerate(read_names(list_path), 1):
        tokens = line.split()
        if len(tokens) != 3 or tokens[2] not in _CATEGORIES_BY_SYNSET:
            raise UserError(f"{list_path}, line {line_number}: expected a .pts path, a .seg path and a ShapeNet synset")
        files = tuple(list_path.parent / "PartAnnotation" / name for name in tokens[:2])
        category = _CATEGORIES_BY_SYNSET[tokens[2]]
        record = _create_shape_record(files, category, TEST, partial(_read_normalized_shape, files, category))
        records.append(dataclasses.replace(record, read_key=("normalized shapenet", category)))
    return records


def _read_normalized_shape(files: Sequence[Path], category: str) -> Cloud:
    """Return a whole shape preprocessed like those in the HDF5 files."""
    cloud = _read_shape(files, category)
    return cloud.replace(xyz=normalize_to_unit_sphere(cloud.xyz))


def _list_own_hdf5(directory: Path, files: Mapping[str, Sequence[Path]], category_names: Sequence[str]) -> Listing:
    reader = ArchiveReader()
    names_by_label = dict(enumerate(category_names))
    entries = []
    for split, paths in files.items():
        for path in paths:
            for entry in reader.create_entries(require_archive(path), path.name, split):
                category = "" if entry.label is None else names_by_label.get(entry.label, str(entry.label))  # type: ignore[arg-type]
                entries.append(dataclasses.replace(entry, category=category))
    return Listing("HDF5 files in ShapeNet's layout", ("parts",), entries, names_path=find_names_file(directory))


def open_shapenet_text(directory: Path, request: DatasetRequest) -> DatasetSpec | Listing | None:
    """Read the shapes that train_test_split/ lists: ID/points/*.pts with ID/points_label/*.seg, or ID/*.txt."""
    list_paths = {split: directory / "train_test_split" / f"shuffled_{split}_file_list.json" for split in SPLITS}
    shapes = []  # The split, directory ID and files of each.
    has_point_directory = functools.cache(lambda synset: (directory / synset / "points").is_dir())
    for split, list_path in list_paths.items():
        if not list_path.is_file():
            continue
        with wrap_read_errors(list_path):
            for synset, name in (entry.split("/")[-2:] for entry in json.loads(read_text(list_path))):
                files: tuple[Path, ...] = (directory / synset / f"{name}.txt",)
                if has_point_directory(synset):
                    files = (directory / synset / f"points/{name}.pts", directory / synset / f"points_label/{name}.seg")
                shapes.append((split, synset, files))
    if not shapes:
        return None

    categories = _read_category_file(directory / "synsetoffset2category.txt") or {}
    has_official_ids = all(synset in _CATEGORIES_BY_SYNSET for _, synset, _ in shapes)
    if not (request.allows_benchmark and has_official_ids and _are_official_categories(categories)):
        entries = []
        for split, synset, files in shapes:
            entry = create_file_entry(files[0].stem, files[0], split=split, category=categories.get(synset, synset))
            entry = dataclasses.replace(entry, group=f"{synset}/{entry.name}")
            entries.append(add_sidecar(entry, files[1]) if len(files) == 2 else entry)
        return Listing("text files in ShapeNet's layout", ("parts",), entries, names_path=find_names_file(directory))

    def list_records(split: str) -> list[DatasetRecord]:
        records = []
        for shape_split, synset, files in shapes:
            if shape_split == split:
                category = _CATEGORIES_BY_SYNSET[synset]
                records.append(_create_shape_record(files, category, split, partial(_read_shape, files, category)))
        return records

    has_normals = len(shapes[0][2]) == 1
    return DatasetSpec(
        "ShapeNet Parts " + ("text with normals" if has_normals else ".pts and .seg"),
        _CARD.replace(channels=XYZ + NORMALS if has_normals else XYZ),
        {split: partial(list_records, split) for split in dict.fromkeys(split for split, _, _ in shapes)},
        conventions=Conventions(is_benchmark=True),
        is_benchmark=True,
    )
