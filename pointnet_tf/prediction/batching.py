"""Runs a backend over segments of any sizes, in full batches."""

import collections
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from pointnet_tf.prediction.backend import Backend
from pointnet_tf.preprocessing.base import Segment
from pointnet_tf.preprocessing.geometry import compute_shuffled_order

BATCH_POINT_COUNT = 1 << 14  # Enough to occupy the processor, and few enough to keep the widest tensor near 100 MB.
MAX_SEGMENTED_POINT_COUNT = 1 << 15  # A larger object or block is labeled in random samples of at most this size.

type Outputs = dict[str, np.ndarray]


def run_in_batches(backend: Backend, clouds: Iterable[tuple[np.ndarray, int]]) -> Iterator[Outputs]:
    """Yield the outputs of each pair of points [n, K] and category in `clouds`, in order.

    Per-point outputs may have more than n rows, because of padding. Clouds of similar sizes should be adjacent.
    """
    # Repeated points change no max, but would change a mean or a neighborhood, which a user's own network may have.
    can_pad = bool(backend.card.network) and not backend.card.requires_fixed_point_count
    batch: list[tuple[np.ndarray, int]] = []
    largest_size = 0
    for points, category in clouds:
        is_full = (len(batch) + 1) * max(largest_size, len(points)) > BATCH_POINT_COUNT
        if batch and (is_full or (not can_pad and len(points) != largest_size)):
            yield from _run_batch(backend, batch, can_pad)
            batch = []
            largest_size = 0
        batch.append((points, category))
        largest_size = max(largest_size, len(points))
    if batch:
        yield from _run_batch(backend, batch, can_pad)


def _run_batch(backend: Backend, batch: Sequence[tuple[np.ndarray, int]], can_pad: bool) -> Iterator[Outputs]:
    size = max(len(points) for points, _ in batch)
    if can_pad and size != backend.card.num_point:
        size = _round_up_size(size)
    padded = np.stack([np.resize(points, (size, points.shape[1])) for points, _ in batch])
    outputs = backend.run(padded, np.array([category for _, category in batch], np.int32))
    for index in range(len(batch)):
        yield {name: values[index] for name, values in outputs.items()}


def _round_up_size(size: int) -> int:
    """Round up by at most a sixteenth. Each new shape costs the runtime a set-up, so fewer shapes are faster."""
    step = 1 << max(size.bit_length() - 5, 0)
    return math.ceil(size / step) * step


def run_segments(
    backend: Backend, segments: Sequence[Segment], categories: Sequence[int], has_point_labels: bool
) -> Iterator[tuple[int, Outputs]]:
    """Yield the index and the outputs of each segment, smallest first. Only one batch of points is loaded at a time.

    `logits` has the shape [len(segment.rows), S], for a classifier too.
    """
    # For each sample in flight: its segment, the segment's points that it labels, and whether it is the last one.
    pending: collections.deque[tuple[int, np.ndarray | None, bool]] = collections.deque()

    def iterate_samples() -> Iterator[tuple[np.ndarray, int]]:
        for index in np.argsort([segment.point_count for segment in segments], kind="stable").tolist():
            points = segments[index].load_points()
            samples = _split_into_samples(backend, points) if has_point_labels else []
            for sample_index, (input_indices, output_indices) in enumerate(samples):
                pending.append((index, output_indices, sample_index == len(samples) - 1))
                yield points[input_indices], categories[index]
            if not samples:
                pending.append((index, None, True))
                yield points, categories[index]

    logits = None
    for outputs in run_in_batches(backend, iterate_samples()):
        index, output_indices, is_last = pending.popleft()
        if output_indices is None:
            logits = np.atleast_2d(outputs["logits"])
        else:
            if logits is None:
                logits = np.empty((segments[index].point_count, backend.card.num_classes), np.float32)
            logits[output_indices] = outputs["logits"][: len(output_indices)]
        if is_last:
            yield index, outputs | {"logits": logits[: len(segments[index].rows)]}
            logits = None


def _split_into_samples(backend: Backend, points: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the indices of each sample's input points and of the first ones that it labels; none if one pass does."""
    if backend.card.requires_fixed_point_count:
        order = compute_shuffled_order(points)
        size = backend.card.num_point
        starts = range(0, len(order), size)
        return [(order.take(range(start, start + size), mode="wrap"), order[start : start + size]) for start in starts]
    if len(points) <= MAX_SEGMENTED_POINT_COUNT:
        return []
    sample_count = math.ceil(len(points) / MAX_SEGMENTED_POINT_COUNT)
    return [(indices, indices) for indices in np.array_split(compute_shuffled_order(points), sample_count)]
