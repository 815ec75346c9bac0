"""The interface between inference and whatever runs the network."""

from typing import Protocol

import numpy as np

from pointnet_tf.card import ModelCard

CARD_KEY = "pointnet_card"  # The card's name in an export's metadata.


class Backend(Protocol):
    """Runs one model on batches of preprocessed points.

    Attributes:
        card: The model's card.
        takes_category: Whether the network has the input `category`.
    """

    card: ModelCard
    takes_category: bool

    def run(self, points: np.ndarray, categories: np.ndarray) -> dict[str, np.ndarray]:
        """Return the outputs for float32 `points` [B, N, K] and int32 `categories` [B].

        All backends return `logits`, [B, S] or [B, N, S]. Where the model has them, the Keras backend adds
        `global_feature` [B, C], `category_logits` [B, categories] and the weighted `regularization` [B].
        """
        ...
