"""The loss and accuracy curves of a training run."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from pointnet_tf.reports.figures import create_figure

# For each subplot, the legend entry of each key of the history.
_CURVE_LABELS = {
    "loss": {"loss": "training loss", "val_loss": "validation loss"},
    "metric": {"accuracy": "training accuracy", "val_accuracy": "validation accuracy", "val_miou": "validation mIoU"},
}


def plot_curves(path: Path, history: Sequence[Mapping[str, float]]) -> None:
    """Plot the rows of metrics.jsonl, one per epoch. A key that a row is missing omits that point."""
    with create_figure(path, 9, 3.4) as figure:
        for axes, (title, labels) in zip(figure.subplots(1, len(_CURVE_LABELS)), _CURVE_LABELS.items(), strict=True):
            for key, label in labels.items():
                if rows := [row for row in history if key in row]:
                    axes.plot([row["epoch"] + 1 for row in rows], [row[key] for row in rows], ".-", label=label)
            axes.set(xlabel="epoch", ylabel=title)
            axes.locator_params(axis="x", integer=True)
            axes.grid(alpha=0.3)
            axes.legend(frameon=False)
