"""`evaluate`, whose figures are computed again from its files. Most models here are NumPy functions."""

import csv
import json
import re
import shutil

import h5py
import numpy as np
import pytest
from PIL import Image

import pointnet_tf
from pointnet_tf import ModelCard, UserError
from pointnet_tf.benchmark_metadata import BENCHMARK_CARDS, S3DIS
from pointnet_tf.commands import evaluate as evaluate_module
from pointnet_tf.commands.evaluate import evaluate
from pointnet_tf.reports import classification_report
from pointnet_tf.reports.dump_directory import MANIFEST_FILE_NAME
from pointnet_tf.reports.scene_report import create_unique_stems
from tests.helpers import read_history, run_python, write_hdf5_dataset
from tests.reports.helpers import read_tree

FLOOR, CHAIR, CLUTTER = map(S3DIS.index, ("floor", "chair", "clutter"))
CLASSIFIER_CARD = ModelCard("classification", ("ball", "rod"), num_point=50, sample_size=50)
SCENE_CARD = BENCHMARK_CARDS["scenes"].replace(num_point=64)


class FunctionBackend:
    """A `Backend` whose logits are `compute_logits(points)`. It records the shape of each batch."""

    takes_category = False

    def __init__(self, card, compute_logits):
        self.card = card
        self.compute_logits = compute_logits
        self.batch_shapes = []

    def run(self, points, categories):
        self.batch_shapes.append(points.shape)
        return {"logits": self.compute_logits(points).astype("float32")}


@pytest.fixture
def install_model(monkeypatch, tmp_path):
    """Returns a function that makes a model path resolve to a `FunctionBackend`. It also enters `tmp_path`."""
    monkeypatch.chdir(tmp_path)
    backends = {}
    monkeypatch.setattr(evaluate_module, "load_backend", lambda source, gpu: backends[str(source)])

    def install(card, compute_logits, path="log"):
        backends[path] = FunctionBackend(card, compute_logits)
        return backends[path]

    return install


def classify_by_width(points):
    return 10 * (np.abs(points[..., 0]).max(1, keepdims=True) - 0.3) * [1, -1]


def label_by_color(points):
    """Blue points are chairs, red ones floor, and the others clutter, with floor as the second choice."""
    logits = np.zeros((*points.shape[:2], len(S3DIS)))
    logits[..., FLOOR] = 1 + 5 * points[..., 3]
    logits[..., CHAIR] = 5 * points[..., 5]
    logits[..., CLUTTER] = 2
    return logits


def write_class_directories(directory, names=("ball", "rod"), cloud_count=4):
    rng = np.random.default_rng(0)
    for name, scale in zip(names, ((1, 1, 1), (0.05, 1, 0.05)), strict=True):
        (directory / name).mkdir(parents=True)
        for index in range(cloud_count):
            np.save(directory / name / f"{index}.npy", rng.uniform(-1, 1, (80, 3)) * scale)
    return directory


def create_room(seed):
    """Return rows of x y z r g b label: 500 + `seed` of floor, 200 of a chair above it, and 3 of clutter."""
    rng = np.random.default_rng(seed)
    floor = np.hstack([rng.uniform(0, (2, 1, 0), (500 + seed, 3)), np.tile([200, 0, 0, FLOOR], (500 + seed, 1))])
    chair = np.hstack([rng.uniform(0.3, 0.7, (200, 3)), np.tile([0, 0, 200, CHAIR], (200, 1))])
    return np.vstack([floor, chair, [[3.5, 0.5, 1, 9, 9, 9, CLUTTER]] * 3])


