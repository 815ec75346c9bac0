"""No cloud or copy of it is on both sides of a split."""

import itertools
import json
import shutil
import zipfile

import numpy as np
import pytest
import trimesh

from pointnet_tf import UserError
from pointnet_tf.card import IGNORED, ModelCard
from pointnet_tf.config.commands import TrainSettings
from pointnet_tf.datasets import fingerprint, splits
from pointnet_tf.datasets.digests import compute_content_digest, find_copy_pairs
from pointnet_tf.datasets.registry import open_dataset
from pointnet_tf.io.cloud import Cloud
from pointnet_tf.io.read import read_cloud
from pointnet_tf.tasks.registry import create_preprocessor
from tests.datasets.helpers import (
    CLASSIFICATION,
    PARTS,
    SCENES,
    create_scene,
    get_names,
    load_evaluation_data,
    load_training_data,
    save_clouds,
    save_table,
)
from tests.helpers import PROJECT_DIRECTORY


def find_pairs(clouds):
    return sorted(tuple(sorted(pair)) for pair in find_copy_pairs([compute_content_digest(cloud) for cloud in clouds]))


@pytest.mark.parametrize("point_count", [20, 500, 20_000])
@pytest.mark.parametrize(("scale", "offset", "decimals"), [(1, 0, 3), (1, 0, 6), (30, 5e6, 2), (1000, 0, 0)])
def test_digest_matches_copies_only(rng, point_count, scale, offset, decimals):
    xyz, other_xyz = rng.uniform(-1, 1, (2, point_count, 3)) * scale + offset
    xyz[::3, 2] = xyz[0, 2]  # A plane, whose rounding errors do not cancel.
    for copy in (rng.permutation(xyz), xyz.round(decimals), (xyz - offset).astype("float32").astype("float64")):
        assert find_pairs([Cloud("", xyz), Cloud("", other_xyz), Cloud("", copy)]) == [(0, 2)]
    assert not find_pairs([Cloud("", xyz), Cloud("", 1.1 * xyz)])


def test_similar_clouds_are_not_copies(rng):
    boxes = [trimesh.creation.box(rng.uniform(0.8, 1.2, 3)).vertices for _ in range(300)]
    samples = [points.round(2) for points in rng.random((1000, 64, 3))]
    grid = np.indices((8, 8, 1)).reshape(3, -1).T.astype(float)
    images = [Cloud("", grid, {"intensity": rng.random(64)}) for _ in range(100)]
    assert not find_pairs([*(Cloud("", xyz) for xyz in boxes + samples), *images])


def test_digest_matches_a_mesh_in_every_format(tmp_path):
    mesh = trimesh.creation.icosphere(1).apply_scale([1.1, 2.3, 0.7])
    paths = [tmp_path / f"mesh.{suffix}" for suffix in ("stl", "obj", "off", "ply", "glb")]
    for path in paths:
        mesh.export(path)
    assert all(find_pairs([read_cloud(paths[0]), read_cloud(path)]) for path in paths[1:])


class GeneratedLayout:
    """A random dataset with copies under other names, in other formats, orders and precisions."""

    def __init__(self, directory, rng):
        self.directory = directory
        self.rng = rng
        self.tasks = CLASSIFICATION if rng.random() < 0.6 else PARTS
        self.splits = [[""], [""], ["train", "test"], ["Training", "val", "testing"]][rng.integers(4)]
        self.is_class_first = rng.random() < 0.5
        self.tables = []
        self.identities = {}  # The index in `tables` of each file.
        for split, class_name, _ in itertools.product(self.splits, ("car", "bus"), range(5)):
            self.add_cloud(split, class_name)
        for index in rng.choice(len(self.tables), 5, replace=False):
            self.add_file(index, self.splits[0])

    def add_cloud(self, split, class_name):
        table = np.column_stack([self.rng.uniform(-1, 1, (30, 3)), np.arange(30) % 2])
        self.tables.append((class_name, table if self.tasks == PARTS else table[:, :3]))
        self.add_file(len(self.tables) - 1, split)

    def add_file(self, index, split):
        class_name, table = self.tables[index]
        suffix = self.rng.choice([".npy", ".txt", ".ply"])
        directories = [class_name, split] if self.is_class_first else [split, class_name]
        name = "/".join([*filter(None, directories), f"{self.rng.integers(10**9)}{suffix}"])
        table = self.rng.permutation(table).astype(self.rng.choice(["float32", "float64"]))
        save_table(self.directory / name, table, fmt=self.rng.choice(["%.4f", "%.6g"]))
        self.identities[name] = index

    def identify(self, records):
        return {self.identities[record.name] for record in records}


