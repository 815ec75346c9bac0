"""Training replaces only its own files, and replaces a run completely or not at all."""

import errno
import itertools
import os
import shutil
import signal
from pathlib import Path

import keras
import pytest

import pointnet_tf
from pointnet_tf import UserError, card_of
from pointnet_tf.errors import Interrupted
from pointnet_tf.training.run_directory import RunDirectory
from tests.helpers import read_history, write_hdf5_dataset
from tests.training.helpers import SMALL_RUN, create_batch_callback, format_flags, read_files, write_class_directories


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("finished")
    pointnet_tf.train(data=write_class_directories(directory / "data"), log_dir=directory / "run", **SMALL_RUN)
    return directory / "run"


@pytest.fixture
def run_directory(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


@pytest.fixture
def options(finished_run):
    return SMALL_RUN | {"data": finished_run.parent / "data"}


@pytest.mark.parametrize("flags", [(), ("--overwrite",)])
@pytest.mark.parametrize(
    "name", ["config.json", "model.keras", "metrics.jsonl", "log_train.txt", "curves.png", "resume"]
)
def test_a_users_file_is_neither_called_a_run_nor_replaced(run_cli_expecting_error, options, tmp_path, name, flags):
    (tmp_path / name).write_text('{"settings": "mine"}')
    message = run_cli_expecting_error("train", *format_flags(options), "--log_dir", tmp_path, *flags)
    assert f"{name} was not written by" in message
    assert read_files(tmp_path) == {Path(name): b'{"settings": "mine"}'}


def test_invalid_input_leaves_an_existing_run_unchanged(run_cli_expecting_error, run_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "--data demo" in run_cli_expecting_error("train")
    expected_files = read_files(run_directory)
    data = write_hdf5_dataset(tmp_path / "own")
    command = ("train", *format_flags(SMALL_RUN), "--data", data, "--log_dir", run_directory)
    assert "already contains a run" in run_cli_expecting_error(*command)
    (tmp_path / "link.keras").symlink_to(run_directory / "model.keras")
    for model_path in (run_directory, run_directory / "model.keras", tmp_path / "link.keras"):
        assert "which --init_from reads" in run_cli_expecting_error(*command, "--overwrite", "--init_from", model_path)
    with RunDirectory(run_directory).lock():
        assert "another run is using" in run_cli_expecting_error(*command, "--overwrite")
    (data / "test0.h5").write_bytes((data / "test0.h5").read_bytes()[:-100])
    assert "test0.h5" in run_cli_expecting_error(*command, "--overwrite")
    (data / "test0.h5").unlink()
    assert "test0.h5" in run_cli_expecting_error(*command, "--overwrite")
    assert read_files(run_directory) == expected_files


@pytest.mark.parametrize(("data_name", "log_name"), [("data", "data"), ("data", "data/rod"), ("train", ".")])
def test_a_log_dir_that_would_mix_with_the_data_is_rejected(tmp_path, data_name, log_name):
    data = write_class_directories(tmp_path / data_name)
    expected_files = read_files(tmp_path)
    with pytest.raises(UserError, match="would mix the run's files with the data"):
        pointnet_tf.train(data=data, log_dir=tmp_path / log_name, **SMALL_RUN)
    assert read_files(tmp_path) == expected_files


@pytest.mark.slow
def test_overwriting_keeps_other_files_and_the_data_inside_the_run_directory(run_directory):
    data = write_class_directories(run_directory / "data", seed=1)
    (run_directory / "logs").mkdir()
    shutil.copy(run_directory / "log_train.txt", run_directory / "logs" / "log.txt")  # As a part run leaves it.
    for name in ("notes.txt", "resume/step-notes.npz", "train/events.out.tfevents.1.host.2.0.v2"):
        (run_directory / name).write_text("mine")
    previous_files = read_files(run_directory)

    callback = create_batch_callback(0, lambda: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(Interrupted, match="step 2"):
        pointnet_tf.train(
            data=data, log_dir=run_directory, overwrite=True, callbacks=[callback], **SMALL_RUN | {"batch_size": 4}
        )
    files = read_files(run_directory)
    unchanged_paths = {path for path, contents in previous_files.items() if files.get(path) == contents}
    assert unchanged_paths == {path for path in previous_files if path.parts[0] == "data" or files.get(path) == b"mine"}
    assert len(unchanged_paths) == 23
    assert card_of(pointnet_tf.load_model(run_directory)).unfinished_steps == (2, 4)
    assert [row["step"] for row in pointnet_tf.train(log_dir=run_directory, resume=True).history] == [4]
    assert pointnet_tf.evaluate(run_directory, dump_dir=run_directory.parent / "dump")["count"] == 4


def test_a_failure_before_the_new_model_is_saved_leaves_the_old_run_intact(run_directory, options, monkeypatch):
    def write_partial_model(model, path):
        path.write_bytes(b"PK")
        raise OSError(errno.ENOSPC, "No space left on device")

    expected_files = read_files(run_directory)
    monkeypatch.setattr(keras.saving, "save_model", write_partial_model)
    with pytest.raises(UserError, match=r"No space left on device.* is unchanged"):
        pointnet_tf.train(log_dir=run_directory, overwrite=True, seed=1, **options)
    assert read_files(run_directory) == expected_files
    assert len(read_history(run_directory)) == 1


class SimulatedKill(BaseException):
    pass


def write_run_files(directory, text, step):
    """Write files with a run's names, and return them."""
    config = f'{{"format_version": 2, "settings": "{text}", "card": {{}}}}'
    events_name = f"events.out.tfevents.{step}.000000"
    names = ["model.keras", "metrics.jsonl", "log_train.txt", "logs/log.txt", f"train/{events_name}"]
    contents = dict.fromkeys([*names, "resume/step-0000000000.npz", f"resume/step-{step:010d}.npz"], f"{text}\n")
    for name, file_text in (contents | {"config.json": config}).items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(file_text)
    return read_files(directory)


def test_a_kill_at_each_file_operation_of_a_replacement_leaves_exactly_one_run(tmp_path):
    outcomes = []
    for operation_limit in itertools.count():
        run_directory = RunDirectory(tmp_path / str(operation_limit))
        old_files = write_run_files(run_directory.path, "old", step=90)
        run_directory.begin_run(overwrite=True)
        new_files = write_run_files(run_directory.output_path, "new", step=8)
        remaining_operations = list(range(operation_limit))

        def limit_calls(function, remaining_operations=remaining_operations):
            def call(*arguments, **keywords):
                if not remaining_operations:
                    raise SimulatedKill
                remaining_operations.pop()
                return function(*arguments, **keywords)

            return call

        with pytest.MonkeyPatch.context() as patch:
            for name in ("rename", "replace", "unlink", "rmdir"):
                patch.setattr(os, name, limit_calls(getattr(os, name)))
            try:
                run_directory.commit_staged_run()
                break
            except SimulatedKill:
                pass
        assert (run_directory.path / "model.keras").is_file()
        with RunDirectory(run_directory.path).lock():
            pass
        outcomes.append([old_files, new_files].index(read_files(run_directory.path)))
    assert read_files(run_directory.path) == new_files
    assert len(outcomes) > 15
    assert outcomes == [0] + [1] * (len(outcomes) - 1)
