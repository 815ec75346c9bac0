"""Computes the training values of the golden files, and compares them."""

import numpy as np
import tensorflow as tf

import tf_util
from pointnet_tf.networks.end_points import create_model_inputs
from pointnet_tf.networks.registry import create_model
from pointnet_tf.training.optimizers import Momentum
from tests.tensorflow_helpers import GOLDEN_DIRECTORY, assign_golden_weights, disable_dropout, read_golden_table

SAMPLE_COUNT = 64


def create_golden_model(network):
    return disable_dropout(assign_golden_weights(create_model(network)))


def load_golden_values(file_stem):
    with np.load(GOLDEN_DIRECTORY / f"{file_stem}.npz") as archive:
        return dict(archive)


def sample_values(tensor):
    values = np.ravel(tensor)
    return values[np.arange(SAMPLE_COUNT) * values.size // SAMPLE_COUNT]


def select_stored_logits(logits, golden):
    """Per-point logits are stored for evenly spaced points."""
    logits = np.asarray(logits)
    return logits[:, :: logits.shape[1] // golden["infer_logits"].shape[1]] if logits.ndim == 3 else logits


def compute_total_loss(model, logits, labels):
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)) + sum(model.losses)


def assert_shapes_and_inference_match(model, golden):
    shapes = {name: tuple(weight.shape) for name, weight in tf_util.scoped_weights(model).items()}
    assert shapes == {name: shape for name, _, shape in read_golden_table(model.name)}
    logits = model(create_model_inputs(model, golden["points"], golden.get("category")))
    np.testing.assert_allclose(select_stored_logits(logits, golden), golden["infer_logits"], atol=1e-4)
    np.testing.assert_allclose(compute_total_loss(model, logits, golden["labels"]), golden["infer_loss"], atol=1e-4)


def compute_training_values(model, golden, learning_rate, is_eager=False):
    """Take the momentum steps of `golden` on its batch, and return the results under the golden files' keys."""
    weights = tf_util.scoped_weights(model)
    trainable_weights = [weights[name] for name in golden["trainable_names"]]
    assert len(trainable_weights) == len(model.trainable_weights)
    optimizer = Momentum(learning_rate, 0.9)
    optimizer.build(trainable_weights)
    inputs = create_model_inputs(model, golden["points"], golden.get("category"))

    def run_step(inputs):
        with tf.GradientTape() as tape:
            logits = model(inputs, training=True)
            loss = compute_total_loss(model, logits, golden["labels"])
        gradients = [
            tf.zeros(weight.shape) if gradient is None else gradient
            for gradient, weight in zip(tape.gradient(loss, trainable_weights), trainable_weights, strict=True)
        ]
        optimizer.apply(gradients, trainable_weights)
        return logits, loss, gradients

    if not is_eager:
        run_step = tf.function(run_step, autograph=False)
    logits, loss, gradients = run_step(inputs)
    values = {
        "train_logits": select_stored_logits(logits, golden),
        "train_loss": loss,
        "gradient_norms": [np.linalg.norm(gradient) for gradient in gradients],
        "gradient_samples": [sample_values(gradient) for gradient in gradients],
        "average_samples": [sample_values(weights[name].numpy()) for name in golden["average_names"]],
    }
    values["momentum_losses"] = [loss, *(run_step(inputs)[1] for _ in golden["momentum_losses"][1:])]
    return {key: np.asarray(value) for key, value in values.items()}


def assert_training_values_match(model, actual, golden, loss_tolerance, ignored_names=()):
    """Compare with the tolerances that the golden files specify, except for the gradients of `ignored_names`."""
    weights = tf_util.scoped_weights(model)
    for index, name in enumerate(golden["trainable_names"]):
        if name in ignored_names:
            continue
        norm = golden["gradient_norms"][index]
        np.testing.assert_allclose(actual["gradient_norms"][index], norm, rtol=0.02, atol=1e-3, err_msg=name)
        expected_samples = golden["gradient_samples"][index]
        error = np.linalg.norm(actual["gradient_samples"][index] - expected_samples)
        tolerance = 0.02 * (np.linalg.norm(expected_samples) + 8 * norm / np.sqrt(np.prod(weights[name].shape)))
        assert norm <= 1e-3 or error < tolerance, name
    np.testing.assert_allclose(actual["train_logits"], golden["train_logits"], atol=1e-3)
    np.testing.assert_allclose(actual["train_loss"], golden["train_loss"], atol=1e-3)
    np.testing.assert_allclose(actual["average_samples"], golden["average_samples"], atol=1e-4)
    np.testing.assert_allclose(actual["momentum_losses"], golden["momentum_losses"], atol=loss_tolerance)
