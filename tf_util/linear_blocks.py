"""The reference's five layers with kernels, unfused: linear map, bias, batch norm, activation."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_util import modes
from tf_util.base import Layer, Shape, register
from tf_util.batch_norm import BatchNorm
from tf_util.scopes import scoped_weights

type Activation = str | Callable[[tf.Tensor], tf.Tensor] | None


class LinearBlock(Layer):
    """A linear map and a bias, then optional batch norm and an activation.

    Args:
        channels: The number of output channels, C.
        use_xavier: Initialize the kernel as Xavier-uniform; otherwise as a truncated normal.
        stddev: The standard deviation of that truncated normal. 0 gives zeros.
        weight_decay: Adds this factor times half the kernel's sum of squares to the model's losses.
        activation_fn: A Keras activation, its name, a `tf.nn` function of the same name, or None.
        bn: Whether batch norm follows the bias.
        bn_decay: See `BatchNorm`.
        bn_options: The other arguments of `BatchNorm`.
    """

    def __init__(
        self,
        channels: int,
        use_xavier: bool = True,
        stddev: float = 1e-3,
        weight_decay: float | None = 0.0,
        activation_fn: Activation = "relu",
        bn: bool = False,
        bn_decay: float | None = None,
        bn_options: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.channels = channels
        self.use_xavier = use_xavier
        self.stddev = stddev
        self.weight_decay = weight_decay
        self.bn = bn
        self.bn_decay = bn_decay
        self.bn_options = dict(bn_options or {})
        self.activation_fn = _replace_builtin_by_name(activation_fn)
        self.activation = keras.activations.get(self.activation_fn)
        self.norm = BatchNorm(bn_decay, name="bn", **self.bn_options) if bn else None

    def compute_kernel_shape(self, input_shape: Shape) -> tuple[int, ...]:
        """Return the kernel's shape for inputs of `input_shape`."""
        raise NotImplementedError

    def apply_kernel(self, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        """Apply the linear map, [..., K] -> [..., C]."""
        raise NotImplementedError

    def build(self, input_shape: Shape) -> None:
        """Create the kernel, the bias and the batch norm's weights."""
        if self.use_xavier:
            initializer = keras.initializers.GlorotUniform()
        elif self.stddev:
            initializer = keras.initializers.TruncatedNormal(stddev=self.stddev)
        else:
            initializer = "zeros"
        kernel_shape = self.compute_kernel_shape(input_shape)
        self.kernel = self.add_weight(kernel_shape, initializer, autocast=False, name="weights")
        _set_l2_regularizer(self.kernel, self.weight_decay)
        self.bias = self.add_weight((self.channels,), "zeros", autocast=False, name="biases")
        if self.norm:
            self.norm.build((None, self.channels))

    def call(self, inputs: tf.Tensor, training: bool = False) -> tf.Tensor:
        """Apply the block, [..., K] -> [..., C]."""
        is_frozen = modes.get_current_mode().frozen
        get_weights = self.fold_batch_norm if is_frozen else lambda: (self.kernel, self.bias)
        kernel, bias = modes.evaluate_weight_expression(get_weights)
        x, kernel, bias = (tf.cast(tensor, self.compute_dtype) for tensor in (inputs, kernel, bias))
        x = tf.nn.bias_add(self.apply_kernel(x, kernel), bias)
        if self.norm and not is_frozen:
            x = self.norm(x, training=training)
        return self.activation(x)

    def fold_batch_norm(self) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the kernel and the bias with the inference-time batch norm folded in."""
        if not self.norm:
            return self.kernel, self.bias
        scale, shift = self.norm.compute_inference_affine()
        return self.scale_kernel(scale), scale * self.bias + shift

    def scale_kernel(self, scale: tf.Tensor) -> tf.Tensor:
        """Return the kernel with each output channel multiplied by `scale` [C]."""
        return scale * self.kernel


@register
class FullyConnected(LinearBlock):
    """A dense layer, [B, K] -> [B, C]. See `LinearBlock` for the arguments."""

    def compute_kernel_shape(self, input_shape: Shape) -> tuple[int, ...]:
        """Return [K, C]."""
        return (input_shape[-1], self.channels)

    def apply_kernel(self, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        """Multiply `x` by `kernel`."""
        return tf.matmul(x, kernel)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        """Return [B, C]."""
        return (*input_shape[:-1], self.channels)


class _Convolution(LinearBlock):
    """A channels-last convolution over `rank` spatial axes."""

    rank: int

    def __init__(
        self,
        channels: int,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] = 1,
        padding: str = "SAME",
        **kwargs: Any,
    ) -> None:
        super().__init__(channels, **kwargs)
        self.kernel_size = expand_per_axis(kernel_size, self.rank, "kernel_size")
        self.stride = expand_per_axis(stride, self.rank, "stride")
        self.padding = padding.upper()
        self.input_spec = keras.InputSpec(ndim=self.rank + 2)

    def compute_kernel_shape(self, input_shape: Shape) -> tuple[int, ...]:
        """Return [*kernel_size, K, C]."""
        return (*self.kernel_size, input_shape[-1], self.channels)

    def apply_kernel(self, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        """Convolve `x` with `kernel`."""
        return tf.nn.convolution(x, kernel, list(self.stride), self.padding)


@register
class Conv1D(_Convolution):
    """A 1D convolution, [B, length, K] -> [B, new length, C]. See `Conv2D` for the arguments."""

    rank = 1


@register
class Conv2D(_Convolution):
    """A 2D convolution, [B, height, width, K] -> [B, new height, new width, C].

    Args:
        channels: C. See `LinearBlock` for the keyword arguments.
        kernel_size: The window's size: one int for all spatial axes, or one per axis.
        stride: The window's step, in the same form.
        padding: "SAME" or "VALID".
    """

    rank = 2


@register
class Conv3D(_Convolution):
    """A 3D convolution on [B, depth, height, width, K]. See `Conv2D` for the arguments."""

    rank = 3


@register
class Conv2DTranspose(_Convolution):
    """The transpose of `Conv2D`, with the same arguments, on [B, height, width, K]."""

    rank = 2

    def compute_kernel_shape(self, input_shape: Shape) -> tuple[int, ...]:
        """Return [*kernel_size, C, K]."""
        return (*self.kernel_size, self.channels, input_shape[-1])

    def scale_kernel(self, scale: tf.Tensor) -> tf.Tensor:
        """Return the kernel with each output channel multiplied by `scale` [C]."""
        return scale[:, None] * self.kernel

    def apply_kernel(self, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        """Apply the transposed convolution."""
        return keras.ops.conv_transpose(x, kernel, self.stride, self.padding.lower())


def expand_per_axis(value: Any, rank: int, parameter_name: str) -> tuple[Any, ...]:
    """Return `value`, an int or a sequence of length `rank`, as one entry per spatial axis."""
    values = (value,) * rank if isinstance(value, int) else tuple(value)
    if len(values) != rank:
        raise ValueError(f"{parameter_name} must be an integer or a sequence of {rank}, received {value!r}")
    return values


def _replace_builtin_by_name(activation: Activation) -> Activation:
    """Return the name of a TensorFlow or Keras function, so that the layer loads in safe mode."""
    is_builtin = callable(activation) and activation.__module__.startswith(("tensorflow.", "keras."))
    return getattr(activation, "__name__", activation) if is_builtin else activation


def _set_l2_regularizer(kernel: keras.Variable, weight_decay: float | None) -> None:
    kernel.regularizer = keras.regularizers.L2(weight_decay / 2) if weight_decay else None


def set_weight_decay(model: keras.Layer, weight_decay: float, scope: str = "") -> None:
    """Add `weight_decay` times half the sum of squares of each kernel under `scope` to the losses of `model`.

    The setting is not saved with the model.
    """
    for name, weight in scoped_weights(model).items():
        if name.startswith(scope) and name.endswith("weights"):
            _set_l2_regularizer(weight, weight_decay)
