"""The answer for each sweep of some evidence, whatever its objective."""

import dataclasses
from collections.abc import Iterator, Sequence

from cbs_jax.analysis.crossings import at_target
from cbs_jax.analysis.final_loss import fit_final_losses, least_losses
from cbs_jax.analysis.objections import objection_to
from cbs_jax.analysis.steps import fit_steps
from cbs_jax.core.answer import Answer, Caveat, NoAnswer, Question
from cbs_jax.core.evidence import Evidence
from cbs_jax.core.objective import FixedData, Target
from cbs_jax.core.sweep import Sweep
from cbs_jax.text import with_rate

MAX_GROUPS, MAX_BATCH_SIZES = 500, 1000


def fit(evidence: Evidence, question: Question) -> list[Answer]:
    """An answer for each sweep. To a target there is also one for each rate."""
    sweeps = [at_asked_target(sweep, question) for sweep in evidence.sweeps if sweep.by_size]
    _check_limits(sweeps)
    answers = []
    for sweep in sweeps:
        if isinstance(sweep.objective, FixedData):
            answers.append(fit_sweep(sweep, question, sweeps))
        else:
            answers += _by_rate(sweep, question)
    return answers


def fit_sweep(sweep: Sweep, question: Question, others: Sequence[Sweep] = ()) -> Answer:
    """The answer with each size at its best rate. `others` may show what less data costs."""
    if isinstance(sweep.objective, FixedData):
        answer = fit_final_losses(sweep, question, least_losses(sweep, others))
    else:
        is_envelope = sweep.rate_varies or len({run.learning_rate for run in sweep.runs}) > 1
        answer = fit_steps(sweep, question, is_envelope=is_envelope)
    objection = objection_to(sweep, question.overhead)
    if objection is None:
        return dataclasses.replace(answer, warnings=(*answer.warnings, *about_sizes(answer)))
    return Answer(
        label=sweep.label,
        sweep=sweep,
        question=question,
        points=answer.points,
        basis=tuple(part.withdrawn() for part in answer.basis),
        refusal=objection,
    )


def about_sizes(answer: Answer) -> Iterator[Caveat]:
    """What it takes to set the answer's sizes in the trainer whose logs it rests on."""
    if answer.sweep.is_per_device:
        yield Caveat("per device")
    named = {*answer.next_batch_sizes, *([answer.use["batch_size"]] if answer.use else [])}
    if small := sorted(size for size in named if size < answer.sweep.nominal_batch):
        settings = ", or ".join(f"batch={size} nbs={size}" for size in small)
        yield Caveat("nominal batch", {"nominal": answer.sweep.nominal_batch, "settings": settings})


def at_asked_target(sweep: Sweep, question: Question) -> Sweep:
    """The sweep as its curves say that it would have been, if another target is asked for."""
    own, value = sweep.objective, question.target
    if value is None:
        return sweep
    if not isinstance(own, Target):
        raise NoAnswer("target for a fixed budget")
    if own.value in (None, value):
        return sweep
    assert own.value is not None
    if (value > own.value) == own.higher_is_better:
        raise NoAnswer("tighter target", own=own.value, asked=value)
    target = dataclasses.replace(own, value=value)
    return dataclasses.replace(sweep, objective=target, runs=at_target(sweep.runs, target))


def _by_rate(sweep: Sweep, question: Question) -> list[Answer]:
    rates = sweep.by_rate()
    # A search runs each rate at sizes of its own, so there is no best rate to take at each.
    if len(rates) == 1 or sweep.is_sparse:
        return [fit_sweep(own, question) for own in rates]
    # A rate that was tried at one size, as under a rule of scaling, has no curve of its own.
    single = [fit_sweep(own, question) for own in rates if len(own.by_size) > 1]
    envelope = dataclasses.replace(sweep, name=with_rate(sweep.name, "best"))
    others = [dataclasses.replace(answer, is_headline=False) for answer in single]
    return [*others, fit_sweep(envelope, question)]


def _check_limits(sweeps: Sequence[Sweep]) -> None:
    to_a_target = [sweep for sweep in sweeps if isinstance(sweep.objective, Target)]
    curves = sum(len(sweep.by_rate()) for sweep in to_a_target)
    if curves > MAX_GROUPS:
        raise NoAnswer("too many groups", count=curves, most=MAX_GROUPS)
    sizes = max((len(sweep.by_size) for sweep in sweeps), default=0)
    if sizes > MAX_BATCH_SIZES:
        raise NoAnswer("too many sizes", count=sizes, most=MAX_BATCH_SIZES)
