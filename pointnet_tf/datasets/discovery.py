"""Finds the clouds under a directory, and their sidecar label files."""

import dataclasses
import os
import re
from collections import Counter, deque
from collections.abc import Sequence
from pathlib import Path

from pointnet_tf.console import logger
from pointnet_tf.errors import UserError
from pointnet_tf.io.arrays import POINTCEPT_COORDINATES
from pointnet_tf.io.read import is_cloud_file, list_cloud_files
from pointnet_tf.io.run_files import CHECKPOINT_DIRECTORY_NAME, CONFIG_FILE_NAME, RESULT_TAG, read_run_config

POINT_DIRECTORIES = ("points", "clouds", "velodyne")
LABEL_DIRECTORIES = ("label", "labels", "points_label")
_LABEL_SUFFIXES = (".seg", ".label", ".labels")
_LABEL_STEM_ENDING = re.compile(r"[._]labels?$")
_DOCUMENT_SUFFIXES = (".txt", ".md", "")
_DOCUMENT_STEM = re.compile(
    r"readme([-_ .].*)?|licen[cs]e|notes?|(\w+_)?(class|shape)_names|classes|log|log_train|log_evaluate"
    r"|calib|poses|times|(train|val|test|all)_(hdf5_)?file(s|_list)|room_filelist",
    re.IGNORECASE,
)
_REPORT_FILE_NAMES = {"log_evaluate.txt", "metrics.json"}


@dataclasses.dataclass(frozen=True)
class DirectoryContents:
    """The files under a directory.

    Attributes:
        clouds: The point-cloud files, in order.
        sidecars: The label file of each cloud that has one.
        other_files: The files of other types.
    """

    clouds: list[Path]
    sidecars: dict[Path, Path]
    other_files: list[Path]


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "__MACOSX"))


def list_subdirectories(directory: Path) -> list[Path]:
    """Return the visible directories in `directory`, in order."""
    return sorted(path for path in directory.iterdir() if not _is_hidden(path.name) and path.is_dir())


def _scan_directory(directory: Path, is_root: bool) -> tuple[list[Path], list[os.DirEntry[str]]]:
    """Return the data files and the subdirectories in `directory`, without what this product wrote there."""
    try:
        entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
    except OSError as error:
        raise UserError(f"cannot read {directory}: {error.strerror}") from error
    entries = [entry for entry in entries if not _is_hidden(entry.name)]
    names = {entry.name for entry in entries}
    if not is_root and names >= _REPORT_FILE_NAMES:
        return [], []
    is_run = CONFIG_FILE_NAME in names and read_run_config(directory) is not None
    files = []
    subdirectories = []
    for entry in entries:
        stem, suffix = os.path.splitext(entry.name)
        is_document = suffix.lower() in _DOCUMENT_SUFFIXES and _DOCUMENT_STEM.fullmatch(stem)
        if os.path.isdir(entry):
            if not (is_run and entry.name == CHECKPOINT_DIRECTORY_NAME):
                subdirectories.append(entry)
        elif not is_document and not entry.name.startswith("events.out.tfevents."):
            files.append(directory / entry.name)
    companions = {companion for path in files if is_cloud_file(path) for companion in list_companions(path)}
    if POINTCEPT_COORDINATES in names and companions:  # Its other arrays, such as superpoints, are no clouds either.
        companions.update(path for path in files if path.suffix == ".npy" and path.name != POINTCEPT_COORDINATES)
    files = [path for path in files if path not in companions and (not is_run or is_cloud_file(path))]
    return files, subdirectories


def list_companions(path: Path) -> list[Path]:
    """Return the other files that are part of the cloud at `path`, such as the siblings of Pointcept's coord.npy."""
    try:
        return [companion for companion in list_cloud_files(path) if companion != path]
    except UserError:  # Reading the cloud reports it, together with every other unusable file.
        return []


