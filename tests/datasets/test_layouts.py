"""The benchmarks' layouts, with the benchmark's contents and with a user's."""

import json

import numpy as np
import pytest
import trimesh

from pointnet_tf import UserError
from pointnet_tf.benchmark_metadata import MODELNET40, S3DIS, SHAPENET_SYNSETS
from pointnet_tf.card import ModelCard
from pointnet_tf.io import read
from pointnet_tf.tasks.registry import create_preprocessor
from tests.datasets.helpers import (
    CLASSIFICATION,
    PARTS,
    SCENES,
    SEGMENTATION,
    create_normalized_clouds,
    create_room,
    create_scene,
    get_names,
    load_evaluation_data,
    load_training_data,
    save_hdf5,
    save_table,
)

MODELNET10 = ("bathtub", "bed", "chair", "desk", "dresser", "monitor", "night_stand", "sofa", "table", "toilet")


def write_modelnet_hdf5(directory, rng, class_names, scale=1, **other_arrays):
    clouds = {split: scale * create_normalized_clouds(rng, 12) for split in ("train", "test")}
    for split, data in clouds.items():
        save_hdf5(directory / f"{split}0.h5", data=data, label=np.arange(12)[:, None] % 2, **other_arrays)
        (directory / f"{split}_files.txt").write_text(f"data\\modelnet40_ply_hdf5_2048\\{split}0.h5\r\n")
    (directory / "shape_names.txt").write_text("\n".join(class_names))
    return clouds


@pytest.mark.parametrize("class_names", [MODELNET40, MODELNET10])
def test_modelnet_hdf5_is_its_first_points_as_stored(tmp_path, rng, class_names):
    clouds = write_modelnet_hdf5(tmp_path, rng, class_names)
    data = load_training_data(tmp_path)
    assert data.dataset.is_benchmark
    assert data.card.class_names == class_names
    assert data.split.training[3].name == "train0.h5[3]"
    np.testing.assert_array_equal(data.training.sample_training_example(3, 16, rng).points, clouds["train"][3, :16])
    np.testing.assert_array_equal(data.validation.sample_validation_example(3, 16).points, clouds["test"][3, :16])
    with pytest.raises(UserError, match="stores 32 points per cloud, not 33"):
        load_training_data(tmp_path, num_point=33)
    with pytest.raises(UserError, match="--test_area does not apply"):
        load_training_data(tmp_path, test_area=5)


def test_modelnet_hdf5_normals_are_channels_on_request(tmp_path, rng):
    write_modelnet_hdf5(tmp_path, rng, MODELNET40, normal=np.tile(np.float32([0, 1, 0]), (12, 32, 1)))
    assert load_training_data(tmp_path).card.channels == ("x", "y", "z")
    data = load_training_data(tmp_path, channels="x,y,z,nx,ny,nz")
    assert data.training.sample_training_example(0, 16, rng).points[0, 3:].tolist() == [0, 1, 0]


@pytest.mark.parametrize(("class_names", "scale"), [(("ball", "rod"), 1), (("ball", "rod"), 900), (MODELNET40, 900)])
def test_own_hdf5_is_preprocessed_as_in_predict(tmp_path, rng, class_names, scale):
    write_modelnet_hdf5(tmp_path, rng, class_names, scale)
    data = load_training_data(tmp_path)
    assert not data.dataset.is_benchmark
    assert data.card.class_names == class_names
    expected = create_preprocessor(data.card).prepare(read.read_clouds(tmp_path / "test0.h5")[3])["points"]
    np.testing.assert_array_equal(data.validation.clouds[3].arrays["points"], expected)
    assert np.linalg.norm(expected, axis=1).max() == pytest.approx(1)
    first_points = data.training.clouds[3].arrays["points"][:16]
    assert not np.array_equal(data.training.sample_training_example(3, 16, rng).points, first_points)


@pytest.mark.parametrize("class_names", [MODELNET40, ("ball", "rod")])
def test_invalid_hdf5_is_reported_by_file(tmp_path, rng, class_names):
    clouds = write_modelnet_hdf5(tmp_path, rng, class_names)
    save_hdf5(tmp_path / "train0.h5", data=clouds["train"], label=np.where(np.arange(12) == 4, 77, 0))
    with pytest.raises(UserError, match=r"train0.h5, row 5: the label 77 is out of range"):
        load_training_data(tmp_path)
    (tmp_path / "train0.h5").write_bytes((tmp_path / "test0.h5").read_bytes()[:999])
    with pytest.raises(UserError, match=r"train0.h5 is truncated"):
        load_training_data(tmp_path)
    (tmp_path / "train0.h5").unlink()
    with pytest.raises(UserError, match=r"train0.h5 is missing, although train_files.txt lists it"):
        load_training_data(tmp_path)


