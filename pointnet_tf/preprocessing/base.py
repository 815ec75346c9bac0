"""The preprocessor interface, and the steps that every preprocessor applies first."""

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar

import numpy as np

from pointnet_tf.card import NORMALS, Axis, ModelCard
from pointnet_tf.config.groups import InputSettings, PreprocessingSettings
from pointnet_tf.errors import UserError
from pointnet_tf.io.cloud import Cloud
from pointnet_tf.preprocessing import channels
from pointnet_tf.preprocessing.geometry import convert_up_axis

type Arrays = Mapping[str, np.ndarray]

REPEATED = -1  # The row index of a point that only pads a validation example.


@dataclasses.dataclass(frozen=True)
class Conventions:
    """The reference implementation's conventions, which apply to its own benchmark files only.

    Attributes:
        is_benchmark: Every point is real and in range, so outlier detection and the input checks are skipped.
        is_preprocessed: The coordinates are stored as the network takes them, as in the reference's HDF5 files.
        use_first_points: A cloud is its first points, not a random sample.
    """

    is_benchmark: bool = False
    is_preprocessed: bool = False
    use_first_points: bool = False


@dataclasses.dataclass(frozen=True)
class Segment:
    """Points that go through the network together at inference: an object, or one block of a scene.

    Attributes:
        load_points: Returns the network's input, float32 [point_count, K].
        rows: The rows of the prepared cloud that receive the first `len(rows)` outputs. Later points are context.
    """

    load_points: Callable[[], np.ndarray]
    point_count: int
    rows: np.ndarray


