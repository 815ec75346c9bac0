"""Every export format, by name. Its writer and its runtime are imported only when they are used."""

import dataclasses
import pkgutil
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from pointnet_tf.errors import UserError
from pointnet_tf.exports import files
from pointnet_tf.prediction.backend import Backend

if TYPE_CHECKING:
    import keras


@dataclasses.dataclass(frozen=True)
class ExportFormat:
    """A registry entry.

    Attributes:
        name: The value of `--format`.
        suffix: The file's suffix. It is empty for a directory.
        module_name: The module in this package that defines `write_export` and `run_export`.
        backend_name: The `Backend` class, as `module:name` inside `pointnet_tf`.
        needs_tensorflow: Whether the backend imports TensorFlow.
    """

    name: str
    suffix: str
    module_name: str
    backend_name: str
    needs_tensorflow: bool = False

    @property
    def is_directory(self) -> bool:
        """Whether an export is a directory, rather than one file with a card file beside it."""
        return not self.suffix

    def write(self, model: keras.Model, path: Path) -> None:
        """Write `model` to `path`, which must not exist."""
        pkgutil.resolve_name(f"pointnet_tf.exports.{self.module_name}:write_export")(model, path)

    def load_backend(self, path: Path) -> Backend:
        """Open the export at `path`."""
        return pkgutil.resolve_name(f"pointnet_tf.{self.backend_name}")(path)

    def run(self, backend: Backend, inputs: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        """Return all outputs of this format's `backend`, not only the logits, for `inputs` by name."""
        return pkgutil.resolve_name(f"pointnet_tf.exports.{self.module_name}:run_export")(backend, inputs)

    def list_files(self, path: Path) -> list[Path]:
        """Return the files of an export at `path`, whether or not they exist."""
        return files.list_saved_model_files(path) if self.is_directory else [path, files.get_card_path(path)]

    def check_replaceable(self, path: Path) -> None:
        """Raise `UserError` if an export to `path` would replace anything but an earlier export."""
        if self.is_directory:
            files.check_saved_model_replaceable(path)
        else:
            files.check_file_replaceable(path, self.name)


SAVED_MODEL = ExportFormat(
    "saved_model", "", "saved_model_format", "exports.saved_model_backend:SavedModelBackend", needs_tensorflow=True
)
EXPORT_FORMATS = {
    "saved_model": SAVED_MODEL,
    "onnx": ExportFormat("onnx", ".onnx", "onnx_format", "prediction.onnx_backend:OnnxBackend"),
    "litert": ExportFormat("litert", ".tflite", "litert_format", "prediction.litert_backend:LiteRtBackend"),
}


def _find_format_by_suffix(path: Path) -> ExportFormat | None:
    formats = {entry.suffix: entry for entry in EXPORT_FORMATS.values() if not entry.is_directory}
    return formats.get(path.suffix.lower())


def find_export_format(path: Path) -> ExportFormat | None:
    """Return the format of the existing export at `path`, or None if there is none."""
    if (path / files.SAVED_MODEL_GRAPH_FILE).is_file():
        return SAVED_MODEL
    return _find_format_by_suffix(path) if path.is_file() else None


def choose_export_format(output_path: Path, format_name: str | None) -> ExportFormat:
    """Return the format `format_name` or, without one, that of the suffix. The two must not contradict each other."""
    suffix_format = _find_format_by_suffix(output_path)
    export_format = EXPORT_FORMATS[format_name] if format_name else suffix_format or SAVED_MODEL
    if suffix_format not in (None, export_format) or output_path.suffix.lower() == ".keras":
        raise UserError(
            f"{output_path} is a misleading name for a {export_format.name} export; change its suffix, or --format"
        )
    return export_format
