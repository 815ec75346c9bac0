"""Where labels are found, which of them are classes, and how they match a model's."""

import laspy
import numpy as np
import pytest

from pointnet_tf import UserError
from pointnet_tf.card import ModelCard
from pointnet_tf.datasets import demo
from tests.datasets.helpers import (
    PARTS,
    SCENES,
    SEGMENTATION,
    create_scene,
    get_names,
    load_evaluation_data,
    load_training_data,
    save_clouds,
    save_table,
)


def write_column(path, scene):
    save_table(path.with_suffix(".txt"), scene)


def write_property(path, scene):
    save_table(path.with_suffix(".ply"), scene)


def write_las(path, scene):
    path.parent.mkdir(parents=True, exist_ok=True)
    las = laspy.create(point_format=6, file_version="1.4")
    las.x, las.y, las.z = scene[:, :3].T
    las.classification = scene[:, 3].astype("uint8")
    las.write(path.with_suffix(".las"))


def write_text_sidecar(path, scene):
    save_table(path.with_suffix(".npy"), scene[:, :3])
    save_table(path.with_suffix(".labels"), scene[:, 3], header="label")


def write_ply_sidecar(path, scene):
    save_table(path.with_suffix(".ply"), scene[:, :3])
    save_table(path.with_suffix(".labels.ply"), scene)


def write_cloud_named_like_a_sidecar(path, scene):
    save_table(path.with_name(f"{path.name}_labels.ply"), scene)


def write_scenes(directory, rng, labels=(0, 1, 2), names=None, write=write_column, file_count=3):
    for index in range(file_count):
        write(directory / f"scan{index}", create_scene(rng, labels))
    if names:
        (directory / "class_names.txt").write_text(names)
    return directory


def write_csv(path, rng, cells):
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = [f"{x},{y},{z},{cell}" for (x, y, z), cell in zip(rng.random((40, 3)), np.resize(cells, 40), strict=True)]
    path.write_text("\n".join(["x,y,z,kind", *rows]))


@pytest.mark.parametrize(
    "write",
    [write_column, write_property, write_las, write_text_sidecar, write_ply_sidecar, write_cloud_named_like_a_sidecar],
)
def test_label_locations(tmp_path, rng, write):
    write_scenes(tmp_path, rng, (40, 7, 200, 0), write=write)
    data = load_training_data(tmp_path, SEGMENTATION, num_point=600, ignore_labels="0")
    assert (data.card.task, data.card.label_values) == ("scenes", (7, 40, 200))
    assert data.training.count_classes().tolist() == [300] * 3
    assert data.validation.count_classes().tolist() == [150] * 3
    assert data.validation.clouds[0].labels[:4].tolist() == [1, 0, 2, -1]
    assert load_evaluation_data(tmp_path, data.card)[0].labels[:4].tolist() == [1, 0, 2, -1]


@pytest.mark.parametrize("write", [write_column, write_las])
def test_contents_decide_between_scenes_and_objects(tmp_path, rng, write):
    for index in range(3):
        room = demo.create_room(index)
        write(tmp_path / f"rooms/{index}", np.column_stack([room.xyz, room.fields["label"]])[::10])
        xyz, parts = demo.create_shape("lamp", 400, rng)
        write(tmp_path / f"meters/{index}", np.column_stack([xyz, parts]))
        write(tmp_path / f"millimeters/{index}", np.column_stack([1000 * xyz, parts]))
        write(tmp_path / f"flat_base/{index}", create_scene(rng) * [100, 100, 100, 1])
    tasks = [load_training_data(tmp_path / name, SEGMENTATION).card.task for name in ("rooms", "meters", "millimeters")]
    assert tasks == ["scenes", "parts", "parts"]
    with pytest.raises(UserError, match="could be scenes or whole objects; pass --task"):
        load_training_data(tmp_path / "flat_base", SEGMENTATION)


@pytest.mark.parametrize("label_field", ["Kind", 4])
def test_string_labels_in_a_named_column(tmp_path, rng, label_field):
    for index in range(2):
        write_csv(tmp_path / f"{index}.csv", rng, ["oak tree", "road"])
    with pytest.raises(UserError, match=r"no labels.*kind.*--label_field"):
        load_training_data(tmp_path, PARTS)
    card = load_training_data(tmp_path, PARTS, label_field=label_field).card
    assert card.class_names == ("oak tree", "road")
    assert load_evaluation_data(tmp_path, card)[0].labels[:2].tolist() == [0, 1]


