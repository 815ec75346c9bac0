"""Upgrades what earlier releases stored to the current formats.

Each migration takes the JSON of one version and returns that of the next. Layer configs and weight paths are the same
in every model format, so only the card needs a migration in a `.keras` file or an export.
"""

import hashlib
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from pointnet_tf.console import logger
from pointnet_tf.errors import UserError

if TYPE_CHECKING:
    from pointnet_tf.datasets.examples import ExampleDataset
    from pointnet_tf.datasets.labeled_dataset import LabeledDataset

MODEL_FORMAT_VERSION = 3
RUN_FORMAT_VERSION = 2

type Json = dict[str, Any]

_CACNN_NETWORKS = ("cacnn", "cacnn_lite")


def _apply_migrations(
    stored: Mapping[str, Any], migrations: Mapping[int, Callable[[Json], Json]], current_version: int, description: str
) -> Json:
    stored_version = stored["format_version"]
    if stored_version > current_version:
        raise UserError(f"{description} has format {stored_version}, from a newer pointnet-tf; upgrade")
    migrated = dict(stored)
    for version in range(stored_version, current_version):
        migrated = migrations[version](migrated) | {"format_version": version + 1}
    return migrated


def _migrate_card_from_format_1(card: Json) -> Json:
    """CACNN did not scale coordinates."""
    if card["network"] in _CACNN_NETWORKS:
        return card | {"options": {"xyz_scale": 1, **card["options"]}}
    return card


def _migrate_card_from_format_2(card: Json) -> Json:
    """The network's name implied its sampling. The defaults of the other new fields are format 2's behavior."""
    return card | {"requires_fixed_point_count": card["network"] in _CACNN_NETWORKS}


def migrate_card(stored: Mapping[str, Any]) -> Json:
    """Return the JSON of a model card of any released format in the current format."""
    migrations = {1: _migrate_card_from_format_1, 2: _migrate_card_from_format_2}
    return _apply_migrations(stored, migrations, MODEL_FORMAT_VERSION, "the model")


def _migrate_run_config_from_format_1(config: Json) -> Json:
    """Runs from before a setting existed behaved as its neutral value does, whatever their recipe."""
    neutral_settings = {"transform_rate": 1, "mirror": False, "warp": 0, "coarse_points": 0, "balance": 0}
    migrated = config | {"settings": neutral_settings | config["settings"]}
    if "data_fingerprint" in migrated:  # It covers only a sample; see `is_format_1_data_changed`.
        migrated["sample_fingerprint"] = migrated.pop("data_fingerprint")
    return migrated


def migrate_run_config(stored: Mapping[str, Any]) -> Json:
    """Return a run's config.json of any released format in the current format."""
    return _apply_migrations(stored, {1: _migrate_run_config_from_format_1}, RUN_FORMAT_VERSION, "the run")


def _migrate_sums_from_format_1(sums: Json) -> Json:
    names = {
        "classify loss": "cross_entropy",
        "mat loss": "orthogonality_loss",
        "label loss": "category_loss",
        "label accuracy": "category_accuracy",
        "steps": "step_count",
    }
    return {names.get(name, name): total for name, total in sums.items()}


def _migrate_checkpoint_from_format_1(checkpoint: Json) -> Json:
    """`progress` contained the callbacks' state too, and the last value was the loss scale and its step counter."""
    progress = checkpoint["progress"]
    *values, loss_scale_state = checkpoint["values"]
    if checkpoint["record"]["settings"].get("precision") == "mixed_float16":
        values += [loss_scale_state[0], loss_scale_state[1].astype("int32")]
    return {
        "run_config": _migrate_run_config_from_format_1(checkpoint["record"]) | {"format_version": 2},
        "trainer_state": {
            "step": progress["step"],
            "epoch_sums": _migrate_sums_from_format_1(progress["epoch_sums"]),
            "scheduled_learning_rate": progress["schedule_rate"],
        },
        "callback_states": {
            "history": {"rows": progress["history"]},
            "log": {
                "byte_count": progress["log_bytes"],
                "section_sums": _migrate_sums_from_format_1(progress["section_sums"]),
            },
        },
        "values": values,
    }


def migrate_checkpoint(stored: Mapping[str, Any]) -> Json:
    """Return a run's checkpoint of any released format in the current format: its header, with arrays in `values`."""
    return _apply_migrations(stored, {1: _migrate_checkpoint_from_format_1}, RUN_FORMAT_VERSION, "the run")


def is_format_1_data_changed(
    run_config: Json, clouds: LabeledDataset, examples: ExampleDataset, validation_example_count: int
) -> bool:
    """Return whether the data is known to differ from that of a format-1 run, which has no `data_fingerprint`.

    Such a run stores a digest of its example and class counts and of a sample of its preprocessed points. A mismatch
    proves a change only for clouds that are still preprocessed as they were then.

    Args:
        clouds: The training clouds.
        examples: Their examples.
    """
    if "sample_fingerprint" not in run_config or "data_fingerprint" in run_config:
        return False
    import numpy as np  # Not at the top, because `--help` imports this module.

    sample_bytes = examples.count_classes().astype(np.int64).tobytes()
    for index in range(0, len(examples), max(len(examples) // 32, 1)):
        example = examples.sample_training_example(index, 4, np.random.default_rng(0))
        sample_bytes += np.round(example.points * 100).astype(np.int64).tobytes()
        sample_bytes += example.labels.astype(np.int32).tobytes()
    # Format 1 did not count a scene's sparse validation blocks.
    min_validation_count = 1 if clouds.card.block_size else validation_example_count
    for validation_count in range(min_validation_count, validation_example_count + 1):
        size_bytes = ascii((len(examples), validation_count, clouds.card.class_names)).encode()
        if hashlib.sha256(size_bytes + sample_bytes).hexdigest().startswith(run_config["sample_fingerprint"]):
            return False
    if all(_is_preprocessed_as_in_format_1(clouds, index) for index in range(len(clouds))):
        return True
    logger.warning("The run is from a release that preprocessed this data differently, so only file names are checked")
    return False


def _is_preprocessed_as_in_format_1(clouds: LabeledDataset, index: int) -> bool:
    """What has changed: outliers, absent points and labels, meshes, units, a scene's quarters and users' HDF5 files."""
    if clouds.preprocessor.conventions.is_benchmark:
        return True
    prepared = clouds[index]
    cloud = clouds.read_cloud(index)
    uses_every_point = len(prepared.arrays["point_indices"]) == len(cloud) and "is_outlier" not in prepared.arrays
    is_part_of_file = " quarter " in prepared.name or ".h5[" in prepared.name
    has_new_attributes = cloud.faces is not None or cloud.meters_per_unit is not None
    return bool(uses_every_point and prepared.labels.min() >= 0 and not is_part_of_file and not has_new_attributes)
