"""Helpers for the tests of several packages. Those that need TensorFlow are in `tensorflow_helpers`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np

from pointnet_tf.benchmark_metadata import MODELNET40

PROJECT_DIRECTORY = Path(__file__).parent.parent


def compute_relative_error(actual, expected):
    actual = np.asarray(actual, "float64")
    expected = np.asarray(expected, "float64")
    return np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1e-12)


def write_hdf5_dataset(directory, class_names=("box", "rod"), cloud_counts=(24, 10), point_count=32, edit=None):
    """Write a small dataset in ModelNet's HDF5 layout, whose classes differ in height. `edit` may corrupt it."""
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "shape_names.txt").write_text("\n".join(class_names))
    is_normalized = tuple(class_names) == MODELNET40  # As the benchmark is, which is how it is recognized.
    rng = np.random.default_rng(0)
    for split, cloud_count in zip(("train", "test"), cloud_counts, strict=True):
        labels = (np.arange(cloud_count) % len(class_names)).astype("uint8")[:, None]
        data = rng.uniform(-0.5, 0.5, (cloud_count, point_count, 3)).astype("float32")
        data[:, :, 1] *= 2 / (1 + 3 * labels)
        if is_normalized:
            data -= data.mean(1, keepdims=True)
            data /= np.linalg.norm(data, axis=2).max(1)[:, None, None]
        if edit:
            edit(data, labels)
        with h5py.File(directory / f"{split}0.h5", "w") as file:
            file["data"] = data
            file["label"] = labels
        (directory / f"{split}_files.txt").write_text(f"data/modelnet40_ply_hdf5_2048/{split}0.h5\n")
    return directory


def write_las_tiles(directory, tile_count, label_field="user_data"):
    """Write LAS files of ground (2) and roofs (5). The first 100 points of each have the label 0."""
    import laspy  # An extra, which .ci/try_install does not install.

    directory.mkdir()
    for index in range(tile_count):
        rng = np.random.default_rng([tile_count, index])
        heights = rng.choice([0, 8], 3000) + rng.normal(0, 0.2, 3000)
        las = laspy.create(point_format=6, file_version="1.4")
        las.header.offsets = [6e5, 5e6, 0]
        las.x = 6e5 + rng.uniform(0, 40, 3000)
        las.y = 5e6 + rng.uniform(0, 40, 3000)
        las.z = heights
        las.classification = np.ones(3000, int)
        las[label_field] = np.where(np.arange(3000) < 100, 0, np.where(heights > 4, 5, 2))
        las.write(directory / f"{index}.las")
    return directory


def run_python(*arguments, **options):
    """Run Python in a new process that can import the project."""
    environment = os.environ | {"PYTHONPATH": str(PROJECT_DIRECTORY)} | options.pop("env", {})
    return subprocess.run(
        [sys.executable, *map(str, arguments)], env=environment, capture_output=True, text=True, **options
    )


def read_history(run_directory):
    return [json.loads(line) for line in (run_directory / "metrics.jsonl").read_text().splitlines()]
