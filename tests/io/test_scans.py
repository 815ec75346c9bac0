import struct

import laspy
import numpy as np
import pye57
import pyproj
import pytest

from pointnet_tf.errors import UserError
from pointnet_tf.io.labeled_output import write_labeled_cloud
from pointnet_tf.io.read import read_array, read_cloud
from tests.io.helpers import NORMALS, RGB, XYZ, create_labels, create_las, create_pcd, stack_fields, write_and_read

PCD_ENCODINGS = ["ascii", "binary", "binary_compressed"]
PCD_COORDINATES = dict(zip("xyz", XYZ.T.astype("<f4"), strict=True))
PACKED_RGB = (RGB @ [65536, 256, 1]).astype("<u4")
US_FOOT = 1200 / 3937


@pytest.mark.parametrize("encoding", PCD_ENCODINGS)
@pytest.mark.parametrize("packed", [PACKED_RGB | 0xFF000000, PACKED_RGB.view("<f4"), PACKED_RGB.astype("<f4")])
def test_pcd_fields(tmp_path, encoding, packed):
    normals = np.eye(3, dtype="<f4")[[2, 0, 0]]
    extras = {"_": np.zeros((3, 4), "u1"), "normal": normals, "rgb": packed, "id": np.arange(3) + 2**62}
    cloud = write_and_read(tmp_path / "a.pcd", create_pcd(encoding, PCD_COORDINATES | extras))
    np.testing.assert_array_equal(cloud.xyz, XYZ)
    np.testing.assert_array_equal(stack_fields(cloud), RGB)
    np.testing.assert_array_equal(stack_fields(cloud, NORMALS), normals)
    assert cloud.fields["id"].tolist() == extras["id"].tolist()


@pytest.mark.parametrize(("old", "new"), [(b" ", b"\t"), (b"\n", b" \r\n"), (b"COUNT 1 1 1\n", b""), (b"0.7", b".5")])
def test_pcd_text_variants(tmp_path, old, new):
    content = create_pcd("ascii", PCD_COORDINATES).replace(old, new, 1 if old == b"0.7" else -1)
    np.testing.assert_array_equal(write_and_read(tmp_path / "a.pcd", content).xyz, XYZ)


@pytest.mark.parametrize("encoding", PCD_ENCODINGS)
@pytest.mark.parametrize("declared_count", [4, 10**8, 10**12])
def test_pcd_with_too_few_points_is_rejected(tmp_path, encoding, declared_count):
    content = create_pcd(encoding, PCD_COORDINATES).replace(b"POINTS 3", b"POINTS %d" % declared_count)
    with pytest.raises(UserError, match=f"declares {declared_count} points"):
        write_and_read(tmp_path / "a.pcd", content)


def test_zeros_of_an_organized_pcd_are_invalid(tmp_path):
    xyz = np.vstack([XYZ, np.zeros((3, 3))]).astype("<f4")
    cloud = write_and_read(tmp_path / "a.pcd", create_pcd("binary", dict(zip("xyz", xyz.T, strict=True)), height=2))
    assert cloud.get_valid_mask().tolist() == [True] * 3 + [False] * 3


def create_sphere(point_count):
    directions = np.random.default_rng(0).normal(size=(point_count, 3))
    return directions / np.linalg.norm(directions, axis=1, keepdims=True)


@pytest.mark.parametrize("origin_count", [3, 30, 3000])
@pytest.mark.parametrize("center", [(0, 0, 8), (0, 0, 0)])
def test_points_at_an_isolated_origin_are_invalid(origin_count, center):
    points = np.vstack([create_sphere(500) + center, np.zeros((origin_count, 3))])
    assert read_array("scan", points).get_valid_mask().tolist() == [True] * 500 + [False] * origin_count


