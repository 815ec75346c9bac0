"""What is fitted on the training data applies to every later file, and input far outside it is rejected."""

import numpy as np
import pytest

from pointnet_tf import ModelCard, UserError
from pointnet_tf.card import COLORS
from pointnet_tf.config.groups import PreprocessingSettings
from pointnet_tf.io.cloud import Cloud
from pointnet_tf.preprocessing.fitting import fit_preprocessor
from pointnet_tf.preprocessing.statistics import compute_cloud_statistics
from pointnet_tf.tasks.registry import TASKS, create_preprocessor

METERS = (1.0, 1.0, 1.0)
FEET = (0.3048, 0.3048, 0.3048)


def create_scene(seed=0, scale=1, color_factor=1, intensity_factor=1, point_count=2000, **attributes):
    rng = np.random.default_rng(seed)
    xyz = rng.uniform(0, (20, 20, 6), (point_count, 3)) * scale
    fields = {name: rng.integers(0, 256, point_count) * color_factor for name in COLORS}
    fields["intensity"] = rng.integers(0, 200, point_count) * intensity_factor
    return Cloud(f"scene{seed}", xyz, fields, **attributes)


def fit_card(clouds, task="scenes", pretrained_card=None, **options):
    statistics = [compute_cloud_statistics(cloud) for cloud in clouds]
    card = ModelCard(task, ("a", "b"), num_point=500)
    settings = PreprocessingSettings(**options)
    return fit_preprocessor(TASKS[task].preprocessor_class, card, statistics, settings, pretrained_card)


def load_points(card, cloud, **options):
    preprocessor = create_preprocessor(card, PreprocessingSettings(**options))
    segments = preprocessor.list_segments(preprocessor.prepare(cloud))
    return np.concatenate([segment.load_points() for segment in segments])


@pytest.fixture(scope="module")
def card():
    return fit_card([create_scene(seed) for seed in (1, 2, 3)])


def test_the_fitted_card_survives_json(card):
    assert card.channels == ("x", "y", "z", *COLORS, "intensity", "room_x", "room_y", "room_z")
    assert (card.block_size, card.color_range, card.up_axis) == (10, 255, "z")
    assert ModelCard.from_json(card.to_json()) == card


def test_extreme_training_values_do_not_change_the_fit(card):
    clouds = [create_scene(seed) for seed in (1, 2, 3)]
    for cloud in clouds:
        cloud.xyz[0] = (3000, 5, 2)
        cloud.fields["red"][1] = 60_000
        cloud.fields["intensity"][2] = 60_000
    noisy_card = fit_card(clouds)
    assert (noisy_card.block_size, noisy_card.color_range) == (card.block_size, card.color_range)
    assert noisy_card.channel_ranges["intensity"] == pytest.approx(card.channel_ranges["intensity"], abs=2)


@pytest.mark.parametrize("is_fitted", [True, False])
@pytest.mark.parametrize(("color_factor", "spike"), [(1, 256), (1, 65535), (1 / 255, 1.001), (257, 65535)])
def test_colors_scale_alike_at_every_depth_despite_one_spike(card, is_fitted, color_factor, spike):
    card = card if is_fitted else card.replace(color_range=None, input_ranges={})
    cloud = create_scene(color_factor=color_factor, nominal_color_range=1 if color_factor < 1 else 255)
    cloud.fields["red"][7] = spike
    differences = np.abs(load_points(card, cloud) - load_points(card, create_scene()))
    assert np.count_nonzero(differences > 1e-6) == 1
    assert differences.max() <= 1


def test_a_dark_file_keeps_the_training_depth():
    card = fit_card([create_scene(color_factor=257), create_scene(1, color_factor=2)])
    dark_points = load_points(card, create_scene(nominal_color_range=255))
    assert dark_points[:, 3:6].max() == pytest.approx(255 / 65535)


def test_mixed_color_depths_in_training_are_rejected():
    with pytest.raises(UserError, match=r"up to 255 in scene1 but up to 65535 in scene0"):
        fit_card([create_scene(color_factor=257), create_scene(1)])


