"""Time each command from start to exit, and training on ten times the usual data.

python -m benchmarks.commands [--cloud_count 9840]
"""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import h5py
import numpy as np

from benchmarks.timing import create_argument_parser, get_peak_mb, print_table_header, print_table_row
from pointnet_tf.benchmark_metadata import MODELNET40
from pointnet_tf.io.atomic_write import write_rows
from pointnet_tf.preprocessing.geometry import normalize_to_unit_sphere

MODELNET_CLOUD_COUNT = 9840
STORED_POINT_COUNT = 1024
CLOUDS_PER_FILE = 2048
PREDICT_SIZES = ((1, 100), (7, 1500), (128, 1500), (1, 100_000))  # Files, and points per file.
EPOCH_FLAGS = "--model pointnet_cls_basic --num_point 100 --batch_size 128 --max_epoch 1"


def time_command(working_directory: Path, title: str, command: str) -> None:
    """Run `pointnet` with the arguments in `command`, and print its row."""
    start = time.perf_counter()
    arguments = [sys.executable, "-m", "pointnet_tf", *command.split()]
    process = subprocess.Popen(arguments, cwd=working_directory, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"pointnet {command} failed")
    print_table_row([title, f"{time.perf_counter() - start:.1f}", get_peak_mb(usage)])


def write_dataset(directory: Path, training_cloud_count: int) -> None:
    """Write random clouds in ModelNet40's HDF5 layout, with a twentieth as many test clouds."""
    rng = np.random.default_rng(0)
    directory.mkdir()
    (directory / "shape_names.txt").write_text("\n".join(MODELNET40))
    for split, cloud_count in (("train", training_cloud_count), ("test", training_cloud_count // 20)):
        file_names = []
        for start in range(0, cloud_count, CLOUDS_PER_FILE):
            file_names.append(f"{split}{start}.h5")
            file_cloud_count = min(CLOUDS_PER_FILE, cloud_count - start)
            clouds = rng.random((file_cloud_count, STORED_POINT_COUNT, 3), np.float32)
            with h5py.File(directory / file_names[-1], "w") as file:
                # Only normalized clouds are recognized as the benchmark's.
                file["data"] = np.stack([normalize_to_unit_sphere(cloud) for cloud in clouds])
                file["label"] = (np.arange(file_cloud_count) % len(MODELNET40)).astype(np.uint8)[:, None]
        (directory / f"{split}_files.txt").write_text("\n".join(file_names))


def main() -> None:
    """Print one row per command."""
    parser = create_argument_parser(__doc__)
    parser.add_argument("--cloud_count", type=int, default=MODELNET_CLOUD_COUNT, help="Of the smaller timed epoch.")
    cloud_count = parser.parse_args().cloud_count
    rng = np.random.default_rng(0)
    print_table_header(["Command", "Seconds", "Peak MB"])
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        os.environ["XDG_CACHE_HOME"] = str(directory / "cache")
        print_row = partial(time_command, directory)
        write_dataset(directory / "small", 40)
        print_row("`--help`", "train --help")
        print_row("`train`, one step of 32 x 1024", "train --data small --max_epoch 1")
        print_row("`evaluate`, 2 clouds", "evaluate")
        for file_count, point_count in PREDICT_SIZES:
            input_name = f"{file_count}x{point_count}"
            for index in range(file_count):
                write_rows(directory / input_name / f"{index}.xyz", "%f %f %f", [rng.normal(size=(point_count, 3))])
            print_row(f"`predict`, {file_count} x {point_count:,} points", f"predict log {input_name}")
        print_row("`explain`, 1,500 points", "explain log 7x1500/0.xyz --output explanation")
        for export_name in ("saved_model", "model.onnx", "model.tflite"):
            print_row(f"`export` to `{export_name}`", f"export log {export_name}")
        for runtime_name, export_name in (("ONNX", "model.onnx"), ("LiteRT", "model.tflite")):
            print_row(f"`predict`, 1 x 100 points, {runtime_name}", f"predict {export_name} 1x100")
            print_row(f"`evaluate`, 2 clouds, {runtime_name}", f"evaluate {export_name} --data small")
        for epoch_cloud_count in (cloud_count, 10 * cloud_count):
            data_name = f"clouds_{epoch_cloud_count}"
            write_dataset(directory / data_name, epoch_cloud_count)
            command = f"train --data {data_name} {EPOCH_FLAGS} --log_dir {data_name}_run"
            print_row(f"`train`, an epoch of {epoch_cloud_count:,} clouds", command)


if __name__ == "__main__":
    main()
