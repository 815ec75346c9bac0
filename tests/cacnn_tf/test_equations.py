"""Each equation against a literal NumPy implementation, on one cloud at inference."""

import keras
import numpy as np
import pytest
from scipy.spatial import KDTree
from scipy.special import expit, softmax

import cacnn_tf
import tf_util
from tests.tensorflow_helpers import assign_golden_weights

POINTS = np.random.default_rng(0).uniform(-1, 1, (60, 5)).astype("float32")
XYZ = POINTS[:, :3]
CONTEXT_OPTIONS = {"centres": 9, "scales": (3, 7), "widths": (6, 10), "units": 8}


def relu(x):
    return np.maximum(x, 0)


def selu(x):
    return 1.0507009873554805 * np.where(x > 0, x, 1.6732632423543772 * np.expm1(np.minimum(x, 0)))


def run_layer(layer):
    """Return the outputs of `layer` for `POINTS`, and its weights by name."""
    inputs = keras.Input((None, 5))
    model = keras.Model(inputs, layer(inputs))
    assign_golden_weights(model)
    weights = {name.partition("/")[2]: weight.numpy() for name, weight in tf_util.scoped_weights(model).items()}
    return keras.tree.map_structure(lambda tensor: tensor.numpy()[0], model(POINTS[None])), weights


def apply_linear_and_batch_norm(x, weights, scope, columns=slice(None)):
    kernel, bias, mean, variance, gamma, beta = (
        weights[f"{scope}/{name}"][..., columns]
        for name in ("weights", "biases", "bn/mean", "bn/variance", "bn/gamma", "bn/beta")
    )
    return (x @ kernel.reshape(x.shape[-1], -1) + bias - mean) / np.sqrt(variance + 1e-3) * gamma + beta


def compute_attention(weights, k, head_count, scope="", score_relu=False):
    attention_features = []
    graph_features = []
    edges = POINTS[:, None] - POINTS[KDTree(XYZ).query(XYZ, k)[1]]  # (1)
    for head in range(head_count):
        feature_columns = slice(16 * head, 16 * head + 16)
        score_columns = slice(head, head + 1)
        point_features = relu(apply_linear_and_batch_norm(POINTS, weights, scope + "point", feature_columns))  # (2)
        edge_features = relu(apply_linear_and_batch_norm(edges, weights, scope + "edge", feature_columns))  # (3)
        point_scores = apply_linear_and_batch_norm(point_features, weights, scope + "point_score", score_columns)
        edge_scores = apply_linear_and_batch_norm(edge_features, weights, scope + "edge_score", score_columns)
        if score_relu:
            point_scores = relu(point_scores)
            edge_scores = relu(edge_scores)
        attention = softmax(selu(point_scores[:, None] + edge_scores), 1)  # (4), (5)
        attention_features.append((attention * edge_features).sum(1))  # (6)
        graph_features.append(edge_features.max(1))
    return np.hstack(attention_features), np.hstack(graph_features)


def compute_context(weights, scope="", shared_mlp=False):
    """Return the context features and the centers' positions."""
    centers = XYZ[tf_util.farthest_point_sample(XYZ[None], 9).numpy()[0]]
    hidden_state = np.zeros((9, 8))
    cell_state = np.zeros((9, 8))
    for index, scale in enumerate(CONTEXT_OPTIONS["scales"]):
        x = POINTS[KDTree(XYZ).query(centers, scale)[1]] - np.pad(centers, ((0, 0), (0, 2)))[:, None]
        mlp_scope = f"{scope}scale{1 if shared_mlp else index + 1}"
        for depth in (1, 2):
            x = relu(apply_linear_and_batch_norm(x, weights, f"{mlp_scope}/conv{depth}"))
        gates = np.hstack([x.max(1), hidden_state]) @ weights[scope + "lstm_weights"] + weights[scope + "lstm_biases"]
        input_gate, forget_gate, candidate, output_gate = np.split(gates, 4, 1)
        cell_state = expit(forget_gate) * cell_state + expit(input_gate) * np.tanh(candidate)
        hidden_state = expit(output_gate) * np.tanh(cell_state)  # (7)
    return hidden_state @ weights[scope + "output_weights"], centers  # (8)


def compute_interpolation(features, sources, targets):
    distances, indices = KDTree(sources).query(targets, 3)
    weights = 1 / np.maximum(distances**2, 1e-10)  # (12)
    return (weights[..., None] * features[indices]).sum(1) / weights.sum(1, keepdims=True)  # (11)


@pytest.mark.parametrize(("head_count", "score_relu"), [(1, False), (3, False), (2, True)])
def test_attention_encoding(head_count, score_relu):
    actual, weights = run_layer(cacnn_tf.AttentionEncoding(k=7, heads=head_count, score_relu=score_relu))
    np.testing.assert_allclose(actual, compute_attention(weights, 7, head_count, score_relu=score_relu), atol=1e-5)


@pytest.mark.parametrize("shared_mlp", [False, True])
def test_context_encoding(shared_mlp):
    actual, weights = run_layer(cacnn_tf.ContextRNNEncoding(**CONTEXT_OPTIONS, shared_mlp=shared_mlp))
    expected, _ = compute_context(weights, shared_mlp=shared_mlp)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_forget_gate_bias_is_initialized_to_one():
    layer = cacnn_tf.ContextRNNEncoding(**CONTEXT_OPTIONS)
    layer.build((None, None, 3))
    assert layer.bias.numpy().reshape(4, 8).mean(1).tolist() == [0, 1, 0, 0]


def test_feature_interpolation():
    features = np.random.default_rng(1).normal(size=(10, 4)).astype("float32")
    actual = cacnn_tf.FeatureInterpolation()(features[None], XYZ[None, :10], XYZ[None]).numpy()[0]
    np.testing.assert_allclose(actual, compute_interpolation(features, XYZ[:10], XYZ), atol=1e-5)
    np.testing.assert_allclose(actual[:10], features, atol=1e-6)


@pytest.mark.parametrize(("layer_class", "head_count"), [(cacnn_tf.CAC, 1), (cacnn_tf.MultiHeadCAC, 3)])
def test_cac(layer_class, head_count):
    (fused_feature, graph_feature), weights = run_layer(layer_class(k=7, **CONTEXT_OPTIONS))
    attention_feature, expected_graph_feature = compute_attention(weights, 7, head_count, "attention/")
    context_feature = compute_interpolation(*compute_context(weights, "context/"), XYZ)
    np.testing.assert_allclose(fused_feature, selu(np.hstack([attention_feature, context_feature])), atol=1e-5)
    np.testing.assert_allclose(graph_feature, expected_graph_feature, atol=1e-5)


def test_cac_trains_and_reloads_in_a_stock_keras_model(tmp_path):
    keras.utils.set_random_seed(0)
    inputs = keras.Input((None, 5))
    features = keras.layers.Concatenate()(cacnn_tf.CAC(k=7, **CONTEXT_OPTIONS)(inputs))
    model = keras.Model(inputs, keras.layers.Dense(1)(features))
    model.compile(keras.optimizers.Adam(0.01), "mse")
    losses = model.fit(POINTS[None], POINTS[None, :, :1], epochs=15, verbose=0).history["loss"]
    assert losses[-1] < losses[0] / 2
    model.save(tmp_path / "model.keras")
    loaded_model = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_array_equal(loaded_model(POINTS[None]), model(POINTS[None]))
