"""`serve_raw`: `ObjectPreprocessor` and the network in one graph.

A server cannot call NumPy, so this module and its two `graph_` siblings restate the preprocessor in TensorFlow
operations. The tests compare them with `predict`.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import tensorflow as tf

from pointnet_tf.card import ModelCard
from pointnet_tf.exports.graph_channels import scale_channels
from pointnet_tf.exports.graph_outliers import find_object_outliers
from pointnet_tf.exports.serving import Outputs, mask_outputs
from pointnet_tf.io.cloud import MAX_COORDINATE
from pointnet_tf.preprocessing.geometry import GOLDEN_RATIO_FRACTION, SORT_DIRECTION, convert_up_axis
from pointnet_tf.preprocessing.objects import MAX_OUTLIER_RADIUS, MAX_SAMPLE_SIZE, MIN_RELATIVE_RADIUS
from pointnet_tf.tasks.decoding import create_label_table
from pointnet_tf.tasks.registry import TASKS

MAX_ROUNDING_STEP = 0.02  # The largest accepted spacing of float32 coordinates, as a fraction of the object's radius.

type Network = Callable[[tf.Tensor], Outputs]  # From float32 [B, n, K], with the cloud's category bound.


def serve_raw(
    card: ModelCard, serve: Callable[..., Outputs], is_float32: tf.Tensor, points: tf.Tensor, *category: tf.Tensor
) -> Outputs:
    """Preprocess each cloud, and return the outputs of `serve` for it.

    Args:
        is_float32: A Boolean scalar: whether the caller passed float32, which may have rounded the shape away.
        points: float64 [B, N, K].
        *category: int32 [B], if the network takes it.
    """
    if not TASKS[card.task].has_point_labels:
        return _classify_clouds(card, serve, points, is_float32)

    def segment_cloud(inputs: Sequence[tf.Tensor]) -> Outputs:
        cloud, *cloud_category = inputs

        def run_network(batch: tf.Tensor) -> Outputs:
            return serve(batch, *(tf.fill(tf.shape(batch)[:1], value) for value in cloud_category))

        return _segment_cloud(card, run_network, cloud, is_float32)

    # One cloud at a time, because each keeps another number of points.
    return tf.map_fn(segment_cloud, (points, *category), fn_output_signature=_get_output_dtypes(card))


def _get_output_dtypes(card: ModelCard) -> dict[str, tf.DType]:
    label_dtype = tf.as_dtype(create_label_table(card).dtype)
    return {"logits": tf.float32, "probabilities": tf.float32, "labels": label_dtype}


def _select_valid_points(cloud: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the points [n, K] of `cloud` [N, K] that have a value in every channel, and bool [N] for them."""
    is_valid = tf.reduce_all(tf.abs(cloud) < MAX_COORDINATE, 1)
    with tf.control_dependencies([tf.Assert(tf.reduce_any(is_valid), ["a cloud has no valid point"])]):
        return tf.boolean_mask(cloud, is_valid), is_valid


