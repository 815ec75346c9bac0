"""The recipes: values for the settings that the user does not pass, where they differ from the declared defaults."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from pointnet_tf.card import TaskName
from pointnet_tf.config.commands import TrainSettings
from pointnet_tf.datasets.spec import DatasetSpec
from pointnet_tf.networks.registry import get_network

DEFAULT_NETWORK = "pointnet_cls"

type Overrides = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A registry entry. Each attribute overrides those before it.

    Attributes:
        common: For every run.
        by_task: For one task.
        by_network: For one network and task.
        by_task_for_own_data: For one task, on data other than its benchmark.
        bn_decay_periods: Batch norm's decay period in multiples of `decay_step`, by network and task, if it is not 1.
    """

    common: Overrides = dataclasses.field(default_factory=dict)
    by_task: Mapping[TaskName, Overrides] = dataclasses.field(default_factory=dict)
    by_network: Mapping[tuple[str, TaskName], Overrides] = dataclasses.field(default_factory=dict)
    by_task_for_own_data: Mapping[TaskName, Overrides] = dataclasses.field(default_factory=dict)
    bn_decay_periods: Mapping[tuple[str, TaskName], int] = dataclasses.field(default_factory=dict)


_CACNN_PARTS = {"batch_size": 16, "decay_step": 300_000, "wd": 0.0005}
_CACNN_SCENES = {"wd": 0.0005}
_POINTNET2_CLASSIFICATION = {
    "batch_size": 16,
    "max_epoch": 251,
    "tilt": 0.06,
    "uniform_scale": 1.25,
    "shift": 0.1,
    "shuffle_points": True,
}
_POINTNET2_PARTS = {"max_epoch": 201, "jitter": 0.01, "shuffle_points": True}
_POINTNET2_DECAY = {"decay_step": 200_000, "decay_rate": 0.7}
_POINTNET2_SCENES = {
    "num_point": 8192,
    "batch_size": 32,
    "max_epoch": 201,
    "rotate": True,
    "point_dropout": 0.875,
    "class_weights": "inverse_log",
}
# Unscaled, the offsets within a ball have a far lower variance than the features beside them.
_MODERN_POINTNET2 = {"xyz_scale": 5, "shuffle_points": True}
_MODERN_POINTNET2_CLASSIFICATION = _MODERN_POINTNET2 | {"max_epoch": 35, "batch_size": 32}

RECIPES = {
    "paper": Recipe(
        by_task={
            "classification": {"rotate": True, "jitter": 0.01},
            "parts": {"num_point": 2048, "max_epoch": 200, "decay_step": 337_620, "decay_rate": 0.5},
            "scenes": {"num_point": 4096, "max_epoch": 50, "batch_size": 24, "decay_step": 300_000, "decay_rate": 0.5},
        },
        by_network={
            ("pointnet2_cls_ssg", "classification"): _POINTNET2_CLASSIFICATION,
            ("pointnet2_cls_msg", "classification"): _POINTNET2_CLASSIFICATION,
            ("pointnet2_part_seg", "parts"): _POINTNET2_PARTS | _POINTNET2_DECAY,
            ("pointnet2_part_seg_msg_one_hot", "parts"): _POINTNET2_PARTS,
            ("pointnet2_sem_seg", "scenes"): _POINTNET2_SCENES | _POINTNET2_DECAY,
            ("cacnn", "parts"): _CACNN_PARTS,
            ("cacnn", "scenes"): _CACNN_SCENES,
            ("cacnn_lite", "parts"): _CACNN_PARTS,
            ("cacnn_lite", "scenes"): _CACNN_SCENES,
        },
        bn_decay_periods={("pointnet_seg", "parts"): 2, ("pointnet_part_seg", "parts"): 2},
    ),
    "modern": Recipe(
        # At the full learning rate, one Adam step moves each entry of a T-Net's identity matrix by about 0.2.
        common={"schedule": "cosine", "learning_rate": 0.002, "transform_rate": 0.02, "decoupled_decay": 0.05},
        by_task={
            "classification": {
                "max_epoch": 60,
                "batch_size": 64,
                "optimizer": "muon",
                "balance": 0.5,
                "label_smoothing": 0.2,
                "keep_prob": 0.9,
                "scale": 1.25,
                "shift": 0.05,
                "mirror": True,
                "warp": 0.02,
                "coarse_share": 0.97,
                "coarse_points": 128,
            },
            "parts": {"num_point": 2048, "max_epoch": 60, "scale": 1.25, "shift": 0.1, "coarse_share": 0.8},
            "scenes": {"num_point": 4096, "max_epoch": 30, "batch_size": 24, "scale": 1.1, "coarse_share": 0.8},
        },
        by_network={
            ("pointnet2_cls_ssg", "classification"): _MODERN_POINTNET2_CLASSIFICATION,
            ("pointnet2_cls_msg", "classification"): _MODERN_POINTNET2_CLASSIFICATION,
            ("pointnet2_part_seg", "parts"): _MODERN_POINTNET2,
            ("pointnet2_part_seg_msg_one_hot", "parts"): _MODERN_POINTNET2,
            ("pointnet2_sem_seg", "scenes"): _MODERN_POINTNET2,
        },
        # A user's objects may have any orientation, are often few, and may differ from their mirror images in class.
        by_task_for_own_data={"classification": {"rotate": True, "batch_size": 32, "mirror": False}},
    ),
}

# The number of examples in the reference's whole run. Decay periods scale to a run's length from this.
REFERENCE_EXAMPLE_COUNTS: dict[TaskName, int] = {
    "classification": 9840 * 250,
    "parts": 12_137 * 200,
    "scenes": 20_000 * 50,
}


def apply_recipe(settings: TrainSettings, dataset: DatasetSpec, inherited: Overrides | None = None) -> TrainSettings:
    """Fill the settings that were not passed: from the recipe, then from the dataset's own, then from `inherited`."""
    recipe = RECIPES[settings.recipe]
    task = dataset.card.task
    network_name = settings.model or DEFAULT_NETWORK
    defaults = {**recipe.common, **recipe.by_task.get(task, {}), **recipe.by_network.get((network_name, task), {})}
    if not dataset.is_benchmark:
        defaults |= recipe.by_task_for_own_data.get(task, {})
    if settings.class_weights:  # Together with balanced sampling, they would favor the rare classes twice.
        defaults.pop("balance", None)
    if get_network(network_name).requires_fixed_point_count:  # Fewer points would enlarge its neighborhoods.
        defaults.pop("coarse_share", None)
    if settings.init_from is not None or settings.resume:  # Existing weights need the scale that they were trained at.
        defaults.pop("xyz_scale", None)
    defaults |= {**dataset.recipe, **(inherited or {})}
    return settings.apply_defaults(defaults | {"model": network_name, "task": task})
