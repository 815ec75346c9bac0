"""Every PointNet++'s default path against the reference. `pointnet2_golden` explains the two sets of values."""

import pytest

from pointnet_tf.networks.pointnet2 import LEVELS
from tests.networks.golden import (
    assert_shapes_and_inference_match,
    compute_training_values,
    create_golden_model,
    load_golden_values,
)
from tests.networks.pointnet2_golden import assert_pointnet2_values_match, compute_unfused_values, get_learning_rate


@pytest.mark.slow
@pytest.mark.parametrize("network", LEVELS)
def test_inference_and_two_training_steps(network):
    model = create_golden_model(network)
    golden = load_golden_values(network)
    assert_shapes_and_inference_match(model, golden)
    actual = compute_training_values(model, golden, get_learning_rate(network))
    assert_pointnet2_values_match(model, actual, golden | load_golden_values(f"{network}_float64_sums"))


@pytest.mark.slow
def test_unfused_network_with_sequential_sums_reproduces_the_reference():
    model, actual = compute_unfused_values("pointnet2_sem_seg", "float32")
    assert_pointnet2_values_match(model, actual, load_golden_values("pointnet2_sem_seg"))
