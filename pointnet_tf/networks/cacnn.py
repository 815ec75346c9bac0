"""The CACNN networks as models that store a card: [B, N, K] -> logits [B, N, S]."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

import cacnn_tf
from cacnn_tf.networks import XYZ_SCALE
from pointnet_tf.card import ModelCard
from pointnet_tf.errors import UserError
from pointnet_tf.networks.end_points import assemble, create_category_input, create_point_input


def _build_model(network: Callable[..., Any], card: ModelCard, category_input: bool, **options: Any) -> keras.Model:
    points = create_point_input(card)
    options.setdefault("xyz_scale", XYZ_SCALE / (card.block_size or 1))  # A block is in the units of its data.
    if not category_input:
        return assemble(card, points, **network(points, card.num_classes, **options))
    if not card.categories:
        raise UserError(f"--category_input is for parts, not {card.task}")
    category = create_category_input()
    named_tensors = network(points, card.num_classes, ops.one_hot(category, len(card.categories)), **options)
    return assemble(card, {"points": points, "category": category}, **named_tensors)


def cacnn(card: ModelCard, category_input: bool = False, **options: Any) -> keras.Model:
    """Build `cacnn_tf.cacnn` with its `options`. With `category_input`, the model also takes the object's category."""
    return _build_model(cacnn_tf.cacnn, card, category_input, vector_starts=card.vector_starts, **options)


def cacnn_lite(card: ModelCard, category_input: bool = False, **options: Any) -> keras.Model:
    """Build `cacnn_tf.cacnn_lite`. See `cacnn` for the arguments."""
    return _build_model(cacnn_tf.cacnn_lite, card, category_input, **options)
