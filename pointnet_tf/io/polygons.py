"""Triangulation of a mesh's polygons."""

import numpy as np

from pointnet_tf.errors import UserError


def triangulate_polygons(source: object, corner_counts: np.ndarray, corners: np.ndarray) -> np.ndarray | None:
    """Return the triangles [T, 3] of polygons, or None if there are none. Points and lines are omitted.

    Args:
        source: The mesh's name in messages.
        corner_counts: The number of corners of each polygon, [F].
        corners: The vertex indices of all polygons in sequence, [sum(corner_counts)].
    """
    if corners.dtype.kind == "f" and (np.floor(corners) != corners).any():
        raise UserError(f"{source} is corrupt: a face has a vertex index that is not an integer")
    corners = corners.astype(np.int64, copy=False)
    if (corner_counts == 3).all():
        return corners.reshape(-1, 3) if len(corners) else None
    starts = np.cumsum(corner_counts) - corner_counts
    triangle_starts = starts[corner_counts == 3, None]
    quad_starts = starts[corner_counts == 4, None]
    # Larger polygons become fans around their first corner.
    fan_sizes = np.where(corner_counts > 4, corner_counts - 2, 0)
    fan_starts = np.repeat(starts, fan_sizes)
    fan_corners = fan_starts + get_group_offsets(fan_sizes) + 1
    positions = np.concatenate(
        [
            triangle_starts + np.array([0, 1, 2]),
            quad_starts + np.array([0, 1, 2]),
            quad_starts + np.array([2, 3, 0]),
            np.stack([fan_starts, fan_corners, fan_corners + 1], 1),
        ]
    )
    return corners[positions] if len(positions) else None


def get_group_offsets(group_sizes: np.ndarray) -> np.ndarray:
    """Return each item's index within its group, for consecutive groups: sizes [2, 3] give [0, 1, 0, 1, 2]."""
    return np.arange(group_sizes.sum()) - np.repeat(np.cumsum(group_sizes) - group_sizes, group_sizes)
