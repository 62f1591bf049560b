"""A scan's outcome, fresh or read from its folder. Nothing here needs JAX."""

import dataclasses
import html
from pathlib import Path
from typing import Any

from cbs_jax.analysis.budget_text import loss_table
from cbs_jax.analysis.fit import BudgetFit, Fit, RampAdvice
from cbs_jax.analysis.results import GroupFit
from cbs_jax.core.options import DEFAULT_OVERHEAD
from cbs_jax.core.ramp import Ramp
from cbs_jax.core.run import Run, Status, constant, plain
from cbs_jax.errors import InputError
from cbs_jax.results import notes, readings
from cbs_jax.results.objections import without_doubtful_answers
from cbs_jax.results.ramps import comparisons_of
from cbs_jax.results.summary import series_of, table_of
from cbs_jax.text import align, encodable
from cbs_jax.theory import Assessment


@dataclasses.dataclass(frozen=True, repr=False)
class ScanResult:
    """The runs of a scan, its resolved settings, and its folder if it has one.

    Examples:
      >>> result = cbs.load("results")
      >>> result.finished, result.settings["options"]["target"]
      (True, 0.008)
    """

    runs: list[Run]
    settings: dict[str, Any]
    folder: Path | None = None

    @property
    def finished(self) -> bool:
        """Whether every run has ended, and a search or tuning has no more to choose."""
        running = any(run.status == Status.RUNNING for run in self.runs)
        return not (running or self.settings.get("unfinished"))

    def fit(
        self,
        *,
        target: float | None = None,
        overhead: float | None = None,
        reference_batch: int = 256,
        multiple_of: int | None = None,
    ) -> Fit:
        """The batch size to train with, and how sure that is. `target` may be a looser one.

        The overhead and the multiple are by default the study's own.
        """
        return fit_of(self, target, overhead, reference_batch, multiple_of)

    def theory(self, *, epsilon: float | None = None) -> list[Assessment]:
        """Theorem 3.1 on each of `runs`, in their order. ε defaults to each run's measured VI."""
        return readings.assess_runs(self.runs, epsilon)

    def to_dict(self) -> dict[str, Any]:
        """The result as strict JSON data, without its curves."""
        fit = fit_if_possible(self)
        document = {
            "finished": self.finished,
            "folder": self.folder and str(self.folder),
            "plan": self.settings["plan"],
            "runs": [run.to_dict() for run in self.runs],
            "series": [series.to_dict() for series in series_of(self.runs)],
            "groups": [group.to_dict() for group in fit.groups],
            "ramps": [found.to_dict() for found in fit.ramps],
            "notes": notes_on(self),
        }
        return dict(plain(document | ({"series": []} if has_fixed_budget(self) else {})))

    def __repr__(self) -> str:
        fit = fit_if_possible(self, looser_targets=False)
        if isinstance(fit, BudgetFit):
            table = "\n".join(line for group in fit.groups for line in loss_table(group)).rstrip()
        else:
            table = align(table_of(series_of(self.runs)), right=range(1, 5))
        return encodable("\n\n".join(filter(None, [self._answer(fit), table])))

    def _repr_html_(self) -> str:
        # These classes keep a notebook from reading dollar signs in a label as mathematics.
        return f'<pre class="tex2jax_ignore mathjax_ignore">{html.escape(str(self))}</pre>'

    def _answer(self, fit: Fit) -> str:
        """An unfinished scan's missing runs may move any answer, so it prints only its notes."""
        return str(
            fit if self.finished else dataclasses.replace(fit, groups=(), ramps=(), ramp_advice=())
        )


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class SearchResult(ScanResult):
    """The runs that a search chose. Print it to read the answer.

    Attributes:
      overhead: The share of extra examples that its answer accepts.
      examples_used: By every step and probe that the search asked for; checks are not counted.
      examples_checked: By the checks of the loss in those runs.
      out_of_budget: Whether `budget` ended it.

    Examples:
      >>> found = cbs.search(problem, "sgd", batch_sizes=[4, 32], target=0.05, budget=1)
      >>> found.out_of_budget, found.examples_used
      (True, 0)
    """

    overhead: float
    examples_used: int
    out_of_budget: bool
    examples_checked: int = 0

    @property
    def groups(self) -> tuple[GroupFit, ...]:
        """The answers, as in `fit()`."""
        return self.fit().groups

    def to_dict(self) -> dict[str, Any]:
        """The fit and the runs, as strict JSON data."""
        names = "examples_used", "examples_checked", "out_of_budget", "finished"
        runs = {
            "folder": self.folder and str(self.folder),
            "runs": [x.to_dict() for x in self.runs],
        }
        return dict(plain(self.fit().to_dict() | {x: getattr(self, x) for x in names} | runs))

    def __repr__(self) -> str:
        return f"{fit_of(self, looser_targets=False)}\n\n{self._cost()}"

    def _cost(self) -> str:
        if self.finished:
            used, checked = self.examples_used, self.examples_checked
            checks = f", and its checks {checked:,} more" if checked else ""
            return f"The search used {used:,} examples{checks}."
        return (
            f"The search is unfinished after {self.examples_used:,} examples, so this is not its "
            "answer yet; repeat it to go on."
        )


