import csv
import json

import laspy
import numpy as np
import pytest
import trimesh

import pointnet_tf
from pointnet_tf import Predictor, UserError
from pointnet_tf.commands.predict import BatchError
from pointnet_tf.datasets.demo import create_shape
from pointnet_tf.io.read import read_cloud
from pointnet_tf.networks.end_points import card_of, set_card
from pointnet_tf.prediction import batching
from tests.tensorflow_helpers import assign_golden_weights

MAP_OFFSET = np.array([665187.522077, 5648349.895035, 241.767693])


def create_cloud(name, point_count=500):
    return create_shape(name, point_count, np.random.default_rng(7))[0]


def create_room(point_count=3000):
    rng = np.random.default_rng(0)
    xyz = rng.uniform(0, (3.3, 2.2, 3), (point_count, 3))
    xyz[-1] = (9.1, 7.3, 1)
    return np.round(xyz + MAP_OFFSET, 6), rng.integers(0, 256, (point_count, 3))


def normalize(xyz):
    centered = xyz - xyz.mean(0)
    return centered / np.linalg.norm(centered, axis=1).max()


@pytest.fixture(scope="module")
def classify(classifier_run):
    return Predictor(classifier_run)


@pytest.fixture(scope="module")
def label_scene():
    model = assign_golden_weights(pointnet_tf.create_model("pointnet_sem_seg", 3))
    set_card(model, card_of(model).replace(class_names=("=ground", "tree", "roof"), label_values=(2, 5, 64)))
    typical_points = np.random.default_rng(0).uniform((-0.5, -0.5, *[0] * 7), (0.5, 0.5, 3, *[1] * 6), (1, 500, 9))
    model.get_layer("conv8").bias.assign_sub(model(typical_points).numpy().mean((0, 1)))  # Every class then occurs.
    return Predictor(model)


def test_arrays_of_any_size_scale_position_and_order(classify, classifier_run):
    point_counts = {"chair": 100, "lamp": 20_000, "table": 128, "airplane": 777}
    clouds = [create_cloud(name, point_count) for name, point_count in point_counts.items()]
    predictions = classify(clouds, top=5, embedding=True)
    assert [prediction.label for prediction in predictions] == list(point_counts)
    model = pointnet_tf.load_model(classifier_run)
    for cloud, prediction in zip(clouds, predictions, strict=True):
        outputs = pointnet_tf.end_points(model)(pointnet_tf.preprocess(model, cloud)[None])
        np.testing.assert_allclose(prediction.embedding, outputs["global_feature"][0], atol=1e-4)
        moved = pointnet_tf.predict(model, 3 * cloud[::-1] + MAP_OFFSET)
        np.testing.assert_allclose(moved.probabilities, prediction.probabilities, atol=1e-4)
        assert sum(probability for _, probability in prediction.top) == pytest.approx(1)
    assert len(classify(np.stack([clouds[0]] * 2))) == 2


def test_preprocess_converts_the_up_axis_and_normalizes(classifier_run):
    cloud = create_cloud("chair", 128)
    points = pointnet_tf.preprocess(classifier_run, 5 * cloud + 1, up_axis="z")
    np.testing.assert_allclose(points, normalize(cloud)[:, [0, 2, 1]] * [-1, 1, 1], atol=1e-5)


def test_changes_to_a_keras_models_weights_take_effect(classifier_run):
    model = pointnet_tf.load_model(classifier_run)
    assert pointnet_tf.predict(model, create_cloud("chair")).label == "chair"
    model.get_layer("fc3").bias.assign([0, 1000, 0, 0, 0])
    assert pointnet_tf.predict(model, create_cloud("chair")).label == "bottle"


