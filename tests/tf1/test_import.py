"""TF1 checkpoints of every layout, written here with the golden weights."""

import re

import numpy as np
import pytest

import pointnet_tf
import tf_util
from pointnet_tf import UserError, card_of, load_model
from pointnet_tf.benchmark_metadata import MODELNET40
from pointnet_tf.networks.pointnet2 import LEVELS
from tests.golden.weights import golden_weight
from tests.helpers import read_history, write_hdf5_dataset
from tests.tensorflow_helpers import POINTNETS, create_golden_tensors, create_tensors_like, write_tf1_checkpoint

BASIC_TENSORS = create_golden_tensors("pointnet_cls_basic")


def assert_golden_weights(model):
    for name, weight in tf_util.scoped_weights(model).items():
        np.testing.assert_array_equal(weight, golden_weight(name, tuple(weight.shape)), name)


def rename_keys(tensors, *substitutions):
    for pattern, replacement in substitutions:
        tensors = {re.sub(pattern, replacement, key): value for key, value in tensors.items()}
    return tensors


@pytest.mark.parametrize("network", [*POINTNETS, *LEVELS])
def test_every_network_is_recognized(run_cli, tmp_path, network):
    prefix = write_tf1_checkpoint(
        tmp_path / "model.ckpt", create_golden_tensors(network) | {"Variable": 7, "beta1_power": 0.5}
    )
    report = run_cli("convert", prefix, tmp_path / "out.keras")
    assert re.match(
        rf"Found {network} with \d+ classes .*\nLoaded .*\nSkipped 2 tensors.*\nAssumed: class names", report
    )
    model = load_model(tmp_path / "out.keras")
    assert_golden_weights(model)
    assert card_of(model) == card_of(pointnet_tf.create_model(network))
    assert card_of(model).sample_size is None


@pytest.mark.parametrize(
    "substitutions",
    [
        [("Squeeze_1", "moments_1/variance"), ("Squeeze", "moments_1/mean")],
        [("bn/.*Squeeze_1.*", "bn/moving_variance"), ("bn/.*Squeeze.*", "bn/moving_mean")],
        [("bn/(.*/moments)", r"bn/tower_0/net/\1"), ("^", "net/encoder/")],
    ],
    ids=["tf1.0", "moving_mean", "outer_scope"],
)
def test_key_conventions_of_other_tensorflow_versions(tmp_path, substitutions):
    assert_golden_weights(load_model(write_tf1_checkpoint(tmp_path / "m", rename_keys(BASIC_TENSORS, *substitutions))))


def test_every_way_to_name_a_checkpoint(tmp_path):
    directory = write_tf1_checkpoint(tmp_path / "v2" / "epoch_10.ckpt", BASIC_TENSORS).parent
    (directory / "epoch_10.ckpt.meta").write_bytes(b"graph")
    assert_golden_weights(load_model(directory))
    write_tf1_checkpoint(directory / "epoch_5.ckpt", {"other": 1.0})
    with pytest.raises(UserError, match="several checkpoints"):
        load_model(directory)
    (directory / "checkpoint").write_text('model_checkpoint_path: "/somewhere/else/epoch_10.ckpt"\n')
    for path in (directory, *directory.glob("epoch_10*")):
        assert_golden_weights(load_model(path))

    single_file = write_tf1_checkpoint(tmp_path / "v1" / "model.ckpt", BASIC_TENSORS, version=1)
    for shard in range(2):
        write_tf1_checkpoint(
            tmp_path / "shards" / f"m-0000{shard}-of-00002", dict(list(BASIC_TENSORS.items())[shard::2]), version=1
        )
    for path in (single_file, single_file.parent, tmp_path / "shards", tmp_path / "shards" / "m"):
        assert_golden_weights(load_model(path))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"fc2/biases": None}, "is missing fc2/biases"),
        ({"extra/weights": np.ones((2, 2), "float32")}, "does not use: extra/weights"),
        ({"fc1/weights": np.ones((1024, 500), "float32")}, r"fc1/weights of shape \[1024, 500\]"),
        ({"fc3/biases": np.full(40, np.nan, "float32")}, "NaN"),
        ({"layer1/conv0/weights": np.ones((1, 1, 3, 64), "float32")}, "is missing layer1/conv0/biases"),
    ],
)
def test_mismatched_tensors_are_rejected(run_cli_expecting_error, tmp_path, change, message):
    prefix = write_tf1_checkpoint(
        tmp_path / "m", {key: value for key, value in (BASIC_TENSORS | change).items() if value is not None}
    )
    assert re.search(message, run_cli_expecting_error("convert", prefix, tmp_path / "out.keras"))
    assert not (tmp_path / "out.keras").exists()


