import numpy as np
import pytest

from pointnet_tf import ModelCard, UserError
from pointnet_tf.config.commands import PredictSettings, TrainSettings
from pointnet_tf.config.groups import OptimizerSettings


def test_numpy_values_and_lists_are_converted_to_plain_values():
    settings = TrainSettings(batch_size=np.int64(16), learning_rate=np.float32(0.5), ignore_labels=np.array([0, 10]))
    assert (
        settings.model_dump_json(exclude_unset=True)
        == '{"ignore_labels":["0","10"],"batch_size":16,"learning_rate":0.5}'
    )
    assert TrainSettings(ignore_labels="10").ignore_labels == TrainSettings(ignore_labels=10).ignore_labels == ("10",)


def test_defaults_fill_only_what_was_not_passed():
    settings = TrainSettings(learning_rate=0.001, schedule=None).apply_defaults(
        {"learning_rate": 2, "schedule": "cosine"}
    )
    assert settings.select_group(OptimizerSettings) == OptimizerSettings(learning_rate=0.001, schedule="cosine")


def test_json_is_a_keyword_argument():
    assert PredictSettings(json=True).print_json


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"learning_rat": 1}, "no setting learning_rat; did you mean learning_rate"),
        ({"batch_size": 0}, "--batch_size must be greater than or equal to 1, not 0"),
        ({"channel_ranges": "color=9:1"}, "NAME=LOW:HIGH"),
        ({"channel_ranges": "255"}, "NAME=LOW:HIGH"),
        ({"test_area": "all", "test_rooms": "a"}, "contradict"),
    ],
)
def test_invalid_settings_raise_a_user_error(options, message):
    with pytest.raises(UserError, match=message):
        TrainSettings(**options)


def test_invalid_cards_raise_a_user_error():
    with pytest.raises(UserError, match="task must be"):
        ModelCard("detection", ("a",))
    with pytest.raises(UserError, match="from a newer pointnet-tf"):
        ModelCard.from_json(ModelCard("parts", ("a",)).to_json() | {"format_version": 99})
