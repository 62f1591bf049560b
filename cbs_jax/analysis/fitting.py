"""Sorts runs into groups and fits each."""

import dataclasses
import functools
import math
import numbers
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from cbs_jax.analysis.advice import advise
from cbs_jax.analysis.fit import Fit
from cbs_jax.analysis.group import fit_group
from cbs_jax.analysis.limits import limits_of
from cbs_jax.analysis.observations import Observation
from cbs_jax.analysis.question import Question
from cbs_jax.analysis.results import GroupFit, Point, TargetFit
from cbs_jax.analysis.sample import by_batch_size, summarise
from cbs_jax.analysis.targets import looser_targets
from cbs_jax.errors import InputError
from cbs_jax.text import with_rate

MAX_GROUPS = 500
_USUAL = Question()


def fit_observations(
    observations: Iterable[Observation],
    question: Question = _USUAL,
    *,
    target: float | None = None,
    higher_is_better: bool = False,
    reference_batch: int = 256,
    notes: Iterable[str] = (),
) -> Fit:
    """Fits steps against batch size, for each group and learning rate.

    Args:
        observations: The runs.
        question: What is asked of them.
        target: The target that their `steps` refer to; `at_target` converts them to another.
            Given this, runs with curves are also fitted at looser targets.
        higher_is_better: Whether the curves rise towards the target, as accuracy does.
        reference_batch: B_ref in `b_overhead`.
        notes: How the runs were read, to be shown with the answer.
    """
    check_settings(target, reference_batch)
    target = None if target is None else float(target)
    fit = Fit((), target, float(question.overhead), int(reference_batch), tuple(notes))
    fit_curve = functools.partial(_fit_curve, fit, question, higher_is_better)
    groups = []
    for runs in _by_group(observations):
        if runs[0].rate_varies:
            groups.append(fit_curve(runs, is_envelope=True))
            continue
        rates = _by_rate(runs)
        # A search runs each rate at sizes of its own, so there is no best rate to take at each.
        apart = len(rates) == 1 or any(run.searched or run.stopped for run in runs)
        for same_rate in rates:
            # A rate that was tried at one size, as under a scaling rule, has no curve of its own.
            if apart or len(by_batch_size(same_rate)) > 1:
                group = fit_curve(same_rate, is_envelope=False)
                groups.append(dataclasses.replace(group, is_headline=apart))
        if not apart:
            groups.append(fit_curve(runs, is_envelope=True))
    return dataclasses.replace(fit, groups=tuple(groups))


def check_settings(target: object, reference_batch: object) -> None:
    """Raises unless the fit's settings make sense."""
    if target is not None and not (isinstance(target, numbers.Real) and math.isfinite(target)):
        raise InputError(f"the target must be a finite number, not {target!r}")
    if not (isinstance(reference_batch, numbers.Real) and 1 <= float(reference_batch) < math.inf):
        raise InputError(f"the reference batch size must be at least 1, not {reference_batch!r}")


def label_of(group: Mapping[str, object]) -> str:
    """A group's labels in words."""
    return ", ".join(
        str(value) if name in ("optimizer", "model", "dataset", "name") else f"{name}={value}"
        for name, value in group.items()
    )


def _by_group(observations: Iterable[Observation]) -> list[list[Observation]]:
    groups: dict[str, list[Observation]] = {}
    # Rows of a large table share their labels, so most need only be told apart by identity.
    by_identity: dict[int, list[Observation]] = {}
    for run in observations:
        if (members := by_identity.get(id(run.group))) is None:
            members = groups.setdefault(repr(sorted(run.group.items())), [])
            by_identity[id(run.group)] = members
        members.append(run)
    curves = sum(
        len({run.rate_varies or run.learning_rate for run in runs}) for runs in groups.values()
    )
    if not groups:
        raise InputError("there are no runs to fit; give runs at three or more batch sizes")
    if curves > MAX_GROUPS:
        raise InputError(
            f"the runs fall into {curves:,} groups and learning rates, and the limit is "
            f"{MAX_GROUPS}; group by fewer columns, or fit a part of the runs"
        )
    return list(groups.values())


def _by_rate(runs: Iterable[Observation]) -> list[list[Observation]]:
    rates = defaultdict(list)
    for run in runs:
        rates[run.learning_rate].append(run)
    return [rates[rate] for rate in sorted(rates, key=lambda rate: rate or 0)]


def _best_rates(runs: Iterable[Observation]) -> list[Observation]:
    """At each batch size, the runs of the rate that needs the fewest steps."""

    def cost(point: Point) -> tuple[float, float]:
        # Where no rate got there, only the lowest bound holds for the best of them.
        return point.steps or math.inf, point.at_least or math.inf

    return [
        run
        for same_size in by_batch_size(runs).values()
        for run in min(_by_rate(same_size), key=lambda same: cost(summarise(same).points[0]))
    ]


def _first_arrivals(runs: Iterable[Observation]) -> list[Observation]:
    """At each size and seed, the run with the fewest steps, or else the lowest bound."""

    def rank(run: Observation) -> tuple[bool, bool, float]:
        return not run.reached, run.diverged, run.steps or 0

    winners = []
    for same_size in by_batch_size(runs).values():
        seeds = dict.fromkeys(run.seed for run in same_size)
        own = [min((run for run in same_size if run.seed == seed), key=rank) for seed in seeds]
        # A size is said to have its first run's rate, so that is the median one.
        own.sort(key=lambda run: (not run.reached, run.learning_rate or 0))
        middle = max(sum(run.reached for run in own) - 1, 0) // 2
        winners += own[middle:] + own[:middle]
    return winners


def _fit_curve(
    fit: Fit,
    question: Question,
    higher_is_better: bool,
    runs: Sequence[Observation],
    *,
    is_envelope: bool,
) -> GroupFit:
    varies = runs[0].rate_varies

    def on_curve(runs: Sequence[Observation]) -> Sequence[Observation]:
        return _first_arrivals(runs) if varies else _best_rates(runs) if is_envelope else runs

    group = fit_group(on_curve(runs), fit.overhead, fit.reference_batch)
    ladder = []
    if fit.target is not None and (looser := looser_targets(runs, fit.target, higher_is_better)):
        ladder.append(TargetFit(fit.target, group.b_star, group.recommended))
        for level, easier in looser:
            found = limits_of(summarise(own := on_curve(easier)).points, own, fit.overhead)
            ladder.append(TargetFit(level, found.b_star, found.recommended))

    rate = None if is_envelope else group.learning_rate
    group = dataclasses.replace(
        group,
        label=with_rate(label_of(group.group), "best" if is_envelope and not varies else rate)
        or "all runs",
        learning_rate=rate,
        is_envelope=is_envelope,
        looser_targets=tuple(ladder),
    )
    return advise(group, runs, question)
