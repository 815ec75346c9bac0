"""S3DIS as raw Annotations, as .npy rooms and as HDF5 blocks, and a user's data in those layouts."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from pointnet_tf.benchmark_metadata import BENCHMARK_CARDS, S3DIS
from pointnet_tf.card import SCENE_CHANNELS, ModelCard
from pointnet_tf.datasets.cache import cache_arrays
from pointnet_tf.datasets.class_names import find_names_file, read_class_names
from pointnet_tf.datasets.discovery import list_subdirectories
from pointnet_tf.datasets.labels import attach_labels, validate_label_range
from pointnet_tf.datasets.layouts import hdf5, tables
from pointnet_tf.datasets.layouts.archives import ArchiveReader, require_archive
from pointnet_tf.datasets.listing import CloudEntry, DatasetRequest, Listing, create_file_entry
from pointnet_tf.datasets.room_splits import AREA_NAME, create_room_splits
from pointnet_tf.datasets.spec import TRAIN, DatasetRecord, DatasetSpec
from pointnet_tf.errors import UserError
from pointnet_tf.io.cloud import Cloud
from pointnet_tf.io.columns import ColumnHints
from pointnet_tf.io.read import read_cloud, read_table_summary
from pointnet_tf.io.tables import read_table
from pointnet_tf.io.text import read_names
from pointnet_tf.preprocessing.base import Arrays, Conventions

CARD = BENCHMARK_CARDS["scenes"]
MIN_CEILING_HEIGHT = 1.5  # In meters.
MAX_CEILING_HEIGHT = 15
INSPECTED_ROOM_COUNT = 3
_OBJECT_NAMES = {*S3DIS, "stairs"}  # The reference counts stairs as clutter.
_ROOM_NAME = re.compile(
    r"(auditorium|conferenceRoom|copyRoom|hallway|lobby|lounge|office|openspace|pantry|storage|WC)_\d+"
)


def create_room_benchmark(
    description: str,
    card: ModelCard,
    list_records: Callable[[], Sequence[DatasetRecord]],
    request: DatasetRequest,
    is_preprocessed: bool = False,
) -> DatasetSpec:
    """Return a benchmark whose test split is an area or a list of rooms."""
    return DatasetSpec(
        description,
        card,
        create_room_splits(list_records, request.settings),
        conventions=Conventions(is_benchmark=True, is_preprocessed=is_preprocessed),
        is_benchmark=True,
        accepted_options=("test_area", "test_rooms"),
        has_room_split=True,
    )


def may_be_benchmark(directory: Path, request: DatasetRequest, class_names: Sequence[str]) -> bool:
    """Return False if the request or a names file in `directory` gives the data other classes than `class_names`."""
    names_path = find_names_file(directory)
    if not names_path:
        return request.allows_benchmark
    names = [re.sub(r"[\W\d_]", "", line.lower()) for line in read_class_names(names_path)]
    return request.allows_benchmark and names[: len(class_names)] == [name.replace("_", "") for name in class_names]


def _has_ceiling_above_floor(heights: np.ndarray, labels: np.ndarray) -> bool:
    ceiling_heights, floor_heights = (heights[labels == S3DIS.index(name)] for name in ("ceiling", "floor"))
    if not ceiling_heights.size or not floor_heights.size:
        return False
    return bool(MIN_CEILING_HEIGHT < np.median(ceiling_heights) - np.median(floor_heights) < MAX_CEILING_HEIGHT)


def _list_own_rooms(
    description: str, directory: Path, entries: Sequence[CloudEntry], stored_card: ModelCard | None = None
) -> Listing:
    return Listing(
        f"{description} in the layout of S3DIS",
        ("scenes",),
        entries,
        names_path=find_names_file(directory),
        has_areas=True,
        stored_card=stored_card,
    )


def open_s3dis_annotations(directory: Path, request: DatasetRequest) -> DatasetSpec | Listing | None:
    """Read Area_N/ROOM/Annotations/CLASS_N.txt, a file per object."""
    areas = [area for area in list_subdirectories(directory) if AREA_NAME.fullmatch(area.name)]
    if AREA_NAME.fullmatch(directory.name):
        areas = [directory]
    rooms = [room for area in areas for room in list_subdirectories(area)]
    if not any((room / "Annotations").is_dir() for room in rooms):
        return None
    files_by_name = {}
    for room in rooms:
        files = tuple(sorted((room / "Annotations").glob("[!.]*.txt"), key=lambda path: path.name))
        if not files:
            raise UserError(f"{room / 'Annotations'} is an empty room: it contains no .txt files")
        files_by_name[f"{room.parent.name}_{room.name}"] = files

    all_files = [path for files in files_by_name.values() for path in files]
    has_benchmark_names = all(_ROOM_NAME.fullmatch(room.name) for room in rooms) and all(
        _get_object_name(path).lower() in _OBJECT_NAMES for path in all_files
    )
    if has_benchmark_names and may_be_benchmark(directory, request, S3DIS) and _has_byte_colors(all_files):
        records = [
            DatasetRecord(name, partial(_read_benchmark_annotations, files), files, read_key="annotations")
            for name, files in files_by_name.items()
        ]
        return create_room_benchmark("S3DIS Annotations", CARD, lambda: records, request)
    entries = [
        CloudEntry(
            name,
            partial(_read_own_annotations, files),
            partial(lambda paths: list(map(read_table_summary, paths)), files),
            files,
            supplies_labels=True,
        )
        for name, files in files_by_name.items()
    ]
    return _list_own_rooms("annotated objects", directory, entries)


def _get_object_name(path: Path) -> str:
    return re.sub(r"_\d+$", "", path.stem)


def _has_byte_colors(paths: Sequence[Path]) -> bool:
    first_tables = [read_table(path).values for path in paths[:INSPECTED_ROOM_COUNT]]
    return any(values.shape[1] == 6 and tables.are_byte_colors(values[:, 3:]) for values in first_tables)


def _number_instances(point_counts: Sequence[int]) -> np.ndarray:
    return np.repeat(np.arange(len(point_counts), dtype=np.int32), point_counts)


def _read_benchmark_annotations(files: Sequence[Path]) -> Cloud:
    objects = [tables.read_benchmark_table(path, "x y z r g b") for path in files]
    names = [_get_object_name(path).lower() for path in files]
    classes = np.array([S3DIS.index(name if name in S3DIS else "clutter") for name in names], np.int32)
    instances = _number_instances([len(values) for values in objects])
    room = tables.create_room_cloud(files[0].parent, np.concatenate(objects), classes[instances])
    return room.replace(xyz=room.xyz - room.xyz.min(0), fields={**room.fields, "instance": instances})


def _read_own_annotations(files: Sequence[Path], hints: ColumnHints) -> Cloud:
    objects = [read_cloud(path, hints) for path in files]
    common_names = [name for name in objects[0].fields if all(name in cloud.fields for cloud in objects)]
    fields = {name: np.concatenate([cloud.fields[name] for cloud in objects]) for name in common_names}
    instances = _number_instances([len(cloud) for cloud in objects])
    directory = files[0].parent
    room = Cloud(str(directory), np.concatenate([cloud.xyz for cloud in objects]), fields | {"instance": instances})
    names = np.array([_get_object_name(path) for path in files], np.dtypes.StringDType())
    return attach_labels(room, names[instances], directory)


def open_s3dis_npy(directory: Path, request: DatasetRequest) -> DatasetSpec | Listing | None:
    """Read Area_N_ROOM.npy, with rows of x y z r g b label."""
    paths = sorted(directory.glob("Area_[0-9]*_*.npy"))
    if not paths:
        return None
    if may_be_benchmark(directory, request, S3DIS) and any(map(_is_benchmark_room, paths[:INSPECTED_ROOM_COUNT])):
        records = [
            DatasetRecord(path.stem, partial(tables.read_npy_room, path, len(S3DIS)), (path,), read_key="s3dis")
            for path in paths
        ]
        return create_room_benchmark("S3DIS .npy rooms", CARD, lambda: records, request)
    return _list_own_rooms(".npy rooms", directory, [create_file_entry(path.stem, path) for path in paths])


def _is_benchmark_room(path: Path) -> bool:
    table = tables.load_room_table(path)
    return tables.is_room_table(table, len(S3DIS)) and _has_ceiling_above_floor(table[:, 2], table[:, 6])


def open_s3dis_hdf5(directory: Path, request: DatasetRequest) -> DatasetSpec | Listing | None:
    """Read HDF5 files of blocks, with the room of each block in room_filelist.txt."""
    if not (directory / "room_filelist.txt").is_file():
        return None
    list_path = directory / "all_files.txt"
    # The reference's generator writes no list; its files are numbered.
    numbered_paths = sorted(directory.glob("*.h5"), key=lambda path: (len(path.name), path.name))
    paths = hdf5.read_file_list(list_path) if list_path.is_file() else numbered_paths
    if not paths:
        raise UserError(f"{directory} has room_filelist.txt, but no .h5 files")
    data, labels = hdf5.read_first_clouds(paths[0], "label") or (np.empty((0, 0, 0)), np.empty(0))

    # The reference's generator scales the colors and the room coordinates to the range 0 to 1.
    if data.shape[2] != len(SCENE_CHANNELS) or data[..., 3:].min() < 0 or data[..., 3:].max() > 1.001:
        reader = ArchiveReader()
        entries = [entry for path in paths for entry in reader.create_entries(require_archive(path), path.name, TRAIN)]
        return _list_own_rooms("HDF5 blocks", directory, _assign_rooms(directory, entries))

    def list_records(class_count: int | None) -> list[DatasetRecord]:
        return _assign_rooms(directory, [record for path in paths for record in _list_blocks(path, class_count)])

    is_indoors = labels.shape == data.shape[:2] and _has_ceiling_above_floor(data[..., 2], labels)
    if is_indoors and may_be_benchmark(directory, request, S3DIS):
        return create_room_benchmark("S3DIS HDF5 blocks", CARD, partial(list_records, len(S3DIS)), request, True)
    entries = [
        CloudEntry(
            record.name,
            partial(lambda read, hints: read(), record.read),
            list,
            record.files,
            row=record.row,
            group=record.group,
            supplies_labels=True,
        )
        for record in list_records(None)
    ]
    block_size = float(f"{np.ptp(data[..., :2], axis=1).max():.2g}")
    stored_card = CARD.replace(block_size=block_size, converts_up_axis=False, meters_per_unit=None, color_range=None)
    return _list_own_rooms("preprocessed HDF5 blocks", directory, entries, stored_card)


def _assign_rooms[Block: (CloudEntry, DatasetRecord)](directory: Path, blocks: Sequence[Block]) -> list[Block]:
    rooms = read_names(directory / "room_filelist.txt")
    if len(blocks) != len(rooms):
        raise UserError(
            f"{directory}: room_filelist.txt has {len(rooms)} lines, but the files have {len(blocks)} blocks"
        )
    return [dataclasses.replace(block, group=room) for block, room in zip(blocks, rooms, strict=True)]


def _list_blocks(path: Path, class_count: int | None) -> list[DatasetRecord]:
    """Unpack a file into the cache, so that a block is read without the rest of its compressed chunk."""

    def read_arrays() -> Arrays:
        data, labels = hdf5.read_hdf5_arrays(path, "label")
        if data.shape[2] != len(SCENE_CHANNELS) or labels.shape != data.shape[:2]:
            raise UserError(
                f"{path} must have 9 channels and a label per point, not the shapes {data.shape} and {labels.shape}"
            )
        if class_count:
            labels = validate_label_range(labels, range(class_count), path).astype(np.uint8)
        return {"data": data, "label": labels}

    load_arrays = cache_arrays((path,), ("blocks", class_count), read_arrays)

    def load_block(row: int) -> tuple[np.ndarray, np.ndarray | None]:
        arrays = load_arrays()
        return hdf5.get_stored_row(arrays["data"], arrays["label"], row)

    return [
        hdf5.create_stored_record(f"{path.name}[{row}]", path, row, partial(load_block, row), SCENE_CHANNELS, "z")
        for row in range(len(load_arrays()["data"]))
    ]
