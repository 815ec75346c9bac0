"""CACNN in stock Keras layers, exactly as its equations read: the speed baseline and the tests' reference."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import tf_util

NEIGHBOR_COUNT = 30
CENTER_COUNT = 384
SCALES = (8, 16, 32, 64)
HEAD_COUNT = 3
CONTEXT_WIDTH = 128
XYZ_SCALE = 10
BLOCK_WEIGHT_NAMES = ("weights", "biases", "bn/gamma", "bn/beta", "bn/mean", "bn/variance")


def _find_nearest(queries: tf.Tensor, points: tf.Tensor, k: int) -> tf.Tensor:
    squared_norms = tf.reduce_sum(queries * queries, 2)[:, :, None] + tf.reduce_sum(points * points, 2)[:, None]
    squared_distances = squared_norms - 2 * tf.matmul(queries, points, transpose_b=True)
    return tf.math.top_k(-squared_distances, k).indices


def _gather(values: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    return tf.gather(values, indices, batch_dims=1)


def _sample_farthest_points(xyz: tf.Tensor) -> tf.Tensor:
    def sample_next(
        step: tf.Tensor, last_index: tf.Tensor, min_distances: tf.Tensor, indices: tf.TensorArray
    ) -> tuple[Any, ...]:
        distances = tf.reduce_sum(tf.square(xyz - _gather(xyz, last_index)[:, None]), 2)
        min_distances = tf.minimum(min_distances, distances)
        return step + 1, tf.argmax(min_distances, 1, tf.int32), min_distances, indices.write(step, last_index)

    first_index = tf.zeros(xyz.shape[0], tf.int32)
    initial_state = (0, first_index, tf.fill(xyz.shape[:2], np.inf), tf.TensorArray(tf.int32, CENTER_COUNT))
    *_, indices = tf.while_loop(lambda step, *_: step < CENTER_COUNT, sample_next, initial_state)
    return tf.transpose(indices.stack())


def _interpolate(features: tf.Tensor, sources: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    indices = _find_nearest(targets, sources, 3)
    weights = 1 / tf.maximum(tf.reduce_sum(tf.square(targets[:, :, None] - _gather(sources, indices)), 3), 1e-10)
    weights = tf.stop_gradient(weights / tf.reduce_sum(weights, 2, keepdims=True))
    return tf.reduce_sum(weights[..., None] * _gather(features, indices), 2)


def _get_input_rank(scope: str) -> int:
    if "tfc" in scope or "XYZ" in scope:
        return 2
    return 4 if "edge" in scope or "scale" in scope else 3


def _create_block(values: list[np.ndarray], input_rank: int) -> list[keras.Layer]:
    """Return a dense layer and, if `values` has its weights, a batch norm, in the order of `BLOCK_WEIGHT_NAMES`."""
    input_width, output_width = values[0].shape
    leading_shape = (None,) * (input_rank - 1)
    dense = keras.layers.Dense(output_width)
    dense.build((*leading_shape, input_width))
    dense.set_weights(values[:2])
    if len(values) == 2:
        return [dense]
    batch_norm = keras.layers.BatchNormalization(epsilon=1e-3)
    batch_norm.build((*leading_shape, output_width))
    batch_norm.set_weights(values[2:])
    return [dense, batch_norm]


class LiteralCACNN(keras.Model):
    """Computes the function of a default `cacnn` model: points [B, N, F] -> logits [B, N, S].

    Args:
        model: The model whose weights are copied.
        dropout: Whether to apply dropout in training.
    """

    def __init__(self, model: keras.Model, dropout: bool = True) -> None:
        super().__init__()
        weights = {name: weight.numpy() for name, weight in tf_util.scoped_weights(model).items()}
        self.blocks: dict[str, list[keras.Layer]] = {}
        for scope in [name.removesuffix("/weights") for name in weights if name.endswith("/weights")]:
            values = [weights[f"{scope}/{name}"] for name in BLOCK_WEIGHT_NAMES if f"{scope}/{name}" in weights]
            values[0] = values[0].reshape(-1, values[0].shape[-1])
            block_name = scope.replace("/", ".")
            if "attention" in scope:
                for head in range(HEAD_COUNT):
                    head_values = [np.split(value, HEAD_COUNT, -1)[head] for value in values]
                    self.blocks[f"{block_name}{head}"] = _create_block(head_values, _get_input_rank(scope))
            else:
                self.blocks[block_name] = _create_block(values, _get_input_rank(scope))
        self.lstm = keras.layers.LSTM(CONTEXT_WIDTH, unroll=True)
        self.lstm.build((None, len(SCALES), CONTEXT_WIDTH))
        self.lstm.set_weights([*np.split(weights["cac/context/lstm_weights"], 2), weights["cac/context/lstm_biases"]])
        self.projection = keras.Variable(weights["cac/context/output_weights"])
        self.attention_dropout = keras.layers.Dropout(0.3 if dropout else 0.0)
        self.head_dropout = keras.layers.Dropout(0.5 if dropout else 0.0)
        self.built = True

    def get_block(self, scope: str) -> list[keras.Layer]:
        """Return the dense layer of `scope` and its batch norm, if any. Attention scopes end in the head's index."""
        return self.blocks[scope.replace("/", ".")]

    def call(self, points: tf.Tensor, training: bool = False) -> tf.Tensor:
        """Return the logits."""

        def apply_blocks(x: tf.Tensor, *scopes: str, activation: Any = tf.nn.relu) -> tf.Tensor:
            for scope in scopes:
                dense, *batch_norms = self.get_block(scope)
                x = dense(x)
                for batch_norm in batch_norms:
                    x = batch_norm(x, training=training)
                x = activation(x)
            return x

        x = apply_blocks(points[..., :3], *(f"transform_net1/tconv{depth}" for depth in (1, 2, 3)))
        x = apply_blocks(tf.reduce_max(x, 1), "transform_net1/tfc1", "transform_net1/tfc2")
        x = apply_blocks(x, "transform_net1/transform_XYZ", activation=tf.identity)
        xyz = tf.matmul(points[..., :3], tf.reshape(x, [-1, 3, 3]) + tf.eye(3))
        extra_channels = points[..., 3:]

        attention_features, graph_features = self._encode_attention(xyz, extra_channels, apply_blocks, training)
        center_indices = _sample_farthest_points(tf.stop_gradient(xyz))
        center_xyz = _gather(xyz, center_indices)
        context_feature = self._encode_context(xyz, extra_channels, center_xyz, apply_blocks)
        fused_feature = tf.nn.selu(tf.concat([*attention_features, context_feature], 2))
        point_features = tf.concat([fused_feature, XYZ_SCALE * xyz], 2)

        x = apply_blocks(point_features, "conv1")
        x = apply_blocks(x + apply_blocks(x, "conv2"), "conv3")
        x += apply_blocks(x, "conv4")
        x += apply_blocks(x, "conv5")
        global_feature = tf.reduce_max(apply_blocks(tf.concat([x, *graph_features], 2), "conv6"), 1, keepdims=True)
        x = tf.concat([tf.tile(global_feature, [1, CENTER_COUNT, 1]), _gather(x, center_indices)], 2)
        x = _interpolate(apply_blocks(x, "up1/conv1", "up1/conv2", activation=tf.nn.selu), center_xyz, xyz)
        x = tf.concat([x, point_features, extra_channels], 2)
        x = apply_blocks(x, "up2/conv1", "up2/conv2", "up2/conv3", "head/conv1", activation=tf.nn.selu)
        return apply_blocks(self.head_dropout(x, training=training), "head/conv2", activation=tf.identity)

    def _encode_attention(
        self, xyz: tf.Tensor, extra_channels: tf.Tensor, apply_blocks: Callable[..., tf.Tensor], training: bool
    ) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        points = tf.concat([xyz, extra_channels], 2)
        scaled_points = tf.concat([XYZ_SCALE * xyz, extra_channels], 2)
        edges = scaled_points[:, :, None] - _gather(scaled_points, _find_nearest(xyz, xyz, NEIGHBOR_COUNT))
        attention_features = []
        graph_features = []
        for head in range(HEAD_COUNT):
            point_features = apply_blocks(points, f"cac/attention/point{head}")
            edge_features = apply_blocks(edges, f"cac/attention/edge{head}")
            point_scores = apply_blocks(point_features, f"cac/attention/point_score{head}", activation=tf.identity)
            edge_scores = apply_blocks(edge_features, f"cac/attention/edge_score{head}", activation=tf.identity)
            attention = tf.nn.softmax(tf.nn.selu(point_scores + edge_scores[..., 0]))
            attention = self.attention_dropout(attention, training=training)
            attention_features.append(tf.reduce_sum(attention[..., None] * edge_features, 2))
            graph_features.append(tf.reduce_max(edge_features, 2))
        return attention_features, graph_features

    def _encode_context(
        self, xyz: tf.Tensor, extra_channels: tf.Tensor, center_xyz: tf.Tensor, apply_blocks: Callable[..., tf.Tensor]
    ) -> tf.Tensor:
        points = tf.concat([xyz, extra_channels], 2)
        sequence = []
        for index, scale in enumerate(SCALES):
            groups = _gather(points, _find_nearest(center_xyz, xyz, scale))
            groups = tf.concat([XYZ_SCALE * (groups[..., :3] - center_xyz[:, :, None]), groups[..., 3:]], 3)
            scopes = [f"cac/context/scale{index + 1}/conv{depth}" for depth in (1, 2, 3)]
            sequence.append(tf.reduce_max(apply_blocks(groups, *scopes), 2))
        lstm_output = self.lstm(tf.reshape(tf.stack(sequence, 2), [-1, len(SCALES), CONTEXT_WIDTH]))
        context = tf.reshape(tf.matmul(lstm_output, self.projection), [-1, CENTER_COUNT, CONTEXT_WIDTH])
        return _interpolate(context, center_xyz, xyz)
