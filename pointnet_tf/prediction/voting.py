"""The reference's voting over rotations."""

import numpy as np

from pointnet_tf.prediction.backend import Backend
from pointnet_tf.preprocessing.geometry import create_rotation_matrices, transform_points
from pointnet_tf.preprocessing.registry import get_network_up_axis
from pointnet_tf.tasks.decoding import compute_log_softmax


class VotingBackend:
    """A classifier's `Backend` that sums the logits over `vote_count` evenly spaced rotations about the up axis.

    The reference averages the votes' losses, so the outputs also have the mean `log_probabilities` [B, S].
    """

    def __init__(self, backend: Backend, vote_count: int) -> None:
        self.backend = backend
        self.card = backend.card
        self.takes_category = backend.takes_category
        angles = 2 * np.pi * np.arange(vote_count) / vote_count
        self.matrices = create_rotation_matrices(angles, get_network_up_axis(self.card))

    def run(self, points: np.ndarray, categories: np.ndarray) -> dict[str, np.ndarray]:
        """Return the summed `logits`, and the mean of every other output. See `Backend`."""
        votes = [self.backend.run(points, categories)]
        for matrix in self.matrices[1:]:
            votes.append(self.backend.run(transform_points(points, matrix[None], self.card.vector_starts), categories))
        outputs = {name: np.mean([vote[name] for vote in votes], 0, np.float64) for name in votes[0]}
        outputs["logits"] *= len(votes)
        outputs["log_probabilities"] = np.mean([compute_log_softmax(vote["logits"].astype(float)) for vote in votes], 0)
        return outputs
