"""What a layout receives, and what it returns for a user's own data."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from pointnet_tf.card import ModelCard, TaskName
from pointnet_tf.config.groups import DataSettings
from pointnet_tf.datasets.discovery import list_companions
from pointnet_tf.datasets.labels import Label, escape_name
from pointnet_tf.datasets.spec import TRAIN
from pointnet_tf.io.cloud import Cloud
from pointnet_tf.io.columns import ColumnHints
from pointnet_tf.io.read import read_cloud, read_table_summary
from pointnet_tf.io.table_summary import TableSummary
from pointnet_tf.tasks.registry import TASKS


@dataclasses.dataclass(frozen=True)
class DatasetRequest:
    """The arguments of `registry.open_dataset`.

    Attributes:
        tasks: The tasks that the data may be read for, the default first.
        allows_benchmark: False if the user passed class names or validation data, which a benchmark fixes itself.
    """

    settings: DataSettings
    tasks: tuple[TaskName, ...]
    model_card: ModelCard | None = None
    class_names: Sequence[str] | None = None
    allows_benchmark: bool = True

    def select_tasks(self, has_point_labels: bool) -> tuple[TaskName, ...]:
        """Return those of `tasks` that have a label per point, or per cloud."""
        return tuple(task for task in self.tasks if TASKS[task].has_point_labels == has_point_labels)


@dataclasses.dataclass(frozen=True, eq=False)
class CloudEntry:
    """A cloud of a user's data, before the dataset's columns and label field are known.

    Attributes:
        read: Returns the cloud.
        summarize_tables: Returns a summary of each table without column names in the cloud's files.
        supplies_labels: Whether the layout provides the point labels, so that no column has them.

    The other attributes are `DatasetRecord`'s.
    """

    name: str
    read: Callable[[ColumnHints], Cloud]
    summarize_tables: Callable[[], Sequence[TableSummary | None]]
    files: tuple[Path, ...] = ()
    _: dataclasses.KW_ONLY
    split: str = TRAIN
    row: int | None = None
    label: Label | None = None
    category: str = ""
    group: str = ""
    supplies_labels: bool = False


@dataclasses.dataclass(frozen=True)
class Listing:
    """A user's data, as a layout found it.

    Attributes:
        description: The layout's name in messages. `{label_fields}` is replaced by the fields that have the labels.
        tasks: The tasks that fit the layout. The contents decide between several.
        names_path: A file that may name the labels.
        name_labels: Returns the layout's own names for a set of labels that it recognizes, None for absence.
        has_areas: Whether the names start with `Area_N`, as in S3DIS.
        stored_card: If the files store the network's input itself, its preprocessing.
        file_counts: As in `DatasetSpec`.
    """

    description: str
    tasks: tuple[TaskName, ...]
    entries: Sequence[CloudEntry]
    _: dataclasses.KW_ONLY
    names_path: Path | None = None
    name_labels: Callable[[Collection[Label]], Mapping[int, str | None]] | None = None
    has_areas: bool = False
    stored_card: ModelCard | None = None
    file_counts: Mapping[str, int] = dataclasses.field(default_factory=dict)


def create_file_entry(name: str, path: Path, **attributes: Any) -> CloudEntry:
    """Return the entry of a file with one cloud. `attributes` are `CloudEntry`'s."""
    files = (path, *list_companions(path))
    return CloudEntry(
        escape_name(name), partial(read_cloud, path), lambda: [read_table_summary(path)], files, **attributes
    )
