from types import SimpleNamespace

import numpy as np
import tensorflow as tf
from scipy.spatial.distance import cdist

from pointnet_tf.card import ModelCard
from pointnet_tf.training.pipeline import TrainingBatches, distribute_batches
from tests.training.helpers import IndexedExamples


def test_an_epoch_has_each_example_once_and_a_batch_depends_only_on_its_step():
    def create_batches():
        return TrainingBatches(IndexedExamples(8), batch_size=4, seed=3, get_point_count=lambda epoch: 5)

    batches = create_batches()
    loaded = [batches.load_shard(step, slice(None)) for step in range(4)]
    labels = np.concatenate([batch[1] for batch in loaded]).reshape(2, 8)
    assert np.sort(labels).tolist() == [list(range(8))] * 2
    assert labels[0].tolist() != labels[1].tolist()
    np.testing.assert_array_equal(create_batches().load_shard(3, slice(2, 4))[0], loaded[3][0][2:])


def test_weighted_sampling_gives_each_example_its_expected_count():
    weights = np.array([6, 3, 1.5, 0.5, 0.5, 0.5])
    batches = TrainingBatches(IndexedExamples(6), 2, 0, lambda epoch: 1, sampling_weights=weights)
    counts = np.array([np.bincount(batches.sample_order(epoch), minlength=6) for epoch in range(400)])
    expected_counts = weights / 2
    assert (np.abs(counts - expected_counts) < 1).all()
    np.testing.assert_allclose(counts.mean(0), expected_counts, atol=0.08)


def test_only_reduced_point_batches_are_subsampled_with_their_labels():
    clouds = np.random.default_rng(2).normal(size=(2, 40, 4)).astype(np.float32)
    point_counts = (20, 40, 5)

    def load_shard(step, shard):
        labels = np.tile(np.arange(point_counts[step], dtype=np.int32), (2, 1))
        return clouds[shard, : point_counts[step]], labels[shard], np.zeros(2, np.int32)[shard]

    card = ModelCard("parts", ("a",), channels=("x", "y", "z", "intensity"), num_point=40)
    batches = SimpleNamespace(batch_size=2, load_shard=load_shard)
    reduced, full, tiny = distribute_batches(tf.distribute.get_strategy(), batches, range(3), card, coarse_points=6)
    for cloud, points, labels in zip(clouds, *reduced[:2], strict=True):
        expected_indices = [0]
        while len(expected_indices) < 6:
            expected_indices.append(cdist(cloud[:20, :3], cloud[expected_indices, :3]).min(1).argmax())
        np.testing.assert_array_equal(labels, expected_indices)
        np.testing.assert_array_equal(points, cloud[expected_indices])
    np.testing.assert_array_equal(full[0], clouds)
    np.testing.assert_array_equal(tiny[0], clouds[:, :5])
