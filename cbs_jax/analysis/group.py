"""Every answer for one group of runs."""

import dataclasses
import math
from collections.abc import Sequence

from cbs_jax.analysis import fitted, measured
from cbs_jax.analysis.forms import FORMS
from cbs_jax.analysis.observations import Observation
from cbs_jax.analysis.results import Estimate, GroupFit
from cbs_jax.analysis.sample import Sample, summarise
from cbs_jax.analysis.selection import rank_forms, verdict


def fit_group(runs: Sequence[Observation], overhead: float, reference_batch: int) -> GroupFit:
    """The numbers for runs that lie on one curve. The caller adds the label and the advice."""
    sample = summarise(runs)
    ranked = rank_forms(sample)
    chosen = ranked[0].summary if ranked and ranked[0].fits else None
    b_star = recommended = b_star_measured = recommended_measured = fastest = Estimate()
    batch_range = None
    if sample.n:
        batch_range = int(sample.sizes[0]), int(sample.sizes[-1])
    if batch_range and len(set(_bracketed_range(sample, overhead))) > 1:
        errors = measured.redraw(sample, ranked)
        fastest = _mark_edge(measured.fastest(sample, errors), batch_range)
        batch_range = _bracketed_range(sample, overhead)
        b_star_measured, recommended_measured, recommended = (
            _mark_edge(estimate, batch_range)
            for estimate in measured.least_and_largest(sample, errors, overhead)
        )
        b_star = b_star_measured
        if chosen:
            b_star, recommended = (
                _mark_edge(estimate, batch_range)
                for estimate in fitted.least_and_largest(ranked, batch_range, overhead)
            )
        if any(run.stopped for run in runs):
            recommended = measured.with_usual_noise(recommended, sample, overhead)
    b_crit = fitted.critical(ranked)
    return GroupFit(
        label="",
        group=dict(runs[0].group),
        learning_rate=sample.points[0].learning_rate,
        is_envelope=False,
        is_headline=True,
        observations=tuple(runs),
        points=sample.points,
        batch_range=batch_range,
        forms=tuple(c.summary for form in FORMS for c in ranked if c.summary.name == form.name),
        chosen=chosen,
        verdict=verdict(ranked, sample),
        recommended=_whole(recommended, proven=recommended_measured.value),
        recommended_measured=_whole(recommended_measured),
        b_star=b_star,
        b_star_measured=_whole(b_star_measured),
        b_crit=b_crit,
        b_overhead=fitted.overhead_rule(b_crit, overhead, reference_batch),
        fastest=_whole(fastest),
    )


def _bracketed_range(sample: Sample, overhead: float) -> tuple[int, int]:
    """The sizes that reached the target, and a neighbour that is known to cost too much.

    Such a neighbour brackets the answer, so following the curve towards it is no extrapolation.
    """
    points = sample.points
    allowed = (1 + overhead) * min(point.examples or math.inf for point in points)
    usable = [
        point.batch_size
        for point in points
        if point.steps or point.batch_size * (point.at_least or 0) >= allowed
    ]
    low, high = int(sample.sizes[0]), int(sample.sizes[-1])
    return (
        max((size for size in usable if size < low), default=low),
        min((size for size in usable if size > high), default=high),
    )


def _mark_edge(estimate: Estimate, batch_range: tuple[int, int]) -> Estimate:
    if estimate.value not in batch_range:
        return estimate
    is_lowest = estimate.value == batch_range[0]
    return dataclasses.replace(estimate, edge="lower" if is_lowest else "upper")


def _whole(estimate: Estimate, proven: float | None = None) -> Estimate:
    """Rounds down to a size that one can train with, or up if that size is `proven` by its runs."""
    if estimate.value is None:
        return estimate
    value = (math.ceil if math.ceil(estimate.value) == proven else math.floor)(estimate.value)
    interval = None
    if estimate.interval:
        low, high = estimate.interval
        interval = math.floor(low), high and max(math.floor(high), value)
    return Estimate(value, interval, estimate.edge)
