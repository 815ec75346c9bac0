"""Scenes, which the network receives one full-height block at a time."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from pointnet_tf.card import ROOM_XYZ, XYZ, Axis, ModelCard
from pointnet_tf.config.groups import METERS_PER_UNIT, PreprocessingSettings
from pointnet_tf.console import logger
from pointnet_tf.errors import UserError
from pointnet_tf.io.cloud import Cloud
from pointnet_tf.preprocessing import units
from pointnet_tf.preprocessing.base import Arrays, Preprocessor, Segment, create_no_shape_error, pad_rows
from pointnet_tf.preprocessing.channels import scale_values
from pointnet_tf.preprocessing.geometry import convert_up_axis
from pointnet_tf.preprocessing.outliers import compute_bounds, compute_scene_bounds
from pointnet_tf.preprocessing.partition import Blocks, partition_into_blocks

MIN_BLOCK_POINTS = 100  # The reference does not train on a block with fewer.
MAX_SPARSE_BLOCK_COUNT = 64  # See `_merge_sparse_blocks`.
MAX_SPARSE_BLOCK_POINTS = 9
MAX_OUTLIER_HEIGHT = 100  # In block sizes above the scene.


class BlockPreprocessor(Preprocessor):
    """Partitions a scene into blocks.

    A point's channels are x and y from the block's center, z from the scene's floor, its fields, and its position in
    the scene from 0 to 1. They are computed per block, on demand, so the prepared arrays are as small as the file's:

        xyz: float64 [n, 3], z-up and in the model's unit. Outliers are moved to the scene's sides and floor.
        bounds: The lowest and highest corner without outliers, [2, 3].
        field0, field1, ...: The stored fields [n], and `scalings` [fields, 4] for `scale_values`.
        block_rows, block_offsets: The `Blocks`. Training blocks overlap.
        example_blocks: The indices of the blocks that are examples.
        is_outlier: bool [n], if there are any.
    """

    default_up_axis = "z"
    derived_channels = ROOM_XYZ

    @property
    def block_size(self) -> float:
        """The side length of a block."""
        assert self.card.block_size
        return self.card.block_size

    @classmethod
    def get_network_up_axis(cls, card: ModelCard) -> Axis:
        """Return z."""
        return "z"

    @classmethod
    def fit_geometry(
        cls, card: ModelCard, extents: np.ndarray, point_counts: Sequence[int], settings: PreprocessingSettings
    ) -> ModelCard:
        """Record the scenes' scale, and choose the block size at which a typical block has `num_point` points."""
        block_size = settings.block_size or card.block_size
        if not len(extents):
            return card.replace(block_size=block_size)
        if not block_size:
            target_count = max(card.num_point, 4 * MIN_BLOCK_POINTS)
            block_areas = extents[:, 0] * extents[:, 1] * np.minimum(target_count / np.array(point_counts), 1)
            block_size = float(f"{np.median(np.sqrt(block_areas)):.2g}") or 1.0
        scale_ranges = units.compute_scale_ranges(extents, point_counts)
        return card.replace(block_size=block_size, input_ranges=card.input_ranges | scale_ranges)

    def prepare(self, cloud: Cloud, is_training: bool = False) -> Arrays:
        """Partition `cloud`. See the class for the arrays."""
        cloud, point_indices = self._select_valid_points(cloud)
        factors = units.get_unit_factors(cloud, self.card, self.settings.units)
        factors = np.abs(convert_up_axis(factors[None], self.get_file_up_axis(cloud), "z")[0])
        cloud = self._reorient_cloud(cloud, "z")
        if self.conventions.is_benchmark:
            bounds = compute_bounds(cloud.xyz)
            is_outlier = None
        else:
            bounds, is_outlier = compute_scene_bounds(cloud.xyz)
            factors = self._validate_unit_factors(cloud, bounds, factors)

        xyz = cloud.xyz if (factors == 1).all() else cloud.xyz * factors
        bounds = bounds * factors
        arrays = {"point_indices": point_indices, "bounds": bounds}
        if is_outlier is not None:
            xyz = xyz.clip(bounds[0], bounds[1] + [0, 0, MAX_OUTLIER_HEIGHT * self.block_size])
            arrays["is_outlier"] = is_outlier

        channels = self._create_channels(cloud)
        arrays |= {f"field{index}": channel.values for index, channel in enumerate(channels)}
        arrays["scalings"] = np.array([channel.scaling for channel in channels]).reshape(-1, 4)

        stride = (self.settings.stride or self.block_size / 2) if is_training else None
        blocks = partition_into_blocks(cloud.source, xyz, bounds, self.block_size, stride)
        arrays["example_blocks"] = blocks.find_blocks(MIN_BLOCK_POINTS if is_training else 1)
        return arrays | {"xyz": xyz, "block_rows": blocks.rows, "block_offsets": blocks.offsets}

    def _validate_unit_factors(self, cloud: Cloud, bounds: np.ndarray, factors: np.ndarray) -> np.ndarray:
        """Return the factors [3] to apply, or raise `UserError` if the scene's scale is unlike the training data's."""
        extent = bounds[1] - bounds[0]
        if len(cloud) > 1 and not extent.any():
            raise create_no_shape_error(cloud)
        explicit_units = self.settings.units
        if explicit_units and METERS_PER_UNIT[explicit_units] == (self.card.meters_per_unit or 1.0):
            return factors  # The user has confirmed the scale.
        if not explicit_units and not cloud.meters_per_unit:
            units.check_not_geographic(cloud, bounds)
        if not explicit_units and not self.card.meters_per_unit and (factors != 1).any():
            is_converted = units.is_conversion_plausible(self.card, extent, factors, len(cloud))
            action = "converting it to meters" if is_converted else "assuming that it is the training data's"
            logger.info(f"{cloud.source} states its unit, but the training data did not: {action}; see --units")
            factors = factors if is_converted else np.ones(3)
        is_stated = self.card.meters_per_unit and (explicit_units or cloud.meters_per_unit)
        if not is_stated:
            units.check_scene_scale(cloud, extent * factors, self.card, explicit_units)
        return factors

    def describe_examples(self) -> str:
        """Return the blocks' size."""
        return f"blocks of side {self.block_size:g}"

    def count_examples(self, arrays: Arrays) -> int:
        """Return the number of blocks. Training excludes those with fewer than `MIN_BLOCK_POINTS` points."""
        return len(arrays["example_blocks"])

    def find_examples(self, arrays: Arrays, is_labeled: np.ndarray) -> list[int]:
        """Return the indices of the examples whose block has a row for which `is_labeled` [n] is true."""
        if is_labeled.all():
            return super().find_examples(arrays, is_labeled)
        is_block_labeled = np.logical_or.reduceat(is_labeled[arrays["block_rows"]], arrays["block_offsets"][:-1])
        return np.flatnonzero(is_block_labeled[arrays["example_blocks"]]).tolist()

    def sample_training_example(
        self, arrays: Arrays, example_index: int, point_count: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Sample one block as the reference does."""
        block_rows = _get_blocks(arrays)[arrays["example_blocks"][example_index]]
        # Shuffled, because files are often sorted by label and farthest point sampling starts at the first point.
        rows = rng.permutation(_sample_block(block_rows, point_count, rng))
        return self._compute_block_points(arrays, rows), rows

    def sample_validation_example(
        self, arrays: Arrays, example_index: int, point_count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Sample one block without replacement."""
        block_rows = _get_blocks(arrays)[arrays["example_blocks"][example_index]]
        padded_rows, marked_rows = pad_rows(np.random.default_rng(0).permutation(block_rows), point_count)
        return self._compute_block_points(arrays, padded_rows), marked_rows

    def list_segments(self, arrays: Arrays) -> list[Segment]:
        """Return each block, and for a block's outliers a second segment, so that they affect no other point."""
        blocks = _get_blocks(arrays)
        segments = []
        for block_index in range(len(blocks)):
            rows = blocks[block_index]
            if "is_outlier" in arrays and (is_outlier := arrays["is_outlier"][rows]).any():
                outlier_rows = rows[is_outlier]
                rows = rows[~is_outlier]
                segments.append(self._create_segment(arrays, np.concatenate([outlier_rows, rows]), outlier_rows))
            if len(rows):
                segments.append(self._create_segment(arrays, rows, rows))
        return _merge_sparse_blocks(segments) if self.card.requires_fixed_point_count else segments

    def list_sampled_segments(self, source: str, arrays: Arrays, seed: int) -> tuple[list[Segment], np.ndarray]:
        """Return the segments of the reference's evaluation, and the prepared row [m] behind each of their m outputs.

        It samples `num_point` points, with repeats, from each block that has `MIN_BLOCK_POINTS` points.
        """
        blocks = partition_into_blocks(source, arrays["xyz"], arrays["bounds"], self.block_size, self.block_size)
        rng = np.random.default_rng(seed)
        point_count = self.card.num_point
        samples = [_sample_block(blocks[index], point_count, rng) for index in blocks.find_blocks(MIN_BLOCK_POINTS)]
        if not samples:
            raise UserError(f"{source} has only sparse blocks, which --protocol sampled excludes; use all_points")
        output_rows = np.arange(len(samples) * point_count).reshape(len(samples), point_count)
        segments = list(map(partial(self._create_segment, arrays), samples, output_rows, strict=True))
        return segments, np.concatenate(samples)

    def _create_segment(self, arrays: Arrays, input_rows: np.ndarray, output_rows: np.ndarray) -> Segment:
        return Segment(partial(self._compute_block_points, arrays, input_rows), len(input_rows), output_rows)

    def _compute_block_points(self, arrays: Arrays, rows: np.ndarray) -> np.ndarray:
        """Return the network's input, float32 [n, K], for `rows` [n] of one block."""
        low, high = arrays["bounds"]
        positions = arrays["xyz"][rows] - low
        half_size = self.block_size / 2
        block_center = [positions[:, 0].min() + half_size, positions[:, 1].min() + half_size, 0]
        scene_positions = np.minimum(positions / np.where(high > low, high - low, 1), 1)
        columns = dict(zip(XYZ, (positions - block_center).T, strict=True))
        columns |= dict(zip(ROOM_XYZ, scene_positions.T, strict=True))
        for index, name in enumerate(self.field_names):
            columns[name] = scale_values(arrays[f"field{index}"][rows], arrays["scalings"][index])
        return np.stack([columns[name] for name in self.card.channels], 1, dtype=np.float32)


def _get_blocks(arrays: Arrays) -> Blocks:
    return Blocks(arrays["block_rows"], arrays["block_offsets"])


def _sample_block(rows: np.ndarray, point_count: int, rng: np.random.Generator) -> np.ndarray:
    """The reference's sampling: with replacement from a larger block; all of a smaller one, then random repeats."""
    if len(rows) > point_count:
        return rng.choice(rows, point_count)
    return np.concatenate([rows, rng.choice(rows, point_count - len(rows))])


def _merge_sparse_blocks(segments: Sequence[Segment]) -> list[Segment]:
    """Join consecutive blocks of a few points, if there are many, into segments of `MIN_BLOCK_POINTS` points.

    A network with a fixed point count takes as long for one point as for a full block.
    """
    # A segment with context points, which have no rows, cannot be joined with another.
    is_sparse = [segment.point_count <= min(len(segment.rows), MAX_SPARSE_BLOCK_POINTS) for segment in segments]
    if sum(is_sparse) <= MAX_SPARSE_BLOCK_COUNT:
        return list(segments)
    merged = []
    groups: list[list[Segment]] = [[]]
    group_point_count = 0
    for segment, segment_is_sparse in zip(segments, is_sparse, strict=True):
        if not segment_is_sparse:
            merged.append(segment)
            continue
        if group_point_count >= MIN_BLOCK_POINTS:
            groups.append([])
            group_point_count = 0
        groups[-1].append(segment)
        group_point_count += segment.point_count
    for group in groups:
        rows = np.concatenate([segment.rows for segment in group])
        merged.append(Segment(partial(_concatenate_points, group), len(rows), rows))
    return merged


def _concatenate_points(segments: Sequence[Segment]) -> np.ndarray:
    return np.concatenate([segment.load_points() for segment in segments])
