"""PointNet++ through the trainer, at small sizes."""

import numpy as np
import pytest

import pointnet_tf
from tests.helpers import read_history
from tests.training.helpers import write_class_directories


@pytest.mark.slow
def test_classifier_learns_own_files_resumes_exactly_and_predicts(tmp_path):
    data_directory = write_class_directories(tmp_path / "data", cloud_count=20)
    options = {
        "model": "pointnet2_cls_ssg",
        "data": data_directory,
        "num_point": 64,
        "batch_size": 8,
        "decay_step": 400,
    }
    options |= {"center_counts": (16, 4), "radii": (0.5, 1), "group_sizes": (8, 8)}
    uninterrupted_model = pointnet_tf.train(**options, log_dir=tmp_path / "uninterrupted", max_epoch=16)
    pointnet_tf.train(**options, log_dir=tmp_path / "resumed", max_epoch=3)
    model = pointnet_tf.train(log_dir=tmp_path / "resumed", resume=True, max_epoch=16)
    for actual, expected in zip(model.get_weights(), uninterrupted_model.get_weights(), strict=True):
        np.testing.assert_array_equal(actual, expected)

    metrics = pointnet_tf.evaluate(tmp_path / "resumed", dump_dir=tmp_path / "dump")
    assert metrics["accuracy"] == read_history(tmp_path / "resumed")[-1]["val_accuracy"] == 1
    rod = np.load(data_directory / "rod" / "0.npy")
    prediction = pointnet_tf.predict(model, rod)
    assert prediction.label == "rod"
    np.testing.assert_array_equal(pointnet_tf.predict(model, rod[::-1]).probabilities, prediction.probabilities)