def test_an_origin_that_is_part_of_the_shape_is_valid():
    radii, angles = np.meshgrid(np.linspace(0, 1, 10), np.linspace(0, 2 * np.pi, 90))
    cone = np.stack([radii * np.cos(angles), radii * np.sin(angles), radii], -1).reshape(-1, 3)
    padded_grid = np.tile(np.indices((4, 4, 4)).reshape(3, -1).T, (20, 1))
    for points in (cone, padded_grid):
        assert read_array("shape", points).get_valid_mask().all()


def add_geotiff_keys(las, keys):
    entries = [value for key, code in keys.items() for value in (key, 0, 1, code)]
    data = struct.pack(f"<{4 + len(entries)}H", 1, 1, 0, len(keys), *entries)
    las.vlrs.append(laspy.VLR("LASF_Projection", 34735, "", data))


@pytest.mark.parametrize(
    ("crs", "expected"),
    [
        ({}, None),
        ({1024: 1, 3072: 32617}, (1, 1, 1)),
        ({1024: 1, 3072: 2264}, (US_FOOT,) * 3),
        ({1024: 1, 3072: 2264, 4096: 5703}, (US_FOOT, US_FOOT, 1)),
        ({1024: 1, 3072: 32617, 4099: 9002}, (1, 1, 0.3048)),
        ({1024: 1, 3072: 32617, 3076: 9003, 4096: 5703, 4099: 9003}, (US_FOOT,) * 3),
        ({1024: 1, 2048: 4269, 3072: 32767, 3076: 9002}, (0.3048,) * 3),
        ({1024: 2, 2048: 4326}, "geographic"),
        ("EPSG:2264", (US_FOOT,) * 3),
        ("EPSG:26917+6360", (1, 1, US_FOOT)),
        ("EPSG:4326+5703", "geographic"),
    ],
)
def test_las_units_are_read_and_survive_wide_classes(tmp_path, crs, expected):
    if isinstance(crs, str):
        las = create_las(XYZ, 6, "1.4")
        las.header.add_crs(pyproj.CRS(crs))
    else:
        las = create_las(XYZ)
        add_geotiff_keys(las, crs)
    las.write(tmp_path / "a.las")
    cloud = read_cloud(tmp_path / "a.las")
    write_labeled_cloud(tmp_path / "b.las", cloud, create_labels([2, 40, 6]))
    output = read_cloud(tmp_path / "b.las")
    for actual in (cloud, output):
        assert actual.is_geographic == (expected == "geographic")
        assert actual.meters_per_unit == (pytest.approx(expected) if isinstance(expected, tuple) else None)
    assert output.fields.get("label", output.fields["classification"]).tolist() == [2, 40, 6]


def test_withheld_points_are_invalid_and_keep_their_class(tmp_path):
    create_las(XYZ, withheld=[0, 1, 0], classification=[1, 7, 1]).write(tmp_path / "a.laz")
    cloud = read_cloud(tmp_path / "a.laz")
    assert cloud.get_valid_mask().tolist() == [True, False, True]
    assert cloud.nominal_color_range == 65535
    write_labeled_cloud(tmp_path / "b.laz", cloud, create_labels([2, -1, 6]))
    output = laspy.read(tmp_path / "b.laz")
    assert np.asarray(output.classification).tolist() == [2, 7, 6]
    assert output.original_classification.tolist() == [1, 7, 1]


@pytest.mark.parametrize(
    ("offset", "byte"), [(26, 0xE9), (58, 0xE9), (229, 0xE9), (249, 0xE9), (25, 0)], ids=lambda value: str(value)
)
def test_las_with_accents_or_version_1_0_can_be_labeled(tmp_path, offset, byte):
    las = create_las(XYZ, point_format=1)
    las.vlrs.append(laspy.VLR("vendor", 1, "description", b"\xe9data"))
    las.write(tmp_path / "a.las")
    content = bytearray((tmp_path / "a.las").read_bytes())
    content[offset] = byte
    write_labeled_cloud(tmp_path / "b.las", write_and_read(tmp_path / "a.las", content), create_labels([2, 5, 6]))
    output = laspy.read(tmp_path / "b.las")
    np.testing.assert_allclose(output.xyz, XYZ)
    assert output.vlrs[0].record_data == b"\xe9data"


