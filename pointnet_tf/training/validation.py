"""Validation: on batches of sampled points between epochs, and exactly as `evaluate` does it at the end."""

import dataclasses
import functools

import tensorflow as tf

from pointnet_tf.console import create_progress_bar
from pointnet_tf.networks.keras_backend import KerasBackend
from pointnet_tf.prediction.evaluation import evaluate_dataset
from pointnet_tf.tasks.metrics import Metric
from pointnet_tf.tasks.registry import TASKS
from pointnet_tf.training.data import TrainingData
from pointnet_tf.training.pipeline import ValidationBatches, distribute_batches
from pointnet_tf.training.steps import StepFunctions


@dataclasses.dataclass(frozen=True)
class Validation:
    """The result of one validation.

    Attributes:
        metric: The task's metric, after all clouds.
        is_sample: Whether it covers fewer points than `evaluate` does.
    """

    metric: Metric
    is_sample: bool

    def create_logs(self) -> dict[str, float]:
        """Return this validation's entries in a row of metrics.jsonl."""
        logs = {f"val_{name}": value for name, value in self.metric.compute_results().items()}
        return logs | {"sampled_validation": float(self.is_sample)}


class Validator:
    """Evaluates the model of `step_functions` on the validation side of `data`."""

    def __init__(self, step_functions: StepFunctions, data: TrainingData) -> None:
        self._step_functions = step_functions
        self._data = data
        self._task = TASKS[data.card.task]
        self._datasets_by_point_count: dict[int, tf.distribute.DistributedDataset] = {}

    def validate_batches(self, point_count: int) -> Validation:
        """Evaluate `point_count` fixed points of each example, on all replicas."""
        settings = self._data.settings
        batches = ValidationBatches(self._data.validation_examples, settings.batch_size, point_count)
        if point_count not in self._datasets_by_point_count:
            self._datasets_by_point_count[point_count] = distribute_batches(
                self._step_functions.strategy, batches, range(len(batches)), self._data.card, settings.coarse_points
            )
        metric = self._create_metric()
        for batch in create_progress_bar(self._datasets_by_point_count[point_count], "Validating", total=len(batches)):
            results = self._step_functions.run_validation_step(batch)
            columns = [results.pop(name) for name in ("labels", "predicted", "category", "loss_sum")]
            for index, (labels, predicted, category, loss_sum) in enumerate(zip(*columns, strict=True)):
                extras = {name: values[index] for name, values in results.items()}
                metric.update(labels, predicted, int(category), float(loss_sum), extras)
        omits_labels = self._task.has_point_labels and metric.confusion.sum() < self._label_count
        return Validation(metric, is_sample=bool(point_count < settings.num_point or omits_labels))

    def validate_fully(self) -> Validation:
        """Evaluate every cloud through the code of `evaluate`. Each worker does so on its own."""
        metric = self._create_metric()
        for _ in evaluate_dataset(KerasBackend(self._step_functions.model), self._data.validation_dataset, metric):
            pass
        return Validation(metric, is_sample=False)

    @functools.cached_property
    def _label_count(self) -> int:
        return int(self._data.validation_examples.count_classes().sum())

    def _create_metric(self) -> Metric:
        ignored_classes = self._data.validation_dataset.ignored_classes
        return self._task.metric_class(self._data.card, ignored_classes, self._data.settings.batch_size)
