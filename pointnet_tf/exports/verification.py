"""Compares an export, in its own runtime, with the model that it was made from."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from pointnet_tf.card import ModelCard
from pointnet_tf.errors import UserError
from pointnet_tf.exports.registry import ExportFormat
from pointnet_tf.exports.serving import OUTPUT_NAMES, create_input_signature, serve
from pointnet_tf.networks.end_points import card_of
from pointnet_tf.networks.runtime import override_tensor_float_32
from pointnet_tf.preprocessing.geometry import normalize_vectors

VERIFIED_SHAPES = ((1, 777), (3, 160))  # Two batch sizes and two point counts, because both axes must be free.
TOLERANCE = 1e-3  # As a fraction of the largest logit, or of 1 if that is larger.
MAX_INPUT_VALUE = 0.6
RULER_MARK_COUNT = 53  # A prime, as the Erdős-Turán construction requires.


def verify_export(model: keras.Model, export_format: ExportFormat, path: Path) -> float:
    """Return the largest difference between the logits of `model` and of its export at `path`.

    Raises:
        UserError: If any output differs by more than `TOLERANCE`.
    """
    card = card_of(model)
    backend = export_format.load_backend(path)
    reference = tf.function(partial(serve, model), create_input_signature(model), autograph=False)
    create_points = create_tie_free_points if card.requires_fixed_point_count else _create_uniform_points
    rng = np.random.default_rng(0)
    differences = []
    for batch_size, point_count in VERIFIED_SHAPES:
        inputs = {"points": create_points(card, batch_size, point_count, rng)}
        if backend.takes_category:
            inputs["category"] = rng.integers(0, len(card.categories), batch_size, np.int32)
        with override_tensor_float_32(False):
            expected = {name: tensor.numpy() for name, tensor in reference(*inputs.values()).items()}
        differences.append(_compare_outputs(export_format.run(backend, inputs), expected))
    return max(differences)


def _create_uniform_points(card: ModelCard, batch_size: int, point_count: int, rng: np.random.Generator) -> np.ndarray:
    shape = (batch_size, point_count, len(card.channels))
    return rng.uniform(-MAX_INPUT_VALUE, MAX_INPUT_VALUE, shape).astype(np.float32)


def create_tie_free_points(card: ModelCard, batch_size: int, point_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return float32 [batch_size, point_count, K] on which rounding cannot change a neighbor search or a sampling.

    Each cloud repeats the marks of a Golomb ruler along a random line. No two distances between marks are nearly
    equal, and a T-Net scales them all by one factor. So the only ties are between copies of one point.
    """
    mark_indices = np.arange(RULER_MARK_COUNT)
    marks = 2 * RULER_MARK_COUNT * mark_indices + mark_indices**2 % RULER_MARK_COUNT
    offsets = MAX_INPUT_VALUE * (2 * marks / marks.max() - 1)
    directions = normalize_vectors(rng.normal(size=(batch_size, 1, 3)))
    distinct_points = _create_uniform_points(card, batch_size, RULER_MARK_COUNT, rng)
    distinct_points[..., :3] = offsets[:, None] * directions * (card.block_size or 1)
    return distinct_points[:, np.resize(rng.permutation(RULER_MARK_COUNT), point_count)]


def _compare_outputs(actual: Mapping[str, np.ndarray], expected: Mapping[str, np.ndarray]) -> float:
    for name in OUTPUT_NAMES:
        if actual[name].shape != expected[name].shape:
            raise _create_mismatch_error(f"{name} has the shape {actual[name].shape}, not {expected[name].shape}")
    tolerance = TOLERANCE * max(np.abs(expected["logits"]).max(), 1)
    differences = {name: float(np.abs(actual[name] - expected[name]).max()) for name in ("logits", "probabilities")}
    for name, difference in differences.items():
        if not difference <= tolerance:  # NaN fails too.
            raise _create_mismatch_error(f"{name} by {difference:.2e}")
    has_clear_label = expected["probabilities"].max(-1) > 0.5 + tolerance
    if (actual["labels"] != expected["labels"])[has_clear_label].any():
        raise _create_mismatch_error("in its labels")
    return differences["logits"]


def _create_mismatch_error(detail: str) -> UserError:
    return UserError(f"the export differs from the model ({detail}), so nothing was written")
