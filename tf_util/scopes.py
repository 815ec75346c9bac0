"""TF1 variable scopes as Keras layer names."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import keras

from tf_util import keras_internals

_scope_stack: ContextVar[tuple[str, ...]] = ContextVar("scope_stack", default=())


@contextmanager
def variable_scope(name: str) -> Iterator[None]:
    """Prefix the scope of every layer created in the block with `name`, like `tf.variable_scope`."""
    token = _scope_stack.set((*_scope_stack.get(), name))
    try:
        yield
    finally:
        _scope_stack.reset(token)


def layer_name(scope: str) -> str:
    """Return `scope` under the enclosing scopes, with `.` for `/`, which Keras forbids in names."""
    return ".".join((*_scope_stack.get(), scope)).replace("/", ".")


def nested_layers(layer: keras.Layer, recursive: bool = True) -> list[keras.Layer]:
    """Return a layer or model followed by its sublayers: all of them, or the direct ones if not `recursive`."""
    return keras_internals.flatten_layers(layer, recursive)


def scoped_weights(layer: keras.Layer) -> dict[str, keras.Variable]:
    """Return the weights of a model or layer by TF1-style name, such as `conv1/bn/gamma`.

    Moving averages are `bn/mean` and `bn/variance`. Batch norm's decay is a hyperparameter and is excluded.
    """
    prefix = "" if isinstance(layer, keras.Model) else layer.name.replace(".", "/") + "/"
    sublayer_weights: dict[str, keras.Variable] = {}
    for sublayer in nested_layers(layer, recursive=False)[1:]:
        sublayer_weights |= {prefix + name: weight for name, weight in scoped_weights(sublayer).items()}
    sublayer_weight_ids = {id(weight) for weight in sublayer_weights.values()}
    direct_weights = {
        prefix + weight.name: weight
        for weight in layer.weights
        if id(weight) not in sublayer_weight_ids and weight.name != "decay"
    }
    return direct_weights | sublayer_weights
