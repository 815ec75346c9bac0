"""The files of the reference's evaluate.py, and the robustness curves."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from pointnet_tf.card import IGNORED
from pointnet_tf.config.commands import EvaluateSettings
from pointnet_tf.console import create_progress_bar
from pointnet_tf.datasets.spec import TEST
from pointnet_tf.io.atomic_write import write_csv, write_lines
from pointnet_tf.io.sanitize import sanitize_filename, truncate_utf8
from pointnet_tf.prediction.evaluation import EvaluatedCloud
from pointnet_tf.reports.base_report import Fold, Report
from pointnet_tf.reports.confusion_plot import plot_confusion
from pointnet_tf.reports.dump_directory import DumpDirectory
from pointnet_tf.reports.dump_formats import ERROR_IMAGE_PATTERN
from pointnet_tf.reports.plots import Panel, plot_clouds, plot_three_views
from pointnet_tf.reports.robustness import RobustnessResult, measure_robustness, plot_robustness
from pointnet_tf.reports.training_log import format_results
from pointnet_tf.tasks.metrics import Metric

MAX_EXAMPLE_COUNT = 40
_MAX_CLASS_NAME_BYTES = 80  # A file name contains two of them.


class ClassificationReport(Report):
    """Writes pred_label.txt and confusion_matrix.png, and the files of `--visu` and `--robustness`."""

    option_names = ("num_votes", "robustness")

    def __init__(self, settings: EvaluateSettings, folds: Sequence[Fold], dump: DumpDirectory) -> None:
        super().__init__(settings, folds, dump)
        [self._fold] = folds
        self._labels: list[int] = []
        self._predicted: list[int] = []
        self._samples: list[np.ndarray] = []  # Each [num_point, K], kept only if an option needs them.

    def add_cloud(self, fold_index: int, evaluated: EvaluatedCloud) -> None:
        """Keep the cloud's true and predicted class, unless its label is ignored."""
        if evaluated.labels[0] == IGNORED:
            return
        self._labels.append(int(evaluated.labels[0]))
        self._predicted.append(int(evaluated.output.classes[0]))
        if self.settings.visu or self.settings.robustness:
            preprocessor = self._fold.dataset.preprocessor
            points, _ = preprocessor.sample_validation_example(evaluated.cloud.arrays, 0, self.card.num_point)
            self._samples.append(points)

    def _list_task_file_names(self) -> list[str]:
        names = ["pred_label.txt", "confusion_matrix.png"]
        if self.settings.visu:
            # The names of the error images depend on the predictions, so any existing one may be replaced.
            names += [name for name in self.dump.list_file_names() if re.fullmatch(ERROR_IMAGE_PATTERN, name)]
            names.append("examples.png")
        if self.settings.robustness:
            names += ["robustness.csv", "robustness.png"]
        return names

    def _write_task_summary(self, metric: Metric) -> dict[str, Any]:
        class_accuracies = metric.compute_class_accuracies()
        self.log(*(f"----{file_index}----" for file_index in range(self._fold.spec.file_counts.get(TEST, 1))))
        self.log(*format_results(metric.compute_results()))
        for name, accuracy in zip(self.card.class_names, class_accuracies, strict=True):
            self.log(f"{name:>10}:\t{accuracy:0.3f}")
        pairs = zip(self._predicted, self._labels, strict=True)
        write_lines(self.dump.stage("pred_label.txt"), (f"{predicted}, {label}" for predicted, label in pairs))
        self.dump.plot("confusion_matrix.png", plot_confusion, metric.confusion, self.card.class_names)
        if self.settings.visu:
            self._plot_errors()
            self._plot_examples()
        if self.settings.robustness:
            self._write_robustness()
        return {
            "num_votes": self.settings.num_votes,
            "count": metric.count_clouds(),
            "per_class": self._map_class_names(class_accuracies),
        }

    def _plot_errors(self) -> None:
        """Write the reference's image of each misclassified cloud."""
        names = [truncate_utf8(sanitize_filename(name), _MAX_CLASS_NAME_BYTES) for name in self.card.class_names]
        error_indices = np.flatnonzero(np.not_equal(self._labels, self._predicted))
        for error_number, index in enumerate(create_progress_bar(error_indices, "Plotting errors")):
            file_name = f"{error_number}_label_{names[self._labels[index]]}_pred_{names[self._predicted[index]]}.jpg"
            self.dump.plot(file_name, plot_three_views, self._samples[index][:, :3], self.card.up_axis)

    def _plot_examples(self) -> None:
        """Plot the first cloud of each class."""
        names = self.card.class_names
        panels = []
        for index in np.unique(self._labels, return_index=True)[1][:MAX_EXAMPLE_COUNT]:
            title = f"{names[self._labels[index]]}, predicted {names[self._predicted[index]]}"
            panels.append(Panel(title, self._samples[index][:, :3]))
        self.dump.plot("examples.png", plot_clouds, panels, self.card.up_axis)

    def _write_robustness(self) -> None:
        points = np.stack(self._samples)
        self._samples.clear()
        preprocessor = self._fold.dataset.preprocessor
        results = measure_robustness(
            self._fold.backend, preprocessor, points, np.array(self._labels), self.settings.seed
        )
        write_csv(self.dump.stage("robustness.csv"), [RobustnessResult._fields, *results])
        self.dump.plot("robustness.png", plot_robustness, results)
