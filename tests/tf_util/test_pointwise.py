"""The fused layers against the unfused ones: outputs, gradients and moving averages."""

from functools import partial

import numpy as np
import pytest
import tensorflow as tf
from keras import ops

import tf_util
from tests.tf_util.comparison import assert_results_match, build_model, compute_results
from tf_util import fused_max_pool

BATCH_NORM = {"bn": True, "bn_decay": 0.5}


def apply_reference_max(y):
    """Pool with TensorFlow's max pooling, which like the TF1 reference gives a tie's gradient to the first point."""
    return ops.squeeze(tf_util.max_pool2d(ops.expand_dims(y, 2), [y.shape[1], 1], "pool"), (1, 2))


def apply_widening_conv(x, is_plain, **options):
    return tf_util.point_conv(x, 40, "conv", **BATCH_NORM, **options)


def apply_narrowing_conv(x, is_plain, activation_fn="selu"):
    return tf_util.point_conv(x, 9, "conv", activation_fn=activation_fn, **BATCH_NORM)


def apply_conv_max(x, is_plain, **options):
    if is_plain:
        return apply_reference_max(apply_widening_conv(x, is_plain, **options))
    return tf_util.point_conv_max(x, 40, "conv", **BATCH_NORM, **options)


def apply_conv_max_without_batch_norm(x, is_plain):
    if is_plain:
        return apply_reference_max(tf_util.point_conv(x, 40, "conv"))
    return tf_util.point_conv_max(x, 40, "conv")


def apply_conv_and_max(x, is_plain, **options):
    if is_plain:
        y = apply_widening_conv(x, is_plain, **options)
        maxima = apply_reference_max(y)
    else:
        y, maxima = tf_util.point_conv_and_max(x, 40, "conv", **BATCH_NORM, **options)
    return y + ops.expand_dims(maxima, 1)


def apply_conv_with_cloud_input(x, is_plain):
    return tf_util.point_conv([x, ops.tanh(x[:, 0, :5])], 40, "conv", **BATCH_NORM)


def apply_conv_with_many_inputs(x, is_plain):
    inputs = [ops.tanh(x[:, 1, :5]), x, ops.tanh(x[:, 0, :2]), ops.sin(x)]
    return tf_util.point_conv(inputs, 12, "conv", **BATCH_NORM)


def assert_fused_matches_unfused(apply_layers, x, tolerance=2e-4, mode=None, **options):
    results = []
    for is_plain in (False, True):
        model = build_model(partial(apply_layers, is_plain=is_plain, **options), x.shape[1:], is_plain)
        if (gamma := tf_util.scoped_weights(model).get("conv/bn/gamma")) is not None:
            gamma.assign(np.resize([1.2, -0.7, 0, 0.4], gamma.shape))
        with tf_util.mode(**mode or {}):
            results.append(compute_results(model, x))
    assert_results_match(*results, tolerance)


def create_features(point_count, offset=0):
    rng = np.random.default_rng(point_count)
    return (rng.normal(size=(5, point_count, 16)) + rng.normal(size=(5, 1, 16)) + offset).astype("float32")


@pytest.mark.parametrize(
    "apply_layers",
    [
        apply_widening_conv,
        apply_narrowing_conv,
        apply_conv_max,
        apply_conv_max_without_batch_norm,
        apply_conv_and_max,
        apply_conv_with_cloud_input,
        apply_conv_with_many_inputs,
    ],
)
def test_fused_matches_unfused_with_negative_and_zero_gammas(apply_layers):
    assert_fused_matches_unfused(apply_layers, create_features(77))


@pytest.mark.parametrize(("point_count", "tile_element_count"), [(1, 1 << 20), (7, 600), (131, 11_000), (131, 2000)])
def test_point_count_not_divisible_by_tile_size(monkeypatch, point_count, tile_element_count):
    monkeypatch.setattr(fused_max_pool, "TILE_ELEMENT_COUNT", tile_element_count)
    assert_fused_matches_unfused(apply_conv_max, create_features(point_count))


@pytest.mark.parametrize("apply_layers", [apply_conv_max, apply_conv_and_max])
def test_tied_maxima_send_gradient_to_first_point(apply_layers):
    assert_fused_matches_unfused(apply_layers, np.tile(create_features(35), (1, 3, 1)))


@pytest.mark.parametrize("apply_layers", [apply_widening_conv, apply_narrowing_conv, apply_conv_max])
def test_inputs_with_large_mean(apply_layers):
    # At this offset float32 resolves three or four digits of the variation, in the unfused layers too.
    assert_fused_matches_unfused(apply_layers, create_features(77, offset=300), tolerance=1e-2)


def test_untiled_mode_of_gpus():
    assert_fused_matches_unfused(apply_conv_max, create_features(77), mode={"tiled": False})


@pytest.mark.parametrize("activation_fn", ["gelu", lambda x: x * tf.sin(x)], ids=["name", "callable"])
@pytest.mark.parametrize("apply_layers", [apply_narrowing_conv, apply_conv_max, apply_conv_and_max])
def test_non_monotonic_activations(apply_layers, activation_fn):
    # These activations use `reduce_max`, which splits the gradient of the ties at a zero gamma, so no gamma is zero.
    fused_model, unfused_model = (
        build_model(partial(apply_layers, is_plain=is_plain, activation_fn=activation_fn), (77, 16), is_plain)
        for is_plain in (False, True)
    )
    x = create_features(77)
    assert_results_match(compute_results(fused_model, x), compute_results(unfused_model, x))


def test_argmax_element_indices_exceed_int32():
    batch_size, point_count, channel_count = 33, 32768, 2048
    group_count = point_count // fused_max_pool.GROUP_SIZE
    last_groups = tf.fill([batch_size, channel_count], group_count - 1)
    actual = fused_max_pool.compute_group_element_indices(last_groups, group_count)
    coordinates = np.ogrid[:batch_size, point_count - fused_max_pool.GROUP_SIZE : point_count, :channel_count]
    expected = np.ravel_multi_index(coordinates, (batch_size, point_count, channel_count))
    assert expected.max() > 2**31
    np.testing.assert_array_equal(actual, expected)
