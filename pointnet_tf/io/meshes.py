"""OFF, OBJ and STL meshes. The vertices keep the file's order."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pointnet_tf.card import COLORS, NORMALS, XYZ
from pointnet_tf.errors import UserError
from pointnet_tf.io.cloud import Cloud, create_cloud, create_truncation_error
from pointnet_tf.io.columns import ColumnHints
from pointnet_tf.io.numeric_lines import NumericLines, parse_numeric_lines, split_nonblank_lines
from pointnet_tf.io.polygons import triangulate_polygons

# Some ModelNet files have no line break after the keyword: OFF3514 3546 0.
_OFF_HEADER = re.compile(r"\s*(?:ST)?(C?)(N?)(C?)OFF\s*(\d+)\s+(\d+).*\n", re.IGNORECASE)
_STL_HEADER_SIZE = 84
_MAX_STL_PADDING = 4096  # Some exporters append a line break or pad to a block. More suggests a wrong count.
_STL_TRIANGLE = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("attributes", "<u2")])


def read_clouds(path: Path, hints: ColumnHints) -> list[Cloud]:
    """Return the one cloud of an OFF, OBJ or STL file."""
    read_mesh = {".off": _read_off, ".obj": _read_obj, ".stl": _read_stl}[path.suffix.lower()]
    return [read_mesh(path)]


def _read_mesh_text(path: Path) -> str:
    """Only numbers are parsed, so comments and names may be in any encoding."""
    return path.read_text(encoding="utf-8-sig", errors="surrogateescape")


def _parse_vectors(path: Path, lines: Sequence[str], description: str) -> NumericLines:
    vectors = parse_numeric_lines(path, lines, description)
    if (vectors.lengths < 3).any():
        number = int(np.argmax(vectors.lengths < 3)) + 1
        raise UserError(f"{path} is truncated or corrupt: {description} {number} has fewer than three values")
    return vectors


def _name_columns(names: Sequence[str], vectors: NumericLines) -> dict[str, np.ndarray]:
    """Name the leading columns of `vectors`, for as many triples of `names` as every line has."""
    column_count = min(len(names), vectors.lengths.min() // 3 * 3)
    return dict(zip(names, vectors.get_leading_columns(column_count).T, strict=False))


def _read_off(path: Path) -> Cloud:
    text = re.sub(r"#.*", "", _read_mesh_text(path))
    if not (header := _OFF_HEADER.match(text)):
        raise UserError(f"{path} does not start with OFF and its counts; is its suffix wrong?")
    vertex_count = int(header[4])
    line_count = vertex_count + int(header[5])
    if not vertex_count:
        raise UserError(f"{path} contains no points")
    lines = split_nonblank_lines(text[header.end() :])
    truncation_error = create_truncation_error(path, line_count, "vertices and faces")
    if len(lines) < line_count:
        raise truncation_error
    names = XYZ + (NORMALS if header[2] else ()) + (COLORS if header[1] or header[3] else ())
    vertices = _parse_vectors(path, lines[:vertex_count], "vertex")
    if vertices.lengths[-1] < len(names) <= vertices.lengths[0]:
        raise truncation_error
    columns = _name_columns(names, vertices)

    # A face is its number of corners, their indices, and an optional color.
    polygons = parse_numeric_lines(path, lines[vertex_count:line_count], "face")
    starts = polygons.get_starts()
    corner_counts = polygons.values[starts]
    if not ((corner_counts >= 0) & (corner_counts < polygons.lengths)).all():
        raise truncation_error
    corner_counts = corner_counts.astype(np.int64)
    faces = triangulate_polygons(path, corner_counts, polygons.gather_lists(starts + 1, corner_counts))
    return create_cloud(str(path), columns, faces=faces, format_up_axis="z")


def _find_obj_statements(text: str, keyword: str) -> list[str]:
    return re.findall(rf"\n[ \t]*{keyword}[ \t]+([^#\n]*)", text)


def _read_obj(path: Path) -> Cloud:
    text = "\n" + _read_mesh_text(path).replace("\\\n", " ")
    vertex_lines = _find_obj_statements(text, "v")
    if not vertex_lines:
        raise UserError(f"{path} contains no vertices; is its suffix wrong?")
    columns = _name_columns(XYZ + COLORS, _parse_vectors(path, vertex_lines, "vertex"))

    face_text = "\n".join(_find_obj_statements(text, "f"))
    normal_lines = _find_obj_statements(text, "vn")
    # Normals are per vertex unless a corner, vertex/texture/normal, has different indices for the two.
    if len(normal_lines) == len(vertex_lines) and not re.search(r"(?<!\S)(-?\d++)/[-\d]*+/(?!\1\b)", face_text):
        columns |= _name_columns(NORMALS, _parse_vectors(path, normal_lines, "normal"))

    face_lines = re.sub(r"/\S*", "", face_text).split("\n") if face_text else []
    corners, corner_counts = parse_numeric_lines(path, face_lines, "face")
    if (corner_counts < 3).any():
        raise UserError(f"{path} is truncated or corrupt: a face has fewer than three corners")
    if (corners < 0).any():
        # A negative index counts back from the last vertex above its face.
        is_vertex = np.array(re.findall(r"\n[ \t]*([vf])[ \t]", text)) == "v"
        preceding_counts = np.repeat(np.cumsum(is_vertex)[~is_vertex], corner_counts)
        corners = np.where(corners < 0, corners + preceding_counts + 1, corners)
    return create_cloud(str(path), columns, faces=triangulate_polygons(path, corner_counts, corners - 1))


def _read_stl(path: Path) -> Cloud:
    content = path.read_bytes()
    triangle_count = int.from_bytes(content[_STL_HEADER_SIZE - 4 : _STL_HEADER_SIZE], "little")
    # A binary header may start with `solid` too, so the size decides first.
    extra_byte_count = len(content) - _STL_HEADER_SIZE - triangle_count * _STL_TRIANGLE.itemsize
    if 0 <= extra_byte_count <= _MAX_STL_PADDING:
        xyz = np.frombuffer(content, _STL_TRIANGLE, triangle_count, _STL_HEADER_SIZE)["corners"].reshape(-1, 3)
    elif content.lstrip(b"\xef\xbb\xbf \t\r\n")[:5].lower() == b"solid" and b"endsolid" in content[-1000:].lower():
        lines = re.findall(r"\n[ \t]*vertex[ \t]+(.*)", _read_mesh_text(path).lower())
        if not lines or len(lines) % 3:
            raise UserError(f"{path} is empty or corrupt: its {len(lines)} vertices do not form triangles")
        xyz = _parse_vectors(path, lines, "vertex").get_leading_columns(3)
    else:
        raise UserError(f"{path} is truncated or is not STL: its size does not fit its header")
    return Cloud(str(path), xyz.astype(np.float64), faces=np.arange(len(xyz)).reshape(-1, 3), format_up_axis="z")
