"""Fused per-point layers: the weights and the function of a 1 x 1 `Conv2D`, at a fraction of its cost.

docs/architecture.md derives the algebra.
"""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_util import modes
from tf_util.base import Shape, register
from tf_util.fused_batch_norm import compute_mean_and_covariance, compute_product_moments, normalize_and_activate
from tf_util.fused_max_pool import (
    attach_argmax_gradient,
    compute_max_and_argmax,
    compute_max_over_points,
    compute_product_max,
    compute_product_max_and_argmax,
)
from tf_util.linear_blocks import LinearBlock
from tf_util.tensors import flatten_to_rows, get_shape, to_float32

MAX_COVARIANCE_WIDTH = 128  # Above this, the K x K products cost more than passes over the output.
MIN_MIXED_PRECISION_WIDTH = 16  # Narrower inputs are coordinates, which stay float32 under mixed precision.
MONOTONIC_ACTIVATIONS = ("relu", "selu", "elu", "leaky_relu", "tanh", "sigmoid", "linear", None)


@register
class PointConv(LinearBlock):
    """One dense layer shared by all points: [B, N, K] -> [B, N, C], with any number of axes in place of N.

    Given a list, it acts on the concatenation of the entries without materializing it. An entry [B, K] is broadcast
    to every point of its cloud, and its term of the product is computed once per cloud.

    Args:
        channels: C. See `LinearBlock` for the keyword arguments.
        first: Store the kernel as [1, K, 1, C], like the reference's first layers, which also determines its
            Xavier bound. Otherwise it is [1, 1, K, C].
        as_conv1d: Store the kernel as [1, K, C], like a `Conv1D`.
    """

    def __init__(self, channels: int, first: bool = False, as_conv1d: bool = False, **kwargs: Any) -> None:
        super().__init__(channels, **kwargs)
        self.first = first
        self.as_conv1d = as_conv1d

    def compute_kernel_shape(self, input_shape: Shape) -> tuple[int, ...]:
        """Return the shape of the equivalent convolution's kernel."""
        input_width = sum(shape[-1] for shape in _list_shapes(input_shape))
        if self.as_conv1d:
            return (1, input_width, self.channels)
        return (1, input_width, 1, self.channels) if self.first else (1, 1, input_width, self.channels)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        """Return [B, N, C]."""
        per_point_shape = max(_list_shapes(input_shape), key=len)
        return (*per_point_shape[:-1], self.channels)

    def call(self, inputs: tf.Tensor | Sequence[tf.Tensor], training: bool = False) -> tf.Tensor:
        """Apply the layer to every point of `inputs`, a tensor or a list of tensors to concatenate."""
        parts = keras.tree.flatten(inputs)
        leading_shape = get_shape(max(parts, key=lambda part: part.shape.rank))[:-1]
        kernels, bias = self.split_kernel([part.shape[-1] for part in parts], training)
        point_terms = []
        cloud_products = []
        for part, kernel in zip(parts, kernels, strict=True):
            if part.shape.rank > len(leading_shape):
                point_terms.append((flatten_to_rows(part), kernel))
            else:
                cloud_products.append(tf.matmul(to_float32(part), kernel))
        cloud_offsets = tf.add_n(cloud_products) if cloud_products else None

        x, kernel = point_terms[0]
        if not self.uses_batch_statistics(training):
            y = self.activate(self.sum_products(point_terms, bias, cloud_offsets))
        elif len(point_terms) == 1 and x.shape[-1] <= min(self.channels, MAX_COVARIANCE_WIDTH):
            scale, shift = self._compute_batch_affine(x, kernel, cloud_offsets)
            scaled_offsets = None if cloud_offsets is None else cloud_offsets * scale
            y = self.activate(self.sum_products([(x, kernel * scale)], shift, scaled_offsets))
        else:
            y = self.normalize_products(self.sum_products(point_terms, None, cloud_offsets))
        return tf.reshape(y, [*leading_shape, self.channels])

    def uses_batch_statistics(self, training: bool) -> bool:
        """Return whether a call normalizes by the batch."""
        return self.norm is not None and self.norm.uses_batch_statistics(training)

    def split_kernel(self, widths: Sequence[int], training: bool) -> tuple[list[tf.Tensor], tf.Tensor]:
        """Return the kernel in blocks [width, C], one per entry of `widths`, and the bias [C].

        Unless the call uses batch statistics, batch norm is folded into both.
        """

        def split(kernel: tf.Tensor, bias: tf.Tensor) -> list[tf.Tensor]:
            matrix = flatten_to_rows(kernel)
            blocks = tf.split(matrix, widths) if len(widths) > 1 else [matrix]
            return [*blocks, bias]

        if self.uses_batch_statistics(training):
            *blocks, bias = split(self.kernel, self.bias)
        else:
            *blocks, bias = modes.evaluate_weight_expression(lambda: split(*self.fold_batch_norm()))
        return blocks, bias

    def activate(self, z: tf.Tensor) -> tf.Tensor:
        """Apply the activation and cast to the compute dtype."""
        return tf.cast(self.activation(z), self.compute_dtype)

    def get_product_dtype(self, x: tf.Tensor) -> str:
        """Return the dtype in which `x` [..., K] is multiplied by the kernel."""
        return self.compute_dtype if x.shape[-1] >= MIN_MIXED_PRECISION_WIDTH else "float32"

    def sum_products(
        self,
        terms: Sequence[tuple[tf.Tensor, tf.Tensor]],
        bias: tf.Tensor | None = None,
        cloud_offsets: tf.Tensor | None = None,
    ) -> tf.Tensor:
        """Sum matrix products, a bias and per-cloud offsets into [M, C].

        Args:
            terms: Pairs of rows [M, K] and a kernel [K, C].
            bias: [C].
            cloud_offsets: [B, C].
        """
        widest_input = max((x for x, _ in terms), key=lambda x: x.shape[-1])
        dtype = self.get_product_dtype(widest_input)
        z = tf.add_n([tf.matmul(tf.cast(x, dtype), tf.cast(kernel, dtype)) for x, kernel in terms])
        if cloud_offsets is None:
            return z if bias is None else tf.nn.bias_add(z, tf.cast(bias, dtype))
        if bias is not None:
            cloud_offsets += bias
        z = tf.reshape(z, [get_shape(cloud_offsets)[0], -1, self.channels])
        return flatten_to_rows(z + tf.cast(cloud_offsets, dtype)[:, None])

    def normalize_products(self, z: tf.Tensor) -> tf.Tensor:
        """Apply batch norm and the activation to products [M, C] without the bias, which batch norm cancels."""
        gamma, beta = self.get_batch_norm_parameters()
        is_fusable = isinstance(self.activation_fn, str)  # A callable may be a layer with weights of its own.
        y, mean, variance = normalize_and_activate(z, gamma, beta, str(self.activation_fn) if is_fusable else "linear")
        self.update_moving_averages(mean, variance, tf.shape(z)[0])
        return tf.cast(y, self.compute_dtype) if is_fusable else self.activate(y)

    def get_batch_norm_parameters(self) -> tuple[tf.Tensor, tf.Tensor]:
        """Return gamma and beta [C], for normalizing products that exclude the bias."""
        assert self.norm
        # The zero term gives the bias a zero gradient instead of None.
        return tf.convert_to_tensor(self.norm.gamma), self.norm.beta + 0 * self.bias

    def update_moving_averages(self, mean: tf.Tensor, variance: tf.Tensor, row_count: tf.Tensor) -> None:
        """Update batch norm from the global moments [C] of the products, and this replica's `row_count`."""
        assert self.norm
        self.norm.update_moving_averages(mean + self.bias, variance, row_count)

    def update_statistics(
        self, mean: tf.Tensor, variance: tf.Tensor, row_count: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Update batch norm from the moments of this replica's products, which exclude the bias.

        Args:
            mean: The products' mean, [C].
            variance: Their biased variance, [C].
            row_count: The number of rows behind both.

        Returns:
            The scale and shift [C] that map a product to the activation's input.
        """
        assert self.norm
        # Rounding can make the variance of a constant channel slightly negative.
        scale, mean = self.norm.update_statistics(mean + self.bias, tf.maximum(variance, 0), row_count)
        return scale, scale * (self.bias - mean) + self.norm.beta

    def _compute_batch_affine(
        self, x: tf.Tensor, kernel: tf.Tensor, cloud_offsets: tf.Tensor | None = None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Return batch norm's scale and shift [C] for `x @ kernel + cloud_offsets`, from the moments of `x` [M, K]."""
        input_mean, covariance = compute_mean_and_covariance(x)
        mean, variance = compute_product_moments(input_mean, covariance, kernel)
        if cloud_offsets is not None:
            clouds = tf.reshape(x, [get_shape(cloud_offsets)[0], -1, x.shape[-1]])
            centered_cloud_means = tf.matmul(tf.reduce_mean(to_float32(clouds), 1) - input_mean, kernel)
            mean_offset = tf.reduce_mean(cloud_offsets, 0)
            centered_offsets = cloud_offsets - mean_offset
            mean += mean_offset
            variance += tf.reduce_mean(centered_offsets * (centered_offsets + 2 * centered_cloud_means), 0)
        return self.update_statistics(mean, variance, tf.shape(x)[0])

    def _compute_affine(self, x: tf.Tensor, kernel: tf.Tensor, training: bool) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the scale and shift [C] that map `x @ kernel` to the activation's input."""
        if self.uses_batch_statistics(training):
            return self._compute_batch_affine(x, kernel)
        scale, shift = self.norm.compute_inference_affine() if self.norm else (tf.ones(self.channels), 0)
        return scale, scale * self.bias + shift


@register
class PointConvMax(PointConv):
    """`PointConv`, then the max over the points: [B, N, K] -> float32 [B, C].

    With one of `MONOTONIC_ACTIVATIONS`, which commute with the max, no [B, N, C] tensor is materialized.
    """

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        """Return [B, C]."""
        return (input_shape[0], self.channels)

    def call(self, inputs: tf.Tensor, training: bool = False) -> tf.Tensor:
        """Return each channel's max over the points of `inputs`."""
        if self.activation_fn not in MONOTONIC_ACTIVATIONS:
            return to_float32(compute_max_over_points(super().call(inputs, training)))
        dtype = self.get_product_dtype(inputs)
        if not training:
            transposed_kernel, bias = modes.evaluate_weight_expression(self._fold_and_transpose)
            maxima = compute_product_max(tf.cast(inputs, dtype), tf.cast(transposed_kernel, dtype))
            return self.activation(to_float32(maxima) + bias)

        # The sign of gamma decides whether a channel increases with the product, so the argmax needs no statistics.
        kernel = flatten_to_rows(self.kernel)
        sign = tf.stop_gradient(tf.sign(self.norm.gamma)) if self.norm else tf.ones(self.channels)
        maxima, argmax = compute_product_max_and_argmax(tf.cast(inputs, dtype), tf.cast(kernel * sign, dtype))
        # Where gamma is zero, all points tie and the argmax is point 0. Gamma's gradient needs that point's product.
        first_products = tf.matmul(to_float32(inputs[:, 0]), kernel)
        products = tf.stop_gradient(tf.where(tf.equal(sign, 0), first_products, maxima * sign))
        x, products = attach_argmax_gradient(inputs, kernel, products, argmax)
        scale, shift = self._compute_affine(x, kernel, training)
        return self.activation(products * scale + shift)

    def _fold_and_transpose(self) -> tuple[tf.Tensor, tf.Tensor]:
        kernel, bias = self.fold_batch_norm()
        return tf.transpose(flatten_to_rows(kernel)), bias


@register
class PointConvAndMax(PointConv):
    """`PointConv` and its max over the points: [B, N, K] -> [B, N, C] and float32 [B, C]."""

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        """Return [B, N, C] and [B, C]."""
        return (*input_shape[:-1], self.channels), (input_shape[0], self.channels)

    def call(self, inputs: tf.Tensor, training: bool = False) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the per-point output and each channel's max."""
        if not training or self.activation_fn not in MONOTONIC_ACTIVATIONS:
            y = super().call(inputs, training)
            return y, to_float32(compute_max_over_points(y))

        x = flatten_to_rows(inputs)
        kernel = flatten_to_rows(self.kernel)
        scale, shift = self._compute_affine(x, kernel, training)
        kernel *= scale
        y = self.activate(self.sum_products([(x, kernel)], shift))
        y = tf.reshape(y, [*get_shape(inputs)[:2], self.channels])
        # The max's gradient goes directly to the argmax rows of x, so no [B, N, C] tensor of zeros is allocated.
        _, argmax = compute_max_and_argmax(tf.stop_gradient(y))
        argmax_inputs = to_float32(tf.gather(inputs, argmax, batch_dims=1))
        products = tf.stop_gradient(tf.reduce_sum(argmax_inputs * tf.transpose(kernel), 2))
        _, products = attach_argmax_gradient(inputs, kernel, products, argmax)
        return y, self.activation(products + shift)


def _list_shapes(input_shape: Shape) -> list[Shape]:
    return list(input_shape) if isinstance(input_shape[0], Sequence) else [input_shape]
