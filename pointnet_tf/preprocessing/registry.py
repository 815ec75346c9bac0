"""Every preprocessor, by the name that a card's `preprocessing` has."""

from pointnet_tf.card import Axis, ModelCard
from pointnet_tf.preprocessing.base import Preprocessor
from pointnet_tf.preprocessing.blocks import BlockPreprocessor
from pointnet_tf.preprocessing.objects import ObjectPreprocessor, StoredBlockPreprocessor

PREPROCESSORS: dict[str, type[Preprocessor]] = {"unit_sphere": ObjectPreprocessor, "blocks": BlockPreprocessor}
# For the benchmark files that store the network's input itself.
STORED_INPUT_PREPROCESSORS = PREPROCESSORS | {"blocks": StoredBlockPreprocessor}


def get_network_up_axis(card: ModelCard) -> Axis:
    """Return the vertical axis of the input of the card's network."""
    return PREPROCESSORS[card.preprocessing].get_network_up_axis(card)
