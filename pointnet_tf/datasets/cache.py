"""Results that are slow to compute from data files, stored in the user's cache directory.

An entry is one immutable file, named after its inputs: the arrays' bytes, a JSON index, and the index's length. It is
written under a temporary name and renamed, so concurrent processes need no lock to fill the cache, and a truncated
entry has no valid index. Each process holds a lease, a locked file whose name has its start time, and updates the
modification time of each entry that it uses. Eviction removes only entries that are older than every lease.
"""

import contextlib
import dataclasses
import functools
import hashlib
import json
import math
import mmap
import os
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import filelock
import numpy as np
import pydantic

from pointnet_tf.datasets.failures import CacheWriteError
from pointnet_tf.errors import UserError
from pointnet_tf.io.atomic_write import PARTIAL_PREFIX
from pointnet_tf.preprocessing.base import Arrays

VERSION = 2  # Raise it when the same inputs would give another result.
SIZE_VARIABLE = "POINTNET_CACHE_GB"
DEFAULT_SIZE_GB = 20
EVICTION_INTERVAL = 1 / 16  # The fraction of the size limit that a process writes between evictions.
CLOCK_MARGIN_NS = 10**10  # For coarse file times and the clocks of other machines.
MAX_COPIED_BYTES = 1 << 16  # A larger entry is memory-mapped.
_ALIGNMENT = 64
_LENGTH_BYTES = 8
_MMAP_OPTIONS: dict[str, Any] = {"trackfd": False} if os.name == "posix" else {}

type _Index = list[tuple[str, np.dtype, tuple[int, ...], int]]  # Each array's name, type, shape and offset.


def get_cache_directory() -> Path:
    """Return the root of the cache."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pointnet-tf"


def _get_size_limit() -> float:
    text = os.environ.get(SIZE_VARIABLE) or DEFAULT_SIZE_GB
    try:
        return float(text) * 1e9
    except ValueError:
        raise UserError(f"{SIZE_VARIABLE} must be a number of gigabytes, not {text!r}") from None


class _Store:
    """The entries of one cache directory, and this process's lease on them."""

    def __init__(self, root: Path) -> None:
        self.entry_directory = root / "entries"
        self.lease_directory = root / "leases"
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        root.chmod(0o700)  # The entries are copies of the user's data.
        self.entry_directory.mkdir(mode=0o700, exist_ok=True)
        self.lease_directory.mkdir(mode=0o700, exist_ok=True)
        self._eviction_lock = filelock.FileLock(root / "eviction.lock", mode=0o600)
        lease_path = self.lease_directory / f"{time.time_ns()}-{uuid.uuid4().hex}.lock"
        self._lease = filelock.FileLock(lease_path, mode=0o600, thread_local=False)
        with self._eviction_lock:  # Otherwise an eviction could take the new, not yet locked lease for a stale one.
            self._lease.acquire()
        self._bytes_until_eviction = 0.0

    def write(self, path: str, arrays: Arrays) -> None:
        if self._bytes_until_eviction <= 0:
            self._evict_entries()
        descriptor, temporary_path = tempfile.mkstemp(prefix=PARTIAL_PREFIX, dir=self.entry_directory)
        try:
            with open(descriptor, "wb") as file:
                _write_arrays(file, arrays)
                self._bytes_until_eviction -= file.tell()
            os.replace(temporary_path, path)
        except BaseException:
            Path(temporary_path).unlink(missing_ok=True)
            raise

    def _evict_entries(self) -> None:
        """Remove the least recently used entries until the cache is within its limit, or the rest may be in use."""
        size_limit = _get_size_limit()
        self._bytes_until_eviction = EVICTION_INTERVAL * size_limit
        with self._eviction_lock:
            protected_time = self._find_oldest_lease_time() - CLOCK_MARGIN_NS
            entries = []
            for entry in os.scandir(self.entry_directory):
                with contextlib.suppress(FileNotFoundError):  # Another process renamed its temporary file.
                    entries.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
            excess = sum(size for _, size, _ in entries) - size_limit
            for use_time, size, path in sorted(entries):
                if excess <= 0 or use_time >= protected_time:
                    break
                Path(path).unlink(missing_ok=True)
                excess -= size

    def _find_oldest_lease_time(self) -> int:
        """Return the start time of the oldest process that uses the cache, and remove the leases of ended ones."""
        start_times = [time.time_ns()]
        for path in self.lease_directory.glob("[0-9]*-*.lock"):
            try:
                with filelock.FileLock(path, timeout=0, mode=0o600):
                    pass
                path.unlink(missing_ok=True)
            except filelock.Timeout:
                start_times.append(int(path.name.partition("-")[0]))
        return min(start_times)


