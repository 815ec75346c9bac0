"""PointNet, PointNet++ and CACNN for TensorFlow 2 and Keras 3. See docs/api.md."""

import importlib
import os
import platform
from typing import TYPE_CHECKING, Any

from pointnet_tf.card import ModelCard
from pointnet_tf.commands.keras_registration import register_on_keras_import
from pointnet_tf.errors import UserError

if TYPE_CHECKING:
    from pointnet_tf.commands.convert import convert
    from pointnet_tf.commands.evaluate import evaluate
    from pointnet_tf.commands.explain import explain
    from pointnet_tf.commands.export import export
    from pointnet_tf.commands.load_model import load_model
    from pointnet_tf.commands.predict import Predictor, predict, preprocess
    from pointnet_tf.commands.train import train
    from pointnet_tf.networks.end_points import assemble, card_of, end_points
    from pointnet_tf.networks.registry import create_model
    from pointnet_tf.tf1.restore import load_tf1_weights

# By default TensorFlow enables oneDNN only on processors with neural-network instructions, although it is faster on
# other x86 processors too. TensorFlow reads the variable once, on import.
if platform.machine() == "x86_64":
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")

# Imported on first use, because importing TensorFlow takes seconds and not every command needs it.
_LAZY_MODULES = {
    "Predictor": "commands.predict",
    "assemble": "networks.end_points",
    "card_of": "networks.end_points",
    "convert": "commands.convert",
    "create_model": "networks.registry",
    "end_points": "networks.end_points",
    "evaluate": "commands.evaluate",
    "explain": "commands.explain",
    "export": "commands.export",
    "load_model": "commands.load_model",
    "load_tf1_weights": "tf1.restore",
    "predict": "commands.predict",
    "preprocess": "commands.predict",
    "train": "commands.train",
}
__all__ = ["ModelCard", "UserError", *_LAZY_MODULES]


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'pointnet_tf' has no attribute {name!r}")
    return getattr(importlib.import_module(f"pointnet_tf.{_LAZY_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__


register_on_keras_import()
