"""What a run starts from: random weights, a pretrained model, its own checkpoint or a TF1 checkpoint."""

import contextlib
import dataclasses
import random
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import keras

import tf_util
from pointnet_tf.card import ModelCard
from pointnet_tf.config.base import expand_path, is_path
from pointnet_tf.config.commands import TrainSettings
from pointnet_tf.console import logger
from pointnet_tf.errors import UserError, format_names
from pointnet_tf.io.fields import resolve_channel_names
from pointnet_tf.io.run_files import CHECKPOINT_DIRECTORY_NAME, read_run_config
from pointnet_tf.io.text import resolve_names
from pointnet_tf.migrations import Json
from pointnet_tf.networks.end_points import card_of, get_logits_scope, has_card
from pointnet_tf.networks.registry import NETWORKS, build_model
from pointnet_tf.tf1.checkpoint import find_checkpoint
from pointnet_tf.tf1.restore import TrainingState, import_checkpoint
from pointnet_tf.training.checkpoints import Checkpoint, TrainerState, load_latest_checkpoint
from pointnet_tf.training.run_config import merge_resumed_settings
from pointnet_tf.training.run_directory import LOG_FILE_NAME, RunDirectory
from pointnet_tf.training.steps import StepFunctions


@dataclasses.dataclass(frozen=True)
class InitialState:
    """The start of a run.

    Attributes:
        settings: The user's, with those that the checkpoint or the pretrained model determines.
        checkpoint: The run's own, if it resumes.
        pretrained_model: The model of `--init_from`, or of the TF1 checkpoint that is continued.
        pretrained_run_config: The config.json beside that model, if there is one.
        tf1_state: The step and optimizer state of the TF1 checkpoint that is continued.
    """

    settings: TrainSettings
    checkpoint: Checkpoint | None = None
    pretrained_model: keras.Model | None = None
    pretrained_run_config: Json | None = None
    tf1_state: TrainingState | None = None

    def get_card(self) -> ModelCard | None:
        """Return the card of the resumed run or of the pretrained model."""
        if self.checkpoint:
            return ModelCard.from_json(self.checkpoint.run_config["card"])
        return card_of(self.pretrained_model) if self.pretrained_model else None

    def restore_variables(self, steps: StepFunctions) -> TrainerState:
        """Assign the initial values of the model and the optimizer of `steps`, and return the trainer's state."""
        if self.checkpoint:
            self.checkpoint.restore_variables(steps.variables)
            return self.checkpoint.trainer_state
        if self.pretrained_model:
            _copy_weights(self.pretrained_model, steps.model, requires_all=self.tf1_state is not None)
        if self.tf1_state:
            self.tf1_state.restore(steps.model, steps.optimizer)
            return TrainerState(self.tf1_state.step)
        return TrainerState()


def find_initial_state(
    settings: TrainSettings,
    run_directory: RunDirectory,
    load_model: Callable[[Any], keras.Model],
    list_model_files: Callable[[Any], Sequence[Path]],
) -> InitialState:
    """Check that the run may use `run_directory`, and return what it starts from.

    Args:
        load_model: Returns the model that `--init_from` names.
        list_model_files: Returns that model's files.
    """
    if settings.resume and settings.overwrite:
        raise UserError("--resume and --overwrite contradict each other; pass one")
    settings = _resolve_name_lists(settings)
    if settings.resume:
        checkpoint = load_latest_checkpoint(run_directory.path / CHECKPOINT_DIRECTORY_NAME)
        if not checkpoint:
            return _continue_tf1_checkpoint(settings, run_directory)
        run_directory.check_foreign_files()
        return InitialState(merge_resumed_settings(settings, checkpoint.run_config), checkpoint)
    if settings.init_from is None:
        run_directory.check_new_run(settings.overwrite)
        return InitialState(settings)

    model_files = list_model_files(settings.init_from)
    run_directory.check_new_run(settings.overwrite, model_files)
    model = load_model(settings.init_from)
    run_config = read_run_config(model_files[0].parent) if model_files else None
    return InitialState(_inherit_network(settings, model), pretrained_model=model, pretrained_run_config=run_config)


def _resolve_name_lists(settings: TrainSettings) -> TrainSettings:
    """Replace each file of names by its contents, since the file may change before the run resumes."""
    if settings.channels:
        settings = settings.replace(channels=resolve_channel_names(settings.channels))
    if settings.test_rooms and expand_path(settings.test_rooms[0]).is_file():  # A room's name may end in .txt too.
        settings = settings.replace(test_rooms=resolve_names(settings.test_rooms))
    return settings


