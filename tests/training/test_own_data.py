"""From a user's own directory to a prediction, with what the model and its run must store on the way."""

import shutil

import laspy
import numpy as np
import pytest
import trimesh

import pointnet_tf
from pointnet_tf import UserError, card_of
from tests.helpers import write_las_tiles


@pytest.mark.slow
def test_a_directory_of_meshes_that_contains_the_run(tmp_path):
    rng = np.random.default_rng(0)
    data = tmp_path / "meshes"
    sizes = {"valid": (1, 4, 1), "invalid": (1, 1, 4)}  # These are classes, although one sounds like a split.
    for name, size in sizes.items():
        (data / name).mkdir(parents=True)
        for index in range(10):
            trimesh.creation.box(size * rng.uniform(0.8, 1.2, 3)).export(data / name / f"{index + 1}.stl")
    options = {"up_axis": "y", "num_point": 64, "batch_size": 8, "max_epoch": 8}
    model = pointnet_tf.train("pointnet_cls_basic", data=data, log_dir=data / "run", **options)
    assert [pointnet_tf.predict(model, data / name / "3.stl").label for name in sizes] == list(sizes)

    trimesh.creation.box(sizes["valid"]).export(data / "valid" / "0.stl")
    results = pointnet_tf.evaluate(data / "run", dump_dir=tmp_path / "dump")
    assert results["count"] == 4 + 1
    assert results["accuracy"] == 1


@pytest.mark.slow
def test_las_tiles(tmp_path):
    tiles = write_las_tiles(tmp_path / "tiles", 3)
    other_tiles = write_las_tiles(tmp_path / "others", 1)
    options = {"data": tiles, "label_field": "user_data", "ignore_labels": ["0"], "batch_size": 8}
    (tiles / "class_names.txt").write_text("ground\ntree\nroof\nwater\nwire\nbridge\n")
    model = pointnet_tf.train("pointnet_sem_seg", log_dir=tmp_path / "run", num_point=64, max_epoch=3, **options)
    assert card_of(model).class_names == ("roof", "bridge")

    results = pointnet_tf.evaluate(tmp_path / "run", data=other_tiles, dump_dir=tmp_path / "dump")
    assert results["count"] == 2900
    assert results["accuracy"] > 0.99
    true_labels = laspy.read(other_tiles / "0.las").user_data
    [labels_path] = (tmp_path / "dump").glob("*_gt.txt")
    assert np.loadtxt(labels_path)[100:].tolist() == true_labels[100:].tolist()
    for _ in range(2):  # The second time, the first result is among the inputs.
        assert len(pointnet_tf.predict(model, other_tiles, output=other_tiles, format="laz", overwrite=True)) == 1
    assert (laspy.read(other_tiles / "0_pred.laz").classification == true_labels)[100:].mean() > 0.99

    fine_tuned_model = pointnet_tf.train(init_from=model, log_dir=tmp_path / "tuned", max_epoch=1, **options)
    assert card_of(fine_tuned_model).block_size == card_of(model).block_size


@pytest.mark.slow
def test_a_single_scan_validates_on_a_quarter(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    scan = write_las_tiles(tmp_path / "tiles", 2) / "0.las"
    other_runs_file = tmp_path / "run" / "other" / ".partial-save"
    other_runs_file.mkdir(parents=True)
    options = {"data": scan, "label_field": "user_data", "batch_size": 8, "num_point": 64, "max_epoch": 1}
    model = pointnet_tf.train("pointnet_sem_seg", log_dir="~/run", **options)
    assert other_runs_file.exists()
    results = pointnet_tf.evaluate("~/run", dump_dir="~/dump")
    assert results["count"] == 3000 / 4
    assert results["miou"] == model.history[-1]["val_miou"]

    shutil.copy(tmp_path / "run" / "model.keras", tmp_path)
    (tmp_path / "config.json").write_text('{"someone": "else"}')
    assert pointnet_tf.evaluate("~/model.keras", data=scan, dump_dir="~/copy")["count"] == 3000 / 4


def test_ambiguous_labels_are_rejected(tmp_path):
    rng = np.random.default_rng(0)
    options = {"model": "pointnet_seg", "data": tmp_path, "log_dir": tmp_path / "log"}
    for index in range(3):
        np.savetxt(tmp_path / f"{index}.txt", np.hstack([rng.random((200, 3)), rng.integers(0, 256, (200, 3))]))
    with pytest.raises(UserError, match="--columns"):
        pointnet_tf.train(**options)
    for index in range(3):
        np.savetxt(tmp_path / f"{index}.txt", np.hstack([rng.random((200, 3)), rng.integers(1, 3, (200, 1))]))
    (tmp_path / "class_names.txt").write_text("unclassified\nground\nlow vegetation\n")
    with pytest.raises(UserError, match=r"3 class names .* 1, 2"):
        pointnet_tf.train(**options)
    (tmp_path / "class_names.txt").unlink()
    with pytest.raises(UserError, match="room_x,room_y,room_z are for scenes"):
        pointnet_tf.train(channels=["x", "y", "z", "room_x"], **options)


def test_numbered_classes_match_by_number(tmp_path):
    for name in "12":
        (tmp_path / "data" / name).mkdir(parents=True)
        np.save(tmp_path / "data" / name / "a.npy", np.random.default_rng(int(name)).random((20, 3)))
    model = pointnet_tf.create_model("pointnet_cls_basic", 2)
    with pytest.raises(UserError, match=r"class.* '?2"):
        pointnet_tf.evaluate(model, data=tmp_path / "data", dump_dir=tmp_path / "dump")
