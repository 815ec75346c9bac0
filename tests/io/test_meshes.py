import re

import numpy as np
import pytest
import trimesh

from pointnet_tf.errors import UserError
from pointnet_tf.io.read import list_cloud_files, read_cloud
from pointnet_tf.io.surface import sample_surface
from tests.io.helpers import NORMALS, PLY_HEADER, ROWS, XYZ, create_ply, stack_fields, write_and_read

PLY_FORMATS = ["ascii", "binary_little_endian", "binary_big_endian"]
COORDINATES = ["float x", "float y", "float z"]
# A square of area 9 in the plane z = 0, and a triangle of area 1 in the plane z = 5.
VERTICES = [(0, 0, 0), (3, 0, 0), (3, 3, 0), (0, 3, 0), (0, 0, 5), (2, 0, 5), (0, 1, 5)]
VERTEX_LINES = "".join(f"{x} {y} {z}\n" for x, y, z in VERTICES)
OBJ_VERTICES = re.sub(r"(?m)^(?=.)", "v ", VERTEX_LINES)


def create_mixed_ply(format_name):
    properties = ["list uchar int vertex_indices", "short label"]
    faces = ("face", properties, lambda row: f"B{row[0]}ih", [(4, 0, 1, 2, 3, 7), (3, 4, 5, 6, 2)])
    return create_ply(format_name, [("vertex", COORDINATES, "3f", VERTICES), faces])


MESHES = {
    "glued.off": f"OFF7 2 0\n{VERTEX_LINES}4 0 1 2 3\n3 4 5 6\n",
    "pentagon.off": f"OFF\n# caf\xe9\n7 2 0\n{VERTEX_LINES}5 0 1 2 3 3 255 0 0\n3 4 5 6\n".encode("latin-1"),
    "textured.obj": OBJ_VERTICES + "vt 0 0\nf 1/1 2/1 3/1 4/1\ng b\nf -3//1 -2//1 -1//1\n",
    "continued.obj": OBJ_VERTICES + "f 1 2 \\\n3 4\nf 5 6 7",
    **{f"{format_name}.ply": create_mixed_ply(format_name) for format_name in PLY_FORMATS},
    "trailing_newline.ply": create_mixed_ply("binary_little_endian") + b"\n",
    "crlf_header.ply": create_mixed_ply("binary_little_endian").replace(b"end_header\n", b"end_header\r\n"),
    "cr.ply": create_mixed_ply("ascii").replace(b"\n", b"\r"),
    "latin1_comment.ply": create_mixed_ply("ascii").replace(b"element v", b"comment end_header \xe9\nelement v"),
}


@pytest.mark.parametrize("name", MESHES)
def test_meshes_keep_their_vertices_and_are_sampled_by_area(tmp_path, name):
    mesh = write_and_read(tmp_path / name, MESHES[name])
    np.testing.assert_array_equal(mesh.xyz, VERTICES)
    samples = sample_surface(mesh, 4000)
    assert (samples.xyz[:, 2] > 4).mean() == pytest.approx(0.1, abs=0.02)
    assert samples.xyz[samples.xyz[:, 2] < 1].mean(0) == pytest.approx([1.5, 1.5, 0], abs=0.06)
    np.testing.assert_allclose(samples.fields["nz"], 1)


def test_sampling_omits_faces_with_an_invalid_vertex(tmp_path):
    mesh = write_and_read(tmp_path / "a.off", MESHES["glued.off"].replace("2 0 5", "nan 0 5"))
    assert not sample_surface(mesh, 100).xyz[:, 2].any()
    with pytest.raises(UserError, match="no surface"):
        sample_surface(mesh.replace(xyz=np.ones((7, 3))), 100)


@pytest.mark.parametrize("file_type", ["stl", "stl_ascii"])
def test_stl_has_the_corners_of_each_triangle(tmp_path, file_type):
    box = trimesh.creation.box([1, 2, 4])
    mesh = write_and_read(tmp_path / "a.stl", box.export(file_type=file_type))
    np.testing.assert_array_equal(mesh.xyz[mesh.faces], box.triangles)


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.off", "COFF\n1 0 0\n1 2 3 255 0 9 255\n", {"red": 255, "green": 0, "blue": 9}),
        ("a.off", "NOFF\n1 0 0\n1 2 3 0 0 1\n", {"nx": 0, "ny": 0, "nz": 1}),
        ("a.obj", "vn 0 0 1\nv 1 2 3\n", {"nx": 0, "ny": 0, "nz": 1}),
        ("a.obj", "v 1 2 3\nvn 0 0 1\n" * 3 + "f 1//2 2//2 3//3\n", {}),
    ],
)
def test_vertex_colors_and_normals(tmp_path, name, content, expected):
    assert {name: values[0] for name, values in write_and_read(tmp_path / name, content).fields.items()} == expected


@pytest.mark.parametrize("format_name", PLY_FORMATS)
def test_ply_face_labels_move_to_the_vertices(tmp_path, format_name):
    assert (
        write_and_read(tmp_path / "a.ply", create_mixed_ply(format_name)).fields["label"].tolist() == [7] * 4 + [2] * 3
    )
    rows = [(3, 0, 1, 2, 5), (3, 0, 2, 3, 9), (3, 0, 3, 4, 9)]
    faces = ("face", ["list uchar int vertex_index", "int label"], "B4i", rows)
    content = create_ply(format_name, [("vertex", COORDINATES, "3f", VERTICES), faces])
    assert write_and_read(tmp_path / "a.ply", content).fields["label"].tolist() == [9, 5, 5, 9, 9, -1, -1]


