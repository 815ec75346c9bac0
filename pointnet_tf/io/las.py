"""LAS and LAZ files."""

import io
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from pointnet_tf.errors import UserError, import_extra
from pointnet_tf.io.cloud import Cloud, check_point_count, create_cloud, create_truncation_error
from pointnet_tf.io.columns import ColumnHints
from pointnet_tf.io.field_encoding import ENCODING_KEYWORD, decode_fields
from pointnet_tf.io.las_crs import describe_units

LAS_COLOR_RANGE = 65535.0
_CHUNK_POINT_COUNT = 1_000_000
_MIN_HEADER_SIZE = 227
_LAS_14_HEADER_SIZE = 375
_EXTRA_BYTES_RECORD = (b"LASF_Spec", 4)
_EXTRA_BYTES_ENTRY_SIZE = 192


def read_clouds(path: Path, hints: ColumnHints) -> list[Cloud]:
    """Return the one cloud of a LAS or LAZ file. Its withheld points are invalid."""
    laspy = import_extra("laspy", "lidar")
    with path.open("rb") as file:
        stream = _replace_non_ascii_text(path, file)
        header = laspy.LasHeader.read_from(stream)
        _check_declared_count(path, stream, header)
        stream.seek(0)
        with laspy.open(stream, closefd=False) as reader:
            las = _read_points(laspy, reader)

    columns = {}
    for name in ("x", "y", "z", *las.point_format.dimension_names):
        if name in ("X", "Y", "Z"):
            continue
        values = np.asarray(las[name])
        if values.ndim == 1:
            columns[name] = values
        elif values.shape[1] <= 3:  # Anything wider is undocumented bytes.
            columns |= {f"{name}_{index}": component for index, component in enumerate(values.T)}
    encoding = b"".join(record.record_data for record in las.header.vlrs if record.user_id == ENCODING_KEYWORD)
    columns = decode_fields(columns, encoding.decode())
    return [create_cloud(str(path), columns, format_up_axis="z", las=las, **describe_units(las.header))]


def _replace_non_ascii_text(path: Path, file: IO[bytes]) -> IO[bytes]:
    """Return `file`, or a copy with `?` for each non-ASCII byte of its descriptive text, which `laspy` rejects."""
    replacements = {}
    for offset, size in _iterate_text_fields(path, file):
        file.seek(offset)
        if not (text := file.read(size)).isascii():
            replacements[offset] = bytes(byte if byte < 128 else ord("?") for byte in text)
    file.seek(0)
    if not replacements:
        return file
    copy = io.BytesIO(file.read())
    for offset, text in replacements.items():
        copy.seek(offset)
        copy.write(text)
    copy.seek(0)
    return copy


def _iterate_text_fields(path: Path, file: IO[bytes]) -> Iterator[tuple[int, int]]:
    """Yield the offset and size of each text in the header and the variable-length records, checking their bounds."""
    header = file.read(_LAS_14_HEADER_SIZE)
    if header[:4] != b"LASF" or len(header) < _MIN_HEADER_SIZE:
        raise UserError(f"{path} is truncated or is not LAS: it has no complete LAS header")
    yield 26, 64  # The system identifier and the generating software.
    header_size, _, vlr_count = struct.unpack_from("<HII", header, 94)
    record_lists = [(header_size, vlr_count, struct.Struct("<2x16sHH32x"))]
    if header[25] >= 4:
        evlr_offset, evlr_count = struct.unpack_from("<QI", header, 235)
        record_lists.append((evlr_offset, evlr_count, struct.Struct("<2x16sHQ32x")))
    file_size = path.stat().st_size
    for offset, record_count, record_header in record_lists:
        for _ in range(record_count):
            data_offset = offset + record_header.size
            if data_offset > file_size:
                raise create_truncation_error(path, record_count, "variable-length records")
            file.seek(offset)
            user_id, record_id, data_size = record_header.unpack(file.read(record_header.size))
            yield offset + 2, 16
            yield data_offset - 32, 32
            offset = data_offset + data_size
            if offset > file_size:
                raise create_truncation_error(path, record_count, "variable-length records")
            if (user_id.rstrip(b"\0"), record_id) == _EXTRA_BYTES_RECORD:
                entry_stops = range(data_offset + _EXTRA_BYTES_ENTRY_SIZE, offset + 1, _EXTRA_BYTES_ENTRY_SIZE)
                yield from ((stop - 32, 32) for stop in entry_stops)


def _check_declared_count(path: Path, stream: IO[bytes], header: Any) -> None:
    """Reject a point count that the file's size, or for LAZ its chunk table, cannot contain."""
    check_point_count(path, header.point_count)
    if not header.point_count:
        raise UserError(f"{path} contains no points")
    file_size = path.stat().st_size
    if header.are_points_compressed:
        capacity = _count_compressed_capacity(stream, header, file_size)
    else:
        capacity = (file_size - header.offset_to_point_data) // header.point_format.size
    if header.point_count > capacity:
        raise create_truncation_error(path, header.point_count)


def _count_compressed_capacity(stream: IO[bytes], header: Any, file_size: int) -> int:
    """Return an upper bound of the number of points in a LAZ file, from the size and the number of its chunks."""
    laszip_record = header.vlrs.get("LasZipVlr")[0].record_data
    compressor, chunk_size = struct.unpack_from("<H10xI", laszip_record)
    stream.seek(header.offset_to_point_data)
    (table_offset,) = struct.unpack("<q", stream.read(8))
    if compressor == 1 or table_offset <= header.offset_to_point_data:
        return header.point_count  # The file was written without chunks, or to a stream.
    if table_offset + 8 > file_size:
        return 0
    stream.seek(table_offset + 4)
    (chunk_count,) = struct.unpack("<I", stream.read(4))
    return chunk_count * chunk_size if chunk_count < file_size else 0


def _read_points(laspy: Any, reader: Any) -> Any:
    """Read in chunks, so that memory grows with the points that exist rather than with the declared count."""
    header = reader.header
    if not header.are_points_compressed or header.point_count <= _CHUNK_POINT_COUNT:
        return reader.read()
    records = bytearray()
    for points in reader.chunk_iterator(_CHUNK_POINT_COUNT):
        records += points.memoryview()
    return laspy.LasData(header, laspy.PackedPointRecord.from_buffer(records, header.point_format))
