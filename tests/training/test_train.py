"""`pointnet train` on one device."""

import json
import random
import re

import keras
import numpy as np
import pytest
import tensorflow as tf

import pointnet_tf
import tf_util
from pointnet_tf import UserError, card_of
from pointnet_tf.training.steps import StepFunctions
from tests.helpers import read_history, write_hdf5_dataset
from tests.training.helpers import SMALL_RUN, format_flags, write_class_directories


def assert_last_row_equals_evaluation(run_directory, dump_directory, **options):
    batch_size = json.loads((run_directory / "config.json").read_text())["settings"]["batch_size"]
    results = pointnet_tf.evaluate(run_directory, dump_dir=dump_directory, batch_size=batch_size, **options)
    last_row = read_history(run_directory)[-1]
    figures = {name.removeprefix("val_"): value for name, value in last_row.items() if name.startswith("val_")}
    assert figures == {name: results[name] for name in figures}
    assert not last_row["sampled_validation"]


def test_it_learns_and_writes_a_complete_run_directory(classifier_run, tmp_path):
    history = read_history(classifier_run)
    assert [row["epoch"] for row in history] == list(range(10))
    assert history[-1]["val_accuracy"] > 0.9
    assert not any(row["sampled_validation"] for row in history)
    log = (classifier_run / "log_train.txt").read_text()
    epoch_pattern = r"\*{4} EPOCH 00\d \*{4}\n----0-----\nmean loss: F\naccuracy: F\n----0-----\n"
    epoch_pattern += r"eval mean loss: F\neval accuracy: F\neval avg class acc: F\n(Model saved in file: .*\n)?"
    assert re.fullmatch(r"Namespace\(.*\)\n(" + epoch_pattern.replace("F", r"\d\.\d{6}") + "){10}", log)
    assert log.endswith("model.keras\n")
    assert json.loads((classifier_run / "config.json").read_text())["settings"]["optimizer"] == "adam"
    assert (classifier_run / "curves.png").read_bytes().startswith(b"\x89PNG")
    expected_names = "config.json curves.png log_train.txt metrics.jsonl model.keras resume test train".split()
    assert sorted(path.name for path in classifier_run.iterdir()) == expected_names
    assert card_of(pointnet_tf.load_model(classifier_run)).unfinished_steps is None
    assert_last_row_equals_evaluation(classifier_run, tmp_path)


