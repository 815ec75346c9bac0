"""The settings of each command: the groups that it uses, and its own. The docstrings are the commands' help texts."""

from typing import Annotated, Any, Literal

from pointnet_tf.card import Axis, TaskName
from pointnet_tf.config.base import FlagAliases, NameList, Settings, declare
from pointnet_tf.config.groups import (
    MAX_NUM_POINT,
    AugmentationSettings,
    DataSettings,
    DeviceSettings,
    GeometrySettings,
    InputSettings,
    LossSettings,
    NetworkSettings,
    OptimizerSettings,
    PreprocessingSettings,
    ScheduleSettings,
)


class RunSettings(DeviceSettings):
    """Where and how a run starts. These settings may differ when it resumes."""

    log_dir: Annotated[Any, FlagAliases(("output_dir",))] = declare("log", "The run directory.")
    resume: bool = declare(False, "Continue the run in log_dir exactly, or a TF1 checkpoint there or in --init_from.")
    overwrite: bool = declare(False, "Replace the run in log_dir.")
    init_from: Any = declare(None, "Start from this model's weights, with a new head if the classes differ.")
    strategy: Literal["auto", "mirrored", "multi_worker"] = declare(
        "auto", "auto follows TF_CONFIG, or mirrors over several GPUs."
    )


class TrainSettings(
    NetworkSettings,
    AugmentationSettings,
    LossSettings,
    OptimizerSettings,
    ScheduleSettings,
    PreprocessingSettings,
    DataSettings,
    RunSettings,
):
    """Train a network. The defaults are the paper's for classification; the task, --recipe and --resume change them."""

    model: str | None = declare(None, "The network, such as pointnet_cls (the default), pointnet_sem_seg or cacnn.")
    recipe: Literal["paper", "modern"] = declare("paper", "The source of the settings that are not passed.")
    precision: Literal["float32", "tensor_float32", "mixed_bfloat16", "mixed_float16"] = declare(
        "float32", "Precision of the per-point products."
    )

    # These have no flag.
    validation_data: Any = None
    class_names: NameList | None = None
    callbacks: Any = ()


class EvaluateSettings(DataSettings, DeviceSettings):
    """Evaluate a model on data that it was not trained on. The default is the test split of its run's dataset."""

    model_path: Any = declare("log", "The model, or an export. `{area}` is replaced by the fold's number.")
    model: str | None = declare(None, "The network that the model must be. Default: any.")
    split: Literal["test", "validation"] | None = declare(None, "Default: test if the data has it, else validation.")
    dump_dir: Annotated[Any, FlagAliases(("output_dir",))] = declare("dump", "Directory for the reports.")
    batch_size: int = declare(4, "The batch size over which the reference's loss sums its regularizer.", ge=1)
    num_votes: int = declare(1, "Classification: sum the logits over this many rotations.", ge=1, le=1000)
    visu: bool = declare(False, "Also write plots, and for scenes OBJ files.")
    robustness: bool = declare(False, "Classification: curves for missing points, outliers, noise and rotation.")
    protocol: Literal["all_points", "sampled"] = declare(
        "all_points", "Scenes: evaluate every point, or the reference's samples."
    )
    no_clutter: bool = declare(False, "Scenes: never predict the class `clutter`.")
    detect: bool = declare(False, "Scenes: detect objects in the labels; write their boxes and average precision.")
    output_filelist: Any = declare(None, "Scenes: where to list the _pred.txt files. Default: in dump_dir.")


class ConvertSettings(GeometrySettings):
    """Convert a TF1 checkpoint to a .keras file. What the tensors do not state is assumed, unless passed."""

    class_names: NameList | None = declare(None, "a,b,c or a file with one name per line.")
    channels: NameList | None = declare(None, "Input channels, such as x,y,z,red,green,blue.")
    task: TaskName | None = declare(None, "For pointnet_seg, which supports parts and scenes.")
    num_point: int | None = declare(None, "Points per cloud in training.", ge=1, le=MAX_NUM_POINT)
    up_axis: Axis | None = declare(None, "Vertical axis of the training data.")
    block_size: float | None = declare(None, "Scenes: side length of a block.", gt=0)
    rename: Any = declare(None, "For a fork's scopes: CHECKPOINT_SCOPE=MODEL_SCOPE,... or a JSON file of that map.")
    overwrite: bool = declare(False, "Replace the output.")


class ExportSettings(Settings):
    """Export a model for serving, and verify the export against it."""

    format: Literal["saved_model", "onnx", "litert"] | None = declare(
        None, "Default: by the suffix .onnx or .tflite, otherwise saved_model."
    )
    overwrite: bool = declare(False, "Replace an earlier export.")


class FileSettings(InputSettings, DeviceSettings):
    """The settings of the commands that take standalone files."""

    overwrite: bool = declare(False, "Replace earlier results. Inputs are never replaced.")


class ExplainSettings(FileSettings):
    """Show which points decide a model's output: its critical points and upper-bound shape."""

    output: Any = declare(None, "Directory for the results.")


class PredictSettings(FileSettings):
    """Classify files, or label each of their points."""

    output: Any = declare(None, "Directory for the results or, for one input, a file.")
    category: str | None = declare(None, "Parts: the object's category.")
    format: Literal["ply", "npy", "csv", "las", "laz"] = declare("ply", "Segmenters: the format within a directory.")
    print_json: bool = declare(False, "Print one line of JSON per cloud.", alias="json")  # pydantic reserves `json`.
    top: int = declare(3, "Classifiers: number of classes to show.", ge=1)
    embedding: bool = declare(False, "Classifiers: also return the global feature; with --output, as .npy.")
    preview: bool = declare(False, "Also write a PNG of each prediction.")
