"""Time the work around the network: many small files, long files, and large scenes.

    python -m benchmarks.files [JOB ...] [--scale 0.01]

The jobs are small_files, text, small_scene, scene, read_write and many_files. `--scale` multiplies their sizes.
"""

import dataclasses
import json
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import pointnet_tf
from benchmarks.timing import (
    create_argument_parser,
    create_benchmark_model,
    get_peak_mb,
    measure_median_ms,
    measure_seconds,
    run_in_subprocess,
)
from pointnet_tf.card import COLORS
from pointnet_tf.commands.startup import import_tensorflow_quietly
from pointnet_tf.config.groups import DataSettings
from pointnet_tf.datasets.registry import open_dataset
from pointnet_tf.datasets.splits import split_for_training
from pointnet_tf.io.atomic_write import write_rows
from pointnet_tf.io.cloud import Cloud
from pointnet_tf.io.labeled_output import PointLabels, write_labeled_cloud
from pointnet_tf.io.ply_output import write_ply
from pointnet_tf.io.read import read_cloud
from pointnet_tf.preprocessing.base import Conventions
from pointnet_tf.tasks.registry import create_preprocessor

SCENE_POINTS_PER_BLOCK = 25_000  # About S3DIS's density.
SCENE_CHUNK_COUNT = 100
MAP_ORIGIN = np.array([5e5, 5e6, 0])


def time_small_files(directory: Path, file_count: int) -> str:
    """Predict files of three formats in one call, and compare that with the network alone on as many points."""
    import_tensorflow_quietly()
    rng = np.random.default_rng(0)
    point_counts = rng.integers(800, 1250, file_count)
    for index, point_count in enumerate(point_counts):
        xyz = rng.normal(size=(point_count, 3))
        if index % 3 == 0:
            np.save(directory / f"{index}.npy", xyz)
        elif index % 3 == 1:
            write_rows(directory / f"{index}.xyz", "%f %f %f", [xyz])
        else:
            write_ply(directory / f"{index}.ply", Cloud("", xyz))
    model = create_benchmark_model("pointnet_cls")
    start = time.perf_counter()
    predictor = pointnet_tf.Predictor(model)
    predictor(directory)
    seconds = time.perf_counter() - start
    batch = rng.normal(size=(32, 1024, 3)).astype(np.float32)
    batch_seconds = measure_median_ms(partial(predictor.backend.run, batch, np.zeros(32, np.int32))) / 1e3
    network_seconds = batch_seconds * point_counts.sum() / (32 * 1024)
    rate = f"{network_seconds / seconds:.0%} of the network's rate"
    return f"{file_count:,} NPY, XYZ and PLY files of 800 to 1,250 points: {seconds:.1f} s, {rate}"


def time_text(directory: Path, line_count: int) -> str:
    """Read one text file without a header."""
    rng = np.random.default_rng(0)
    path = directory / "cloud.txt"
    write_rows(path, "%f %f %f %d %d %d", [rng.normal(size=(line_count, 3)), rng.integers(0, 256, (line_count, 3))])
    return f"{line_count:,} lines of x y z r g b: {measure_median_ms(partial(read_cloud, path), 0) / 1e3:.2f} s"


def write_scene(path: Path, point_count: int) -> None:
    """Write a square scene of x y z r g b in map coordinates, in chunks, so that this does not set the peak memory."""
    rng = np.random.default_rng(0)
    side = (point_count / SCENE_POINTS_PER_BLOCK) ** 0.5
    chunk_size = point_count // SCENE_CHUNK_COUNT
    header = {"descr": "<f8", "fortran_order": False, "shape": (chunk_size * SCENE_CHUNK_COUNT, 6)}
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        for _ in range(SCENE_CHUNK_COUNT):
            xyz = MAP_ORIGIN + rng.uniform(0, (side, side, 3), (chunk_size, 3))
            file.write(np.hstack([xyz, rng.integers(0, 256, xyz.shape)]).tobytes())


