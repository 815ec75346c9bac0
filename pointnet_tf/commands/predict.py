"""`pointnet predict`: a model on the user's own files and arrays."""

import dataclasses
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pointnet_tf.card import Axis, ModelCard
from pointnet_tf.commands.load_model import ModelSource, list_model_files, load_backend, load_card
from pointnet_tf.config.base import is_path
from pointnet_tf.config.commands import PredictSettings
from pointnet_tf.config.groups import InputSettings
from pointnet_tf.console import logger
from pointnet_tf.errors import UserError
from pointnet_tf.io.cloud import Cloud
from pointnet_tf.io.run_files import CONFIG_FILE_NAME
from pointnet_tf.prediction.inference import READ_AHEAD_POINT_COUNT, InferenceInput, infer_clouds
from pointnet_tf.prediction.inputs import Input, InputReader, expand_inputs, is_single_input
from pointnet_tf.prediction.results import Prediction, get_prediction_class
from pointnet_tf.prediction.writer import OutputPaths, PredictionWriter
from pointnet_tf.preprocessing.objects import ObjectPreprocessor
from pointnet_tf.reports.previews import plot_prediction
from pointnet_tf.tasks.decoding import find_category_index
from pointnet_tf.tasks.registry import create_preprocessor


class BatchError(UserError):
    """Some inputs failed. `errors` are their messages, and `predictions` the results of the others."""

    def __init__(self, errors: Sequence[str], predictions: Sequence[Prediction]) -> None:
        super().__init__(f"{len(errors)} of {len(errors) + len(predictions)} inputs failed, first: {errors[0]}")
        self.errors = list(errors)
        self.predictions = list(predictions)


@dataclasses.dataclass(frozen=True)
class _PreparedCloud:
    cloud: Cloud
    point_indices: np.ndarray
    inference_input: InferenceInput
    output_paths: OutputPaths


class Predictor:
    """A model that is set up once for many calls of `predict`.

    Args:
        model: A Keras model, or the path of a `.keras` file, run directory, TF1 checkpoint or export.
        frozen: Copy the weights as they are now, which is fastest. Otherwise later changes to them take effect.
        gpu: Use only this GPU.
    """

    def __init__(self, model: ModelSource, frozen: bool = True, gpu: int | None = None) -> None:
        self.backend = load_backend(model, frozen=frozen, gpu=gpu)
        self.model_paths = list_model_files(model)
        self.model_paths += [path.with_name(CONFIG_FILE_NAME) for path in self.model_paths if path.suffix == ".keras"]
        self.prediction_class = get_prediction_class(self.backend.card)

    def __call__(self, inputs: Any, **options: Any) -> Any:
        """Predict `inputs`. See `predict`."""
        results = list(self.iterate_predictions(expand_inputs(inputs), PredictSettings(**options)))
        predictions = [result for result in results if isinstance(result, Prediction)]
        errors = [result for result in results if isinstance(result, UserError)]
        if errors and len(results) == 1:
            raise errors[0]
        if errors:
            raise BatchError([str(error) for error in errors], predictions)
        return predictions[0] if len(predictions) == 1 and is_single_input(inputs) else predictions

    def iterate_predictions(
        self, inputs: Sequence[Input], settings: PredictSettings
    ) -> Iterator[Prediction | UserError]:
        """Yield each cloud's prediction or error, in order, and write the results as they are computed."""
        if settings.embedding and not self.prediction_class.is_one_row:
            raise UserError("--embedding is for classifiers, and this model labels points; omit it")
        writer = PredictionWriter(inputs, settings, self.prediction_class, self.model_paths)
        pending: list[_PreparedCloud | UserError] = []
        pending_point_count = 0
        for prepared in self._prepare_inputs(inputs, settings, writer):
            pending.append(prepared)
            pending_point_count += 0 if isinstance(prepared, UserError) else len(prepared.cloud)
            if pending_point_count >= READ_AHEAD_POINT_COUNT:
                yield from self._predict_prepared(pending, settings, writer)
                pending = []
                pending_point_count = 0
        yield from self._predict_prepared(pending, settings, writer)
        writer.write_table()

    def _prepare_inputs(
        self, inputs: Sequence[Input], settings: PredictSettings, writer: PredictionWriter
    ) -> Iterator[_PreparedCloud | UserError]:
        card = self.backend.card
        category = find_category_index(card, settings.category, self.backend.takes_category)
        preprocessor = create_preprocessor(card, settings)
        reader = InputReader(preprocessor)
        for input_index, entry in enumerate(inputs):
            try:
                clouds = reader.read(entry, input_index)
            except UserError as error:
                yield error
                continue
            for cloud_index, cloud in enumerate(clouds):
                try:
                    output_paths = writer.plan_paths(input_index, cloud_index if len(clouds) > 1 else None)
                    arrays = preprocessor.prepare(cloud)
                except UserError as error:
                    yield error
                    continue
                inference_input = InferenceInput(preprocessor.list_segments(arrays), category)
                yield _PreparedCloud(cloud, arrays["point_indices"], inference_input, output_paths)

    def _predict_prepared(
        self, pending: Sequence[_PreparedCloud | UserError], settings: PredictSettings, writer: PredictionWriter
    ) -> Iterator[Prediction | UserError]:
        inference_inputs = [prepared.inference_input for prepared in pending if isinstance(prepared, _PreparedCloud)]
        outputs = iter(infer_clouds(self.backend, inference_inputs))
        for prepared in pending:
            if isinstance(prepared, UserError):
                yield prepared
                continue
            prediction = self.prediction_class.from_output(
                self.backend.card, prepared.cloud, prepared.point_indices, next(outputs), settings
            )
            try:
                writer.write(prediction, prepared.output_paths)
                if prepared.output_paths.preview:
                    plot_prediction(prepared.output_paths.preview, prediction)
            except UserError as error:
                yield error
            else:
                yield prediction


