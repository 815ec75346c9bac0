"""What `predict` returns for one cloud."""

import abc
import dataclasses
from collections import Counter
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from pointnet_tf.card import IGNORED, ModelCard
from pointnet_tf.config.commands import PredictSettings
from pointnet_tf.errors import UserError
from pointnet_tf.io.atomic_write import write_json, write_npy
from pointnet_tf.io.cloud import Cloud
from pointnet_tf.io.labeled_output import LABELED_SUFFIXES, PointLabels, write_labeled_cloud
from pointnet_tf.prediction.inference import InferenceOutput
from pointnet_tf.prediction.palette import create_palette
from pointnet_tf.tasks.decoding import compute_log_softmax, create_label_table
from pointnet_tf.tasks.registry import TASKS


@dataclasses.dataclass(frozen=True)
class Prediction(abc.ABC):
    """A model's result for one cloud.

    Attributes:
        card: The model's card.
        cloud: The input, with `up_axis` set to the axis that was taken to be vertical.
        suffixes: The file types that `write` supports.
        is_one_row: Whether the whole result fits in one row of a table, so that many can share a file.
    """

    card: ModelCard = dataclasses.field(repr=False)
    cloud: Cloud = dataclasses.field(repr=False)
    suffixes: ClassVar[tuple[str, ...]]
    is_one_row: ClassVar[bool]

    @classmethod
    @abc.abstractmethod
    def from_output(
        cls,
        card: ModelCard,
        cloud: Cloud,
        point_indices: np.ndarray,
        output: InferenceOutput,
        settings: PredictSettings,
    ) -> Self:
        """Return the result for `cloud`, given the `output` for its valid points at `point_indices`."""

    @staticmethod
    @abc.abstractmethod
    def get_default_suffix(settings: PredictSettings) -> str:
        """Return the file type that is written into an output directory."""

    @abc.abstractmethod
    def write(self, path: Path) -> None:
        """Write the result in the format of the suffix of `path`, which is one of `suffixes`."""

    @property
    def file(self) -> str:
        """The input's path or name."""
        return self.cloud.source

    @property
    def num_points(self) -> int:
        """The number of points in the input."""
        return len(self.cloud)

    def to_json(self) -> dict[str, Any]:
        """Return the line that `--json` prints."""
        return {"file": self.file, "num_points": self.num_points}


@dataclasses.dataclass(frozen=True)
class ClassPrediction(Prediction):
    """A classifier's result.

    Attributes:
        probabilities: One per class of the card, [S].
        top: The most probable labels with their probabilities, in descending order.
        embedding: The global feature [C], if it was requested.
    """

    probabilities: np.ndarray = dataclasses.field(repr=False)
    top: list[tuple[str | int, float]]
    embedding: np.ndarray | None = dataclasses.field(default=None, repr=False)
    suffixes = (".json", ".npy")
    is_one_row = True

    @classmethod
    def from_output(
        cls,
        card: ModelCard,
        cloud: Cloud,
        point_indices: np.ndarray,
        output: InferenceOutput,
        settings: PredictSettings,
    ) -> Self:
        """Rank the classes. Labels that were numbers in training are numbers here."""
        if settings.embedding and "global_feature" not in output.cloud_outputs:
            raise UserError(
                "--embedding needs the `global_feature`, which an export does not have; use the .keras model, and for "
                "your own network pass that tensor to `assemble`"
            )
        embedding = output.cloud_outputs["global_feature"] if settings.embedding else None
        values = card.label_values
        labels = values if values and card.class_names == tuple(map(str, values)) else card.class_names
        probabilities = np.exp(compute_log_softmax(output.cloud_outputs["logits"]))
        ranking = np.argsort(-probabilities, kind="stable")[: settings.top]
        top = [(labels[index], float(probabilities[index])) for index in ranking]
        return cls(card, cloud, probabilities, top, embedding)

    @staticmethod
    def get_default_suffix(settings: PredictSettings) -> str:
        """Return `.npy` for embeddings, else `.json`."""
        return ".npy" if settings.embedding else ".json"

    @property
    def label(self) -> str | int:
        """The most probable label."""
        return self.top[0][0]

    @property
    def probability(self) -> float:
        """The probability of `label`."""
        return self.top[0][1]

    def __str__(self) -> str:
        return ", ".join(f"{label} {probability:.3f}" for label, probability in self.top)

    def to_json(self) -> dict[str, Any]:
        """Add `label`, `probability`, `top` and any `embedding`."""
        top = [{"label": label, "probability": probability} for label, probability in self.top]
        embedding = {} if self.embedding is None else {"embedding": self.embedding.tolist()}
        return super().to_json() | top[0] | {"top": top} | embedding

    def write(self, path: Path) -> None:
        """Write JSON, or as `.npy` the embedding if there is one, else the probabilities."""
        if path.suffix.lower() == ".npy":
            write_npy(path, self.probabilities if self.embedding is None else self.embedding)
        else:
            write_json(path, self.to_json())


