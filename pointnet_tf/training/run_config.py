"""A run's config.json: its settings, its card and the identity of its data."""

from collections.abc import Sequence

import pydantic_core

from pointnet_tf.card import ModelCard
from pointnet_tf.config.commands import RunSettings, TrainSettings
from pointnet_tf.config.groups import AugmentationSettings, LossSettings, OptimizerSettings, ScheduleSettings
from pointnet_tf.datasets.registry import IN_MEMORY, get_data_identity
from pointnet_tf.errors import UserError
from pointnet_tf.migrations import RUN_FORMAT_VERSION, Json

_UNRECORDED_NAMES = {*RunSettings.model_fields, "validation_data", "callbacks"}
# These are recorded even at their defaults, so that a run resumes unchanged under a release with other defaults.
_ALWAYS_RECORDED_NAMES = (
    "recipe",
    "precision",
    "num_point",
    "seed",
    *ScheduleSettings.model_fields,
    *OptimizerSettings.model_fields,
    *LossSettings.model_fields,
    *AugmentationSettings.model_fields,
)


def _serialize_settings(settings: TrainSettings, names: Sequence[str]) -> Json:
    values = {name: getattr(settings, name) for name in sorted(names) if name not in _UNRECORDED_NAMES}
    values = {name: value for name, value in values.items() if value is not None}
    if "data" in values:
        # Not through pydantic, which rejects a path that is not valid Unicode.
        return pydantic_core.to_jsonable_python(values | {"data": None}) | {"data": get_data_identity(settings.data)}
    return pydantic_core.to_jsonable_python(values)


def create_run_config(settings: TrainSettings, card: ModelCard, data_fingerprint: str) -> Json:
    """Return the contents of config.json.

    Args:
        settings: With the recipe applied.
        card: The model's card.
        data_fingerprint: Of both sides of the split.
    """
    settings = settings.replace(block_size=card.block_size)
    return {
        "format_version": RUN_FORMAT_VERSION,
        "settings": _serialize_settings(settings, [*settings.get_explicit_values(), *_ALWAYS_RECORDED_NAMES]),
        "card": card.to_json(),
        "data_fingerprint": data_fingerprint,
    }


def merge_resumed_settings(settings: TrainSettings, run_config: Json) -> TrainSettings:
    """Return the settings of the run that resumes. Only `data` and a higher `max_epoch` may differ from the stored."""
    stored_settings = TrainSettings(**run_config["settings"])
    for name, value in _serialize_settings(settings, list(settings.get_explicit_values())).items():
        stored_value = _serialize_settings(stored_settings, [name]).get(name, "default")
        is_compatible = value >= stored_value if name == "max_epoch" else value == stored_value
        if not is_compatible and name != "data":  # The data may move. Its contents are compared when it is read.
            raise UserError(f"--{name} {value} conflicts with the run's {stored_value}; omit it to resume")
    if settings.data is None and stored_settings.data == IN_MEMORY:
        raise UserError("the run was trained on arrays; pass them as `data` again to resume")
    return settings.apply_defaults(stored_settings.get_explicit_values())
