"""The run directory: which of its files belong to the run, its lock, and the atomic replacement of a run."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import filelock
import tensorflow as tf

from pointnet_tf.errors import UserError, summarize_error
from pointnet_tf.io.atomic_write import PARTIAL_PREFIX, remove_path
from pointnet_tf.io.run_files import CHECKPOINT_DIRECTORY_NAME, CONFIG_FILE_NAME, MODEL_FILE_NAME, read_run_config
from pointnet_tf.reports.training_log import TRAINING_LOG_FORMATS
from pointnet_tf.tf1.checkpoint import find_checkpoint
from pointnet_tf.training.checkpoints import list_checkpoint_files
from pointnet_tf.training.events import EVENT_FILE_PATTERN

LOG_FILE_NAME = "log_train.txt"
METRICS_FILE_NAME = "metrics.jsonl"
CURVES_FILE_NAME = "curves.png"
TRAINING_EVENTS_NAME = "train"
VALIDATION_EVENTS_NAME = "test"

_FILE_NAMES = (CONFIG_FILE_NAME, MODEL_FILE_NAME, METRICS_FILE_NAME, CURVES_FILE_NAME, LOG_FILE_NAME)
_EVENT_DIRECTORY_NAMES = (TRAINING_EVENTS_NAME, VALIDATION_EVENTS_NAME)
_LOG_COPY_PATHS = [Path(path) for log_format in TRAINING_LOG_FORMATS.values() for path in log_format.copy_paths]
SUBDIRECTORY_NAMES = (CHECKPOINT_DIRECTORY_NAME, *_EVENT_DIRECTORY_NAMES)
_LOCK_FILE_NAME = ".pointnet-train.lock"
# A run that replaces another passes through these directory names, in order. The first rename commits it.
_STAGING_NAME = f"{PARTIAL_PREFIX}new-run"
_COMMITTED_NAME = ".new-run-committed"
_MOVING_NAME = ".new-run-moving"


class RunDirectory:
    """The directory `path` of one run. Only the chief worker changes it.

    A run that replaces another is written to a staging directory until its first model is saved. Until then the old
    run is intact. A replacement that is interrupted after that is completed when the directory is next locked.

    Attributes:
        output_path: Where the run's files are written now: `path`, or the staging directory.
    """

    def __init__(self, path: Path, is_chief: bool = True) -> None:
        self.path = path
        self.output_path = path
        self.is_chief = is_chief

    @property
    def is_staging(self) -> bool:
        """Whether the run that is being replaced is still in place."""
        return self.output_path != self.path

    def contains_run(self) -> bool:
        """Return whether this program has trained here. A run's first checkpoint precedes its config.json."""
        return bool(read_run_config(self.path) or list_checkpoint_files(self.path / CHECKPOINT_DIRECTORY_NAME))

    def list_run_files(self) -> list[Path]:
        """Return the files that the run here wrote, and no others."""
        if not self.contains_run():
            return []
        # The copies come first, because they are recognized by comparison with the log.
        paths = [self.path / name for name in _LOG_COPY_PATHS if self.is_log_copy(self.path / name)]
        paths += [self.path / name for name in _FILE_NAMES if name != CONFIG_FILE_NAME or read_run_config(self.path)]
        for name in _EVENT_DIRECTORY_NAMES:
            paths += [path for path in (self.path / name).glob("events.*") if EVENT_FILE_PATTERN.fullmatch(path.name)]
        paths += list_checkpoint_files(self.path / CHECKPOINT_DIRECTORY_NAME)
        return [path for path in paths if path.is_file()]

    def is_log_copy(self, path: Path) -> bool:
        """Return whether `path` is a copy of the run's log, by its first line, which lists the settings."""
        log_path = self.path / LOG_FILE_NAME
        if not path.is_file() or not log_path.is_file():
            return False
        with log_path.open("rb") as log_file, path.open("rb") as other_file:
            first_line = log_file.readline()
            return bool(first_line) and other_file.read(len(first_line)) == first_line

    def check_foreign_files(self, continued_names: Sequence[str] = ()) -> None:
        """Raise `UserError` if a file that no run wrote has a name that a run needs, other than `continued_names`."""
        if not self.is_chief:
            return
        run_files = self.list_run_files()
        paths = [self.path / name for name in _FILE_NAMES if name not in continued_names]
        paths += [self.path / name for name in SUBDIRECTORY_NAMES if not (self.path / name).is_dir()]
        for path in paths:
            if os.path.lexists(path) and path not in run_files:
                raise UserError(
                    f"{path} was not written by `pointnet train`, which never replaces such a file; "
                    "move it, or choose another --log_dir"
                )

    def check_new_run(self, overwrite: bool, input_paths: Sequence[Path] = ()) -> None:
        """Raise `UserError` if a new run here would replace a foreign file or one of `input_paths`."""
        if not self.is_chief:
            return
        if self.contains_run() and not overwrite:
            raise UserError(
                f"{self.path} already contains a run; pass --resume or --overwrite, or choose another --log_dir"
            )
        if not overwrite and find_checkpoint(self.path):
            raise UserError(f"{self.path} contains a TF1 checkpoint; pass --resume, or choose another --log_dir")
        self.check_foreign_files()
        for path in self.list_run_files():
            if any(path.samefile(input_path) for input_path in input_paths if input_path.exists()):
                raise UserError(f"--overwrite would replace {path}, which --init_from reads; choose another --log_dir")

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Exclude other runs during the block. The operating system releases the lock however the process ends."""
        if not self.is_chief:
            yield
            return
        is_new = not self.path.exists()
        lock_path = self.path / _LOCK_FILE_NAME
        file_lock = filelock.FileLock(lock_path, blocking=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            file_lock.acquire()
        except filelock.Timeout as error:
            raise UserError(f"another run is using {self.path}; wait for it, or choose another --log_dir") from error
        except OSError as error:
            raise UserError(f"cannot use {self.path} as --log_dir: {error.strerror}") from error

        with contextlib.ExitStack() as cleanup:  # These run last to first.
            if is_new:
                cleanup.callback(_remove_directory_if_empty, self.path)
            cleanup.callback(file_lock.release)
            # filelock discards a lock on a deleted file, so deleting it before the release is free of races.
            cleanup.callback(_remove_lock_file, lock_path)
            cleanup.callback(self._complete_replacement)
            cleanup.callback(remove_path, self.path / _STAGING_NAME)
            self._complete_replacement()
            yield

    def begin_run(self, overwrite: bool) -> None:
        """Delete the temporary files of a killed run. With `overwrite`, start staging if there is a run to replace."""
        if not self.is_chief:
            return
        with self.wrap_write_errors():
            # Any other subdirectory may contain another run.
            for directory in (Path(), Path(CHECKPOINT_DIRECTORY_NAME), *(path.parent for path in _LOG_COPY_PATHS)):
                for path in (self.path / directory).glob(f"{PARTIAL_PREFIX}*"):
                    remove_path(path)
            if overwrite and self.contains_run():
                self.output_path = self.path / _STAGING_NAME
                self.output_path.mkdir()

    def commit_staged_run(self) -> None:
        """Replace the old run by the staged one, whose files must be closed."""
        self.output_path.rename(self.path / _COMMITTED_NAME)
        self.output_path = self.path
        self._complete_replacement()

    def _complete_replacement(self) -> None:
        """Carry out what remains of a committed replacement. Each phase can be repeated after an interruption."""
        committed_path = self.path / _COMMITTED_NAME
        moving_path = self.path / _MOVING_NAME
        if committed_path.is_dir():
            for path in self.list_run_files():
                # These two are replaced by a rename instead, so that other commands always find a model.
                if path.name not in (CONFIG_FILE_NAME, MODEL_FILE_NAME):
                    path.unlink()
            committed_path.rename(moving_path)
        if moving_path.is_dir():
            for path in sorted(path for path in moving_path.rglob("*") if path.is_file()):
                target_path = self.path / path.relative_to(moving_path)
                target_path.parent.mkdir(exist_ok=True)
                path.replace(target_path)
            remove_path(moving_path)

    @contextlib.contextmanager
    def wrap_write_errors(self) -> Iterator[None]:
        """Convert a failed write to a `UserError` that says what is intact and how to continue."""
        try:
            yield
        except (OSError, tf.errors.OpError, UserError) as error:
            cause = str(error)
            if not isinstance(error, UserError):
                cause = f"cannot write in {self.path}: {summarize_error(error)}"
            if self.is_staging or not self.contains_run():
                raise UserError(f"{cause}; {self.path} is unchanged: free disk space and rerun") from error
            raise UserError(
                f"{cause}; the latest checkpoint in {self.path / CHECKPOINT_DIRECTORY_NAME} is intact: "
                "free disk space and rerun with --resume"
            ) from error


def _remove_lock_file(path: Path) -> None:
    with contextlib.suppress(OSError):  # Windows cannot delete an open file.
        path.unlink()


def _remove_directory_if_empty(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.rmdir()
