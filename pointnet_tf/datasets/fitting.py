"""Fits a run's model card on its training records."""

from collections.abc import Sequence

from pointnet_tf.card import ModelCard
from pointnet_tf.config.commands import TrainSettings
from pointnet_tf.config.groups import PreprocessingSettings
from pointnet_tf.console import logger
from pointnet_tf.datasets.labels import Label
from pointnet_tf.datasets.matching import fold_ignored_labels, is_listed
from pointnet_tf.datasets.spec import DatasetRecord, DatasetSpec
from pointnet_tf.errors import format_names
from pointnet_tf.io.fields import resolve_channel_names
from pointnet_tf.preprocessing.fitting import fit_preprocessor
from pointnet_tf.tasks.registry import TASKS


def fit_card(
    dataset: DatasetSpec,
    training_records: Sequence[DatasetRecord],
    settings: TrainSettings,
    pretrained_card: ModelCard | None = None,
) -> ModelCard:
    """Return the dataset's card with the run's point count, fitted preprocessor and ignored labels.

    Args:
        pretrained_card: The card of `--init_from`, whose preprocessing is kept.
    """
    overrides = settings.select_group(PreprocessingSettings)
    if overrides.channels:
        overrides = overrides.replace(channels=resolve_channel_names(overrides.channels))
    # The quarters of a scene share its summary.
    summaries = {id(record.summary): record.summary for record in training_records if record.summary}.values()
    statistics = [] if dataset.conventions.is_preprocessed else [summary.statistics for summary in summaries]

    card = dataset.card.replace(num_point=settings.num_point, ignored_labels=_list_ignored_labels(dataset, settings))
    card = fit_preprocessor(TASKS[card.task].preprocessor_class, card, statistics, overrides, pretrained_card)
    # Fine-tuning on a benchmark keeps the pretrained orientation, so later files need the benchmark's own up axis.
    if not statistics and not card.converts_up_axis and card.up_axis != dataset.card.up_axis:
        card = card.replace(files_up_axis=dataset.card.up_axis)
    return card


def _list_ignored_labels(dataset: DatasetSpec, settings: TrainSettings) -> list[str]:
    """Return `--ignore_labels` and the test-only labels, also by name, since other data may renumber them."""
    label_names = dataset.get_label_names()
    labels: set[Label] = set(label_names)
    if not dataset.conventions.is_benchmark:
        labels.update(
            label for load in dataset.splits.values() for record in load() for label in record.get_label_counts()
        )
    spellings = fold_ignored_labels([*map(str, labels), *label_names.values(), *map(str, dataset.absent_labels)])
    # Labels that mark absence are excluded anyway.
    spellings.update(("", "nan"), (label for label in settings.ignore_labels if label.startswith("-")))
    if unknown_labels := [label for label in settings.ignore_labels if not is_listed(label, None, spellings)]:
        logger.warning(f"--ignore_labels names {format_names(unknown_labels)}, which this data does not have")
    if dataset.test_only_labels:
        logger.warning(
            "Excluding a few validation or test points whose labels no training point has: "
            + format_names(dataset.test_only_labels, 20)
        )

    ignored_labels = [*settings.ignore_labels, *map(str, dataset.test_only_labels)]
    folded_labels = fold_ignored_labels(ignored_labels)
    ignored_labels += [
        name
        for label, name in label_names.items()
        if is_listed(label, None, folded_labels) and name not in dataset.card.class_names
    ]
    return list(dict.fromkeys(ignored_labels))
