"""`--data demo`: generated y-up shapes with labeled parts, and z-up rooms furnished with them."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from pointnet_tf.card import COLORS, SCENE_CHANNELS, ModelCard, TaskName
from pointnet_tf.datasets.spec import TEST, TRAIN, DatasetRecord, DatasetSpec
from pointnet_tf.io.cloud import Cloud
from pointnet_tf.io.fields import LABEL
from pointnet_tf.preprocessing.base import Conventions
from pointnet_tf.preprocessing.geometry import convert_up_axis
from pointnet_tf.tasks.registry import TASKS

type _Vector = tuple[float, float, float]


class _Piece(NamedTuple):
    part: str
    sample_points: Callable[[int, np.random.Generator], np.ndarray]  # From a surface within the unit cube.
    center: _Vector
    size: _Vector


def _sample_box(point_count: int, rng: np.random.Generator) -> np.ndarray:
    points = rng.uniform(-0.5, 0.5, (point_count, 3))
    face_coordinates = rng.choice([-0.5, 0.5], point_count)
    points[np.arange(point_count), rng.integers(0, 3, point_count)] = face_coordinates
    return points


def _sample_tube(point_count: int, rng: np.random.Generator, top_diameter: float = 1) -> np.ndarray:
    angles = rng.uniform(0, 2 * np.pi, point_count)
    heights = rng.uniform(0, 1, point_count)
    radii = (1 + (top_diameter - 1) * heights) / 2
    return np.stack([radii * np.cos(angles), heights - 0.5, radii * np.sin(angles)], 1)


_sample_cone = partial(_sample_tube, top_diameter=0.3)


def _create_legs(x: float, z: float, height: float) -> list[_Piece]:
    centers = [(leg_x, height / 2, leg_z) for leg_x in (-x, x) for leg_z in (-z, z)]
    return [_Piece("leg", _sample_tube, center, (0.06, height, 0.06)) for center in centers]


SHAPES: dict[str, list[_Piece]] = {
    "airplane": [
        _Piece("body", _sample_box, (0, 0.1, 0), (0.16, 0.16, 1.5)),
        _Piece("wing", _sample_box, (0, 0.1, 0.1), (1.4, 0.03, 0.28)),
        _Piece("tail", _sample_box, (0, 0.32, -0.66), (0.03, 0.3, 0.18)),
    ],
    "bottle": [
        _Piece("body", _sample_tube, (0, 0.25, 0), (0.25, 0.5, 0.25)),
        _Piece("neck", _sample_cone, (0, 0.62, 0), (0.25, 0.25, 0.25)),
    ],
    "chair": [
        _Piece("seat", _sample_box, (0, 0.45, 0), (0.5, 0.05, 0.5)),
        _Piece("back", _sample_box, (0, 0.74, -0.23), (0.5, 0.52, 0.05)),
        *_create_legs(0.21, 0.21, 0.42),
    ],
    "lamp": [
        _Piece("base", _sample_cone, (0, 0.04, 0), (0.45, 0.08, 0.45)),
        _Piece("pole", _sample_tube, (0, 0.68, 0), (0.05, 1.2, 0.05)),
        _Piece("shade", _sample_cone, (0, 1.44, 0), (0.55, 0.32, 0.55)),
    ],
    "table": [_Piece("top", _sample_box, (0, 0.75, 0), (1.3, 0.05, 0.8)), *_create_legs(0.58, 0.33, 0.72)],
}
PARTS = tuple(dict.fromkeys(f"{shape}_{piece.part}" for shape, pieces in SHAPES.items() for piece in pieces))
ROOM_COLORS = {
    "ceiling": (225, 225, 220),
    "floor": (140, 120, 100),
    "wall": (200, 200, 185),
    "table": (150, 100, 60),
    "chair": (70, 90, 140),
    "lamp": (210, 180, 90),
}
_FURNITURE = ("table", "chair", "chair", "lamp")


def create_shape(name: str, point_count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the points [N, 3] of the shape `name` with random proportions, and the index in `PARTS` of each, [N]."""
    pieces = SHAPES[name]
    areas = np.array([x * y + y * z + z * x for x, y, z in (piece.size for piece in pieces)])
    counts = rng.multinomial(point_count, areas / areas.sum())
    xyz = [
        piece.sample_points(count, rng) * piece.size + piece.center for piece, count in zip(pieces, counts, strict=True)
    ]
    labels = np.repeat([PARTS.index(f"{name}_{piece.part}") for piece in pieces], counts)
    order = rng.permutation(point_count)
    return np.concatenate(xyz)[order] * rng.uniform(0.8, 1.2, 3), labels[order]


