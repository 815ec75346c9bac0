"""Replaces a set of files together: after an exception, every path has its previous contents."""

import contextlib
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from pointnet_tf.io.atomic_write import PARTIAL_PREFIX


class FileTransaction:
    """A context manager that stages files beside their targets, and discards them unless `commit` succeeds.

    Attributes:
        staged_paths: The temporary path of each target, in the order of their `stage` calls.
    """

    def __init__(self) -> None:
        self.staged_paths: dict[Path, Path] = {}
        self._staging_name = f"{PARTIAL_PREFIX}{os.urandom(8).hex()}"
        self._target_directories: set[Path] = set()
        self._created_directories: set[Path] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        try:
            self._remove_staging_directories()
        finally:
            self._remove_staging_directories()  # A signal may have interrupted the first call.

    def create_staging_directory(self, directory: Path) -> None:
        """Create `directory` and its staging area. This raises `OSError` if `directory` is not writable."""
        if directory not in self._target_directories:
            self._target_directories.add(directory)
            self._created_directories |= {path for path in (directory, *directory.parents) if not path.exists()}
            (directory / self._staging_name / "new").mkdir(parents=True, exist_ok=True)
            (directory / self._staging_name / "backup").mkdir(exist_ok=True)

    def stage(self, target: Path) -> Path:
        """Return the temporary path to write in place of `target`."""
        self.create_staging_directory(target.parent)
        self.staged_paths[target] = target.parent / self._staging_name / "new" / target.name
        return self.staged_paths[target]

    def replace_staged_paths(self, message: str) -> str:
        """Return `message` with each temporary path replaced by its target, which is the one that the user knows."""
        return message.replace(os.path.join(self._staging_name, "new", ""), "")

    def commit(self, installed_paths: Sequence[Path], removed_paths: Sequence[Path] = ()) -> None:
        """Move the staged files of `installed_paths` into place, and delete `removed_paths` in the same directories.

        All previous files leave before the first new one arrives, so that not even SIGKILL mixes the two sets. They
        leave in the reverse order of `installed_paths`, whose first entry is therefore absent for the shortest time.
        """
        previous_paths = [path for path in (*removed_paths, *reversed(installed_paths)) if os.path.lexists(path)]
        moves = [(path, path.parent / self._staging_name / "backup" / path.name) for path in previous_paths]
        moves += [(self.staged_paths[path], path) for path in installed_paths]
        started_count = 0
        try:
            for source, destination in moves:
                started_count += 1
                source.rename(destination)
        except BaseException:
            for source, destination in reversed(moves[:started_count]):
                if not os.path.lexists(source):
                    destination.rename(source)
            raise

    def _remove_staging_directories(self) -> None:
        for directory in self._target_directories:
            shutil.rmtree(directory / self._staging_name, ignore_errors=True)
        for directory in sorted(self._created_directories, reverse=True):
            with contextlib.suppress(OSError):  # It is not empty after a commit.
                directory.rmdir()
