"""Digests that identify a cloud's copies, whatever their name, format, float width, rounding, origin and point order.

A cryptographic hash would change with the last bit of one coordinate. A content digest instead stores a few averages
over the points, and the precision of the coordinates. Two clouds are copies if they have the same number of points and
their averages agree to within that precision. The averages do not reveal the points or their location.
"""

import base64
import dataclasses
import hashlib
import math
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from pointnet_tf.card import NORMALS
from pointnet_tf.io.cloud import Cloud
from pointnet_tf.io.fields import INTENSITY, LABEL
from pointnet_tf.io.table_cloud import SKIPPED_PREFIX
from pointnet_tf.preprocessing.channels import get_finite_mask, is_numeric

# Each average is of sin(frequency . position + phase). Changing these invalidates the digests in stored models.
_FREQUENCIES = np.array(
    [[2.1, 0.7, -1.3], [-0.9, 2.3, 1.1], [1.2, -0.8, 2.4], [1.7, 1.9, 0.6], [-1.5, 0.5, -2.2], [0.4, -2.0, -1.8]],
    np.float32,
).T
_PHASES = np.array([0.3, 1.1, 2.0, 2.9, 4.1, 5.2], np.float32)
_AVERAGE_COUNT = len(_PHASES)
_MAX_FREQUENCY = 3

MIN_RELATIVE_ERROR = 1e-5  # Of a coordinate, in radii: text with six significant digits.
MAX_RELATIVE_ERROR = 0.005  # With more, different clouds would match.
FIELD_TOLERANCE = 0.03  # In standard deviations: colors that are reduced to 8 bits.
MAX_FIELD_COUNT = 3
_PREFERRED_FIELDS = ("red", "green", INTENSITY)
_CHUNK_SIZE = 1 << 18
_NAME_PREFIX = "name:"
_QUARTER_SEPARATOR = "#"


def compute_name_digest(name: str) -> str:
    """Return the digest of a benchmark's record, which its `name` identifies."""
    return _NAME_PREFIX + hashlib.sha256(ascii(name).encode()).hexdigest()[:12]


def restrict_to_quarter(digest: str, quarter: int | None) -> str:
    """Return the digest of one `quarter` of a scene. It matches that quarter and the whole scene."""
    return digest if quarter is None else f"{digest}{_QUARTER_SEPARATOR}{quarter}"


