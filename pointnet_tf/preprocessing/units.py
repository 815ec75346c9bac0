"""Units of length: converting coordinates to the model's, and rejecting a scene that is evidently in others."""

import math
from collections.abc import Sequence

import numpy as np

from pointnet_tf.card import ModelCard
from pointnet_tf.config.groups import METERS_PER_UNIT
from pointnet_tf.errors import UserError
from pointnet_tf.io.cloud import Cloud

# The names of two statistics in the card's `input_ranges`. Both are proportional to the unit of length.
SCENE_HEIGHT = "scene_height"
POINT_SPACING = "point_spacing"

MIN_CHECKED_POINT_COUNT = 100
# Density alone varies a hundredfold between sensors, and height severalfold between sites. Another unit changes both.
MAX_JOINT_RATIO = 6
MAX_SPACING_RATIO = 50
MAX_HEIGHT_RATIO = 50
MAX_TRAINING_RATIO = 50  # Between a training scene and the median one, in both statistics.
MAX_HEIGHT_IN_BLOCKS = 30  # This and the next are for a card without statistics.
MIN_SIZE_IN_BLOCKS = 0.1
MIN_GEOGRAPHIC_ASPECT = 100  # The height in meters over the width in degrees.


def compute_scene_statistics(extent: Sequence[float] | np.ndarray, point_count: int) -> dict[str, float]:
    """Return the height and the mean horizontal point spacing of a z-up scene of size `extent` [3]."""
    width, depth, height = map(float, extent)
    return {SCENE_HEIGHT: height, POINT_SPACING: math.sqrt(width * depth / point_count)}


def compute_scale_ranges(extents: np.ndarray, point_counts: Sequence[int]) -> dict[str, tuple[float, float]]:
    """Return the range of each statistic over the training scenes of sizes `extents` [scenes, 3].

    A scene that is evidently in another unit than the median one is excluded, so that `check_scene_scale` rejects it.
    """
    scenes = list(map(compute_scene_statistics, extents, point_counts, strict=True))
    values = np.array([list(scene.values()) for scene in scenes])
    median = np.quantile(values, 0.5, 0, method="inverted_cdf", weights=np.array(point_counts))
    is_too_large = (values > MAX_TRAINING_RATIO * median).all(1)
    is_too_small = (MAX_TRAINING_RATIO * values < median).all(1)
    values = values[~(is_too_large | is_too_small)]
    return {name: (float(column.min()), float(column.max())) for name, column in zip(scenes[0], values.T, strict=True)}


def get_unit_factors(cloud: Cloud, card: ModelCard, units: str | None) -> np.ndarray:
    """Return the factors [3] from the cloud's x, y and z to the model's unit, which is meters if it is unknown.

    Args:
        units: `--units`, which overrides what the file states.
    """
    if cloud.is_geographic and not units:
        raise _create_geographic_error(cloud)
    model_unit = card.meters_per_unit or 1.0
    if units:
        return np.full(3, METERS_PER_UNIT[units] / model_unit)
    if cloud.meters_per_unit:
        return np.divide(cloud.meters_per_unit, model_unit)
    return np.full(3, (card.files_meters_per_unit or model_unit) / model_unit)


def is_conversion_plausible(card: ModelCard, extent: np.ndarray, factors: np.ndarray, point_count: int) -> bool:
    """Return whether a scene of size `extent` [3] resembles the training data more after multiplying by `factors` [3].

    This decides for a file that states its unit, when the training files stated none.
    """
    mismatches = []
    for candidate in (extent, extent * factors):
        ratios = _compute_ratios(card, compute_scene_statistics(candidate, point_count))
        mismatches.append(sum(abs(math.log(ratio)) for ratio in ratios.values()))
    return mismatches[1] < mismatches[0]


def check_not_geographic(cloud: Cloud, bounds: np.ndarray) -> None:
    """Reject a z-up scene within `bounds` [2, 3] whose x and y are evidently degrees, although it does not say so."""
    width, depth, height = bounds[1] - bounds[0]
    if np.abs(bounds[:, :2]).max() <= 360 and 0 < MIN_GEOGRAPHIC_ASPECT * max(width, depth) < height:
        raise _create_geographic_error(cloud)


def check_scene_scale(cloud: Cloud, extent: np.ndarray, card: ModelCard, units: str | None) -> None:
    """Reject a z-up scene of size `extent` [3], in the model's unit, that is far larger or smaller than in training."""
    if len(cloud) < MIN_CHECKED_POINT_COUNT:
        return
    statistics = compute_scene_statistics(extent, len(cloud))
    if POINT_SPACING in card.input_ranges:
        ratios = _compute_ratios(card, statistics)
        spacing_ratio = ratios[POINT_SPACING]
        joint_ratios = [spacing_ratio, ratios[SCENE_HEIGHT]]
        if ratios[SCENE_HEIGHT] > MAX_HEIGHT_RATIO and spacing_ratio < MAX_JOINT_RATIO:
            raise UserError(
                f"{cloud.source} is {extent[2]:.3g} high, {ratios[SCENE_HEIGHT]:.0f} times the training data's height; "
                "convert z to the unit of x and y, or pass --units if it already is"
            )
        is_too_large = min(joint_ratios) > MAX_JOINT_RATIO or spacing_ratio > MAX_SPACING_RATIO
        is_too_small = max(joint_ratios) < 1 / MAX_JOINT_RATIO
    else:
        assert card.block_size
        spacing_ratio = statistics[POINT_SPACING] * math.sqrt(card.num_point) / card.block_size
        is_too_large = spacing_ratio > MAX_JOINT_RATIO and extent[2] > MAX_HEIGHT_IN_BLOCKS * card.block_size
        is_too_small = extent.max() < MIN_SIZE_IN_BLOCKS * card.block_size
    if not is_too_large and not is_too_small:
        return
    size = " x ".join(f"{length:.3g}" for length in extent)
    comparison = f"its point spacing is {spacing_ratio:.2g} times the training data's"
    if units:
        raise UserError(
            f"{cloud.source} measures {size} after conversion from {units}, and {comparison}; check --units. A model "
            "whose training data stated no unit is assumed to use meters"
        )
    raise UserError(
        f"{cloud.source} measures {size}, and {comparison}; pass its unit of length as --units "
        f"{'|'.join(METERS_PER_UNIT)}"
    )


def _compute_ratios(card: ModelCard, statistics: dict[str, float]) -> dict[str, float]:
    """Return the factor by which each statistic lies outside its training range, or 1."""
    ratios = {}
    for name, value in statistics.items():
        low, high = card.input_ranges.get(name, (0, 0))
        ratios[name] = value / min(max(value, low), high) if value and high else 1.0
    return ratios


def _create_geographic_error(cloud: Cloud) -> UserError:
    return UserError(
        f"{cloud.source}: x and y are degrees of longitude and latitude, not lengths; project the file to a metric "
        "coordinate system such as UTM, or pass --units if they are lengths"
    )
