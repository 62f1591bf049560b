"""A plan in words and tables: what to run, where more devices stop paying, and who wins."""

import itertools
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cbs_jax.analysis.laws.predicting import LawFit
from cbs_jax.core.answer import Answer, Caveat
from cbs_jax.core.curves import CONFIDENCE, Estimate
from cbs_jax.core.hardware import Setup
from cbs_jax.core.objective import Target
from cbs_jax.planning.decision import Decision
from cbs_jax.planning.needs import budget_of
from cbs_jax.planning.ramps import PlannedRamp
from cbs_jax.planning.verdict import LEVEL, Comparison
from cbs_jax.report.caveats import sentence
from cbs_jax.report.table import ReportTable, Row
from cbs_jax.report.wording import INTERVAL, warnings_about
from cbs_jax.text import amount, counted

# A set-up's need of more than its budget is worth a word from this factor on.
_MORE_DATA = 1.05


class TimeUnit(NamedTuple):
    name: str
    per_hour: float

    def show(self, hours: float | None) -> str:
        return figure((hours or 0) * self.per_hour)


def time_unit(decisions: Sequence[Decision]) -> TimeUnit:
    """One unit for a whole plan: the largest in which its set-ups do not read as fractions."""
    least = [min(x.hours or 0 for x in own.frontier) for own in decisions if own.frontier]
    return _unit_for(statistics.median_high(least or [1]))


def _unit_for(hours: float) -> TimeUnit:
    units = TimeUnit("hours", 1), TimeUnit("minutes", 60), TimeUnit("seconds", 3600)
    return next((unit for unit in units if hours * unit.per_hour >= 1), units[-1])


