"""Which settings and schedules a run gets."""

from types import SimpleNamespace

import pytest

from pointnet_tf.card import ModelCard
from pointnet_tf.config.commands import TrainSettings
from pointnet_tf.networks.registry import NETWORKS
from pointnet_tf.training.recipes import RECIPES, apply_recipe
from pointnet_tf.training.schedules import Schedules, scale_schedules


def create_schedules(task="classification", example_count=9840, is_benchmark=True, **options):
    dataset = SimpleNamespace(card=ModelCard(task, ("a", "b")), is_benchmark=is_benchmark, recipe={})
    settings = scale_schedules(apply_recipe(TrainSettings(**options), dataset), options, example_count, is_benchmark)
    return Schedules(settings, example_count // settings.batch_size)


def resolve_modern_settings(**options):
    return create_schedules(recipe="modern", **options).settings


def test_the_references_schedules():
    schedules = create_schedules()
    learning_rates = [schedules.compute_learning_rate(step) for step in (0, 6249, 6250, 12_500, 500_000)]
    assert learning_rates == pytest.approx([1e-3, 1e-3, 7e-4, 4.9e-4, 1e-5])
    assert schedules.compute_bn_decay(6250) == 0.75
    part_schedules = create_schedules("parts", model="pointnet_part_seg", decay_step=200_000)
    assert [part_schedules.compute_bn_decay(step) for step in (6250, 12_500)] == [0.5, 0.75]


def test_the_decay_period_scales_with_the_run_on_other_data():
    assert create_schedules(example_count=984, is_benchmark=False).settings.decay_step == 20_000
    assert create_schedules(example_count=984, is_benchmark=False, max_epoch=1).settings.decay_step == 100 * 32
    assert create_schedules(example_count=984).settings.decay_step == 200_000


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe_is_valid_for_every_network_and_task(recipe):
    for name, network in NETWORKS.items():
        for task in network.tasks:
            settings = create_schedules(task, is_benchmark=False, recipe=recipe, model=name).settings
            scene_point_count = 8192 if (recipe, name) == ("paper", "pointnet2_sem_seg") else 4096
            assert settings.num_point == {"classification": 1024, "parts": 2048, "scenes": scene_point_count}[task]
            assert bool(settings.coarse_share) == (recipe == "modern" and not network.requires_fixed_point_count)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (False, True, 64)),
        ({"is_benchmark": False}, (True, False, 32)),
        ({"is_benchmark": False, "rotate": False, "mirror": True}, (False, True, 32)),
    ],
)
def test_a_users_objects_are_rotated_but_not_mirrored_by_default(options, expected):
    settings = resolve_modern_settings(**options)
    assert (settings.rotate, settings.mirror, settings.batch_size) == expected


def test_class_weights_replace_balanced_sampling_unless_both_are_passed():
    assert resolve_modern_settings().balance == 0.5
    assert resolve_modern_settings(class_weights="balanced").balance == 0
    assert resolve_modern_settings(class_weights=[1, 2], balance=1).balance == 1


@pytest.mark.parametrize(
    ("example_count", "options", "full_epoch_count"),
    [(9840, {}, 3), (3200, {}, 6), (100, {}, 16), (9840, {"max_epoch": 1}, 1), (100, {"coarse_share": 0.99}, 1)],
)
def test_a_run_ends_with_enough_steps_on_all_points(example_count, options, full_epoch_count):
    schedules = create_schedules(example_count=example_count, recipe="modern", **{"max_epoch": 80} | options)
    epoch_count = schedules.settings.max_epoch
    point_counts = [schedules.compute_point_count(epoch) for epoch in range(epoch_count)]
    assert point_counts == [512] * (epoch_count - full_epoch_count) + [1024] * full_epoch_count


@pytest.mark.parametrize(("num_point", "coarse_points", "expected"), [(1024, 0, 256), (200, 128, 128), (64, 128, 64)])
def test_point_count_of_a_reduced_point_epoch(num_point, coarse_points, expected):
    schedules = create_schedules(recipe="modern", num_point=num_point, coarse_points=coarse_points)
    assert schedules.compute_point_count(0) == expected


def test_only_modern_changes_dropout_and_a_flag_overrides_it():
    assert create_schedules().settings.keep_prob is None
    assert resolve_modern_settings().keep_prob == 0.9
    assert resolve_modern_settings(keep_prob=0.5).keep_prob == 0.5


@pytest.mark.parametrize(
    ("name", "task", "expected"),
    [
        ("pointnet2_cls_ssg", "classification", (16, 251, 200_000, 0.7, True, 0.01)),
        ("pointnet2_part_seg", "parts", (32, 201, 200_000, 0.7, False, 0.01)),
        ("pointnet2_part_seg_msg_one_hot", "parts", (32, 201, 337_620, 0.5, False, 0.01)),
        ("pointnet2_sem_seg", "scenes", (32, 201, 200_000, 0.7, True, 0)),
    ],
)
def test_pointnet2_paper_recipes(name, task, expected):
    settings = create_schedules(task, model=name).settings
    names = ("batch_size", "max_epoch", "decay_step", "decay_rate", "rotate", "jitter")
    assert tuple(getattr(settings, name) for name in names) == expected


def test_a_recipe_does_not_rescale_the_input_of_pretrained_weights():
    assert resolve_modern_settings(model="pointnet2_cls_ssg").xyz_scale == 5
    assert resolve_modern_settings(model="pointnet2_cls_ssg", init_from="model.keras").xyz_scale is None
