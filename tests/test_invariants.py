"""What must hold from end to end, on seeded datasets of several tasks, layouts and formats."""

import dataclasses
import shutil
from pathlib import Path

import h5py
import laspy
import numpy as np
import pytest

import pointnet_tf
from tests.helpers import read_history, run_python

pytestmark = pytest.mark.slow

EXPORT_NAMES = ("model.onnx", "model.tflite", "served")
SHAPE_SIZES = {"disc": (4, 0.5, 4), "rod": (1, 4, 1), "ball": (2, 2, 2)}
MAP_OFFSET = np.array([600_000, 5_000_000, 100])
STEP = 2.0**-4  # Multiples of this are exact in every format, also as float32 at the objects' offset.


def write_npy(path, xyz, labels):
    np.save(path, xyz if labels is None else np.column_stack([xyz, labels]))


def write_csv(path, xyz, labels):
    header = "Z;Y;X" if labels is None else "Z;Y;X;Class"
    columns = [xyz[:, ::-1]] if labels is None else [xyz[:, ::-1], labels]
    np.savetxt(path, np.column_stack(columns), "%.12g", ";", header=header, comments="")


def write_ply(path, xyz, labels):
    columns = dict(zip("xyz", xyz.T, strict=True)) | ({} if labels is None else {"label": labels})
    header = ["ply", "format binary_big_endian 1.0", f"element vertex {len(xyz)}"]
    header += [f"property double {name}" for name in columns]
    body = np.column_stack(list(columns.values())).astype(">f8").tobytes()
    path.write_bytes("\n".join([*header, "end_header\n"]).encode() + body)


def write_las(path, xyz, labels):
    las = laspy.create(point_format=6, file_version="1.4")
    las.header.scales = [STEP] * 3
    las.header.offsets = np.floor(xyz.min(0))
    las.x, las.y, las.z = xyz.T
    if labels is not None:
        las.classification = labels
    las.write(path)


WRITERS = {".npy": write_npy, ".csv": write_csv, ".ply": write_ply, ".laz": write_las}


def create_object(rng, class_name):
    """Points on an ellipsoid, in large units and off-center, with their part: 3 above the middle, else 7."""
    directions = rng.normal(size=(rng.integers(40, 700), 3))
    xyz = directions / np.linalg.norm(directions, axis=1, keepdims=True) * SHAPE_SIZES[class_name]
    xyz = 20 * xyz * rng.uniform(0.5, 1.5, 3)
    return np.round((xyz + 500) / STEP) * STEP, np.where(xyz[:, 1] > 0, 3, 7)


def create_scene(rng):
    """Sloping ground (2), roofs (6) and trees (5), with one sparse corner."""
    xy = np.vstack([rng.uniform(0, 20, (2500, 2)), rng.uniform(20, 26, (40, 2))])
    labels = rng.choice([2, 2, 5, 6], len(xy))
    heights = np.select([labels == 5, labels == 6], [rng.uniform(2, 6, len(xy)), 7]) + 0.1 * xy[:, 0]
    return np.round((np.column_stack([xy, heights]) + MAP_OFFSET) / STEP) * STEP, labels


@dataclasses.dataclass
class Run:
    """A trained run, with the path, coordinates and true labels of each of its test clouds."""

    directory: Path
    test_paths: list[Path]
    test_clouds: list[np.ndarray]
    test_labels: list


def write_dataset(task, directory, rng):
    """Write each cloud in a random format. Return the test split's paths, coordinates and labels."""
    test_split = ([], [], [])
    for split, cloud_count in (("train", 4), ("test", 2)) if task == "scenes" else (("train", 24), ("test", 15)):
        for index in range(cloud_count):
            class_name = list(SHAPE_SIZES)[index % 3]
            xyz, labels = create_scene(rng) if task == "scenes" else create_object(rng, class_name)
            subdirectory = class_name if task == "classification" else ""
            path = directory / split / subdirectory / f"{split}{index}{rng.choice(list(WRITERS))}"
            path.parent.mkdir(parents=True, exist_ok=True)
            WRITERS[path.suffix](path, xyz, None if task == "classification" else labels)
            if split == "test":
                for values, value in zip(test_split, (path, xyz, subdirectory or labels), strict=True):
                    values.append(value)
    return test_split


@pytest.fixture(scope="module", params=["classification", "parts", "scenes"])
def run(request, tmp_path_factory):
    task = request.param
    directory = tmp_path_factory.mktemp(task)
    test_split = write_dataset(task, directory / "data", np.random.default_rng(len(task)))
    network, options = {
        "classification": ("pointnet_cls_basic", {"up_axis": "y"}),
        "parts": ("pointnet_seg", {"task": "parts", "input_transform": False, "feature_transform": False}),
        "scenes": ("pointnet_sem_seg", {"block_size": 10}),
    }[task]
    options |= {"num_point": 64, "batch_size": 8, "max_epoch": 4}
    pointnet_tf.train(network, data=directory / "data", log_dir=directory / "run", **options)
    for name in EXPORT_NAMES:
        pointnet_tf.export(directory / "run", directory / name)
    return Run(directory, *test_split)


@pytest.fixture(scope="module")
def predictor(run):
    return pointnet_tf.Predictor(run.directory / "run")


def compute_mean_iou(labels, predicted, values):
    intersections = [np.sum((labels == value) & (predicted == value)) for value in values]
    unions = [np.sum((labels == value) | (predicted == value)) for value in values]
    return np.mean(np.divide(intersections, unions))