def test_the_references_flags_schedules_and_tensorboard_tags(run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_hdf5_dataset(tmp_path / "data" / "modelnet40_ply_hdf5_2048")
    flags = "--gpu 0 --model pointnet_cls --num_point 32 --max_epoch 2 --batch_size 8 --learning_rate 0.01"
    flags += " --momentum 0.8 --optimizer=momentum --decay_step 16 --decay_rate 0.5 --noinput_transform"
    run_cli("train", *flags.split())
    scalars = {}
    for record in tf.data.TFRecordDataset([str(path) for path in tmp_path.glob("log/train/*")]):
        for value in tf.compat.v1.Event.FromString(record.numpy()).summary.value:
            scalars.setdefault(value.tag, []).append(value.simple_value)
    assert scalars.keys() == {"loss", "accuracy", "learning_rate", "bn_decay", "classify_loss", "mat_loss"}
    assert scalars["learning_rate"] == pytest.approx([0.01, 0.01, 0.005, 0.005, 0.0025, 0.0025])
    assert scalars["bn_decay"] == [0.5, 0.5, 0.75, 0.75, 0.875, 0.875]
    expected_losses = np.array(scalars["classify_loss"]) + 0.001 * np.array(scalars["mat_loss"])
    assert scalars["loss"] == pytest.approx(expected_losses, rel=1e-5)
    assert "eval accuracy" in run_cli("evaluate")
    assert len((tmp_path / "dump" / "pred_label.txt").read_text().splitlines()) == 10


def set_label_out_of_range(data, labels):
    labels[3] = 2


@pytest.mark.parametrize(
    ("edit", "flags", "message"),
    [
        (set_label_out_of_range, (), r"train0.h5.* label 2"),
        (None, ("--batch_size", 25), r"24 training clouds are too few"),
        (None, ("--batch_size", 1), r"a batch of one"),
        (None, ("--model", "pointnet_sem_seg"), r"pointnet_sem_seg cannot do classification"),
        (None, ("--model", "resnet"), r"no network"),
        (None, ("--test_area", 3), r"--test_area"),
        (None, ("--resume",), r"nothing to resume"),
        (None, ("--resume", "--overwrite"), r"contradict"),
        (None, ("--class_weights", "1,2,3"), r"2 non-negative numbers"),
        (None, ("--strategy", "mirrored", "--batch_size", 6), r"4 replicas cannot share a batch of 6 .* 4 or 8"),
        (None, ("--strategy", "multi_worker"), r"needs a valid TF_CONFIG"),
        (None, ("--data", "demo", "--model", "pointnet_seg", "--balance", 1), r"--balance is for classification"),
    ],
)
def test_invalid_input_is_one_line_and_nothing_is_written(run_cli_expecting_error, tmp_path, edit, flags, message):
    options = SMALL_RUN | {"data": write_hdf5_dataset(tmp_path / "data", edit=edit), "log_dir": tmp_path / "log"}
    assert re.search(message, run_cli_expecting_error("train", *format_flags(options), *flags))
    assert not (tmp_path / "log").exists()


def test_running_out_of_memory_is_one_line(run_cli_expecting_error, tmp_path, monkeypatch):
    monkeypatch.setattr(StepFunctions, "run_train_step", lambda *arguments: tf.ones([2**25, 2**25]))
    options = SMALL_RUN | {"data": write_class_directories(tmp_path / "data"), "log_dir": tmp_path / "log"}
    assert "out of memory" in run_cli_expecting_error("train", *format_flags(options))


def test_numpy_scalars_are_accepted_and_global_state_is_unchanged(tmp_path, capsys):
    options = {"batch_size": np.int64(8), "learning_rate": np.float32(0.25), "seed": np.uint8(3), "rotate": np.False_}
    random_state = random.getstate()
    numpy_state = np.random.get_state()[1].copy()  # noqa: NPY002
    assert tf.config.experimental.tensor_float_32_execution_enabled()
    model = pointnet_tf.train(
        data=write_hdf5_dataset(tmp_path / "data"), log_dir=tmp_path / "log", **SMALL_RUN | options
    )
    assert json.loads((tmp_path / "log" / "config.json").read_text())["settings"].items() >= options.items()
    assert tf.config.experimental.tensor_float_32_execution_enabled()
    assert random.getstate() == random_state
    np.testing.assert_array_equal(np.random.get_state()[1], numpy_state)  # noqa: NPY002
    assert card_of(model).unfinished_steps is None
    assert f"Done: accuracy {model.history[-1]['val_accuracy']:.3f} on the test set" in capsys.readouterr().err


def test_keras_callbacks_with_arrays(tmp_path):
    rng = np.random.default_rng(0)
    clouds = [rng.normal(size=(size, 3)) for size in rng.integers(20, 60, 20)]
    data = (clouds, [10, 30] * 10)
    callbacks = [
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: 0.1**epoch / 64),
        keras.callbacks.EarlyStopping("val_accuracy", min_delta=2, patience=1, restore_best_weights=True),
        keras.callbacks.CSVLogger(tmp_path / "log.csv"),
        keras.callbacks.ModelCheckpoint(str(tmp_path / "{epoch}.keras")),
        keras.callbacks.ModelCheckpoint(str(tmp_path / "best.keras"), monitor="val_accuracy", save_best_only=True),
    ]
    options = {"num_point": 16, "batch_size": 8, "recipe": "modern", "class_weights": "balanced", "coarse_points": 0}
    model = pointnet_tf.train("pointnet_cls_basic", data=data, log_dir=tmp_path / "log", callbacks=callbacks, **options)
    assert [row["learning_rate"] for row in model.history] == pytest.approx([1 / 64, 1 / 640])
    assert [row["sampled_validation"] for row in model.history] == [1, 0]  # Both epochs have reduced point counts.
    assert len((tmp_path / "log.csv").read_text().splitlines()) == 3
    assert (tmp_path / "best.keras").exists()
    assert pointnet_tf.predict(model, clouds[0]).label in (10, 30)

    first_epoch_model = pointnet_tf.load_model(tmp_path / "1.keras")
    points = clouds[0][None].astype("float32")
    np.testing.assert_array_equal(first_epoch_model(points), model(points))
    assert card_of(first_epoch_model).unfinished_steps == (2, 120)
    assert card_of(model).unfinished_steps is None
    assert_last_row_equals_evaluation(tmp_path / "log", tmp_path / "dump", data=data)


def test_a_callback_that_stops_within_an_epoch_gets_a_final_row(tmp_path):
    callback = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: setattr(callback.model, "stop_training", batch == 1)
    )
    data = write_hdf5_dataset(tmp_path / "data")
    pointnet_tf.train(data=data, log_dir=tmp_path / "log", callbacks=[callback], **SMALL_RUN)
    assert [(row["epoch"], row["step"]) for row in read_history(tmp_path / "log")] == [(0, 2)]
    assert_last_row_equals_evaluation(tmp_path / "log", tmp_path / "dump")


