"""Definitions shared by CACNN's layers."""

from typing import Any

import keras
import tensorflow as tf

register = keras.saving.register_keras_serializable("cacnn_tf")

BATCH_NORM: dict[str, Any] = {"bn": True, "bn_decay": 0.5}  # PointNet's batch norm, with its scheduled decay.


def scale_coordinates(points: tf.Tensor, factor: float) -> tf.Tensor:
    """Return `points` [..., F] with x, y and z multiplied by `factor`, and the other channels unchanged."""
    return points * [factor if channel < 3 else 1 for channel in range(points.shape[-1])]
