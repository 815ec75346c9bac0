import h5py
import numpy as np
import pye57
import pytest
import trimesh

from pointnet_tf.errors import UserError
from pointnet_tf.io.columns import infer_columns
from pointnet_tf.io.read import (
    list_cloud_files,
    read_array,
    read_cloud,
    read_clouds,
    read_table_summary,
    wrap_read_errors,
)
from tests.helpers import run_python
from tests.io.helpers import COLORS, RGB, ROWS, XYZ, create_las, create_pcd, create_ply, stack_fields, write_and_read


def write_every_format(directory, xyz, rgb):
    table = np.hstack([xyz, rgb])
    rows = [[*point, *color] for point, color in zip(xyz.tolist(), rgb.tolist(), strict=True)]
    np.save(directory / "rows.npy", table)
    np.save(directory / "fortran.npy", np.asfortranarray(table, ">f4"))
    np.save(directory / "records.npy", np.rec.fromarrays(table.T, names="x,y,z,r,g,b"))
    np.savez(directory / "table.npz", cloud=table)
    np.savez_compressed(directory / "fields.npz", points=xyz, colors=rgb, metadata={"ignored": "pickle"})
    with h5py.File(directory / "axes.h5", "w") as file:
        file.update(dict(zip("XYZRGB", table.T, strict=True)))
    np.savetxt(directory / "a.xyz", table)
    np.savetxt(directory / "a.csv", table[:, ::-1], delimiter=";", header="B;G;R;Z;Y;X", comments="")
    np.savetxt(directory / "a.off", table, header=f"COFF\n{len(table)} 0 0", comments="")
    np.savetxt(directory / "a.obj", table, "v" + " %.9g" * 6)
    properties = ["float x", "float y", "float z", *(f"uchar {name}" for name in COLORS)]
    for format_name in ("ascii", "binary_little_endian", "binary_big_endian"):
        (directory / f"{format_name}.ply").write_bytes(create_ply(format_name, [("vertex", properties, "3f3B", rows)]))
    fields = dict(zip("xyz", xyz.T.astype("<f4"), strict=True)) | {"rgb": (rgb @ [65536, 256, 1]).astype("<u4")}
    for encoding in ("ascii", "binary", "binary_compressed"):
        (directory / f"{encoding}.pcd").write_bytes(create_pcd(encoding, fields))
    for suffix in ("las", "laz"):
        create_las(xyz, **dict(zip(COLORS, rgb.T, strict=True))).write(directory / f"a.{suffix}")
    trimesh.PointCloud(xyz, rgb.astype(np.uint8)).export(directory / "a.glb")
    names = ["cartesianX", "cartesianY", "cartesianZ", "colorRed", "colorGreen", "colorBlue"]
    with pye57.E57(str(directory / "a.e57"), "w") as file:
        file.write_scan_raw(dict(zip(names, [*xyz.T, *rgb.T.astype(np.uint8)], strict=True)))
    return sorted(directory.iterdir())


@pytest.mark.parametrize("seed", range(6))
def test_the_same_numbers_give_the_same_cloud_in_every_format(tmp_path, seed):
    rng = np.random.default_rng(seed)
    point_count = rng.integers(30, 300)
    origin_count = 10 * (seed % 2)
    xyz = rng.integers(-800, 800, (point_count, 3)) / 8 + [0, 0, 2000]  # Exact in float32 and in millimeters.
    xyz[:origin_count] = 0
    rgb = rng.integers(0, 256, (point_count, 3))
    for path in write_every_format(tmp_path, xyz, rgb):
        cloud = read_cloud(path)
        np.testing.assert_allclose(cloud.xyz[origin_count:], xyz[origin_count:], rtol=0, atol=1e-9, err_msg=path.name)
        np.testing.assert_array_equal(stack_fields(cloud), rgb, path.name)
        np.testing.assert_array_equal(cloud.get_valid_mask(), np.arange(point_count) >= origin_count, path.name)
        assert cloud.up_axis is None


def test_a_truncated_file_of_every_format_with_a_size_is_rejected(tmp_path):
    rng = np.random.default_rng(0)
    for path in write_every_format(tmp_path, rng.normal(size=(99, 3)), rng.integers(0, 256, (99, 3))):
        if path.suffix in (".xyz", ".csv", ".obj"):
            continue
        with pytest.raises(UserError, match=path.name):
            write_and_read(path, path.read_bytes()[:-61])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("a.las", "not LAS"),
        ("a.pcd", "no complete PCD header"),
        ("a.e57", "not E57"),
        ("a.bin", "not a KITTI scan"),
        ("a.npy", "not an NPY file"),
        ("a.npz", "not NPZ"),
        ("a.h5", "not HDF5"),
        ("a.doc", "no suffix of a point cloud"),
    ],
)
def test_text_under_another_suffix_is_rejected(tmp_path, name, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        write_and_read(tmp_path / name, ROWS[:48])


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.ones((6, 40)), "transpose it"),
        (np.ones((9, 2)), "one row of x, y, z per point"),
        (np.ones((0, 3)), "no points"),
        (np.array([{}], object), "pickled objects"),
    ],
)
def test_invalid_arrays_are_rejected(tmp_path, array, message):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(UserError, match=message):
        read_cloud(tmp_path / "a.npy")


