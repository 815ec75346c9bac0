"""What changes in the course of a run: the learning rate, batch norm's decay and the points per cloud."""

import dataclasses
import math
from collections.abc import Collection

import tf_util
from pointnet_tf.config.commands import TrainSettings
from pointnet_tf.training.recipes import RECIPES, REFERENCE_EXAMPLE_COUNTS

MIN_LEARNING_RATE = 1e-5
MIN_DECAY_PERIOD_STEPS = 100  # Moving averages that freeze before the weights converge would spoil a short run.
WARM_UP_FRACTION = 0.03
# A run ends with this many steps on all points, or this fraction if that is less, so that moving averages with a decay
# of 0.99 forget the reduced-point epochs.
FULL_POINT_STEP_COUNT = 300
FULL_POINT_FRACTION = 0.2


@dataclasses.dataclass(frozen=True)
class Schedules:
    """The schedules of a run whose `settings` are complete."""

    settings: TrainSettings
    steps_per_epoch: int

    @property
    def step_count(self) -> int:
        """The number of steps in the whole run."""
        return self.settings.max_epoch * self.steps_per_epoch

    def compute_learning_rate(self, step: int) -> float:
        """Return the learning rate after `step` steps."""
        settings = self.settings
        if settings.schedule == "cosine":
            warm_up_factor = min((step + 1) / (WARM_UP_FRACTION * self.step_count), 1)
            return settings.learning_rate * warm_up_factor * (1 + math.cos(math.pi * step / self.step_count)) / 2
        decay_count = step * settings.batch_size // settings.decay_step
        learning_rate = settings.learning_rate * settings.decay_rate**decay_count
        return max(learning_rate, min(MIN_LEARNING_RATE, settings.learning_rate))

    def compute_bn_decay(self, step: int) -> float:
        """Return the decay of batch norm's moving averages after `step` steps."""
        settings = self.settings
        assert settings.model and settings.task
        period_count = RECIPES[settings.recipe].bn_decay_periods.get((settings.model, settings.task), 1)
        return tf_util.scheduled_bn_decay(step * settings.batch_size, period_count * settings.decay_step)

    def compute_point_count(self, epoch: int) -> int:
        """Return how many points are sampled from each cloud, before any subsampling to `coarse_points`."""
        settings = self.settings
        if epoch >= int(settings.coarse_share * settings.max_epoch):
            return settings.num_point
        if settings.coarse_points:
            return min(max(settings.num_point // 2, settings.coarse_points), settings.num_point)
        return max(settings.num_point // 4, 1)


def scale_schedules(
    settings: TrainSettings, explicit_names: Collection[str], example_count: int, is_benchmark: bool
) -> TrainSettings:
    """Adapt `coarse_share` and `decay_step` to the run's length, unless they are among the user's `explicit_names`.

    Args:
        settings: With the recipe applied.
        example_count: The number of training examples.
        is_benchmark: Whether the data is the reference's, whose step schedule stays as it is.
    """
    assert settings.task
    reference_example_count = REFERENCE_EXAMPLE_COUNTS[settings.task]
    if "coarse_share" not in explicit_names:
        step_count = example_count // settings.batch_size * settings.max_epoch
        max_fraction = 1 - min(FULL_POINT_STEP_COUNT / step_count, FULL_POINT_FRACTION)
        settings = settings.replace(coarse_share=min(settings.coarse_share, max_fraction))
    if "decay_step" in explicit_names or (is_benchmark and settings.schedule == "step"):
        return settings
    # The run then decays as many times as the reference's.
    period = settings.decay_step * example_count * settings.max_epoch / reference_example_count
    return settings.replace(decay_step=max(round(period), MIN_DECAY_PERIOD_STEPS * settings.batch_size))
