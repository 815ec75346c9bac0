"""What the benchmarks share."""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

WARMUP_CALL_COUNT = 2
MIN_TIMED_CALL_COUNT = 5


def create_argument_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser that also takes the arguments of `run_in_subprocess`, as `child`."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--child", nargs="+", help=argparse.SUPPRESS)
    return parser


def measure_seconds(function: Callable[[], object]) -> float:
    """Return the wall-clock time of one call of `function`."""
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def measure_median_ms(function: Callable[[], object], min_seconds: float = 3) -> float:
    """Return the median time of `function` in milliseconds, over calls that take `min_seconds` in total."""
    for _ in range(WARMUP_CALL_COUNT):
        function()
    durations: list[float] = []
    while len(durations) < MIN_TIMED_CALL_COUNT or sum(durations) < min_seconds:
        durations.append(measure_seconds(function))
    return 1e3 * statistics.median(durations)


def get_peak_mb(usage: resource.struct_rusage | None = None) -> int:
    """Return the peak resident memory in `usage`, by default this process's."""
    usage = usage or resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_maxrss >> (20 if sys.platform == "darwin" else 10)


def run_in_subprocess(module_name: str, *arguments: object) -> Any:
    """Run one measurement in a new process, which has its own peak memory. Return the JSON that it prints last."""
    command = [sys.executable, "-m", module_name, "--child", *map(str, arguments)]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(output.splitlines()[-1])


def create_benchmark_model(name: str, is_unfused: bool = False) -> Any:
    """Return a network in which no weight is zero or one, since a graph optimizer could remove such a weight."""
    import pointnet_tf
    import tf_util

    with tf_util.mode(plain=is_unfused):
        model = pointnet_tf.create_model(name)
    rng = np.random.default_rng(0)
    for scope, weight in tf_util.scoped_weights(model).items():
        offset = 1 if scope.endswith("variance") else 0
        weight.assign_add(rng.normal(offset, 1e-3, weight.shape).astype(np.float32))
    return model


def print_table_header(titles: Sequence[str]) -> None:
    """Print the first two lines of a Markdown table."""
    print_table_row(titles)
    print("|---" * len(titles) + "|")


def print_table_row(cells: Sequence[object]) -> None:
    """Print one row of a Markdown table."""
    print("|", " | ".join(map(str, cells)), "|", flush=True)
