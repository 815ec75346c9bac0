"""Reading and writing `.keras` files."""

import json
import zipfile
import zlib
from pathlib import Path

import keras

from pointnet_tf.card import ModelCard
from pointnet_tf.errors import UserError, summarize_error
from pointnet_tf.io.atomic_write import write_atomically
from pointnet_tf.networks.end_points import parse_card


def save_keras_file(model: keras.Model, path: Path) -> None:
    """Write `model` to `path` atomically."""
    with write_atomically(path) as temporary_path:
        keras.saving.save_model(model, temporary_path)


def load_keras_file(path: Path) -> keras.Model:
    """Return the model in the file at `path`, without its optimizer. It is loaded in safe mode."""
    if not path.exists():
        raise UserError(f"{path} does not exist")
    if not zipfile.is_zipfile(path):
        raise UserError(f"{path} is truncated or is not a .keras file")
    read_stored_card(path)  # Rejects a newer format, before Keras fails on its layers.
    try:
        return keras.saving.load_model(path, compile=False, safe_mode=True)
    except Exception as error:  # A corrupt archive raises any exception of zipfile, json, h5py or Keras.
        raise UserError(f"{path} cannot be loaded: {summarize_error(error)}") from error


def read_stored_card(path: Path) -> ModelCard | None:
    """Return the card in the `.keras` file at `path` without building the model, or None if the file has none."""
    try:
        with zipfile.ZipFile(path) as archive:
            config = json.loads(archive.read("config.json"))
        return parse_card(config["config"]["layers"][-1]["config"]["card"])
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    except OSError, ValueError, LookupError, TypeError, zipfile.BadZipFile, zlib.error:
        return None
