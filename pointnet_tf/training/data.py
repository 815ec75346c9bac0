"""From the settings to a run's data: the dataset, its split, the fitted card and the examples of both sides."""

import dataclasses
from pathlib import Path

import numpy as np

from pointnet_tf.card import ModelCard
from pointnet_tf.config.commands import TrainSettings
from pointnet_tf.config.groups import NetworkSettings
from pointnet_tf.console import logger
from pointnet_tf.datasets import splits
from pointnet_tf.datasets.discovery import list_input_files
from pointnet_tf.datasets.examples import ExampleDataset
from pointnet_tf.datasets.fingerprint import compute_fingerprint
from pointnet_tf.datasets.fitting import fit_card
from pointnet_tf.datasets.labeled_dataset import LabeledDataset
from pointnet_tf.datasets.registry import open_dataset, validate_dataset_options
from pointnet_tf.datasets.spec import DatasetSpec
from pointnet_tf.errors import UserError
from pointnet_tf.migrations import is_format_1_data_changed
from pointnet_tf.networks.registry import check_task, get_network
from pointnet_tf.tasks.registry import TASKS
from pointnet_tf.training.distribution import check_batch_size
from pointnet_tf.training.initialization import InitialState
from pointnet_tf.training.recipes import DEFAULT_NETWORK, apply_recipe
from pointnet_tf.training.run_directory import SUBDIRECTORY_NAMES, RunDirectory
from pointnet_tf.training.schedules import scale_schedules

MIN_RECOMMENDED_BATCH_SIZE = 8
MIN_RECOMMENDED_STEP_COUNT = 100


@dataclasses.dataclass(frozen=True)
class TrainingData:
    """A run's data, and the settings and card that depend on it.

    Attributes:
        settings: Complete, with the recipe applied and the schedules scaled to the data.
        validation_dataset: The clouds behind `validation_examples`.
        class_counts: The number of training labels of each class, [S].
        fingerprint: A digest of both sides of the split.
    """

    settings: TrainSettings
    card: ModelCard
    dataset: DatasetSpec
    split: splits.TrainingSplit
    training_examples: ExampleDataset
    validation_examples: ExampleDataset
    validation_dataset: LabeledDataset
    class_counts: np.ndarray
    fingerprint: str

    def compute_sampling_weights(self) -> np.ndarray | None:
        """Return the size of each training example's class to the power of -`balance`, or None without `balance`."""
        if not self.settings.balance:
            return None
        labels = self.training_examples.get_cloud_labels()
        return np.bincount(labels)[labels] ** -self.settings.balance


def load_training_data(initial_state: InitialState, run_directory: RunDirectory, replica_count: int) -> TrainingData:
    """Open, split, check and prepare the data, and print what was found. Only the cache is written to."""
    initial_card = initial_state.get_card()
    dataset = _open_training_dataset(initial_state.settings, initial_card)
    if not initial_state.checkpoint:
        _check_directories_disjoint(run_directory, dataset)
    # A TF1 checkpoint does not store its point count.
    inherited = {"num_point": initial_card.num_point} if initial_card and not initial_state.tf1_state else {}
    settings = apply_recipe(initial_state.settings, dataset, inherited)
    check_batch_size(settings.batch_size, replica_count)
    if settings.balance and TASKS[dataset.card.task].has_point_labels:
        raise UserError(f"--balance is for classification, and this data is for {settings.task}; use --class_weights")

    run_config = initial_state.checkpoint.run_config if initial_state.checkpoint else {}
    trained_digests = _get_trained_digests(initial_state, dataset)
    if "trained_on" in run_config:
        split = splits.split_by_names(dataset, settings, run_config["trained_on"])
    else:
        split = splits.split_for_training(dataset, settings, trained_digests)
    fingerprint = compute_fingerprint(split)
    if run_config.get("data_fingerprint", fingerprint) != fingerprint:
        raise _create_changed_data_error(run_directory.path)

    if initial_state.checkpoint:
        assert initial_card
        card = initial_card
    else:
        card = _add_network(fit_card(dataset, split.training, settings, initial_card), settings, initial_card)
    digests = dict.fromkeys([*trained_digests, *splits.compute_digests(split.training)])
    card = card.replace(training_digests=tuple(digests), unfinished_steps=None)

    training_dataset = LabeledDataset(dataset, split.training, card, settings, is_training=True)
    validation_dataset = LabeledDataset(dataset, split.validation, card, settings)
    training_examples = ExampleDataset(training_dataset)
    validation_examples = ExampleDataset(validation_dataset)
    if is_format_1_data_changed(run_config, training_dataset, training_examples, len(validation_examples)):
        raise _create_changed_data_error(run_directory.path)

    data = TrainingData(
        settings=settings,
        card=card,
        dataset=dataset,
        split=split,
        training_examples=training_examples,
        validation_examples=validation_examples,
        validation_dataset=validation_dataset,
        class_counts=training_examples.count_classes(),
        fingerprint=fingerprint,
    )
    print(_format_summary(data), flush=True)
    _check_sizes(data)
    explicit_names = initial_state.settings.model_fields_set
    settings = scale_schedules(settings, explicit_names, len(training_examples), dataset.is_benchmark)
    return dataclasses.replace(data, settings=settings)


