"""The files of the reference's part_seg/test.py."""

from typing import Any

import numpy as np

from pointnet_tf.benchmark_metadata import SHAPENET_CATEGORIES, SHAPENET_SYNSETS
from pointnet_tf.card import IGNORED
from pointnet_tf.io.atomic_write import write_csv, write_lines, write_rows
from pointnet_tf.io.cloud import Cloud
from pointnet_tf.prediction.evaluation import EvaluatedCloud
from pointnet_tf.prediction.palette import create_palette
from pointnet_tf.reports.base_report import Report
from pointnet_tf.reports.previews import plot_comparison
from pointnet_tf.tasks.metrics import Metric, compute_part_ious, count_part_overlaps

MAX_PLOT_COUNT = 20
_PROGRESS_PERIOD = 100
_CORRECT_AND_WRONG_COLORS = np.array([(0, 0, 1), (1, 0, 0)])
_CATEGORY_COLUMNS = ("count", "accuracy", "miou")


class PartReport(Report):
    """Writes log.txt, per_category.csv, and for shape I: I_gt.obj, I_pred.obj, I_diff.obj, I.log, and maybe I.png."""

    def add_cloud(self, fold_index: int, evaluated: EvaluatedCloud) -> None:
        """Write one shape's files. The OBJ files have its valid points, in its file's own coordinates."""
        dataset = self.folds[fold_index].dataset
        index = evaluated.index
        if index % _PROGRESS_PERIOD == 0:
            self.log(f"{index}/{len(dataset)} ...")
        labels = evaluated.labels
        predicted = evaluated.output.classes
        xyz = dataset.read_cloud(index).xyz[evaluated.point_indices]
        palette = create_palette(self.card) / 255
        is_wrong = (labels != IGNORED) & (labels != predicted)
        error_colors = _CORRECT_AND_WRONG_COLORS[is_wrong.astype(np.uint8)]
        for tag, colors in (("gt", palette[labels]), ("pred", palette[predicted]), ("diff", error_colors)):
            write_rows(self.dump.stage(f"{index}_{tag}.obj"), "v %f %f %f %f %f %f", [xyz, colors])
        write_lines(self.dump.stage(f"{index}.log"), self._format_shape_log(fold_index, evaluated))
        if self.settings.visu and index < MAX_PLOT_COUNT:
            cloud = Cloud(evaluated.cloud.name, evaluated.cloud.arrays["points"][:, :3].astype(np.float64))
            self.dump.plot(f"{index}.png", plot_comparison, cloud, self.card, labels, predicted)

    def _get_categories(self) -> dict[str, tuple[int, ...]]:
        return self.card.categories or {"all": tuple(range(self.card.num_classes))}

    def _format_shape_log(self, fold_index: int, evaluated: EvaluatedCloud) -> list[str]:
        categories = self._get_categories()
        category_names = list(categories)
        category_name = category_names[evaluated.cloud.category]
        shape_metric = self._create_metric(fold_index)
        shape_metric.update(evaluated.labels, evaluated.output.classes, evaluated.cloud.category)

        lines = [f"Total Point: {len(evaluated.labels)}", f"Ground Truth: {category_name}"]
        if "category_logits" in evaluated.output.cloud_outputs:
            lines.append(f"Predict: {category_names[evaluated.output.cloud_outputs['category_logits'].argmax()]}")
        lines += [f"Accuracy: {shape_metric.compute_mean('accuracy'):f}", f"IoU: {shape_metric.compute_mean('iou'):f}"]
        lines.append("IoU details:")
        overlaps = count_part_overlaps(evaluated.labels, evaluated.output.classes, categories[category_name])
        for predicted_count, true_count, correct_count, iou in zip(*overlaps, compute_part_ious(overlaps), strict=True):
            union_count = predicted_count + true_count - correct_count
            lines.append(f"_{predicted_count}_{true_count}_{correct_count}_{union_count}__{iou:g}")
        return lines

    def _list_task_file_names(self) -> list[str]:
        shape_count = len(self.folds[0].records)
        suffixes = ("_gt.obj", "_pred.obj", "_diff.obj", ".log")
        names = [f"{index}{suffix}" for index in range(shape_count) for suffix in suffixes]
        if self.settings.visu:
            names += [f"{index}.png" for index in range(min(shape_count, MAX_PLOT_COUNT))]
        return ["log.txt", "per_category.csv", *names]

    def _write_task_summary(self, metric: Metric) -> dict[str, Any]:
        results = metric.compute_results()
        self.log(f"Accuracy: {results['accuracy']:f}", f"IoU: {results['miou']:f}")
        titles = SHAPENET_SYNSETS if self.card.categories == SHAPENET_CATEGORIES else {}
        per_category = {}
        for category, name in enumerate(self._get_categories()):
            title = titles.get(name, name)
            shape_count = metric.count_clouds(category)
            self.log(f"\t {title} Total Number: {shape_count}")
            if shape_count:
                accuracy = metric.compute_mean("accuracy", category)
                miou = metric.compute_mean("iou", category)
                self.log(f"\t {title} Accuracy: {accuracy:f}", f"\t {title} IoU: {miou:f}")
                per_category[name] = dict(zip(_CATEGORY_COLUMNS, (shape_count, accuracy, miou), strict=True))
        self.log(f"Instance mIoU: {results['miou']:f}")
        self.log(f"Class mIoU: {results['class_miou']:f} over {len(per_category)} categories")
        write_lines(self.dump.stage("log.txt"), self.log_lines)
        rows = ([name, *values.values()] for name, values in per_category.items())
        write_csv(self.dump.stage("per_category.csv"), [["category", *_CATEGORY_COLUMNS], *rows])
        return {"count": metric.count_clouds(), "per_category": per_category}
