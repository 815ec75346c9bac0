"""Plots of a cloud's classes: the previews of `predict`, and the comparisons of `evaluate --visu`."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from pointnet_tf.card import IGNORED, Axis, ModelCard
from pointnet_tf.io.cloud import Cloud
from pointnet_tf.prediction.palette import create_palette
from pointnet_tf.prediction.results import PointPrediction, Prediction
from pointnet_tf.preprocessing.geometry import convert_up_axis
from pointnet_tf.reports.plots import DEFAULT_ELEVATION, MAX_PLOTTED_POINTS, Panel, find_visible_points, plot_clouds

MAX_LEGEND_ENTRIES = 24
_ELEVATIONS = {"blocks": 45}  # By the card's `preprocessing`. A scene is wide, so it is viewed from higher up.
_CORRECT_AND_WRONG_COLORS = np.array([(200, 200, 200), (215, 35, 35)], np.uint8)


def plot_prediction(path: Path, prediction: Prediction) -> None:
    """Plot a segmenter's classes, or a classifier's cloud under its most probable labels."""
    cloud = prediction.cloud
    if isinstance(prediction, PointPrediction):
        _plot_classes(path, cloud, prediction.card, {Path(prediction.file).name: prediction.classes})
    else:
        panel = Panel(str(prediction), cloud.xyz[_sample_valid_indices(cloud)])
        plot_clouds(path, [panel], cloud.up_axis or prediction.card.up_axis)


def plot_comparison(path: Path, cloud: Cloud, card: ModelCard, labels: np.ndarray, predicted: np.ndarray) -> None:
    """Plot the true class indices `labels` [N] of `cloud`, the `predicted` ones [N], and the errors."""
    is_labeled = labels != IGNORED
    is_wrong = is_labeled & (labels != predicted)
    error_rate = is_wrong.sum() / max(is_labeled.sum(), 1)
    error_colors = {f"errors ({error_rate:.1%})": _CORRECT_AND_WRONG_COLORS[is_wrong.astype(np.uint8)]}
    _plot_classes(path, cloud, card, {"ground truth": labels, "prediction": predicted}, error_colors)


def _sample_valid_indices(cloud: Cloud) -> np.ndarray:
    """Return evenly spaced valid points: enough for a full plot after a cutaway, at a cost independent of N."""
    valid_indices = np.flatnonzero(cloud.get_valid_mask())
    return valid_indices[:: max(len(valid_indices) // (4 * MAX_PLOTTED_POINTS), 1)]


def _plot_classes(
    path: Path,
    cloud: Cloud,
    card: ModelCard,
    classes_by_title: Mapping[str, np.ndarray],
    colors_by_title: Mapping[str, np.ndarray] | None = None,
) -> None:
    """Plot `cloud` once for each array of class indices [N], then once for each array of colors [N, 3]."""
    up_axis = cloud.up_axis or card.up_axis
    indices = _sample_valid_indices(cloud)
    indices = indices[find_visible_points([cloud.xyz[indices]])[0]]
    if "ceiling" in card.class_names:
        first_classes = next(iter(classes_by_title.values()))
        is_ceiling = first_classes[indices] == card.class_names.index("ceiling")
        indices = indices[_compute_cutaway_mask(cloud.xyz[indices], is_ceiling, up_axis)]

    xyz = cloud.xyz[indices]
    palette = create_palette(card)
    panels = [Panel(title, xyz, palette[classes[indices]]) for title, classes in classes_by_title.items()]
    panels += [Panel(title, xyz, colors[indices]) for title, colors in (colors_by_title or {}).items()]
    present_classes = np.setdiff1d([classes[indices] for classes in classes_by_title.values()], [IGNORED])
    legend = {card.class_names[index]: palette[index] for index in present_classes[:MAX_LEGEND_ENTRIES]}
    plot_clouds(path, panels, up_axis, legend, elevation=_ELEVATIONS.get(card.preprocessing, DEFAULT_ELEVATION))


def _compute_cutaway_mask(xyz: np.ndarray, is_ceiling: np.ndarray, up_axis: Axis) -> np.ndarray:
    """Return bool [N] for the points of a room that remain without its ceiling and the two walls near the camera."""
    if is_ceiling.all():
        return is_ceiling
    positions = convert_up_axis(xyz, up_axis, "y")
    x, height, z = ((positions - positions.min(0)) / np.maximum(np.ptp(positions, axis=0), 1e-9)).T
    is_floor = height < 0.05
    is_near_wall = (x <= 0.08) | (z >= 0.92)
    is_kept = ~is_ceiling & (height < 0.8) & (is_floor | ~is_near_wall)
    return is_kept if is_kept.any() else ~is_ceiling