def fit_of(
    result: ScanResult,
    target: float | None = None,
    overhead: float | None = None,
    reference_batch: int = 256,
    multiple_of: int | None = None,
    *,
    looser_targets: bool = True,
) -> Fit:
    """`result.fit()`, where the looser targets, which take most of its time, can be left out."""
    options = result.settings["options"]
    own_overhead = options.get("overhead", DEFAULT_OVERHEAD)
    overhead = own_overhead if overhead is None else overhead
    fit = _fit_of_constants(result, target, overhead, reference_batch, multiple_of, looser_targets)
    fit = without_doubtful_answers(fit, constant(result.runs))
    # Ramps are compared at the scan's own target alone.
    if target not in (None, options["target"]):
        return fit
    advice = result.settings.get("ramp_advice", {}) if overhead == own_overhead else {}
    length = result.settings["problem"].get("tokens_per_example")
    return dataclasses.replace(
        fit,
        ramps=tuple(comparisons_of(result.runs, result.settings)),
        ramp_advice=tuple(
            RampAdvice(label, x["recommendation"], Ramp(x["ramp"], tokens_per_example=length))
            for label, x in advice.items()
        ),
    )


def _fit_of_constants(
    result: ScanResult,
    target: float | None,
    overhead: float,
    reference_batch: int,
    multiple_of: int | None,
    looser_targets: bool,
) -> Fit:
    runs, settings, notes = constant(result.runs), result.settings, notes_on(result)
    question = readings.question_of(settings, target, overhead, multiple_of)
    if has_fixed_budget(result):
        tokens = settings["problem"].get("tokens_per_example")
        return readings.fit_fixed_runs(runs, tokens, target, question, notes)
    if not runs and (result.runs or isinstance(result, SearchResult)):
        target = settings["options"]["target"] if target is None else target
        return Fit((), target, overhead, reference_batch, tuple(notes))
    return readings.fit_runs(
        runs,
        settings["options"],
        question,
        target,
        looser_targets=looser_targets,
        searched=settings.get("searched", False),
        reference_batch=reference_batch,
        notes=notes,
    )


def fit_if_possible(result: ScanResult, *, looser_targets: bool = True) -> Fit:
    """A scan can be too large to fit, and its runs are still worth showing."""
    if "options" not in result.settings:  # Its runs were put together by hand.
        return Fit((), None, 0.2, 256, ())
    try:
        return fit_of(result, looser_targets=looser_targets)
    except InputError as error:
        return Fit((), None, 0.2, 256, (*notes_on(result), f"There is no fit: {error}."))


def has_fixed_budget(result: ScanResult) -> bool:
    """Whether the runs are judged by their final losses, and not by their steps to a target."""
    return result.settings.get("options", {}).get("target", 0) is None


def notes_on(result: ScanResult) -> list[str]:
    """What a reader of the runs has to know, in sentences."""
    return list(notes.notes_on(result.runs, result.settings))
