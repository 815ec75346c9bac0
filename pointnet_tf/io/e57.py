"""ASTM E57 scans, which are in meters and z-up by specification."""

from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from pointnet_tf.card import COLORS, NORMALS, XYZ
from pointnet_tf.errors import UserError, import_extra
from pointnet_tf.io.cloud import Cloud, check_point_count, create_cloud, create_truncation_error
from pointnet_tf.io.columns import ColumnHints

_CARTESIAN = ("cartesianX", "cartesianY", "cartesianZ")
_SPHERICAL = ("sphericalRange", "sphericalAzimuth", "sphericalElevation")
_FIELD_NAMES = {
    **dict(zip(("colorRed", "colorGreen", "colorBlue"), COLORS, strict=True)),
    **dict(zip(("nor:normalX", "nor:normalY", "nor:normalZ"), NORMALS, strict=True)),
    "rowIndex": "row_index",
    "columnIndex": "col_index",
    "timeStamp": "time_stamp",
}
_CHUNK_POINT_COUNT = 500_000


def read_clouds(path: Path, hints: ColumnHints) -> list[Cloud]:
    """Return all scans as one cloud, each in its pose, with the fields that every scan has."""
    libe57 = import_extra("pye57", "lidar").libe57
    file = libe57.ImageFile(str(path), "r")
    try:
        nodes = file.root()["data3D"]
        scan_nodes = [nodes[index] for index in range(len(nodes))]
        scan_nodes = [node for node in scan_nodes if node["points"].childCount()]
        check_point_count(path, sum(node["points"].childCount() for node in scan_nodes))
        scans = [_read_scan(path, libe57, file, node) for node in scan_nodes]
    finally:
        file.close()
    if not scans:
        raise UserError(f"{path} contains no points")
    names = [name for name in scans[0] if all(name in scan for scan in scans)]
    columns = {name: np.concatenate([scan[name] for scan in scans]) for name in names}
    if len(scans) > 1:
        columns["scan_index"] = np.repeat(np.arange(len(scans), dtype=np.int32), [len(scan["x"]) for scan in scans])
    is_invalid = np.isnan(columns["x"])
    return [
        create_cloud(
            str(path),
            columns,
            is_invalid=is_invalid if is_invalid.any() else None,
            format_up_axis="z",
            meters_per_unit=(1.0, 1.0, 1.0),
        )
    ]


def _read_scan(path: Path, libe57: ModuleType, file: Any, node: Any) -> dict[str, np.ndarray]:
    """Return one scan's columns. The coordinates of an invalid point are meaningless, and become NaN."""
    values = _read_records(path, libe57, file, node["points"])
    if values.keys() >= set(_CARTESIAN):
        xyz = np.stack([values[name] for name in _CARTESIAN], 1)
        invalid_state = values.get("cartesianInvalidState")
    elif values.keys() >= set(_SPHERICAL):
        distance, azimuth, elevation = (values[name] for name in _SPHERICAL)
        horizontal = distance * np.cos(elevation)
        xyz = np.stack([horizontal * np.cos(azimuth), horizontal * np.sin(azimuth), distance * np.sin(elevation)], 1)
        invalid_state = values.get("sphericalInvalidState")
    else:
        raise UserError(f"{path} has a scan with neither Cartesian nor spherical coordinates")
    # The origin of a scan is the scanner itself. After the pose, those points could no longer be recognized.
    if node.isDefined("pose") and (is_origin := ~xyz.any(1)).sum() > 1:
        xyz[is_origin] = np.nan
    if invalid_state is not None:
        xyz[invalid_state != 0] = np.nan

    rotation = _get_rotation(node)
    translation = [_get_number(node, f"pose/translation/{axis}", 0) for axis in XYZ]
    columns = dict(zip(XYZ, (xyz @ rotation.T + translation).T, strict=True))
    for name, column in values.items():
        if not name.startswith(("cartesian", "spherical")):
            columns[_FIELD_NAMES.get(name, name.rpartition(":")[2])] = column
    if columns.keys() >= set(NORMALS):
        columns |= dict(zip(NORMALS, rotation @ [columns[name] for name in NORMALS], strict=True))
    if columns.keys() >= set(COLORS):
        columns |= _convert_colors(node, columns)
    return columns


def _read_records(path: Path, libe57: ModuleType, file: Any, points: Any) -> dict[str, np.ndarray]:
    """Return every numeric field as float64 [N]. Memory grows with the records that exist, not with their count."""
    prototype = libe57.StructureNode(points.prototype())
    numeric_types = (libe57.NodeType.E57_FLOAT, libe57.NodeType.E57_INTEGER, libe57.NodeType.E57_SCALED_INTEGER)
    children = [prototype.get(index) for index in range(prototype.childCount())]
    capacity = min(points.childCount(), _CHUNK_POINT_COUNT)
    arrays = {child.elementName(): np.empty(capacity) for child in children if child.type() in numeric_types}
    buffers = libe57.VectorSourceDestBuffer()
    for name, array in arrays.items():
        buffers.append(libe57.SourceDestBuffer(file, name, array, capacity, True, True))
    chunks = []
    reader = points.reader(buffers)
    try:
        while record_count := reader.read():
            chunks.append([array[:record_count].copy() for array in arrays.values()])
    finally:
        reader.close()
    if sum(len(chunk[0]) for chunk in chunks) != points.childCount():
        raise create_truncation_error(path, points.childCount())
    return {name: np.concatenate([chunk[index] for chunk in chunks]) for index, name in enumerate(arrays)}


def _get_number(node: Any, path: str, default: float) -> float:
    for name in path.split("/"):
        if not node.isDefined(name):
            return default
        node = node[name]
    return node.scaledValue() if hasattr(node, "scaledValue") else node.value()


def _get_rotation(node: Any) -> np.ndarray:
    """Return the rotation matrix [3, 3] of a scan's pose."""
    quaternion = [_get_number(node, f"pose/rotation/{name}", 0) for name in "xyzw"]
    if not any(quaternion[:3]):
        return np.eye(3)
    from scipy.spatial.transform import Rotation

    return Rotation.from_quat(quaternion).as_matrix()


def _convert_colors(node: Any, columns: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the colors as uint8 if the scan's color limits are those of 8 bits, else as fractions of the limits."""
    maximum = _get_number(node, "colorLimits/colorRedMaximum", 0)
    if not maximum:
        return {}
    if maximum == 255 and all(columns[name].max() <= 255 for name in COLORS):
        return {name: np.round(columns[name]).astype(np.uint8) for name in COLORS}
    return {name: columns[name] / maximum for name in COLORS}
