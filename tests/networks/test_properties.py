"""What holds for the networks whatever their weights."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_util
from pointnet_tf import ModelCard, UserError, card_of, create_model, end_points
from pointnet_tf.networks.registry import NETWORKS, build_model, create_benchmark_card
from tests.helpers import run_python
from tests.tensorflow_helpers import POINTNETS, assign_golden_weights, create_random_inputs


def select_points(inputs, indices):
    return inputs | {"points": inputs["points"][:, indices]} if isinstance(inputs, dict) else inputs[:, indices]


@pytest.mark.parametrize("name", POINTNETS)
def test_output_is_independent_of_order_repeats_batch_and_fusion(name):
    model = assign_golden_weights(create_model(name, num_classes=7, num_channels=5))
    inputs = create_random_inputs(model, 3, 70)
    logits = model(inputs).numpy()
    assert logits.shape[-1] == 7

    rng = np.random.default_rng(0)
    for indices in (rng.permutation(70), np.concatenate([np.arange(70), rng.integers(0, 70, 45)])):
        expected = logits[:, indices] if logits.ndim == 3 else logits
        np.testing.assert_allclose(model(select_points(inputs, indices)), expected, atol=1e-5)
    np.testing.assert_allclose(model(keras.tree.map_structure(lambda x: x[:1], inputs)), logits[:1], atol=1e-5)

    with tf_util.mode(plain=True):
        unfused_model = assign_golden_weights(create_model(name, num_classes=7, num_channels=5))
    assert not any(isinstance(layer, tf_util.PointConv) for layer in unfused_model.layers)
    np.testing.assert_allclose(unfused_model(inputs), logits, atol=1e-4)


RELOAD_SCRIPT = """
import pointnet_tf, keras, glob, numpy as np
for path in glob.glob("*.keras"):
    model = keras.saving.load_model(path)
    stored = np.load(path.replace(".keras", ".npz"))
    inputs = {"category": stored["arr_0"], "points": stored["arr_1"]} if "arr_1" in stored else stored["arr_0"]
    np.testing.assert_allclose(model(inputs), stored["logits"], atol=1e-5)
    print(model.name)
"""


@pytest.mark.slow
def test_keras_loads_every_network_in_a_new_process(tmp_path):
    for name in NETWORKS:
        model = assign_golden_weights(create_model(name))
        model.save(tmp_path / f"{name}.keras")
        inputs = create_random_inputs(model, 2, 40)
        np.savez(tmp_path / f"{name}.npz", *keras.tree.flatten(inputs), logits=model(inputs))
    result = run_python("-c", RELOAD_SCRIPT, cwd=tmp_path)
    assert sorted(result.stdout.split()) == sorted(NETWORKS), result.stderr


@pytest.mark.parametrize("imports", ["keras, pointnet_tf", "pointnet_tf, tensorflow", "pointnet_tf, cacnn_tf"])
def test_classes_are_registered_in_any_import_order(imports):
    result = run_python("-c", f"import {imports}, keras; print(*keras.saving.get_custom_objects())")
    expected = {"tf_util>PointConv", "cacnn_tf>CAC", "pointnet_tf>EndPoints", "pointnet_tf>Adam"}
    assert expected <= set(result.stdout.split()), result.stderr


def test_input_transform_applies_to_positions_and_normals_but_not_to_colors():
    channels = ("x", "y", "z", "red", "green", "blue", "nx", "ny", "nz")
    model = assign_golden_weights(create_model("pointnet_cls", channels=channels))
    points = create_random_inputs(model, 2, 20)
    transformed = keras.Model(model.input, model.get_layer("apply_input_transform").output)(points)
    outputs = end_points(model)(points)
    matrices = outputs["input_transform"].numpy()
    assert np.abs(matrices - np.eye(3)).max() > 0.005
    expected = np.concatenate([points[..., :3] @ matrices, points[..., 3:6], points[..., 6:] @ matrices], 2)
    np.testing.assert_allclose(transformed, expected, atol=1e-6)
    assert outputs["global_feature"].shape == (2, 1024)


@pytest.mark.parametrize(
    ("options", "parameter_count", "is_regularized"),
    [
        ({"input_transform": False, "feature_transform": False}, 819_624, False),
        ({"feature_transform": False}, 819_624 + 803_081, False),
        ({"input_transform": False, "reg_weight": 0}, 3_480_049 - 803_081, False),
        ({"input_transform": False}, 3_480_049 - 803_081, True),
    ],
)
def test_table_5_ablations(options, parameter_count, is_regularized):
    model = assign_golden_weights(create_model("pointnet_cls", **options))
    assert sum(np.prod(weight.shape) for weight in model.trainable_weights) == parameter_count
    model(create_random_inputs(model, 2, 8))
    assert (sum(model.losses) > 0) == is_regularized


@pytest.mark.slow
@pytest.mark.parametrize("jit_compile", [False, True])
def test_fit_with_the_regularizer_and_the_decay_schedule(jit_compile):
    keras.utils.set_random_seed(0)
    model = create_model("pointnet_cls", 2, input_transform=False)
    points = create_random_inputs(model, 20, 70)
    labels = np.arange(20) % 2
    points[labels == 1, :, 1] *= 0.1
    # Full batches and a low learning rate, so that the moving statistics are those of the final weights.
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(1e-4), loss, jit_compile=jit_compile)
    batches = tf.data.Dataset.from_tensors((points, labels)).repeat(24)
    model.fit(batches, shuffle=False, verbose=0, callbacks=[tf_util.BatchNormDecaySchedule(20, 400)])
    assert model.get_layer("conv1").norm.decay.numpy() == 0.75
    assert (model(points).numpy().argmax(1) == labels).mean() >= 0.9
    assert model.losses[0] > 0


def test_card_round_trips_and_a_newer_format_is_rejected():
    card = card_of(create_model("pointnet_part_seg"))
    card = card.replace(label_values=tuple(range(3, 53)), channel_ranges={"i": (1, 2)})
    assert card.categories["Chair"] == (12, 13, 14, 15)
    assert ModelCard.from_json(card.to_json()) == card
    with pytest.raises(UserError, match="newer"):
        ModelCard.from_json(card.to_json() | {"format_version": 99})


def test_cacnn_scales_coordinates_by_the_block_size_and_requires_a_fixed_point_count():
    model = build_model(create_benchmark_card("cacnn_lite", task="scenes").replace(block_size=2000))
    assert model.get_layer("cac").xyz_scale == 10 / 2000
    assert card_of(model).requires_fixed_point_count


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("pointnet_cls", {"heads": 1}, "pointnet_cls has no option heads"),
        ("pointnet_cls", {"task": "scenes"}, "pointnet_cls cannot do scenes"),
        ("pointnet_cls", {"num_classes": 0}, "at least 1"),
        ("pointnet_cls", {"num_channels": 2}, "must start with x,y,z"),
        ("cacnn_lite", {"task": "scenes", "category_input": True}, "is for parts"),
        ("resnet", {}, "no network called 'resnet'"),
    ],
)
def test_invalid_network_arguments_are_rejected(name, options, message):
    with pytest.raises(UserError, match=message):
        create_model(name, **options)
