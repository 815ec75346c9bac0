"""The statistics of a headerless table from which the meaning of its columns is inferred."""

import re
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pydantic

from pointnet_tf.io.cloud import MAX_COORDINATE

MAX_SAMPLE_SIZE = 20_000
MIN_CORRELATION_SAMPLE_SIZE = 50
MIN_REPEAT_COUNT = 4  # The mean number of rows per distinct value of a label or an instance ID.
NORMAL_LENGTH_TOLERANCE = 0.02
_MALFORMED_NUMBER = re.compile(r"\W{0,2}\d[\d,' ]*([.,]\d|\s*[a-z]{1,2}$)")


class ColumnSummary(pydantic.BaseModel, frozen=True, defer_build=True):
    """The statistics of a sample of one column, without its missing values.

    Attributes:
        is_string: Whether the column contains strings, in which case the statistics are zero.
        resembles_numbers: Whether those strings start like numbers, as `12.5m` does.
        distinct_count: The number of distinct integers, or for a column with fractions, of values.
        has_repeats: Whether the typical value occurs several times.
        is_row_number: Whether the values are distinct integers that nearly fill their range.
        is_instance_id: Whether the values are consecutive integers, each of which implies the last column's value.
    """

    is_string: bool = False
    resembles_numbers: bool = False
    minimum: float = 0
    maximum: float = 0
    distinct_count: int = 0
    is_integer: bool = True
    has_repeats: bool = False
    is_row_number: bool = False
    is_instance_id: bool = False

    @classmethod
    def merge(cls, columns: Sequence[Self]) -> Self:
        """Return the summary of one column over several files. `distinct_count` is the largest of any one file."""
        if len(columns) == 1:
            return columns[0]
        numeric = [column for column in columns if column.distinct_count] or columns
        return cls(
            is_string=any(column.is_string for column in columns),
            resembles_numbers=any(column.resembles_numbers for column in columns),
            minimum=min(column.minimum for column in numeric),
            maximum=max(column.maximum for column in numeric),
            distinct_count=max(column.distinct_count for column in numeric),
            is_integer=all(column.is_integer for column in numeric),
            has_repeats=any(column.has_repeats for column in numeric),
            is_row_number=all(column.is_row_number for column in numeric),
            is_instance_id=all(column.is_instance_id for column in numeric),
        )


class TableSummary(pydantic.BaseModel, frozen=True, defer_build=True):
    """What is needed to name the columns of a headerless table. It is small, and can be cached as JSON.

    A triple is three adjacent columns, identified by the index of the first.

    Attributes:
        source: The table's name in messages.
        first_row: Its first row, for messages.
        row_count: Its number of rows.
        columns: The summary of each column.
        unit_triples: The triples that are unit vectors.
        binary_triples: The triples that are zero or unit vectors of zeros and ones: normals, or pure colors.
        triple_correlations: For each triple that could be a color, the lowest correlation of two of its columns.
        is_scanner_format: Whether the file is a scanner's .pts, in which intensity precedes color.
        has_index_column: Whether the first column is known to be a row index.
        has_label_field: Whether the file stores labels beside the table.
    """

    source: str
    first_row: str
    row_count: int
    columns: tuple[ColumnSummary, ...]
    unit_triples: tuple[int, ...]
    binary_triples: tuple[int, ...]
    triple_correlations: dict[int, float]
    is_scanner_format: bool = False
    has_index_column: bool = False
    has_label_field: bool = False


