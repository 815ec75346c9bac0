"""Writing labeled LAS and LAZ. A LAS input keeps its header and records; any other becomes LAS 1.4."""

import copy
import json
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from pointnet_tf.card import COLORS, XYZ
from pointnet_tf.console import logger
from pointnet_tf.errors import UserError, import_extra
from pointnet_tf.io import las_crs
from pointnet_tf.io.atomic_write import open_atomically
from pointnet_tf.io.cloud import Cloud
from pointnet_tf.io.color_depth import infer_color_range
from pointnet_tf.io.field_encoding import ENCODING_KEYWORD, encode_fields
from pointnet_tf.io.fields import LABEL, get_canonical_field_name
from pointnet_tf.io.las import LAS_COLOR_RANGE
from pointnet_tf.io.output_columns import PointLabels, get_output_columns

FIRST_USER_CLASS = 64  # ASPRS defines or reserves every class code below this.
MAX_CLASS = 255
MAX_LEGACY_CLASS = 31  # Point formats 0 to 5 have five bits for the class.
CLASSIFICATION = "classification"

_UPGRADED_FORMATS = {0: 6, 1: 6, 2: 7, 3: 7, 4: 9, 5: 10}
_SCAN_ANGLE_STEP = 0.006  # Degrees, in point formats 6 to 10.
_MAX_STORED_COORDINATE = 2e9
_MAX_VLR_SIZE = 65535
_MAX_EXTRA_DIMENSION_COUNT = 341  # Their descriptions must fit in one VLR.
_CLASS_LOOKUP_RECORD = ("LASF_Spec", 0)


def check_not_copc(path: Path) -> None:
    """Raise `UserError` if `path` has the name of a COPC file."""
    if path.name.lower().endswith((".copc.laz", ".copc.las")):
        raise UserError(f"cannot write {path}: readers expect COPC under that name, which is not written; omit `.copc`")


def write_las(path: Path, cloud: Cloud, labels: PointLabels) -> None:
    """Write `cloud` with `labels` as its classification. Points without a label keep their class.

    Class indices are no ASPRS codes, so they are moved to the user-definable codes. Those, and labels that no class
    code can represent, are also stored unchanged in the extra dimension `label`.
    """
    check_not_copc(path)
    laspy = import_extra("laspy", "lidar")
    code_offset = FIRST_USER_CLASS if labels.are_class_indices and labels.has_names else 0
    codes = labels.values.astype(np.int64) + code_offset
    # The model's classes decide the layout, so that it is the same for every file, whatever is predicted in it.
    possible_codes = np.append(codes[labels.is_labeled], [value + code_offset for value in labels.names])
    max_code = possible_codes.max(initial=0)
    fits_classification = possible_codes.min(initial=0) >= 0 and max_code <= MAX_CLASS
    if cloud.las is None:
        las = _create_las(laspy, cloud)
    else:
        las = _copy_las(laspy, cloud.las, needs_wide_classes=fits_classification and max_code > MAX_LEGACY_CLASS)
    fits_classification &= max_code <= las.point_format.dimension_by_name(CLASSIFICATION).max

    added_columns = {}
    if fits_classification:
        original_classes = cloud.fields.get(CLASSIFICATION, np.zeros(len(cloud), np.uint8))
        if not _fits_dimension(original_classes, las.point_format.dimension_by_name(CLASSIFICATION)):
            original_classes = np.zeros(len(cloud), np.uint8)
        added_columns[CLASSIFICATION] = np.where(labels.is_labeled, codes, original_classes).astype(np.uint8)
        if labels.has_names:
            _set_class_names(laspy, las, {value + code_offset: name for value, name in labels.names.items()})
    else:
        logger.warning(f"{path}: the labels do not fit its LAS classes, and are in the extra dimension `{LABEL}`")
    # An input's own `label` would otherwise be mistaken for the prediction when the output is read.
    if code_offset or not fits_classification or LABEL in cloud.fields:
        added_columns[LABEL] = labels.values
    _store_fields(laspy, path, las, cloud, added_columns)
    with open_atomically(path) as file:
        try:
            las.write(file, do_compress=path.suffix.lower() == ".laz")
        except import_extra("lazrs", "lidar").LazrsError as error:
            raise OSError(f"{error}; is the disk full?") from error  # The compressor hides the system's error.


