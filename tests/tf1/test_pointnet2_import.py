"""PointNet++ checkpoints: forks, and the geometry that a checkpoint does not store."""

import keras
import numpy as np
import pytest

import pointnet_tf
from pointnet_tf import card_of, load_model
from tests.tensorflow_helpers import create_golden_tensors, create_tensors_like, write_tf1_checkpoint


def write_fork(directory, network, shapes=()):
    """Write the golden checkpoint of `network`, with the tensors in `shapes` replaced by ones of those shapes."""
    tensors = create_golden_tensors(network) | {key: np.ones(shape, "float32") for key, shape in dict(shapes).items()}
    return write_tf1_checkpoint(directory / "model.ckpt", tensors)


def test_geometry_is_reported_as_assumed_unless_passed(run_cli, tmp_path):
    prefix = write_fork(tmp_path, "pointnet2_cls_ssg")
    report = run_cli("convert", prefix, tmp_path / "assumed.keras")
    assert "counts 512,128 (--center_counts); radii 0.2,0.4 (--radii); group sizes 32,64 (--group_sizes)" in report

    report = run_cli("convert", prefix, tmp_path / "stated.keras", "--radii", "0.3,0.7", "--group_sizes", "8,24")
    assert "--center_counts" in report
    assert "--radii" not in report
    layer = load_model(tmp_path / "stated.keras").get_layer("layer2")
    assert (layer.center_count, layer.radius, layer.group_size) == (128, 0.7, 24)


@pytest.mark.parametrize(("options", "expected_radius"), [({}, 0.1), ({"radii": (2, 4, 8, 16)}, 2)])
def test_another_block_size_rescales_neither_coordinates_nor_radii(tmp_path, options, expected_radius):
    prefix = write_fork(tmp_path, "pointnet2_sem_seg")
    model = pointnet_tf.convert(prefix, tmp_path / "model.keras", block_size=30, **options)
    points = np.random.default_rng(0).uniform(0, 30, (1, 5, 3)).astype("float32")
    np.testing.assert_array_equal(keras.Model(model.input, model.get_layer("layer1").input)(points), points)
    assert model.get_layer("layer1").radius == expected_radius


@pytest.mark.parametrize(
    ("skip_width", "expected_options"), [(3, {}), (6, {"last_skip": "all"}), (0, {"last_skip": "none"})]
)
def test_scene_fork_with_colors_and_other_classes(tmp_path, skip_width, expected_options):
    shapes = {
        "layer1/conv0/weights": (1, 1, 6, 32),
        "fa_layer4/conv_0/weights": (1, 1, 128 + skip_width, 128),
        "fc2/weights": (1, 128, 13),
        "fc2/biases": (13,),
    }
    prefix = write_fork(tmp_path, "pointnet2_sem_seg", shapes)
    card = card_of(pointnet_tf.convert(prefix, tmp_path / "model.keras", channels="x,y,z,red,green,blue"))
    assert (card.num_classes, card.options) == (13, expected_options)


def test_part_fork_without_normals_and_with_other_categories(tmp_path):
    shapes = {f"layer1/conv{scale}_0/weights": (1, 1, 3, width) for scale, width in enumerate((32, 64, 64))}
    shapes["fp_layer3/conv_0/weights"] = (1, 1, 128 + 4 + 3, 128)
    card = card_of(load_model(write_fork(tmp_path, "pointnet2_part_seg_msg_one_hot", shapes)))
    assert (card.channels, len(card.categories)) == (("x", "y", "z"), 4)


def test_third_party_aerial_fork(reference_data_directory, tmp_path):
    tensors = create_tensors_like(reference_data_directory / "legacy" / "indexes" / "pointnet2_sem_seg_aerial_5ch")
    prefix = write_tf1_checkpoint(tmp_path / "model.ckpt", tensors)
    card = card_of(pointnet_tf.convert(prefix, tmp_path / "model.keras", channels="x,y,z,intensity,return_number"))
    assert (card.network, card.num_classes, card.options) == ("pointnet2_sem_seg", 6, {"last_skip": "all"})


def test_defective_multi_scale_classifier_is_rejected_with_the_reason(run_cli_expecting_error, tmp_path):
    first_shapes = [(1, 1, 16, 32), (1, 1, 32, 64), (1, 1, 128, 64)]
    shapes = {f"layer1/conv{scale}_0/weights": shape for scale, shape in enumerate(first_shapes)}
    prefix = write_fork(tmp_path, "pointnet2_cls_msg", shapes)
    message = run_cli_expecting_error("convert", prefix, tmp_path / "model.keras")
    assert "[1, 1, 16, 32], because layer1 transposes to channels-first" in message


def test_unknown_pointnet2_architecture_is_rejected(run_cli_expecting_error, tmp_path):
    tensors = {key: value for key, value in create_golden_tensors("pointnet2_cls_ssg").items() if "fc3" not in key}
    prefix = write_tf1_checkpoint(tmp_path / "model.ckpt", tensors)
    assert "not the scopes of any of its five" in run_cli_expecting_error("convert", prefix, tmp_path / "model.keras")
