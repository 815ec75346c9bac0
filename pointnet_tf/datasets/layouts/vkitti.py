"""vKITTI3D, and a user's scenes in its layout."""

import re
from functools import partial
from pathlib import Path

from pointnet_tf.benchmark_metadata import VKITTI
from pointnet_tf.datasets.class_names import find_names_file
from pointnet_tf.datasets.discovery import list_subdirectories
from pointnet_tf.datasets.layouts import s3dis, tables
from pointnet_tf.datasets.listing import DatasetRequest, Listing, create_file_entry
from pointnet_tf.datasets.spec import DatasetRecord, DatasetSpec

_CARD = s3dis.CARD.replace(class_names=VKITTI, block_size=3.0)
_FOLD_NAME = re.compile(r"(?:0|Area_)([1-6])")  # As in the download, and as its generator writes them.
_FRAME_NAME = re.compile(r"(\d{4}_)?\d+")
_BENCHMARK_FRAME_NAME = re.compile(r"((0001|0002|0006|0018|0020)_)?\d{5}")
_ABSENT_LABEL_COUNT = 1  # Label 13 is "don't care".


def open_vkitti(directory: Path, request: DatasetRequest) -> DatasetSpec | Listing | None:
    """Read FOLD/FRAME.npy, with rows of x y z r g b label."""
    subdirectories = list_subdirectories(directory)
    folds = {fold: match[1] for fold in subdirectories if (match := _FOLD_NAME.fullmatch(fold.name))}
    paths = [path for fold in folds for path in sorted(fold.glob("[!.]*.npy"))]
    if not paths or not all(_FRAME_NAME.fullmatch(path.stem) for path in paths):
        return None
    first_table = tables.load_room_table(paths[0])
    if request.settings.task not in (None, _CARD.task) or first_table.shape[1:] != (tables.ROOM_COLUMN_COUNT,):
        return None
    names = [f"Area_{folds[path.parent]}_{path.stem}" for path in paths]
    is_benchmark = (
        s3dis.may_be_benchmark(directory, request, VKITTI)
        and all(_BENCHMARK_FRAME_NAME.fullmatch(path.stem) for path in paths)
        and tables.is_room_table(first_table, len(VKITTI) + _ABSENT_LABEL_COUNT)
        and {VKITTI.index("road"), VKITTI.index("car")} <= set(first_table[:, 6].tolist())
    )
    if is_benchmark:
        read = partial(tables.read_npy_room, class_count=len(VKITTI), absent_label_count=_ABSENT_LABEL_COUNT)
        records = [
            DatasetRecord(name, partial(read, path), (path,), read_key="vkitti")
            for name, path in zip(names, paths, strict=True)
        ]
        return s3dis.create_room_benchmark("vKITTI3D", _CARD, lambda: records, request)
    # A user's classes or categories may be called 01 and 02 too.
    if request.tasks != (_CARD.task,) or len(folds) < len(subdirectories):
        return None
    entries = [create_file_entry(name, path) for name, path in zip(names, paths, strict=True)]
    return Listing(
        ".npy scenes in the layout of vKITTI3D",
        request.tasks,
        entries,
        names_path=find_names_file(directory),
        has_areas=True,
    )