def write_room(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = [
        ",".join([*map(repr, row[:3]), *(str(int(value)) for value in row[3:6]), S3DIS[int(row[6])]])
        for row in rows.tolist()
    ]
    path.write_text("\n".join(["x,y,z,red,green,blue,label", *lines]))


@pytest.fixture
def rooms(tmp_path):
    """A directory with one room in each area."""
    (tmp_path / "rooms").mkdir()
    (tmp_path / "rooms" / "class_names.txt").write_text("1 floor\n8 chair\n12 clutter")
    for area in range(1, 7):
        np.save(tmp_path / "rooms" / f"Area_{area}_office_1.npy", create_room(area))
    return tmp_path / "rooms"


def read_csv(path):
    return list(csv.reader(path.read_text().splitlines()))


def read_json(path):
    return json.loads(path.read_text())


def test_classification_files_agree_with_the_metrics(install_model, run_cli, tmp_path):
    names = ("=a b", "椅子$")
    write_class_directories(tmp_path / "data", names)
    np.save(tmp_path / "data" / names[0] / "4.npy", np.random.default_rng(1).normal(size=(80, 3)) * (0.01, 1, 1))
    install_model(CLASSIFIER_CARD.replace(class_names=names), classify_by_width)
    output = run_cli("evaluate", "--data", "data", "--visu")

    dump = tmp_path / "dump"
    metrics = read_json(dump / "metrics.json")
    assert metrics.pop("loss") > 0
    assert metrics == {
        "accuracy": 8 / 9,
        "class_accuracy": 0.9,
        "num_votes": 1,
        "count": 9,
        "per_class": {"=a b": 0.8, "椅子$": 1},
        "num_point": 50,
    }
    assert (dump / "pred_label.txt").read_text() == "0, 0\n" * 4 + "1, 0\n" + "1, 1\n" * 4
    assert read_csv(dump / "confusion_matrix.csv")[1:] == [["'=a b", "4", "1"], ["椅子$", "0", "4"]]
    assert (dump / "log_evaluate.txt").read_text() == output
    assert "Model restored.\n----0----\neval mean loss: " in output
    assert "eval accuracy: 0.888889\neval avg class acc: 0.900000\n      =a b:\t0.800\n" in output
    image_paths = {path.name: path for path in dump.iterdir() if path.suffix in (".png", ".jpg")}
    assert image_paths.keys() == {"confusion_matrix.png", "examples.png", "0_label__a_b_pred_椅子_.jpg"}
    with Image.open(image_paths["0_label__a_b_pred_椅子_.jpg"]) as image:
        assert image.size == (1500, 500)


def test_num_point_sets_the_size_of_a_classifiers_sample(install_model, tmp_path):
    backend = install_model(CLASSIFIER_CARD, classify_by_width)
    assert evaluate(data=write_class_directories(tmp_path / "data"), num_point=20)["num_point"] == 20
    assert backend.batch_shapes == [(8, 20, 3)]


def test_robustness_curves(install_model, tmp_path):
    install_model(CLASSIFIER_CARD, classify_by_width)
    evaluate(data=write_class_directories(tmp_path / "data", cloud_count=20), robustness=True)
    header, *rows = read_csv(tmp_path / "dump" / "robustness.csv")
    accuracies = {(test, float(level)): float(accuracy) for test, level, accuracy in rows}
    assert (header, len(accuracies)) == (["test", "level", "accuracy"], 26)
    assert accuracies["noise", 0] == accuracies["missing_farthest", 0.5] == accuracies["turn", 180] == 1
    assert accuracies["outliers", 0.5] == 0.5  # Every rod is then wide.
    assert 0.5 < accuracies["missing_random", 0.9375] < 1
    assert (tmp_path / "dump" / "robustness.png").exists()


def test_metrics_do_not_depend_on_a_plot(install_model, tmp_path, monkeypatch, capsys):
    install_model(CLASSIFIER_CARD, classify_by_width)
    monkeypatch.setattr(classification_report, "plot_confusion", lambda *arguments: np.linalg.inv(np.zeros((2, 2))))
    evaluate(data=write_class_directories(tmp_path / "data"))
    assert read_json(tmp_path / "dump" / "metrics.json")["accuracy"] == 1
    assert "confusion_matrix.png was not plotted: Singular matrix" in capsys.readouterr().err


def test_non_finite_logits_are_an_error(install_model, tmp_path):
    install_model(CLASSIFIER_CARD, lambda points: np.nan * classify_by_width(points))
    with pytest.raises(UserError, match=r"logits for ball/0\.npy are NaN or infinite"):
        evaluate(data=write_class_directories(tmp_path / "data"))
    assert not (tmp_path / "dump").exists()


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        (["--no_clutter"], "--no_clutter is for scenes"),
        (["--model", "cacnn"], "not cacnn; omit --model"),
        (["--dump_dir", "data"], "--dump_dir data contains files of the dataset"),
        (["--dump_dir", "data/rod"], "--dump_dir data/rod contains files of the dataset"),
        (["--dump_dir", "link"], "--dump_dir link contains files of the dataset"),
        (["--dump_dir", "results"], "metrics.json is not a result of an earlier evaluation"),
        (["--split", "test"], "has no test split"),
    ],
)
def test_invalid_options_are_rejected_before_inference(
    install_model, run_cli_expecting_error, tmp_path, flags, expected_message
):
    backend = install_model(CLASSIFIER_CARD, classify_by_width)
    write_class_directories(tmp_path / "data")
    (tmp_path / "link").symlink_to("data")
    (tmp_path / "results").mkdir()
    (tmp_path / "results" / "metrics.json").write_text('{"accuracy": 0.5}')
    tree = read_tree(tmp_path)
    assert expected_message in run_cli_expecting_error("evaluate", "--data", "data", *flags)
    assert not backend.batch_shapes
    assert read_tree(tmp_path) == tree