def _create_las(laspy: Any, cloud: Cloud) -> Any:
    has_colors = all(name in cloud.fields and cloud.fields[name].dtype.kind in "fiu" for name in COLORS)
    header = laspy.LasHeader(point_format=7 if has_colors else 6, version="1.4")
    header.global_encoding.wkt = True
    header.generating_software = "pointnet-tf"
    # LAS has no NaN, so such points are withheld at the lower corner of the others.
    is_finite = cloud.replace(is_invalid=None).get_valid_mask()
    finite_xyz = cloud.xyz[is_finite] if is_finite.any() else np.zeros((1, 3))
    lower_corner = finite_xyz.min(0)
    extent = np.maximum(finite_xyz.max(0) - lower_corner, 1e-3)
    header.scales = 10.0 ** np.ceil(np.log10(extent / _MAX_STORED_COORDINATE))
    header.offsets = np.round(lower_corner / header.scales) * header.scales
    las = laspy.LasData(header, laspy.ScaleAwarePointRecord.zeros(len(cloud), header=header))
    stored_xyz = np.round((np.where(is_finite[:, None], cloud.xyz, lower_corner) - header.offsets) / header.scales)
    las.X, las.Y, las.Z = stored_xyz.astype(np.int32).T
    las.withheld = ~cloud.get_valid_mask()
    las.return_number = np.ones(len(cloud), np.uint8)
    las.number_of_returns = np.ones(len(cloud), np.uint8)
    if has_colors:
        colors = np.nan_to_num(np.stack([cloud.fields[name] for name in COLORS], dtype=np.float64))
        colors *= LAS_COLOR_RANGE / (cloud.color_range or infer_color_range(np.quantile(colors, 0.99), is_float=True))
        las.red, las.green, las.blue = np.round(colors.clip(0, LAS_COLOR_RANGE)).astype(np.uint16)
    return las


def _remove_records(header: Any, user_id: str, record_id: int | None = None) -> None:
    for records in filter(None, (header.vlrs, header.evlrs)):
        records[:] = [
            record for record in records if record.user_id != user_id or record_id not in (None, record.record_id)
        ]


def _copy_las(laspy: Any, source: Any, needs_wide_classes: bool) -> Any:
    header = copy.deepcopy(source.header)
    _remove_records(header, "copc")  # Its index describes only its own file.
    if header.version.minor == 0:
        header.version = laspy.header.Version(1, 1)  # The same layout, and the oldest that `laspy` writes.
    las = laspy.LasData(header, laspy.PackedPointRecord(source.points.array.copy(), header.point_format))

    is_legacy_format = las.point_format.id in _UPGRADED_FORMATS
    if is_legacy_format and not needs_wide_classes:
        return las
    if not is_legacy_format and header.global_encoding.wkt:
        return las
    wkt = las_crs.create_wkt(header)
    if wkt is None and las_crs.has_geotiff_crs(header):
        return las  # Point formats 6 to 10 need WKT, so an upgrade would lose a user-defined coordinate system.
    if is_legacy_format:
        scan_angles = np.round(np.asarray(las.scan_angle_rank) / _SCAN_ANGLE_STEP).astype(np.int16)
        las = laspy.convert(las, point_format_id=_UPGRADED_FORMATS[las.point_format.id], file_version="1.4")
        las.scan_angle = scan_angles
        las.header.extra_header_bytes = b""
        las.header.extra_vlr_bytes = b""
        las.return_number = np.maximum(np.asarray(las.return_number), 1)
        las.number_of_returns = np.maximum(np.asarray(las.number_of_returns), np.asarray(las.return_number))
    _remove_records(las.header, las_crs.PROJECTION_USER_ID)
    if wkt:
        las.header.vlrs.append(laspy.vlrs.known.WktCoordinateSystemVlr(wkt))
    las.header.global_encoding.wkt = True
    return las


