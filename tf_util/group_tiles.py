"""Ball query groups packed into tiles of a fixed size, without their repeated members.

A ball with fewer than k points repeats its first one. A repeat cannot change the max, and in batch norm it only adds
weight to that member, so it is stored as a row weight instead of being computed. Tiles fit in the CPU cache, and
their fixed size means that XLA compiles each kernel once.

Shapes: G groups (B * R), T rows per tile, g group slots per tile.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_util.tensors import ceil_divide, to_float32

TILE_ELEMENT_COUNT = 1 << 20  # Of a tile's widest product.
MIN_TILE_GROUP_COUNT = 8
MAX_COMPRESSION = 4  # A group keeps at least k / 4 rows, which bounds the number of groups per tile.


@dataclasses.dataclass(frozen=True)
class GroupTiles:
    """The layout of the groups' rows in tiles. No group spans two tiles.

    Attributes:
        group_size: k.
        max_cloud_count: An upper bound on the number of clouds that a tile's groups belong to.
        member_count: G * k, as float32.
        member_indices: Each row's index among all G * k members, [tiles, T]. The rows after a tile's last group
            repeat that group's members.
        row_weights: The number of members that each row represents, [tiles, T]. It is 0 after the last group.
        row_slots: Each row's group, counted from the tile's first group, [tiles, T].
        group_counts: The number of groups in each tile, [tiles].
        slot_groups: The index of the group in each slot, [tiles, g]. Slots past `group_counts` are arbitrary.
        slot_starts: The first row of each slot's group, [tiles, g].
        slot_sizes: The number of rows of each slot's group, [tiles, g].
    """

    group_size: int
    max_cloud_count: int
    member_count: tf.Tensor
    member_indices: tf.Tensor
    row_weights: tf.Tensor
    row_slots: tf.Tensor
    group_counts: tf.Tensor
    slot_groups: tf.Tensor
    slot_starts: tf.Tensor
    slot_sizes: tf.Tensor

    def loop_over_tiles(
        self,
        process_tile: Callable[[tf.Tensor, list[tf.Tensor]], tuple[Sequence[tf.Tensor], Sequence[tf.Tensor]]],
        output_specs: Sequence[tf.TensorSpec],
        accumulators: Sequence[tf.Tensor] = (),
    ) -> tuple[list[tf.TensorArray], list[tf.Tensor]]:
        """Run a function on every tile.

        Args:
            process_tile: Maps a tile's index and the accumulators to the tile's outputs and the new accumulators.
            output_specs: The shape and dtype of each output of a tile.
            accumulators: The initial accumulators.

        Returns:
            One array per output, indexed by tile, and the final accumulators.
        """
        tile_count = tf.shape(self.group_counts)[0]

        def run_iteration(index: tf.Tensor, arrays: list[tf.TensorArray], accumulators: list[tf.Tensor]) -> Any:
            outputs, new_accumulators = process_tile(index, accumulators)
            arrays = [array.write(index, output) for array, output in zip(arrays, outputs, strict=True)]
            return index + 1, arrays, list(new_accumulators)

        arrays = [
            tf.TensorArray(spec.dtype, tile_count, clear_after_read=False, infer_shape=False, element_shape=spec.shape)
            for spec in output_specs
        ]
        # The accumulators are updated last, so two tiles run concurrently up to that point.
        _, arrays, accumulators = tf.while_loop(
            lambda index, *_: index < tile_count, run_iteration, (0, arrays, list(accumulators)), parallel_iterations=2
        )
        return arrays, list(accumulators)


def pack_groups(found_counts: tf.Tensor, group_size: int, max_width: int) -> GroupTiles:
    """Lay out groups in tiles.

    Args:
        found_counts: The number of distinct members of each group, [B, R]. Later members repeat the first.
        group_size: k.
        max_width: The width of the widest layer, which determines T.
    """
    center_count = found_counts.shape[1]
    # A tile is computed in full, so it is not much larger than one cloud's members.
    tile_size = min(TILE_ELEMENT_COUNT // max_width, 2 * center_count * group_size)
    tile_size = max(tile_size, MIN_TILE_GROUP_COUNT * group_size)
    min_size = ceil_divide(group_size, MAX_COMPRESSION)
    # Groups are assigned to tiles by their first row. This stride leaves room for k rows after the last such row.
    stride = tile_size - group_size
    slot_count = ceil_divide(stride, min_size)
    sizes = tf.maximum(tf.reshape(found_counts, [-1]), min_size)
    packed_starts = tf.cumsum(sizes, exclusive=True)
    tile_indices = packed_starts // stride
    group_counts = tf.math.segment_sum(tf.ones_like(sizes), tile_indices)
    first_groups = tf.cumsum(group_counts, exclusive=True)
    starts = packed_starts - tf.gather(packed_starts, tf.gather(first_groups, tile_indices))

    tile_shape = [tf.shape(group_counts)[0], tile_size]
    is_first_row = tf.scatter_nd(tf.stack([tile_indices, starts], 1), tf.ones_like(sizes), tile_shape)
    row_slots = tf.cumsum(is_first_row, 1) - 1
    row_groups = row_slots + first_groups[:, None]
    positions = tf.range(tile_size) - tf.gather(starts, row_groups)
    row_group_sizes = tf.gather(sizes, row_groups)
    row_weights = tf.cast(positions < row_group_sizes, tf.int32) + is_first_row * (group_size - row_group_sizes)
    slot_groups = tf.minimum(first_groups[:, None] + tf.range(slot_count), tf.shape(sizes)[0] - 1)
    return GroupTiles(
        group_size=group_size,
        max_cloud_count=ceil_divide(slot_count, center_count) + 1,
        member_count=to_float32(tf.shape(sizes)[0]) * group_size,
        member_indices=row_groups * group_size + tf.minimum(positions, group_size - 1),
        row_weights=to_float32(row_weights),
        row_slots=row_slots,
        group_counts=group_counts,
        slot_groups=slot_groups,
        slot_starts=tf.gather(starts, slot_groups),
        slot_sizes=tf.gather(sizes, slot_groups),
    )
