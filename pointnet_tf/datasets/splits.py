"""What is trained on, and what is validated or evaluated."""

import dataclasses
import functools
import hashlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

from pointnet_tf.card import IGNORED
from pointnet_tf.config.groups import DataSettings
from pointnet_tf.console import logger
from pointnet_tf.datasets.copies import find_copies, find_copy_groups, get_digest, get_quarter_suffix
from pointnet_tf.datasets.labels import escape_name
from pointnet_tf.datasets.matching import ClassMatcher
from pointnet_tf.datasets.spec import TEST, TRAIN, VALIDATION, DatasetRecord, DatasetSpec
from pointnet_tf.errors import UserError, format_names
from pointnet_tf.preprocessing.blocks import BlockPreprocessor
from pointnet_tf.tasks.registry import TASKS

DEFAULT_VALIDATION_FRACTION = 0.2
QUARTER_COUNT = 4
MIN_TRAINED_NAME_FRACTION = 0.5  # Data with fewer of a run's file names is other data with a few of the same names.
_DESCRIPTIONS = {VALIDATION: "validation set", TEST: "test set"}
_SAMPLED_DESCRIPTION = "validation split of the training data"

type _Records = Sequence[DatasetRecord]


@dataclasses.dataclass(frozen=True)
class TrainingSplit:
    """The records of a run.

    Attributes:
        validation_description: What `validation` is, for messages.
        is_test_split: Whether `validation` is the data's test split.
        label_names: What the labels of both sides mean.
    """

    training: _Records
    validation: _Records
    validation_description: str
    is_test_split: bool = False
    label_names: tuple[tuple[int, str], ...] = ()


def compute_digests(records: _Records) -> tuple[str, ...]:
    """Return what a card stores to recognize `records` and their copies."""
    return tuple(dict.fromkeys(map(get_digest, records)))


def _filter_records(records: _Records, mask: Sequence[bool], value: bool = True) -> list[DatasetRecord]:
    return [record for record, selected in zip(records, mask, strict=True) if selected == value]


def _format_records(records: _Records) -> str:
    return format_names(dict.fromkeys(record.split_key for record in records), 3)


def _find_validation_split(dataset: DatasetSpec, settings: DataSettings) -> str | None:
    """Return the split that training validates on, or None if it samples one from the training data."""
    names = () if settings.validation_split else (VALIDATION, TEST)
    return next((name for name in names if name in dataset.splits), None)


def _create_split(dataset: DatasetSpec, training: _Records, validation: _Records, name: str | None) -> TrainingSplit:
    description = _DESCRIPTIONS[name] if name else _SAMPLED_DESCRIPTION
    return TrainingSplit(training, validation, description, name == TEST, tuple(dataset.get_label_names().items()))


def _load_training_records(dataset: DatasetSpec) -> _Records:
    records = dataset.splits[TRAIN]() if TRAIN in dataset.splits else ()
    if not records and dataset.has_room_split:
        raise UserError("every room is in the test split, so none is left to train on; list fewer in --test_rooms")
    if not records:
        raise UserError(f"the data ({dataset.description}) has no training split with labels; add a directory `train`")
    return records


def _exclude_evaluation_copies(dataset: DatasetSpec, records: _Records) -> _Records:
    """Return the training `records` that are not copies of validation or test clouds."""
    if dataset.conventions.is_benchmark:  # The official splits stay as they are.
        return records
    evaluation_records = [
        record for name in _DESCRIPTIONS if name in dataset.splits for record in dataset.splits[name]()
    ]
    is_copy = find_copies(records, compute_digests(evaluation_records))
    if all(is_copy):
        raise UserError("every training cloud is a copy of a validation or test cloud; use different clouds for those")
    if copies := _filter_records(records, is_copy):
        logger.warning(f"Not training on copies of validation or test clouds: {_format_records(copies)}")
    return _filter_records(records, is_copy, False)


