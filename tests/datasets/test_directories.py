"""Which files, classes and splits a directory tree has."""

import json

import numpy as np
import pytest
import trimesh

from pointnet_tf import UserError
from pointnet_tf.datasets.discovery import list_input_files
from tests.datasets.helpers import (
    PARTS,
    SCENES,
    SEGMENTATION,
    create_scene,
    get_names,
    load_training_data,
    save_clouds,
    save_table,
)


def list_paths(*levels):
    """Return every path that takes one of the space-separated names of each level."""
    paths = [""]
    for level in levels:
        paths = [f"{path}/{name}".lstrip("/") for path in paths for name in level.split()]
    return paths


@pytest.mark.parametrize("is_class_first", [False, True])
@pytest.mark.parametrize(
    ("training_name", "other_name"),
    [
        ("training", "testing"),
        ("TRAIN", "Eval"),
        ("train_set", "TestSet"),
        ("train2017", "val2017"),
        ("lidar_train", "lidar_test"),
        ("train", "held-out"),
    ],
)
def test_split_directory_names(tmp_path, rng, training_name, other_name, is_class_first):
    levels = [f"{training_name} {other_name}", "train valid test_tube"]
    if is_class_first:
        levels.reverse()
    paths = list_paths(*levels, "0.npy 1.npy")
    save_clouds(tmp_path, paths, rng)
    data = load_training_data(tmp_path)
    assert data.card.class_names == ("test_tube", "train", "valid")
    assert get_names(data.split.validation) == sorted(path for path in paths if f"{other_name}/" in path)


@pytest.mark.parametrize("levels", [["0.npy 1.npy"], ["id0 id1 id2", "model.npy"], ["id0 id1", "front.npy back.npy"]])
@pytest.mark.parametrize("class_names", ["bus car train", "invalid valid", "car test train"])
def test_classes_named_like_splits(tmp_path, rng, class_names, levels):
    save_clouds(tmp_path, list_paths(class_names, *levels), rng)
    assert load_training_data(tmp_path).card.class_names == tuple(class_names.split())


def test_test_directory_beside_class_directories(tmp_path, rng):
    save_clouds(tmp_path, list_paths("a b test/a test/b", "0.npy"), rng)
    assert get_names(load_training_data(tmp_path).split.validation) == ["test/a/0.npy", "test/b/0.npy"]


@pytest.mark.parametrize("levels", [["train reserve", "car bus"], ["car bus", "train reserve"]])
def test_unknown_directory_beside_a_training_split_is_rejected(tmp_path, rng, levels):
    save_clouds(tmp_path, list_paths(*levels, "0.npy 1.npy"), rng)
    with pytest.raises(UserError, match="reserve is beside the split train"):
        load_training_data(tmp_path)


@pytest.mark.parametrize("tasks", [SCENES, SEGMENTATION])
def test_scene_splits(tmp_path, rng, tasks):
    for path in list_paths("training testing", "0.npy 1.npy"):
        save_table(tmp_path / path, create_scene(rng))
    assert get_names(load_training_data(tmp_path, tasks).split.validation) == ["testing/0.npy", "testing/1.npy"]
    (tmp_path / "testing").rename(tmp_path / "reserve")
    with pytest.raises(UserError, match="reserve is beside the split training"):
        load_training_data(tmp_path, tasks)
    assert list(load_training_data(tmp_path, PARTS).card.categories) == ["reserve", "training"]


def test_logs_runs_reports_and_results_are_not_data(tmp_path, rng):
    paths = list_paths("a b", "0.npy 1.npy")
    save_clouds(tmp_path, [*paths, "a/0_pred.ply", "test/0_gt.txt", "run/resume/step-1.npy", ".hidden/0.npy"], rng)
    for name in ("a/log_train.txt", "README.txt", "test/log_evaluate.txt", "test/metrics.json", "run/log_train.txt"):
        (tmp_path / name).write_text("text")
    (tmp_path / "run/config.json").write_text(json.dumps({"format_version": 2, "settings": {}, "card": {}}))
    split = load_training_data(tmp_path).split
    assert get_names([*split.training, *split.validation]) == paths


def test_link_loops_count_each_file_once(tmp_path, rng):
    directory = tmp_path / "data"
    save_clouds(tmp_path, [*list_paths("data/a elsewhere", "0.npy 1.npy"), "unrelated/0.npy"], rng)
    for link, target in {"a/current": ".", "a/up": "..", "a/above": "../..", "b": "../elsewhere", "0": "a"}.items():
        (directory / link).symlink_to(target)
    (tmp_path / "elsewhere/back").symlink_to(directory)
    assert list_input_files(directory) == [directory / path for path in list_paths("a b", "0.npy 1.npy")]


