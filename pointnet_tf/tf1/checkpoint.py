"""Locates a TF1 checkpoint in the V1 or V2 format, without TensorFlow."""

import glob
import os
import re
from pathlib import Path, PureWindowsPath

from pointnet_tf.errors import UserError

_V2_FILE_SUFFIX = re.compile(r"\.(index|meta|data-\d{5}-of-\d{5})$")
_V1_SHARD_SUFFIX = re.compile(r"-\d{5}-of-\d{5}$")
_V1_SHARD_PATTERN = "-?????-of-?????"
_TABLE_MAGIC = bytes.fromhex("57fb808b247547db")  # The last bytes of a V1 checkpoint and of a V2 index.
_STATE_FILE_NAME = "checkpoint"
_LATEST_PATH_LINE = re.compile(rb'^model_checkpoint_path: *"(.*)"', re.MULTILINE)
_PART_SEG_SUBDIRECTORY = "trained_models"  # Where the reference's part training saves.


def find_checkpoint(path: Path) -> str | None:
    """Return the argument for TensorFlow's checkpoint reader, or None if `path` names no checkpoint.

    Args:
        path: A checkpoint's prefix, any one of its files, or its directory.
    """
    if path.name == _STATE_FILE_NAME and path.is_file():
        path = path.parent
    if not path.is_dir():
        return _resolve_prefix(path)
    if latest_prefix := _read_latest_prefix(path):
        return latest_prefix
    candidates = [file for file in path.iterdir() if _is_table_file(file) or file.suffix == ".index"]
    prefixes = sorted({prefix for file in candidates if (prefix := _resolve_prefix(file))})
    if len(prefixes) > 1:
        names = ", ".join(Path(prefix).name for prefix in prefixes)
        raise UserError(f"{path} contains several checkpoints; name one of {names}")
    if prefixes:
        return prefixes[0]
    subdirectory = path / _PART_SEG_SUBDIRECTORY
    return find_checkpoint(subdirectory) if subdirectory.is_dir() else None


def list_checkpoint_files(path: Path) -> list[Path]:
    """Return the files of the checkpoint that `path` names, or an empty list if it names none."""
    if not (prefix := find_checkpoint(path)):
        return []
    prefix = prefix.removesuffix(_V1_SHARD_PATTERN)
    files = [Path(name) for name in glob.glob(f"{glob.escape(prefix)}*") if _remove_file_suffix(name) == prefix]
    state_file = Path(prefix).with_name(_STATE_FILE_NAME)
    return [*files, state_file] if state_file.is_file() else files


def _read_latest_prefix(directory: Path) -> str | None:
    """The directory may have moved since its state file was written, so only the file name in there is used."""
    state_file = directory / _STATE_FILE_NAME
    if not state_file.is_file() or not (match := _LATEST_PATH_LINE.search(state_file.read_bytes())):
        return None
    return _resolve_prefix(directory / PureWindowsPath(os.fsdecode(match[1])).name)


def _remove_file_suffix(name: str) -> str:
    return _V1_SHARD_SUFFIX.sub("", _V2_FILE_SUFFIX.sub("", name))


def _resolve_prefix(path: Path) -> str | None:
    prefix = _remove_file_suffix(str(path))
    if Path(f"{prefix}.index").is_file() or _is_table_file(Path(prefix)):
        return prefix
    return prefix + _V1_SHARD_PATTERN if glob.glob(glob.escape(prefix) + _V1_SHARD_PATTERN) else None


def _is_table_file(path: Path) -> bool:
    if not path.is_file() or path.stat().st_size < len(_TABLE_MAGIC):
        return False
    with path.open("rb") as file:
        file.seek(-len(_TABLE_MAGIC), os.SEEK_END)
        return file.read() == _TABLE_MAGIC