def figure(value: float) -> str:
    """Three significant digits, or all the whole ones."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def headline(decision: Decision) -> str:
    """The decision in one sentence."""
    setup, hardware = decision.setup, decision.answers[0].question.hardware
    if setup is None and hardware and hardware.deadline:
        allowed = _unit_for(hardware.deadline / 3600)
        count = allowed.show(hardware.deadline / 3600)
        name = allowed.name.removesuffix("s") if count == "1" else allowed.name
        return f"No set-up meets the deadline of {count} {name}."
    if setup is None:
        return "There is no set-up yet."
    length = decision.answer_for(setup).sweep.tokens_per_example
    size = f"{setup.batch_size}" + (f" ({setup.batch_size * length:,} tokens)" if length else "")
    settings = [f"learning rate {setup.learning_rate:.10g}"] if setup.learning_rate else []
    settings += [f"{name}={value}" for name, value in setup.hyperparameters.items()]
    return (
        f"Run {_name(decision, setup)}on {counted(setup.devices, 'device')}, with "
        f"{', '.join([f'batch size {size}', *settings])}."
    )


def _name(decision: Decision, setup: Setup) -> str:
    name = decision.answer_for(setup).sweep.name
    return f"{name} " if name else ""


def grounds(decision: Decision, unit: TimeUnit) -> list[str]:
    """The sentences that follow the headline."""
    setup, hardware = decision.setup, decision.answers[0].question.hardware
    deadline = hardware.deadline if hardware else None
    found = []
    if setup:
        found += [_split(setup), _needs(setup, decision.answer_for(setup), unit)]
    if deadline:
        found.append(_about_deadline(decision, deadline, unit))
    found += [_about_devices(decision), verdict(decision)]
    return list(filter(None, found))


def _split(setup: Setup) -> str:
    takes = f"Each device takes a micro-batch of {setup.microbatch_size}"
    if setup.accumulation == 1:
        return f"{takes}, with no accumulation."
    return f"{takes}, and accumulates {setup.accumulation} of them for an update."


def _needs(setup: Setup, answer: Answer, unit: TimeUnit) -> str:
    if not (setup.steps and setup.examples):
        return ""
    objective, law = answer.sweep.objective, answer.basis_of(LawFit)
    length = answer.sweep.tokens_per_example
    data = f"{amount(setup.examples * length)} tokens" if length else f"{setup.examples:,} examples"
    if isinstance(objective, Target) and not law:
        goal = objective.description
    else:
        is_model = law and law.scale and law.scale.parameters
        budget = law.scale if law else objective.description
        goal = f"the least loss {'of' if is_model else 'on'} {budget}"
        extra = setup.examples / (budget_of(answer) or 1)
        data += f", or {extra - 1:.0%} more" if extra >= _MORE_DATA else ""
    text = f"To reach {goal}, it takes {counted(setup.steps, 'step')} on {data}."
    if setup.hours_interval is None:
        return text
    low, high = map(unit.show, setup.hours_interval)
    cost = f", which cost {figure(setup.cost)}" if setup.cost else ""
    return (
        f"{text} That is {unit.show(setup.hours)} {unit.name} ({INTERVAL} {low} to {high}), or "
        f"{unit.show(setup.device_hours)} device-{unit.name}{cost}."
    )


def _about_deadline(decision: Decision, deadline: float, unit: TimeUnit) -> str:
    setup, hours = decision.setup, deadline / 3600
    if setup is None:
        fastest = min(decision.frontier, key=lambda own: own.hours or 0)
        is_most = fastest is decision.frontier[-1]
        cure = "time more devices" if is_most else "time devices that are quicker"
        which = f"{_name(decision, fastest)}on {counted(fastest.devices, 'device')}"
        return (
            f"The fastest, {which}, takes {unit.show(fastest.hours)} {unit.name}; allow that long, "
            f"{cure}, or settle for a higher loss."
        )
    text = "It is the cheapest set-up that meets the deadline"
    if setup.hours_interval and setup.hours_interval[1] <= hours:
        return f"{text}."
    safe = [x for x in decision.frontier if x.hours_interval and x.hours_interval[1] <= hours]
    safest = min(safe, key=lambda own: own.device_hours or 0, default=None)
    margin = f"; {counted(safest.devices, 'device')} would leave room" if safest else ""
    return f"{text}, but its interval runs past it{margin}."


def _about_devices(decision: Decision) -> str:
    paying, frontier = decision.paying, decision.frontier
    if decision.setup and not frontier and decision.answer_for(decision.setup).setups[1:]:
        return "With no timings, it has as many devices as waste no data; they may not save time."
    if paying is None or len(frontier) < 2:
        return ""
    if paying is frontier[-1]:
        return f"More devices pay up to {paying.devices}, the most that were timed."
    following = frontier[frontier.index(paying) + 1]
    ratio = (following.hours or 0) / (paying.hours or 1)
    change = f"save {1 - ratio:.0%} of the time" if ratio < 0.995 else "save no time"
    other = f", with {following.label}," if following.label != paying.label else ""
    return (
        f"More devices stop paying at {paying.devices}: {following.devices}{other} would {change}, "
        f"for {ratio * following.devices / paying.devices:.2g} times the cost."
    )


def verdict(decision: Decision) -> str:
    """Which optimizer wins, or that the evidence cannot tell."""
    overall = decision.overall
    if overall is None:
        return "These optimizers share no batch size to compare." if decision.answers[1:] else ""
    where = f"on {counted(overall.devices, 'device')}" if overall.devices else "over the sizes"
    what = "has a loss that is {} lower" if overall.measure == "loss" else "takes {} less "
    what += {"examples": "data", "time": "time", "loss": ""}[overall.measure]
    lead = f"{what.format(_shown(overall.saving.value, overall))} than {overall.runner_up}"
    interval = "the noise is unknown, so add a seed"
    if overall.saving.interval:
        low, high = (_shown(end, overall) for end in overall.saving.interval)
        interval = f"{LEVEL:.0%} interval {low} to {high}"
    if overall.winner:
        return f"{overall.winner} wins: {where}, it {lead} ({interval})."
    winners = {own.winner for own in decision.by_size} - {None}
    doubt = "Which optimizer wins depends on the batch size"
    if len(winners) < 2:
        doubt = "The evidence cannot tell which optimizer wins"
    return f"{doubt}: {where}, {overall.leader} {lead} ({interval})."


def _shown(saving: float | None, compared: Comparison) -> str:
    return f"{saving:z.2g}" if compared.measure == "loss" else f"{max(saving or 0, -9.99):z.0%}"


def why_no_setup(decisions: Sequence[Decision], answers: Sequence[Answer]) -> str:
    """For a plan that lacks a set-up, the reason and the cure."""
    for decision in (own for own in decisions if own.setup is None):
        if decision.frontier:
            return " ".join([headline(decision), *grounds(decision, time_unit(decisions))])
        warnings = (x for own in decision.answers for x in own.warnings if "divides" in x.kind)
        return sentence(next(warnings, Caveat("no devices")))
    refusals = (answer.refusal for answer in answers if answer.refusal)
    return sentence(next(refusals, Caveat("not ended")))


def limit_of(answer: Answer) -> str:
    """What holds on any hardware."""
    limit, name = answer.recommended, "largest efficient size"
    if limit.value is None:
        limit, name = answer.b_star, "cheapest size"
    low, high = limit.interval or (None, None)
    span = f" ({INTERVAL} {low:.0f} {f'to {high:.0f}' if high else 'or more'})" if low else ""
    least = "at least " * (limit.edge == "upper")
    return f"On any hardware, the {name} is {least}{limit.value:.0f}{span}."


def about_ramp(answer: Answer, unit: TimeUnit) -> str:
    """What its planned ramp takes and saves, or why it has none. Empty if none was asked for."""
    planned = answer.basis_of(PlannedRamp)
    if not (planned and planned.ramp):
        return " ".join(warnings_about(answer, "ramp"))
    rate = f"the rate that suits a batch of {planned.limit:.0f}"
    if planned.learning_rate:
        rate = f"learning rate {planned.learning_rate:.10g}"
    length, examples = planned.ramp.tokens_per_example, planned.examples or 0
    data = f"{amount(examples * length)} tokens" if length else f"{examples:,} examples"
    text = (
        f"A ramp for {counted(planned.devices or 1, 'device')}, with {rate} times its factors, "
        f"takes {planned.steps:,} steps on {data}. Its schedule must follow the data, and not the "
        f"steps. Going by small language models, it should end at the loss of a constant "
        f"{planned.constant_size} on that data, in {planned.steps_saved:.0%} fewer steps."
    )
    if planned.hours is None or planned.hours_saved is None:
        return f"{text} It saves time only if a larger batch is faster; --step-times would tell."
    change = f"{abs(planned.hours_saved):.0%} {'less' if planned.hours_saved >= 0 else 'more'}"
    text += f" It takes {unit.show(planned.hours)} {unit.name}, {change} than that size"
    if (planned.hours_accumulating or 0) > _MORE_DATA * planned.hours:
        text += (
            f", if its micro-batch grows. The exports keep one of {planned.microbatch_size}, and "
            f"take up to {unit.show(planned.hours_accumulating)}"
        )
    if planned.is_quicker:
        return f"{text}."
    return (
        f"{text}. To reach one loss, the constant set-up is as quick on these devices, so use that."
    )


def of_setups(answers: Sequence[Answer], unit: TimeUnit) -> ReportTable:
    def scaled(hours: float | None) -> float | None:
        return hours and hours * unit.per_hour

    rows: list[Row] = []
    for answer in answers:
        length = answer.sweep.tokens_per_example
        for setup in answer.setups:
            low, high = setup.hours_interval or (None, None)
            data: Row = {"examples": setup.examples}
            if length and setup.examples:
                data = {"tokens": amount(length * setup.examples)}
            row: Row = {
                "optimizer": answer.label,
                "devices": setup.devices,
                "batch size": setup.batch_size,
                "micro-batch": setup.microbatch_size,
                "accumulation": setup.accumulation,
                "rate": setup.learning_rate,
                "steps": setup.steps,
                **data,
                unit.name: scaled(setup.hours),
                f"{CONFIDENCE:.0%} from": scaled(low),
                "to": scaled(high),
                f"device-{unit.name}": scaled(setup.device_hours),
                "cost": setup.cost,
            }
            rows.append({name: value for name, value in row.items() if value is not None})
    caption = "The fastest way to the same loss, on each number of devices."
    return ReportTable.of("setups", caption, rows)


def of_verdicts(decisions: Sequence[Decision]) -> ReportTable:
    comparisons = (itertools.chain(own.by_devices, own.by_size) for own in decisions)
    rows = [row for own in comparisons for row in _verdict_rows(own)]
    caption = "What the leading optimizer saves, beside the runner-up, on its way to the same loss."
    return ReportTable.of("verdict", caption, rows)


def _verdict_rows(comparisons: Iterator[Comparison]) -> Iterator[Row]:
    for own in comparisons:
        saving: Estimate = own.saving
        low, high = (
            (_shown(end, own) for end in saving.interval) if saving.interval else (None,) * 2
        )
        yield {
            "at": counted(own.devices, "device") if own.devices else f"b = {own.batch_size}",
            "leader": own.leader,
            "saves": _shown(saving.value, own),
            f"{LEVEL:.0%} from": low,
            "to": high,
            "of the": "data" if own.measure == "examples" else own.measure,
            "verdict": "wins" if own.winner else "cannot tell",
        }
