"""Registers the layers and optimizers as soon as the program imports Keras, for `keras.saving.load_model`.

Importing them with `pointnet_tf` itself would import TensorFlow, which takes seconds.
"""

import importlib
import sys
from types import ModuleType

import wrapt

_REGISTERING_MODULES = ("pointnet_tf.networks", "pointnet_tf.training.optimizers")
# The registering modules import these. Each imports Keras midway, when it cannot be used itself yet.
_DEPENDENCIES = ("keras", "tensorflow", "tf_util", "cacnn_tf")

_imported_dependencies: set[str] = set()


def register_on_keras_import() -> None:
    """Register the classes now if Keras is imported, and otherwise when it is."""
    for name in _DEPENDENCIES:
        wrapt.register_post_import_hook(_handle_import, name)


def _handle_import(module: ModuleType) -> None:
    _imported_dependencies.add(module.__name__)
    is_importing = any(name in sys.modules for name in set(_DEPENDENCIES) - _imported_dependencies)
    if "keras" in _imported_dependencies and not is_importing and sys.modules["keras"].config.backend() == "tensorflow":
        _imported_dependencies.discard("keras")  # The imports below trigger this hook too.
        for name in _REGISTERING_MODULES:
            importlib.import_module(name)
