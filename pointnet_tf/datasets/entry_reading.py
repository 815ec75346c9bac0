"""From a layout's entries to records: settles the columns once, finds the labels, and summarizes each cloud."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import pydantic

from pointnet_tf.card import COLORS, NORMALS, ROOM_XYZ, XYZ
from pointnet_tf.console import create_progress_bar
from pointnet_tf.datasets.cache import cache_value
from pointnet_tf.datasets.failures import FailureCollector
from pointnet_tf.datasets.listing import CloudEntry, DatasetRequest
from pointnet_tf.datasets.spec import TEST, DatasetRecord
from pointnet_tf.datasets.summaries import CloudSummary, summarize_cloud
from pointnet_tf.errors import UserError, format_names
from pointnet_tf.io.cloud import Cloud
from pointnet_tf.io.columns import ColumnHints, infer_columns
from pointnet_tf.io.fields import INTENSITY, LABEL, LABEL_FIELD_NAMES, get_canonical_field_name
from pointnet_tf.io.read import READER_MODULES
from pointnet_tf.io.table_cloud import list_trained_variants
from pointnet_tf.io.table_header import find_header
from pointnet_tf.io.table_summary import TableSummary
from pointnet_tf.io.tables import Table
from pointnet_tf.io.text import resolve_names

MAX_RETAINED_BYTES = 1 << 28
_DEFAULT_LABEL_FIELDS = (*LABEL_FIELD_NAMES, "segment20")  # The last is Pointcept's for ScanNet.
_LAS_LABEL_FIELD = "classification"


@functools.cache
def _create_list_adapter[Item](item_type: type[Item]) -> pydantic.TypeAdapter[list[Item]]:
    return pydantic.TypeAdapter(list[item_type])  # type: ignore[valid-type]


def _group_by_files(entries: Sequence[CloudEntry], description: str) -> Iterator[list[CloudEntry]]:
    """Yield the entries of each file together, with a progress bar."""

    def get_key(entry: CloudEntry) -> object:
        return entry if entry.row is None else (entry.files, entry.split)

    groups = [list(group) for _, group in itertools.groupby(entries, get_key)]
    return iter(create_progress_bar(groups, description))


class EntryReader:
    """Reads the entries of one dataset.

    Args:
        has_point_labels: Whether each cloud needs a label per point.

    Attributes:
        columns: The names of the columns of the dataset's tables, if they have no header.
        label_field: The `--label_field` in effect, the user's or the model's.
    """

    def __init__(self, entries: Sequence[CloudEntry], request: DatasetRequest, has_point_labels: bool) -> None:
        self._request = request
        self._has_point_labels = has_point_labels
        self._failures = FailureCollector()
        self._entries = entries
        self._retained_clouds: dict[CloudEntry, Cloud] = {}
        self._retained_bytes = 0
        settings = request.settings
        self.label_field = settings.label_field or (request.model_card.label_field if request.model_card else None)
        self.columns = settings.columns or self._infer_shared_columns()
        # The usual channels are read anyway. Omitting them lets `evaluate` use what training cached.
        channels = self._get_channels() or ()
        has_usual_channels = set(channels) <= {*XYZ, *NORMALS, *COLORS, INTENSITY}
        self._hints = ColumnHints(settings.columns, self.columns, None if has_usual_channels else channels)

    def _get_channels(self) -> tuple[str, ...] | None:
        """Return the channels that are read from fields, if the model or the user has named them."""
        if self._request.model_card:
            names: Sequence[str] = self._request.model_card.channels
        else:
            names = resolve_names(getattr(self._request.settings, "channels", None) or ())
        return tuple(name for name in map(get_canonical_field_name, names) if name not in ROOM_XYZ) or None

    def _get_label_column(self) -> int | None:
        if not self.label_field or not self.label_field.isdecimal():
            return None
        if not int(self.label_field):
            raise UserError("--label_field 0 is no column; count from 1, or pass a field's name")
        return int(self.label_field) - 1

    def _infer_shared_columns(self) -> tuple[str, ...] | None:
        """Return one set of column names for every table without a header."""
        summaries_by_entry: dict[CloudEntry, list[TableSummary]] = {}
        for entry, *_ in _group_by_files(self._entries, "Checking columns"):
            with self._failures.collect():
                summaries_by_entry[entry] = _summarize_tables(entry)
        # A test split may have no label column.
        tabular_entries = [entry for entry, summaries in summaries_by_entry.items() if summaries]
        deciding_entries = [entry for entry in tabular_entries if entry.split != TEST] or tabular_entries
        summaries = [summary for entry in deciding_entries for summary in summaries_by_entry[entry]]
        if not summaries:
            return None
        needs_label = self._has_point_labels and not all(entry.supplies_labels for entry in deciding_entries)
        width = max(len(summary.columns) for summary in summaries)
        needs_label &= not summaries[0].has_label_field
        label_column = self._get_label_column() if needs_label else None
        known_columns = self._find_known_columns(width, needs_label)
        return known_columns or infer_columns(summaries, needs_label, label_column, self._get_channels())

    def _find_known_columns(self, width: int, needs_label: bool) -> tuple[str, ...] | None:
        """Return the model's columns, or else the channels, if tables of `width` columns consist of just those."""
        card = self._request.model_card
        if card and self.label_field == card.label_field:
            variants = list_trained_variants(card.columns)[: 1 if needs_label else None]
            label_names = {*LABEL_FIELD_NAMES, get_canonical_field_name(self.label_field or LABEL)}
            for columns in variants:
                if len(columns) == width and not (needs_label and label_names.isdisjoint(columns)):
                    return columns
        channels = self._get_channels()
        if channels and len(channels) + needs_label == width and self._get_label_column() in (None, width - 1):
            return (*channels, LABEL) if needs_label else channels
        return None

    def create_records(self) -> dict[CloudEntry, DatasetRecord]:
        """Read every cloud, unless its summary is cached, and raise one `UserError` for all unusable files."""
        label_key = (self._has_point_labels, self.label_field, self._request.settings.label_field)
        read_key = (dataclasses.astuple(self._hints), label_key)
        records = {}
        for entries in _group_by_files(self._entries, "Reading the files"):
            with self._failures.collect():
                key = ("summaries", read_key, entries[0].split == TEST, [entry.row for entry in entries])
                compute = partial(self._summarize_entries, entries)
                summaries = cache_value(entries[0].files, key, compute, _create_list_adapter(CloudSummary))
                for entry, summary in zip(entries, summaries, strict=True):
                    records[entry] = self._create_record(entry, read_key, summary)
        self._failures.raise_errors()
        _check_label_fields_agree([record.summary for record in records.values() if record.summary])
        return records

    def _create_record(self, entry: CloudEntry, read_key: object, summary: CloudSummary) -> DatasetRecord:
        return DatasetRecord(
            entry.name,
            partial(self._take_cloud, entry),
            entry.files,
            read_key=read_key,
            row=entry.row,
            label=None if self._has_point_labels else entry.label,
            category=entry.category,
            group=entry.group,
            summary=summary,
        )

    def _summarize_entries(self, entries: Sequence[CloudEntry]) -> list[CloudSummary]:
        summaries = []
        for entry in entries:
            cloud, label_field = self._read_cloud(entry)
            summaries.append(summarize_cloud(cloud, label_field))
            self._retain_cloud(entry, cloud)
        return summaries

    def _retain_cloud(self, entry: CloudEntry, cloud: Cloud) -> None:
        """Keep the first clouds until they are preprocessed, so that they are not parsed again."""
        byte_count = sum(
            array.nbytes for array in (cloud.xyz, cloud.faces, *cloud.fields.values()) if array is not None
        )
        if not entry.files or self._retained_bytes + byte_count > MAX_RETAINED_BYTES:
            return
        if entry.files[0].suffix.lower() == ".npy":  # A view of the mapped file would keep it open.
            fields = {name: values.copy() for name, values in cloud.fields.items()}
            cloud = cloud.replace(xyz=cloud.xyz.copy(), fields=fields)
        self._retained_clouds[entry] = cloud
        self._retained_bytes += byte_count

    def peek_cloud(self, entry: CloudEntry) -> Cloud:
        """Return the cloud of `entry`, and keep it if it is retained."""
        return self._retained_clouds.get(entry) or self._read_cloud(entry)[0]

    def _take_cloud(self, entry: CloudEntry) -> Cloud:
        return self._retained_clouds.pop(entry, None) or self._read_cloud(entry)[0]

    def _read_cloud(self, entry: CloudEntry) -> tuple[Cloud, str | None]:
        """Return the cloud with any point labels in the field `label`, and the name of the field that had them."""
        cloud = entry.read(self._hints)
        is_las = cloud.las is not None
        cloud = cloud.replace(las=None)
        if not self._has_point_labels:
            return cloud, None
        name = self._find_label_field(cloud, entry)
        if name is None:
            if entry.split == TEST:
                return cloud, None
            available = format_names(cloud.fields, 30) or "none but x, y and z"
            missing = f"has no field or column {self.label_field}" if self.label_field else "has no labels"
            raise UserError(
                f"{cloud.source} {missing}; name one of its fields ({available}) in --label_field, or add a sidecar "
                "label file"
            )
        fields = dict(cloud.fields)
        labels = fields.pop(name)
        if is_las and name == _LAS_LABEL_FIELD and not labels.any():  # Class 0 is "created, never classified".
            labels = np.full(len(labels), np.nan, np.float32)
        return cloud.replace(fields=fields | {LABEL: labels}), name

    def _find_label_field(self, cloud: Cloud, entry: CloudEntry) -> str | None:
        if entry.supplies_labels and entry.row is None and LABEL in cloud.fields:
            return LABEL
        candidates = list(_DEFAULT_LABEL_FIELDS)
        if self.label_field:
            column_index = self._get_label_column()
            name = self.label_field if column_index is None else self._get_column_name(entry, column_index)
            # A model's label field is only a preference, since other data may not have it.
            is_explicit = self._request.settings.label_field is not None
            candidates = [get_canonical_field_name(name), *([] if is_explicit else candidates)]
        return next((name for name in candidates if name in cloud.fields), None)

    def _get_column_name(self, entry: CloudEntry, index: int) -> str:
        """Return the name of the column at `index` of the entry's table, or an empty string if there is none."""
        names: Sequence[str] | None = self.columns
        if entry.files and not self._hints.explicit and not _summarize_tables(entry):
            is_text = READER_MODULES.get(entry.files[0].suffix.lower()) == READER_MODULES[".txt"]
            names = find_header(Table(entry.files[0])) if is_text else None
        return names[index] if names and index < len(names) else ""


def _check_label_fields_agree(summaries: Sequence[CloudSummary]) -> None:
    """Reject a cloud that also has values in the field from which other clouds take their labels."""
    sources_by_field = {summary.label_field: summary.statistics.source for summary in summaries}
    for summary in summaries:
        for name, field in summary.statistics.fields.items():
            if name in sources_by_field and any(field.full_range):
                raise UserError(
                    f"{summary.statistics.source} has labels in both `{summary.label_field}` and `{name}`, but "
                    f"{sources_by_field[name]} uses `{name}`; choose one field with --label_field"
                )


def _summarize_tables(entry: CloudEntry) -> list[TableSummary]:
    def compute() -> list[TableSummary]:
        return [summary for summary in entry.summarize_tables() if summary]

    return cache_value(entry.files, "tables", compute, _create_list_adapter(TableSummary))