@pytest.mark.parametrize(
    ("changes", "message", "remedy"),
    [
        ({"scale": 1000}, "--units", {"units": "mm"}),
        ({"scale": 100}, "--units", {"units": "cm"}),
        ({"intensity_factor": 257}, "--channel_ranges intensity", None),
        ({"intensity_factor": 1 / 255}, "--channel_ranges intensity", None),
        ({"color_factor": 0}, "color values are all zero", None),
        ({"color_factor": 16}, "--channel_ranges color", {"channel_ranges": "color=0:4080"}),
        ({"scale": 1e-3}, "--units", None),
        ({"scale": np.array([1, 1, 100])}, "convert z", None),
        ({"scale": np.array([1e-5, 1e-5, 1])}, "degrees", None),
        ({"is_geographic": True}, "degrees", None),
    ],
)
def test_input_far_outside_the_training_range_is_rejected_with_its_remedy(card, changes, message, remedy):
    with pytest.raises(UserError, match=f"scene0.*{message}"):
        load_points(card, create_scene(**changes))
    if remedy:
        actual = load_points(card, create_scene(**changes), **remedy)
        np.testing.assert_allclose(actual, load_points(card, create_scene()), atol=1e-5)


@pytest.mark.parametrize("point_count", [120, 200_000])
def test_another_density_alone_is_accepted(card, point_count):
    assert len(load_points(card, create_scene(point_count=point_count))) == point_count


@pytest.mark.parametrize("scale", [100, 0.01])
def test_a_card_without_statistics_rejects_other_units(card, scale):
    with pytest.raises(UserError, match="--units"):
        load_points(card.replace(input_ranges={}), create_scene(scale=scale))


def test_a_placeholder_color_is_rejected_unless_training_had_uniform_clouds(card):
    white_scene = create_scene()
    white_scene.fields.update(dict.fromkeys(COLORS, np.full(len(white_scene), 255)))
    with pytest.raises(UserError, match="one color"):
        load_points(card, white_scene)
    assert load_points(fit_card([white_scene, create_scene(1)]), white_scene)[:, 3:6].min() == 1


@pytest.mark.parametrize("training_unit", [METERS, None])
@pytest.mark.parametrize("file_unit", [FEET, (0.3048, 0.3048, 1.0)])
def test_stated_units_are_converted(training_unit, file_unit):
    card = fit_card([create_scene(1, meters_per_unit=training_unit)])
    cloud = create_scene(scale=1 / np.array(file_unit), meters_per_unit=file_unit)
    np.testing.assert_allclose(load_points(card, cloud), load_points(card, create_scene()), atol=1e-5)


def test_feet_are_not_converted_for_a_model_that_was_trained_on_unstated_feet():
    card = fit_card([create_scene(1, scale=1 / 0.3048)])
    stated = load_points(card, create_scene(scale=1 / 0.3048, meters_per_unit=FEET))
    np.testing.assert_array_equal(stated, load_points(card, create_scene(scale=1 / 0.3048)))


def test_fine_tuning_in_other_units_converts_later_files_too(card):
    tuned_card = fit_card([create_scene(4, scale=1000)], pretrained_card=card, units="mm")
    assert tuned_card.block_size == card.block_size
    actual = load_points(tuned_card, create_scene(scale=1000))
    np.testing.assert_allclose(actual, load_points(card, create_scene()), atol=1e-5)


@pytest.mark.parametrize("training_axis", [None, "z"])
def test_a_users_model_treats_every_format_alike(training_axis):
    card = fit_card([create_scene(1, format_up_axis=training_axis)], "classification")
    np.testing.assert_array_equal(
        load_points(card, create_scene(format_up_axis="z")), load_points(card, create_scene())
    )


def test_fine_tuning_keeps_the_network_orientation_and_remembers_the_files():
    benchmark_card = ModelCard("classification", ("a", "b"))
    z_up_cloud = create_scene(format_up_axis="z", point_count=400)
    first_card = fit_card([z_up_cloud], "classification", benchmark_card)
    second_card = fit_card([create_scene()], "classification", first_card)
    for card in (first_card, second_card):
        assert (card.up_axis, card.files_up_axis) == ("y", "z")
        actual = load_points(card, create_scene(point_count=400))
        np.testing.assert_array_equal(actual, load_points(benchmark_card, z_up_cloud))


def test_a_classifier_receives_the_same_sample_in_any_point_order():
    card = fit_card([create_scene()], "classification")
    cloud = create_scene(5)
    points = load_points(card, cloud)
    assert points.shape == (500, 7)
    shuffled_cloud = cloud.select(np.random.default_rng(0).permutation(len(cloud)))
    np.testing.assert_allclose(load_points(card, shuffled_cloud), points, atol=1e-6)


@pytest.mark.parametrize("scale", [0.001, 100, 1000])
def test_one_training_scene_in_another_unit_is_rejected(scale):
    other_scene = create_scene(3, scale)
    card = fit_card([create_scene(1), create_scene(2), other_scene])
    with pytest.raises(UserError, match="scene3 measures"):
        load_points(card, other_scene)


def test_a_scene_of_identical_points_is_rejected(card):
    with pytest.raises(UserError, match="all at one position"):
        load_points(card, create_scene(scale=0))
