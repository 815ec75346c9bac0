"""Region centers, and the transfer of features between centers and points."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf
from keras import KerasTensor

import tf_util
from cacnn_tf.base import register
from tf_util.base import Layer
from tf_util.tensors import get_shape

type RegionTensors = Mapping[str, tf.Tensor]


@register
class Regions(Layer):
    """The sampling and searches that several layers share: points [B, N, F] -> a dict of tensors.

    `centres` [B, R] are the indices of the region centers; `neighbours` [B, R, k] are the indices of each center's
    nearest points, nearest first; `sources` and `weights` [B, N, 3] interpolate from the centers to the points.

    Args:
        centres: R, the number of centers.
        k: Neighbors per center.
        farthest: Select the centers by farthest point sampling. Otherwise their indices are evenly spaced, which
            has no cost and is a random sample if the points are shuffled.
    """

    def __init__(self, centres: int = 384, k: int = 64, farthest: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.centres = centres
        self.k = k
        self.farthest = farthest

    def call(self, points: tf.Tensor) -> RegionTensors:
        """Return the centers, their neighbors and the interpolation weights."""
        xyz = tf.stop_gradient(points[..., :3])
        if self.farthest:
            center_indices = tf_util.farthest_point_sample(xyz, self.centres)
        else:
            batch_size, point_count, _ = get_shape(xyz)
            spaced_indices = tf.range(self.centres) * point_count // self.centres
            center_indices = tf.tile(spaced_indices[None], [batch_size, 1])
        center_xyz = tf_util.gather_points(xyz, center_indices)
        sources, weights = tf_util.interpolation_weights(xyz, center_xyz)
        neighbor_indices = tf_util.nearest_neighbours(center_xyz, xyz, self.k)
        return {"centres": center_indices, "neighbours": neighbor_indices, "sources": sources, "weights": weights}

    def compute_output_spec(self, points: KerasTensor) -> dict[str, KerasTensor]:
        """Return the shape and dtype of each output."""
        batch_size, point_count, _ = points.shape
        return {
            "centres": KerasTensor((batch_size, self.centres), "int32"),
            "neighbours": KerasTensor((batch_size, self.centres, self.k), "int32"),
            "sources": KerasTensor((batch_size, point_count, 3), "int32"),
            "weights": KerasTensor((batch_size, point_count, 3), "float32"),
        }


@register
class GatherCentres(tf_util.GatherPoints):
    """Gathers the centers' features: features [B, N, C] and the `centres` [B, R] of `Regions` -> [B, R, C]."""


@register
class FeatureInterpolation(Layer):
    """Equations (11) and (12): interpolates features [B, R, C] from each target's three nearest sources."""

    def call(
        self,
        features: tf.Tensor,
        sources: tf.Tensor | None = None,
        targets: tf.Tensor | None = None,
        regions: RegionTensors | None = None,
    ) -> tf.Tensor:
        """Return the features at the targets, [B, N, C].

        Args:
            features: The sources' features, [B, R, C].
            sources: The sources' positions, [B, R, 3].
            targets: The targets' positions, [B, N, 3].
            regions: The output of `Regions`, in place of `sources` and `targets`.
        """
        if regions is not None:
            return tf_util.interpolate(features, regions["sources"], regions["weights"])
        if sources is None or targets is None:
            raise ValueError("FeatureInterpolation requires either regions, or both sources and targets")
        return tf_util.interpolate(features, *tf_util.interpolation_weights(targets[..., :3], sources[..., :3]))
