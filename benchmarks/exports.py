"""Time each export format in its own runtime, beside the unfused network exported in the same way.

    python -m benchmarks.exports [NETWORK ...] [--sizes 7x1500 1x100000] [--alone]

Each cell has the milliseconds and, in parentheses, how many times longer the unfused network takes.
"""

import json
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.timing import (
    create_argument_parser,
    create_benchmark_model,
    measure_median_ms,
    print_table_header,
    print_table_row,
    run_in_subprocess,
)
from pointnet_tf.commands.load_model import load_backend
from pointnet_tf.commands.startup import import_tensorflow_quietly
from pointnet_tf.console import silence_native_stderr
from pointnet_tf.exports.registry import EXPORT_FORMATS

NETWORKS = ("pointnet_cls", "pointnet_cls_basic", "pointnet_seg", "pointnet_part_seg", "pointnet_sem_seg")
COLUMN_TITLES = {"python": "Python", "saved_model": "SavedModel", "onnx": "ONNX", "litert": "LiteRT"}
SECONDS_PER_CELL = 1


def measure_network(name: str, sizes: Sequence[str], has_baseline: bool) -> dict[str, list[list[float]]]:
    """Return, for each column and size, the milliseconds of the network and then of any unfused baseline."""
    import_tensorflow_quietly()
    models = [create_benchmark_model(name)]
    if has_baseline:
        models.append(create_benchmark_model(name, is_unfused=True))
    keras_backend = load_backend(models[0])
    rng = np.random.default_rng(0)
    batches = []
    for size in sizes:
        batch_size, point_count = map(int, size.split("x"))
        points = rng.uniform(-1, 1, (batch_size, point_count, len(keras_backend.card.channels)))
        batches.append({"points": points.astype(np.float32), "category": np.zeros(batch_size, np.int32)})

    keras_calls = [partial(keras_backend.run, batch["points"], batch["category"]) for batch in batches]
    times = {"python": [[measure_median_ms(call, SECONDS_PER_CELL)] for call in keras_calls]}
    input_names = ("points", "category") if keras_backend.takes_category else ("points",)
    for format_name, export_format in EXPORT_FORMATS.items():
        times[format_name] = [[] for _ in batches]
        for model in models:
            with tempfile.TemporaryDirectory() as directory, silence_native_stderr():
                path = Path(directory, f"model{export_format.suffix}")
                export_format.write(model, path)
                backend = export_format.load_backend(path)
                for batch, cell_times in zip(batches, times[format_name], strict=True):
                    call = partial(export_format.run, backend, {key: batch[key] for key in input_names})
                    cell_times.append(measure_median_ms(call, SECONDS_PER_CELL))
    return times


def format_cell(milliseconds: float, baseline_milliseconds: float | None = None) -> str:
    """Return a time, with the baseline's ratio to it if there is one."""
    if baseline_milliseconds is None:
        return f"{milliseconds:.1f}"
    return f"{milliseconds:.1f} ({baseline_milliseconds / milliseconds:.2f}x)"


def main() -> None:
    """Print one row per network and size."""
    parser = create_argument_parser(__doc__)
    parser.add_argument("networks", nargs="*", default=NETWORKS)
    parser.add_argument("--sizes", nargs="+", default=["1x1024", "32x1024"], help="Clouds x points.")
    parser.add_argument("--alone", action="store_true", help="Omit the unfused network.")
    arguments = parser.parse_args()
    if arguments.child:
        print(json.dumps(measure_network(arguments.child[0], arguments.sizes, has_baseline=not arguments.alone)))
        return
    print_table_header(["Network, B x N", *COLUMN_TITLES.values()])
    alone_flags = ["--alone"] if arguments.alone else []
    for name in arguments.networks:
        times = run_in_subprocess(__spec__.name, name, "--sizes", *arguments.sizes, *alone_flags)
        for size_index, size in enumerate(arguments.sizes):
            cells = [format_cell(*times[column][size_index]) for column in COLUMN_TITLES]
            print_table_row([f"{name}, {size.replace('x', ' x ')}", *cells])


if __name__ == "__main__":
    main()
