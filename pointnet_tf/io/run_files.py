"""The files that one command writes and others must recognize."""

import json
from pathlib import Path
from typing import Any

from pointnet_tf.migrations import migrate_run_config

MODEL_FILE_NAME = "model.keras"
CONFIG_FILE_NAME = "config.json"
CHECKPOINT_DIRECTORY_NAME = "resume"
RESULT_TAG = "_pred"  # Ends the stem of each result of `predict` in an output directory.
_REQUIRED_KEYS = {"format_version", "settings", "card"}


def read_run_config(run_directory: Path) -> dict[str, Any] | None:
    """Return a run's config.json in the current format, or None if there is none or another program wrote it."""
    try:
        config = json.loads((run_directory / CONFIG_FILE_NAME).read_bytes())
    except FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError:
        return None
    if not isinstance(config, dict) or not config.keys() >= _REQUIRED_KEYS:
        return None
    return migrate_run_config(config)
