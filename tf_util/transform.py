"""The T-Net, which predicts a matrix for each cloud, and the regularizer that keeps it near orthogonal."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import tensorflow as tf
from keras import KerasTensor

from tf_util.base import Layer, Shape, register
from tf_util.functions import fully_connected
from tf_util.linear_blocks import FullyConnected
from tf_util.replicas import get_replica_count
from tf_util.scopes import layer_name, variable_scope
from tf_util.shared_mlp import point_conv, point_conv_max

DEFAULT_CONV_WIDTHS = {"tconv1": 64, "tconv2": 128, "tconv3": 1024}
DEFAULT_DENSE_WIDTHS = {"tfc1": 512, "tfc2": 256}


def orthogonality_penalties(matrices: tf.Tensor) -> tf.Tensor:
    """Return half the sum of squares of A A' - I for each matrix A of [B, K, K]: [B]."""
    error = tf.matmul(matrices, matrices, transpose_b=True) - tf.eye(matrices.shape[-1])
    return tf.reduce_sum(tf.square(error), [1, 2]) / 2


@register
class OrthogonalityRegularizer(Layer):
    """Adds the orthogonality penalties of matrices [B, K, K] to the model's losses, and returns the matrices.

    Args:
        weight: The factor on the penalties, which are summed over the batch as in the reference.
    """

    def __init__(self, weight: float = 1e-3, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.weight = weight

    def call(self, matrices: tf.Tensor) -> tf.Tensor:
        """Add the loss and return `matrices` unchanged."""
        # Keras averages added losses over the replicas, but this one is a sum over the global batch.
        self.add_loss(self.weight * get_replica_count() * tf.reduce_sum(orthogonality_penalties(matrices)))
        return matrices

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        """Return `input_shape`."""
        return input_shape


@register
class TransformMatrix(FullyConnected):
    """A T-Net's output layer, [B, K] -> float32 [B, size, size].

    Its weights are initialized to zero and the identity is added to its output, so it starts as the identity.

    Args:
        size: The number of rows and columns of each matrix.
    """

    def __init__(self, size: int, **kwargs: Any) -> None:
        kwargs.update(channels=size * size, use_xavier=False, stddev=0.0, activation_fn=None, dtype="float32")
        super().__init__(**kwargs)
        self.size = size

    def call(self, inputs: tf.Tensor, training: bool = False) -> tf.Tensor:
        """Return one matrix per row of `inputs`."""
        return tf.reshape(super().call(inputs, training), [-1, self.size, self.size]) + tf.eye(self.size)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        """Return [B, size, size]."""
        return (input_shape[0], self.size, self.size)


@register
class ApplyTransform(Layer):
    """Right-multiplies points [B, N, C] by their cloud's matrix [B, K, K].

    Args:
        starts: The first channel of each K-channel vector to transform, such as the position and the normal.
            The other channels are unchanged.
    """

    def __init__(self, starts: Sequence[int] = (0,), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.starts = tuple(starts)

    def call(self, x: tf.Tensor, matrices: tf.Tensor) -> tf.Tensor:
        """Return the transformed points, [B, N, C]."""
        size = matrices.shape[-1]
        matrices = tf.cast(matrices, x.dtype)
        if size == x.shape[-1]:
            return tf.matmul(x, matrices)
        ends = [start + size for start in self.starts]
        boundaries = sorted({0, *self.starts, *ends, x.shape[-1]})
        segments = tf.split(x, [end - start for start, end in pairwise(boundaries)], -1)
        transformed_segments = [
            tf.matmul(segment, matrices) if start in self.starts else segment
            for start, segment in zip(boundaries[:-1], segments, strict=True)
        ]
        return tf.concat(transformed_segments, -1)

    def compute_output_shape(self, x_shape: Shape, matrices_shape: Shape) -> Shape:
        """Return `x_shape`."""
        return x_shape


def transform_net(
    x: KerasTensor,
    scope: str,
    size: int,
    convs: Mapping[str, int] | None = None,
    dense: Mapping[str, int] | None = None,
    bn_decay: float | None = 0.5,
) -> KerasTensor:
    """Apply a T-Net, [B, N, C] -> [B, size, size]. Before training, every matrix is the identity.

    Args:
        x: Points or per-point features, [B, N, C].
        scope: The variable scope of the T-Net's layers.
        size: 3 for an input transform, or C for a feature transform.
        convs: The width of each per-point layer before the max, by scope. The default is the classifier's.
        dense: The width of each fully connected layer after the max, by scope.
        bn_decay: See `BatchNorm`.
    """
    is_input_transform = size == 3
    *hidden_convs, (pooled_scope, pooled_width) = (convs or DEFAULT_CONV_WIDTHS).items()
    with variable_scope(scope):
        for index, (conv_scope, width) in enumerate(hidden_convs):
            x = point_conv(x, width, conv_scope, first=is_input_transform and index == 0, bn=True, bn_decay=bn_decay)
        x = point_conv_max(x, pooled_width, pooled_scope, bn=True, bn_decay=bn_decay)
        for dense_scope, width in (dense or DEFAULT_DENSE_WIDTHS).items():
            x = fully_connected(x, width, dense_scope, bn=True, bn_decay=bn_decay)
        output_scope = "transform_XYZ" if is_input_transform else "transform_feat"
        return TransformMatrix(size, name=layer_name(output_scope))(x)
