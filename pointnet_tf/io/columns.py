"""Names for the columns of headerless tables. What the values leave ambiguous is rejected."""

import dataclasses
import re
from collections.abc import Sequence

from pointnet_tf.card import COLORS, NORMALS, XYZ
from pointnet_tf.errors import UserError
from pointnet_tf.io.fields import INTENSITY, LABEL
from pointnet_tf.io.table_summary import ColumnSummary, TableSummary

SKIP = "skip"

MAX_INFERRED_CLASS_COUNT = 30  # A column with more values is taken for labels only if all of them are small.
MAX_SMALL_LABEL = 64
MAX_TINY_LABEL = 15
MIN_IDENTIFIER = 1e15
MIN_TIMESTAMP = 1e9  # Seconds since 1970 or 1980.
MAX_MAP_COORDINATE = 1e7
MAX_FRACTION_COLOR = 1.5  # Resampling takes colors somewhat beyond their depth.
MAX_BYTE_COLOR = 1.5 * 255
MIN_BRIGHT_BYTE_COLOR = 200
MAX_COLOR = 65535
MIN_GRAY_CORRELATION = 0.9
MAX_UNRELATED_CORRELATION = 0.6
MIN_NORMAL_FILE_FRACTION = 0.9
_POSITIONAL_CHANNEL = re.compile(r"channel\d+")


@dataclasses.dataclass(frozen=True)
class ColumnHints:
    """What is known about a table's columns before it is read.

    Attributes:
        explicit: `--columns`. It must fit the table's width, and overrides a header. A column named `skip` is kept for
            the output, but is neither a channel nor the label.
        trained: The columns of the training data. They apply to a headerless table of that width, or of that width
            without the label and the skipped columns.
        channels: The channels that the model needs. An ambiguity among other columns is no error. None means all.
    """

    explicit: Sequence[str] | None = None
    trained: Sequence[str] | None = None
    channels: Sequence[str] | None = None


def infer_columns(
    summaries: Sequence[TableSummary],
    needs_label: bool,
    label_column: int | None = None,
    channels: Sequence[str] | None = None,
) -> tuple[str, ...]:
    """Return one name per column for all tables of a dataset. If their widths differ, the widest tables decide.

    Args:
        summaries: Of each headerless table.
        needs_label: Whether the last column is the label, unless the files store labels beside the table.
        label_column: The zero-based index of the label column, if the user gave it.
        channels: As in `ColumnHints`.

    Raises:
        UserError: The values fit several namings. The message has the first row, and the `--columns` to pass.
    """
    width = max(len(summary.columns) for summary in summaries)
    inference = _ColumnInference([summary for summary in summaries if len(summary.columns) == width], channels)
    needs_last_column = needs_label and label_column is None and not inference.table.has_label_field
    return inference.infer(width - 1 if needs_last_column else label_column, is_label_assumed=needs_last_column)


def _has_few_values(column: ColumnSummary) -> bool:
    """Return whether a column's values are compatible with labels."""
    if not column.is_integer:
        return False
    are_small = column.minimum >= -1 and column.maximum < MAX_SMALL_LABEL
    return are_small or (column.has_repeats and column.distinct_count <= MAX_INFERRED_CLASS_COUNT)


def _is_categorical(column: ColumnSummary) -> bool:
    """Return whether a column's values are evidence of labels or IDs, which needs more than `_has_few_values`."""
    is_evident = column.has_repeats or column.maximum <= MAX_TINY_LABEL
    return _has_few_values(column) and is_evident and column.minimum >= -1


def _is_constant(column: ColumnSummary) -> bool:
    return column.minimum == column.maximum


def _fits_color_range(triple: Sequence[ColumnSummary]) -> bool:
    if any(column.minimum < 0 or not column.distinct_count for column in triple):
        return False
    maximum = max(column.maximum for column in triple)
    return maximum <= MAX_FRACTION_COLOR or (maximum <= MAX_COLOR and all(column.is_integer for column in triple))


def _is_homogeneous(triple: Sequence[ColumnSummary]) -> bool:
    """Return whether three columns have one depth and similar numbers of values, as red, green and blue have."""
    maximum = max(column.maximum for column in triple)
    distinct_count = max(column.distinct_count for column in triple)
    for column in triple:
        has_other_depth = maximum > MAX_BYTE_COLOR and 0 < column.maximum <= 255
        is_tiny = 0 < column.maximum <= MAX_TINY_LABEL and maximum >= MAX_SMALL_LABEL
        has_fewer_values = _is_categorical(column) and 3 * column.distinct_count < distinct_count
        if has_other_depth or is_tiny or has_fewer_values:
            return False
    return True