def test_corrupt_files_are_rejected(run_cli_expecting_error, tmp_path):
    prefix = write_tf1_checkpoint(tmp_path / "m", BASIC_TENSORS)
    data = tmp_path / "m.data-00000-of-00001"
    data.write_bytes(data.read_bytes()[:-1000])
    assert "truncated" in run_cli_expecting_error("convert", prefix, tmp_path / "out.keras")
    data.unlink()
    assert f"{data} is missing" in run_cli_expecting_error("convert", prefix, tmp_path / "out.keras")
    (tmp_path / "out.keras").write_text("mine")
    assert "already exists" in run_cli_expecting_error("convert", prefix, tmp_path / "out.keras")
    assert "not a .keras file" in run_cli_expecting_error("export", tmp_path / "out.keras", tmp_path / "served")


def test_overwrite_replaces_neither_an_input_nor_another_file(run_cli_expecting_error, tmp_path):
    prefix = write_tf1_checkpoint(tmp_path / "m", BASIC_TENSORS)
    (tmp_path / "link.keras").hardlink_to(tmp_path / "m.index")
    (tmp_path / "own.keras").write_text("mine")
    contents = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert "is an input" in run_cli_expecting_error("convert", prefix, tmp_path / "link.keras", "--overwrite")
    assert "not replaced" in run_cli_expecting_error("convert", prefix, tmp_path / "own.keras", "--overwrite")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == contents


def test_nine_other_channels_do_not_inherit_the_unit_or_color_depth(tmp_path):
    prefix = write_tf1_checkpoint(tmp_path / "m", create_golden_tensors("pointnet_sem_seg"))
    card = card_of(pointnet_tf.convert(prefix, tmp_path / "out.keras", channels="x,y,z,r,g,b,nx,ny,nz"))
    assert card.meters_per_unit is None
    assert card.color_range is None


def test_error_suggests_a_working_rename_map(run_cli, run_cli_expecting_error, tmp_path):
    renames = ("transform_net", "stn_"), ("transform_XYZ", "out"), (r"\bconv", "mlp/c"), (r"\bfc", "head/dense")
    prefix = write_tf1_checkpoint(tmp_path / "m", rename_keys(create_golden_tensors("pointnet_cls"), *renames))
    suggestion = re.search(r"--rename (\S+)", run_cli_expecting_error("convert", prefix, tmp_path / "out.keras"))[1]
    run_cli("convert", prefix, tmp_path / "out.keras", "--rename", suggestion)
    assert_golden_weights(load_model(tmp_path / "out.keras"))


def test_scene_checkpoint_with_other_channels(run_cli, run_cli_expecting_error, tmp_path):
    tensors = create_golden_tensors("pointnet_sem_seg") | {"conv1/weights": np.ones((1, 6, 1, 64), "float32")}
    convert = ("convert", write_tf1_checkpoint(tmp_path / "m", tensors), tmp_path / "out.keras")
    assert "--channels" in run_cli_expecting_error(*convert)
    assert "gives 3 names" in run_cli_expecting_error(*convert, "--channels", "x,y,z")
    run_cli(*convert, "--channels", "X,Y,Z,R,G,B")
    card = card_of(load_model(tmp_path / "out.keras"))
    assert card.class_names[:2] == ("0", "1")
    assert card.meters_per_unit is None
    assert card.color_range is None
    run_cli(*convert, "--channels", "x,y,z,red,green,blue", "--class_names", "vkitti", "--block_size", 3, "--overwrite")
    card = card_of(load_model(tmp_path / "out.keras"))
    assert (card.class_names[0], card.channels[3], card.block_size) == ("terrain", "red", 3)


