"""glTF and GLB scenes, which are in meters and y-up by specification."""

import json
import urllib.parse
from pathlib import Path
from typing import Any

import numpy as np

from pointnet_tf.card import COLORS, XYZ
from pointnet_tf.errors import UserError
from pointnet_tf.io.cloud import Cloud, check_point_count, create_cloud
from pointnet_tf.io.columns import ColumnHints

_COMPRESSION_EXTENSIONS = {"KHR_draco_mesh_compression", "EXT_meshopt_compression", "KHR_meshopt_compression"}
_GLB_HEADER_SIZE = 20  # With the length and type of the first chunk, which is the JSON document.


def _read_document(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        if path.suffix.lower() == ".gltf":
            return json.load(file)
        header = file.read(_GLB_HEADER_SIZE)
        if header[:4] != b"glTF" or int.from_bytes(header[8:12], "little") > path.stat().st_size:
            raise UserError(f"{path} is truncated or is not GLB: its size does not fit its header")
        return json.loads(file.read(int.from_bytes(header[12:16], "little")))


def list_files(path: Path) -> list[Path]:
    """Return `path` and the files of its external buffers."""
    uris = [buffer.get("uri", "data:") for buffer in _read_document(path).get("buffers", ())]
    return [path, *(path.parent / urllib.parse.unquote(uri) for uri in uris if not uri.startswith("data:"))]


def read_clouds(path: Path, hints: ColumnHints) -> list[Cloud]:
    """Return the meshes and point sets of the default scene as one cloud, each in its node's world transform."""
    import trimesh

    document = _read_document(path)
    if extensions := _COMPRESSION_EXTENSIONS.intersection(document.get("extensionsRequired", ())):
        raise UserError(f"{path} is compressed with {extensions.pop()}, which is not read; export it uncompressed")
    check_point_count(path, max((accessor["count"] for accessor in document.get("accessors", ())), default=0))
    if missing := [buffer_path for buffer_path in list_files(path) if not buffer_path.is_file()]:
        raise UserError(f"{path} needs its buffer {missing[0]}, which is missing")
    scene = trimesh.load_scene(path, file_type=path.suffix.lower()[1:], process=False, skip_materials=True)
    instances = []
    for node in scene.graph.nodes_geometry:
        transform, name = scene.graph[node]
        if isinstance(scene.geometry[name], trimesh.Trimesh | trimesh.PointCloud):
            instances.append((scene.geometry[name], transform))
    if not instances:
        raise UserError(f"{path} contains no points")
    check_point_count(path, sum(len(geometry.vertices) for geometry, _ in instances))

    vertices = []
    faces = []
    vertex_count = 0
    for geometry, transform in instances:
        vertices.append(np.asarray(geometry.vertices) @ transform[:3, :3].T + transform[:3, 3])
        if isinstance(geometry, trimesh.Trimesh) and len(geometry.faces):
            # A mirroring transform reverses the winding, and so would flip the normals.
            winding = -1 if np.linalg.det(transform[:3, :3]) < 0 else 1
            faces.append(np.asarray(geometry.faces)[:, ::winding] + vertex_count)
        vertex_count += len(geometry.vertices)
    columns = dict(zip(XYZ, np.concatenate(vertices).T, strict=True))
    colors = [values for geometry, _ in instances if (values := _get_vertex_colors(geometry)) is not None]
    if len(colors) == len(instances):
        columns |= dict(zip(COLORS, np.concatenate(colors).T, strict=True))
    all_faces = np.concatenate(faces) if faces else None
    return [create_cloud(str(path), columns, faces=all_faces, format_up_axis="y", meters_per_unit=(1.0, 1.0, 1.0))]


def _get_vertex_colors(geometry: Any) -> np.ndarray | None:
    """Return uint8 [N, 3], or None if the geometry has no color per vertex."""
    import trimesh

    visual = geometry.visual
    colors = visual.vertex_colors if visual.kind == "vertex" else getattr(visual, "vertex_attributes", {}).get("color")
    if colors is None or len(colors) != len(geometry.vertices):
        return None
    return np.asarray(trimesh.visual.color.to_rgba(colors))[:, :3]
