"""What every output format writes: a cloud's columns, and its predicted labels."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from pointnet_tf.card import XYZ
from pointnet_tf.io.cloud import Cloud


@dataclasses.dataclass(frozen=True)
class PointLabels:
    """A prediction for each point of a cloud.

    Attributes:
        values: Each point's integer label, [N].
        is_labeled: bool [N]. The value of any other point is a placeholder.
        colors: Each point's class color, uint8 [N, 3].
        names: The name of each label value.
        are_class_indices: Whether the values are indices of the model's classes, not numbers from the user's files.
    """

    values: np.ndarray
    is_labeled: np.ndarray
    colors: np.ndarray
    names: Mapping[int, str]
    are_class_indices: bool

    @property
    def has_names(self) -> bool:
        """Whether any name says more than its value."""
        return any(name != str(value) for value, name in self.names.items())


def get_output_columns(cloud: Cloud, added_columns: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the coordinates, the fields and `added_columns`. A displaced field gets the prefix `original_`."""
    columns = dict(zip(XYZ, cloud.xyz.T, strict=True))
    for name, values in cloud.fields.items():
        new_name = name
        while new_name in added_columns or new_name in columns or (new_name != name and new_name in cloud.fields):
            new_name = f"original_{new_name}"
        columns[new_name] = values
    return columns | dict(added_columns)
