"""The header of a text table."""

import re
from collections.abc import Sequence

import numpy as np

from pointnet_tf.card import XYZ
from pointnet_tf.errors import UserError
from pointnet_tf.io.fields import get_canonical_field_name
from pointnet_tf.io.table_cells import remove_trailing_blanks, split_line
from pointnet_tf.io.tables import Table

_UNIT = re.compile(r" *(\([^()]*\)|\[[^\[\]]*\])")
_HEADER_KEYWORDS = frozenset(["id", "index", "intensity", "label", "red"])  # They are not words of a title.
# Each pattern ends where a name has the first of the three marks: X1, Y1, Z1, or Points:0, Points:1, Points:2.
_AXIS_PATTERNS = (
    (re.compile(r"(?:^|_)(?=x(\d*$|_))"), "xyz"),
    (re.compile(r"^(?:points?|pos|position|coords?|xyz)_?(?=0$)"), "012"),
)


def find_header(table: Table) -> list[str] | None:
    """Return the name of each column, or None if the lines above the rows are only titles.

    Raises:
        UserError: There is a header, but it does not fit the rows or does not name x, y and z.
    """
    remedy = "correct the header, or pass --columns with one name per column"
    for line in reversed(table.layout.preamble):
        line = _UNIT.sub("", line).lstrip("#/% ")
        for separator in (table.layout.separator, "\t", ",", None):
            names = _align_names(_rename_axes(split_line(line, separator)), table)
            missing_axes = set(XYZ) - set(map(get_canonical_field_name, names or ()))
            if names and not missing_axes:
                _check_distinct(table, names, remedy)
                return names
            if len(missing_axes) == 1:
                raise UserError(f"{table.path} has no column {missing_axes.pop()} in {line.strip()[:80]!r}; {remedy}")
        names = remove_trailing_blanks(split_line(line, table.layout.separator))
        canonical_names = [get_canonical_field_name(name) for name in names]
        if set(XYZ) <= set(canonical_names) and (canonical_names[0] == "x" or table.layout.separator):
            raise UserError(
                f"{table.path}: the header names {len(names)} columns, but the rows have {table.layout.width}; {remedy}"
            )

    names = get_last_preamble_cells(table)
    is_header = table.layout.separator or _HEADER_KEYWORDS & set(map(get_canonical_field_name, names))
    word_count = sum(bool(name) and not name.isdecimal() for name in names)
    if len(names) == table.layout.width and word_count > 3 and is_header:
        raise UserError(f"{table.path}: the header {table.layout.preamble[-1][:80]!r} has no x, y and z; {remedy}")
    return None


def get_last_preamble_cells(table: Table) -> list[str]:
    """Return the cells of the line above the rows, if there is one."""
    preamble = table.layout.preamble
    return split_line(preamble[-1], table.layout.separator) if preamble else []


def _rename_axes(names: list[str]) -> list[str]:
    """If no column is called x, rename the only triple such as X1, Y1, Z1 to x, y, z."""
    keys = [get_canonical_field_name(name) for name in names]
    if "x" in keys:
        return names
    for pattern, marks in _AXIS_PATTERNS:
        matches = [match for key in keys if (match := pattern.search(key))]
        triples = [
            [match.string[: match.end()] + mark + match.string[match.end() + 1 :] for mark in marks]
            for match in matches
        ]
        complete_triples = [triple for triple in triples if set(triple) <= set(keys)]
        if len(complete_triples) == 1:
            axes = dict(zip(complete_triples[0], XYZ, strict=True))
            return [axes.get(key, name) for key, name in zip(keys, names, strict=True)]
    return names


def _align_names(names: list[str], table: Table) -> list[str] | None:
    """Return one name per column, or None if `names` do not fit the rows."""
    width = table.layout.width
    if len(remove_trailing_blanks(names)) <= width <= len(names):
        return names[:width]
    if len(names) == width - 1 and table.first_row.startswith('"') and table.layout.preamble[-1].startswith('"'):
        return ["", *names]  # R writes no name above the row names.
    # Tabs that align the columns, and separators at the end of a row, produce columns without values.
    is_filled = ~np.isnan(table.values).all(0)
    is_filled[list(table.string_columns)] = True
    nonblank_names = [name for name in names if name]
    if len(nonblank_names) != is_filled.sum():
        return None
    remaining_names = iter(nonblank_names)
    return [next(remaining_names) if has_values else "" for has_values in is_filled]


def _check_distinct(table: Table, names: Sequence[str], remedy: str) -> None:
    lowercase_names = [name.lower() for name in names if name]
    if len(set(lowercase_names)) < len(lowercase_names):
        raise UserError(f"{table.path} names a column twice in {', '.join(names)[:200]}; {remedy}")
