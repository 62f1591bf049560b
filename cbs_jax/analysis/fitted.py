"""Answers from the fitted curves."""

import math

import numpy as np

from cbs_jax.analysis.forms import Form, McCandlish
from cbs_jax.analysis.observations import Floats
from cbs_jax.analysis.results import Estimate
from cbs_jax.analysis.selection import Candidate

_BISECTIONS = 30


def least_and_largest(
    ranked: list[Candidate], batch_range: tuple[int, int], overhead: float
) -> tuple[Estimate, Estimate]:
    """`b_star` and `recommended` on the best curve.

    The intervals span every curve, of any form, whose score is close enough to the best. So they
    include the doubt about the form (discrete profiling: Dauncey et al. 2015, arXiv 1408.6865).
    """
    answers = [
        _answers(rival.surface.form, rival.surface.within(slack), batch_range, overhead)
        for rival in ranked
        if (slack := ranked[0].slack - rival.summary.score) >= 0
    ]
    b_star, recommended = (
        Estimate(float(values[0]), (float(values.min()), float(values.max())))
        for values in np.hstack(answers)
    )
    return b_star, recommended


def critical(ranked: list[Candidate]) -> Estimate:
    """`b_crit`, which McCandlish's form defines whether or not that form is the best."""
    for candidate in ranked:
        form = candidate.surface.form
        if isinstance(form, McCandlish):
            knees = np.exp(candidate.surface.within(candidate.slack)[0])
            # A knee this far out stands for none: K shows no sign of levelling off, or of falling.
            knees[knees > 1000 * form.largest] = math.inf
            knees[knees < form.smallest / 1000] = 0
            value, high = (float(x) if x < math.inf else None for x in (knees[0], knees.max()))
            low = float(min(knees.min(), 1000 * form.largest))
            return Estimate(value, (low, high), "upper" if value is None else None)
    return Estimate()


def overhead_rule(b_crit: Estimate, overhead: float, reference_batch: int) -> Estimate:
    """Where S_min b + E_min exceeds its value at the reference batch size by the overhead."""
    if b_crit.interval is None:
        return Estimate()
    offset = (1 + overhead) * reference_batch
    low, high = b_crit.interval
    value, high = (None if x is None else offset + overhead * x for x in (b_crit.value, high))
    return Estimate(value, (offset + overhead * low, high), b_crit.edge)


def _answers(form: Form, shapes: Floats, batch_range: tuple[int, int], overhead: float) -> Floats:
    """`b_star` and `recommended` for each shape."""
    b_star = np.clip(form.b_star(shapes), *batch_range)
    allowed = (1 + overhead) * b_star * form.steps(shapes, b_star)
    # The upper end comes down only to sizes that cost too much, so it may stay on the edge.
    low, high = b_star, np.full_like(b_star, batch_range[1])
    for _ in range(_BISECTIONS):
        middle = np.sqrt(low * high)
        cheap = middle * form.steps(shapes, middle) <= allowed
        low, high = np.where(cheap, middle, low), np.where(cheap, high, middle)
    return np.stack([b_star, high])