def _split_into_quarters(dataset: DatasetSpec, records: _Records) -> _Records:
    """Return the quarters of `records` if they are a single scene, so that one can be validated on; else `records`."""
    is_scene = issubclass(TASKS[dataset.card.task].preprocessor_class, BlockPreprocessor)
    if not is_scene or dataset.conventions.is_preprocessed or len(find_copy_groups(records)) > 1:
        return records
    quarters = []
    for quarter, record in itertools.product(range(QUARTER_COUNT), records):
        suffix = get_quarter_suffix(quarter)
        group = "" if record is records[0] else records[0].name + suffix
        quarters.append(dataclasses.replace(record, name=record.name + suffix, group=group, quarter=quarter))
    return quarters


def _sample_validation_records(
    dataset: DatasetSpec, records: _Records, settings: DataSettings, is_trained: Sequence[bool]
) -> list[bool]:
    """Return which of `records` to validate on: a fraction of the copy groups of each class, none of them trained on.

    Units are ranked by a hash of the seed and their name, so moving the data changes nothing, and adding a file
    moves at most one other to the other side.
    """
    find_class = functools.cache(ClassMatcher(dataset, dataset.card, settings.ignore_labels).find_class)
    copy_groups_by_stratum = defaultdict(list)
    copy_group_counts: Counter[int] = Counter()  # Of each class, among the copy groups that remain for training.
    for copy_group in find_copy_groups(records):
        first_record = min((records[index] for index in copy_group), key=lambda record: record.split_key)
        rank = hashlib.sha256(ascii((settings.seed, first_record.split_key)).encode()).digest()
        classes = {find_class(label) for index in copy_group for label in records[index].get_label_counts()} - {IGNORED}
        copy_groups_by_stratum[first_record.label, first_record.category].append((rank, copy_group, classes))
        copy_group_counts.update(classes)

    is_selected = [False] * len(records)
    fraction = settings.validation_split or DEFAULT_VALIDATION_FRACTION
    for copy_groups in copy_groups_by_stratum.values():
        target_count = min(max(round(fraction * len(copy_groups)), 1), len(copy_groups) - 1)
        candidates = [
            (copy_group, classes) for _, copy_group, classes in sorted(copy_groups) if not is_trained[copy_group[0]]
        ]
        selected_copy_groups: list[list[int]] = []
        for copy_group, classes in candidates:
            # The last copy group with some class stays, so that every class is trained.
            if len(selected_copy_groups) < target_count and all(copy_group_counts[index] > 1 for index in classes):
                selected_copy_groups.append(copy_group)
                copy_group_counts.subtract(classes)
        if not selected_copy_groups and target_count and candidates:
            copy_group, classes = min(
                candidates, key=lambda pair: sum(copy_group_counts[index] == 1 for index in pair[1])
            )
            selected_copy_groups.append(copy_group)
            copy_group_counts.subtract(classes)
        for index in itertools.chain(*selected_copy_groups):
            is_selected[index] = True
    return is_selected


def _warn_of_untrained_classes(dataset: DatasetSpec, training: _Records, validation: _Records) -> None:
    find_class = ClassMatcher(dataset, dataset.card, ()).find_class
    training_classes, validation_classes = (
        set(map(find_class, {label for record in side for label in record.get_label_counts()}))
        for side in (training, validation)
    )
    if indices := sorted(validation_classes - training_classes - {IGNORED}):
        logger.warning(
            f"No training file has the classes {format_names(dataset.card.class_names[index] for index in indices)}: "
            "every file has a class that no other has, and one must be validated on; add files, or a directory `val`"
        )


def _are_only_copies(records: _Records) -> bool:
    """Return whether there are several files per class, but no class has two that differ."""
    strata = {(record.label, record.category) for record in records}
    return len(records) > len(strata) >= len(find_copy_groups(records))


