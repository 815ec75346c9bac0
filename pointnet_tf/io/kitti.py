"""Headerless rows of float32, as in the .bin files of KITTI and nuScenes."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pointnet_tf.card import XYZ
from pointnet_tf.errors import UserError
from pointnet_tf.io.cloud import Cloud, check_point_count
from pointnet_tf.io.columns import SKIP, ColumnHints
from pointnet_tf.io.fields import INTENSITY
from pointnet_tf.io.table_cloud import (
    are_names_plausible,
    create_table_cloud,
    get_explicit_names,
    list_trained_variants,
)

KITTI_COLUMNS = (*XYZ, INTENSITY)
NUSCENES_COLUMNS = (*XYZ, INTENSITY, "ring")
MAX_INFERRED_WIDTH = 16
SAMPLE_VALUE_COUNT = 6000
MIN_PERIOD_SCORE = 0.15


def read_clouds(path: Path, hints: ColumnHints) -> list[Cloud]:
    """Return the one cloud of a .bin file, whose width comes from `hints` or is that of KITTI or nuScenes."""
    file_size = path.stat().st_size
    check_point_count(path, file_size // (4 * len(hints.explicit or KITTI_COLUMNS)))
    values = np.fromfile(path, "<f4")
    # Other bytes that are read as float32 have absurd magnitudes.
    sample = values[:: len(values) // SAMPLE_VALUE_COUNT + 1]
    magnitudes = np.abs(sample[np.isfinite(sample) & (sample != 0)])
    if file_size % 4 or not magnitudes.size or np.mean((magnitudes > 1e8) | (magnitudes < 1e-12)) > 0.1:
        raise UserError(f"{path} is truncated or is not a KITTI scan: it does not contain float32 x, y and z")

    names = _choose_names(path, values, hints)
    return [create_table_cloud(str(path), names, list(values.reshape(-1, len(names)).T), format_up_axis="z")]


def _choose_names(path: Path, values: np.ndarray, hints: ColumnHints) -> Sequence[str]:
    if hints.explicit:
        if len(values) % len(hints.explicit):
            raise UserError(
                f"{path} has {len(values)} float32 values, which do not fill rows of the {len(hints.explicit)} names "
                "in --columns; is it truncated?"
            )
        return get_explicit_names(path, hints.explicit, len(hints.explicit))

    widths = _list_plausible_widths(values)
    default_names = NUSCENES_COLUMNS if path.name.lower().endswith(".pcd.bin") else KITTI_COLUMNS
    for names in [*list_trained_variants(hints.trained), default_names]:
        if len(names) not in widths:
            continue
        columns = list(values.reshape(-1, len(names)).T)
        # Five columns that are read as four mix the coordinates into the reflectance.
        has_negative_reflectance = names is default_names and (columns[3] < 0).any()
        if are_names_plausible(names, columns) and not has_negative_reflectance:
            return names
    other_widths = [width for width in widths if width != len(default_names)]
    width = min(other_widths, default=len(default_names))
    first_row = " ".join(f"{value:g}" for value in values[:width])
    raise UserError(
        f"{path} is truncated or is not a KITTI scan of x, y, z and reflectance. Its first row may be {first_row!r}; "
        f"name the columns, as in --columns {','.join([*XYZ, *[SKIP] * (width - 3)])}"
    )


def _list_plausible_widths(values: np.ndarray) -> list[int]:
    """Return the widths that divide `values` [n], and that no other width fits significantly better.

    At a wrong width every column is a mixture of the true ones, so the columns resemble each other.
    """
    widths = [width for width in range(3, MAX_INFERRED_WIDTH + 1) if len(values) % width == 0]
    heads = {width: values.reshape(-1, width)[: SAMPLE_VALUE_COUNT // width] for width in widths}
    scores = {width: _score_columns(head) for width, head in heads.items()}

    def is_better(other_width: int, width: int) -> bool:
        if other_width % width == 0:
            return other_width > width and _has_fields_as_coordinates(values.reshape(-1, other_width), width)
        noise = (other_width + 30) / heads[other_width].size
        return scores[other_width] > scores[width] + noise

    return [width for width in widths if not any(is_better(other_width, width) for other_width in widths)]


def _has_fields_as_coordinates(table: np.ndarray, width: int) -> bool:
    """Return whether cutting the rows of `table` [n, K] to `width` would put colors or normals among x and y.

    A period alone does not show that, since lasers fire in turn and a grid's coordinates repeat.
    """
    table = table[:: table.size // SAMPLE_VALUE_COUNT + 1]
    x = table[:, 0::width]
    y = table[:, 1::width]
    is_like_field = ~((x < -1) | (y < -1)).any(0)
    is_periodic = all(max(_score_columns(axis), _score_columns(np.abs(axis))) > MIN_PERIOD_SCORE for axis in (x, y))
    return is_periodic and bool(is_like_field[1:].any())


def _score_columns(table: np.ndarray) -> float:
    """Return the fraction of the variance of `table` [n, K] that lies between its columns, on a logarithmic scale."""
    table = np.arcsinh(np.nan_to_num(table), dtype=np.float64)
    return float(table.mean(0).var() / (table.var() or 1))
