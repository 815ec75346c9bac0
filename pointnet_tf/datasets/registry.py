"""Every dataset layout, and the function that opens a dataset."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from pointnet_tf.card import ModelCard, TaskName
from pointnet_tf.config.base import expand_path, is_path
from pointnet_tf.config.groups import DataSettings
from pointnet_tf.datasets.class_names import read_class_names
from pointnet_tf.datasets.demo import create_demo_dataset
from pointnet_tf.datasets.layouts import archives, files, memory, modelnet, s3dis, semantic_kitti, shapenet, vkitti
from pointnet_tf.datasets.listing import DatasetRequest, Listing
from pointnet_tf.datasets.spec import VALIDATION, DatasetSpec
from pointnet_tf.datasets.user_data import build_dataset
from pointnet_tf.errors import UserError
from pointnet_tf.io.read import is_cloud_file, wrap_read_errors
from pointnet_tf.io.text import resolve_names
from pointnet_tf.tasks.registry import TASKS

type Layout = Callable[[Path, DatasetRequest], DatasetSpec | Listing | None]

# The first layout that recognizes a directory reads it. Any other directory is read by `files.open_files`.
LAYOUTS: tuple[Layout, ...] = (
    modelnet.open_modelnet_hdf5,
    modelnet.open_modelnet_text,
    shapenet.open_shapenet_hdf5,
    shapenet.open_shapenet_text,
    s3dis.open_s3dis_hdf5,
    s3dis.open_s3dis_npy,
    s3dis.open_s3dis_annotations,
    vkitti.open_vkitti,
    semantic_kitti.open_semantic_kitti,
)
LAYOUT_OPTIONS = ("test_area", "test_rooms", "label_field", "up_axis", "columns", "units")
DEMO = "demo"
IN_MEMORY = "<in memory>"

# A directory that contains one of these, as the reference's part_seg/ and sem_seg/ do, resolves to it.
_INNER_DIRECTORIES = ("hdf5_data", "stanford_indoor3d", "indoor3d_sem_seg_hdf5_data", "vkitti3d_dataset_v1.0")
_DEFAULT_DIRECTORIES = {
    "classification": "modelnet40_ply_hdf5_2048",
    "parts": "hdf5_data",
    "scenes": "indoor3d_sem_seg_hdf5_data",
}


def get_data_identity(data: Any) -> str | None:
    """Return what a run stores of its `data`, to find it again from any working directory."""
    if not is_path(data):
        return None if data is None else IN_MEMORY
    return DEMO if data == DEMO else str(expand_path(data).resolve())


def open_dataset(
    settings: DataSettings,
    tasks: Sequence[TaskName],
    model_card: ModelCard | None = None,
    validation_data: Any = None,
    class_names: Sequence[str] | None = None,
) -> DatasetSpec:
    """Recognize `settings.data`.

    Args:
        tasks: The network's tasks, the default first. Data that does not determine its task is read for one of them.
        model_card: Of the model that is evaluated, resumed or fine-tuned. Its columns, channels and label field apply.
        validation_data: The validation split, in any form that `data` may have.
        class_names: The names of labels that are numbers, or the order of labels that are names.
    """
    request = DatasetRequest(
        settings,
        (settings.task,) if settings.task else tuple(tasks),
        model_card,
        resolve_names(class_names) if class_names else None,
        allows_benchmark=validation_data is None and not class_names,
    )
    data = settings.data
    if is_path(data) and data == DEMO:
        if not request.allows_benchmark:
            raise UserError("the demo data has its own classes and test split; omit class_names and validation_data")
        return create_demo_dataset(request.tasks[0])
    if data is None:
        data = _find_default_directory(request.tasks[0])

    dataset = _recognize_data(data, request, "train")
    if isinstance(dataset, Listing):
        if validation_data is not None:
            dataset = _add_validation_data(dataset, validation_data, request)
        dataset = build_dataset(dataset, request)
    input_paths = tuple(expand_path(source) for source in (data, validation_data) if is_path(source))
    return dataclasses.replace(dataset, input_paths=input_paths)


def _find_default_directory(task: TaskName) -> Path:
    directory = Path("data", _DEFAULT_DIRECTORIES[task])
    if not directory.is_dir():
        raise UserError(
            f"{directory} is missing; download it by the links at github.com/charlesq34/pointnet (see docs/data.md), "
            "name another directory with --data, or try --data demo"
        )
    return directory


def _recognize_data(data: Any, request: DatasetRequest, split: str) -> DatasetSpec | Listing:
    if not is_path(data):
        return memory.open_arrays(data, request, split)
    path = expand_path(data)
    if path.is_file() and is_cloud_file(path):
        return archives.open_archives(path.parent, [path], request) or files.open_single_file(path, request)
    if not path.is_dir():
        raise UserError(f"{path} is not a directory; pass an unpacked dataset as --data, or try --data demo")
    with wrap_read_errors(path):
        for directory in (path, *(path / name for name in _INNER_DIRECTORIES if (path / name).is_dir())):
            for open_layout in LAYOUTS:
                if dataset := open_layout(directory, request):
                    return dataset
    return files.open_files(path, request)


def _add_validation_data(listing: Listing, validation_data: Any, request: DatasetRequest) -> Listing:
    """Return `listing` with `validation_data` as its validation split: that data's own, or else all of it."""
    if request.settings.validation_split or request.settings.test_rooms or request.settings.test_area:
        raise UserError("validation_data contradicts --validation_split, --test_area and --test_rooms; pass only one")
    validation = _recognize_data(validation_data, dataclasses.replace(request, tasks=listing.tasks), VALIDATION)
    assert isinstance(validation, Listing)
    if TASKS[validation.tasks[0]].has_point_labels != TASKS[listing.tasks[0]].has_point_labels:
        raise UserError(f"data is for {listing.tasks[0]}, but validation_data is for {validation.tasks[0]}")
    names_paths = [] if request.class_names else [path for path in (listing.names_path, validation.names_path) if path]
    if len({tuple(read_class_names(path)) for path in names_paths}) > 1:
        raise UserError(f"{validation.names_path} differs from {listing.names_path}; number the classes of both alike")
    entries = [entry for entry in validation.entries if entry.split == VALIDATION] or validation.entries
    return dataclasses.replace(
        listing,
        entries=[
            *(entry for entry in listing.entries if entry.split != VALIDATION),
            *(dataclasses.replace(entry, split=VALIDATION) for entry in entries),
        ],
        has_areas=False,
    )


def validate_dataset_options(dataset: DatasetSpec, settings: DataSettings) -> None:
    """Raise `UserError` if `settings` has an option that would have no effect on `dataset`."""
    for name in LAYOUT_OPTIONS:
        if getattr(settings, name) is not None and name not in dataset.accepted_options:
            raise UserError(f"--{name} does not apply to this data ({dataset.description}); omit it")
