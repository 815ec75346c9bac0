"""Plot the test accuracy in log_train.txt files, of this project or the reference, over the first one's epochs.

python -m benchmarks.curves OUT.png TITLE=LOG [TITLE=LOG ...]
"""

import re
from pathlib import Path

import numpy as np

from benchmarks.timing import create_argument_parser, print_table_header, print_table_row
from pointnet_tf.reports.figures import create_figure


def read_accuracies(log_path: Path) -> np.ndarray:
    """Return the test accuracy after each epoch, in percent."""
    return 100 * np.array(re.findall(r"^eval accuracy: (\S+)", log_path.read_text(), re.MULTILINE), float)


def main() -> None:
    """Write the plot, and print each run's final accuracy."""
    parser = create_argument_parser(__doc__)
    parser.add_argument("output_path", type=Path)
    parser.add_argument("logs", nargs="+")
    arguments = parser.parse_args()
    log_paths = dict(entry.split("=", 1) for entry in arguments.logs)
    curves = {title: read_accuracies(Path(path)) for title, path in log_paths.items()}
    epoch_count = len(next(iter(curves.values())))
    print_table_header(["Run", f"Epoch {epoch_count}", "Mean of the last ten"])
    with create_figure(arguments.output_path, 7, 3.6) as figure:
        axes = figure.subplots()
        for title, all_accuracies in curves.items():
            accuracies = all_accuracies[:epoch_count]
            axes.plot(np.arange(len(accuracies)) + 1, accuracies, label=title)
            print_table_row([title, f"{accuracies[-1]:.1f}", f"{accuracies[-10:].mean():.1f}"])
        axes.set(xlabel="epoch", ylabel="test accuracy, %")
        axes.grid(alpha=0.3)
        axes.legend(frameon=False)


if __name__ == "__main__":
    main()