def test_hdf5_of_many_clouds_has_fields_per_cloud(tmp_path):
    path = tmp_path / "a.h5"
    with h5py.File(path, "w") as file:
        file["data"] = np.stack([np.hstack([XYZ + offset, RGB]) for offset in range(2)])
        file["label"] = [[0], [1]]
        file["mask"] = [[1, 2, 3], [4, 5, 6]]
    first, second = read_clouds(path)
    assert list(first.fields) == [*COLORS, "mask"]
    np.testing.assert_array_equal(second.xyz, XYZ + 1)
    assert second.fields["mask"].tolist() == [4, 5, 6]
    with pytest.raises(UserError, match="contains 2 clouds"):
        read_cloud(path)


def test_labels_beside_a_table_leave_its_last_column_alone(tmp_path):
    np.savez(tmp_path / "a.npz", points=np.hstack([XYZ, RGB]), labels=["a", "b", "c"])
    assert infer_columns([read_table_summary(tmp_path / "a.npz")], needs_label=True)[3:] == COLORS
    assert read_cloud(tmp_path / "a.npz").fields["labels"].tolist() == ["a", "b", "c"]


@pytest.mark.parametrize(("row_count", "message"), [(2 * 10**9, "more than the limit"), (4 * 10**8, "truncated")])
def test_hdf5_size_is_checked_from_the_header(tmp_path, row_count, message):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("points", (row_count, 3), "f4", chunks=True)
    with pytest.raises(UserError, match=message):
        read_cloud(tmp_path / "a.h5")


def test_pointcept_scene_is_one_cloud(tmp_path):
    arrays = {"coord": XYZ, "color": RGB.astype(np.uint8), "strength": np.ones((3, 1)), "segment": np.array([4, 5, -1])}
    for name, array in arrays.items():
        np.save(tmp_path / f"{name}.npy", array)
    path = tmp_path / "coord.npy"
    cloud = read_cloud(path)
    assert list(cloud.fields) == [*COLORS, "intensity", "segment"]
    assert cloud.fields["segment"].tolist() == [4, 5, -1]
    assert read_table_summary(path) is None
    assert set(list_cloud_files(path)) == set(tmp_path.iterdir())
    np.save(tmp_path / "segment.npy", np.zeros(4))
    with pytest.raises(UserError, match=r"segment.npy has shape \(4,\)"):
        read_cloud(path)


@pytest.mark.parametrize(
    ("colors", "expected"),
    [(RGB.astype("u1"), (255, None)), (RGB.astype("u2"), (None, 65535)), (RGB, (None, 255)), (RGB / 255, (None, 1))],
)
def test_color_depth_follows_from_the_type(colors, expected):
    cloud = read_array("scan", np.rec.fromarrays([*XYZ.T, *colors.T], names="x,y,z,r,g,b"))
    assert (cloud.color_range, cloud.nominal_color_range) == expected


def test_memory_error_is_not_reported_as_corruption(tmp_path):
    with pytest.raises(UserError, match=r"^out of memory while reading"), wrap_read_errors(tmp_path / "a.obj"):
        np.empty(2**60, np.uint8)


def test_common_formats_import_no_heavy_library(tmp_path):
    np.save(tmp_path / "a.npy", XYZ)
    np.savetxt(tmp_path / "a.xyz", XYZ)
    trimesh.creation.box().export(tmp_path / "a.ply")
    program = (
        "import pathlib, sys; import pointnet_tf.io.labeled_output; from pointnet_tf.io.read import read_cloud\n"
        "print(*sorted(len(read_cloud(path)) for path in pathlib.Path(sys.argv[1]).iterdir()))\n"
        "print(*{'h5py', 'keras', 'laspy', 'pyproj', 'scipy', 'tensorflow', 'trimesh'} & sys.modules.keys())"
    )
    assert run_python("-c", program, tmp_path).stdout.split() == ["3", "3", "8"]


def test_real_files(reference_data_directory):
    clouds = {path.name: read_cloud(path) for path in (reference_data_directory / "data" / "user_files").iterdir()}
    expected_counts = {
        "bunny.pcd": 397,
        "bunny.ply": 8171,
        "fuze.obj": 502,
        "fuze.ply": 502,
        "autzen.pts": 10,
        "simple.laz": 1065,
        "kitti_000008.bin": 17238,
    }
    assert {name: len(clouds[name]) for name in expected_counts} == expected_counts
    assert stack_fields(clouds["autzen.pts"])[0].tolist() == [52, 70, 64]
    assert clouds["points_agisoft.xyz"].xyz[0, 1] == 5648349.895035
    assert clouds["autzen_trim.laz"].meters_per_unit == (0.3048,) * 3
    assert 0.5 < clouds["table_scene_mug_stereo_textured.pcd"].get_valid_mask().mean() < 0.9
    np.testing.assert_array_equal(clouds["simple.las"].xyz, clouds["simple.laz"].xyz)
