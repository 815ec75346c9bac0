"""The state from which a run resumes: one archive per step, whose checksums reveal any corruption."""

import dataclasses
import json
import os
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from pointnet_tf.console import logger
from pointnet_tf.errors import UserError, summarize_error
from pointnet_tf.io.atomic_write import write_atomically
from pointnet_tf.migrations import RUN_FORMAT_VERSION, Json, migrate_checkpoint

MAX_CHECKPOINTS_TO_KEEP = 2  # If the latest is corrupt, only the steps since the previous one are lost.
_STEP_DIGIT_COUNT = 10
_CORRUPTION_ERRORS = (OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile)


@dataclasses.dataclass
class TrainerState:
    """The trainer's position in a run.

    Attributes:
        step: The number of completed steps.
        epoch_sums: The current epoch's sums, from `add_terms`.
        scheduled_learning_rate: What the schedule set last. If a callback has set another rate, that one stays.
    """

    step: int = 0
    epoch_sums: dict[str, float] = dataclasses.field(default_factory=dict)
    scheduled_learning_rate: float | None = None


def add_terms(sums: dict[str, float], terms: dict[str, float]) -> None:
    """Add one step's `terms` to `sums`, whose entry `step_count` counts the steps."""
    for name, value in (terms | {"step_count": 1}).items():
        sums[name] = sums.get(name, 0) + value


def compute_means(sums: dict[str, float]) -> dict[str, float]:
    """Return the mean per step of each term in the `sums` of `add_terms`."""
    return {name: total / sums["step_count"] for name, total in sums.items() if name != "step_count"}


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """Everything that a run needs to resume.

    Attributes:
        run_config: The contents of config.json.
        callback_states: The state of each `RunCallback`, by its `state_key`.
        values: The values of `StepFunctions.variables`.
    """

    run_config: Json
    trainer_state: TrainerState
    callback_states: dict[str, Json]
    values: Sequence[np.ndarray]

    def restore_variables(self, variables: Sequence[keras.Variable]) -> None:
        """Assign the stored values to `variables`, by position."""
        if [value.shape for value in self.values] != [tuple(variable.shape) for variable in variables]:
            raise UserError("the run's checkpoint does not match its network; start a new run with --init_from")
        for variable, value in zip(variables, self.values, strict=True):
            variable.assign(value)


def list_checkpoint_files(directory: Path) -> list[Path]:
    """Return the checkpoints in `directory`, latest first."""
    return sorted(directory.glob(f"step-{'[0-9]' * _STEP_DIGIT_COUNT}.npz"), reverse=True)


def save_checkpoint(directory: Path, checkpoint: Checkpoint) -> None:
    """Write `checkpoint` durably to `directory`, then delete those that are no longer needed."""
    header: dict[str, Any] = {
        "format_version": RUN_FORMAT_VERSION,
        "run_config": checkpoint.run_config,
        "trainer_state": dataclasses.asdict(checkpoint.trainer_state),
        "callback_states": checkpoint.callback_states,
    }
    path = directory / f"step-{checkpoint.trainer_state.step:0{_STEP_DIGIT_COUNT}d}.npz"
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, *checkpoint.values, header=np.frombuffer(json.dumps(header).encode(), np.uint8))
        file.flush()
        os.fsync(file.fileno())
    paths = list_checkpoint_files(directory)
    # A checkpoint of a later step can only be a corrupt one that resuming skipped.
    retained_paths = [other for other in paths if other <= path][:MAX_CHECKPOINTS_TO_KEEP]
    for obsolete_path in set(paths).difference(retained_paths):
        obsolete_path.unlink()


def load_latest_checkpoint(directory: Path) -> Checkpoint | None:
    """Return the latest intact checkpoint in `directory`, in the current format, or None if it has no checkpoints."""
    paths = list_checkpoint_files(directory)
    for path in paths:
        try:
            with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
                header = json.loads(archive["header"].tobytes())
                values = [archive[f"arr_{index}"] for index in range(len(archive) - 1)]
        except _CORRUPTION_ERRORS as error:
            logger.warning(f"{path} is corrupt ({summarize_error(error)}); trying the previous checkpoint")
            continue
        stored = migrate_checkpoint(header | {"values": values})
        trainer_state = TrainerState(**stored["trainer_state"])
        return Checkpoint(stored["run_config"], trainer_state, stored["callback_states"], stored["values"])
    if paths:
        raise UserError(
            f"every checkpoint in {directory} is corrupt; start a new run with --init_from {directory.parent}"
        )
    return None
