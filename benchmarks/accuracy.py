"""Train and evaluate CACNN, its ablations and PointNet on the same data, splits and epochs, and print the table.

    python -m benchmarks.accuracy parts RUNS --data hdf5_data --batch_size 16 ...

Flags after the directory RUNS go to every `pointnet train`. Finished runs are kept, and interrupted ones resume.
"""

import json
import statistics
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.timing import create_argument_parser, print_table_header, print_table_row


class Row(NamedTuple):
    """The flags of one row of the table, and whether it runs with every seed or only the first."""

    flags: str
    uses_all_seeds: bool = True


ROWS = {
    "parts": {
        "cacnn": Row("--model cacnn"),
        "pointnet_part_seg": Row("--model pointnet_part_seg"),
        "cacnn_lite": Row("--model cacnn_lite"),
        "attention_only": Row("--model cacnn --nocontext", uses_all_seeds=False),
        "one_head_no_residual": Row("--model cacnn --heads 1 --noresidual", uses_all_seeds=False),
        "no_residual": Row("--model cacnn --noresidual", uses_all_seeds=False),
    },
    "scenes": {
        "cacnn": Row("--model cacnn"),
        "pointnet_sem_seg": Row("--model pointnet_sem_seg"),
        "cacnn_lite": Row("--model cacnn_lite"),
    },
}


def run_command(*arguments: object) -> None:
    """Run `pointnet` in a new process, without its standard output."""
    subprocess.run([sys.executable, "-m", "pointnet_tf", *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)


def train_and_evaluate(run_directory: Path, flags: Sequence[str]) -> dict[str, Any]:
    """Return the run's metrics.json, after training and evaluating it if that file does not exist."""
    metrics_path = run_directory / "dump" / "metrics.json"
    if not metrics_path.exists():
        resume_flags = ["--resume"] if (run_directory / "resume").exists() else []
        run_command("train", "--log_dir", run_directory, *flags, *resume_flags)
        run_command("evaluate", "--model_path", run_directory, "--dump_dir", metrics_path.parent)
    return json.loads(metrics_path.read_text())


def compute_miou_percent(metrics: dict[str, Any], categories: Sequence[str] | None) -> float:
    """Return a run's mIoU or, for parts, that of the shapes of some `categories`."""
    if not categories:
        return 100 * metrics["miou"]
    rows = [metrics["per_category"][name] for name in categories]
    return 100 * statistics.fmean([row["miou"] for row in rows], [row["count"] for row in rows])


def main() -> None:
    """Print one row per network or ablation."""
    parser = create_argument_parser(__doc__)
    parser.add_argument("task", choices=ROWS)
    parser.add_argument("runs_directory", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rows", nargs="+", help="Default: all.")
    parser.add_argument("--categories", nargs="+", help="Parts: also give the mIoU of these alone.")
    arguments, train_flags = parser.parse_known_args()
    category_subsets: dict[str, list[str] | None] = {"mIoU": None}
    if arguments.categories:
        category_subsets[" and ".join(arguments.categories)] = arguments.categories
    print_table_header(["Row", "Accuracy", *(f"{title} (each seed)" for title in category_subsets)])
    for name in arguments.rows or ROWS[arguments.task]:
        row = ROWS[arguments.task][name]
        runs = []
        for seed in range(arguments.seeds if row.uses_all_seeds else 1):
            flags = [*row.flags.split(), "--seed", str(seed), *train_flags]
            runs.append(train_and_evaluate(arguments.runs_directory / f"{name}_{seed}", flags))
        cells = [name, f"{100 * statistics.mean(metrics['accuracy'] for metrics in runs):.1f}"]
        for categories in category_subsets.values():
            mious = [compute_miou_percent(metrics, categories) for metrics in runs]
            per_seed = ", ".join(f"{miou:.1f}" for miou in mious)
            cells.append(f"{statistics.mean(mious):.1f} ({per_seed})")
        print_table_row(cells)


if __name__ == "__main__":
    main()
