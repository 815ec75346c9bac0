"""The three export formats, and what `export` may replace."""

import json
import signal
import sys

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
from scipy.spatial.distance import pdist
from scipy.special import softmax

import pointnet_tf
from pointnet_tf import ModelCard, UserError
from pointnet_tf.commands.load_model import load_backend
from pointnet_tf.exports import onnx_format, saved_model_format
from pointnet_tf.exports.registry import EXPORT_FORMATS
from pointnet_tf.exports.verification import RULER_MARK_COUNT, create_tie_free_points
from pointnet_tf.networks.registry import NETWORKS
from tests.exports.small_models import CLASS_NAMES, create_classifier, create_part_segmenter
from tests.helpers import run_python
from tests.tensorflow_helpers import assign_golden_weights, create_random_inputs

# The other two PointNet++ networks contain every kind of layer that these do.
REDUNDANT_NETWORKS = ("pointnet2_cls_msg", "pointnet2_part_seg", "pointnet2_sem_seg")
CLOUD = 100 + 7 * np.random.default_rng(0).normal(size=(333, 3))


def read_tree(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in NETWORKS if name not in REDUNDANT_NETWORKS])
def test_every_network_in_every_format_at_several_sizes(tmp_path, name):
    model = assign_golden_weights(pointnet_tf.create_model(name))
    card = pointnet_tf.card_of(model)
    cases = [create_random_inputs(model, *shape) for shape in ((1, 1), (5, 21), (2, 50))]
    signature = keras.tree.map_structure(lambda tensor: tf.TensorSpec(tensor.shape, tensor.dtype), model.input)
    compute_logits = tf.function(lambda inputs: model(inputs), [signature], autograph=False)
    expected_logits = [compute_logits(inputs).numpy() for inputs in cases]
    for export_format in EXPORT_FORMATS.values():
        path = tmp_path / f"model{export_format.suffix}"
        assert pointnet_tf.export(model, path) < 1e-3
        backend = load_backend(path)
        assert backend.card == card
        for inputs, logits in zip(cases, expected_logits, strict=True):
            named_inputs = inputs if isinstance(inputs, dict) else {"points": inputs}
            outputs = export_format.run(backend, named_inputs)
            np.testing.assert_allclose(outputs["logits"], logits, atol=1e-4, err_msg=export_format.name)
            for index in range(len(logits)):
                classes = np.arange(card.num_classes)
                if "category" in named_inputs:
                    classes = np.array(list(card.categories.values())[named_inputs["category"][index]])
                probabilities = outputs["probabilities"][index][..., classes]
                np.testing.assert_allclose(probabilities, softmax(logits[index][..., classes], -1), atol=1e-4)
                expected_labels = classes[outputs["logits"][index][..., classes].argmax(-1)]
                np.testing.assert_array_equal(outputs["labels"][index], expected_labels)

    card_text = json.dumps(card.to_json())
    metadata = {entry.key: entry.value for entry in onnx.load(tmp_path / "model.onnx").metadata_props}
    assert metadata == {"pointnet_card": card_text}
    assert card_text.encode() in (tmp_path / "model.tflite").read_bytes()
    for card_name in ("model.onnx.json", "model.tflite.json", "model/assets.extra/pointnet_card.json"):
        assert json.loads((tmp_path / card_name).read_text()) == card.to_json()


@pytest.mark.parametrize("export_format", EXPORT_FORMATS.values(), ids=EXPORT_FORMATS)
def test_export_predicts_as_its_model_and_rejects_an_unknown_category(tmp_path, export_format):
    model = create_part_segmenter(label_values=(10, 20, 30, 40, 50))
    path = tmp_path / f"model{export_format.suffix}"
    pointnet_tf.export(model, path)
    expected = pointnet_tf.predict(model, CLOUD, category="chair")
    actual = pointnet_tf.predict(path, CLOUD, category="chair")
    np.testing.assert_array_equal(actual.labels, expected.labels)
    np.testing.assert_allclose(actual.confidence, expected.confidence, atol=1e-5)

    points = pointnet_tf.preprocess(path, CLOUD)[None]
    for category in (-1, -2, 2):
        with pytest.raises(Exception, match=r"(?i)out of (data )?bounds|is not in"):
            load_backend(path).run(points, np.array([category], "int32"))


