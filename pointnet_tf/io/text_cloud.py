"""Clouds in text tables: XYZ, CSV, PTS and the like."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pointnet_tf.card import COLORS, NORMALS, XYZ
from pointnet_tf.errors import UserError
from pointnet_tf.io.cloud import Cloud
from pointnet_tf.io.columns import SKIP, ColumnHints
from pointnet_tf.io.fields import INTENSITY, LABEL_FIELD_NAMES, get_canonical_field_name
from pointnet_tf.io.table_cloud import UnnamedTable, create_table_cloud, get_explicit_names
from pointnet_tf.io.table_header import find_header, get_last_preamble_cells
from pointnet_tf.io.table_summary import TableSummary
from pointnet_tf.io.tables import Table

_MISSING_LABELS = ("NA", "#N/A", "<NA>", "nan", "NaN")  # Not `none`, which may be a class.


def read_clouds(path: Path, hints: ColumnHints) -> list[Cloud]:
    """Return the one cloud of a text table."""
    table = Table(path)
    header = None
    if hints.explicit:
        with contextlib.suppress(UserError):
            header = find_header(table)
        indices = _list_filled_columns(table, header)
        if len(hints.explicit) == table.layout.width:
            indices = list(range(table.layout.width))
        names = get_explicit_names(path, hints.explicit, len(indices))
    elif header := find_header(table):
        indices = _list_filled_columns(table, header)
        names = [header[index] or f"unnamed{index + 1}" for index in indices]
    else:
        indices = _list_filled_columns(table, None)
        names = list(_create_unnamed_table(table, indices).resolve_names(hints))

    numeric_indices = [index for index, name in zip(indices, names, strict=True) if _is_quantity(name, hints)]
    columns = table.read_columns(numeric_indices)
    for index, name in zip(indices, names, strict=True):
        if get_canonical_field_name(name) not in LABEL_FIELD_NAMES or columns[index].dtype.kind != "T":
            continue
        if index in table.string_columns:
            columns[index][np.isin(columns[index], _MISSING_LABELS)] = ""
        else:
            columns[index] = table.values[:, index]  # The labels 01 and 1 are one class.
    own_names = [header[index] for index in indices] if header else None
    starts_with_xyz = tuple(names[:3]) == XYZ and indices[2] == 2
    xyz = table.values[:, :3] if starts_with_xyz else None
    return [create_table_cloud(str(path), names, [columns[index] for index in indices], header=own_names, xyz=xyz)]


def read_table_summary(path: Path) -> TableSummary | None:
    """Return the summary of a headerless table, or None if it has a header."""
    table = Table(path)
    try:
        if find_header(table):
            return None
    except UserError:
        return None  # Reading the table reports its header, unless `--columns` overrides that.
    return _create_unnamed_table(table, _list_filled_columns(table, None)).summarize()


def _is_quantity(name: str, hints: ColumnHints) -> bool:
    """Return whether a column must be numbers. Any other is only copied to the output, and so keeps its text."""
    name = get_canonical_field_name(name)
    if name in XYZ + NORMALS + COLORS:
        return True
    if hints.channels is None:
        return name == INTENSITY or name.startswith("column")
    return name in hints.channels or (name != SKIP and any(other.startswith("channel") for other in hints.channels))


def _list_filled_columns(table: Table, header: Sequence[str] | None) -> list[int]:
    """Return the indices of the columns, without those that have neither a name nor any text."""
    return [
        index
        for index in range(table.layout.width)
        if index not in table.blank_columns
        or index in table.string_columns
        or (header and header[index])
        or not np.isnan(table.values[:, index]).all()
    ]


def _create_unnamed_table(table: Table, indices: Sequence[int]) -> UnnamedTable:
    # Without a header, a column with a typo cannot be told from strings, and omitting it would shift the others.
    for index, message in table.errors.items():
        if index not in table.blank_columns:
            raise UserError(message)
    strings = table.read_strings(sorted(table.string_columns))
    return UnnamedTable(
        str(table.path),
        [strings.get(index, table.values[:, index]) for index in indices],
        is_scanner_format=table.is_counted or table.path.suffix.lower() == ".pts",
        has_index_column=get_last_preamble_cells(table)[:2] == ["", "0"],  # As pandas writes an unnamed frame.
    )