class Preprocessor(abc.ABC):
    """Applies a card to clouds.

    `prepare` does the work that is needed once per cloud and returns plain arrays, which can be cached. Their rows are
    the cloud's valid points, and `point_indices` [n] maps each row to its point; for a classifier's mesh, to a
    sample of its surface. The other methods take those arrays.

    Args:
        card: The fitted card.
        has_point_labels: Whether the network labels each point, rather than the whole cloud.
        settings: What the user states about these files. It overrides the card and the files.
        conventions: For a benchmark's files.
    """

    default_up_axis: ClassVar[Axis]  # Of training files whose format has no convention.
    derived_channels: ClassVar[tuple[str, ...]] = ()  # Channels that are computed, not read from a field.

    def __init__(
        self,
        card: ModelCard,
        has_point_labels: bool,
        settings: InputSettings | None = None,
        conventions: Conventions | None = None,
    ) -> None:
        self.card = card
        self.has_point_labels = has_point_labels
        # Training passes more than `InputSettings`: its `stride` is kept too.
        self.settings = (settings or InputSettings()).select_group(PreprocessingSettings)
        self.conventions = conventions or Conventions()
        self.field_names = [name for name in card.channels[3:] if name not in self.derived_channels]
        if unknown := self.settings.channel_ranges.keys() - {*self.field_names, channels.COLOR}:
            known = ",".join(card.channels)
            raise UserError(f"--channel_ranges names {min(unknown)}, which is not among the model's channels {known}")

    @classmethod
    @abc.abstractmethod
    def get_network_up_axis(cls, card: ModelCard) -> Axis:
        """Return the vertical axis of the network's input."""

    @classmethod
    @abc.abstractmethod
    def fit_geometry(
        cls, card: ModelCard, extents: np.ndarray, point_counts: Sequence[int], settings: PreprocessingSettings
    ) -> ModelCard:
        """Return `card` with this preprocessor's own parameters.

        Args:
            extents: The size [clouds, 3] of each training cloud, z-up and in the network's unit. For a benchmark,
                whose card is already complete, there are none.
            point_counts: The number of points of each.
        """

    @abc.abstractmethod
    def prepare(self, cloud: Cloud, is_training: bool = False) -> Arrays:
        """Preprocess `cloud`, or raise `UserError` if it is unusable or unlike the training data."""

    @abc.abstractmethod
    def count_examples(self, arrays: Arrays) -> int:
        """Return how many training or validation examples the prepared cloud provides."""

    @abc.abstractmethod
    def sample_training_example(
        self, arrays: Arrays, example_index: int, point_count: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return random points of one example, float32 [point_count, K], and their rows [point_count]."""

    @abc.abstractmethod
    def sample_validation_example(
        self, arrays: Arrays, example_index: int, point_count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return fixed points of one example, float32 [point_count, K], and their rows, `REPEATED` for padding."""

    @abc.abstractmethod
    def list_segments(self, arrays: Arrays) -> list[Segment]:
        """Return the network inputs that give each row, or the whole cloud as row 0, exactly one output."""

    def find_examples(self, arrays: Arrays, is_labeled: np.ndarray) -> list[int]:
        """Return the indices of the examples that have a label. `is_labeled` is bool, per row or for the cloud."""
        return list(range(self.count_examples(arrays))) if is_labeled.any() else []

    def describe_examples(self) -> str:
        """Return what the examples are, in the plural, for messages."""
        return "clouds"

    def get_cache_key(self) -> object:
        """Return everything besides the cloud and `is_training` that the result of `prepare` depends on."""
        card_fields = {
            *("channels", "num_point", "block_size", "up_axis", "files_up_axis", "converts_up_axis"),
            *("meters_per_unit", "files_meters_per_unit", "channel_ranges", "color_range", "input_ranges"),
        }
        card_values = self.card.model_dump(include=card_fields)
        return card_values, self.has_point_labels, self.settings.model_dump(), dataclasses.astuple(self.conventions)

    def get_file_up_axis(self, cloud: Cloud) -> Axis:
        """Return the axis that is taken to be vertical in `cloud`."""
        format_axis = cloud.format_up_axis if self.card.converts_up_axis else None
        return cloud.up_axis or self.settings.up_axis or self.card.files_up_axis or format_axis or self.card.up_axis

    def _select_valid_points(self, cloud: Cloud) -> tuple[Cloud, np.ndarray]:
        """Return the points that have a value in every channel of the model, and their indices [n]."""
        is_valid = cloud.get_valid_mask()
        for values in channels.find_fields(cloud, self.field_names).values():
            if values.dtype.kind == "f":
                is_valid &= channels.get_finite_mask(values)
        if is_valid.all():
            return cloud, np.arange(len(cloud), dtype=np.uint32)
        return select_valid_points(cloud, is_valid), np.flatnonzero(is_valid).astype(np.uint32)

    def _reorient_cloud(self, cloud: Cloud, target_axis: Axis) -> Cloud:
        """Rotate the positions and normals so that `target_axis` is vertical."""
        source_axis = self.get_file_up_axis(cloud)
        if source_axis == target_axis:
            return cloud
        fields = dict(cloud.fields)
        if set(NORMALS) <= fields.keys():
            normals = np.stack([fields[name] for name in NORMALS], 1)
            fields |= dict(zip(NORMALS, convert_up_axis(normals, source_axis, target_axis).T, strict=True))
        return cloud.replace(
            xyz=convert_up_axis(cloud.xyz, source_axis, target_axis), fields=fields, up_axis=target_axis
        )

    def _create_channels(self, cloud: Cloud) -> list[channels.Channel]:
        is_checked = not self.conventions.is_benchmark
        return channels.create_channels(cloud, self.field_names, self.card, self.settings.channel_ranges, is_checked)


def select_valid_points(cloud: Cloud, is_valid: np.ndarray) -> Cloud:
    """Return the points of `cloud` where `is_valid` [N] is true, or raise `UserError` if there are none."""
    if not is_valid.any():
        raise UserError(f"{cloud.source} has no valid point: all are NaN, infinite or marked as absent")
    return cloud.select(is_valid)


def pad_rows(rows: np.ndarray, point_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Truncate or repeat `rows` to [point_count]. Return them, and a copy with `REPEATED` for the repeats."""
    padded_rows = np.resize(rows, point_count).astype(np.int64)
    marked_rows = padded_rows.copy()
    marked_rows[len(rows) :] = REPEATED
    return padded_rows, marked_rows


def create_no_shape_error(cloud: Cloud) -> UserError:
    """Return the error for a cloud whose points coincide."""
    return UserError(f"{cloud.source} has no shape: its {len(cloud)} points are all at one position")