def _split_training_records(
    dataset: DatasetSpec, records: _Records, settings: DataSettings, is_trained: Sequence[bool]
) -> tuple[_Records, _Records]:
    is_selected = _sample_validation_records(dataset, records, settings, is_trained)
    if not any(is_selected) and any(is_trained):
        raise UserError(
            "the model was trained on every file that could be validated on; add new files, or a directory `val`"
        )
    if not any(is_selected):
        raise UserError("no file can be validated on, since no class has two; add more, or a directory `val`")
    return _filter_records(records, is_selected, False), _filter_records(records, is_selected)


def _exclude_trained_records(
    dataset: DatasetSpec, records: _Records, is_trained: Sequence[bool], description: str
) -> _Records:
    trained_records = _filter_records(records, is_trained)
    if not trained_records:
        return records
    message = f"the model was trained on {len(trained_records)} clouds of the {description}, or on copies of them"
    message += f" ({_format_records(trained_records)})"
    if dataset.has_room_split:
        raise UserError(f"{message}; pass the --test_area or --test_rooms of the model's own run, or omit them")
    if all(is_trained):
        raise UserError(f"{message}, which leaves none; use clouds that it has not seen")
    logger.warning(f"Excluding some clouds: {message}")
    return _filter_records(records, is_trained, False)


def split_for_training(
    dataset: DatasetSpec, settings: DataSettings, trained_digests: Sequence[str] = ()
) -> TrainingSplit:
    """Return the records to train on and to validate on.

    Args:
        trained_digests: Of the clouds that the initial weights were trained on. None of them is validated on.
    """
    records = _exclude_evaluation_copies(dataset, _load_training_records(dataset))
    name = _find_validation_split(dataset, settings)
    if name is None:
        records = _split_into_quarters(dataset, records)
        if _are_only_copies(records):
            logger.warning("Each class consists of copies of one cloud, so no figure of this run is that of new data")
            split = _create_split(dataset, records, records, name)
            return dataclasses.replace(split, validation_description="training data itself")
        training, validation = _split_training_records(
            dataset, records, settings, find_copies(records, trained_digests)
        )
        _warn_of_untrained_classes(dataset, training, validation)
        return _create_split(dataset, training, validation, name)
    validation = dataset.splits[name]()
    is_trained = find_copies(validation, trained_digests)
    validation = _exclude_trained_records(dataset, validation, is_trained, _DESCRIPTIONS[name])
    return _create_split(dataset, records, validation, name)


def _find_named_records(records: _Records, names: Collection[str]) -> list[bool]:
    escaped_names = set(map(escape_name, names))
    return [record.name in escaped_names or record.group in escaped_names for record in records]


def _find_reassigned_records(dataset: DatasetSpec, training_names: Collection[str]) -> _Records:
    """Return each validation or test split's records if `training_names` has any of them.

    The run that stored those names did not recognize the split, as for a directory `testing` or a file test.las.
    """
    if dataset.conventions.is_benchmark or dataset.has_room_split:
        return []
    records = [record for name in _DESCRIPTIONS if name in dataset.splits for record in dataset.splits[name]()]
    records = [record for record in records if record.files and record.row is None]
    return records if any(_find_named_records(records, training_names)) else []


def split_by_names(dataset: DatasetSpec, settings: DataSettings, training_names: Collection[str]) -> TrainingSplit:
    """Return the split of a run that stored the names of its training records, or raise `UserError` if one is gone."""
    records = _load_training_records(dataset)
    name = _find_validation_split(dataset, settings)
    if reassigned_records := _find_reassigned_records(dataset, training_names):
        records = sorted([*records, *reassigned_records], key=lambda record: record.files)
        name = None
    if name is None and len(records) == 1:
        records = _split_into_quarters(dataset, records)
    known_names = {key for record in records for key in (record.name, record.group)}
    if missing_names := sorted(set(map(escape_name, training_names)) - known_names):
        raise UserError(
            f"the data is missing {format_names(missing_names, 3)}, which the run was trained on; restore it, or "
            "start a new run with --init_from"
        )
    is_trained = _find_named_records(records, training_names)
    validation = dataset.splits[name]() if name else _filter_records(records, is_trained, False)
    return _create_split(dataset, _filter_records(records, is_trained), validation, name)


