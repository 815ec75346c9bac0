"""Random transformations of training batches. A new one is a subclass of `Augmentation` and a registry entry."""

import abc
import dataclasses

import numpy as np

from pointnet_tf.card import IGNORED, ModelCard
from pointnet_tf.config.groups import AugmentationSettings
from pointnet_tf.preprocessing.geometry import (
    create_rotation_matrices,
    get_horizontal_axes,
    normalize_vectors,
    transform_points,
)
from pointnet_tf.preprocessing.registry import PREPROCESSORS

JITTER_CLIP = 5  # In standard deviations: the reference clips noise of 0.01 at 0.05.
TILT_CLIP = 3  # In standard deviations: the reference clips angles of 0.06 at 0.18.
WAVE_COUNT = 4
WAVE_NUMBER_STDDEV = 2  # In radians per unit along each axis, so that a wave about spans the unit sphere.


@dataclasses.dataclass(frozen=True)
class ShardSampler:
    """Samples values for a whole batch and returns one `shard`'s, so that they do not depend on the replica count.

    Each method's `shape` is that of one cloud's values. The result has the shape [clouds in the shard, *shape].
    """

    rng: np.random.Generator
    batch_size: int
    shard: slice

    def sample_uniform(self, low: float, high: float, *shape: int) -> np.ndarray:
        """Sample uniformly between `low` and `high`."""
        return self.rng.uniform(low, high, (self.batch_size, *shape))[self.shard]

    def sample_normal(self, stddev: float, *shape: int, dtype: type = np.float64) -> np.ndarray:
        """Sample from a normal distribution with mean 0."""
        return stddev * self.rng.standard_normal((self.batch_size, *shape), dtype)[self.shard]

    def sample_signs(self, *shape: int) -> np.ndarray:
        """Sample -1 and 1 with equal probability."""
        return self.rng.choice([-1, 1], (self.batch_size, *shape))[self.shard]


