"""The hash by which `--resume` detects any change to a run's data."""

import functools
import hashlib
from pathlib import Path

import numpy as np

from pointnet_tf.datasets.cache import cache_arrays
from pointnet_tf.datasets.spec import DatasetRecord
from pointnet_tf.datasets.splits import TrainingSplit
from pointnet_tf.io.read import wrap_read_errors

MIN_CACHED_HASH_BYTES = 1 << 18  # A smaller file is hashed faster than its cached hash is read.


def _hash_file(path: Path) -> bytes:
    def compute() -> dict[str, np.ndarray]:
        with path.open("rb") as file:
            return {"hash": np.frombuffer(hashlib.file_digest(file, "sha256").digest(), np.uint8)}

    with wrap_read_errors(path):
        cached_files = (path,) if path.stat().st_size >= MIN_CACHED_HASH_BYTES else ()
        return cache_arrays(cached_files, "hash", compute)()["hash"].tobytes()


def _hash_cloud(record: DatasetRecord) -> bytes:
    cloud = record.read()
    digest = hashlib.sha256(np.ascontiguousarray(cloud.xyz).data)
    for values in cloud.fields.values():
        digest.update(values.tobytes() if values.dtype.kind in "fiub" else ascii(values.tolist()).encode())
    return digest.digest()


def compute_fingerprint(split: TrainingSplit) -> str:
    """Return a hash of the contents and labels of every record on each side, in order. Moving the data keeps it."""
    hash_file = functools.cache(_hash_file)
    digest = hashlib.sha256(ascii(split.label_names).encode())
    for records in (split.training, split.validation):
        digest.update(len(records).to_bytes(8))
        for record in records:
            digest.update(ascii((record.label, record.category, record.row, record.quarter)).encode())
            digest.update(b"".join(map(hash_file, record.files)))
            if not record.files:  # A generated record is determined by its name.
                digest.update(_hash_cloud(record) if record.summary else record.name.encode())
    return digest.hexdigest()[:32]
