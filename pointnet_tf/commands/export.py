"""`pointnet export`: a model as a SavedModel, an ONNX file or a LiteRT file."""

import contextlib
from pathlib import Path
from typing import Any

import keras

from pointnet_tf.commands.load_model import ModelSource, list_model_files, load_model
from pointnet_tf.config.base import PathLike, expand_path
from pointnet_tf.config.commands import ExportSettings
from pointnet_tf.errors import UserError, summarize_error
from pointnet_tf.exports.files import get_card_path
from pointnet_tf.exports.registry import ExportFormat, choose_export_format
from pointnet_tf.exports.verification import verify_export
from pointnet_tf.io.atomic_write import open_atomically, write_atomically
from pointnet_tf.io.output_paths import OutputPathValidator
from pointnet_tf.networks.end_points import card_of, serialize_card
from pointnet_tf.networks.runtime import configure_devices


def export(model: ModelSource, output: PathLike, format: str | None = None, **options: Any) -> float:
    """Export a model, verify the export against it, and only then move it to `output`.

    Args:
        model: A Keras model, or the path of a `.keras` file, run directory or TF1 checkpoint.
        output: A directory for a SavedModel. Otherwise a file; the card is also written to that name plus `.json`.
        format: `saved_model`, `onnx` or `litert`. By default the suffix of `output` decides.
        **options: The other flags of `pointnet export`.

    Returns:
        The largest difference between the logits of the export and of the model.
    """
    settings = ExportSettings(format=format, **options)
    output_path = expand_path(output)
    export_format = choose_export_format(output_path, settings.format)
    validator = OutputPathValidator(list_model_files(model), settings.overwrite)
    _check_output(output_path, export_format, validator)

    configure_devices()
    keras_model = load_model(model)
    card_text = serialize_card(card_of(keras_model))
    with contextlib.ExitStack() as stack:  # Neither file is moved into place before both are complete.
        if not export_format.is_directory:
            card_file = stack.enter_context(open_atomically(get_card_path(output_path), "w"))
            print(card_text, file=card_file, flush=True)
        temporary_path = stack.enter_context(write_atomically(output_path))
        difference = _write_and_verify(keras_model, export_format, temporary_path)
        _check_output(output_path, export_format, validator)  # Files may have appeared during the conversion.
    print(
        f"Wrote {output_path} ({export_format.name}); "
        f"its largest difference from the model's logits is {difference:.2e}"
    )
    return difference


def _check_output(output_path: Path, export_format: ExportFormat, validator: OutputPathValidator) -> None:
    validator.check(output_path)
    if not export_format.is_directory:
        validator.check(get_card_path(output_path))
    export_format.check_replaceable(output_path)


def _write_and_verify(model: keras.Model, export_format: ExportFormat, path: Path) -> float:
    try:
        export_format.write(model, path)
        return verify_export(model, export_format, path)
    except UserError, OSError, MemoryError:
        raise
    except Exception as error:  # Each converter has exceptions of its own.
        raise UserError(f"{model.name} cannot be exported as {export_format.name}: {summarize_error(error)}") from error
