"""A point cloud as a file stores it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from pointnet_tf.card import COLORS, XYZ, Axis
from pointnet_tf.errors import UserError, format_names
from pointnet_tf.io.fields import assign_canonical_names

MAX_POINTS = 500_000_000
MAX_COORDINATE = 1e30  # Beyond this, a value is a no-data marker such as -3.4e38.
_COLOR_SAMPLE_SIZE = 20_000


@dataclasses.dataclass(frozen=True)
class Cloud:
    """Points in the file's own order, units and precision, with what the file states about them.

    Attributes:
        source: The cloud's name in messages.
        xyz: float64 [N, 3].
        fields: Every other per-point value [N], by canonical name, as stored.
        faces: A mesh's triangles [F, 3].
        is_invalid: bool [N], for the points that the file or its format marks as absent, such as withheld LAS points.
        up_axis: The vertical axis, where the user or a benchmark's layout states it.
        format_up_axis: The vertical axis by the format's convention.
        meters_per_unit: The unit of x, y and z, where the file states it.
        is_geographic: Whether x and y are degrees of longitude and latitude.
        color_range: The value of full brightness, where the field's type and the format leave no doubt.
        nominal_color_range: Otherwise the usual value for that type and format, if there is one: 65535 in LAS, which
            often stores 8-bit colors, and 1 for colors with fractions.
        las: The `laspy` object of a LAS file, so that the output can keep every record.
    """

    source: str
    xyz: np.ndarray
    fields: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    faces: np.ndarray | None = None
    _: dataclasses.KW_ONLY
    is_invalid: np.ndarray | None = None
    up_axis: Axis | None = None
    format_up_axis: Axis | None = None
    meters_per_unit: tuple[float, float, float] | None = None
    is_geographic: bool = False
    color_range: float | None = None
    nominal_color_range: float | None = None
    las: Any = None

    def __post_init__(self) -> None:
        if not len(self.xyz):
            raise UserError(f"{self.source} contains no points")
        if self.faces is not None and not 0 <= self.faces.min() <= self.faces.max() < len(self.xyz):
            raise UserError(f"{self.source} is corrupt: a face references a vertex that does not exist")

    def __len__(self) -> int:
        return len(self.xyz)

    def replace(self, **changes: Any) -> Cloud:
        """Return a copy in which the attributes named in `changes` have those values."""
        return dataclasses.replace(self, **changes)

    def select(self, index: np.ndarray) -> Cloud:
        """Return the points at `index`, an index array or a mask, without faces or LAS records."""
        fields = {name: values[index] for name, values in self.fields.items()}
        is_invalid = None if self.is_invalid is None else self.is_invalid[index]
        return self.replace(xyz=self.xyz[index], fields=fields, is_invalid=is_invalid, faces=None, las=None)

    def get_valid_mask(self) -> np.ndarray:
        """Return bool [N]: whether each point has finite coordinates, no no-data value, and is not marked absent."""
        is_valid = np.ones(len(self), bool) if self.is_invalid is None else ~self.is_invalid
        for coordinates in self.xyz.T:
            is_valid &= np.abs(coordinates) < MAX_COORDINATE
        return is_valid


def check_point_count(source: object, point_count: int) -> None:
    """Reject a `point_count` that a header declares, before memory is allocated for it, if it exceeds the limit."""
    if point_count > MAX_POINTS:
        raise UserError(
            f"{source} declares {point_count} points, more than the limit of {MAX_POINTS}; split it into tiles"
        )


def create_truncation_error(source: object, declared_count: int, noun: str = "points") -> UserError:
    """Return the error for a file that contains fewer than the `declared_count` of its header."""
    return UserError(f"{source} is truncated or corrupt: its header declares {declared_count} {noun}; copy it again")


def create_cloud(
    source: str, columns: Mapping[str, np.ndarray], xyz: np.ndarray | None = None, **attributes: Any
) -> Cloud:
    """Return the cloud of a file that names its fields.

    Args:
        source: The cloud's name in messages.
        columns: The coordinates and the other fields, each [N], by the file's own names.
        xyz: The coordinates in `columns` as float64 [N, 3], if the caller has that array. It saves a copy.
        attributes: Further attributes of the `Cloud`.
    """
    fields = dict(zip(assign_canonical_names(source, list(columns)), columns.values(), strict=True))
    if missing := [axis for axis in XYZ if axis not in fields or fields[axis].dtype.kind not in "fiu"]:
        raise UserError(f"{source} has no numeric field {', '.join(missing)}; it has {format_names(fields, 20)}")
    coordinates = [fields.pop(axis) for axis in XYZ]
    if xyz is None:
        xyz = np.stack(coordinates, 1, dtype=np.float64)
    attributes = _describe_colors(fields) | attributes
    withheld = fields.get("withheld")  # LAS's flag, which converters copy into other formats.
    if withheld is not None and withheld.dtype.kind in "fiub" and (withheld == 1).any():
        attributes["is_invalid"] = withheld == 1
    return Cloud(source, xyz, fields, **attributes)


def _describe_colors(fields: Mapping[str, np.ndarray]) -> dict[str, float]:
    colors = [fields[name] for name in COLORS if name in fields and fields[name].dtype.kind in "fiu"]
    if not colors:
        return {}
    if all(values.dtype == np.uint8 for values in colors):
        return {"color_range": 255.0}
    if all(values.dtype.str[1:] == "u2" for values in colors):
        return {"nominal_color_range": 65535.0}
    samples = [values[:: len(values) // _COLOR_SAMPLE_SIZE + 1] for values in colors]
    has_fractions = any((np.floor(sample) < sample).any() for sample in samples)
    return {"nominal_color_range": 1.0 if has_fractions else 255.0}
