"""Points at exactly (0, 0, 0), which depth cameras and lidars store for a pixel without a return."""

import numpy as np

from pointnet_tf.io.cloud import Cloud

MIN_ORIGIN_POINT_COUNT = 2
MIN_SHAPE_POINT_COUNT = 16
MIN_ISOLATION = 2  # The gap around the origin, relative to the size of a neighborhood across the gap.
NEIGHBORHOOD_SIZE = 8
MIN_RING_SIZE = 6
RING_TOLERANCE = 1e-3
MAX_ORIGIN_FRACTION = 0.05
MAX_RELATIVE_MULTIPLICITY = 8


def mark_origin_points(cloud: Cloud) -> Cloud:
    """Return `cloud` with its points at the origin marked invalid, unless the origin is part of its shape."""
    if cloud.faces is not None or np.count_nonzero(cloud.xyz[:, 0] == 0) < MIN_ORIGIN_POINT_COUNT:
        return cloud
    is_origin = get_origin_mask(cloud.xyz)
    origin_count = int(np.count_nonzero(is_origin))
    if origin_count < MIN_ORIGIN_POINT_COUNT:
        return cloud
    points = cloud.xyz[cloud.get_valid_mask() & ~is_origin]
    if len(points) < MIN_SHAPE_POINT_COUNT or _is_part_of_shape(origin_count, points):
        return cloud
    return cloud.replace(is_invalid=is_origin if cloud.is_invalid is None else is_origin | cloud.is_invalid)


def get_origin_mask(xyz: np.ndarray) -> np.ndarray:
    """Return bool [N]: whether each of the points `xyz` [N, 3] is exactly (0, 0, 0)."""
    return (xyz[:, 0] == 0) & (xyz[:, 1] == 0) & (xyz[:, 2] == 0)


def _is_part_of_shape(origin_count: int, points: np.ndarray) -> bool:
    """Return whether `origin_count` copies of the origin fit the other `points` [N, 3]."""
    squared_ranges = np.einsum("ij,ij->i", points, points)
    nearest_index = squared_ranges.argmin()
    squared_gap = squared_ranges[nearest_index]
    # The pole of a polar grid has as many copies as the ring around it has points.
    ring_size = np.count_nonzero(squared_ranges < (1 + RING_TOLERANCE) * squared_gap)
    if abs(ring_size - origin_count) <= 1 and ring_size >= MIN_RING_SIZE:
        return True

    offsets = points - points[nearest_index]
    squared_distances = np.einsum("ij,ij->i", offsets, offsets)
    multiplicity = int(np.count_nonzero(squared_distances == 0))  # Above 1 in a cloud that is padded by repeats.
    if origin_count > max(MAX_ORIGIN_FRACTION * len(points), MAX_RELATIVE_MULTIPLICITY * multiplicity):
        return False
    rank = min(NEIGHBORHOOD_SIZE * multiplicity, len(points) - 1)
    return bool(squared_gap <= MIN_ISOLATION**2 * np.partition(squared_distances, rank)[rank])
