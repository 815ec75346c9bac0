"""The color of each class, in labeled files and plots."""

import colorsys

import numpy as np

from pointnet_tf.benchmark_metadata import S3DIS, S3DIS_COLORS
from pointnet_tf.card import ModelCard

_IGNORED_COLOR = (128, 128, 128)
_FIRST_HUE = 0.58
_HUE_STEP = 0.381966  # The golden angle keeps the hues of consecutive classes far apart.


def create_palette(card: ModelCard) -> np.ndarray:
    """Return uint8 [S + 1, 3]: a color per class, then gray for `IGNORED`. S3DIS has the reference's colors."""
    if card.class_names == S3DIS:
        return np.array([*S3DIS_COLORS.values(), _IGNORED_COLOR], np.uint8)
    colors = []
    for index in range(card.num_classes):
        hue = (_FIRST_HUE + index * _HUE_STEP) % 1
        brightness = 0.7 if index // 5 % 2 else 0.9
        colors.append(np.round(255 * np.array(colorsys.hsv_to_rgb(hue, 0.75, brightness))))
    return np.array([*colors, _IGNORED_COLOR], np.uint8)