@pytest.mark.parametrize("seed", range(16))
def test_no_copy_is_on_both_sides(tmp_path, seed):
    layout = GeneratedLayout(tmp_path / "data", np.random.default_rng(seed))
    data = load_training_data(layout.directory, layout.tasks, seed=seed)
    trained = layout.identify(data.split.training)
    assert trained.isdisjoint(layout.identify(data.split.validation))
    assert len(trained) >= 8

    layout.directory = layout.directory.rename(tmp_path / "moved")
    moved = load_training_data(layout.directory, layout.tasks, seed=seed)
    assert get_names(moved.split.validation) == get_names(data.split.validation)
    assert fingerprint.compute_fingerprint(moved.split) == fingerprint.compute_fingerprint(
        load_training_data(shutil.copytree(layout.directory, tmp_path / "copied"), layout.tasks, seed=seed).split
    )
    validation_records = load_evaluation_data(
        layout.directory, data.card, "validation" if len(layout.splits) != 2 else None
    ).records
    assert get_names(validation_records) == get_names(data.split.validation)

    layout.add_cloud(layout.splits[0], "car")
    layout.add_file(min(trained), layout.splits[-1])
    assert trained.isdisjoint(layout.identify(load_evaluation_data(layout.directory, data.card).records))
    tuned = load_training_data(layout.directory, layout.tasks, data.card, seed=seed + 1)
    trained |= layout.identify(tuned.split.training)
    assert trained.isdisjoint(layout.identify(tuned.split.validation))
    assert trained.isdisjoint(layout.identify(load_evaluation_data(layout.directory, tuned.card).records))


def test_adding_a_file_moves_at_most_one_other(tmp_path, rng):
    save_clouds(tmp_path, [f"{name}/{index}.npy" for name in "ab" for index in range(20)], rng)
    before = set(get_names(load_training_data(tmp_path).split.validation))
    save_clouds(tmp_path, ["a/00.npy"], rng)
    assert len(before - set(get_names(load_training_data(tmp_path).split.validation))) <= 1


@pytest.mark.parametrize("twin_format", ["{}/s{}.ply", "{}/meshes/s{}.ply"])
def test_one_stem_in_two_formats_is_one_unit(tmp_path, rng, twin_format):
    for name, index in itertools.product("ab", range(10)):
        save_clouds(tmp_path, [f"{name}/s{index}.npy", twin_format.format(name, index)], rng)
    split = load_training_data(tmp_path).split
    training, validation = (
        {(record.label, record.files[0].stem) for record in side} for side in (split.training, split.validation)
    )
    assert len(validation) == 4
    assert training.isdisjoint(validation)


def test_copy_of_a_test_file_is_not_trained_on(tmp_path, rng, capsys):
    save_clouds(tmp_path, ["train/a/0.npy", "train/b/0.npy", "test/a/0.npy"], rng)
    shutil.copy(tmp_path / "test/a/0.npy", tmp_path / "train/a/copy.npy")
    assert get_names(load_training_data(tmp_path).split.training) == ["train/a/0.npy", "train/b/0.npy"]
    assert "copies of validation or test clouds: train/a/copy.npy" in capsys.readouterr().err


