"""Small inputs, and writers that are independent of the package."""

import struct

import laspy
import numpy as np

from pointnet_tf.io.columns import ColumnHints
from pointnet_tf.io.output_columns import PointLabels
from pointnet_tf.io.read import read_cloud

XYZ = np.array([[1.5, -2.25, 3], [0.125, 5, -6], [7, 8.5, 1000.75]])
RGB = np.array([[255, 0, 12], [3, 200, 40], [9, 9, 9]])
ROWS = "1.5 -2.25 3 255 0 12\n0.125 5 -6 3 200 40\n7 8.5 1000.75 9 9 9\n"
COLORS = ("red", "green", "blue")
NORMALS = ("nx", "ny", "nz")
PLY_HEADER = (
    "ply\nformat ascii 1.0\nelement vertex {}\n"
    + "".join(f"property float {name}\n" for name in ("x", "y", "z", *COLORS))
    + "end_header\n"
)


def write_and_read(path, content, **hints):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_cloud(path, ColumnHints(**hints))


def stack_fields(cloud, names=COLORS):
    return np.stack([cloud.fields[name] for name in names], 1)


def create_labels(values, names=None, are_class_indices=False):
    values = np.asarray(values, np.int32)
    colors = np.zeros((len(values), 3), np.uint8)
    return PointLabels(values, values != -1, colors, names or {}, are_class_indices)


def create_ply(format_name, elements):
    """`elements` has (name, [property declarations], struct format of a row or a function of the row, rows)."""
    header = ["ply", f"format {format_name} 1.0"]
    body = b""
    for name, properties, row_format, rows in elements:
        header += [f"element {name} {len(rows)}", *(f"property {declaration}" for declaration in properties)]
        for row in rows:
            if format_name == "ascii":
                body += " ".join(map(str, row)).encode() + b"\n"
            else:
                byte_order = ">" if format_name == "binary_big_endian" else "<"
                body += struct.pack(byte_order + (row_format(row) if callable(row_format) else row_format), *row)
    return "\n".join([*header, "end_header\n"]).encode() + body


def create_pcd(encoding, fields, height=1):
    """`fields` has each array [N] or [N, count] by name."""
    arrays = [values.reshape(len(values), -1) for values in fields.values()]
    point_count = len(arrays[0])
    header = [
        "VERSION 0.7",
        "FIELDS " + " ".join(fields),
        "SIZE " + " ".join(str(array.itemsize) for array in arrays),
        "TYPE " + " ".join(array.dtype.kind.upper() for array in arrays),
        "COUNT " + " ".join(str(array.shape[1]) for array in arrays),
        f"WIDTH {point_count // height}\nHEIGHT {height}\nPOINTS {point_count}\nDATA {encoding}\n",
    ]
    if encoding == "ascii":
        rows = [[value for array in arrays for value in array[index].tolist()] for index in range(point_count)]
        body = "".join(" ".join(map(repr, row)) + "\n" for row in rows).encode()
    elif encoding == "binary":
        body = b"".join(array[index].tobytes() for index in range(point_count) for array in arrays)
    else:
        data = b"".join(array.tobytes() for array in arrays)
        runs = [data[start : start + 32] for start in range(0, len(data), 32)]
        literals = b"".join(bytes([len(run) - 1]) + run for run in runs)  # Valid LZF without back references.
        body = struct.pack("<II", len(literals), len(data)) + literals
    return "\n".join(header).encode() + body


def create_las(xyz, point_format=3, version="1.2", **dimensions):
    las = laspy.create(point_format=point_format, file_version=version)
    las.header.scales = [0.001] * 3
    las.header.offsets = np.floor(xyz.min(0))
    las.x, las.y, las.z = xyz.T
    for name, values in dimensions.items():
        las[name] = values
    return las
