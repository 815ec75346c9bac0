"""What one pass over a user's cloud yields: its statistics, its labels and its digest."""

from collections import Counter

import numpy as np
import pydantic

from pointnet_tf.datasets.digests import compute_content_digest
from pointnet_tf.datasets.labels import Label, encode_labels, is_absent
from pointnet_tf.io.cloud import Cloud
from pointnet_tf.io.fields import LABEL
from pointnet_tf.preprocessing.statistics import CloudStatistics, compute_cloud_statistics


class CloudSummary(pydantic.BaseModel, frozen=True, defer_build=True):
    """A cloud's summary, which is small enough to cache as JSON.

    Attributes:
        label_counts: Each label of its valid points with its number of points, without those that mark absence.
        negative_labels: The negative labels that it has.
        label_field: The name of the field that has its point labels, if any.
    """

    statistics: CloudStatistics
    digest: str
    label_counts: list[tuple[Label, int]]
    negative_labels: list[int]
    label_field: str | None


def summarize_cloud(cloud: Cloud, label_field: str | None) -> CloudSummary:
    """Return the summary of `cloud`, whose field `label` came from the file's `label_field` unless that is None."""
    statistics = compute_cloud_statistics(cloud)
    counts: Counter[Label] = Counter()
    if label_field is not None:
        labels, codes = encode_labels(cloud.fields[LABEL][cloud.get_valid_mask()], cloud.source)
        for label, count in zip(labels, np.bincount(codes).tolist(), strict=True):
            if label is not None:
                counts[label] += count
    return CloudSummary(
        statistics=statistics,
        digest=compute_content_digest(cloud),
        label_counts=[(label, count) for label, count in counts.items() if not is_absent(label)],
        negative_labels=[int(label) for label in counts if is_absent(label)],
        label_field=label_field,
    )
