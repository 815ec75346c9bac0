"""Every call into Keras's private API that the project makes. Check these first after a Keras upgrade."""

from collections.abc import Hashable
from typing import Any

import keras
from keras import KerasTensor


def get_first_call_argument(layer: keras.Layer) -> Any:
    """Return the first argument of the first symbolic call of `layer`. Unlike `layer.input`, it keeps a dict's keys."""
    return layer._inbound_nodes[0].arguments.args[0]


def get_producing_operation(tensor: KerasTensor) -> keras.Operation:
    """Return the layer or operation whose output `tensor` is."""
    return tensor._keras_history.operation


def get_optimizer_variable_key(optimizer: keras.optimizers.Optimizer, variable: Any) -> Hashable:
    """Return a key that is the same for a Keras variable, its TensorFlow variable and each replica's copy."""
    return optimizer._var_key(variable)


def get_optimizer_variable_index(optimizer: keras.optimizers.Optimizer, variable: Any) -> int:
    """Return the index of `variable` among those for which `optimizer` was built."""
    return optimizer._get_variable_index(variable)


def get_adam_moments(optimizer: keras.optimizers.Adam, variable: Any) -> tuple[keras.Variable, keras.Variable]:
    """Return the first and second moment that `optimizer` keeps for `variable`."""
    index = get_optimizer_variable_index(optimizer, variable)
    return optimizer._momentums[index], optimizer._velocities[index]


def flatten_layers(layer: keras.Layer, recursive: bool) -> list[keras.Layer]:
    """Return `layer` followed by its sublayers: all of them, or the direct ones if not `recursive`."""
    return layer._flatten_layers(recursive=recursive)
