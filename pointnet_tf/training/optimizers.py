"""Adam and momentum with TensorFlow 1's fused kernels, and Muon. A new optimizer is a class and a registry entry."""

import math
from collections.abc import Hashable, Iterable
from typing import Any, Self

import keras
import tensorflow as tf

import tf_util
from pointnet_tf.config.groups import OptimizerSettings
from pointnet_tf.networks.end_points import get_logits_scope
from tf_util.keras_internals import (
    get_adam_moments,
    get_optimizer_variable_index,
    get_optimizer_variable_key,
)

register = keras.saving.register_keras_serializable("pointnet_tf")

MUON_MOMENTUM = 0.95
MUON_UPDATE_RMS = 0.3  # As a multiple of the learning rate. Adam's is about 0.2.
MUON_BLOCK_ROW_COUNT = 128  # Whole kernels nearly double the time of a reduced-point epoch, and learn no better.
MUON_MIN_KERNEL_WIDTH = 32
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)  # Jordan et al. 2024.
NEWTON_SCHULZ_ITERATION_COUNT = 5


class BaseOptimizer(keras.optimizers.Optimizer):
    """An optimizer that the settings can select, with a learning rate multiplier for each variable."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._learning_rate_multipliers: dict[Hashable, float] = {}

    @classmethod
    def from_settings(cls, settings: OptimizerSettings, model: keras.Model) -> Self:
        """Return an unbuilt optimizer for `model`."""
        return cls(settings.learning_rate, weight_decay=settings.decoupled_decay or None)

    def set_learning_rate_multiplier(self, variables: Iterable[keras.Variable], multiplier: float) -> None:
        """Make `variables` learn at `multiplier` times the learning rate."""
        keys = [get_optimizer_variable_key(self, variable) for variable in variables]
        self._learning_rate_multipliers |= dict.fromkeys(keys, multiplier)

    def _scale_learning_rate(self, variable: tf.Variable, learning_rate: Any) -> tf.Tensor:
        multiplier = self._learning_rate_multipliers.get(get_optimizer_variable_key(self, variable), 1.0)
        return tf.convert_to_tensor(learning_rate) * multiplier


@register
class Adam(BaseOptimizer, keras.optimizers.Adam):
    """Adam with TF1's update rule and its `epsilon` of 1e-8. The other arguments are `keras.optimizers.Adam`'s."""

    def __init__(self, learning_rate: float = 0.001, epsilon: float = 1e-8, **kwargs: Any) -> None:
        super().__init__(learning_rate, epsilon=epsilon, **kwargs)
        if self.amsgrad:
            raise ValueError("TF1's Adam has no amsgrad; use keras.optimizers.Adam")

    def get_slots(self, variable: keras.Variable) -> dict[str, keras.Variable]:
        """Return the two moments of `variable`, by their suffixes in a TF1 checkpoint."""
        first_moment, second_moment = get_adam_moments(self, variable)
        return {"Adam": first_moment, "Adam_1": second_moment}

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, learning_rate: Any) -> None:
        """Update `variable` and its moments in one pass."""
        first_moment, second_moment = get_adam_moments(self, variable)
        step = tf.cast(self.iterations, tf.float32) + 1
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=first_moment.value.handle,
            v=second_moment.value.handle,
            beta1_power=self.beta_1**step,
            beta2_power=self.beta_2**step,
            lr=self._scale_learning_rate(variable, learning_rate),
            beta1=self.beta_1,
            beta2=self.beta_2,
            epsilon=self.epsilon,
            grad=tf.convert_to_tensor(gradient),
        )


@register
class Momentum(BaseOptimizer, keras.optimizers.SGD):
    """Momentum whose velocity excludes the learning rate, so that a new rate acts at once. Keras's includes it."""

    def __init__(self, learning_rate: float = 0.001, momentum: float = 0.9, **kwargs: Any) -> None:
        super().__init__(learning_rate, float(momentum), **kwargs)

    @classmethod
    def from_settings(cls, settings: OptimizerSettings, model: keras.Model) -> Self:
        """Return an unbuilt optimizer with the settings' `momentum`."""
        optimizer = super().from_settings(settings, model)
        optimizer.momentum = settings.momentum
        return optimizer

    def build(self, variables: list[keras.Variable]) -> None:
        """Create a velocity for each of `variables`, which Keras omits if the momentum is 0."""
        if not self.built:
            keras.optimizers.Optimizer.build(self, variables)
            self.momentums = self.add_optimizer_variables(variables, "momentum")

    def get_slots(self, variable: keras.Variable) -> dict[str, keras.Variable]:
        """Return the velocity of `variable`, by its suffix in a TF1 checkpoint."""
        return {"Momentum": self.momentums[get_optimizer_variable_index(self, variable)]}

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, learning_rate: Any) -> None:
        """Update `variable` and its velocity in one pass."""
        tf.raw_ops.ResourceApplyMomentum(
            var=variable.handle,
            accum=self.get_slots(variable)["Momentum"].value.handle,
            lr=self._scale_learning_rate(variable, learning_rate),
            grad=tf.convert_to_tensor(gradient),
            momentum=self.momentum,
            use_nesterov=self.nesterov,
        )


