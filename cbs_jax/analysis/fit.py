"""The answer for every group of runs, as `fit` returns it."""

import dataclasses
from typing import Any, NamedTuple

from cbs_jax.analysis import budget_text, headline
from cbs_jax.analysis.budget_results import BudgetGroup
from cbs_jax.analysis.ramps import text
from cbs_jax.analysis.ramps.comparing import RampComparison
from cbs_jax.analysis.results import CONFIDENCE, GroupFit
from cbs_jax.analysis.text import definitions, describe
from cbs_jax.core.ramp import Ramp, as_list
from cbs_jax.text import encodable


class RampAdvice(NamedTuple):
    """A ramp that `find_ramp` showed to beat every constant size."""

    label: str
    recommendation: str
    ramp: Ramp


@dataclasses.dataclass(frozen=True, repr=False)
class Fit:
    """Which batch size to use, for every group of runs. Print it to read the answer.

    Attributes:
        groups: One for each group and learning rate, and one for each best-rate envelope.
            Under a fixed budget, one for each optimizer and budget.
        notes: How the input was read.
        ramps: A scan's ramps, which no group is fitted to, each beside a constant size.
        ramp_advice: The ramps to use in place of a group's constant size.

    Examples:
        >>> [group.label for group in cbs.fit("results").groups][0]
        'adam (lr=0.2)'
    """

    groups: tuple[GroupFit, ...]
    target: float | None
    overhead: float
    reference_batch: int
    notes: tuple[str, ...] = ()
    ramps: tuple[RampComparison, ...] = ()
    ramp_advice: tuple[RampAdvice, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """Plain values that strict JSON can hold."""
        return {
            "groups": [group.to_dict() for group in self.groups],
            "target": self.target,
            "overhead": self.overhead,
            "reference_batch": self.reference_batch,
            "confidence": CONFIDENCE,
            "notes": list(self.notes),
            "ramps": [found.to_dict() for found in self.ramps],
            "ramp_advice": [x._asdict() | {"ramp": as_list(x.ramp)} for x in self.ramp_advice],
        }

    def details(self) -> str:
        """The evidence as text: the points, the forms, and every definition of the answer."""
        return describe(self.groups, definitions(self.overhead, self.reference_batch))

    def __repr__(self) -> str:
        answers = headline.summary([x for x in self.groups if x.is_headline], self.notes)
        advice = [line for x in self.ramp_advice for line in text.advice_lines(*x)]
        advice += ["With one batch size throughout:", ""] * bool(advice)
        return encodable("\n".join([*advice, answers, "", *text.lines(self.ramps)]).strip("\n"))


@dataclasses.dataclass(frozen=True, repr=False)
class BudgetFit(Fit):
    """The fit of runs that had fixed budgets, and so no target."""

    groups: tuple[BudgetGroup, ...]  # type: ignore[assignment]

    def details(self) -> str:
        """The final losses, and every answer."""
        return budget_text.describe(self.groups, self.overhead)
