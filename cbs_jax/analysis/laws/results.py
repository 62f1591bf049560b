"""What `extrapolate` returns."""

import dataclasses
from typing import Any, NamedTuple

from cbs_jax.analysis.laws.backtest import Backtest
from cbs_jax.analysis.laws.sweeps import Scale, Sweep
from cbs_jax.analysis.results import Estimate, flatten, setting_entries
from cbs_jax.analysis.tradeoff import Doubling
from cbs_jax.analysis.use import Use
from cbs_jax.core.run import Floats

ANSWERS = "recommended", "b_star", "b_crit", "b_overhead", "learning_rate"
_UNKNOWN = Estimate()


class FormWeight(NamedTuple):
    """A surface's share in the answers, and its median miss in the loss or in log examples."""

    name: str
    formula: str
    weight: float
    residual: float


@dataclasses.dataclass(frozen=True)
class ScalingLaw:
    """How the answers change with the scale.

    Attributes:
        forms: The surfaces that were fitted, the likeliest first.
        exponents: For each answer, its exponent in `parameters`, in `tokens` or `examples`, and for
            the rate in `batch_size`. Along a line of scales there is only one of the first two.
        is_confounded: Whether parameters and data grew together, so that it stands for both.
        verdict: Whether the shape of Theorem 3.1 earns its place.
    """

    forms: tuple[FormWeight, ...]
    exponents: dict[str, dict[str, Estimate]]
    is_confounded: bool
    verdict: str


class Band(NamedTuple):
    """An answer with its interval, along a straight path of scales to the predicted one."""

    scales: list[Scale]
    values: Floats
    lows: Floats
    highs: Floats


@dataclasses.dataclass(frozen=True, kw_only=True)
class GroupExtrapolation:
    """The prediction for one optimizer. Where there is none, `recommendation` says why.

    Attributes:
        label: The group in words. It is the user's text, so escape it for markup.
        scale: The parameters and data that it is for, the data in `unit`.
        recommended, b_star, b_crit, b_overhead: As in a fit; unknown where the runs cannot tell.
        learning_rate: The best rate at the size to use, where rates were swept.
        use: The largest practical size within `recommended`, or else within `b_star`.
        sweeps: Those that the law was fitted to, less the runs that it left out.
        bands: For the figure, each known answer from the smallest sweep to `scale`.
        curve: For the figure, some batch sizes and their predicted values above the least.
    """

    label: str
    recommendation: str
    unit: str
    tokens_per_example: int | None = None
    scale: Scale | None = None
    recommended: Estimate = _UNKNOWN
    b_star: Estimate = _UNKNOWN
    b_crit: Estimate = _UNKNOWN
    b_overhead: Estimate = _UNKNOWN
    learning_rate: Estimate = _UNKNOWN
    use: Use | None = None
    doublings: tuple[Doubling, ...] = ()
    doubts: list[str] = dataclasses.field(default_factory=list)
    law: ScalingLaw | None = None
    backtest: Backtest | None = None
    sweeps: tuple[Sweep, ...] = dataclasses.field(default=(), repr=False)
    bands: dict[str, Band] = dataclasses.field(default_factory=dict, repr=False, compare=False)
    curve: tuple[Floats, ...] = dataclasses.field(default=(), repr=False, compare=False)

    @property
    def answers(self) -> dict[str, Estimate]:
        """Every named answer, the headline first."""
        return {name: getattr(self, name) for name in ANSWERS}

    @property
    def anchors(self) -> dict[str, float]:
        """The value of each variable of the law at the prediction."""
        parameters, data = self.scale or (None, None)
        size = self.use and self.use["batch_size"]
        found = {"parameters": parameters, self.unit: data, "batch_size": size}
        return {name: float(value) for name, value in found.items() if value}

    def to_dict(self) -> dict[str, Any]:
        """Plain values that strict JSON can hold."""
        return {
            "label": self.label,
            **setting_entries(self.use, self.doublings),
            **{name: self.anchors.get(name) for name in ("parameters", "tokens", "examples")},
            "tokens_per_example": self.tokens_per_example,
            **flatten(self.answers),
            "law": self.law and self._law_entries(self.law),
            "backtest": self.backtest and self.backtest.to_dict(self.unit),
            "sweeps": [
                {"parameters": x.parameters, x.unit: x.data, "runs": len(x.runs)}
                for x in self.sweeps
            ],
            "caveats": self.doubts,
            "recommendation": self.recommendation,
        }

    def _law_entries(self, law: ScalingLaw) -> dict[str, Any]:
        def power_law(name: str) -> dict[str, Any]:
            coefficient, entries = self.answers[name].value or 0, dict[str, Any]()
            for variable, x in law.exponents[name].items():
                coefficient /= self.anchors[variable] ** (x.value or 0)
                entries[f"{variable}_exponent"] = x.value
                entries[f"{variable}_exponent_interval"] = x.interval and list(x.interval)
            return {"coefficient": coefficient} | entries

        return {
            "form": law.forms[0].name,
            "forms": [form._asdict() for form in law.forms],
            "verdict": law.verdict,
            "is_confounded": law.is_confounded,
        } | {
            name: power_law(name) if name in law.exponents else None
            for name in ANSWERS
            if name != "b_overhead"
        }
