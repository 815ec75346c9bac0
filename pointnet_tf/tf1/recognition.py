"""Recognizes the network in a checkpoint, and lists what its card must assume."""

import math
import re
import shlex
from collections.abc import Mapping
from typing import Any

import tf_util
from pointnet_tf.benchmark_metadata import MODELNET40, S3DIS, SCANNET, VKITTI
from pointnet_tf.card import SCENE_CHANNELS, ModelCard
from pointnet_tf.config.commands import ConvertSettings
from pointnet_tf.errors import UserError
from pointnet_tf.io.fields import resolve_channel_names
from pointnet_tf.io.text import resolve_names
from pointnet_tf.networks.registry import create_benchmark_card, create_model, replace_channels
from pointnet_tf.tf1.pointnet2_recognition import (
    apply_geometry,
    describe_default_geometry,
    infer_pointnet2_card,
    is_pointnet2,
)
from pointnet_tf.tf1.reader import Shapes

FORK_ADVICE = "for another architecture, rebuild it and call pointnet_tf.load_tf1_weights (docs/migration.md)"

# The first of these scopes that a checkpoint has is its output layer, and identifies its network.
_NETWORKS_BY_OUTPUT_SCOPE = {
    "seg/conv4": "pointnet_part_seg",
    "conv10": "pointnet_seg",
    "conv8": "pointnet_sem_seg",
    "fc3": "pointnet_cls",
}
_TRANSFORM_SCOPES = {"input_transform": "transform_net1/", "feature_transform": "transform_net2/"}
_TRANSFORM_OUTPUT_SIZES = (3**2, 64**2, 128**2)
_BENCHMARK_CLASS_NAMES = {"modelnet40": MODELNET40, "s3dis": S3DIS, "scannet": SCANNET, "vkitti": VKITTI}

type _LayerSignature = tuple[int, tuple[int, ...]]


def recognize_network(prefix: str, shapes: Shapes, settings: ConvertSettings) -> tuple[ModelCard, list[str]]:
    """Return the card of the network that has these weights, and a description of each assumption on it.

    Args:
        prefix: The checkpoint's name in messages.
        shapes: The shape of each weight, by its name in the model.
        settings: What the user states.
    """
    card = _apply_settings(prefix, _infer_card(prefix, shapes, settings), settings)
    card = apply_geometry(card, settings)
    class_names = ", ".join(card.class_names[:3]) + (", ..." if card.num_classes > 3 else "")
    assumptions = {
        "class_names": f"class names {class_names}",
        "channels": f"channels {','.join(card.channels)}",
        "num_point": f"{card.num_point} points",
        "up_axis": f"{card.up_axis} up",
        "block_size": f"blocks of side {card.block_size}" if card.block_size else "centered in the unit sphere",
        **describe_default_geometry(card.network),
    }
    return card, [f"{text} (--{name})" for name, text in assumptions.items() if not getattr(settings, name)]


def _get_kernel_shapes(shapes: Shapes) -> dict[str, tuple[int, ...]]:
    return {name.removesuffix("/weights"): shape for name, shape in shapes.items() if name.endswith("/weights")}


def _infer_card(prefix: str, shapes: Shapes, settings: ConvertSettings) -> ModelCard:
    kernels = _get_kernel_shapes(shapes)
    if is_pointnet2(kernels):
        if card := infer_pointnet2_card(prefix, kernels, settings.task):
            return card
        raise UserError(
            f"{prefix} has PointNet++'s layers, but not the scopes of any of its five networks; "
            f"if scopes were renamed use --rename; {FORK_ADVICE}"
        )
    output_scope = next((scope for scope in _NETWORKS_BY_OUTPUT_SCOPE if scope in kernels), None)
    if not output_scope or "conv1" not in kernels or "conv5" not in kernels:
        raise UserError(f"{prefix} has scopes that no PointNet has; {_suggest_rename_map(shapes)}")

    network = _NETWORKS_BY_OUTPUT_SCOPE[output_scope]
    options = {}
    if network in ("pointnet_cls", "pointnet_seg"):
        for option_name, transform_scope in _TRANSFORM_SCOPES.items():
            if not any(scope.startswith(transform_scope) for scope in kernels):
                options[option_name] = False
    if network == "pointnet_cls" and options.keys() == _TRANSFORM_SCOPES.keys():
        network = "pointnet_cls_basic"
        options = {}

    class_count = kernels[output_scope][-1]
    channel_count = math.prod(kernels["conv1"][:-1])
    category_count = kernels["cla/fc3"][-1] if "cla/fc3" in kernels else None
    task = settings.task
    if not task and network == "pointnet_seg" and channel_count == len(SCENE_CHANNELS):
        task = "scenes"
    return create_benchmark_card(network, class_count, channel_count, category_count, task).replace(options=options)


