"""What batches are sampled from: whole objects, or the blocks of scenes."""

import dataclasses

import numpy as np

from pointnet_tf.card import IGNORED
from pointnet_tf.console import logger
from pointnet_tf.datasets.labeled_dataset import LabeledDataset
from pointnet_tf.errors import UserError, format_names
from pointnet_tf.preprocessing.base import REPEATED, Arrays
from pointnet_tf.preprocessing.blocks import MIN_BLOCK_POINTS


@dataclasses.dataclass(frozen=True)
class Example:
    """One input of the network: `points` float32 [n, K], int32 `labels` [] or [n], and a category index."""

    points: np.ndarray
    labels: np.ndarray
    category: int = 0


class ExampleDataset:
    """The examples of `clouds` that have a label."""

    def __init__(self, clouds: LabeledDataset) -> None:
        self.clouds = clouds
        self.card = clouds.card
        self._examples: list[tuple[int, int]] = []  # The cloud's index, and the example's within the cloud.
        self._class_counts = np.zeros(self.card.num_classes, np.int64)
        if clouds.has_point_labels:
            self._index_examples()
        else:
            self._examples = [(index, 0) for index in range(len(clouds))]
            self._class_counts += np.bincount(clouds.get_cloud_labels(), minlength=self.card.num_classes)
        self._check_stored_point_counts()

    def _index_examples(self) -> None:
        sparse_names = []
        for cloud_index in range(len(self.clouds)):
            cloud = self.clouds[cloud_index]
            self._class_counts += np.bincount(cloud.labels + 1, minlength=self.card.num_classes + 1)[1:]
            example_count = self.clouds.preprocessor.count_examples(cloud.arrays)
            if not example_count:
                sparse_names.append(cloud.name)
            example_indices = self.clouds.preprocessor.find_examples(cloud.arrays, cloud.labels != IGNORED)
            self._examples += [(cloud_index, index) for index in example_indices]
        if len(sparse_names) == len(self.clouds):
            raise UserError(
                f"no block of side {self.card.block_size:g} has {MIN_BLOCK_POINTS} points; raise --block_size"
            )
        if sparse_names:
            logger.warning(
                f"Not training on scenes without a block of {MIN_BLOCK_POINTS} points: {format_names(sparse_names, 3)}"
            )
        if not self._examples:
            split = "training" if self.clouds.is_training else "validation"
            raise UserError(f"the {split} data has no point with a label that is not missing or ignored")

    def _check_stored_point_counts(self) -> None:
        """A benchmark's HDF5 files cannot provide more points than they store."""
        for record in {record.files: record for record in self.clouds.records}.values():
            if record.load_stored and (point_count := len(record.load_stored()[0])) < self.card.num_point:
                raise UserError(
                    f"{record.files[0]} stores {point_count} points per cloud, not {self.card.num_point}; "
                    "lower --num_point"
                )

    def __len__(self) -> int:
        return len(self._examples)

    def sample_training_example(self, index: int, point_count: int, rng: np.random.Generator) -> Example:
        """Return `point_count` random points of the example at `index`."""
        cloud_index, example_index = self._examples[index]
        arrays = self.clouds.load_arrays(cloud_index)
        points, rows = self.clouds.preprocessor.sample_training_example(arrays, example_index, point_count, rng)
        return self._create_example(cloud_index, arrays, points, rows)

    def sample_validation_example(self, index: int, point_count: int) -> Example:
        """Return `point_count` fixed points of the example at `index`. Points that only pad it are `IGNORED`."""
        cloud_index, example_index = self._examples[index]
        arrays = self.clouds.load_arrays(cloud_index)
        points, rows = self.clouds.preprocessor.sample_validation_example(arrays, example_index, point_count)
        example = self._create_example(cloud_index, arrays, points, rows)
        if self.clouds.has_point_labels:
            example.labels[rows == REPEATED] = IGNORED
        return example

    def _create_example(self, cloud_index: int, arrays: Arrays, points: np.ndarray, rows: np.ndarray) -> Example:
        labels = self.clouds.get_labels(cloud_index, arrays, rows)
        if not self.clouds.has_point_labels:
            labels = labels.reshape(())
        return Example(points, labels, self.clouds.categories[cloud_index])

    def count_classes(self) -> np.ndarray:
        """Return the number of clouds or points of each class, int64 [S]."""
        return self._class_counts.copy()

    def get_cloud_labels(self) -> np.ndarray:
        """Return a classifier's class index of each example, int32 [examples]."""
        return self.clouds.get_cloud_labels()
