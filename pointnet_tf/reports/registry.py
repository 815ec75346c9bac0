"""Each task's report."""

from pointnet_tf.card import TaskName
from pointnet_tf.config.commands import EvaluateSettings
from pointnet_tf.errors import UserError
from pointnet_tf.reports.base_report import Report
from pointnet_tf.reports.classification_report import ClassificationReport
from pointnet_tf.reports.part_report import PartReport
from pointnet_tf.reports.scene_report import SceneReport

REPORTS: dict[TaskName, type[Report]] = {
    "classification": ClassificationReport,
    "parts": PartReport,
    "scenes": SceneReport,
}


def check_task_options(settings: EvaluateSettings, task: TaskName) -> None:
    """Raise `UserError` if `settings` changes an option that only another task than `task` has."""
    for other_task, report_class in REPORTS.items():
        for name in report_class.option_names:
            is_default = getattr(settings, name) == EvaluateSettings.model_fields[name].default
            if not is_default and name not in REPORTS[task].option_names:
                raise UserError(f"--{name} is for {other_task}, but the model is for {task}; omit it")
