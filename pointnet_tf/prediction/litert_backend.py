"""Runs a LiteRT export with the LiteRT interpreter."""

import json
import os
from pathlib import Path

import numpy as np

from pointnet_tf.card import ModelCard
from pointnet_tf.console import silence_native_stderr
from pointnet_tf.errors import UserError, import_extra, summarize_error
from pointnet_tf.prediction.backend import CARD_KEY


class LiteRtBackend:
    """The `Backend` of the LiteRT file at `path`."""

    def __init__(self, path: Path) -> None:
        interpreter_module = import_extra("ai_edge_litert.interpreter", "litert")
        content = path.read_bytes()
        try:
            with silence_native_stderr():
                interpreter = interpreter_module.Interpreter(model_content=content, num_threads=os.process_cpu_count())
                self.signature_runner = interpreter.get_signature_runner()
        except (ValueError, RuntimeError) as error:
            raise UserError(f"{path} is truncated or is not a LiteRT model ({summarize_error(error)})") from error
        self.card = _read_card(path, content)
        self.takes_category = "category" in self.signature_runner.get_input_details()
        self._has_run = False

    def run(self, points: np.ndarray, categories: np.ndarray) -> dict[str, np.ndarray]:
        """Return `logits`. See `Backend`."""
        inputs = {"points": points, "category": categories} if self.takes_category else {"points": points}
        if self._has_run:
            return {"logits": self.signature_runner(**inputs)["logits"]}
        with silence_native_stderr():  # The first call announces the XNNPACK delegate.
            logits = self.signature_runner(**inputs)["logits"]
        self._has_run = True
        return {"logits": logits}


def _read_card(path: Path, content: bytes) -> ModelCard:
    schema = import_extra("ai_edge_litert.schema_py_generated", "litert")
    model = schema.Model.GetRootAs(content)
    for index in range(model.MetadataLength()):
        metadata = model.Metadata(index)
        if metadata.Name() == CARD_KEY.encode():
            return ModelCard.from_json(json.loads(model.Buffers(metadata.Buffer()).DataAsNumpy().tobytes()))
    raise UserError(f"{path} has no model card; write it with `pointnet export`")
