"""SemanticKITTI's layout: sequences/NN/velodyne/SCAN.bin, with labels in sequences/NN/labels/SCAN.label."""

import dataclasses
from collections.abc import Collection
from functools import partial
from pathlib import Path

from pointnet_tf.console import logger
from pointnet_tf.datasets.class_names import find_names_file
from pointnet_tf.datasets.discovery import list_subdirectories
from pointnet_tf.datasets.labels import Label
from pointnet_tf.datasets.listing import DatasetRequest, Listing, create_file_entry
from pointnet_tf.datasets.sidecars import add_sidecar
from pointnet_tf.datasets.spec import TRAIN, VALIDATION
from pointnet_tf.errors import UserError, format_names
from pointnet_tf.io.cloud import Cloud
from pointnet_tf.io.columns import ColumnHints
from pointnet_tf.io.kitti import KITTI_COLUMNS
from pointnet_tf.io.read import read_cloud

VALIDATION_SEQUENCE = "08"
_ROAD_LABEL = 40
# The benchmark's 19 classes, and the labels of each. Those from 252 are the moving variants.
_CLASS_LABELS = {
    "car": (10, 252),
    "bicycle": (11,),
    "motorcycle": (15,),
    "truck": (18, 258),
    "other-vehicle": (13, 16, 20, 256, 257, 259),
    "person": (30, 254),
    "bicyclist": (31, 253),
    "motorcyclist": (32, 255),
    "road": (40, 60),
    "parking": (44,),
    "sidewalk": (48,),
    "other-ground": (49,),
    "building": (50,),
    "fence": (51,),
    "vegetation": (70,),
    "trunk": (71,),
    "terrain": (72,),
    "pole": (80,),
    "traffic-sign": (81,),
    None: (0, 1, 52, 99),  # Unlabeled, outlier, other structure and other object.
}
_LABEL_NAMES = {label: name for name, labels in _CLASS_LABELS.items() for label in labels}


def _name_labels(labels: Collection[Label]) -> dict[int, str | None]:
    """Return the benchmark's names if `labels` are its own, and none for a user's."""
    return _LABEL_NAMES if _ROAD_LABEL in labels and _LABEL_NAMES.keys() >= set(labels) else {}


def _read_scan(path: Path, hints: ColumnHints) -> Cloud:
    return read_cloud(path, dataclasses.replace(hints, explicit=hints.explicit or KITTI_COLUMNS))


def open_semantic_kitti(directory: Path, request: DatasetRequest) -> Listing | None:
    """List the labeled sequences. Consecutive scans overlap, so a sequence stays on one side if there are several."""
    roots = [root for name in ("sequences", "dataset/sequences", ".") if (root := directory / name).is_dir()]
    sequences = [
        path for path in list_subdirectories(roots[0]) if path.name.isdecimal() and (path / "velodyne").is_dir()
    ]
    labeled_sequences = [sequence for sequence in sequences if (sequence / "labels").is_dir()]
    if not labeled_sequences or request.settings.label_field:
        return None
    if unlabeled_names := [sequence.name for sequence in sequences if sequence not in labeled_sequences]:
        logger.info(f"Skipping the sequences without labels: {format_names(unlabeled_names)}")

    entries = []
    for sequence in labeled_sequences:
        has_others = len(labeled_sequences) > 1
        split = VALIDATION if has_others and sequence.name == VALIDATION_SEQUENCE else TRAIN
        for path in sorted((sequence / "velodyne").glob("[!.]*.bin")):
            name = path.relative_to(directory).as_posix()
            entry = create_file_entry(name, path, split=split, group=sequence.name if has_others else "")
            entry = dataclasses.replace(entry, read=partial(_read_scan, path))
            entries.append(add_sidecar(entry, sequence / "labels" / f"{path.stem}.label"))
    if not entries:
        raise UserError(f"{labeled_sequences[0] / 'velodyne'} contains no .bin scans")
    return Listing(
        "scans in the layout of SemanticKITTI",
        ("scenes",),
        entries,
        names_path=find_names_file(directory),
        name_labels=_name_labels,
    )
