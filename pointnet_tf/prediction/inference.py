"""From prepared clouds to classes. `predict`, `evaluate` and the last validation of `train` all call `infer_clouds`."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from pointnet_tf.card import IGNORED
from pointnet_tf.console import create_progress_bar
from pointnet_tf.prediction.backend import Backend
from pointnet_tf.prediction.batching import BATCH_POINT_COUNT, Outputs, run_segments
from pointnet_tf.preprocessing.base import Segment
from pointnet_tf.tasks.decoding import compute_log_softmax, decode_logits, get_allowed_classes
from pointnet_tf.tasks.registry import TASKS

READ_AHEAD_POINT_COUNT = 32 * BATCH_POINT_COUNT  # Enough for clouds of similar sizes to share batches.


@dataclasses.dataclass(frozen=True)
class InferenceInput:
    """One prepared cloud. It has R rows: one for a classifier, else one per valid point.

    Attributes:
        segments: From `Preprocessor.list_segments`.
        category: The index of its category, whose parts are then the only candidates.
        labels: The true class indices [R], if the loss is needed.
    """

    segments: Sequence[Segment]
    category: int | None = None
    labels: np.ndarray | None = None

    @property
    def point_count(self) -> int:
        """The number of points that go through the network."""
        return sum(segment.point_count for segment in self.segments)


@dataclasses.dataclass
class InferenceOutput:
    """The result for one cloud.

    Attributes:
        classes: The predicted class indices, int32 [R].
        confidence: Their probabilities, float32 [R].
        loss_sum: The cross-entropy, summed over the labeled rows.
        cloud_outputs: The backend's outputs that describe the whole cloud, with a classifier's `logits` [S].
    """

    classes: np.ndarray
    confidence: np.ndarray
    loss_sum: float = 0.0
    cloud_outputs: Outputs = dataclasses.field(default_factory=dict)


def infer_clouds(
    backend: Backend, inputs: Sequence[InferenceInput], excluded_classes: Sequence[int] = ()
) -> list[InferenceOutput]:
    """Run all `inputs` in shared batches, and return the result of each. `excluded_classes` are never predicted."""
    has_point_labels = TASKS[backend.card.task].has_point_labels
    is_candidate = ~np.isin(np.arange(backend.card.num_classes), excluded_classes)
    is_candidate_by_category = get_allowed_classes(backend.card) & is_candidate

    results = []
    for cloud in inputs:
        row_count = sum(len(segment.rows) for segment in cloud.segments)
        results.append(InferenceOutput(np.empty(row_count, np.int32), np.empty(row_count, np.float32)))
    cloud_indices = [index for index, cloud in enumerate(inputs) for _ in cloud.segments]
    segments = [segment for cloud in inputs for segment in cloud.segments]
    categories = [inputs[index].category or 0 for index in cloud_indices]

    segment_outputs = run_segments(backend, segments, categories, has_point_labels)
    for segment_index, outputs in create_progress_bar(segment_outputs, "Predicting", total=len(segments), delay=1):
        cloud = inputs[cloud_indices[segment_index]]
        result = results[cloud_indices[segment_index]]
        rows = segments[segment_index].rows
        logits = outputs.pop("logits")
        is_allowed = is_candidate if cloud.category is None else is_candidate_by_category[cloud.category]
        result.classes[rows], result.confidence[rows] = decode_logits(logits, is_allowed)
        if cloud.labels is not None:
            result.loss_sum += _sum_cross_entropy(logits, outputs.get("log_probabilities"), cloud.labels[rows])
        if segments[segment_index] is cloud.segments[0]:
            result.cloud_outputs = outputs if has_point_labels else outputs | {"logits": logits[0]}
    return results


def _sum_cross_entropy(logits: np.ndarray, log_probabilities: np.ndarray | None, labels: np.ndarray) -> float:
    if log_probabilities is None:
        log_probabilities = compute_log_softmax(logits)
    labeled_rows = np.flatnonzero(labels != IGNORED)
    return -float(np.atleast_2d(log_probabilities)[labeled_rows, labels[labeled_rows]].sum(dtype=np.float64))
