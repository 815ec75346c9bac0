"""The streaming metrics, as the reference defines them. Validation during training and `evaluate` both use these."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from pointnet_tf.card import IGNORED, ModelCard


def _divide_counts(counts: np.ndarray, totals: np.ndarray) -> np.ndarray:
    return np.divide(counts, totals, out=np.full(len(counts), np.nan), where=totals > 0)


def _compute_present_mean(values: np.ndarray) -> float:
    present_values = values[~np.isnan(values)]
    return float(present_values.mean()) if present_values.size else 0.0


def count_part_overlaps(labels: np.ndarray, predicted: np.ndarray, parts: Sequence[int]) -> np.ndarray:
    """Return [3, parts]: the predicted, true and correct point counts of each of `parts`, without ignored points."""
    is_labeled = labels != IGNORED
    labels = labels[is_labeled]
    predicted = predicted[is_labeled]
    selections = (predicted, labels, labels[labels == predicted])
    return np.array([np.bincount(indices, minlength=max(parts) + 1)[list(parts)] for indices in selections])


def compute_part_ious(overlaps: np.ndarray) -> np.ndarray:
    """Return the IoU [parts] from `count_part_overlaps`. A part that is absent and not predicted has IoU 1."""
    predicted_counts, true_counts, correct_counts = overlaps
    return np.nan_to_num(_divide_counts(correct_counts, predicted_counts + true_counts - correct_counts), nan=1)


class Metric:
    """Accuracy, mean class accuracy and loss, pooled over all labels. This is the metric of classification.

    Args:
        card: The model's card.
        ignored_classes: The model's classes that `--ignore_labels` excludes.
        regularization_scale: The batch size, over which the reference sums the regularizer in the loss.

    Attributes:
        confusion: Counts of [true, predicted] classes, [S, S].
        cloud_values: For each cloud with a label: `category`, `accuracy`, `loss`, and the `extras` of `update`.
    """

    def __init__(self, card: ModelCard, ignored_classes: Sequence[int] = (), regularization_scale: float = 1) -> None:
        self.card = card
        self.ignored_classes = list(ignored_classes)
        self.regularization_scale = regularization_scale
        self.confusion = np.zeros((card.num_classes, card.num_classes), np.int64)
        self.cloud_values: dict[str, list[float]] = defaultdict(list)
        self._loss_sum = 0.0

    def update(
        self,
        labels: np.ndarray,
        predicted: np.ndarray,
        category: int = 0,
        loss_sum: float = 0.0,
        extras: Mapping[str, float] | None = None,
    ) -> None:
        """Add one cloud.

        Args:
            labels: Its true class indices: [1] for a classifier, else [n]. `IGNORED` entries are skipped.
            predicted: The predicted class indices, of the same shape.
            category: Its category index.
            loss_sum: The sum of the cross-entropy over its labels.
            extras: Any of `regularization` (weighted), `category_loss` and `category_accuracy`.
        """
        is_labeled = labels != IGNORED
        if not is_labeled.all():
            labels = labels[is_labeled]
            predicted = predicted[is_labeled]
        if not len(labels):
            return
        np.add.at(self.confusion.reshape(-1), labels.astype(np.int64) * self.card.num_classes + predicted, 1)
        self._loss_sum += loss_sum
        accuracy = np.count_nonzero(labels == predicted) / len(labels)
        values = {"category": category, "accuracy": accuracy, "loss": loss_sum / len(labels), **(extras or {})}
        for name, value in (values | self._compute_cloud_values(labels, predicted, category)).items():
            self.cloud_values[name].append(float(value))

    def _compute_cloud_values(self, labels: np.ndarray, predicted: np.ndarray, category: int) -> dict[str, float]:
        return {}

    def compute_mean(self, name: str, category: int | None = None) -> float:
        """Return the mean of `cloud_values[name]` over all clouds, or over those of one `category`; 0 without any."""
        values = np.array(self.cloud_values.get(name, []))
        if category is not None and len(values):
            values = values[np.equal(self.cloud_values["category"], category)]
        return float(values.mean()) if len(values) else 0.0

    def count_clouds(self, category: int | None = None) -> int:
        """Return the number of clouds with a label, in total or in one `category`."""
        categories = self.cloud_values["category"]
        return len(categories) if category is None else categories.count(category)

    def compute_cross_entropy(self) -> float:
        """Return the mean cross-entropy per label."""
        return self._loss_sum / max(int(self.confusion.sum()), 1)

    def compute_class_accuracies(self) -> np.ndarray:
        """Return each class's recall [S]; NaN for a class that never occurs."""
        return _divide_counts(np.diag(self.confusion), self.confusion.sum(1))

    def compute_class_ious(self) -> np.ndarray:
        """Return each class's IoU [S]; NaN for one that is ignored, or neither occurs nor is predicted."""
        correct_counts = np.diag(self.confusion)
        ious = _divide_counts(correct_counts, self.confusion.sum(0) + self.confusion.sum(1) - correct_counts)
        ious[self.ignored_classes] = np.nan
        return ious

    def compute_results(self) -> dict[str, float]:
        """Return `loss`, `accuracy` and `class_accuracy`. Segmentation adds `miou`, and parts `class_miou`."""
        return {
            "loss": self.compute_cross_entropy() + self.regularization_scale * self.compute_mean("regularization"),
            "accuracy": float(np.trace(self.confusion) / max(self.confusion.sum(), 1)),
            "class_accuracy": _compute_present_mean(self.compute_class_accuracies()),
        }


class SceneMetric(Metric):
    """Adds the mean IoU over the classes, with counts pooled over all scenes."""

    def compute_results(self) -> dict[str, float]:
        """Return `Metric`'s results and `miou`."""
        return super().compute_results() | {"miou": _compute_present_mean(self.compute_class_ious())}


class PartMetric(Metric):
    """Averages accuracy and IoU over shapes. A shape's `iou` is the mean over its category's parts."""

    def _compute_cloud_values(self, labels: np.ndarray, predicted: np.ndarray, category: int) -> dict[str, float]:
        categories = list(self.card.categories.values()) or [tuple(range(self.card.num_classes))]
        parts = [part for part in categories[category] if part not in self.ignored_classes] or categories[category]
        return {"iou": compute_part_ious(count_part_overlaps(labels, predicted, parts)).mean()}

    def compute_results(self) -> dict[str, float]:
        """Return `Metric`'s results with `accuracy` and `miou` over shapes, and `class_miou` over categories."""
        category_ious = [self.compute_mean("iou", int(category)) for category in set(self.cloud_values["category"])]
        return super().compute_results() | {
            "accuracy": self.compute_mean("accuracy"),
            "miou": self.compute_mean("iou"),
            "class_miou": _compute_present_mean(np.array(category_ious)),
        }