@dataclasses.dataclass(frozen=True)
class PointPrediction(Prediction):
    """A segmenter's result, in the order of the input's points.

    Attributes:
        classes: Each point's index in the card's classes, or -1 for an invalid point, [N].
        confidence: The probability of that class, [N].
    """

    classes: np.ndarray = dataclasses.field(repr=False)
    confidence: np.ndarray = dataclasses.field(repr=False)
    suffixes = LABELED_SUFFIXES
    is_one_row = False

    @classmethod
    def from_output(
        cls,
        card: ModelCard,
        cloud: Cloud,
        point_indices: np.ndarray,
        output: InferenceOutput,
        settings: PredictSettings,
    ) -> Self:
        """Scatter the predictions of the valid points over the whole cloud."""
        if len(point_indices) == len(cloud):
            return cls(card, cloud, output.classes, output.confidence)
        classes = np.full(len(cloud), IGNORED, np.int32)
        confidence = np.zeros(len(cloud), np.float32)
        classes[point_indices] = output.classes
        confidence[point_indices] = output.confidence
        return cls(card, cloud, classes, confidence)

    @staticmethod
    def get_default_suffix(settings: PredictSettings) -> str:
        """Return the suffix of `--format`."""
        return f".{settings.format}"

    @property
    def labels(self) -> np.ndarray:
        """Each point's label, as the training files had it, [N]."""
        return create_label_table(self.card)[self.classes]

    def count_points(self) -> dict[str, int]:
        """Return the number of points of each predicted class name, in descending order."""
        class_counts = np.bincount(self.classes[self.classes != IGNORED], minlength=self.card.num_classes)
        counts: Counter[str] = Counter()
        for name, count in zip(self.card.class_names, class_counts.tolist(), strict=True):
            counts[name] += count
        return {name: count for name, count in counts.most_common() if count}

    def __str__(self) -> str:
        return ", ".join(f"{count} points of {name}" for name, count in self.count_points().items())

    def to_json(self) -> dict[str, Any]:
        """Add `counts`."""
        return super().to_json() | {"counts": self.count_points()}

    def write(self, path: Path) -> None:
        """Write the input with its labels, or as `.npy` the labels alone."""
        class_values = create_label_table(self.card)[:-1].tolist()
        point_labels = PointLabels(
            values=self.labels,
            is_labeled=self.classes != IGNORED,
            colors=create_palette(self.card)[self.classes],
            names=dict(zip(class_values, self.card.class_names, strict=True)),
            are_class_indices=self.card.label_values is None,
        )
        write_labeled_cloud(path, self.cloud, point_labels)


def get_prediction_class(card: ModelCard) -> type[Prediction]:
    """Return the type of the results of the card's model."""
    return PointPrediction if TASKS[card.task].has_point_labels else ClassPrediction
