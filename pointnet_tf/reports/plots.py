"""Plots of point clouds."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from pointnet_tf.card import Axis
from pointnet_tf.io.atomic_write import write_atomically
from pointnet_tf.io.cloud import MAX_COORDINATE
from pointnet_tf.preprocessing.geometry import convert_up_axis, normalize_to_unit_sphere
from pointnet_tf.preprocessing.outliers import compute_scene_bounds
from pointnet_tf.reports.figures import create_figure, format_label

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_PLOTTED_POINTS = 150_000
DEFAULT_AZIMUTH = 35
DEFAULT_ELEVATION = 25
FRAME_MARGIN = 0.1  # An outlier is plotted if it is within this fraction of the cloud's longest side.

_PANEL_SIDES = (6, 4.5, 4, 3, 2.6)  # In inches, by the number of columns.
_MAX_TITLE_LENGTH = 70
_MAX_LEGEND_LABEL_LENGTH = 30

_VIEW_ANGLES = ((DEFAULT_AZIMUTH, DEFAULT_ELEVATION), (125, DEFAULT_ELEVATION), (0, 80))
_VIEW_SIDE = 500  # In pixels.
_DISC_RADIUS = 5


@dataclasses.dataclass(frozen=True)
class Panel:
    """One cloud of a plot.

    Attributes:
        title: Any text.
        xyz: Its points [N, 3].
        colors: Their colors [N, 3], from 0 to 255. By default, points are colored by height.
    """

    title: str
    xyz: np.ndarray
    colors: np.ndarray | None = None


def find_visible_points(clouds: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return the indices of the points of each of `clouds` [N, 3] that are inside one frame around all of them.

    Non-finite values, no-data values and stray points are outside, so they do not shrink the rest to a dot.
    """
    corners: list[np.ndarray] = []
    for xyz in clouds:
        is_valid = (np.abs(xyz) < np.float64(MAX_COORDINATE)).all(1)
        if is_valid.any():
            corners.extend(compute_scene_bounds(xyz[is_valid].astype(np.float64))[0])
    if not corners:
        return [np.zeros(0, int) for _ in clouds]
    low = np.min(corners, 0)
    high = np.max(corners, 0)
    margin = FRAME_MARGIN * (high - low).max()
    return [np.flatnonzero(((xyz >= low - margin) & (xyz <= high + margin)).all(1)) for xyz in clouds]


def plot_clouds(
    path: Path,
    panels: Sequence[Panel],
    up_axis: Axis,
    legend: Mapping[str, Sequence[int] | np.ndarray] | None = None,
    share_axes: bool = False,
    elevation: float = DEFAULT_ELEVATION,
) -> None:
    """Plot `panels` side by side, in rows of at most five.

    Args:
        up_axis: The vertical axis of the points.
        legend: The color [3] of each name, from 0 to 255.
        share_axes: Whether all panels have the same frame and scale.
        elevation: The camera's angle above the horizon, in degrees.
    """
    from matplotlib.patches import Patch

    if share_axes:
        visible_indices = find_visible_points([panel.xyz for panel in panels])
    else:
        visible_indices = [find_visible_points([panel.xyz])[0] for panel in panels]
    column_count = min(len(panels), len(_PANEL_SIDES))
    row_count = math.ceil(len(panels) / column_count)
    side = _PANEL_SIDES[column_count - 1]
    legend_height = 0.5 if legend else 0
    with create_figure(path, side * column_count, 0.9 * side * row_count + legend_height) as figure:
        grid = figure.subplots(row_count, column_count, squeeze=False, sharex=share_axes, sharey=share_axes).ravel()
        for axes in grid:
            axes.set_axis_off()
        for axes, panel, indices in zip(grid, panels, visible_indices, strict=False):
            axes.set_title(format_label(panel.title, _MAX_TITLE_LENGTH))
            axes.set_aspect("equal", "box" if share_axes else "datalim")  # Shared axes cannot adjust their limits.
            _scatter_points(axes, panel, indices, up_axis, elevation, side)
        if legend:
            handles = [Patch(color=tuple(np.divide(color, 255))) for color in legend.values()]
            labels = [format_label(name, _MAX_LEGEND_LABEL_LENGTH) for name in legend]
            legend_column_count = min(len(legend), 4 * column_count + 1)
            figure.legend(handles, labels, loc="outside lower center", ncols=legend_column_count, frameon=False)


def _scatter_points(
    axes: Axes, panel: Panel, indices: np.ndarray, up_axis: Axis, elevation: float, side: float
) -> None:
    if not len(indices):
        return
    if len(indices) > MAX_PLOTTED_POINTS:
        indices = np.random.default_rng(0).choice(indices, MAX_PLOTTED_POINTS, replace=False)
    positions = convert_up_axis(panel.xyz[indices].astype(np.float64), up_axis, "y")
    projected = _project_points(positions, DEFAULT_AZIMUTH, elevation)
    order = np.argsort(projected[:, 2], kind="stable")
    if panel.colors is None:
        colors = positions[order, 1]
    else:
        shading = np.linspace(0.8, 1, len(order))[:, None]  # Distant points are darker.
        colors = panel.colors[indices[order]] / 255 * shading
    marker_area = np.clip(4000 * side**2 / len(indices), 0.8, 14)
    axes.scatter(projected[order, 0], projected[order, 1], marker_area, colors, linewidths=0)


def _project_points(positions: np.ndarray, azimuth: float, elevation: float) -> np.ndarray:
    """Return right, up and toward the camera [N, 3] for y-up `positions` [N, 3]. The angles are in degrees."""
    x, y, z = positions.T
    azimuth = math.radians(azimuth)
    elevation = math.radians(elevation)
    right = x * math.cos(azimuth) + z * math.sin(azimuth)
    forward = z * math.cos(azimuth) - x * math.sin(azimuth)
    up = y * math.cos(elevation) - forward * math.sin(elevation)
    toward_camera = y * math.sin(elevation) + forward * math.cos(elevation)
    return np.stack([right, up, toward_camera], 1)


def plot_three_views(path: Path, xyz: np.ndarray, up_axis: Axis) -> None:
    """Write the reference's image of an object `xyz` [N, 3]: three grayscale views, with nearer points brighter."""
    from PIL import Image

    [visible_indices] = find_visible_points([xyz])
    positions = convert_up_axis(normalize_to_unit_sphere(xyz[visible_indices].astype(np.float64)), up_axis, "y")
    steps = np.arange(-_DISC_RADIUS, _DISC_RADIUS + 1)
    disc_offsets = np.argwhere(np.hypot(steps[:, None], steps) <= _DISC_RADIUS) - _DISC_RADIUS
    views = []
    for azimuth, elevation in _VIEW_ANGLES:
        right, up, toward_camera = _project_points(positions, azimuth, elevation).T
        centers = np.round(_VIEW_SIDE * (0.5 + 0.44 * np.stack([-up, right], 1))).astype(int)
        pixels = (centers[:, None] + disc_offsets).reshape(-1, 2)
        brightness = (160 + 95 * toward_camera).astype(np.uint8)
        view = np.zeros((_VIEW_SIDE, _VIEW_SIDE), np.uint8)
        np.maximum.at(view, tuple(pixels.T), np.repeat(brightness, len(disc_offsets)))
        views.append(view)
    with write_atomically(path) as temporary_path:
        Image.fromarray(np.hstack(views)).save(temporary_path)