def test_input_files_exclude_sidecars_and_companions(tmp_path):
    clouds = ["a.ply", "b.xyz", "scene/coord.npy", "sequence/velodyne/0.bin"]
    others = ["a.labels.ply", "b_labels.txt", "scene/color.npy", "sequence/labels/0.label", "sequence/poses.txt"]
    for name in clouds + others:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("x")
    assert list_input_files(tmp_path) == [tmp_path / name for name in clouds]


def test_class_name_must_be_valid_unicode_but_a_file_name_need_not(tmp_path, rng):
    save_clouds(tmp_path, list_paths("a b", "0.npy caf\udce9.npy"), rng)
    data = load_training_data(tmp_path)
    assert "a/caf\\udce9.npy" in get_names([*data.split.training, *data.split.validation])
    (tmp_path / "a").rename(tmp_path / "caf\udce9")
    with pytest.raises(UserError, match="not valid UTF-8"):
        load_training_data(tmp_path)


def test_all_unusable_files_are_reported_at_once(tmp_path, rng):
    save_clouds(tmp_path, list_paths("a b", "0.npy 1.npy"), rng)
    (tmp_path / "a/empty.xyz").touch()
    (tmp_path / "b/corrupt.ply").write_text("ply\nformat")
    (tmp_path / "b/dangling.npy").symlink_to("nowhere")
    with pytest.raises(UserError, match="3 inputs are unusable") as error:
        load_training_data(tmp_path)
    assert all(name in str(error.value) for name in ("empty.xyz", "corrupt.ply", "dangling.npy"))


def test_mixed_files_share_their_columns_and_ranges(tmp_path, rng):
    for index in range(10):
        intensities = np.resize([100.5, 300.5], 9 + index)
        save_table(tmp_path / f"cat/{index}.npy", np.column_stack([rng.normal(size=(9 + index, 3)), intensities]))
        save_table(tmp_path / f"dog/{index}.CSV", rng.uniform(110, 200, (30, 4)), delimiter=";")
    data = load_training_data(tmp_path)
    assert data.card.columns == data.card.channels == ("x", "y", "z", "intensity")
    assert data.card.channel_ranges == {"intensity": (100.5, 300.5)}
    assert (data.training.count_classes().tolist(), data.validation.count_classes().tolist()) == ([8, 8], [2, 2])
    padded = data.training.sample_training_example(0, 40, rng).points
    assert padded.shape == (40, 4)
    assert len(np.unique(padded, axis=0)) == len(data.training.clouds[0].arrays["points"])
    names = [get_names(load_training_data(tmp_path, seed=seed).split.validation) for seed in (0, 0, 1)]
    assert names[0] == names[1] != names[2]


def test_columns_are_decided_once_for_gray_and_colorful_files(tmp_path, rng):
    for path in list_paths("gray colorful", "0.txt 1.txt"):
        colors = rng.integers(0, 256, (200, 1 if path.startswith("gray") else 3)) * np.ones(3)
        save_table(tmp_path / path, np.column_stack([rng.random((200, 3)), rng.integers(0, 256, 200), colors]))
    assert load_training_data(tmp_path).card.columns[3:] == ("intensity", "red", "green", "blue")


def test_meshes_of_several_formats_share_one_up_axis(tmp_path, rng):
    for path in list_paths("a b", "0.stl 1.glb 2.obj 3.stl"):
        (tmp_path / path).parent.mkdir(exist_ok=True)
        trimesh.creation.box(rng.uniform(1, 2, 3) * (1, 1, 5)).export(tmp_path / path)
    data = load_training_data(tmp_path)
    extents = [np.ptp(data.training.clouds[index].arrays["points"], axis=0) for index in range(6)]
    assert np.argmax(extents, 1).tolist() == [2] * 6
    assert not data.card.converts_up_axis


@pytest.mark.parametrize(
    ("training_names", "other_name"),
    [("train", "test"), ("train_1 train_2 extra", "test_1"), ("Site3D_Training", "Site3D_EVAL_WITH_REF")],
)
def test_scene_files_named_like_splits(tmp_path, rng, training_names, other_name):
    for name in [*training_names.split(), other_name]:
        save_table(tmp_path / f"{name}.txt", create_scene(rng))
    split = load_training_data(tmp_path, SCENES).split
    assert get_names(split.training) == sorted(f"{name}.txt" for name in training_names.split())
    assert get_names(split.validation) == [f"{other_name}.txt"]


def test_files_named_after_a_class_are_no_split(tmp_path, rng):
    names = [f"{name}/{name}_{index}.npy" for name in ("train", "test_tube", "car") for index in range(3)]
    save_clouds(tmp_path, names, rng)
    assert load_training_data(tmp_path).training.count_classes().tolist() == [2, 2, 2]
