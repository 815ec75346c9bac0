"""Records as a model takes them: preprocessed by its card, with its class indices."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from pointnet_tf.card import IGNORED, ModelCard
from pointnet_tf.config.groups import DataSettings
from pointnet_tf.console import create_progress_bar, logger
from pointnet_tf.datasets.cache import cache_arrays
from pointnet_tf.datasets.failures import FailureCollector
from pointnet_tf.datasets.labels import encode_labels, is_absent
from pointnet_tf.datasets.matching import ClassMatcher, match_categories
from pointnet_tf.datasets.spec import DatasetRecord, DatasetSpec
from pointnet_tf.errors import UserError
from pointnet_tf.io.cloud import Cloud
from pointnet_tf.io.fields import LABEL
from pointnet_tf.preprocessing.base import Arrays
from pointnet_tf.preprocessing.blocks import MIN_BLOCK_POINTS
from pointnet_tf.preprocessing.geometry import get_horizontal_axes
from pointnet_tf.tasks.registry import TASKS, create_preprocessor

# The arrays that this module adds to the preprocessor's. They do not depend on the model's classes.
_LABELS = "labels"  # The JSON list of the labels that occur.
_LABEL_CODES = "label_codes"  # Each row's index in that list.
_QUARTERS = "quarters"  # Each row's quarter of the scene.


@dataclasses.dataclass(frozen=True)
class LabeledCloud:
    """A prepared cloud.

    Attributes:
        arrays: The result of `Preprocessor.prepare`.
        labels: Indices into the card's classes or `IGNORED`: int32 [1] for a classifier, else one per prepared row.
        category: The index of its category, or 0.
    """

    name: str
    arrays: Arrays
    labels: np.ndarray
    category: int


class LabeledDataset:
    """The `records` of `dataset`, prepared for the model of `card`. A classifier's ignored clouds are excluded.

    Args:
        settings: The input settings and `--ignore_labels`; for training also the stride.
        is_training: Whether scenes are partitioned into overlapping blocks.

    Attributes:
        ignored_classes: The indices of the card's classes that `--ignore_labels` names.
        categories: The category index of each record.
    """

    def __init__(
        self,
        dataset: DatasetSpec,
        records: Sequence[DatasetRecord],
        card: ModelCard,
        settings: DataSettings,
        is_training: bool = False,
    ) -> None:
        self.card = card
        self.is_training = is_training
        self.has_point_labels = TASKS[card.task].has_point_labels
        self.preprocessor = create_preprocessor(card, settings, dataset.conventions)
        self._cache_key = ascii(("prepared", self.preprocessor.get_cache_key(), is_training))
        self._matcher = ClassMatcher(dataset, card, settings.ignore_labels)
        self.ignored_classes = self._matcher.ignored_classes
        if not records:
            raise UserError(f"the data ({dataset.description}) has an empty split")

        labels = dict.fromkeys(label for record in records for label in record.get_label_counts())
        self._classes = {label: self._matcher.find_class(label) for label in labels}
        self._matcher.check_known()
        self.records = [record for record in records if record.label is None or self._classes[record.label] != IGNORED]
        if not self.records:
            raise UserError("--ignore_labels leaves nothing in one of the splits")
        category_indices = match_categories(dataset, card, (record.category for record in self.records))
        self.categories = [category_indices[record.category] for record in self.records]

        self._stored_labels = np.frombuffer(json.dumps(list(range(dataset.card.num_classes))).encode(), np.uint8)
        self._loaders = self._prepare_records()
        self._class_tables = [self._create_class_table(index) for index in range(len(self))]
        self._matcher.check_known()

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> LabeledCloud:
        arrays = self.load_arrays(index)
        return LabeledCloud(self.records[index].name, arrays, self.get_labels(index, arrays), self.categories[index])

    def load_arrays(self, index: int) -> Arrays:
        """Return the prepared arrays of the record at `index`."""
        return self._loaders[index]()

    def get_labels(self, index: int, arrays: Arrays, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return the class indices of some `rows` of a record's `arrays`, or a classifier's one index, [1]."""
        class_table = self._class_tables[index]
        if not self.has_point_labels:
            return class_table
        labels = class_table[arrays[_LABEL_CODES][rows]]
        quarter = self.records[index].quarter
        if quarter is not None:
            labels[arrays[_QUARTERS][rows] != quarter] = IGNORED
        return labels

    def get_cloud_labels(self) -> np.ndarray:
        """Return a classifier's class index of each record, int32 [clouds]."""
        return np.concatenate(self._class_tables)

    def read_cloud(self, index: int) -> Cloud:
        """Return the file's cloud of the record at `index`, which `arrays["point_indices"]` indexes."""
        cloud = self.records[index].read()
        return cloud.replace(up_axis=self.preprocessor.get_file_up_axis(cloud))

    def _prepare_records(self) -> list[Callable[[], Arrays]]:
        if self._is_stored_input_unchanged():
            point_indices: dict[int, np.ndarray] = {}
            return [partial(self._load_stored_arrays, record, point_indices) for record in self.records]
        failures = FailureCollector()
        loaders = []
        for index, record in enumerate(create_progress_bar(self.records, "Preprocessing")):
            key = (self._cache_key, record.read_key, record.row, record.quarter is not None)
            with failures.collect():
                loaders.append(cache_arrays(record.files, key, partial(self._prepare_record, index)))
        failures.raise_errors()
        return loaders

    def _is_stored_input_unchanged(self) -> bool:
        """Return whether the records store the network's input itself, so that it needs no second copy."""
        if not all(record.load_stored for record in self.records):
            return False
        load_stored = self.records[0].load_stored
        assert load_stored
        return np.array_equal(self.preprocessor.prepare(self.read_cloud(0))["points"], load_stored()[0])

    def _load_stored_arrays(self, record: DatasetRecord, point_indices: dict[int, np.ndarray]) -> Arrays:
        assert record.load_stored
        points, labels = record.load_stored()
        if len(points) not in point_indices:
            point_indices[len(points)] = np.arange(len(points), dtype=np.uint32)
        arrays = {"points": points, "point_indices": point_indices[len(points)]}
        return arrays if labels is None else arrays | {_LABELS: self._stored_labels, _LABEL_CODES: labels}

    def _prepare_record(self, index: int) -> Arrays:
        cloud = self.read_cloud(index)
        arrays = dict(self.preprocessor.prepare(cloud, self.is_training))
        if not self.has_point_labels:
            return arrays
        point_indices = arrays["point_indices"]
        if len(point_indices) < MIN_BLOCK_POINTS and not self.preprocessor.count_examples(arrays):
            arrays = dict(self.preprocessor.prepare(cloud))  # No block size would give this scene a dense block.
        if invalid_count := len(cloud) - len(point_indices):
            logger.info(f"{cloud.source}: excluding {invalid_count} points that are NaN, infinite or marked as absent")
        labels, arrays[_LABEL_CODES] = encode_labels(cloud.fields[LABEL][point_indices], cloud.source)
        arrays[_LABELS] = np.frombuffer(json.dumps(labels).encode(), np.uint8)
        if self.records[index].quarter is not None:
            arrays[_QUARTERS] = _assign_quarters(cloud, point_indices)
        return arrays

    def _create_class_table(self, index: int) -> np.ndarray:
        """Return the class index of each of a record's label codes, or of its one label."""
        label = self.records[index].label
        if label is not None:
            return np.array([self._classes[label]], np.int32)
        arrays = self.load_arrays(index)
        labels = json.loads(arrays[_LABELS].tobytes())
        class_table = np.full(len(labels), IGNORED, np.int32)
        for code in np.flatnonzero(np.bincount(arrays[_LABEL_CODES])):
            label = labels[code]
            if not is_absent(label):
                if label not in self._classes:
                    self._classes[label] = self._matcher.find_class(label)
                class_table[code] = self._classes[label]
        return class_table


def _assign_quarters(cloud: Cloud, point_indices: np.ndarray) -> np.ndarray:
    """Return the quarter, int8 [n], of each of `point_indices` [n]: halves by one horizontal axis, then the other."""
    assert cloud.up_axis
    first_axis, second_axis = get_horizontal_axes(cloud.up_axis)
    quarters = np.empty(len(point_indices), np.int8)
    halves = np.array_split(np.argsort(cloud.xyz[point_indices, first_axis], kind="stable"), 2)
    for half_index, half in enumerate(halves):
        order = np.argsort(cloud.xyz[point_indices[half], second_axis], kind="stable")
        for part_index, rows in enumerate(np.array_split(half[order], 2)):
            quarters[rows] = 2 * half_index + part_index
    return quarters
