"""What some runs to a target cannot tell, and which runs would tell it."""

import math
from collections.abc import Iterator, Sequence

from cbs_jax.analysis.forms import FEWEST_SIZES, WORST_RESIDUAL
from cbs_jax.analysis.reading import round_size
from cbs_jax.core.answer import Answer, Caveat
from cbs_jax.core.run import Status

_FLAT_RATIO = 4
_VAGUE_RATIO = 4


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
    reached = _reached(answer)
    if reached:
        following = answer.next_batch_sizes
        kind = "one size reached" if following else "one size reached, none to add"
        return Caveat(kind, {"size": reached[0], "sizes": following})
    statuses = {run.status for runs in answer.sweep.best_runs.values() for run in runs}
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
