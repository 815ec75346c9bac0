"""Builds the `DatasetSpec` of a user's own data from a layout's `Listing`: its task, splits, classes and categories."""

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from pointnet_tf.card import ModelCard, TaskName
from pointnet_tf.console import logger
from pointnet_tf.datasets.class_names import name_labels, read_class_names
from pointnet_tf.datasets.entry_reading import EntryReader
from pointnet_tf.datasets.labels import MAX_CLASS_COUNT, Label, fold_name, normalize_name, parse_integer, sort_labels
from pointnet_tf.datasets.listing import DatasetRequest, Listing
from pointnet_tf.datasets.matching import fold_ignored_labels, is_listed
from pointnet_tf.datasets.room_splits import has_default_area, split_by_rooms
from pointnet_tf.datasets.scene_detection import are_scenes
from pointnet_tf.datasets.spec import SPLITS, TEST, TRAIN, DatasetRecord, DatasetSpec
from pointnet_tf.datasets.split_names import create_ambiguous_split_error, find_split_names
from pointnet_tf.errors import UserError, format_names
from pointnet_tf.preprocessing.base import Conventions
from pointnet_tf.tasks.registry import TASKS

DEFAULT_CATEGORY = "object"
MAX_TEST_ONLY_FRACTION = 0.01  # Of a split's points. More points of untrained classes would distort its figures.
TASK_SAMPLE_SIZE = 9
_SCENE_OPTIONS = {"block_size", "stride", "test_rooms", "test_area"}

type _Splits = dict[str, list[DatasetRecord]]


def build_dataset(listing: Listing, request: DatasetRequest) -> DatasetSpec:
    """Read the clouds of `listing`, unless their summaries are cached, and return the dataset."""
    has_point_labels = TASKS[listing.tasks[0]].has_point_labels
    reader = EntryReader(listing.entries, request, has_point_labels)
    records = reader.create_records()
    task = _choose_task(listing, request, reader)
    splits: _Splits = defaultdict(list)
    for entry, record in records.items():
        category = (normalize_name(record.category) or DEFAULT_CATEGORY) if TASKS[task].has_categories else ""
        splits[entry.split].append(dataclasses.replace(record, category=category))
    if has_point_labels and not TASKS[task].has_categories:
        _check_no_split_was_taken_for_category({entry.category for entry in records})
    splits = _exclude_unlabeled_records(splits)

    settings = request.settings
    all_records = [record for split_records in splits.values() for record in split_records]
    has_room_split = bool(settings.test_rooms) and has_point_labels
    has_room_split |= listing.has_areas and bool(settings.test_area or has_default_area(all_records))
    if has_room_split:
        splits = dict(zip((TRAIN, TEST), split_by_rooms(all_records, settings), strict=True))

    classes = _Classes(listing, request, all_records, has_point_labels)
    card = classes.create_card(task, splits.get(TRAIN) or all_records, listing.stored_card)
    accepted_options = ["up_axis", "columns", "units"]
    if has_point_labels:
        accepted_options += ["label_field", "test_rooms"]
    if listing.has_areas:
        accepted_options.append("test_area")
    label_fields = sorted({record.summary.label_field or "" for record in all_records if record.summary} - {""})
    return DatasetSpec(
        listing.description.format(label_fields=", ".join(f"`{name}`" for name in label_fields)),
        card.replace(columns=reader.columns, label_field=reader.label_field if has_point_labels else None),
        {split: partial(list, splits[split]) for split in SPLITS if split in splits},
        label_names=classes.label_names,
        conventions=Conventions(is_preprocessed=listing.stored_card is not None),
        file_counts=listing.file_counts,
        accepted_options=tuple(accepted_options),
        has_room_split=has_room_split,
        absent_labels=classes.absent_labels,
        test_only_labels=classes.find_test_only_labels(splits, card) if has_point_labels else (),
    )


def _choose_task(listing: Listing, request: DatasetRequest, reader: EntryReader) -> TaskName:
    """Return the only task that fits, or decide between whole objects and scenes."""
    if len(listing.tasks) == 1:
        return listing.tasks[0]
    object_task, scene_task = sorted(listing.tasks, key=lambda task: not TASKS[task].has_categories)
    if _SCENE_OPTIONS & request.settings.model_fields_set:
        return scene_task
    if request.model_card and request.model_card.task in listing.tasks:
        return request.model_card.task
    step = math.ceil(len(listing.entries) / TASK_SAMPLE_SIZE)
    sample = listing.entries[::step]
    if are_scenes(map(reader.peek_cloud, sample), request.settings.up_axis or "z"):
        logger.info(f"The clouds look like scenes; for parts of whole objects, pass --task {object_task}")
        return scene_task
    logger.info(f"The clouds look like whole objects; to partition them into blocks, pass --task {scene_task}")
    return object_task


def _check_no_split_was_taken_for_category(names: set[str]) -> None:
    training_names = {name for name, split in find_split_names(names).items() if split == TRAIN}
    if training_names and (other_names := names - training_names - {""}):
        raise create_ambiguous_split_error(min(other_names), min(training_names))


def _count_labels(records: Sequence[DatasetRecord]) -> Counter[Label]:
    counts: Counter[Label] = Counter()
    for record in records:
        counts.update(record.get_label_counts())
    return counts


def _exclude_unlabeled_records(splits: _Splits) -> _Splits:
    labeled_splits = {}
    for split, records in splits.items():
        labeled_records = [record for record in records if record.get_label_counts()]
        if labeled_records:
            labeled_splits[split] = labeled_records
        if unlabeled_names := [record.name for record in records if not record.get_label_counts()]:
            logger.info(f"Skipping the clouds of the {split} split without labels: {format_names(unlabeled_names, 3)}")
    if not labeled_splits:
        raise UserError(
            "the data has no labels: all are missing, blank, NaN or negative, or LAS class 0; name the field that has "
            "them in --label_field"
        )
    return labeled_splits


