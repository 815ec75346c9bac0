"""Console messages and progress bars. They go to standard error, so that standard output contains only results."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any


class _ProgressBarHandler(logging.Handler):
    """Writes to the current standard error without corrupting an active progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm  # Imported on first use, to keep `--help` fast.

        tqdm.write(self.format(record), sys.stderr)


logger = logging.getLogger("pointnet_tf")
logger.addHandler(_ProgressBarHandler())
logger.setLevel(logging.INFO)
logger.propagate = False  # absl adds a root handler, which would print every message a second time.


def create_progress_bar(items: Iterable[Any] | None, description: str, **options: Any) -> Any:
    """Return a `tqdm` progress bar over `items` that is visible only on a terminal. `options` go to `tqdm`."""
    from tqdm import tqdm

    return tqdm(items, description, disable=None, leave=False, **options)


@contextlib.contextmanager
def silence_native_stderr() -> Iterator[None]:
    """Discard what compiled libraries write to file descriptor 2, unless TF_CPP_MIN_LOG_LEVEL is 0."""
    saved_descriptor = os.dup(2)
    try:
        if os.environ.get("TF_CPP_MIN_LOG_LEVEL") != "0":
            with open(os.devnull, "w") as null_device:
                os.dup2(null_device.fileno(), 2)
        yield
    finally:
        os.dup2(saved_descriptor, 2)
        os.close(saved_descriptor)
