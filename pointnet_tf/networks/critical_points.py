"""Which points decide a PointNet's output: the critical points and upper-bound shape of the paper's Theorem 2."""

import dataclasses
import math
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

import tf_util
from pointnet_tf.errors import UserError
from pointnet_tf.networks.end_points import get_named_tensors
from pointnet_tf.networks.runtime import override_tensor_float_32

GRID_SIZE = 64  # Candidates for the upper-bound shape along each side of the cube.
CHUNK_POINT_COUNT = 4096

type FeatureFunction = Callable[[np.ndarray], tf.Tensor]


@dataclasses.dataclass(frozen=True)
class Explanation:
    """Clouds as the network takes them.

    For a PointNet, any cloud between `critical` and `upper_bound` has the same global feature. For a PointNet++, see
    `explain_sample`.

    Attributes:
        points: The explained cloud, [N, K].
        critical_indexes: The rows of `points` that are the argmax of a channel of any max, those in T-Nets included.
        upper_bound: `points`, then every point of a grid on the cube of side 2 that would raise no max, [M, K].
    """

    points: np.ndarray
    critical_indexes: np.ndarray
    upper_bound: np.ndarray

    @property
    def critical(self) -> np.ndarray:
        """The critical points, [n, K]."""
        return self.points[self.critical_indexes]


def explain_points(model: keras.Model, points: np.ndarray) -> Explanation:
    """Return the critical points and the upper-bound shape of the preprocessed cloud `points`, float32 [N, K]."""
    with override_tensor_float_32(False):
        compute_features = _create_feature_function(model, points)
        maxima, argmax_indices = _compute_maxima(compute_features, points)
        additions = [
            chunk[tf.reduce_all(compute_features(chunk) <= maxima, 1).numpy()]
            for chunk in _split_into_chunks(_create_candidate_grid(points))
        ]
    # A channel that ReLU clamps to zero everywhere depends on no point, but a cloud needs at least one.
    critical_indices = np.unique(argmax_indices[maxima > 0]) if (maxima > 0).any() else np.zeros(1, int)
    return Explanation(points, critical_indices, np.concatenate([points, *additions]))


def has_set_abstraction(model: keras.Model) -> bool:
    """Return whether `model` is a PointNet++, to which `explain_sample` applies instead of `explain_points`."""
    return any(isinstance(layer, tf_util.SetAbstraction | tf_util.MultiScaleSetAbstraction) for layer in model.layers)


def explain_sample(model: keras.Model, points: np.ndarray, sample_indices: np.ndarray) -> Explanation:
    """Return the points on which a PointNet++'s global feature depends: those where its gradient is not zero.

    Theorem 2 does not apply, since adding or removing any point can change the centers and groups. So the
    upper-bound shape is `points` itself.

    Args:
        model: A model with set abstraction layers.
        points: The preprocessed cloud, float32 [N, K].
        sample_indices: The rows of `points` in the order in which the network receives them, with any repeats.
    """
    feature_model = keras.Model(_get_point_input(model), get_named_tensors(model)["global_feature"])
    sample = tf.constant(points[sample_indices][None])
    with override_tensor_float_32(False), tf_util.mode(tiled=False), tf.GradientTape() as tape:
        tape.watch(sample)
        feature = feature_model(sample)
        # With random weights, the channels' gradients do not cancel.
        weighted_sum = tf.reduce_sum(feature * tf.random.stateless_uniform(feature.shape, (0, 0), 1, 2))
    is_critical = tape.gradient(weighted_sum, sample).numpy()[0].any(1)
    return Explanation(
        points, np.unique(sample_indices[is_critical]) if is_critical.any() else np.zeros(1, int), points
    )


def _get_point_input(model: keras.Model) -> keras.KerasTensor:
    return next(tensor for tensor in model.inputs if tensor.ndim == 3)


def _create_feature_function(model: keras.Model, points: np.ndarray) -> FeatureFunction:
    """Return a function from any points [n, K] to the values that all maxima of `model` reduce, [n, channels]."""
    pools = [layer for layer in model.layers if isinstance(layer, tf_util.PointConvMax | tf_util.PointConvAndMax)]
    if not pools:
        raise UserError("explain needs a model whose maxima are `point_conv_max` layers, and this one has none")
    point_input = _get_point_input(model)

    # As long as no max changes, neither do the T-Nets' matrices, so they are fixed to those of `points`.
    named_tensors = get_named_tensors(model)
    matrix_tensors = [named_tensors[name] for name in ("input_transform", "transform") if name in named_tensors]
    matrices = keras.tree.flatten(keras.Model(point_input, matrix_tensors)(points[None])) if matrix_tensors else []
    pool_input_model = keras.Model([point_input, *matrix_tensors], [pool.input for pool in pools])

    @tf.function(input_signature=[tf.TensorSpec([None, points.shape[1]])], autograph=False)
    def compute_features(rows: tf.Tensor) -> tf.Tensor:
        pool_inputs = keras.tree.flatten(pool_input_model([rows[None], *matrices] if matrices else rows[None]))
        features = [tf_util.PointConv.call(pool, x)[0] for pool, x in zip(pools, pool_inputs, strict=True)]
        return tf.concat(features, 1)

    return compute_features


def _split_into_chunks(rows: np.ndarray) -> list[np.ndarray]:
    return np.array_split(rows, math.ceil(len(rows) / CHUNK_POINT_COUNT))


def _compute_maxima(compute_features: FeatureFunction, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each feature channel's max over `points`, and its argmax index."""
    chunk_maxima = []
    chunk_argmax_indices = []
    for indices in _split_into_chunks(np.arange(len(points))):
        features = compute_features(points[indices]).numpy()
        chunk_maxima.append(features.max(0))
        chunk_argmax_indices.append(indices[features.argmax(0)])
    best_chunks = np.argmax(chunk_maxima, 0, keepdims=True)
    return np.max(chunk_maxima, 0), np.take_along_axis(np.array(chunk_argmax_indices), best_chunks, 0)[0]


def _create_candidate_grid(points: np.ndarray) -> np.ndarray:
    """Return the grid [GRID_SIZE ** 3, K]. A candidate takes the channels after z from its nearest point."""
    steps = np.linspace(-1, 1, GRID_SIZE, dtype=np.float32)
    grid = np.stack(np.meshgrid(steps, steps, steps), -1).reshape(-1, 3)
    if points.shape[1] == 3:
        return grid
    from scipy.spatial import KDTree

    _, nearest_indices = KDTree(points[:, :3]).query(grid)
    return np.hstack([grid, points[nearest_indices, 3:]])
