"""Attention encoding: equations (1) to (6)."""

from typing import Any

import tensorflow as tf

import tf_util
from cacnn_tf.base import BATCH_NORM, register, scale_coordinates
from cacnn_tf.regions import RegionTensors
from tf_util.base import Layer, Shape
from tf_util.fused_max_pool import compute_max_and_argmax, scatter_to_argmax
from tf_util.linear_blocks import LinearBlock
from tf_util.tensors import flatten_to_rows, get_shape, xla_function


class HeadScores(LinearBlock):
    """Computes each head's attention score from that head's channels: [M, H * C] -> [M, H], where H is `channels`."""

    def compute_kernel_shape(self, input_shape: Shape) -> tuple[int, ...]:
        """Return [C, H]."""
        return (input_shape[-1] // self.channels, self.channels)

    def apply_kernel(self, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        """Multiply `x` by the block-diagonal expansion of `kernel`."""
        block_diagonal = tf.eye(self.channels, dtype=kernel.dtype)[:, None] * kernel
        return tf.matmul(x, flatten_to_rows(block_diagonal))


@register
class AttentionEncoding(Layer):
    """Attention over each point's nearest neighbors: [B, N, F] -> attention and graph features, both [B, N, H * C].

    The heads are concatenated along the channels.

    Args:
        k: Neighbors per point, the point itself included.
        channels: C, the channels per head.
        heads: H.
        keep_prob: The keep probability of the dropout on the attention weights, which decorrelates the heads.
            A single head has no dropout.
        score_relu: Apply ReLU to the two scores before they are summed, as GAPNet does.
        xyz_scale: The factor on the offsets to the neighbors, whose low variance otherwise slows convergence.
    """

    def __init__(
        self,
        k: int = 30,
        channels: int = 16,
        heads: int = 1,
        keep_prob: float = 0.7,
        score_relu: bool = False,
        xyz_scale: float = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.k = k
        self.channels = channels
        self.heads = heads
        self.keep_prob = keep_prob
        self.score_relu = score_relu
        self.xyz_scale = xyz_scale
        score_options = {"activation_fn": "relu" if score_relu else None, "dtype": "float32", **BATCH_NORM}
        self.point = tf_util.PointConv(heads * channels, name="point", **BATCH_NORM)
        self.edge = tf_util.PointConv(heads * channels, name="edge", **BATCH_NORM)
        self.point_score = HeadScores(heads, name="point_score", **score_options)
        self.edge_score = HeadScores(heads, name="edge_score", **score_options)
        self.attention_dropout = tf_util.Dropout(keep_prob if heads > 1 else 1, name="attention_dropout")

    def build(self, points_shape: Shape) -> None:
        """Build the point and edge encoders and their score layers."""
        for encoder, score_layer in ((self.point, self.point_score), (self.edge, self.edge_score)):
            encoder.build((None, points_shape[-1]))
            score_layer.build((None, self.heads * self.channels))

    def call(
        self, points: tf.Tensor, regions: RegionTensors | None = None, training: bool = False
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the attention feature and the graph feature.

        Args:
            points: [B, N, F].
            regions: The output of `Regions`. If given, only the centers attend, and both results are [B, R, H * C].
            training: Whether to use batch statistics and dropout.
        """
        if regions is None:
            queries = points
            neighbor_indices = tf_util.nearest_neighbours(points[..., :3], points[..., :3], self.k, ordered=False)
        else:
            queries = tf_util.gather_points(points, regions["centres"])
            neighbor_indices = regions["neighbours"][..., : self.k]
        scaled_queries = scale_coordinates(queries, self.xyz_scale)
        scaled_points = scale_coordinates(points, self.xyz_scale)
        edges = scaled_queries[:, :, None] - tf_util.gather_points(scaled_points, neighbor_indices)  # (1)
        point_features = self.point(flatten_to_rows(queries), training=training)  # (2)
        edge_features = self.edge(flatten_to_rows(edges), training=training)  # (3)
        point_scores = self.point_score(point_features, training=training)
        edge_scores = tf.reshape(self.edge_score(edge_features, training=training), [-1, self.k, self.heads])
        scores = tf.nn.selu(tf.transpose(edge_scores, [0, 2, 1]) + point_scores[:, :, None])  # (4), [M, H, k]
        attention = self.attention_dropout(tf.nn.softmax(scores), training=training)  # (5)
        edge_features = tf.reshape(edge_features, [-1, self.k, self.heads * self.channels])
        if training:  # (6)
            attention_feature, graph_feature = _compute_weighted_sum_and_max(attention, edge_features)
        else:
            attention_feature = _compute_weighted_sum(attention, edge_features)
            graph_feature = tf.reduce_max(edge_features, 1)
        output_shape = [*get_shape(queries)[:2], self.heads * self.channels]
        return tf.reshape(attention_feature, output_shape), tf.reshape(graph_feature, output_shape)


def _compute_weighted_sum(attention: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    """Sum `values` [M, k, H * C] over k, weighted by each head's `attention` [M, H, k]: [M, H * C]."""
    head_count = attention.shape[1]
    head_width = values.shape[2] // head_count
    # One small product weights every channel by every head; each head's own channels are then sliced out.
    sums = tf.matmul(tf.cast(attention, values.dtype), values)
    return tf.concat([sums[:, head, head * head_width : (head + 1) * head_width] for head in range(head_count)], 1)


@xla_function
def _add_max_gradient(d_values: tf.Tensor, d_max: tf.Tensor, argmax: tf.Tensor) -> tf.Tensor:
    return d_values + tf.cast(scatter_to_argmax(d_max, argmax, d_values.shape[1]), d_values.dtype)


@tf.custom_gradient
def _compute_weighted_sum_and_max(attention: tf.Tensor, values: tf.Tensor) -> tuple[Any, Any]:
    """Return `_compute_weighted_sum` and the max over k, with a gradient that makes two passes over `values`."""
    maxima, argmax = compute_max_and_argmax(values)

    def compute_gradient(d_sum: tf.Tensor, d_max: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        head_count = attention.shape[1]
        head_mask = tf.repeat(tf.eye(head_count, dtype=values.dtype), values.shape[2] // head_count, 1)
        d_head_sums = d_sum[:, None] * head_mask
        d_values = tf.matmul(tf.cast(attention, values.dtype), d_head_sums, transpose_a=True)
        d_attention = tf.cast(tf.matmul(d_head_sums, values, transpose_b=True), attention.dtype)
        return d_attention, _add_max_gradient(d_values, d_max, argmax)

    return (_compute_weighted_sum(attention, values), maxima), compute_gradient
