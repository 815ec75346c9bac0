"""The wording of the reference's training logs, which scripts parse."""

import os
from collections.abc import Mapping
from typing import Any, ClassVar

from pointnet_tf.card import TaskName
from pointnet_tf.tasks.metrics import Metric

_PART_TERM_TITLES = {
    "category_loss": "Label Mean_loss",
    "category_accuracy": "Label Accuracy",
    "cross_entropy": "Seg Mean_loss",
    "accuracy": "Seg Accuracy",
}


def format_namespace(settings: Mapping[str, Any]) -> str:
    """Return the first line of the reference's logs: `settings` as argparse prints them."""
    values = {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in settings.items()}
    assignments = ", ".join(f"{name}={values[name]!r}" for name in sorted(values))
    return f"Namespace({assignments})"


def format_results(results: Mapping[str, float]) -> list[str]:
    """Return the reference's lines for the `results` of a `Metric`."""
    return [
        f"eval mean loss: {results['loss']:f}",
        f"eval accuracy: {results['accuracy']:f}",
        f"eval avg class acc: {results['class_accuracy']:f}",
    ]


class TrainingLogFormat:
    """The log of the reference's sem_seg/train.py, and the base of the other tasks' logs.

    Attributes:
        validates_first: Whether the reference also validates before the first epoch.
        copy_paths: Other paths at which the reference writes the log, relative to the run directory.
    """

    validates_first: ClassVar[bool] = False
    copy_paths: ClassVar[tuple[str, ...]] = ()

    def format_epoch_header(self, epoch: int, epoch_count: int) -> list[str]:
        """Return the lines that start `epoch`, which counts from 0."""
        return [f"**** EPOCH {epoch:03d} ****"]

    def format_training_section(self, section_index: int, means: Mapping[str, float]) -> list[str]:
        """Return the lines of one section of an epoch, given the mean of each term of the loss, and of `accuracy`."""
        separator = self._format_separator(section_index)
        return [separator, f"mean loss: {means['loss']:f}", f"accuracy: {means['accuracy']:f}"]

    def format_validation(self, metric: Metric, file_count: int) -> list[str]:
        """Return the lines of one validation. `file_count` is the number of HDF5 files of the split, or 1."""
        return ["----", *format_results(metric.compute_results())]

    def _format_separator(self, file_index: int) -> str:
        return "----"


class ClassificationLogFormat(TrainingLogFormat):
    """The log of the reference's train.py, which numbers its HDF5 files."""

    def format_validation(self, metric: Metric, file_count: int) -> list[str]:
        """Return one separator per file, then the results."""
        separators = [self._format_separator(file_index) for file_index in range(file_count)]
        return separators + format_results(metric.compute_results())

    def _format_separator(self, file_index: int) -> str:
        return f"----{file_index}-----"


class PartLogFormat(TrainingLogFormat):
    """The log of the reference's part_seg/train.py."""

    validates_first = True
    copy_paths = ("logs/log.txt",)

    def format_epoch_header(self, epoch: int, epoch_count: int) -> list[str]:
        """Return a blank line and the header."""
        return ["", f">>> Training for the epoch {epoch}/{epoch_count} ..."]

    def format_training_section(self, section_index: int, means: Mapping[str, float]) -> list[str]:
        """Return the total loss, then each term that the network has."""
        return _format_part_terms("Training", means)

    def format_validation(self, metric: Metric, file_count: int) -> list[str]:
        """Return the terms over all shapes, then the accuracies of each category that has a shape."""
        means = {term: metric.compute_mean(term) for term in _PART_TERM_TITLES if metric.cloud_values.get(term)}
        means["cross_entropy"] = metric.compute_mean("loss")
        means["loss"] = metric.compute_results()["loss"]
        lines = ["", "<<< Testing on the test dataset ...", *_format_part_terms("Testing", means)]
        accuracy_terms = [term for term in ("category_accuracy", "accuracy") if term in means]
        for category, name in enumerate(metric.card.categories):
            if shape_count := metric.count_clouds(category):
                lines += ["", f"\t\tCategory {name} Object Number: {shape_count}"]
                for term in accuracy_terms:
                    accuracy = metric.compute_mean(term, category)
                    lines.append(f"\t\tCategory {name} {_PART_TERM_TITLES[term]}: {accuracy:f}")
        return lines


def _format_part_terms(phase: str, means: Mapping[str, float]) -> list[str]:
    term_lines = [f"\t\t{phase} {title}: {means[term]:f}" for term, title in _PART_TERM_TITLES.items() if term in means]
    return [f"\t{phase} Total Mean_loss: {means['loss']:f}", *term_lines]


TRAINING_LOG_FORMATS: dict[TaskName, TrainingLogFormat] = {
    "classification": ClassificationLogFormat(),
    "parts": PartLogFormat(),
    "scenes": TrainingLogFormat(),
}
