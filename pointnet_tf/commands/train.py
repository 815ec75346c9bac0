"""`pointnet train`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from pointnet_tf.commands.load_model import list_model_files, load_model
from pointnet_tf.config.base import expand_path
from pointnet_tf.config.commands import TrainSettings
from pointnet_tf.console import logger
from pointnet_tf.datasets.room_splits import AREAS
from pointnet_tf.datasets.splits import TrainingSplit
from pointnet_tf.networks.runtime import configure_devices
from pointnet_tf.training import distribution
from pointnet_tf.training.data import load_training_data
from pointnet_tf.training.initialization import find_initial_state
from pointnet_tf.training.run import create_trainer, run_trainer
from pointnet_tf.training.run_directory import RunDirectory

_SUMMARY_TITLES = {"val_accuracy": "accuracy", "val_miou": "mIoU"}


def train(model: str | None = None, **options: Any) -> keras.Model:
    """Train a network into the run directory `log_dir`.

    Args:
        model: The network's name.
        **options: The settings of `TrainSettings`: every flag of `pointnet train`, and `validation_data`,
            `class_names` and `callbacks`.

    Returns:
        The trained model, whose `history` has the rows of metrics.jsonl. With `test_area="all"`, each fold trains
        into its own directory `Area_N`, and the model is the last fold's.
    """
    settings = TrainSettings(model=model, **options)
    configure_devices(settings.gpu)
    strategy = distribution.select_strategy(settings.strategy)
    for fold_settings in _list_folds(settings):
        trained_model = _train_fold(fold_settings, strategy)
    return trained_model


def _train_fold(settings: TrainSettings, strategy: tf.distribute.Strategy) -> keras.Model:
    run_directory = RunDirectory(expand_path(settings.log_dir), distribution.is_chief(strategy))
    with run_directory.lock(), distribution.wrap_device_errors(strategy):
        initial_state = find_initial_state(settings, run_directory, load_model, list_model_files)
        data = load_training_data(initial_state, run_directory, strategy.num_replicas_in_sync)
        trainer = create_trainer(initial_state, data, run_directory, strategy)
        if initial_state.checkpoint:
            logger.info(f"Resuming {run_directory.path} at step {trainer.state.step}")
        model = run_trainer(trainer, initial_state)
    if run_directory.is_chief:
        logger.info(_format_summary(model.history[-1], data.split, run_directory.path))
    return model


def _list_folds(settings: TrainSettings) -> list[TrainSettings]:
    if settings.test_area != "all":
        return [settings]
    folds = []
    for area in AREAS:
        path = expand_path(settings.log_dir, f"Area_{area}")
        # On resuming, the folds that had not started do so now.
        resume = settings.resume and (area == AREAS[0] or RunDirectory(path).contains_run())
        folds.append(settings.replace(log_dir=path, test_area=area, resume=resume))
    return folds


def _format_summary(last_row: Mapping[str, float], split: TrainingSplit, run_path: Path) -> str:
    figures = ", ".join(f"{title} {last_row[key]:.3f}" for key, title in _SUMMARY_TITLES.items() if key in last_row)
    summary = f"Done: {figures} on the {split.validation_description}."
    if split.is_test_split:
        summary += " The val_ figures are the test set's; to tune settings, pass --validation_split."
    return f"{summary} Pass {run_path} to `pointnet evaluate`, `predict` or `export`"
