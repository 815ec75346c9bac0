"""`serve_raw` against `predict`."""

import numpy as np
import pytest
import tensorflow as tf

import pointnet_tf
from pointnet_tf import UserError
from pointnet_tf.exports import graph_outliers
from pointnet_tf.networks.end_points import set_card
from pointnet_tf.preprocessing.outliers import find_object_outliers
from tests.exports.small_models import create_classifier, create_part_segmenter
from tests.tensorflow_helpers import assign_golden_weights

MAP_ORIGIN = np.array([6e5, 5e6, 300])
COLOR_CHANNELS = ("x", "y", "z", "red", "green", "blue")


def create_box(point_count, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, (point_count, 3)) * [1, 0.3, 0.6]


def create_corrupted_clouds(point_count):
    """Return [4, N, 3]: a clean cloud, and ones with invalid points, with stray points and with both."""
    clouds = np.stack([create_box(point_count, seed) for seed in range(4)])
    clouds[[1, 3], :4, [0, 2]] = [np.nan, np.inf, -np.inf, -3.4e38]
    clouds[2:, 10] = [6, 0, 0]
    clouds[2:, 11] = [0, -3000, 5]
    return clouds


@pytest.fixture(scope="module")
def load_signatures(tmp_path_factory):
    def export_and_load(model):
        directory = tmp_path_factory.mktemp("export") / "served"
        pointnet_tf.export(model, directory)
        return tf.saved_model.load(directory).signatures

    return export_and_load


@pytest.fixture(scope="module")
def classifier():
    return create_classifier(sample_size=200)


@pytest.fixture(scope="module")
def classifier_signatures(load_signatures, classifier):
    return load_signatures(classifier)


def assert_classifies_as_predict(signature, model, clouds):
    outputs = signature(points=tf.constant(clouds))
    expected = np.array([prediction.probabilities for prediction in pointnet_tf.predict(model, clouds)])
    np.testing.assert_allclose(outputs["probabilities"], expected, atol=1e-5)
    np.testing.assert_array_equal(outputs["labels"], expected.argmax(1))


@pytest.mark.parametrize("point_count", [150, 1500], ids=["whole", "sampled"])
def test_classifier_on_invalid_and_stray_points(classifier, classifier_signatures, point_count):
    clouds = create_corrupted_clouds(point_count)
    assert_classifies_as_predict(classifier_signatures["serve_raw"], classifier, clouds.astype("float32"))
    assert_classifies_as_predict(classifier_signatures["serve_raw_float64"], classifier, clouds + MAP_ORIGIN)


def test_classifier_on_three_points(classifier, classifier_signatures):
    assert_classifies_as_predict(classifier_signatures["serve_raw_float64"], classifier, create_box(3)[None])


def test_float32_map_coordinates_are_rejected(classifier_signatures):
    with pytest.raises(tf.errors.InvalidArgumentError, match="call serve_raw_float64"):
        classifier_signatures["serve_raw"](points=tf.constant(create_box(100)[None] + MAP_ORIGIN, tf.float32))


@pytest.mark.parametrize(
    ("cloud", "message"),
    [(np.full((30, 3), 0.1), "no shape"), (np.ones((1, 3)), "no shape"), (np.full((30, 3), np.nan), "no valid point")],
)
def test_degenerate_cloud_is_rejected_as_by_predict(classifier, classifier_signatures, cloud, message):
    with pytest.raises(UserError, match=message):
        pointnet_tf.predict(classifier, cloud)
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        classifier_signatures["serve_raw"](points=tf.constant(cloud[None], tf.float32))


def test_classifier_with_a_fixed_point_count(load_signatures):
    model = create_classifier(num_point=200, requires_fixed_point_count=True)
    signature = load_signatures(model)["serve_raw_float64"]
    for point_count in (70, 500):
        assert_classifies_as_predict(signature, model, create_corrupted_clouds(point_count))


def test_segmenter_on_invalid_and_stray_points(load_signatures):
    model = create_part_segmenter(label_values=(10, 20, 30, 40, 50))
    clouds = create_corrupted_clouds(300) + MAP_ORIGIN
    categories = [0, 1, 0, 0]
    outputs = load_signatures(model)["serve_raw_float64"](points=tf.constant(clouds), category=tf.constant(categories))
    assert (outputs["labels"][1, :4].numpy() == -1).all()
    for index, category in enumerate(categories):
        expected = pointnet_tf.predict(model, clouds[index], category=category)
        np.testing.assert_array_equal(outputs["labels"][index], expected.labels)
        np.testing.assert_allclose(np.max(outputs["probabilities"][index], 1), expected.confidence, atol=1e-5)


