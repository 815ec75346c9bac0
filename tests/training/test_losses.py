import keras
import numpy as np
import pytest
import tensorflow as tf

from pointnet_tf import UserError
from pointnet_tf.training.losses import Loss, resolve_class_weights


def test_loss_matches_keras_with_smoothing_class_weights_and_ignored_labels():
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(4, 20, 3)).astype("float32")
    labels = rng.integers(-1, 3, (4, 20)).astype("int32")
    category_logits = rng.normal(size=(4, 5)).astype("float32")
    categories = np.int32([0, 4, 2, 2])
    transforms = rng.normal(size=(4, 2, 2)).astype("float32")
    class_weights = [1.0, 2.0, 0.5]

    outputs = {"logits": logits, "category_logits": category_logits, "transform": transforms}
    terms = Loss(0.2, class_weights, 0.3).compute_terms(
        {name: tf.constant(values) for name, values in outputs.items()}, labels, categories, 0.01, 7.0
    )

    is_labeled = labels >= 0
    targets = np.eye(3)[labels[is_labeled]]
    losses = keras.losses.categorical_crossentropy(targets, logits[is_labeled], from_logits=True, label_smoothing=0.2)
    cross_entropy = np.average(losses, weights=targets @ class_weights)
    category_loss = np.mean(keras.losses.sparse_categorical_crossentropy(categories, category_logits, from_logits=True))
    orthogonality_loss = np.square(transforms @ transforms.mT - np.eye(2)).sum() / 2
    assert {name: float(value) for name, value in terms.items()} == pytest.approx(
        {
            "cross_entropy": cross_entropy,
            "accuracy": np.mean((logits.argmax(-1) == labels)[is_labeled]),
            "category_loss": category_loss,
            "category_accuracy": np.mean(category_logits.argmax(1) == categories),
            "orthogonality_loss": orthogonality_loss,
            "loss": 0.7 * cross_entropy + 0.3 * category_loss + 0.01 * orthogonality_loss + 7,
        },
        rel=1e-5,
    )


def test_balanced_weights_are_inverse_frequencies():
    assert resolve_class_weights(["balanced"], np.array([30, 0, 10])) == pytest.approx([2 / 3, 0, 2])


def test_inverse_log_class_weights():
    assert resolve_class_weights(["inverse_log"], np.array([80, 20, 0])) == pytest.approx(
        [1.4427, 2.9720, 5.4848], 1e-4
    )


@pytest.mark.parametrize("entries", ["1", "0,0", "1,-1", "1,nan", "1,x"])
def test_invalid_class_weights_are_rejected(entries):
    with pytest.raises(UserError, match="2 non-negative numbers"):
        resolve_class_weights(entries.split(","), np.ones(2))