def _open_training_dataset(settings: TrainSettings, initial_card: ModelCard | None) -> DatasetSpec:
    network_name = settings.model or DEFAULT_NETWORK
    tasks = list(get_network(network_name).tasks)
    if initial_card:  # The first task is the default.
        tasks.sort(key=lambda task: task != initial_card.task)
    dataset = open_dataset(settings, tasks, initial_card, settings.validation_data, settings.class_names)
    check_task(network_name, dataset.card.task)
    validate_dataset_options(dataset, settings)
    return dataset


def _check_directories_disjoint(run_directory: RunDirectory, dataset: DatasetSpec) -> None:
    """Reject a run directory that would add files to the data, or hide some, since datasets skip run directories."""
    run_path = run_directory.path.resolve()
    for input_path in dataset.input_paths:
        data_path = input_path.resolve()
        is_written_to = any(data_path.is_relative_to(run_path / name) for name in SUBDIRECTORY_NAMES)
        is_new_inside_data = run_path.is_relative_to(data_path) and not run_directory.contains_run()
        if is_written_to or run_path == data_path or (is_new_inside_data and _contains_clouds(run_path)):
            raise UserError(
                f"--log_dir {run_directory.path} would mix the run's files with the data in {input_path}; "
                f"choose a directory of its own, such as {run_directory.path / 'run'}"
            )


def _contains_clouds(directory: Path) -> bool:
    try:
        return directory.is_dir() and bool(list_input_files(directory))
    except UserError:
        return False


def _get_trained_digests(initial_state: InitialState, dataset: DatasetSpec) -> tuple[str, ...]:
    """Return the digests of the clouds that the initial weights were trained on."""
    card = initial_state.get_card()
    if card and card.training_digests:
        return card.training_digests
    trained_names = (initial_state.pretrained_run_config or {}).get("trained_on")
    return splits.convert_names_to_digests(dataset, trained_names) if trained_names else ()


def _create_changed_data_error(run_path: Path) -> UserError:
    return UserError(
        f"the training or validation data differs from what the run in {run_path} used; "
        "restore it, or start a new run with --init_from"
    )


def _add_network(card: ModelCard, settings: TrainSettings, pretrained_card: ModelCard | None) -> ModelCard:
    assert settings.model
    options = settings.select_group(NetworkSettings).get_explicit_values()
    return card.replace(
        network=settings.model,
        options=pretrained_card.options | options if pretrained_card else options,
        requires_fixed_point_count=get_network(settings.model).requires_fixed_point_count,
    )


def _format_summary(data: TrainingData) -> str:
    card = data.card
    example_name = data.validation_dataset.preprocessor.describe_examples()
    sizes = (
        f"{len(data.training_examples)} training {example_name}, "
        f"and {len(data.validation_examples)} in the {data.split.validation_description}"
    )
    class_entries = []
    for name, value, count in zip(
        card.class_names, card.label_values or card.class_names, data.class_counts, strict=True
    ):
        title = name if name == str(value) else f"{name} (label {value})"
        if count or not data.dataset.is_benchmark:  # A subset of a benchmark is missing many classes.
            class_entries.append(f"{title}: {count}")
    lines = [
        f"Found {data.dataset.description}, for {card.task}: {sizes}",
        f"Channels {','.join(card.channels)}; {card.up_axis} up; {card.num_point} points per cloud",
        f"{card.num_classes} classes, with these training labels: {', '.join(class_entries)}",
    ]
    return "\n".join(lines)


def _check_sizes(data: TrainingData) -> None:
    batch_size = data.settings.batch_size
    example_count = len(data.training_examples)
    if data.card.num_classes < 2:
        raise UserError(f"the data has only the class {data.card.class_names[0]}; training needs two or more")
    if example_count < batch_size:
        raise UserError(
            f"{example_count} training clouds are too few for one batch of {batch_size}; lower --batch_size"
        )
    step_count = example_count // batch_size * data.settings.max_epoch
    if step_count < MIN_RECOMMENDED_STEP_COUNT:
        logger.warning(f"This run has only {step_count} steps, and a network needs some hundreds; raise --max_epoch")
    if batch_size < MIN_RECOMMENDED_BATCH_SIZE:
        logger.warning(
            f"Batch norm learns poorly from batches of {batch_size}; prefer {MIN_RECOMMENDED_BATCH_SIZE} or more"
        )
