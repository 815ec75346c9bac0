"""Finds the few stray points that would otherwise decide an object's scale or a scene's bounds.

Both rules look for a gap, not for a quantile, so a cloud without stray points has no outliers and is unchanged.
"""

import math

import numpy as np

from pointnet_tf.preprocessing.geometry import compute_norms

MIN_POINT_COUNT = 20  # A smaller cloud has no bulk to compare a point with.

OBJECT_TAIL_FRACTION = 0.05  # At most this fraction of an object's points are outliers.
OBJECT_MARGIN = 1.2  # Points within this multiple of the bulk's radius are never outliers.
OBJECT_LINK_FRACTION = 0.35  # A point this close to the object, as a fraction of its radius, belongs to it.
OBJECT_LINK_SPACINGS = 5  # So does one this many typical neighbor distances away, which matters in sparse clouds.
MIN_COMPONENT_POINTS = 20  # A detached group of this many points, and of MIN_COMPONENT_FRACTION, is a real part.
MIN_COMPONENT_FRACTION = 0.01

SCENE_TAIL_FRACTION = 0.01  # At most this fraction of a scene's points, or SCENE_TAIL_COUNT, lie beyond one side.
SCENE_TAIL_COUNT = 32
SCENE_GAP_FRACTION = 0.03  # A gap must exceed this fraction of the extent,
SCENE_GAP_FACTOR = 4  # and this multiple of the span of the next SCENE_WINDOW points inside it.
SCENE_WINDOW = 10

_MAX_BRUTE_FORCE_PAIRS = 1 << 20
_SHORTCUT_POINT_COUNT = 6
_SHORTCUT_LINK_FRACTION = 0.8 * OBJECT_LINK_FRACTION


def find_object_outliers(xyz: np.ndarray) -> np.ndarray | None:
    """Return bool [N] for the points of `xyz` [N, 3] that are far out and detached, or None if there are none."""
    point_count = len(xyz)
    if point_count < MIN_POINT_COUNT:
        return None
    radii = compute_norms(xyz - _compute_trimmed_center(xyz))
    bulk_index = point_count - 1 - math.ceil(OBJECT_TAIL_FRACTION * point_count)
    bulk_radius = np.partition(radii, bulk_index)[bulk_index]
    is_outlier = radii > OBJECT_MARGIN * bulk_radius
    if not bulk_radius or not is_outlier.any():
        return None

    outer_indices = np.flatnonzero(radii >= 0.5 * bulk_radius)
    if _is_extremity_attached(xyz[outer_indices], radii[outer_indices], is_outlier[outer_indices]):
        return None
    is_outlier[outer_indices] = _find_detached_points(
        xyz[outer_indices], radii[outer_indices], is_outlier[outer_indices], point_count
    )
    # The margin applies to the grown object too, since the tip of a sparsely sampled leg may be detached from it.
    is_outlier &= radii > OBJECT_MARGIN * radii[~is_outlier].max()
    return is_outlier if is_outlier.any() else None


def _compute_trimmed_center(xyz: np.ndarray) -> np.ndarray:
    """Return the mean of the coordinates, each clipped to its central 90%."""
    trim_count = math.ceil(OBJECT_TAIL_FRACTION * len(xyz))
    limit_indices = [trim_count, len(xyz) - 1 - trim_count]
    coordinates = np.ascontiguousarray(xyz.T)
    limits = np.partition(coordinates, limit_indices)[:, limit_indices]
    return coordinates.clip(limits[:, :1], limits[:, 1:]).mean(1)


def _is_extremity_attached(xyz: np.ndarray, radii: np.ndarray, is_candidate: np.ndarray) -> bool:
    """Return whether a point within the margin of the outermost one is next to the bulk, so that none is an outlier.

    This is a shortcut for clean clouds. It tests only a few points, and only well within the link length.
    """
    extremity_indices = np.flatnonzero(OBJECT_MARGIN * radii >= radii.max())
    innermost_indices = extremity_indices[np.argsort(radii[extremity_indices])[:_SHORTCUT_POINT_COUNT]]
    bulk_xyz = xyz[~is_candidate]
    max_distance = _SHORTCUT_LINK_FRACTION * radii[~is_candidate].max()
    return any(compute_norms(bulk_xyz - xyz[index]).min() <= max_distance for index in innermost_indices)


