"""Runs a Keras model for inference, from one trace for all batch and point counts."""

import copy
import weakref

import keras
import numpy as np
import tensorflow as tf

import tf_util
from pointnet_tf.card import ModelCard
from pointnet_tf.networks.end_points import (
    create_model_inputs,
    end_points,
    get_end_points_layer,
    get_regularizer_weight,
    parse_card,
    takes_category,
)
from pointnet_tf.networks.runtime import override_tensor_float_32

_OUTPUT_NAMES = ("logits", "global_feature", "category_logits")


class KerasBackend:
    """The `Backend` of a Keras model.

    Args:
        model: A model with a card.
        frozen: Copy the weights and the card as they are now, which is slower to set up and faster to run. Otherwise
            later changes to either take effect.
    """

    def __init__(self, model: keras.Model, frozen: bool = True) -> None:
        # Nothing here may reference `model` itself, or `get_live_backend` would keep it alive.
        layer = get_end_points_layer(model)
        self._live_layer = None if frozen else layer
        self._card_text = layer.card
        self._card = parse_card(layer.card)
        self.takes_category = takes_category(model)
        with tf_util.mode(frozen=frozen), override_tensor_float_32(False):
            self._function = _trace_inference(model, len(self._card.channels))

    @property
    def card(self) -> ModelCard:
        """The model's card. Assigning one overrides it for this backend only."""
        if self._live_layer and self._live_layer.card != self._card_text:
            self._card = parse_card(self._live_layer.card)
            self._card_text = self._live_layer.card
        return self._card

    @card.setter
    def card(self, card: ModelCard) -> None:
        self._live_layer = None
        self._card = card

    def run(self, points: np.ndarray, categories: np.ndarray) -> dict[str, np.ndarray]:
        """Return the model's outputs. See `Backend`."""
        with override_tensor_float_32(False):
            outputs = self._function(tf.constant(points, tf.float32), tf.constant(categories, tf.int32))
            return {name: tensor.numpy() for name, tensor in outputs.items()}


_live_backends: weakref.WeakKeyDictionary[keras.Model, KerasBackend] = weakref.WeakKeyDictionary()


def get_live_backend(model: keras.Model) -> KerasBackend:
    """Return a backend that follows the weights and card of `model`. Its trace is cached until the model is freed."""
    if model not in _live_backends:
        _live_backends[model] = KerasBackend(model, frozen=False)
    return copy.copy(_live_backends[model])


def _trace_inference(model: keras.Model, channel_count: int) -> tf.types.experimental.ConcreteFunction:
    end_points_model = end_points(model)
    regularizer_weight = get_regularizer_weight(model)

    def infer(points: tf.Tensor, category: tf.Tensor) -> dict[str, tf.Tensor]:
        tensors = end_points_model(create_model_inputs(end_points_model, points, category))
        outputs = {name: tensors[name] for name in _OUTPUT_NAMES if name in tensors}
        if "transform" in tensors:
            outputs["regularization"] = regularizer_weight * tf_util.orthogonality_penalties(tensors["transform"])
        return {name: tf.cast(tensor, tf.float32) for name, tensor in outputs.items()}

    signature = tf.TensorSpec([None, None, channel_count]), tf.TensorSpec([None], tf.int32)
    return tf.function(infer, autograph=False).get_concrete_function(*signature)
