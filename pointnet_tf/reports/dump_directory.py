"""The directory of an evaluation's files. They replace an earlier evaluation's, together, and nothing else."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pydantic

from pointnet_tf.console import logger
from pointnet_tf.errors import UserError, format_names, summarize_error
from pointnet_tf.io.atomic_write import PARTIAL_PREFIX, write_json
from pointnet_tf.io.output_paths import OutputPathValidator
from pointnet_tf.reports.dump_formats import LOG_FILE_NAME, has_dump_format, is_prediction_file_list, is_regular_file
from pointnet_tf.reports.file_transaction import FileTransaction

MANIFEST_FILE_NAME = ".evaluate_manifest.json"


class Manifest(pydantic.BaseModel):
    """The SHA-256 digest of each file of `evaluate`, by name. A file with other contents is the user's.

    Attributes:
        written: The files of the latest evaluation. The next one replaces or deletes them.
        recognized: Files from before the first manifest, known only by their format. They are never deleted.
    """

    model_config = pydantic.ConfigDict(defer_build=True)

    written: dict[str, str] = {}
    recognized: dict[str, str] = {}


class DumpDirectory:
    """Stages the files of one evaluation. `open_dump_directory` creates it.

    Args:
        path: `--dump_dir`.
        transaction: Where the files are staged.
        input_paths: The files and directories of the data and of the model.
    """

    def __init__(self, path: Path, transaction: FileTransaction, input_paths: Sequence[Path]) -> None:
        self.path = path
        self._transaction = transaction
        self._validator = OutputPathValidator(input_paths, overwrite=True)
        self._input_directories = [input_path for input_path in input_paths if input_path.is_dir()]
        self._manifest = _read_manifest(path)

    def list_file_names(self) -> list[str]:
        """Return the names that the directory contains now."""
        return _list_names(self.path)

    def normalize_path(self, path: Path) -> Path:
        """Return `path`, spelled as a child of this directory if it is one."""
        return self.path / path.name if path.parent.resolve() == self.path.resolve() else path

    def check_location(self, data_directories: Sequence[Path]) -> None:
        """Raise `UserError` if the reports would be mixed with a dataset's files, and later be read as data."""
        if not (data_directory := _find_enclosing_directory(self.path, data_directories)):
            return
        known_names = {*self._manifest.written, *self._manifest.recognized}
        if any(name not in known_names and not name.startswith(".") for name in self.list_file_names()):
            raise UserError(
                f"--dump_dir {self.path} contains files of the dataset {data_directory}, and reports among them would "
                "be read as data; name a separate directory"
            )

    def check_replaceable(self, paths: Iterable[Path]) -> None:
        """Raise `UserError` unless each of `paths` is absent, or is a file that an earlier evaluation wrote."""
        for path in paths:
            self._validator.check(path)
            if path.parent == self.path:
                flag = "--dump_dir"
                is_result = self._is_unchanged(path)
            elif directory := _find_enclosing_directory(path.parent, self._input_directories):
                raise UserError(f"--output_filelist {path} is inside the input {directory}; choose a path outside it")
            else:
                flag = "--output_filelist"
                is_result = is_prediction_file_list(path)
            if not is_result and os.path.lexists(path):
                raise UserError(
                    f"{path} is not a result of an earlier evaluation, or was edited, so it is not replaced; "
                    f"move it, or choose another {flag}"
                )

    def stage(self, name: str) -> Path:
        """Return the temporary path at which to write the file `name`."""
        return self.stage_path(self.path / name)

    def stage_path(self, path: Path) -> Path:
        """Return the temporary path at which to write `path`, which may be outside the directory."""
        return self._transaction.stage(path)

    def plot(self, name: str, plot_function: Callable[..., None], *arguments: Any) -> None:
        """Call `plot_function(path, *arguments)` for the file `name`. If rendering fails, warn and continue."""
        try:
            plot_function(self.stage(name), *arguments)
        except UserError, OSError:  # A full disk fails the whole evaluation.
            raise
        except Exception as error:
            del self._transaction.staged_paths[self.path / name]
            logger.warning(f"{self.path / name} was not plotted: {summarize_error(error)}")

    def commit(self) -> None:
        """Replace the earlier evaluation with the staged files."""
        staged_paths = dict(self._transaction.staged_paths)
        self._manifest = _read_manifest(self.path)  # The directory may have changed during the evaluation.
        self.check_replaceable(staged_paths)
        written = {path.name: _hash_file(staged) for path, staged in staged_paths.items() if path.parent == self.path}
        recognized = {name: digest for name, digest in self._manifest.recognized.items() if name not in written}
        stale_names = [
            name for name in self.list_file_names() if name in self._manifest.written and name not in written
        ]
        stale_paths = [self.path / name for name in stale_names if self._is_removable(self.path / name)]
        write_json(self.stage(MANIFEST_FILE_NAME), Manifest(written=written, recognized=recognized).model_dump())
        self._transaction.commit([self.path / MANIFEST_FILE_NAME, *staged_paths], stale_paths)
        if stale_paths:
            logger.info(f"Removed the earlier evaluation's {format_names(path.name for path in stale_paths)}")

    def _is_unchanged(self, path: Path) -> bool:
        digest = self._manifest.written.get(path.name) or self._manifest.recognized.get(path.name)
        return digest is not None and is_regular_file(path) and _hash_file(path) == digest

    def _is_removable(self, path: Path) -> bool:
        try:
            self.check_replaceable([path])
        except UserError:
            return False
        return True