@pytest.mark.parametrize("dump_name", ["dump", "test", "rod/dump", "results/first"])
def test_a_dump_inside_the_data_does_not_change_the_next_evaluation(install_model, tmp_path, dump_name):
    install_model(CLASSIFIER_CARD, classify_by_width)
    data = write_class_directories(tmp_path / "data")
    metrics = evaluate(data=data, dump_dir=data / dump_name)
    assert evaluate(data=data, dump_dir=data / dump_name) == metrics


def write_format_1_run(directory, card, data, training_names):
    directory.mkdir()
    (directory / "model.keras").touch()
    config = {
        "format_version": 1,
        "card": card.to_json(),
        "settings": {"data": str(data)},
        "trained_on": training_names,
    }
    (directory / "config.json").write_text(json.dumps(config))


def test_a_format_1_run_is_not_evaluated_on_its_training_files_after_they_move(install_model, tmp_path):
    install_model(CLASSIFIER_CARD, classify_by_width)
    data = write_class_directories(tmp_path / "data")
    training_names = [f"{name}/{index}.npy" for name in ("ball", "rod") for index in range(3)]
    write_format_1_run(tmp_path / "log", CLASSIFIER_CARD, data, training_names)
    assert evaluate()["count"] == 2
    assert evaluate(data=data.rename("moved"))["count"] == 2


def test_only_the_validation_quarter_of_a_single_scene_is_reported(install_model, tmp_path):
    install_model(SCENE_CARD, label_by_color)
    write_room(tmp_path / "room.csv", create_room(1))
    training_names = [f"room.csv quarter {number}" for number in (2, 3, 4)]
    write_format_1_run(tmp_path / "log", SCENE_CARD, tmp_path / "room.csv", training_names)
    metrics = evaluate(detect=True)
    rows = np.loadtxt(tmp_path / "dump" / "room.csv_quarter_1_pred.txt")
    assert metrics["count"] == len(rows) == 704 / 4
    assert metrics["detection"]["average_precision"] == {"chair": 1}


