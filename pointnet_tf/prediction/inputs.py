"""The inputs of `predict` and `explain`: files, directories and arrays."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pointnet_tf.config.base import expand_path, is_path
from pointnet_tf.console import logger
from pointnet_tf.datasets.discovery import list_input_files
from pointnet_tf.errors import UserError
from pointnet_tf.io.cloud import Cloud
from pointnet_tf.io.columns import ColumnHints
from pointnet_tf.io.read import read_array, read_clouds
from pointnet_tf.io.run_files import RESULT_TAG
from pointnet_tf.preprocessing.base import Preprocessor

type Input = Path | np.ndarray


def expand_inputs(inputs: Any) -> list[Input]:
    """Return each file and array [N, K] of a path, a directory, an array [N, K] or [B, N, K], or a list of those."""
    if is_path(inputs):
        path = expand_path(inputs)
        return _exclude_earlier_results(list_input_files(path)) if path.is_dir() else [path]
    if isinstance(inputs, Sequence) and inputs and (is_path(inputs[0]) or np.ndim(inputs[0]) > 1):
        return [entry for item in inputs for entry in expand_inputs(item)]
    array = np.asarray(inputs)
    return list(array) if array.ndim == 3 else [array]


def is_single_input(inputs: Any) -> bool:
    """Return whether `inputs` is one file or one array [N, K], rather than a directory, a batch or a list."""
    if is_path(inputs):
        return expand_path(inputs).is_file()
    return not is_path(inputs[0]) and np.ndim(inputs[0]) <= 1


def _exclude_earlier_results(paths: Sequence[Path]) -> list[Input]:
    """Exclude NAME_pred files whose input NAME is among `paths` too."""
    input_stems = {stem for path in paths for stem in (path.stem, _get_qualified_stem(path))}
    results = {
        path for path in paths if path.stem.removesuffix(RESULT_TAG) in input_stems and path.stem.endswith(RESULT_TAG)
    }
    if results:
        logger.info(f"Skipping {len(results)} earlier results, such as {min(results)}; name a file to predict it")
    return [path for path in paths if path not in results]


def _get_qualified_stem(path: Path) -> str:
    return f"{path.stem}_{path.suffix[1:]}"


def create_result_stems(inputs: Sequence[Input]) -> list[str]:
    """Name each result after its input. Where names collide in any letter case, add the suffix, and then a number."""
    paths = [entry if isinstance(entry, Path) else Path(f"array_{index}") for index, entry in enumerate(inputs)]
    stem_counts = Counter(path.stem.lower() for path in paths)
    last_numbers: Counter[str] = Counter()
    used_stems = set()
    stems = []
    for path in paths:
        stem = base_stem = path.stem if stem_counts[path.stem.lower()] == 1 else _get_qualified_stem(path)
        while stem.lower() in used_stems:
            last_numbers[base_stem.lower()] += 1
            stem = f"{base_stem}_{last_numbers[base_stem.lower()] + 1}"
        used_stems.add(stem.lower())
        stems.append(stem)
    return stems


class InputReader:
    """Reads inputs for the model of `preprocessor`, and logs once per file type which axis is taken to be vertical."""

    def __init__(self, preprocessor: Preprocessor) -> None:
        self.preprocessor = preprocessor
        card = preprocessor.card
        channels = (*card.channels[:3], *preprocessor.field_names)
        self.hints = ColumnHints(explicit=preprocessor.settings.columns, trained=card.columns, channels=channels)
        self._logged_suffixes: set[str] = set()

    def read(self, entry: Input, input_index: int) -> list[Cloud]:
        """Return the clouds of one of `expand_inputs`, each with its `up_axis` set."""
        if isinstance(entry, Path):
            clouds = read_clouds(entry, self.hints)
            self._log_up_axis(entry.suffix.lower(), clouds[0])
        else:
            clouds = [read_array(f"array {input_index}", entry, self.hints)]
        return [cloud.replace(up_axis=self.preprocessor.get_file_up_axis(cloud)) for cloud in clouds]

    def read_single_cloud(self, inputs: Any) -> Cloud:
        """Return the cloud of a file or array that must contain exactly one."""
        entries = expand_inputs(inputs)
        clouds = self.read(entries[0], 0)
        if len(entries) > 1 or len(clouds) > 1:
            raise UserError(f"expected one cloud, but {clouds[0].source} is one of several; pass them one at a time")
        return clouds[0]

    def _log_up_axis(self, suffix: str, cloud: Cloud) -> None:
        if self.preprocessor.settings.up_axis or suffix in self._logged_suffixes:
            return
        self._logged_suffixes.add(suffix)
        card = self.preprocessor.card
        up_axis = self.preprocessor.get_file_up_axis(cloud)
        is_like_training = up_axis == (card.files_up_axis or card.up_axis)
        reason = "like the training data" if is_like_training else "as is usual for that format"
        logger.info(f"Assuming {up_axis} is up in {suffix} files, {reason}; see --up_axis")
