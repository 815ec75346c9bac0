"""`preprocessing.channels.create_channels` in TensorFlow operations, for values that arrive as an array of floats."""

import tensorflow as tf

from pointnet_tf.card import COLORS, ModelCard
from pointnet_tf.exports.graph_outliers import compute_trimmed_limits
from pointnet_tf.io.color_depth import COLOR_DEPTHS, COLOR_TOLERANCE
from pointnet_tf.preprocessing import channels

_MIN_TRIMMED_COUNT = 10  # See `channels.compute_trimmed_range`.


def scale_channels(points: tf.Tensor, card: ModelCard) -> tf.Tensor:
    """Scale the colors and the card's `channel_ranges` in `points`, float64 [n, K]. Out-of-range values fail."""
    columns = dict(zip(card.channels, tf.unstack(points, axis=1), strict=True))
    if color_names := [name for name in card.channels if name in COLORS]:
        colors = tf.stack([columns[name] for name in color_names])
        brightness = tf.reduce_max(_compute_upper_quantile(colors))
        depth = _resolve_color_range(colors, brightness, card)
        with tf.control_dependencies([_assert_level(channels.COLOR, brightness / depth, card)]):
            columns |= {name: tf.clip_by_value(columns[name] / depth, 0, 1) for name in color_names}
    for name, (low, high) in card.channel_ranges.items():
        if name in card.channels[3:] and name not in COLORS:
            scaled = (columns[name] - low) / (high - low)
            with tf.control_dependencies([_assert_level(name, _compute_upper_quantile(scaled), card)]):
                columns[name] = tf.clip_by_value(scaled, *channels.SCALED_LIMITS)
    return tf.stack(list(columns.values()), 1)


def _compute_upper_quantile(values: tf.Tensor) -> tf.Tensor:
    is_trimmed = tf.cast(tf.shape(values)[-1] >= _MIN_TRIMMED_COUNT, tf.float64)
    return compute_trimmed_limits(values, is_trimmed * channels.TRIM_FRACTION)[1]


def _resolve_color_range(colors: tf.Tensor, brightness: tf.Tensor, card: ModelCard) -> tf.Tensor:
    """Return the value of full brightness of `colors` [3, n]."""
    depths = tf.constant(COLOR_DEPTHS, tf.float64)
    if card.color_range:
        depth = tf.constant(card.color_range, tf.float64)
    else:
        depth = tf.reduce_min(tf.where(brightness <= COLOR_TOLERANCE * depths, depths, depths[-1]))

    def fits_depth(candidate: tf.Tensor) -> tf.Tensor:
        return (channels.DARK_FRACTION * candidate < brightness) & (brightness <= COLOR_TOLERANCE * candidate)

    nominal_depth = tf.where(tf.reduce_any(colors != tf.floor(colors)), depths[0], depths[1])
    nominal_depth = tf.where(brightness > channels.MAX_12_BIT_COLOR, depths[-1], nominal_depth)
    has_fractions = nominal_depth == 1
    is_unlike_training = (brightness > COLOR_TOLERANCE * depth) | (has_fractions & ~fits_depth(depth))
    return tf.where(fits_depth(nominal_depth) & is_unlike_training, nominal_depth, depth)


def _assert_level(name: str, level: tf.Tensor, card: ModelCard) -> tf.Operation:
    """Fail if the scaled upper quantile `level` of the channel `name` is far outside the training data's."""
    is_color = name == channels.COLOR
    default_lowest_level = channels.DARK_FRACTION * channels.MAX_DEFICIT if is_color else 0
    lowest_level = card.input_ranges.get(name, (default_lowest_level, 1))[0]
    is_in_range = tf.abs(level) <= (COLOR_TOLERANCE if is_color else channels.MAX_EXCESS)
    if lowest_level > 0:
        is_in_range &= level >= lowest_level / channels.MAX_DEFICIT
    return tf.Assert(is_in_range, [f"the {name} values of a cloud are far outside the training data's range; rescale"])
