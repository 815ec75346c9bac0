"""TensorFlow's process-wide settings: the visible devices and TensorFloat-32."""

import contextlib
import threading
from collections.abc import Iterator

import tensorflow as tf

from pointnet_tf.errors import UserError

_tensor_float_32_lock = threading.Lock()
_tensor_float_32_values: dict[object, bool] = {}  # The program's own value under None, then each active override.


def configure_devices(gpu: int | None = None) -> None:
    """Use only the GPU with index `gpu`, or every visible one if it is None, and allocate their memory on demand."""
    gpus = tf.config.list_physical_devices("GPU")
    # The reference ran on the CPU when there was no GPU, so its default, `--gpu 0`, must not fail there.
    if gpu and not gpus:
        raise UserError(f"--gpu {gpu} does not exist: TensorFlow finds no GPU; omit --gpu to use the CPU")
    if gpu is not None and gpus:
        if gpu >= len(gpus):
            raise UserError(f"--gpu {gpu} does not exist: the visible GPUs are 0 to {len(gpus) - 1}")
        try:
            tf.config.set_visible_devices(gpus[gpu], "GPU")
        except RuntimeError as error:
            raise UserError(
                f"gpu={gpu} cannot take effect because TensorFlow is already initialized; set CUDA_VISIBLE_DEVICES"
            ) from error

    # TensorFlow rejects memory growth together with a memory limit or virtual GPUs.
    if any(tf.config.get_logical_device_configuration(device) for device in gpus):
        return
    with contextlib.suppress(RuntimeError):  # An initialized runtime keeps its allocator.
        for device in gpus:
            tf.config.experimental.set_memory_growth(device, True)


@contextlib.contextmanager
def override_tensor_float_32(is_enabled: bool) -> Iterator[None]:
    """Enable or disable TensorFloat-32 during the block, and then restore the program's own setting.

    TensorFlow has one switch per process. Blocks may nest or overlap across threads; the latest active one applies.
    """
    token = object()
    with _tensor_float_32_lock:
        if len(_tensor_float_32_values) <= 1:
            _tensor_float_32_values[None] = tf.config.experimental.tensor_float_32_execution_enabled()
        _tensor_float_32_values[token] = is_enabled
        tf.config.experimental.enable_tensor_float_32_execution(is_enabled)
    try:
        yield
    finally:
        with _tensor_float_32_lock:
            del _tensor_float_32_values[token]
            tf.config.experimental.enable_tensor_float_32_execution(next(reversed(_tensor_float_32_values.values())))
