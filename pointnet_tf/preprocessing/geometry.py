"""NumPy geometry: axes, normalization, rotation and sampling."""

import numpy as np

from pointnet_tf.card import XYZ, Axis

_MIN_NORM = 1e-12
SORT_DIRECTION = np.array([1, np.pi, np.e])  # Irrational, so that the points of a regular grid do not tie.
GOLDEN_RATIO_FRACTION = (5**0.5 - 1) / 2


def convert_up_axis(vectors: np.ndarray, source_axis: Axis, target_axis: Axis) -> np.ndarray:
    """Rotate `vectors` [N, 3] so that `source_axis` becomes `target_axis`.

    The two axes swap, and the third changes sign so that the result is not mirrored.
    """
    if source_axis == target_axis:
        return vectors
    source_index = XYZ.index(source_axis)
    target_index = XYZ.index(target_axis)
    order = [0, 1, 2]
    order[source_index] = target_index
    order[target_index] = source_index
    signs = np.ones(3)
    signs[3 - source_index - target_index] = -1
    return vectors[:, order] * signs


def get_horizontal_axes(up_axis: Axis) -> list[int]:
    """Return the indices of the two axes other than `up_axis`."""
    return [index for index, axis in enumerate(XYZ) if axis != up_axis]


def compute_norms(vectors: np.ndarray) -> np.ndarray:
    """Return the length [N] of each of `vectors` [N, 3]."""
    return np.sqrt(np.einsum("ij,ij->i", vectors, vectors))


def compute_bounding_sphere(xyz: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the mean [3] of `xyz` [N, 3], and the largest distance from it."""
    center = xyz.mean(0)
    return center, float(compute_norms(xyz - center).max())


def normalize_to_unit_sphere(xyz: np.ndarray) -> np.ndarray:
    """Center `xyz` [N, 3] on its mean, and scale the farthest point to distance 1."""
    center, radius = compute_bounding_sphere(xyz)
    return (xyz - center) / (radius or 1)


def normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    """Scale `vectors` [..., 3] to unit length. Zero vectors stay zero."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), _MIN_NORM)


def create_rotation_matrices(angles: np.ndarray, up_axis: Axis) -> np.ndarray:
    """Return matrices [B, 3, 3] that rotate row vectors about `up_axis` by `angles` [B], in radians.

    About y, x' = x cos t - z sin t, as in the reference.
    """
    first, second = get_horizontal_axes(up_axis)
    matrices = np.tile(np.eye(3, dtype=np.float32), (len(angles), 1, 1))
    matrices[:, first, first] = matrices[:, second, second] = np.cos(angles)
    matrices[:, first, second] = np.sin(angles)
    matrices[:, second, first] = -np.sin(angles)
    return matrices


def transform_points(points: np.ndarray, matrices: np.ndarray, vector_starts: tuple[int, ...]) -> np.ndarray:
    """Return `points` [B, N, K] with positions multiplied by `matrices` [B, 3, 3], and normals still perpendicular.

    Args:
        vector_starts: The card's `vector_starts`: channel 0, then the first channel of the normals, if any.
    """
    points = points.copy()
    points[..., :3] = points[..., :3] @ matrices
    for start in vector_starts[1:]:
        normals = points[..., start : start + 3] @ np.linalg.inv(matrices).mT
        points[..., start : start + 3] = normalize_vectors(normals)
    return points


def sample_indices(point_count: int, sample_size: int, rng: np.random.Generator) -> np.ndarray:
    """Sample `sample_size` indices below `point_count` without replacement, repeating them if there are too few."""
    if point_count >= sample_size:
        return rng.choice(point_count, sample_size, replace=False)
    return np.resize(rng.permutation(point_count), sample_size)


def compute_shuffled_order(points: np.ndarray) -> np.ndarray:
    """Return a seeded permutation [N] of `points` [N, K] that depends on their positions, not on their order."""
    return np.random.default_rng(0).permutation(_sort_by_position(points))


def compute_stratified_order(points: np.ndarray) -> np.ndarray:
    """Return an order [N] of `points` [N, K] that depends on their positions only, and whose prefixes are even samples.

    It needs no random number generator, so an exported graph can compute it too.
    """
    return _sort_by_position(points)[np.argsort(np.arange(len(points)) * GOLDEN_RATIO_FRACTION % 1, kind="stable")]


def _sort_by_position(points: np.ndarray) -> np.ndarray:
    return np.argsort(points[:, :3].astype(np.float64) @ SORT_DIRECTION, kind="stable")
