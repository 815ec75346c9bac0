import csv

import laspy
import numpy as np
import pyproj
import pytest
import trimesh

from pointnet_tf.errors import UserError
from pointnet_tf.io.cloud import Cloud, create_cloud
from pointnet_tf.io.labeled_output import write_labeled_cloud
from pointnet_tf.io.read import read_cloud
from tests.io.helpers import COLORS, RGB, XYZ, create_labels, create_las, stack_fields, write_and_read

CLOUD_SUFFIXES = [".ply", ".csv", ".las", ".laz"]


def generate_cloud(rng):
    """Return a cloud with a random subset of the fields that are hard to store, and some NaN points."""
    point_count = rng.integers(5, 200)
    xyz = rng.uniform(0, 100, (point_count, 3)) + rng.choice([0, 5e6], 3)
    xyz[1:][rng.random(point_count - 1) < 0.1] = np.nan
    words = np.array(["low plant", 'a "b", c', "two\nlines", "地面", "", "x" * 1500], np.dtypes.StringDType())
    fields = {
        "id": rng.integers(-(2**63), 2**63, point_count),
        "unsigned_id": rng.integers(0, 2**64, point_count, np.uint64),
        "medium_id": rng.integers(2**40, 2**41, point_count),
        "code": np.array([f"{number:03}" for number in range(point_count)], np.dtypes.StringDType()),
        "note": words[np.arange(point_count) % len(words)],
        "强度": rng.random(point_count),
        "高度": rng.random(point_count).astype(np.float16),
        "intensity": rng.random(point_count, np.float32) if rng.random() < 0.5 else rng.integers(0, 999, point_count),
        "return_number": rng.integers(0, 3, point_count),
        "gps_time": rng.uniform(0, 1e9, point_count),
        "is_edge": rng.random(point_count) < 0.5,
        "curvature": np.where(np.arange(point_count) % 2, np.nan, 0.25),
        "a_name_that_is_longer_than_las_allows_1": rng.integers(-9, 9, point_count, np.int8),
        "a_name_that_is_longer_than_las_allows_2": rng.integers(0, 999, point_count).astype(">u2"),
    }
    fields = {name: values for name, values in fields.items() if rng.random() < 0.7}
    return Cloud("scan", xyz, fields, faces=rng.integers(0, point_count, (7, 3)))


@pytest.mark.parametrize("seed", range(8))
def test_every_cloud_survives_any_sequence_of_output_formats(tmp_path, seed):
    rng = np.random.default_rng(seed)
    expected = generate_cloud(rng)
    is_valid = expected.get_valid_mask()
    cloud = expected
    tolerance = 0
    for step, suffix in enumerate([CLOUD_SUFFIXES[seed % 4], *rng.permutation(CLOUD_SUFFIXES)]):
        labels = np.where(is_valid, rng.integers(0, 3, len(cloud)), -1)
        path = tmp_path / f"{step}{suffix}"
        write_labeled_cloud(path, cloud, create_labels(labels, {0: "wall", 1: "=門", 2: "a b"}, are_class_indices=True))
        expected_faces = cloud.faces if suffix == ".ply" else None
        cloud = read_cloud(path)
        tolerance += 1e-7 if suffix in (".las", ".laz") else 0  # 100 units in 32-bit integers.
        np.testing.assert_array_equal(cloud.get_valid_mask(), is_valid)
        np.testing.assert_allclose(cloud.xyz[is_valid], expected.xyz[is_valid], rtol=0, atol=tolerance)
        np.testing.assert_array_equal(cloud.faces, expected_faces)
        np.testing.assert_array_equal(cloud.fields["label"], labels)
        for name, values in expected.fields.items():
            np.testing.assert_equal(cloud.fields[name].tolist(), values.tolist(), f"{name} in {path.name}")


def test_npy_has_one_label_per_point(tmp_path):
    write_labeled_cloud(tmp_path / "a.npy", Cloud("scan", XYZ), create_labels([2, -1, 6]))
    assert np.load(tmp_path / "a.npy").tolist() == [2, -1, 6]


def test_labeled_ply_is_a_standard_mesh(tmp_path):
    box = trimesh.creation.box()
    fields = dict.fromkeys(COLORS, np.arange(8, dtype=np.uint8)) | {"id": np.arange(8) + 2**62}
    write_labeled_cloud(tmp_path / "a.ply", Cloud("box", box.vertices, fields, box.faces), create_labels(range(8)))
    np.testing.assert_array_equal(trimesh.load_mesh(tmp_path / "a.ply", process=False).triangles, box.triangles)
    assert read_cloud(tmp_path / "a.ply").fields["original_red"].tolist() == list(range(8))


