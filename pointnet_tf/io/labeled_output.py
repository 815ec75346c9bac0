"""Labeled clouds in every output format, with the input's coordinates at full precision and its other fields."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from pointnet_tf.card import COLORS, XYZ
from pointnet_tf.errors import UserError
from pointnet_tf.io.atomic_write import CHUNK_ROW_COUNT, write_csv, write_npy
from pointnet_tf.io.cloud import Cloud
from pointnet_tf.io.fields import LABEL
from pointnet_tf.io.las_output import write_las
from pointnet_tf.io.output_columns import PointLabels, get_output_columns
from pointnet_tf.io.ply_output import write_ply
from pointnet_tf.io.sanitize import sanitize_filename
from pointnet_tf.io.tables import MAX_EXACT_INTEGER


def _write_labeled_ply(path: Path, cloud: Cloud, labels: PointLabels) -> None:
    added_columns = dict(zip(COLORS, labels.colors.T, strict=True)) | {LABEL: labels.values}
    comments = [f"label {value} {sanitize_filename(name)}" for value, name in labels.names.items()]
    write_ply(path, cloud, added_columns, comments)


def _write_labels_npy(path: Path, cloud: Cloud, labels: PointLabels) -> None:
    write_npy(path, labels.values)


def _write_labeled_csv(path: Path, cloud: Cloud, labels: PointLabels) -> None:
    added_columns = {LABEL: labels.values}
    if labels.has_names:
        added_columns["label_name"] = np.frompyfunc(lambda value: labels.names.get(value, ""), 1, 1)(labels.values)
    columns = get_output_columns(cloud, added_columns)

    def iterate_rows() -> Iterator[Sequence[object]]:
        yield list(columns)
        for start in range(0, len(cloud), CHUNK_ROW_COUNT):
            chunk = [
                _convert_to_cells(name, values[start : start + CHUNK_ROW_COUNT]) for name, values in columns.items()
            ]
            yield from zip(*chunk, strict=True)

    write_csv(path, iterate_rows())


def _convert_to_cells(name: str, values: np.ndarray) -> list[object]:
    """Integers that were parsed as floats are written as integers again, and a field's missing values as blanks."""
    if values.dtype.kind == "b":
        return values.astype(np.uint8).tolist()
    if values.dtype.kind != "f":
        return values.tolist()
    is_missing = np.isnan(values)
    present_values = np.where(is_missing, 0, values).astype(np.float64)
    are_integers = (np.abs(present_values) < MAX_EXACT_INTEGER).all() and (present_values % 1 == 0).all()
    cells = present_values.astype(np.int64).tolist() if are_integers else present_values.tolist()
    for index in np.flatnonzero(is_missing):
        cells[index] = "nan" if name in XYZ else ""
    return cells


_WRITERS: dict[str, Callable[[Path, Cloud, PointLabels], None]] = {
    ".ply": _write_labeled_ply,
    ".npy": _write_labels_npy,
    ".csv": _write_labeled_csv,
    ".las": write_las,
    ".laz": write_las,
}
LABELED_SUFFIXES = tuple(_WRITERS)


def write_labeled_cloud(path: Path, cloud: Cloud, point_labels: PointLabels) -> None:
    """Write `cloud` with `point_labels` in the format of the suffix of `path`. An NPY file has only the labels."""
    suffix = path.suffix.lower()
    if suffix not in _WRITERS:
        raise UserError(f"cannot write {path}: its suffix must be one of {' '.join(LABELED_SUFFIXES)}")
    _WRITERS[suffix](path, cloud, point_labels)
