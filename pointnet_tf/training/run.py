"""Builds the model, the callbacks and the trainer of one run, and runs it."""

import contextlib

import keras
import tensorflow as tf

import tf_util
from pointnet_tf.errors import UserError
from pointnet_tf.migrations import Json
from pointnet_tf.networks.registry import build_model, get_network
from pointnet_tf.networks.runtime import override_tensor_float_32
from pointnet_tf.reports.training_log import TRAINING_LOG_FORMATS, format_namespace
from pointnet_tf.training.augmentations import create_augmentations
from pointnet_tf.training.callbacks import CurvePlotter, History, ReferenceLogger, RunCallback, TensorBoardLogger
from pointnet_tf.training.data import TrainingData
from pointnet_tf.training.initialization import InitialState, seed_initializers
from pointnet_tf.training.losses import Loss, resolve_class_weights
from pointnet_tf.training.optimizers import create_optimizer
from pointnet_tf.training.pipeline import TrainingBatches
from pointnet_tf.training.run_config import create_run_config
from pointnet_tf.training.run_directory import RunDirectory
from pointnet_tf.training.saving import RunSaver
from pointnet_tf.training.schedules import Schedules
from pointnet_tf.training.steps import StepFunctions
from pointnet_tf.training.trainer import Trainer
from pointnet_tf.training.validation import Validator


def create_trainer(
    initial_state: InitialState, data: TrainingData, run_directory: RunDirectory, strategy: tf.distribute.Strategy
) -> Trainer:
    """Return the trainer at its first step. Nothing is written, so invalid input leaves `run_directory` unchanged."""
    settings = data.settings
    schedules = Schedules(settings, steps_per_epoch=len(data.training_examples) // settings.batch_size)
    step_functions = _create_step_functions(data, strategy)
    trainer_state = initial_state.restore_variables(step_functions)
    if initial_state.tf1_state and trainer_state.step >= schedules.step_count:
        epoch_count = trainer_state.step // schedules.steps_per_epoch
        raise UserError(f"the checkpoint has completed {epoch_count} epochs; raise --max_epoch")

    run_config = create_run_config(settings, step_functions.card, data.fingerprint)
    if initial_state.checkpoint:  # Keeps the entries that a migration added.
        run_config = initial_state.checkpoint.run_config | run_config
    history = History(run_directory, trainer_state)
    callbacks = [history, *_create_loggers(history, data, run_config)] if run_directory.is_chief else [history]
    batches = TrainingBatches(
        examples=data.training_examples,
        batch_size=settings.batch_size,
        seed=settings.seed,
        get_point_count=schedules.compute_point_count,
        augmentations=create_augmentations(settings, data.card),
        sampling_weights=data.compute_sampling_weights(),
    )
    saver = RunSaver(run_directory, run_config, step_functions, trainer_state, callbacks)
    return Trainer(
        step_functions=step_functions,
        state=trainer_state,
        saver=saver,
        schedules=schedules,
        batches=batches,
        validator=Validator(step_functions, data),
        history=history,
        user_callbacks=keras.tree.flatten(settings.callbacks),
    )


def run_trainer(trainer: Trainer, initial_state: InitialState) -> keras.Model:
    """Prepare the run directory, train, and return the model, whose `history` has the rows of metrics.jsonl."""
    settings = trainer.schedules.settings
    run_directory = trainer.saver.run_directory
    run_directory.begin_run(settings.overwrite)
    with contextlib.ExitStack() as stack:
        stack.enter_context(override_tensor_float_32(settings.precision == "tensor_float32"))
        for callback in trainer.saver.callbacks:
            stack.callback(_close_ignoring_write_errors, callback)
            if initial_state.checkpoint and callback.state_key in initial_state.checkpoint.callback_states:
                callback.set_state(initial_state.checkpoint.callback_states[callback.state_key])
        trainer.run(TRAINING_LOG_FORMATS[trainer.step_functions.card.task].validates_first)
    trainer.model.history = trainer.history.rows
    return trainer.model


def _close_ignoring_write_errors(callback: RunCallback) -> None:
    with contextlib.suppress(tf.errors.OpError):  # On a full disk, this would hide the error that says so.
        callback.close()


def _create_step_functions(data: TrainingData, strategy: tf.distribute.Strategy) -> StepFunctions:
    settings = data.settings
    class_weights = resolve_class_weights(settings.class_weights, data.class_counts)
    loss = Loss(settings.label_smoothing, class_weights, settings.category_weight)
    with strategy.scope(), seed_initializers(settings.seed):
        model = build_model(data.card)
        tf_util.set_weight_decay(model, settings.wd, get_network(data.card.network).decayed_scope)
        return StepFunctions(model, create_optimizer(settings, model), loss, settings.precision)


def _create_loggers(history: History, data: TrainingData, run_config: Json) -> list[RunCallback]:
    run_directory = history.run_directory
    header = format_namespace(run_config["settings"] | {"log_dir": data.settings.log_dir})
    log_format = TRAINING_LOG_FORMATS[data.card.task]
    return [
        ReferenceLogger(run_directory, history.trainer_state, log_format, header, data.dataset.file_counts),
        TensorBoardLogger(run_directory, history.trainer_state),
        CurvePlotter(history),
    ]
