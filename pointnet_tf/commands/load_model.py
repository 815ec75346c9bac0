"""Resolves MODEL: a Keras model, a `.keras` file, a run directory, a TF1 checkpoint or an export.

TensorFlow is imported only for a model that needs it, so the modules that import it are imported inside functions.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from pointnet_tf.card import ModelCard
from pointnet_tf.commands.startup import import_tensorflow
from pointnet_tf.config.base import PathLike, expand_path, is_path
from pointnet_tf.console import logger
from pointnet_tf.errors import UserError
from pointnet_tf.exports.registry import ExportFormat, find_export_format
from pointnet_tf.io.run_files import MODEL_FILE_NAME
from pointnet_tf.prediction.backend import Backend
from pointnet_tf.tf1.checkpoint import find_checkpoint, list_checkpoint_files

if TYPE_CHECKING:
    import keras

type ModelSource = PathLike | keras.Model


def find_keras_file(path: Path) -> Path | None:
    """Return the `.keras` file that `path` resolves to, or None if it names anything else."""
    if path.suffix.lower() == ".keras" and not path.is_dir():
        return path
    if (path / MODEL_FILE_NAME).is_file():
        return path / MODEL_FILE_NAME
    # The reference's command lines name log/model.ckpt, which a run directory does not contain.
    if path.name == "model.ckpt" and path.with_name(MODEL_FILE_NAME).is_file() and not find_checkpoint(path):
        return path.with_name(MODEL_FILE_NAME)
    return None


def list_model_files(source: ModelSource) -> list[Path]:
    """Return the files that loading `source` reads, which no output may replace."""
    if not (path := _get_path(source)):
        return []
    if keras_file := find_keras_file(path):
        return [keras_file]
    if export_format := find_export_format(path):
        return export_format.list_files(path)
    return list_checkpoint_files(path)


def load_model(path: ModelSource) -> keras.Model:
    """Return the Keras model in a `.keras` file, a run directory or a TF1 checkpoint. Files load in safe mode.

    Args:
        path: The file or directory. A Keras model is returned as it is.
    """
    model_path = _get_path(path)
    if not model_path:
        return _validate_keras_model(path)
    if _find_export_format(model_path):
        raise UserError(f"{model_path} is an export, which only predict and evaluate take; name its source model")
    keras_file = find_keras_file(model_path)
    if not keras_file and not find_checkpoint(model_path):
        cause = "is not a .keras file, a run directory with a model, a TF1 checkpoint or an export"
        raise UserError(
            f"{model_path} {cause if model_path.exists() else 'does not exist'}; name a model, or train one first"
        )

    import_tensorflow()
    from pointnet_tf.networks.end_points import card_of, has_card
    from pointnet_tf.networks.keras_file import load_keras_file
    from pointnet_tf.tf1.restore import import_checkpoint

    if not keras_file:
        model, report = import_checkpoint(model_path)
        logger.info("\n".join(report))
        return model
    model = load_keras_file(keras_file)
    if has_card(model):
        _warn_if_unfinished(model_path, card_of(model))
    return model


def load_backend(source: ModelSource, frozen: bool = True, gpu: int | None = None) -> Backend:
    """Return the backend that runs `source`. An ONNX or LiteRT export imports neither TensorFlow nor Keras.

    Args:
        source: A Keras model, or the path of a model or an export.
        frozen: Copy a Keras model's weights and card as they are now. Otherwise later changes to them take effect.
        gpu: Use only this GPU.
    """
    path = _get_path(source)
    export_format = _find_export_format(path) if path else None
    if not export_format or export_format.needs_tensorflow:
        _start_tensorflow(gpu)
    elif gpu:
        raise UserError(f"--gpu {gpu} does not apply to {path}, which runs on the CPU; omit it, or name the model")
    if path and export_format:
        backend = export_format.load_backend(path)
        _warn_if_unfinished(path, backend.card)
        return backend

    from pointnet_tf.networks.keras_backend import KerasBackend, get_live_backend

    model = load_model(source)
    return KerasBackend(model) if frozen else get_live_backend(model)


def load_card(source: ModelSource) -> ModelCard:
    """Return the card of a Keras model, or of the model or export at a path."""
    path = _get_path(source)
    export_format = _find_export_format(path) if path else None
    if not export_format or export_format.needs_tensorflow:
        import_tensorflow()
    if path and export_format:
        return export_format.load_backend(path).card

    from pointnet_tf.networks.end_points import card_of
    from pointnet_tf.networks.keras_file import read_stored_card

    keras_file = find_keras_file(path) if path else None
    stored_card = read_stored_card(keras_file) if keras_file else None
    return stored_card or card_of(load_model(source))


def _get_path(source: ModelSource) -> Path | None:
    return expand_path(source) if is_path(source) else None


def _find_export_format(path: Path) -> ExportFormat | None:
    """A directory that contains both a `.keras` file and a SavedModel resolves to the former."""
    return None if find_keras_file(path) else find_export_format(path)


def _validate_keras_model(model: Any) -> keras.Model:
    import_tensorflow()
    import keras

    if not isinstance(model, keras.Model):
        raise UserError(f"a model must be a path or a keras.Model, not {type(model).__name__}")
    return model


def _start_tensorflow(gpu: int | None) -> None:
    import_tensorflow()
    from pointnet_tf.networks.runtime import configure_devices

    configure_devices(gpu)


def _warn_if_unfinished(path: Path, card: ModelCard) -> None:
    if card.unfinished_steps:
        completed_count, planned_count = card.unfinished_steps
        logger.warning(
            f"Warning: {path} is unfinished: its run stopped after {completed_count} of {planned_count} steps; "
            "continue it with `pointnet train --resume`"
        )
