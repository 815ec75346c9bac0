"""The files of the reference's sem_seg/batch_inference.py and eval_iou_accuracy.py, and the detected boxes."""

import dataclasses
import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from pointnet_tf.card import COLORS, IGNORED, ROOM_XYZ
from pointnet_tf.config.base import expand_path
from pointnet_tf.config.commands import EvaluateSettings
from pointnet_tf.console import logger
from pointnet_tf.datasets.labeled_dataset import LabeledDataset
from pointnet_tf.errors import UserError
from pointnet_tf.io.atomic_write import write_json, write_lines, write_rows
from pointnet_tf.io.cloud import Cloud
from pointnet_tf.io.sanitize import sanitize_filename
from pointnet_tf.prediction.evaluation import EvaluatedCloud
from pointnet_tf.prediction.palette import create_palette
from pointnet_tf.preprocessing.channels import create_channels, get_finite_mask, is_numeric, scale_values
from pointnet_tf.reports.base_report import Fold, Report
from pointnet_tf.reports.dump_directory import DumpDirectory
from pointnet_tf.reports.previews import plot_comparison
from pointnet_tf.tasks.decoding import create_label_table
from pointnet_tf.tasks.metrics import Metric

if TYPE_CHECKING:
    from pointnet_tf.reports.detection import Detector

PROTOCOL_DESCRIPTIONS = {
    "all_points": "every point of every scene, once",
    "sampled": "the reference's: a fixed number of samples from each block, with repeats, without sparse blocks",
    "stored_blocks": "the samples that the HDF5 blocks store, which are all that there is of each room",
}

type RoomKey = tuple[int, str]  # The fold's index and the room's name.


def create_unique_stems(names: Sequence[str]) -> list[str]:
    """Return a file name stem for each of `names`, distinct even where the file system ignores case.

    A name that needs no sanitizing has priority. The others that collide get the suffixes -2, -3 and so on.
    """
    stems = [sanitize_filename(name) for name in names]
    reserved_keys = {stem.casefold() for stem in stems}
    use_counts: Counter[str] = Counter()
    for index in sorted(range(len(names)), key=lambda index: stems[index] != names[index]):
        stem = stems[index]
        use_counts[stem.casefold()] += 1
        if use_counts[stem.casefold()] == 1:
            continue
        while f"{stem}-{use_counts[stem.casefold()]}".casefold() in reserved_keys:
            use_counts[stem.casefold()] += 1
        stems[index] = f"{stem}-{use_counts[stem.casefold()]}"
        reserved_keys.add(stems[index].casefold())
    return stems


