"""Context RNN encoding: equations (7) and (8)."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import tensorflow as tf

import tf_util
from cacnn_tf.base import BATCH_NORM, register, scale_coordinates
from cacnn_tf.regions import Regions, RegionTensors
from tf_util import modes
from tf_util.base import Layer, Shape
from tf_util.tensors import get_shape, to_float32


@register
class ContextRNNEncoding(Layer):
    """An LSTM over each region's features at increasing scales: [B, N, F] -> context features [B, R, units].

    Args:
        centres: R, the number of region centers.
        scales: The number of neighbors at each scale, in increasing order.
        widths: The widths of the MLP that is applied to each neighbor before the max.
        units: The size of the LSTM's state and of the output.
        shared_mlp: Use one MLP for all scales, so that it is applied to each neighbor once.
        xyz_scale: See `AttentionEncoding`.
    """

    def __init__(
        self,
        centres: int = 384,
        scales: Sequence[int] = (8, 16, 32, 64),
        widths: Sequence[int] = (32, 64, 128),
        units: int = 128,
        shared_mlp: bool = False,
        xyz_scale: float = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if list(scales) != sorted(set(scales)):
            raise ValueError(f"scales must be strictly increasing, received {list(scales)}")
        self.centres = centres
        self.scales = tuple(scales)
        self.widths = tuple(widths)
        self.units = units
        self.shared_mlp = shared_mlp
        self.xyz_scale = xyz_scale
        self.regions = Regions(centres, scales[-1], name="regions")
        mlp_count = 1 if shared_mlp else len(scales)
        self.mlps = [self._create_mlp(f"scale{index + 1}") for index in range(mlp_count)]

    def _create_mlp(self, scope: str) -> list[tf_util.PointConv]:
        layers = []
        for depth, width in enumerate(self.widths, 1):
            is_pooled = depth == len(self.widths) and not self.shared_mlp
            layer_class = tf_util.PointConvMax if is_pooled else tf_util.PointConv
            layers.append(layer_class(width, name=f"{scope}.conv{depth}", **BATCH_NORM))
        return layers

    def build(self, points_shape: Shape) -> None:
        """Build the MLPs, the LSTM and the output projection."""
        input_widths = (points_shape[-1], *self.widths[:-1])
        for mlp in self.mlps:
            for layer, input_width in zip(mlp, input_widths, strict=True):
                layer.build((None, None, input_width))
        # The gate order is Keras's: input, forget, candidate, output. The forget gate's bias starts at 1.
        kernel_shape = (self.widths[-1] + self.units, 4 * self.units)
        self.kernel = self.add_weight(kernel_shape, "glorot_uniform", autocast=False, name="lstm_weights")
        self.bias = self.add_weight(kernel_shape[1:], "zeros", autocast=False, name="lstm_biases")
        self.bias.assign(np.repeat([0, 1, 0, 0], self.units))
        self.projection = self.add_weight(
            (self.units, self.units), "glorot_uniform", autocast=False, name="output_weights"
        )

    def call(self, points: tf.Tensor, regions: RegionTensors | None = None, training: bool = False) -> tf.Tensor:
        """Return the context feature of each center, [B, R, units].

        Args:
            points: [B, N, F].
            regions: The output of `Regions`. If given, its centers are used instead of `centres` new ones.
            training: Whether to use batch statistics.
        """
        if regions is None:
            regions = self.regions(points)
        # A neighbor's input is its offset from the center, followed by its other channels unchanged.
        points = scale_coordinates(points, self.xyz_scale)
        position_mask = tf.constant([float(channel < 3) for channel in range(points.shape[-1])])
        centers = tf_util.gather_points(points, regions["centres"]) * position_mask
        groups = tf_util.gather_points(points, regions["neighbours"][..., : self.scales[-1]]) - centers[:, :, None]
        groups = tf.reshape(groups, [-1, self.scales[-1], points.shape[-1]])

        def apply_mlp(mlp: Sequence[Layer], x: tf.Tensor) -> tf.Tensor:
            for layer in mlp:
                x = layer(x, training=training)
            return x

        # The scales are nested, so each is a prefix of the one sorted neighbor list.
        if self.shared_mlp:
            increments = [end - start for start, end in pairwise((0, *self.scales))]
            segments = tf.split(apply_mlp(self.mlps[0], groups), increments, 1)
            segment_maxima = (to_float32(tf.reduce_max(segment, 1)) for segment in segments)
            sequence = list(accumulate(segment_maxima, tf.maximum))
        else:
            sequence = [apply_mlp(mlp, groups[:, :scale]) for mlp, scale in zip(self.mlps, self.scales, strict=True)]
        return tf.reshape(self._run_lstm(sequence), [*get_shape(centers)[:2], self.units])

    def _run_lstm(self, sequence: Sequence[tf.Tensor]) -> tf.Tensor:
        """Run the LSTM from a zero state over steps [B * R, C], and return its projected last output."""
        input_width = self.widths[-1]
        input_kernel, recurrent_kernel, bias, projection = modes.evaluate_weight_expression(
            lambda: (self.kernel[:input_width], self.kernel[input_width:], self.bias, self.projection)
        )
        hidden_state = None
        cell_state = None
        for step_input in sequence:
            gates = tf.nn.bias_add(tf.matmul(step_input, input_kernel), bias)
            if hidden_state is not None:
                gates += tf.matmul(hidden_state, recurrent_kernel)
            input_gate, forget_gate, candidate, output_gate = tf.split(gates, 4, 1)
            cell_update = tf.sigmoid(input_gate) * tf.tanh(candidate)
            cell_state = cell_update if cell_state is None else tf.sigmoid(forget_gate) * cell_state + cell_update
            hidden_state = tf.sigmoid(output_gate) * tf.tanh(cell_state)  # (7)
        return tf.matmul(hidden_state, projection)  # (8)
