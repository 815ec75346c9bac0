"""A dataset that is recognized but not yet preprocessed."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pointnet_tf.card import ModelCard
from pointnet_tf.datasets.labels import Label
from pointnet_tf.datasets.summaries import CloudSummary
from pointnet_tf.io.cloud import Cloud
from pointnet_tf.preprocessing.base import Conventions

TRAIN = "train"
VALIDATION = "val"
TEST = "test"
SPLITS = (TRAIN, VALIDATION, TEST)


@dataclasses.dataclass(frozen=True, eq=False)
class DatasetRecord:
    """One object, scene or stored block.

    Attributes:
        name: Its name within the dataset, such as a relative path.
        read: Returns its cloud. For segmentation, the field `label` has the data's own label of each point.
        files: What `read` reads. A record without files is not cached.
        read_key: Everything besides `files` and `row` that the result of `read` depends on.
        row: Its index in a file of many clouds.
        label: For classification, the data's own label.
        category: For parts, the name of its category.
        group: What must stay on one side of a split, if that is more than the record, such as a block's room.
        quarter: For a single scene that is split, which quarter's labels it has, from 0.
        summary: For a user's cloud, its statistics, labels and digest.
        load_stored: For a benchmark's preprocessed cloud, returns its points [N, K] and any point labels [N].
    """

    name: str
    read: Callable[[], Cloud]
    files: tuple[Path, ...] = ()
    _: dataclasses.KW_ONLY
    read_key: object = None
    row: int | None = None
    label: Label | None = None
    category: str = ""
    group: str = ""
    quarter: int | None = None
    summary: CloudSummary | None = None
    load_stored: Callable[[], tuple[np.ndarray, np.ndarray | None]] | None = None

    @property
    def split_key(self) -> str:
        """The name under which it is assigned to a split."""
        return self.group or self.name

    def get_label_counts(self) -> dict[Label, int]:
        """Return its cloud's label with the count 1, or the summary's number of points of each label."""
        if self.label is not None:
            return {self.label: 1}
        return dict(self.summary.label_counts) if self.summary else {}


type SplitLoaders = Mapping[str, Callable[[], Sequence[DatasetRecord]]]


@dataclasses.dataclass(frozen=True)
class DatasetSpec:
    """A recognized dataset.

    Attributes:
        description: The layout, for messages.
        card: Its task, classes, categories and columns. A benchmark's and the demo's card is complete.
        splits: For each of `SPLITS` that the data defines, returns its records.
        label_names: The name of each label that is a number. By default a number is an index into the card's classes.
        conventions: How its clouds are preprocessed.
        is_benchmark: Whether the contents are a public benchmark's, so that the reference's schedules apply. How its
            files are preprocessed is in `conventions`.
        file_counts: The number of HDF5 files of each split. The reference's log has a section for each.
        recipe: Training defaults that suit this data better than the task's.
        input_paths: The directories and files that it is read from.
        accepted_options: Which of the settings in `registry.LAYOUT_OPTIONS` apply to it.
        has_room_split: Whether `test_area` or `test_rooms` selected the test split.
        absent_labels: Labels that mark absence in this layout.
        test_only_labels: Rare labels that only the validation or test split has, and which training excludes.
    """

    description: str
    card: ModelCard
    splits: SplitLoaders
    _: dataclasses.KW_ONLY
    label_names: Mapping[int, str] | None = None
    conventions: Conventions = dataclasses.field(default_factory=Conventions)
    is_benchmark: bool = False
    file_counts: Mapping[str, int] = dataclasses.field(default_factory=dict)
    recipe: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    input_paths: tuple[Path, ...] = ()
    accepted_options: tuple[str, ...] = ()
    has_room_split: bool = False
    absent_labels: tuple[int, ...] = ()
    test_only_labels: tuple[Label, ...] = ()

    def get_label_names(self) -> Mapping[int, str]:
        """Return the name of each label that is a number and has one."""
        return dict(enumerate(self.card.class_names)) if self.label_names is None else self.label_names