def summarize_columns(source: str, columns: Sequence[np.ndarray], **attributes: Any) -> TableSummary:
    """Return the summary of a table's `columns`, each [N]. `attributes` are further attributes of the summary."""
    row_count = len(columns[0])
    step = row_count // MAX_SAMPLE_SIZE + 1
    sample = np.empty((len(columns), len(columns[0][::step])))
    for index, values in enumerate(columns):
        sample[index] = values[::step] if values.dtype.kind in "fiub" else np.nan
    summaries = _summarize_numbers(sample, row_count)
    for index, values in enumerate(columns):
        if values.dtype.kind not in "fiub":
            resembles_numbers = any(map(_MALFORMED_NUMBER.match, values[:10]))
            summaries[index] = ColumnSummary(is_string=True, resembles_numbers=resembles_numbers)

    unit_triples: list[int] = []
    binary_triples: list[int] = []
    correlations = {}
    for start in range(3, len(columns) - 2):
        triple = sample[start : start + 3]
        triple_summaries = summaries[start : start + 3]
        if not all(column.distinct_count for column in triple_summaries):
            continue
        is_nonnegative = all(column.minimum >= 0 for column in triple_summaries)
        is_varying = [column.minimum < column.maximum for column in triple_summaries]
        if _are_unit_or_zero(triple):
            is_binary = is_nonnegative and all(column.is_integer for column in triple_summaries)
            is_constant_unit = not any(is_varying) and any(column.maximum for column in triple_summaries)
            (binary_triples if is_binary and not is_constant_unit else unit_triples).append(start)
        if len(columns) > 6 and is_nonnegative and all(is_varying):
            correlations[start] = _compute_min_correlation(triple)
    return TableSummary(
        source=source.encode(errors="backslashreplace").decode(),
        first_row=" ".join(_format_cell(values[0]) for values in columns[:20]),
        row_count=row_count,
        columns=summaries,
        unit_triples=unit_triples,
        binary_triples=binary_triples,
        triple_correlations=correlations,
        **attributes,
    )


def _format_cell(value: Any) -> str:
    return str(value)[:30].removesuffix(".0") or '""'


def _summarize_numbers(sample: np.ndarray, row_count: int) -> list[ColumnSummary]:
    """Summarize each column of `sample` [K, n], whose no-data values are replaced by NaN in place."""
    is_missing = ~(np.abs(sample) < MAX_COORDINATE)
    has_missing_values = is_missing.any()
    if has_missing_values:
        sample[is_missing] = np.nan
    minima = np.fmin.reduce(sample, 1).tolist()
    maxima = np.fmax.reduce(sample, 1).tolist()
    have_fractions = (np.floor(sample) < sample).any(1).tolist()
    summaries = []
    for index, values in enumerate(sample):
        values = values[~is_missing[index]] if has_missing_values else values
        if not len(values):
            summaries.append(ColumnSummary())
            continue
        minimum = minima[index]
        maximum = maxima[index]
        if have_fractions[index]:
            summaries.append(
                ColumnSummary(minimum=minimum, maximum=maximum, distinct_count=len(values), is_integer=False)
            )
            continue
        distinct_count = _count_distinct(values)
        span = maximum - minimum + 1
        has_repeats = len(values) >= MIN_REPEAT_COUNT * distinct_count
        is_instance_id = False
        if has_repeats and minimum <= 1 and span == distinct_count and minima[-1] < maxima[-1] < maximum:
            pairs = sample[index] + span * sample[-1]
            is_instance_id = _count_distinct(pairs[~np.isnan(pairs)]) <= distinct_count
        summary = ColumnSummary(
            minimum=minimum,
            maximum=maximum,
            distinct_count=distinct_count,
            has_repeats=has_repeats,
            is_row_number=distinct_count == len(values) > 8 and span < 2 * row_count,
            is_instance_id=is_instance_id,
        )
        summaries.append(summary)
    return summaries


def _count_distinct(values: np.ndarray) -> int:
    ordered = np.sort(values)
    return int(np.count_nonzero(ordered[1:] != ordered[:-1])) + 1


def _compute_min_correlation(triple: np.ndarray) -> float:
    triple = triple[:, ~np.isnan(triple).any(0)]
    if triple.shape[1] < MIN_CORRELATION_SAMPLE_SIZE or not np.ptp(triple, axis=1).all():
        return 0.0
    return float(np.corrcoef(triple).min())


def _are_unit_or_zero(triple: np.ndarray) -> bool:
    lengths = np.sqrt(np.einsum("ij,ij->j", triple, triple))
    is_unit_or_zero = (np.abs(lengths - 1) < NORMAL_LENGTH_TOLERANCE) | (lengths == 0)
    return bool(np.count_nonzero(is_unit_or_zero) > 0.99 * np.count_nonzero(~np.isnan(lengths)))