def compute_content_digest(cloud: Cloud) -> str:
    """Return the digest of a cloud that has a valid point."""
    is_mesh = cloud.faces is not None
    is_valid = cloud.get_valid_mask()
    if not is_valid.all():
        cloud = cloud.select(is_valid)
    if is_mesh:  # STL repeats a vertex for each of its faces.
        cloud = cloud.select(np.unique(cloud.xyz, axis=0, return_index=True)[1])
    center = cloud.xyz.mean(0)
    radius = math.sqrt(cloud.xyz.var(0).sum()) or 1.0
    fields = _standardize_fields(cloud)

    sums = np.zeros((1 + len(fields), _AVERAGE_COUNT))
    for start in range(0, len(cloud), _CHUNK_SIZE):
        chunk = slice(start, start + _CHUNK_SIZE)
        positions = ((cloud.xyz[chunk] - center) / radius).astype(np.float32)
        weights = np.array([np.ones(len(positions)), *(values[chunk] for values in fields.values())])
        sums += weights @ np.sin(positions @ _FREQUENCIES + _PHASES)
    averages = sums / len(cloud)

    sample = cloud.xyz[:: max(len(cloud) // 256, 1)]
    is_float32 = np.array_equal(sample, sample.astype(np.float32))
    float_error = 2**-24 * np.abs(sample).max() if is_float32 else 0
    values = [radius, float_error, _find_rounding_step(sample, radius), *averages[0]]
    for name, field_averages in zip(fields, averages[1:], strict=True):
        values += [zlib.crc32(ascii(name).encode()) % 2**24, *field_averages]
    return f"{len(cloud)}:{base64.b64encode(np.array(values, '<f4').tobytes()).decode()}"


def _standardize_fields(cloud: Cloud) -> dict[str, np.ndarray]:
    """Return a few fields that vary, with mean 0 and variance 1. They distinguish clouds on one fixed grid."""
    fields: dict[str, np.ndarray] = {}
    for name in sorted(cloud.fields, key=lambda name: (name not in _PREFERRED_FIELDS, name)):
        values = cloud.fields[name]
        is_input = name != LABEL and name not in NORMALS and not name.startswith(SKIPPED_PREFIX)
        if not is_input or not is_numeric(values) or len(fields) == MAX_FIELD_COUNT:
            continue
        if values.dtype.kind == "f":
            values = np.where(get_finite_mask(values), values, 0)
        if values.min() < values.max():
            fields[name] = ((values - values.mean(dtype=np.float64)) / values.std(dtype=np.float64)).astype(np.float32)
    return fields


def _find_rounding_step(xyz: np.ndarray, radius: float) -> float:
    """Return the power of ten to whose multiples `xyz` [n, 3] is rounded, or 0."""
    steps = 10.0 ** (math.floor(math.log10(radius)) - np.arange(6))
    multiples = (xyz - xyz[0]).reshape(1, -1) / steps[:, None]
    is_rounded = np.abs(multiples - np.round(multiples)).max(1) < 0.05
    return float(steps[is_rounded.argmax()]) if is_rounded.any() else 0.0


@dataclasses.dataclass(frozen=True)
class _Descriptors:
    """The decoded content digests of D clouds that have `point_count` points each."""

    point_count: int
    radii: np.ndarray
    float_errors: np.ndarray
    rounding_steps: np.ndarray
    averages: np.ndarray  # [D, _AVERAGE_COUNT]
    fields: list[np.ndarray]  # For each cloud, rows of a name's checksum and that field's averages.

    @classmethod
    def decode(cls, digests: Sequence[str]) -> _Descriptors:
        decoded = [np.frombuffer(base64.b64decode(digest.partition(":")[2]), "<f4") for digest in digests]
        geometry_size = 3 + _AVERAGE_COUNT
        geometry = np.array([values[:geometry_size] for values in decoded], np.float64)
        fields = [values[geometry_size:].reshape(-1, 1 + _AVERAGE_COUNT) for values in decoded]
        point_count = int(digests[0].partition(":")[0])
        return cls(point_count, geometry[:, 0], geometry[:, 1], geometry[:, 2], geometry[:, 3:], fields)

    def compute_tolerances(self, errors: np.ndarray) -> np.ndarray:
        """Return how far the averages may differ if the coordinates differ by `errors`, in radii."""
        # Errors mostly cancel in an average, but not fully: all points of a plane are rounded alike.
        cancellation = np.clip(4 / math.sqrt(self.point_count), 0.25, 1)
        return _MAX_FREQUENCY * cancellation * errors.clip(MIN_RELATIVE_ERROR, MAX_RELATIVE_ERROR)

    def find_pairs(self) -> Iterator[tuple[int, int]]:
        """Yield the index pairs of copies. Only neighbors in the order of the first average are compared."""
        order = np.argsort(self.averages[:, 0])
        sorted_averages = self.averages[order, 0]
        max_step = self.rounding_steps.max() if np.ptp(self.rounding_steps) else 0
        windows = self.compute_tolerances((self.float_errors + max_step) / self.radii)[order]
        window_ends = np.searchsorted(sorted_averages, sorted_averages + windows.max(), "right")
        positions = np.arange(len(order))
        for distance in range(1, len(order)):
            positions = positions[positions + distance < window_ends[positions]]
            if not len(positions):
                return
            yield from self._select_copies(order[positions], order[positions + distance])

    def _select_copies(self, first: np.ndarray, second: np.ndarray) -> Iterator[tuple[int, int]]:
        steps = self.rounding_steps[[first, second]]
        # Copies that are rounded alike are equal. Otherwise the error's standard deviation is 0.3 steps.
        rounding_errors = np.where(steps[0] == steps[1], 0, 0.3 * steps.max(0))
        radii = self.radii[[first, second]]
        tolerances = self.compute_tolerances((self.float_errors[[first, second]].max(0) + rounding_errors) / radii[0])
        differences = np.abs(self.averages[first] - self.averages[second]).max(1)
        is_close = np.maximum(differences, np.abs(radii[1] / radii[0] - 1)) <= tolerances
        for index in np.flatnonzero(is_close):
            field_tolerance = tolerances[index] + FIELD_TOLERANCE / math.sqrt(self.point_count)
            if _are_common_fields_close(self.fields[first[index]], self.fields[second[index]], field_tolerance):
                yield int(first[index]), int(second[index])


def _are_common_fields_close(first: np.ndarray, second: np.ndarray, tolerance: float) -> bool:
    pairs = ((one, other) for one in first for other in second if one[0] == other[0])
    return all(np.abs(one - other).max() <= tolerance for one, other in pairs)


def find_copy_pairs(digests: Sequence[str]) -> Iterator[tuple[int, int]]:
    """Yield enough index pairs of matching `digests` to connect each cloud with all its copies."""
    first_indices: dict[str, dict[str, int]] = defaultdict(dict)  # By the whole cloud's digest, then by quarter.
    for index, digest in enumerate(digests):
        whole_digest, _, quarter = digest.partition(_QUARTER_SEPARATOR)
        first_index = first_indices[whole_digest].setdefault(quarter, index)
        if first_index != index:
            yield first_index, index

    by_point_count = defaultdict(list)
    for digest, quarter_indices in first_indices.items():
        if len(quarter_indices) > 1:
            yield from _pair_quarters(quarter_indices, quarter_indices)
        if not digest.startswith(_NAME_PREFIX):
            by_point_count[digest.partition(":")[0]].append(digest)
    for candidates in by_point_count.values():
        if len(candidates) > 1:
            for first, second in _Descriptors.decode(candidates).find_pairs():
                yield from _pair_quarters(first_indices[candidates[first]], first_indices[candidates[second]])


def _pair_quarters(first: dict[str, int], second: dict[str, int]) -> Iterator[tuple[int, int]]:
    for first_quarter, first_index in first.items():
        for second_quarter, second_index in second.items():
            if first_quarter == second_quarter or not first_quarter or not second_quarter:
                yield first_index, second_index
