"""Imports TensorFlow. The `pointnet` command does so quietly and faster; a Python program keeps its own settings."""

import contextlib
import contextvars
import gc
import importlib
import logging
import os
import sys
from collections.abc import Iterator

from pointnet_tf.console import silence_native_stderr

_allows_process_settings = contextvars.ContextVar("allows_process_settings", default=False)


@contextlib.contextmanager
def allow_process_settings() -> Iterator[None]:
    """Let `import_tensorflow` change process-wide settings inside this block, as a command may."""
    token = _allows_process_settings.set(True)
    try:
        yield
    finally:
        _allows_process_settings.reset(token)


def import_tensorflow() -> None:
    """Import TensorFlow. Inside `allow_process_settings`, also make it Keras's backend and silence it."""
    if "tensorflow" in sys.modules or not _allows_process_settings.get():
        importlib.import_module("tensorflow")
        return
    os.environ["KERAS_BACKEND"] = "tensorflow"
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # The garbage collector's passes over TensorFlow's objects cost a second, so those objects are frozen instead.
    gc.disable()
    try:
        with silence_native_stderr():
            import tensorflow as tf
    finally:
        gc.freeze()
        gc.enable()
    tf.get_logger().setLevel("ERROR")
    logging.getLogger("absl").setLevel("ERROR")


def import_tensorflow_quietly() -> None:
    """Import TensorFlow as the `pointnet` command does."""
    with allow_process_settings():
        import_tensorflow()
