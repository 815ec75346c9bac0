"""Settings for building and tracing layers. No setting changes the function that a network computes."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import tensorflow as tf


@dataclasses.dataclass(frozen=True)
class Mode:
    """Settings that layers read while they are built or traced.

    Attributes:
        plain: Build networks from unfused layers, the reference for tests and benchmarks.
        frozen: Trace weights as constants, with batch norm folded in. Inference only.
        tiled: Compute wide matrix products one tile at a time. None means on unless a GPU is visible.
            It is always off under XLA.
        portable: Trace only operations that ONNX and LiteRT support.
        points_last: Reduce each max along the last axis. ONNX Runtime is ten times slower along any other.
        compiled: Let inference use XLA where it is faster. Off in exports, since a server may be built without XLA.
    """

    plain: bool = False
    frozen: bool = False
    tiled: bool | None = None
    portable: bool = False
    points_last: bool = False
    compiled: bool = True


_DEFAULT_MODE = Mode()
_current_mode = ContextVar("current_mode", default=_DEFAULT_MODE)


def get_current_mode() -> Mode:
    """Return the mode of the calling thread."""
    return _current_mode.get()


@contextmanager
def mode(**changes: Any) -> Iterator[None]:
    """Override fields of `Mode` for everything that the calling thread builds or traces in the block."""
    token = _current_mode.set(copy.replace(get_current_mode(), **changes))
    try:
        yield
    finally:
        _current_mode.reset(token)


def bind_current_mode[**Parameters, Result](function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Wrap `function` so that it runs in the caller's current mode on any thread.

    `tf.distribute.Strategy.run` traces each replica on a thread of its own, which starts in the default mode.
    """
    settings = dataclasses.asdict(get_current_mode())

    @functools.wraps(function)
    def call_in_mode(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        with mode(**settings):
            return function(*args, **kwargs)

    return call_in_mode


def is_tiled() -> bool:
    """Return whether the code being traced should compute wide matrix products one tile at a time."""
    if tf.__internal__.get_enclosing_xla_context():  # XLA cannot compile tiles of varying size.
        return False
    current_mode = get_current_mode()
    if current_mode.tiled is None:
        return not current_mode.portable and not tf.config.get_visible_devices("GPU")
    return current_mode.tiled


def evaluate_weight_expression(expression: Callable[[], Sequence[tf.Tensor]]) -> list[tf.Tensor]:
    """Evaluate a function of weights only: once, to constants, in frozen mode, and otherwise on every call."""
    if not get_current_mode().frozen:
        return [tf.convert_to_tensor(value) for value in expression()]
    with tf.init_scope():
        arrays = [tf.convert_to_tensor(value).numpy() for value in expression()]
    return [tf.constant(array) for array in arrays]
