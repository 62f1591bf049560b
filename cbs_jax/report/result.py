"""What every call returns: some evidence, a question, and the answers that follow from the two."""

from __future__ import annotations

import dataclasses
import functools
import html
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cbs_jax.analysis.laws.allotting import spent
from cbs_jax.analysis.pilots import PilotFit
from cbs_jax.analysis.ramps import FoundRamp, RampComparison, comparisons_of
from cbs_jax.core.answer import Answer, NoAnswer, Question
from cbs_jax.core.curves import CONFIDENCE
from cbs_jax.core.evidence import Evidence
from cbs_jax.core.hardware import Hardware
from cbs_jax.core.objective import Target
from cbs_jax.core.run import COLUMNS, Run, plain
from cbs_jax.errors import InputError, check_choice, check_count, option
from cbs_jax.planning.decision import Decision, decide
from cbs_jax.planning.exports import TRAINERS, export
from cbs_jax.planning.ramps import PlannedRamp
from cbs_jax.report import document, queue, tables, terminal, wording
from cbs_jax.report.assessments import Assessments, assess_all
from cbs_jax.report.caveats import sentence
from cbs_jax.report.decisions import of_setups, of_verdicts, time_unit, why_no_setup
from cbs_jax.report.notes import notes_on, progress_of
from cbs_jax.report.table import ReportTable
from cbs_jax.text import counted, encodable

if TYPE_CHECKING:
    import pandas as pd

