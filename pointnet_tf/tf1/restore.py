"""Loads a TF1 checkpoint into a model and its optimizer. Every missing or unused tensor is an error."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path

import keras
import numpy as np

import tf_util
from pointnet_tf.config.base import PathLike, expand_path
from pointnet_tf.config.commands import ConvertSettings
from pointnet_tf.errors import UserError, format_names
from pointnet_tf.networks.registry import build_model
from pointnet_tf.tf1.naming import CheckpointKeyMap, classify_checkpoint_keys, parse_rename_map
from pointnet_tf.tf1.reader import TF1Checkpoint, read_checkpoint
from pointnet_tf.tf1.recognition import FORK_ADVICE, recognize_network

MAX_REPORTED_MISMATCH_COUNT = 4


def load_tf1_weights(
    model: keras.Layer, checkpoint: PathLike, rename: Mapping[str, str] | str | None = None
) -> list[str]:
    """Load a TF1 checkpoint, by scope names, into any model that consists of `tf_util` layers.

    Args:
        model: The model to load into. After an error it is unchanged.
        checkpoint: The checkpoint's prefix, any one of its files, or its directory.
        rename: The model's scope for each checkpoint scope that differs.

    Returns:
        The lines of a report of what was loaded and skipped.

    Raises:
        UserError: If a tensor is missing, or is unused and not part of the optimizer's state.
    """
    stored = read_checkpoint(expand_path(checkpoint))
    key_map = classify_checkpoint_keys(stored.shapes, parse_rename_map(rename), tf_util.scoped_weights(model).keys())
    _check_weights_finite(stored, key_map)
    return _assign_weights(model, stored, key_map)


def import_checkpoint(path: Path, settings: ConvertSettings | None = None) -> tuple[keras.Model, list[str]]:
    """Return the network in a checkpoint, and the lines of a report of what was found, loaded, skipped and assumed."""
    settings = settings or ConvertSettings()
    checkpoint = read_checkpoint(path)
    key_map = classify_checkpoint_keys(checkpoint.shapes, parse_rename_map(settings.rename))
    _check_weights_finite(checkpoint, key_map)
    shapes = {name: checkpoint.shapes[key] for name, key in key_map.weight_keys.items()}
    card, assumptions = recognize_network(checkpoint.prefix, shapes, settings)
    model = build_model(card)

    counts = f"{card.num_classes} classes and {len(card.channels)} channels"
    report = [f"Found {card.network} with {counts} in {checkpoint.prefix}"]
    report += _assign_weights(model, checkpoint, key_map)
    if assumptions:
        report.append(f"Assumed: {'; '.join(assumptions)}")
    return model, report


class TrainingState:
    """The step and the optimizer's state in the TF1 checkpoint at `path`.

    Attributes:
        step: The number of completed training steps.
        optimizer: `adam` or `momentum`, or None if the checkpoint has neither's state.
    """

    def __init__(self, path: Path) -> None:
        self.checkpoint = read_checkpoint(path)
        self.key_map = classify_checkpoint_keys(self.checkpoint.shapes, {})
        if not self.key_map.step_key:
            raise UserError(
                f"{self.checkpoint.prefix} has no step counter to continue from; use --init_from without --resume"
            )
        self.step = int(self.checkpoint.get_value(self.key_map.step_key))
        slot_names = {key.rpartition("/")[2] for key in self.key_map.state_keys}
        self.optimizer = next((name.lower() for name in ("Adam", "Momentum") if name in slot_names), None)

    def restore(self, model: keras.Model, optimizer: keras.optimizers.Optimizer) -> None:
        """Assign the slots and the step of `optimizer`, which must be built for `model` and of the stored kind."""
        if not self.optimizer:
            return
        for name, weight in tf_util.scoped_weights(model).items():
            if not weight.trainable:
                continue
            for slot_name, slot in optimizer.get_slots(weight).items():
                key = self._find_slot_key(f"{self.key_map.weight_keys[name]}/{slot_name}")
                slot.assign(self.checkpoint.get_value(key).reshape(slot.shape))
        optimizer.iterations.assign(self.step)

    def _find_slot_key(self, key_suffix: str) -> str:
        """The optimizer may have been created inside a scope of its own."""
        keys = [key for key in self.key_map.state_keys if f"/{key}".endswith(f"/{key_suffix}")]
        if not keys:
            raise UserError(f"{self.checkpoint.prefix} is missing {key_suffix}; use --init_from without --resume")
        return min(keys, key=len)


def _check_weights_finite(checkpoint: TF1Checkpoint, key_map: CheckpointKeyMap) -> None:
    if checkpoint.values is None:
        return
    names = [name for name, key in key_map.weight_keys.items() if not np.isfinite(checkpoint.get_value(key)).all()]
    if names:
        raise UserError(
            f"{checkpoint.prefix} has NaN or infinite weights ({format_names(sorted(names))}): its training diverged; "
            "use an earlier checkpoint"
        )


def _squeeze_shape(shape: Iterable[int]) -> list[int]:
    """Forks store the same per-point kernel as [1, K, 1, C], [1, 1, K, C] or [1, K, C]."""
    return [size for size in shape if size != 1]


def _assign_weights(model: keras.Layer, checkpoint: TF1Checkpoint, key_map: CheckpointKeyMap) -> list[str]:
    weights = tf_util.scoped_weights(model)
    weight_keys = key_map.weight_keys
    mismatches = []
    if missing_names := weights.keys() - weight_keys.keys():
        mismatches.append(f"is missing {format_names(sorted(missing_names))}")
    if unused_names := weight_keys.keys() - weights.keys():
        mismatches.append(f"has tensors that {model.name} does not use: {format_names(sorted(unused_names))}")
    for name in sorted(weights.keys() & weight_keys.keys()):
        stored_shape = checkpoint.shapes[weight_keys[name]]
        if _squeeze_shape(stored_shape) != _squeeze_shape(weights[name].shape):
            mismatches.append(f"has {name} of shape {list(stored_shape)}, not {list(weights[name].shape)}")
    if mismatches:
        description = "; it ".join(mismatches[:MAX_REPORTED_MISMATCH_COUNT])
        raise UserError(f"{checkpoint.prefix} {description}; if scopes were renamed use --rename; {FORK_ADVICE}")

    for name, weight in weights.items():
        weight.assign(checkpoint.get_value(weight_keys[name]).reshape(weight.shape))
    value_count = sum(math.prod(weight.shape) for weight in weights.values())
    scope_note = f", from under the scope {key_map.outer_scope}" if key_map.outer_scope else ""
    return [
        f"Loaded {len(weights)} tensors ({value_count:,} values){scope_note}",
        f"Skipped {len(key_map.state_keys)} tensors of optimizer state",
    ]
