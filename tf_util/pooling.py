"""The reference's four pooling layers."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_util.base import Layer, register
from tf_util.linear_blocks import expand_per_axis


class _Pooling(Layer):
    """Channels-last pooling over `rank` spatial axes."""

    rank: int
    is_max: bool

    def __init__(
        self,
        kernel_size: int | Sequence[int | None],
        stride: int | Sequence[int] = 2,
        padding: str = "VALID",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.kernel_size = expand_per_axis(kernel_size, self.rank, "kernel_size")
        self.stride = expand_per_axis(stride, self.rank, "stride")
        self.padding = padding.upper()
        self.input_spec = keras.InputSpec(ndim=self.rank + 2)

    def call(self, x: tf.Tensor) -> tf.Tensor:
        """Pool `x` over its spatial axes."""
        global_axes = [axis for axis, size in enumerate(self.kernel_size, 1) if size is None]
        if global_axes:
            reduce = tf.reduce_max if self.is_max else tf.reduce_mean
            x = reduce(x, global_axes, keepdims=True)
        window = [size or 1 for size in self.kernel_size]
        if max(window) == 1:
            strided_slices = [slice(None, None, step) for step in self.stride]
            return x[:, *strided_slices]
        pool = tf.nn.max_pool if self.is_max else tf.nn.avg_pool
        return pool(x, window, self.stride, self.padding)


@register
class MaxPool2D(_Pooling):
    """Max pooling of [B, height, width, C].

    Args:
        kernel_size: The window's size: one int for all spatial axes, or one entry per axis. An entry of None spans
            the entire axis, whatever its length: `[None, 1]` pools over all points.
        stride: The window's step: one int, or one per axis.
        padding: "SAME" or "VALID".
    """

    rank = 2
    is_max = True


@register
class AvgPool2D(_Pooling):
    """Average pooling of [B, height, width, C]. See `MaxPool2D` for the arguments."""

    rank = 2
    is_max = False


@register
class MaxPool3D(_Pooling):
    """Max pooling of [B, depth, height, width, C]. See `MaxPool2D` for the arguments."""

    rank = 3
    is_max = True


@register
class AvgPool3D(_Pooling):
    """Average pooling of [B, depth, height, width, C]. See `MaxPool2D` for the arguments."""

    rank = 3
    is_max = False
