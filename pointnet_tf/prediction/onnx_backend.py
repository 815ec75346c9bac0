"""Runs an ONNX export with ONNX Runtime."""

import json
from pathlib import Path

import numpy as np

from pointnet_tf.card import ModelCard
from pointnet_tf.errors import UserError, import_extra, summarize_error
from pointnet_tf.prediction.backend import CARD_KEY


class OnnxBackend:
    """The `Backend` of the ONNX file at `path`."""

    def __init__(self, path: Path) -> None:
        onnxruntime = import_extra("onnxruntime", "onnx")
        try:
            self.session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        except Exception as error:  # ONNX Runtime's exceptions have no common base class.
            raise UserError(f"{path} is truncated or is not an ONNX model ({summarize_error(error)})") from error
        metadata = self.session.get_modelmeta().custom_metadata_map
        if CARD_KEY not in metadata:
            raise UserError(f"{path} has no model card; write it with `pointnet export`")
        self.card = ModelCard.from_json(json.loads(metadata[CARD_KEY]))
        self.takes_category = len(self.session.get_inputs()) > 1

    def run(self, points: np.ndarray, categories: np.ndarray) -> dict[str, np.ndarray]:
        """Return `logits`. See `Backend`."""
        inputs = {"points": points, "category": categories} if self.takes_category else {"points": points}
        [logits] = self.session.run(["logits"], inputs)
        return {"logits": logits}