def _set_class_names(laspy: Any, las: Any, names: Mapping[int, str]) -> None:
    """Replace the classification lookup, which has 256 entries of a class code and 15 characters."""
    entries = [
        struct.pack("<B15s", code, names.get(code, "").encode("ascii", "replace")) for code in range(MAX_CLASS + 1)
    ]
    _remove_records(las.header, *_CLASS_LOOKUP_RECORD)
    las.header.vlrs.append(laspy.VLR(*_CLASS_LOOKUP_RECORD, "Classification Lookup", b"".join(entries)))


def _fits_dimension(values: np.ndarray, dimension: Any) -> bool:
    if values.dtype.kind not in "fiub":
        return False
    if isinstance(dimension.max, float):
        return values.dtype.kind == "f" or values.dtype.itemsize < 8
    minimum = 1 if dimension.name in ("return_number", "number_of_returns") else dimension.min
    return bool((np.floor(values) == values).all() and minimum <= values.min() and values.max() <= dimension.max)


def _store_fields(laspy: Any, path: Path, las: Any, cloud: Cloud, added_columns: Mapping[str, np.ndarray]) -> None:
    """Store each field that `las` is missing in the standard dimension of its name if it fits, else in an extra one."""
    columns = {name: values for name, values in get_output_columns(cloud, added_columns).items() if name not in XYZ}
    dimensions = {get_canonical_field_name(dimension.name): dimension for dimension in las.point_format.dimensions}
    stored_names = ({"withheld", *COLORS} & dimensions.keys()) if cloud.las is None else set(cloud.fields)

    extra_columns = {}
    for name, values in columns.items():
        if name in stored_names and name not in added_columns:
            continue
        dimension = dimensions.get(name)
        if dimension and dimension.is_standard and _fits_dimension(values, dimension):
            las[dimension.name] = values.astype(las[dimension.name].dtype)
        else:
            extra_columns[name] = values
    if cloud.las is None:
        las.number_of_returns = np.maximum(np.asarray(las.number_of_returns), np.asarray(las.return_number))

    # An input that this module wrote has a description already, of which the replaced fields are dropped.
    text = b"".join(record.record_data for record in las.header.vlrs if record.user_id == ENCODING_KEYWORD)
    descriptions = json.loads(text or "{}")
    for stored_name in list(las.point_format.extra_dimension_names):
        if descriptions.get(stored_name, {}).get("name", get_canonical_field_name(stored_name)) in added_columns:
            las.remove_extra_dim(stored_name)
            descriptions.pop(stored_name, None)
    reserved_names = {*XYZ, "bit_fields", "classification_flags", "raw_classification"}
    reserved_names.update(las.point_format.dimension_names, laspy.point.dims.OLD_LASPY_NAMES)
    extra_columns, encoding = encode_fields(extra_columns, has_64_bit_integers=True, reserved_names=reserved_names)
    descriptions |= json.loads(encoding or "{}")
    if len(extra_columns) + len(list(las.point_format.extra_dimensions)) > _MAX_EXTRA_DIMENSION_COUNT:
        raise UserError(f"cannot write {path}: LAS has at most {_MAX_EXTRA_DIMENSION_COUNT} extra fields; write .ply")
    if extra_columns:
        las.add_extra_dims([laspy.ExtraBytesParams(name, values.dtype) for name, values in extra_columns.items()])
    for name, values in extra_columns.items():
        las.points.array[name] = values

    _remove_records(las.header, ENCODING_KEYWORD)
    text = json.dumps(descriptions).encode() if descriptions else b""
    for start in range(0, len(text), _MAX_VLR_SIZE):
        record = laspy.VLR(ENCODING_KEYWORD, 1, "Field names and strings", text[start : start + _MAX_VLR_SIZE])
        las.header.vlrs.append(record)
