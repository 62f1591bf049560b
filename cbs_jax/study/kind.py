"""What a kind of study is: the runs that it chooses, and what it makes of them."""

import importlib
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from cbs_jax.analysis.fit import fit
from cbs_jax.core.answer import Answer, Question
from cbs_jax.core.evidence import Evidence
from cbs_jax.core.options import STUDIES, Options
from cbs_jax.errors import InputError, option
from cbs_jax.report.result import Result
from cbs_jax.study.driver import Driver
from cbs_jax.study.requests import Strategy


class Demands(NamedTuple):
    """What a study asks of a compiled trainer, which has to know before it compiles.

    Attributes:
        is_grid: Whether every run is known beforehand.
        tuned_seeds: How many seeds tune their rates at once; 0 if any runs may go together.
        forks: Whether a run may take up another's state.
        any_ramp: Whether there will be ramps that are not known beforehand.
    """

    is_grid: bool = False
    tuned_seeds: int = 1
    forks: bool = False
    any_ramp: bool = False


class Study:
    """A kind of study. Its module is named after it, and gives its class as `STUDY`.

    Attributes:
        kind: Its name in `core.options.STUDIES`.
        tunes_rate: Whether it tunes the learning rate unless it is told otherwise.
        seeds: How many it has unless it is told otherwise.
        only_predicts: Whether the runs of any other study in its folder are better evidence.
    """

    kind: ClassVar[str]
    tunes_rate: ClassVar[bool] = False
    seeds: ClassVar[int] = 1
    only_predicts: ClassVar[bool] = False

    def __init__(self, options: Options) -> None:
        self.options = options
        self.check()

    @staticmethod
    def usual_seeds(options: Options) -> tuple[int, ...]:
        """Those to use among its `seeds`, if it is given none."""
        return options.seeds

    def check(self) -> None:
        """Raises for options that it cannot take. These suit no study that chooses its runs."""
        if self.options.dry_run:
            raise InputError(
                f"the runs are not known beforehand; use {option('dry_run')} with scan for a bound"
            )
        if self.options.ramps:
            raise InputError("this chooses among constant sizes; give ramps to scan")
        self.refuse_twins()

    def refuse_twins(self) -> None:
        if isinstance(self.options.reference, str) and self.options.reference == "twin":
            raise InputError(
                "a twin is only for a plain scan of constant sizes to a target; use one, or "
                f"another {option('reference')}"
            )

    def demands(self) -> Demands:
        return Demands()

    def record(self) -> dict[str, Any]:
        """What its analysis has to know of it, which the settings keep as `study`."""
        record = {"kind": self.kind, "batch_sizes": list(self.options.batch_sizes)}
        return record | {"next": []} if self.options.queue else record

    def strategy(self, driver: Driver) -> Strategy[Any]:
        """Asks for the runs that it wants, of each of `driver.series`."""
        raise NotImplementedError

    @staticmethod
    def analyse(evidence: Evidence, question: Question) -> Sequence[Answer]:
        """From its evidence to its answers. By default, a fit of each sweep."""
        return fit(evidence, question)

    @staticmethod
    def save(result: Result) -> None:
        """Writes any files of its own into the result's folder."""


def study_of_kind(kind: str) -> type[Study]:
    if kind not in STUDIES:
        raise InputError(f"this cbs_jax knows no study of the kind {kind!r}; upgrade cbs_jax")
    study: type[Study] = importlib.import_module(f"cbs_jax.study.{kind}").STUDY
    return study


def own_question(evidence: Evidence) -> Question:
    """What a study was asked, or what all of several were."""
    asked = dict(evidence.study.get("question", {}))
    for name in "overhead", "multiple_of":
        values = {part.options[name] for part in evidence.parts or [evidence] if part.options}
        asked.setdefault(name, values.pop() if len(values) == 1 else None)
    return Question().changed(**asked)


def result_of(evidence: Evidence) -> Result:
    """What some evidence says, by the analysis of the latest study that made it."""
    if evidence.parts and not evidence.study:
        return Result(evidence, own_question(evidence), _each_by_its_kind)
    study = study_of_kind(evidence.study.get("kind", "scan"))
    has_better = study.only_predicts and evidence.study.get("follows_others")
    return Result(evidence, own_question(evidence), fit if has_better else study.analyse)


def _each_by_its_kind(evidence: Evidence, question: Question) -> list[Answer]:
    parts = evidence.parts or [evidence]
    return [answer for part in parts for answer in result_of(part).analysis(part, question)]
