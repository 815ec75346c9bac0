"""Every task, by the name that a card's `task` has."""

import dataclasses

from pointnet_tf.card import ModelCard, TaskName
from pointnet_tf.config.groups import InputSettings
from pointnet_tf.preprocessing.base import Conventions, Preprocessor
from pointnet_tf.preprocessing.blocks import BlockPreprocessor
from pointnet_tf.preprocessing.objects import ObjectPreprocessor
from pointnet_tf.preprocessing.registry import PREPROCESSORS, STORED_INPUT_PREPROCESSORS
from pointnet_tf.tasks.metrics import Metric, PartMetric, SceneMetric


@dataclasses.dataclass(frozen=True)
class Task:
    """A registry entry.

    Attributes:
        has_point_labels: Whether each point has a label, rather than each cloud.
        has_categories: Whether each cloud has a category, which limits its classes.
        preprocessor_class: The preprocessor that training fits. A stored model uses the one that its card names.
        metric_class: The metric of validation and `evaluate`.
    """

    has_point_labels: bool
    has_categories: bool
    preprocessor_class: type[Preprocessor]
    metric_class: type[Metric]


TASKS: dict[TaskName, Task] = {
    "classification": Task(
        has_point_labels=False, has_categories=False, preprocessor_class=ObjectPreprocessor, metric_class=Metric
    ),
    "parts": Task(
        has_point_labels=True, has_categories=True, preprocessor_class=ObjectPreprocessor, metric_class=PartMetric
    ),
    "scenes": Task(
        has_point_labels=True, has_categories=False, preprocessor_class=BlockPreprocessor, metric_class=SceneMetric
    ),
}


def create_preprocessor(
    card: ModelCard, settings: InputSettings | None = None, conventions: Conventions | None = None
) -> Preprocessor:
    """Return the preprocessor that `card` stores. See `Preprocessor` for the arguments."""
    classes = STORED_INPUT_PREPROCESSORS if conventions and conventions.is_preprocessed else PREPROCESSORS
    return classes[card.preprocessing](card, TASKS[card.task].has_point_labels, settings, conventions)