@pytest.mark.parametrize("format_name", PLY_FORMATS)
@pytest.mark.parametrize(
    "elements",
    [
        [("vertex", COORDINATES, "3f", XYZ), ("face", [], "", []), ("camera", ["float view_px"], "f", [(0,)])],
        [("testing", COORDINATES, "3f", XYZ)],
        [
            (
                "vertex",
                ["float x", "list uchar ushort views", "double y", "float z"],
                lambda row: f"fB{row[1]}Hdf",
                [(x, count, *range(count), y, z) for (x, y, z), count in zip(XYZ, (2, 0, 5), strict=True)],
            )
        ],
    ],
    ids=["pcl", "other_element_name", "vertex_lists"],
)
def test_ply_layouts(tmp_path, elements, format_name):
    cloud = write_and_read(tmp_path / "a.ply", create_ply(format_name, elements))
    np.testing.assert_array_equal(cloud.xyz, XYZ)
    assert not cloud.fields
    assert cloud.faces is None


@pytest.mark.parametrize("format_name", PLY_FORMATS)
def test_ply_properties_keep_their_types(tmp_path, format_name):
    properties = [*COORDINATES, "uchar red", "uchar green", "uchar blue", "uint64 id", "list uchar float normal"]
    row = (1, 2, 3, 4, 5, 6, 2**63 + 1, 3, 0, 0, 1)
    cloud = write_and_read(tmp_path / "a.ply", create_ply(format_name, [("vertex", properties, "3f3BQB3f", [row])]))
    assert cloud.color_range == 255
    assert cloud.fields["id"].tolist() == [2**63 + 1]
    assert stack_fields(cloud, NORMALS).tolist() == [[0, 0, 1]]


INVALID_MESHES = {
    "text.ply": (ROWS, "no complete PLY header"),
    "short.ply": (PLY_HEADER.format(4) + ROWS, "truncated"),
    "long.ply": (PLY_HEADER.format(2) + ROWS, "declares 2 points but contains 3"),
    "cut.ply": (PLY_HEADER.format(3) + ROWS[:-9], "truncated"),
    "cut_list.ply": (create_mixed_ply("binary_little_endian")[:-3], "truncated"),
    "type.ply": (PLY_HEADER.format(3).replace("float y", "real y") + ROWS, "line 5"),
    "no_points.ply": (create_ply("ascii", [("camera", ["float px"], "f", [(0,)])]), "elements (camera)"),
    "absurd.ply": (PLY_HEADER.format(10**15).replace("ascii", "binary_little_endian") + "x" * 99, "truncated"),
    "absurd.off": ("OFF\n999999999999 5 0\n0 0 0\n", "truncated"),
    "face.off": ("OFF\n3 1 0\n0 0 0\n1 0 0\n0 1 0\n3 0 1 7\n", "vertex that does not exist"),
    "face.obj": ("v 0 0 0\nv 1 0 0\nf 1 2 7\n", "vertex that does not exist"),
    "cut.obj": (OBJ_VERTICES + "f 1 2", "fewer than three corners"),
    "absurd.stl": (bytes(80) + b"\xff" * 4, "truncated"),
    "text.glb": (ROWS, "not GLB"),
    "draco.gltf": ('{"extensionsRequired": ["KHR_draco_mesh_compression"]}', "export it uncompressed"),
}


@pytest.mark.parametrize("name", INVALID_MESHES)
def test_invalid_meshes_are_rejected_with_their_cause(tmp_path, name):
    content, message = INVALID_MESHES[name]
    with pytest.raises(UserError, match=f"{name}.*{re.escape(message)}"):
        write_and_read(tmp_path / name, content)


@pytest.mark.parametrize("suffix", ["glb", "gltf"])
def test_gltf_instances_are_in_their_world_transforms(tmp_path, suffix):
    scene = trimesh.Scene()
    scene.graph.update("parent", matrix=trimesh.transformations.translation_matrix([10, 0, 0]))
    box = trimesh.creation.box()
    scene.add_geometry(box, geom_name="box", parent_node_name="parent", transform=np.diag([-2.0, 2, 2, 1]))
    scene.graph.update("second", geometry="box")
    path = tmp_path / f"a.{suffix}"
    scene.export(path)
    cloud = read_cloud(path)
    assert [cloud.xyz.min(0).tolist(), cloud.xyz.max(0).tolist()] == [[-0.5, -1, -1], [11, 1, 1]]
    assert trimesh.Trimesh(cloud.xyz, cloud.faces).volume == pytest.approx(9)  # The mirrored box faces outward.
    assert (cloud.format_up_axis, cloud.meters_per_unit) == ("y", (1, 1, 1))
    assert set(list_cloud_files(path)) == set(tmp_path.iterdir())


@pytest.mark.parametrize("trailer", [b"\r\n", bytes(340)])
def test_binary_stl_with_trailing_bytes(tmp_path, trailer):
    box = trimesh.creation.box([1, 2, 4])
    mesh = write_and_read(tmp_path / "a.stl", box.export(file_type="stl") + trailer)
    np.testing.assert_array_equal(mesh.xyz[mesh.faces], box.triangles)