@contextlib.contextmanager
def open_dump_directory(path: Path, data_paths: Sequence[Path], model_paths: Sequence[Path]) -> Iterator[DumpDirectory]:
    """Yield the directory `path`, and commit its staged files if the block succeeds. Otherwise nothing changes.

    Args:
        data_paths: The dataset's root directories and files.
        model_paths: The model's files.
    """
    with FileTransaction() as transaction:
        with _wrap_write_errors(path):
            dump = DumpDirectory(path, transaction, [*data_paths, *model_paths])
            dump.check_location([data_path for data_path in data_paths if data_path.is_dir()])
            transaction.create_staging_directory(path)
        try:
            yield dump
        except UserError as error:
            raise UserError(transaction.replace_staged_paths(str(error))) from error
        with _wrap_write_errors(path):
            dump.commit()


@contextlib.contextmanager
def _wrap_write_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = error.strerror or summarize_error(error)
        raise UserError(f"cannot write to {directory}: {cause}; choose another --dump_dir") from error


def _list_names(directory: Path) -> list[str]:
    names = sorted(os.listdir(directory)) if directory.is_dir() else []
    return [name for name in names if not name.startswith(PARTIAL_PREFIX)]


def _read_manifest(directory: Path) -> Manifest:
    manifest_path = directory / MANIFEST_FILE_NAME
    if manifest_path.is_file():
        try:
            return Manifest.model_validate_json(manifest_path.read_bytes())
        except pydantic.ValidationError:
            raise UserError(f"{manifest_path} is corrupt; delete it, or choose another --dump_dir") from None
    if not has_dump_format(directory / LOG_FILE_NAME):
        return Manifest()
    paths = [directory / name for name in _list_names(directory)]
    return Manifest(recognized={path.name: _hash_file(path) for path in paths if has_dump_format(path)})


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _find_enclosing_directory(path: Path, directories: Sequence[Path]) -> Path | None:
    """Return the one of `directories` that is `path` or contains it, through links or not."""
    ancestors = {*(path.resolve() / "_").parents, *(Path(os.path.abspath(path)) / "_").parents}
    existing_ancestors = [ancestor for ancestor in ancestors if ancestor.is_dir()]
    return next((directory for directory in directories if any(map(directory.samefile, existing_ancestors))), None)
