"""Maps a checkpoint's keys to the weight names of `tf_util.scoped_weights`."""

import dataclasses
import json
import os
import re
from collections.abc import Collection, Mapping
from itertools import takewhile

from pointnet_tf.config.base import PathLike, expand_path
from pointnet_tf.errors import UserError, summarize_error
from pointnet_tf.io.text import read_text
from pointnet_tf.tf1.reader import Shapes

_OPTIMIZER_SLOT = re.compile(r"/(Adam|Momentum|RMSProp|Adagrad|Adadelta)(_\d+)?$")
_ACCUMULATOR = re.compile(r"(^|/)(beta[12]_power(_\d+)?|ExponentialMovingAverage/(biased|local_step))$")
_STEP_COUNTER = re.compile(r"(^|/)(Variable|batch|global_step)$")
_MOVING_AVERAGE = re.compile(r"/(?:(Squeeze|Squeeze_1|mean|variance)/ExponentialMovingAverage|moving_(mean|variance))$")
_BATCH_NORM_WEIGHT = re.compile(r"/bn/\w+$")


@dataclasses.dataclass(frozen=True)
class CheckpointKeyMap:
    """A checkpoint's keys, by their role.

    Attributes:
        weight_keys: The key of each weight, by the weight's name in the model.
        state_keys: The keys of the optimizer's state.
        step_key: The key of the step counter.
        outer_scope: The prefix that all weights have in the checkpoint but not in the model.
    """

    weight_keys: Mapping[str, str]
    state_keys: Collection[str]
    step_key: str | None
    outer_scope: str = ""


def classify_checkpoint_keys(
    shapes: Shapes, rename_map: Mapping[str, str], model_weight_names: Collection[str] = ()
) -> CheckpointKeyMap:
    """Separate the weights from the optimizer's state, and name each weight as the model does.

    Args:
        shapes: The shape of each key.
        rename_map: The model's scope for each checkpoint scope that differs.
        model_weight_names: If known. An outer scope that these names have too is kept.
    """
    step_keys = sorted(key for key, shape in shapes.items() if not shape and _STEP_COUNTER.search(key))
    state_keys = {key for key in shapes if _OPTIMIZER_SLOT.search(key) or _ACCUMULATOR.search(key)} | set(step_keys)
    batch_norm_scopes = {key.rpartition("/")[0] for key in shapes if key.endswith(("/beta", "/gamma"))}
    names = {key: _get_weight_name(key, batch_norm_scopes) for key in sorted(shapes.keys() - state_keys)}

    outer_scope = _find_outer_scope(names.values(), model_weight_names)
    names = {key: name.removeprefix(outer_scope) for key, name in names.items()}
    # `rename_map` may spell a scope with or without the outer scope.
    rename_map = {
        checkpoint_scope.removeprefix(outer_scope): model_scope
        for checkpoint_scope, model_scope in rename_map.items()
        if f"{checkpoint_scope}/" != outer_scope
    }
    for scope in rename_map:
        if not any(_is_in_scope(name, scope) for name in names.values()):
            raise UserError(f"--rename names the scope {scope}, which the checkpoint does not have")

    weight_keys: dict[str, str] = {}
    for key, name in names.items():
        model_name = _rename_weight(name, rename_map)
        if model_name in weight_keys:
            raise UserError(f"both {weight_keys[model_name]} and {key} would be loaded into {model_name}")
        weight_keys[model_name] = key
    return CheckpointKeyMap(weight_keys, state_keys, min(step_keys, default=None), outer_scope)


def parse_rename_map(value: PathLike | Mapping[str, str] | None) -> dict[str, str]:
    """Return `--rename` as a dict. `value` is a mapping, `CHECKPOINT_SCOPE=MODEL_SCOPE,...`, JSON or a JSON file."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = _parse_json_object(value, "--rename")
    elif isinstance(value, str) and "=" in value:
        pairs = (entry.partition("=") for entry in value.split(",") if entry.strip())
        value = {checkpoint_scope: model_scope for checkpoint_scope, _, model_scope in pairs}
    elif isinstance(value, str | os.PathLike):
        value = _parse_json_object(read_text(expand_path(value)), str(value))
    return {
        str(checkpoint_scope).strip(" /"): str(model_scope).strip(" /")
        for checkpoint_scope, model_scope in (value or {}).items()
    }


def _parse_json_object(text: str, source: str) -> dict[str, str]:
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError) as error:
        raise UserError(f"{source} is not a JSON object of scope names ({summarize_error(error)})") from error


def _is_in_scope(name: str, scope: str) -> bool:
    return f"{name}/".startswith(f"{scope}/")


def _get_weight_name(key: str, batch_norm_scopes: Collection[str]) -> str:
    """A moving average's key contains its batch norm's scope. The rest depends on the TF version and outer scopes."""
    if not (match := _MOVING_AVERAGE.search(key)):
        return key
    scopes = [scope for scope in batch_norm_scopes if _is_in_scope(key, scope)]
    scopes = scopes or [scope for scope in batch_norm_scopes if f"/{scope}/" in key]
    statistic = "mean" if (match[1] or match[2]) in ("Squeeze", "mean") else "variance"
    return f"{max(scopes, key=len)}/{statistic}" if scopes else key


def _rename_weight(name: str, rename_map: Mapping[str, str]) -> str:
    scope = max((scope for scope in rename_map if _is_in_scope(name, scope)), key=len, default=None)
    return name if scope is None else (rename_map[scope] + name.removeprefix(scope)).lstrip("/")


def _find_outer_scope(names: Collection[str], model_weight_names: Collection[str]) -> str:
    """Return the scope around every layer, or the part of it whose removal matches the most `model_weight_names`."""
    layer_scopes = [name.split("/")[:-2] for name in names if not _BATCH_NORM_WEIGHT.search(name)]
    levels = zip(*layer_scopes, strict=False)
    common_parts = [level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels)]
    prefixes = ["".join(f"{part}/" for part in common_parts[:depth]) for depth in range(len(common_parts), -1, -1)]
    return max(prefixes, key=lambda prefix: sum(name.removeprefix(prefix) in model_weight_names for name in names))