def test_class_and_instance_columns(tmp_path, rng):
    for index in range(3):
        scene = create_scene(rng)
        save_table(tmp_path / f"{index}.txt", np.column_stack([scene, 3 * scene[:, 3] + rng.integers(0, 3, 600)]))
    with pytest.raises(UserError, match="--columns x,y,z,label,skip"):
        load_training_data(tmp_path, PARTS)
    for options in ({"label_field": 4}, {"columns": "x,y,z,label,skip"}):
        card = load_training_data(tmp_path, PARTS, **options).card
        assert (card.channels, card.columns[3:], card.label_values) == (("x", "y", "z"), ("label", "skip"), (0, 1, 2))
        assert load_evaluation_data(tmp_path, card)[0].labels[:3].tolist() == [0, 1, 2]


@pytest.mark.parametrize("classes", [("1", "2"), ("ground", "roof")])
@pytest.mark.parametrize("mark", ["-1", "-100", "", "nan", "NA"])
def test_labels_that_mark_absence_are_no_class(tmp_path, rng, classes, mark):
    for index in range(2):
        write_csv(tmp_path / f"{index}.csv", rng, [*classes, mark, mark])
    data = load_training_data(tmp_path, PARTS, label_field="kind")
    assert data.card.class_names == classes
    assert data.training.clouds[0].labels[:4].tolist() == [0, 1, -1, -1]


def test_blank_sidecar_line_is_a_missing_label(tmp_path, rng):
    save_clouds(tmp_path, ["0.xyz", "1.xyz"], rng, point_count=4)
    for index in range(2):
        (tmp_path / f"{index}.seg").write_text("3\n\n5\n3\n")
    assert load_training_data(tmp_path, PARTS).training.clouds[0].labels.tolist() == [0, -1, 1, 0]


def test_labels_of_invalid_points_are_no_class(tmp_path, rng):
    for index in range(2):
        scene = create_scene(rng)
        scene[:5] = [np.nan, np.nan, np.nan, 9]
        save_table(tmp_path / f"{index}.npy", scene)
    data = load_training_data(tmp_path, PARTS)
    assert data.card.label_values == (0, 1, 2)
    assert len(data.training.clouds[0].labels) == 595


@pytest.mark.parametrize("write", [write_column, write_property, write_las, write_text_sidecar])
def test_unlabeled_test_split_is_not_validated_on(tmp_path, rng, write):
    write_scenes(tmp_path / "train", rng, (2, 5, 6), write=write)
    if write is write_las:
        write_las(tmp_path / "test/scan", create_scene(rng, [0]))
    else:
        suffix = next(path.suffix for path in sorted((tmp_path / "train").iterdir(), reverse=True))
        save_table(tmp_path / f"test/scan{suffix}", create_scene(rng)[:, :3])
    data = load_training_data(tmp_path, SCENES, block_size=4)
    assert data.card.label_values == (2, 5, 6)
    assert not data.split.is_test_split
    assert get_names(load_evaluation_data(tmp_path, data.card).records) == get_names(data.split.validation)
    with pytest.raises(UserError, match="no test split with labels"):
        load_evaluation_data(tmp_path, data.card, "test")


def test_class_only_in_test_data(tmp_path, rng, capsys):
    write_scenes(tmp_path / "train", rng)
    scene = create_scene(rng)
    scene[:2, 3] = 8
    save_table(tmp_path / "test/scan.txt", scene)
    data = load_training_data(tmp_path, PARTS)
    assert data.card.label_values == (0, 1, 2)
    assert "no training point has: 8" in capsys.readouterr().err
    assert load_evaluation_data(tmp_path, data.card)[0].labels[:3].tolist() == [-1, -1, 2]
    scene[100:200, 3] = 9
    save_table(tmp_path / "test/scan.txt", scene)
    with pytest.raises(UserError, match=r"classes '8', '9', which the model is missing.*--ignore_labels 8,9"):
        load_training_data(tmp_path, PARTS)


@pytest.mark.parametrize(
    "names",
    [
        "ground\nlow shrub\nroof",
        "# classes\nground\nlow shrub\nroof\n",
        "Class names\r\nground\r\n\r\nlow shrub\r\nroof\r\n",
        "id name\n0 ground\n1 low shrub\n2 roof",
        "Survey of 2026\n2: roof\n0: ground\n1: low shrub\n7: wire",
        'name,id\nground,0\n"low shrub",1\nroof,2',
        "ground\nlow shrub\nroof\nwire\nbridge",
    ],
)
def test_class_names_file(tmp_path, rng, names):
    write_scenes(tmp_path, rng, names=names, file_count=2)
    assert load_training_data(tmp_path, PARTS).card.class_names == ("ground", "low shrub", "roof")


