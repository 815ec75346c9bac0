"""Per-point layers as functions of a scope: fused by default, and unfused in `mode(plain=True)`."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from keras import KerasTensor, ops

from tf_util import modes
from tf_util.base import Layer, is_symbolic, register
from tf_util.functions import conv1d, conv2d, max_pool2d
from tf_util.pointwise import PointConv, PointConvAndMax, PointConvMax
from tf_util.scopes import layer_name
from tf_util.tensors import get_shape


@register
class Join(Layer):
    """Concatenates per-point tensors [B, N, K] and per-cloud tensors [B, K], which it tiles over the points."""

    def call(self, parts: Sequence[tf.Tensor]) -> tf.Tensor:
        """Return `parts` concatenated along the channels, [B, N, sum of K]."""
        point_count = get_shape(max(parts, key=lambda part: part.shape.rank))[1]

        def tile_over_points(part: tf.Tensor) -> tf.Tensor:
            return part if part.shape.rank == 3 else tf.tile(part[:, None], [1, point_count, 1])

        return tf.concat([tile_over_points(part) for part in parts], -1)


def point_conv(
    inputs: KerasTensor | Sequence[KerasTensor], channels: int, scope: str, first: bool = False, **options: Any
) -> KerasTensor:
    """Apply one dense layer to every point: [B, N, K] -> [B, N, C].

    Args:
        inputs: [B, N, K], or a list of such tensors and per-cloud tensors [B, K] to concatenate.
        channels: C.
        scope: The layer's name within the enclosing `variable_scope`.
        first: See `PointConv`.
        **options: See `PointConv` and `LinearBlock`.
    """
    if not modes.get_current_mode().plain:
        return PointConv(channels, first, name=layer_name(scope), **options)(inputs)
    x: Any = inputs if is_symbolic(inputs) else Join()(inputs)
    if options.pop("as_conv1d", False):
        return conv1d(x, channels, 1, scope, padding="VALID", **options)
    image = ops.expand_dims(x, 3 if first else 2)
    kernel_size = [1, x.shape[-1] if first else 1]
    return ops.squeeze(conv2d(image, channels, kernel_size, scope, padding="VALID", **options), 2)


def point_conv_and_max(x: KerasTensor, channels: int, scope: str, **options: Any) -> tuple[KerasTensor, KerasTensor]:
    """Return `point_conv` of `x` [B, N, K], [B, N, C], and its max over the points, [B, C]."""
    if not modes.get_current_mode().plain:
        return PointConvAndMax(channels, name=layer_name(scope), **options)(x)
    y = point_conv(x, channels, scope, **options)
    pooled = max_pool2d(ops.expand_dims(y, 2), [None, 1], f"{scope}/maxpool")
    return y, ops.squeeze(pooled, (1, 2))


def point_conv_max(x: KerasTensor, channels: int, scope: str, **options: Any) -> KerasTensor:
    """Return the max over the points of `point_conv` of `x` [B, N, K]: [B, C]."""
    if not modes.get_current_mode().plain:
        return PointConvMax(channels, name=layer_name(scope), **options)(x)
    _, maxima = point_conv_and_max(x, channels, scope, **options)
    return maxima
