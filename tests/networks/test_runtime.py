"""Process-wide settings, and the backend of a live model."""

import gc
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf

import pointnet_tf
import tf_util
from pointnet_tf import ModelCard, UserError
from pointnet_tf.commands.load_model import load_backend
from pointnet_tf.networks.end_points import set_card
from pointnet_tf.networks.runtime import configure_devices, override_tensor_float_32

is_tensor_float_32_enabled = tf.config.experimental.tensor_float_32_execution_enabled
POINTS = np.random.default_rng(0).normal(size=(1, 30, 3)).astype("float32")
CATEGORIES = np.zeros(1, "int32")


def create_small_model(first_layer=lambda points: points):
    points = keras.Input((None, 3))
    feature = tf_util.point_conv_max(first_layer(points), 8, "conv")
    logits = tf_util.fully_connected(feature, 2, "fc", activation_fn=None)
    return pointnet_tf.assemble(ModelCard("classification", ("a", "b")), points, logits)


def test_live_backend_follows_weights_and_card_and_a_frozen_one_does_not():
    model = create_small_model()
    live_backend = load_backend(model, frozen=False)
    frozen_backend = load_backend(model)
    original_logits = model(POINTS).numpy()
    tf_util.scoped_weights(model)["fc/biases"].assign_add([1, 2])
    set_card(model, ModelCard("classification", ("c", "d")))
    np.testing.assert_allclose(
        live_backend.run(POINTS, CATEGORIES)["logits"], np.add(original_logits, [1, 2]), atol=1e-5
    )
    np.testing.assert_allclose(frozen_backend.run(POINTS, CATEGORIES)["logits"], original_logits, atol=1e-5)
    assert live_backend.card.class_names == ("c", "d")
    assert frozen_backend.card.class_names == ("a", "b")

    live_backend.card = live_backend.card.replace(num_point=7)
    assert live_backend.card.num_point == 7
    assert load_backend(model, frozen=False).card.num_point == pointnet_tf.card_of(model).num_point == 1024


def test_live_model_is_traced_once_and_is_not_kept_alive():
    traced_shapes = []

    def record_trace(points):
        traced_shapes.append(points.shape)
        return points

    model = create_small_model(keras.layers.Lambda(record_trace, output_shape=(None, 3)))
    traced_shapes.clear()
    for _ in range(2):
        load_backend(model, frozen=False).run(POINTS, CATEGORIES)
    assert len(traced_shapes) == 1
    model_reference = weakref.ref(model)
    del model
    gc.collect()
    assert model_reference() is None


def test_tensor_float_32_is_disabled_during_inference_only():
    observed_values = []

    def record_setting(points):
        observed_values.append(is_tensor_float_32_enabled())
        return points

    def call_recorder(points):
        return tf.ensure_shape(tf.numpy_function(record_setting, [points], tf.float32), points.shape)

    model = create_small_model(keras.layers.Lambda(call_recorder, output_shape=(None, 3)))
    with override_tensor_float_32(True):
        pointnet_tf.predict(model, POINTS[0])
        assert is_tensor_float_32_enabled()
    assert observed_values == [False]


def test_overlapping_overrides_restore_the_original_setting():
    original_value = is_tensor_float_32_enabled()
    first = override_tensor_float_32(not original_value)
    second = override_tensor_float_32(not original_value)
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert is_tensor_float_32_enabled() != original_value
    second.__exit__(None, None, None)
    assert is_tensor_float_32_enabled() == original_value


def test_without_a_gpu_only_index_0_is_accepted(monkeypatch):
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda device_type: [])
    configure_devices(0)
    with pytest.raises(UserError, match="--gpu 3 does not exist"):
        configure_devices(3)


@pytest.mark.parametrize(("memory_limit", "expected_growth_count"), [(None, 2), (1024, 0)])
def test_memory_growth_is_enabled_unless_a_gpu_has_a_memory_limit(monkeypatch, memory_limit, expected_growth_count):
    gpus = [tf.config.PhysicalDevice(f"/physical_device:GPU:{index}", "GPU") for index in range(2)]
    configurations = {gpus[1]: [tf.config.LogicalDeviceConfiguration(memory_limit)]} if memory_limit else {}
    visible_devices = []
    growing_devices = []
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda device_type: gpus)
    monkeypatch.setattr(tf.config, "get_logical_device_configuration", configurations.get)
    monkeypatch.setattr(tf.config, "set_visible_devices", lambda device, device_type: visible_devices.append(device))
    monkeypatch.setattr(tf.config.experimental, "set_memory_growth", lambda device, _: growing_devices.append(device))
    configure_devices(1)
    assert visible_devices == [gpus[1]]
    assert len(growing_devices) == expected_growth_count
    with pytest.raises(UserError, match="the visible GPUs are 0 to 1"):
        configure_devices(2)