@dataclasses.dataclass(frozen=True)
class Augmentation(abc.ABC):
    """One transformation, for the input of the model that `card` describes."""

    settings: AugmentationSettings
    card: ModelCard

    @abc.abstractmethod
    def is_enabled(self) -> bool:
        """Return whether the settings select this transformation."""

    @abc.abstractmethod
    def apply_to_batch(
        self, points: np.ndarray, labels: np.ndarray, sampler: ShardSampler
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the transformed `points` [B, N, K] and `labels` [B] or [B, N]. The arguments may be modified."""


class GeometricAugmentation(Augmentation):
    """An augmentation that moves the points, and so keeps their labels."""

    def apply_to_batch(
        self, points: np.ndarray, labels: np.ndarray, sampler: ShardSampler
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the result of `apply`, and `labels`."""
        return self.apply(points, sampler), labels

    @abc.abstractmethod
    def apply(self, points: np.ndarray, sampler: ShardSampler) -> np.ndarray:
        """Return the transformed `points` [B, N, K]. The argument may be modified."""


class SinusoidalWarp(GeometricAugmentation):
    """Deforms each cloud by a sum of long sine waves."""

    def is_enabled(self) -> bool:
        """Return whether `warp` is set."""
        return bool(self.settings.warp)

    def apply(self, points: np.ndarray, sampler: ShardSampler) -> np.ndarray:
        """Displace the positions, and keep the normals perpendicular to the surface."""
        wave_vectors = sampler.sample_normal(WAVE_NUMBER_STDDEV, 3, WAVE_COUNT).astype(np.float32)
        phases = sampler.sample_uniform(0, 2 * np.pi, 1, WAVE_COUNT).astype(np.float32)
        amplitudes = sampler.sample_normal(self.settings.warp, WAVE_COUNT, 3).astype(np.float32)
        angles = points[..., :3] @ wave_vectors + phases
        points[..., :3] += np.sin(angles) @ amplitudes
        for start in self.card.vector_starts[1:]:
            jacobians = np.eye(3) + (wave_vectors[:, None] * np.cos(angles)[:, :, None]) @ amplitudes[:, None]
            normals = np.linalg.solve(jacobians, points[..., start : start + 3, None])[..., 0]
            points[..., start : start + 3] = normalize_vectors(normals)
        return points


class LinearTransform(GeometricAugmentation):
    """Scales, mirrors and rotates each cloud, in one matrix product."""

    def is_enabled(self) -> bool:
        """Return whether any of `rotate`, `mirror` and `scale` is set."""
        return self.settings.rotate or self.settings.mirror or self.settings.scale != 1

    def apply(self, points: np.ndarray, sampler: ShardSampler) -> np.ndarray:
        """Transform the positions and the normals. The vertical axis is neither mirrored nor tilted."""
        up_axis = PREPROCESSORS[self.card.preprocessing].get_network_up_axis(self.card)
        angles = sampler.sample_uniform(0, 2 * np.pi if self.settings.rotate else 0)
        factors = sampler.sample_uniform(1 / self.settings.scale, self.settings.scale, 3, 1).astype(np.float32)
        if self.settings.mirror:
            factors[:, get_horizontal_axes(up_axis)] *= sampler.sample_signs(2, 1)
        return transform_points(points, factors * create_rotation_matrices(angles, up_axis), self.card.vector_starts)


class Tilt(GeometricAugmentation):
    """Rotates each cloud by a small, clipped Gaussian angle about each axis."""

    def is_enabled(self) -> bool:
        """Return whether `tilt` is set."""
        return bool(self.settings.tilt)

    def apply(self, points: np.ndarray, sampler: ShardSampler) -> np.ndarray:
        """Rotate the positions and the normals."""
        angles = self.settings.tilt * sampler.sample_normal(1, 3).clip(-TILT_CLIP, TILT_CLIP)
        matrices = create_rotation_matrices(angles[:, 2], "z")
        matrices @= create_rotation_matrices(angles[:, 1], "y")
        matrices @= create_rotation_matrices(angles[:, 0], "x")
        return transform_points(points, matrices, self.card.vector_starts)


class UniformScale(GeometricAugmentation):
    """Scales each cloud by one factor."""

    def is_enabled(self) -> bool:
        """Return whether `uniform_scale` is set."""
        return self.settings.uniform_scale != 1

    def apply(self, points: np.ndarray, sampler: ShardSampler) -> np.ndarray:
        """Multiply the positions."""
        points[..., :3] *= sampler.sample_uniform(1 / self.settings.uniform_scale, self.settings.uniform_scale, 1, 1)
        return points


class Shift(GeometricAugmentation):
    """Translates each cloud."""

    def is_enabled(self) -> bool:
        """Return whether `shift` is set."""
        return bool(self.settings.shift)

    def apply(self, points: np.ndarray, sampler: ShardSampler) -> np.ndarray:
        """Add one offset to all positions of a cloud."""
        points[..., :3] += sampler.sample_uniform(-self.settings.shift, self.settings.shift, 1, 3)
        return points


class Jitter(GeometricAugmentation):
    """Adds clipped Gaussian noise."""

    def is_enabled(self) -> bool:
        """Return whether `jitter` is set."""
        return bool(self.settings.jitter)

    def apply(self, points: np.ndarray, sampler: ShardSampler) -> np.ndarray:
        """Add independent noise to each coordinate."""
        noise = sampler.sample_normal(1, points.shape[1], 3, dtype=np.float32)
        points[..., :3] += self.settings.jitter * noise.clip(-JITTER_CLIP, JITTER_CLIP)
        return points


class PointShuffle(Augmentation):
    """Permutes each cloud's points."""

    def is_enabled(self) -> bool:
        """Return whether `shuffle_points` is set."""
        return self.settings.shuffle_points

    def apply_to_batch(
        self, points: np.ndarray, labels: np.ndarray, sampler: ShardSampler
    ) -> tuple[np.ndarray, np.ndarray]:
        """Apply one permutation per cloud to its points and, if they are per point, to its labels."""
        order = sampler.sample_uniform(0, 1, points.shape[1]).argsort(1)
        if labels.ndim == 2:
            labels = np.take_along_axis(labels, order, 1)
        return np.take_along_axis(points, order[..., None], 1), labels


class PointDropout(Augmentation):
    """Drops a random fraction of each cloud's points, so that the network learns from varying densities."""

    def is_enabled(self) -> bool:
        """Return whether `point_dropout` is set."""
        return bool(self.settings.point_dropout)

    def apply_to_batch(
        self, points: np.ndarray, labels: np.ndarray, sampler: ShardSampler
    ) -> tuple[np.ndarray, np.ndarray]:
        """Replace the dropped points by unlabeled copies of the first point, as the reference does."""
        fractions = sampler.sample_uniform(0, self.settings.point_dropout, 1)
        is_dropped = sampler.sample_uniform(0, 1, points.shape[1]) < fractions
        if labels.ndim == 2:
            labels[is_dropped] = IGNORED
        return np.where(is_dropped[..., None], points[:, :1], points), labels


# In the order of application. The enabled ones share one random stream, so reordering would change stored runs.
AUGMENTATIONS: tuple[type[Augmentation], ...] = (
    SinusoidalWarp,
    LinearTransform,
    Tilt,
    UniformScale,
    Shift,
    Jitter,
    PointShuffle,
    PointDropout,
)


def create_augmentations(settings: AugmentationSettings, card: ModelCard) -> list[Augmentation]:
    """Return the augmentations that `settings` enable, in order."""
    augmentations = [augmentation_class(settings, card) for augmentation_class in AUGMENTATIONS]
    return [augmentation for augmentation in augmentations if augmentation.is_enabled()]
