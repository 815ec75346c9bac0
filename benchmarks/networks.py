"""Time a training step and inference for every network, beside the same network from unfused layers.

    python -m benchmarks.networks [NETWORK ...] [--batch_size B --num_point N] [--precision mixed_bfloat16]

The baseline is the faster of the unfused network with and without XLA; for CACNN, of its literal version.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks.timing import (
    create_argument_parser,
    create_benchmark_model,
    get_peak_mb,
    measure_median_ms,
    print_table_header,
    print_table_row,
    run_in_subprocess,
)
from pointnet_tf.commands.load_model import load_backend
from pointnet_tf.commands.startup import import_tensorflow_quietly

# The network, the batch size and the point count. A batch size of 1 is not trained.
ROWS = (
    ("pointnet_cls", 32, 1024),
    ("pointnet_cls_basic", 32, 1024),
    ("pointnet_seg", 16, 2048),
    ("pointnet_part_seg", 8, 2048),
    ("pointnet_sem_seg", 8, 4096),
    ("pointnet_cls", 1, 1024),
    ("pointnet2_cls_ssg", 16, 1024),
    ("pointnet2_sem_seg", 8, 8192),
    ("pointnet2_cls_msg", 16, 1024),
    ("pointnet2_part_seg", 16, 2048),
    ("pointnet2_part_seg_msg_one_hot", 16, 2048),
    ("cacnn", 8, 2048),
    ("cacnn_lite", 8, 2048),
    ("cacnn_lite", 1, 2048),
)
BASELINE_VARIANTS = ("unfused", "unfused_xla")
LABEL_COUNT = 13  # Every network has at least this many classes.
CATEGORY_COUNT = 16
BOX_HALF_SIZE = np.array([0.7, 0.5, 0.4])

type Step = Callable[[], object]


class Steps(NamedTuple):
    """A training step, and a factory of the inference step, whose set-up must not count toward training's memory."""

    train: Step
    create_inference: Callable[[], Step]


def create_project_steps(model: Any, batch: tuple[Any, Any, Any], precision: str) -> Steps:
    """Return the steps of `pointnet train` and `pointnet predict` on a `batch` of points, labels and categories."""
    from pointnet_tf.config.commands import TrainSettings
    from pointnet_tf.training.losses import Loss
    from pointnet_tf.training.optimizers import create_optimizer
    from pointnet_tf.training.steps import StepFunctions

    points, _, categories = batch
    step_functions = StepFunctions(model, create_optimizer(TrainSettings(), model), Loss(), precision)
    return Steps(
        partial(step_functions.run_train_step, batch),
        lambda: partial(load_backend(model).run, points.numpy(), categories.numpy()),
    )


def create_baseline_steps(model: Any, batch: tuple[Any, Any, Any], uses_xla: bool) -> Steps:
    """Return the steps that a user of stock Keras would write."""
    import keras
    import tensorflow as tf

    from benchmarks.literal_cacnn import LiteralCACNN
    from pointnet_tf.networks.end_points import create_model_inputs

    points, batch_labels, categories = batch
    batch_inputs = create_model_inputs(model, points, categories)
    model = LiteralCACNN(model) if model.name == "cacnn" else model
    optimizer = keras.optimizers.Adam()
    optimizer.build(model.trainable_variables)

    @tf.function(jit_compile=uses_xla, autograph=False)
    def train(inputs: Any, labels: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, model(inputs, training=True))
            loss = tf.reduce_mean(losses) + sum(model.losses)
        pairs = zip(tape.gradient(loss, model.trainable_variables), model.trainable_variables, strict=True)
        optimizer.apply_gradients([(gradient, variable) for gradient, variable in pairs if gradient is not None])
        return loss

    infer = tf.function(model, jit_compile=uses_xla, autograph=False)

    def run_inference() -> object:
        return infer(batch_inputs).numpy()

    return Steps(lambda: train(batch_inputs, batch_labels).numpy(), lambda: run_inference)


