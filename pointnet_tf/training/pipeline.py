"""The tf.data pipelines. A batch is a function of the seed and the step, so a run can resume at any step."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

import tf_util
from pointnet_tf.card import IGNORED, ModelCard
from pointnet_tf.datasets.examples import Example, ExampleDataset
from pointnet_tf.tasks.registry import TASKS
from pointnet_tf.training.augmentations import Augmentation, ShardSampler

type Batch = tuple[np.ndarray, np.ndarray, np.ndarray]  # Points [B, N, K], labels [B] or [B, N], categories [B].

_ORDER_STREAM, _POINT_STREAM, _AUGMENTATION_STREAM = range(3)  # Independent random streams of one seed.


def _stack_examples(examples: Sequence[Example]) -> Batch:
    points = np.stack([example.points for example in examples], dtype=np.float32)
    labels = np.stack([example.labels for example in examples], dtype=np.int32)
    categories = np.array([example.category for example in examples], np.int32)
    return points, labels, categories


@dataclasses.dataclass
class TrainingBatches:
    """Shuffled, augmented batches. As in the reference, an epoch's last, incomplete batch is dropped.

    Attributes:
        get_point_count: Returns the points per cloud of an epoch.
        sampling_weights: The relative frequency of each example. Without them, an epoch has each example once.
    """

    examples: ExampleDataset
    batch_size: int
    seed: int
    get_point_count: Callable[[int], int]
    augmentations: Sequence[Augmentation] = ()
    sampling_weights: np.ndarray | None = None

    def __post_init__(self) -> None:
        self._orders_by_epoch: dict[int, np.ndarray] = {}

    def load_shard(self, step: int, shard: slice) -> Batch:
        """Return the clouds `shard` of the batch of `step`, which counts from the start of the run."""
        epoch, batch_index = divmod(step, len(self.examples) // self.batch_size)
        if epoch not in self._orders_by_epoch:
            self._orders_by_epoch = {epoch: self.sample_order(epoch)}
        start = batch_index * self.batch_size
        indices = self._orders_by_epoch[epoch][start : start + self.batch_size]

        point_count = self.get_point_count(epoch)
        examples = []
        for index in indices[shard].tolist():
            rng = np.random.default_rng((self.seed, _POINT_STREAM, epoch, index))
            examples.append(self.examples.sample_training_example(index, point_count, rng))
        points, labels, categories = _stack_examples(examples)

        sampler = ShardSampler(np.random.default_rng((self.seed, _AUGMENTATION_STREAM, step)), self.batch_size, shard)
        for augmentation in self.augmentations:
            points, labels = augmentation.apply_to_batch(points, labels, sampler)
        return points, labels, categories

    def sample_order(self, epoch: int) -> np.ndarray:
        """Return the example indices of `epoch`, in order."""
        rng = np.random.default_rng((self.seed, _ORDER_STREAM, epoch))
        order = rng.permutation(len(self.examples))
        if self.sampling_weights is None:
            return order
        # Systematic sampling gives each example its expected count, rounded up or down.
        cumulative_weights = np.cumsum(self.sampling_weights[order])
        thresholds = (np.arange(len(order)) + rng.random()) / len(order) * cumulative_weights[-1]
        return rng.permutation(order[np.searchsorted(cumulative_weights, thresholds)])


@dataclasses.dataclass(frozen=True)
class ValidationBatches:
    """Every example once, with fixed points. Unlabeled repeats fill the last batch, so that no shard is empty."""

    examples: ExampleDataset
    batch_size: int
    point_count: int

    def __len__(self) -> int:
        return math.ceil(len(self.examples) / self.batch_size)

    def load_shard(self, step: int, shard: slice) -> Batch:
        """Return the clouds `shard` of batch number `step`."""
        example_count = len(self.examples)
        indices = np.arange(step * self.batch_size, (step + 1) * self.batch_size)[shard]
        examples = [
            self.examples.sample_validation_example(index % example_count, self.point_count)
            for index in indices.tolist()
        ]
        points, labels, categories = _stack_examples(examples)
        labels[indices >= example_count] = IGNORED
        return points, labels, categories


@dataclasses.dataclass(frozen=True)
class FarthestPointSubsampler:
    """Keeps `sample_size` evenly spread points per cloud, in the batches that have fewer than `full_point_count`.

    Max pooling depends on the outermost points, which a small random sample tends to miss.
    """

    sample_size: int
    full_point_count: int

    def __call__(self, points: tf.Tensor, labels: tf.Tensor, categories: tf.Tensor) -> tuple[tf.Tensor, ...]:
        """Return the subsampled batch. The shapes are those of `Batch`."""

        def subsample() -> tuple[tf.Tensor, tf.Tensor]:
            indices = tf_util.farthest_point_sample(points[..., :3], self.sample_size)
            sampled_labels = tf.gather(labels, indices, batch_dims=1) if labels.shape.rank == 2 else labels
            return tf.gather(points, indices, batch_dims=1), sampled_labels

        point_count = tf.shape(points)[1]
        is_reduced = (self.sample_size < point_count) & (point_count < self.full_point_count)
        return *tf.cond(is_reduced, subsample, lambda: (points, labels)), categories


def distribute_batches(
    strategy: tf.distribute.Strategy,
    batches: TrainingBatches | ValidationBatches,
    step_range: range,
    card: ModelCard,
    coarse_points: int = 0,
) -> tf.distribute.DistributedDataset:
    """Return the prefetched batches of `step_range`. Each worker loads only the shards of its own replicas.

    Args:
        card: The model's card, which determines the shapes.
        coarse_points: If not 0, batches with fewer than the card's `num_point` points are subsampled to this many.
    """

    def create_worker_dataset(context: tf.distribute.InputContext) -> tf.data.Dataset:
        shard_size = context.get_per_replica_batch_size(batches.batch_size)
        local_replica_count = context.num_replicas_in_sync // context.num_input_pipelines
        # The point count may change between epochs.
        label_shape = [shard_size, None] if TASKS[card.task].has_point_labels else [shard_size]
        shapes = [[shard_size, None, len(card.channels)], label_shape, [shard_size]]

        def load_arrays(shard_index: np.int64) -> Batch:
            step, local_replica = divmod(int(shard_index), local_replica_count)
            start = (context.input_pipeline_id * local_replica_count + local_replica) * shard_size
            return batches.load_shard(step, slice(start, start + shard_size))

        @tf.autograph.experimental.do_not_convert
        def load_tensors(shard_index: tf.Tensor) -> tuple[tf.Tensor, ...]:
            tensors = tf.numpy_function(load_arrays, [shard_index], [tf.float32, tf.int32, tf.int32])
            return tuple(map(tf.ensure_shape, tensors, shapes, strict=True))

        dataset = tf.data.Dataset.range(step_range.start * local_replica_count, step_range.stop * local_replica_count)
        dataset = dataset.map(load_tensors)
        if coarse_points:
            dataset = dataset.map(FarthestPointSubsampler(coarse_points, card.num_point))
        return dataset.prefetch(2 * local_replica_count)

    return strategy.distribute_datasets_from_function(create_worker_dataset)
