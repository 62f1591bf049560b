"""Which form describes the runs, if any does."""

import dataclasses
import math

import numpy as np
from scipy import special

from cbs_jax.analysis.forms import FORMS
from cbs_jax.analysis.likelihood import NOISE_FLOOR, Surface, explore, interval_slack
from cbs_jax.analysis.results import FormFit
from cbs_jax.analysis.sample import Sample

FEWEST_SIZES = 3
# A form fails with a residual above the first, or above the second if seeds cannot explain it.
_WORST_RESIDUAL = 0.2
_WORST_SYSTEMATIC_RESIDUAL = 0.1
_MISFIT_LEVEL = 0.01
_PENALTY = 2.0
_AVERAGED = (
    "recommended and b_star rest on no one form: they average over all, and allow for misfit."
)


@dataclasses.dataclass(frozen=True)
class Candidate:
    """A fitted form and how well it does.

    Attributes:
        slack: The rise in deviance that bounds its intervals.
        fits: Whether it passes close to the points.
    """

    surface: Surface
    summary: FormFit
    slack: float
    fits: bool


def rank_forms(sample: Sample) -> list[Candidate]:
    """Fits each form that has fewer parameters than there are sizes. The best comes first."""
    if len(sample.sizes) < FEWEST_SIZES:
        return []
    forms = [form(float(sample.sizes[0]), float(sample.sizes[-1])) for form in FORMS]
    surfaces = [explore(form, sample) for form in forms if form.n_parameters < len(sample.sizes)]
    scores = np.array([s.deviances[0] + _PENALTY * s.form.n_parameters for s in surfaces])
    order = np.argsort(scores, kind="stable")
    return [_judge(surfaces[i], sample, float(scores[i] - scores.min())) for i in order]


def verdict(ranked: list[Candidate], sample: Sample) -> str:
    """Why the first form is chosen, or why none is."""
    if not ranked:
        return (
            f"No form is fitted: that takes {FEWEST_SIZES} batch sizes that reached the target, "
            f"and {len(sample.sizes)} did."
        )
    best = ranked[0].summary
    if ranked[0].fits:
        return f"The {best.name} form has the lowest AIC. {_AVERAGED}"
    limit = (
        f"{_WORST_RESIDUAL:g}"
        if best.residual > _WORST_RESIDUAL
        else f"{_WORST_SYSTEMATIC_RESIDUAL:g} and more than the seeds explain"
    )
    return (
        f"No form fits: the best by AIC, {best.name}, has a residual of {best.residual:.2f}, "
        f"above {limit}. {_AVERAGED}"
    )


def _judge(surface: Surface, sample: Sample, score: float) -> Candidate:
    form = surface.form
    misses = sample.measured - np.log(surface.steps(sample.sizes))
    broken_bounds = [
        math.log(point.at_least / fitted)
        for point in sample.points
        if point.at_least and point.at_least > (fitted := float(surface.steps(point.batch_size)))
    ]
    residual = math.sqrt(np.mean(np.square([*misses, *broken_bounds])))

    # The F test for lack of fit. Seeds do not average a systematic error away, so where there is
    # one, the intervals take their variance from the misses and not from the pooled noise.
    systematic, inflation = False, 1.0
    if sample.repeats:
        freedom = len(sample.sizes) - form.n_parameters
        between = (misses**2 @ sample.counts + np.square(broken_bounds).sum()) / freedom
        within = sample.scatter / sample.repeats + NOISE_FLOOR**2
        systematic = special.fdtrc(freedom, sample.repeats, between / within) < _MISFIT_LEVEL
        if systematic:
            pooled = (between * freedom + within * sample.repeats) / (freedom + sample.repeats)
            inflation = between / pooled

    parameters = form.parameters(surface.best, surface.scale)
    return Candidate(
        surface,
        FormFit(form.name, form.formula, parameters, residual, score, surface.steps),
        slack=interval_slack(sample.n, form.n_parameters, inflation),
        fits=residual <= (_WORST_SYSTEMATIC_RESIDUAL if systematic else _WORST_RESIDUAL),
    )
