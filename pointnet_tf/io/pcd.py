"""PCL's PCD format: ASCII, binary and binary_compressed."""

import re
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pointnet_tf.card import COLORS
from pointnet_tf.errors import UserError, import_extra
from pointnet_tf.io.cloud import Cloud, check_point_count, create_cloud, create_truncation_error
from pointnet_tf.io.columns import ColumnHints
from pointnet_tf.io.numeric_lines import convert_to_declared_type, parse_numeric_lines, split_nonblank_lines
from pointnet_tf.io.origin_points import get_origin_mask

MAX_HEADER_SIZE = 65536
MAX_LZF_RATIO = 100  # LZF expands three bytes to at most 264.
_DATA_LINE = re.compile(rb"[\r\n][ \t]*DATA[ \t]+(ascii|binary_compressed|binary)[ \t]*(\r\n|\r|\n|$)", re.IGNORECASE)
_PADDING = "_"


class _Field(NamedTuple):
    name: str
    dtype: np.dtype
    value_count: int


def read_clouds(path: Path, hints: ColumnHints) -> list[Cloud]:
    """Return the one cloud of a PCD file. In an organized cloud, points at the origin are invalid."""
    content = path.read_bytes().removeprefix(b"\xef\xbb\xbf")
    data_line = _DATA_LINE.search(content, 0, MAX_HEADER_SIZE)
    header_text = content[: data_line.start()].decode(errors="backslashreplace") if data_line else ""
    header = {tokens[0].upper(): tokens[1:] for line in header_text.splitlines() if (tokens := line.split())}
    if not data_line or not header.keys() & {"FIELDS", "COLUMNS"} or not header.keys() & {"POINTS", "WIDTH"}:
        raise UserError(f"{path} has no complete PCD header; is it truncated, or is its suffix wrong?")
    height = int(header.get("HEIGHT", ["1"])[0])
    point_count = int(header["POINTS"][0]) if "POINTS" in header else int(header["WIDTH"][0]) * height
    check_point_count(path, point_count)
    if point_count <= 0:
        raise UserError(f"{path} contains no points")

    fields = _parse_fields(path, header)
    read_body = {b"ascii": _read_ascii, b"binary": _read_binary, b"binary_compressed": _read_compressed}
    arrays = read_body[data_line[1].lower()](path, memoryview(content)[data_line.end() :], fields, point_count)
    columns: dict[str, np.ndarray] = {}
    colors = {}
    for field, components in zip(fields, arrays, strict=True):
        if field.name.lower() in ("rgb", "rgba") and field.dtype.itemsize == 4 and field.value_count == 1:
            colors = _unpack_colors(components[0])
        elif field.name != _PADDING and field.value_count == 1:
            columns[field.name] = components[0]
        elif field.name != _PADDING:
            columns |= {f"{field.name}_{index}": values for index, values in enumerate(components)}
    cloud = create_cloud(str(path), columns | colors)
    if height > 1 and (is_origin := get_origin_mask(cloud.xyz)).sum() > 1:
        cloud = cloud.replace(is_invalid=is_origin)
    return [cloud]


def _parse_fields(path: Path, header: Mapping[str, list[str]]) -> list[_Field]:
    names = header.get("FIELDS") or header["COLUMNS"]
    sizes = header.get("SIZE", ["4"] * len(names))
    types = header.get("TYPE", ["F"] * len(names))
    counts = header.get("COUNT", ["1"] * len(names))
    if not len(names) == len(sizes) == len(types) == len(counts):
        raise UserError(f"{path} is corrupt: FIELDS, SIZE, TYPE and COUNT in its header differ in length")
    return [
        _Field(name, np.dtype(f"<{kind.lower()}{size}"), int(count))
        for name, size, kind, count in zip(names, sizes, types, counts, strict=True)
    ]


def _read_ascii(path: Path, body: memoryview, fields: Sequence[_Field], point_count: int) -> list[list[np.ndarray]]:
    """Return the components, each [N], of each of `fields`, as the two binary readers do."""
    lines = split_nonblank_lines(str(body, "utf-8"))
    if len(lines) != point_count:
        raise UserError(f"{path} declares {point_count} points but contains {len(lines)}; is it truncated?")
    numbers = parse_numeric_lines(path, lines, "point")
    width = sum(field.value_count for field in fields)
    if (numbers.lengths != width).any():
        index = int(np.argmax(numbers.lengths != width))
        raise UserError(
            f"{path} is truncated or corrupt: point {index + 1} has {numbers.lengths[index]} of {width} values"
        )
    columns = enumerate(numbers.get_leading_columns(width).T)
    return [
        [
            convert_to_declared_type(values, field.dtype, lines, index)
            for _, (index, values) in zip(range(field.value_count), columns, strict=False)
        ]
        for field in fields
    ]


def _get_point_size(fields: Sequence[_Field]) -> int:
    return sum(field.dtype.itemsize * field.value_count for field in fields)


def _read_binary(path: Path, body: memoryview, fields: Sequence[_Field], point_count: int) -> list[list[np.ndarray]]:
    if len(body) < point_count * _get_point_size(fields):
        raise create_truncation_error(path, point_count)
    dtype = np.dtype([(str(index), field.dtype, (field.value_count,)) for index, field in enumerate(fields)])
    records = np.frombuffer(body, dtype, point_count)
    return [list(records[str(index)].T) for index in range(len(fields))]


def _read_compressed(
    path: Path, body: memoryview, fields: Sequence[_Field], point_count: int
) -> list[list[np.ndarray]]:
    """The uncompressed data has each field's values for all points in turn."""
    compressed_size, size = struct.unpack_from("<II", body)
    compressed = body[8 : 8 + compressed_size]
    is_size_possible = len(compressed) == compressed_size and size <= MAX_LZF_RATIO * compressed_size
    if not is_size_possible or size != point_count * _get_point_size(fields):
        raise create_truncation_error(path, point_count)
    data = import_extra("lzf", "lidar").decompress(bytes(compressed), size)
    if data is None or len(data) != size:
        raise create_truncation_error(path, point_count)
    arrays = []
    offset = 0
    for field in fields:
        values = np.frombuffer(data, field.dtype, point_count * field.value_count, offset)
        arrays.append(list(values.reshape(point_count, -1).T))
        offset += values.nbytes
    return arrays


def _unpack_colors(packed: np.ndarray) -> dict[str, np.ndarray]:
    """Unpack 0xAARRGGBB, which is an integer, the bits of a float32, or an integer that is declared as a float."""
    if packed.dtype.kind == "f":
        # As bits, a color is a tiny, huge or NaN float, and never an integer of this size.
        is_integer = ((packed >= 0) & (packed < 2**32) & (np.floor(packed) == packed)).all()
        packed = packed if is_integer else packed.astype(np.float32).view(np.uint32)
    bits = packed.astype(np.uint32)
    return {name: (bits >> shift).astype(np.uint8) for name, shift in zip(COLORS, (16, 8, 0), strict=True)}
