"""The files that `explain` writes. They replace an earlier explanation's, together, and nothing else."""

import hashlib
import json
from pathlib import Path

from pointnet_tf.card import Axis
from pointnet_tf.errors import UserError, summarize_error
from pointnet_tf.io.atomic_write import write_json
from pointnet_tf.io.cloud import Cloud
from pointnet_tf.io.output_paths import OutputPathValidator
from pointnet_tf.io.ply_output import write_ply
from pointnet_tf.networks.critical_points import Explanation
from pointnet_tf.reports.file_transaction import FileTransaction
from pointnet_tf.reports.plots import Panel, plot_clouds

RESULT_FILE_NAMES = ("critical.ply", "upper_bound.ply", "explanation.png")
MANIFEST_FILE_NAME = ".explain_manifest.json"  # The SHA-256 digest of each result. Other contents are the user's.


class ExplanationDirectory:
    """The `--output` directory of `explain`.

    Args:
        path: The directory, which need not exist.
        validator: Knows the command's inputs and `--overwrite`.
    """

    def __init__(self, path: Path, validator: OutputPathValidator) -> None:
        self.path = path
        self.validator = validator
        self.result_paths = [path / name for name in RESULT_FILE_NAMES]
        self.manifest_path = path / MANIFEST_FILE_NAME

    def check_replaceable(self) -> None:
        """Raise `UserError` unless each result is absent, or is an earlier one that `--overwrite` may replace."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"--output {self.path} is a file; name a directory")
        for path in self.result_paths:
            self.validator.check(path)
        digests = self._read_manifest()
        for path in self.result_paths:
            if path.exists() and not (path.is_file() and _compute_digest(path) == digests.get(path.name)):
                raise UserError(
                    f"{path} is not a result of an earlier explain, or was edited, so it is not replaced; "
                    "move it, or choose another --output"
                )

    def write(self, explanation: Explanation, critical: Cloud, upper_bound: Cloud, up_axis: Axis) -> None:
        """Write the clouds `critical` and `upper_bound`, and a plot of `explanation` with `up_axis` vertical."""
        shapes = {
            "input": explanation.points,
            "critical points": explanation.critical,
            "upper-bound shape": explanation.upper_bound,
        }
        panels = [Panel(f"{title} ({len(points):,})", points[:, :3]) for title, points in shapes.items()]
        try:
            with FileTransaction() as transaction:
                staged_paths = [transaction.stage(path) for path in self.result_paths]
                critical_path, upper_bound_path, plot_path = staged_paths
                write_ply(critical_path, critical)
                write_ply(upper_bound_path, upper_bound)
                plot_clouds(plot_path, panels, up_axis, share_axes=True)
                digests = {path.name: _compute_digest(path) for path in staged_paths}
                write_json(transaction.stage(self.manifest_path), digests)
                self.check_replaceable()  # Files may have appeared during the computation.
                transaction.commit([self.manifest_path, *self.result_paths])
        except OSError as error:
            raise UserError(f"cannot write to {self.path}: {error.strerror or summarize_error(error)}") from error

    def _read_manifest(self) -> dict[str, str]:
        if not self.manifest_path.exists():
            return {}
        try:
            return dict(json.loads(self.manifest_path.read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise UserError(f"{self.manifest_path} is corrupt; delete it, or choose another --output") from error


def _compute_digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
