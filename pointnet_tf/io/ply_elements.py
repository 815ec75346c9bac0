"""The PLY container: a header that declares elements and their properties, and an ASCII or binary body."""

import dataclasses
import re
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pointnet_tf.errors import UserError
from pointnet_tf.io.cloud import check_point_count, create_truncation_error
from pointnet_tf.io.numeric_lines import convert_to_declared_type, parse_numeric_lines, split_nonblank_lines
from pointnet_tf.io.polygons import get_group_offsets

# The types of the specification, by NumPy's code.
PLY_TYPES = {
    "i1": "char",
    "u1": "uchar",
    "i2": "short",
    "u2": "ushort",
    "i4": "int",
    "u4": "uint",
    "f4": "float",
    "f8": "double",
}
_TYPE_CODES = {name: code for code, name in PLY_TYPES.items()} | {
    np.dtype(code).name: code for code in [*PLY_TYPES, "i8", "u8", "f2"]
}
_BYTE_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
_END_OF_HEADER = re.compile(rb"[\r\n][ \t]*end_header[ \t]*")


class ListValues(NamedTuple):
    """The values of a list property: the length of each item's list [N], and all entries in sequence."""

    lengths: np.ndarray
    entries: np.ndarray


@dataclasses.dataclass(frozen=True)
class Property:
    """A declared property. `length_dtype` is None for a scalar."""

    name: str
    dtype: np.dtype
    length_dtype: np.dtype | None


@dataclasses.dataclass
class Element:
    """A declared element, and once it is read, the `scalars` [count] and `lists` of its properties by name."""

    name: str
    count: int
    properties: list[Property] = dataclasses.field(default_factory=list)
    scalars: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    lists: dict[str, ListValues] = dataclasses.field(default_factory=dict)


def read_elements(path: Path) -> tuple[list[Element], list[str]]:
    """Return the nonempty elements of a PLY file, and the text of its comments."""
    content = path.read_bytes().removeprefix(b"\xef\xbb\xbf")
    end = _END_OF_HEADER.search(content) if content[:3].lower() == b"ply" else None
    if not end:
        raise UserError(f"{path} has no complete PLY header; is it truncated, or is its suffix wrong?")
    # Comments may be in any encoding. Escapes keep names that are not UTF-8 distinct.
    header_lines = [line.decode(errors="backslashreplace") for line in content[: end.start()].splitlines()]
    format_name, elements = _parse_header(path, header_lines)
    elements = [element for element in elements if element.count and element.properties]

    if format_name == "ascii":
        lines = split_nonblank_lines(content[end.end() :].decode())
        del content
        start = 0
        for element in elements:
            _read_ascii_element(path, element, lines[start : start + element.count])
            start += element.count
        if len(lines) > start and len(elements) == 1 and len(lines[start].split()) == len(elements[0].properties):
            raise UserError(f"{path} declares {start} points but contains {len(lines)}; correct its header")
    else:
        # If the header's lines end in CR alone, a line feed after the last one is the first byte of the body.
        has_crlf = content.startswith(b"\n", end.start()) and content.startswith(b"\r\n", end.end())
        offset = end.end() + (2 if has_crlf else 1)
        for element in elements:
            offset = _read_binary_element(path, element, content, offset)
        if len(content) - offset > 2 and content[offset:].strip(b"\0\r\n \x1a"):
            raise UserError(f"{path} is corrupt: it has {len(content) - offset} more bytes than its header declares")
    return elements, [line.removeprefix("comment ") for line in header_lines if line.startswith("comment ")]


def _parse_header(path: Path, lines: Sequence[str]) -> tuple[str, list[Element]]:
    format_name = ""
    elements: list[Element] = []
    for number, line in enumerate(lines[1:], 2):
        match line.split():
            case ["format", name, *_] if name in _BYTE_ORDERS:
                format_name = name
            case ["element", name, count] if format_name and count.isdecimal():
                elements.append(Element(name, int(count)))
            case ["property", "list", length_type, value_type, *tokens] if (
                elements and {length_type, value_type} <= _TYPE_CODES.keys()
            ):
                dtypes = [_get_dtype(format_name, name) for name in (value_type, length_type)]
                elements[-1].properties.append(Property(" ".join(tokens), *dtypes))
            case ["property", value_type, *tokens] if elements and value_type in _TYPE_CODES:
                elements[-1].properties.append(Property(" ".join(tokens), _get_dtype(format_name, value_type), None))
            case ["format" | "element" | "property", *_]:
                raise UserError(f"{path}, line {number}: {line.strip()[:60]!r} is not a valid line of a PLY header")
    return format_name, elements


def _get_dtype(format_name: str, type_name: str) -> np.dtype:
    return np.dtype(_BYTE_ORDERS[format_name] + _TYPE_CODES[type_name])


def _create_truncation_error(path: Path, element: Element) -> UserError:
    return create_truncation_error(path, element.count, f"items of {element.name}")


