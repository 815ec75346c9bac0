"""Small networks, which export in a second."""

import keras

import pointnet_tf
import tf_util
from pointnet_tf import ModelCard
from pointnet_tf.networks.end_points import create_category_input, create_point_input
from tests.tensorflow_helpers import assign_golden_weights

CLASS_NAMES = ("a", "b", "c", "d", "e")


def create_classifier(**card_fields):
    """It pools by the mean as well as the max, so that any added, missing or repeated point changes its output."""
    card = ModelCard("classification", CLASS_NAMES, **card_fields)
    points = create_point_input(card)
    point_features, maxima = tf_util.point_conv_and_max(points, 32, "conv")
    global_feature = keras.ops.concatenate([maxima, 10 * keras.ops.mean(point_features, 1)], -1)
    logits = tf_util.fully_connected(global_feature, card.num_classes, "fc", activation_fn=None)
    return assign_golden_weights(pointnet_tf.assemble(card, points, 0.3 * logits))


def create_part_segmenter(**card_fields):
    card = ModelCard("parts", CLASS_NAMES, categories={"chair": (0, 1, 2), "lamp": (3, 4)}, **card_fields)
    points = create_point_input(card)
    category = create_category_input()
    point_features, global_feature = tf_util.point_conv_and_max(points, 32, "conv")
    features = [point_features, global_feature, keras.ops.one_hot(category, 2)]
    logits = tf_util.point_conv(features, card.num_classes, "head", activation_fn=None)
    return assign_golden_weights(pointnet_tf.assemble(card, {"points": points, "category": category}, logits))
