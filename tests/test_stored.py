"""Models and run directories of every released format still open, and predict what their release predicted."""

import zipfile

import numpy as np
import pytest

import pointnet_tf
import tf_util
from pointnet_tf.networks.end_points import create_model_inputs
from pointnet_tf.networks.registry import build_model
from tests.helpers import PROJECT_DIRECTORY, compute_relative_error, read_history

STORED_DIRECTORY = PROJECT_DIRECTORY / "tests" / "stored"


@pytest.fixture(scope="module", params=sorted(STORED_DIRECTORY.glob("format_*.zip")), ids=lambda path: path.stem)
def stored_directory(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("stored")
    with zipfile.ZipFile(request.param) as archive:
        archive.extractall(directory)
    return directory


def test_models_give_the_stored_logits(stored_directory):
    paths = sorted(stored_directory.glob("*.keras"))
    assert len(paths) >= 7
    for path in paths:
        model = pointnet_tf.load_model(path)
        expected = np.load(path.with_suffix(".npz"))
        assert pointnet_tf.card_of(model).network == path.stem
        logits = model(create_model_inputs(model, expected["points"], expected["category"]))
        assert compute_relative_error(logits, expected["logits"]) < 1e-4, path.stem


def test_card_rebuilds_its_network_as_resuming_and_fine_tuning_do(stored_directory):
    stored_model = pointnet_tf.load_model(stored_directory / "cacnn_lite.keras")
    expected = np.load(stored_directory / "cacnn_lite.npz")
    assert pointnet_tf.card_of(stored_model).requires_fixed_point_count
    rebuilt_model = build_model(pointnet_tf.card_of(stored_model))
    assert rebuilt_model.get_layer("cac").xyz_scale == stored_model.get_layer("cac").xyz_scale
    rebuilt_model.set_weights(stored_model.get_weights())
    assert compute_relative_error(rebuilt_model(expected["points"]), expected["logits"]) < 1e-4


def test_run_is_evaluated_and_resumes_with_its_state(stored_directory):
    run_directory = stored_directory / "run"
    assert pointnet_tf.evaluate(run_directory, dump_dir=stored_directory / "dump")["count"] == 100
    stored_weights = tf_util.scoped_weights(pointnet_tf.load_model(run_directory))
    resumed_weights = tf_util.scoped_weights(pointnet_tf.train(log_dir=run_directory, resume=True, max_epoch=2))
    assert [row["step"] for row in read_history(run_directory)] == [2, 4]
    # The run's learning rate is tiny, so each weight still has its stored value.
    for name, weight in stored_weights.items():
        if weight.trainable:
            np.testing.assert_allclose(resumed_weights[name], weight, atol=1e-5, err_msg=name)


@pytest.mark.parametrize(
    ("name", "options", "attributes"),
    [
        ("classifier", {}, ["probabilities"]),
        ("parts", {"category": "chair"}, ["labels", "confidence"]),
        ("scenes", {}, ["labels", "confidence"]),
    ],
)
def test_run_gives_the_stored_prediction(tmp_path, name, options, attributes):
    with zipfile.ZipFile(STORED_DIRECTORY / "runs_format_1.zip") as archive:
        file_names = ("run/model.keras", "run/config.json", "input.npy", "expected.npz")
        archive.extractall(tmp_path, [f"{name}/{file_name}" for file_name in file_names])
    prediction = pointnet_tf.predict(tmp_path / name / "run", tmp_path / name / "input.npy", **options)
    expected = np.load(tmp_path / name / "expected.npz")
    for attribute in attributes:
        np.testing.assert_allclose(getattr(prediction, attribute), expected[attribute], atol=1e-4, err_msg=attribute)
