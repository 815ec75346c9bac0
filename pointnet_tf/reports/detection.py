"""Objects from a scene's labels, and their average precision: the paper's Table 4."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from pointnet_tf.card import ModelCard
from pointnet_tf.io.cloud import Cloud
from pointnet_tf.prediction.evaluation import EvaluatedCloud
from pointnet_tf.preprocessing.blocks import MIN_BLOCK_POINTS
from pointnet_tf.preprocessing.geometry import convert_up_axis

# The paper's values, for blocks of side 1. Lengths scale with the block size.
CLUSTER_RADIUS = 0.2
MIN_CLUSTER_POINTS = 200
POINTS_PER_BLOCK = 4096
MIN_BOX_LENGTH = 0.2  # Of a box's longest side. The paper discards tiny boxes, but gives no size.
MATCHING_IOU = 0.5

PAPER_CLASSES = ("table", "chair", "sofa", "board")
FLOOR_STANDING_CLASSES = ("table", "chair", "sofa")
BACKGROUND_CLASSES = ("ceiling", "floor", "wall")
_MIN_BOX_SIDE = 1e-3  # Added to each side, so that a flat box, such as a board's, has a volume.


@dataclasses.dataclass(frozen=True)
class Box:
    """An axis-aligned box, z-up and in the file's units.

    Attributes:
        room: The scene's name.
        label: The class name.
        low: The lowest corner.
        high: The highest corner.
        score: The mean confidence of its points.
    """

    room: str
    label: str
    low: tuple[float, ...]
    high: tuple[float, ...]
    score: float = 1.0

    def compute_iou(self, other: Box) -> float:
        """Return the volume of the intersection with `other`, divided by that of the union."""
        intersection = _compute_volume(np.minimum(self.high, other.high) - np.maximum(self.low, other.low))
        volume_sum = sum(_compute_volume(np.subtract(box.high, box.low)) for box in (self, other))
        return intersection / (volume_sum - intersection)


def _compute_volume(sides: np.ndarray) -> float:
    return float(np.prod(np.maximum(sides + _MIN_BOX_SIDE, 0)))


def _label_components(edges: np.ndarray, node_count: int) -> np.ndarray:
    """Return the connected component [node_count] of each node, given the `edges` [E, 2]."""
    adjacency = coo_array((np.ones(len(edges), bool), edges.T), (node_count, node_count))
    return connected_components(adjacency, directed=False)[1]


def _group_indices(keys: np.ndarray) -> list[np.ndarray]:
    """Return the indices of each distinct value of `keys` [N], in ascending order of the value."""
    order = np.argsort(keys, kind="stable")
    sorted_keys = keys[order]
    return np.split(order, np.flatnonzero(sorted_keys[1:] != sorted_keys[:-1]) + 1)


def find_clusters(xyz: np.ndarray, radius: float) -> list[np.ndarray]:
    """Return the indices of each set of points of `xyz` [N, 3] that steps of at most `radius` connect.

    Listing every close pair would take memory quadratic in the density. So grid cells, whose points are all within
    `radius` of each other, are linked through one point each, and only the gaps between those groups are measured.
    """
    if not len(xyz):
        return []
    cells = np.floor((xyz - xyz.min(0)) / (radius / 2)).astype(np.int64)
    cell_keys = np.ravel_multi_index(cells.T, cells.max(0) + 1)
    _, first_indices, cell_indices = np.unique(cell_keys, return_index=True, return_inverse=True)
    cell_tree = KDTree(xyz[first_indices])
    cell_groups = _label_components(cell_tree.query_pairs(radius, output_type="ndarray"), len(first_indices))
    point_groups = cell_groups[cell_indices]
    group_points = _group_indices(point_groups)

    # Two points within `radius` are each within a cell's diagonal of the point that represents their cell.
    nearby_groups = np.sort(cell_groups[cell_tree.query_pairs(radius * (1 + np.sqrt(3)), output_type="ndarray")], 1)
    candidate_edges = np.unique(nearby_groups[nearby_groups[:, 0] != nearby_groups[:, 1]], axis=0)
    group_trees: dict[int, KDTree] = {}
    edges = []
    for edge in candidate_edges.tolist():
        smaller, larger = sorted(edge, key=lambda group: len(group_points[group]))
        if larger not in group_trees:
            group_trees[larger] = KDTree(xyz[group_points[larger]])
        distances, _ = group_trees[larger].query(xyz[group_points[smaller]], distance_upper_bound=radius * 1.001)
        if distances.min() <= radius:
            edges.append(edge)
    group_clusters = _label_components(np.array(edges, int).reshape(-1, 2), len(group_points))
    return _group_indices(group_clusters[point_groups])


def compute_average_precision(predicted_boxes: Sequence[Box], true_boxes: Sequence[Box]) -> float:
    """Return the area under the interpolated precision-recall curve. Each true box matches once, best score first."""
    unmatched_boxes: dict[str, list[Box]] = defaultdict(list)
    for box in true_boxes:
        unmatched_boxes[box.room].append(box)
    is_match = np.zeros(len(predicted_boxes), bool)
    for rank, box in enumerate(sorted(predicted_boxes, key=lambda box: -box.score)):
        best_box = max(unmatched_boxes[box.room], key=box.compute_iou, default=None)
        if best_box and box.compute_iou(best_box) >= MATCHING_IOU:
            unmatched_boxes[box.room].remove(best_box)
            is_match[rank] = True
    precisions = np.cumsum(is_match) / np.arange(1, len(is_match) + 1)
    interpolated_precisions = np.maximum.accumulate(precisions[::-1])[::-1]
    return float(interpolated_precisions[is_match].sum() / len(true_boxes))


class _SceneGeometry:
    """Fits boxes to the evaluated points of one scene. The arguments are those of `Detector.add_scene`."""

    def __init__(self, evaluated: EvaluatedCloud, cloud: Cloud, card: ModelCard) -> None:
        arrays = evaluated.cloud.arrays
        prepared_rows = np.searchsorted(arrays["point_indices"], evaluated.point_indices)
        self.name = evaluated.cloud.name
        self.block_size = card.block_size or 1.0
        self.model_xyz = arrays["xyz"][prepared_rows]  # In the unit of the block size.
        self.file_xyz = convert_up_axis(cloud.xyz, cloud.up_axis or card.up_axis, "z")
        self.is_inlier = ~arrays["is_outlier"][prepared_rows] if "is_outlier" in arrays else np.ones(len(cloud), bool)
        self.floor_height = self.file_xyz[:, 2].min(where=self.is_inlier, initial=np.inf)
        # How many of the reference's samples each point represents, so that the threshold holds at any density.
        self.weights = np.empty(len(cloud))
        for segment in evaluated.segments:
            self.weights[segment.rows] = POINTS_PER_BLOCK / max(len(segment.rows), MIN_BLOCK_POINTS)

    def fit_cluster_boxes(self, label: str, has_label: np.ndarray, confidence: np.ndarray) -> list[Box]:
        """Return a box for each cluster of the points in `has_label` [R] that is large enough."""
        label_rows = np.flatnonzero(has_label & self.is_inlier)
        boxes = []
        for cluster in find_clusters(self.model_xyz[label_rows], CLUSTER_RADIUS * self.block_size):
            rows = label_rows[cluster]
            length = np.ptp(self.model_xyz[rows], axis=0).max()
            if self.weights[rows].sum() > MIN_CLUSTER_POINTS and length >= MIN_BOX_LENGTH * self.block_size:
                boxes.append(
                    self._fit_box(label, rows, float(confidence[rows].mean()), label in FLOOR_STANDING_CLASSES)
                )
        return boxes

    def fit_instance_boxes(self, label: str, has_label: np.ndarray, instances: np.ndarray) -> list[Box]:
        """Return a box for each value of `instances` [R] among the points in `has_label` [R]."""
        label_rows = np.flatnonzero(has_label & self.is_inlier)
        if instances.dtype.kind == "f":
            label_rows = label_rows[np.isfinite(instances[label_rows])]
        groups = _group_indices(instances[label_rows]) if len(label_rows) else []
        return [self._fit_box(label, label_rows[group]) for group in groups]

    def _fit_box(self, label: str, rows: np.ndarray, score: float = 1.0, extends_to_floor: bool = False) -> Box:
        low = self.file_xyz[rows].min(0)
        high = self.file_xyz[rows].max(0)
        if extends_to_floor:
            low[2] = self.floor_height
        return Box(self.name, label, tuple(low.tolist()), tuple(high.tolist()), score)


class Detector:
    """Collects the boxes of many scenes, for one precision-recall curve per class.

    Attributes:
        class_names: The classes that are detected: the paper's if the model has them, else all but the background.
        predicted_boxes: The boxes of the predicted labels.
        true_boxes: The annotated objects of a scene with the field `instance`, else the clusters of its true labels.
        is_annotated: Whether every scene had that field.
        matching_iou: The box IoU from which a predicted box matches a true one.
    """

    matching_iou = MATCHING_IOU

    def __init__(self, card: ModelCard) -> None:
        self.card = card
        if set(PAPER_CLASSES) <= set(card.class_names):
            self.class_names = list(PAPER_CLASSES)
        else:
            self.class_names = [name for name in dict.fromkeys(card.class_names) if name not in BACKGROUND_CLASSES]
        self.predicted_boxes: list[Box] = []
        self.true_boxes: list[Box] = []
        self.is_annotated = True

    def add_scene(self, evaluated: EvaluatedCloud, cloud: Cloud, is_included: np.ndarray) -> None:
        """Add the boxes of one scene.

        Args:
            evaluated: Its labels and predictions, with R rows.
            cloud: The file's point for each row.
            is_included: The rows that boxes may contain, bool [R]. Outliers are excluded in any case.
        """
        geometry = _SceneGeometry(evaluated, cloud, self.card)
        instances = cloud.fields.get("instance")
        self.is_annotated &= instances is not None
        for label in self.class_names:
            class_index = self.card.class_names.index(label)
            is_predicted = is_included & (evaluated.output.classes == class_index)
            self.predicted_boxes += geometry.fit_cluster_boxes(label, is_predicted, evaluated.output.confidence)
            is_true = is_included & (evaluated.labels == class_index)
            if instances is None:
                self.true_boxes += geometry.fit_cluster_boxes(label, is_true, np.ones(len(cloud)))
            else:
                self.true_boxes += geometry.fit_instance_boxes(label, is_true, instances)

    def evaluate_class(self, label: str) -> tuple[float, int, int]:
        """Return a class's average precision, NaN without a true box, and its numbers of predicted and true boxes."""
        predicted_boxes = [box for box in self.predicted_boxes if box.label == label]
        true_boxes = [box for box in self.true_boxes if box.label == label]
        precision = compute_average_precision(predicted_boxes, true_boxes) if true_boxes else np.nan
        return precision, len(predicted_boxes), len(true_boxes)
