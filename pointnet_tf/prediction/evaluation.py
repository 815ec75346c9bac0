"""Evaluates a backend on a labeled dataset. `evaluate` and the last validation of `train` both use this."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from pointnet_tf.console import create_progress_bar
from pointnet_tf.datasets.labeled_dataset import LabeledCloud, LabeledDataset
from pointnet_tf.prediction.backend import Backend
from pointnet_tf.prediction.inference import READ_AHEAD_POINT_COUNT, InferenceInput, InferenceOutput, infer_clouds
from pointnet_tf.preprocessing.base import Segment
from pointnet_tf.preprocessing.blocks import BlockPreprocessor
from pointnet_tf.tasks.decoding import compute_log_softmax
from pointnet_tf.tasks.metrics import Metric


@dataclasses.dataclass(frozen=True)
class EvaluatedCloud:
    """One cloud's labels and predictions. It has R rows: one for a classifier, else one per evaluated point.

    Attributes:
        index: Its index in the dataset.
        cloud: Its name, category and prepared arrays.
        segments: What the network received.
        point_indices: For a segmenter, each row's index in the cloud that `LabeledDataset.read_cloud` returns, [R].
        labels: The true class indices [R].
        output: The predictions.
    """

    index: int
    cloud: LabeledCloud
    segments: Sequence[Segment]
    point_indices: np.ndarray
    labels: np.ndarray
    output: InferenceOutput


def evaluate_dataset(
    backend: Backend,
    dataset: LabeledDataset,
    metric: Metric,
    excluded_classes: Sequence[int] = (),
    sampling_seed: int | None = None,
) -> Iterator[EvaluatedCloud]:
    """Predict every cloud of `dataset`, add it to `metric`, and yield it, in order.

    Args:
        excluded_classes: Classes that are never predicted.
        sampling_seed: If set, scenes are evaluated on the reference's samples of each block, not on every point.
    """
    pending: list[tuple[int, LabeledCloud, InferenceInput, np.ndarray]] = []
    pending_point_count = 0
    for index in create_progress_bar(range(len(dataset)), "Evaluating"):
        cloud = dataset[index]
        inference_input, point_indices = _create_input(dataset, cloud, sampling_seed)
        pending.append((index, cloud, inference_input, point_indices))
        pending_point_count += inference_input.point_count
        if pending_point_count < READ_AHEAD_POINT_COUNT and index + 1 < len(dataset):
            continue
        outputs = infer_clouds(backend, [entry[2] for entry in pending], excluded_classes)
        for (cloud_index, cloud, inference_input, point_indices), output in zip(pending, outputs, strict=True):
            labels = inference_input.labels
            assert labels is not None
            metric.update(labels, output.classes, cloud.category, output.loss_sum, _get_extras(output, cloud.category))
            yield EvaluatedCloud(cloud_index, cloud, inference_input.segments, point_indices, labels, output)
        pending = []
        pending_point_count = 0


def _create_input(
    dataset: LabeledDataset, cloud: LabeledCloud, sampling_seed: int | None
) -> tuple[InferenceInput, np.ndarray]:
    point_indices = cloud.arrays["point_indices"]
    if sampling_seed is not None and isinstance(dataset.preprocessor, BlockPreprocessor):
        segments, rows = dataset.preprocessor.list_sampled_segments(cloud.name, cloud.arrays, sampling_seed)
        return InferenceInput(segments, cloud.category, cloud.labels[rows]), point_indices[rows]
    return InferenceInput(dataset.preprocessor.list_segments(cloud.arrays), cloud.category, cloud.labels), point_indices


def _get_extras(output: InferenceOutput, category: int) -> dict[str, float]:
    extras = {}
    if "regularization" in output.cloud_outputs:
        extras["regularization"] = float(output.cloud_outputs["regularization"])
    if "category_logits" in output.cloud_outputs:
        category_logits = output.cloud_outputs["category_logits"]
        extras["category_loss"] = -float(compute_log_softmax(category_logits)[category])
        extras["category_accuracy"] = float(category_logits.argmax() == category)
    return extras