def test_csv_keeps_text_and_escapes_formulas(tmp_path):
    cloud = write_and_read(tmp_path / "a.csv", "x,y,z,code,count,label\n1.5,2,3,001,7,=1+1\n")
    write_labeled_cloud(tmp_path / "b.csv", cloud, create_labels([0], {0: "@wall"}))
    with (tmp_path / "b.csv").open(newline="") as file:
        assert list(csv.reader(file)) == [
            ["x", "y", "z", "code", "count", "original_label", "label", "label_name"],
            ["1.5", "2", "3", "001", "7", "'=1+1", "0", "'@wall"],
        ]


@pytest.mark.parametrize("colors", [RGB.astype(np.uint8), RGB / 255, RGB * 257])
def test_new_las_follows_version_1_4(tmp_path, colors):
    cloud = create_cloud("scan", dict(zip(("x", "y", "z", *COLORS), [*XYZ.T, *colors.T], strict=True)))
    write_labeled_cloud(tmp_path / "a.las", cloud, create_labels([2, 5, 6]))
    las = laspy.read(tmp_path / "a.las")
    assert (str(las.header.version), las.point_format.id, las.header.global_encoding.wkt) == ("1.4", 7, True)
    assert list(las.return_number) == list(las.number_of_returns) == [1, 1, 1]
    assert las.header.number_of_points_by_return[0] == 3
    assert las.classification.tolist() == [2, 5, 6]
    np.testing.assert_allclose([las.header.mins, las.header.maxs], [XYZ.min(0), XYZ.max(0)])
    np.testing.assert_array_equal(stack_fields(read_cloud(tmp_path / "a.las")), RGB * 257)


def test_class_indices_become_named_user_classes(tmp_path):
    labels = create_labels([2, 0, 1], {0: "ceiling", 1: "floor", 2: "wall"}, are_class_indices=True)
    write_labeled_cloud(tmp_path / "a.las", Cloud("scan", XYZ), labels)
    las = laspy.read(tmp_path / "a.las")
    (lookup,) = las.vlrs.get("ClassificationLookupVlr")
    assert las.classification.min() >= 64
    assert [lookup[code] for code in las.classification] == ["wall", "ceiling", "floor"]
    assert las.label.tolist() == [2, 0, 1]


def test_labels_beyond_the_las_classes_are_an_extra_dimension(tmp_path):
    create_las(XYZ, classification=[1, 2, 3]).write(tmp_path / "a.las")
    write_labeled_cloud(tmp_path / "b.las", read_cloud(tmp_path / "a.las"), create_labels([1000, -7, 0]))
    las = laspy.read(tmp_path / "b.las")
    assert las.label.tolist() == [1000, -7, 0]
    assert list(las.classification) == [1, 2, 3]


def test_upgrade_for_wide_classes_keeps_the_crs_and_every_dimension(tmp_path):
    dimensions = {"return_number": [1, 2, 3], "number_of_returns": [3, 3, 3], "synthetic": [0, 1, 0], "red": [1, 2, 3]}
    source = create_las(XYZ, scan_angle_rank=[-30, 0, 12], gps_time=[1.5, 2.5, 3.5], **dimensions)
    source.header.add_crs(pyproj.CRS("EPSG:32617"))
    source.write(tmp_path / "a.las")
    write_labeled_cloud(tmp_path / "b.las", read_cloud(tmp_path / "a.las"), create_labels([2, 40, 6]))
    las = laspy.read(tmp_path / "b.las")
    assert (las.point_format.id, las.header.global_encoding.wkt) == (7, True)
    assert [record.record_id for record in las.vlrs.get_by_id("LASF_Projection")] == [2112]
    assert las.header.parse_crs().to_epsg() == 32617
    assert las.classification.tolist() == [2, 40, 6]
    np.testing.assert_allclose(las.scan_angle * 0.006, [-30, 0, 12])
    for name in ("X", "Y", "Z", "gps_time", *dimensions):
        np.testing.assert_array_equal(las[name], source[name])


def test_labeling_a_result_again_keeps_every_earlier_label(tmp_path):
    cloud = Cloud("scan", XYZ)
    for label in range(1, 6):
        write_labeled_cloud(tmp_path / "a.las", cloud, create_labels([label] * 3))
        cloud = read_cloud(tmp_path / "a.las")
    labels = [values[0] for name, values in cloud.fields.items() if name.endswith("classification")]
    assert sorted(labels) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(("name", "message"), [("a.copc.laz", "COPC"), ("a.obj", "suffix must be one of")])
def test_unsupported_output_names_are_rejected(tmp_path, name, message):
    with pytest.raises(UserError, match=message):
        write_labeled_cloud(tmp_path / name, Cloud("scan", XYZ), create_labels([2, 5, 6]))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("predicted_value", [2, 64])
def test_las_version_depends_on_the_classes_of_the_model(tmp_path, predicted_value):
    create_las(XYZ).write(tmp_path / "input.las")
    labels = create_labels([predicted_value] * len(XYZ), {2: "ground", 64: "shed"})
    write_labeled_cloud(tmp_path / "a.las", read_cloud(tmp_path / "input.las"), labels)
    assert str(laspy.read(tmp_path / "a.las").header.version) == "1.4"
