"""The input channels other than the coordinates: finding their fields, and scaling them to the range 0 to 1."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from pointnet_tf.card import COLORS, XYZ, ModelCard
from pointnet_tf.errors import UserError
from pointnet_tf.io.cloud import MAX_COORDINATE, Cloud
from pointnet_tf.io.color_depth import COLOR_DEPTHS, COLOR_TOLERANCE, infer_color_range

COLOR = "color"  # The one name of red, green and blue in `--channel_ranges` and the card's `input_ranges`.
COLOR_SPREAD = "color_spread"  # In `input_ranges`: the widest trimmed range of the three, as stored.
MAX_12_BIT_COLOR = 4095  # Only 16-bit colors exceed this.
DARK_FRACTION = 1 / 200  # Colors this far below their depth fit the next smaller one.
TRIM_FRACTION = 0.01  # The statistics of a field exclude this fraction of its values at each end.
MAX_EXCESS = 4  # A channel whose upper quantile scales to more than this is in another range than in training.
MAX_DEFICIT = 50  # So is a color or intensity this many times lower than in every training cloud.
SCALED_LIMITS = (-1.0, 2.0)  # A single spike must not be the argmax of every channel.

type Range = tuple[float, float]


@dataclasses.dataclass(frozen=True)
class Channel:
    """One input channel of a cloud.

    Attributes:
        values: The field as stored, [N].
        scaling: The values that map to 0 and 1, then the limits that the result is clipped to.
    """

    values: np.ndarray
    scaling: tuple[float, float, float, float]


def scale_values(values: np.ndarray, scaling: Sequence[float] | np.ndarray) -> np.ndarray:
    """Apply a `Channel`'s `scaling` to `values` [n], in float64."""
    low, high, lower_limit, upper_limit = scaling
    return ((values.astype(np.float64) - low) / (high - low)).clip(lower_limit, upper_limit)


def is_numeric(values: np.ndarray) -> bool:
    """Return whether a field contains numbers or Booleans."""
    return values.dtype.kind in "fiub"


def get_finite_mask(values: np.ndarray) -> np.ndarray:
    """Return bool [N]: whether each of the float `values` is finite and not a no-data marker."""
    return np.abs(values) < np.float64(MAX_COORDINATE)


def compute_trimmed_range(values: np.ndarray) -> Range:
    """Return the range of `values` [N] without the most extreme `TRIM_FRACTION` at each end."""
    trim_count = int(np.ceil(TRIM_FRACTION * len(values))) if len(values) >= 10 else 0
    indices = [trim_count, len(values) - 1 - trim_count]
    low, high = np.partition(values, indices)[indices]
    return float(low), float(high)


def find_fields(cloud: Cloud, names: Sequence[str]) -> dict[str, np.ndarray]:
    """Return the numeric field [N] of each of `names`, or raise `UserError` with those that are missing."""
    # A channel without a name, as in a TF1 checkpoint, is the field in that position.
    by_position = {f"channel{index}": values for index, values in enumerate(cloud.fields.values(), 3)}
    fields = {name: values for name, values in {**by_position, **cloud.fields}.items() if is_numeric(values)}
    if missing := [name for name in names if name not in fields]:
        available = ", ".join([*XYZ, *cloud.fields])
        raise UserError(
            f"{cloud.source} is missing {', '.join(missing)}, which the model needs; it has {available}; see --columns"
        )
    return {name: fields[name] for name in names}


def create_channels(
    cloud: Cloud, names: Sequence[str], card: ModelCard, explicit_ranges: Mapping[str, Range], is_checked: bool
) -> list[Channel]:
    """Return the channels `names` of a cloud whose points are all valid.

    Args:
        explicit_ranges: `--channel_ranges`, which overrides the card and is not checked.
        is_checked: Whether to reject values far outside those of the training data.
    """
    fields = find_fields(cloud, names)
    colors = [values for name, values in fields.items() if name in COLORS]
    color_range = explicit_ranges.get(COLOR)
    if colors and not color_range:
        color_range = _resolve_color_range(cloud, colors, card, is_checked)

    channels = []
    for name, values in fields.items():
        if name in explicit_ranges:
            scaling = (*explicit_ranges[name], *SCALED_LIMITS)
        elif color_range and name in COLORS:
            scaling = (*color_range, 0.0, 1.0)
        elif name in card.channel_ranges:
            scaling = (*card.channel_ranges[name], *SCALED_LIMITS)
            if is_checked:
                _check_range(cloud, name, compute_trimmed_range(values)[1], card.channel_ranges[name], card)
        else:
            scaling = (0.0, 1.0, -np.inf, np.inf)
        channels.append(Channel(values, scaling))
    return channels


def _resolve_color_range(cloud: Cloud, colors: Sequence[np.ndarray], card: ModelCard, is_checked: bool) -> Range:
    """Take the depth from the field's type, else from the training data, else from the format's convention."""
    if cloud.color_range and not is_checked:
        return 0.0, cloud.color_range
    color_ranges = [compute_trimmed_range(values) for values in colors]
    brightness = max(high for _, high in color_ranges)
    depth = cloud.color_range or card.color_range or infer_color_range(brightness, colors[0].dtype.kind == "f")
    nominal_depth = COLOR_DEPTHS[-1] if brightness > MAX_12_BIT_COLOR else cloud.nominal_color_range
    if not cloud.color_range and nominal_depth and _fits_depth(brightness, nominal_depth):
        has_fractions = nominal_depth == 1
        # Dark colors of a larger depth look like bright ones of a smaller depth, unless they have fractions.
        if brightness > COLOR_TOLERANCE * depth or (has_fractions and not _fits_depth(brightness, depth)):
            depth = nominal_depth
    if is_checked:
        _check_range(cloud, COLOR, brightness, (0.0, depth), card)
        if card.input_ranges.get(COLOR_SPREAD, (0, 0))[0] and not np.ptp(color_ranges, axis=1).any():
            raise UserError(
                f"{cloud.source}: all its points have one color, unlike the training data's; use a model trained "
                f"without color (--channels), or pass --channel_ranges {COLOR}=0:{depth:g} if it is real"
            )
    return 0.0, depth


def _fits_depth(brightness: float, depth: float) -> bool:
    return DARK_FRACTION * depth < brightness <= COLOR_TOLERANCE * depth


def _check_range(cloud: Cloud, name: str, upper_quantile: float, value_range: Range, card: ModelCard) -> None:
    low, high = value_range
    level = (upper_quantile - low) / (high - low)
    default_lowest_level = DARK_FRACTION * MAX_DEFICIT if name == COLOR else 0
    lowest_level = card.input_ranges.get(name, (default_lowest_level, 1))[0]
    is_too_low = lowest_level > 0 and level < lowest_level / MAX_DEFICIT
    if not is_too_low and abs(level) <= (COLOR_TOLERANCE if name == COLOR else MAX_EXCESS):
        return
    if not upper_quantile:
        raise UserError(
            f"{cloud.source}: its {name} values are all zero, unlike the training data's; use a model trained without "
            f"them (--channels), or pass --channel_ranges {name}={low:g}:{high:g} if they are real"
        )
    raise UserError(
        f"{cloud.source}: its {name} values reach {upper_quantile:g}, but the model expects {low:g} to {high:g}; "
        f"pass this file's own scale as --channel_ranges {name}=LOW:HIGH"
    )
