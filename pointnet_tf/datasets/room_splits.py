"""The test split of `--test_area` and `--test_rooms`."""

import functools
import re
from collections.abc import Callable, Sequence
from pathlib import PurePath, PureWindowsPath

from pointnet_tf.config.groups import DataSettings
from pointnet_tf.datasets.spec import TEST, TRAIN, DatasetRecord, SplitLoaders
from pointnet_tf.errors import UserError, format_names
from pointnet_tf.io.text import resolve_names

AREAS = ("1", "2", "3", "4", "5", "6")
AREA_NAME = re.compile(r"Area_0*(\d+)", re.IGNORECASE)

type _Records = Sequence[DatasetRecord]


def _get_area(record: DatasetRecord) -> str | None:
    match = AREA_NAME.match(record.split_key)
    return match[1] if match else None


def has_default_area(records: _Records) -> bool:
    """Return whether some of `records`, but not all, are in the default test area."""
    areas = set(map(_get_area, records))
    return AREAS[-1] in areas and len(areas) > 1


def _list_spellings(record: DatasetRecord) -> set[str]:
    """Return the names by which `--test_rooms` may refer to `record`."""
    path = PurePath(record.name)
    spellings = {record.split_key, record.name, path.name, path.stem}
    if path.stem == "coord":  # Pointcept has a directory per room.
        spellings.add(path.parent.name)
    return {spelling.lower() for spelling in spellings}


def _find_listed_rooms(records: _Records, names: Sequence[str]) -> list[bool]:
    spellings = [_list_spellings(record) for record in records]
    known_names = set().union(*spellings)
    if len(names) > 1 or names[0].lower() not in known_names:
        names = resolve_names(names)
    listed_names = set()
    for name in names:
        path = PureWindowsPath(name.lower())  # It accepts both kinds of slash.
        listed_names.add(next((form for form in (path.as_posix(), path.name) if form in known_names), path.stem))
    if not listed_names:
        raise UserError("--test_rooms lists no room")
    if unknown_names := sorted(listed_names - known_names):
        raise UserError(
            f"--test_rooms names {format_names(unknown_names)}, which is not among rooms such as {records[0].split_key}"
        )
    return [not listed_names.isdisjoint(record_spellings) for record_spellings in spellings]


def split_by_rooms(records: _Records, settings: DataSettings) -> tuple[list[DatasetRecord], list[DatasetRecord]]:
    """Return the training and the test records: by `test_rooms`, or else by `test_area`."""
    if settings.test_rooms:
        is_test = _find_listed_rooms(records, settings.test_rooms)
    else:
        area = (settings.test_area or AREAS[-1]).lower().removeprefix("area_").lstrip("0")
        is_test = [_get_area(record) == area for record in records]
        if not any(is_test):
            raise UserError(f"no room is in area {area}; choose another --test_area, or list rooms in --test_rooms")
    training_records = [record for record, selected in zip(records, is_test, strict=True) if not selected]
    return training_records, [record for record, selected in zip(records, is_test, strict=True) if selected]


def create_room_splits(list_records: Callable[[], _Records], settings: DataSettings) -> SplitLoaders:
    """Return the loaders of `split_by_rooms`, which call `list_records` once, when the first is called."""
    split = functools.cache(lambda: split_by_rooms(list_records(), settings))
    return {TRAIN: lambda: split()[0], TEST: lambda: split()[1]}