@pytest.mark.parametrize(
    ("class_names", "extra_columns", "channels", "is_benchmark"),
    [
        (MODELNET40, [0, 1, 0], ("nx", "ny", "nz"), True),
        (MODELNET40, [], (), False),
        (("bed", "flower_pot"), [200, 30, 90], ("red", "green", "blue"), False),
    ],
)
def test_modelnet_text(tmp_path, rng, class_names, extra_columns, channels, is_benchmark):
    (tmp_path / "modelnet40_shape_names.txt").write_text("\n".join(class_names))
    for split, shapes in (("train", ["flower_pot_0001", "bed_0001"]), ("test", ["bed_0002"])):
        (tmp_path / f"modelnet40_{split}.txt").write_text("\n".join(shapes))
        for shape in shapes:
            extras = np.tile(extra_columns, (40, 1)) + (0 if is_benchmark else rng.integers(0, 50, (40, 1)))
            save_table(
                tmp_path / shape[:-5] / f"{shape}.txt", np.hstack([rng.normal(size=(40, 3)), extras]), delimiter=","
            )
    data = load_training_data(tmp_path)
    assert (data.card.channels[3:], data.dataset.is_benchmark) == (channels, is_benchmark)
    assert data.card.class_names[data.training.clouds[0].labels[0]] == "flower_pot"
    assert data.card.class_names[data.validation.clouds[0].labels[0]] == "bed"
    assert np.linalg.norm(data.training.clouds[0].arrays["points"][:, :3], axis=1).max() == pytest.approx(1)


def test_raw_modelnet_is_z_up_in_every_format(tmp_path):
    for name in ("door/train/door_0001", "door/test/door_0002", "bed/train/bed_0001"):
        (tmp_path / name).parent.mkdir(parents=True)
        trimesh.creation.box((1, 2, 10)).export(tmp_path / f"{name}.off")
    data = load_training_data(tmp_path)
    assert (data.card.class_names, data.card.up_axis, data.card.converts_up_axis) == (("bed", "door"), "z", False)
    extent = np.ptp(data.training.clouds[0].arrays["points"], axis=0)
    assert extent == pytest.approx(np.array([1, 2, 10]) / 5.12, rel=0.03)

    tuned = load_training_data(tmp_path, pretrained_card=ModelCard("classification", MODELNET40))
    assert (tuned.card.up_axis, tuned.card.files_up_axis) == ("y", "z")
    assert np.ptp(tuned.training.clouds[0].arrays["points"], axis=0).argmax() == 1


def write_shapenet_text(directory, rng, synset, has_normals, first_part):
    (directory / "train_test_split").mkdir()
    parts = np.arange(30) % 4
    for split in ("train", "val", "test"):
        list_path = directory / "train_test_split" / f"shuffled_{split}_file_list.json"
        list_path.write_text(json.dumps([f"shape_data/{synset}/{split}"]))
        xyz = rng.normal(size=(30, 3))
        if has_normals:
            normals = xyz / np.linalg.norm(xyz, axis=1, keepdims=True)
            save_table(directory / synset / f"{split}.txt", np.column_stack([xyz, normals, parts + first_part]))
        else:
            save_table(directory / synset / "points" / f"{split}.pts", xyz)
            save_table(directory / synset / "points_label" / f"{split}.seg", parts + 1)
    return parts


@pytest.mark.parametrize("has_normals", [False, True])
def test_shapenet_text(tmp_path, rng, has_normals):
    parts = write_shapenet_text(tmp_path, rng, SHAPENET_SYNSETS["Chair"], has_normals, first_part=12)
    data = load_training_data(tmp_path)
    assert (data.card.task, len(data.card.channels)) == ("parts", 6 if has_normals else 3)
    assert data.training.clouds[0].category == 4
    assert data.training.clouds[0].labels.tolist() == (parts + 12).tolist()
    if not has_normals:
        save_table(tmp_path / "03001627" / "points_label" / "val.seg", parts[:-1] + 1)
        with pytest.raises(UserError, match=r"val.seg has 29 labels, but .*val.pts has 30 points"):
            load_training_data(tmp_path)


