"""The segmentation network of the paper's Figure 2: [B, N, K] -> logits [B, N, S]."""

import keras

from pointnet_tf.card import ModelCard
from pointnet_tf.networks.blocks import BATCH_NORM, LINEAR, apply_encoder
from pointnet_tf.networks.end_points import assemble, create_point_input
from tf_util import point_conv


def pointnet_seg(
    card: ModelCard, input_transform: bool = True, feature_transform: bool = True, reg_weight: float = 0.001
) -> keras.Model:
    """Build the classifier's encoder with a per-point head. See `pointnet_cls` for the arguments."""
    points = create_point_input(card)
    named_tensors = apply_encoder(points, card, input_transform, feature_transform, reg_weight)
    x = point_conv([named_tensors["point_features"], named_tensors["global_feature"]], 512, "conv6", **BATCH_NORM)
    x = point_conv(x, 256, "conv7", **BATCH_NORM)
    x = point_conv(x, 128, "conv8", **BATCH_NORM)
    x = point_conv(x, 128, "conv9", **BATCH_NORM)
    return assemble(card, points, point_conv(x, card.num_classes, "conv10", **LINEAR), **named_tensors)
