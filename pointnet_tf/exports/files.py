"""The files of each export, and how to tell them from the user's own."""

import json
import mmap
from pathlib import Path

from pointnet_tf.errors import UserError, format_names
from pointnet_tf.prediction.backend import CARD_KEY

SAVED_MODEL_GRAPH_FILE = "saved_model.pb"
SAVED_MODEL_CARD_FILE = f"assets.extra/{CARD_KEY}.json"
_SAVED_MODEL_FILES = (
    SAVED_MODEL_GRAPH_FILE,
    SAVED_MODEL_CARD_FILE,
    "fingerprint.pb",
    "variables/variables.index",
    "variables/variables.data-00000-of-00001",
)
_SAVED_MODEL_DIRECTORIES = ("assets", "assets.extra", "variables")


def get_card_path(export_path: Path) -> Path:
    """Return the JSON file beside a single-file export, for runtimes that cannot read a model's metadata."""
    return export_path.with_name(f"{export_path.name}.json")


def list_saved_model_files(directory: Path) -> list[Path]:
    """Return the files of the SavedModel in `directory`."""
    return [directory / name for name in _SAVED_MODEL_FILES]


def check_saved_model_replaceable(directory: Path) -> None:
    """Raise `UserError` unless `directory` is absent, or contains an earlier export and nothing else."""
    if not directory.exists() or (directory.is_dir() and not any(directory.iterdir())):
        return
    if not (directory / SAVED_MODEL_CARD_FILE).is_file():
        raise _create_foreign_file_error(directory, "saved_model export")
    names = {path.relative_to(directory).as_posix() for path in directory.rglob("*")}
    if other_names := names - {*_SAVED_MODEL_FILES, *_SAVED_MODEL_DIRECTORIES}:
        raise UserError(
            f"{directory} also contains {format_names(sorted(other_names))}, which `pointnet export` did not write, "
            "so it is not replaced; move those files, or choose another name"
        )


def check_file_replaceable(path: Path, format_name: str) -> None:
    """Raise `UserError` unless the single-file export `path` and its card file are each absent or an earlier one."""
    if path.exists() and not _contains_card(path):
        raise _create_foreign_file_error(path, f"{format_name} export")
    card_path = get_card_path(path)
    if card_path.exists() and not _is_card_file(card_path):
        raise _create_foreign_file_error(card_path, "model card")


def _contains_card(path: Path) -> bool:
    """ONNX and LiteRT both store metadata as plain bytes, so the search needs neither runtime."""
    if not path.is_file() or not path.stat().st_size:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(CARD_KEY.encode()) >= 0 and content.find(b'{"format_version": ') >= 0


def _is_card_file(path: Path) -> bool:
    try:
        stored = json.loads(path.read_bytes())
    except OSError, ValueError:
        return False
    return isinstance(stored, dict) and stored.keys() >= {"format_version", "preprocessing", "class_names"}


def _create_foreign_file_error(path: Path, description: str) -> UserError:
    return UserError(f"{path} is not an earlier {description}, so it is not replaced; choose another name")
