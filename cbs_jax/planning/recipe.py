"""A set-up with all that is known of its optimizer, by our own names, for an export to rename."""

import dataclasses
import math
from typing import Any, TypeGuard

import numpy as np

from cbs_jax.core.hardware import Setup
from cbs_jax.core.options import DEFAULT_DECAY
from cbs_jax.core.ramp import Ramp
from cbs_jax.core.run import Floats
from cbs_jax.core.sweep import Sweep
from cbs_jax.planning.ramps import PlannedRamp, optimizer_of

ADAM = {"b1": 0.9, "b2": 0.999, "eps": 1e-8, "weight_decay": 0.0}
# The optimizers of ours that every trainer has, with their defaults. A trainer's own differ.
_LIKE_ADAMW = {"adam": ADAM, "optax:adam": ADAM, "optax:adamw": ADAM | {"weight_decay": 1e-4}}
PLAIN = {"schedule": "constant", "warmup_examples": 0, "clip": 0.0}
_SCHEDULES = "constant", "cosine", "linear", "wsd"
_ALIASES = {"beta1": "b1", "beta2": "b2", "epsilon": "eps", "wd": "weight_decay"}
# Where a schedule has to be written and none is known, it is a cosine with this warm-up.
ASSUMED_WARMUP = 0.02


@dataclasses.dataclass(frozen=True)
class Recipe:
    """With a ramp, `setup` is the run on the same data that updates after each micro-batch.

    Attributes:
        settings: All that the runs had, or of a user's own trainer, those given.
        optimizer, any_optimizer: Its name in our catalogue; and that, or else what the runs say.
        length: The tokens in an example.
    """

    setup: Setup
    settings: dict[str, Any]
    optimizer: str | None
    any_optimizer: str | None
    length: int | None
    planned: PlannedRamp

    @property
    def ramp(self) -> Ramp | None:
        return self.planned.ramp

    @property
    def examples(self) -> int:
        """0 if they are unknown."""
        return self.setup.examples or 0

    @property
    def warmup_examples(self) -> int | None:
        share = self.settings.get("warmup") if self.optimizer else None
        count = share * self.examples if share else self.settings.get("warmup_examples")
        return math.ceil(count) if is_number(count) else None

    @property
    def warmup_steps(self) -> int | None:
        examples = self.warmup_examples
        return examples and math.ceil(examples / self.setup.batch_size)

    @property
    def schedule(self) -> str | None:
        """Its name, if every trainer has it and it can be written."""
        name = self.settings.get("schedule")
        is_known = self.optimizer and self.examples if name == "wsd" else name in _SCHEDULES
        return name if is_known else None

    @property
    def decay(self) -> float | None:
        """Under the schedule wsd, the share of the run in which the rate falls."""
        return self.settings.get("decay", DEFAULT_DECAY) if self.schedule == "wsd" else None

    @property
    def falling(self) -> float:
        """The same for any schedule that falls in a line."""
        return self.decay or max(1 - (self.warmup_examples or 0) / self.examples, 1e-6)

    @property
    def decay_steps(self) -> int | None:
        return max(round(self.decay * (self.setup.steps or 0)), 1) if self.decay else None

    @property
    def sgd(self) -> str | None:
        """The name of plain SGD in the trainers that have it, if that is its optimizer."""
        return "sgd" if self.optimizer == "sgd" else None

    def rate_at(self, seen: Floats) -> Floats:
        """The rate's share of its peak, after these shares of the run."""
        rates = np.cos(np.pi / 2 * seen) ** 2
        if self.schedule == "constant":
            rates = np.ones_like(seen)
        elif self.schedule in ("linear", "wsd"):
            rates = np.minimum((1 - seen) / self.falling, 1)
        examples = self.warmup_examples
        warmup = ASSUMED_WARMUP if examples is None else examples / self.examples
        return np.asarray(rates * np.minimum(seen / warmup, 1) if warmup else rates)

    def is_known_to(self, trainer: str) -> bool:
        has_sgd = trainer in ("transformers", "megatron", "maxtext")
        return self.optimizer in _LIKE_ADAMW or bool(self.sgd and has_sgd)

    def renamed(self, **names: str) -> dict[str, Any]:
        """The known numbers among its settings, by a trainer's name for each."""
        values = {theirs: self.settings.get(ours) for theirs, ours in names.items()}
        return {name: value for name, value in values.items() if is_number(value)}


def recipe_of(setup: Setup, sweep: Sweep, planned: PlannedRamp) -> Recipe:
    if planned.microbatch_size and planned.examples:
        size = setup.devices * planned.microbatch_size
        setup = dataclasses.replace(
            setup,
            batch_size=size,
            microbatch_size=planned.microbatch_size,
            accumulation=1,
            learning_rate=planned.learning_rate,
            hyperparameters=planned.hyperparameters or {},
            steps=planned.examples // size,
            examples=planned.examples,
        )
    name = sweep.named_optimizer
    settings = {_usual_name(key): value for key, value in setup.hyperparameters.items()}
    if name:
        usual = {"weight_decay": 0.0} if name == "sgd" else _LIKE_ADAMW.get(name, {})
        settings = PLAIN | usual | settings
    stated = optimizer_of(sweep, settings)
    return Recipe(setup, settings, name, stated, sweep.tokens_per_example, planned)


def is_number(value: Any) -> TypeGuard[float]:
    return type(value) in (int, float) and math.isfinite(value)


def _usual_name(name: str) -> str:
    plain = name.lower().replace("-", "_").removeprefix("adam_")
    return _ALIASES.get(plain, plain if plain in ADAM else name)
