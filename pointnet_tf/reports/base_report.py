"""What every task's report shares: the log, metrics.json and confusion_matrix.csv."""

import abc
import dataclasses
import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from pointnet_tf.card import ModelCard
from pointnet_tf.config.commands import EvaluateSettings
from pointnet_tf.config.groups import DataSettings
from pointnet_tf.datasets.labeled_dataset import LabeledDataset
from pointnet_tf.datasets.spec import DatasetRecord, DatasetSpec
from pointnet_tf.io.atomic_write import write_csv, write_json, write_lines
from pointnet_tf.prediction.backend import Backend
from pointnet_tf.prediction.evaluation import EvaluatedCloud
from pointnet_tf.reports.dump_directory import DumpDirectory
from pointnet_tf.reports.dump_formats import LOG_FILE_NAME
from pointnet_tf.tasks.metrics import Metric
from pointnet_tf.tasks.registry import TASKS


@dataclasses.dataclass(frozen=True)
class Fold:
    """A model and the data that it is evaluated on. Only cross-validation has more than one.

    Attributes:
        backend: The model.
        spec: The dataset.
        records: Its clouds that are evaluated.
        settings: How they are read.
    """

    backend: Backend
    spec: DatasetSpec
    records: Sequence[DatasetRecord]
    settings: DataSettings

    @functools.cached_property
    def dataset(self) -> LabeledDataset:
        """The records as the model takes them. The first access preprocesses them all, which is slow."""
        return LabeledDataset(self.spec, self.records, self.backend.card, self.settings)

    def list_input_paths(self) -> set[Path]:
        """Return the dataset's roots and the evaluated files, which are never written to."""
        return {*self.spec.input_paths, *(path for record in self.records for path in record.files)}


class Report(abc.ABC):
    """Formats and writes one evaluation. Its log also goes to standard output.

    The constructor raises `UserError` for settings that do not suit the model or the data.

    Args:
        settings: The command's settings.
        folds: What will be evaluated.
        dump: Where the files go.

    Attributes:
        option_names: The settings of `evaluate` that only this task has.
    """

    option_names: ClassVar[tuple[str, ...]] = ()

    def __init__(self, settings: EvaluateSettings, folds: Sequence[Fold], dump: DumpDirectory) -> None:
        self.settings = settings
        self.folds = folds
        self.dump = dump
        self.card: ModelCard = folds[0].backend.card
        self.log_lines: list[str] = []

    def log(self, *lines: str) -> None:
        """Print `lines`, and keep them for the log file."""
        self.log_lines += lines
        print(*lines, sep="\n", flush=True)

    def list_output_paths(self) -> list[Path]:
        """Return the paths that will be written, so that they can be checked before the evaluation."""
        names = [LOG_FILE_NAME, "metrics.json", "confusion_matrix.csv", *self._list_task_file_names()]
        return [self.dump.path / name for name in names]

    @abc.abstractmethod
    def add_cloud(self, fold_index: int, evaluated: EvaluatedCloud) -> None:
        """Write or keep what the report needs of one cloud. Clouds arrive in the order of their dataset."""

    def finish(self, metric: Metric) -> dict[str, Any]:
        """Write the remaining files, given the `metric` over all clouds. Return the contents of metrics.json."""
        details = self._write_task_summary(metric)
        results = metric.compute_results() | details | {"num_point": self.card.num_point}
        names = self.card.class_names
        rows = ([name, *counts] for name, counts in zip(names, metric.confusion.tolist(), strict=True))
        write_csv(self.dump.stage("confusion_matrix.csv"), [["true \\ predicted", *names], *rows])
        write_lines(self.dump.stage(LOG_FILE_NAME), self.log_lines)
        write_json(self.dump.stage("metrics.json"), results)
        return results

    @abc.abstractmethod
    def _list_task_file_names(self) -> list[str]:
        """Return the names of the task's own files."""

    @abc.abstractmethod
    def _write_task_summary(self, metric: Metric) -> dict[str, Any]:
        """Log the results and write the task's remaining files. Return its own entries of metrics.json."""

    def _create_metric(self, fold_index: int) -> Metric:
        """Return an empty metric of the task, for one shape or room."""
        return TASKS[self.card.task].metric_class(self.card, self.folds[fold_index].dataset.ignored_classes)

    def _map_class_names(self, values: np.ndarray) -> dict[str, float | None]:
        """Return `values` [S] by class name, for JSON, where the NaN of an absent class is null."""
        pairs = zip(self.card.class_names, values.tolist(), strict=True)
        return {name: None if math.isnan(value) else value for name, value in pairs}
