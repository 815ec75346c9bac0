"""A shared MLP with batch norm and ReLU, and a max over each group, computed on `GroupTiles`. For CPUs.

The first layer arrives with its batch norm folded in and its feature term multiplied once per point, so a tile
recomputes it from a gather instead of storing it. Each hidden layer stores its products only. The last, pooled
layer stores nothing: its statistics follow from its input's covariance, and only its argmax rows have a gradient.

Shapes are those of `group_tiles`.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_util import grouped_mlp_kernels as kernels
from tf_util.batch_norm import EPSILON
from tf_util.fused_batch_norm import compute_gradient_sums, compute_moment_gradient
from tf_util.group_tiles import GroupTiles
from tf_util.replicas import batch_average, synchronize_moments
from tf_util.tensors import flatten_to_rows, to_float32


@dataclasses.dataclass(frozen=True)
class FirstLayer:
    """The first layer's terms. A member's output is ReLU(its offset @ `kernel` + its point's `bias`).

    Attributes:
        point_rows: Each row's index among the B * N points, [tiles, T].
        offsets: Each row's offset from its center, [tiles, T, 3].
        kernel: [3, C].
        bias: Each point's feature product plus the layer's bias, [B, N, C]. Without features it is [C].
    """

    point_rows: tf.Tensor
    offsets: tf.Tensor
    kernel: tf.Tensor
    bias: tf.Tensor


def compute_first_products(offsets: tf.Tensor, point_rows: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
    """Return the first layer's ReLU input [M, C] for `offsets` [M, 3] and `point_rows` [M]. See `FirstLayer`."""
    if bias.shape.rank == 1:
        return tf.nn.bias_add(tf.matmul(offsets, kernel), bias)
    return tf.matmul(offsets, kernel) + tf.gather(flatten_to_rows(bias), point_rows)


def infer_grouped_mlp(
    tiles: GroupTiles, first_layer: FirstLayer, layers: Sequence[Sequence[tf.Tensor]], dtype: str
) -> tf.Tensor:
    """Compute the MLP and the max at inference, without XLA.

    Args:
        tiles: The groups' layout.
        first_layer: The first layer.
        layers: The kernel [K, C] and bias [C] of each later layer, with batch norm folded in. At least one.
        dtype: The dtype of the matrix products.

    Returns:
        float32 [G, C].
    """
    *hidden_layers, (pooled_kernel, pooled_bias) = layers
    hidden_layers = [[tf.cast(tensor, dtype) for tensor in layer] for layer in hidden_layers]
    pooled_kernel = tf.cast(pooled_kernel, dtype)

    def process_tile(index: tf.Tensor, _: Any) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        offsets = tf.gather(first_layer.offsets, index)
        point_rows = tf.gather(first_layer.point_rows, index)
        z = compute_first_products(offsets, point_rows, first_layer.kernel, first_layer.bias)
        x = tf.cast(tf.nn.relu(z), dtype)
        for kernel, bias in hidden_layers:
            x = tf.nn.relu(tf.nn.bias_add(tf.matmul(x, kernel), bias))
        return [tf.math.segment_max(tf.matmul(x, pooled_kernel), tf.gather(tiles.row_slots, index))], []

    [maxima], _ = tiles.loop_over_tiles(process_tile, [tf.TensorSpec([None, pooled_kernel.shape[1]], dtype)])
    return tf.nn.relu(to_float32(maxima.concat()) + pooled_bias)


def train_grouped_mlp(
    tiles: GroupTiles,
    first_layer: FirstLayer,
    hidden_layers: Sequence[Sequence[tf.Tensor]],
    pooled_kernel: tf.Tensor,
    dtype: str,
) -> dict[str, Any]:
    """Compute the MLP with batch statistics, up to the max of the pooled layer's products.

    Args:
        tiles: The groups' layout.
        first_layer: The first layer.
        hidden_layers: The kernel [K, C], gamma [C] and beta [C] of each layer between the first and the last.
        pooled_kernel: The last layer's kernel, [K, C].
        dtype: The dtype of the matrix products.

    Returns:
        `maxima` [G, C]; this replica's `mean` [K] and `covariance` [K, K] of the pooled layer's input; and
        `hidden_moments`, the global mean and variance of each hidden layer's products, which have no gradient.
    """
    first_layer_inputs = {"offsets": first_layer.offsets, "kernel": first_layer.kernel, "bias": first_layer.bias}
    inputs = [first_layer_inputs, [list(layer) for layer in hidden_layers], pooled_kernel]

    @tf.custom_gradient
    def forward(*flat_inputs: tf.Tensor) -> tuple[list[tf.Tensor], Callable[..., Any]]:
        first_tensors, hidden_tensors, pooled_kernel = tf.nest.pack_sequence_as(inputs, flat_inputs)
        stages: list[_Stage] = [_FirstStage(tiles, dataclasses.replace(first_layer, **first_tensors), dtype)]
        hidden_moments = []
        for kernel, gamma, beta in hidden_tensors:
            hidden_stage = _HiddenStage(tiles, stages[-1], kernel, gamma, beta)
            stages.append(hidden_stage)
            hidden_moments += [hidden_stage.mean, hidden_stage.variance]
        pooled_stage = _PooledStage(tiles, stages[-1], pooled_kernel)

        def compute_gradient(d_maxima: tf.Tensor, d_mean: tf.Tensor, d_covariance: tf.Tensor, *_: Any) -> Any:
            d_pooled_kernel, stage_gradients = pooled_stage.backpropagate(d_maxima, d_mean, d_covariance)
            d_hidden_layers: list[list[tf.Tensor]] = []
            for stage in reversed(stages[1:]):
                assert isinstance(stage, _HiddenStage)
                d_layer, stage_gradients = stage.backpropagate(*stage_gradients)
                d_hidden_layers.insert(0, d_layer)
            assert isinstance(stages[0], _FirstStage)
            return tf.nest.flatten([stages[0].assemble_gradients(*stage_gradients), d_hidden_layers, d_pooled_kernel])

        return [pooled_stage.maxima, pooled_stage.mean, pooled_stage.covariance, *hidden_moments], compute_gradient

    maxima, mean, covariance, *hidden_moments = forward(*map(tf.convert_to_tensor, tf.nest.flatten(inputs)))
    moment_pairs = list(zip(hidden_moments[::2], hidden_moments[1::2], strict=True))
    return {"maxima": maxima, "mean": mean, "covariance": covariance, "hidden_moments": moment_pairs}


type _StageGradients = tuple[list[tf.TensorArray], list[tf.Tensor]]


class _Stage:
    """A layer that ends in a ReLU, as the next layer's tile loops see it."""

    dtype: tf.DType
    width: int

    def __init__(self, tiles: GroupTiles) -> None:
        self.tiles = tiles
        self.tile_size = tiles.row_weights.shape[1]

    def compute_output(self, index: tf.Tensor) -> tf.Tensor:
        """Return the output [T, C] for tile `index`."""
        raise NotImplementedError

    def create_gradient_state(self) -> tuple[list[tf.TensorSpec], list[tf.Tensor]]:
        """Return the output specs and the initial accumulators of `accumulate_gradient`."""
        raise NotImplementedError

    def accumulate_gradient(
        self, index: tf.Tensor, d_preactivation: tf.Tensor, accumulators: list[tf.Tensor]
    ) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        """Consume the gradient [T, C] of the ReLU's input; return the tile's outputs and the new accumulators."""
        raise NotImplementedError

    def run_backward_loop(
        self, backpropagate_tile: Callable[[tf.Tensor, tf.Tensor], tuple[tf.Tensor, tf.Tensor]], kernel_shape: Any
    ) -> tuple[tf.Tensor, _StageGradients]:
        """Run the next layer's backward pass on every tile, and accumulate this layer's gradient while in cache.

        Args:
            backpropagate_tile: Maps a tile's index and this layer's output to the gradients of the next layer's
                kernel and of this layer's ReLU input.
            kernel_shape: The shape of that kernel's gradient.
        """

        def process_tile(index: tf.Tensor, accumulators: list[tf.Tensor]) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
            d_kernel, d_preactivation = backpropagate_tile(index, self.compute_output(index))
            outputs, stage_accumulators = self.accumulate_gradient(index, d_preactivation, accumulators[1:])
            return outputs, [accumulators[0] + d_kernel, *stage_accumulators]

        output_specs, accumulators = self.create_gradient_state()
        arrays, accumulators = self.tiles.loop_over_tiles(
            process_tile, output_specs, [tf.zeros(kernel_shape), *accumulators]
        )
        return accumulators[0], (arrays, accumulators[1:])


class _FirstStage(_Stage):
    def __init__(self, tiles: GroupTiles, layer: FirstLayer, dtype: str) -> None:
        super().__init__(tiles)
        self.layer = layer
        self.dtype = tf.as_dtype(dtype)
        self.width = layer.kernel.shape[1]

    def compute_output(self, index: tf.Tensor) -> tf.Tensor:
        layer = self.layer
        offsets = tf.gather(layer.offsets, index)
        point_rows = tf.gather(layer.point_rows, index)
        return kernels.compute_first_activation(offsets, point_rows, layer.kernel, layer.bias, self.dtype)

    def create_gradient_state(self) -> tuple[list[tf.TensorSpec], list[tf.Tensor]]:
        # A tile's outputs are its offsets' gradient, its term of the bias's, and the clouds that term covers.
        bias_spec = tf.TensorSpec([None, *self.layer.bias.shape[-2:]])
        output_specs = [tf.TensorSpec([self.tile_size, 3]), bias_spec, tf.TensorSpec([None], tf.int32)]
        return output_specs, [tf.zeros([3, self.width])]

    def accumulate_gradient(
        self, index: tf.Tensor, d_preactivation: tf.Tensor, accumulators: list[tf.Tensor]
    ) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        layer = self.layer
        dz = to_float32(d_preactivation)
        if layer.bias.shape.rank == 1:
            cloud_indices = tf.constant([0])
            bias_sums = tf.matmul(tf.ones([1, self.tile_size]), dz)
        else:
            point_rows = tf.gather(layer.point_rows, index)
            cloud_indices, bias_sums = kernels.sum_rows_by_point(dz, point_rows, layer.bias, self.tiles.max_cloud_count)
        d_offsets = tf.matmul(dz, layer.kernel, transpose_b=True)
        d_kernel = tf.matmul(tf.gather(layer.offsets, index), dz, transpose_a=True)
        return [d_offsets, bias_sums, cloud_indices], [accumulators[0] + d_kernel]

    def assemble_gradients(self, arrays: list[tf.TensorArray], accumulators: list[tf.Tensor]) -> dict[str, tf.Tensor]:
        """Return the gradient of each differentiable attribute of `FirstLayer`."""
        d_offsets, bias_sums, cloud_indices = arrays
        bias = self.layer.bias
        if bias.shape.rank == 1:
            d_bias = tf.reduce_sum(bias_sums.concat(), 0)
        else:
            d_bias = tf.math.unsorted_segment_sum(bias_sums.concat(), cloud_indices.concat(), tf.shape(bias)[0])
        return {"offsets": d_offsets.stack(), "kernel": accumulators[0], "bias": d_bias}


class _HiddenStage(_Stage):
    """A linear map, batch norm and ReLU. Constructing it runs the forward pass."""

    def __init__(self, tiles: GroupTiles, previous: _Stage, kernel: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor):
        super().__init__(tiles)
        self.previous = previous
        self.dtype = previous.dtype
        self.width = kernel.shape[1]
        self.kernel = tf.cast(kernel, self.dtype)
        self.tile_spec = tf.TensorSpec([self.tile_size, self.width], self.dtype)

        def process_tile(index: tf.Tensor, _: Any) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
            z = tf.matmul(previous.compute_output(index), self.kernel)
            weights = tf.gather(tiles.row_weights, index)
            fractions = weights[None] / tf.reduce_sum(weights)
            mean = tf.matmul(fractions, to_float32(z))  # A matrix product is the fastest weighted column sum.
            variance = tf.matmul(fractions, kernels.compute_squared_deviations(z, mean))
            return [z, tf.concat([mean, variance], 0)], []

        output_specs = [self.tile_spec, tf.TensorSpec([2, self.width])]
        (self.products, tile_moments), _ = tiles.loop_over_tiles(process_tile, output_specs)
        tile_means, tile_variances = tf.unstack(tile_moments.stack(), 2, 1)
        tile_fractions = tf.reduce_sum(tiles.row_weights, 1, keepdims=True) / tiles.member_count
        mean = tf.reduce_sum(tile_fractions * tile_means, 0)
        variance = tf.reduce_sum(tile_fractions * (tile_variances + tf.square(tile_means - mean)), 0)
        self.mean, self.variance = synchronize_moments(mean, variance, tiles.member_count)
        self.inverse_stddev = tf.math.rsqrt(self.variance + EPSILON)
        self.scale = gamma * self.inverse_stddev
        self.shift = beta - self.scale * self.mean

    def compute_output(self, index: tf.Tensor) -> tf.Tensor:
        return kernels.compute_activation(self.products.read(index), self.scale, self.shift)

    def create_gradient_state(self) -> tuple[list[tf.TensorSpec], list[tf.Tensor]]:
        return [self.tile_spec], [tf.zeros([2, self.width])]

    def accumulate_gradient(
        self, index: tf.Tensor, d_preactivation: tf.Tensor, accumulators: list[tf.Tensor]
    ) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        sums = compute_gradient_sums(d_preactivation, self.products.read(index), self.mean)
        return [d_preactivation], [accumulators[0] + sums]

    def backpropagate(
        self, arrays: list[tf.TensorArray], accumulators: list[tf.Tensor]
    ) -> tuple[list[tf.Tensor], _StageGradients]:
        """Return the gradients of the kernel, gamma and beta, and the previous stage's accumulated gradients."""
        [d_normalized] = arrays
        [sums] = accumulators
        averages = batch_average(sums / self.tiles.member_count, self.tiles.member_count)
        offset = averages[0]
        slope = averages[1] * tf.square(self.inverse_stddev)
        transposed_kernel = tf.transpose(self.kernel)

        def backpropagate_tile(index: tf.Tensor, x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            weights = tf.gather(self.tiles.row_weights, index)
            dz = kernels.compute_product_gradient(
                d_normalized.read(index), self.products.read(index), weights, self.mean, self.scale, offset, slope
            )
            dx = tf.raw_ops.ReluGrad(gradients=tf.matmul(dz, transposed_kernel), features=x)
            return to_float32(tf.matmul(x, dz, transpose_a=True)), dx

        d_kernel, previous_gradients = self.previous.run_backward_loop(backpropagate_tile, self.kernel.shape)
        return [d_kernel, sums[1] * self.inverse_stddev, sums[0]], previous_gradients


class _PooledStage:
    """A linear map and the max over each group, and the moments of its input. Constructing it runs the forward pass."""

    def __init__(self, tiles: GroupTiles, previous: _Stage, kernel: tf.Tensor) -> None:
        self.tiles = tiles
        self.previous = previous
        self.transposed_kernel = tf.transpose(kernel)
        input_width, channel_count = kernel.shape
        kernel = tf.cast(kernel, previous.dtype)
        # Centering on an estimate of the mean avoids cancellation in the one-pass covariance.
        center = tf.reduce_mean(to_float32(previous.compute_output(tf.constant(0))), 0)

        def process_tile(index: tf.Tensor, sums: list[tf.Tensor]) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
            x = previous.compute_output(index)
            weights = tf.gather(tiles.row_weights, index)
            weighted_rows = kernels.center_and_weight(x, center, weights)
            row_sum = tf.matmul(tf.sqrt(weights)[None], weighted_rows)
            outer_product_sum = tf.matmul(weighted_rows, weighted_rows, transpose_a=True)
            group_count = tf.gather(tiles.group_counts, index)
            starts = tf.gather(tiles.slot_starts, index)
            sizes = tf.gather(tiles.slot_sizes, index)
            maxima, argmax_rows = kernels.compute_group_max_and_argmax(
                tf.matmul(x, kernel), starts, sizes, group_count, tiles.group_size
            )
            return [maxima[:group_count], argmax_rows], [sums[0] + row_sum, sums[1] + outer_product_sum]

        output_specs = [
            tf.TensorSpec([None, channel_count]),
            tf.TensorSpec([tiles.slot_starts.shape[1], channel_count], tf.int32),
        ]
        initial_sums = [tf.zeros([1, input_width]), tf.zeros([input_width, input_width])]
        (maxima, self.argmax_rows), sums = tiles.loop_over_tiles(process_tile, output_specs, initial_sums)
        centered_mean = sums[0][0] / tiles.member_count
        self.maxima = maxima.concat()
        self.mean = center + centered_mean
        self.covariance = sums[1] / tiles.member_count - centered_mean[:, None] * centered_mean

    def backpropagate(
        self, d_maxima: tf.Tensor, d_mean: tf.Tensor, d_covariance: tf.Tensor
    ) -> tuple[tf.Tensor, _StageGradients]:
        """Return the kernel's gradient and the previous stage's accumulated gradients."""
        tiles = self.tiles
        slope, offset = compute_moment_gradient(
            self.mean, d_mean, d_covariance, tiles.member_count, self.previous.dtype
        )

        def backpropagate_tile(index: tf.Tensor, x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            sparse_gradient = (
                self.argmax_rows.read(index),
                tf.gather(d_maxima, tf.gather(tiles.slot_groups, index)),
                tf.gather(tiles.group_counts, index),
            )
            d_statistics = tf.nn.bias_add(tf.matmul(x, slope), offset)
            weights = tf.gather(tiles.row_weights, index)
            dx = kernels.compute_pooled_input_gradient(
                d_statistics, weights, x, *sparse_gradient, self.transposed_kernel
            )
            return kernels.compute_pooled_kernel_gradient(x, *sparse_gradient), dx

        d_transposed_kernel, previous_gradients = self.previous.run_backward_loop(
            backpropagate_tile, self.transposed_kernel.shape
        )
        return tf.transpose(d_transposed_kernel), previous_gradients
