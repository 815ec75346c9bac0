"""The two classifiers: [B, N, K] -> logits [B, S]."""

import keras

from pointnet_tf.card import ModelCard
from pointnet_tf.networks.blocks import BATCH_NORM, LINEAR, apply_encoder
from pointnet_tf.networks.end_points import assemble, create_point_input
from tf_util import dropout, fully_connected


def pointnet_cls(
    card: ModelCard,
    input_transform: bool = True,
    feature_transform: bool = True,
    reg_weight: float = 0.001,
    keep_prob: float = 0.7,
) -> keras.Model:
    """Build the PointNet classifier. The first three options give the rows of the paper's Table 5.

    Args:
        card: Gives the channels and the class count.
        input_transform: Align the points with a T-Net.
        feature_transform: Align the 64-channel features with a T-Net.
        reg_weight: The weight of the feature transform's orthogonality loss.
        keep_prob: The keep probability of the head's two dropout layers.
    """
    points = create_point_input(card)
    named_tensors = apply_encoder(points, card, input_transform, feature_transform, reg_weight)
    x = fully_connected(named_tensors["global_feature"], 512, "fc1", **BATCH_NORM)
    x = dropout(x, scope="dp1", keep_prob=keep_prob)
    x = fully_connected(x, 256, "fc2", **BATCH_NORM)
    x = dropout(x, scope="dp2", keep_prob=keep_prob)
    return assemble(card, points, fully_connected(x, card.num_classes, "fc3", **LINEAR), **named_tensors)


def pointnet_cls_basic(card: ModelCard, keep_prob: float = 0.7) -> keras.Model:
    """Build the paper's vanilla PointNet: no T-Nets, and one dropout layer with `keep_prob`."""
    points = create_point_input(card)
    named_tensors = apply_encoder(points, card, input_transform=False, feature_transform=False, reg_weight=0)
    x = fully_connected(named_tensors["global_feature"], 512, "fc1", **BATCH_NORM)
    x = fully_connected(x, 256, "fc2", **BATCH_NORM)
    x = dropout(x, scope="dp1", keep_prob=keep_prob)
    return assemble(card, points, fully_connected(x, card.num_classes, "fc3", **LINEAR), **named_tensors)
