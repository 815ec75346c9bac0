"""Where each prediction is written. An input is never replaced, and an earlier result only on request."""

import dataclasses
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pointnet_tf.config.base import expand_path
from pointnet_tf.config.commands import PredictSettings
from pointnet_tf.errors import UserError
from pointnet_tf.io.atomic_write import write_csv, write_lines
from pointnet_tf.io.las_output import check_not_copc
from pointnet_tf.io.output_paths import OutputPathValidator
from pointnet_tf.io.run_files import RESULT_TAG
from pointnet_tf.prediction.inputs import Input, create_result_stems
from pointnet_tf.prediction.results import Prediction

TABLE_SUFFIXES = (".csv", ".jsonl")  # One file with a classifier's results for all inputs.
_FILE_SUFFIX = re.compile(r"\.[a-z]\w{1,4}")


@dataclasses.dataclass(frozen=True)
class OutputPaths:
    """The files of one cloud's result and preview. Each is None if it is not requested."""

    result: Path | None
    preview: Path | None


class PredictionWriter:
    """Interprets `--output` as one file, a table of all results, or a directory.

    Args:
        inputs: All inputs of the call.
        settings: The call's settings.
        prediction_class: The type of the model's results.
        model_paths: The model's own files, which are never replaced either.
    """

    def __init__(
        self,
        inputs: Sequence[Input],
        settings: PredictSettings,
        prediction_class: type[Prediction],
        model_paths: Sequence[Path] = (),
    ) -> None:
        self.has_previews = settings.preview
        self.stems = create_result_stems(inputs)
        self.default_suffix = prediction_class.get_default_suffix(settings)
        input_paths = [entry for entry in inputs if isinstance(entry, Path)]
        self.validator = OutputPathValidator([*input_paths, *model_paths], settings.overwrite)
        self.table_rows: list[dict[str, Any]] = []
        self._planned_paths: set[str] = set()

        self.file: Path | None = None
        self.table: Path | None = None
        self.directory: Path | None = None
        if settings.output:
            self._interpret_output(expand_path(settings.output), prediction_class, len(inputs))

    def _interpret_output(self, output: Path, prediction_class: type[Prediction], input_count: int) -> None:
        suffix = "" if output.is_dir() else output.suffix.lower()
        table_suffixes = TABLE_SUFFIXES if prediction_class.is_one_row else ()
        if suffix in prediction_class.suffixes:
            if input_count > 1:
                raise UserError(f"{input_count} inputs cannot be written to the one file {output}; name a directory")
            check_not_copc(output)
            self.file = output
        elif suffix in table_suffixes:
            self.validator.check(output)
            self.table = output
        elif output.is_file() or _FILE_SUFFIX.fullmatch(suffix):
            file_types = " ".join([*prediction_class.suffixes, *table_suffixes])
            raise UserError(
                f"--output must be a directory or, for this model, a file of type {file_types}; not {output}"
            )
        else:
            self.directory = output

    def plan_paths(self, input_index: int, cloud_index: int | None) -> OutputPaths:
        """Return the checked paths of one cloud. `cloud_index` numbers the clouds of a file that has several."""
        tag = "" if cloud_index is None else f"_{cloud_index}"
        if self.file:
            path = self.file.with_stem(self.file.stem + tag)
        else:
            directory = self.table.parent if self.table else self.directory or Path()
            path = directory / f"{self.stems[input_index]}{tag}{RESULT_TAG}{self.default_suffix}"
            # Cloud 1 of a.h5 and the file a_1.ply would have the same name.
            while str(path).lower() in self._planned_paths:
                path = path.with_name(f"_{path.name}")
            self._planned_paths.add(str(path).lower())
        paths = OutputPaths(
            result=path if self.file or self.directory else None,
            preview=path.with_suffix(".png") if self.has_previews else None,
        )
        for planned_path in filter(None, (paths.result, paths.preview)):
            self.validator.check(planned_path)
        return paths

    def write(self, prediction: Prediction, paths: OutputPaths) -> None:
        """Write one result, or keep it for the table."""
        if paths.result:
            prediction.write(paths.result)
        if self.table:
            self.table_rows.append(prediction.to_json())

    def write_table(self) -> None:
        """Write the table of all results, if `--output` names one."""
        if not self.table or not self.table_rows:
            return
        if self.table.suffix.lower() == ".jsonl":
            write_lines(self.table, map(json.dumps, self.table_rows))
            return
        keys = ["file", "num_points", "label", "probability"]
        embedding_size = len(self.table_rows[0].get("embedding", ()))
        header = keys + [f"embedding{index}" for index in range(embedding_size)]
        rows = ([*map(row.get, keys), *row.get("embedding", ())] for row in self.table_rows)
        write_csv(self.table, [header, *rows])
