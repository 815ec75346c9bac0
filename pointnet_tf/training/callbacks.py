"""The Keras callbacks that write a run's logs. Their state is part of each checkpoint."""

import contextlib
import json
import os
import shutil
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import keras
from tqdm import tqdm

from pointnet_tf.console import logger
from pointnet_tf.io.atomic_write import write_atomically, write_lines
from pointnet_tf.io.run_files import MODEL_FILE_NAME
from pointnet_tf.migrations import Json
from pointnet_tf.reports.curves import plot_curves
from pointnet_tf.reports.training_log import TrainingLogFormat
from pointnet_tf.training.checkpoints import TrainerState, add_terms, compute_means
from pointnet_tf.training.events import EventWriter
from pointnet_tf.training.run_directory import (
    CURVES_FILE_NAME,
    LOG_FILE_NAME,
    METRICS_FILE_NAME,
    TRAINING_EVENTS_NAME,
    VALIDATION_EVENTS_NAME,
    RunDirectory,
)
from pointnet_tf.training.validation import Validation

SECONDS_BETWEEN_PLOTS = 30
# The reference's TensorBoard tags, where they differ from the names of the loss's terms.
_TAGS = {
    "cross_entropy": "classify_loss",
    "orthogonality_loss": "mat_loss",
    "category_loss": "label_loss",
    "category_accuracy": "label_accuracy",
}


class RunCallback(keras.callbacks.Callback):
    """A Keras callback with checkpointed state, and hooks for validation and saving.

    If the final validation changes the last epoch's figures, `on_validation_end` and `on_epoch_end` are called again.

    Args:
        run_directory: Where it writes.
        trainer_state: The trainer's, which it only reads.
    """

    state_key: ClassVar[str]

    def __init__(self, run_directory: RunDirectory, trainer_state: TrainerState) -> None:
        super().__init__()
        self.run_directory = run_directory
        self.trainer_state = trainer_state

    def get_state(self) -> Json:
        """Return what `set_state` needs to continue from now, and flush what has been written so far."""
        return {}

    def set_state(self, state: Json) -> None:
        """Return to a checkpoint, discarding whatever a killed run wrote after it."""

    def on_validation_end(self, validation: Validation) -> None:
        """Handle a validation, whose figures `on_epoch_end` receives next unless it precedes the first epoch."""

    def on_epoch_save(self) -> None:
        """Handle the start of the save that follows an epoch."""

    def write_artifacts(self, is_last: bool) -> None:
        """Write the files that are rewritten with each saved model. `is_last` is set for the process's last save."""

    def close(self) -> None:
        """Close any open file. Later hooks open it again."""


class History(RunCallback):
    """Collects one row per epoch in `rows`, and writes metrics.jsonl."""

    state_key = "history"

    def __init__(self, run_directory: RunDirectory, trainer_state: TrainerState) -> None:
        super().__init__(run_directory, trainer_state)
        self.rows: list[dict[str, float]] = []

    def get_state(self) -> Json:
        """Return the rows."""
        return {"rows": self.rows}

    def set_state(self, state: Json) -> None:
        """Restore the rows."""
        self.rows = state["rows"]

    def get_current_row(self) -> dict[str, float]:
        """Return the row of the trainer's current step; empty if there is none."""
        return self.rows[-1] if self.rows and self.rows[-1]["step"] == self.trainer_state.step else {}

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        """Add the epoch's row, or update it."""
        if not self.get_current_row():
            self.rows.append({"epoch": epoch, "step": self.trainer_state.step})
        self.rows[-1].update(logs)

    def write_artifacts(self, is_last: bool) -> None:
        """Write metrics.jsonl."""
        write_lines(self.run_directory.output_path / METRICS_FILE_NAME, map(json.dumps, self.rows))


class CurvePlotter(RunCallback):
    """Plots the rows of `history`, at most every `SECONDS_BETWEEN_PLOTS` and at the end."""

    state_key = "curves"

    def __init__(self, history: History) -> None:
        super().__init__(history.run_directory, history.trainer_state)
        self._history = history
        self._plot_time = time.monotonic()

    def write_artifacts(self, is_last: bool) -> None:
        """Write curves.png, if it is due."""
        if self._history.rows and (is_last or time.monotonic() - self._plot_time > SECONDS_BETWEEN_PLOTS):
            plot_curves(self.run_directory.output_path / CURVES_FILE_NAME, self._history.rows)
            self._plot_time = time.monotonic()


class TensorBoardLogger(RunCallback):
    """Writes each step's and each validation's scalars, under the reference's run names and tags."""

    state_key = "tensorboard"

    def __init__(self, run_directory: RunDirectory, trainer_state: TrainerState) -> None:
        super().__init__(run_directory, trainer_state)
        self._writers: dict[str, EventWriter] = {}

    def get_state(self) -> Json:
        """Flush the files. There is no state, because a new file supersedes the events from its first step on."""
        for writer in self._writers.values():
            writer.flush()
        return {}

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        """Write the loss's terms and the schedules."""
        self._write_scalars(TRAINING_EVENTS_NAME, {_TAGS.get(name, name): value for name, value in logs.items()})

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        """Write the validation's figures."""
        scalars = {name.removeprefix("val_"): value for name, value in logs.items() if name.startswith("val_")}
        self._write_scalars(VALIDATION_EVENTS_NAME, scalars)

    def close(self) -> None:
        """Close the event files."""
        while self._writers:
            _, writer = self._writers.popitem()
            writer.close()

    def _write_scalars(self, run_name: str, scalars: Mapping[str, float]) -> None:
        step = self.trainer_state.step
        with self.run_directory.wrap_write_errors():
            if run_name not in self._writers:
                self._writers[run_name] = EventWriter(self.run_directory.output_path / run_name, step)
            self._writers[run_name].write_scalars(step, scalars)


