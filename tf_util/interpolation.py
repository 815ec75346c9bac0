"""Inverse-distance interpolation from three nearest neighbors."""

from typing import Any

import tensorflow as tf
from keras import KerasTensor

from tf_util import modes
from tf_util.base import Layer, is_symbolic, register
from tf_util.gather import gather_points, get_row_indices
from tf_util.neighbors import nearest_neighbours
from tf_util.tensors import flatten_to_rows, to_float32, xla_function

SOURCE_COUNT = 3  # Per target.
MIN_SQUARED_DISTANCE = 1e-10
SCATTER_BLOCK_SIZE = 64  # Targets.


def interpolation_weights(targets: tf.Tensor, sources: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Find each target's three nearest sources, and weight them by inverse squared distance.

    Args:
        targets: [B, N, 3].
        sources: [B, R, 3].

    Returns:
        int32 source indices and weights that sum to 1, both [B, N, 3]. Neither has a gradient.
    """
    if is_symbolic(targets, sources):
        return InterpolationWeights()(targets, sources)
    indices = nearest_neighbours(targets, sources, SOURCE_COUNT)
    # Computed from differences, so that a target that is also a source has a distance of exactly 0.
    squared_offsets = tf.math.squared_difference(targets[:, :, None], gather_points(sources, indices))
    weights = 1 / tf.maximum(tf.reduce_sum(squared_offsets, 3), MIN_SQUARED_DISTANCE)
    source_count = sources.shape[1]
    if source_count is not None and source_count < SOURCE_COUNT:  # The search repeats the sources; count each once.
        weights *= [float(rank < source_count) for rank in range(SOURCE_COUNT)]
    return indices, tf.stop_gradient(weights / tf.reduce_sum(weights, 2, keepdims=True))


def interpolate(features: tf.Tensor, indices: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    """Interpolate the sources' features at the targets.

    Args:
        features: [B, R, C].
        indices: Source indices from `interpolation_weights`, [B, N, 3].
        weights: Their weights, [B, N, 3].

    Returns:
        [B, N, C].
    """
    if is_symbolic(features, indices, weights):
        return Interpolate()(features, indices, weights)
    if modes.is_tiled() and modes.get_current_mode().compiled:
        return _interpolate_compiled(tf.convert_to_tensor(features), indices, weights)
    return _sum_weighted_sources(features, indices, weights)


def _sum_weighted_sources(features: tf.Tensor, indices: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
    index_columns = tf.unstack(indices, SOURCE_COUNT, 2)
    weight_columns = tf.split(tf.cast(weights, features.dtype), SOURCE_COUNT, 2)
    columns = zip(index_columns, weight_columns, strict=True)
    return tf.add_n([gather_points(features, index_column) * weight_column for index_column, weight_column in columns])


_sum_weighted_sources_compiled = xla_function(_sum_weighted_sources)


@tf.custom_gradient
def _interpolate_compiled(features: tf.Tensor, indices: tf.Tensor, weights: tf.Tensor) -> tuple[tf.Tensor, Any]:
    """Interpolate in one pass over the output, with a gradient that makes one pass too. For CPUs."""

    def compute_gradient(d_output: tf.Tensor) -> tuple[tf.Tensor, None, tf.Tensor]:
        # Graph optimization removes the weights' gradient unless it is used.
        d_weights = tf.reduce_sum(gather_points(features, indices) * d_output[:, :, None], 3)
        return _compute_feature_gradient(d_output, features, indices, weights), None, tf.cast(d_weights, weights.dtype)

    return _sum_weighted_sources_compiled(features, indices, weights), compute_gradient


@xla_function
def _compute_feature_gradient(
    d_output: tf.Tensor, features: tf.Tensor, indices: tf.Tensor, weights: tf.Tensor
) -> tf.Tensor:
    """Scatter the weighted `d_output` [B, N, C] to the sources, in blocks of targets that stay in cache."""
    target_gradients = flatten_to_rows(d_output)
    source_rows = flatten_to_rows(get_row_indices(features, indices))
    weights = to_float32(flatten_to_rows(weights))
    target_count = tf.shape(target_gradients)[0]

    def scatter_block(start: tf.Tensor, d_features: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        positions = start + tf.range(SCATTER_BLOCK_SIZE)
        targets = tf.minimum(positions, target_count - 1)
        block_weights = tf.where(positions[:, None] < target_count, tf.gather(weights, targets), 0.0)
        updates = block_weights[:, :, None] * to_float32(tf.gather(target_gradients, targets))[:, None]
        d_features = tf.tensor_scatter_nd_add(d_features, tf.gather(source_rows, targets)[:, :, None], updates)
        return start + SCATTER_BLOCK_SIZE, d_features

    zeros = tf.zeros_like(flatten_to_rows(features), tf.float32)
    _, d_features = tf.while_loop(lambda start, _: start < target_count, scatter_block, (0, zeros))
    return tf.cast(tf.reshape(d_features, tf.shape(features)), features.dtype)


@register
class InterpolationWeights(Layer):
    """`interpolation_weights` as a layer: targets [B, N, 3] and sources [B, R, 3] -> two tensors [B, N, 3]."""

    def call(self, targets: tf.Tensor, sources: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the source indices and weights of each target."""
        return interpolation_weights(targets, sources)

    def compute_output_spec(self, targets: KerasTensor, sources: KerasTensor) -> tuple[KerasTensor, KerasTensor]:
        """Return int32 indices and float weights, [B, N, 3]."""
        shape = (*targets.shape[:2], SOURCE_COUNT)
        return KerasTensor(shape, "int32"), KerasTensor(shape, targets.dtype)


@register
class Interpolate(Layer):
    """`interpolate` as a layer: features [B, R, C], and indices and weights [B, N, 3] -> [B, N, C]."""

    def call(self, features: tf.Tensor, indices: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
        """Return the weighted sum of each target's source features."""
        return interpolate(features, indices, weights)

    def compute_output_spec(self, features: KerasTensor, indices: KerasTensor, weights: KerasTensor) -> KerasTensor:
        """Return [B, N, C] in the dtype of `features`."""
        return KerasTensor((*indices.shape[:2], features.shape[-1]), features.dtype)