class _ColumnInference:
    """Names the columns of `tables` of one width, in the order coordinates, normals, colors, label, and the rest."""

    def __init__(self, tables: Sequence[TableSummary], channels: Sequence[str] | None) -> None:
        self.tables = tables
        self.table = tables[0]
        self.columns = [ColumnSummary.merge(group) for group in zip(*(table.columns for table in tables), strict=True)]
        self.channels = channels
        self.names: dict[int, str] = {}

    def infer(self, label_column: int | None, is_label_assumed: bool) -> tuple[str, ...]:
        """Return the names. `is_label_assumed` says that `label_column` is the convention, not the user's choice."""
        if label_column is not None:
            self._name_label(label_column)
        for index, column in enumerate(self.columns):
            is_identifier = column.is_integer and column.minimum >= MIN_IDENTIFIER
            if not column.distinct_count or column.is_string or is_identifier:
                self.names.setdefault(index, SKIP)
        self._name_coordinates()
        if not any(map(_POSITIONAL_CHANNEL.fullmatch, self.channels or ())):
            self._name_normals()
            if is_label_assumed:
                self._check_label_is_not_blue()
            self._name_colors()
        if is_label_assumed:
            self._check_label_is_unambiguous()
        self._name_remaining_columns(label_column)
        return tuple(self.names[index] for index in range(len(self.columns)))

    def _list_unnamed(self) -> list[int]:
        return [index for index in range(len(self.columns)) if index not in self.names]

    def _list_unnamed_triples(self) -> list[int]:
        return [start for start in range(len(self.columns) - 2) if not self.names.keys() & range(start, start + 3)]

    def _name_triple(self, start: int, names: Sequence[str]) -> None:
        self.names.update(enumerate(names, start))

    def _needs_any(self, names: Sequence[str]) -> bool:
        return self.channels is not None and any(name.startswith(tuple(names)) for name in self.channels)

    def _create_error(self, problem: str, *alternatives: dict[int, str]) -> UserError:
        """Return the error for an ambiguity. Each of `alternatives` adds names by index to those already decided."""
        flags = []
        for alternative in alternatives:
            names = self.names | alternative
            flags.append("--columns " + ",".join(names.get(index, SKIP) for index in range(len(self.columns))))
        return UserError(
            f"{self.table.source} has no header, and {problem}. Its first row is {self.table.first_row!r}; name the "
            f"columns, as in {' or '.join(dict.fromkeys(flags))}"
        )

    def _name_label(self, index: int) -> None:
        width = len(self.columns)
        if width < 4 or not 0 <= index < width:
            raise UserError(f"{self.table.source} has {width} columns, and so none with labels; see --label_field")
        self.names[index] = LABEL

    def _name_coordinates(self) -> None:
        if self.table.has_index_column:
            self.names.setdefault(0, SKIP)
        indices = self._list_unnamed()
        if len(indices) < 3:
            raise self._create_error("fewer than three columns are numbers", dict(enumerate(XYZ)))
        first_three = dict(zip(indices, XYZ, strict=False))
        next_three = {indices[0]: SKIP} | dict(zip(indices[1:], XYZ, strict=False))
        for index, column in enumerate(self.columns[: indices[2]]):
            is_interleaved = column.is_string and index > indices[0]
            if self.names.get(index) == SKIP and (column.resembles_numbers or is_interleaved):
                raise self._create_error(f"column {index + 1} contains text that is not a number", first_three)

        first, second = (self.columns[index] for index in indices[:2])
        if len(indices) > 3 and first.minimum > MIN_TIMESTAMP and second.maximum < MAX_MAP_COORDINATE:
            raise self._create_error(
                f"column {indices[0] + 1} could be a timestamp or the x coordinate", next_three, first_three
            )
        if len(indices) > 3 and self._may_be_point_number(indices):
            # Surveying's layout is the point number, three coordinates and a description.
            if len(indices) > 4 or not self.columns[-1].is_string:
                raise self._create_error(
                    f"column {indices[0] + 1} could be an ID or the x coordinate", next_three, first_three
                )
            first_three = next_three
        self.names |= first_three

    def _may_be_point_number(self, indices: Sequence[int]) -> bool:
        first, *others = (self.columns[index] for index in indices[:4])
        is_followed_by_normals = all(indices[3] in table.unit_triples for table in self.tables)
        is_followed_by_colors = len(indices) == 6 and _fits_color_range([self.columns[index] for index in indices[3:]])
        if is_followed_by_normals or is_followed_by_colors:
            return False
        precedes_fractions = self.table.row_count > 4 and not any(column.is_integer for column in others)
        return first.is_row_number or (first.is_integer and precedes_fractions)

    def _name_normals(self) -> None:
        needs_only_colors = self._needs_any(COLORS) and not self._needs_any(NORMALS)
        for start in self._list_unnamed_triples():
            unit_count = sum(start in table.unit_triples for table in self.tables)
            binary_count = sum(start in table.binary_triples for table in self.tables)
            if unit_count + binary_count < MIN_NORMAL_FILE_FRACTION * len(self.tables):
                continue
            triple = self.columns[start : start + 3]
            may_be_color = _fits_color_range(triple) and len(self._list_unnamed()) < 6
            if may_be_color and needs_only_colors and all(column.is_integer for column in triple):
                continue
            if unit_count or (self._needs_any(NORMALS) and not all(map(_is_constant, triple))):
                self._name_triple(start, NORMALS)
                return

    def _list_color_triples(self) -> list[int]:
        return [start for start in self._list_unnamed_triples() if _fits_color_range(self.columns[start : start + 3])]

    def _is_resampled_color(self, start: int) -> bool:
        """Return whether the triple at `start` is byte colors with fractions, as after averaging over voxels."""
        triple = self.columns[start : start + 3]
        maxima = [column.maximum for column in triple]
        if any(column.minimum < 0 for column in triple) or max(maxima) > MAX_BYTE_COLOR:
            return False
        # Other measurements have this range too, so without a model that needs color, all three must nearly fill it.
        return self._needs_any(COLORS) or MIN_BRIGHT_BYTE_COLOR <= min(maxima) <= max(maxima) <= 255

    def _select_homogeneous(self, starts: Sequence[int]) -> list[int]:
        return [start for start in starts if _is_homogeneous(self.columns[start : start + 3])]

    def _check_label_is_not_blue(self) -> None:
        start = len(self.columns) - 3
        triple = self.columns[start:]
        if self.names.keys() & {start, start + 1} or not _fits_color_range(triple) or not _is_homogeneous(triple):
            return
        if triple[0].is_integer == triple[2].is_integer and not self._select_homogeneous(self._list_color_triples()):
            raise self._create_error(
                "it looks like x y z r g b without labels", dict(enumerate(COLORS, start)), {start + 2: LABEL}
            )

    def _name_colors(self) -> None:
        starts = self._list_color_triples()
        if not starts and not self._needs_any(["column"]):
            starts = [start for start in self._list_unnamed_triples() if self._is_resampled_color(start)]
        if not starts:
            return
        start = self._choose_color_triple(starts)
        if start is not None:
            self._name_triple(start, COLORS)
            return
        if self.channels is None or self._needs_any([*COLORS, INTENSITY, "column"]):
            alternatives = [
                {starts[0] + 3: INTENSITY} | dict(enumerate(COLORS, starts[0])),
                {starts[0]: INTENSITY} | dict(enumerate(COLORS, starts[1])),
            ]
            raise self._create_error("several triples of columns could be red, green and blue", *alternatives)
        self.names |= dict.fromkeys(self._list_unnamed(), SKIP)

    def _choose_color_triple(self, starts: Sequence[int]) -> int | None:
        candidates = self._select_homogeneous(starts) or starts
        if len(candidates) == 1:
            return candidates[0]
        if 4 in candidates and all(table.is_scanner_format for table in self.tables):
            return 4
        # The reference's S3DIS blocks have a color and a normalized position, both from 0 to 1.
        if candidates == [3, 4, 5, 6] and not any(column.is_integer for column in self.columns[3:9]):
            return 3
        correlations = {
            start: max(table.triple_correlations.get(start, -1) for table in self.tables) for start in candidates
        }
        related = [start for start in candidates if correlations[start] > MAX_UNRELATED_CORRELATION]
        if len(related) == 1 and correlations[related[0]] > MIN_GRAY_CORRELATION:
            return related[0]
        return None

    def _check_label_is_unambiguous(self) -> None:
        last_index = len(self.columns) - 1
        last_column = self.columns[last_index]
        if not last_column.is_string and not _has_few_values(last_column):
            problem = "its last column has fractions or many distinct values, like intensity rather than labels"
            raise self._create_error(problem, {last_index: LABEL})
        z_index = next(index for index, name in self.names.items() if name == "z")
        for index in range(z_index + 1, last_index):
            column = self.columns[index]
            is_id = index not in self.names and (_is_categorical(column) or column.is_instance_id)
            if column.is_string or (is_id and not _is_constant(column)):
                problem = f"both column {index + 1} and column {last_index + 1} could be the label"
                raise self._create_error(problem, {index: LABEL, last_index: SKIP}, {index: SKIP})

    def _name_remaining_columns(self, label_column: int | None) -> None:
        """Name the first measurement `intensity`. Labels and IDs are skipped: as inputs, they would leak the class."""
        needs_all = self._needs_any([INTENSITY, "column", "channel"])
        for index in self._list_unnamed():
            column = self.columns[index]
            follows_label = label_column is not None and index > label_column
            is_id = (_is_categorical(column) and column.has_repeats) or (column.is_integer and follows_label)
            if (is_id or (label_column is not None and column.is_instance_id)) and not needs_all:
                self.names[index] = SKIP
            else:
                self.names[index] = f"column{index + 1}" if INTENSITY in self.names.values() else INTENSITY
