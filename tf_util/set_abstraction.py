"""PointNet++'s set abstraction layers, fused. docs/pointnet2.md describes the savings."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import tensorflow as tf
from keras import KerasTensor

from tf_util import modes
from tf_util.ball_query import query_ball_point
from tf_util.base import Layer, Shape, register
from tf_util.fused_batch_norm import compute_product_moments
from tf_util.gather import gather_points, get_row_indices
from tf_util.group_tiles import GroupTiles, pack_groups
from tf_util.grouped_mlp import FirstLayer, compute_first_products, infer_grouped_mlp, train_grouped_mlp
from tf_util.pointwise import PointConv, PointConvMax
from tf_util.sampling import farthest_point_sample
from tf_util.tensors import flatten_to_rows, get_shape, to_float32

POINTNET2_BN_OPTIONS = {"initial_variance": 1.0, "unbiased_variance": True}


class SharedMLPLayer(Layer):
    """The base of PointNet++'s layers, which own MLPs of per-point blocks: linear map, batch norm and ReLU.

    Args:
        bn: Whether the blocks have batch norm.
        bn_decay: See `BatchNorm`.
    """

    def __init__(self, bn: bool = True, bn_decay: float | None = 0.5, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.bn = bn
        self.bn_decay = bn_decay

    def create_mlp(self, widths: Sequence[int], name_prefix: str, is_pooled: bool) -> list[PointConv]:
        """Return one block per entry of `widths`. If `is_pooled`, the last one includes the max over the points."""
        if not widths:
            raise ValueError(f"an MLP needs at least one width, received {list(widths)}")
        options: dict[str, Any] = {"bn": self.bn, "bn_decay": self.bn_decay, "bn_options": POINTNET2_BN_OPTIONS}
        blocks = []
        for index, width in enumerate(widths):
            block_class = PointConvMax if is_pooled and index == len(widths) - 1 else PointConv
            blocks.append(block_class(width, name=f"{name_prefix}{index}", dtype=self.dtype_policy, **options))
        return blocks


def build_mlp(mlp: Sequence[PointConv], input_width: int) -> None:
    """Create the weights of the blocks of `mlp`, whose input has `input_width` channels."""
    for block in mlp:
        block.build((None, None, input_width))
        input_width = block.channels


def apply_mlp(mlp: Sequence[PointConv], x: Any, training: bool) -> tf.Tensor:
    """Apply the blocks of `mlp` in order."""
    for block in mlp:
        x = block(x, training=training)
    return x


def _get_member_width(features_shape: Shape | None) -> int:
    return 3 + (features_shape[-1] if features_shape else 0)


class _LocalSetAbstraction(SharedMLPLayer):
    """Samples centers, and pools one MLP over a ball around each center at every scale."""

    center_count: int
    mlps: list[list[PointConv]]
    is_offset_first: bool

    def list_balls(self) -> list[tuple[float, int]]:
        """Return each scale's radius and group size."""
        raise NotImplementedError

    def build(self, xyz_shape: Shape, features_shape: Shape | None = None) -> None:
        """Create the weights of the MLPs."""
        for mlp in self.mlps:
            build_mlp(mlp, _get_member_width(features_shape))

    def call(
        self, xyz: tf.Tensor, features: tf.Tensor | None = None, training: bool = False
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the centers [B, R, 3] and their features [B, R, C], given `xyz` [B, N, 3] and `features` [B, N, K]."""
        xyz = to_float32(xyz)
        centers = gather_points(xyz, farthest_point_sample(xyz, self.center_count))
        output_shape = get_shape(centers)[:2]
        scale_features = []
        for (radius, group_size), mlp in zip(self.list_balls(), self.mlps, strict=True):
            indices, found_counts = query_ball_point(radius, group_size, xyz, centers)
            offsets = gather_points(xyz, indices) - centers[:, :, None]
            groups = _Groups(offsets, indices, features, self.is_offset_first)
            if _supports_tiles(mlp, training):
                maxima = groups.pool_in_tiles(mlp, found_counts, training)
            else:
                maxima = groups.pool_densely(mlp, training)
            scale_features.append(tf.reshape(maxima, [*output_shape, mlp[-1].channels]))
        return centers, tf.concat(scale_features, 2)

    def compute_output_spec(
        self, xyz: KerasTensor, features: KerasTensor | None = None, training: bool = False
    ) -> tuple[KerasTensor, KerasTensor]:
        """Return float32 [B, R, 3] and [B, R, C]."""
        leading_shape = (xyz.shape[0], self.center_count)
        output_width = sum(mlp[-1].channels for mlp in self.mlps)
        return KerasTensor((*leading_shape, 3)), KerasTensor((*leading_shape, output_width))


@register
class SetAbstraction(_LocalSetAbstraction):
    """Single-scale set abstraction: xyz [B, N, 3] and optional features [B, N, K] -> [B, R, 3] and [B, R, C].

    It samples R centers by farthest point sampling and groups the points by `query_ball_point`. Each member, as
    [its offset from the center, its features], passes through an MLP, and each group is reduced by a max.

    Args:
        center_count: R.
        radius: The balls' radius.
        group_size: k, the members per ball.
        widths: The MLP's widths, the last of which is C. See `SharedMLPLayer` for the keyword arguments.
    """

    is_offset_first = True

    def __init__(self, center_count: int, radius: float, group_size: int, widths: Sequence[int], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.center_count = center_count
        self.radius = radius
        self.group_size = group_size
        self.widths = tuple(widths)
        self.mlps = [self.create_mlp(widths, "conv", is_pooled=True)]

    def list_balls(self) -> list[tuple[float, int]]:
        """Return the radius and the group size."""
        return [(self.radius, self.group_size)]


@register
class MultiScaleSetAbstraction(_LocalSetAbstraction):
    """`SetAbstraction` at several radii around the same centers, with the scales' features concatenated.

    As in the reference, a member is [its features, its offset], the reverse of the single-scale order.

    Args:
        center_count: R.
        radii: Each scale's radius.
        group_sizes: Each scale's number of members per ball.
        widths: Each scale's MLP widths. See `SharedMLPLayer` for the keyword arguments.
    """

    is_offset_first = False

    def __init__(
        self,
        center_count: int,
        radii: Sequence[float],
        group_sizes: Sequence[int],
        widths: Sequence[Sequence[int]],
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not len(radii) == len(group_sizes) == len(widths):
            lengths = f"{len(radii)}, {len(group_sizes)} and {len(widths)}"
            raise ValueError(f"radii, group_sizes and widths must have one entry per scale, received {lengths}")
        self.center_count = center_count
        self.radii = tuple(radii)
        self.group_sizes = tuple(group_sizes)
        self.widths = tuple(tuple(scale_widths) for scale_widths in widths)
        self.mlps = [
            self.create_mlp(scale_widths, f"conv{index}_", is_pooled=True) for index, scale_widths in enumerate(widths)
        ]

    def list_balls(self) -> list[tuple[float, int]]:
        """Return each scale's radius and group size."""
        return list(zip(self.radii, self.group_sizes, strict=True))


@register
class GlobalSetAbstraction(SharedMLPLayer):
    """Set abstraction with one group of all points: xyz [B, N, 3] and optional features [B, N, K] -> [B, C].

    A member is [its xyz, its features], not centered.

    Args:
        widths: The MLP's widths, the last of which is C. See `SharedMLPLayer` for the keyword arguments.
    """

    def __init__(self, widths: Sequence[int], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.widths = tuple(widths)
        self.mlp = self.create_mlp(widths, "conv", is_pooled=True)

    def build(self, xyz_shape: Shape, features_shape: Shape | None = None) -> None:
        """Create the weights of the MLP."""
        build_mlp(self.mlp, _get_member_width(features_shape))

    def call(self, xyz: tf.Tensor, features: tf.Tensor | None = None, training: bool = False) -> tf.Tensor:
        """Return each cloud's feature, [B, C]."""
        members = xyz if features is None else tf.concat([to_float32(xyz), to_float32(features)], 2)
        return apply_mlp(self.mlp, members, training)

    def compute_output_spec(
        self, xyz: KerasTensor, features: KerasTensor | None = None, training: bool = False
    ) -> KerasTensor:
        """Return float32 [B, C]."""
        return KerasTensor((xyz.shape[0], self.widths[-1]))


def _supports_tiles(mlp: Sequence[PointConv], training: bool) -> bool:
    """Return whether `grouped_mlp` applies: on a CPU, at inference or with batch statistics in every block."""
    if not modes.is_tiled() or len(mlp) < 2:
        return False
    return not training or all(block.uses_batch_statistics(training) for block in mlp)


class _Groups:
    """One scale's groups. The first block's feature term is multiplied once per point, and then gathered.

    Args:
        offsets: Each member's offset from its center, [B, R, k, 3].
        indices: Each member's point index, [B, R, k].
        features: The points' features [B, N, K], or None.
        is_offset_first: Whether the offsets' rows of the first kernel precede the features'.
    """

    def __init__(self, offsets: tf.Tensor, indices: tf.Tensor, features: tf.Tensor | None, is_offset_first: bool):
        self.group_size = indices.shape[2]
        self.offsets = flatten_to_rows(offsets)
        self.is_offset_first = is_offset_first
        self.features = features
        self.point_rows = tf.reshape(indices, [-1])
        if features is not None:
            self.point_rows = tf.reshape(get_row_indices(features, indices), [-1])

    def pool_densely(self, mlp: Sequence[PointConv], training: bool) -> tf.Tensor:
        """Return the groups' features [G, C] from all G * k members at once, in static shapes."""
        z = compute_first_products(self.offsets, self.point_rows, *self._fold_first_block(mlp[0], training))
        x = tf.reshape(mlp[0].activate(z), [-1, self.group_size, mlp[0].channels])
        return apply_mlp(mlp[1:], x, training) if len(mlp) > 1 else to_float32(tf.reduce_max(x, 1))

    def pool_in_tiles(self, mlp: Sequence[PointConv], found_counts: tf.Tensor, training: bool) -> tf.Tensor:
        """Return the groups' features [G, C], skipping the members beyond `found_counts` [B, R], which are repeats."""
        max_width = max(block.channels for block in mlp)
        tiles = pack_groups(found_counts, self.group_size, max_width)
        first_layer = FirstLayer(
            tf.gather(self.point_rows, tiles.member_indices),
            tf.gather(self.offsets, tiles.member_indices),
            *self._fold_first_block(mlp[0], training),
        )
        if training:
            return _train_in_tiles(tiles, first_layer, mlp[1:])
        layers = []
        for previous_block, block in pairwise(mlp):
            [kernel], bias = block.split_kernel([previous_block.channels], training)
            layers.append((kernel, bias))
        return infer_grouped_mlp(tiles, first_layer, layers, mlp[-1].compute_dtype)

    def _fold_first_block(self, block: PointConv, training: bool) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the `kernel` and `bias` of `FirstLayer`, with batch norm folded in."""
        feature_products = None
        if self.features is None:
            [kernel], bias = block.split_kernel([3], training)
        else:
            feature_width = self.features.shape[2]
            if self.is_offset_first:
                [kernel, feature_kernel], bias = block.split_kernel([3, feature_width], training)
            else:
                [feature_kernel, kernel], bias = block.split_kernel([feature_width, 3], training)
            feature_products = to_float32(block.sum_products([(flatten_to_rows(self.features), feature_kernel)]))
            feature_products = tf.reshape(feature_products, [*get_shape(self.features)[:2], block.channels])
        if not block.uses_batch_statistics(training):
            return kernel, bias if feature_products is None else feature_products + bias
        mean, variance = self._compute_first_moments(kernel, feature_products)
        scale, shift = block.update_statistics(mean, variance, tf.shape(self.offsets)[0])
        return kernel * scale, shift if feature_products is None else feature_products * scale + shift

    def _compute_first_moments(
        self, kernel: tf.Tensor, feature_products: tf.Tensor | None
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the mean and variance [C] of the first block's products over all members, without forming them."""
        member_count = to_float32(tf.shape(self.offsets)[0])
        mean_offset = tf.reduce_mean(self.offsets, 0)
        centered_offsets = self.offsets - mean_offset
        offset_covariance = tf.matmul(centered_offsets, centered_offsets, transpose_a=True) / member_count
        mean, variance = compute_product_moments(mean_offset, offset_covariance, kernel)
        if feature_products is None:
            return mean, variance
        # A point's feature product counts once per membership, and covaries with the sum of those members' offsets.
        feature_products = flatten_to_rows(feature_products)
        point_count = tf.shape(feature_products)[0]
        memberships = tf.math.unsorted_segment_sum(tf.ones_like(self.point_rows), self.point_rows, point_count)
        point_weights = to_float32(memberships)[None] / member_count
        offset_sums = tf.math.unsorted_segment_sum(centered_offsets, self.point_rows, point_count)
        feature_mean = tf.matmul(point_weights, feature_products)[0]
        centered_products = feature_products - feature_mean
        feature_variance = tf.matmul(point_weights, tf.square(centered_products))[0]
        cross_covariance = tf.matmul(offset_sums, centered_products, transpose_a=True) / member_count
        return mean + feature_mean, variance + feature_variance + 2 * tf.reduce_sum(cross_covariance * kernel, 0)


def _train_in_tiles(tiles: GroupTiles, first_layer: FirstLayer, blocks: Sequence[PointConv]) -> tf.Tensor:
    """Apply the `blocks` after the first with batch statistics, update their moving averages, and return [G, C]."""
    *hidden_blocks, pooled_block = blocks
    hidden_layers = [(flatten_to_rows(block.kernel), *block.get_batch_norm_parameters()) for block in hidden_blocks]
    kernel = flatten_to_rows(pooled_block.kernel)
    # Where gamma is negative, the largest output comes from the smallest product.
    gamma, _ = pooled_block.get_batch_norm_parameters()
    sign = tf.where(gamma < 0, -1.0, 1.0)
    results = train_grouped_mlp(tiles, first_layer, hidden_layers, kernel * sign, pooled_block.compute_dtype)
    for block, (mean, variance) in zip(hidden_blocks, results["hidden_moments"], strict=True):
        block.update_moving_averages(mean, variance, tiles.member_count)
    mean, variance = compute_product_moments(results["mean"], results["covariance"], kernel)
    scale, shift = pooled_block.update_statistics(mean, variance, tiles.member_count)
    return tf.nn.relu(results["maxima"] * (sign * scale) + shift)
