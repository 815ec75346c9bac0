"""What fitting needs to know about one training cloud. It is small and JSON-serializable, so it can be cached."""

import numpy as np
import pydantic

from pointnet_tf.card import COLORS, Axis
from pointnet_tf.io.cloud import Cloud
from pointnet_tf.preprocessing.base import select_valid_points
from pointnet_tf.preprocessing.channels import compute_trimmed_range, get_finite_mask, is_numeric
from pointnet_tf.preprocessing.outliers import compute_scene_bounds


class FieldStatistics(pydantic.BaseModel, frozen=True, defer_build=True):
    """The range of one numeric field, without and with its extreme values."""

    trimmed_range: tuple[float, float]
    full_range: tuple[float, float]


class CloudStatistics(pydantic.BaseModel, frozen=True, defer_build=True):
    """The statistics of a cloud's valid points.

    Attributes:
        extent: The size along x, y and z without outliers, in the file's units.
        has_float_colors: Whether the colors are stored as floats.

    The other attributes are the `Cloud`'s of the same names.
    """

    source: str
    point_count: int
    extent: tuple[float, float, float]
    fields: dict[str, FieldStatistics]
    has_float_colors: bool
    color_range: float | None
    format_up_axis: Axis | None
    meters_per_unit: tuple[float, float, float] | None


def compute_cloud_statistics(cloud: Cloud) -> CloudStatistics:
    """Return the statistics of `cloud`. Its field `label` is not an input, and is skipped."""
    is_valid = cloud.get_valid_mask()
    if not is_valid.all():
        cloud = select_valid_points(cloud, is_valid)
    fields = {}
    for name, values in cloud.fields.items():
        if name == "label" or not is_numeric(values):
            continue
        finite_values = values[get_finite_mask(values)] if values.dtype.kind == "f" else values
        if finite_values.size:
            full_range = (float(finite_values.min()), float(finite_values.max()))
            fields[name] = FieldStatistics(trimmed_range=compute_trimmed_range(finite_values), full_range=full_range)
    bounds, _ = compute_scene_bounds(cloud.xyz)
    return CloudStatistics(
        source=cloud.source.encode(errors="backslashreplace").decode(),
        point_count=len(cloud),
        extent=np.ptp(bounds, axis=0).tolist(),
        fields=fields,
        has_float_colors=any(cloud.fields[name].dtype.kind == "f" for name in COLORS if name in cloud.fields),
        color_range=cloud.color_range,
        format_up_axis=cloud.format_up_axis,
        meters_per_unit=cloud.meters_per_unit,
    )
