"""The confusion matrix as an image.

Every evaluation of a classifier writes it, so it uses Pillow: Matplotlib would double the time that an export takes.
"""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from pointnet_tf.io.atomic_write import write_atomically
from pointnet_tf.reports.figures import find_font_file, format_label

MAX_LABELED_CLASSES = 100
_MAX_LABEL_LENGTH = 24
_LOW_COLOR = np.array([247, 251, 255])
_HIGH_COLOR = np.array([8, 48, 107])

# In pixels.
_FONT_SIZE = 14
_LINE_HEIGHT = 18
_MARGIN = 10
_MIN_MATRIX_SIDE = 360
_UNLABELED_MATRIX_SIDE = 1600
_COLOR_BAR_WIDTH = 18


def plot_confusion(path: Path, confusion: np.ndarray, class_names: Sequence[str]) -> None:
    """Plot the counts `confusion` [true, predicted] as fractions of each true class."""
    font = ImageFont.truetype(find_font_file(), _FONT_SIZE)
    class_count = len(class_names)
    if class_count <= MAX_LABELED_CLASSES:
        cell_side = max(math.ceil(_MIN_MATRIX_SIDE / class_count), _LINE_HEIGHT)
        labels = [format_label(name, _MAX_LABEL_LENGTH) for name in class_names]
    else:
        cell_side = max(_UNLABELED_MATRIX_SIDE // class_count, 1)
        labels = []
    side = cell_side * class_count
    label_width = math.ceil(max(map(font.getlength, labels), default=0))
    row_axis = _render_axis("true", labels, label_width, side, font)
    column_axis = _render_axis("predicted", labels, label_width, side, font, is_title_flipped=True)
    color_bar = _render_color_bar(side, font)
    fractions = confusion / np.maximum(confusion.sum(1, keepdims=True), 1)

    left = row_axis.width
    image = Image.new("RGB", (left + side + color_bar.width, _MARGIN + side + left), "white")
    image.paste(_colorize(fractions).resize((side, side), Image.Resampling.NEAREST), (left, _MARGIN))
    image.paste(row_axis, (0, _MARGIN))
    image.paste(column_axis.transpose(Image.Transpose.ROTATE_90), (left, _MARGIN + side))
    image.paste(color_bar, (left + side, _MARGIN))
    ImageDraw.Draw(image).rectangle((left - 1, _MARGIN - 1, left + side, _MARGIN + side), outline="gray")
    with write_atomically(path) as temporary_path:
        image.save(temporary_path, compress_level=3)


def _colorize(fractions: np.ndarray) -> Image.Image:
    colors = _LOW_COLOR + fractions[..., None] * (_HIGH_COLOR - _LOW_COLOR)
    return Image.fromarray(colors.round().astype(np.uint8))


def _render_vertical_text(text: str, length: int, font: ImageFont.FreeTypeFont) -> Image.Image:
    """Return `text`, centered in a strip of height `length` and reading upward."""
    strip = Image.new("RGB", (length, _LINE_HEIGHT), "white")
    ImageDraw.Draw(strip).text((length / 2, _LINE_HEIGHT / 2), text, "black", font, "mm")
    return strip.transpose(Image.Transpose.ROTATE_90)


def _render_axis(
    title: str,
    labels: Sequence[str],
    label_width: int,
    length: int,
    font: ImageFont.FreeTypeFont,
    is_title_flipped: bool = False,
) -> Image.Image:
    """Return a vertical axis. With `is_title_flipped`, its title is upright once the axis is rotated to the bottom."""
    axis = Image.new("RGB", (_LINE_HEIGHT + label_width + 3 * _MARGIN, length), "white")
    axis.paste(_render_vertical_text(title, length, font).rotate(180 if is_title_flipped else 0), (_MARGIN, 0))
    draw = ImageDraw.Draw(axis)
    for index, label in enumerate(labels):
        draw.text((axis.width - _MARGIN / 2, (index + 0.5) * length / len(labels)), label, "black", font, "rm")
    return axis


def _render_color_bar(height: int, font: ImageFont.FreeTypeFont) -> Image.Image:
    tick_left = 3 * _MARGIN + _COLOR_BAR_WIDTH
    title_left = tick_left + 3 * _MARGIN
    bar = Image.new("RGB", (title_left + _LINE_HEIGHT + _MARGIN, height), "white")
    gradient = np.linspace(1, 0, height)[:, None].repeat(_COLOR_BAR_WIDTH, 1)
    bar.paste(_colorize(gradient), (2 * _MARGIN, 0))
    bar.paste(_render_vertical_text("fraction of the true class", height, font), (title_left, 0))
    for text, top, anchor in (("1", 0, "lt"), ("0.5", height / 2, "lm"), ("0", height, "lb")):
        ImageDraw.Draw(bar).text((tick_left - _MARGIN / 2, top), text, "black", font, anchor)
    return bar