def test_parts(install_model, tmp_path):
    card = ModelCard("parts", ("leg", "top", "base", "shade"), categories={"lamp": (2, 3), "table": (0, 1)})
    # The best class is always the table's, so a lamp's labels show that only its category's parts compete.
    install_model(card, lambda points: points[..., 1:2] * [-1, 1, -1, 1] + [5, 5, 0, 0])
    rng = np.random.default_rng(0)
    shapes = [("lamp", 2), ("table", 0), ("table", 0)]
    expected_ious = []
    for index, (category, lower_part) in enumerate(shapes):
        xyz = 100 + rng.normal(size=(300, 3))
        is_upper = xyz[:, 1] > 100.3
        is_predicted_upper = xyz[:, 1] > xyz[:, 1].mean()
        masks = [(is_upper, is_predicted_upper), (~is_upper, ~is_predicted_upper)]
        expected_ious.append(
            np.mean([(true & predicted).sum() / (true | predicted).sum() for true, predicted in masks])
        )
        rows = [
            f"{x},{y},{z},{card.class_names[part]}" for (x, y, z), part in zip(xyz, lower_part + is_upper, strict=True)
        ]
        (tmp_path / "data" / category).mkdir(parents=True, exist_ok=True)
        lines = ["x,y,z,label", f"nan,0,0,{card.class_names[lower_part]}", *rows]
        (tmp_path / "data" / category / f"{index}.csv").write_text("\n".join(lines))

    metrics = evaluate(data="data", visu=True)
    assert metrics["miou"] == pytest.approx(np.mean(expected_ious))
    assert metrics["class_miou"] == pytest.approx((expected_ious[0] + np.mean(expected_ious[1:])) / 2)
    dump = tmp_path / "dump"
    for index, (category, _) in enumerate(shapes):
        true_rows, predicted_rows, difference_rows = (
            np.loadtxt(dump / f"{index}_{tag}.obj", usecols=range(1, 7)) for tag in ("gt", "pred", "diff")
        )
        np.testing.assert_array_equal(difference_rows[:, 5], (true_rows == predicted_rows).all(1))
        log = (dump / f"{index}.log").read_text()
        assert log.startswith(f"Total Point: 300\nGround Truth: {category}\n")
        assert f"IoU: {expected_ious[index]:f}\n" in log
        counts = np.array(re.findall(r"^_(\d+)_(\d+)_(\d+)_(\d+)__", log, re.MULTILINE), int)
        assert np.mean(counts[:, 2] / counts[:, 3]) == pytest.approx(expected_ious[index])
        assert (dump / f"{index}.png").exists()
    np.testing.assert_allclose(true_rows[:, :3], xyz, atol=1e-6)
    assert [row[:2] for row in read_csv(dump / "per_category.csv")[1:]] == [["lamp", "1"], ["table", "2"]]
    assert f"\t lamp IoU: {expected_ious[0]:f}\n" in (dump / "log.txt").read_text()


def test_scenes(install_model, rooms, tmp_path):
    install_model(SCENE_CARD, label_by_color)
    assert evaluate(data=rooms)["accuracy"] == 1
    metrics = evaluate(data=rooms, visu=True, detect=True, no_clutter=True)
    dump = tmp_path / "dump"
    [prediction_path] = (dump / "output_filelist.txt").read_text().split()
    predicted = np.loadtxt(prediction_path)
    labels = np.loadtxt(prediction_path.replace("_pred", "_gt"))
    np.testing.assert_allclose(np.column_stack([predicted[:, :6], labels]), create_room(6), atol=1e-6)
    assert (metrics["protocol"], metrics["count"]) == ("all_points", 709)
    assert metrics["accuracy"] == (predicted[:, 7] == labels).mean() == 706 / 709
    assert (metrics["per_class_iou"]["clutter"], metrics["per_class_iou"]["sofa"]) == (0, None)
    assert metrics["detection"]["average_precision"] == {"chair": 1}
    [box] = read_json(dump / "boxes.json")["predicted"]
    assert box["low"] + box["high"] == pytest.approx([0.3, 0.3, 0, 0.7, 0.7, 0.7], abs=0.02)
    assert len(np.loadtxt(prediction_path.replace(".txt", ".obj"), usecols=1)) == 709
    assert "         chair: 1.000000 (1 found, 1 true)\n" in (dump / "log_evaluate.txt").read_text()

    assert evaluate(data=rooms, protocol="sampled", detect=True)["protocol"] == "sampled"
    assert np.loadtxt(prediction_path.replace("_pred", "_gt")).shape == (2 * 64,)


def test_invalid_and_stray_points_do_not_move_a_box(install_model, tmp_path):
    install_model(SCENE_CARD, label_by_color)
    room = create_room(0)
    extra_rows = [[0.5, 0.5, z, 0, 0, 200, CHAIR] for z in (np.nan, -3.4e38, -5, 900)]
    boxes = []
    for name, rows in (("clean", room), ("noisy", np.vstack([extra_rows, room]))):
        write_room(tmp_path / name / "room.csv", rows)
        evaluate(data=name, detect=True, visu=True)
        boxes.append(read_json(tmp_path / "dump" / "boxes.json"))
    assert len(boxes[0]["predicted"]) == 1
    assert boxes[0] == boxes[1]