def convert_names_to_digests(dataset: DatasetSpec, names: Collection[str]) -> tuple[str, ...]:
    """Return the digests of the records that have `names`, if this is the data that the names are from."""
    if not names:
        return ()
    records = [record for name in (TRAIN, TEST) if name in dataset.splits for record in dataset.splits[name]()]
    if not dataset.has_room_split:
        records = list(dataset.splits[TRAIN]()) if TRAIN in dataset.splits else []
    records += _find_reassigned_records(dataset, names)
    if len(records) == 1:
        records += _split_into_quarters(dataset, records)
    named_records = _filter_records(records, _find_named_records(records, names))
    is_same_data = dataset.conventions.is_benchmark or len(named_records) >= MIN_TRAINED_NAME_FRACTION * len(names)
    return compute_digests(named_records) if is_same_data else ()


def select_evaluation_records(
    dataset: DatasetSpec,
    settings: DataSettings,
    split: str | None,
    trained_digests: Sequence[str],
    trained_names: Collection[str] = (),
) -> tuple[_Records, str]:
    """Return the records to evaluate, none of which the model was trained on, and a description of them.

    Args:
        split: `test`, `validation`, or None for the test split, else the validation split, else every record.
        trained_digests: The card's `training_digests`.
        trained_names: For a card without those, the names of the run's training records.
    """
    trained_digests = trained_digests or convert_names_to_digests(dataset, trained_names)
    name = TEST if split != "validation" and TEST in dataset.splits else VALIDATION
    if split == "test" and name != TEST:
        raise UserError(f"the data ({dataset.description}) has no test split with labels; omit --split")
    if name in dataset.splits and (name == TEST or not settings.validation_split):
        records = dataset.splits[name]()
        is_trained = find_copies(records, trained_digests)
        return _exclude_trained_records(dataset, records, is_trained, _DESCRIPTIONS[name]), _DESCRIPTIONS[name]

    records = _exclude_evaluation_copies(dataset, _load_training_records(dataset))
    if split or any(find_copies(records[:1], trained_digests)):
        records = _split_into_quarters(dataset, records)
    is_trained = find_copies(records, trained_digests)
    if split:
        return _select_validation_records(dataset, records, settings, is_trained), _SAMPLED_DESCRIPTION
    if not any(is_trained):
        return records, "whole data, which has no test split"
    # Arrays that include most of the training clouds are the run's dataset. Any others are the caller's own selection.
    is_selection = all(is_trained) or 2 * sum(is_trained) < len(trained_digests)
    if is_selection and not any(record.files for record in records):
        logger.warning(f"The model was trained on {sum(is_trained)} of these arrays, so the figures are not a test's")
        return records, "selected arrays"
    if not all(is_trained):
        return _filter_records(records, is_trained, False), "clouds that the model was not trained on"
    raise UserError(
        f"the model was trained on all {len(records)} clouds of this data, or on copies of them; name other --data"
    )


def _select_validation_records(
    dataset: DatasetSpec, records: _Records, settings: DataSettings, is_trained: Sequence[bool]
) -> _Records:
    """Return the validation split that training sampled, or would sample."""
    if any(is_trained) and not all(is_trained) and not settings.validation_split:
        return _filter_records(records, is_trained, False)
    validation = _split_training_records(dataset, records, settings, is_trained)[1]
    unrestricted_count = sum(_sample_validation_records(dataset, records, settings, [False] * len(records)))
    if 2 * len(validation) < unrestricted_count:
        raise UserError(
            f"the model was trained on most of the {_SAMPLED_DESCRIPTION} of this size; omit --validation_split, and "
            "pass --split validation for the one of its run"
        )
    return validation
