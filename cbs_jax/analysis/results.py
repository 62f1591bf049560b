"""What a fit returns."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from numpy.typing import ArrayLike

from cbs_jax.analysis.observations import Observation
from cbs_jax.analysis.tradeoff import Doubling, Tradeoff
from cbs_jax.analysis.use import Use
from cbs_jax.core.run import Floats

CONFIDENCE = 0.9
ANSWERS = (
    "recommended",
    "recommended_measured",
    "b_star",
    "b_star_measured",
    "b_crit",
    "b_overhead",
    "fastest",
)


@dataclasses.dataclass(frozen=True)
class Estimate:
    """A batch size with its 90% interval.

    Attributes:
        value: None where the runs cannot tell.
        interval: None where the noise is unknown. Its upper end is None where there is no bound.
        edge: Set when the value is an end of the range of sizes, so the truth may lie beyond it.
    """

    value: float | None = None
    interval: tuple[float, float | None] | None = None
    edge: Literal["lower", "upper"] | None = None


class Caveat(str):
    """A sentence on what the runs cannot tell. `about` is the answer that it bears on."""

    about = "recommended"


class CheapestSizeCaveat(Caveat):
    about = "b_star"


class CriticalSizeCaveat(Caveat):
    about = "b_crit"


@dataclasses.dataclass(frozen=True)
class Point:
    """The runs at one batch size, summed up.

    Attributes:
        steps: Their geometric mean, which allows for the censored ones. None if none reached the
            target or most diverged.
        at_least: Where none reached the target, the steps that the longest one took.
        seconds: The time that `steps` steps take.
    """

    batch_size: int
    runs: int
    reached: int
    diverged: int
    steps: float | None
    at_least: float | None
    seconds: float | None
    learning_rate: float | None

    @property
    def examples(self) -> float | None:
        """N = b K."""
        return None if self.steps is None else self.batch_size * self.steps


@dataclasses.dataclass(frozen=True)
class FormFit:
    """One form of K(b), fitted. Call it with batch sizes to get steps, infinite below a pole.

    Attributes:
        residual: Root mean square, over batch sizes, of log(measured / fitted). A size that is
            only bounded counts where the curve passes below the bound.
        score: The information criterion, less that of the best form.
    """

    name: str
    formula: str
    parameters: Mapping[str, float]
    residual: float
    score: float
    steps: Callable[[ArrayLike], Floats] = dataclasses.field(repr=False, compare=False)

    def __call__(self, batch_size: ArrayLike) -> Floats:
        return self.steps(batch_size)


@dataclasses.dataclass(frozen=True)
class TargetFit:
    """The answers for one looser target."""

    target: float
    b_star: Estimate
    recommended: Estimate


@dataclasses.dataclass(frozen=True)
class GroupFit:
    """The answers for one group of runs at one learning rate, or at each size's best rate.

    Attributes:
        label: The group and rate in words. It is the user's text, so escape it for markup.
        is_envelope: Whether each batch size is taken at its best rate.
        is_headline: False for a single rate that an envelope sums up.
        points: One for each batch size, in order.
        batch_range: The sizes between which `recommended` and `b_star` were sought.
        forms: The forms that there were enough sizes to fit.
        chosen: The best form, or None if none passes close to the points.
        verdict: Why that form was chosen, or why none was.
        tradeoff: The median of the curves that the runs leave plausible.
        use: The largest practical size within `recommended`, with its settings.
        doublings: What the doublings around that size save and cost.
        recommended: The largest size whose N is within the overhead of the least.
        b_star: The size with the least N.
        recommended_measured, b_star_measured: The same two, among the sizes that were run.
        b_crit: McCandlish et al.'s E_min / S_min.
        b_overhead: Zhang et al.'s (1 + overhead) B_ref + overhead b_crit.
        fastest: The size, among those run, with the least wall-clock time.
        looser_targets: From the fit's own target to the loosest that the curves can answer.
    """

    label: str
    group: Mapping[str, object]
    learning_rate: float | None
    is_envelope: bool
    is_headline: bool
    observations: tuple[Observation, ...] = dataclasses.field(repr=False)
    points: tuple[Point, ...]
    batch_range: tuple[int, int] | None
    forms: tuple[FormFit, ...]
    chosen: FormFit | None
    verdict: str
    tradeoff: Tradeoff | None = dataclasses.field(repr=False, compare=False)
    recommended: Estimate
    recommended_measured: Estimate
    b_star: Estimate
    b_star_measured: Estimate
    b_crit: Estimate
    b_overhead: Estimate
    fastest: Estimate
    caveats: tuple[Caveat, ...] = ()
    next_batch_sizes: tuple[int, ...] = ()
    looser_targets: tuple[TargetFit, ...] = ()
    recommendation: str = ""
    use: Use | None = None
    doublings: tuple[Doubling, ...] = ()

    @property
    def doubts(self) -> list[str]:
        """The caveats that bear on `use`, and the runs that would lift them."""
        return doubts_of(self.caveats, self.next_batch_sizes, self.points)

    @property
    def answers(self) -> dict[str, Estimate]:
        """Every named answer, the headline first."""
        return {name: getattr(self, name) for name in ANSWERS}

    def to_dict(self) -> dict[str, Any]:
        """Everything but the observations, as plain values that strict JSON can hold."""
        return {
            "label": self.label,
            **setting_entries(self.use, self.doublings),
            "group": {name: str(value) for name, value in self.group.items()},
            "learning_rate": self.learning_rate,
            "is_envelope": self.is_envelope,
            **flatten(self.answers),
            "batch_range": self.batch_range and list(self.batch_range),
            "form": self.chosen and self.chosen.name,
            "verdict": self.verdict,
            "forms": [
                {
                    "name": form.name,
                    "formula": form.formula,
                    "parameters": dict(form.parameters),
                    "residual": form.residual,
                    "score": form.score,
                }
                for form in self.forms
            ],
            "points": [dataclasses.asdict(p) | {"examples": p.examples} for p in self.points],
            "looser_targets": [
                {"target": t.target, **flatten({"b_star": t.b_star, "recommended": t.recommended})}
                for t in self.looser_targets
            ],
            "caveats": list(map(str, self.caveats)),
            "next_batch_sizes": list(self.next_batch_sizes),
            "recommendation": self.recommendation,
        }


def doubts_of(
    caveats: Sequence[Caveat], following: Sequence[int], points: Sequence[Any]
) -> list[str]:
    """The caveats about the headline, then the `following` sizes to run beyond those `points`."""
    doubts = [str(caveat) for caveat in caveats if caveat.about == "recommended"]
    tried = {point.batch_size for point in points}
    sizes = ", ".join(f"{size}{' (more seeds)' * (size in tried)}" for size in following)
    return doubts + [f"Run next: b = {sizes}."] * bool(doubts and sizes)


def setting_entries(use: Use | None, doublings: Sequence[Doubling]) -> dict[str, Any]:
    """The entries that every kind of group has in JSON."""
    return {"use": use, "doublings": [doubling._asdict() for doubling in doublings]}


def flatten(answers: Mapping[str, Estimate]) -> dict[str, Any]:
    """Each answer as NAME, NAME_interval and NAME_edge."""
    flat: dict[str, Any] = {}
    for name, estimate in answers.items():
        flat[name] = estimate.value
        flat[f"{name}_interval"] = estimate.interval and list(estimate.interval)
        flat[f"{name}_edge"] = estimate.edge
    return flat
