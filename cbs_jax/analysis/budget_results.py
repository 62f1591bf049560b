"""What a fit of final losses reads, and what it returns."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

from cbs_jax.analysis.results import ANSWERS, Caveat, Estimate, doubts_of, flatten, setting_entries
from cbs_jax.analysis.tradeoff import Doubling
from cbs_jax.analysis.use import Use

_UNKNOWN = Estimate()


class Setting(NamedTuple):
    """What the runs of one group share. The budget may be known in examples or tokens, or not."""

    name: str = ""
    examples: int | None = None
    tokens: int | None = None
    tokens_per_example: int | None = None

    @property
    def budget(self) -> int | None:
        return self.tokens or self.examples

    @property
    def budget_text(self) -> str:
        unit = "tokens" if self.tokens else "examples"
        return f"{self.budget:,} {unit}" if self.budget else "one budget"


class FinalLoss(NamedTuple):
    """A run that trained to the end of its budget. Its loss is infinite if it diverged."""

    batch_size: int
    loss: float
    learning_rate: float | None = None
    seed: int | str | None = None
    # For a shorter run, what the budget of its setting was divided by.
    shortened_by: float | None = None
    steps: int | None = None
    setting: Setting = Setting()
    hyperparameters: Mapping[str, Any] | None = None


@dataclasses.dataclass(frozen=True)
class LossPoint:
    """The runs at one batch size and its best rate.

    Attributes:
        final_loss: Their mean, corrected for seeds that other sizes lack. None if any diverged.
        above_least: How far that is above the least of any size.
        losses: Those of the runs that did not diverge.
    """

    batch_size: int
    runs: int
    steps: int | None
    learning_rate: float | None
    final_loss: float | None
    above_least: float | None
    losses: tuple[float, ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class BudgetGroup:
    """The answers for one optimizer and budget, with each batch size at its best rate.

    Attributes:
        limit: The loss of the best size on the budget divided by 1 + overhead.
        noise: The standard deviation of one run's final loss.
        recommended: The largest size whose loss is no worse than `limit`.
        b_star: The size with the least loss.
        recommended_measured, b_star_measured: The same two, among the sizes that were run.
        use: The largest practical size within `recommended`, with its settings.
        doublings: What the doublings around that size save and cost.
        verdict: Where the limit and the noise come from.
    """

    setting: Setting
    points: tuple[LossPoint, ...]
    limit: float | None = None
    noise: float | None = None
    recommended: Estimate = _UNKNOWN
    recommended_measured: Estimate = _UNKNOWN
    b_star: Estimate = _UNKNOWN
    b_star_measured: Estimate = _UNKNOWN
    verdict: str = ""
    caveats: tuple[Caveat, ...] = ()
    next_batch_sizes: tuple[int, ...] = ()
    recommendation: str = ""
    use: Use | None = None
    doublings: tuple[Doubling, ...] = ()
    is_headline: ClassVar[bool] = True

    @property
    def doubts(self) -> list[str]:
        """The caveats that bear on `use`, and the runs that would lift them."""
        return doubts_of(self.caveats, self.next_batch_sizes, self.points)

    @property
    def label(self) -> str:
        """The group and its budget in words. It is the user's text, so escape it for markup."""
        return f"{self.setting.name or 'Runs'} on {self.setting.budget_text}"

    @property
    def answers(self) -> dict[str, Estimate]:
        """Every named answer. Those that rest on the steps to a target are unknown."""
        return {name: getattr(self, name, _UNKNOWN) for name in ANSWERS}

    def to_dict(self) -> dict[str, Any]:
        """Plain values that strict JSON can hold."""
        return {
            "label": self.label,
            **setting_entries(self.use, self.doublings),
            "fixed_examples": self.setting.examples,
            "fixed_tokens": self.setting.tokens,
            "tokens_per_example": self.setting.tokens_per_example,
            **flatten(self.answers),
            "limit": self.limit,
            "noise": self.noise,
            "verdict": self.verdict,
            "points": [vars(x) | {"losses": list(x.losses)} for x in self.points],
            "caveats": list(map(str, self.caveats)),
            "next_batch_sizes": list(self.next_batch_sizes),
            "recommendation": self.recommendation,
        }
