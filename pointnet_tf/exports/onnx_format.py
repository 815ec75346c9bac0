"""Writes an ONNX file."""

from collections.abc import Mapping
from pathlib import Path

import keras
import numpy as np

from pointnet_tf.console import silence_native_stderr
from pointnet_tf.errors import import_extra
from pointnet_tf.exports.serving import OUTPUT_NAMES, create_input_signature, create_serving_module
from pointnet_tf.networks.end_points import card_of, serialize_card
from pointnet_tf.prediction.backend import CARD_KEY
from pointnet_tf.prediction.onnx_backend import OnnxBackend

ONNX_OPSET = 18


def write_export(model: keras.Model, path: Path) -> None:
    """Write `model` to `path`, with its card in `metadata_props`."""
    tf2onnx = import_extra("tf2onnx", "onnx")
    onnx = import_extra("onnx", "onnx")
    module = create_serving_module(model, portable=True, points_last=True)
    with silence_native_stderr():
        proto, _ = tf2onnx.convert.from_function(module.serve, create_input_signature(model), ONNX_OPSET)
    onnx.helper.set_model_props(proto, {CARD_KEY: serialize_card(card_of(model))})
    onnx.save(proto, path, format="protobuf")  # Otherwise the suffix would choose a text format.


def run_export(backend: OnnxBackend, inputs: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
    """Return every output for `inputs`."""
    return dict(zip(OUTPUT_NAMES, backend.session.run(OUTPUT_NAMES, dict(inputs)), strict=True))
