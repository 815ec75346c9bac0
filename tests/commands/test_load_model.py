"""What MODEL may name."""

import json
import zipfile

import pytest

import pointnet_tf
from pointnet_tf import UserError
from pointnet_tf.commands.load_model import list_model_files, load_backend, load_card, load_model
from pointnet_tf.networks.end_points import get_end_points_layer, set_card


@pytest.fixture
def model():
    return pointnet_tf.create_model("pointnet_cls_basic", 2)


def test_run_directory_and_the_reference_checkpoint_name_resolve_to_the_keras_file(model, tmp_path):
    model.save(tmp_path / "model.keras")
    for path in (tmp_path, tmp_path / "model.ckpt", tmp_path / "model.keras"):
        assert list_model_files(path) == [tmp_path / "model.keras"]
        assert load_card(path) == pointnet_tf.card_of(model)
    assert list_model_files(model) == []


def test_unfinished_model_is_reported(model, tmp_path, capsys):
    set_card(model, pointnet_tf.card_of(model).replace(unfinished_steps=(1, 500)))
    model.save(tmp_path / "model.keras")
    load_backend(tmp_path)
    assert capsys.readouterr().err.count("stopped after 1 of 500 steps") == 1


def test_newer_format_is_rejected(model, tmp_path):
    get_end_points_layer(model).card = json.dumps({"format_version": 99})
    model.save(tmp_path / "model.keras")
    with pytest.raises(UserError, match=r"model\.keras: the model has format 99"):
        load_model(tmp_path)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent", "does not exist"),
        ("absent.keras", "does not exist"),
        ("absent.onnx", "does not exist"),
        ("text", "is not a .keras file, a run directory"),
        ("text.keras", "truncated"),
        ("text.onnx", "truncated"),
        ("text.tflite", "truncated"),
        ("empty.keras", "cannot be loaded"),
        ("served", "has no model card"),
    ],
)
def test_invalid_model_is_named(tmp_path, name, message):
    (tmp_path / "served").mkdir()
    for text_name in ("text", "text.keras", "text.onnx", "text.tflite", "served/saved_model.pb"):
        (tmp_path / text_name).write_text("not a model")
    zipfile.ZipFile(tmp_path / "empty.keras", "w").close()
    for load in (load_backend, load_card):
        with pytest.raises(UserError, match=f"{name} .*{message}"):
            load(tmp_path / name)


def test_export_is_not_a_keras_model_and_has_no_gpu(tmp_path):
    (tmp_path / "model.onnx").touch()
    with pytest.raises(UserError, match="is an export"):
        load_model(tmp_path / "model.onnx")
    with pytest.raises(UserError, match="--gpu 3 does not apply"):
        load_backend(tmp_path / "model.onnx", gpu=3)
    with pytest.raises(UserError, match="not int"):
        load_model(3)