def test_onnx_and_litert_backends_import_no_tensorflow(tmp_path):
    for name in ("model.onnx", "model.tflite"):
        pointnet_tf.export(create_classifier(), tmp_path / name)
    script = """
import sys, numpy as np
from pointnet_tf.commands.load_model import list_model_files, load_backend, load_card
for name in ("model.onnx", "model.tflite"):
    logits = load_backend(name, gpu=0).run(np.ones((2, 9, 3), "float32"), np.zeros(2, "int32"))["logits"]
    print(logits.shape, load_card(name).num_classes, len(list_model_files(name)))
print([name for name in ("tensorflow", "keras") if name in sys.modules])
"""
    result = run_python("-c", script, cwd=tmp_path)
    assert result.stdout.splitlines() == ["(2, 5) 5 2", "(2, 5) 5 2", "[]"], result.stderr


SERVER_SCRIPT = """
import json, sys
sys.modules.update(pointnet_tf=None, tf_util=None, cacnn_tf=None)
import numpy as np, tensorflow as tf
with tf.compat.v1.Session(graph=tf.Graph()) as session:
    graph = tf.compat.v1.saved_model.loader.load(session, ["serve"], "served")
    def call(name, **inputs):
        signature = graph.signature_def[name]
        feeds = {signature.inputs[key].name: value for key, value in inputs.items()}
        return session.run({key: tensor.name for key, tensor in signature.outputs.items()}, feeds)
    print(json.dumps({
        "operations": [node.op for function in graph.graph_def.library.function for node in function.node_def],
        "class_names": [name.decode() for name in call("metadata")["class_names"]],
        "card": json.loads(call("metadata_rest", unused=0)["card"]),
        "logits": call("serve_raw", points=np.load("raw.npy"))["logits"].tolist(),
    }))
"""


@pytest.mark.slow
def test_saved_model_serves_without_this_project(run_cli, tmp_path):
    model = assign_golden_weights(pointnet_tf.create_model("pointnet_cls_basic"))
    model.save(tmp_path / "model.keras")
    assert "largest difference" in run_cli("export", tmp_path / "model.keras", tmp_path / "served")
    clouds = 100 + 7 * np.random.default_rng(0).uniform(size=(2, 333, 3))
    np.save(tmp_path / "raw.npy", clouds)
    result = run_python("-c", SERVER_SCRIPT, cwd=tmp_path)
    assert not result.returncode, result.stderr
    response = json.loads(result.stdout)

    card = pointnet_tf.card_of(model)
    assert tuple(response["class_names"]) == card.class_names
    assert response["card"] == card.to_json()
    centered = clouds - clouds.mean(1, keepdims=True)
    normalized = centered / np.linalg.norm(centered, axis=2).max(1)[:, None, None]
    np.testing.assert_allclose(response["logits"], model(normalized), atol=1e-3)
    assert "MatMul" in response["operations"]
    assert not {"Rsqrt", "ReadVariableOp"} & set(response["operations"])


def test_saved_model_keeps_the_variables_of_keras_layers(tmp_path):
    points = keras.Input((None, 3))
    logits = keras.layers.Dense(5)(keras.ops.max(points, 1))
    model = pointnet_tf.assemble(ModelCard("classification", CLASS_NAMES), points, logits)
    for overwrite in (False, True):
        pointnet_tf.export(model, tmp_path / "served", overwrite=overwrite)
    loaded = tf.saved_model.load(tmp_path / "served")
    assert loaded.signatures["metadata"]()["class_names"].numpy().tolist() == [name.encode() for name in CLASS_NAMES]
    probabilities = loaded.signatures["serve_raw"](points=tf.constant(CLOUD[None], tf.float32))["probabilities"]
    np.testing.assert_allclose(probabilities[0], pointnet_tf.predict(model, CLOUD).probabilities, atol=1e-4)