def compute_metrics(task, test_labels, predictions):
    if task == "classification":
        return {"accuracy": np.mean(np.equal([prediction.label for prediction in predictions], test_labels))}
    pairs = [(labels, prediction.labels) for labels, prediction in zip(test_labels, predictions, strict=True)]
    if task == "scenes":
        pairs = [tuple(np.concatenate(values) for values in zip(*pairs, strict=True))]
    return {
        "accuracy": np.mean([np.mean(labels == predicted) for labels, predicted in pairs]),
        "miou": np.mean([compute_mean_iou(labels, predicted, np.unique(labels)) for labels, predicted in pairs]),
    }


def get_scores(prediction):
    return prediction.probabilities if prediction.is_one_row else prediction.confidence


@pytest.mark.parametrize("model_name", ["run", *EXPORT_NAMES])
def test_train_evaluate_and_predict_report_the_same_figures(run, model_name, tmp_path):
    model_path = run.directory / model_name
    predictions = pointnet_tf.predict(model_path, run.test_paths)
    expected = compute_metrics(predictions[0].card.task, run.test_labels, predictions)
    evaluated = pointnet_tf.evaluate(model_path, data=run.directory / "data", dump_dir=tmp_path)
    last_epoch = read_history(run.directory / "run")[-1]
    assert expected["accuracy"] > 0.3
    for name, value in expected.items():
        assert evaluated[name] == pytest.approx(value, abs=1e-3)  # Another runtime may round a near tie otherwise.
        assert last_epoch[f"val_{name}"] == pytest.approx(value, abs=1e-3)


def test_format_order_and_batch_do_not_change_the_result(run, predictor, tmp_path):
    rng = np.random.default_rng(0)
    expected_predictions = predictor(run.test_clouds)
    for xyz, expected in list(zip(run.test_clouds, expected_predictions, strict=True))[:3]:
        for suffix, write in WRITERS.items():
            order = rng.permutation(len(xyz))
            write(tmp_path / f"cloud{suffix}", xyz[order], None)
            expected_scores = get_scores(expected) if expected.is_one_row else get_scores(expected)[order]
            np.testing.assert_allclose(get_scores(predictor(tmp_path / f"cloud{suffix}")), expected_scores, atol=1e-4)


def test_stray_invalid_and_withheld_points_change_no_other_label(run, predictor, tmp_path):
    xyz = max(run.test_clouds, key=len)
    expected = get_scores(predictor(xyz))
    size = np.ptp(xyz, axis=0).max()
    stray_xyz = xyz[:4] + size * np.array([[0, 0, -2], [0, 0, -3], [150, 0, 0], [0, -5, 5]])
    with_invalid_points = np.vstack([xyz, stray_xyz, [np.nan] * 3, [0, 0, -3.4e38]])
    np.testing.assert_allclose(get_scores(predictor(with_invalid_points))[: len(expected)], expected, atol=1e-4)

    write_las(tmp_path / "withheld.las", np.vstack([xyz, xyz[::3] - [0, 0, 30]]), None)
    las = laspy.read(tmp_path / "withheld.las")
    las.withheld = np.arange(len(las)) >= len(xyz)
    las.write(tmp_path / "withheld.las")
    np.testing.assert_allclose(get_scores(predictor(tmp_path / "withheld.las"))[: len(expected)], expected, atol=1e-4)


def test_a_copied_model_is_not_evaluated_on_its_moved_training_files(run, tmp_path):
    shutil.copy(run.directory / "model.onnx", tmp_path)
    for split in ("train", "test"):
        shutil.copytree(run.directory / "data" / split, tmp_path / "merged", dirs_exist_ok=True)
    expected = pointnet_tf.evaluate(tmp_path / "model.onnx", data=run.directory / "data", dump_dir=tmp_path / "first")
    actual = pointnet_tf.evaluate(tmp_path / "model.onnx", data=tmp_path / "merged", dump_dir=tmp_path / "second")
    assert (actual["count"], actual["accuracy"]) == (expected["count"], pytest.approx(expected["accuracy"]))


@pytest.mark.parametrize("model_name", ["model.onnx", "model.tflite"])
def test_an_export_runs_without_tensorflow(run, model_name):
    script = f"""
import sys
from pointnet_tf.cli.main import main
main(["predict", "{model_name}", "{run.test_paths[0]}", "--json"])
main(["evaluate", "{model_name}", "--data", "data"])
assert not {{"tensorflow", "keras"}} & sys.modules.keys()
"""
    result = run_python("-c", script, cwd=run.directory)
    assert result.returncode == 0, result.stderr


def test_unnormalized_hdf5_clouds_give_the_same_accuracy_in_every_command(tmp_path):
    rng = np.random.default_rng(0)
    (tmp_path / "shape_names.txt").write_text("\n".join(SHAPE_SIZES))
    labels = np.arange(48) % 3
    for split in ("train", "test"):
        clouds = [np.resize(create_object(rng, list(SHAPE_SIZES)[label])[0], (200, 3)) for label in labels]
        with h5py.File(tmp_path / f"{split}0.h5", "w") as file:
            file["data"] = np.array(clouds, np.float32)
            file["label"] = labels[:, None]
        (tmp_path / f"{split}_files.txt").write_text(f"{split}0.h5\n")
    run_directory = tmp_path.with_name(f"{tmp_path.name}_run")
    options = {"num_point": 32, "batch_size": 16, "max_epoch": 8}
    model = pointnet_tf.train("pointnet_cls_basic", data=tmp_path, log_dir=run_directory, **options)
    predictions = pointnet_tf.predict(model, tmp_path / "test0.h5")
    accuracy = np.mean(np.array([prediction.probabilities.argmax() for prediction in predictions]) == labels)
    assert accuracy > 0.6
    assert model.history[-1]["val_accuracy"] == pytest.approx(accuracy)
    assert pointnet_tf.evaluate(run_directory, dump_dir=run_directory / "dump")["accuracy"] == pytest.approx(accuracy)
