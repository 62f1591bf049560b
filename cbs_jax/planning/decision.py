"""From the answers to one set-up for each model and loss, and the verdict on its optimizers."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from cbs_jax.analysis.ramps import FoundRamp
from cbs_jax.core.answer import Answer, Caveat, NoAnswer
from cbs_jax.core.hardware import Hardware, Setup
from cbs_jax.planning import verdict
from cbs_jax.planning.needs import Needs, contests_among
from cbs_jax.planning.ramps import PlannedRamp, plan_ramp
from cbs_jax.planning.setups import Planned, Planner
from cbs_jax.planning.verdict import Comparison

# Costs that are within this factor of each other tie, and the quicker set-up is taken.
_TIE = 1.01


@dataclasses.dataclass(frozen=True, kw_only=True)
class Decision:
    """What to run, among optimizers that train one model to one loss.

    Attributes:
        answers: Theirs, each with its set-ups.
        setup: The cheapest that meets the deadline, or without one, `paying`. None if none does.
        paying: The set-up beyond which more devices stop paying: it has the least hours × cost.
        frontier: The fastest set-up on each number of devices that was timed, by any optimizer.
        by_size, by_devices: The verdict at each batch size, and on each number of devices.
        overall: The verdict on the devices of `setup`, or else over the sizes that waste little.
    """

    answers: tuple[Answer, ...] = dataclasses.field(repr=False)
    setup: Setup | None
    paying: Setup | None = dataclasses.field(repr=False)
    frontier: tuple[Setup, ...] = dataclasses.field(repr=False)
    by_size: tuple[Comparison, ...] = ()
    by_devices: tuple[Comparison, ...] = ()
    overall: Comparison | None = None

    @property
    def winner(self) -> str | None:
        """The label of the optimizer that is shown to be better, if one is."""
        return self.overall.winner if self.overall else None

    def answer_for(self, setup: Setup) -> Answer:
        return next(answer for answer in self.answers if answer.label == setup.label)


def decide(answers: Sequence[Answer], hardware: Hardware) -> list[Decision]:
    """One decision for each set of rivals among the answers that have a size."""
    usable = [x for x in answers if x.is_headline and x.curves and not x.refusal]
    return [_decision(rivals, hardware) for rivals in contests_among(usable)]


def _decision(rivals: Sequence[Answer], hardware: Hardware) -> Decision:
    needs = [Needs(answer, rivals) for answer in rivals]
    answers, by_count = [], dict[int, list[Planned]]()
    planners = [Planner(own, hardware, seed=place) for place, own in enumerate(needs)]
    for own, planner in zip(needs, planners, strict=True):
        planned = list(filter(None, map(planner.plan, planner.counts)))
        for each in planned:
            by_count.setdefault(each.setup.devices, []).append(each)
        warnings = *own.answer.warnings, *_about_needs(own), *planner.warnings
        warnings += () if planner.counts else (Caveat("no devices", about="setups"),)
        if any("splits" in warning.values for warning in planner.warnings):
            warnings += (Caveat("how to time", about="setups"),)
        setups = tuple(each.setup for each in planned)
        answers.append(dataclasses.replace(own.answer, setups=setups, warnings=warnings))

    by_size, overall = verdict.by_size(needs) if needs[1:] else ([], None)
    # Unless losses have a price in data, each optimizer's set-ups end at a loss of their own.
    if overall and overall.measure == "loss":
        by_count = {
            devices: [x for x in own if x.setup.label == overall.leader]
            for devices, own in by_count.items()
        }
    has_noise, by_devices, frontier = all(own.has_noise for own in needs), [], []
    for devices, planned in sorted(by_count.items()):
        times = {each.setup.label: each.times for each in planned if each.times is not None}
        if times:
            frontier.append(min((x.setup for x in planned), key=lambda x: x.hours or float("inf")))
        if len(times) > 1:
            compared = verdict.compare(times, "time", has_noise)
            by_devices.append(dataclasses.replace(compared, devices=devices))
    if hardware.deadline and not frontier:
        wanted = _first_wanted(answers)
        kind = "deadline needs timings" if wanted.values.get("splits") else "deadline needs hours"
        raise NoAnswer(kind, wanted=wanted)

    paying = min(frontier, key=lambda x: x.devices * (x.hours or 0) ** 2, default=None)
    setup = _in_time(frontier, hardware.deadline) if hardware.deadline else paying
    if not frontier:
        setup = _without_timings(answers, overall)
    chosen = setup or paying
    if rivals[0].question.ramp:
        devices = chosen.devices if chosen else 1
        answers = [_with_ramp(*x, devices) for x in zip(answers, needs, planners, strict=True)]
    on_its_devices = (x for x in by_devices if chosen and x.devices == chosen.devices)
    return Decision(
        answers=tuple(answers),
        setup=setup,
        paying=paying,
        frontier=tuple(frontier),
        by_size=tuple(by_size),
        by_devices=tuple(by_devices),
        overall=next(on_its_devices, overall),
    )


def _with_ramp(answer: Answer, needs: Needs, planner: Planner, devices: int) -> Answer:
    """The planned ramp takes the place of any that a study measured."""
    setup = next((x for x in answer.setups if x.devices == devices), None)
    warnings = answer.warnings
    try:
        planned = plan_ramp(needs, planner, devices, setup)
    except NoAnswer as reason:
        planned, warnings = PlannedRamp(), (*warnings, reason.caveat._replace(about="ramp"))
    others = (part for part in answer.basis if not isinstance(part, FoundRamp))
    return dataclasses.replace(answer, basis=(*others, planned), warnings=warnings)


def _about_needs(needs: Needs) -> Iterator[Caveat]:
    assert needs.answer.curves
    if not needs.is_known:
        yield Caveat("steps unknown", about="setups")
    if not needs.answer.curves.is_priced:
        yield Caveat("only the best size", about="setups")


def _first_wanted(answers: Sequence[Answer]) -> Caveat:
    """The warning that says why there are no hours."""
    reasons = "steps unknown", "no timings", "nothing divides", "no multiple divides"
    warnings = (x for answer in answers for x in answer.warnings if x.kind in reasons)
    return next(warnings, Caveat("no devices"))


def _in_time(frontier: Sequence[Setup], deadline: float) -> Setup | None:
    """The cheapest set-up that meets the deadline."""
    costs = {x.devices: x.device_hours or 0 for x in frontier if 3600 * (x.hours or 0) <= deadline}
    allowed = _TIE * min(costs.values(), default=0)
    cheapest = (x for x in frontier if x.devices in costs and costs[x.devices] <= allowed)
    return min(cheapest, key=lambda setup: setup.hours or 0, default=None)


def _without_timings(answers: Sequence[Answer], overall: Comparison | None) -> Setup | None:
    """The leader's set-up on the most devices whose batch is efficient, or else on the fewest."""
    planned = [answer for answer in answers if answer.setups]
    leader = max(planned, key=lambda x: bool(overall and x.label == overall.leader), default=None)
    if leader is None:
        return None
    efficient = [x for x in leader.setups if x.batch_size <= (leader.recommended.value or math.inf)]
    return efficient[-1] if efficient else leader.setups[0]
