"""Saves a run: the checkpoint from which it resumes, then the files that users read."""

import dataclasses
import time
from collections.abc import Sequence

import numpy as np

from pointnet_tf.errors import UserError
from pointnet_tf.io.atomic_write import write_json
from pointnet_tf.io.run_files import CHECKPOINT_DIRECTORY_NAME, CONFIG_FILE_NAME, MODEL_FILE_NAME
from pointnet_tf.migrations import Json
from pointnet_tf.networks.keras_file import save_keras_file
from pointnet_tf.training.callbacks import RunCallback
from pointnet_tf.training.checkpoints import Checkpoint, TrainerState, save_checkpoint
from pointnet_tf.training.run_directory import RunDirectory
from pointnet_tf.training.steps import StepFunctions


@dataclasses.dataclass
class RunSaver:
    """Writes the current state of `step_functions`, `trainer_state` and `callbacks`. Only the chief worker writes.

    Attributes:
        run_config: The contents of config.json.
        checkpoint_time: The `time.monotonic()` of the last checkpoint.
    """

    run_directory: RunDirectory
    run_config: Json
    step_functions: StepFunctions
    trainer_state: TrainerState
    callbacks: Sequence[RunCallback]
    checkpoint_time: float = dataclasses.field(default_factory=time.monotonic)

    def save_checkpoint(self) -> None:
        """Write a checkpoint and config.json, or raise `UserError` if a variable is not finite."""
        values = [variable.numpy() for variable in self.step_functions.variables]
        if not all(np.isfinite(value).all() for value in values):
            raise self.create_divergence_error("some weights are NaN or infinite")
        if self.run_directory.is_chief:
            with self.run_directory.wrap_write_errors():
                callback_states = {callback.state_key: callback.get_state() for callback in self.callbacks}
                checkpoint = Checkpoint(self.run_config, self.trainer_state, callback_states, values)
                save_checkpoint(self.run_directory.output_path / CHECKPOINT_DIRECTORY_NAME, checkpoint)
                write_json(self.run_directory.output_path / CONFIG_FILE_NAME, self.run_config)
        self.checkpoint_time = time.monotonic()

    def write_artifacts(self, is_last: bool) -> None:
        """Write the model and the callbacks' files. They follow from the latest checkpoint, so resuming restores them.

        The first call completes `--overwrite`.
        """
        if not self.run_directory.is_chief:
            return
        with self.run_directory.wrap_write_errors():
            self._save_model()
            for callback in self.callbacks:
                callback.write_artifacts(is_last)
            if is_last or self.run_directory.is_staging:
                for callback in self.callbacks:
                    callback.close()
            if self.run_directory.is_staging:
                self.run_directory.commit_staged_run()

    def create_divergence_error(self, symptom: str) -> UserError:
        """Return the error for a run that has diverged, with `symptom` as the evidence."""
        return UserError(
            f"training diverged to NaN or infinity at step {self.trainer_state.step}: {symptom}. The files in "
            f"{self.run_directory.path} are from before that; start again with a lower --learning_rate"
        )

    def _save_model(self) -> None:
        model = self.step_functions.model
        model.optimizer = None  # Keras would store its variables, which triple the file and which nothing loads.
        try:
            save_keras_file(model, self.run_directory.output_path / MODEL_FILE_NAME)
        finally:
            model.optimizer = self.step_functions.optimizer
