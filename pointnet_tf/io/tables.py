"""Text tables of numbers, as programs and spreadsheets write them."""

import csv
import functools
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pointnet_tf.console import logger
from pointnet_tf.errors import UserError
from pointnet_tf.io.table_cells import (
    COMMENT,
    CONTROL_CHARACTER,
    FILLER,
    list_decimal_marks,
    parse_number,
    remove_trailing_blanks,
    split_line,
)
from pointnet_tf.io.table_layout import infer_decimal_mark, infer_layout
from pointnet_tf.io.text import read_text

STRING_DTYPE = np.dtypes.StringDType()
MAX_EXACT_INTEGER = 2**53  # float64 represents every integer below this.
HEAD_LENGTH = 2**20  # The number of characters that the layout is inferred from.
CHUNK_LINE_COUNT = 20_000  # An irregular line makes only its own chunk slow to parse.
_LEADING_ZERO = re.compile(r"0(?<![\w.]0)\d")


class Table:
    """The rows of a text file, separated by commas, semicolons, tabs, bars or spaces.

    Attributes:
        values: float64 [N, K], with NaN for a missing value and in the string columns.
        string_columns: The indices of the columns that are not all numbers.
        errors: For a column that starts with numbers, the message about its first other cell.
        layout: The separator, and the titles, header and row count above the rows.
        first_row: The text of the first row.
        is_counted: Whether the file declares its row count, as a scanner's .pts does.
    """

    def __init__(self, path: Path, min_columns: int = 3) -> None:
        self.path = path
        self._text = read_text(path).replace("\u2212", "-").replace("\u00a0", " ")
        self._is_large = len(self._text) > HEAD_LENGTH
        head = self._text[:HEAD_LENGTH].rsplit("\n", 1)[0].split("\n") if self._is_large else self._lines
        self.layout = infer_layout(path, head, min_columns)
        self.first_row = head[self.layout.start]
        self.string_columns = set(self.layout.string_columns)
        self.errors: dict[int, str] = {}
        counts = [int(text) for line in self.layout.preamble[-2:] if (text := line.strip(FILLER)).isdecimal()]
        self.is_counted = bool(counts)
        self._declared_row_count = counts[-1] if counts else 0

        self._body_offset = sum(len(line) + 1 for line in head[: self.layout.start])
        self._start = self.layout.start
        while self._start and self._is_missing_row(head[self._start - 1]):
            self._start -= 1
        self._decimal_mark = "."
        self.values = self._parse_body()
        if self.is_counted and self._declared_row_count != len(self.values):
            raise UserError(
                f"{path} declares {self._declared_row_count} points but contains {len(self.values)}; is it truncated?"
            )

    @functools.cached_property
    def _lines(self) -> list[str]:
        """Those that turn out not to be rows are blanked in place, so that an index remains a line number."""
        return self._text.split("\n")

    @functools.cached_property
    def blank_columns(self) -> set[int]:
        """The columns that are blank in the first row, as after a trailing separator."""
        cells = split_line(self.first_row, self.layout.separator)
        return {index for index, cell in enumerate(cells) if not cell} - self.string_columns

    def read_strings(self, column_indices: Sequence[int]) -> dict[int, np.ndarray]:
        """Return the text [N] of each of `column_indices`."""
        if not column_indices:
            return {}
        columns: dict[int, np.ndarray] = {index: np.empty(len(self.values), STRING_DTYPE) for index in column_indices}
        row_count = 0
        for start in range(self._start, len(self._lines), CHUNK_LINE_COUNT):
            lines = self._lines[start : start + CHUNK_LINE_COUNT]
            rows = [self._split_row(line) for line in lines if line.strip() or self._is_missing_row(line)]
            for index, strings in columns.items():
                strings[row_count : row_count + len(rows)] = [row[index] for row in rows]
            row_count += len(rows)
        return columns

    def read_columns(self, numeric_indices: Sequence[int] = ()) -> list[np.ndarray]:
        """Return every column [N] without loss: as strings if it has leading zeros, as 64-bit integers if it is large.

        Args:
            numeric_indices: The columns that are quantities, and so always float64.
        """
        for index in numeric_indices:
            if index in self.errors:
                raise UserError(self.errors[index])
        columns = list(self.values.T)
        other_indices = [index for index in range(len(columns)) if index not in numeric_indices]
        inexact_indices = [index for index in other_indices if self._may_be_inexact(columns[index])]
        for index, strings in self.read_strings([*self.string_columns, *inexact_indices]).items():
            columns[index] = strings if index in self.string_columns else _choose_exact_column(columns[index], strings)
        return columns

    def _may_be_inexact(self, values: np.ndarray) -> bool:
        if (np.floor(values) < values).any() or np.isnan(values).all():
            return False
        return bool((np.abs(values) >= MAX_EXACT_INTEGER).any()) or self._has_leading_zeros

    @functools.cached_property
    def _has_leading_zeros(self) -> bool:
        return bool(_LEADING_ZERO.search(self._text, self._body_offset))

    def _body_contains(self, characters: str) -> bool:
        return any(self._text.find(character, self._body_offset) >= 0 for character in characters)

    def _join_multiline_rows(self) -> None:
        """Move each row that has a line break inside quotes into its first line."""
        lines = self._lines
        assert self.layout.separator
        for index in range(self.layout.start, len(lines)):
            if lines[index].count('"') % 2 == 0 or COMMENT.match(lines[index]):
                continue
            following_lines = map(lines.__getitem__, range(index, len(lines)))
            reader = csv.reader(following_lines, delimiter=self.layout.separator, skipinitialspace=True, strict=True)
            try:
                next(reader)
            except csv.Error as error:
                raise UserError(f"{self.path}, line {index + 1}: a quotation mark is not closed") from error
            stop = index + reader.line_num
            lines[index:stop] = ["\n".join(lines[index:stop])] + [""] * (reader.line_num - 1)

    def _parse_body(self) -> np.ndarray:
        has_quotes = self._body_contains('"')
        has_comments = self._body_contains("#/%")
        has_commas_in_cells = has_quotes if self.layout.separator == "," else self._body_contains(",")
        if self._is_large and not (has_quotes or has_comments or has_commas_in_cells):
            # NumPy's own reader makes no string per line.
            values = self._parse_with_numpy(self.path.absolute(), skiprows=self._start, encoding="utf-8-sig")
            if values is not None:
                return values

        if has_quotes and self.layout.separator:
            self._join_multiline_rows()
        if has_comments:
            self._lines[:] = ["" if COMMENT.match(line) else line for line in self._lines]
        if has_commas_in_cells:
            self._decimal_mark = infer_decimal_mark(self.path, self._lines, self.layout)
        chunks = []
        for start in range(self._start, len(self._lines), CHUNK_LINE_COUNT):
            chunk = self._parse_regular_chunk(self._lines[start : start + CHUNK_LINE_COUNT])
            chunks.append(self._parse_irregular_chunk(start) if chunk is None else chunk)
        return np.concatenate(chunks)

    def _parse_regular_chunk(self, lines: list[str]) -> np.ndarray | None:
        """Parse `lines` with NumPy, or return None if any of them needs more than that."""
        if self._decimal_mark == ",":
            if self.layout.separator == ",":
                return None
            # A point is then a thousands separator, which NumPy must not take for a decimal point.
            lines = [line.replace(".", "?").replace(",", ".") for line in lines]
        values = self._parse_with_numpy(lines, quotechar='"')
        # An unmatched quotation mark would merge rows.
        return values if values is not None and len(values) == len(lines) - lines.count("") else None

    def _parse_with_numpy(self, source: Path | list[str], **options: Any) -> np.ndarray | None:
        # `len` is the cheapest converter that accepts any text, and it shows whether a blank column stays blank.
        converters: dict[Any, Any] = dict.fromkeys(self.string_columns | self.blank_columns, len)
        try:
            with warnings.catch_warnings(action="ignore"):  # About a chunk without rows.
                values = np.loadtxt(
                    source, delimiter=self.layout.separator, comments=None, ndmin=2, converters=converters, **options
                )
        except ValueError:
            return None
        if values.shape[1] != self.layout.width or values[:, list(self.blank_columns - self.string_columns)].any():
            return None
        values[:, list(converters)] = np.nan
        return values

    def _parse_irregular_chunk(self, start: int) -> np.ndarray:
        """Parse one chunk of lines cell by cell, naming the line of any error."""
        rows = []
        for index in range(start, min(start + CHUNK_LINE_COUNT, len(self._lines))):
            line = self._normalize_line(index)
            self._lines[index] = line
            if not line:
                continue
            cells = self._split_row(line)
            if len(cells) != self.layout.width:
                raise UserError(
                    f"{self.path}, line {index + 1}: expected {self._min_width} values, found "
                    f"{len(remove_trailing_blanks(cells))} in {line.strip()[:60]!r}"
                )
            rows.append([self._parse_cell(cell, index, column_index) for column_index, cell in enumerate(cells)])
        return np.array(rows).reshape(-1, self.layout.width)

    def _is_missing_row(self, line: str) -> bool:
        return line == (self.layout.separator or " ") * (self.layout.width - 1) and self._has_missing_rows

    @functools.cached_property
    def _has_missing_rows(self) -> bool:
        """Whether rows of only separators are points without values, as pandas writes NaN.

        If they occur only after the last point, they are a spreadsheet's unused rows.
        """
        if not self.layout.separator:
            return False
        lines = self._text.rstrip(FILLER + "\n").split("\n")
        return self.layout.separator * (self.layout.width - 1) in lines[max(self.layout.start - 1, 0) :]

    def _normalize_line(self, index: int) -> str:
        """Return the line without control characters, or an empty string if it is not a row."""
        line = self._lines[index]
        if self._is_missing_row(line):
            return line
        content = line.strip(FILLER)
        if not content.strip() or (line in self.layout.preamble[-2:] and not content.isdecimal()):
            return ""  # Concatenated files repeat their header.
        if self.is_counted and content.isdecimal():
            self._declared_row_count += int(content)  # A .pts file has a count above each of its scans.
            return ""
        if CONTROL_CHARACTER.search(line):
            # S3DIS has one in place of a space, and another inside a number.
            spaced_line = CONTROL_CHARACTER.sub(" ", line)
            is_separator = len(self._split_row(spaced_line)) == self.layout.width
            line = spaced_line if is_separator else CONTROL_CHARACTER.sub("", line)
            logger.warning(f"{self.path}, line {index + 1}: removed a control character from {line.strip()[:80]!r}")
        return line

    @functools.cached_property
    def _min_width(self) -> int:
        """The width of a row without its optional trailing separators."""
        return len(remove_trailing_blanks(split_line(self.first_row, self.layout.separator)))

    def _split_row(self, line: str) -> list[str]:
        width = self.layout.width
        cells = split_line(line, self.layout.separator)
        if len(cells) == width:
            return cells
        if self.layout.separator == "\t" and len(spaced_cells := split_line(line, None)) == width:
            return spaced_cells
        cells = remove_trailing_blanks(cells)
        return cells + [""] * (width - len(cells)) if len(cells) >= self._min_width else cells

    def _parse_cell(self, cell: str, line_index: int, column_index: int) -> float:
        if column_index in self.string_columns:
            return np.nan
        try:
            return parse_number(cell, self._decimal_mark)
        except ValueError:
            problem = "has another decimal mark than the rows above" if list_decimal_marks(cell) else "is not a number"
            self.errors[column_index] = f"{self.path}, line {line_index + 1}: {cell[:40]!r} {problem}"
            self.string_columns.add(column_index)
            return np.nan


def _choose_exact_column(values: np.ndarray, strings: np.ndarray) -> np.ndarray:
    """Return the representation of a column of integers that keeps its text: `values`, `strings` or 64-bit integers."""
    is_digits = np.strings.isdecimal(strings)
    if (is_digits & np.strings.startswith(strings, "0") & (np.strings.str_len(strings) > 1)).any():
        return strings
    is_large = np.abs(values) >= MAX_EXACT_INTEGER
    if not (is_large & np.strings.isdecimal(np.strings.lstrip(strings, "+-"))).any():
        return values
    for dtype in (np.int64, np.uint64):
        try:
            return strings.astype(dtype)
        except OverflowError, ValueError:
            continue
    return strings


def read_table(path: Path, min_columns: int = 3) -> Table:
    """Read a table in which each row has at least `min_columns` numbers, and no column mixes numbers with strings."""
    table = Table(path, min_columns)
    for message in table.errors.values():
        raise UserError(message)
    return table
