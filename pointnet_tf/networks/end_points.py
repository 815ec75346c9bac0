"""How a functional model stores its card and its named intermediate outputs."""

import json
from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf
from keras import KerasTensor

from pointnet_tf.card import ModelCard
from pointnet_tf.errors import UserError
from tf_util import OrthogonalityRegularizer
from tf_util.base import Layer
from tf_util.keras_internals import get_first_call_argument, get_producing_operation


@keras.saving.register_keras_serializable("pointnet_tf")
class EndPoints(Layer):
    """A model's last layer. It takes every named tensor and returns the logits.

    Args:
        card: The model's card as JSON text, in any released format.
    """

    def __init__(self, card: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.card = card

    def call(self, tensors: Mapping[str, tf.Tensor]) -> tf.Tensor:
        """Return the logits as float32."""
        return tf.cast(tensors["logits"], tf.float32)

    def compute_output_spec(self, tensors: Mapping[str, KerasTensor]) -> KerasTensor:
        """Return float32 with the shape of the logits."""
        return KerasTensor(tensors["logits"].shape, "float32")


def serialize_card(card: ModelCard) -> str:
    """Return the JSON text that models and exports store."""
    return json.dumps(card.to_json())


def parse_card(text: str | bytes) -> ModelCard:
    """Return the card of JSON text in any released format."""
    return ModelCard.from_json(json.loads(text))


def create_point_input(card: ModelCard) -> KerasTensor:
    """Return the input `points`, float32 [B, N, K], with free batch and point axes."""
    return keras.Input((None, len(card.channels)), name="points")


def create_category_input() -> KerasTensor:
    """Return the input `category`, int32 [B]."""
    return keras.Input((), dtype="int32", name="category")


def assemble(card: ModelCard, inputs: Any, logits: KerasTensor, **named_tensors: KerasTensor) -> keras.Model:
    """Return a model that stores `card`, and so works with `train`, `predict`, `evaluate` and `export`.

    Args:
        card: The model's task, classes and preprocessing.
        inputs: A `keras.Input` [B, N, K], or for a part network a dict of `points` and `category`, int32 [B].
        logits: [B, S] or [B, N, S].
        **named_tensors: Further outputs for `end_points`, such as `global_feature`.
    """
    output = EndPoints(serialize_card(card), name="end_points")({"logits": logits, **named_tensors})
    return keras.Model(inputs, output, name=card.network or None)


def has_card(model: keras.Model) -> bool:
    """Return whether `model` was built by `assemble`."""
    return bool(model.layers) and isinstance(model.layers[-1], EndPoints)


def get_end_points_layer(model: keras.Model) -> EndPoints:
    """Return the layer that stores the card, or raise `UserError` if there is none."""
    if not has_card(model):
        raise UserError(f"the model {model.name} has no card; build it with pointnet_tf.assemble")
    return model.layers[-1]


def card_of(model: keras.Model) -> ModelCard:
    """Return the task, class names, channels and preprocessing that `model` stores."""
    return parse_card(get_end_points_layer(model).card)


def set_card(model: keras.Model, card: ModelCard) -> None:
    """Replace the card that `model` stores. The class and channel counts must be the network's."""
    get_end_points_layer(model).card = serialize_card(card)


def get_named_tensors(model: keras.Model) -> dict[str, KerasTensor]:
    """Return the symbolic tensors that were passed to `assemble`, by name."""
    return dict(get_first_call_argument(get_end_points_layer(model)))


def end_points(model: keras.Model) -> keras.Model:
    """Return a model that shares the weights of `model`, and whose output is a dict of every named tensor.

    All built-in networks have `logits` and `global_feature` [B, C]. With T-Nets there are `input_transform` [B, 3, 3]
    and `transform`, the feature transform. The part network adds `category_logits` [B, categories].
    """
    return keras.Model(model.input, get_named_tensors(model))


def get_logits_scope(model: keras.Model) -> str:
    """Return the scope of the layer that computes the logits, which fine-tuning on other classes replaces."""
    return get_producing_operation(get_named_tensors(model)["logits"]).name.replace(".", "/")


def get_regularizer_weight(model: keras.Model) -> float:
    """Return the weight of the orthogonality loss, or 0 if the model has none."""
    return sum(layer.weight for layer in model.layers if isinstance(layer, OrthogonalityRegularizer))


def create_model_inputs(model: keras.Model, points: Any, category: Any) -> Any:
    """Return the argument to call `model` with: `points` [B, N, K], and `category` [B] if it takes one."""
    return {"points": points, "category": category} if takes_category(model) else points


def takes_category(model: keras.Model) -> bool:
    """Return whether `model` has the input `category`."""
    return len(model.inputs) > 1