def test_a_z_up_mesh_is_converted_and_sampled_by_area(classify, tmp_path, capsys):
    top = trimesh.creation.box((1.3, 0.05, 0.8)).apply_translation((0, 0.75, 0))
    leg_centers = [(x, 0.36, z) for x in (-0.58, 0.58) for z in (-0.33, 0.33)]
    legs = [trimesh.creation.box((0.06, 0.72, 0.06)).apply_translation(center) for center in leg_centers]
    mesh = trimesh.util.concatenate([top, *legs])
    mesh.export(tmp_path / "y_up.obj")
    mesh.vertices = mesh.vertices[:, [0, 2, 1]] * [-1, 1, 1]
    for suffix in ("off", "stl", "ply"):
        mesh.export(tmp_path / f"z_up.{suffix}")
    expected = classify(tmp_path / "y_up.obj")
    assert expected.label == "table"
    for name, options in (("z_up.off", {}), ("z_up.stl", {}), ("z_up.ply", {"up_axis": "z"})):
        actual = classify(tmp_path / name, **options)
        np.testing.assert_allclose(actual.probabilities, expected.probabilities, atol=0.02)
    assert "Assuming z is up in .off files" in capsys.readouterr().err


def test_one_invalid_file_does_not_stop_the_others(classify, classifier_run, tmp_path, capsys, run_cli_expecting_error):
    np.savetxt(tmp_path / "=a.xyz", create_cloud("chair"))
    (tmp_path / "b.ply").write_text("not a cloud")
    np.save(tmp_path / "c.npy", create_cloud("lamp"))
    with pytest.raises(BatchError, match="1 of 3") as error_info:
        classify(tmp_path)
    assert [prediction.label for prediction in error_info.value.predictions] == ["chair", "lamp"]

    flags = ["--json", "--output", tmp_path / "out" / "all.csv", "--preview"]
    assert "1 of 3 inputs failed" in run_cli_expecting_error("predict", classifier_run, tmp_path, *flags)
    printed = capsys.readouterr()
    rows = [json.loads(line) for line in printed.out.splitlines()]
    assert [(row["num_points"], row["label"]) for row in rows] == [(500, "chair"), (500, "lamp")]
    assert "b.ply" in printed.err
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["=a_pred.png", "all.csv", "c_pred.png"]


def test_the_models_own_files_are_never_replaced(classify, classifier_run):
    with pytest.raises(UserError, match="input"):
        classify(create_cloud("chair"), output=classifier_run / "config.json", overwrite=True)


def test_every_point_is_labeled_in_input_order_at_any_color_depth(label_scene):
    xyz, colors = create_room()
    expected = label_scene(np.hstack([xyz, colors]))
    assert set(expected.labels) == {2, 5, 64}
    order = np.random.default_rng(0).permutation(len(xyz))
    for table in (np.hstack([xyz - MAP_OFFSET, colors * 257]), np.hstack([xyz, colors / 255])):
        np.testing.assert_allclose(label_scene(table[order]).confidence, expected.confidence[order], atol=1e-3)
    table_with_nan = np.insert(np.hstack([xyz, colors]), [0, 40], np.nan, 0)
    np.testing.assert_array_equal(label_scene(table_with_nan).labels, np.insert(expected.labels, [0, 40], -1))
    with pytest.raises(UserError, match="red, green, blue"):
        label_scene(xyz)


def test_outputs_keep_coordinates_and_fields(label_scene, tmp_path):
    xyz, colors = create_room()
    times = np.arange(len(xyz)) / 7
    old_labels = np.arange(len(xyz)) % 3
    input_path = tmp_path / "scan.csv"
    table = np.column_stack([xyz, colors, times, old_labels])
    np.savetxt(input_path, table, "%.17g", ",", header="X,Y,Z,R,G,B,time,label")
    labels = label_scene(input_path, output=tmp_path / "out.npy").labels
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), labels)
    for suffix, label_name, red_name in (
        (".ply", "label", "original_red"),
        (".csv", "label", "red"),
        (".las", "classification", "red"),
    ):
        label_scene(input_path, output=tmp_path / f"out{suffix}")
        written = read_cloud(tmp_path / f"out{suffix}")
        np.testing.assert_allclose(written.xyz, xyz, rtol=0, atol=1e-8 if suffix == ".las" else 0)
        np.testing.assert_array_equal(written.fields[label_name], labels)
        np.testing.assert_array_equal(written.fields[red_name], colors[:, 0] * (257 if suffix == ".las" else 1))
        np.testing.assert_array_equal(written.fields["time"], times)
        np.testing.assert_array_equal(written.fields["original_label"], old_labels)
    with (tmp_path / "out.csv").open() as file:
        assert {row["label_name"] for row in csv.DictReader(file)} == {"'=ground", "tree", "roof"}

    content = input_path.read_bytes()
    with pytest.raises(UserError, match="is an input"):
        label_scene(input_path, output=input_path, overwrite=True)
    with pytest.raises(UserError, match="already exists"):
        label_scene(input_path, output=tmp_path / "out.ply")
    assert input_path.read_bytes() == content


