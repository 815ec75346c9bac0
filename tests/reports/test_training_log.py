from pathlib import Path

import numpy as np

from pointnet_tf import ModelCard
from pointnet_tf.reports.training_log import TRAINING_LOG_FORMATS, format_namespace
from pointnet_tf.tasks.metrics import Metric, PartMetric

MEANS = {"loss": 1.5, "accuracy": 0.25, "cross_entropy": 1.25, "orthogonality_loss": 9.0}


def test_namespace_is_sorted_and_shows_paths_as_strings():
    assert format_namespace({"b": Path("log"), "a": 1}) == "Namespace(a=1, b='log')"


def test_classification_and_scene_logs_differ_in_their_separators():
    metric = Metric(ModelCard("classification", ("a", "b")))
    metric.update(np.array([0, 0, 0, 1]), np.array([0, 0, 0, 0]), loss_sum=2)
    result_lines = ["eval mean loss: 0.500000", "eval accuracy: 0.750000", "eval avg class acc: 0.500000"]
    section_lines = ["mean loss: 1.500000", "accuracy: 0.250000"]
    classification = TRAINING_LOG_FORMATS["classification"]
    assert classification.format_epoch_header(7, 250) == ["**** EPOCH 007 ****"]
    assert classification.format_training_section(3, MEANS) == ["----3-----", *section_lines]
    assert classification.format_validation(metric, 2) == ["----0-----", "----1-----", *result_lines]
    assert TRAINING_LOG_FORMATS["scenes"].format_training_section(3, MEANS) == ["----", *section_lines]
    assert TRAINING_LOG_FORMATS["scenes"].format_validation(metric, 2) == ["----", *result_lines]


def test_part_log_has_the_terms_of_the_network_and_the_categories_that_occur():
    log_format = TRAINING_LOG_FORMATS["parts"]
    assert log_format.format_training_section(0, MEANS) == [
        "\tTraining Total Mean_loss: 1.500000",
        "\t\tTraining Seg Mean_loss: 1.250000",
        "\t\tTraining Seg Accuracy: 0.250000",
    ]
    card = ModelCard("parts", ("a", "b", "c"), categories={"mug": (0,), "chair": (1, 2)})
    metric = PartMetric(card, regularization_scale=4)
    extras = {"regularization": 0.25, "category_loss": 0.125, "category_accuracy": 1}
    metric.update(np.array([1, 2]), np.array([1, 1]), category=1, loss_sum=4, extras=extras)
    assert log_format.format_validation(metric, 1) == [
        "",
        "<<< Testing on the test dataset ...",
        "\tTesting Total Mean_loss: 3.000000",
        "\t\tTesting Label Mean_loss: 0.125000",
        "\t\tTesting Label Accuracy: 1.000000",
        "\t\tTesting Seg Mean_loss: 2.000000",
        "\t\tTesting Seg Accuracy: 0.500000",
        "",
        "\t\tCategory chair Object Number: 1",
        "\t\tCategory chair Label Accuracy: 1.000000",
        "\t\tCategory chair Seg Accuracy: 0.500000",
    ]