class SceneReport(Report):
    """Writes ROOM_pred.txt, ROOM_gt.txt and their list, and the files of `--visu` and `--detect`.

    A room is one cloud, or for the reference's HDF5 files all stored blocks of one group.
    """

    option_names = ("protocol", "no_clutter", "detect", "output_filelist")

    def __init__(self, settings: EvaluateSettings, folds: Sequence[Fold], dump: DumpDirectory) -> None:
        super().__init__(settings, folds, dump)
        self._has_stored_blocks = folds[0].spec.conventions.is_preprocessed
        self._detector = self._create_detector() if settings.detect else None
        if self._has_stored_blocks:
            logger.info("HDF5 blocks have no room coordinates, so the dumps give fractions of each room's extent")
        self._cloud_counts = Counter(
            self._get_room_key(fold_index, index)
            for fold_index, fold in enumerate(folds)
            for index in range(len(fold.records))
        )
        stems = create_unique_stems([name for _, name in self._cloud_counts])
        self._stems = dict(zip(self._cloud_counts, stems, strict=True))
        self._pending_clouds: dict[RoomKey, list[EvaluatedCloud]] = {}

        file_list_path = expand_path(settings.output_filelist or dump.path / "output_filelist.txt")
        self._file_list_path = dump.normalize_path(file_list_path)
        if self._file_list_path in super().list_output_paths():
            raise UserError(f"--output_filelist {file_list_path} is another file of the report; choose another name")

    def _create_detector(self) -> Detector:
        if self._has_stored_blocks:
            raise UserError("--detect needs whole rooms; HDF5 blocks do not store a room's coordinates")
        from pointnet_tf.reports.detection import Detector  # It imports SciPy, which is slow.

        return Detector(self.card)

    def _get_room_key(self, fold_index: int, index: int) -> RoomKey:
        record = self.folds[fold_index].records[index]
        return fold_index, record.split_key if self._has_stored_blocks else record.name

    def list_output_paths(self) -> list[Path]:
        """Add `--output_filelist`."""
        return [*super().list_output_paths(), self._file_list_path]

    def _list_task_file_names(self) -> list[str]:
        suffixes = ["_pred.txt", "_gt.txt"]
        if self.settings.visu:
            suffixes += ["_pred.obj", "_gt.obj", ".png"]
        names = [stem + suffix for stem in self._stems.values() for suffix in suffixes]
        return [*names, "boxes.json"] if self.settings.detect else names

    def add_cloud(self, fold_index: int, evaluated: EvaluatedCloud) -> None:
        """Log and write the room, if this is its last cloud."""
        room_key = self._get_room_key(fold_index, evaluated.index)
        room_clouds = self._pending_clouds.setdefault(room_key, [])
        room_clouds.append(evaluated)
        if len(room_clouds) < self._cloud_counts[room_key]:
            return
        del self._pending_clouds[room_key]

        room_metric = self._create_metric(fold_index)
        for room_cloud in room_clouds:
            room_metric.update(room_cloud.labels, room_cloud.output.classes, loss_sum=room_cloud.output.loss_sum)
        results = room_metric.compute_results()
        self.log(room_key[1], f"eval mean loss: {results['loss']:f}", f"eval accuracy: {results['accuracy']:f}")
        dataset = self.folds[fold_index].dataset
        cloud = self._read_room(dataset, room_clouds)
        # A quarter of a scene is predicted as part of the whole, whose other labels are hidden.
        is_quarter = dataset.records[evaluated.index].quarter is not None
        is_reported = evaluated.labels != IGNORED if is_quarter else np.ones(len(cloud), bool)
        self._write_room(self._stems[room_key], dataset, cloud, room_clouds, is_reported)
        if self._detector:
            self._detector.add_scene(evaluated, cloud, is_reported)

    def _read_room(self, dataset: LabeledDataset, room_clouds: Sequence[EvaluatedCloud]) -> Cloud:
        """Return the file's point for each evaluated row."""
        clouds = [dataset.read_cloud(entry.index).select(entry.point_indices) for entry in room_clouds]
        if not self._has_stored_blocks:
            return clouds[0]
        fields = {name: np.concatenate([cloud.fields[name] for cloud in clouds]) for name in COLORS + ROOM_XYZ}
        xyz = np.stack([fields.pop(name) for name in ROOM_XYZ], 1, dtype=np.float64)
        return Cloud(clouds[0].source, xyz, fields, up_axis="z", color_range=1)

    def _write_room(
        self,
        stem: str,
        dataset: LabeledDataset,
        cloud: Cloud,
        room_clouds: Sequence[EvaluatedCloud],
        is_reported: np.ndarray,
    ) -> None:
        labels = np.concatenate([entry.labels for entry in room_clouds])[is_reported]
        predicted = np.concatenate([entry.output.classes for entry in room_clouds])[is_reported]
        confidence = np.concatenate([entry.output.confidence for entry in room_clouds])[is_reported]
        if not is_reported.all():
            cloud = cloud.select(is_reported)
        label_table = create_label_table(self.card)
        columns = [cloud.xyz, _compute_byte_colors(cloud, dataset), confidence, label_table[predicted]]
        write_rows(self.dump.stage(f"{stem}_pred.txt"), "%f %f %f %d %d %d %f %d", columns)
        write_rows(self.dump.stage(f"{stem}_gt.txt"), "%d", [label_table[labels]])
        if self.settings.visu:
            palette = create_palette(self.card)
            for tag, classes in (("pred", predicted), ("gt", labels)):
                write_rows(self.dump.stage(f"{stem}_{tag}.obj"), "v %f %f %f %d %d %d", [cloud.xyz, palette[classes]])
            self.dump.plot(f"{stem}.png", plot_comparison, cloud, self.card, labels, predicted)

    def _write_task_summary(self, metric: Metric) -> dict[str, Any]:
        results = metric.compute_results()
        ious = metric.compute_class_ious()
        protocol = "stored_blocks" if self._has_stored_blocks else self.settings.protocol
        self.log(f"all room eval accuracy: {results['accuracy']:f}")
        self.log(f"Protocol: {protocol} ({PROTOCOL_DESCRIPTIONS[protocol]})")
        for counts in (metric.confusion.sum(1), metric.confusion.sum(0), np.diag(metric.confusion)):
            self.log(str(counts.tolist()))
        self.log(f"Overall accuracy: {results['accuracy']:f}", "IoU:")
        self.log(*map(_format_class_value, self.card.class_names, ious, strict=True))
        self.log(f"mIoU: {results['miou']:f} over {np.count_nonzero(~np.isnan(ious))} classes")
        prediction_paths = (str(self.dump.path / f"{stem}_pred.txt") for stem in self._stems.values())
        write_lines(self.dump.stage_path(self._file_list_path), prediction_paths)
        details = {
            "protocol": protocol,
            "rooms": len(self._stems),
            "count": int(metric.confusion.sum()),
            "per_class_iou": self._map_class_names(ious),
        }
        return details | {"detection": self._write_detections(self._detector)} if self._detector else details

    def _write_detections(self, detector: Detector) -> dict[str, Any]:
        """Write boxes.json and log the table. A class without a true box has no average precision."""
        boxes = {"predicted": detector.predicted_boxes, "true": detector.true_boxes}
        write_json(self.dump.stage("boxes.json"), {key: list(map(dataclasses.asdict, boxes[key])) for key in boxes})
        ground_truth_source = "annotated objects" if detector.is_annotated else "clusters of the true labels"
        self.log(f"Detection, average precision at box IoU {detector.matching_iou}, against {ground_truth_source}:")
        precisions = {}
        for label in detector.class_names:
            precision, predicted_count, true_count = detector.evaluate_class(label)
            self.log(f"{_format_class_value(label, precision)} ({predicted_count} found, {true_count} true)")
            if true_count:
                precisions[label] = precision
        mean = float(np.mean(list(precisions.values()))) if precisions else None
        return {"mean_average_precision": mean, "average_precision": precisions, "truth": ground_truth_source}


def _format_class_value(name: str, value: float) -> str:
    text = "absent" if math.isnan(value) else f"{value:f}"
    return f"{name:>14}: {text}"


def _compute_byte_colors(cloud: Cloud, dataset: LabeledDataset) -> np.ndarray:
    """Return the colors as uint8 [N, 3], at the depth that the preprocessor assumes. Missing colors are black."""
    if not all(name in cloud.fields and is_numeric(cloud.fields[name]) for name in COLORS):
        return np.zeros((len(cloud), 3), np.uint8)
    fields = {name: np.where(get_finite_mask(cloud.fields[name]), cloud.fields[name], 0) for name in COLORS}
    explicit_ranges = dataset.preprocessor.settings.channel_ranges
    channels = create_channels(cloud.replace(fields=fields), COLORS, dataset.card, explicit_ranges, is_checked=False)
    columns = [np.round(255 * scale_values(channel.values, channel.scaling).clip(0, 1)) for channel in channels]
    return np.stack([values.astype(np.uint8) for values in columns], 1)
