"""A run of `experiments.spend`'s plain optax loop, along a ramp and with any of three schedules."""

from typing import NamedTuple

import numpy as np

import cbs_jax as cbs

WARMUP, DECAY = 0.02, 0.2
# The rate's share of its peak, after the share t of a run.
SCHEDULES = {
    "cosine": lambda t: np.cos(np.pi / 2 * t) ** 2,
    "wsd": lambda t: np.minimum((1 - t) / DECAY, 1),
    "constant": np.ones_like,
}


class Setting(NamedTuple):
    """`sizes` is one size or a ramp, as a flag spells it. The schedule follows the examples.

    With `decay_steps`, it follows the steps instead, and decays over so many at the end.
    """

    width: int
    examples: int
    schedule: str
    sizes: str
    rate: float
    seed: int
    decay_steps: int = 0

    def updates(self) -> tuple[np.ndarray, np.ndarray]:
        ramp = cbs.Ramp(self.sizes if ":" in self.sizes else f"0:{self.sizes}")
        steps = ramp.steps_within(self.examples)
        counts = np.diff(np.minimum([*ramp.by_step, steps], steps))
        _, sizes, factors = np.repeat([*ramp.by_step.values()], counts, axis=0).T
        after = np.cumsum(sizes) / self.examples
        rates = SCHEDULES[self.schedule](after - sizes / self.examples)
        if self.decay_steps:
            left = np.minimum(np.arange(steps, 0, -1) / self.decay_steps, 1)
            rates = left if self.schedule == "wsd" else SCHEDULES["cosine"](1 - left)
        return sizes.astype(int), self.rate * factors * rates * np.minimum(after / WARMUP, 1)