def _apply_settings(prefix: str, card: ModelCard, settings: ConvertSettings) -> ModelCard:
    # How a fork computes its scene channels cannot be guessed, and its classes are not the benchmark's.
    reference_channels = create_benchmark_card(card.network, task=card.task).channels
    if card.block_size and card.channels != reference_channels:
        if not settings.channels:
            raise UserError(
                f"{prefix} is a scene network with {len(card.channels)} channels, not the reference's "
                f"{len(reference_channels)}; name them, as in pointnet convert --channels x,y,z,red,green,blue, "
                "and for vKITTI add --class_names vkitti"
            )
        card = card.replace(class_names=tuple(map(str, range(card.num_classes))))
    if settings.block_size and not card.block_size:
        raise UserError(f"--block_size is for scenes, and {prefix} is for {card.task}")

    changes: dict[str, Any] = settings.model_dump(include={"num_point", "up_axis", "block_size"}, exclude_none=True)
    if settings.channels:
        channels = resolve_channel_names(settings.channels)
        _check_name_count(prefix, "--channels", len(channels), len(card.channels))
        card = replace_channels(card, channels)
    if settings.class_names:
        names = tuple(resolve_names(settings.class_names))
        changes["class_names"] = _BENCHMARK_CLASS_NAMES.get(",".join(names).lower(), names)
        _check_name_count(prefix, "--class_names", len(changes["class_names"]), card.num_classes)
    return card.replace(**changes)


def _check_name_count(prefix: str, flag: str, name_count: int, expected_count: int) -> None:
    if name_count != expected_count:
        raise UserError(f"{flag} gives {name_count} names, but {prefix} has {expected_count}")


def _compute_layer_signatures(shapes: Shapes) -> dict[str, _LayerSignature]:
    """Describe each layer without its name: by the output size of its T-Net, or 0 outside one, and by its shape."""
    kernels = _get_kernel_shapes(shapes)
    transform_sizes = {
        scope.split("/")[0]: shape[-1]
        for scope, shape in kernels.items()
        if "/" in scope and f"{scope}/bn/beta" not in shapes and shape[-1] in _TRANSFORM_OUTPUT_SIZES
    }
    signatures = {}
    for scope, shape in kernels.items():
        is_first_layer = len(shape) == 4 and shape[1] > 1  # Its shape depends on the channel count.
        signatures[scope] = (transform_sizes.get(scope.split("/")[0], 0), () if is_first_layer else shape)
    return signatures


def _match_layers(
    checkpoint_layers: Mapping[str, _LayerSignature], model_layers: Mapping[str, _LayerSignature]
) -> dict[str, str] | None:
    """Pair the layers that have equal signatures, in the natural order of their names. Return None if that fails."""
    if len(checkpoint_layers) != len(model_layers):
        return None
    remaining_layers = dict(model_layers)
    pairs = {}
    unmatched_scopes = []
    for scope in sorted(checkpoint_layers, key=_pad_numbers):
        candidates = (name for name, signature in remaining_layers.items() if signature == checkpoint_layers[scope])
        if model_scope := next(candidates, None):
            pairs[scope] = model_scope
            del remaining_layers[model_scope]
        else:
            unmatched_scopes.append(scope)
    if len(unmatched_scopes) > 1:  # One may differ: the output layer's shape depends on the class count.
        return None
    return pairs | dict(zip(unmatched_scopes, remaining_layers, strict=True))


def _pad_numbers(scope: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(6), scope)


def _suggest_rename_map(shapes: Shapes) -> str:
    checkpoint_layers = _compute_layer_signatures(shapes)
    for network in (*_NETWORKS_BY_OUTPUT_SCOPE.values(), "pointnet_cls_basic"):
        weights = tf_util.scoped_weights(create_model(network))
        model_layers = _compute_layer_signatures({name: tuple(weight.shape) for name, weight in weights.items()})
        if pairs := _match_layers(checkpoint_layers, model_layers):
            entries = [f"{scope}={model_scope}" for scope, model_scope in pairs.items() if scope != model_scope]
            advice = f"check this guess and pass it to pointnet convert: --rename {shlex.quote(','.join(entries))}"
            return f"its shapes fit {network}, so {advice} ; {FORK_ADVICE}"
    return f"its layers ({', '.join(list(checkpoint_layers)[:8])}) fit none with --rename either; {FORK_ADVICE}"
