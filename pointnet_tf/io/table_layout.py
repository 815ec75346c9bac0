"""The layout of a text table: where its rows start, what separates its cells, and which columns are strings."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from pointnet_tf.errors import UserError
from pointnet_tf.io.table_cells import (
    COMMENT,
    CONTROL_CHARACTER,
    FILLER,
    Separator,
    choose_separator,
    count_numbers,
    is_missing,
    is_number,
    list_decimal_marks,
    remove_trailing_blanks,
    split_line,
)

MAX_PREAMBLE_LINE_COUNT = 1000
MAX_LINE_LENGTH = 100_000  # Of the lines that the layout is inferred from.
MAX_COLUMN_COUNT = 10_000
SAMPLE_ROW_COUNT = 12


@dataclasses.dataclass(frozen=True)
class TableLayout:
    """What the first lines of a table show.

    Attributes:
        start: The index of the line of the first row.
        preamble: The nonempty lines above it: titles, a header, a row count.
        separator: What separates the cells.
        width: The number of cells in a row.
        string_columns: The indices of the columns whose first cells are mostly not numbers.
    """

    start: int
    preamble: list[str]
    separator: Separator
    width: int
    string_columns: frozenset[int]


def infer_layout(path: Path, lines: Sequence[str], min_columns: int) -> TableLayout:
    """Return the layout of the table in `lines`, whose rows have at least `min_columns` numbers."""
    start = _find_first_numeric_row(path, lines, min_columns)
    sample = [
        _replace_control_characters(line) for _, line in itertools.islice(iterate_rows(lines, start), SAMPLE_ROW_COUNT)
    ]
    separator = choose_separator(sample)
    if separator == ",":
        _check_commas_unambiguous(path, sample)
    rows = [split_line(line, separator) for line in sample]
    width = len(rows[0])
    if width > MAX_COLUMN_COUNT:
        raise UserError(f"{path} has more than {MAX_COLUMN_COUNT} columns; transpose it, so that each row is a point")
    string_columns = frozenset(index for index in range(width) if _is_string_column(rows, index))

    start = _include_incomplete_rows(lines, start, separator, width, string_columns)
    preamble = [line for line in lines[:start] if line.strip(FILLER)]
    if lines[0].strip() in ("ply", "OFF") or any(line.startswith("FIELDS ") for line in preamble):
        raise UserError(f"{path} starts like a PLY, OFF or PCD file; give it that suffix")
    _check_preamble(path, lines, start, min_columns)
    return TableLayout(start, preamble, separator, width, string_columns)


def iterate_rows(lines: Sequence[str], start: int) -> Iterator[tuple[int, str]]:
    """Yield the index and text of each line from `start` on that is neither empty nor a comment."""
    for index in range(start, len(lines)):
        if lines[index].strip(FILLER) and not COMMENT.match(lines[index]):
            yield index, lines[index]


def infer_decimal_mark(path: Path, lines: Sequence[str], layout: TableLayout) -> str:
    """Return the table's one decimal mark, from the first number that is valid with only one of the two."""
    ambiguous_cell = None
    for index, line in iterate_rows(lines, layout.start):
        for column_index, cell in enumerate(split_line(line, layout.separator)):
            if column_index in layout.string_columns or not ("." in cell or "," in cell):
                continue
            marks = list_decimal_marks(cell)
            if len(marks) == 1:
                return marks[0]
            if marks and "," in cell:
                ambiguous_cell = ambiguous_cell or f"line {index + 1}: the comma in {cell!r}"
    if ambiguous_cell:
        raise UserError(
            f"{path}, {ambiguous_cell} could be a decimal comma or a thousands separator; save the table with decimal "
            "points and without thousands separators"
        )
    return "."


def _check_commas_unambiguous(path: Path, lines: Sequence[str]) -> None:
    """Reject rows such as `1,5, 2,5, 3,5`, whose commas are both separators and parts of numbers."""
    for line in lines:
        cells = line.strip().split(", ")
        if len(cells) >= 3 and all(map(is_number, cells)) and any("," in cell for cell in cells):
            raise UserError(
                f"{path}: in {line.strip()[:60]!r}, commas separate the columns and also occur within numbers; save "
                "the table with decimal points and without thousands separators"
            )


def _replace_control_characters(line: str) -> str:
    return CONTROL_CHARACTER.sub(" ", line[:MAX_LINE_LENGTH])


def _split_alone(line: str) -> list[str]:
    """Return the nonblank cells of a line whose separator is unknown."""
    line = _replace_control_characters(line)
    return [cell for cell in split_line(line, choose_separator([line])) if cell]


def _find_first_numeric_row(path: Path, lines: Sequence[str], min_columns: int) -> int:
    """Return the index of the first line that is mostly numbers, or else of the first one with enough of them."""
    head = lines[:MAX_PREAMBLE_LINE_COUNT]
    fallback_index = None
    for index, line in iterate_rows(head, 0):
        cells = _split_alone(line)
        number_count = count_numbers(cells)
        if number_count < min_columns or _is_pandas_header(lines, index):
            continue
        if 2 * number_count > len(cells):
            return index
        if fallback_index is None and any(separator in line for separator in ",;\t|"):
            fallback_index = index
    if fallback_index is not None:
        return fallback_index
    if not any(map(str.strip, head)):
        raise UserError(f"{path} is empty")
    raise UserError(f"{path} has no row of {'x, y and z' if min_columns == 3 else 'numbers'}")


def _is_pandas_header(lines: Sequence[str], index: int) -> bool:
    """Return whether a line is pandas's header for unnamed columns, 0,1,2, above a row with fractions."""
    cells = lines[index].strip().removeprefix(",").split(",")
    is_range = len(cells) > 2 and cells == [str(number) for number in range(len(cells))]
    return is_range and index + 1 < len(lines) and "." in lines[index + 1]


def _is_string_column(rows: Sequence[Sequence[str]], index: int) -> bool:
    cells = [row[index] for row in rows if index < len(row) and not is_missing(row[index])]
    return 2 * count_numbers(cells) < len(cells)


def _include_incomplete_rows(
    lines: Sequence[str], start: int, separator: Separator, width: int, string_columns: frozenset[int]
) -> int:
    """Move `start` up over rows that have too few numbers to be recognized alone, because values are missing."""
    for index, line in reversed(list(iterate_rows(lines[:start], 0))):
        cells = split_line(_replace_control_characters(line), separator)
        numeric_cells = [cell for column, cell in enumerate(cells) if column not in string_columns]
        if len(cells) != width or _is_pandas_header(lines, index):
            break
        if not all(is_number(cell) or is_missing(cell) for cell in numeric_cells):
            break
        # A spreadsheet pads a title or a row count with separators. A row with only its index has a header above.
        has_header = index > 0 and lines[index - 1].lstrip('"').startswith(separator or " ")
        if len(remove_trailing_blanks(cells)) == 1 and not has_header:
            break
        start = index
    return start


def _check_preamble(path: Path, lines: Sequence[str], start: int, min_columns: int) -> None:
    """Reject a corrupt first row, which would otherwise be skipped as a title."""
    for index, line in iterate_rows(lines[:start], 0):
        cells = _split_alone(line)
        if len(cells) > 1 and 2 * count_numbers(cells) > len(cells) and not _is_pandas_header(lines, index):
            raise UserError(
                f"{path}, line {index + 1}: expected {min_columns} or more numbers, found {line.strip()[:60]!r}"
            )
