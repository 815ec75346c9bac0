"""The metrics and decoding, against cases worked out on paper."""

import numpy as np
import pytest

from pointnet_tf import ModelCard
from pointnet_tf.benchmark_metadata import BENCHMARK_CARDS
from pointnet_tf.tasks.decoding import decode_logits
from pointnet_tf.tasks.metrics import PartMetric, SceneMetric

LABELS = np.array([0, 0, 0, 1, 1, -1])
PREDICTED = np.array([0, 0, 1, 1, 2, 3])
SCENE_CARD = ModelCard("scenes", tuple("abcd"))


def test_pooled_results_exclude_ignored_points_and_absent_classes():
    metric = SceneMetric(SCENE_CARD, regularization_scale=4)
    metric.update(LABELS[:2], PREDICTED[:2], loss_sum=1, extras={"regularization": 0.1})
    metric.update(LABELS[2:], PREDICTED[2:], loss_sum=9, extras={"regularization": 0.3})
    metric.update(LABELS[5:], PREDICTED[5:], extras={"regularization": 100})
    expected = {"loss": 10 / 5 + 4 * 0.2, "accuracy": 3 / 5, "class_accuracy": (2 / 3 + 1 / 2) / 2, "miou": 1 / 3}
    assert metric.compute_results() == pytest.approx(expected)
    np.testing.assert_allclose(metric.compute_class_ious(), [2 / 3, 1 / 3, 0, np.nan])


def test_an_ignored_class_that_is_predicted_has_no_iou():
    metric = SceneMetric(SCENE_CARD, ignored_classes=[2])
    metric.update(LABELS, PREDICTED)
    assert metric.compute_results()["miou"] == pytest.approx(1 / 2)


def test_parts_average_over_shapes_and_an_absent_part_counts_as_one():
    metric = PartMetric(ModelCard("parts", tuple("abcdef"), categories={"chair": (0, 1, 2, 3), "mug": (4, 5)}))
    metric.update(LABELS, PREDICTED, category=0)
    metric.update(np.array([4, 5]), np.array([4, 5]), category=1)
    metric.update(np.array([4, 5]), np.array([4, 4]), category=1)
    chair_iou = (2 / 3 + 1 / 3 + 0 + 1) / 4
    results = metric.compute_results()
    assert results["miou"] == pytest.approx((chair_iou + 1 + 1 / 4) / 3)
    assert results["class_miou"] == pytest.approx((chair_iou + (1 + 1 / 4) / 2) / 2)
    assert results["accuracy"] == pytest.approx((3 / 5 + 1 + 1 / 2) / 3)


def test_only_allowed_classes_are_candidates():
    classes, confidence = decode_logits(np.log([[6.0, 1, 3]]), np.array([False, True, True]))
    assert (classes[0], confidence[0]) == (2, pytest.approx(0.75))


def test_the_accuracy_of_the_references_dump_matches_its_log(extracted_data_directory):
    dump_directory = extracted_data_directory / "s3dis" / "original_inference_dump"
    labels = np.loadtxt(dump_directory / "Area_6_hallway_3_gt.txt", int)
    predicted = np.loadtxt(dump_directory / "Area_6_hallway_3_pred.txt")[:, 7].astype(int)
    metric = SceneMetric(BENCHMARK_CARDS["scenes"])
    metric.update(labels, predicted)
    assert f"{metric.compute_results()['accuracy']:f}" == "0.905640"
