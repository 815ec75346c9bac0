"""A classifier's accuracy under missing points, outliers and noise (the paper's Figure 6), and under rotation."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pointnet_tf.card import ModelCard
from pointnet_tf.console import create_progress_bar
from pointnet_tf.prediction.backend import Backend
from pointnet_tf.prediction.inference import InferenceInput, infer_clouds
from pointnet_tf.preprocessing.base import Preprocessor
from pointnet_tf.preprocessing.geometry import create_rotation_matrices, normalize_vectors, transform_points
from pointnet_tf.preprocessing.registry import get_network_up_axis
from pointnet_tf.reports.figures import create_figure
from pointnet_tf.tasks.metrics import Metric

MISSING_FRACTIONS = (0, 0.5, 0.75, 0.875, 0.9375)
OUTLIER_FRACTIONS = (0, 0.01, 0.05, 0.1, 0.2, 0.5)
NOISE_SIGMAS = (0, 0.01, 0.02, 0.05, 0.1)
MAX_ROTATION_DEGREES = (0, 15, 45, 90, 180)

_CORRUPTION_COUNT = 2 * len(MISSING_FRACTIONS) + len(OUTLIER_FRACTIONS) + len(NOISE_SIGMAS) + len(MAX_ROTATION_DEGREES)
# For each subplot's x label, the legend entry of each test. The tests' names are those of robustness.csv.
_SUBPLOTS: dict[str, dict[str, str | None]] = {
    "fraction of points missing": {"missing_random": "random points kept", "missing_farthest": "farthest points kept"},
    "fraction of points that are outliers": {"outliers": None},
    "standard deviation of the noise": {"noise": None},
    "maximum rotation in either direction, degrees": {"turn": None},
}
_CHUNK_POINT_COUNT = 1 << 15  # Farthest point sampling rereads its points in each step, so they should stay in cache.


class RobustnessResult(NamedTuple):
    """One row of robustness.csv."""

    test: str
    level: float
    accuracy: float


def sample_farthest_points(xyz: np.ndarray, sample_size: int) -> np.ndarray:
    """Return the indices [B, sample_size] of points of `xyz` [B, N, 3]: 0, then each the farthest from those before."""
    chunk_size = max(_CHUNK_POINT_COUNT // xyz.shape[1], 1)
    chunks = [xyz[start : start + chunk_size] for start in range(0, len(xyz), chunk_size)]
    return np.concatenate([_sample_chunk(chunk, sample_size) for chunk in chunks])


def _sample_chunk(xyz: np.ndarray, sample_size: int) -> np.ndarray:
    # |p - q|^2 = (-2p, |p|^2, 1) . (q, 1, |q|^2), so the distances of a step are one matrix product.
    squared_norms = np.square(xyz).sum(2, keepdims=True)
    ones = np.ones_like(squared_norms)
    queries = np.concatenate([-2 * xyz, squared_norms, ones], 2)
    targets = np.ascontiguousarray(np.concatenate([xyz, ones, squared_norms], 2).mT)
    cloud_indices = np.arange(len(xyz))
    indices = np.zeros((len(xyz), sample_size), np.intp)
    nearest_distances = np.full(xyz.shape[:2], np.inf, xyz.dtype)
    for step in range(1, sample_size):
        distances = queries[cloud_indices, indices[:, step - 1], None] @ targets
        np.minimum(nearest_distances, distances[:, 0], out=nearest_distances)
        indices[:, step] = nearest_distances.argmax(1)
    return indices


def iterate_corruptions(
    points: np.ndarray, card: ModelCard, rng: np.random.Generator
) -> Iterator[tuple[str, float, np.ndarray]]:
    """Yield each test's name, level and corrupted copy [B, n, K] of `points` [B, N, K]. Level 0 changes nothing."""
    cloud_count, point_count, _ = points.shape
    permutations = rng.random((cloud_count, point_count)).argsort(1)
    shuffled = np.take_along_axis(points, permutations[:, :, None], 1)

    kept_counts = [max(round(point_count * (1 - fraction)), 1) for fraction in MISSING_FRACTIONS]
    # Every smaller farthest point sample is a prefix of this one.
    farthest_indices = sample_farthest_points(shuffled[..., :3], kept_counts[1])
    farthest_first = np.take_along_axis(shuffled, farthest_indices[:, :, None], 1)
    for test, ordered in (("missing_random", shuffled), ("missing_farthest", farthest_first)):
        for fraction, kept_count in zip(MISSING_FRACTIONS, kept_counts, strict=True):
            yield test, fraction, ordered[:, :kept_count] if fraction else points

    for fraction in OUTLIER_FRACTIONS:
        outlier_count = round(point_count * fraction)
        directions = normalize_vectors(rng.normal(size=(cloud_count, outlier_count, 3)))
        radii = np.cbrt(rng.random((cloud_count, outlier_count, 1)))  # Uniform in the unit ball.
        corrupted = shuffled.copy()
        corrupted[:, :outlier_count, :3] = radii * directions
        yield "outliers", fraction, corrupted

    for sigma in NOISE_SIGMAS:
        corrupted = points.copy()
        corrupted[..., :3] += sigma * rng.standard_normal((cloud_count, point_count, 3), np.float32)
        yield "noise", sigma, corrupted

    for degrees in MAX_ROTATION_DEGREES:
        angles = np.radians(rng.uniform(-degrees, degrees, cloud_count))
        matrices = create_rotation_matrices(angles, get_network_up_axis(card))
        yield "turn", degrees, transform_points(points, matrices, card.vector_starts)


def measure_robustness(
    backend: Backend, preprocessor: Preprocessor, points: np.ndarray, labels: np.ndarray, seed: int
) -> list[RobustnessResult]:
    """Return the accuracy at each level of each test, for the preprocessed `points` [B, N, K] and `labels` [B]."""

    def compute_accuracy(clouds: np.ndarray) -> float:
        inputs = [InferenceInput(preprocessor.list_segments({"points": cloud})) for cloud in clouds]
        metric = Metric(backend.card)
        metric.update(labels, np.concatenate([output.classes for output in infer_clouds(backend, inputs)]))
        return metric.compute_results()["accuracy"]

    clean_accuracy = compute_accuracy(points)
    corruptions = iterate_corruptions(points, backend.card, np.random.default_rng(seed))
    return [
        RobustnessResult(test, level, compute_accuracy(corrupted) if level else clean_accuracy)
        for test, level, corrupted in create_progress_bar(corruptions, "Robustness", total=_CORRUPTION_COUNT)
    ]


def plot_robustness(path: Path, results: Sequence[RobustnessResult]) -> None:
    """Plot the `results` of `measure_robustness`, with one subplot per kind of corruption."""
    with create_figure(path, 13, 3.2) as figure:
        subplots = figure.subplots(1, len(_SUBPLOTS), sharey=True)
        for axes, (x_label, curve_labels) in zip(subplots, _SUBPLOTS.items(), strict=True):
            for test, label in curve_labels.items():
                curve = [result for result in results if result.test == test]
                axes.plot([result.level for result in curve], [result.accuracy for result in curve], "o-", label=label)
            axes.set(xlabel=x_label, ylim=(0, 1.02))
            axes.grid(alpha=0.3)
        subplots[0].set_ylabel("accuracy")
        subplots[0].legend(frameon=False)
