"""Decides from their contents whether labeled clouds are scenes or whole objects."""

from collections.abc import Iterable

import numpy as np

from pointnet_tf.card import XYZ, Axis
from pointnet_tf.errors import UserError
from pointnet_tf.io.cloud import Cloud
from pointnet_tf.preprocessing.geometry import get_horizontal_axes
from pointnet_tf.preprocessing.units import MIN_GEOGRAPHIC_ASPECT

MIN_SCENE_WIDTH = 2.5  # Wider than a normalized object, and than most objects in meters.
MAX_OBJECT_POINT_COUNT = 50_000  # A larger cloud without a ground could be either.
MIN_SWEEP_POINT_COUNT = 10_000
MAX_TERRAIN_ASPECT = 0.25  # The height over the width.
MAX_SCENE_HEIGHT = 100  # Beyond this the unit is not meters, and a flat base could be an object's.
MIN_FOOTPRINT_FRACTION = 0.75
MIN_GROUND_FRACTION = 0.12
GROUND_THICKNESS = 0.025  # Of the shorter horizontal side.
GRID_SIZE = 4
MAX_SAMPLE_SIZE = 20_000


def are_scenes(clouds: Iterable[Cloud], up_axis: Axis) -> bool:
    """Return whether `clouds`, a sample of a dataset, are scenes, or raise `UserError` if they could be either."""
    decisions = {cloud.source: _is_scene(cloud, up_axis) for cloud in clouds}
    scene_count = sum(decision is True for decision in decisions.values())
    object_count = sum(decision is False for decision in decisions.values())
    if max(scene_count, object_count) < 2 / 3 * len(decisions):
        raise UserError(
            f"files such as {next(iter(decisions))} could be scenes or whole objects; pass --task scenes to partition "
            "them into blocks, or --task parts to normalize each as a whole"
        )
    return scene_count > object_count


def _is_scene(cloud: Cloud, up_axis: Axis) -> bool | None:
    """A scene is several meters wide, and is flat or stands on a ground that covers its footprint."""
    xyz = cloud.xyz[cloud.get_valid_mask()]
    point_count = len(xyz)
    xyz = xyz[:: max(point_count // MAX_SAMPLE_SIZE, 1)] * (cloud.meters_per_unit or 1)
    xyz = xyz[:, [*get_horizontal_axes(up_axis), XYZ.index(up_axis)]]
    low, high = np.percentile(xyz, [1, 99], axis=0)
    extent = high - low
    width = extent[:2].max()
    if cloud.is_geographic or 0 < MIN_GEOGRAPHIC_ASPECT * width < extent[2]:  # x and y are degrees.
        return True
    if width < MIN_SCENE_WIDTH or not extent[:2].all():
        return False
    xyz = xyz.clip(low, high) - low

    cell_positions = np.minimum(xyz[:, :2] / extent[:2] * GRID_SIZE, GRID_SIZE - 1).astype(int)
    cells = cell_positions @ [GRID_SIZE, 1]
    covers_footprint = len(np.unique(cells)) >= MIN_FOOTPRINT_FRACTION * GRID_SIZE**2
    if extent[2] < MAX_TERRAIN_ASPECT * width and (covers_footprint or point_count >= MIN_SWEEP_POINT_COUNT):
        return True
    if _compute_ground_fraction(xyz, cells, GROUND_THICKNESS * extent[:2].min()) >= MIN_GROUND_FRACTION:
        return True if extent[2] < MAX_SCENE_HEIGHT else None
    return None if point_count > MAX_OBJECT_POINT_COUNT else False


def _compute_ground_fraction(xyz: np.ndarray, cells: np.ndarray, thickness: float) -> float:
    """Return the fraction of `xyz` [n, 3] within `thickness` of a plane through the lowest point of each cell."""
    order = np.argsort(xyz[:, 2])
    lowest_rows = order[np.unique(cells[order], return_index=True)[1]]
    design = np.column_stack([xyz[:, :2], np.ones(len(xyz))])
    coefficients = np.linalg.lstsq(design[lowest_rows], xyz[lowest_rows, 2])[0]
    is_on_plane = np.abs(xyz[:, 2] - design @ coefficients) < thickness
    covers_footprint = is_on_plane[lowest_rows].sum() >= MIN_FOOTPRINT_FRACTION * GRID_SIZE**2
    return float(is_on_plane.mean()) if covers_footprint else 0.0
