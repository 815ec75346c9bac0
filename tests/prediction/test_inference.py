"""Batching, against running a NumPy network on each cloud alone."""

from pathlib import Path

import numpy as np
import pytest

from pointnet_tf import ModelCard
from pointnet_tf.io.cloud import Cloud
from pointnet_tf.prediction import batching
from pointnet_tf.prediction.inference import InferenceInput, infer_clouds
from pointnet_tf.prediction.inputs import create_result_stems, expand_inputs
from pointnet_tf.prediction.voting import VotingBackend
from pointnet_tf.tasks.registry import create_preprocessor

CLASS_NAMES = ("x", "y", "z")


class PoolingBackend:
    """A classifier's logits are the pooled squares of the coordinates. A segmenter adds each point's own."""

    takes_category = False

    def __init__(self, card, pool):
        self.card = card
        self.pool = pool
        self.batch_shapes = []

    def run(self, points, categories):
        self.batch_shapes.append(points.shape[:2])
        pooled = self.pool(points**2, 1)
        return {"logits": pooled if self.card.task == "classification" else points + pooled[:, None]}


def create_inputs(card, point_counts):
    preprocessor = create_preprocessor(card)
    rng = np.random.default_rng(0)
    arrays = [preprocessor.prepare(Cloud("", rng.uniform(-1, 1, (count, 3)))) for count in point_counts]
    return [InferenceInput(preprocessor.list_segments(cloud)) for cloud in arrays], [a["points"] for a in arrays]


@pytest.mark.parametrize("task", ["classification", "parts"])
@pytest.mark.parametrize(("network", "pool"), [("pointnet_seg", np.max), ("", np.mean)])
def test_a_cloud_gets_the_same_result_alone_and_in_a_batch(task, network, pool):
    backend = PoolingBackend(ModelCard(task, CLASS_NAMES, network=network), pool)
    inputs, clouds = create_inputs(backend.card, [700, 33, 9000, 700, 701, 5])
    outputs = infer_clouds(backend, inputs)
    assert len(backend.batch_shapes) == (2 if network else 5)
    for points, output in zip(clouds, outputs, strict=True):
        logits = np.atleast_2d(backend.run(points[None], None)["logits"][0])
        np.testing.assert_array_equal(output.classes, logits.argmax(1))
        np.testing.assert_allclose(output.confidence, np.exp(logits).max(1) / np.exp(logits).sum(1), rtol=1e-5)


@pytest.mark.parametrize("requires_fixed_point_count", [False, True])
def test_a_large_cloud_is_covered_by_samples(monkeypatch, requires_fixed_point_count):
    monkeypatch.setattr(batching, "MAX_SEGMENTED_POINT_COUNT", 128)
    card = ModelCard("parts", CLASS_NAMES, num_point=128, requires_fixed_point_count=requires_fixed_point_count)
    backend = PoolingBackend(card, lambda values, axis: 0 * values.max(axis))
    inputs, clouds = create_inputs(card, [1000, 7])
    for points, output in zip(clouds, infer_clouds(backend, inputs), strict=True):
        np.testing.assert_array_equal(output.classes, points.argmax(1))
    expected_sizes = {128} if requires_fixed_point_count else {7, 125}
    assert {point_count for _, point_count in backend.batch_shapes} == expected_sizes


def test_votes_sum_the_logits_of_rotations_about_the_up_axis():
    backend = VotingBackend(PoolingBackend(ModelCard("classification", CLASS_NAMES), np.max), 4)
    logits = backend.run(np.array([[[1, 2, 3]]], np.float32), np.zeros(1, np.int32))["logits"]
    np.testing.assert_allclose(logits, [[2 * (1 + 9), 4 * 4, 2 * (1 + 9)]], rtol=1e-5)


def test_results_of_inputs_with_one_name_get_distinct_names():
    names = ["a/m.npy", "b/M.npy", "m.ply", "m_npy_2.xyz", "other.xyz", *(f"{index}/m.npy" for index in range(20_000))]
    stems = create_result_stems([Path(name) for name in names])
    assert stems[:3] == ["m_npy", "M_npy_2", "m_ply"]
    assert stems[4] == "other"
    assert len({stem.lower() for stem in stems}) == len(names)


def test_only_results_beside_their_input_are_skipped(tmp_path, capsys):
    for name in ("room.xyz", "room_pred.ply", "site_pred.ply"):
        (tmp_path / name).write_text("0 0 0\n")
    assert [path.name for path in expand_inputs(tmp_path)] == ["room.xyz", "site_pred.ply"]
    assert "room_pred.ply" in capsys.readouterr().err