@pytest.mark.parametrize(
    ("labels", "names", "message"),
    [
        ((0, 1, 2), "1 storey house\n2 storey house\n3 storey house", "part of the names"),
        ((1, 2, 3), "1 storey house\n2 storey house\n3 storey house", "part of the names"),
        ((1, 2), "unclassified\nground\nlow vegetation", "3 class names do not fit the labels 1, 2"),
        ((-1, 0, 1), "ground\nshrub\nroof", "do not fit the labels -1, 0, 1"),
        ((0, 1), "Classes for site 4\nground\nroof", "do not fit"),
        ((0, 1, 2, 3), "0 ground\n1 shrub\n2 roof\nwire", "'wire' has no label"),
    ],
)
def test_ambiguous_class_names_are_rejected(tmp_path, rng, labels, names, message):
    write_scenes(tmp_path, rng, labels, names, file_count=2)
    with pytest.raises(UserError, match=message):
        load_training_data(tmp_path, PARTS)


def test_repeated_names_are_one_class(tmp_path, rng):
    write_scenes(tmp_path, rng, (2, 3, 4, 5))
    names = ["ground", "for\u00eat", "fore\u0302t", "for\u00eat"]
    data = load_training_data(tmp_path, PARTS, class_names=names)
    assert (data.card.class_names, data.card.label_values) == (("ground", "for\u00eat"), (2, 3))
    assert data.training.count_classes().tolist() == [300, 900]
    assert load_evaluation_data(tmp_path, data.card)[0].labels[:4].tolist() == [0, 1, 1, 1]
    data = load_training_data(tmp_path, PARTS, class_names=names, ignore_labels=4)
    assert data.training.clouds[0].labels[:4].tolist() == [0, 1, -1, 1]


def test_classes_match_by_name_before_value(tmp_path, rng):
    write_scenes(tmp_path / "a", rng, (0, 1, 2), "unlabeled\nground\nroof")
    card = load_training_data(tmp_path / "a", PARTS, ignore_labels=0).card
    renumbered = write_scenes(tmp_path / "b", rng, (0, 1, 2), "Roof\nunlabeled\nground")
    assert load_evaluation_data(renumbered, card, ignore_labels=0)[0].labels[:3].tolist() == [1, -1, 0]
    unnamed = write_scenes(tmp_path / "c", rng, (0, 1, 2))
    assert load_evaluation_data(unnamed, card)[0].labels[:3].tolist() == [-1, 0, 1]
    with pytest.raises(UserError, match="classes 'water', 'wire', which the model is missing"):
        load_evaluation_data(write_scenes(tmp_path / "d", rng, (0, 1, 2), "ground\nwater\nwire"), card)


def test_numbered_classes_match_by_number_or_position(tmp_path, rng):
    numbered_card = ModelCard("classification", ("0", "1"))
    save_clouds(tmp_path, ["numbers/1/a.npy", "numbers/2/a.npy", "words/ball/a.npy", "words/rod/a.npy"], rng)
    with pytest.raises(UserError, match="class '2', which the model is missing"):
        load_evaluation_data(tmp_path / "numbers", numbered_card)
    assert load_evaluation_data(tmp_path / "words", numbered_card).get_cloud_labels().tolist() == [0, 1]
    named_card = ModelCard("classification", ("ball", "rod"))
    assert load_evaluation_data((rng.random((2, 9, 3)), [1, 0]), named_card).get_cloud_labels().tolist() == [1, 0]


def test_two_spellings_of_a_directory_name_are_one_class(tmp_path, rng):
    save_clouds(tmp_path, ["train/caf\u00e9/0.npy", "train/bar/0.npy", "test/cafe\u0301/0.npy"], rng)
    assert load_training_data(tmp_path).validation.get_cloud_labels().tolist() == [1]


