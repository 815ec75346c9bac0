"""The traced training and validation steps."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import tf_util
from pointnet_tf.networks.end_points import card_of, create_model_inputs, end_points, get_regularizer_weight
from pointnet_tf.tasks.decoding import get_allowed_classes
from pointnet_tf.training.losses import Loss, compute_cross_entropy
from tf_util.modes import bind_current_mode, is_tiled

_MIXED_PRECISIONS = ("mixed_bfloat16", "mixed_float16")


@contextlib.contextmanager
def _use_precision(model: keras.Model, precision: str) -> Iterator[None]:
    """Trace the per-point products in a mixed policy. The weights, and the model that is saved, stay float32."""
    if precision not in _MIXED_PRECISIONS:
        yield
        return
    layers = [layer for layer in tf_util.nested_layers(model) if isinstance(layer, tf_util.PointConv)]
    policies = [layer.dtype_policy for layer in layers]
    for layer in layers:
        layer.dtype_policy = precision
    try:
        yield
    finally:
        for layer, policy in zip(layers, policies, strict=True):
            layer.dtype_policy = policy


class StepFunctions:
    """Runs one step on every replica. Create it in the strategy's scope. Each step is traced on its first call.

    Args:
        model: A model with a card.
        optimizer: An optimizer that is not yet built.
        loss: The training loss.
        precision: The setting of that name.
    """

    def __init__(
        self, model: keras.Model, optimizer: keras.optimizers.Optimizer, loss: Loss, precision: str = "float32"
    ) -> None:
        self.model = model
        self.optimizer = optimizer
        self.loss = loss
        self.precision = precision
        self.strategy = tf.distribute.get_strategy()
        self.card = card_of(model)
        self._end_points = end_points(model)
        self.loss_scaler = keras.optimizers.LossScaleOptimizer(optimizer) if precision == "mixed_float16" else None
        (self.loss_scaler or optimizer).build(model.trainable_variables)

        self._differentiate = self._compute_gradients
        # A GPU is fastest on one large tile under XLA, which cannot compile the all-reduces of several replicas.
        if not is_tiled() and self.strategy.num_replicas_in_sync == 1:
            self._differentiate = tf.function(self._compute_gradients, jit_compile=True)
        self._train_function = tf.function(self._run_distributed_train_step, autograph=False)
        self._validation_function = tf.function(self._run_distributed_validation_step, autograph=False)

    @property
    def variables(self) -> list[keras.Variable]:
        """Everything that training changes, dropout's seeds included. Checkpoints store them in this order."""
        variables = [*self.model.variables, *self.optimizer.variables]
        if self.loss_scaler:
            variables += [self.loss_scaler.dynamic_scale, self.loss_scaler.step_counter]
        return variables

    def run_train_step(self, batch: Any, requests_stop: bool = False) -> tuple[dict[str, float], bool]:
        """Train on a distributed `batch`. Return the loss's terms, and whether any worker passed `requests_stop`."""
        tensors = self._train_function(batch, tf.constant(float(requests_stop)))
        terms = {name: float(tensor.numpy()) for name, tensor in tensors.items()}
        stop_request_count = terms.pop("stop_requests")
        return terms, stop_request_count > 0

    def run_validation_step(self, batch: Any) -> dict[str, np.ndarray]:
        """Return the arguments of `Metric.update`, and its `extras`, for each cloud of a distributed `batch`."""
        return {name: tensor.numpy() for name, tensor in self._validation_function(batch).items()}

    def _run_distributed_train_step(self, batch: Any, stop_request: tf.Tensor) -> dict[str, tf.Tensor]:
        with _use_precision(self.model, self.precision):
            terms = self.strategy.run(bind_current_mode(self._train_replica), (batch, stop_request))
        return {name: self.strategy.reduce("SUM", value, axis=None) for name, value in terms.items()}

    def _train_replica(self, batch: Any, stop_request: tf.Tensor) -> dict[str, tf.Tensor]:
        terms, gradients = self._differentiate(*batch)
        if self.loss_scaler and self.strategy.num_replicas_in_sync > 1:
            # Keras tests only one replica's gradients, before they are summed, so all must see any replica's overflow.
            nan_if_overflowed = tf.where(self.loss_scaler.check_finite(gradients), 0.0, math.nan)
            gradients[0] += tf.distribute.get_replica_context().all_reduce("SUM", nan_if_overflowed)
        (self.loss_scaler or self.optimizer).apply(gradients, self.model.trainable_variables)
        return terms | {"stop_requests": tf.identity(stop_request)}

    def _compute_gradients(
        self, points: tf.Tensor, labels: tf.Tensor, categories: tf.Tensor
    ) -> tuple[dict[str, tf.Tensor], list[tf.Tensor]]:
        weights = self.model.trainable_variables
        with tf.GradientTape() as tape:
            outputs = self._end_points(create_model_inputs(self.model, points, categories), training=True)
            # Not `model.losses`: Keras keeps one list of them for all replicas, whose traces are interleaved.
            weight_decay = sum(weight.regularizer(weight) for weight in weights if weight.regularizer)
            regularizer_weight = get_regularizer_weight(self.model)
            terms = self.loss.compute_terms(outputs, labels, categories, regularizer_weight, weight_decay)
            scaled_loss = self.loss_scaler.scale_loss(terms["loss"]) if self.loss_scaler else terms["loss"]
        return terms, tape.gradient(scaled_loss, weights)

    def _run_distributed_validation_step(self, batch: Any) -> dict[str, tf.Tensor]:
        results = self.strategy.run(bind_current_mode(self._validate_replica), batch)
        return {name: self.strategy.gather(value, axis=0) for name, value in results.items()}

    def _validate_replica(self, points: tf.Tensor, labels: tf.Tensor, categories: tf.Tensor) -> dict[str, tf.Tensor]:
        outputs = self._end_points(create_model_inputs(self.model, points, categories))
        logits = outputs["logits"]
        if labels.shape.rank == 1:  # The metric takes a classifier's label as one row.
            labels = labels[:, None]
            logits = logits[:, None]
        results = {
            "labels": labels,
            "category": categories,
            "loss_sum": tf.reduce_sum(compute_cross_entropy(logits, labels), 1),
        }
        if self.card.categories:
            is_allowed = tf.gather(get_allowed_classes(self.card), categories)
            logits = tf.where(is_allowed[:, None], logits, logits.dtype.min)
        results["predicted"] = tf.argmax(logits, -1, tf.int32)
        if "transform" in outputs:
            penalties = tf_util.orthogonality_penalties(outputs["transform"])
            results["regularization"] = get_regularizer_weight(self.model) * penalties
        if "category_logits" in outputs:
            results["category_loss"] = compute_cross_entropy(outputs["category_logits"], categories)
            is_correct = tf.argmax(outputs["category_logits"], -1, tf.int32) == categories
            results["category_accuracy"] = tf.cast(is_correct, tf.float32)
        return results