def test_boxes_are_in_the_files_units_and_z_up(install_model, tmp_path):
    install_model(SCENE_CARD, label_by_color)
    room = create_room(0)
    room[:, :3] = 100 * room[:, [0, 2, 1]] * (-1, 1, 1)
    write_room(tmp_path / "data" / "room.csv", room)
    evaluate(data="data", detect=True, units="cm", up_axis="y")
    [box] = read_json(tmp_path / "dump" / "boxes.json")["predicted"]
    assert box["low"] + box["high"] == pytest.approx([30, 30, 0, 70, 70, 70], abs=2)


def test_six_folds_are_pooled(install_model, rooms):
    for area, class_index in zip(range(1, 7), [FLOOR] * 4 + [CHAIR] * 2, strict=True):
        logits = np.eye(len(S3DIS))[class_index]
        install_model(SCENE_CARD, lambda points, logits=logits: logits + 0 * points[..., :1], f"log{area}.keras")
    metrics = evaluate("log{area}.keras", data=rooms, test_area="all")
    floor_count = 501 + 502 + 503 + 504
    total_count = 6 * 703 + 21
    assert (metrics["rooms"], metrics["count"]) == (6, total_count)
    assert metrics["accuracy"] == (floor_count + 400) / total_count
    assert metrics["per_class_iou"]["floor"] == floor_count / (floor_count + 4 * 203 + 505 + 506)
    metrics = evaluate("log6.keras", data=rooms, ignore_labels=["chair"])
    assert (metrics["count"], metrics["accuracy"], metrics["per_class_iou"]["chair"]) == (509, 0, None)


def test_stored_blocks_are_grouped_by_room(install_model, tmp_path):
    install_model(SCENE_CARD, label_by_color)
    rng = np.random.default_rng(0)
    room_names = ["Area_6_a_1", "Area_1_a_1", "Area_6_b_1", "Area_6_a_1"]
    blocks = rng.random((4, 4096, 9), np.float32) - np.float32([0.5, 0.5, 0, 0, 0, 0, 0, 0, 0])
    blocks[..., 2] *= 3
    blocks[..., 3:6] = np.round(255 * blocks[..., 3:6]) / 255
    labels = np.where(blocks[..., 2] > 1.5, S3DIS.index("ceiling"), FLOOR).astype("uint8")
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "room_filelist.txt").write_text("\n".join(room_names))
    with h5py.File(tmp_path / "data" / "ply_data_all_0.h5", "w") as file:
        file.update(data=blocks, label=labels)
    metrics = evaluate(data="data")
    assert (metrics["protocol"], metrics["rooms"], metrics["count"]) == ("stored_blocks", 2, 3 * 4096)
    points = blocks[[0, 3]].reshape(-1, 9)
    rows = np.loadtxt(tmp_path / "dump" / "Area_6_a_1_pred.txt")
    np.testing.assert_allclose(rows[:, :6], np.hstack([points[:, 6:], 255 * points[:, 3:6]]), atol=1e-4)
    np.testing.assert_array_equal(np.loadtxt(tmp_path / "dump" / "Area_6_a_1_gt.txt"), labels[[0, 3]].ravel())
    with pytest.raises(UserError, match="--detect needs whole rooms"):
        evaluate(data="data", detect=True)


def test_rooms_with_similar_names_get_distinct_dumps(install_model, tmp_path):
    install_model(SCENE_CARD, label_by_color)
    for seed, name in enumerate(["a/b.csv", "a_b.csv", "a b.csv"]):
        write_room(tmp_path / "data" / name, create_room(seed))
    evaluate(data="data", output_filelist="lists/rooms.txt")
    prediction_paths = (tmp_path / "lists" / "rooms.txt").read_text().splitlines()
    assert sorted(len(np.loadtxt(path)) for path in prediction_paths) == [703, 704, 705]
    assert len(np.loadtxt("dump/a_b.csv_pred.txt")) == 704
    assert create_unique_stems(["a b", "A_B", "a_b", "a_b-2"]) == ["a_b-4", "A_B", "a_b-3", "a_b-2"]


