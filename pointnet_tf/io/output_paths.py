"""Checks that an output path does not destroy an input, or anything else without `--overwrite`."""

import os
from collections.abc import Iterable
from pathlib import Path

from pointnet_tf.errors import UserError

type FileIdentity = tuple[int, int]  # The device and the inode.


def check_output_absent(path: Path, overwrite: bool) -> None:
    """Raise `UserError` if `path` exists, unless `overwrite` is set."""
    if os.path.lexists(path) and not overwrite:
        raise UserError(f"{path} already exists; choose another name, or pass --overwrite")


def _get_identity(path: Path) -> FileIdentity | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


class OutputPathValidator:
    """Rejects outputs that would replace an input, under any of its names or links.

    Args:
        input_paths: The files and directories that the command reads.
        overwrite: Whether other existing paths may be replaced.
    """

    def __init__(self, input_paths: Iterable[Path], overwrite: bool) -> None:
        self.overwrite = overwrite
        self._inputs = {identity: path for path in input_paths if (identity := _get_identity(path))}

    def check(self, path: Path) -> None:
        """Raise `UserError` if `path` is an input, contains one, or exists and may not be replaced."""
        identity = _get_identity(path)
        if identity in self._inputs:
            raise UserError(f"{path} is an input, which is never overwritten; choose another output path")
        if path.is_dir() and (input_path := self._find_input_below(identity)):
            raise UserError(f"{path} contains the input {input_path}; choose another output path")
        check_output_absent(path, self.overwrite)

    def _find_input_below(self, directory: FileIdentity | None) -> Path | None:
        visited: set[Path] = set()
        for input_path in self._inputs.values():
            # Replacing the directory of either a link or its target makes the input unreadable.
            ancestors = {*input_path.resolve().parents, *(input_path.parent.resolve() / input_path.name).parents}
            if directory in map(_get_identity, ancestors - visited):
                return input_path
            visited |= ancestors
        return None
