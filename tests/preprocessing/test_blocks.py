"""Blocks, against a literal version of the reference's scan over every block."""

import numpy as np
import pytest

from pointnet_tf import UserError
from pointnet_tf.benchmark_metadata import BENCHMARK_CARDS
from pointnet_tf.card import COLORS
from pointnet_tf.io.cloud import Cloud
from pointnet_tf.preprocessing import partition
from pointnet_tf.preprocessing.base import REPEATED
from pointnet_tf.preprocessing.outliers import compute_bounds
from pointnet_tf.tasks.registry import create_preprocessor

CARD = BENCHMARK_CARDS["scenes"]
ROOM_XYZ = np.round(np.random.default_rng(0).uniform(0, (3.4, 2, 3), (4000, 3)), 1)
ROOM_COLORS = np.random.default_rng(1).integers(0, 256, (4000, 3))


def create_room(xyz=ROOM_XYZ):
    return Cloud("room", xyz, dict(zip(COLORS, np.resize(ROOM_COLORS, xyz.shape).T, strict=True)))


def list_blocks(block_size, stride):
    blocks = partition.partition_into_blocks("room", ROOM_XYZ, compute_bounds(ROOM_XYZ), block_size, stride)
    return [blocks[index].tolist() for index in range(len(blocks))]


@pytest.mark.parametrize(("block_size", "stride"), [(1, 1), (1, 0.5), (1.5, 0.4), (0.3, 0.1), (5, 2.5)])
def test_blocks_match_the_reference_including_borders(monkeypatch, block_size, stride):
    monkeypatch.setattr(partition, "_CHUNK_SIZE", 1500)
    x, y, _ = ROOM_XYZ.T
    x_count, y_count = (max(int(np.ceil((values.max() - block_size) / stride)) + 1, 1) for values in (x, y))
    expected = []
    for x_start in np.arange(x_count) * stride:
        for y_start in np.arange(y_count) * stride:
            is_inside = (x >= x_start) & (x <= x_start + block_size) & (y >= y_start) & (y <= y_start + block_size)
            expected.append(np.flatnonzero(is_inside).tolist())
    assert list_blocks(block_size, stride) == [rows for rows in expected if rows]


def test_without_a_stride_each_point_is_in_one_block():
    blocks = list_blocks(1, None)
    assert sorted(row for rows in blocks for row in rows) == list(range(4000))
    assert max(np.ptp(ROOM_XYZ[rows, :2], axis=0).max() for rows in blocks) <= 1


@pytest.mark.parametrize("offset", [(0, 0, 0), (6e5, 5e6, 90)])
def test_the_nine_channels_match_the_reference(offset):
    preprocessor = create_preprocessor(CARD)
    segment = preprocessor.list_segments(preprocessor.prepare(create_room(ROOM_XYZ + offset)))[3]
    block = ROOM_XYZ[segment.rows]
    centered = block[:, :2] - block[:, :2].min(0) - 0.5
    expected = np.hstack([centered, block[:, 2:], ROOM_COLORS[segment.rows] / 255, block / ROOM_XYZ.max(0)])
    np.testing.assert_allclose(segment.load_points(), expected, atol=1e-6)


def test_training_samples_a_large_block_with_replacement_and_a_small_one_completely():
    preprocessor = create_preprocessor(CARD.replace(block_size=5))
    arrays = preprocessor.prepare(create_room(), is_training=True)
    rng = np.random.default_rng(0)
    assert set(preprocessor.sample_training_example(arrays, 0, 5000, rng)[1]) == set(range(4000))
    distinct_count = len(set(preprocessor.sample_training_example(arrays, 0, 3999, rng)[1]))
    assert distinct_count / 4000 == pytest.approx(1 - 1 / np.e, abs=0.02)


def test_validation_includes_sparse_blocks_and_counts_no_point_twice():
    preprocessor = create_preprocessor(CARD)
    room = create_room(ROOM_XYZ[:300])
    assert preprocessor.count_examples(preprocessor.prepare(room, is_training=True)) == 0
    arrays = preprocessor.prepare(room)
    examples = [preprocessor.sample_validation_example(arrays, index, 256) for index in range(8)]
    rows = np.concatenate([example_rows for _, example_rows in examples])
    assert preprocessor.count_examples(arrays) == 8
    assert sorted(rows[rows != REPEATED]) == list(range(300))


def test_a_fixed_point_count_network_gets_scattered_points_in_few_segments():
    preprocessor = create_preprocessor(CARD.replace(requires_fixed_point_count=True))
    xyz = np.random.default_rng(0).uniform(0, (200, 200, 3), (3000, 3))
    segments = preprocessor.list_segments(preprocessor.prepare(create_room(xyz)))
    assert len(segments) <= 30
    assert sorted(np.concatenate([segment.rows for segment in segments])) == list(range(3000))
    assert [len(segment.load_points()) for segment in segments] == [len(segment.rows) for segment in segments]


def test_a_scene_of_too_many_blocks_is_rejected():
    with pytest.raises(UserError, match="exceeds 40000 blocks"):
        create_preprocessor(CARD).prepare(create_room(ROOM_XYZ * (1e5, 1, 1)))
