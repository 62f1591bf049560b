"""From cost curves to an answer, with a setting that can be pasted into a trainer."""

import dataclasses
import math
import statistics
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from cbs_jax.core.answer import Answer, Caveat, Doubling, Question, Use
from cbs_jax.core.curves import UNKNOWN, CostCurves, Estimate, last_within
from cbs_jax.core.run import Run, grouped
from cbs_jax.core.scaling import rescaled
from cbs_jax.core.sweep import Sweep

# The doublings that are shown start at these multiples of the size to use.
_STARTS = 0.5, 1, 2, 4
# Where costs are unknown, sizes within this factor of the best are taken to do about as well.
_ALIKE = 1.5
# Times that differ by less than this, in logs, count as equal.
_TIMING_NOISE = 0.05


def read_answer(curves: CostCurves, sweep: Sweep, question: Question, **fields: Any) -> Answer:
    """The sizes that the curves give, beside any other `fields` of an answer."""
    return Answer(
        label=sweep.label,
        sweep=sweep,
        question=question,
        curves=curves,
        recommended=curves.largest_efficient(question.overhead),
        b_star=curves.cheapest(),
        **fields,
    )


def among_sizes_run(
    measured: CostCurves, overhead: float, estimate: Callable[..., Estimate]
) -> dict[str, Estimate]:
    """The answers that assume no curve between the sizes of `measured`, which were run."""
    assert measured.centre is not None
    rows, sizes = np.vstack([measured.centre, measured.draws]), measured.sizes.astype(int)
    least = rows.min(axis=1)
    places = {"b_star_measured": (rows <= least[:, None] + 1e-9).argmax(axis=1)}
    if measured.is_priced:
        places["recommended_measured"] = last_within(rows, least + math.log1p(overhead))
    return {name: estimate(int(sizes[x[0]]), sizes[x[1:]]) for name, x in places.items()}


def with_setting(
    answer: Answer,
    setting: Callable[[int], Use],
    sizes: Collection[int] = (),
    failed: Collection[int] = (),
    lean: float = 0.0,
) -> Answer:
    """Adds the size to use, with its `setting`, and the doublings around it.

    Args:
        sizes: Those that were run, which are practical whether or not they are round.
        failed: Whatever the curves say, no size is used at or next to one of these.
        lean: The share of the way, in logs, by which to stay below `recommended` in its interval.
    """
    curves, question = answer.curves, answer.question
    assert curves
    limit = int(answer.recommended.value or _largest_of_the_best(curves))
    wary = round(answer.recommended.leaning(lean) or limit)
    wary = min(max(wary, question.multiple_of or 1), limit)
    cheapest = min(wary, answer.b_star.value or 1)
    ordered = sorted({*sizes, *failed})

    def is_sound(size: int) -> bool:
        below = max((x for x in ordered if x <= size), default=0)
        above = min((x for x in ordered if x >= size), default=0)
        return below not in failed and above not in failed

    def is_efficient(size: int) -> bool:
        if not is_sound(size):
            return False
        if not curves.is_priced:
            return _ALIKE * size >= limit
        # A size below b⋆ can be too expensive as well, or lie outside what is known.
        return size >= cheapest or curves.extra(size) <= question.overhead

    def sound_setting(size: int) -> Use | None:
        is_known = curves.is_priced or limit / _ALIKE <= size <= limit
        return setting(size) if is_known and is_sound(size) else None

    size = practical_size(wary, is_efficient, sizes, question.multiple_of)
    warnings = answer.warnings
    if size and (quicker := _quicker_size(answer, size, is_sound)):
        values = {"size": size, "share": quicker[1]}
        size, warnings = quicker[0], (Caveat("slower on these devices", values), *warnings)
    return dataclasses.replace(
        answer,
        use=setting(size) if size else None,
        setting=sound_setting,
        doublings=tuple(_doublings(curves, size or round_size(limit))),
        warnings=warnings,
    )


def _quicker_size(
    answer: Answer, size: int, is_sound: Callable[[int], bool]
) -> tuple[int, float] | None:
    """If a smaller size was plainly quicker than `size`: the one to use, and what `size` adds."""
    curves, multiple = answer.curves, answer.question.multiple_of or 1
    assert curves
    timed = [x for x in answer.points if x.seconds and is_sound(x.batch_size)]
    sizes = np.array([point.batch_size for point in timed])
    if not (timed and sizes[0] < size <= sizes[-1]):
        return None
    times = np.log([point.seconds or 0 for point in timed])
    if curves.losses is not None and curves.is_priced:
        times += curves.log_examples(sizes)  # The same loss takes more than the budget.
    own = float(np.interp(math.log(size), np.log(sizes), times))
    is_choice = (sizes < size) & (sizes % multiple == 0)
    allowed = times[is_choice].min(initial=math.inf) + _timing_noise(answer.sweep)
    if own <= allowed:
        return None
    place = np.flatnonzero(is_choice & (times <= allowed))[-1]
    return int(sizes[place]), math.expm1(own - times[place])


