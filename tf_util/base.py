"""The base class of all layers."""

import inspect
from collections.abc import Sequence
from typing import Any

import keras

type Shape = Sequence[Any]

register = keras.saving.register_keras_serializable("tf_util")


class Layer(keras.Layer):
    """A layer without automatic input casting, whose config is derived from its constructor parameters.

    Keras would cast every input to the compute dtype, but coordinates, statistics and transforms must stay float32.
    A subclass stores each constructor parameter in an attribute of the same name.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(autocast=False, **kwargs)

    def get_config(self) -> dict[str, Any]:
        """Return the constructor arguments of this layer's class and of its base classes."""
        config = {"name": self.name, "trainable": self.trainable, "dtype": self.dtype_policy.name}
        for base_class in type(self).__mro__:
            if issubclass(base_class, Layer) and "__init__" in vars(base_class):
                parameter_names = inspect.signature(vars(base_class)["__init__"]).parameters.keys()
                config |= {name: getattr(self, name) for name in parameter_names - {"self", "kwargs"}}
        return config


def is_symbolic(*tensors: Any) -> bool:
    """Return whether any of `tensors` derives from a `keras.Input`, and so can only be passed to a layer."""
    return any(keras.backend.is_keras_tensor(tensor) for tensor in tensors)
