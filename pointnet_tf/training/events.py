"""Writes TensorBoard's event files without TensorBoard, which TensorFlow does not install."""

import re
import time
from collections.abc import Mapping
from pathlib import Path

from tensorflow.compat.v1 import Event, SessionLog, Summary
from tensorflow.io import TFRecordWriter

EVENT_FILE_PATTERN = re.compile(r"events\.out\.tfevents\.\d+\.\d{6}")  # TensorFlow's own writers append a host name.


class EventWriter:
    """Writes scalars to a new event file.

    Args:
        directory: One of TensorBoard's runs.
        first_step: TensorBoard discards what earlier files contain from this step on.
    """

    def __init__(self, directory: Path, first_step: int) -> None:
        directory.mkdir(exist_ok=True)
        self._record_writer = TFRecordWriter(str(directory / f"events.out.tfevents.{time.time():.6f}"))
        self._write_event(file_version="brain.Event:2")
        self._write_event(step=first_step, session_log=SessionLog(status=SessionLog.START))

    def _write_event(self, **fields: object) -> None:
        self._record_writer.write(Event(wall_time=time.time(), **fields).SerializeToString())

    def write_scalars(self, step: int, scalars: Mapping[str, float]) -> None:
        """Append `scalars`, by tag, for `step`."""
        values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
        self._write_event(step=step, summary=Summary(value=values))

    def flush(self) -> None:
        """Write the buffered events to the file."""
        self._record_writer.flush()

    def close(self) -> None:
        """Flush and close the file."""
        self._record_writer.close()
