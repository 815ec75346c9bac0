"""The lines of numbers in the bodies of ASCII PLY, PCD, OFF, OBJ and STL files."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pointnet_tf.errors import UserError
from pointnet_tf.io.polygons import get_group_offsets

_CHUNK_LINE_COUNT = 50_000


class NumericLines(NamedTuple):
    """Lines of numbers whose lengths may differ.

    Attributes:
        values: All numbers in sequence, float64 [sum(lengths)].
        lengths: The number of values in each line, [L].
    """

    values: np.ndarray
    lengths: np.ndarray

    def get_starts(self) -> np.ndarray:
        """Return the index in `values` of each line's first number, [L]."""
        return np.cumsum(self.lengths) - self.lengths

    def get_leading_columns(self, column_count: int) -> np.ndarray:
        """Return the first `column_count` numbers of each line, [L, column_count]. No line may be shorter."""
        if (self.lengths == self.lengths[0]).all():
            return self.values.reshape(len(self.lengths), -1)[:, :column_count]
        return self.values[self.get_starts()[:, None] + np.arange(column_count)]

    def gather_lists(self, starts: np.ndarray, list_lengths: np.ndarray) -> np.ndarray:
        """Return the concatenation of the slices of `values` that have `starts` [L] and `list_lengths` [L]."""
        return self.values[np.repeat(starts, list_lengths) + get_group_offsets(list_lengths)]


def parse_numeric_lines(source: object, lines: Sequence[str], description: str) -> NumericLines:
    """Parse nonblank `lines` of numbers separated by white space. `description` is what one line is, for messages."""
    if not lines:
        return NumericLines(np.empty(0), np.empty(0, np.int64))
    with contextlib.suppress(ValueError):
        table = np.loadtxt(lines, ndmin=2, comments=None)
        if len(table) == len(lines):
            return NumericLines(table.ravel(), np.full(len(table), table.shape[1]))
    chunks = []
    lengths = []
    for start in range(0, len(lines), _CHUNK_LINE_COUNT):
        values: list[float] = []
        for number, line in enumerate(lines[start : start + _CHUNK_LINE_COUNT], start + 1):
            cells = line.split()
            lengths.append(len(cells))
            try:
                values += map(float, cells)
            except ValueError:
                raise UserError(
                    f"{source} is corrupt: {description} {number} is not a row of numbers: {line.strip()[:60]!r}"
                ) from None
        chunks.append(np.array(values))
    return NumericLines(np.concatenate(chunks), np.array(lengths))


def split_nonblank_lines(text: str) -> list[str]:
    """Return the lines of `text` that are not blank, with any line ending."""
    return [line for line in text.splitlines() if line.strip(" \t\x00\x1a")]


def convert_to_declared_type(
    values: np.ndarray, dtype: np.dtype, lines: Sequence[str], index: int | None
) -> np.ndarray:
    """Return parsed `values` [L] in the integer type that a header declares, if they fit. Floats keep every digit.

    Args:
        lines: The text of the values, from which 64-bit integers are parsed exactly.
        index: The position of the values in each of `lines`, or None if it varies.
    """
    if dtype.kind == "f" or not (np.floor(values) == values).all():
        return values
    if dtype.itemsize == 8 and index is not None:
        return np.loadtxt(lines, dtype, usecols=index, ndmin=1, comments=None)
    limits = np.iinfo(dtype)
    return values.astype(dtype) if ((limits.min <= values) & (values <= limits.max)).all() else values
