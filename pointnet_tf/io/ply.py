"""PLY clouds and meshes."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pointnet_tf.card import COLORS, IGNORED, XYZ
from pointnet_tf.errors import UserError, format_names
from pointnet_tf.io.cloud import Cloud, create_cloud
from pointnet_tf.io.columns import ColumnHints
from pointnet_tf.io.field_encoding import ENCODING_KEYWORD, decode_fields
from pointnet_tf.io.fields import get_canonical_field_name
from pointnet_tf.io.ply_elements import Element, ListValues, read_elements
from pointnet_tf.io.polygons import triangulate_polygons

_FACE_LIST_NAMES = ("vertex_indices", "vertex_index")
_MAX_VECTOR_LENGTH = 16  # A longer list is a descriptor or a set of views rather than a few fields.


def read_clouds(path: Path, hints: ColumnHints) -> list[Cloud]:
    """Return the one cloud of a PLY file. Integer properties of its faces, such as labels, move to the vertices."""
    elements, comments = read_elements(path)
    vertex = _find_vertex_element(path, elements)
    columns = dict(vertex.scalars)
    for name, (lengths, entries) in vertex.lists.items():
        if 0 < lengths[0] <= _MAX_VECTOR_LENGTH and (lengths == lengths[0]).all():
            columns |= {f"{name}_{index}": values for index, values in enumerate(entries.reshape(vertex.count, -1).T)}
    prefix = f"{ENCODING_KEYWORD} "
    encoding = "".join(comment.removeprefix(prefix) for comment in comments if comment.startswith(prefix))
    cloud = create_cloud(str(path), decode_fields(columns, encoding))

    face = next((element for element in elements if element.name == "face" and element.lists), None)
    if not face:
        return [cloud]
    polygons = next(
        (face.lists[name] for name in _FACE_LIST_NAMES if name in face.lists), next(iter(face.lists.values()))
    )
    cloud = cloud.replace(faces=triangulate_polygons(path, *polygons))
    face_fields = {}
    for own_name, values in face.scalars.items():
        name = get_canonical_field_name(own_name)
        is_label = name not in (*cloud.fields, *XYZ, *COLORS, "alpha", "flags") and (np.floor(values) == values).all()
        if is_label and cloud.faces is not None:
            face_fields[name] = _vote_on_vertices(values, polygons, len(cloud))
    return [cloud.replace(fields={**cloud.fields, **face_fields})]


def _find_vertex_element(path: Path, elements: Sequence[Element]) -> Element:
    """Return the element `vertex`, or else the only one with x, y and z."""
    candidates = [element for element in elements if element.name == "vertex"] or [
        element for element in elements if set(XYZ) <= set(map(get_canonical_field_name, element.scalars))
    ]
    if len(candidates) == 1:
        return candidates[0]
    names = format_names(element.name for element in candidates or elements)
    if candidates:
        raise UserError(f"{path} has several elements with x, y and z ({names}); name the one to read `vertex`")
    raise UserError(
        f"{path} contains no points" + (f": none of its elements ({names}) has x, y and z" if names else "")
    )


def _vote_on_vertices(face_values: np.ndarray, polygons: ListValues, vertex_count: int) -> np.ndarray:
    """Return each vertex's most frequent value among its faces, [N]. A vertex of no face is `IGNORED`."""
    distinct_values, value_indices = np.unique(face_values, return_inverse=True)
    votes = polygons.entries.astype(np.int64) * len(distinct_values) + np.repeat(value_indices, polygons.lengths)
    votes, vote_counts = np.unique(votes, return_counts=True)
    vertices, value_indices = np.divmod(votes, len(distinct_values))
    order = np.lexsort((-vote_counts, vertices))
    selected_indices = order[np.unique(vertices[order], return_index=True)[1]]
    vertex_values = np.full(vertex_count, IGNORED, np.int64)
    vertex_values[vertices[selected_indices]] = distinct_values[value_indices[selected_indices]]
    return vertex_values
