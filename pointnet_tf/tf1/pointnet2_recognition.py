"""Recognizes the five PointNet++ networks, and their forks with other channel, class and category counts."""

import math
import re
from collections.abc import Mapping

from pointnet_tf.card import XYZ, ModelCard, TaskName
from pointnet_tf.config.groups import GeometrySettings
from pointnet_tf.errors import UserError
from pointnet_tf.networks.pointnet2 import LEVELS
from pointnet_tf.networks.pointnet2_geometry import PAPER_BLOCK_SIZE, get_paper_geometry
from pointnet_tf.networks.registry import create_benchmark_card

type KernelShapes = Mapping[str, tuple[int, ...]]

INTERPOLATED_WIDTH = 128  # Of the features that every segmenter's last propagation interpolates.

_SET_ABSTRACTION_SCOPE = re.compile(r"(^|/)(fa_)?layer\d+/conv_?\d")
# A network's first layer, its last propagation's first layer if it has one, and its output layer.
_IDENTIFYING_SCOPES = {
    "pointnet2_sem_seg": ("layer1/conv0", "fa_layer4/conv_0", "fc2"),
    "pointnet2_part_seg": ("layer1/conv0", "fa_layer3/conv_0", "fc2"),
    "pointnet2_part_seg_msg_one_hot": ("layer1/conv0_0", "fp_layer3/conv_0", "fc2"),
    "pointnet2_cls_ssg": ("layer1/conv0", "fc3"),
    "pointnet2_cls_msg": ("layer1/conv0_0", "fc3"),
}


def is_pointnet2(kernels: KernelShapes) -> bool:
    """Return whether `kernels`, the shape of each kernel by scope, include a set abstraction or propagation layer."""
    return any(_SET_ABSTRACTION_SCOPE.search(scope) for scope in kernels)


def infer_pointnet2_card(prefix: str, kernels: KernelShapes, task: TaskName | None) -> ModelCard | None:
    """Return the card of the network that has `kernels`, or None if their scopes are none of the five networks'.

    Args:
        prefix: The checkpoint's name in messages.
        kernels: The shape of each kernel by scope.
        task: The task that the user states.
    """
    network = next((name for name, scopes in _IDENTIFYING_SCOPES.items() if kernels.keys() >= set(scopes)), None)
    if not network:
        return None
    input_widths = {scope: math.prod(shape[:-1]) for scope, shape in kernels.items()}
    if network == "pointnet2_cls_msg":
        _check_channels_last(prefix, kernels, input_widths)
    first_scope, *propagation_scopes, output_scope = _IDENTIFYING_SCOPES[network]
    channel_count = input_widths[first_scope]
    skip_width = input_widths[propagation_scopes[0]] - INTERPOLATED_WIDTH if propagation_scopes else 0

    category_count = None
    if network == "pointnet2_part_seg_msg_one_hot" and skip_width > channel_count:
        category_count = skip_width - channel_count
    card = create_benchmark_card(network, kernels[output_scope][-1], channel_count, category_count, task)
    if network == "pointnet2_sem_seg" and skip_width != channel_count - len(XYZ):
        card = card.replace(options={"last_skip": "all" if skip_width else "none"})
    return card


def _check_channels_last(prefix: str, kernels: KernelShapes, input_widths: Mapping[str, int]) -> None:
    """The defective layer's input width is each scale's group size, and its output is the 3 coordinates per scale."""
    scale_widths = [width for scope, width in input_widths.items() if re.fullmatch(r"layer1/conv\d+_0", scope)]
    if len(set(scale_widths)) > 1 or input_widths.get("layer2/conv0_0") == len(XYZ) * (len(scale_widths) + 1):
        raise UserError(
            f"{prefix} is the reference's defective multi-scale classifier: layer1/conv0_0/weights has the shape "
            f"{list(kernels['layer1/conv0_0'])}, because layer1 transposes to channels-first but convolves "
            "channels-last, so it mixes a group's members instead of their coordinates; "
            "train the paper's network with --model pointnet2_cls_msg"
        )


def apply_geometry(card: ModelCard, settings: GeometrySettings) -> ModelCard:
    """Return `card` with the geometry that `settings` state, and otherwise the reference's.

    A new model scales its coordinates and radii by the block size, but the reference never does, so that is undone.
    """
    options = card.options | settings.select_group(GeometrySettings).get_explicit_values()
    if card.network in LEVELS and card.block_size and card.block_size != PAPER_BLOCK_SIZE:
        paper_radii = get_paper_geometry(LEVELS[card.network])["radii"]
        options = {"xyz_scale": card.block_size / PAPER_BLOCK_SIZE, "radii": paper_radii} | options
    return card.replace(options=options)


def describe_default_geometry(network: str) -> dict[str, str]:
    """Return the description of each geometry setting's default by its name. Other networks have none."""
    if network not in LEVELS:
        return {}
    return {
        name: f"{name.replace('_', ' ')} {','.join(map(str, values))}"
        for name, values in get_paper_geometry(LEVELS[network]).items()
    }