def test_classes_of_one_cloud_each(tmp_path, rng):
    save_clouds(tmp_path, ["a/0.npy", "b/0.npy"], rng)
    with pytest.raises(UserError, match="no class has two"):
        load_training_data(tmp_path)
    shutil.copy(tmp_path / "a/0.npy", tmp_path / "a/1.npy")
    data = load_training_data(tmp_path)
    assert data.split.validation_description == "training data itself"
    with pytest.raises(UserError, match="trained on all 3 clouds"):
        load_evaluation_data(tmp_path, data.card)


def test_the_only_file_with_a_class_is_trained_on(tmp_path, rng):
    for index in range(3):
        save_table(tmp_path / f"{index}.npy", create_scene(rng, (0, 1, 2) if index else (0, 1, 5)))
    for seed in range(6):
        assert load_training_data(tmp_path, PARTS, seed=seed).training.count_classes().all()


def test_validation_split_is_evaluated_and_never_includes_trained_files(tmp_path, rng):
    save_clouds(
        tmp_path,
        [f"{split}/{name}/{index}.npy" for split in ("train", "test") for name in "ab" for index in range(10)],
        rng,
    )
    data = load_training_data(tmp_path, validation_split=0.2)
    assert not data.split.is_test_split
    for options in ({}, {"validation_split": 0.2}, {"seed": 5}):
        records = load_evaluation_data(tmp_path, data.card, "validation", **options).records
        assert get_names(records) == get_names(data.split.validation)
    with pytest.raises(UserError, match="was trained on"):
        load_evaluation_data(tmp_path, data.card, "validation", validation_split=0.8)


def test_arrays_that_were_trained_on_are_excluded(rng):
    clouds, labels = rng.random((10, 20, 3)), ["a", "b"] * 5
    data = load_training_data((clouds, labels))
    assert get_names(load_evaluation_data((clouds, labels), data.card).records) == get_names(data.split.validation)


def test_fingerprint_covers_every_file_and_label(tmp_path, rng):
    def compute_fingerprint():
        return fingerprint.compute_fingerprint(load_training_data(tmp_path, PARTS).split)

    scenes = [create_scene(rng, point_count=30) for _ in range(6)]
    for index, scene in enumerate(scenes):
        save_table(tmp_path / f"{index}.npy", scene)
    fingerprints = [compute_fingerprint()]
    for index, scene in enumerate(scenes):
        scene[0, 3] = 1
        save_table(tmp_path / f"{index}.npy", scene)
        fingerprints.append(compute_fingerprint())
    (tmp_path / "class_names.txt").write_text("a\nb\nc")
    assert len({*fingerprints, compute_fingerprint()}) == 8


def test_quarters_of_a_single_scene_are_preprocessed_as_the_whole(tmp_path, rng):
    scene = create_scene(rng, point_count=4000, size=(20, 20))
    scene[:, 2] += 0.15 * scene[:, 0]
    path = tmp_path / "site.npy"
    save_table(path, scene)
    data = load_training_data(path, SCENES, block_size=5)
    assert get_names([*data.split.training, *data.split.validation]) == [f"site.npy quarter {n}" for n in (1, 2, 3, 4)]
    assert data.training.count_classes().sum() == 3000

    [cloud] = load_evaluation_data(path, data.card)
    expected = create_preprocessor(data.card).prepare(read_cloud(path))
    for name in ("xyz", "bounds", "block_rows"):
        np.testing.assert_array_equal(cloud.arrays[name], expected[name])
    is_evaluated = cloud.labels != IGNORED
    assert is_evaluated.sum() == 1000
    assert np.ptp(scene[is_evaluated, :2], axis=0).max() < 11
    assert all((training_cloud.labels[is_evaluated] == IGNORED).all() for training_cloud in data.training.clouds)
    assert 4 <= len(data.validation) <= 9
    assert len(load_evaluation_data(path, data.card.replace(training_digests=()))[0].labels) == 4000


