"""The labels in a user's files: integers or strings, some of which mark absence."""

import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from pointnet_tf.errors import UserError
from pointnet_tf.io.cloud import Cloud
from pointnet_tf.io.fields import LABEL

MAX_CLASS_COUNT = 2000
_UNSIGNED_MINUS_ONE = 2**32 - 1  # PCL's labels are uint32.
_MISSING_TEXTS = {"", "nan", "NaN", "NAN", "NA", "N/A", "n/a", "#N/A", "<NA>", "null", "NULL"}
_INVISIBLE_CHARACTERS = dict.fromkeys([0xAD, 0x200B, 0x200E, 0x200F, 0x2060, 0xFEFF])
_INTEGER = re.compile(r"([-+]?[0-9]+)(\.0*)?")

type Label = int | str


def normalize_name(name: str) -> str:
    """Return the one spelling of names that look identical, or raise `UserError` if `name` is not valid Unicode."""
    if escape_name(name) != name:
        raise UserError(f"the name {escape_name(name)} is not valid UTF-8, so it cannot name a class; rename it")
    return " ".join(unicodedata.normalize("NFC", name.translate(_INVISIBLE_CHARACTERS)).split())


def escape_name(name: str) -> str:
    """Return a file name with escape sequences for the bytes that are not valid UTF-8."""
    return name.encode(errors="backslashreplace").decode()


def fold_name(label: Label) -> str:
    """Return the form in which names are compared when their case does not matter."""
    return normalize_name(str(label)).casefold()


def parse_integer(label: Label) -> int | None:
    """Return the integer that `label` is or spells, if any."""
    if isinstance(label, int):
        return label
    match = _INTEGER.fullmatch(label)
    return int(match[1]) if match else None


def parse_label(value: float | str, source: object) -> Label | None:
    """Return a stored `value` as a label, or None if it is NaN or blank. `source` is for the error message."""
    if value == _UNSIGNED_MINUS_ONE:
        return -1
    if isinstance(value, str):
        text = normalize_name(value)
        integer = parse_integer(text)
        if integer is not None:
            return integer
        return None if text in _MISSING_TEXTS else text
    if not np.isfinite(value):
        return None
    if value % 1:
        raise UserError(f"{source}: labels must be integers or names, not {value:g}; check --label_field or --columns")
    return int(value)


def is_absent(label: Label | None) -> bool:
    """Return whether `label` marks a point without a label: None, or a negative number such as -1 or -100."""
    return label is None or (isinstance(label, int) and label < 0)


def parse_cloud_labels(values: Iterable[float | str], source: object) -> list[Label | None]:
    """Return a label per cloud, or None where it marks absence. -1 beside only +1 is a class, not a mark."""
    labels = [parse_label(value, source) for value in values]
    if set(labels) == {-1, 1}:
        return labels
    return [None if is_absent(label) else label for label in labels]


def decode_strings(values: np.ndarray, source: object) -> np.ndarray:
    """Return `values` with any byte strings decoded as UTF-8, and any Python objects as numbers or strings."""
    if values.dtype.kind == "O":
        values = np.array(values.tolist())
    if values.dtype.kind == "O":  # None or NaN among the labels.
        values = np.where(np.equal(values, np.array(None)), "", values).astype(str)
    try:
        return np.strings.decode(values, "utf-8") if values.dtype.kind == "S" else values
    except UnicodeDecodeError:
        raise UserError(f"{source}: the labels are not valid UTF-8; encode them as UTF-8") from None


def sort_labels(labels: Iterable[Label]) -> list[Label]:
    """Return the distinct `labels`: integers in ascending order, then strings."""
    return sorted(set(labels), key=lambda label: (isinstance(label, str), label))


def encode_labels(values: np.ndarray, source: object) -> tuple[list[Label | None], np.ndarray]:
    """Return the labels that occur in `values` [N], and each value's index among them, int16 [N]."""
    if values.dtype.kind in "iu" and values.min() >= 0 and values.max() < 1 << 16:  # Several times faster than sorting.
        unique_values = np.flatnonzero(np.bincount(values.astype(np.intp)))
        code_table = np.zeros(unique_values[-1] + 1, np.int16)
        code_table[unique_values] = np.arange(len(unique_values))
        codes = code_table[values]
    else:
        unique_values, codes = np.unique(values, return_inverse=True)
    if len(unique_values) > MAX_CLASS_COUNT:
        raise UserError(
            f"{source} has {len(unique_values)} different labels, over the limit of {MAX_CLASS_COUNT}; "
            "check --label_field or --columns"
        )
    return [parse_label(value, source) for value in unique_values.tolist()], codes.astype(np.int16, copy=False)


def attach_labels(cloud: Cloud, labels: np.ndarray, source: str | Path) -> Cloud:
    """Return `cloud` with `labels` [N], read from `source`, as its field `label`."""
    if labels.shape != (len(cloud),):
        raise UserError(f"{source} has {labels.size} labels, but {cloud.source} has {len(cloud)} points")
    return cloud.replace(fields={**cloud.fields, LABEL: labels})


def validate_label_range(labels: np.ndarray, valid_labels: range, source: str | Path) -> np.ndarray:
    """Return `labels` as int32, or raise `UserError` with the first row that has one outside `valid_labels`."""
    is_valid = (labels >= valid_labels.start) & (labels < valid_labels.stop)
    if labels.dtype.kind == "f":
        is_valid &= labels == np.floor(labels)
    if not is_valid.all():
        index = np.unravel_index(is_valid.argmin(), labels.shape)
        raise UserError(
            f"{source}, row {index[0] + 1}: the label {labels[index]:g} is out of range "
            f"({valid_labels[0]} to {valid_labels[-1]})"
        )
    return labels.astype(np.int32)