def measure_network(name: str, batch_size: int, point_count: int, variant: str) -> dict[str, float]:
    """Return the milliseconds of `infer` and any `train`, and `peak_mb`, which is training's if there is any.

    Args:
        variant: One of `BASELINE_VARIANTS`, or a value of `--precision`.
    """
    import_tensorflow_quietly()
    import tensorflow as tf

    from pointnet_tf.networks.runtime import configure_devices, override_tensor_float_32

    configure_devices(None)
    is_baseline = variant in BASELINE_VARIANTS
    model = create_benchmark_model(name, is_unfused=is_baseline and name != "cacnn")
    rng = np.random.default_rng(0)
    label_shape = (batch_size, point_count)[: model.output.ndim - 1]
    points = rng.uniform(-1, 1, (batch_size, point_count, model.inputs[-1].shape[-1]))
    if name.startswith("pointnet2"):  # Its time depends on how full the balls are, so the points lie on a surface.
        points[..., :3] *= BOX_HALF_SIZE / np.abs(points[..., :3]).max(2, keepdims=True)
    batch = (
        tf.constant(points, tf.float32),
        tf.constant(rng.integers(0, LABEL_COUNT, label_shape), tf.int32),
        tf.constant(rng.integers(0, CATEGORY_COUNT, batch_size), tf.int32),
    )
    if is_baseline:
        steps = create_baseline_steps(model, batch, uses_xla=variant == "unfused_xla")
    else:
        steps = create_project_steps(model, batch, variant)
    results = {}
    with override_tensor_float_32(variant == "tensor_float32"):
        if batch_size > 1:
            results["train"] = measure_median_ms(steps.train)
            results["peak_mb"] = get_peak_mb()
        results["infer"] = measure_median_ms(steps.create_inference())
    results.setdefault("peak_mb", get_peak_mb())
    return results


def format_time_cells(key: str, results: Mapping[str, float], baselines: Sequence[Mapping[str, float]]) -> list[str]:
    """Return the time under `key`, the fastest baseline's, and their ratio. What was not measured is blank."""
    if key not in results:
        return ["", "", ""]
    if not baselines:
        return [f"{results[key]:.1f}", "", ""]
    baseline_ms = min(baseline[key] for baseline in baselines)
    return [f"{results[key]:.1f}", f"{baseline_ms:.1f}", f"{baseline_ms / results[key]:.2f}x"]


def main() -> None:
    """Print one row per network and size."""
    parser = create_argument_parser(__doc__)
    parser.add_argument("networks", nargs="*")
    parser.add_argument("--batch_size", type=int)
    parser.add_argument("--num_point", type=int)
    parser.add_argument("--precision", default="float32")
    arguments = parser.parse_args()
    if arguments.child:
        name, batch_size, point_count, variant = arguments.child
        print(json.dumps(measure_network(name, int(batch_size), int(point_count), variant)))
        return
    rows = [
        (name, arguments.batch_size or batch_size, arguments.num_point or point_count)
        for name, batch_size, point_count in ROWS
        if name in arguments.networks or not arguments.networks
    ]
    print_table_header(
        ["Network, B x N", "Train ms", "Baseline", "Ratio", "Infer ms", "Baseline", "Ratio", "Peak MB", "Baseline"]
    )
    for name, batch_size, point_count in dict.fromkeys(rows):
        measure_variant = partial(run_in_subprocess, __spec__.name, name, batch_size, point_count)
        results = measure_variant(arguments.precision)
        baselines = [] if name == "cacnn_lite" else [measure_variant(variant) for variant in BASELINE_VARIANTS]
        time_cells = format_time_cells("train", results, baselines) + format_time_cells("infer", results, baselines)
        baseline_peak_mb = min((baseline["peak_mb"] for baseline in baselines), default="")
        print_table_row([f"{name}, {batch_size} x {point_count}", *time_cells, results["peak_mb"], baseline_peak_mb])


if __name__ == "__main__":
    main()