def _find_detached_points(xyz: np.ndarray, radii: np.ndarray, is_candidate: np.ndarray, point_count: int) -> np.ndarray:
    """Grow the object outward from the points that are not candidates. Return bool [n] for those not reached."""
    radius = radii[~is_candidate].max()
    # A cell is small against the link length, so its mean can replace its points, and density costs nothing.
    cell_size = OBJECT_LINK_FRACTION * radius / 4
    cells = np.floor((xyz - xyz[np.argmin(radii)]) / cell_size).clip(-(2**19), 2**19 - 1).astype(np.int64)
    keys = ((cells + 2**19) @ [1 << 41, 1 << 21, 1 << 1]) | is_candidate
    _, first_indices, cell_indices, cell_counts = np.unique(
        keys, return_index=True, return_inverse=True, return_counts=True
    )
    cell_xyz = np.stack([np.bincount(cell_indices, values) for values in xyz.T], 1) / cell_counts[:, None]
    cell_radii = np.bincount(cell_indices, radii) / cell_counts
    is_detached = is_candidate[first_indices]

    min_link_length = 0.0
    while is_detached.any():
        detached_indices = np.flatnonzero(is_detached)
        distances = _compute_nearest_distances(cell_xyz[detached_indices], cell_xyz[~is_detached])
        link_length = max(OBJECT_LINK_FRACTION * cell_radii[~is_detached].max(), min_link_length)
        newly_attached = detached_indices[distances <= link_length]
        if len(newly_attached):
            is_detached[newly_attached] = False
        elif not min_link_length:
            min_link_length = OBJECT_LINK_SPACINGS * _measure_spacing(cell_xyz[~is_detached], cell_radii[~is_detached])
        else:
            component_size = max(MIN_COMPONENT_POINTS, MIN_COMPONENT_FRACTION * point_count)
            group_sizes = _count_points_within(cell_xyz[detached_indices], cell_counts[detached_indices], link_length)
            if not (group_sizes >= component_size).any():
                break
            is_detached[detached_indices[group_sizes >= component_size]] = False
    return is_detached[cell_indices]


def _compute_nearest_distances(queries: np.ndarray, targets: np.ndarray) -> np.ndarray:
    if len(queries) * len(targets) <= _MAX_BRUTE_FORCE_PAIRS:
        offsets = queries[:, None] - targets
        return np.sqrt(np.einsum("ijk,ijk->ij", offsets, offsets).min(1))
    from scipy.spatial import KDTree  # Its import takes longer than a whole small prediction.

    return KDTree(targets).query(queries)[0]


def _measure_spacing(xyz: np.ndarray, radii: np.ndarray) -> float:
    """Return the median distance from the outermost points of `xyz` to their nearest neighbors."""
    outermost = xyz[np.argsort(radii)[-MIN_POINT_COUNT:]]
    distances = np.linalg.norm(outermost[:, None] - xyz, axis=2)
    distances[distances == 0] = np.inf
    spacing = float(np.median(distances.min(1)))
    return spacing if math.isfinite(spacing) else math.ulp(0)


def _count_points_within(xyz: np.ndarray, counts: np.ndarray, distance: float) -> np.ndarray:
    """Return, for each of `xyz` [n, 3], the sum of `counts` [n] over its grid cell of side 2 `distance`."""
    largest = np.zeros(len(xyz))
    for shift in (0, 0.5):  # A group that one grid splits is whole in the other.
        cell_indices = np.unique(np.floor(xyz / (2 * distance) + shift), axis=0, return_inverse=True)[1]
        largest = np.maximum(largest, np.bincount(cell_indices, counts)[cell_indices])
    return largest


def compute_scene_bounds(xyz: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Return a scene's lowest and highest corner [2, 3] without its outliers, and bool [N] for those, or None."""
    is_outlier = None
    for values in xyz.T:
        low, high = _find_axis_limits(values)
        if math.isfinite(low) or math.isfinite(high):
            is_outside = (values < low) | (values > high)
            is_outlier = is_outside if is_outlier is None else is_outlier | is_outside
    return compute_bounds(xyz if is_outlier is None else xyz[~is_outlier]), is_outlier


def compute_bounds(xyz: np.ndarray) -> np.ndarray:
    """Return the lowest and highest corner [2, 3] of `xyz` [N, 3]."""
    return np.array([(values.min(), values.max()) for values in xyz.T]).T  # Several times faster than axis=0.


def _find_axis_limits(values: np.ndarray) -> tuple[float, float]:
    """Return the values below and above which points are outliers, or infinity where there is no gap."""
    point_count = len(values)
    tail_count = max(math.ceil(SCENE_TAIL_FRACTION * point_count), min(SCENE_TAIL_COUNT, point_count // 20))
    sorted_count = tail_count + SCENE_WINDOW + 1
    if point_count < 4 * sorted_count:
        return -math.inf, math.inf
    partitioned = np.partition(values, [sorted_count - 1, point_count - sorted_count])
    lowest = np.sort(partitioned[:sorted_count])
    highest = np.sort(-partitioned[-sorted_count:])
    min_gap = SCENE_GAP_FRACTION * (-highest[-1] - lowest[-1])
    return _find_innermost_gap(lowest, min_gap), -_find_innermost_gap(highest, min_gap)


def _find_innermost_gap(tail: np.ndarray, min_gap: float) -> float:
    """Return the value just above the last significant gap of the ascending `tail`, or -infinity."""
    inner_values = tail[1:-SCENE_WINDOW]
    gaps = inner_values - tail[: -SCENE_WINDOW - 1]
    inner_spans = tail[SCENE_WINDOW + 1 :] - inner_values
    gap_indices = np.flatnonzero((gaps > min_gap) & (gaps > SCENE_GAP_FACTOR * inner_spans))
    return float(inner_values[gap_indices[-1]]) if len(gap_indices) else -math.inf