def _list_files(root: Path) -> list[Path]:
    """Return the data files under `root`. Each directory is visited once, by its real path if that is under `root`."""
    visited = {_get_identity(ancestor) for ancestor in root.resolve().parents}
    pending = deque([root])
    files = []
    while pending:
        directory = pending.popleft()
        identity = _get_identity(directory)
        if identity in visited:
            logger.info(f"Skipping {directory}, which links to a directory that is already read or contains it")
            continue
        visited.add(identity)
        directory_files, subdirectories = _scan_directory(directory, directory is root)
        files += directory_files
        # Links wait until every real directory is visited.
        pending.extendleft(Path(entry.path) for entry in reversed(subdirectories) if not entry.is_symlink())
        pending.extend(Path(entry.path) for entry in subdirectories if entry.is_symlink())
    return sorted(files, key=lambda path: path.parts)


def _get_identity(directory: Path) -> tuple[int, int]:
    status = directory.stat()
    return status.st_dev, status.st_ino


def _is_named_like_sidecar(path: Path) -> bool:
    if path.suffix.lower() in _LABEL_SUFFIXES:
        return True
    is_named = path.parent.name.lower() in LABEL_DIRECTORIES or _LABEL_STEM_ENDING.search(path.stem.lower())
    return bool(is_named) and is_cloud_file(path)


def _get_pairing_key(path: Path) -> tuple[Path, str]:
    """Return what a cloud's path and its sidecar's have in common."""
    directory = path.parent
    if directory.name.lower() in LABEL_DIRECTORIES + POINT_DIRECTORIES:
        directory = directory.parent
    return directory, _LABEL_STEM_ENDING.sub("", path.stem.lower())


def classify_files(paths: Sequence[Path]) -> DirectoryContents:
    """Pair clouds with sidecars. A file such as room_labels.ply is itself a cloud if no file has a sidecar."""
    candidates = {path: None for path in paths if _is_named_like_sidecar(path)}
    sidecars_by_key = {_get_pairing_key(path): path for path in candidates}
    clouds = [path for path in paths if path not in candidates and is_cloud_file(path)]
    sidecars = {}
    if candidates:
        sidecars = {path: sidecars_by_key[key] for path in clouds if (key := _get_pairing_key(path)) in sidecars_by_key}
    if not sidecars:
        clouds = [path for path in paths if is_cloud_file(path)]
    other_files = [path for path in paths if path not in candidates and not is_cloud_file(path)]
    return DirectoryContents(clouds, sidecars, other_files)


def list_input_files(directory: Path) -> list[Path]:
    """Return the point-cloud files under `directory`, in order, without label files, documents, runs and reports."""
    clouds = classify_files(_list_files(directory)).clouds
    if not clouds:
        raise UserError(f"{directory} contains no point clouds; docs/formats.md lists the file types")
    return clouds


def scan_dataset_directory(directory: Path) -> DirectoryContents:
    """Return the contents of a dataset's `directory`, without the results that `predict` wrote beside their inputs."""
    contents = classify_files(_list_files(directory))
    stems = {(path.parent, path.stem) for path in contents.clouds}
    results = {
        path
        for path in contents.clouds
        if path.stem.endswith(RESULT_TAG) and (path.parent, path.stem.removesuffix(RESULT_TAG)) in stems
    }
    if results:
        logger.info(f"Skipping {len(results)} results of `predict`, such as {min(results)}")
    if suffix_counts := Counter(path.suffix.lower() or path.name for path in contents.other_files):
        counts = ", ".join(f"{count} {suffix}" for suffix, count in suffix_counts.most_common(8))
        logger.info(f"Skipping files that are not point clouds: {counts}")
    if not contents.clouds:
        raise UserError(f"{directory} contains no point clouds and is no known dataset; docs/data.md lists the layouts")
    return dataclasses.replace(contents, clouds=[path for path in contents.clouds if path not in results])


def scan_dataset_file(path: Path) -> DirectoryContents:
    """Return the contents of a dataset that is the single cloud at `path`."""
    key = _get_pairing_key(path)
    directories = [path.parent, *(key[0] / name for name in LABEL_DIRECTORIES if (key[0] / name).is_dir())]
    siblings = [sibling for directory in directories for sibling in directory.iterdir()]
    sidecars = classify_files(sorted(sibling for sibling in siblings if _get_pairing_key(sibling) == key)).sidecars
    return DirectoryContents([path], {path: sidecars[path]} if path in sidecars else {}, [])