def test_shape_in_two_official_lists_is_still_evaluated(tmp_path, rng):
    write_shapenet_text(tmp_path, rng, "03001627", True, first_part=12)
    (tmp_path / "train_test_split/shuffled_test_file_list.json").write_text('["a/03001627/train", "a/03001627/test"]')
    assert get_names(load_evaluation_data(tmp_path, load_training_data(tmp_path).card).records) == ["test", "train"]


@pytest.mark.parametrize("has_normals", [False, True])
@pytest.mark.parametrize("synset", ["00000001", SHAPENET_SYNSETS["Airplane"]])
def test_own_shapenet_text_has_its_own_category(tmp_path, rng, synset, has_normals):
    parts = write_shapenet_text(tmp_path, rng, synset, has_normals, first_part=0)
    (tmp_path / "synsetoffset2category.txt").write_text(f"Wall bracket\t{synset}\n")
    data = load_training_data(tmp_path, PARTS)
    assert data.card.categories == {"Wall bracket": (0, 1, 2, 3)}
    assert data.training.clouds[0].labels.tolist() == parts.tolist()


@pytest.mark.parametrize("is_official", [False, True])
def test_shapenet_hdf5(tmp_path, rng, is_official):
    directory = tmp_path / "hdf5_data"
    for split in ("train", "test"):
        parts = np.tile(np.arange(32) % 2, (3, 1))
        save_hdf5(
            directory / f"{split}.h5", data=create_normalized_clouds(rng, 3), label=np.zeros((3, 1), int), pid=parts
        )
        (directory / f"{split}_hdf5_file_list.txt").write_text(f"{split}.h5")
    categories = SHAPENET_SYNSETS if is_official else {"Bracket": "00000001"}
    (directory / "all_object_categories.txt").write_text("\n".join(map("\t".join, categories.items())))
    data = load_training_data(tmp_path, PARTS)
    assert (list(data.card.categories), data.card.num_classes) == (list(categories), 50 if is_official else 2)
    assert data.validation.clouds[2].labels.tolist() == parts[2].tolist()

    if is_official:
        save_table(tmp_path / "PartAnnotation/a.pts", rng.normal(5, 3, (50, 3)))
        save_table(tmp_path / "PartAnnotation/a.seg", np.ones(50))
        (tmp_path / "testing_ply_file_list.txt").write_text("a.pts a.seg 02773838\n")
        whole_shape = load_evaluation_data(tmp_path, data.card)[0]
        assert (whole_shape.category, whole_shape.labels.tolist()) == (1, [4] * 50)
        assert np.linalg.norm(whole_shape.arrays["points"], axis=1).max() == pytest.approx(1)


def test_s3dis_annotations_with_the_stray_character(tmp_path, rng, capsys):
    for room in ("Area_5/hallway_6", "Area_6/office_1"):
        for name in ("ceiling_1", "stairs_1", "chair_2"):
            save_table(tmp_path / room / "Annotations" / f"{name}.txt", create_room(rng, 200)[:, :6])
    ceiling_path = tmp_path / "Area_5/hallway_6/Annotations/ceiling_1.txt"
    ceiling_path.write_text(ceiling_path.read_text() + "1.0 0.5 3.0 185\x10187 182\n")
    counts = load_training_data(tmp_path).training.count_classes()
    assert (counts[0], counts[8], counts[12]) == (201, 200, 200)
    assert "ceiling_1.txt, line 201" in capsys.readouterr().err
    data = load_training_data(tmp_path, test_area="5", ignore_labels=["Clutter"])
    assert (data.training.count_classes().sum(), data.training.clouds.ignored_classes) == (400, [12])

    ceiling_path.write_text(ceiling_path.read_text() + "1.0 0.5\n")
    with pytest.raises(UserError, match=r"ceiling_1.txt, line 202: expected 6 values"):
        load_training_data(tmp_path)
    (tmp_path / "Area_5/empty_1/Annotations").mkdir(parents=True)
    with pytest.raises(UserError, match=r"empty_1.*empty room"):
        load_training_data(tmp_path)


def test_own_annotations_have_the_classes_of_their_file_names(tmp_path, rng):
    for room in ("Area_1/plot_1", "Area_6/plot_1"):
        for name in ("ground_1", "low_shrub_1", "low_shrub_2"):
            save_table(tmp_path / room / "Annotations" / f"{name}.txt", create_room(rng, 200)[:, :6])
    data = load_training_data(tmp_path, SCENES, block_size=4)
    assert data.card.class_names == ("ground", "low_shrub")
    assert data.training.count_classes().tolist() == [200, 400]
    assert get_names(data.split.validation) == ["Area_6_plot_1"]


