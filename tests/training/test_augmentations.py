import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from pointnet_tf.card import IGNORED, ModelCard
from pointnet_tf.config.groups import AugmentationSettings
from pointnet_tf.training.augmentations import ShardSampler, create_augmentations

CARD = ModelCard("classification", ("a",), channels=("x", "y", "z", "nx", "ny", "nz", "red"))


def augment_batch(points, card=CARD, shard=slice(None), **settings):
    sampler = ShardSampler(np.random.default_rng(0), len(points), shard)
    points = points[shard].copy()
    for augmentation in create_augmentations(AugmentationSettings(**settings), card):
        points = augmentation.apply(points, sampler)
    return points


def test_rotation_and_jitter_match_the_reference():
    points = np.tile(np.float32([1, 2, 0, 1, 0, 0, 0.5]), (64, 500, 1))
    augmented = augment_batch(points, rotate=True, jitter=0.01)
    noise = augmented[..., :3] - augmented[..., 3:6] - [0, 2, 0]  # The normal rotates with the point, without noise.
    assert noise.std() == pytest.approx(0.01, rel=0.02)
    assert np.abs(noise).max() <= 0.05001
    assert (augmented[..., 6] == 0.5).all()

    angles = np.random.default_rng(0).uniform(0, 2 * np.pi, 64)
    expected_normals = np.stack([np.cos(angles), np.zeros(64), np.sin(angles)], 1)
    np.testing.assert_allclose(augmented[:, 0, 3:6], expected_normals, atol=1e-6)


@pytest.mark.parametrize(("changes", "up_index"), [({}, 1), ({"up_axis": "z"}, 2), ({"block_size": 1}, 2)])
def test_mirroring_flips_the_horizontal_axes_of_positions_and_normals(changes, up_index):
    point = np.float32([1, 2, 3, 0.48, 0.6, 0.64, 0.5])
    signs = augment_batch(np.tile(point, (64, 1, 1)), CARD.replace(**changes), mirror=True)[:, 0] / point
    np.testing.assert_allclose(signs[:, 3:6], signs[:, :3], atol=1e-6)
    assert (signs[:, [up_index, 6]] == 1).all()
    assert set(map(tuple, np.delete(signs[:, :3], up_index, 1))) == {(1, 1), (1, -1), (-1, 1), (-1, -1)}


def test_warping_keeps_normals_perpendicular_to_the_surface():
    rng = np.random.default_rng(1)
    positions = rng.uniform(-1, 1, (2000, 1, 3))
    frames = np.linalg.qr(rng.normal(size=(2000, 3, 3)))[0]
    triangles = positions + 1e-3 * frames * [[0], [1], [1]]  # A frame's first row is its triangle's normal.
    points = np.dstack([triangles, np.repeat(frames[:, :1], 3, 1), np.ones((2000, 3))]).astype(np.float32)
    augmented = augment_batch(points, warp=0.03)
    edges = augmented[:, 1:, :3] - augmented[:, :1, :3]
    normals = np.cross(edges[:, 0], edges[:, 1]) * np.linalg.det(frames)[:, None]
    np.testing.assert_allclose(augmented[:, 0, 3:6], normals / np.linalg.norm(normals, axis=1)[:, None], atol=3e-3)
    # Each of the four waves adds half its squared amplitude to the variance.
    assert (augmented - points)[..., :3].std() == pytest.approx(0.03 * 2**0.5, rel=0.05)
    assert (augmented[..., 6] == 1).all()


def test_a_shard_equals_its_slice_of_the_whole_batch():
    points = np.random.default_rng(1).normal(size=(6, 10, 7)).astype(np.float32)
    settings = {"rotate": True, "jitter": 0.01, "scale": 1.2, "shift": 0.1, "mirror": True, "warp": 0.02}
    np.testing.assert_array_equal(
        augment_batch(points, shard=slice(2, 4), **settings), augment_batch(points, **settings)[2:4]
    )


def test_tilt_is_a_small_rotation_of_positions_and_normals():
    axes = np.tile(np.float32(np.hstack([np.eye(3), np.eye(3), np.ones((3, 1))])), (4000, 1, 1))
    augmented = augment_batch(axes, tilt=0.06)
    np.testing.assert_allclose(augmented[..., 3:6], augmented[..., :3], atol=1e-6)
    angles = Rotation.from_matrix(augmented[..., :3]).as_euler("xyz")
    np.testing.assert_allclose(angles.std(0), 0.06, rtol=0.05)
    assert np.abs(angles).max() == pytest.approx(0.18, abs=1e-5)


def test_uniform_scale_has_one_factor_per_cloud():
    augmented = augment_batch(np.ones((500, 2, 7), "float32"), uniform_scale=1.25)
    factors = augmented[:, 0, 0]
    assert (augmented[..., :3] == factors[:, None, None]).all()
    assert (augmented[..., 3:] == 1).all()
    assert (factors.min(), factors.max()) == pytest.approx((0.8, 1.25), abs=0.01)


def augment_indexed_points(**settings):
    """Return the index that each point has after augmentation, [B, N], and its label, which was that index too."""
    labels = np.tile(np.arange(400), (200, 1))
    points = np.repeat(labels[..., None], 7, 2).astype("float32")
    [augmentation] = create_augmentations(AugmentationSettings(**settings), CARD)
    sampler = ShardSampler(np.random.default_rng(0), len(points), slice(None))
    points, labels = augmentation.apply_to_batch(points, labels, sampler)
    return points[..., 6], labels


def test_shuffling_permutes_points_and_labels_together():
    indices, labels = augment_indexed_points(shuffle_points=True)
    np.testing.assert_array_equal(indices, labels)
    assert (np.sort(indices, 1) == np.arange(400)).all()
    assert len(np.unique(indices, axis=0)) == 200


def test_dropped_points_become_unlabeled_copies_of_the_first():
    indices, labels = augment_indexed_points(point_dropout=0.875)
    is_dropped = labels == IGNORED
    np.testing.assert_array_equal(indices, np.where(is_dropped, 0, np.arange(400)))
    fractions = is_dropped.mean(1)
    assert (fractions.min(), fractions.mean(), fractions.max()) == pytest.approx((0, 0.875 / 2, 0.875), abs=0.05)
