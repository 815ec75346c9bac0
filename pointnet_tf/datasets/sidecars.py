"""Reads sidecar label files."""

import dataclasses
from pathlib import Path

import numpy as np

from pointnet_tf.datasets.labels import attach_labels, parse_integer
from pointnet_tf.datasets.listing import CloudEntry
from pointnet_tf.errors import UserError
from pointnet_tf.io.arrays import load_npy
from pointnet_tf.io.cloud import Cloud
from pointnet_tf.io.columns import ColumnHints
from pointnet_tf.io.fields import LABEL_FIELD_NAMES, get_canonical_field_name
from pointnet_tf.io.read import read_cloud, wrap_read_errors
from pointnet_tf.io.tables import read_table
from pointnet_tf.io.text import read_text

_TEXT_SUFFIXES = (".seg", ".label", ".labels", ".txt", ".csv", ".tsv", ".asc", ".xyz", ".pts")


def add_sidecar(entry: CloudEntry, path: Path, label_field: str | None = None) -> CloudEntry:
    """Return `entry` with the point labels of the sidecar file at `path`, in `label_field` if it has fields."""

    def read(hints: ColumnHints) -> Cloud:
        cloud = entry.read(hints)
        with wrap_read_errors(path):
            return attach_labels(cloud, _read_sidecar(path, entry.files[0], len(cloud), label_field), path)

    return dataclasses.replace(entry, read=read, files=(*entry.files, path), supplies_labels=True)


def _read_sidecar(path: Path, cloud_path: Path, point_count: int, label_field: str | None) -> np.ndarray:
    suffix = path.suffix.lower()
    if suffix == ".npy":
        return np.array(load_npy(path)).ravel()
    if suffix == ".label" and cloud_path.suffix.lower() == ".bin":
        return np.fromfile(path, "<u4") & 0xFFFF  # SemanticKITTI has the instance in the upper half.
    if suffix in _TEXT_SUFFIXES:
        return _read_label_lines(path, point_count)
    fields = read_cloud(path).fields
    candidates = [get_canonical_field_name(label_field)] if label_field else LABEL_FIELD_NAMES
    for name in candidates:
        if name in fields:
            return fields[name]
    raise UserError(f"{path} has no labels for {cloud_path}: it has no field named {' or '.join(candidates[:3])}")


def _read_label_lines(path: Path, point_count: int) -> np.ndarray:
    """Return a label per line, or the last column of a table. A blank line is a missing label if the count agrees."""
    lines = read_text(path).removesuffix("\n").split("\n")
    if len(lines) != point_count:
        lines = [line for line in lines if line.strip() and not line.startswith("#")]
    try:
        return np.array(lines, np.float64)
    except ValueError:
        cells = [line.strip(',;"\t ') for line in lines]

    last_words = cells[-1].replace(",", " ").replace(";", " ").split()
    if len(last_words) > 1 and all(map(_is_number, last_words)):
        return read_table(path, min_columns=1).values[:, -1]
    header = cells[: max(len(cells) - point_count, 0)]
    if header and parse_integer(cells[-1]) is not None and not any(map(_is_number, header)):
        cells = cells[len(header) :]
    elif len(header) == 1 and header[0].lower() in LABEL_FIELD_NAMES:
        cells = cells[1:]
    elif parse_integer(cells[-1]) is not None and cells[0].lower() in LABEL_FIELD_NAMES:
        cells = cells[1:]  # The header hid that one label is missing.
    return np.array(cells, np.dtypes.StringDType())


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True
