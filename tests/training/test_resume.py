"""A run that is killed, stopped or corrupted resumes to the uninterrupted run's weights, bit for bit."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import pointnet_tf
from pointnet_tf import UserError, card_of
from pointnet_tf.errors import Interrupted
from pointnet_tf.io.run_files import read_run_config
from pointnet_tf.training.signals import DeferredSignals
from tests.helpers import PROJECT_DIRECTORY, read_history
from tests.training.helpers import (
    assert_same_run,
    create_batch_callback,
    format_flags,
    read_files,
    write_class_directories,
)

# Each kill follows a line of the log by a delay in seconds: during the checkpoint, the model's save, and validation.
KILLS = (("Model saved", 0.01), ("Model saved", 0.15), ("accuracy:", 0.05))


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    data = write_class_directories(tmp_path_factory.mktemp("data"), cloud_count=20)  # 8 steps per epoch.
    settings = {"num_point": 24, "batch_size": 4, "max_epoch": 7, "seed": 5, "decay_step": 40}
    return {"model": "pointnet_cls_basic", "data": data, **settings}


@pytest.fixture(scope="module")
def uninterrupted_run(tmp_path_factory, options):
    run_directory = tmp_path_factory.mktemp("uninterrupted")
    pointnet_tf.train(log_dir=run_directory, **options)
    return run_directory


def create_signal_callback(batch_number, signal_number):
    return create_batch_callback(batch_number, lambda: os.kill(os.getpid(), signal_number))


@pytest.mark.slow
def test_sigkill_during_saves_and_validation(uninterrupted_run, options, tmp_path):
    command = [sys.executable, "-u", PROJECT_DIRECTORY / "train.py", *format_flags(options), f"--log_dir={tmp_path}"]
    for kill_index, (text, delay) in enumerate(KILLS):
        resume_flag = "--resume" if kill_index else "--noresume"
        with subprocess.Popen([*command, resume_flag], stdout=subprocess.PIPE, text=True) as process:
            assert any(text in line for line in process.stdout)
            time.sleep(delay)
            process.kill()
        assert process.returncode == -signal.SIGKILL
    pointnet_tf.train(log_dir=tmp_path, resume=True)
    assert_same_run(tmp_path, uninterrupted_run)


@pytest.mark.slow
def test_signals_a_corrupt_checkpoint_moved_data_and_more_epochs(uninterrupted_run, options, tmp_path, capsys):
    run_directory = tmp_path / "run"
    callbacks = [create_signal_callback(10, signal.SIGHUP)]
    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may run under nohup.
    try:
        with pytest.raises(Interrupted, match="step 12") as error_info:
            pointnet_tf.train(log_dir=run_directory, callbacks=callbacks, **options | {"max_epoch": 3})
    finally:
        signal.signal(signal.SIGHUP, previous_handler)
    assert error_info.value.signal_number == signal.SIGHUP
    assert len(read_history(run_directory)) == 1
    assert card_of(pointnet_tf.load_model(run_directory)).unfinished_steps == (12, 24)
    with pytest.raises(Interrupted, match="step 21"):
        pointnet_tf.train(log_dir=run_directory, resume=True, callbacks=[create_signal_callback(7, signal.SIGINT)])

    latest_path = max((run_directory / "resume").iterdir())
    contents = bytearray(latest_path.read_bytes())
    contents[len(contents) // 2] ^= 1
    latest_path.write_bytes(contents)
    moved_data = shutil.copytree(options["data"], tmp_path / "moved")
    pointnet_tf.train(log_dir=run_directory, resume=True, data=moved_data, max_epoch=options["max_epoch"])
    assert f"{latest_path} is corrupt" in capsys.readouterr().err
    assert_same_run(run_directory, uninterrupted_run)
    assert card_of(pointnet_tf.load_model(run_directory)) == card_of(pointnet_tf.load_model(uninterrupted_run))


def test_an_ignored_signal_stays_ignored_and_a_second_interrupt_is_not_deferred():
    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with DeferredSignals() as signals:
            signal.raise_signal(signal.SIGHUP)
            assert not signals.received
            signal.raise_signal(signal.SIGINT)
            assert signals.received == signal.SIGINT
            with pytest.raises(KeyboardInterrupt):
                signal.raise_signal(signal.SIGINT)
    finally:
        signal.signal(signal.SIGHUP, previous_handler)


@pytest.mark.slow
def test_a_full_disk_and_a_nan_loss_leave_the_last_checkpoint(uninterrupted_run, options, tmp_path, monkeypatch):
    def write_partial_archive(file, *arrays, **named_arrays):
        file.write(b"PK half a checkpoint")
        raise OSError(errno.ENOSPC, "No space left on device")

    callback = create_batch_callback(9, lambda: monkeypatch.setattr(np, "savez", write_partial_archive))
    with pytest.raises(UserError, match=r"No space left on device.*--resume"):
        pointnet_tf.train(log_dir=tmp_path, callbacks=[callback], **options)
    monkeypatch.undo()
    callback = create_batch_callback(9, lambda: callback.model.get_layer("fc3").bias.assign([np.nan, 0]))
    with pytest.raises(UserError, match=r"diverged .* at step 18"):
        pointnet_tf.train(log_dir=tmp_path, resume=True, callbacks=[callback])
    assert all(np.isfinite(weight).all() for weight in pointnet_tf.load_model(tmp_path).get_weights())
    pointnet_tf.train(log_dir=tmp_path, resume=True)
    assert_same_run(tmp_path, uninterrupted_run)


def test_resuming_a_finished_run_changes_nothing(uninterrupted_run, tmp_path):
    run_directory = shutil.copytree(uninterrupted_run, tmp_path / "run")
    pointnet_tf.train(log_dir=run_directory, resume=True)
    assert read_run_config(run_directory) == read_run_config(uninterrupted_run)
    for name in ("metrics.jsonl", "log_train.txt"):
        assert (run_directory / name).read_text() == (uninterrupted_run / name).read_text()


@pytest.mark.parametrize(
    ("flag", "value"),
    [("--seed", 0), ("--max_epoch", 2), ("--batch_size", 8), ("--model", "pointnet_cls"), ("--keep_prob", 0.5)],
)
def test_a_conflicting_setting_is_rejected(uninterrupted_run, run_cli_expecting_error, flag, value):
    message = run_cli_expecting_error("train", "--log_dir", uninterrupted_run, "--resume", flag, value)
    assert f"{flag} {value} conflicts" in message


def test_a_change_to_any_file_on_either_side_of_the_split_is_rejected(uninterrupted_run, options, tmp_path):
    expected_files = read_files(uninterrupted_run)
    data = shutil.copytree(options["data"], tmp_path / "data")

    def assert_rejected():
        with pytest.raises(UserError, match="data differs"):
            pointnet_tf.train(log_dir=uninterrupted_run, resume=True, data=data)

    for path in sorted((data / "rod").iterdir()):
        points = np.load(path)
        np.save(path, points * [1, 1.1, 1])
        assert_rejected()
        np.save(path, points)
    for old_name, new_name in (("rod", "swap"), ("ball", "rod"), ("swap", "ball")):
        (data / old_name).rename(data / new_name)
    assert_rejected()
    assert read_files(uninterrupted_run) == expected_files


def test_short_epochs_share_a_save_and_the_last_is_always_saved(options, tmp_path):
    pointnet_tf.train(log_dir=tmp_path, **options | {"batch_size": 16, "max_epoch": 5})
    assert [path.stem for path in sorted((tmp_path / "resume").iterdir())] == ["step-0000000008", "step-0000000010"]
    assert (tmp_path / "log_train.txt").read_text().count("Model saved") == 2
    assert len(read_history(tmp_path)) == 5
