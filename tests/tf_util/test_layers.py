"""The functions of the TF1 reference's `tf_util` against NumPy and SciPy."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy import signal
from scipy.stats import special_ortho_group

import tf_util
from tests.tensorflow_helpers import assign_golden_weights


def build_model(apply_layers, input_shape):
    inputs = keras.Input(input_shape)
    return keras.Model(inputs, apply_layers(inputs))


def create_noise(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("float32")


@pytest.mark.parametrize(("convolve", "rank"), [(tf_util.conv1d, 1), (tf_util.conv2d, 2), (tf_util.conv3d, 3)])
def test_convolution_matches_scipy(convolve, rank):
    x = create_noise(2, *[7] * rank, 3)
    model = build_model(lambda x: convolve(x, 4, 3, "conv", stride=2, padding="VALID"), x.shape[1:])
    assign_golden_weights(model)
    kernel, bias = model.get_weights()
    assert kernel.shape == (*[3] * rank, 3, 4)
    channels = [signal.correlate(x, kernel[None, ..., channel], "valid")[..., 0] for channel in range(4)]
    strided_slices = [slice(None, None, 2)] * rank
    expected = np.maximum(np.stack(channels, -1)[:, *strided_slices] + bias, 0)
    np.testing.assert_allclose(model(x), expected, atol=1e-5)


@pytest.mark.parametrize(("padding", "output_size"), [("VALID", 9), ("SAME", 8)])
def test_transposed_convolution_matches_numpy(padding, output_size):
    x = create_noise(1, 4, 4, 2)
    model = build_model(
        lambda x: tf_util.conv2d_transpose(x, 5, [3, 3], "up", [2, 2], padding, activation_fn=None), (4, 4, 2)
    )
    kernel = model.get_weights()[0]
    assert kernel.shape == (3, 3, 5, 2)
    expected = np.zeros((9, 9, 5))
    for row, column in np.ndindex(4, 4):
        expected[2 * row : 2 * row + 3, 2 * column : 2 * column + 3] += kernel @ x[0, row, column]
    np.testing.assert_allclose(model(x)[0], expected[:output_size, :output_size], atol=1e-5)


@pytest.mark.parametrize(
    ("pool", "rank", "reduce"),
    [
        (tf_util.max_pool2d, 2, np.max),
        (tf_util.avg_pool2d, 2, np.mean),
        (tf_util.max_pool3d, 3, np.max),
        (tf_util.avg_pool3d, 3, np.mean),
    ],
)
def test_pooling_matches_numpy(pool, rank, reduce):
    x = create_noise(2, *[4] * rank, 3)
    window_axes = tuple(range(2, 2 * rank + 1, 2))
    windowed_model = build_model(lambda x: pool(x, [2] * rank, "pool"), x.shape[1:])
    np.testing.assert_allclose(windowed_model(x), reduce(x.reshape(2, *[2, 2] * rank, 3), window_axes), atol=1e-6)
    global_model = build_model(lambda x: pool(x, [None] * rank, "pool"), (*[None] * rank, 3))
    np.testing.assert_allclose(global_model(x), reduce(x, tuple(range(1, rank + 1)), keepdims=True), atol=1e-6)


def test_batch_norm_averages_start_at_zero_and_traced_step_reads_new_decay():
    def apply_layers(x):
        scheduled = tf_util.batch_norm_for_conv1d(x, None, 0.5, "scheduled")
        return [scheduled, tf_util.batch_norm_for_conv1d(x, None, None, "fixed")]

    x = 3 + 2 * create_noise(6, 5, 4)
    mean = x.mean((0, 1))
    variance = x.var((0, 1))
    model = build_model(apply_layers, (5, 4))
    run_training_pass = tf.function(lambda: model(x, training=True), autograph=False)
    np.testing.assert_allclose(run_training_pass()[0], (x - mean) / np.sqrt(variance + 1e-3), atol=1e-5)
    tf_util.set_bn_decay(model, 0.75)
    run_training_pass()
    weights = tf_util.scoped_weights(model)
    np.testing.assert_allclose(weights["scheduled/variance"], (0.75 * 0.5 + 0.25) * variance, rtol=1e-5)
    np.testing.assert_allclose(weights["fixed/mean"], (0.9 * 0.1 + 0.1) * mean, rtol=1e-5)
    np.testing.assert_allclose(model(x)[0], (x - 0.625 * mean) / np.sqrt(0.625 * variance + 1e-3), atol=1e-5)


def test_scheduled_decay_values():
    decays = [tf_util.scheduled_bn_decay(count, 200_000) for count in (0, 199_999, 200_000, 400_000, 10**7)]
    assert decays == [0.5, 0.5, 0.75, 0.875, 0.99]


@pytest.mark.parametrize("replica_count", [1, 2])
def test_decay_schedule_callback_updates_decay_during_fit(replica_count):
    devices = [f"CPU:{index}" for index in range(replica_count)]
    strategy = tf.distribute.MirroredStrategy(devices) if replica_count > 1 else tf.distribute.get_strategy()
    with strategy.scope():
        model = build_model(lambda x: tf_util.fully_connected(x, 1, "fc", bn=True, bn_decay=0.5), (3,))
        model.compile("sgd", "mse")
    callback = tf_util.BatchNormDecaySchedule(batch_size=4, period=4)
    model.fit(create_noise(12, 3), create_noise(12, 1), batch_size=4, callbacks=[callback], verbose=0)
    assert model.get_layer("fc").norm.decay.numpy() == 0.875


def test_dropout_masks_are_independent_and_shared_with_gradient():
    layer = tf_util.Dropout(0.7)
    x = tf.ones((200, 500))
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = layer(x, training=True)
    keep_mask = y.numpy() > 0
    next_keep_mask = layer(x, training=True).numpy() > 0
    np.testing.assert_allclose(np.unique(y), [0, 1 / 0.7])
    np.testing.assert_array_equal(tape.gradient(y, x), y)
    assert keep_mask.mean() == pytest.approx(0.7, abs=0.01)
    for other_mask in (next_keep_mask, np.roll(keep_mask, 1, 0), np.roll(keep_mask, 1, 1)):
        assert (keep_mask & other_mask).mean() == pytest.approx(0.49, abs=0.01)
    np.testing.assert_array_equal(layer(x), x)


def test_dropout_broadcasts_mask_along_noise_shape():
    y = tf_util.Dropout(0.5, noise_shape=[200, 1])(tf.ones((200, 500)), training=True).numpy()
    assert (y == y[:, :1]).all()
    assert 0.3 < (y > 0).mean() < 0.7


def test_initializers_scopes_and_weight_decay():
    def apply_layers(x):
        with tf_util.variable_scope("outer"):
            x = tf_util.point_conv_max(x, 64, "inner/conv1", first=True)
            return tf_util.fully_connected(x, 500, "fc", use_xavier=False, stddev=0.1, weight_decay=0.01)

    keras.utils.set_random_seed(0)
    model = build_model(apply_layers, (None, 3))
    weights = tf_util.scoped_weights(model)
    conv_kernel = weights["outer/inner/conv1/weights"].numpy()
    dense_kernel = weights["outer/fc/weights"].numpy()
    assert conv_kernel.shape == (1, 3, 1, 64)
    assert 0.9 < np.abs(conv_kernel).max() / np.sqrt(6 / (3 + 64 * 3)) <= 1
    assert 0.19 < np.abs(dense_kernel).max() <= 0.2
    np.testing.assert_allclose(model.losses, [0.01 * (dense_kernel**2).sum() / 2], rtol=1e-5)


def test_every_unfused_layer_reloads_in_safe_mode(tmp_path):
    def apply_layers(x):
        x = tf_util.conv3d(x, 2, [1, 2, 2], "conv3d", bn=True)
        x = tf_util.max_pool3d(x, 2, "max_pool3d", 1)
        x = tf_util.avg_pool3d(x, 2, "avg_pool3d", 1)
        x = tf_util.batch_norm_for_conv3d(x, None, 0.6, "batch_norm")[:, 0]
        x = tf_util.conv2d(x, 3, [2, 1], "conv2d", activation_fn=tf.nn.elu)
        x = tf_util.conv2d_transpose(x, 2, 2, "conv2d_transpose", 2, bn=True)
        x = tf_util.max_pool2d(x, [2, 1], "max_pool2d")
        x = tf_util.avg_pool2d(x, [2, 2], "avg_pool2d", padding="SAME")[:, 0]
        x = tf_util.conv1d(x, 3, 2, "conv1d")
        x = tf_util.dropout(x, None, "dropout", 0.4, [1, 1, 3])[:, 0]
        return tf_util.fully_connected(x, 2, "fc", activation_fn=tf.nn.sigmoid, weight_decay=0.1)

    model = build_model(apply_layers, (5, 5, 5, 2))
    assign_golden_weights(model)
    x = create_noise(2, 5, 5, 5, 2)
    model.save(tmp_path / "model.keras")
    loaded_model = keras.saving.load_model(tmp_path / "model.keras", safe_mode=True)
    np.testing.assert_array_equal(loaded_model(x), model(x))
    assert [layer.get_config() for layer in loaded_model.layers] == [layer.get_config() for layer in model.layers]
    with tf_util.mode(frozen=True):
        np.testing.assert_allclose(tf.function(model)(x), loaded_model(x), atol=1e-6)


def test_untrained_transform_net_returns_identity():
    model = build_model(lambda x: tf_util.transform_net(x, "transform", 3), (None, 3))
    np.testing.assert_array_equal(model(create_noise(2, 9, 3), training=True), [np.eye(3)] * 2)


def test_orthogonality_loss_is_half_the_sum_over_the_batch():
    layer = tf_util.OrthogonalityRegularizer(0.1)
    layer(special_ortho_group.rvs(4, 3, random_state=0).astype("float32"))
    assert layer.losses[0] < 1e-9
    layer(np.tile(2 * np.eye(4, dtype="float32"), (3, 1, 1)))
    assert layer.losses[0].numpy() == pytest.approx(0.1 * 3 * 4 * 3**2 / 2)
