"""`b_crit` and `b_overhead`, which McCandlish's form defines."""

import math

import numpy as np

from cbs_jax.analysis.forms import McCandlish
from cbs_jax.analysis.results import Estimate
from cbs_jax.analysis.selection import Candidate


def critical_size(ranked: list[Candidate]) -> Estimate:
    """`b_crit` with its profile-likelihood interval, whether or not that form is the best."""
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
