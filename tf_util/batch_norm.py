"""Batch normalization as in the TF1 reference implementation, and its decay schedule."""

from typing import Any

import keras
import tensorflow as tf

from tf_util.base import Layer, Shape, register
from tf_util.modes import evaluate_weight_expression
from tf_util.replicas import sum_over_replicas, synchronize_moments
from tf_util.scopes import nested_layers
from tf_util.tensors import to_float32

EPSILON = 1e-3
FIXED_DECAY = 0.9


@register
class BatchNorm(Layer):
    """Batch norm over every axis but the last, synchronized across replicas: [..., C] -> [..., C].

    Unlike Keras's layer, its decay is a variable that a traced step reads. The defaults are PointNet's.

    Args:
        bn_decay: The initial decay of the moving averages, which `set_bn_decay` updates. None is a fixed 0.9.
        initial_variance: The initial moving variance. PointNet++ uses 1.
        unbiased_variance: Apply Bessel's correction to the batch variance before it enters the moving average, as
            PointNet++ does. The batch itself is always normalized by the biased variance.
    """

    def __init__(
        self,
        bn_decay: float | None = None,
        initial_variance: float = 0.0,
        unbiased_variance: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.bn_decay = bn_decay
        self.initial_variance = initial_variance
        self.unbiased_variance = unbiased_variance

    def build(self, input_shape: Shape) -> None:
        """Create the affine parameters, the moving averages and the decay."""

        def add_constant_weight(name: str, shape: Shape, value: float, trainable: bool) -> keras.Variable:
            initializer = keras.initializers.Constant(value)
            return self.add_weight(shape, initializer, trainable=trainable, autocast=False, name=name)

        shape = (input_shape[-1],)
        initial_decay = FIXED_DECAY if self.bn_decay is None else self.bn_decay
        self.beta = add_constant_weight("beta", shape, 0, trainable=True)
        self.gamma = add_constant_weight("gamma", shape, 1, trainable=True)
        self.mean = add_constant_weight("mean", shape, 0, trainable=False)
        self.variance = add_constant_weight("variance", shape, self.initial_variance, trainable=False)
        self.decay = add_constant_weight("decay", (), initial_decay, trainable=False)

    def call(self, inputs: tf.Tensor, training: bool = False) -> tf.Tensor:
        """Normalize `inputs` by the batch statistics in training, and by the moving averages otherwise."""
        x = to_float32(inputs)
        if not self.uses_batch_statistics(training):
            scale, shift = evaluate_weight_expression(self.compute_inference_affine)
            return tf.cast(x * scale + shift, inputs.dtype)
        mean, variance = tf.nn.moments(x, list(range(x.shape.rank - 1)))
        scale, mean = self.update_statistics(mean, variance, tf.reduce_prod(tf.shape(x)[:-1]))
        return tf.cast((x - mean) * scale + self.beta, inputs.dtype)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        """Return `input_shape`."""
        return input_shape

    def uses_batch_statistics(self, training: bool) -> bool:
        """Return whether a call normalizes by the batch. As in Keras, a non-trainable layer never does."""
        return bool(training) and self.trainable

    def compute_inference_affine(self) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the scale and shift [C] that are equivalent to the layer at inference."""
        scale = tf.math.rsqrt(self.variance + EPSILON) * self.gamma
        return scale, self.beta - scale * self.mean

    def update_statistics(
        self, mean: tf.Tensor, variance: tf.Tensor, row_count: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Synchronize this replica's moments and update the moving averages.

        Args:
            mean: This replica's mean, [C].
            variance: This replica's biased variance, [C].
            row_count: The number of rows behind both.

        Returns:
            The scale and the mean [C] that normalize the global batch.
        """
        mean, variance = synchronize_moments(mean, variance, row_count)
        self.update_moving_averages(mean, variance, row_count)
        return tf.math.rsqrt(variance + EPSILON) * self.gamma, mean

    def update_moving_averages(self, mean: tf.Tensor, variance: tf.Tensor, row_count: tf.Tensor) -> None:
        """Move the averages toward the global `mean` and biased `variance` [C]. `row_count` is this replica's."""
        if self.unbiased_variance:
            global_row_count = sum_over_replicas(to_float32(row_count))
            variance *= global_row_count / tf.maximum(global_row_count - 1, 1)
        for average, value in ((self.mean, mean), (self.variance, variance)):
            average.assign(average + (1 - self.decay) * (tf.stop_gradient(value) - average))


def set_bn_decay(model: keras.Layer, decay: float) -> None:
    """Set the decay of every batch norm in `model` whose `bn_decay` is not None. It applies to traced steps too."""
    for layer in nested_layers(model):
        if isinstance(layer, BatchNorm) and layer.bn_decay is not None:
            layer.decay.assign(decay)


def scheduled_bn_decay(clouds_seen: int, period: float) -> float:
    """Return the reference's decay: 0.5 at first, halving its distance to 1 every `period` clouds, up to 0.99."""
    return min(0.99, 1 - 0.5 * 0.5 ** (clouds_seen // period))


class BatchNormDecaySchedule(keras.callbacks.Callback):
    """Applies `scheduled_bn_decay` during `model.fit`.

    Args:
        batch_size: Clouds per step, over all replicas.
        period: Clouds between two changes of the decay.
    """

    def __init__(self, batch_size: int, period: float = 200_000) -> None:
        super().__init__()
        self.batch_size = batch_size
        self.period = period
        self.decay: float | None = None

    def on_train_begin(self, logs: Any = None) -> None:
        """Forget the last decay, which may have been set on another model."""
        self.decay = None

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        """Set the decay for the optimizer's current step, if it has changed."""
        step = int(self.model.optimizer.iterations.numpy())  # A distributed variable does not convert to int.
        decay = scheduled_bn_decay(step * self.batch_size, self.period)
        if decay != self.decay:
            set_bn_decay(self.model, decay)
            self.decay = decay
