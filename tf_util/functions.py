"""The functions of the TF1 reference's `tf_util`, with the same names and arguments, over this package's layers.

They apply to a `keras.Input` and tensors derived from it. `scope` names the new layer. `is_training` is accepted and
ignored: a Keras model receives it as `model(x, training=...)`. `bn_decay` is a float; see `BatchNorm`.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from keras import KerasTensor

from tf_util.batch_norm import BatchNorm
from tf_util.dropout_layer import Dropout
from tf_util.linear_blocks import Activation, Conv1D, Conv2D, Conv2DTranspose, Conv3D, FullyConnected
from tf_util.pooling import AvgPool2D, AvgPool3D, MaxPool2D, MaxPool3D
from tf_util.scopes import layer_name


def _create_convolution_function(layer_class: type[Any]) -> Callable[..., KerasTensor]:
    def convolve(
        inputs: KerasTensor,
        num_output_channels: int,
        kernel_size: int | Sequence[int],
        scope: str,
        stride: int | Sequence[int] = 1,
        padding: str = "SAME",
        use_xavier: bool = True,
        stddev: float = 1e-3,
        weight_decay: float | None = 0.0,
        activation_fn: Activation = "relu",
        bn: bool = False,
        bn_decay: float | None = None,
        is_training: Any = None,
        bn_options: Mapping[str, Any] | None = None,
    ) -> KerasTensor:
        """Apply a convolution, a bias, batch norm if `bn`, and the activation: [B, ..., K] -> [B, ..., C].

        See `Conv2D` and `LinearBlock` for the arguments.
        """
        return layer_class(
            num_output_channels,
            kernel_size,
            stride,
            padding,
            use_xavier=use_xavier,
            stddev=stddev,
            weight_decay=weight_decay,
            activation_fn=activation_fn,
            bn=bn,
            bn_decay=bn_decay,
            bn_options=bn_options,
            name=layer_name(scope),
        )(inputs)

    return convolve


def _create_pooling_function(layer_class: type[Any]) -> Callable[..., KerasTensor]:
    def pool(
        inputs: KerasTensor,
        kernel_size: Sequence[int | None],
        scope: str,
        stride: int | Sequence[int] = 2,
        padding: str = "VALID",
    ) -> KerasTensor:
        """Pool [B, ..., C] over windows of `kernel_size`. See `MaxPool2D` for the arguments."""
        return layer_class(kernel_size, stride, padding, name=layer_name(scope))(inputs)

    return pool


conv1d = _create_convolution_function(Conv1D)
conv2d = _create_convolution_function(Conv2D)
conv2d_transpose = _create_convolution_function(Conv2DTranspose)
conv3d = _create_convolution_function(Conv3D)
max_pool2d = _create_pooling_function(MaxPool2D)
avg_pool2d = _create_pooling_function(AvgPool2D)
max_pool3d = _create_pooling_function(MaxPool3D)
avg_pool3d = _create_pooling_function(AvgPool3D)


def fully_connected(
    inputs: KerasTensor,
    num_outputs: int,
    scope: str,
    use_xavier: bool = True,
    stddev: float = 1e-3,
    weight_decay: float | None = 0.0,
    activation_fn: Activation = "relu",
    bn: bool = False,
    bn_decay: float | None = None,
    is_training: Any = None,
    bn_options: Mapping[str, Any] | None = None,
) -> KerasTensor:
    """Apply a dense layer, [B, K] -> [B, C]. See `LinearBlock` for the arguments."""
    arguments = (num_outputs, use_xavier, stddev, weight_decay, activation_fn, bn, bn_decay, bn_options)
    return FullyConnected(*arguments, name=layer_name(scope))(inputs)


def batch_norm_template(
    inputs: KerasTensor, is_training: Any, scope: str, moments_dims: Sequence[int], bn_decay: float | None
) -> KerasTensor:
    """Apply batch norm to [..., C] with moments over `moments_dims`, which must be every axis but the last."""
    if list(moments_dims) != list(range(inputs.ndim - 1)):
        raise ValueError(f"moments_dims must be every axis but the last, received {list(moments_dims)}")
    return BatchNorm(bn_decay, name=layer_name(scope))(inputs)


def _create_batch_norm_function(rank: int) -> Callable[..., KerasTensor]:
    def normalize(inputs: KerasTensor, is_training: Any, bn_decay: float | None, scope: str) -> KerasTensor:
        """Apply batch norm to [..., C] with moments over every axis but the last."""
        return batch_norm_template(inputs, is_training, scope, range(rank - 1), bn_decay)

    return normalize


batch_norm_for_fc = _create_batch_norm_function(2)
batch_norm_for_conv1d = _create_batch_norm_function(3)
batch_norm_for_conv2d = _create_batch_norm_function(4)
batch_norm_for_conv3d = _create_batch_norm_function(5)


def dropout(
    inputs: KerasTensor,
    is_training: Any = None,
    scope: str | None = None,
    keep_prob: float = 0.5,
    noise_shape: Sequence[int | None] | None = None,
) -> KerasTensor:
    """Apply dropout to a tensor of any shape. See `Dropout` for the arguments."""
    name = layer_name(scope) if scope else None
    return Dropout(keep_prob, noise_shape, name=name)(inputs)
