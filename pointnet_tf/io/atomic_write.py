"""Atomic writes: a path has either its previous contents or the complete new ones."""

import contextlib
import csv
import json
import os
import shutil
import types
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from pointnet_tf.errors import UserError, summarize_error
from pointnet_tf.io.sanitize import escape_csv_formula

PARTIAL_PREFIX = ".partial-"
CHUNK_ROW_COUNT = 100_000  # The number of rows that are formatted at a time.


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, for a file or a directory, that replaces `path` if the block succeeds.

    An exception at any point, including one from a signal handler, leaves no temporary file, and leaves `path` with
    its previous or its new contents. An `OSError`, such as a full disk, becomes a `UserError`.
    """
    # The name is chosen before the directory exists, so that the cleanup always knows it.
    staging_directory = path.parent / f"{PARTIAL_PREFIX}{os.urandom(8).hex()}"
    temporary_path = staging_directory / path.name
    backup_path = staging_directory / staging_directory.name
    try:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            staging_directory.mkdir(mode=0o700)
            yield temporary_path
            _replace_path(temporary_path, path, backup_path)
        finally:
            _remove_staging_directory(path, backup_path)
    except BaseException as error:
        _remove_staging_directory(path, backup_path)  # The exception may have interrupted the first cleanup.
        if isinstance(error, OSError):
            cause = os.strerror(error.errno) if error.errno else summarize_error(error)
            raise UserError(f"cannot write {path}: {cause}") from error
        raise


def _replace_path(temporary_path: Path, path: Path, backup_path: Path) -> None:
    if temporary_path.is_dir():
        if path.is_dir():
            path.rename(backup_path)  # A rename cannot replace a directory that has contents.
    elif path.is_file():
        # Some file systems report a full disk only when the data is flushed.
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        with contextlib.suppress(OSError):  # FAT and some network mounts have no permissions.
            shutil.copymode(path, temporary_path)
    temporary_path.replace(path)


def _remove_staging_directory(path: Path, backup_path: Path) -> None:
    if os.path.lexists(backup_path) and not os.path.lexists(path):
        backup_path.rename(path)
    shutil.rmtree(backup_path.parent, ignore_errors=True)


@contextlib.contextmanager
def open_atomically(path: Path, mode: str = "wb") -> Iterator[IO[Any]]:
    """Open a temporary file that replaces `path` if the block succeeds. Text is UTF-8, with newlines untranslated."""
    options: dict[str, Any] = {} if "b" in mode else {"encoding": "utf-8", "errors": "backslashreplace", "newline": ""}
    with write_atomically(path) as temporary_path, temporary_path.open(mode, **options) as file:
        yield file


def remove_path(path: Path) -> None:
    """Remove a file, a link or a directory tree, if it exists."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def write_lines(path: Path, lines: Iterable[str]) -> None:
    """Write each of `lines`, followed by a newline."""
    with open_atomically(path, "w") as file:
        file.writelines(f"{line}\n" for line in lines)


def write_json(path: Path, value: Any) -> None:
    """Write `value` as indented, standard JSON, which has no NaN."""
    write_lines(path, [json.dumps(value, indent=2, allow_nan=False)])


def write_csv(path: Path, rows: Iterable[Sequence[Any]]) -> None:
    """Write `rows` as CSV, escaping every string that a spreadsheet would evaluate."""
    with open_atomically(path, "w") as file:
        csv.writer(file).writerows(
            [escape_csv_formula(value) if isinstance(value, str) else value for value in row] for row in rows
        )


def write_npy(path: Path, array: np.ndarray) -> None:
    """Write `array` in NumPy's format."""
    with open_atomically(path) as file:
        # Given a real file, NumPy writes through C's stdio and ignores the error of the final flush.
        stream: Any = types.SimpleNamespace(write=file.write)
        np.save(stream, array, allow_pickle=False)


def write_rows(path: Path, row_format: str, columns: Sequence[np.ndarray]) -> None:
    """Write numeric `columns`, each [N] or [N, K], as one line per row in the printf format `row_format`."""
    with open_atomically(path, "w") as file:
        for start in range(0, len(columns[0]), CHUNK_ROW_COUNT):
            chunk = np.column_stack([values[start : start + CHUNK_ROW_COUNT] for values in columns])
            file.write(f"{row_format}\n" * len(chunk) % tuple(chunk.ravel().tolist()))
