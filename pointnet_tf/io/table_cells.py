"""The cells of a text table: separators, missing values and the notations of numbers."""

import csv
import re
from collections.abc import Iterable, Sequence

type Separator = str | None  # None means white space.

FILLER = ' \t,;|"\x1a'  # A line of only these characters is empty.
CONTROL_CHARACTER = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]")
COMMENT = re.compile(r"\s*(//|%|#(?!N/A|[A-Z/0]+[!?]|#*[,;\t]))")  # Not a spreadsheet's error, such as #REF!.
MISSING_VALUES = frozenset(["", "na", "n/a", "#n/a", "<na>", "null", "-nan(ind)", "nan(ind)", "1.#qnan"])

_GROUP_MARKS = " '\u2019\u202f"
_PLAIN_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?|[-+]?(nan|inf|infinity)", re.IGNORECASE)
# By decimal mark: a number with thousands separators.
_GROUPED_NUMBER = {
    ".": re.compile(rf"[-+]?[1-9]\d{{0,2}}([,{_GROUP_MARKS}]\d{{3}})+(\.\d*)?"),
    ",": re.compile(rf"[-+]?[1-9]\d{{0,2}}([.{_GROUP_MARKS}]\d{{3}})+(,\d*)?"),
}


def split_line(line: str, separator: Separator) -> list[str]:
    """Return the stripped and unquoted cells of `line`."""
    if '"' not in line:
        return [cell.strip() for cell in line.split(separator)]
    if separator is None:
        return [cell.strip('"') for cell in re.findall(r'"[^"]*"|\S+', line)]
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def remove_trailing_blanks(cells: list[str]) -> list[str]:
    """Return `cells` without the blank ones at the end, which spreadsheets add to make a table rectangular."""
    length = len(cells)
    while length and not cells[length - 1]:
        length -= 1
    return cells[:length]


def is_number(cell: str) -> bool:
    """Return whether `cell` is a number, with either decimal mark."""
    return bool(_PLAIN_NUMBER.fullmatch(cell)) or any(pattern.fullmatch(cell) for pattern in _GROUPED_NUMBER.values())


def is_missing(cell: str) -> bool:
    """Return whether `cell` is blank, or a marker of a missing value such as R's NA."""
    return cell.lower() in MISSING_VALUES


def choose_separator(lines: Sequence[str]) -> Separator:
    """Return the separator, of those in the first of `lines`, that splits them into the most numbers.

    White space is chosen only if no other separator yields the coordinates, because a string may contain spaces.
    """
    separators = [separator for separator in ",;\t|" if separator in lines[0]]
    if not separators:
        return None
    number_counts = {separator: _count_separated_numbers(lines, separator) for separator in separators}
    separator = max(separators, key=number_counts.__getitem__)
    cells = [cell for line in lines for cell in split_line(line, separator) if not is_number(cell)]
    has_spaced_numbers = any(" " in cell and all(map(is_number, cell.split())) for cell in cells)
    if number_counts[separator] > 2 * len(lines) and not has_spaced_numbers:
        return separator
    return separator if number_counts[separator] >= _count_separated_numbers(lines, None) else None


def _count_separated_numbers(lines: Sequence[str], separator: Separator) -> int:
    cells = [cell for line in lines for cell in split_line(line, separator)]
    # In `1,5 200,5`, the space is the separator and not a thousands separator.
    return count_numbers(cell for cell in cells if separator != "," or " " not in cell)


def list_decimal_marks(cell: str) -> list[str]:
    """Return the decimal marks, of the point and the comma, under which `cell` is a number."""
    is_plain = _PLAIN_NUMBER.fullmatch(cell)
    return [
        mark
        for mark, other_mark in (".,", ",.")
        if (is_plain and other_mark not in cell) or _GROUPED_NUMBER[mark].fullmatch(cell)
    ]


def parse_number(cell: str, decimal_mark: str) -> float:
    """Return the value of `cell`, which is NaN if it is missing, or raise `ValueError`."""
    try:
        if decimal_mark == ".":
            return float(cell)
        if "." not in cell:
            return float(cell.replace(",", "."))
    except ValueError:
        pass
    if is_missing(cell):
        return float("nan")
    if not _GROUPED_NUMBER[decimal_mark].fullmatch(cell):
        raise ValueError(cell)
    return float(re.sub(rf"[^-\d{decimal_mark}]", "", cell).replace(",", "."))


def count_numbers(cells: Iterable[str]) -> int:
    """Return how many of `cells` are numbers."""
    return sum(map(is_number, cells))
