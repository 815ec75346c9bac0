"""The one training loop."""

import math
import signal
import time
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np

import tf_util
from pointnet_tf.console import create_progress_bar
from pointnet_tf.errors import Interrupted
from pointnet_tf.networks.end_points import set_card
from pointnet_tf.training.callbacks import History, set_monitor_modes
from pointnet_tf.training.checkpoints import TrainerState, add_terms, compute_means
from pointnet_tf.training.pipeline import TrainingBatches, distribute_batches
from pointnet_tf.training.saving import RunSaver
from pointnet_tf.training.schedules import Schedules
from pointnet_tf.training.signals import DeferredSignals
from pointnet_tf.training.steps import StepFunctions
from pointnet_tf.training.validation import Validation, Validator

SECONDS_BETWEEN_CHECKPOINTS = 600  # Within an epoch.
MIN_STEPS_BETWEEN_SAVES = 8  # A save takes as long as two or three steps, so shorter epochs share one.


class Trainer:
    """Trains from the current step to the end of the schedules.

    Args:
        step_functions: The model, the optimizer and the traced steps.
        state: The position in the run, which the trainer advances.
        saver: Writes checkpoints and the model, with the state of the run's own callbacks.
        history: The one of those callbacks that has the rows of the finished epochs.
        user_callbacks: Keras callbacks. They are called after the run's own.
    """

    def __init__(
        self,
        *,
        step_functions: StepFunctions,
        state: TrainerState,
        saver: RunSaver,
        schedules: Schedules,
        batches: TrainingBatches,
        validator: Validator,
        history: History,
        user_callbacks: Sequence[keras.callbacks.Callback] = (),
    ) -> None:
        self.saver = saver
        self.schedules = schedules
        self.batches = batches
        self.validator = validator
        self.history = history
        self.step_functions = step_functions
        self.state = state
        self.model = step_functions.model
        self.model.optimizer = self.step_functions.optimizer  # For callbacks that read or set the learning rate.
        self.model.stop_training = False
        set_monitor_modes(user_callbacks)
        self.callbacks = keras.callbacks.CallbackList(
            [*saver.callbacks, *user_callbacks],
            model=self.model,
            epochs=schedules.settings.max_epoch,
            steps=schedules.steps_per_epoch,
            verbose=0,
        )
        self._signals = DeferredSignals()
        self._bn_decay: float | None = None
        self._fully_validated_weights: list[np.ndarray] | None = None

    def run(self, validates_first: bool = False) -> None:
        """Train, validate and save. With `validates_first`, a new run also validates before its first epoch.

        Raises:
            Interrupted: A signal stopped the run, after it was saved.
        """
        remaining_steps = range(self.state.step, self.schedules.step_count)
        coarse_points = self.schedules.settings.coarse_points
        strategy = self.step_functions.strategy
        batches = iter(
            distribute_batches(strategy, self.batches, remaining_steps, self.step_functions.card, coarse_points)
        )
        with self._signals:
            if not self.saver.run_directory.is_staging:
                self.saver.save_checkpoint()
            self._update_schedules()
            self._update_card(is_finished=False)
            self.callbacks.on_train_begin()
            if validates_first and not self.state.step:
                self._report_validation(self.validator.validate_batches(self.schedules.compute_point_count(0)))
            while not self._is_finished():
                self._run_epoch(batches)
            self.callbacks.on_train_end()
            self._validate_final_weights()
            self._update_card(is_finished=True)
            self.saver.write_artifacts(is_last=True)
        self.model.optimizer = None

    def _is_finished(self) -> bool:
        return self.state.step >= self.schedules.step_count or self.model.stop_training

    def _run_epoch(self, batches: Iterator[Any]) -> None:
        steps_per_epoch = self.schedules.steps_per_epoch
        epoch = self.state.step // steps_per_epoch
        self.callbacks.on_epoch_begin(epoch)
        is_signaled = self._train_epoch(epoch, batches)
        self._update_card(is_finished=self.state.step >= self.schedules.step_count)
        if self.state.step % steps_per_epoch == 0:
            self._end_epoch(epoch)
            is_save_due = (epoch + 1) % math.ceil(MIN_STEPS_BETWEEN_SAVES / steps_per_epoch) == 0
            if not (is_save_due or is_signaled or self._is_finished()):
                return
            for callback in self.saver.callbacks:
                callback.on_epoch_save()
        self.saver.save_checkpoint()
        if self._is_finished():
            return
        self.saver.write_artifacts(is_last=is_signaled)
        if is_signaled:  # The signal may have reached another worker only.
            message = f"Stopped and saved at step {self.state.step}; continue with --resume"
            raise Interrupted(message, self._signals.received or signal.SIGTERM)

    def _train_epoch(self, epoch: int, batches: Iterator[Any]) -> bool:
        """Train until the epoch ends or is stopped. Return whether a worker received a signal."""
        steps_per_epoch = self.schedules.steps_per_epoch
        first_index = self.state.step % steps_per_epoch
        title = f"Epoch {epoch + 1}/{self.schedules.settings.max_epoch}"
        indices = range(first_index, steps_per_epoch)
        for batch_index in create_progress_bar(indices, title, initial=first_index, total=steps_per_epoch):
            schedule_values = self._update_schedules()
            self.callbacks.on_train_batch_begin(batch_index)
            terms, is_signaled = self.step_functions.run_train_step(next(batches), bool(self._signals.received))
            if not math.isfinite(terms["loss"]):
                raise self.saver.create_divergence_error(f"the loss is {terms['loss']}")
            self.state.step += 1
            add_terms(self.state.epoch_sums, terms)
            self.callbacks.on_train_batch_end(batch_index, terms | schedule_values)
            if is_signaled or self.model.stop_training:
                return is_signaled
            is_checkpoint_due = time.monotonic() - self.saver.checkpoint_time > SECONDS_BETWEEN_CHECKPOINTS
            if is_checkpoint_due and batch_index + 1 < steps_per_epoch:
                self._update_card(is_finished=False)
                self.saver.save_checkpoint()
                if self.saver.run_directory.is_staging:  # A staged checkpoint would not survive a kill.
                    self.saver.write_artifacts(is_last=False)
        return False

    def _end_epoch(self, epoch: int) -> None:
        if self._is_finished():
            validation = self.validator.validate_fully()
            self._fully_validated_weights = self.model.get_weights()
        else:  # On as many points as the epoch trained on, which is what batch norm's averages reflect.
            validation = self.validator.validate_batches(self.schedules.compute_point_count(epoch))
        logs = self._create_epoch_logs(validation)
        self._report_validation(validation)
        self.state.epoch_sums = {}
        self.callbacks.on_epoch_end(epoch, logs)

    def _validate_final_weights(self) -> None:
        """Make the last row `evaluate`'s, also after a callback has stopped the run or restored earlier weights."""
        validated_weights = self._fully_validated_weights
        if validated_weights and all(map(np.array_equal, validated_weights, self.model.get_weights(), strict=True)):
            return
        validation = self.validator.validate_fully()
        row = self.history.get_current_row()
        if validation.create_logs().items() <= row.items():
            return
        logs = validation.create_logs() if row else self._create_epoch_logs(validation)
        self._report_validation(validation)
        epoch = max(self.state.step - 1, 0) // self.schedules.steps_per_epoch
        for callback in self.saver.callbacks:
            callback.on_epoch_end(epoch, logs)

    def _create_epoch_logs(self, validation: Validation) -> dict[str, float]:
        means = compute_means(self.state.epoch_sums)
        logs = {name: means[name] for name in ("loss", "accuracy") if name in means} | validation.create_logs()
        if not math.isfinite(logs["val_loss"]):
            raise self.saver.create_divergence_error(f"the validation loss is {logs['val_loss']}")
        return logs | self._get_schedule_values()

    def _report_validation(self, validation: Validation) -> None:
        for callback in self.saver.callbacks:
            callback.on_validation_end(validation)

    def _update_schedules(self) -> dict[str, float]:
        """Set the learning rate, unless a callback has taken it over, and batch norm's decay. Return both."""
        state = self.state
        variable = self.step_functions.optimizer.learning_rate
        learning_rate = float(np.float32(self.schedules.compute_learning_rate(state.step)))
        is_changed = learning_rate != state.scheduled_learning_rate
        if is_changed and state.scheduled_learning_rate in (None, float(variable.numpy())):
            variable.assign(learning_rate)
            state.scheduled_learning_rate = learning_rate
        bn_decay = self.schedules.compute_bn_decay(state.step)
        if bn_decay != self._bn_decay:
            tf_util.set_bn_decay(self.model, bn_decay)
            self._bn_decay = bn_decay
        return self._get_schedule_values()

    def _get_schedule_values(self) -> dict[str, float]:
        learning_rate = float(self.step_functions.optimizer.learning_rate.numpy())
        return {"learning_rate": learning_rate, "bn_decay": self._bn_decay or 0.0}

    def _update_card(self, is_finished: bool) -> None:
        """Record the progress in the card, so that any copy of the model that is saved early says so."""
        unfinished_steps = None if is_finished else (self.state.step, self.schedules.step_count)
        set_card(self.model, self.step_functions.card.replace(unfinished_steps=unfinished_steps))
