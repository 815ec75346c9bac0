"""The settings, grouped by concern. The training defaults are the paper's for classification; recipes override them."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import pydantic

from pointnet_tf.card import Axis, TaskName
from pointnet_tf.config.base import CountList, FlagAliases, LengthList, NameList, Settings, declare
from pointnet_tf.errors import UserError

MAX_NUM_POINT = 1 << 20
METERS_PER_UNIT = {"m": 1.0, "cm": 0.01, "mm": 0.001, "ft": 0.3048}


def _parse_channel_ranges(value: Any) -> Any:
    """Convert `intensity=0:255,color=0:1` to a mapping, and check that every range is increasing."""
    try:
        if not isinstance(value, Mapping):
            pairs = (entry.split("=") for entry in value.split(","))
            value = {name: bounds.split(":") for name, bounds in pairs}
        ranges = {name.strip().lower(): (float(low), float(high)) for name, (low, high) in value.items()}
    except ValueError, TypeError, AttributeError:
        ranges = {}
    if value and (not ranges or any(low >= high for low, high in ranges.values())):
        raise UserError(f"--channel_ranges must be NAME=LOW:HIGH with LOW below HIGH, as in color=0:255, not {value}")
    return ranges


class DeviceSettings(Settings):
    """Where the network runs."""

    gpu: int | None = declare(None, "Use only this GPU. Default: every visible one.", ge=0)


class InputSettings(Settings):
    """What the input files do not state themselves. Training stores these in the model for later files."""

    up_axis: Axis | None = declare(
        None, "Vertical axis of the files. Default: the training data's; for a benchmark's model, the format's."
    )
    columns: NameList | None = declare(
        None, "Names of a table's columns, such as x,y,z,skip,label. Default: its header, or the training data's."
    )
    units: Literal["m", "cm", "mm", "ft"] | None = declare(
        None, "Unit of the coordinates. Default: what the file states, or the training data's."
    )
    channel_ranges: Annotated[dict[str, tuple[float, float]], pydantic.BeforeValidator(_parse_channel_ranges)] = (
        declare({}, "Values that map to 0 and 1, such as intensity=0:65535,color=0:255. Default: the training data's.")
    )


class DataSettings(InputSettings):
    """Which dataset to read, and how to split it."""

    data: Any = declare(None, "Data directory, or `demo`. Default: the reference's directory under data/.")
    task: TaskName | None = declare(None, "For data that could be either: parts of whole objects, or scenes.")
    num_point: Annotated[int, FlagAliases(("point_num",))] = declare(
        1024, "Points per cloud. Parts use 2048, scenes 4096, and a trained model its own.", ge=1, le=MAX_NUM_POINT
    )
    label_field: str | None = declare(None, "Field, or column number from 1, of each point's label.")
    ignore_labels: NameList = declare((), "Labels, by name or value, to exclude from training and evaluation.")
    test_area: str | None = declare(None, "Scenes: the test area (default 6), or `all` for every fold.")
    test_rooms: Annotated[NameList | None, FlagAliases(("room_data_filelist",))] = declare(
        None, "Scenes: the test rooms, instead of an area: a,b,c or a file with one name per line."
    )
    validation_split: float | None = declare(
        None, "Fraction of the training files to validate on. Default: 0.2 if the data has no other split.", gt=0, lt=1
    )
    seed: int = declare(0, "Seed of every random number.", ge=0, lt=2**31)

    @pydantic.model_validator(mode="after")
    def _validate_test_split(self) -> Self:
        if self.test_area == "all" and self.test_rooms:
            raise UserError("--test_area all and --test_rooms contradict each other; pass one")
        return self


class PreprocessingSettings(InputSettings):
    """Overrides of what is otherwise fitted on the training data."""

    channels: NameList | None = declare(None, "Input channels, such as x,y,z,nx,ny,nz. Default: what the data has.")
    block_size: float | None = declare(
        None, "Scenes: side length of a block. Default: S3DIS 1, vKITTI 3, other data by point density.", gt=0
    )
    stride: float | None = declare(None, "Scenes: distance between training blocks. Default: half a block.", gt=0)


class ScheduleSettings(Settings):
    """The length of a run and the contents of its batches."""

    max_epoch: Annotated[int, FlagAliases(("epoch",))] = declare(250, "Number of epochs.", ge=1)
    batch_size: Annotated[int, FlagAliases(("batch",))] = declare(32, "Clouds per step, over all replicas.", ge=1)
    balance: float = declare(
        0, "Classification: sample rare classes more often, from 0 (never) to 1 (all equally often).", ge=0, le=1
    )
    coarse_share: float = declare(0, "Fraction of the epochs, from the first, that train on fewer points.", ge=0, le=1)
    coarse_points: int = declare(
        0, "Evenly spread points per cloud in the epochs of --coarse_share; 0 takes a random quarter.", ge=0
    )


class OptimizerSettings(Settings):
    """The optimizer and its learning rate schedule."""

    optimizer: Literal["adam", "momentum", "muon"] = declare("adam", "The update rule.")
    learning_rate: float = declare(0.001, "The initial learning rate.", gt=0)
    transform_rate: float = declare(1, "Learning rate multiplier of each T-Net's last layer.", gt=0)
    momentum: float = declare(0.9, "For --optimizer momentum.", ge=0, le=1)
    schedule: Literal["step", "cosine"] = declare("step", "Shape of the learning rate's decay.")
    decay_step: int = declare(200_000, "Clouds between decays.", gt=0)
    decay_rate: float = declare(0.7, "Factor of each decay.", gt=0)
    decoupled_decay: float = declare(0, "AdamW's weight decay.", ge=0)


class LossSettings(Settings):
    """The terms of the loss."""

    wd: float = declare(0, "Adds this times half the kernels' squared norm to the loss.", ge=0)
    label_smoothing: float = declare(0, "Probability mass that is spread over all classes.", ge=0, lt=1)
    class_weights: NameList | None = declare(None, "`balanced`, `inverse_log`, or one weight per class.")
    category_weight: float = declare(0, "pointnet_part_seg: the category head's fraction of the loss.", ge=0, le=1)


class AugmentationSettings(Settings):
    """Random transformations of the training batches."""

    rotate: bool = declare(False, "Rotate each cloud about the up axis. The recipes do so in classification.")
    jitter: float = declare(0, "Standard deviation of the noise on coordinates.", ge=0)
    scale: float = declare(1, "Scale each axis by up to this factor, or its inverse.", ge=1)
    shift: float = declare(0, "Translate each cloud by up to this along each axis.", ge=0)
    mirror: bool = declare(False, "Reflect each cloud at random along each horizontal axis.")
    warp: float = declare(0, "Amplitude of four long sinusoidal waves that deform each cloud.", ge=0)
    tilt: float = declare(0, "Standard deviation, in radians, of a small rotation about each axis.", ge=0)
    uniform_scale: float = declare(1, "Scale all axes together by up to this factor, or its inverse.", ge=1)
    shuffle_points: bool = declare(False, "Reorder each cloud's points, on which PointNet++'s groups depend.")
    point_dropout: float = declare(0, "Drop a random fraction of each cloud's points, up to this.", ge=0, lt=1)


class GeometrySettings(Settings):
    """PointNet++'s sampling and grouping, which its weights do not determine."""

    center_counts: CountList | None = declare(None, "PointNet++: centers of each level, such as 512,128.")
    radii: LengthList | None = declare(None, "PointNet++: ball radius of each scale of each level, such as 0.2,0.4.")
    group_sizes: CountList | None = declare(None, "PointNet++: points per ball, in the order of --radii.")


class NetworkSettings(GeometrySettings):
    """Options of the network. Their defaults are those of each network's function."""

    input_transform: bool | None = declare(None, "Use the input T-Net.")
    feature_transform: bool | None = declare(None, "Use the feature T-Net.")
    reg_weight: float | None = declare(None, "Weight of the orthogonality loss.", ge=0)
    keep_prob: float | None = declare(None, "Dropout's keep probability in the head.", gt=0, le=1)
    attention: bool | None = declare(None, "cacnn: use attention encoding.")
    context: bool | None = declare(None, "cacnn: use context RNN encoding.")
    heads: int | None = declare(None, "cacnn: number of attention heads.", ge=1, le=64)
    residual: bool | None = declare(None, "cacnn: use the trunk's residual connections.")
    score_relu: bool | None = declare(None, "cacnn: apply ReLU to the attention scores, as GAPNet does.")
    category_input: bool | None = declare(None, "CACNN: take the object's category as an input, as PointNet does.")
    attention_keep_prob: float | None = declare(None, "CACNN: dropout's keep probability in the heads.", gt=0, le=1)
    xyz_scale: float | None = declare(None, "CACNN, PointNet++: factor on coordinates and offsets.", gt=0)
