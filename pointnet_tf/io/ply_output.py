"""Writing binary PLY."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from pointnet_tf.io.atomic_write import CHUNK_ROW_COUNT, open_atomically
from pointnet_tf.io.cloud import Cloud
from pointnet_tf.io.field_encoding import ENCODING_KEYWORD, encode_fields
from pointnet_tf.io.output_columns import get_output_columns
from pointnet_tf.io.ply_elements import PLY_TYPES

_MAX_COMMENT_LENGTH = 200  # Common readers have a fixed buffer for a header line.
_FACE_DTYPE = np.dtype([("corner_count", "u1"), ("corners", "<i4", 3)])


def write_ply(
    path: Path, cloud: Cloud, added_columns: Mapping[str, np.ndarray] | None = None, comments: Sequence[str] = ()
) -> None:
    """Write a cloud's coordinates in double precision, its fields and its faces.

    Args:
        added_columns: Further fields [N]. A field of the cloud with the same name gets the prefix `original_`.
        comments: Single lines for the header.
    """
    columns, encoding = encode_fields(get_output_columns(cloud, added_columns or {}), has_64_bit_integers=False)
    codes = [values.dtype.str[1:] for values in columns.values()]
    header = ["ply", "format binary_little_endian 1.0", *(f"comment {comment}" for comment in comments)]
    for chunk in itertools.batched(encoding, _MAX_COMMENT_LENGTH, strict=False):
        header.append(f"comment {ENCODING_KEYWORD} {''.join(chunk)}")
    header.append(f"element vertex {len(cloud)}")
    header += [f"property {PLY_TYPES[code]} {name}" for name, code in zip(columns, codes, strict=True)]
    if cloud.faces is not None:
        header += [f"element face {len(cloud.faces)}", "property list uchar int vertex_indices"]

    with open_atomically(path) as file:
        file.write("\n".join([*header, "end_header\n"]).encode("ascii", "backslashreplace"))
        for start in range(0, len(cloud), CHUNK_ROW_COUNT):
            chunk_columns = [values[start : start + CHUNK_ROW_COUNT] for values in columns.values()]
            file.write(np.rec.fromarrays(chunk_columns, formats=[f"<{code}" for code in codes]).tobytes())
        if cloud.faces is not None:
            faces = np.empty(len(cloud.faces), _FACE_DTYPE)
            faces["corner_count"] = 3
            faces["corners"] = cloud.faces
            file.write(faces.tobytes())
