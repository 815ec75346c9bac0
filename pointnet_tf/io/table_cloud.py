"""From a table with or without a header, in any format, to a cloud."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pointnet_tf.card import COLORS, NORMALS, XYZ
from pointnet_tf.errors import UserError
from pointnet_tf.io.cloud import Cloud, create_cloud
from pointnet_tf.io.columns import SKIP, ColumnHints, infer_columns
from pointnet_tf.io.fields import LABEL, LABEL_FIELD_NAMES, get_canonical_field_name
from pointnet_tf.io.table_summary import TableSummary, summarize_columns

SKIPPED_PREFIX = "skipped_"
_CHECKED_ROW_COUNT = 256


@dataclasses.dataclass(frozen=True)
class UnnamedTable:
    """A table without a header.

    Attributes:
        source: Its name in messages.
        columns: Each column [N].
        fields: Named fields [N] that the file stores beside the table.
        is_scanner_format: As in `TableSummary`.
        has_index_column: As in `TableSummary`.
    """

    source: str
    columns: Sequence[np.ndarray]
    fields: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    is_scanner_format: bool = False
    has_index_column: bool = False

    def summarize(self) -> TableSummary:
        """Return the statistics from which the columns are inferred."""
        return summarize_columns(
            self.source,
            self.columns,
            is_scanner_format=self.is_scanner_format,
            has_index_column=self.has_index_column,
            has_label_field=any(name in self.fields for name in LABEL_FIELD_NAMES),
        )

    def resolve_names(self, hints: ColumnHints) -> Sequence[str]:
        """Return the name of each column: from `--columns`, else from the training data, else from the values."""
        width = len(self.columns)
        is_coordinates_only = width == 3 and all(values.dtype.kind in "fiu" for values in self.columns)
        if hints.explicit and not (is_coordinates_only and self.fields and len(hints.explicit) != 3):
            return get_explicit_names(self.source, hints.explicit, width)
        for names in list_trained_variants(hints.trained):
            if len(names) == width and are_names_plausible(names, self.columns):
                return names
        if is_coordinates_only:
            return XYZ
        names = infer_columns([self.summarize()], needs_label=False, channels=hints.channels)
        # A dataset's narrower tables end in their label too.
        if hints.trained and hints.trained[-1] == LABEL and names[-1] == SKIP:
            labeled_names = (*names[:-1], LABEL)
            if are_names_plausible(labeled_names, self.columns):
                return labeled_names
        return names


def get_explicit_names(source: object, names: Sequence[str], width: int) -> list[str]:
    """Return the canonical form of the `names` of `--columns`, after checking them against a table's `width`."""
    canonical_names = [get_canonical_field_name(name) or SKIP for name in names]
    used_names = [name for name in canonical_names if name != SKIP]
    if not set(XYZ) <= set(used_names) or len(set(used_names)) < len(used_names):
        raise UserError(f"--columns must name x, y and z, and repeat no name but {SKIP}, not {','.join(names)}")
    if len(names) != width:
        raise UserError(
            f"{source} has {width} columns, but --columns names {len(names)}; give one name per column, and {SKIP} for "
            "those that are not used"
        )
    return canonical_names


def list_trained_variants(trained: Sequence[str] | None) -> list[tuple[str, ...]]:
    """Return the training data's columns, then those of a table without its label and its skipped columns."""
    if not trained:
        return []
    names = tuple(get_canonical_field_name(name) or SKIP for name in trained)
    unlabeled = tuple(name for name in names if name not in LABEL_FIELD_NAMES)
    last_used_index = max(index for index, name in enumerate(unlabeled) if name != SKIP)
    return [names, unlabeled, unlabeled[: last_used_index + 1], tuple(name for name in unlabeled if name != SKIP)]


def are_names_plausible(names: Sequence[str], columns: Sequence[np.ndarray]) -> bool:
    """Return False if the values contradict `names`, as in a table that has the training data's width by chance."""
    sample = {
        name: values[:: len(values) // _CHECKED_ROW_COUNT + 1] for name, values in zip(names, columns, strict=True)
    }
    is_numeric = {name: values.dtype.kind in "fiub" for name, values in sample.items()}
    if not all(is_numeric.get(name, True) for name in XYZ + NORMALS + COLORS):
        return False
    if is_numeric.get(LABEL) and (np.floor(sample[LABEL]) < sample[LABEL]).any():
        return False
    if sample.keys() >= set(NORMALS):
        normals = np.stack([sample[name] for name in NORMALS])
        if (normals > 1).any() and not (normals < 0).any() and not (np.floor(normals) < normals).any():
            return False
    colors = [sample[name] for name in COLORS if name in sample]
    return not any(((values < -0.1) & (values > -1)).any() for values in colors)


def create_table_cloud(
    source: str,
    names: Sequence[str],
    columns: Sequence[np.ndarray],
    fields: Mapping[str, np.ndarray] | None = None,
    header: Sequence[str] | None = None,
    **attributes: Any,
) -> Cloud:
    """Return the cloud of a table's `columns`, each [N].

    Args:
        names: The name of each column. Skipped columns come last, so that they shift no channel's position.
        fields: Named fields beside the table, which take precedence.
        header: The table's own names, after which the skipped columns are named.
        attributes: Further arguments of `create_cloud`.
    """
    fields = fields or {}
    reserved_names = {SKIP, *map(get_canonical_field_name, fields)}
    used_columns = {}
    skipped_columns = {}
    for index, (name, values) in enumerate(zip(names, columns, strict=True)):
        if name in reserved_names:
            own_name = header[index] if header and header[index] else f"column{index + 1}"
            skipped_columns[SKIPPED_PREFIX + own_name] = values
        else:
            used_columns[name] = values
    return create_cloud(source, {**used_columns, **fields, **skipped_columns}, **attributes)
