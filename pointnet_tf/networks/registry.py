"""Every network, by name."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import keras

import cacnn_tf
from pointnet_tf.benchmark_metadata import BENCHMARK_CARDS, SCANNET_CARD, SHAPENET_NORMALS_CARD, SHAPENET_PARTS
from pointnet_tf.card import XYZ, ModelCard, TaskName
from pointnet_tf.errors import UserError
from pointnet_tf.networks import pointnet2, pointnet2_geometry
from pointnet_tf.networks.cacnn import cacnn, cacnn_lite
from pointnet_tf.networks.classification import pointnet_cls, pointnet_cls_basic
from pointnet_tf.networks.part_seg import pointnet_part_seg
from pointnet_tf.networks.seg import pointnet_seg
from pointnet_tf.networks.sem_seg import pointnet_sem_seg


@dataclasses.dataclass(frozen=True)
class Network:
    """A registry entry.

    Attributes:
        build: Takes a card and the network's options, and returns the model.
        tasks: The tasks that it can be trained for. The first is its default.
        decayed_scope: Weight decay applies to the layers under this scope.
        requires_fixed_point_count: Whether its output depends on point density and order. See `ModelCard`.
        wrapped_function: The function whose keyword-only arguments `build` forwards, if any.
        benchmark_card: The card of its benchmark, if that is not the task's.
    """

    build: Callable[..., keras.Model]
    tasks: tuple[TaskName, ...]
    decayed_scope: str = ""
    requires_fixed_point_count: bool = False
    wrapped_function: Callable[..., Any] | None = None
    benchmark_card: ModelCard | None = None

    @property
    def option_names(self) -> list[str]:
        """The keyword arguments of `build`."""
        forwarded_names = inspect.getfullargspec(self.wrapped_function).kwonlyargs if self.wrapped_function else []
        return inspect.getfullargspec(self.build).args[1:] + forwarded_names


def _create_pointnet2_entry(build: Callable[..., keras.Model], benchmark_card: ModelCard) -> Network:
    return Network(
        build,
        (benchmark_card.task,),
        requires_fixed_point_count=True,
        wrapped_function=pointnet2_geometry.apply_encoder,
        benchmark_card=benchmark_card,
    )


NETWORKS = {
    "pointnet_cls": Network(pointnet_cls, ("classification",)),
    "pointnet_cls_basic": Network(pointnet_cls_basic, ("classification",)),
    "pointnet_seg": Network(pointnet_seg, ("parts", "scenes")),
    "pointnet_part_seg": Network(pointnet_part_seg, ("parts",), decayed_scope="seg/"),
    "pointnet_sem_seg": Network(pointnet_sem_seg, ("scenes",)),
    "pointnet2_cls_ssg": _create_pointnet2_entry(pointnet2.pointnet2_cls_ssg, BENCHMARK_CARDS["classification"]),
    "pointnet2_cls_msg": _create_pointnet2_entry(pointnet2.pointnet2_cls_msg, BENCHMARK_CARDS["classification"]),
    "pointnet2_part_seg": _create_pointnet2_entry(pointnet2.pointnet2_part_seg, SHAPENET_NORMALS_CARD),
    "pointnet2_part_seg_msg_one_hot": _create_pointnet2_entry(
        pointnet2.pointnet2_part_seg_msg_one_hot, SHAPENET_NORMALS_CARD
    ),
    "pointnet2_sem_seg": _create_pointnet2_entry(pointnet2.pointnet2_sem_seg, SCANNET_CARD),
    "cacnn": Network(cacnn, ("parts", "scenes"), requires_fixed_point_count=True, wrapped_function=cacnn_tf.cacnn),
    "cacnn_lite": Network(
        cacnn_lite, ("parts", "scenes"), requires_fixed_point_count=True, wrapped_function=cacnn_tf.cacnn_lite
    ),
}


def get_network(name: str) -> Network:
    """Return the registry entry `name`, or raise `UserError` with the valid names."""
    if name not in NETWORKS:
        raise UserError(f"there is no network called {name!r}; choose from {', '.join(NETWORKS)}")
    return NETWORKS[name]


def check_task(name: str, task: TaskName) -> None:
    """Raise `UserError` unless the network `name` supports `task`."""
    if task not in get_network(name).tasks:
        alternatives = ", ".join(other_name for other_name, network in NETWORKS.items() if task in network.tasks)
        raise UserError(f"{name} cannot do {task}, which is this data's task; set --model to one of {alternatives}")


def build_model(card: ModelCard) -> keras.Model:
    """Return the network that `card` names, with the card's options and newly initialized weights."""
    check_task(card.network, card.task)
    network = get_network(card.network)
    if unknown_names := card.options.keys() - network.option_names:
        raise UserError(f"{card.network} has no option {min(unknown_names)}; it has {', '.join(network.option_names)}")
    card = card.replace(requires_fixed_point_count=network.requires_fixed_point_count)
    return network.build(card, **card.options)


def replace_channels(card: ModelCard, channels: Sequence[str]) -> ModelCard:
    """Return a benchmark's `card` with `channels`. Other channels imply other data, of unknown unit and color depth."""
    if tuple(channels) == card.channels:
        return card
    return card.replace(channels=tuple(channels), meters_per_unit=None, color_range=None)


def create_benchmark_card(
    name: str,
    num_classes: int | None = None,
    num_channels: int | None = None,
    num_categories: int | None = None,
    task: TaskName | None = None,
) -> ModelCard:
    """Return the card of the network's benchmark. Where a count differs from the benchmark's, the names are indices."""
    if task:
        check_task(name, task)
    network = get_network(name)
    card = (network.benchmark_card or BENCHMARK_CARDS[task or network.tasks[0]]).replace(network=name)
    if num_channels is not None and num_channels != len(card.channels):
        channels = (*XYZ, *(f"channel{index}" for index in range(len(XYZ), num_channels)))
        card = replace_channels(card, channels[:num_channels])

    if num_classes is not None and num_classes < 1:
        raise UserError(f"num_classes must be at least 1, not {num_classes}")
    class_indices = tuple(range(num_classes or card.num_classes))
    if len(class_indices) != card.num_classes:
        card = card.replace(class_names=tuple(map(str, class_indices)))

    category_count = num_categories or len(card.categories)
    is_shapenet = card.class_names == SHAPENET_PARTS and category_count == len(card.categories)
    if card.categories and not is_shapenet:
        card = card.replace(categories={str(index): class_indices for index in range(category_count)})
    return card


def create_model(
    name: str,
    num_classes: int | None = None,
    num_channels: int | None = None,
    *,
    channels: Sequence[str] | None = None,
    num_categories: int | None = None,
    task: TaskName | None = None,
    **options: Any,
) -> keras.Model:
    """Return a network with newly initialized weights. Counts that are not passed are those of its benchmark.

    Args:
        name: The network, such as `pointnet_cls`.
        num_classes: S.
        num_channels: K.
        channels: Channel names, instead of `num_channels`. T-Nets transform `x, y, z` and `nx, ny, nz` only.
        num_categories: For parts, the number of object categories.
        task: For a network that supports both, `parts` or `scenes`.
        **options: The network's own options, such as `feature_transform=False`.

    Returns:
        A model from points [B, N, K] to logits [B, S] or [B, N, S]. `pointnet_part_seg` takes a dict of `points` and
        `category`, int32 [B].
    """
    card = create_benchmark_card(name, num_classes, num_channels, num_categories, task)
    card = replace_channels(card, channels or card.channels)
    return build_model(card.replace(options=options))
