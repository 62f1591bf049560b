"""An answer as plain values that strict JSON can hold.

A dataclass gives the fields that its `repr` shows, so a new field needs no code here.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from cbs_jax.analysis.laws.backtest import Backtest
from cbs_jax.analysis.laws.predicting import LawFit
from cbs_jax.analysis.pilots import PilotFit
from cbs_jax.analysis.points import cheapest_point, points_of
from cbs_jax.analysis.ramps import RampComparison
from cbs_jax.analysis.steps import StepsFit
from cbs_jax.core.answer import Answer
from cbs_jax.core.curves import Estimate
from cbs_jax.core.run import plain
from cbs_jax.core.sweep import Sweep
from cbs_jax.planning.decision import Decision
from cbs_jax.planning.ramps import PlannedRamp
from cbs_jax.report import decisions, wording

Document = dict[str, Any]


def of_answer(answer: Answer) -> Document:
    document = {
        "label": answer.label,
        "use": answer.use,
        **({"setups": _value(answer.setups)} if answer.question.hardware else {}),
        "recommendation": answer.recommendation,
        **_entries(answer.estimates),
        "doublings": _value(answer.doublings),
        "points": [_value(point) | {"examples": point.examples} for point in answer.points],
        "verdict": answer.verdict,
        "caveats": answer.caveats,
        "warnings": [warning.kind for warning in answer.warnings],
        "next_batch_sizes": answer.next_batch_sizes,
    }
    for part in reversed(answer.basis):  # The first part has the last word.
        document |= _of_basis(part, answer)
    if planned := answer.basis_of(PlannedRamp):  # Its factors go with its own rate, not a law's.
        document |= _of_basis(planned, answer)
    return dict(plain(document))


def of_decision(decision: Decision, among: Sequence[Decision]) -> Document:
    sentences = (
        decisions.headline(decision),
        *decisions.grounds(decision, decisions.time_unit(among)),
    )
    return {
        "labels": [answer.label for answer in decision.answers],
        **_value(decision),
        "winner": decision.winner,
        "devices_pay_up_to": decision.paying and decision.paying.devices,
        "summary": " ".join(sentences),
    }


def of_ramp(found: RampComparison) -> Document:
    return dict(plain(_value(found) | {"wins": found.wins}))


def of_series(sweep: Sweep) -> Document:
    """Where the measured N of one optimizer and rate is least."""
    points = points_of(sweep)
    cheapest = cheapest_point(points)
    at_edge = cheapest in (points[0], points[-1])
    summary = "no batch size reached the target, so there is no b⋆"
    if cheapest:
        summary = (
            f"of the sizes run, N is least at b⋆ = {cheapest.batch_size} "
            f"(N = {cheapest.examples:,.0f}){', at the edge of the grid' if at_edge else ''}"
        )
    return {
        "label": sweep.label,
        "b_star": cheapest.batch_size if cheapest else None,
        "at_edge": at_edge,
        "summary": f"{sweep.label}: {summary}.",
    }


def _entries(values: Document) -> Document:
    """An estimate becomes NAME, NAME_interval and NAME_edge."""
    entries: Document = {}
    for name, value in values.items():
        if isinstance(value, Estimate):
            entries[name] = value.value
            entries |= {f"{name}_interval": value.interval, f"{name}_edge": value.edge}
        else:
            entries[name] = _value(value)
    return entries


def _value(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        shown = (field.name for field in dataclasses.fields(value) if field.repr)
        return _entries({name: getattr(value, name) for name in shown})
    if hasattr(value, "_asdict"):
        return _entries(value._asdict())
    return list(map(_value, value)) if isinstance(value, tuple) else value


@functools.singledispatch
def _of_basis(basis: Any, answer: Answer) -> Document:
    return dict(_value(basis))


@_of_basis.register
def _of_steps(basis: StepsFit, answer: Answer) -> Document:
    entries: Document = _value(basis)
    del entries["chosen"]
    form = basis.chosen.name if basis.chosen else None
    return entries | {"form": form, "looser_targets": _value(basis.looser_targets)}


@_of_basis.register
def _of_a_pilot(basis: PilotFit, answer: Answer) -> Document:
    entries: Document = _value(basis)
    predicted = entries.pop("steps").items()
    return entries | {"points": [_entries({"batch_size": b, "steps": x}) for b, x in predicted]}


@_of_basis.register
def _of_a_ramp(found: RampComparison, answer: Answer) -> Document:
    return of_ramp(found)


@_of_basis.register
def _of_a_planned_ramp(planned: PlannedRamp, answer: Answer) -> Document:
    return dict(_value(planned)) if planned.ramp else {"ramp": None}


@_of_basis.register
def _of_a_law(basis: LawFit, answer: Answer) -> Document:
    anchors = wording.anchors(answer)
    return {
        **{name: anchors.get(name) for name in ("parameters", "tokens", "examples")},
        **_entries({"learning_rate": basis.learning_rate}),
        "tokens_per_example": basis.tokens_per_example,
        "law": _power_laws(basis, answer) if basis.law else None,
        "backtest": _backtest(basis.backtest) if basis.backtest else None,
        "sweeps": [
            {"parameters": x.scale.parameters, x.unit: x.scale.data, "runs": len(x.sweep.runs)}
            for x in basis.sweeps
        ],
    }


def _power_laws(basis: LawFit, answer: Answer) -> Document:
    """Each law as a coefficient and exponents, which pass through the prediction."""
    assert basis.law
    law, anchors = basis.law, wording.anchors(answer)
    values = answer.estimates | {"learning_rate": basis.learning_rate}
    document: Document = {
        "form": law.forms[0].name,
        "forms": _value(law.forms),
        "verdict": answer.verdict,
        "is_confounded": law.is_confounded,
        **dict.fromkeys(("recommended", "b_star", "b_crit", "learning_rate")),
    }
    for name, exponents in law.exponents.items():
        entries: Document = {"coefficient": values[name].value or 0}
        for variable, exponent in exponents.items():
            entries["coefficient"] /= anchors[variable] ** (exponent.value or 0)
            entries[f"{variable}_exponent"] = exponent.value
            entries[f"{variable}_exponent_interval"] = exponent.interval
        document[name] = entries
    return document


def _backtest(tested: Backtest) -> Document:
    held_out = []
    for sweep in tested.sweeps:
        entry: Document = {"parameters": sweep.scale.parameters, sweep.scale.unit: sweep.scale.data}
        for name, x in sweep.answers.items():
            entry[name] = {"predicted": x.predicted, "measured": x.measured, "error": x.error}
        held_out.append(entry | {"regret": sweep.regret})
    names = dict.fromkeys(name for sweep in tested.sweeps for name in sweep.answers)
    return {
        "held_out": held_out,
        "error": {name: tested.error(name) for name in names},
        "regret": tested.regret,
        "has_trend": tested.has_trend,
    }
