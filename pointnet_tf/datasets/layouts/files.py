"""Standalone files: a directory per class, or point labels in a column, a field or a sidecar file.

Pointcept's directory per scene is one of these, since `io` reads its files as one cloud.
"""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from pointnet_tf.console import logger
from pointnet_tf.datasets.class_names import find_names_file
from pointnet_tf.datasets.discovery import (
    POINT_DIRECTORIES,
    DirectoryContents,
    scan_dataset_directory,
    scan_dataset_file,
)
from pointnet_tf.datasets.labels import Label, normalize_name
from pointnet_tf.datasets.layouts.archives import open_archives
from pointnet_tf.datasets.layouts.modelnet import open_modelnet_meshes
from pointnet_tf.datasets.listing import CloudEntry, DatasetRequest, Listing, create_file_entry
from pointnet_tf.datasets.sidecars import add_sidecar
from pointnet_tf.datasets.spec import TEST, TRAIN, DatasetSpec
from pointnet_tf.datasets.split_names import find_splits_in_file_names, parse_split_directories
from pointnet_tf.errors import UserError, format_names
from pointnet_tf.io.arrays import POINTCEPT_COORDINATES
from pointnet_tf.tasks.registry import TASKS


def open_files(directory: Path, request: DatasetRequest) -> DatasetSpec | Listing:
    """Return the dataset of the files under `directory`, for the request's default task."""
    contents = scan_dataset_directory(directory)
    if listing := open_archives(directory, contents.clouds, request):
        return listing
    if TASKS[request.tasks[0]].has_point_labels:
        return _list_labeled_files(directory, contents, request)
    listing = _list_class_directories(directory, contents.clouds, request)
    return open_modelnet_meshes(listing, request) or listing


def open_single_file(path: Path, request: DatasetRequest) -> Listing:
    """Return the dataset of the one scene at `path`."""
    tasks = tuple(task for task in request.select_tasks(has_point_labels=True) if not TASKS[task].has_categories)
    if not tasks:
        raise UserError(
            f"{path} is not a directory, and only a scene model takes a single file; check --data and --model"
        )
    return _list_labeled_files(path.parent, scan_dataset_file(path), dataclasses.replace(request, tasks=tasks))


def _locate_files(
    directory: Path, paths: Sequence[Path], allows_class: bool, requires_class: bool
) -> list[tuple[str, tuple[str, ...]]]:
    """Return `parse_split_directories`. If no directory is a validation or test split, the file names decide."""
    locations = parse_split_directories(directory, paths, allows_class, requires_class)
    if any(split != TRAIN for split, _ in locations):
        return locations
    file_splits = find_splits_in_file_names(paths)
    return [(file_splits.get(path, TRAIN), names) for path, (_, names) in zip(paths, locations, strict=True)]


def _list_class_directories(directory: Path, paths: Sequence[Path], request: DatasetRequest) -> Listing:
    """List CLASS/file, CLASS/SPLIT/file or SPLIT/CLASS/file, with any further directories."""
    locations = _locate_files(directory, paths, allows_class=True, requires_class=True)
    standalone_paths = [path for path, (_, names) in zip(paths, locations, strict=True) if not names]
    if len(standalone_paths) == len(paths):
        raise UserError(
            f"{directory} has no class directories; put each class's files in a subdirectory of its name, or for "
            "labeled points choose a segmentation network with --model"
        )
    if standalone_paths:
        logger.info(f"Skipping {len(standalone_paths)} files in no class directory, such as {standalone_paths[0]}")

    names_path = find_names_file(directory)
    class_directories = {names[0] for _, names in locations if names}
    # Numbered directories are label values only if something names them.
    are_values = bool(names_path or request.class_names) and all(map(str.isdecimal, class_directories))
    labels: dict[str, Label] = {name: int(name) if are_values else normalize_name(name) for name in class_directories}
    if request.class_names and set(request.class_names) == class_directories:
        labels = {name: name for name in class_directories}
    entries = [
        create_file_entry(_get_relative_name(path, directory), path, split=split, label=labels[names[0]])
        for path, (split, names) in zip(paths, locations, strict=True)
        if names
    ]
    return Listing("class directories", request.select_tasks(has_point_labels=False), entries, names_path=names_path)


def _list_labeled_files(directory: Path, contents: DirectoryContents, request: DatasetRequest) -> Listing:
    """List clouds with point labels. For parts, a file's first directory that is no split is its category."""
    tasks = request.select_tasks(has_point_labels=True)
    allows_category = any(TASKS[task].has_categories for task in tasks)
    locations = _locate_files(directory, contents.clouds, allows_category, requires_class=False)
    # --label_field refers to the clouds' own files, unless the sidecars have fields too.
    has_field_sidecars = any(path.suffix.lower() == ".ply" for path in contents.sidecars.values())
    sidecars = contents.sidecars if has_field_sidecars or not request.settings.label_field else {}

    entries: list[CloudEntry] = []
    unlabeled_paths = []
    for path, (split, names) in zip(contents.clouds, locations, strict=True):
        if path.name == POINTCEPT_COORDINATES:  # Its directory is the cloud.
            names = names[:-1]
        category = next((name for name in names if name.lower() not in POINT_DIRECTORIES), "")
        entry = create_file_entry(_get_relative_name(path, directory), path, split=split, category=category)
        if path in sidecars:
            entries.append(add_sidecar(entry, sidecars[path], request.settings.label_field))
        elif not sidecars:
            entries.append(entry)
        elif split != TEST:
            unlabeled_paths.append(path)
    if unlabeled_paths:
        raise UserError(
            f"there is no sidecar label file for {format_names(unlabeled_paths)}, although other clouds in {directory} "
            "have one; add it, or remove the cloud"
        )
    description = "files with labels in " + ("sidecar files" if sidecars else "{label_fields}")
    return Listing(description, tasks, entries, names_path=find_names_file(directory))


def _get_relative_name(path: Path, directory: Path) -> str:
    return "/".join(path.parts[len(directory.parts) :])