def predict(model: ModelSource, inputs: Any, **options: Any) -> Any:
    """Classify clouds, or label their points, with the preprocessing that the model was trained with.

    Args:
        model: A Keras model, or the path of a `.keras` file, run directory, TF1 checkpoint or export.
        inputs: A file, a directory, an array [N, K] or [B, N, K], or a list of files or arrays.
        **options: The flags of `pointnet predict`.

    Returns:
        A `ClassPrediction` or `PointPrediction` for one file or array [N, K], and otherwise a list of them.

    Raises:
        BatchError: If some of several inputs fail, after the others are done.
    """
    gpu = PredictSettings(**options).gpu
    return Predictor(model, frozen=is_path(model), gpu=gpu)(inputs, **options)


def print_predictions(model: str, files: Sequence[str], **options: Any) -> None:
    """Run the command: print one line per cloud. A file that fails does not stop the others, but is an error."""
    settings = PredictSettings(**options)
    inputs = expand_inputs(files)
    predictor = Predictor(model, gpu=settings.gpu)
    # Without an output file, an embedding can be shown only as JSON.
    is_json = settings.print_json or (settings.embedding and not settings.output)
    success_count = 0
    errors = []
    for result in predictor.iterate_predictions(inputs, settings):
        if isinstance(result, Prediction):
            print(json.dumps(result.to_json()) if is_json else f"{result.file}: {result}")
            success_count += 1
            continue
        errors.append(result)
        if len(inputs) > 1:
            logger.error(f"error: {result}")
    if len(inputs) == 1 and len(errors) == 1:
        raise errors[0]
    if errors:
        raise UserError(f"{len(errors)} of {success_count + len(errors)} inputs failed, first: {errors[0]}")
    if not settings.output and not predictor.prediction_class.is_one_row:
        logger.info("These are counts of points; write each point's label with --output")


def preprocess(model: ModelSource | ModelCard, cloud: Any, up_axis: Axis | None = None, **options: Any) -> np.ndarray:
    """Return an object as `predict` passes it to the network, and as the exports take it: float32 [N, K].

    Args:
        model: As for `predict`, or a card.
        cloud: A file or an array [N, K].
        up_axis: The vertical axis of `cloud`.
        **options: `columns`, `units` or `channel_ranges`.
    """
    card = model if isinstance(model, ModelCard) else load_card(model)
    preprocessor = create_preprocessor(card, InputSettings(up_axis=up_axis, **options))
    if not isinstance(preprocessor, ObjectPreprocessor):
        raise UserError("preprocess is for whole objects; the network receives a scene one block at a time")
    arrays = preprocessor.prepare(InputReader(preprocessor).read_single_cloud(cloud))
    return arrays["points"] if preprocessor.has_point_labels else preprocessor.list_segments(arrays)[0].load_points()
