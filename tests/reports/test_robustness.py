import numpy as np
import pytest
from scipy.spatial.distance import cdist

from pointnet_tf import ModelCard
from pointnet_tf.reports.robustness import iterate_corruptions, sample_farthest_points


def collect_corruptions(points, up_axis="y"):
    card = ModelCard("classification", ("a", "b"), up_axis=up_axis)
    corruptions = iterate_corruptions(points, card, np.random.default_rng(0))
    return {(test, level): corrupted for test, level, corrupted in corruptions}


def test_farthest_point_sampling_matches_its_definition():
    xyz = np.random.default_rng(0).normal(size=(70, 500, 3))  # More than one chunk.
    for cloud, actual in zip(xyz, sample_farthest_points(xyz, 12), strict=True):
        expected = [0]
        while len(expected) < 12:
            expected.append(cdist(cloud, cloud[expected]).min(1).argmax())
        assert actual.tolist() == expected


def test_each_corruption_has_the_strength_of_its_level():
    points = 5 + np.random.default_rng(1).normal(size=(20, 160, 3)).astype("float32")
    corruptions = collect_corruptions(points)
    for test in ("missing_random", "missing_farthest"):
        assert corruptions[test, 0.75].shape == (20, 40, 3)
        assert cdist(corruptions[test, 0.75][3], points[3]).min(1).max() == 0
    assert ((np.linalg.norm(corruptions["outliers", 0.2], axis=2) <= 1).sum(1) == 32).all()
    assert np.std(corruptions["noise", 0.05] - points) == pytest.approx(0.05, rel=0.03)


@pytest.mark.parametrize("up_axis", ["y", "z"])
def test_each_cloud_rotates_about_the_up_axis_by_at_most_the_level(up_axis):
    points = np.random.default_rng(0).normal(size=(200, 4, 3)).astype("float32")
    up_index = "xyz".index(up_axis)
    corruptions = collect_corruptions(points, up_axis)
    for level in (0, 15, 45, 90, 180):
        rotated = corruptions["turn", level]
        np.testing.assert_array_equal(rotated[..., up_index], points[..., up_index])
        ratios = (np.delete(rotated, up_index, 2) @ [1, 1j]) / (np.delete(points, up_index, 2) @ [1, 1j])
        np.testing.assert_allclose(ratios, np.exp(1j * np.angle(ratios[:, :1])).repeat(4, 1), atol=1e-4)
        assert 0.9 * level <= np.abs(np.angle(ratios, deg=True)).max() <= level + 0.01
