"""From the steps that runs took to a target, to the batch size."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from cbs_jax.analysis import reading
from cbs_jax.analysis.crossings import looser_sweeps
from cbs_jax.analysis.forms import (
    FEWEST_SIZES,
    FORMS,
    WORST_RESIDUAL,
    FormFit,
    critical_size,
    rank_forms,
)
from cbs_jax.analysis.noise import mean_steps
from cbs_jax.analysis.points import cheapest_point, points_of, summarise
from cbs_jax.analysis.posterior import draw_curves
from cbs_jax.analysis.reading import round_size
from cbs_jax.core.answer import Answer, Caveat, Point, Question
from cbs_jax.core.curves import UNKNOWN, Calibration, CostCurves, Estimate
from cbs_jax.core.objective import Target
from cbs_jax.core.run import Run, Status
from cbs_jax.core.sweep import Sweep

# A size's own runs plainly contradict an answer if they put its N this far beyond the overhead.
PLAINLY = 1.05
_MOST_SIZES = 64
_MANY_SEEDS = 8
# Sizes down to this many times below the smallest that was run may be cheaper still.
_REACH_BELOW = 4
# The interval leaves out less than a tenth of the curves, so that it also holds on the curves and
# noise that the priors find unusual.
_UPPER_TAIL = 0.025
# The least of many wavering values lies too low. For its upper end, the interval raises the least
# N by this share, and by this part of its own standard deviation.
_LEAST_RAISED, _LEAST_RAISED_BY_SPREAD = 0.02, 0.6
_FLAT_RATIO = 4
_VAGUE_RATIO = 4


class TargetFit(NamedTuple):
    """The answers for one looser target."""

    target: float
    b_star: Estimate
    recommended: Estimate


@dataclasses.dataclass(frozen=True, kw_only=True)
class StepsFit:
    """The basis of an answer from steps to a target.

    Attributes:
        group: The labels that its runs share.
        learning_rate: The rate of all its runs, unless it `is_envelope` of each size's best.
        batch_range: The sizes between which `recommended` and `b_star` were sought.
        forms: Those that there were enough sizes to fit.
        chosen: The best form, or None if none passes close to the points.
        source: The answer so far. Its looser targets are slow, and so wait until they are wanted.
    """

    group: dict[str, str]
    learning_rate: float | None
    is_envelope: bool
    batch_range: tuple[int, int] | None
    forms: tuple[FormFit, ...]
    chosen: FormFit | None
    source: Answer | None = dataclasses.field(repr=False, compare=False)

    @functools.cached_property
    def looser_targets(self) -> tuple[TargetFit, ...]:
        """From the fit's own target to the loosest that the runs' curves can answer."""
        own = self.source
        if own is None or not isinstance(own.sweep.objective, Target):
            return ()
        target = own.sweep.objective
        sweeps = looser_sweeps(own.sweep, target)
        answers = {level: read_sizes(sweep, own.question) for level, sweep in sweeps.items()}
        answers = {target.value or 0.0: own} | answers if answers else {}
        return tuple(TargetFit(level, x.b_star, x.recommended) for level, x in answers.items())

    def withdrawn(self) -> "StepsFit":
        """Without the sizes that it would suggest, for runs that prove to be no measurements."""
        return dataclasses.replace(self, batch_range=None, source=None)


def fit_steps(sweep: Sweep, question: Question, *, is_envelope: bool) -> Answer:
    """The whole answer for a sweep, with each size at its best rate."""
    answer = read_sizes(sweep, question)
    points = answer.points
    ranked = rank_forms(summarise(sweep.best_runs))
    by_name = {form.summary.name: form.summary for form in ranked}
    basis = StepsFit(
        group=dict(sweep.labels),
        learning_rate=None if is_envelope else points[0].learning_rate,
        is_envelope=is_envelope,
        batch_range=_bracketed_range(points, question.overhead),
        forms=tuple(by_name[form.name] for form in FORMS if form.name in by_name),
        chosen=ranked[0].summary if ranked and ranked[0].fits else None,
        source=answer,
    )
    b_crit = critical_size(ranked)
    answer = dataclasses.replace(
        answer, b_crit=b_crit, b_overhead=reading.overhead_rule(b_crit, question), basis=(basis,)
    )
    spikes = _spikes(points, question.overhead)
    if answer.curves:
        diverged = [point.batch_size for point in points if point.diverged and not point.steps]
        untold = [point.batch_size for point in points if not point.steps]
        setting = functools.partial(
            reading.setting_at, runs=_suited(sweep), hyper_scaling=sweep.hyper_scaling
        )
        reached = [size for size in sweep.best_runs if size not in untold]
        answer = reading.with_setting(answer, setting, reached, [*spikes, *diverged])
    answer = dataclasses.replace(answer, warnings=(*answer.warnings, *caveats_of(answer, spikes)))
    return answer if answer.curves else dataclasses.replace(answer, refusal=refusal_of(answer))


def read_sizes(sweep: Sweep, question: Question) -> Answer:
    """The part of the answer that rests on no one form. Without curves, the runs cannot tell."""
    points, overhead = points_of(sweep), question.overhead
    ends = _bracketed_range(points, overhead)
    if ends is None or ends[0] == ends[1]:
        return Answer(label=sweep.label, sweep=sweep, question=question, points=points)
    curves = _calibrated(plausible_curves(sweep, max(ends[0] // _REACH_BELOW, 1), ends[1]), ends)

    reached = [point for point in points if point.steps]
    sizes = np.array([point.batch_size for point in reached], float)
    measured = CostCurves(
        sizes=sizes, draws=curves.at(sizes), centre=np.log([x.examples or 0 for x in reached])
    )
    uncalibrated = dataclasses.replace(curves, calibration=Calibration())
    answer = reading.read_answer(
        curves,
        sweep,
        question,
        points=points,
        fastest=_fastest(reached, measured),
        **reading.among_sizes_run(measured, overhead, uncalibrated.estimate),
    )
    return _overruled(answer, measured)


def plausible_curves(sweep: Sweep, smallest: int, largest: int) -> CostCurves:
    """The curves that a sweep leaves plausible. Some of its runs must have reached the target."""
    by_size = sweep.best_runs
    if len(by_size) > _MOST_SIZES:
        by_size = _merged(by_size)
    runs = [run for own in by_size.values() for run in own]
    means = mean_steps(summarise(by_size).points, runs, sweep.rate_varies)
    return draw_curves(means, smallest, largest)


def _merged(by_size: dict[int, list[Run]]) -> dict[int, list[Run]]:
    """Moves each of very many sizes to a nearby one, with the same N."""
    merged = {}
    for part in np.array_split(list(by_size), _MOST_SIZES):
        size = int(part[len(part) // 2])
        merged[size] = [
            dataclasses.replace(run, batch_size=size, steps=run.steps * old / size, curve={})
            for old in part.tolist()
            for run in by_size[old]
        ]
    return merged


def _calibrated(curves: CostCurves, ends: tuple[int, int]) -> CostCurves:
    spread = curves.draws[:, curves.sizes >= ends[0]].min(axis=1).std()
    calibration = Calibration(
        upper_tail=_UPPER_TAIL,
        slack=_LEAST_RAISED + _LEAST_RAISED_BY_SPREAD * spread,
        # Where N rises from the smallest size that the curves reach, its least may lie far lower.
        open_below=2 * curves.sizes[0],
        open_from=ends[1],
    )
    return dataclasses.replace(curves, smallest=ends[0], calibration=calibration)


def _bracketed_range(points: Sequence[Point], overhead: float) -> tuple[int, int] | None:
    """The sizes that reached the target, and a neighbour that is known to cost too much.

    Such a neighbour brackets the answer, so following the curve towards it is no extrapolation.
    """
    cheapest = cheapest_point(points)
    if cheapest is None:
        return None
    allowed = (1 + overhead) * cheapest.examples_at_least
    reached = [point.batch_size for point in points if point.steps]
    expensive = [x.batch_size for x in points if x.at_least and x.examples_at_least >= allowed]
    return (
        max((size for size in expensive if size < reached[0]), default=reached[0]),
        min((size for size in expensive if size > reached[-1]), default=reached[-1]),
    )


def _overruled(answer: Answer, measured: CostCurves) -> Answer:
    """Where the measured points plainly contradict the curves, the points have the last word."""
    curves, overhead, limit = answer.curves, answer.question.overhead, answer.recommended
    assert curves
    assert limit.value
    floor = _floor(answer.points, overhead)
    ceiling = _ceiling(answer.points, PLAINLY * (1 + overhead) * _least_beyond_luck(answer))
    return dataclasses.replace(
        answer,
        recommended=curves.moved(limit, min(max(limit.value, floor), ceiling)),
        b_star=curves.moved(answer.b_star, _cheapest_run(measured, answer.b_star.value or 0)),
        curves=measured if floor > limit.value else curves,
    )


def _cheapest_run(measured: CostCurves, between: float) -> float:
    """b⋆ is a size that was run, unless runs close by on both sides show that it lies `between`."""
    assert measured.centre is not None
    sizes, best = measured.sizes, int(np.median(measured.draws, axis=0).argmin())
    if best != measured.centre.argmin() or best in (0, len(sizes) - 1):
        return float(sizes[best])
    below, size, above = sizes[best - 1 : best + 2].tolist()
    is_near = math.sqrt(below * size) <= between <= math.sqrt(size * above)
    return between if is_near and above <= 4 * below else float(size)


def _floor(points: Sequence[Point], overhead: float) -> int:
    """The size up to which, from the cheapest on, every measured N is plainly efficient."""
    reached = [point for point in points if point.steps]
    costs = [point.examples_at_least for point in reached]
    allowed = min(costs) * (1 + overhead) / PLAINLY
    above = reached[costs.index(min(costs)) + 1 :]
    efficient = itertools.takewhile(lambda point: point.examples_at_least <= allowed, above)
    return max((point.batch_size for point in efficient), default=0)


def _ceiling(points: Sequence[Point], allowed: float) -> float:
    """Just below the size from which on every measured N is over what is `allowed`."""
    expensive = [point.batch_size for point in points if point.examples_at_least > allowed]
    efficient = max(x.batch_size for x in points if x.steps and x.batch_size not in expensive)
    return min((size - 1 for size in expensive if size > efficient), default=math.inf)


def _least_beyond_luck(answer: Answer) -> float:
    """The least N. Where many seeds show the noise, each is first raised by two standard errors."""
    logs = {
        size: [math.log(run.steps) for run in runs if run.reached and run.steps]
        for size, runs in answer.sweep.best_runs.items()
    }
    spreads = [np.std(own, ddof=1) for own in logs.values() if len(own) >= _MANY_SEEDS]
    spread = float(np.median(spreads)) if spreads else 0
    return min(
        point.examples * math.exp(2 * spread / math.sqrt(len(logs[point.batch_size]) or 1))
        for point in answer.points
        if point.examples
    )


def _spikes(points: Sequence[Point], overhead: float) -> list[int]:
    """The sizes that are plainly too expensive beside some size on either side."""
    costs = [point.examples or math.inf for point in points]
    before = [math.inf, *itertools.accumulate(costs, min)]
    after = [math.inf, *itertools.accumulate(costs[::-1], min)][::-1]
    return [
        point.batch_size
        for place, point in enumerate(points)
        if point.examples_at_least > PLAINLY * (1 + overhead) * max(before[place], after[place + 1])
    ]


def _fastest(reached: Sequence[Point], measured: CostCurves) -> Estimate:
    """The size with the least time. Its interval allows for errors in K, but not in the pace."""
    assert measured.centre is not None
    timed = [place for place, point in enumerate(reached) if point.seconds]
    if len(timed) < 2:
        return UNKNOWN
    times = np.log([reached[place].seconds or 0 for place in timed])
    errors = (measured.draws - measured.centre)[:, timed]
    curves = CostCurves(
        sizes=measured.sizes[timed], draws=times + errors, centre=times, is_priced=False
    )
    return reading.among_sizes_run(curves, 0, measured.estimate)["b_star_measured"]


def _suited(sweep: Sweep) -> list[Run]:
    """The runs whose rates suit their sizes: they reached the target first, or had no rival."""
    return [
        run
        for size, runs in sweep.best_runs.items()
        for run in runs
        if run.reached or len(sweep.rates_tried(size)) < 2
    ]


def caveats_of(answer: Answer, spikes: Sequence[int]) -> Iterator[Caveat]:
    """`spikes` are the sizes that cost far more than their neighbours."""
    yield from _about_runs(answer)
    yield from _about_range(answer)
    yield from _about_estimates(answer)
    if answer.is_envelope:
        yield from _about_rates(answer)
    if spikes:
        yield Caveat("spikes", {"sizes": spikes}, next_sizes=spikes)
    size = answer.use and answer.use["batch_size"]
    if size and _is_tuned(answer) and size not in _reached(answer):
        yield Caveat("rate between sizes", {"size": size})


def refusal_of(answer: Answer) -> Caveat:
    """Why an answer has no curves."""
    statuses = {run.status for runs in answer.sweep.best_runs.values() for run in runs}
    if Status.RUNNING in statuses:
        return Caveat("not ended")
    reached = _reached(answer)
    if reached:
        following = answer.next_batch_sizes
        kind = "one size reached" if following else "one size reached, none to add"
        return Caveat(kind, {"size": reached[0], "sizes": following})
    if statuses == {Status.STOPPED}:
        return Caveat("all stopped")
    return Caveat("all diverged" if statuses == {Status.DIVERGED} else "all fell short")


def _reached(answer: Answer) -> list[int]:
    return [point.batch_size for point in answer.points if point.steps]


def _is_tuned(answer: Answer) -> bool:
    sweep = answer.sweep
    return any(len(sweep.rates_tried(size)) > 1 for size in sweep.by_size)


def _beyond(answer: Answer, size: int, factor: float) -> list[float]:
    """Two more sizes in one direction, or the size halfway to one that failed there."""
    tried = [point.batch_size for point in answer.points]
    further = [other for other in tried if (other - size) * (factor - 1) > 0]
    if not further:
        return [size * factor, size * factor**2]
    nearest = min(further, key=lambda other: abs(other - size))
    halfway = round_size(round(1.1 * math.sqrt(size * nearest)))
    if not min(size, nearest) < halfway < max(size, nearest):
        halfway = round(math.sqrt(size * nearest))
    return [] if halfway in tried else [halfway]


def _about_runs(answer: Answer) -> Iterator[Caveat]:
    points = answer.points
    short = [x for x in points if x.reached + x.diverged < x.runs]
    bounds = "stopped or fell short" if answer.sweep.is_sparse else "fell short"
    sizes_by_kind = {
        bounds: [x.batch_size for x in short if x.examples_at_least],
        "no steps": [x.batch_size for x in short if not (x.examples_at_least or x.diverged)],
        "diverged and left out": [x.batch_size for x in points if x.diverged],
    }
    for kind, sizes in sizes_by_kind.items():
        if sizes:
            yield Caveat(kind, {"sizes": sizes})
    best = (run for runs in answer.sweep.best_runs.values() for run in runs)
    if any(run.reached and run.steps == 0 for run in best):
        yield Caveat("met before training")
    elif points[0].steps == 1:
        yield Caveat("met in one step")


def _about_range(answer: Answer) -> Iterator[Caveat]:
    reached = _reached(answer)
    if not reached:
        yield Caveat("none reached")
        return
    smaller, larger = _beyond(answer, reached[0], 0.5), _beyond(answer, reached[-1], 2)
    if len(reached) <= FEWEST_SIZES and not answer.sweep.is_sparse:
        yield Caveat("few sizes", {"count": len(reached)}, next_sizes=[*smaller, *larger])
    if answer.recommended.edge == "upper":
        yield Caveat("efficient at the largest", {"size": reached[-1]}, next_sizes=larger)
    elif answer.b_star.edge == "lower" and reached[0] > 1:
        yield Caveat("cheapest at the smallest", {"size": answer.b_star.value}, next_sizes=smaller)


def _about_estimates(answer: Answer) -> Iterator[Caveat]:
    low, high = answer.b_star_measured.interval or (1, 1)
    if high and high >= _FLAT_RATIO * low:
        yield Caveat("flat", {"low": low, "high": high}, about="b_star")
    if answer.recommended.value and answer.recommended.edge != "upper":
        yield from _about_recommended(answer, answer.recommended.value)
    residual = next((form.residual for form in answer.forms if form.name == "mccandlish"), 0)
    if residual > WORST_RESIDUAL:
        yield Caveat("poor form", {"residual": residual}, about="b_crit")
    elif answer.b_crit.interval and answer.b_crit.interval[1] is None:
        larger = _beyond(answer, _reached(answer)[-1], 2)
        yield Caveat("no knee", about="b_crit", next_sizes=larger)


def _about_recommended(answer: Answer, size: float) -> Iterator[Caveat]:
    # Halves of octaves, so that the sizes are round and can be new.
    octave = 2 ** math.floor(math.log2(size))
    nearby = [octave, 1.5 * octave, 2 * octave]
    low, high = answer.recommended.interval or (0, None)
    largest = _reached(answer)[-1]
    if high is None:
        yield Caveat("no upper bound", next_sizes=_beyond(answer, largest, 2))
    elif high > _VAGUE_RATIO * low:
        yield Caveat("vague", {"factor": _VAGUE_RATIO}, next_sizes=nearby)
    elif size > largest:
        yield Caveat("above all that reached", next_sizes=nearby)


def _about_rates(answer: Answer) -> Iterator[Caveat]:
    if not _is_tuned(answer):
        yield Caveat("one rate at each size")
        return
    rates = {x.batch_size: answer.sweep.rates_tried(x.batch_size) for x in answer.points}
    tuned = [x for x in answer.points if x.steps and len(rates[x.batch_size]) > 1]
    for end, side in (0, "lowest"), (-1, "highest"):
        sizes = [x.batch_size for x in tuned if x.learning_rate == rates[x.batch_size][end]]
        if sizes:
            yield Caveat("best rate at an end", {"sizes": sizes, "side": side})