@pytest.mark.parametrize("suffix", ["las", "laz"])
@pytest.mark.parametrize(("offset", "message"), [(107, "declares 100000000 points"), (100, "variable-length records")])
def test_las_counts_are_checked_from_the_header(tmp_path, suffix, offset, message):
    path = tmp_path / f"a.{suffix}"
    create_las(create_sphere(500)).write(path)
    content = bytearray(path.read_bytes())
    struct.pack_into("<I", content, offset, 10**8)
    with pytest.raises(UserError, match=message):
        write_and_read(path, content)


def test_large_laz_is_read_in_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr("pointnet_tf.io.las._CHUNK_POINT_COUNT", 64)
    las = create_las(create_sphere(500))
    las.write(tmp_path / "a.laz")
    np.testing.assert_array_equal(read_cloud(tmp_path / "a.laz").xyz, las.xyz)


def test_e57_scans_are_merged_in_their_poses(tmp_path):
    names = ["cartesianX", "cartesianY", "cartesianZ", "colorRed", "colorGreen", "colorBlue"]
    scan = dict(zip(names, [*XYZ.T, *RGB.T.astype(np.uint8)], strict=True))
    quarter_turn_about_z = np.array([1, 0, 0, 1]) / np.sqrt(2)
    with pye57.E57(str(tmp_path / "a.e57"), "w") as file:
        file.write_scan_raw(scan | {"cartesianInvalidState": np.array([0, 2, 0], np.int8)})
        file.write_scan_raw(scan, rotation=quarter_turn_about_z, translation=np.array([5e5, 0, 0]))
    cloud = read_cloud(tmp_path / "a.e57")
    assert cloud.get_valid_mask().tolist() == [True, False] + [True] * 4
    np.testing.assert_allclose(cloud.xyz[[0, 2]], XYZ[[0, 2]])
    np.testing.assert_allclose(cloud.xyz[3:], np.column_stack([5e5 - XYZ[:, 1], XYZ[:, 0], XYZ[:, 2]]), atol=1e-9)
    np.testing.assert_array_equal(stack_fields(cloud), np.vstack([RGB, RGB]))
    assert cloud.fields["scan_index"].tolist() == [0, 0, 0, 1, 1, 1]
    assert (cloud.meters_per_unit, cloud.format_up_axis, cloud.color_range) == ((1, 1, 1), "z", 255)


def test_e57_spherical_coordinates(tmp_path):
    libe57 = pye57.libe57
    records = {"sphericalRange": [2.0, 3.0], "sphericalAzimuth": [np.pi / 2, 0], "sphericalElevation": [0, np.pi / 2]}
    with pye57.E57(str(tmp_path / "a.e57"), "w") as file:
        image = file.image_file
        prototype = libe57.StructureNode(image)
        for name in records:
            prototype.set(name, libe57.FloatNode(image, 0.0))
        points = libe57.CompressedVectorNode(image, prototype, libe57.VectorNode(image, True))
        scan = libe57.StructureNode(image)
        scan.set("points", points)
        file.data3d.append(scan)
        arrays, buffers = file.make_buffers(records, 2)
        for name, values in records.items():
            arrays[name][:] = values
        writer = points.writer(buffers)
        writer.write(2)
        writer.close()
    np.testing.assert_allclose(read_cloud(tmp_path / "a.e57").xyz, [[0, 2, 0], [0, 0, 3]], atol=1e-12)


@pytest.mark.parametrize("nodata_height", [-9999, -32768])
def test_points_at_a_raster_nodata_height_are_invalid(nodata_height):
    points = np.random.default_rng(0).uniform(0, 50, (300, 3))
    points[200:, 2] = nodata_height
    assert read_array("raster", points).get_valid_mask().tolist() == [True] * 200 + [False] * 100
    points[:200, 2] = np.linspace(nodata_height + 1, 0, 200)
    assert read_array("millimeters", points).get_valid_mask().all()
