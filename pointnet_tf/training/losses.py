"""The loss of every task: cross-entropy over the labeled clouds or points, plus the regularizers."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

import tf_util
from pointnet_tf.card import IGNORED
from pointnet_tf.errors import UserError
from tf_util.replicas import batch_average, get_replica_count


def compute_cross_entropy(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """Return the cross-entropy [...] of `logits` [..., S] and `labels` [...]; zero where the label is `IGNORED`."""
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(tf.maximum(labels, 0), logits)
    return tf.where(labels == IGNORED, 0.0, losses)


def _compute_global_mean(values: tf.Tensor) -> tf.Tensor:
    return batch_average(tf.reduce_mean(values), tf.size(values))


def _compute_accuracy(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    correct_fraction = tf.reduce_mean(tf.cast(tf.argmax(logits, -1, tf.int32) == labels, tf.float32))
    labeled_fraction = _compute_global_mean(tf.cast(labels != IGNORED, tf.float32))
    return tf.math.divide_no_nan(correct_fraction, labeled_fraction)


@dataclasses.dataclass(frozen=True)
class Loss:
    """The training loss. The attributes are the settings of the same names, with one number per class as weights."""

    label_smoothing: float = 0
    class_weights: Sequence[float] | None = None
    category_weight: float = 0

    def compute_terms(
        self,
        outputs: Mapping[str, tf.Tensor],
        labels: tf.Tensor,
        categories: tf.Tensor,
        regularizer_weight: float,
        weight_decay: tf.Tensor | float,
    ) -> dict[str, tf.Tensor]:
        """Return `loss` and the scalars that are logged with it. Summed over replicas, each is the global batch's.

        Args:
            outputs: The model's end points for this replica's shard.
            labels: Class indices, [B] or [B, N].
            categories: Category indices, [B].
            regularizer_weight: The weight of the orthogonality loss, which the reference sums over the batch.
            weight_decay: The sum of the weights' own regularizers.
        """
        replica_count = get_replica_count()
        logits = tf.cast(outputs["logits"], tf.float32)
        loss = self._compute_mean_cross_entropy(logits, labels)
        terms = {"cross_entropy": loss, "accuracy": _compute_accuracy(logits, labels)}
        if "category_logits" in outputs:
            terms["category_loss"] = tf.reduce_mean(compute_cross_entropy(outputs["category_logits"], categories))
            terms["category_accuracy"] = _compute_accuracy(outputs["category_logits"], categories)
            loss += self.category_weight * (terms["category_loss"] - loss)
        if "transform" in outputs:
            penalties = tf_util.orthogonality_penalties(outputs["transform"])
            terms["orthogonality_loss"] = tf.reduce_sum(penalties) * replica_count
            loss += regularizer_weight * terms["orthogonality_loss"]
        terms["loss"] = loss + weight_decay
        return {name: value / replica_count for name, value in terms.items()}

    def _compute_mean_cross_entropy(self, logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        losses = compute_cross_entropy(logits, labels)
        if self.label_smoothing:
            uniform_losses = tf.reduce_logsumexp(logits, -1) - tf.reduce_mean(logits, -1)
            losses += self.label_smoothing * (uniform_losses - losses)
        weights = tf.cast(labels != IGNORED, tf.float32)
        if self.class_weights:
            weights *= tf.gather(tf.constant(self.class_weights, tf.float32), tf.maximum(labels, 0))
        return tf.math.divide_no_nan(tf.reduce_mean(weights * losses), _compute_global_mean(weights))


def resolve_class_weights(entries: Sequence[str] | None, class_counts: np.ndarray) -> list[float] | None:
    """Return the weights of `--class_weights`, given `class_counts` [S].

    `balanced` is the inverse frequency, and `inverse_log` is PointNet++'s 1 / ln(1.2 + frequency).
    """
    if not entries:
        return None
    class_count = len(class_counts)
    if list(entries) == ["balanced"]:
        mean_count = class_counts.sum() / np.count_nonzero(class_counts)
        return np.divide(mean_count, class_counts, np.zeros(class_count), where=class_counts > 0).tolist()
    if list(entries) == ["inverse_log"]:
        return (1 / np.log(1.2 + class_counts / class_counts.sum())).tolist()
    try:
        weights = [float(entry) for entry in entries]
    except ValueError:
        weights = []
    if len(weights) != class_count or not any(weights) or not all(0 <= weight < math.inf for weight in weights):
        raise UserError(
            f"--class_weights must be `balanced`, `inverse_log` or {class_count} non-negative numbers, in class order"
        )
    return weights
