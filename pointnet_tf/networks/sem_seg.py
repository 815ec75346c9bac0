"""The reference's scene network: blocks [B, N, K] -> logits [B, N, S]."""

import keras

from pointnet_tf.card import ModelCard
from pointnet_tf.networks.blocks import BATCH_NORM, LINEAR
from pointnet_tf.networks.end_points import assemble, create_point_input
from tf_util import dropout, fully_connected, point_conv, point_conv_and_max


def pointnet_sem_seg(card: ModelCard, keep_prob: float = 0.7) -> keras.Model:
    """Build the scene network, which has no T-Net. `keep_prob` is that of the head's dropout."""
    points = create_point_input(card)
    x = point_conv(points, 64, "conv1", first=True, **BATCH_NORM)
    x = point_conv(x, 64, "conv2", **BATCH_NORM)
    x = point_conv(x, 64, "conv3", **BATCH_NORM)
    x = point_conv(x, 128, "conv4", **BATCH_NORM)
    point_features, global_feature = point_conv_and_max(x, 1024, "conv5", **BATCH_NORM)

    block_feature = fully_connected(global_feature, 256, "fc1", **BATCH_NORM)
    block_feature = fully_connected(block_feature, 128, "fc2", **BATCH_NORM)

    # The reference excludes these two layers from the decay schedule.
    x = point_conv([point_features, block_feature], 512, "conv6", bn=True)
    x = point_conv(x, 256, "conv7", bn=True)
    x = dropout(x, scope="dp1", keep_prob=keep_prob)
    logits = point_conv(x, card.num_classes, "conv8", **LINEAR)
    return assemble(card, points, logits, global_feature=global_feature)