def _continue_tf1_checkpoint(settings: TrainSettings, run_directory: RunDirectory) -> InitialState:
    has_path = is_path(settings.init_from)
    path = expand_path(settings.init_from) if has_path else run_directory.path
    if not find_checkpoint(path):
        raise UserError(f"{run_directory.path} contains nothing to resume; check --log_dir, or omit --resume to start")
    if path == run_directory.path and not run_directory.contains_run():
        run_directory.check_foreign_files(continued_names=[LOG_FILE_NAME])  # The reference's log is appended to.
    else:
        run_directory.check_new_run(overwrite=False)

    model, report_lines = import_checkpoint(path)
    state = TrainingState(path)
    if state.optimizer:
        if settings.get_explicit_values().get("optimizer", state.optimizer) != state.optimizer:
            raise UserError(f"{path} was trained with {state.optimizer}, not {settings.optimizer}; omit --optimizer")
        settings = settings.replace(optimizer=state.optimizer)
    optimizer_text = f"its {state.optimizer} state" if state.optimizer else "a new optimizer, since it stores none"
    logger.info("\n".join([*report_lines[:2], f"Continuing from step {state.step} with {optimizer_text}"]))
    return InitialState(_inherit_network(settings, model), pretrained_model=model, tf1_state=state)


def _create_architecture_error(model: keras.Model, cause: str) -> UserError:
    return UserError(
        f"--init_from cannot rebuild the model {model.name}: {cause}; only the networks {', '.join(NETWORKS)} can be "
        "fine-tuned here, so train this one with model.fit"
    )


def _inherit_network(settings: TrainSettings, model: keras.Model) -> TrainSettings:
    if not has_card(model) or card_of(model).network not in NETWORKS:
        raise _create_architecture_error(model, "it has its own architecture")
    card = card_of(model)
    if settings.model not in (None, card.network):
        raise UserError(f"--init_from is a {card.network}, not a {settings.model}; omit --model")
    options = {name: value for name, value in card.options.items() if name in TrainSettings.model_fields}
    return settings.apply_defaults(options | {"model": card.network})


@contextlib.contextmanager
def seed_initializers(seed: int) -> Iterator[None]:
    """Make the layers that are created in the block a function of `seed`, and then restore the program's own state.

    Keras takes the default seed of each initializer and of each dropout layer from Python's `random`.
    """
    previous_state = random.getstate()
    random.seed(seed)
    try:
        yield
    finally:
        random.setstate(previous_state)


def _get_weight_shapes(model: keras.Model) -> set[tuple[str, tuple[int, ...]]]:
    return {(name, tuple(weight.shape)) for name, weight in tf_util.scoped_weights(model).items()}


def _get_scopes(weight_shapes: set[tuple[str, tuple[int, ...]]]) -> set[str]:
    return {name.rpartition("/")[0] for name, _ in weight_shapes}


def _copy_weights(pretrained_model: keras.Model, model: keras.Model, requires_all: bool) -> None:
    """Copy every weight except those of layers that other classes, categories or options make new."""
    pretrained_card = card_of(pretrained_model)
    pretrained_shapes = _get_weight_shapes(pretrained_model)
    shapes = _get_weight_shapes(model)
    # Other options can explain a difference, so the network that the card names is built only to rule that out.
    if _get_scopes(pretrained_shapes ^ shapes) - {get_logits_scope(model)}:
        with seed_initializers(0):
            differing_scopes = _get_scopes(pretrained_shapes ^ _get_weight_shapes(build_model(pretrained_card)))
        if differing_scopes:
            cause = f"it differs from {pretrained_card.network} in {format_names(sorted(differing_scopes))}"
            raise _create_architecture_error(pretrained_model, cause)

    new_scopes = _get_scopes(shapes - pretrained_shapes)
    if new_scopes and requires_all:
        raise UserError(
            f"the checkpoint's {format_names(sorted(new_scopes))} does not match this data; use --init_from alone"
        )
    if pretrained_card.class_names != card_of(model).class_names and not requires_all:
        new_scopes.add(get_logits_scope(model))
    new_prefixes = tuple(f"{scope}/" for scope in new_scopes)
    pretrained_weights = tf_util.scoped_weights(pretrained_model)
    for name, weight in tf_util.scoped_weights(model).items():
        if not name.startswith(new_prefixes):
            weight.assign(pretrained_weights[name].numpy())
    if new_scopes:
        logger.info(f"The classes or options differ, so these layers are new: {', '.join(sorted(new_scopes))}")