def test_overwrite_replaces_only_an_earlier_export(tmp_path):
    model = create_classifier()
    pointnet_tf.export(model, tmp_path / "served")
    pointnet_tf.export(model, tmp_path / "earlier.onnx")
    model.save(tmp_path / "served" / "model.keras")
    (tmp_path / "foreign").mkdir()
    for name in ("foreign/saved_model.pb", "own.onnx", "own.tflite", "noted.onnx.json"):
        (tmp_path / name).write_text("mine")
    (tmp_path / "link.onnx").symlink_to(tmp_path / "served" / "model.keras")
    contents = read_tree(tmp_path)

    with pytest.raises(UserError, match="already exists"):
        pointnet_tf.export(model, tmp_path / "earlier.onnx")
    for source, output_name, message in [
        (tmp_path / "served" / "model.keras", "served", "contains the input"),
        (tmp_path / "served", "link.onnx", "is an input"),
        (model, "served", "also contains model.keras"),
        (model, "foreign", "not an earlier saved_model export"),
        (model, "own.onnx", "not an earlier onnx export"),
        (model, "own.tflite", "not an earlier litert export"),
        (model, "noted.onnx", "not an earlier model card"),
        (model, "other.keras", "misleading name"),
    ]:
        with pytest.raises(UserError, match=message):
            pointnet_tf.export(source, tmp_path / output_name, overwrite=True)
    assert read_tree(tmp_path) == contents

    pointnet_tf.export(create_classifier(num_point=7), tmp_path / "earlier.onnx", overwrite=True)
    assert load_backend(tmp_path / "earlier.onnx").card.num_point == 7
    assert json.loads((tmp_path / "earlier.onnx.json").read_text())["num_point"] == 7


@pytest.mark.parametrize("requires_fixed_point_count", [False, True])
def test_failed_verification_replaces_nothing(tmp_path, monkeypatch, requires_fixed_point_count):
    model = create_classifier(requires_fixed_point_count=requires_fixed_point_count)
    pointnet_tf.export(model, tmp_path / "model.onnx")
    contents = read_tree(tmp_path)
    other_model = create_classifier()
    kernel = other_model.get_layer("conv").kernel
    kernel.assign(1.02 * kernel)
    write_export = onnx_format.write_export
    monkeypatch.setattr(onnx_format, "write_export", lambda _, path: write_export(other_model, path))
    with pytest.raises(UserError, match="differs from the model"):
        pointnet_tf.export(model, tmp_path / "model.onnx", overwrite=True)
    assert read_tree(tmp_path) == contents


@pytest.mark.parametrize(("module", "output_name"), [(saved_model_format, "served"), (onnx_format, "model.onnx")])
def test_signal_leaves_no_partial_output(run_cli, tmp_path, monkeypatch, module, output_name):
    create_classifier().save(tmp_path / "model.keras")

    def write_until_signal(model, path):
        path.write_text("incomplete")
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(module, "write_export", write_until_signal)
    with pytest.raises(SystemExit, match=str(128 + signal.SIGTERM)):
        run_cli("export", tmp_path / "model.keras", tmp_path / output_name)
    assert [path.name for path in tmp_path.iterdir()] == ["model.keras"]


def test_verification_points_have_no_near_ties_under_a_linear_transform():
    rng = np.random.default_rng(0)
    [points] = create_tie_free_points(ModelCard("parts", CLASS_NAMES), 1, 160, rng)
    distinct_points = np.unique(points, axis=0)
    assert len(distinct_points) == RULER_MARK_COUNT
    distances = np.sort(pdist(distinct_points @ rng.normal(size=(3, 3))))
    assert np.diff(distances).min() > 1e-4 * distances.max()


def test_missing_extra_names_itself(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tf2onnx", None)
    with pytest.raises(UserError, match=r"pointnet-tf\[onnx\]"):
        pointnet_tf.export(create_classifier(), tmp_path / "model.onnx")
    assert not any(tmp_path.iterdir())
