"""Which records are copies of each other, or of what a model was trained on."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from pointnet_tf.datasets.digests import compute_name_digest, find_copy_pairs, restrict_to_quarter
from pointnet_tf.datasets.spec import DatasetRecord


def get_digest(record: DatasetRecord) -> str:
    """Return the digest of a user's record by its contents, and of a benchmark's by its name."""
    name = record.split_key.removesuffix(get_quarter_suffix(record.quarter))
    return restrict_to_quarter(record.summary.digest if record.summary else compute_name_digest(name), record.quarter)


def get_quarter_suffix(quarter: int | None) -> str:
    """Return what follows a scene's name in the name of its `quarter`."""
    return "" if quarter is None else f" quarter {quarter + 1}"


def _label_components(node_count: int, pairs: Iterable[tuple[int, int]]) -> list[int]:
    """Return for each node the lowest index in its connected component."""
    parents = list(range(node_count))

    def find_root(node: int) -> int:
        while parents[node] != node:
            parents[node] = parents[parents[node]]
            node = parents[node]
        return node

    for pair in pairs:
        low, high = sorted(map(find_root, pair))
        parents[high] = low
    return [find_root(node) for node in range(node_count)]


def _find_name_pairs(records: Sequence[DatasetRecord]) -> Iterator[tuple[int, int]]:
    """Yield index pairs of records that share a split key, or are files of one stem in different formats."""
    first_indices: dict[object, int] = {}
    indices_by_stem = defaultdict(list)
    for index, record in enumerate(records):
        yield first_indices.setdefault(record.split_key, index), index
        if record.summary and record.files and record.row is None and record.quarter is None:
            path = record.files[0]
            yield first_indices.setdefault((path.parent, path.stem), index), index
            # Equal point labels distinguish a converted scene from another site's file of the same name.
            indices_by_stem[frozenset(record.get_label_counts().items()), path.stem].append(index)
    # mesh/a.obj and points/a.npy are one shape too, but not 1/model.npy, 2/model.npy and 3/model.ply.
    for indices in indices_by_stem.values():
        if len({records[index].files[0].suffix.lower() for index in indices}) == len(indices):
            yield from ((indices[0], index) for index in indices[1:])


def find_copy_groups(records: Sequence[DatasetRecord]) -> list[list[int]]:
    """Return the indices of each set of `records` that must stay on one side of a split."""
    pairs = [*_find_name_pairs(records), *find_copy_pairs([get_digest(record) for record in records])]
    copy_groups = defaultdict(list)
    for index, root in enumerate(_label_components(len(records), pairs)):
        copy_groups[root].append(index)
    return list(copy_groups.values())


def find_copies(records: Sequence[DatasetRecord], digests: Sequence[str]) -> list[bool]:
    """Return whether each of `records` is in a copy group with a copy of one of the clouds that have `digests`."""
    if not digests:
        return [False] * len(records)
    digest_count = len(digests)
    pairs = list(find_copy_pairs([*digests, *map(get_digest, records)]))
    pairs += [(digest_count + first, digest_count + second) for first, second in _find_name_pairs(records)]
    roots = _label_components(digest_count + len(records), pairs)
    return [root < digest_count for root in roots[digest_count:]]