def test_s3dis_npy_rooms_and_room_lists(tmp_path, rng):
    for name in ("office_1", "office_10", "office_2"):
        save_table(tmp_path / f"Area_6_{name}.npy", create_room(rng))
    with pytest.raises(UserError, match=r"none is left to train on.*--test_rooms"):
        load_training_data(tmp_path)
    with pytest.raises(UserError, match="area_6_attic"):
        load_training_data(tmp_path, test_rooms="Area_6_attic")
    (tmp_path / "list.txt").write_text("\ufeffdata/stanford_indoor3d/Area_6_office_1.npy\r\n\r\n")
    data = load_training_data(tmp_path, test_rooms=str(tmp_path / "list.txt"), stride=0.5)
    assert data.card.class_names == S3DIS
    assert (len(data.training), len(data.validation)) == (2 * 3, 2)
    assert data.training.sample_training_example(0, 50, rng).points.shape == (50, 9)
    with pytest.raises(UserError, match=r"trained on 1 clouds of the test set.*Area_6_office_2"):
        load_evaluation_data(tmp_path, data.card, test_rooms="Area_6_office_1,Area_6_office_2")


@pytest.mark.parametrize("difference", ["names", "colors", "heights"])
def test_own_npy_rooms_keep_their_classes_and_colors(tmp_path, rng, difference):
    for area in (1, 2, 6):
        room = create_room(rng)
        room[:, 3:6] /= 255 if difference == "colors" else 1
        room[:, 2] *= -1 if difference == "heights" else 1
        save_table(tmp_path / f"Area_{area}_office_1.npy", room)
    if difference == "names":
        (tmp_path / "class_names.txt").write_text("roof\nground\nshrub\n")
    data = load_training_data(tmp_path, SCENES, block_size=4, test_area=2)
    assert data.card.class_names == (("roof", "ground", "shrub") if difference == "names" else ("0", "1", "2"))
    assert get_names(data.split.validation) == ["Area_2_office_1"]
    assert data.training.sample_training_example(0, 500, rng).points[:, 3:6].mean() == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("path_format", ["0{}/0001_00012.npy", "Area_{}/00012.npy"])
def test_vkitti_ignores_label_13(tmp_path, rng, path_format):
    for fold in (1, 6):
        save_table(tmp_path / path_format.format(fold), create_room(rng, 1400, label_count=14))
    data = load_training_data(tmp_path)
    assert (data.card.class_names[0], data.card.block_size) == ("terrain", 3)
    assert data.training.count_classes().tolist() == [100] * 13
    for fold in (1, 6):
        save_table(tmp_path / path_format.format(fold), create_room(rng))
    assert load_training_data(tmp_path, SCENES).card.class_names == ("0", "1", "2")


@pytest.mark.parametrize("is_indoors", [True, False])
def test_s3dis_hdf5_blocks(tmp_path, rng, is_indoors):
    blocks = rng.random((3, 20, 9), "float32")
    labels = np.tile(np.arange(20) % 4, (3, 1))
    blocks[..., 2] += 3 * (labels == 0) * is_indoors
    save_hdf5(tmp_path / "ply_data_all_0.h5", data=blocks, label=labels)
    (tmp_path / "room_filelist.txt").write_text("Area_1_a\nArea_6_b\nArea_1_a\n")
    data = load_training_data(tmp_path, SCENES)
    assert data.card.class_names == (S3DIS if is_indoors else ("0", "1", "2", "3"))
    assert (len(data.training), len(data.validation)) == (2, 1)
    np.testing.assert_array_equal(data.validation.clouds[0].arrays["points"], blocks[1])
    np.testing.assert_array_equal(data.validation.clouds[0].labels, labels[1])
    points = load_training_data(tmp_path, SCENES, channels="x,y,z,room_z").validation.clouds[0].arrays["points"]
    np.testing.assert_array_equal(points, blocks[1][:, [0, 1, 2, 8]])


@pytest.mark.parametrize(
    ("training_name", "test_name"),
    [("train.h5", "test.h5"), ("training_objectdataset.h5", "test_objectdataset.h5"), ("train/a.h5", "Testing/a.h5")],
)
def test_hdf5_files_of_many_clouds(tmp_path, rng, training_name, test_name):
    for name, cloud_count in ((training_name, 6), (test_name, 3)):
        clouds = create_normalized_clouds(rng, cloud_count)
        save_hdf5(tmp_path / name, data=clouds, label=np.arange(cloud_count) % 3, mask=np.ones((cloud_count, 32)))
    data = load_training_data(tmp_path)
    assert (data.card.class_names, data.card.channels) == (("0", "1", "2"), ("x", "y", "z"))
    assert data.training.get_cloud_labels().tolist() == [0, 1, 2] * 2
    assert get_names(data.split.validation) == [f"{test_name}[{row}]" for row in range(3)]