@register
class Muon(Adam):
    """Muon (Jordan et al. 2024) for the kernels passed to `add_orthogonalized_kernels`, and Adam for other weights.

    A few singular directions dominate a kernel's gradient. Muon steps about equally far along all of them.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._orthogonalized_keys: set[Hashable] = set()

    @classmethod
    def from_settings(cls, settings: OptimizerSettings, model: keras.Model) -> Self:
        """Return an unbuilt optimizer that orthogonalizes the updates of the hidden kernels of `model`."""
        optimizer = super().from_settings(settings, model)
        optimizer.add_orthogonalized_kernels(find_hidden_kernels(model))
        return optimizer

    def add_orthogonalized_kernels(self, kernels: Iterable[keras.Variable]) -> None:
        """Update `kernels` by Muon's rule instead of Adam's."""
        self._orthogonalized_keys |= {get_optimizer_variable_key(self, kernel) for kernel in kernels}

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, learning_rate: Any) -> None:
        """Update `variable`. An orthogonalized kernel stores its velocity in Adam's first moment."""
        if get_optimizer_variable_key(self, variable) not in self._orthogonalized_keys:
            super().update_step(gradient, variable, learning_rate)
            return
        stored_velocity, _ = get_adam_moments(self, variable)
        velocity = MUON_MOMENTUM * stored_velocity + gradient
        self.assign(stored_velocity, velocity)
        nesterov_update = tf.reshape(gradient + MUON_MOMENTUM * velocity, [-1, variable.shape[-1]])
        target_rms = MUON_UPDATE_RMS * self._scale_learning_rate(variable, learning_rate)
        self.assign_sub(variable, tf.reshape(orthogonalize_blocks(nesterov_update, target_rms), variable.shape))


def orthogonalize_blocks(matrix: tf.Tensor, target_rms: tf.Tensor | float) -> tf.Tensor:
    """Equalize the singular values within each block of `matrix` [R, C], and scale the entries to `target_rms`."""
    row_count, column_count = matrix.shape
    if row_count > column_count:
        return tf.transpose(orthogonalize_blocks(tf.transpose(matrix), target_rms))
    block_row_count = row_count if row_count % MUON_BLOCK_ROW_COUNT else MUON_BLOCK_ROW_COUNT
    blocks = tf.reshape(matrix, [-1, block_row_count, column_count])
    gram = tf.matmul(blocks, blocks, transpose_b=True)
    squared_norms = tf.linalg.trace(gram)[:, None, None] + 1e-20
    gram /= squared_norms
    identity = tf.eye(block_row_count)
    # Each Newton-Schulz iteration multiplies a block by a polynomial of its Gram matrix, so it needs only that matrix.
    constant, linear, quadratic = NEWTON_SCHULZ_COEFFICIENTS
    product = target_rms * tf.sqrt(column_count / squared_norms) * identity
    for _ in range(NEWTON_SCHULZ_ITERATION_COUNT):
        factor = constant * identity + linear * gram + quadratic * (gram @ gram)
        product = factor @ product
        gram = factor @ gram @ factor
    return tf.reshape(product @ blocks, matrix.shape)


def find_hidden_kernels(model: keras.Model) -> list[keras.Variable]:
    """Return the kernels between wide layers: not those that read coordinates, or output logits or a transform."""
    output_scopes = (get_logits_scope(model), "transform_feat")
    kernels = []
    for name, weight in tf_util.scoped_weights(model).items():
        scope, _, weight_name = name.rpartition("/")
        if weight_name != "weights" or scope.endswith(output_scopes):
            continue
        if min(math.prod(weight.shape[:-1]), weight.shape[-1]) >= MUON_MIN_KERNEL_WIDTH:
            kernels.append(weight)
    return kernels


OPTIMIZERS: dict[str, type[BaseOptimizer]] = {"adam": Adam, "momentum": Momentum, "muon": Muon}


def create_optimizer(settings: OptimizerSettings, model: keras.Model) -> BaseOptimizer:
    """Return the optimizer that `settings` select, configured for `model` but not yet built."""
    optimizer = OPTIMIZERS[settings.optimizer].from_settings(settings, model)
    optimizer.exclude_from_weight_decay(var_names=["biases", "beta", "gamma"])
    for layer in tf_util.nested_layers(model):
        if isinstance(layer, tf_util.TransformMatrix):
            optimizer.set_learning_rate_multiplier(layer.trainable_variables, settings.transform_rate)
    return optimizer