def _read_ascii_element(path: Path, element: Element, lines: Sequence[str]) -> None:
    if len(lines) < element.count:
        raise _create_truncation_error(path, element)
    numbers = parse_numeric_lines(path, lines, element.name)
    positions = numbers.get_starts()
    stops = positions + numbers.lengths
    for index, declared in enumerate(element.properties):
        if (positions >= stops).any():
            raise _create_truncation_error(path, element)
        values = numbers.values[positions]
        positions += 1
        if declared.length_dtype is None:
            column_index = None if element.lists else index
            element.scalars[declared.name] = convert_to_declared_type(values, declared.dtype, lines, column_index)
            continue
        if not ((values >= 0) & (values <= stops - positions)).all():
            raise _create_truncation_error(path, element)
        lengths = values.astype(np.int64)
        element.lists[declared.name] = ListValues(lengths, numbers.gather_lists(positions, lengths))
        positions += lengths
    if not element.lists and (positions < stops).any():
        number = int(np.argmax(positions < stops)) + 1
        raise UserError(f"{path} is corrupt: {element.name} {number} has more values than the header declares")


def _read_binary_element(path: Path, element: Element, content: bytes, offset: int) -> int:
    """Read `element` at `offset` in `content`, and return the offset of the next one."""
    if offset + element.count * _get_min_item_size(element) > len(content):
        raise _create_truncation_error(path, element)
    check_point_count(path, element.count)
    try:
        return _read_uniform_items(element, content, offset) or _read_varying_items(element, content, offset)
    except struct.error, IndexError:
        raise _create_truncation_error(path, element) from None


def _scan_list_lengths(element: Element, content: bytes, offset: int, item_count: int) -> np.ndarray:
    """Return the length of each list of the first `item_count` items, [item_count, list count]."""
    steps = []
    gap = 0
    for declared in element.properties:
        if declared.length_dtype is None:
            gap += declared.dtype.itemsize
        else:
            length_format = struct.Struct(
                declared.length_dtype.byteorder.replace("|", "=") + declared.length_dtype.char
            )
            steps.append((gap, length_format.unpack_from, length_format.size, declared.dtype.itemsize))
            gap = 0
    lengths = []
    for _ in range(item_count):
        for preceding_size, unpack_length, length_size, entry_size in steps:
            (length,) = unpack_length(content, offset + preceding_size)
            if length < 0:
                raise IndexError(length)
            lengths.append(length)
            offset += preceding_size + length_size + length * entry_size
        offset += gap
    if offset > len(content):
        raise IndexError(offset)
    return np.array(lengths, np.int64).reshape(item_count, len(steps))


def _read_uniform_items(element: Element, content: bytes, offset: int) -> int | None:
    """Read the items as one record array, or return None unless every list is as long as in the first item."""
    first_lengths = iter(_scan_list_lengths(element, content, offset, 1)[0])
    layout: list[tuple] = []
    for index, declared in enumerate(element.properties):
        if declared.length_dtype is None:
            layout.append((f"value{index}", declared.dtype))
        else:
            layout += [
                (f"length{index}", declared.length_dtype),
                (f"value{index}", declared.dtype, (next(first_lengths),)),
            ]
    dtype = np.dtype(layout)
    stop = offset + element.count * dtype.itemsize
    if stop > len(content):
        return None
    records = np.frombuffer(content, dtype, element.count, offset)
    for index, declared in enumerate(element.properties):
        values = records[f"value{index}"].astype(declared.dtype.newbyteorder("="), copy=False)
        if declared.length_dtype is None:
            element.scalars[declared.name] = values
        elif (records[f"length{index}"] == values.shape[1]).all():
            element.lists[declared.name] = ListValues(np.full(element.count, values.shape[1]), values.ravel())
        else:
            return None
    return stop


def _read_varying_items(element: Element, content: bytes, offset: int) -> int:
    """Read items whose lists differ in length, by computing the byte offset of every value."""
    list_lengths = _scan_list_lengths(element, content, offset, element.count)
    entry_sizes = [declared.dtype.itemsize for declared in element.properties if declared.length_dtype is not None]
    item_sizes = _get_min_item_size(element) + list_lengths @ entry_sizes
    positions = offset + np.cumsum(item_sizes) - item_sizes
    remaining_lengths = iter(list_lengths.T)
    for declared in element.properties:
        value_size = declared.dtype.itemsize
        # This view has a value at every byte offset, so that unaligned values can be gathered.
        values: np.ndarray = np.ndarray(len(content) - value_size + 1, declared.dtype, content, strides=(1,))
        if declared.length_dtype is None:
            element.scalars[declared.name] = values[positions].astype(declared.dtype.newbyteorder("="))
            positions += value_size
            continue
        lengths = next(remaining_lengths)
        positions += declared.length_dtype.itemsize
        entry_positions = np.repeat(positions, lengths) + value_size * get_group_offsets(lengths)
        element.lists[declared.name] = ListValues(lengths, values[entry_positions])
        positions += lengths * value_size
    return int(positions[-1])


def _get_min_item_size(element: Element) -> int:
    """Return the size of an item whose lists are empty."""
    dtypes = [
        declared.dtype if declared.length_dtype is None else declared.length_dtype for declared in element.properties
    ]
    return sum(dtype.itemsize for dtype in dtypes)