def test_hdf5_blocks_of_few_points_with_point_labels(tmp_path, rng):
    for split in ("train", "test"):
        labels = rng.integers(0, 2, (4, 32))
        save_hdf5(tmp_path / split / "blocks.h5", data=create_normalized_clouds(rng, 4), label=labels)
    data = load_training_data(tmp_path, SCENES, block_size=3)
    assert len(data.training) == 4
    np.testing.assert_array_equal(data.validation.clouds[3].labels, labels[3])


def write_kitti_sequence(directory, rng, labels):
    for name in ("velodyne", "labels"):
        (directory / name).mkdir(parents=True)
    for name in ("calib", "poses", "times"):
        (directory / f"{name}.txt").write_text("1 0 0 0 0 1 0 0 0 0 1 0\n")
    for scan in range(2):
        scene = create_scene(rng, labels)
        np.column_stack([scene[:, :3], rng.random(600)]).astype("<f4").tofile(directory / f"velodyne/{scan:06}.bin")
        (scene[:, 3].astype("<u4") | 7 << 16).tofile(directory / f"labels/{scan:06}.label")


def test_semantic_kitti_has_the_official_classes_and_split(tmp_path, rng):
    for sequence in ("00", "08"):
        write_kitti_sequence(tmp_path / "sequences" / sequence, rng, (40, 0, 10, 252))
    (tmp_path / "sequences/11/velodyne").mkdir(parents=True)
    data = load_training_data(tmp_path, SEGMENTATION, block_size=4)
    assert (data.card.class_names, data.card.label_values) == (("car", "road"), (10, 40))
    assert get_names(data.split.validation) == [f"sequences/08/velodyne/00000{scan}.bin" for scan in range(2)]
    assert data.validation.clouds[0].labels[:4].tolist() == [1, -1, 0, 0]


def test_own_kitti_sequences_keep_their_labels_and_stay_whole(tmp_path, rng):
    for sequence in ("00", "01", "02"):
        write_kitti_sequence(tmp_path / "sequences" / sequence, rng, (0, 1, 2))
    data = load_training_data(tmp_path, SCENES, block_size=4)
    assert data.card.class_names == ("0", "1", "2")
    assert len(data.split.validation) == 2
    assert len({record.group for record in data.split.validation}) == 1


def test_pointcept_directory_is_one_scene(tmp_path, rng):
    for name in ("train/scene0", "train/scene1", "val/scene2"):
        room = create_room(rng)
        arrays = {
            "coord": room[:, :3],
            "color": room[:, 3:6].astype("uint8"),
            "segment": room[:, 6].astype("int16") - 1,
        }
        for key, array in (arrays | {"superpoint": np.arange(600)}).items():
            save_table(tmp_path / name / f"{key}.npy", array)
    data = load_training_data(tmp_path, SCENES, block_size=4)
    assert data.card.channels[3:6] == ("red", "green", "blue")
    assert data.training.count_classes().tolist() == [400, 400]
    save_table(tmp_path / "train/scene0/segment.npy", np.zeros(600, int))
    assert load_training_data(tmp_path, SCENES, block_size=4).training.count_classes().tolist() == [800, 200]


def test_real_subsets_are_recognized_as_benchmarks(reference_data_directory, extracted_data_directory):
    expected_sizes = {
        reference_data_directory / "data/modelnet_raw/ModelNet10": (20, 10),
        reference_data_directory / "data/modelnet_raw/modelnet40_normal_resampled": (4, 2),
        extracted_data_directory / "shapenet_part/hdf5_data": (257, 35),
        extracted_data_directory / "shapenet_part/shapenetcore_partanno_segmentation_benchmark_v0": (146, 19),
    }
    for directory, sizes in expected_sizes.items():
        data = load_training_data(directory, CLASSIFICATION)
        assert data.dataset.is_benchmark
        assert (len(data.training), len(data.validation)) == sizes
    raw, collected = (
        load_training_data(extracted_data_directory / "s3dis" / name, test_rooms="Area_6_hallway_3")
        for name in ("Stanford3dDataset_v1.2_Aligned_Version", "stanford_indoor3d")
    )
    assert raw.card.class_names == collected.card.class_names == S3DIS
    assert raw.validation.count_classes().tolist() == collected.validation.count_classes().tolist()
    assert len(raw.validation) == len(collected.validation)