@pytest.mark.parametrize("slots", [{"Momentum": 0.5}, {"Adam": 0.5, "Adam_1": 4.0}], ids=["momentum", "adam"])
def test_training_continues_with_the_optimizer_state_and_step(run_cli, tmp_path, slots):
    state = {
        f"{key}/{slot}": np.full_like(value, fill)
        for key, value in BASIC_TENSORS.items()
        for slot, fill in slots.items()
    }
    write_tf1_checkpoint(tmp_path / "log" / "model.ckpt", BASIC_TENSORS | state | {"Variable": 4})
    (tmp_path / "log" / "log_train.txt").write_text("the reference's log\n")
    data = write_hdf5_dataset(tmp_path / "data", MODELNET40, cloud_counts=(8, 4))
    flags = ("--num_point", 32, "--batch_size", 8, "--max_epoch", 5, "--decay_step", 32, "--decay_rate", 0.5)
    run_cli("train", "--data", data, "--log_dir", tmp_path / "log", "--resume", *flags)
    assert [(row["epoch"], row["step"]) for row in read_history(tmp_path / "log")] == [(4, 5)]
    assert (tmp_path / "log" / "log_train.txt").read_text().startswith("the reference's log\n")
    # A bias before batch norm has no gradient, so it moves by the stored state alone, at the decayed rate.
    update = (
        BASIC_TENSORS["conv2/biases"] - tf_util.scoped_weights(load_model(tmp_path / "log"))["conv2/biases"].numpy()
    )
    update_per_learning_rate = (
        0.45 if "Momentum" in slots else 0.45 / np.sqrt(0.999 * 4) * np.sqrt(1 - 0.999**5) / (1 - 0.9**5)
    )
    np.testing.assert_allclose(update, 0.0005 * update_per_learning_rate, rtol=2e-3)


@pytest.mark.parametrize("network", ["pointnet_cls", "pointnet_cls_basic"])
def test_reference_evaluation_is_reproduced(run_cli, reference_data_directory, tmp_path, network):
    checkpoint_directory = reference_data_directory / "legacy" / "trained" / network
    data = reference_data_directory / "data" / "modelnet40_ply_hdf5_2048"
    run_cli(
        "evaluate",
        "--model_path",
        checkpoint_directory / "model.ckpt",
        "--num_point",
        256,
        "--data",
        data,
        "--dump_dir",
        tmp_path,
    )
    assert (tmp_path / "pred_label.txt").read_text() == (checkpoint_directory / "pred_label.txt").read_text()
    actual_lines = (tmp_path / "log_evaluate.txt").read_text().splitlines()[1:]
    expected_lines = (checkpoint_directory / "log_evaluate.txt").read_text().splitlines()[1:]
    # The loss's last digit depends on the processor's order of summation.
    assert float(actual_lines.pop(3).split()[-1]) == pytest.approx(float(expected_lines.pop(3).split()[-1]), abs=2e-6)
    assert actual_lines == expected_lines


@pytest.mark.parametrize(
    ("layout", "expected_message"),
    [
        ("cls_tf1.0", "Found pointnet_cls with 40 classes and 3 channels"),
        ("cls_tf1.4", "Found pointnet_cls with 40"),
        ("cls_tf2.15_compat_v1", "Found pointnet_cls with 40"),
        ("part_seg_tf1.15", "Found pointnet_part_seg with 50"),
        ("sem_seg_tf1.0", "Found pointnet_sem_seg with 13 classes and 9 channels"),
        ("sem_seg_vkitti_6ch_tf1.5", "with 6 channels, not the reference's 9"),
        ("cls_renamed_scopes_tf1.8", "t_net_2/t2conv1=transform_net2/tconv1"),
        ("pointnet2_cls_tf1.15", "Found pointnet2_cls_ssg with 40 classes and 3 channels"),
        ("pointnet2_part_seg", "Found pointnet2_part_seg with 50 classes and 6 channels"),
        ("pointnet2_sem_seg_scannet", "Found pointnet2_sem_seg with 21 classes and 3 channels"),
        ("pointnet2_sem_seg_aerial_5ch", "with 5 channels, not the reference's 3"),
        ("tiny_complete_nan_tf1.8", "NaN"),
    ],
)
def test_third_party_checkpoint_layouts(
    run_cli, run_cli_expecting_error, reference_data_directory, tmp_path, layout, expected_message
):
    directory = reference_data_directory / "legacy" / "indexes" / layout
    message = run_cli_expecting_error("convert", directory, tmp_path / "out.keras")
    if not expected_message.startswith("Found"):
        assert expected_message in message
        return
    assert "data-00000-of-00001 is missing" in message
    assert expected_message in run_cli(
        "convert", write_tf1_checkpoint(tmp_path / "m", create_tensors_like(directory)), tmp_path / "out.keras"
    )
