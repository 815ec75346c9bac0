"""Data from a Python program: arrays, lists of arrays of unequal length, or a `tf.data.Dataset`."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from pointnet_tf.datasets.labels import attach_labels, decode_strings, parse_cloud_labels
from pointnet_tf.datasets.listing import CloudEntry, DatasetRequest, Listing
from pointnet_tf.errors import UserError
from pointnet_tf.io.cloud import Cloud
from pointnet_tf.io.columns import ColumnHints
from pointnet_tf.io.read import read_array, summarize_array
from pointnet_tf.io.table_summary import TableSummary
from pointnet_tf.tasks.registry import TASKS

_INFINITE_CARDINALITY = -1  # That of `tf.data`.


def _iterate_elements(data: Any) -> Iterator[Any]:
    if not hasattr(data, "as_numpy_iterator"):
        return iter([data])
    if data.cardinality() == _INFINITE_CARDINALITY:
        raise UserError("the Dataset repeats forever; pass one epoch of it, without repeat()")
    return data.as_numpy_iterator()


def _iterate_clouds(data: Any) -> Iterator[tuple[np.ndarray, np.ndarray, str]]:
    """Yield each cloud's points [N, K], its label or labels, and its category."""
    for element in _iterate_elements(data):
        if not isinstance(element, Sequence) or len(element) != 2:
            raise UserError("data must be a directory, a pair (points, labels) or a Dataset of such pairs")
        points, labels = element
        categories = None
        if isinstance(points, Mapping):
            if "points" not in points:
                raise UserError(f"the inputs have the keys {', '.join(map(str, points))}, but not `points`")
            categories = points.get("category")
            points = points["points"]
        if len(points) and np.ndim(points[0]) == 1:  # A single cloud.
            points = [points]
            labels = [labels]
            categories = None if categories is None else [categories]
        for name, values in (("labels", labels), ("categories", categories)):
            if values is not None and len(values) != len(points):
                raise UserError(f"the data has {len(points)} clouds but {len(values)} {name}")
        # Not by index, which a pandas Series would take for a row's name.
        for cloud, label, category in zip(
            points, labels, [""] * len(points) if categories is None else categories, strict=True
        ):
            category_name = str(decode_strings(np.asarray(category), "the categories").item())
            yield np.asarray(cloud), decode_strings(np.asarray(label), "the label array"), category_name


def _read_cloud(name: str, points: np.ndarray, labels: np.ndarray | None, hints: ColumnHints) -> Cloud:
    cloud = read_array(name, points, hints)
    if labels is None:
        return cloud
    return attach_labels(cloud, labels[:, 0] if labels.shape[1:] == (1,) else labels, "the label array")


def _summarize_points(name: str, points: np.ndarray) -> list[TableSummary | None]:
    return [summarize_array(name, points)]


def open_arrays(data: Any, request: DatasetRequest, split: str) -> Listing:
    """List the clouds of `data` as the records of `split`."""
    clouds = list(_iterate_clouds(data))
    if not clouds:
        raise UserError("the data contains no clouds")
    has_point_labels = TASKS[request.tasks[0]].has_point_labels
    tasks = request.select_tasks(has_point_labels)
    if any(category for *_, category in clouds):
        tasks = tuple(task for task in tasks if TASKS[task].has_categories) or tasks
    if not has_point_labels and any(labels.size != 1 for _, labels, _ in clouds):
        raise UserError("a classifier needs one label per cloud; for one per point, choose a segmentation network")
    cloud_labels: Sequence[Any] = [None] * len(clouds)
    if not has_point_labels:
        cloud_labels = parse_cloud_labels((labels.item() for _, labels, _ in clouds), "the label array")

    entries = []
    for index, ((points, labels, category), cloud_label) in enumerate(zip(clouds, cloud_labels, strict=True)):
        name = f"{split} cloud {index}"
        entries.append(
            CloudEntry(
                name,
                partial(_read_cloud, name, points, labels if has_point_labels else None),
                partial(_summarize_points, name, points),
                split=split,
                label=cloud_label,
                category=category,
                supplies_labels=True,
            )
        )
    return Listing("arrays", tasks, entries)
