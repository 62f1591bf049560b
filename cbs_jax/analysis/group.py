"""Every number for one group of runs."""

from collections.abc import Sequence

from cbs_jax.analysis import critical
from cbs_jax.analysis.forms import FORMS
from cbs_jax.analysis.limits import limits_of
from cbs_jax.analysis.observations import Observation
from cbs_jax.analysis.results import GroupFit
from cbs_jax.analysis.sample import summarise
from cbs_jax.analysis.selection import rank_forms, verdict


def fit_group(runs: Sequence[Observation], overhead: float, reference_batch: int) -> GroupFit:
    """The numbers for runs that lie on one curve. The caller adds the label and the advice."""
    sample = summarise(runs)
    ranked = rank_forms(sample)
    b_crit = critical.critical_size(ranked)
    return GroupFit(
        label="",
        group=dict(runs[0].group),
        learning_rate=sample.points[0].learning_rate,
        is_envelope=False,
        is_headline=True,
        observations=tuple(runs),
        points=sample.points,
        forms=tuple(c.summary for form in FORMS for c in ranked if c.summary.name == form.name),
        chosen=ranked[0].summary if ranked and ranked[0].fits else None,
        verdict=verdict(ranked, sample),
        b_crit=b_crit,
        b_overhead=critical.overhead_rule(b_crit, overhead, reference_batch),
        **limits_of(sample.points, runs, overhead)._asdict(),
    )
