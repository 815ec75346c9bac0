"""`pointnet explain`: the points that decide a model's output."""

from typing import Any

import numpy as np

from pointnet_tf.commands.load_model import ModelSource, list_model_files, load_model
from pointnet_tf.config.base import expand_path
from pointnet_tf.config.commands import ExplainSettings
from pointnet_tf.errors import UserError
from pointnet_tf.io.cloud import Cloud
from pointnet_tf.io.output_paths import OutputPathValidator
from pointnet_tf.networks.critical_points import Explanation, explain_points, explain_sample, has_set_abstraction
from pointnet_tf.networks.end_points import card_of
from pointnet_tf.networks.explanation_files import ExplanationDirectory
from pointnet_tf.networks.runtime import configure_devices
from pointnet_tf.prediction.inputs import InputReader, is_path
from pointnet_tf.preprocessing.base import Arrays
from pointnet_tf.preprocessing.geometry import compute_bounding_sphere, compute_shuffled_order, convert_up_axis
from pointnet_tf.preprocessing.objects import MAX_SAMPLE_SIZE, ObjectPreprocessor
from pointnet_tf.preprocessing.units import get_unit_factors
from pointnet_tf.tasks.registry import create_preprocessor


def explain(model: ModelSource, cloud: Any, **options: Any) -> Explanation:
    """Find the critical points and the upper-bound shape of the points that `predict` passes to the network.

    Args:
        model: A PointNet or PointNet++ for objects, or the path of its `.keras` file, run directory or TF1 checkpoint.
        cloud: A file or an array [N, K].
        **options: The flags of `pointnet explain`. With `output`, that directory gets critical.ply and
            upper_bound.ply, both in the coordinates of `cloud`, and explanation.png.
    """
    settings = ExplainSettings(**options)
    directory = None
    if settings.output:
        input_paths = [*list_model_files(model), *([expand_path(cloud)] if is_path(cloud) else [])]
        validator = OutputPathValidator(input_paths, settings.overwrite)
        directory = ExplanationDirectory(expand_path(settings.output), validator)
        directory.check_replaceable()

    configure_devices(settings.gpu)
    keras_model = load_model(model)
    card = card_of(keras_model)
    preprocessor = create_preprocessor(card, settings)
    is_pointnet2 = has_set_abstraction(keras_model)
    if (card.requires_fixed_point_count and not is_pointnet2) or not isinstance(preprocessor, ObjectPreprocessor):
        raise UserError(
            f"explain needs a PointNet or PointNet++ for whole objects; this is {keras_model.name}, for {card.task}"
        )

    input_cloud = InputReader(preprocessor).read_single_cloud(cloud)
    arrays = preprocessor.prepare(input_cloud)
    if is_pointnet2:
        rows, sample_indices = np.unique(_select_sample_rows(preprocessor, arrays), return_inverse=True)
        explanation = explain_sample(keras_model, arrays["points"][rows], sample_indices)
        bound_text = "PointNet++ has no upper-bound shape, since any added point can change its groups"
    else:
        rows = _select_network_rows(preprocessor, arrays)
        explanation = explain_points(keras_model, arrays["points"][rows])
        bound_text = f"{len(explanation.upper_bound) - len(rows)} more could be added without changing the output"
    critical_count = len(explanation.critical_indexes)
    print(f"{critical_count} of the {len(rows)} points that the network receives are critical; {bound_text}")
    if directory:
        row_cloud, _, is_outlier = preprocessor.select_points(input_cloud)
        inliers = row_cloud if is_outlier is None else row_cloud.select(~is_outlier)
        critical_cloud = row_cloud.select(rows[explanation.critical_indexes])
        upper_bound_cloud = _restore_coordinates(preprocessor, inliers, explanation.upper_bound)
        directory.write(explanation, critical_cloud, upper_bound_cloud, card.up_axis)
        print("Wrote", ", ".join(map(str, directory.result_paths)))
    return explanation


def _select_network_rows(preprocessor: ObjectPreprocessor, arrays: Arrays) -> np.ndarray:
    """Return the prepared rows that go through the network, in ascending order: no outlier, and a limited number."""
    segment = preprocessor.list_segments(arrays)[0]
    if not preprocessor.has_point_labels:
        return np.sort(preprocessor.sample_validation_example(arrays, 0, segment.point_count)[1])
    return np.sort(np.random.default_rng(0).permutation(segment.rows)[:MAX_SAMPLE_SIZE])


def _select_sample_rows(preprocessor: ObjectPreprocessor, arrays: Arrays) -> np.ndarray:
    """Return the prepared rows [num_point] of the first sample that a network with a fixed point count receives."""
    if preprocessor.has_point_labels:
        rows = preprocessor.list_segments(arrays)[0].rows
        rows = rows[compute_shuffled_order(arrays["points"][rows])]
    else:
        _, rows = preprocessor.sample_validation_example(arrays, 0, len(arrays["points"]))
    return np.resize(rows, preprocessor.card.num_point)


def _restore_coordinates(preprocessor: ObjectPreprocessor, inliers: Cloud, points: np.ndarray) -> Cloud:
    """Return `points` [n, K] in the file's coordinates, by inverting the normalization that `inliers` defined."""
    card = preprocessor.card
    factors = get_unit_factors(inliers, card, preprocessor.settings.units)
    center, radius = compute_bounding_sphere(inliers.xyz * factors)
    xyz = convert_up_axis(points[:, :3].astype(np.float64), card.up_axis, preprocessor.get_file_up_axis(inliers))
    return Cloud(inliers.source, (xyz * radius + center) / factors)
