"""Fits the preprocessor on the training data: the card's channels, ranges, unit, up axis and geometry."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from pointnet_tf.card import COLORS, NORMALS, XYZ, Axis, ModelCard
from pointnet_tf.config.groups import METERS_PER_UNIT, PreprocessingSettings
from pointnet_tf.console import logger
from pointnet_tf.errors import UserError
from pointnet_tf.io.color_depth import infer_color_range
from pointnet_tf.preprocessing.base import Preprocessor
from pointnet_tf.preprocessing.channels import COLOR, COLOR_SPREAD, Range
from pointnet_tf.preprocessing.geometry import convert_up_axis
from pointnet_tf.preprocessing.statistics import CloudStatistics


def fit_preprocessor(
    preprocessor_class: type[Preprocessor],
    card: ModelCard,
    statistics: Sequence[CloudStatistics],
    settings: PreprocessingSettings,
    pretrained_card: ModelCard | None = None,
) -> ModelCard:
    """Return `card` with its preprocessing fields filled in.

    Args:
        preprocessor_class: The task's preprocessor.
        card: The dataset's task and classes, and the run's `num_point`.
        statistics: Of each training cloud. A benchmark has none, because its card is already complete.
        settings: The user's overrides, with `channels` as canonical field names.
        pretrained_card: The card of `--init_from`. Its weights suit the input that they were trained on, so its
            channels, ranges, unit, orientation and block size are kept.
    """
    card = card.replace(channels=_choose_channels(preprocessor_class, card, statistics, settings, pretrained_card))
    if statistics:
        card = _fit_up_axis(preprocessor_class, card, statistics, settings.up_axis, pretrained_card)
        card = _fit_unit(card, statistics, settings.units, pretrained_card)
    if pretrained_card:
        card = card.replace(channel_ranges=pretrained_card.channel_ranges)
        card = card.replace(block_size=pretrained_card.block_size or card.block_size)
        if preprocessor_class.get_network_up_axis(pretrained_card) != preprocessor_class.get_network_up_axis(card):
            files_up_axis = card.up_axis if statistics else None
            card = card.replace(up_axis=pretrained_card.up_axis, files_up_axis=files_up_axis)
    if statistics:
        card = _fit_channel_ranges(card, statistics, settings)

    files_up_axis = card.files_up_axis or card.up_axis
    extents = np.array([_convert_extent(cloud, card, settings.units) for cloud in statistics]).reshape(-1, 3)
    extents = np.abs(convert_up_axis(extents, files_up_axis, "z"))
    return preprocessor_class.fit_geometry(card, extents, [cloud.point_count for cloud in statistics], settings)


def _choose_channels(
    preprocessor_class: type[Preprocessor],
    card: ModelCard,
    statistics: Sequence[CloudStatistics],
    settings: PreprocessingSettings,
    pretrained_card: ModelCard | None,
) -> tuple[str, ...]:
    """By default, take the normals, colors, intensity and unnamed columns that every cloud has and that vary."""
    if pretrained_card:
        if settings.channels not in (None, pretrained_card.channels):
            raise UserError(f"--init_from has the channels {','.join(pretrained_card.channels)}; omit --channels")
        return pretrained_card.channels
    if settings.channels or not statistics:
        return settings.channels or card.channels

    cloud_counts = Counter(name for cloud in statistics for name in cloud.fields)
    common_names = {name for name, count in cloud_counts.items() if count == len(statistics)}
    varying_names = {name for name in common_names if np.ptp(_compute_field_range(statistics, name))}
    groups = [NORMALS, COLORS, ("intensity",), *((name,) for name in cloud_counts if name.startswith("column"))]
    selected_groups = [group for group in groups if set(group) <= common_names and set(group) & varying_names]
    field_names = [name for group in selected_groups for name in group]
    constant_names = common_names - varying_names
    if unused_names := [name for name in cloud_counts if name not in field_names and name not in constant_names]:
        logger.info(f"Fields that are not used unless --channels names them: {', '.join(unused_names)}")
    return (*XYZ, *field_names, *preprocessor_class.derived_channels)


def _fit_up_axis(
    preprocessor_class: type[Preprocessor],
    card: ModelCard,
    statistics: Sequence[CloudStatistics],
    explicit_axis: Axis | None,
    pretrained_card: ModelCard | None,
) -> ModelCard:
    """Choose one vertical axis for all files, now and later, whatever their format."""
    format_axes = {cloud.format_up_axis for cloud in statistics} - {None}
    format_axis = format_axes.pop() if len(format_axes) == 1 else None
    if pretrained_card:
        explicit_axis = explicit_axis or pretrained_card.files_up_axis
        up_axis = (format_axis if pretrained_card.converts_up_axis else None) or pretrained_card.up_axis
    else:
        up_axis = format_axis or preprocessor_class.default_up_axis
    if not explicit_axis and len({cloud.format_up_axis for cloud in statistics}) > 1:
        logger.info(f"Assuming that {up_axis} is up in all files, whatever their format; see --up_axis")
    return card.replace(up_axis=explicit_axis or up_axis, files_up_axis=explicit_axis, converts_up_axis=False)


def _fit_unit(
    card: ModelCard, statistics: Sequence[CloudStatistics], units: str | None, pretrained_card: ModelCard | None
) -> ModelCard:
    """Take `units`, or the most common horizontal unit that the files state."""
    stated_units = Counter(cloud.meters_per_unit[0] for cloud in statistics if cloud.meters_per_unit)
    files_unit = METERS_PER_UNIT[units] if units else max(stated_units, key=stated_units.__getitem__, default=None)
    if not pretrained_card:
        return card.replace(meters_per_unit=files_unit)
    network_unit = pretrained_card.meters_per_unit or (1.0 if units else files_unit)
    files_unit = files_unit or pretrained_card.files_meters_per_unit
    return card.replace(
        meters_per_unit=network_unit, files_meters_per_unit=None if files_unit == network_unit else files_unit
    )


def _convert_extent(cloud: CloudStatistics, card: ModelCard, units: str | None) -> np.ndarray:
    network_unit = card.meters_per_unit or 1.0
    stated_unit = None if units else cloud.meters_per_unit
    return np.multiply(cloud.extent, stated_unit or card.files_meters_per_unit or network_unit) / network_unit


def _fit_channel_ranges(
    card: ModelCard, statistics: Sequence[CloudStatistics], settings: PreprocessingSettings
) -> ModelCard:
    """Choose the range of each field. Ranges that the card already has, from a pretrained model, are kept."""
    common_names = [name for name in card.channels[3:] if all(name in cloud.fields for cloud in statistics)]
    channel_ranges = {}
    input_ranges = {}
    for name in common_names:
        value_range = settings.channel_ranges.get(name) or card.channel_ranges.get(name)
        if not value_range and name not in NORMALS + COLORS:
            value_range = _compute_field_range(statistics, name)
        if value_range and np.ptp(value_range):
            channel_ranges[name] = value_range
    if "intensity" in channel_ranges:
        low, high = channel_ranges["intensity"]
        levels = [(cloud.fields["intensity"].trimmed_range[1] - low) / (high - low) for cloud in statistics]
        input_ranges["intensity"] = (min(levels), max(levels))

    color_range = None
    if color_names := [name for name in common_names if name in COLORS]:
        brightnesses = [max(cloud.fields[name].trimmed_range[1] for name in color_names) for cloud in statistics]
        color_range = _fit_color_range(statistics, brightnesses, settings.channel_ranges.get(COLOR))
        levels = [
            value / (cloud.color_range or color_range) for cloud, value in zip(statistics, brightnesses, strict=True)
        ]
        input_ranges[COLOR] = (min(levels), max(levels))
        spreads = [max(np.ptp(cloud.fields[name].trimmed_range) for name in color_names) for cloud in statistics]
        input_ranges[COLOR_SPREAD] = (min(spreads), max(spreads))
    return card.replace(channel_ranges=channel_ranges, color_range=color_range, input_ranges=input_ranges)


def _compute_field_range(statistics: Sequence[CloudStatistics], name: str) -> Range:
    """Return a field's range over all clouds: without its extreme values, unless they are all that varies."""
    fields = [cloud.fields[name] for cloud in statistics]
    values = [field.trimmed_range for field in fields]
    if not np.ptp(values):
        values = [field.full_range for field in fields]
    return float(np.min(values)), float(np.max(values))


def _fit_color_range(
    statistics: Sequence[CloudStatistics], brightnesses: Sequence[float], explicit_range: Range | None
) -> float:
    """Return the one color depth of the clouds whose type states none."""
    if explicit_range:
        if explicit_range[0]:
            raise UserError(f"in training, --channel_ranges {COLOR} must start at 0, not at {explicit_range[0]:g}")
        return explicit_range[1]
    sources_by_depth = {
        infer_color_range(brightness, cloud.has_float_colors): cloud.source
        for cloud, brightness in zip(statistics, brightnesses, strict=True)
        if brightness and not cloud.color_range
    }
    if len(sources_by_depth) > 1:
        examples = " but ".join(f"up to {depth:g} in {source}" for depth, source in sorted(sources_by_depth.items()))
        raise UserError(
            f"the colors go {examples}; convert the files to one depth, or pass --channel_ranges "
            f"{COLOR}=0:{max(sources_by_depth):g} if the former are that dark"
        )
    if sources_by_depth:
        return max(sources_by_depth)
    return max(cloud.color_range or 255.0 for cloud in statistics)
