"""What `estimate` returns."""

import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cbs_jax import theory
from cbs_jax.analysis import headline
from cbs_jax.analysis.forecast import Branch
from cbs_jax.analysis.results import CONFIDENCE, Estimate, flatten, setting_entries
from cbs_jax.analysis.text import cells, number, span
from cbs_jax.analysis.tradeoff import Doubling
from cbs_jax.analysis.use import Use
from cbs_jax.core.statistics import Statistics
from cbs_jax.text import align, counted, encodable, printable

# The constants that the paper guesses for its equation (11).
GUESSED_SIGMA2, GUESSED_EPSILON = 1e-2, 1e-3
REFERENCE_BATCH = 256
MEANINGS = {
    "recommended": "largest size with N within the overhead of the least",
    "b_star": "the cheapest size, where N is least",
    "b_crit": "E_min / S_min (McCandlish et al.)",
    "b_overhead": f"N above that at b = {REFERENCE_BATCH} by the overhead (Zhang et al.)",
    "paper_floor": "the paper's (10): a floor on its bound's b_star, not on the true one",
    "paper_estimate": "the paper's (11): Adam's b_star, from its guessed σ² and ε",
    "paper_estimate_measured": "the same, from the measured σ² and VI",
    "noise_scale": "σ²/‖∇f‖²: where N doubles, if the rate is tuned at each size",
}
ACCURACY = (
    "This is a rough prediction. On small held-out workloads it was within a factor of 2 of a full "
    "scan's answer in 35 of 50 trials, and with tuned rates in only 10 of 20. It was up to 5 times "
    "too low or too high. Use search to measure it."
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GroupPrediction:
    """The prediction for one optimizer and rate. Its values are None if the pilot cannot tell.

    Attributes:
        use: The largest practical size within `recommended`, with its settings.
        examples_checked: By the checks of the loss; None if an earlier release left it uncounted.
        steps: K at each batch size. A value is None where the target looks out of reach.
        references: Other people's estimates, by name; `MEANINGS` says what each predicts.
    """

    label: str
    recommendation: str
    examples_used: int
    examples_checked: int | None = 0
    use: Use | None = None
    doublings: tuple[Doubling, ...] = ()
    doubts: list[str] = dataclasses.field(default_factory=list)
    pilot_batch: int | None = None
    pilot_steps: int = 0
    branches: tuple[Branch, ...] = ()
    recommended: Estimate = dataclasses.field(default_factory=Estimate)
    b_star: Estimate = dataclasses.field(default_factory=Estimate)
    b_crit: Estimate = dataclasses.field(default_factory=Estimate)
    b_overhead: Estimate = dataclasses.field(default_factory=Estimate)
    steps: dict[int, Estimate] = dataclasses.field(default_factory=dict)
    references: dict[str, float | None] = dataclasses.field(default_factory=dict)

    @property
    def answers(self) -> dict[str, Estimate]:
        """Every predicted size, the headline first."""
        return {x: getattr(self, x) for x in ("recommended", "b_star", "b_crit", "b_overhead")}

    def to_dict(self) -> dict[str, Any]:
        """Plain values that strict JSON can hold."""
        named = "label", "recommendation", "examples_used", "pilot_batch", "pilot_steps"
        return {
            **{name: getattr(self, name) for name in named},
            **setting_entries(self.use, self.doublings),
            "caveats": self.doubts,
            **flatten(self.answers),
            **{name: self.references.get(name) for name in MEANINGS if name not in self.answers},
            "branches": [branch._asdict() for branch in self.branches],
            "points": [{"batch_size": b, **flatten({"steps": x})} for b, x in self.steps.items()],
        }


@dataclasses.dataclass(frozen=True, repr=False)
class Prediction:
    """Which batch size to use, going by a pilot run. Print it to read the answer.

    Attributes:
      groups: One for each optimizer and rate, with `recommended`, `b_star` and predicted `steps`.
      overhead: The share of extra examples that `recommended` accepts.
      finished: Whether every pilot and branch has ended.
      folder: Where they are kept.

    Examples:
      >>> prediction = cbs.estimate(problem, "sgd", batch_sizes=[4, 32], target=0.05, budget=1)
      >>> print(prediction.groups[0].recommended.value)  # One example pays for no pilot.
      None
    """

    groups: tuple[GroupPrediction, ...]
    overhead: float
    finished: bool = True
    folder: Path | None = None

    @property
    def examples_used(self) -> int:
        """By the pilots' steps, probes and branches; checks are not counted."""
        return sum(group.examples_used for group in self.groups)

    @property
    def examples_checked(self) -> int | None:
        """By their checks of the loss; None if an earlier release left some uncounted."""
        counts = [group.examples_checked for group in self.groups]
        return None if None in counts else sum(filter(None, counts))

    def details(self) -> str:
        """The evidence as text: the predicted steps, and every definition of the answer."""
        return encodable("\n\n".join(part for group in self.groups for part in _describe(group)))

    def to_dict(self) -> dict[str, Any]:
        """Plain values that strict JSON can hold."""
        return {
            "groups": [group.to_dict() for group in self.groups],
            "examples_used": self.examples_used,
            "examples_checked": self.examples_checked,
            "overhead": self.overhead,
            "confidence": CONFIDENCE,
            "meanings": MEANINGS,
            "accuracy": ACCURACY,
            "finished": self.finished,
            "folder": self.folder and str(self.folder),
        }

    def __repr__(self) -> str:
        predicted = any(group.recommended.value for group in self.groups)
        return headline.summary(self.groups, [ACCURACY] * predicted)


def references(statistics: Statistics, n: int | None) -> dict[str, float | None]:
    """The paper's estimates and the noise scale. `n` is the number of training examples."""
    assessed, rate, b1 = theory.assess(statistics), statistics.learning_rate, statistics.b1

    def eleven(sigma2: float | None, epsilon: float | None) -> float | None:
        if not (statistics.v_max is not None and n and rate and b1 and sigma2 and epsilon):
            return None
        return theory.b_star_estimate(
            sigma2=sigma2, n=n, d=statistics.d, learning_rate=rate, epsilon=epsilon, b1=b1
        )

    found = {
        "paper_floor": assessed.b_star_floor,
        "paper_estimate": eleven(GUESSED_SIGMA2, GUESSED_EPSILON),
        "paper_estimate_measured": eleven(statistics.max_sigma2, assessed.epsilon),
        "noise_scale": statistics.noise_scale,
    }
    return {name: x if x and math.isfinite(x) else None for name, x in found.items()}


def _describe(group: GroupPrediction) -> Iterator[str]:
    interval, steps = f"{CONFIDENCE:.0%} interval", counted(group.pilot_steps, "step")
    branches = counted(len(group.branches), "branch", "es")
    yield printable(
        f"{group.label}: pilot at b = {group.pilot_batch or '?'} for {steps}, "
        f"{branches}, {group.examples_used:,} examples"
    )
    if group.steps:
        rows = [[str(b), number(x.value), span(x.interval)] for b, x in group.steps.items()]
        yield align([["batch size b", "predicted steps K", interval], *rows], right=[0, 1])
    answers = group.answers | {name: Estimate(value) for name, value in group.references.items()}
    rows = [[name, *cells(x), MEANINGS[name]] for name, x in answers.items() if x.value]
    if rows:
        yield align([["answer", "size", interval, "what it predicts"], *rows], right=[1])