def test_segmenter_with_a_fixed_point_count_labels_each_point_in_input_order(load_signatures):
    model = create_part_segmenter(num_point=200, requires_fixed_point_count=True)
    signature = load_signatures(model)["serve_raw_float64"]
    # The samples of the two differ for a larger cloud, so there only the labels are compared.
    for point_count, min_agreement in ((150, 1), (700, 0.9)):
        cloud = create_corrupted_clouds(point_count)[3]
        labels = signature(points=tf.constant(cloud[None]), category=tf.constant([1]))["labels"][0].numpy()
        expected = pointnet_tf.predict(model, cloud, category="lamp").labels
        assert np.bincount(expected + 1).max() < 0.85 * point_count
        assert (labels == expected).mean() >= min_agreement


@pytest.mark.parametrize("color_range", [255, 65535, None])
def test_colors_are_scaled_as_by_predict(load_signatures, color_range):
    model = create_classifier(channels=COLOR_CHANNELS, columns=COLOR_CHANNELS, color_range=color_range)
    signature = load_signatures(model)["serve_raw_float64"]
    colors = np.random.default_rng(0).uniform(0, 1, (300, 3))
    for scaled_colors in (colors, (255 * colors).round(), (65535 * colors).round(), 255 * colors, 0 * colors):
        cloud = np.hstack([create_box(300), scaled_colors])
        cloud[0, 3] = 1.001 * scaled_colors.max()
        cloud[1, 4] = np.nan
        try:
            pointnet_tf.preprocess(model, cloud)
        except UserError:
            with pytest.raises(tf.errors.InvalidArgumentError, match="the color values"):
                signature(points=tf.constant(cloud[None]))
        else:
            assert_classifies_as_predict(signature, model, cloud[None])


def test_channel_ranges_and_the_up_axis_of_the_card_apply(load_signatures):
    channels = ("x", "y", "z", "nx", "ny", "nz", "intensity")
    model = create_classifier(channels=channels, channel_ranges={"intensity": (100, 900)}, files_up_axis="z")
    signature = load_signatures(model)["serve_raw_float64"]
    rng = np.random.default_rng(0)
    normals = rng.normal(size=(300, 3))
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    cloud = np.column_stack([create_box(300), normals, rng.uniform(100, 900, 300)])
    cloud[0, 6] = 60_000
    assert_classifies_as_predict(signature, model, cloud[None])
    cloud[:, 6] *= 70
    with pytest.raises(tf.errors.InvalidArgumentError, match="the intensity values"):
        signature(points=tf.constant(cloud[None]))


def test_graph_finds_the_same_outliers_as_numpy():
    find_in_graph = tf.function(
        graph_outliers.find_object_outliers, [tf.TensorSpec([None, 3], tf.float64)], autograph=False
    )
    outlier_counts = []
    for seed in range(60):
        rng = np.random.default_rng(seed)
        point_count = rng.choice([10, 40, 300, 3000, 40_000])
        extra_count = rng.integers(1, point_count // 22 + 2)
        extra_points = [
            rng.normal(0, 4, (extra_count, 3)),  # Scattered.
            rng.normal(3, 0.05, (extra_count, 3)),  # A detached part.
            np.linspace(0.5, 3, extra_count)[:, None] * [1, 0, 0] + rng.normal(0, 0.01, (extra_count, 3)),  # A rod.
        ][seed % 3]
        xyz = np.vstack([create_box(point_count, seed), extra_points])
        expected = find_object_outliers(xyz)
        expected = np.zeros(len(xyz), bool) if expected is None else expected
        np.testing.assert_array_equal(find_in_graph(xyz), expected, f"seed {seed}")
        outlier_counts.append(expected.sum())
    assert 10 < np.count_nonzero(outlier_counts) < 50


@pytest.mark.slow
def test_cacnn_agrees_with_predict_when_one_sample_is_the_whole_cloud(load_signatures):
    model = assign_golden_weights(pointnet_tf.create_model("cacnn_lite"))
    set_card(model, pointnet_tf.card_of(model).replace(num_point=256))  # Every point is a region center.
    cloud = np.vstack([create_box(256), [np.nan, 0, 0]])
    outputs = load_signatures(model)["serve_raw_float64"](points=tf.constant(cloud[None]))
    expected = pointnet_tf.predict(model, cloud)
    np.testing.assert_array_equal(outputs["labels"][0], expected.labels)
    np.testing.assert_allclose(np.max(outputs["probabilities"][0], 1), expected.confidence, atol=1e-4)