def time_scene(directory: Path, point_count: int) -> str:
    """Label a scene, then read it and partition it into the overlapping blocks of training on S3DIS."""
    import_tensorflow_quietly()
    path = directory / "scene.npy"
    write_scene(path, point_count)
    model = create_benchmark_model("pointnet_sem_seg")
    label_seconds = measure_seconds(partial(pointnet_tf.predict, model, path, output=directory / "labels.npy"))
    peak_mb = get_peak_mb()
    preprocessor = create_preprocessor(pointnet_tf.card_of(model), conventions=Conventions(is_benchmark=True))
    partition_seconds = measure_seconds(lambda: preprocessor.prepare(read_cloud(path), is_training=True))
    return (
        f"A scene of {point_count:,} points: partitioned at stride 0.5 in {partition_seconds:.1f} s; "
        f"labeled in {label_seconds:.0f} s and {peak_mb} MB"
    )


def time_read_write(directory: Path, point_count: int) -> str:
    """Write a colored cloud with labels in each format, and read that file back."""
    rng = np.random.default_rng(0)
    colors = rng.integers(0, 256, (3, point_count), np.uint8)
    xyz = MAP_ORIGIN + rng.uniform(0, 100, (point_count, 3))
    cloud = Cloud("scene", xyz, dict(zip(COLORS, colors, strict=True)), color_range=255)
    point_labels = PointLabels(
        values=rng.integers(0, 2, point_count, np.int32),
        is_labeled=np.ones(point_count, bool),
        colors=colors.T,
        names={0: "ground", 1: "roof"},
        are_class_indices=True,
    )
    results = []
    for suffix in ("ply", "csv", "las", "laz"):
        path = directory / f"scene.{suffix}"
        write_seconds = measure_seconds(partial(write_labeled_cloud, path, cloud, point_labels))
        read_seconds = measure_seconds(partial(read_cloud, path))
        path.unlink()
        results.append(f"{suffix.upper()} {write_seconds:.1f} s and {read_seconds:.1f} s")
    return f"Writing {point_count:,} labeled points, and reading them: {', '.join(results)}; {get_peak_mb()} MB"


def time_many_files(directory: Path, file_count: int) -> str:
    """Open and split a dataset of small files that share a name, then predict them all into one directory."""
    import_tensorflow_quietly()
    rng = np.random.default_rng(0)
    data_directory = directory / "data"
    for index in range(file_count):
        shape_directory = data_directory / f"class{index % 4}" / f"shape{index}"
        shape_directory.mkdir(parents=True)
        np.save(shape_directory / "model.npy", rng.normal(size=(100, 3)))
    settings = DataSettings(data=data_directory)
    open_seconds = measure_seconds(lambda: split_for_training(open_dataset(settings, ["classification"]), settings))
    predictor = pointnet_tf.Predictor(create_benchmark_model("pointnet_cls_basic"))
    predict_seconds = measure_seconds(partial(predictor, data_directory, output=directory / "results"))
    return (
        f"{file_count:,} files of 100 points: opened and split in {open_seconds:.1f} s; "
        f"predicted and written in {predict_seconds:.1f} s; {get_peak_mb()} MB"
    )


@dataclasses.dataclass(frozen=True)
class Job:
    """A function that takes an empty directory and a size and describes its result, and the sizes to run it at."""

    function: Callable[[Path, int], str]
    sizes: tuple[int, ...]


JOBS = {
    "small_files": Job(time_small_files, (1000,)),
    "text": Job(time_text, (10**6,)),
    "small_scene": Job(time_scene, (10**6,)),
    "scene": Job(time_scene, (10**7,)),
    "read_write": Job(time_read_write, (10**6, 10**7)),
    "many_files": Job(time_many_files, (2000, 20_000)),
}


def main() -> None:
    """Print one line per job and size."""
    parser = create_argument_parser(__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    parser.add_argument("--scale", type=float, default=1)
    arguments = parser.parse_args()
    if arguments.child:
        name, size = arguments.child
        with tempfile.TemporaryDirectory() as directory:
            os.environ["XDG_CACHE_HOME"] = str(Path(directory, ".cache"))
            print(json.dumps(JOBS[name].function(Path(directory), int(size))))
        return
    for name in arguments.jobs:
        for size in JOBS[name].sizes:
            print(run_in_subprocess(__spec__.name, name, round(size * arguments.scale)), flush=True)


if __name__ == "__main__":
    main()