@pytest.mark.parametrize(
    ("file_list", "expected_message"),
    [
        ("rooms/Area_6_office_1.npy", "is an input"),
        ("rooms/Area_1_office_1.npy", "is inside the input"),
        ("rooms/list.txt", "is inside the input"),
        ("log/model.keras", "is an input"),
        ("log/notes.txt", "is not a result of an earlier evaluation"),
        ("log", "contains the input"),
        ("log/../dump/metrics.json", "is another file of the report"),
    ],
)
def test_output_filelist_replaces_only_an_earlier_list(install_model, rooms, tmp_path, file_list, expected_message):
    backend = install_model(SCENE_CARD, label_by_color)
    (tmp_path / "log").mkdir()
    for name in ("model.keras", "notes.txt"):
        (tmp_path / "log" / name).write_text("contents\n")
    for dump_name in ("first", "dump"):
        evaluate(data=rooms, dump_dir=dump_name, output_filelist="log/list.txt")
    assert (tmp_path / "log" / "list.txt").read_text().startswith("dump/Area_6_office_1")
    tree = read_tree(tmp_path)
    backend.batch_shapes.clear()
    with pytest.raises(UserError, match=expected_message):
        evaluate(data=rooms, output_filelist=file_list)
    assert not backend.batch_shapes
    assert read_tree(tmp_path) == tree


def test_an_interruption_after_the_first_fold_leaves_the_earlier_evaluation(install_model, rooms, tmp_path):
    backends = [install_model(SCENE_CARD, label_by_color, f"log/Area_{area}") for area in range(1, 7)]
    evaluate(data=rooms, test_area="all")
    tree = read_tree(tmp_path)

    def interrupt(points):
        raise KeyboardInterrupt

    backends[1].compute_logits = interrupt
    with pytest.raises(KeyboardInterrupt):
        evaluate(data=rooms, test_area="all", no_clutter=True)
    assert read_tree(tmp_path) == tree


