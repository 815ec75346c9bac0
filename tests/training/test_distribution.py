"""Whole runs on several replicas and workers."""

import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest

import pointnet_tf
from tests.helpers import PROJECT_DIRECTORY, read_history
from tests.training.helpers import SMALL_RUN, format_flags, get_strategy, write_class_directories

WORKER_TIMEOUT = 300


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    data = write_class_directories(tmp_path_factory.mktemp("data"), cloud_count=20)
    return SMALL_RUN | {"data": data, "max_epoch": 6, "keep_prob": 1, "optimizer": "momentum", "learning_rate": 1e-4}


@pytest.fixture(scope="module")
def single_device_run(tmp_path_factory, options):
    run_directory = tmp_path_factory.mktemp("single_device")
    pointnet_tf.train(log_dir=run_directory, **options)
    return run_directory


def assert_similar_run(actual_directory, expected_directory):
    for actual, expected in zip(read_history(actual_directory), read_history(expected_directory), strict=True):
        assert actual == pytest.approx(expected, rel=5e-3)
    actual_weights = pointnet_tf.load_model(actual_directory).get_weights()
    for actual, expected in zip(actual_weights, pointnet_tf.load_model(expected_directory).get_weights(), strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-3, rtol=5e-3)


def start_workers(cache_directory, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        cluster = {"worker": [f"127.0.0.1:{server.getsockname()[1]}" for server in (first, second)]}
    command = [sys.executable, "-u", PROJECT_DIRECTORY / "train.py", *arguments]
    workers = []
    for index in range(2):
        tf_config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
        environment = os.environ | {"TF_CONFIG": tf_config, "XDG_CACHE_HOME": str(cache_directory)}
        workers.append(subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True))
    return workers


@pytest.mark.slow
def test_training_in_the_callers_strategy_scope(single_device_run, options, tmp_path):
    with get_strategy(2).scope():
        model = pointnet_tf.train(log_dir=tmp_path, **options)
    assert len(model.weights[0].value.values) == 2
    assert_similar_run(tmp_path, single_device_run)


@pytest.mark.slow
def test_two_workers_share_a_cold_cache_and_resume_after_a_kill(single_device_run, options, tmp_path):
    run_directory = tmp_path / "run"
    workers = start_workers(tmp_path / "cache", *format_flags(options), "--log_dir", run_directory)
    try:
        assert any("EPOCH 002" in line for line in workers[0].stdout)
        for worker in reversed(workers):
            worker.kill()
            worker.communicate()
        assert len(read_history(run_directory)) < 6
        workers = start_workers(tmp_path / "cache", "--log_dir", run_directory, "--resume")
        chief_output, other_output = (worker.communicate(timeout=WORKER_TIMEOUT)[0] for worker in workers)
    finally:
        for worker in workers:
            worker.kill()
    assert [worker.returncode for worker in workers] == [0, 0]
    assert "EPOCH" in chief_output
    assert "EPOCH" not in other_output
    assert_similar_run(run_directory, single_device_run)