def _timing_noise(sweep: Sweep) -> float:
    """In logs, by how much the times of two sizes may differ by chance."""
    timed = [
        np.log([run.seconds_per_step for run in runs if run.seconds_per_step])
        for _, runs in sorted(sweep.best_runs.items())
    ]
    variances = [np.var(paces, ddof=1) / len(paces) for paces in timed if len(paces) > 1]
    # A step of more examples is never really quicker, so whatever it seems to gain is noise.
    means = np.array([paces.mean() for paces in timed if paces.size])
    gained = (np.maximum.accumulate(means) - means).max(initial=0)
    return max(_TIMING_NOISE, 2 * math.sqrt(np.median(variances or [0])), 2 * float(gained))


def _largest_of_the_best(curves: CostCurves) -> float:
    """Where costs are unknown, only the best size is safe, or the largest of several that tie."""
    if curves.centre is None or not curves.is_smooth:
        return curves.cheapest().value or 1
    return float(curves.sizes[curves.centre == curves.centre.min()][-1])


def _doublings(curves: CostCurves, size: int) -> Iterator[Doubling]:
    smallest, largest = curves.size_range
    starts = (int(size * factor) for factor in _STARTS if size * factor % 1 == 0)
    for start in (start for start in starts if smallest <= start <= largest / 2):
        before, after = curves.log_examples([start, 2 * start]).tolist()
        rise = after - before
        if not math.isfinite(rise):
            continue
        if curves.loss_per_cost is None:
            yield Doubling(start, 1 - math.exp(rise) / 2, examples_added=math.expm1(rise))
        else:
            yield Doubling(start, 0.5, loss_added=rise * curves.loss_per_cost)


def round_size(limit: int) -> int:
    """The largest 2^k or 3·2^k up to `limit`."""
    power = 1 << limit.bit_length() - 1
    return max(x for x in (power, power + power // 2) if x <= limit)


def practical_size(
    limit: int, is_efficient: Callable[[int], bool], sizes: Iterable[int], multiple_of: int | None
) -> int | None:
    """The largest practical size up to `limit` that is efficient, if there is one.

    Without `multiple_of`, those are 2^k, 3·2^k and the `sizes` that were run, or failing all of
    them the limit itself.
    """
    run = {size for size in sizes if size <= limit}
    if multiple_of:
        largest = limit // multiple_of * multiple_of
        multiples = {largest, largest - multiple_of, *(x for x in run if x % multiple_of == 0)}
        choices = sorted(multiples, reverse=True)
    else:
        rounded = {round_size(limit), 1 << limit.bit_length() - 1}
        choices = [*sorted(rounded | run, reverse=True), limit]
    return next((size for size in choices if size > 0 and is_efficient(size)), None)


def setting_at(
    size: int, runs: Sequence[Run], hyper_scaling: str = "none", rate: float | None = None
) -> Use:
    """The settings for `size`, from runs whose rates suit their own sizes."""
    runs = sorted(runs, key=lambda run: run.batch_size)
    rate = rate or _rate_between(size, runs)
    nearest = min(runs, key=lambda run: abs(math.log(run.batch_size / size)))
    values = nearest.own_hyperparameters
    if hyper_scaling != "none":
        slower = nearest.learning_rate / rate if nearest.learning_rate and rate else 1
        scaled = rescaled(hyper_scaling, values, size / nearest.batch_size, slower)
        values |= {name: float(f"{value:.6g}") for name, value in scaled.items()}
    return Use(batch_size=size, learning_rate=rate, hyperparameters=values)


def _rate_between(size: int, runs: Sequence[Run]) -> float | None:
    """Joins the rates by straight lines on log axes, which is exact for a rule of scaling."""
    rated = [run for run in runs if run.learning_rate and run.learning_rate > 0]
    if not rated:
        return None
    by_size = grouped(rated, lambda run: run.batch_size)
    rates = [[run.learning_rate or 0 for run in own] for own in by_size.values()]
    logs = [statistics.fmean(map(math.log, own)) for own in rates]
    between = math.exp(np.interp(math.log(size), np.log([*by_size]), logs))
    given = (rate for own in rates for rate in own if math.isclose(rate, between))
    return next(given, float(f"{between:.4g}"))


def overhead_rule(b_crit: Estimate, question: Question) -> Estimate:
    """Where S_min b + E_min exceeds its value at the reference batch size by the overhead."""
    if b_crit.interval is None:
        return UNKNOWN

    def rule(knee: float) -> float:
        return (1 + question.overhead) * question.reference_batch + question.overhead * knee

    low, high = b_crit.interval
    value = None if b_crit.value is None else rule(b_crit.value)
    return Estimate(value, (rule(low), None if high is None else rule(high)), b_crit.edge)
