"""Sets a ramp against the constant batch size that gives the same loss on the same data."""

import dataclasses
import functools
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from cbs_jax.analysis import loss_noise
from cbs_jax.analysis.fit import fit, fit_sweep
from cbs_jax.core.answer import Answer, Caveat, Question
from cbs_jax.core.curves import CONFIDENCE, UNKNOWN, Estimate, last_within
from cbs_jax.core.evidence import Evidence
from cbs_jax.core.objective import Objective, objective_of
from cbs_jax.core.ramp import Ramp
from cbs_jax.core.run import Floats, Run, Status, digest, grouped
from cbs_jax.core.scaling import scaled_rate
from cbs_jax.core.sweep import Sweep

_POINTS, _NEAREST = 512, 4
_TAIL = (1 - CONFIDENCE) / 2


class Constant(NamedTuple):
    """A constant batch size with its mean results. It need not be one that was run."""

    batch_size: float
    steps: float
    loss: float
    examples: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class RampComparison:
    """What a ramp was measured to give. The results are None unless every seed ended well.

    Attributes:
        label: The optimizer in words. It is the user's text, so escape it for markup.
        learning_rate: The rate that its factors multiply, if it is not the label's.
        steps, loss, examples: Means over the `seeds`.
        constant: The largest constant size that does as well, read between the sizes that were
            run. If none does, it is the best of them.
        steps_saved: The share of that size's steps. Its edge is "upper" if that is the largest
            size, so that the true saving may be less, and else "lower" if no size does as well.
        needs_larger: Whether a size above those that were run may do as well. The saving then has
            no lower end, and so no interval.
        constants: The sizes that were run, and ended well.
    """

    label: str
    ramp: Ramp | None = None
    learning_rate: float | None = None
    seeds: int = 0
    steps: float | None = None
    loss: float | None = None
    examples: float | None = None
    constant: Constant | None = None
    steps_saved: Estimate = UNKNOWN
    needs_larger: bool = dataclasses.field(default=False, repr=False)
    constants: tuple[Constant, ...] = dataclasses.field(default=(), repr=False)

    @property
    def wins(self) -> bool:
        """Whether the seeds show that it saves steps."""
        return bool(self.steps_saved.interval and self.steps_saved.interval[0] > 0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class FoundRamp(RampComparison):
    """The basis of an answer from `find_ramp`: its ramp, as measured on fresh seeds.

    Attributes:
        examples_used: By all the runs of its optimizer; `examples_to_measure` were on fresh seeds.
    """

    hyperparameters: dict[str, Any] = dataclasses.field(default_factory=dict)
    examples_used: int | None = None
    examples_to_measure: int | None = None


def find(evidence: Evidence, question: Question) -> list[Answer]:
    """For each series of `find_ramp`, the best constant size with the ramp beside it."""
    if not evidence.has_target(question.target):
        return fit(evidence, question)
    ended = [run for run in evidence.runs if run.status != Status.RUNNING]
    series = dataclasses.replace(evidence, runs=ended).series()
    answers = {label: fit_sweep(x, question) for label, x in series.items() if x.by_size}
    return [_with_ramp(answer, label, evidence) for label, answer in answers.items()]


def comparisons_of(evidence: Evidence) -> Iterator[RampComparison]:
    """One comparison for each optimizer and ramp, from the runs that have ended.

    On its fresh seeds, the ramp of `find_ramp` is compared as it was there. Format 2 also has runs
    by which a ramp was chosen. The winner was lucky on those, so they do not count.
    """
    fresh_seeds = set(evidence.settings.get("fresh_seeds", ()))
    tried = set(evidence.settings.get("tried_ramps", ()))
    others = [
        run
        for run in evidence.runs
        if run.status != Status.RUNNING
        and not (run.ramp and digest([run.series, run.ramp, run.seed]) in tried)
    ]
    fresh = [run for run in others if run.seed in fresh_seeds]
    given = [run for run in others if not (run.ramp and run.seed in fresh_seeds)]
    for runs in fresh, given:
        yield from _comparisons(dataclasses.replace(evidence, runs=runs))


def _comparisons(evidence: Evidence) -> Iterator[RampComparison]:
    ramps = grouped((run for run in evidence.runs if run.ramp), lambda x: (x.series, x.ramp))
    series = evidence.series() if ramps else {}
    for (label, _), runs in ramps.items():
        objective, is_tuned = objective_of(runs[0], evidence.options), runs[0].rate_rule == "tuned"
        best = Sweep(objective, runs, rate_varies=is_tuned).at_best_rate(runs)
        by_size = series[label].best_runs if label in series else {}
        rates = {run.learning_rate for run in best}
        rate = rates.pop() if is_tuned and len(rates) == 1 else None
        yield dataclasses.replace(compare(best, by_size, objective), learning_rate=rate)


def _with_ramp(constant: Answer, label: str, evidence: Evidence) -> Answer:
    fresh_seeds = evidence.settings.get("fresh_seeds", ())
    own = [
        x for x in evidence.asked_runs if label == dataclasses.replace(x, shortened_by=None).series
    ]
    fresh = [run for run in own if run.seed in fresh_seeds]
    costs: dict[str, Any] = {
        "examples_used": evidence.examples_used(own),
        "examples_to_measure": evidence.examples_used(fresh),
    }
    chosen = next((run for run in reversed(fresh) if run.ramp), None)
    reason = _why_no_ramp(chosen, evidence, constant.question)
    if reason or chosen is None:
        return dataclasses.replace(
            constant,
            basis=(FoundRamp(label=label, **costs), *constant.basis),
            warnings=(*filter(None, [reason]), *constant.warnings),
        )
    compared = [run for run in fresh if run.ramp in (None, chosen.ramp)]
    (comparison,) = _comparisons(dataclasses.replace(evidence, runs=compared))
    to_paste: dict[str, Any] = {
        "ramp": _to_paste(chosen, evidence),
        "learning_rate": chosen.learning_rate,
        "hyperparameters": chosen.own_hyperparameters,
    }
    found = FoundRamp(**vars(comparison) | to_paste | costs)
    warnings = *_caveats(found, constant, evidence), *(() if found.wins else constant.warnings)
    return dataclasses.replace(constant, basis=(found, *constant.basis), warnings=warnings)


def _why_no_ramp(chosen: Run | None, evidence: Evidence, question: Question) -> Caveat | None:
    if not evidence.finished:
        return Caveat("ramp unfinished")
    if not (chosen and chosen.ramp):
        return Caveat("no ramp tried")
    if any(stage.batch_size % (question.multiple_of or 1) for stage in chosen.ramp.stages):
        return Caveat("ramp does not divide", {"multiple": question.multiple_of})
    return None


def _to_paste(run: Run, evidence: Evidence) -> Ramp:
    """The run's ramp with its tokens, and with any rule for the rate among its factors."""
    assert run.ramp
    scaled = functools.partial(
        scaled_rate, scaling=evidence.options["lr_scaling"], reference_batch=run.batch_size
    )
    stages = {
        start: (size, float(f"{scaled(factor, batch_size=size):.6g}"))
        for start, size, factor in run.ramp.stages
    }
    length = evidence.settings["problem"].get("tokens_per_example")
    return Ramp(stages, tokens_per_example=length, learning_rate=run.learning_rate)


def _caveats(found: FoundRamp, constant: Answer, evidence: Evidence) -> Iterator[Caveat]:
    assert found.ramp
    options, saved = evidence.options, found.steps_saved
    limit = constant.recommended.value or constant.b_star_measured.value or math.inf
    multiple = options["multiple_of"] or 1
    largest = max((x for x in evidence.study["batch_sizes"] if x % multiple == 0), default=0)
    if found.wins and found.constant and found.constant.batch_size > limit:
        yield Caveat("ramp is costly", {"size": limit, "overhead": constant.question.overhead})
    if saved.interval and (saved.value or 0) > 0 and not found.wins:
        yield Caveat("ramp needs seeds")
    if found.needs_larger or 2 * limit > largest:
        yield Caveat("ramp has little room")
    if not constant.sweep.rate_varies and np.ptp([x.rate_factor for x in found.ramp.stages]):
        yield Caveat("ramp against one rate")
    if options["lr_scaling"] in ("linear", "sqrt"):
        yield Caveat("ramp includes the rule", {"rule": options["lr_scaling"]})
    if options["hyper_scaling"] != "none":
        yield Caveat("ramp scales settings", {"rule": options["hyper_scaling"]})


def compare(
    runs: Sequence[Run], by_size: Mapping[int, Sequence[Run]], objective: Objective
) -> RampComparison:
    """Compares the `runs` of one ramp with those of each constant size."""
    ramp = runs[0].ramp
    assert ramp

    def mean(cell: Sequence[Run]) -> float:
        return statistics.fmean(map(objective.score, cell))

    def constant(size: float, score: float) -> Constant:
        examples = float(objective.examples_at(score))
        return Constant(
            float(size), examples / float(size), objective.loss_at(float(score)), examples
        )

    # A mean over just the lucky seeds would flatter, so one bad seed spoils its cell.
    cells = {size: by_size[size] for size in sorted(by_size) if mean(by_size[size]) < math.inf}
    found = RampComparison(label=runs[0].series, ramp=ramp, seeds=len(runs))
    if mean(runs) == math.inf:
        constants = tuple(constant(size, mean(cell)) for size, cell in cells.items())
        return dataclasses.replace(found, constants=constants)
    rows = _possible_means([*cells.values()], runs, objective)
    theirs, scores = rows[:, :-1], rows[:, -1]
    steps = _steps(ramp, objective.examples_at(scores))
    if runs[0].fixed_examples:  # Such a run takes the whole steps that fit.
        steps = np.floor(steps + 1e-9)
    found = dataclasses.replace(
        found,
        steps=float(steps[0]),
        loss=objective.loss_at(float(scores[0])),
        examples=float(ramp.examples_at(steps[0])),
        constants=tuple(map(constant, cells, theirs[0])),
    )
    if len(cells) < 2:
        return found

    equal, their_scores = _equal_sizes(np.array(list(cells), float), theirs, scores)
    saved = 1 - steps / (objective.examples_at(their_scores) / equal)
    is_beyond = equal == max(cells)
    needs_larger = bool(is_beyond[0] or is_beyond.mean() >= _TAIL)
    # Where the largest size does as well, the true saving may be any amount less.
    low = np.quantile(np.where(is_beyond, saved.min(), saved), _TAIL)
    interval = float(min(low, saved[0])), float(max(np.quantile(saved, 1 - _TAIL), saved[0]))
    edge: Literal["lower", "upper"] | None = None
    if is_beyond[0] or scores[0] < their_scores[0]:
        edge = "upper" if is_beyond[0] else "lower"
    has_interval = len(rows) > 1 and not needs_larger
    return dataclasses.replace(
        found,
        constant=constant(equal[0], their_scores[0]),
        steps_saved=Estimate(float(saved[0]), interval if has_interval else None, edge),
        needs_larger=needs_larger,
    )


def _possible_means(
    constants: Sequence[Sequence[Run]], ramp: Sequence[Run], objective: Objective
) -> Floats:
    """The mean score of each size and then of the ramp, above rows that the seeds allow as well.

    The noise is that of the ramp and the sizes nearest in score, since poor ones are much noisier.
    """
    cells, score, rng = [*constants, ramp], objective.score, np.random.default_rng(0)
    *theirs, own = (statistics.fmean(map(score, cell)) for cell in cells)
    nearest = sorted(range(len(theirs)), key=lambda x: abs(theirs[x] - own))[: _NEAREST - 1]
    means = loss_noise.mean_scores(cells, score, [*nearest, len(constants)])
    if not means.degrees:
        return means.values[None]
    # By Student's t.
    scales = np.sqrt(means.degrees / rng.chisquare(means.degrees, loss_noise.DRAWS))
    draws = loss_noise.redrawn(means, means.noise * scales, rng)

    # A ramp may be noisier than they are. What its gaps to them show beyond that is added.
    near = [{run.seed: score(run) for run in constants[place]} for place in nearest]
    shared = [run for run in ramp if near and all(run.seed in cell for cell in near)]
    gaps = [score(run) - statistics.fmean(cell[run.seed] for cell in near) for run in shared]
    if len(gaps) > 1:
        excess = max(statistics.variance(gaps) - means.noise**2 * (1 + 1 / len(near)), 0)
        draws[:, -1] += (excess / len(ramp)) ** 0.5 * rng.standard_t(len(gaps) - 1, len(draws))
    return np.vstack([means.values, draws])


def _equal_sizes(sizes: Floats, rows: Floats, scores: Floats) -> tuple[Floats, Floats]:
    """For each row, the largest size within its cost or else the best size, and what that scores.

    The curve is convex, so straight lines in log b would flatter the ramp.
    """
    from scipy import interpolate  # Slow to import, and most fits have no ramps.

    grid = np.union1d(np.geomspace(sizes[0], sizes[-1], _POINTS)[1:-1], sizes)
    if len(sizes) > 2:
        curves = interpolate.Akima1DInterpolator(np.log(sizes), rows, axis=1)(np.log(grid))
    else:
        curves = interpolate.make_interp_spline(sizes, rows, k=1, axis=1)(grid)
    limits = np.maximum(scores, curves.min(1))
    last = last_within(curves, limits)
    return grid[last], np.where(last == len(grid) - 1, rows[:, -1], limits)


def _steps(ramp: Ramp, examples: Floats) -> Floats:
    """The steps in which a ramp sees so many examples, as fractions."""
    firsts = np.array([*ramp.by_step, max(ramp.by_step) + examples.max()], float)
    return np.asarray(np.interp(examples, ramp.examples_at(firsts), firsts))