def test_a_write_error_leaves_the_earlier_evaluation(install_model, rooms, tmp_path):
    resource = pytest.importorskip("resource")
    install_model(SCENE_CARD, label_by_color)
    evaluate(data=rooms)
    tree = read_tree(tmp_path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))  # The text files fit, but not the plot.
    try:
        with pytest.raises(UserError, match=r"cannot write dump/Area_6_office_1\S*\.png: File too large"):
            evaluate(data=rooms, no_clutter=True, visu=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert read_tree(tmp_path) == tree


def test_a_scene_dump_without_a_manifest_is_replaced(install_model, rooms, tmp_path):
    install_model(SCENE_CARD, label_by_color)
    evaluate(data=rooms, visu=True, detect=True)
    (tmp_path / "dump" / MANIFEST_FILE_NAME).unlink()
    evaluate(data=rooms, visu=True, detect=True, no_clutter=True)
    assert read_json(tmp_path / "dump" / "metrics.json")["accuracy"] == 706 / 709


# The remaining tests run Keras models.


def test_votes_sum_the_logits_and_average_the_losses(tmp_path):
    from tests.tensorflow_helpers import assign_golden_weights

    model = assign_golden_weights(pointnet_tf.create_model("pointnet_cls", 2))
    clouds = np.random.default_rng(0).uniform(-1, 1, (10, 20, 3)) * np.linspace((1, 0.1, 1), (0.1, 1, 1), 10)[:, None]
    labels = np.arange(10) % 2
    metrics = evaluate(model, data=(clouds, labels), dump_dir=tmp_path, num_votes=3, batch_size=5)

    points = clouds - clouds.mean(1, keepdims=True)
    points /= np.linalg.norm(points, axis=2).max(1)[:, None, None]
    logit_sums = np.zeros((10, 2))
    losses = []
    for angle in 2 * np.pi * np.arange(3) / 3:
        rotated = points @ np.array([[np.cos(angle), 0, np.sin(angle)], [0, 1, 0], [-np.sin(angle), 0, np.cos(angle)]])
        for batch in (slice(5), slice(5, 10)):
            logits = model(rotated[batch]).numpy()
            logit_sums[batch] += logits
            cross_entropies = np.log(np.exp(logits).sum(1)) - logits[range(5), labels[batch]]
            losses.append(cross_entropies.mean() + sum(model.losses))
    assert metrics["loss"] == pytest.approx(np.mean(losses), rel=1e-4)
    predicted, true_labels = np.loadtxt(tmp_path / "pred_label.txt", delimiter=",").T
    assert (predicted.tolist(), true_labels.tolist()) == (logit_sums.argmax(1).tolist(), labels.tolist())


def test_a_trained_classifier_is_robust_to_missing_points(classifier_run, run_cli, run_cli_expecting_error, tmp_path):
    run_cli("evaluate", classifier_run, "--dump_dir", tmp_path, "--robustness")
    rows = read_csv(tmp_path / "robustness.csv")[1:]
    accuracies = {(test, float(level)): float(accuracy) for test, level, accuracy in rows}
    assert accuracies["noise", 0] == read_json(tmp_path / "metrics.json")["accuracy"]
    assert accuracies["noise", 0] == read_history(classifier_run)[-1]["val_accuracy"]
    assert accuracies["missing_farthest", 0.5] > 0.85
    assert accuracies["outliers", 0.5] < 0.6
    assert accuracies["missing_random", 0.9375] < 0.8
    other_data = write_hdf5_dataset(tmp_path / "other")
    assert "'box'" in run_cli_expecting_error("evaluate", classifier_run, "--data", other_data, "--dump_dir", tmp_path)


@pytest.mark.slow
def test_copies_and_exports_are_not_evaluated_on_their_training_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_class_directories(tmp_path / "data", cloud_count=10)
    options = {"num_point": 32, "max_epoch": 2, "batch_size": 4, "validation_split": 0.3, "seed": 5}
    pointnet_tf.train("pointnet_cls_basic", data="data", log_dir="run", **options)
    expected = evaluate("run", robustness=True)
    expected_curves = (tmp_path / "dump" / "robustness.csv").read_text()
    assert expected["count"] == 6
    assert evaluate("run", split="validation") == expected

    (tmp_path / "data").rename("moved")
    shutil.copy("run/model.keras", "copy.keras")
    # This config.json belongs to another model, so its settings must not apply to copy.keras.
    config = read_json(tmp_path / "run" / "config.json")
    config["card"]["num_point"] += 1
    config["settings"]["data"] = str(tmp_path / "moved")
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match="modelnet40_ply_hdf5_2048 is missing"):
        evaluate("copy.keras")
    assert evaluate("run", data="moved") == evaluate("copy.keras", data="moved") == expected

    for export_name in ("model.onnx", "model.tflite"):
        pointnet_tf.export("run", export_name)
        script = (
            f"import sys, pointnet_tf; pointnet_tf.evaluate('{export_name}', data='moved', robustness=True);"
            "assert not {'tensorflow', 'keras'} & sys.modules.keys()"
        )
        result = run_python("-c", script)
        assert result.returncode == 0, result.stderr
        actual = read_json(tmp_path / "dump" / "metrics.json")
        assert actual == expected | {"loss": pytest.approx(expected["loss"], rel=1e-4)}
        assert (tmp_path / "dump" / "robustness.csv").read_text() == expected_curves


@pytest.mark.slow
def test_a_part_network_is_trained_and_evaluated_with_the_references_flags(run_cli, tmp_path):
    flags = "--batch 16 --epoch 3 --point_num 48 --wd 1e-4 --category_weight 0.2".split()
    run_cli("train", "--model", "pointnet_part_seg", "--data", "demo", "--output_dir", tmp_path, *flags)
    log = (tmp_path / "logs" / "log.txt").read_text()
    assert log.index("Testing Total Mean_loss") < log.index("Training Total Mean_loss")
    assert "\t\tCategory chair Object Number: 8\n\t\tCategory chair Label Accuracy: " in log
    run_cli("evaluate", "--model_path", tmp_path, "--output_dir", tmp_path / "dump")
    metrics = read_json(tmp_path / "dump" / "metrics.json")
    assert metrics["accuracy"] > 0.7
    assert metrics["miou"] == pytest.approx(read_history(tmp_path)[-1]["val_miou"])
    assert "\nPredict: " in (tmp_path / "dump" / "0.log").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("network", "task", "epoch_count"),
    [("pointnet_sem_seg", "scenes", 4), ("pointnet_seg", "scenes", 16), ("cacnn_lite", "parts", 3)],
)
def test_the_demo_data_is_learned(tmp_path, network, task, epoch_count):
    pointnet_tf.train(network, data="demo", task=task, log_dir=tmp_path, num_point=64, max_epoch=epoch_count)
    assert read_history(tmp_path)[-1]["val_accuracy"] > 0.7
