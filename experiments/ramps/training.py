"""A run of `experiments.spend`'s plain optax loop, along a ramp or at one size."""

from typing import NamedTuple

import numpy as np

import cbs_jax as cbs

WARMUP, DECAY = 0.02, 0.2
# The rate's share of its peak, after the share t of a run.
SCHEDULES = {
    "cosine": lambda t: np.cos(np.pi / 2 * t) ** 2,
    "wsd": lambda t: np.minimum((1 - t) / DECAY, 1),
}


class Setting(NamedTuple):
    """`sizes` is one size or a ramp, as a flag spells it.

    `schedule` is one of `SCHEDULES`, which follow the examples. Or it counts steps, as Levanter's
    and MaxText's do, and is then written as "style:warmup:decay".
    """

    width: int
    examples: int
    schedule: str
    sizes: str
    rate: float
    seed: int

    def updates(self) -> tuple[np.ndarray, np.ndarray]:
        ramp = cbs.Ramp(self.sizes if ":" in self.sizes else f"0:{self.sizes}")
        steps = ramp.steps_within(self.examples)
        counts = np.diff(np.minimum([*ramp.by_step, steps], steps))
        _, sizes, factors = np.repeat([*ramp.by_step.values()], counts, axis=0).T
        if self.schedule in SCHEDULES:
            after = np.cumsum(sizes) / self.examples
            decayed = SCHEDULES[self.schedule](after - sizes / self.examples)
            rates = decayed * np.minimum(after / WARMUP, 1)
        else:
            style, warmup, decay = self.schedule.split(":")
            left = np.minimum(np.arange(steps, 0, -1) / int(decay), 1)
            decayed = left if style == "linear" else SCHEDULES["cosine"](1 - left)
            rates = decayed * np.minimum(np.arange(steps) / int(warmup), 1)
        return sizes.astype(int), self.rate * factors * rates
