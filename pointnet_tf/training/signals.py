"""Defers termination signals, so that a run can save before it stops."""

import signal
import threading
from typing import Any, Self

_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


class DeferredSignals:
    """A context manager that records Ctrl-C, SIGTERM and SIGHUP instead of acting on them.

    A second Ctrl-C or SIGTERM goes to the previous handler. A signal that is ignored, as under nohup, stays ignored.

    Attributes:
        received: The number of the last signal, or 0.
    """

    def __init__(self) -> None:
        self.received = 0
        self._previous_handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # No other thread may set handlers.
            for signal_number in _STOP_SIGNALS:
                # None means a handler that Python did not install and cannot restore.
                if signal.getsignal(signal_number) not in (signal.SIG_IGN, None):
                    self._previous_handlers[signal_number] = signal.signal(signal_number, self._record_signal)
        return self

    def __exit__(self, *exception_info: object) -> None:
        for signal_number, handler in self._previous_handlers.items():
            signal.signal(signal_number, handler)

    def _record_signal(self, signal_number: int, frame: object) -> None:
        self.received = signal_number
        if signal_number in (signal.SIGINT, signal.SIGTERM):  # One closed terminal may send SIGHUP twice.
            signal.signal(signal_number, self._previous_handlers[signal_number])
