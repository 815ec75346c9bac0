"""The reference's part network: points [B, N, K] and category [B] -> logits [B, N, S]."""

import keras
from keras import ops

from pointnet_tf.card import ModelCard
from pointnet_tf.networks.blocks import BATCH_NORM, LINEAR, apply_feature_transform, apply_input_transform
from pointnet_tf.networks.end_points import assemble, create_category_input, create_point_input
from tf_util import dropout, fully_connected, point_conv, point_conv_and_max, transform_net


def pointnet_part_seg(card: ModelCard, reg_weight: float = 0.001, keep_prob: float = 0.8) -> keras.Model:
    """Build the part network. Its category head is trained only if the loss gives it a weight.

    Args:
        card: Gives the channels, the class count and the category count.
        reg_weight: The weight of the feature transform's orthogonality loss.
        keep_prob: The keep probability of the part head's dropout layers.
    """
    points = create_point_input(card)
    category = create_category_input()

    input_transform = transform_net(
        points, "transform_net1", 3, {"tconv1": 64, "tconv3": 128, "tconv4": 1024}, {"tfc1": 128, "tfc2": 128}
    )
    out1 = point_conv(apply_input_transform(points, input_transform, card), 64, "conv1", first=True, **BATCH_NORM)
    out2 = point_conv(out1, 128, "conv2", **BATCH_NORM)
    out3 = point_conv(out2, 128, "conv3", **BATCH_NORM)
    transform = transform_net(out3, "transform_net2", 128, {"tconv1": 256, "tconv2": 1024})
    out4 = point_conv(apply_feature_transform(out3, transform, reg_weight), 512, "conv4", **BATCH_NORM)
    out5, global_feature = point_conv_and_max(out4, 2048, "conv5", **BATCH_NORM)

    x = fully_connected(global_feature, 256, "cla/fc1", **BATCH_NORM)
    x = fully_connected(x, 256, "cla/fc2", **BATCH_NORM)
    x = dropout(x, scope="cla/dp1", keep_prob=0.7)
    category_logits = fully_connected(x, len(card.categories), "cla/fc3", **LINEAR)

    one_hot = ops.one_hot(category, len(card.categories))
    x = point_conv([global_feature, one_hot, out1, out2, out3, out4, out5], 256, "seg/conv1", **BATCH_NORM)
    x = dropout(x, scope="seg/dp1", keep_prob=keep_prob)
    x = point_conv(x, 256, "seg/conv2", **BATCH_NORM)
    x = dropout(x, scope="seg/dp2", keep_prob=keep_prob)
    x = point_conv(x, 128, "seg/conv3", **BATCH_NORM)
    return assemble(
        card,
        {"points": points, "category": category},
        point_conv(x, card.num_classes, "seg/conv4", **LINEAR),
        category_logits=category_logits,
        global_feature=global_feature,
        input_transform=input_transform,
        transform=transform,
    )
