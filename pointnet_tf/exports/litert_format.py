"""Writes a LiteRT file."""

import contextlib
import io
from collections.abc import Mapping
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from pointnet_tf.console import silence_native_stderr
from pointnet_tf.errors import import_extra
from pointnet_tf.exports.serving import create_serving_module
from pointnet_tf.networks.end_points import card_of, serialize_card
from pointnet_tf.prediction.backend import CARD_KEY
from pointnet_tf.prediction.litert_backend import LiteRtBackend

_FILE_IDENTIFIER = b"TFL3"
_INITIAL_BUFFER_SIZE = 1 << 20


def write_export(model: keras.Model, path: Path) -> None:
    """Write `model` to `path`, with its card as a metadata entry."""
    schema = import_extra("ai_edge_litert.schema_py_generated", "litert")
    flatbuffers = import_extra("flatbuffers", "litert")
    module = create_serving_module(model, portable=True)
    converter = tf.lite.TFLiteConverter.from_concrete_functions([module.serve.get_concrete_function()], module)
    with silence_native_stderr(), contextlib.redirect_stdout(io.StringIO()):
        converted = schema.ModelT.InitFromPackedBuf(converter.convert(), 0)

    card_bytes = np.frombuffer(serialize_card(card_of(model)).encode(), np.uint8)
    converted.metadata = [*(converted.metadata or ()), schema.MetadataT(CARD_KEY, len(converted.buffers))]
    converted.buffers.append(schema.BufferT(card_bytes))
    builder = flatbuffers.Builder(_INITIAL_BUFFER_SIZE)
    builder.Finish(converted.Pack(builder), file_identifier=_FILE_IDENTIFIER)
    path.write_bytes(builder.Output())


def run_export(backend: LiteRtBackend, inputs: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
    """Return every output for `inputs`."""
    with silence_native_stderr():
        return backend.signature_runner(**inputs)
