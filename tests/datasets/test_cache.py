"""The cache is private, bounded, safe for concurrent processes, and notices changed and truncated files."""

import os
import stat
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

from pointnet_tf import UserError
from pointnet_tf.datasets import cache, listing
from tests.datasets.helpers import load_training_data, save_clouds
from tests.helpers import PROJECT_DIRECTORY, run_python

# Caches one array of 100 kB for each argument, prints their sum, and then waits for its standard input to close.
CACHING_PROGRAM = """
import sys
from pathlib import Path
import numpy as np
from pointnet_tf.datasets import cache
cache.CLOCK_MARGIN_NS = 0
files = [Path(sys.executable)]
loaders = [cache.cache_arrays(files, key, lambda: {"a": np.ones(100_000, "uint8")}) for key in sys.argv[1:]]
print(sum(int(load()["a"].sum()) for load in loaders), flush=True)
sys.stdin.read()
"""


@pytest.fixture
def entry_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/pointnet-tf/entries"


def start_caching_process(*keys):
    command = [sys.executable, "-c", CACHING_PROGRAM, *map(str, keys)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=PROJECT_DIRECTORY)


@pytest.mark.parametrize("length", [3, 100_000])
def test_entry_is_private_and_recomputed_if_incomplete(tmp_path, entry_directory, length):
    arrays = {"a": np.arange(2 * length).reshape(-1, 2)[:, ::-1], "empty": np.empty((0, 4)), "mask": np.ones(3, bool)}
    calls = []
    (tmp_path / "input").touch()

    def load():
        return cache.cache_arrays([tmp_path / "input"], "key", lambda: calls.append(1) or arrays)()

    np.testing.assert_equal(load(), arrays)
    np.testing.assert_equal(load(), arrays)
    assert len(calls) == 1
    [entry] = entry_directory.iterdir()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (entry_directory.parent, entry)] == [0o700, 0o600]
    for size in (entry.stat().st_size - 1, 40, 0):
        os.truncate(entry, size)
        np.testing.assert_equal(load(), arrays)
    assert len(calls) == 4


def test_loader_survives_deletion_of_the_cache(tmp_path, entry_directory):
    (tmp_path / "input").touch()
    load = cache.cache_arrays([tmp_path / "input"], "key", lambda: {"a": np.arange(3)})
    (tmp_path / "cache").rename(tmp_path / "deleted")
    assert load()["a"].tolist() == [0, 1, 2]


def test_failed_write_leaves_no_entry(entry_directory):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))\n"
    result = run_python("-c", limit + CACHING_PROGRAM, "a", input="")
    assert "cannot write the cache" in result.stderr
    assert not list(entry_directory.iterdir())


def test_unusable_cache_directory_is_one_error(tmp_path, entry_directory, rng):
    save_clouds(tmp_path / "data", ["a/0.npy", "a/1.npy"], rng)
    (tmp_path / "cache").touch()
    with pytest.raises(UserError, match=r"^cannot write the cache.*XDG_CACHE_HOME$"):
        load_training_data(tmp_path / "data")


def test_processes_share_a_cold_cache(entry_directory):
    processes = [start_caching_process(*range(200)) for _ in range(3)]
    assert [process.communicate("")[0] for process in processes] == ["20000000\n"] * 3
    assert len(list(entry_directory.iterdir())) == 200


def test_eviction_spares_the_entries_of_running_processes(entry_directory, monkeypatch):
    monkeypatch.setenv(cache.SIZE_VARIABLE, str(150_000 / 1e9))
    start_caching_process("ended 1", "ended 2").communicate("")
    ended_entries = set(entry_directory.iterdir())
    assert len(ended_entries) == 2
    with start_caching_process("running 1", "running 2", "running 3") as running:
        running.stdout.readline()
        running_entries = set(entry_directory.iterdir())
        assert len(running_entries - ended_entries) == len(running_entries) == 3
        start_caching_process("concurrent").communicate("")
        assert running_entries < set(entry_directory.iterdir())
    start_caching_process("later").communicate("")
    assert running_entries.isdisjoint(entry_directory.iterdir())


def test_each_file_is_read_once_and_again_only_when_it_changes(tmp_path, rng, monkeypatch):
    read_counts = Counter()
    read_cloud = listing.read_cloud

    def count_reads(path, hints):
        read_counts[path.name] += 1
        return read_cloud(path, hints)

    monkeypatch.setattr(listing, "read_cloud", count_reads)
    save_clouds(tmp_path, ["a/0.ply", "a/1.ply", "b/2.npy", "b/3.txt"], rng)
    before = load_training_data(tmp_path)
    assert list(read_counts.values()) == [1] * 4
    read_counts.clear()
    changed_path = before.split.training[0].files[0]
    save_clouds(tmp_path, [changed_path], rng, point_count=17)
    assert len(load_training_data(tmp_path).training.clouds[0].arrays["points"]) == 17
    assert read_counts == {changed_path.name: 1}
