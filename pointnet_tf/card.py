"""The model card: everything that is needed to use a model without its dataset."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

import pydantic

from pointnet_tf.errors import UserError
from pointnet_tf.migrations import MODEL_FORMAT_VERSION, migrate_card
from pointnet_tf.validated_model import ValidatedModel

TaskName = Literal["classification", "parts", "scenes"]
Axis = Literal["x", "y", "z"]

XYZ = ("x", "y", "z")
NORMALS = ("nx", "ny", "nz")
COLORS = ("red", "green", "blue")
ROOM_XYZ = ("room_x", "room_y", "room_z")
SCENE_CHANNELS = XYZ + COLORS + ROOM_XYZ

IGNORED = -1  # The class index of a point or cloud that has no label.


def _convert_to_pairs(mapping: Mapping[str, Sequence[float]]) -> list[list[Any]]:
    return [[key, list(values)] for key, values in mapping.items()]


# Stored as a list of pairs: the order matters, and the keys are the user's text.
type OrderedMapping[Value] = Annotated[
    dict[str, Value], pydantic.BeforeValidator(dict), pydantic.PlainSerializer(_convert_to_pairs)
]


class ModelCard(ValidatedModel):
    """A model's task, classes and fitted preprocessor, as plain data. Every `.keras` file and export stores it.

    Attributes:
        task: What the model predicts.
        class_names: One name per logit.
        label_values: The number of each class in the user's files, where that is not its index.
        label_aliases: By class name, the further numbers of a class that merges several of the user's labels.
        categories: For parts, the class indices of each object category.
        channels: The name of each input channel; the first three are x, y and z.
        num_point: Points per cloud in training.
        block_size: For scenes, the side length of a block, in the training data's units.
        up_axis: The vertical axis of the training data. The network receives objects in that orientation, scenes z-up.
        files_up_axis: The vertical axis of later files of every format, if training specified one.
        converts_up_axis: Whether a file's format decides its vertical axis, as for a benchmark's model.
        meters_per_unit: The network's unit of length, if the training files or `--units` stated one.
        files_meters_per_unit: The unit of later files that state none, if fine-tuning used another than the network's.
        channel_ranges: For a channel with no natural range, such as intensity, the values that map to 0 and 1.
        color_range: The training data's value of full brightness. It applies to files whose type does not state one.
        columns: The column names of the training data's headerless tables. They apply to later tables too.
        sample_size: A classifier receives at most this many points of a cloud. None means all of them.
        input_ranges: The lowest and highest value, over the training clouds, of each statistic of the input checks.
        label_field: The `--label_field` of training.
        ignored_labels: The `--ignore_labels` of training.
        training_digests: A digest of each cloud that the weights were trained on, so that none is evaluated.
        unfinished_steps: For a model saved before the end of its run, the completed and the planned step count.
        network: The network's name in the registry. It is empty for a user's own architecture.
        options: The network's own options, such as ablation switches.
        requires_fixed_point_count: Whether the output depends on point density and order, so that inference runs on
            shuffled samples of `num_point` points.
    """

    task: TaskName
    class_names: tuple[str, ...]
    label_values: tuple[int, ...] | None = None
    label_aliases: OrderedMapping[tuple[int, ...]] = {}
    categories: OrderedMapping[tuple[int, ...]] = {}

    channels: tuple[str, ...] = XYZ
    num_point: int = 1024
    block_size: float | None = None
    up_axis: Axis = "y"
    files_up_axis: Axis | None = None
    converts_up_axis: bool = True
    meters_per_unit: float | None = None
    files_meters_per_unit: float | None = None
    channel_ranges: OrderedMapping[tuple[float, float]] = {}
    color_range: float | None = None
    columns: tuple[str, ...] | None = None
    sample_size: int | None = None
    input_ranges: OrderedMapping[tuple[float, float]] = {}

    label_field: str | None = None
    ignored_labels: tuple[str, ...] = ()
    training_digests: tuple[str, ...] = pydantic.Field((), repr=False)
    unfinished_steps: tuple[int, int] | None = None

    network: str = ""
    options: dict[str, Any] = {}
    requires_fixed_point_count: bool = False

    def __init__(self, task: TaskName, class_names: Sequence[str], **fields: Any) -> None:
        super().__init__(task=task, class_names=class_names, **fields)

    @pydantic.field_validator("channels")
    @classmethod
    def _validate_channels(cls, channels: tuple[str, ...]) -> tuple[str, ...]:
        if channels[:3] != XYZ or len(set(channels)) < len(channels):
            raise UserError(f"channels must start with x,y,z and contain no duplicate, not {','.join(channels)}")
        return channels

    @property
    def num_classes(self) -> int:
        """The number of logits."""
        return len(self.class_names)

    @property
    def preprocessing(self) -> str:
        """The preprocessor's name: `blocks` for a partitioned scene, `unit_sphere` for a normalized object."""
        return "blocks" if self.block_size else "unit_sphere"

    @property
    def vector_starts(self) -> tuple[int, ...]:
        """The first channel index of each vector that rotates with the object: positions, and normals if present."""
        return tuple(index for index in range(len(self.channels)) if self.channels[index : index + 3] in (XYZ, NORMALS))

    def to_json(self) -> dict[str, Any]:
        """Return the card as JSON data in the current format."""
        header = {"format_version": MODEL_FORMAT_VERSION, "preprocessing": self.preprocessing}
        return header | self.model_dump(mode="json")

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        """Return the card of JSON data in any released format."""
        fields = migrate_card(stored)
        del fields["format_version"], fields["preprocessing"]
        return cls(**fields)