_open_store = functools.cache(_Store)


def _write_arrays(file: BinaryIO, arrays: Arrays) -> None:
    index = []
    for name, array in arrays.items():
        file.write(bytes(-file.tell() % _ALIGNMENT))
        index.append((name, array.dtype.str, array.shape, file.tell()))
        file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    encoded_index = json.dumps([file.tell(), index]).encode()
    file.write(encoded_index + len(encoded_index).to_bytes(_LENGTH_BYTES))


def _map_file(path: str) -> bytes | mmap.mmap:
    with open(path, "rb", buffering=0) as file:
        if os.fstat(file.fileno()).st_size <= MAX_COPIED_BYTES:
            return file.readall()
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ, **_MMAP_OPTIONS)


def _read_index(path: str) -> _Index | None:
    """Mark an entry as in use and return its index, or None if it is missing or incomplete."""
    try:
        os.utime(path)
        content = _map_file(path)
        index_start = len(content) - _LENGTH_BYTES - int.from_bytes(content[-_LENGTH_BYTES:])
        if index_start < 0:
            return None
        data_size, index = json.loads(content[index_start:-_LENGTH_BYTES])
    except FileNotFoundError, ValueError, TypeError:
        return None
    if data_size != index_start:
        return None
    return [(name, np.dtype(dtype), tuple(shape), offset) for name, dtype, shape, offset in index]


@dataclasses.dataclass
class _Entry:
    name: str
    compute: Callable[[], Arrays]
    path: str = ""
    index: _Index = dataclasses.field(default_factory=list)

    def ensure_cached(self) -> None:
        root = get_cache_directory()
        with _wrap_write_errors(root):
            store = _open_store(root)
            self.path = os.path.join(store.entry_directory, self.name)
            index = _read_index(self.path)
        if index is None:
            arrays = self.compute()
            with _wrap_write_errors(root):
                if not store.entry_directory.is_dir():  # The user deleted the cache.
                    _open_store.cache_clear()
                    store = _open_store(root)
                store.write(self.path, arrays)
                index = _read_index(self.path)
        if index is None:
            raise CacheWriteError(f"the cache entry {self.path} is incomplete; free some space, or set XDG_CACHE_HOME")
        self.index = index

    def load(self) -> Arrays:
        try:
            content = _map_file(self.path)
        except FileNotFoundError:
            self.ensure_cached()
            content = _map_file(self.path)
        return {
            name: np.frombuffer(content, dtype, math.prod(shape), offset).reshape(shape)
            for name, dtype, shape, offset in self.index
        }


@contextlib.contextmanager
def _wrap_write_errors(root: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CacheWriteError(
            f"cannot write the cache in {root}: {error.strerror}; free some space, or move it with XDG_CACHE_HOME"
        ) from error


def _get_file_stamp(path: Path) -> tuple[str, int, int, int]:
    try:
        status = path.stat()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    return os.path.abspath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def cache_arrays(files: Sequence[Path], key: object, compute: Callable[[], Arrays]) -> Callable[[], Arrays]:
    """Compute arrays now, unless they are cached, and return a function that loads them read-only.

    Nothing stays open or in memory between loads, so a dataset may be larger than memory.

    Args:
        files: What `compute` reads. Without files, the arrays stay in memory instead.
        key: Everything else that the result depends on. Its `ascii` form must identify it.
        compute: Returns numeric arrays.
    """
    if not files:
        arrays = compute()
        return lambda: arrays
    inputs = (VERSION, [_get_file_stamp(path) for path in files], key)
    entry = _Entry(hashlib.sha256(ascii(inputs).encode()).hexdigest()[:32], compute)
    entry.ensure_cached()
    return entry.load


def cache_value[Value](
    files: Sequence[Path], key: object, compute: Callable[[], Value], adapter: pydantic.TypeAdapter[Value]
) -> Value:
    """Return the result of `compute`, which `adapter` stores as JSON. The other arguments are `cache_arrays`'s."""
    if not files:
        return compute()

    def serialize() -> Arrays:
        # The standard library's JSON keeps non-finite numbers, and paths that are not valid UTF-8.
        return {"json": np.frombuffer(json.dumps(adapter.dump_python(compute())).encode(), np.uint8)}

    return adapter.validate_python(json.loads(cache_arrays(files, key, serialize)()["json"].tobytes()))
