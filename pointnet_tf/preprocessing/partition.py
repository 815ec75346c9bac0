"""The reference's partition of a scene into full-height blocks."""

import dataclasses
import itertools

import numpy as np

from pointnet_tf.errors import UserError

MAX_BLOCKS_PER_SIDE = 40_000  # A block's index must fit in 31 bits.
MAX_STRIDES_PER_BLOCK = 10
_CHUNK_SIZE = 1 << 20


@dataclasses.dataclass(frozen=True)
class Blocks:
    """The points of each non-empty block. The blocks are ordered by x and then y, as in the reference.

    Attributes:
        rows: The rows of all blocks, concatenated.
        offsets: Where each block starts in `rows`, and where the last one ends, [blocks + 1].
    """

    rows: np.ndarray
    offsets: np.ndarray

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, block_index: int) -> np.ndarray:
        return self.rows[self.offsets[block_index] : self.offsets[block_index + 1]]

    def find_blocks(self, min_point_count: int) -> np.ndarray:
        """Return the indices of the blocks with at least `min_point_count` points."""
        return np.flatnonzero(np.diff(self.offsets) >= min_point_count)


def partition_into_blocks(
    source: str, xyz: np.ndarray, bounds: np.ndarray, block_size: float, stride: float | None = None
) -> Blocks:
    """Partition a z-up scene with one sort.

    Args:
        source: The scene's name in messages.
        xyz: Its points [N, 3], whose x and y are within `bounds`.
        bounds: Its lowest and highest corner, [2, 3].
        block_size: The side length of a block.
        stride: The distance between blocks, which then include both borders and may overlap. With None, each point is
            in exactly one block.
    """
    if stride and not block_size / MAX_STRIDES_PER_BLOCK <= stride <= block_size:
        raise UserError(
            f"--stride must be between a tenth of the block size and all of it ({block_size}), not {stride}"
        )
    step = stride or block_size
    extent = bounds[1, :2] - bounds[0, :2]
    block_counts = np.maximum(np.ceil((extent - block_size) / step) + 1, 1)
    if block_counts.max() > MAX_BLOCKS_PER_SIDE:
        raise UserError(
            f"{source} spans {extent.max():g} units, which exceeds {MAX_BLOCKS_PER_SIDE} blocks of {block_size:g}; "
            "check its --units, or split it into tiles"
        )
    block_starts = [np.arange(count) * step for count in block_counts]
    key_chunks = []
    for first_row in range(0, len(xyz), _CHUNK_SIZE):
        positions = xyz[first_row : first_row + _CHUNK_SIZE, :2] - bounds[0, :2]
        key_chunks += _compute_keys(positions, first_row, block_starts, block_size, stride is not None)
    keys = np.concatenate(key_chunks)
    del key_chunks
    keys.sort()
    block_indices = (keys >> 32).astype(np.uint32)
    boundaries = np.flatnonzero(block_indices[1:] != block_indices[:-1]) + 1
    return Blocks(keys.astype(np.uint32), np.concatenate([[0], boundaries, [len(keys)]]))


def _compute_keys(
    positions: np.ndarray, first_row: int, block_starts: list[np.ndarray], block_size: float, can_overlap: bool
) -> list[np.ndarray]:
    """Return `block index << 32 | row` for each block that contains each of `positions` [n, 2]."""
    first_blocks = [
        np.minimum(_count_edges(starts + block_size, values, np.less), len(starts) - 1)
        for starts, values in zip(block_starts, positions.T, strict=True)
    ]
    y_block_count = len(block_starts[1])
    block_indices = first_blocks[0] * y_block_count + first_blocks[1]
    keys = block_indices << 32 | np.arange(first_row, first_row + len(positions))
    if not can_overlap:
        return [keys]

    x_spans, y_spans = (
        _count_edges(starts, values, np.less_equal) - first
        for starts, values, first in zip(block_starts, positions.T, first_blocks, strict=True)
    )
    key_arrays = [keys]
    for x_offset, y_offset in itertools.product(range(max(x_spans.max(), 1)), range(max(y_spans.max(), 1))):
        if x_offset or y_offset:
            is_inside = (x_spans > x_offset) & (y_spans > y_offset)
            key_arrays.append(keys[is_inside] + ((x_offset * y_block_count + y_offset) << 32))
    return key_arrays


def _count_edges(edges: np.ndarray, values: np.ndarray, is_before: np.ufunc) -> np.ndarray:
    """Return how many of the evenly spaced `edges` are before each of `values`, as `np.searchsorted` does but faster.

    A division finds the nearest edge, and comparing with that edge itself keeps the borders exact.
    """
    step = edges[1] - edges[0] if len(edges) > 1 else 1
    nearest_indices = ((values - (edges[0] - step / 2)) / step).astype(np.int64).clip(0, len(edges) - 1)
    return nearest_indices + is_before(edges[nearest_indices], values)