def _create_object(name: str, seed: tuple[int, int]) -> Cloud:
    xyz, labels = create_shape(name, 2048, np.random.default_rng(seed))
    return Cloud(f"demo {name}", xyz, {LABEL: labels}, up_axis="y")


def create_room(seed: int | tuple[int, int]) -> Cloud:
    """Return a furnished room with colors, `label` as indices into `ROOM_COLORS`, and `instance`."""
    rng = np.random.default_rng(seed)
    size = np.array([*rng.uniform(3.5, 4, 2), 2.6])
    shell = (_sample_box(15_000, rng) + 0.5) * size
    heights = shell[:, 2]
    instances = [
        ("floor", shell[heights == 0]),
        ("ceiling", shell[heights == size[2]]),
        ("wall", shell[(heights > 0) & (heights < size[2])]),
    ]
    positions = rng.permutation([(0.27, 0.27), (0.27, 0.73), (0.73, 0.27), (0.73, 0.73)]) * size[:2]
    for name, (x, y) in zip(_FURNITURE, positions, strict=True):
        instances.append((name, convert_up_axis(create_shape(name, 1500, rng)[0], "y", "z") + np.array([x, y, 0])))
    counts = [len(points) for _, points in instances]
    labels = np.repeat([list(ROOM_COLORS).index(name) for name, _ in instances], counts)
    colors = np.array(list(ROOM_COLORS.values()))[labels] + rng.normal(0, 25, (len(labels), 3))
    fields = dict(zip(COLORS, colors.clip(0, 255).astype(np.uint8).T, strict=True))
    fields |= {LABEL: labels, "instance": np.repeat(np.arange(len(instances)), counts)}
    xyz = np.concatenate([points for _, points in instances])
    return Cloud("demo room", xyz, fields, up_axis="z", color_range=255)


def _create_object_record(task: TaskName, split_index: int, index: int) -> DatasetRecord:
    class_index = index % len(SHAPES)
    name = list(SHAPES)[class_index]
    return DatasetRecord(
        f"{name}_{split_index}_{index}",
        partial(_create_object, name, (split_index, index)),
        label=None if TASKS[task].has_point_labels else class_index,
        category=name if TASKS[task].has_categories else "",
    )


def _create_room_record(task: TaskName, split_index: int, index: int) -> DatasetRecord:
    prefix = ("room", "test_room")[split_index]
    return DatasetRecord(f"{prefix}_{index}", partial(create_room, (split_index, index)))


class _Demo(NamedTuple):
    card: ModelCard
    create_record: Callable[[TaskName, int, int], DatasetRecord]
    record_counts: tuple[int, int]  # Of the training and the test split.
    recipe: dict[str, float]


_CATEGORIES = {name: [index for index, part in enumerate(PARTS) if part.startswith(name)] for name in SHAPES}
_DEMOS: dict[TaskName, _Demo] = {
    "classification": _Demo(
        ModelCard("classification", tuple(SHAPES)),
        _create_object_record,
        (320, 100),
        {"num_point": 256, "max_epoch": 15},
    ),
    "parts": _Demo(
        ModelCard("parts", PARTS, categories=_CATEGORIES),
        _create_object_record,
        (160, 40),
        {"num_point": 256, "max_epoch": 10, "batch_size": 16},
    ),
    "scenes": _Demo(
        ModelCard(
            "scenes",
            tuple(ROOM_COLORS),
            channels=SCENE_CHANNELS,
            up_axis="z",
            block_size=1.0,
            meters_per_unit=1.0,
            color_range=255,
        ),
        _create_room_record,
        (8, 2),
        {"num_point": 256, "max_epoch": 8, "batch_size": 16, "stride": 1.0},
    ),
}


def create_demo_dataset(task: TaskName) -> DatasetSpec:
    """Return the generated dataset for `task`."""
    demo = _DEMOS[task]

    def list_records(split_index: int) -> list[DatasetRecord]:
        return [demo.create_record(task, split_index, index) for index in range(demo.record_counts[split_index])]

    splits = {TRAIN: partial(list_records, 0), TEST: partial(list_records, 1)}
    conventions = Conventions(is_benchmark=True)  # Like a benchmark's, every point is real and in range.
    return DatasetSpec("generated demo", demo.card, splits, conventions=conventions, recipe=demo.recipe)
