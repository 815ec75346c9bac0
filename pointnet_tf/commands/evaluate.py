"""`pointnet evaluate`: a model's metrics on data that it was not trained on, and the reference's reports."""

import math
import os
from collections.abc import Sequence
from typing import Any

from pointnet_tf.card import ModelCard
from pointnet_tf.commands.load_model import ModelSource, find_keras_file, list_model_files, load_backend
from pointnet_tf.config.base import expand_path, is_path
from pointnet_tf.config.commands import EvaluateSettings
from pointnet_tf.config.groups import InputSettings
from pointnet_tf.console import logger
from pointnet_tf.datasets.registry import IN_MEMORY, get_data_identity, open_dataset, validate_dataset_options
from pointnet_tf.datasets.room_splits import AREAS
from pointnet_tf.datasets.splits import select_evaluation_records
from pointnet_tf.errors import UserError
from pointnet_tf.io.run_files import read_run_config
from pointnet_tf.prediction.backend import Backend
from pointnet_tf.prediction.evaluation import evaluate_dataset
from pointnet_tf.prediction.voting import VotingBackend
from pointnet_tf.reports.base_report import Fold, Report
from pointnet_tf.reports.dump_directory import open_dump_directory
from pointnet_tf.reports.registry import REPORTS, check_task_options
from pointnet_tf.reports.training_log import format_namespace
from pointnet_tf.tasks.metrics import Metric
from pointnet_tf.tasks.registry import TASKS

_TEST_SPLIT_NAMES = ("test_area", "test_rooms")


def evaluate(model_path: ModelSource | None = None, **options: Any) -> dict[str, Any]:
    """Evaluate a model, and write its reports into `dump_dir`, where they replace only an earlier evaluation's.

    Args:
        model_path: A Keras model, or the path of a `.keras` file, run directory, TF1 checkpoint or export.
        **options: The flags of `pointnet evaluate`. `data` may also be arrays, as for `train`.

    Returns:
        The contents of metrics.json.
    """
    settings = EvaluateSettings(model_path=model_path, **options)
    fold_settings = _list_fold_settings(settings)
    backends = [load_backend(entry.model_path, gpu=settings.gpu) for entry in fold_settings]
    _validate_models(settings, [backend.card for backend in backends])
    folds = list(map(_open_fold, fold_settings, backends, strict=True))

    data_paths = [path for fold in folds for path in fold.list_input_paths()]
    model_paths = [path for entry in fold_settings for path in list_model_files(entry.model_path)]
    with open_dump_directory(expand_path(settings.dump_dir), data_paths, model_paths) as dump:
        report = REPORTS[backends[0].card.task](settings, folds, dump)
        dump.check_replaceable(report.list_output_paths())
        report.log(_format_settings(settings, report.card), "Model restored.")
        return report.finish(_evaluate_folds(settings, folds, report))


def _list_fold_settings(settings: EvaluateSettings) -> list[EvaluateSettings]:
    """Return `settings`, or for `--test_area all` those of each area."""
    if settings.test_area != "all":
        return [settings]
    if not is_path(settings.model_path):
        raise UserError("--test_area all needs one model per area; pass the run directory, or a path with {area}")
    pattern = os.fspath(settings.model_path)
    if "{area}" not in pattern:
        pattern = os.path.join(pattern, "Area_{area}")
    return [settings.replace(model_path=pattern.replace("{area}", area), test_area=area) for area in AREAS]


def _validate_models(settings: EvaluateSettings, cards: Sequence[ModelCard]) -> None:
    check_task_options(settings, cards[0].task)
    for card in cards:
        if settings.model not in (None, card.network):
            raise UserError(f"{settings.model_path} contains {card.network}, not {settings.model}; omit --model")
        if (card.task, card.class_names) != (cards[0].task, cards[0].class_names):
            raise UserError(f"the folds' models in {settings.model_path} have different classes; evaluate each alone")
    if settings.no_clutter and "clutter" not in cards[0].class_names:
        raise UserError("--no_clutter needs a model with a class called clutter; omit it")