def _classify_clouds(card: ModelCard, network: Network, clouds: tf.Tensor, is_float32: tf.Tensor) -> Outputs:
    max_size = tf.minimum(tf.shape(clouds)[1], card.sample_size or MAX_SAMPLE_SIZE)
    padded_size = card.num_point if card.requires_fixed_point_count else max_size

    def prepare_cloud(cloud: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        values, _ = _select_valid_points(cloud)
        inliers = tf.boolean_mask(values, ~find_object_outliers(values[:, :3]))
        sample = _sample_for_classifier(card, _normalize_points(card, inliers, inliers, is_float32))
        size = tf.shape(sample)[0]
        return tf.pad(sample, [[0, padded_size - size], [0, 0]]), size

    def classify_sample(inputs: Sequence[tf.Tensor]) -> Outputs:
        padded_sample, size = inputs
        return _run_single_cloud(network, padded_sample[:size])

    samples, sizes = tf.map_fn(prepare_cloud, clouds, fn_output_signature=(tf.float32, tf.int32))
    return tf.cond(
        tf.reduce_all(sizes == padded_size),
        lambda: network(samples),
        lambda: tf.map_fn(classify_sample, (samples, sizes), fn_output_signature=_get_output_dtypes(card)),
    )


def _segment_cloud(card: ModelCard, network: Network, cloud: tf.Tensor, is_float32: tf.Tensor) -> Outputs:
    values, is_valid = _select_valid_points(cloud)
    is_outlier = find_object_outliers(values[:, :3])
    points = _normalize_points(card, values, tf.boolean_mask(values, ~is_outlier), is_float32)
    label_points = partial(_label_samples, card.num_point) if card.requires_fixed_point_count else _run_single_cloud
    outputs = _expand_rows(label_points(network, tf.boolean_mask(points, ~is_outlier)), ~is_outlier)

    def label_outliers() -> Outputs:
        """They get a pass of their own, so that they affect no other point."""
        indices = tf.where(is_outlier)
        return {
            name: tf.tensor_scatter_nd_update(outputs[name], indices, tf.gather_nd(tensor, indices))
            for name, tensor in label_points(network, points).items()
        }

    all_outputs = tf.cond(tf.reduce_any(is_outlier), label_outliers, lambda: outputs)
    return mask_outputs(_expand_rows(all_outputs, is_valid), is_valid, 0.0, card)


def _normalize_points(card: ModelCard, values: tf.Tensor, inliers: tf.Tensor, is_float32: tf.Tensor) -> tf.Tensor:
    """Return the network's input, float32 [n, K], for float64 `values` [n, K]. `inliers` [m, K] define the sphere."""
    center = tf.reduce_mean(inliers[:, :3], 0)
    radius = tf.reduce_max(tf.norm(inliers[:, :3] - center, axis=1))
    magnitude = tf.reduce_max(tf.abs(center))
    has_shape = radius > MIN_RELATIVE_RADIUS * magnitude
    is_rounded = is_float32 & (float(np.finfo(np.float32).eps) * magnitude > MAX_ROUNDING_STEP * radius)
    rounding_message = "a cloud is too far from the origin for float32; call serve_raw_float64, or subtract an offset"
    checks = [
        tf.Assert(has_shape, ["a cloud has no shape: its points are all at one position"]),
        tf.Assert(~(is_rounded & has_shape), [rounding_message]),
    ]
    with tf.control_dependencies(checks):
        xyz = (values[:, :3] - center) / radius
    xyz /= tf.maximum(tf.norm(xyz, axis=1, keepdims=True) / MAX_OUTLIER_RADIUS, 1)

    points = tf.concat([xyz, values[:, 3:]], 1)
    if card.files_up_axis not in (None, card.up_axis):
        points = tf.matmul(points, _create_reorientation_matrix(card))
    return tf.cast(scale_channels(points, card), tf.float32)


def _create_reorientation_matrix(card: ModelCard) -> np.ndarray:
    """Return the matrix [K, K] that converts positions and normals from the files' up axis to the network's."""
    matrix = np.eye(len(card.channels))
    rotation = convert_up_axis(np.eye(3), card.files_up_axis or card.up_axis, card.up_axis)
    for start in card.vector_starts:
        matrix[start : start + 3, start : start + 3] = rotation
    return matrix


def _compute_stratified_order(points: tf.Tensor) -> tf.Tensor:
    """See `geometry.compute_stratified_order`."""
    positions = tf.linalg.matvec(tf.cast(points[:, :3], tf.float64), SORT_DIRECTION)
    keys = tf.cast(tf.range(tf.shape(points)[0]), tf.float64) * GOLDEN_RATIO_FRACTION % 1
    return tf.gather(tf.argsort(positions, stable=True), tf.argsort(keys, stable=True))


def _sample_for_classifier(card: ModelCard, points: tf.Tensor) -> tf.Tensor:
    point_count = tf.shape(points)[0]

    def sample_points(sample_size: int) -> tf.Tensor:
        return tf.gather(points, tf.gather(_compute_stratified_order(points), tf.range(sample_size) % point_count))

    if card.requires_fixed_point_count:
        return sample_points(card.num_point)
    sample_size = card.sample_size or MAX_SAMPLE_SIZE
    return tf.cond(point_count > sample_size, partial(sample_points, sample_size), lambda: points)


def _run_single_cloud(network: Network, points: tf.Tensor) -> Outputs:
    return {name: tensor[0] for name, tensor in network(points[None]).items()}


def _label_samples(sample_size: int, network: Network, points: tf.Tensor) -> Outputs:
    """Run samples of `sample_size` points that together cover `points` [n, K], and return each point's outputs."""
    point_count = tf.shape(points)[0]
    order = _compute_stratified_order(points)
    sample_count = (point_count + sample_size - 1) // sample_size
    indices = tf.gather(order, tf.range(sample_count * sample_size) % point_count)
    outputs = network(tf.gather(points, tf.reshape(indices, [sample_count, sample_size])))
    ranks = tf.math.invert_permutation(order)
    output_indices = tf.stack([ranks // sample_size, ranks % sample_size], 1)
    return {name: tf.gather_nd(tensor, output_indices) for name, tensor in outputs.items()}


def _expand_rows(outputs: Outputs, is_selected: tf.Tensor) -> Outputs:
    """Invert `boolean_mask` with `is_selected` [n]. The rows that were not selected get arbitrary values."""
    indices = tf.maximum(tf.cumsum(tf.cast(is_selected, tf.int32)) - 1, 0)
    return {name: tf.gather(tensor, indices) for name, tensor in outputs.items()}