@pytest.mark.parametrize("run_name", ["classifier", "parts", "scenes"])
def test_split_of_a_format_1_run(tmp_path, run_name):
    with zipfile.ZipFile(PROJECT_DIRECTORY / "tests/stored/runs_format_1.zip") as archive:
        archive.extractall(tmp_path, [name for name in archive.namelist() if name.startswith(f"{run_name}/data/")])
        config = json.loads(archive.read(f"{run_name}/run/config.json"))
    card = ModelCard.from_json(config["card"])
    directory = tmp_path / run_name / "data"
    all_names = {path.relative_to(directory).as_posix() for path in directory.rglob("*.npy")}
    expected_validation = sorted(all_names - set(config["trained_on"]))

    settings = TrainSettings(data=directory)
    split = splits.split_by_names(open_dataset(settings, [card.task], card), settings, config["trained_on"])
    assert [record.name for record in split.training] == config["trained_on"]
    assert get_names(split.validation) == expected_validation
    assert (
        get_names(load_evaluation_data(directory, card, trained_names=config["trained_on"]).records)
        == expected_validation
    )
    (directory / config["trained_on"][0]).unlink()
    with pytest.raises(UserError, match="which the run was trained on"):
        splits.split_by_names(open_dataset(settings, [card.task], card), settings, config["trained_on"])


def test_quarters_of_a_format_1_run(tmp_path, rng):
    save_table(tmp_path / "site.npy", create_scene(rng))
    card = load_training_data(tmp_path, SCENES).card.replace(training_digests=())
    trained_names = [f"site.npy quarter {number}" for number in (1, 2, 4)]
    assert get_names(load_evaluation_data(tmp_path, card, trained_names=trained_names).records) == [
        "site.npy quarter 3"
    ]


def test_scenes_of_one_stem_in_other_directories_are_distinct(tmp_path, rng):
    save_table(tmp_path / "north/scan.npy", create_scene(rng))
    save_table(tmp_path / "south/scan.ply", create_scene(rng, point_count=700))
    split = load_training_data(tmp_path, SCENES).split
    assert get_names([*split.training, *split.validation]) == ["north/scan.npy", "south/scan.ply"]


def test_every_file_of_a_single_scene_is_used_and_shares_its_quarters(tmp_path, rng):
    for name in ("scan.npy", "scan.ply"):
        save_table(tmp_path / name, create_scene(rng, point_count=1200))
    split = load_training_data(tmp_path, SCENES).split
    assert (len(split.training), len(split.validation)) == (6, 2)
    assert len({record.quarter for record in split.validation}) == 1


@pytest.mark.parametrize("seed", range(4))
def test_the_sampled_split_loses_the_fewest_classes_and_names_them(tmp_path, rng, capsys, seed):
    save_table(tmp_path / "a.npy", create_scene(rng, (0, 1, 2, 3)))
    save_table(tmp_path / "b.npy", create_scene(rng, (0, 1, 4)))
    assert get_names(load_training_data(tmp_path, SCENES, seed=seed).split.validation) == ["b.npy"]
    assert "No training file has the classes 4:" in capsys.readouterr().err
    split = load_training_data(tmp_path, SCENES, seed=seed, ignore_labels="2,3").split
    assert get_names(split.validation) == ["a.npy"]
    assert "No training file" not in capsys.readouterr().err


def test_a_run_that_trained_on_a_test_file_keeps_its_split(tmp_path, rng):
    for name in ("test_1", "test_2", "train_1", "train_2"):
        save_table(tmp_path / f"{name}.npy", create_scene(rng))
    training_names = ["test_1.npy", "train_1.npy"]
    settings = TrainSettings(data=tmp_path)
    split = splits.split_by_names(open_dataset(settings, SCENES), settings, training_names)
    assert get_names(split.training) == training_names
    assert get_names(split.validation) == ["test_2.npy", "train_2.npy"]
    card = load_training_data(tmp_path, SCENES).card.replace(training_digests=())
    assert get_names(load_evaluation_data(tmp_path, card, trained_names=training_names).records) == ["test_2.npy"]
