"""The function that every export contains: preprocessed points to `logits`, `probabilities` and `labels`."""

import math
from functools import partial

import keras
import tensorflow as tf

import tf_util
from pointnet_tf.card import ModelCard
from pointnet_tf.networks.end_points import card_of, create_model_inputs, takes_category
from pointnet_tf.tasks.decoding import create_label_table, get_allowed_classes

OUTPUT_NAMES = ("logits", "probabilities", "labels")
_EXCLUDED_LOGIT = -1e30

type Outputs = dict[str, tf.Tensor]


def create_input_signature(model: keras.Model, dtype: tf.DType = tf.float32) -> list[tf.TensorSpec]:
    """Return the specs of `points` [B, N, K] of `dtype` and, if the model takes it, `category`, int32 [B]."""
    signature = [tf.TensorSpec([None, None, len(card_of(model).channels)], dtype, "points")]
    if takes_category(model):
        signature.append(tf.TensorSpec([None], tf.int32, "category"))
    return signature


def serve(model: keras.Model, points: tf.Tensor, category: tf.Tensor | None = None) -> Outputs:
    """Return `OUTPUT_NAMES` for `points` [B, N, K]. With `category` [B], only its parts can be predicted."""
    card = card_of(model)
    if category is None:
        logits = model(points)
        return {"logits": logits, **_decode_logits(logits, card)}

    # ONNX counts a negative index from the end. An index past the end is an error in every CPU runtime.
    category_count = len(card.categories)
    is_valid = (category >= 0) & (category < category_count)
    category = tf.gather(tf.range(category_count), tf.where(is_valid, category, category_count))
    logits = model(create_model_inputs(model, points, category))
    is_allowed = tf.gather(get_allowed_classes(card), category)
    outputs = {"logits": logits, **_decode_logits(tf.where(is_allowed[:, None], logits, _EXCLUDED_LOGIT), card)}
    # GPU kernels do not check indices, so there the cloud gets no answer instead.
    return mask_outputs(outputs, is_valid[:, None], math.nan, card)


def _decode_logits(logits: tf.Tensor, card: ModelCard) -> Outputs:
    labels = tf.argmax(logits, -1, tf.int32)
    if card.label_values:
        labels = tf.gather(create_label_table(card), labels)
    return {"probabilities": tf.nn.softmax(logits), "labels": labels}


def mask_outputs(outputs: Outputs, is_valid: tf.Tensor, fill_value: float, card: ModelCard) -> Outputs:
    """Give the points that are not `is_valid` the label for no class, and `fill_value` in the other outputs.

    Args:
        is_valid: Boolean, broadcastable to the shape of `labels`.
    """
    return {
        "logits": tf.where(is_valid[..., None], outputs["logits"], fill_value),
        "probabilities": tf.where(is_valid[..., None], outputs["probabilities"], fill_value),
        "labels": tf.where(is_valid, outputs["labels"], create_label_table(card)[-1]),
    }


def create_serving_module(model: keras.Model, portable: bool, points_last: bool = False) -> tf.Module:
    """Return a module whose `serve` runs one trace of `model`, with its weights as folded constants.

    Args:
        portable, points_last: See `tf_util.modes.Mode`.
    """
    signature = create_input_signature(model)
    # The export must not depend on the machine that made it, so it is tiled for a CPU even if there is a GPU.
    with tf_util.mode(frozen=True, compiled=False, portable=portable, tiled=not portable, points_last=points_last):
        trace = tf.function(partial(serve, model), autograph=False).get_concrete_function(*signature)
    module = tf.Module()
    module.serve = tf.function(lambda *inputs: trace(*inputs), signature, autograph=False)
    # Only the weights of layers from outside `tf_util` and `cacnn_tf` are still variables.
    captured_ids = {id(handle) for handle in trace.captured_inputs}
    module.captured_variables = [variable for variable in trace.variables if id(variable.handle) in captured_ids]
    return module