@pytest.mark.parametrize("is_directory", [False, True])
def test_class_names_order_string_labels(tmp_path, rng, is_directory):
    data = (rng.random((4, 9, 3)), ["ball", "ball", "rod", "rod"])
    if is_directory:
        save_clouds(tmp_path, ["ball/0.npy", "ball/1.npy", "rod/0.npy", "rod/1.npy"], rng)
        data = tmp_path
    loaded = load_training_data(data, class_names=["rod", "ball"], validation_data=(rng.random((1, 9, 3)), ["ball"]))
    assert loaded.card.class_names == ("rod", "ball")
    assert loaded.training.get_cloud_labels().tolist() == [1, 1, 0, 0]
    assert loaded.validation.get_cloud_labels().tolist() == [1]
    with pytest.raises(UserError, match="class_names is missing ball"):
        load_training_data(data, class_names=["rod", "sphere"])


def test_validation_data_may_be_a_directory(tmp_path, rng):
    save_clouds(tmp_path, ["a/0/x.npy", "a/1/x.npy", "b/1/y.npy"], rng)
    data = load_training_data(tmp_path / "a", validation_data=tmp_path / "b", class_names=["ball", "rod"])
    assert (data.card.class_names, data.validation.get_cloud_labels().tolist()) == (("ball", "rod"), [1])
    assert data.dataset.input_paths == (tmp_path / "a", tmp_path / "b")


def test_cloud_labels_that_mark_absence(rng):
    clouds = rng.random((6, 9, 3))
    assert load_training_data((clouds, [0, 0, 1, 1, -1, np.nan])).card.class_names == ("0", "1")
    assert load_training_data((clouds, [-1, 1] * 3)).training.count_classes().tolist() == [2, 2]
    with pytest.raises(UserError, match=r"must be integers or names, not 0\.5"):
        load_training_data((clouds, [0.5] * 6))


def test_arrays_with_categories_and_unequal_lengths(rng):
    clouds = [rng.random((10 + index, 3)) for index in range(4)]
    labels = [np.arange(10 + index) % 2 + 2 * (index % 2) for index in range(4)]
    data = load_training_data(({"points": clouds, "category": ["mug", "cap"] * 2}, labels), SEGMENTATION)
    assert data.card.categories == {"cap": (2, 3), "mug": (0, 1)}
    example = data.validation.sample_validation_example(0, 16)
    assert (example.labels >= 0).sum() == len(data.validation.clouds[0].labels)


@pytest.mark.parametrize("is_batched", [False, True])
def test_tf_dataset(rng, is_batched):
    import tensorflow as tf

    dataset = tf.data.Dataset.from_tensor_slices((rng.normal(size=(10, 20, 3)), ["b", "a"] * 5))
    data = load_training_data(dataset.batch(4) if is_batched else dataset)
    assert (data.card.class_names, len(data.training), len(data.validation)) == (("a", "b"), 8, 2)
    with pytest.raises(UserError, match="repeats forever"):
        load_training_data(dataset.repeat())


@pytest.mark.parametrize("ignore_labels", ["10", 10, ["10"], np.array([10]), 10.0])
def test_one_ignored_label_is_not_split_into_digits(tmp_path, rng, ignore_labels):
    write_scenes(tmp_path, rng, (0, 1, 10), file_count=2)
    assert load_training_data(tmp_path, PARTS, ignore_labels=ignore_labels).card.label_values == (0, 1)


def test_test_room_is_a_name_even_if_it_ends_in_txt(tmp_path, rng):
    write_scenes(tmp_path, rng)
    assert get_names(load_training_data(tmp_path, SCENES, test_rooms=["scan1.txt"]).split.validation) == ["scan1.txt"]
    with pytest.raises(UserError, match="contradict"):
        load_training_data(tmp_path, SCENES, test_rooms="scan1", test_area="all")


def test_minus_one_stored_as_uint32_is_no_class(tmp_path, rng):
    for index in range(2):
        save_clouds(tmp_path, [f"{index}.xyz"], rng, point_count=4)
        np.save(tmp_path / f"{index}_labels.npy", np.array([3, -1, 5, 3]).astype("uint32"))
    assert load_training_data(tmp_path, PARTS).training.clouds[0].labels.tolist() == [0, -1, 1, 0]


def test_one_label_field_applies_to_every_file(tmp_path, rng):
    for index in range(2):
        save_table(tmp_path / f"{index}.txt", create_scene(rng, (2, 6)), header="x y z classification")
    table = np.column_stack([create_scene(rng, (2, 6)), np.arange(600) % 2])
    save_table(tmp_path / "2.txt", table, header="x y z classification label")
    with pytest.raises(UserError, match=r"2\.txt has labels in both `label` and `classification`.*--label_field"):
        load_training_data(tmp_path, SCENES)
    assert load_training_data(tmp_path, SCENES, label_field="classification").card.label_values == (2, 6)
