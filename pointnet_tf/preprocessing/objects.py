"""Whole objects, centered on their mean and scaled into the unit sphere."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from pointnet_tf.card import ROOM_XYZ, Axis, ModelCard
from pointnet_tf.config.groups import PreprocessingSettings
from pointnet_tf.errors import UserError
from pointnet_tf.io.cloud import Cloud
from pointnet_tf.io.surface import sample_surface
from pointnet_tf.preprocessing.base import Arrays, Preprocessor, Segment, create_no_shape_error, pad_rows
from pointnet_tf.preprocessing.channels import scale_values
from pointnet_tf.preprocessing.geometry import (
    compute_bounding_sphere,
    compute_norms,
    compute_stratified_order,
    sample_indices,
)
from pointnet_tf.preprocessing.outliers import find_object_outliers
from pointnet_tf.preprocessing.units import get_unit_factors

MIN_MESH_POINT_COUNT = 2048  # Sampled once from a mesh's surface. Each epoch samples its own points from these.
MAX_SAMPLE_SIZE = 1 << 18  # For a classifier whose card has no `sample_size`.
MAX_OUTLIER_RADIUS = 2  # A segmenter labels outliers too, so they are moved to this distance.
MIN_RELATIVE_RADIUS = 1e-13  # Of the coordinates' magnitude. A smaller radius is rounding error.


class ObjectPreprocessor(Preprocessor):
    """Normalizes a whole object.

    Besides `point_indices`, the prepared arrays are `points` [n, K] and, if there are any outliers, `is_outlier` [n].
    A classifier's rows exclude the outliers, and for a mesh they are samples of its surface.
    """

    default_up_axis = "y"

    @classmethod
    def get_network_up_axis(cls, card: ModelCard) -> Axis:
        """Return the training data's vertical axis."""
        return card.up_axis

    @classmethod
    def fit_geometry(
        cls, card: ModelCard, extents: np.ndarray, point_counts: Sequence[int], settings: PreprocessingSettings
    ) -> ModelCard:
        """Set the sample size: a max over more points than in training would shift the global feature."""
        if settings.block_size or settings.stride:
            raise UserError(f"--block_size and --stride are for scenes, and this data is for {card.task}")
        if set(ROOM_XYZ) & set(card.channels):
            raise UserError(f"the channels {','.join(ROOM_XYZ)} are for scenes, and this data is for {card.task}")
        return card.replace(block_size=None, sample_size=card.num_point)

    def select_points(self, cloud: Cloud) -> tuple[Cloud, np.ndarray, np.ndarray | None]:
        """Return the cloud of the prepared rows in the file's coordinates, their indices, and which are outliers."""
        if self.conventions.is_preprocessed:
            return cloud, np.arange(len(cloud), dtype=np.uint32), None
        if cloud.faces is not None and not self.has_point_labels:
            cloud = sample_surface(cloud, max(MIN_MESH_POINT_COUNT, self.card.num_point))
        cloud, point_indices = self._select_valid_points(cloud)
        is_outlier = None if self.conventions.is_benchmark else find_object_outliers(cloud.xyz)
        if is_outlier is None or self.has_point_labels:
            return cloud, point_indices, is_outlier
        return cloud.select(~is_outlier), point_indices[~is_outlier], None

    def prepare(self, cloud: Cloud, is_training: bool = False) -> Arrays:
        """Normalize `cloud`. See the class for the arrays."""
        cloud, point_indices, is_outlier = self.select_points(cloud)
        factors = get_unit_factors(cloud, self.card, self.settings.units)
        if np.ptp(factors):  # A common factor does not change the normalized coordinates.
            cloud = cloud.replace(xyz=cloud.xyz * factors)
        cloud = self._reorient_cloud(cloud, self.get_network_up_axis(self.card))

        points = np.empty((len(cloud), len(self.card.channels)), np.float32)
        points[:, :3] = cloud.xyz if self.conventions.is_preprocessed else _normalize_coordinates(cloud, is_outlier)
        for index, channel in enumerate(self._create_channels(cloud), 3):
            points[:, index] = scale_values(channel.values, channel.scaling)
        arrays = {"points": points, "point_indices": point_indices}
        return arrays if is_outlier is None else arrays | {"is_outlier": is_outlier}

    def count_examples(self, arrays: Arrays) -> int:
        """Return 1: the object."""
        return 1

    def sample_training_example(
        self, arrays: Arrays, example_index: int, point_count: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Sample without replacement, repeating the points of a smaller cloud."""
        row_count = len(arrays["points"])
        if not self.conventions.use_first_points or row_count < point_count:
            rows = sample_indices(row_count, point_count, rng)
        elif point_count < self.card.num_point:  # Reduced-point epochs sample from the points of the later epochs.
            rows = sample_indices(min(row_count, self.card.num_point), point_count, rng)
        else:
            return arrays["points"][:point_count], np.arange(point_count)
        return arrays["points"][rows], rows

    def sample_validation_example(
        self, arrays: Arrays, example_index: int, point_count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the points that a classifier of this `point_count` receives at inference."""
        padded_rows, marked_rows = pad_rows(self._order_rows(arrays["points"]), point_count)
        return arrays["points"][padded_rows], marked_rows

    def list_segments(self, arrays: Arrays) -> list[Segment]:
        """Return the object, and for a segmenter's outliers a second segment, so that they affect no other point."""
        points = arrays["points"]
        if not self.has_point_labels:
            sample = self._sample_for_classifier(points)
            return [Segment(lambda: sample, len(sample), np.zeros(1, int))]
        if "is_outlier" not in arrays:
            return [Segment(lambda: points, len(points), np.arange(len(points)))]
        inlier_rows = np.flatnonzero(~arrays["is_outlier"])
        outlier_rows = np.flatnonzero(arrays["is_outlier"])
        all_rows = np.concatenate([outlier_rows, inlier_rows])
        return [
            Segment(partial(points.take, inlier_rows, 0), len(inlier_rows), inlier_rows),
            Segment(partial(points.take, all_rows, 0), len(all_rows), outlier_rows),
        ]

    def _order_rows(self, points: np.ndarray) -> np.ndarray:
        return np.arange(len(points)) if self.conventions.use_first_points else compute_stratified_order(points)

    def _sample_for_classifier(self, points: np.ndarray) -> np.ndarray:
        if self.conventions.is_benchmark or self.card.requires_fixed_point_count:
            sample_size = self.card.num_point
        else:
            sample_size = self.card.sample_size or MAX_SAMPLE_SIZE
        if self.card.requires_fixed_point_count:
            return points[np.resize(self._order_rows(points), sample_size)]
        return points if len(points) <= sample_size else points[self._order_rows(points)[:sample_size]]


class StoredBlockPreprocessor(ObjectPreprocessor):
    """Passes on the scene blocks of the reference's HDF5 files, which store every channel of a fixed sample."""

    @classmethod
    def get_network_up_axis(cls, card: ModelCard) -> Axis:
        """Return z, as for every scene."""
        return "z"


def _normalize_coordinates(cloud: Cloud, is_outlier: np.ndarray | None) -> np.ndarray:
    center, radius = compute_bounding_sphere(cloud.xyz if is_outlier is None else cloud.xyz[~is_outlier])
    if radius <= MIN_RELATIVE_RADIUS * np.abs(center).max():
        raise create_no_shape_error(cloud)
    normalized = (cloud.xyz - center) / radius
    if is_outlier is not None:
        excess = compute_norms(normalized[is_outlier]) / MAX_OUTLIER_RADIUS
        normalized[is_outlier] /= np.maximum(excess, 1)[:, None]
    return normalized
