"""Critical points and the upper-bound shape."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import pointnet_tf
from pointnet_tf import UserError
from pointnet_tf.datasets.demo import create_shape
from pointnet_tf.io.read import read_cloud
from pointnet_tf.networks import critical_points, explanation_files
from pointnet_tf.networks.end_points import create_model_inputs, set_card
from tests.tensorflow_helpers import assign_golden_weights


@pytest.fixture(autouse=True)
def coarse_grid(monkeypatch):
    monkeypatch.setattr(critical_points, "GRID_SIZE", 20)


@pytest.fixture
def model():
    return assign_golden_weights(pointnet_tf.create_model("pointnet_cls_basic"))


@pytest.fixture
def lamp():
    """A lamp that is z-up and far from the origin."""
    return 500 + 9 * create_shape("lamp", 800, np.random.default_rng(0))[0][:, [0, 2, 1]].astype("float64")


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize("network", ["pointnet_cls", "pointnet_cls_basic", "pointnet_part_seg"])
def test_any_cloud_between_the_two_shapes_has_the_same_global_feature(network):
    rng = np.random.default_rng(0)
    model = assign_golden_weights(pointnet_tf.create_model(network))
    explanation = pointnet_tf.explain(model, create_shape("chair", 5000, rng)[0])
    end_points_model = pointnet_tf.end_points(model)

    def compute_global_feature(points):
        inputs = create_model_inputs(model, points[None], np.zeros(1, "int32"))
        return end_points_model(inputs)["global_feature"].numpy()

    assert len(explanation.critical) < 1500
    assert len(explanation.upper_bound) > 5010
    expected = compute_global_feature(explanation.points)
    intermediate = np.concatenate([explanation.critical, rng.permutation(explanation.upper_bound)[:2000]])
    for points in (explanation.critical, intermediate, explanation.upper_bound):
        np.testing.assert_allclose(compute_global_feature(points), expected, atol=1e-4)
    non_critical = np.delete(explanation.points, explanation.critical_indexes, 0)
    for points in (non_critical, np.vstack([explanation.points, [[1, 1, 1]]])):
        assert np.abs(compute_global_feature(points) - expected).max() > 1e-3


def test_critical_points_give_the_embedding_of_predict_when_it_samples(model, lamp):
    set_card(model, pointnet_tf.card_of(model).replace(sample_size=100))
    explanation = pointnet_tf.explain(model, lamp)
    assert len(explanation.points) == 100
    global_feature = pointnet_tf.end_points(model)(explanation.critical[None])["global_feature"][0]
    np.testing.assert_allclose(global_feature, pointnet_tf.predict(model, lamp, embedding=True).embedding, atol=1e-4)


@pytest.mark.parametrize("network", ["pointnet_cls_basic", "pointnet_seg"])
def test_results_are_in_the_coordinates_of_the_file_without_its_invalid_points(run_cli, tmp_path, lamp, network):
    assign_golden_weights(pointnet_tf.create_model(network)).save(tmp_path / "model.keras")
    np.save(tmp_path / "lamp.npy", np.vstack([[np.nan, 0, 0], [900, 500, 500], lamp]))
    output_directory = tmp_path / "why"
    run_cli("explain", tmp_path, tmp_path / "lamp.npy", "--output", output_directory, "--up_axis", "z")
    assert cdist(read_cloud(output_directory / "critical.ply").xyz, lamp).min(1).max() == 0
    np.testing.assert_allclose(read_cloud(output_directory / "upper_bound.ply").xyz[:800], lamp, atol=1e-3)
    assert (output_directory / "explanation.png").read_bytes().startswith(b"\x89PNG")


def test_overwrite_replaces_earlier_results_only_and_all_together(model, lamp, tmp_path, monkeypatch):
    pointnet_tf.explain(model, lamp, output=tmp_path)
    first_files = read_files(tmp_path)
    with pytest.raises(UserError, match="already exists"):
        pointnet_tf.explain(model, lamp, output=tmp_path)
    with pytest.raises(UserError, match="is an input"):
        pointnet_tf.explain(model, tmp_path / "critical.ply", output=tmp_path, overwrite=True)

    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(explanation_files, "plot_clouds", interrupt)
        pointnet_tf.explain(model, lamp[:400], output=tmp_path, overwrite=True)
    assert read_files(tmp_path) == first_files

    pointnet_tf.explain(model, lamp[:400], output=tmp_path, overwrite=True)
    assert read_files(tmp_path)["critical.ply"] != first_files["critical.ply"]
    (tmp_path / "explanation.png").write_text("mine")
    with pytest.raises(UserError, match=r"explanation\.png is not a result of an earlier explain"):
        pointnet_tf.explain(model, lamp, output=tmp_path, overwrite=True)
    assert (tmp_path / "explanation.png").read_text() == "mine"


@pytest.mark.parametrize("network", ["cacnn_lite", "pointnet_sem_seg"])
def test_other_networks_are_rejected(lamp, network):
    with pytest.raises(UserError, match=r"needs a PointNet or PointNet\+\+ for whole objects"):
        pointnet_tf.explain(pointnet_tf.create_model(network), lamp)