@pytest.mark.slow
def test_part_validation_is_a_sample_until_the_last_epoch(tmp_path, capsys):
    run_directory = tmp_path / "run"
    (run_directory / "logs").mkdir(parents=True)
    (run_directory / "logs" / "log.txt").write_text("the user's log")
    data = tmp_path / "data"
    data.mkdir()
    for index, points in enumerate(np.random.default_rng(0).uniform(-1, 1, (10, 40, 3))):
        np.save(data / f"{index}.npy", np.column_stack([points, points[:, 0] > 0]))
    options = {"num_point": 16, "max_epoch": 2, "batch_size": 8}
    model = pointnet_tf.train("pointnet_part_seg", data=data, log_dir=run_directory, **options)
    assert [row["sampled_validation"] for row in model.history] == [1, 0]
    assert capsys.readouterr().err.count("Validation uses a sample") == 1
    assert (run_directory / "log_train.txt").read_text().count("<<< Testing on the test dataset") == 3
    assert (run_directory / "logs" / "log.txt").read_text() == "the user's log"
    assert_last_row_equals_evaluation(run_directory, tmp_path / "dump")


@pytest.mark.slow
def test_mixed_precision_learns_and_saves_a_float32_model(tmp_path):
    options = SMALL_RUN | {"max_epoch": 14, "precision": "mixed_float16"}
    pointnet_tf.train(data=write_hdf5_dataset(tmp_path / "data"), log_dir=tmp_path / "log", **options)
    assert read_history(tmp_path / "log")[-1]["val_accuracy"] >= 0.9
    model = pointnet_tf.load_model(tmp_path / "log")
    assert {layer.dtype_policy.name for layer in tf_util.nested_layers(model)} == {"float32"}


def test_fine_tuning_keeps_the_trunk_and_replaces_the_head(classifier_run, tmp_path):
    data = write_hdf5_dataset(tmp_path / "data", class_names=tuple("vwxyz"))  # As many classes, but other ones.
    options = SMALL_RUN | {"learning_rate": 1e-9, "seed": 1}
    model = pointnet_tf.train(data=data, init_from=classifier_run, log_dir=tmp_path / "log", **options)
    weights = tf_util.scoped_weights(model)
    pretrained_weights = tf_util.scoped_weights(pointnet_tf.load_model(classifier_run))
    np.testing.assert_allclose(weights["fc2/weights"], pretrained_weights["fc2/weights"], atol=1e-6)
    assert np.abs(weights["fc3/weights"] - pretrained_weights["fc3/weights"]).max() > 0.05


def test_fine_tuning_keeps_the_up_axis_and_never_validates_on_earlier_training_files(tmp_path):
    data = write_class_directories(tmp_path / "data")
    first_card = card_of(pointnet_tf.train(data=data, log_dir=tmp_path / "first", up_axis="z", **SMALL_RUN))
    np.save(data / "rod" / "added.npy", np.random.default_rng(9).uniform(-1, 1, (64, 3)) * [1, 4, 1])
    options = SMALL_RUN | {"init_from": tmp_path / "first", "seed": 7}
    card = card_of(pointnet_tf.train(data=data, log_dir=tmp_path / "second", **options))
    assert card.up_axis == card.files_up_axis == "z"
    assert len(first_card.training_digests) == 16
    assert set(card.training_digests) >= set(first_card.training_digests)
    validation_count = pointnet_tf.evaluate(tmp_path / "second", dump_dir=tmp_path / "dump", batch_size=8)["count"]
    assert validation_count == 21 - len(card.training_digests) >= 2
    assert_last_row_equals_evaluation(tmp_path / "second", tmp_path / "dump")


@pytest.mark.parametrize(
    ("network", "message"), [("", "its own architecture"), ("pointnet_cls_basic", "differs from pointnet_cls_basic")]
)
def test_fine_tuning_rejects_a_model_that_cannot_be_rebuilt(tmp_path, network, message):
    inputs = keras.Input((None, 3))
    logits = tf_util.fully_connected(tf_util.point_conv_max(inputs, 8, "conv1"), 2, "fc3", activation_fn=None)
    model = pointnet_tf.assemble(
        pointnet_tf.ModelCard("classification", ("ball", "rod"), network=network), inputs, logits
    )
    data = write_class_directories(tmp_path / "data")
    with pytest.raises(UserError, match=f"cannot rebuild the model {model.name}: .*{message}"):
        pointnet_tf.train(data=data, init_from=model, log_dir=tmp_path / "log", num_point=32, batch_size=8)
    assert not (tmp_path / "log").exists()