class ReferenceLogger(RunCallback):
    """Writes the reference's log to log_train.txt and standard output.

    Args:
        log_format: The task's wording.
        header: The first line of a run's log.
        file_counts: The number of files of each split. As in the reference, the log has a section for each.
    """

    state_key = "log"

    def __init__(
        self,
        run_directory: RunDirectory,
        trainer_state: TrainerState,
        log_format: TrainingLogFormat,
        header: str,
        file_counts: Mapping[str, int],
    ) -> None:
        super().__init__(run_directory, trainer_state)
        self._log_format = log_format
        self._header: str | None = header
        self._file_counts = file_counts
        self._section_sums: dict[str, float] = {}
        self._has_reported_sampling = False
        self._copy_paths = []
        for name in log_format.copy_paths:
            path = run_directory.path / name
            is_blocked = os.path.lexists(path) or (os.path.lexists(path.parent) and not path.parent.is_dir())
            if is_blocked and not run_directory.is_log_copy(path):
                logger.info(f"{path} is not this run's, so the log is written only to {LOG_FILE_NAME}")
            else:
                self._copy_paths.append(name)

    def get_state(self) -> Json:
        """Return the log's length and the sums of the current section."""
        return {"byte_count": self._get_byte_count(), "section_sums": self._section_sums}

    def set_state(self, state: Json) -> None:
        """Truncate the log to its stored length."""
        self._section_sums = state["section_sums"]
        if self._get_byte_count() > state["byte_count"]:
            os.truncate(self.run_directory.output_path / LOG_FILE_NAME, state["byte_count"])
        if state["byte_count"]:
            self._header = None

    def on_train_begin(self, logs: Any = None) -> None:
        """Log the settings, unless the log already has them."""
        if self._header:
            self._write_lines([self._header])

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        """Log the epoch's header, unless the epoch resumes."""
        if not self.trainer_state.epoch_sums:
            self._write_lines(self._log_format.format_epoch_header(epoch, self.params["epochs"]))

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        """Log the means of a section when it is complete."""
        add_terms(self._section_sums, logs)
        steps_per_epoch = self.params["steps"]
        section_count = min(self._file_counts.get("train", 1), steps_per_epoch)
        section_index = batch * section_count // steps_per_epoch
        if section_index < (batch + 1) * section_count // steps_per_epoch:
            means = compute_means(self._section_sums)
            self._write_lines(self._log_format.format_training_section(section_index, means))
            self._section_sums = {}

    def on_validation_end(self, validation: Validation) -> None:
        """Log the figures, and say once if they are from a sample."""
        if validation.is_sample and not self._has_reported_sampling:
            logger.info("Validation uses a sample of each cloud's points until the end, where it equals `evaluate`")
            self._has_reported_sampling = True
        self._write_lines(self._log_format.format_validation(validation.metric, self._file_counts.get("test", 1)))

    def on_epoch_save(self) -> None:
        """Log the model's path."""
        self._write_lines([f"Model saved in file: {self.run_directory.path / MODEL_FILE_NAME}"])

    def write_artifacts(self, is_last: bool) -> None:
        """Copy the log to the reference's other paths."""
        for name in self._copy_paths:
            with write_atomically(self.run_directory.output_path / name) as temporary_path:
                shutil.copyfile(self.run_directory.output_path / LOG_FILE_NAME, temporary_path)

    def _get_byte_count(self) -> int:
        path = self.run_directory.output_path / LOG_FILE_NAME
        return path.stat().st_size if path.exists() else 0

    def _write_lines(self, lines: Sequence[str]) -> None:
        with contextlib.suppress(OSError):  # A closed terminal or pipe must not prevent the save after its signal.
            tqdm.write("\n".join(lines))
        path = self.run_directory.output_path / LOG_FILE_NAME
        with (
            self.run_directory.wrap_write_errors(),
            path.open("a", encoding="utf-8", errors="backslashreplace") as file,
        ):
            file.writelines(f"{line}\n" for line in lines)


def set_monitor_modes(callbacks: Iterable[keras.callbacks.Callback]) -> None:
    """Make callbacks in mode `auto` maximize an accuracy or IoU. Keras infers that only from compiled metrics."""
    for callback in callbacks:
        monitor = getattr(callback, "monitor", None)
        is_maximized = isinstance(monitor, str) and monitor.endswith(("accuracy", "miou"))
        if is_maximized and getattr(callback, "mode", None) == "auto":
            callback.mode = "max"
