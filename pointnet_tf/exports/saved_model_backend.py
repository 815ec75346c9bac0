"""Runs a SavedModel export in a session, as TensorFlow Serving does."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf

from pointnet_tf.errors import UserError, summarize_error
from pointnet_tf.exports.files import SAVED_MODEL_CARD_FILE
from pointnet_tf.networks.end_points import parse_card
from pointnet_tf.networks.runtime import override_tensor_float_32


class SavedModelBackend:
    """The `Backend` of the SavedModel in the directory `path`."""

    def __init__(self, path: Path) -> None:
        card_path = path / SAVED_MODEL_CARD_FILE
        if not card_path.is_file():
            raise UserError(f"{path} has no model card; write it with `pointnet export`")
        # Without a config, the session takes the devices that `configure_devices` selected.
        self.session = tf.compat.v1.Session(graph=tf.Graph())
        try:
            self.card = parse_card(card_path.read_bytes())
            with self.session.graph.as_default():
                meta_graph = tf.compat.v1.saved_model.loader.load(self.session, ["serve"], str(path))
        except UserError:
            raise
        except (OSError, ValueError, LookupError, RuntimeError, tf.errors.OpError) as error:
            raise UserError(f"{path} is truncated or is not a SavedModel ({summarize_error(error)})") from error
        signature = meta_graph.signature_def["serving_default"]
        self._input_tensors = {name: tensor.name for name, tensor in signature.inputs.items()}
        self._output_tensors = {name: tensor.name for name, tensor in signature.outputs.items()}
        self.takes_category = "category" in self._input_tensors

    def run(self, points: np.ndarray, categories: np.ndarray) -> dict[str, np.ndarray]:
        """Return `logits`. See `Backend`."""
        return self.run_signature({"points": points, "category": categories}, ["logits"])

    def run_signature(self, inputs: Mapping[str, np.ndarray], output_names: Sequence[str]) -> dict[str, np.ndarray]:
        """Return the outputs `output_names` of `serving_default` for `inputs` by name."""
        feeds = {tensor_name: inputs[name] for name, tensor_name in self._input_tensors.items()}
        with override_tensor_float_32(False):
            return self.session.run({name: self._output_tensors[name] for name in output_names}, feeds)