def _open_fold(explicit_settings: EvaluateSettings, backend: Backend) -> Fold:
    """Return the data that one model is evaluated on, and apply `--num_point` to its card."""
    card = backend.card
    settings, trained_names = _inherit_run_settings(explicit_settings, card)
    if settings.data is not None:
        settings = settings.apply_defaults({"task": card.task})
    dataset = open_dataset(settings, [card.task], model_card=card)
    if dataset.card.task != card.task:
        raise UserError(
            f"the model is for {card.task}, but --data is {dataset.description}, for {dataset.card.task}; "
            "name other data"
        )
    validate_dataset_options(dataset, explicit_settings)
    split = settings.split or ("validation" if explicit_settings.validation_split else None)
    records, description = select_evaluation_records(dataset, settings, split, card.training_digests, trained_names)
    if not records:
        raise UserError(f"there is nothing to evaluate in the {description} of {dataset.description}; see --data")
    logger.info(f"Evaluating the {description}: {len(records)} clouds of {dataset.description}")

    if "num_point" in explicit_settings.model_fields_set:
        backend.card = card.replace(num_point=settings.num_point, sample_size=settings.num_point)
    return Fold(backend, dataset, records, settings)


def _read_own_run_config(model_path: ModelSource, card: ModelCard) -> dict[str, Any] | None:
    """Return the config.json beside the model, if it is that of the run that trained this model."""
    keras_file = find_keras_file(expand_path(model_path)) if is_path(model_path) else None
    config = read_run_config(keras_file.parent) if keras_file else None
    if not config:
        return None
    run_card = ModelCard.from_json(config["card"]).replace(unfinished_steps=card.unfinished_steps)
    return config if run_card.to_json() == card.to_json() else None


def _inherit_run_settings(settings: EvaluateSettings, card: ModelCard) -> tuple[EvaluateSettings, Sequence[str]]:
    """Return `settings` with the run's data and split as defaults, and any names of the run's training clouds."""
    config = _read_own_run_config(settings.model_path, card)
    if not config:
        return settings, ()
    run_settings = config["settings"]
    run_data = run_settings.get("data")
    if settings.data is None and run_data == IN_MEMORY:
        raise UserError(f"{settings.model_path} was trained on arrays; name the data to evaluate with --data")
    data_identity = get_data_identity(settings.data)
    is_own_data = data_identity != IN_MEMORY and data_identity in (None, run_data)

    # Only the card of a model without digests, from an earlier release, does not store how to read the labels.
    names = [] if card.training_digests else ["label_field", "ignore_labels"]
    if is_own_data:
        names += ["data", "seed", "validation_split", *InputSettings.model_fields]
        if settings.model_fields_set.isdisjoint(_TEST_SPLIT_NAMES):
            names += _TEST_SPLIT_NAMES
    defaults = {name: run_settings[name] for name in names if run_settings.get(name)}
    # Files keep their names when their directory moves, but the names of arrays identify nothing.
    has_stable_names = IN_MEMORY not in (data_identity, run_data)
    return settings.apply_defaults(defaults), config.get("trained_on", ()) if has_stable_names else ()


def _format_settings(settings: EvaluateSettings, card: ModelCard) -> str:
    values = dict(settings)
    for name in ("ignore_labels", "test_rooms", "columns"):
        values[name] = ",".join(values[name]) if values[name] else None
    if "seed" not in settings.model_fields_set:  # Its default may be the run's.
        del values["seed"]
    scalars = {name: value for name, value in values.items() if isinstance(value, str | int | float | os.PathLike)}
    return format_namespace(scalars | {"model": card.network, "num_point": card.num_point})


def _evaluate_folds(settings: EvaluateSettings, folds: Sequence[Fold], report: Report) -> Metric:
    """Pass every evaluated cloud to `report`, and return the metric over all folds."""
    card = report.card
    metric = TASKS[card.task].metric_class(card, folds[0].dataset.ignored_classes, settings.batch_size)
    excluded_classes = [card.class_names.index("clutter")] if settings.no_clutter else []
    sampling_seed = settings.seed if settings.protocol == "sampled" else None
    for fold_index, fold in enumerate(folds):
        backend = VotingBackend(fold.backend, settings.num_votes) if settings.num_votes > 1 else fold.backend
        for evaluated in evaluate_dataset(backend, fold.dataset, metric, excluded_classes, sampling_seed):
            if not math.isfinite(evaluated.output.loss_sum):
                raise UserError(f"the model's logits for {evaluated.cloud.name} are NaN or infinite; retrain it")
            report.add_cloud(fold_index, evaluated)
    if not metric.count_clouds():
        raise UserError("the evaluated data has no label that is not missing or ignored; see --data and --split")
    return metric