Analysis = Callable[[Evidence, Question], Sequence[Answer]]
_MOST_IN_REPR = 5


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Result:
    """The runs of a study or of some logs, and the batch size that they give. Print it to read it.

    It holds no answer of its own: every one is worked out from `evidence` and `question`. So the
    terminal, the JSON, the page and a result that is loaded later cannot disagree.

    Examples:
      >>> result = cbs.load("results")
      >>> result.finished, result.settings["options"]["target"], result.groups[0].label
      (True, 0.008, 'adam (lr=0.2)')
    """

    evidence: Evidence
    question: Question
    analysis: Analysis

    @property
    def groups(self) -> tuple[Answer, ...]:
        """An answer for each optimizer and objective. To a target, each rate has one too."""
        return self._outcome[0]

    @functools.cached_property
    def decisions(self) -> tuple[Decision, ...]:
        """What to run: one for each model and loss, among all the optimizers that train to it."""
        return self._outcome[2] if self.is_plan else self._planned().decisions

    @property
    def is_plan(self) -> bool:
        """Whether it leads with set-ups, as the result of `plan` does."""
        return self.question.hardware is not None

    @property
    def winner(self) -> str | None:
        """The label of the optimizer that is shown to be better; None if the evidence cannot tell.

        Of several budgets or models, it is that on the last which has rivals.
        """
        contests = [decision for decision in self.decisions if decision.answers[1:]]
        return contests[-1].winner if contests else None

    @property
    def runs(self) -> list[Run]:
        """Every run, as it stands."""
        return self.evidence.runs

    @property
    def settings(self) -> dict[str, Any]:
        """A study's resolved settings, as its folder has them."""
        return self.evidence.settings

    @property
    def folder(self) -> Path | None:
        """Where its files are, if it has any."""
        return self.evidence.folder

    @property
    def finished(self) -> bool:
        """Whether every run has ended, and the study has no more to choose."""
        return self.evidence.finished

    @property
    def next(self) -> list[dict[str, Any]]:
        """The runs that a queued study wants: each with its `command`, and a `log` to write."""
        return self.evidence.wanted

    @property
    def target(self) -> float | None:
        """The target that the answers are for."""
        asked = self.question.target
        return self.evidence.options.get("target") if asked is None else asked

    @property
    def overhead(self) -> float:
        """The share of extra examples that `recommended` accepts."""
        return self.question.overhead

    @property
    def reference_batch(self) -> int:
        """B_ref in `b_overhead`."""
        return self.question.reference_batch

    @property
    def examples_used(self) -> int | None:
        """By the steps and noise samples that the study asked for; None if that is unknown."""
        return self._total(lambda part: part.examples_used(part.runs))

    @property
    def examples_checked(self) -> int | None:
        """By its evaluations of the loss; None if that is unknown."""
        return self._total(lambda part: part.study.get("examples_checked"))

    @property
    def spent(self) -> float | None:
        """What a ladder's runs cost, as a share of the larger run's parameters × data."""
        is_ladder = self.evidence.study.get("kind") == "ladder"
        return spent(self.evidence, self.question) if is_ladder else None

    @property
    def out_of_budget(self) -> bool:
        """Whether `budget` ended the study."""
        return bool(self.evidence.study.get("out_of_budget"))

    @functools.cached_property
    def ramps(self) -> tuple[RampComparison, ...]:
        """The study's ramps, each beside the constant size that does as well."""
        studies = (x for x in self.evidence.parts or [self.evidence] if x.options)
        alike = (study for study in studies if study.has_target(self.question.target))
        return tuple(ramp for study in alike for ramp in comparisons_of(study))

    @functools.cached_property
    def notes(self) -> tuple[str, ...]:
        """What a reader has to know, such as how the input was read."""
        notes, refusal = notes_on(self.evidence), self._outcome[1]
        if refusal:
            notes.append(f"There is no fit: {refusal}.")
        if any(x.basis_of(PilotFit) and x.recommended.value for x in self.groups):
            notes.append(wording.PILOT_ACCURACY)
        return tuple(notes)

    def fit(
        self,
        *,
        target: float | None = None,
        overhead: float | None = None,
        reference_batch: int | None = None,
        multiple_of: int | None = None,
    ) -> Result:
        """The same runs with another question, as `cbs_jax.fit` asks it. None changes nothing."""
        question = self.question.changed(
            target=target,
            overhead=overhead,
            reference_batch=reference_batch,
            multiple_of=multiple_of,
        )
        result, evidence = self, self.evidence.for_target(question.target)
        if (evidence, question) != (self.evidence, self.question):
            result = dataclasses.replace(self, evidence=evidence, question=question)
        if refusal := result._outcome[1]:
            raise InputError(refusal)
        return result

    def export(self, trainer: str, *, devices: int | None = None, label: str | None = None) -> str:
        """The settings of the set-up to run, or of the plan's ramp, as a trainer takes them.

        Args:
          trainer: transformers, lightning, megatron, levanter, maxtext, olmo-core or optax.
          devices: Take the set-up for so many devices instead.
          label: Take that of this one of `groups` instead.

        Examples:
          >>> "every_k_schedule=1" in cbs.plan("results").export("optax")
          True
        """
        check_choice("trainer", trainer, TRAINERS)
        if label is not None:
            check_choice("label", label, [group.label for group in self.groups])
        hardware = self.question.hardware or Hardware()
        has_setups = any(x.setups for own in self.decisions for x in own.answers)
        if devices is not None or not (has_setups or hardware.device_counts):
            count = 1 if devices is None else check_count("devices", devices)
            hardware = dataclasses.replace(hardware, device_counts=(count,), deadline=None)
        answers = [group for group in self._answers if label in (None, group.label)]
        decisions = decide(answers, hardware)
        if not decisions or not all(decision.setup for decision in decisions):
            raise InputError(f"there is no set-up to export: {why_no_setup(decisions, answers)}")
        texts = []
        for setup, answer in ((x.setup, x.answer_for(x.setup)) for x in decisions if x.setup):
            fits = all(warning.kind != "memory unknown" for warning in answer.warnings)
            planned = answer.basis_of(PlannedRamp)
            if planned and not planned.ramp:
                reason = " ".join(wording.warnings_about(answer, "ramp"))
                raise InputError(f"there is no ramp to export, so drop {option('ramp')}. {reason}")
            texts.append(export(trainer, setup, answer.sweep, fits=fits, ramp=planned))
        return "\n\n".join(texts)

    def theory(self, *, epsilon: float | None = None) -> Assessments:
        """Theorem 3.1 on each of `runs`, in their order. ε defaults to each run's measured VI."""
        return assess_all(self.evidence, epsilon)

    def details(self) -> str:
        """The evidence as text: the measurements, the forms and every definition of the answer."""
        return terminal.details(self.groups)

    def tables(self) -> dict[str, ReportTable]:
        """By name, those of its tables that have rows."""
        found = [tables.about_answers(name, self.groups) for name in tables.OF_ANSWERS]
        if self.is_plan:
            found += [
                of_setups(self.groups, time_unit(self.decisions)),
                of_verdicts(self.decisions),
            ]
        # Times and accuracies were recorded at the study's own target, and at no other.
        if self.evidence.has_target(self.question.target):
            found += tables.at_the_target(self.evidence)
        found += [tables.of_ramps(self.ramps), *tables.of_statistics(self.evidence)]
        return {table.name: table for table in found if table.rows}

    def to_dict(self) -> dict[str, Any]:
        """Plain values that strict JSON can hold. A study's runs come without their curves."""
        is_study = bool(self.evidence.options)
        series = self.evidence.series().values()
        named = "examples_used", "examples_checked", "out_of_budget", "finished", "next", "target"
        entries = {
            "groups": list(map(document.of_answer, self.groups)),
            "ramps": list(map(document.of_ramp, self.ramps)),
            "notes": self.notes,
            **{name: getattr(self, name) for name in (*named, "overhead", "reference_batch")},
            "confidence": CONFIDENCE,
            "folder": self.folder and str(self.folder),
            "plan": self.settings.get("plan"),
            "series": [document.of_series(x) for x in series if isinstance(x.objective, Target)],
            "runs": [run.to_dict() for run in self.runs] if is_study else [],
        }
        if self.evidence.study.get("kind") == "ladder":
            entries["spent"] = self.spent
        if self.is_plan:
            entries["winner"] = self.winner
            entries["decisions"] = [document.of_decision(x, self.decisions) for x in self.decisions]
        if pilot := next((x for x in self.groups if x.basis_of(PilotFit)), None):
            entries |= {"meanings": wording.meanings(pilot), "accuracy": wording.PILOT_ACCURACY}
        return dict(plain(entries))

    def to_frame(self, rows: str = "groups") -> pd.DataFrame:
        """A pandas data frame.

        Args:
          rows: "groups" for a row for each answer, "runs" for each run, "setups" for each of a
            plan's, or the name of a table in the report, such as "steps" or "losses".

        Examples:
          >>> cbs.load("results").to_frame("runs").shape[0]
          6
        """
        import pandas as pd

        if rows == "groups":
            return pd.DataFrame(list(map(tables.of_group, self.groups)))
        if rows == "setups":
            setups = (setup for group in self.groups for setup in group.setups)
            return pd.DataFrame(list(map(dataclasses.asdict, setups)))
        if rows == "runs":
            return pd.DataFrame([run.to_dict() for run in self.runs], columns=COLUMNS)
        known = self.tables()
        check_choice("table", rows, ["groups", "runs", *known])
        return pd.DataFrame(known[rows].rows, columns=known[rows].header)

    @property
    def other_ramps(self) -> list[RampComparison]:
        """Those of `ramps` that no answer speaks of already."""
        bases = filter(None, (answer.basis_of(FoundRamp) for answer in self.groups))
        found = {(ramp.label, ramp.steps) for ramp in bases}
        return [ramp for ramp in self.ramps if (ramp.label, ramp.steps) not in found]

    def __str__(self) -> str:
        if self.next and self.folder:
            return queue.as_text(self.next, self.evidence.study["kind"], self.folder)
        if "rungs" in (self.settings.get("plan") or ()):
            return terminal.rungs(self.settings["plan"])
        before = progress_of(self.evidence)
        after = [note for note in self.notes if note not in before]
        answers = [answer for answer in self.groups if answer.is_headline]
        if self.is_plan:
            return terminal.plan(self.decisions, answers, before, after)
        kind, evidence = self.evidence.study.get("kind"), []
        if kind == "scan" and self.evidence.has_target(self.question.target):
            evidence = [
                tables.of_sizes(self.evidence),
                tables.about_answers("losses", self.groups),
            ]
        elif kind not in (None, "scan") and self.examples_used is not None:
            checked = self.examples_checked
            more = f", and its evaluations {checked:,} more" if checked else ""
            after.append(f"The study used {self.examples_used:,} examples{more}.")
            after += [f"Its training cost {self.spent:.2%} of that run."] if self.spent else []
        return terminal.summary(answers, self.other_ramps, before, after, evidence)

    def __repr__(self) -> str:
        answers = [answer for answer in self.groups if answer.is_headline]
        lines = [f"  {answer!r}" for answer in answers[:_MOST_IN_REPR]]
        lines += ["  ..."] if answers[_MOST_IN_REPR:] else []
        state = "" if self.finished else ", unfinished"
        heading = f"Result of {counted(len(self.runs), 'run')}{state}; print it to read more"
        return encodable("\n".join([heading, *lines]))

    def _repr_html_(self) -> str:
        # These classes keep a notebook from reading dollar signs in a label as mathematics.
        return f'<pre class="tex2jax_ignore mathjax_ignore">{html.escape(str(self))}</pre>'

    @functools.cached_property
    def _answers(self) -> Sequence[Answer]:
        return self.analysis(self.evidence, self.question)

    @functools.cached_property
    def _outcome(self) -> tuple[tuple[Answer, ...], str | None, tuple[Decision, ...]]:
        """The answers, why there are none, and any decisions. Runs without a fit are shown too."""
        try:
            answers, hardware = self._answers, self.question.hardware
            decisions = decide(answers, hardware) if hardware else []
        except NoAnswer as reason:
            return (), sentence(reason.caveat), ()
        planned = {x.curves: x for decision in decisions for x in decision.answers}
        groups = (wording.worded(planned.get(answer.curves, answer)) for answer in answers)
        return tuple(groups), None, tuple(decisions)

    def _planned(self) -> Result:
        return dataclasses.replace(self, question=self.question.changed(hardware=Hardware()))

    def _total(self, count: Callable[[Evidence], int | None]) -> int | None:
        counts = list(map(count, self.evidence.parts or [self.evidence]))
        return None if None in counts else sum(filter(None, counts))


def checked_result(source: object) -> Result:
    """`source`, if it is what a function that draws or writes takes."""
    if not isinstance(source, Result):
        raise InputError(
            f"cannot show a {type(source).__name__}; give what cbs_jax.scan, load or fit returns"
        )
    return source