def test_las_output_keeps_every_field_and_the_class_of_withheld_points(label_scene, tmp_path):
    xyz, colors = create_room()
    las = laspy.create(point_format=3, file_version="1.2")
    las.header.offsets = MAP_OFFSET.round()
    las.header.scales = [0.001] * 3
    las.x, las.y, las.z = xyz.T
    las.red, las.green, las.blue = colors.T * 256
    las.gps_time = np.arange(len(xyz)) / 3
    las.classification = np.full(len(xyz), 9)
    las.withheld = np.arange(len(xyz)) < 5
    las.write(tmp_path / "tile.laz")
    labels = label_scene(tmp_path / "tile.laz", output=tmp_path / "out", format="las").labels
    written = laspy.read(tmp_path / "out" / "tile_pred.las")
    for name in ("X", "Y", "Z", "red", "gps_time", "withheld"):
        np.testing.assert_array_equal(written[name], las[name])
    assert labels[:5].tolist() == [-1] * 5
    np.testing.assert_array_equal(written.classification, [9] * 5 + labels[5:].tolist())
    assert set(written.original_classification) == {9}


def test_parts_are_limited_to_the_category_and_large_objects_are_covered(monkeypatch):
    segment = Predictor(assign_golden_weights(pointnet_tf.create_model("pointnet_part_seg")))
    chair = create_cloud("chair")
    with pytest.raises(UserError, match="--category"):
        segment(chair)
    expected = segment(chair, category="chair")
    assert set(expected.labels) <= {12, 13, 14, 15}
    monkeypatch.setattr(batching, "MAX_SEGMENTED_POINT_COUNT", 200)
    np.testing.assert_allclose(segment(chair, category="Chair").confidence, expected.confidence, atol=0.05)


def test_cacnn_gives_the_same_labels_for_sorted_and_shuffled_points():
    model = assign_golden_weights(pointnet_tf.create_model("cacnn_lite"))
    set_card(model, card_of(model).replace(num_point=300))
    cloud = create_cloud("chair", 1000)
    order = np.argsort(cloud[:, 1])
    shuffled, ordered, tiny = Predictor(model)([cloud, cloud[order], cloud[:4]])
    np.testing.assert_allclose(ordered.confidence, shuffled.confidence[order], atol=1e-3)
    assert shuffled.confidence.std() > 0.002
    assert tiny.labels.shape == (4,)


def test_real_files_and_real_chairs(reference_data_directory):
    classify = Predictor(reference_data_directory / "legacy" / "trained" / "pointnet_cls_basic")
    data_directory = reference_data_directory / "data"
    assert len(classify(data_directory / "user_files")) == 15
    chairs = classify(data_directory / "modelnet_raw" / "ModelNet10" / "chair")
    assert [prediction.label for prediction in chairs] == ["chair"] * 3


@pytest.mark.parametrize(
    ("options", "message"), [({"embedding": True}, "--embedding"), ({"output": "a.copc.laz"}, "COPC")]
)
def test_unsupported_segmenter_options_are_rejected_before_reading(label_scene, tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        label_scene(tmp_path / "missing.las", **options)