class _Classes:
    """The labels of a dataset and their names.

    Attributes:
        label_names: The name of each label that is a number and has one.
        absent_labels: The labels that mark absence in the layout.
    """

    def __init__(
        self, listing: Listing, request: DatasetRequest, records: Sequence[DatasetRecord], has_point_labels: bool
    ) -> None:
        self._ignored_labels = fold_ignored_labels(request.settings.ignore_labels)
        self._listed_labels: list[Label] = []  # Classes whatever the training split has, in this order.
        self.label_names: Mapping[int, str] = {}
        self.absent_labels: tuple[int, ...] = ()

        labels = sort_labels(_count_labels(records))
        if has_point_labels and len(labels) > MAX_CLASS_COUNT:
            raise UserError(f"the data has {len(labels)} different labels; name the right field in --label_field")
        numbers = [label for label in labels if isinstance(label, int)]
        names_path = None if request.class_names else listing.names_path
        if len(numbers) < len(labels):
            self._listed_labels = _order_string_labels(labels, request.class_names, self._ignored_labels)
        elif request.class_names or names_path:
            self._name_numbers(numbers, records, request, names_path, has_point_labels)
        elif listing.name_labels:
            layout_names = listing.name_labels(labels)
            self.label_names = {label: name for label, name in layout_names.items() if name}
            self.absent_labels = tuple(label for label, name in layout_names.items() if not name)

    def _name_numbers(
        self,
        numbers: Sequence[int],
        records: Sequence[DatasetRecord],
        request: DatasetRequest,
        names_path: Path | None,
        has_point_labels: bool,
    ) -> None:
        lines = read_class_names(names_path) if names_path else request.class_names or ()
        if not has_point_labels and numbers[0] < 0 and len(lines) == len(numbers):  # The classes -1 and +1.
            self.label_names = dict(zip(numbers, map(normalize_name, lines), strict=True))
        elif not has_point_labels and numbers[0] >= 0 and numbers[-1] < len(lines) and not lines[0][:1].isdigit():
            self.label_names = name_labels(lines, range(len(lines)), names_path)  # A cloud's label is an index.
            self._listed_labels = list(self.label_names)
        else:
            negative_labels = {
                label for record in records if record.summary for label in record.summary.negative_labels
            }
            self.label_names = name_labels(lines, [*sorted(negative_labels), *numbers], names_path, request.model_card)

    def _get_name(self, label: Label) -> str:
        return self.label_names.get(label, str(label)) if isinstance(label, int) else label

    def _is_excluded(self, label: Label) -> bool:
        return label in self.absent_labels or is_listed(label, self._get_name(label), self._ignored_labels)

    def create_card(
        self, task: TaskName, training_records: Sequence[DatasetRecord], stored_card: ModelCard | None
    ) -> ModelCard:
        """Return a card with the classes and categories of `training_records`. Labels of one name are one class."""
        labels = self._listed_labels or sort_labels(_count_labels(training_records))
        # An ignored label is no class, so it is never predicted either.
        labels = [label for label in labels if not self._is_excluded(label)]
        if not labels:
            raise UserError("--ignore_labels leaves no class")
        class_names = list(dict.fromkeys(map(self._get_name, labels)))
        card = (stored_card or ModelCard(task, ())).replace(class_names=class_names)
        if all(isinstance(label, int) for label in labels):
            values_by_name = defaultdict(list)
            for label in dict.fromkeys([*labels, *sorted(self.label_names)]):
                if self._get_name(label) in class_names and not self._is_excluded(label):
                    values_by_name[self._get_name(label)].append(label)
            card = card.replace(
                label_values=[values_by_name[name][0] for name in class_names],
                label_aliases={name: values[1:] for name, values in values_by_name.items() if len(values) > 1},
            )
        if not TASKS[task].has_categories:
            return card

        class_indices = {name: index for index, name in enumerate(class_names)}
        parts: dict[str, set[int]] = defaultdict(set)
        for record in training_records:
            names = [self._get_name(label) for label in record.get_label_counts() if not self._is_excluded(label)]
            if names:
                parts[record.category].update(class_indices[name] for name in names)
        categories = sorted(parts, key=lambda name: (parse_integer(name) is None, parse_integer(name) or 0, name))
        return card.replace(categories={name: sorted(parts[name]) for name in categories})

    def find_test_only_labels(self, splits: _Splits, card: ModelCard) -> tuple[Label, ...]:
        """Return the labels that are no class of `card`, for each split in which they are rare."""
        class_names = set(map(fold_name, card.class_names))
        labels: list[Label] = []
        for records in splits.values():
            counts = {label: count for label, count in _count_labels(records).items() if not self._is_excluded(label)}
            unknown_labels = [label for label in counts if fold_name(self._get_name(label)) not in class_names]
            if sum(counts[label] for label in unknown_labels) <= MAX_TEST_ONLY_FRACTION * sum(counts.values()):
                labels += unknown_labels
        return tuple(sort_labels(labels))


def _order_string_labels(
    labels: Sequence[Label], class_names: Sequence[str] | None, ignored_labels: set[str]
) -> list[Label]:
    """Return `class_names`, which only order labels that are already names."""
    names = [normalize_name(name) for name in class_names or ()]
    unlisted_labels = [
        label for label in labels if str(label) not in names and not is_listed(label, None, ignored_labels)
    ]
    if names and unlisted_labels:
        raise UserError(
            f"class_names is missing {format_names(unlisted_labels, 20)}; for named labels, it must list each of "
            "them, and only sets their order"
        )
    return list(names)
