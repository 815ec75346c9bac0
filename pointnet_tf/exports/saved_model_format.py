"""Writes a SavedModel."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from pointnet_tf.exports.files import SAVED_MODEL_CARD_FILE
from pointnet_tf.exports.raw_serving import serve_raw
from pointnet_tf.exports.saved_model_backend import SavedModelBackend
from pointnet_tf.exports.serving import OUTPUT_NAMES, Outputs, create_input_signature, create_serving_module
from pointnet_tf.networks.end_points import card_of, serialize_card
from pointnet_tf.preprocessing.objects import ObjectPreprocessor
from pointnet_tf.preprocessing.registry import PREPROCESSORS

_RAW_SIGNATURE_DTYPES = {"serve_raw": tf.float32, "serve_raw_float64": tf.float64}


def write_export(model: keras.Model, path: Path) -> None:
    """Write `model` to the directory `path`, with the signatures that docs/export.md lists."""
    card = card_of(model)
    card_text = serialize_card(card)
    module = create_serving_module(model, portable=False)

    def get_metadata(*unused: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"card": tf.constant(card_text), "class_names": tf.constant(card.class_names)}

    functions = {
        "metadata": tf.function(get_metadata, [], autograph=False),
        # TensorFlow Serving's REST API rejects a signature without inputs.
        "metadata_rest": tf.function(get_metadata, [tf.TensorSpec(None, name="unused")], autograph=False),
    }
    if PREPROCESSORS[card.preprocessing] is ObjectPreprocessor:
        functions |= _create_raw_functions(model, module.serve)
    for name, function in functions.items():
        setattr(module, name, function)

    tf.saved_model.save(module, str(path), {"serving_default": module.serve, **functions})
    card_path = path / SAVED_MODEL_CARD_FILE
    card_path.parent.mkdir()
    card_path.write_text(card_text, encoding="utf-8")


def _create_raw_functions(model: keras.Model, serve: Callable[..., Outputs]) -> dict[str, Callable[..., Outputs]]:
    """A signature has one input type, so there is one per type. They share a single trace."""
    shared_signature = [tf.TensorSpec([], tf.bool, "is_float32"), *create_input_signature(model, tf.float64)]
    shared_function = tf.function(partial(serve_raw, card_of(model), serve), shared_signature, autograph=False)

    def serve_any_type(points: tf.Tensor, *category: tf.Tensor) -> Outputs:
        return shared_function(tf.constant(points.dtype == tf.float32), tf.cast(points, tf.float64), *category)

    return {
        name: tf.function(serve_any_type, create_input_signature(model, dtype), autograph=False)
        for name, dtype in _RAW_SIGNATURE_DTYPES.items()
    }


def run_export(backend: SavedModelBackend, inputs: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
    """Return every output for `inputs`."""
    return backend.run_signature(inputs, OUTPUT_NAMES)
