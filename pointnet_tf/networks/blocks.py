"""The building blocks that the PointNets share."""

from typing import Any

from keras import KerasTensor

import tf_util
from pointnet_tf.card import ModelCard
from tf_util import point_conv, point_conv_max, transform_net

BATCH_NORM: dict[str, Any] = {"bn": True, "bn_decay": 0.5}  # Batch norm whose decay follows the schedule.
LINEAR: dict[str, Any] = {"activation_fn": None}


def apply_input_transform(points: KerasTensor, matrices: KerasTensor, card: ModelCard) -> KerasTensor:
    """Multiply the positions and normals of `points` [B, N, K], and no other channel, by `matrices` [B, 3, 3]."""
    return tf_util.ApplyTransform(card.vector_starts, name="apply_input_transform")(points, matrices)


def apply_feature_transform(features: KerasTensor, matrices: KerasTensor, reg_weight: float) -> KerasTensor:
    """Multiply `features` [B, N, C] by `matrices` [B, C, C], and add their orthogonality loss times `reg_weight`."""
    matrices = tf_util.OrthogonalityRegularizer(reg_weight, name="regularizer")(matrices)
    return tf_util.ApplyTransform(name="apply_feature_transform")(features, matrices)


def apply_encoder(
    points: KerasTensor, card: ModelCard, input_transform: bool, feature_transform: bool, reg_weight: float
) -> dict[str, KerasTensor]:
    """Apply the paper's Figure 2, up to the max, to `points` [B, N, K].

    Returns:
        `point_features` [B, N, 64], `global_feature` [B, 1024], and the matrices of the T-Nets that are enabled.
    """
    named_tensors = {}
    x = points
    if input_transform:
        named_tensors["input_transform"] = transform_net(x, "transform_net1", 3)
        x = apply_input_transform(x, named_tensors["input_transform"], card)
    x = point_conv(x, 64, "conv1", first=True, **BATCH_NORM)
    x = point_conv(x, 64, "conv2", **BATCH_NORM)
    if feature_transform:
        named_tensors["transform"] = transform_net(x, "transform_net2", 64)
        x = apply_feature_transform(x, named_tensors["transform"], reg_weight)
    named_tensors["point_features"] = x
    x = point_conv(x, 64, "conv3", **BATCH_NORM)
    x = point_conv(x, 128, "conv4", **BATCH_NORM)
    named_tensors["global_feature"] = point_conv_max(x, 1024, "conv5", **BATCH_NORM)
    return named_tensors
