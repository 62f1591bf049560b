"""Sorts sweeps into groups and predicts for each, as `extrapolate` returns it."""

import dataclasses
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from cbs_jax.analysis import headline
from cbs_jax.analysis.laws import text
from cbs_jax.analysis.laws.joining import joined
from cbs_jax.analysis.laws.predicting import predict
from cbs_jax.analysis.laws.results import GroupExtrapolation
from cbs_jax.analysis.laws.sweeps import FEWEST_SIZES, Sweep
from cbs_jax.analysis.question import Question
from cbs_jax.analysis.results import CONFIDENCE
from cbs_jax.analysis.text import paragraph
from cbs_jax.errors import InputError, check_number
from cbs_jax.text import counted, encodable, printable

MAX_SWEEPS = 200
_LARGEST_AMOUNT = 1e30


class Wanted(NamedTuple):
    """The run to predict for, as a user names it."""

    parameters: float | None = None
    tokens: float | None = None
    examples: float | None = None

    def checked(self) -> "Wanted":
        if self == Wanted() or None not in (self.tokens, self.examples):
            raise InputError(
                "name the run to predict for: --parameters, and --tokens or --examples"
            )
        for name, value in self._asdict().items():
            if value is not None and not 1 <= check_number(f"--{name}", value) <= _LARGEST_AMOUNT:
                raise InputError(f"--{name} must be a count from 1 to 1e30, not {value!r}")
        return Wanted(*(None if value is None else float(value) for value in self))

    def data(self, unit: str, tokens_per_example: int | None) -> float | None:
        """The run's data, converted to `unit` if it was given in the other one."""
        amounts = self.tokens, self.examples
        own, other = amounts if unit == "tokens" else reversed(amounts)
        if other is None:
            return own
        if tokens_per_example is None:
            raise InputError(f"these runs count {unit}; give --{unit}, or --tokens-per-example")
        return other * tokens_per_example if unit == "tokens" else other / tokens_per_example


@dataclasses.dataclass(frozen=True, repr=False)
class Extrapolation:
    """The batch size predicted for a larger run than any that was swept. Print it to read that.

    Attributes:
      groups: One for each optimizer, with the answers of a fit, its `law` and its `backtest`.
      notes: How the input was read.
      folder: Where its page and figure are, if they were written.
      finished: False for a ladder that has rungs to go, which predicts nothing yet.
      examples_used: By the searches of a ladder.

    Examples:
      >>> found = cbs.extrapolate(sweeps, examples=1e8)
      >>> round(found.groups[0].law.exponents["b_crit"]["examples"].value, 2)
      0.5
    """

    groups: tuple[GroupExtrapolation, ...]
    overhead: float
    reference_batch: int = 256
    notes: tuple[str, ...] = ()
    folder: Path | None = None
    finished: bool = True
    examples_used: int | None = None

    def to_dict(self) -> dict[str, Any]:
        """Plain values that strict JSON can hold."""
        return {
            "groups": [group.to_dict() for group in self.groups],
            "overhead": self.overhead,
            "reference_batch": self.reference_batch,
            "confidence": CONFIDENCE,
            "notes": list(self.notes),
            "folder": self.folder and str(self.folder),
            "finished": self.finished,
            "examples_used": self.examples_used,
        }

    def details(self) -> str:
        """The evidence as text: each sweep's own answers, and the forms that were fitted."""
        lines = (x for group in self.groups for x in (printable(group.label), *text.details(group)))
        return encodable("\n".join(lines).rstrip())

    def __repr__(self) -> str:
        lines = [
            x for own in self.groups for x in (headline.summary([own]), "", *text.evidence(own))
        ]
        lines += [paragraph(note, indent="") for note in self.notes]
        return encodable("\n".join(lines).rstrip())


def extrapolate_sweeps(
    sweeps: Sequence[Sweep],
    wanted: Wanted,
    question: Question,
    reference_batch: int = 256,
    notes: Iterable[str] = (),
) -> Extrapolation:
    """The prediction for each name among the sweeps. If none has one, that is an error."""
    check_sweep_count(len(sweeps := joined(sweeps)))
    groups, refusals = [], []
    for name in dict.fromkeys(sweep.name for sweep in sweeps):
        own = [sweep for sweep in sweeps if sweep.name == name]
        try:
            groups.append(_predict(own, wanted, question, reference_batch))
        except InputError as error:
            refusals.append(f"{name}: {error}" if len(own) < len(sweeps) else str(error))
            reason, label = f"No prediction: {error}.", name or "all runs"
            groups.append(GroupExtrapolation(label=label, recommendation=reason, unit=own[0].unit))
    if len(refusals) == len(groups):
        apart = (
            f"no group of runs has a prediction, of {len(groups)} that differ in their settings. "
        )
        raise InputError(apart * (len(groups) > 1) + next(iter(refusals), "no run has ended yet"))
    return Extrapolation(tuple(groups), question.overhead, reference_batch, tuple(notes))


def check_sweep_count(count: int) -> None:
    if count > MAX_SWEEPS:
        raise InputError(
            f"the runs fall into {count:,} sweeps, and the limit is {MAX_SWEEPS}; check that "
            "the runs of one sweep have the same parameters and data, or give a part of them"
        )


def _predict(
    sweeps: Sequence[Sweep], wanted: Wanted, question: Question, reference_batch: int
) -> GroupExtrapolation:
    _check_alike(sweeps)
    if not (usable := [sweep for sweep in sweeps if sweep.has_shape]):
        raise InputError(
            f"no scale has results at {FEWEST_SIZES} batch sizes; add sizes, or check that the "
            "runs have finite results, and those of one sweep the same parameters and data"
        )
    usable.sort(key=lambda sweep: (sweep.parameters or 0, sweep.data))
    few = counted(len(sweeps) - len(usable), "scale")
    few += f" at which under {FEWEST_SIZES} sizes have a finite result"
    data = wanted.data(usable[0].unit, usable[0].tokens_per_example)
    try:
        group = predict(usable, wanted.parameters, data, question, reference_batch)
    except InputError as error:
        if len(usable) == len(sweeps):
            raise
        raise InputError(f"{error} (that leaves out {few})") from None
    left_out = [f"The fit leaves out {few}."] * (len(usable) < len(sweeps))
    return dataclasses.replace(group, doubts=[*left_out, *group.doubts])


def _check_alike(sweeps: Sequence[Sweep]) -> None:
    if len({sweep.has_final_losses for sweep in sweeps}) > 1:
        raise InputError("some sweeps have a target and others a fixed budget; give one kind")
    if len({sweep.parameters is None for sweep in sweeps}) > 1:
        raise InputError("only some sweeps say how many parameters they have; give them for all")
    if len({(sweep.unit, sweep.tokens_per_example) for sweep in sweeps}) > 1:
        raise InputError(
            "the sweeps differ in the tokens of an example, or in whether they say; give those "
            "of one length, or a table with batch sizes in tokens and a tokens_per_example of 1"
        )
    if len({sweep.question.hyper_scaling for sweep in sweeps}) > 1:
        raise InputError("the sweeps differ in their hyper_scaling; give those of one rule")
