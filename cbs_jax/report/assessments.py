"""Theorem 3.1 on the runs of a study: as values, as JSON and as text."""

from __future__ import annotations

import dataclasses
import textwrap
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from cbs_jax import theory
from cbs_jax.analysis.points import cheapest_point, points_of
from cbs_jax.core.evidence import Evidence
from cbs_jax.core.run import REPORTED, Run, Status, plain
from cbs_jax.errors import check_number, option
from cbs_jax.text import align, counted, printable

if TYPE_CHECKING:
    import pandas as pd

_SETUP = "run_id", "optimizer", "learning_rate", "hyperparameters", "batch_size", "ramp", "seed"
_INPUTS = {"sigma2": "σ²", "G": "G", "M": "M", "v_star": "v*", "v_star_positive": "least v>0"}
_INPUTS |= {"Dist": "Dist", "D": "D", "d": "d", "initial_distance": "‖θ1−θ‖"}
_INPUTS |= {"breach_share": "breaks (2)"}
_RESULTS = {"steps": "K", "C1": "C1", "C2": "C2", "C3": "C3", "vi": "VI", "bound": "bound"}
_RESULTS |= {"tight_estimate": "tight VI", "epsilon": "ε", "b_star": "b⋆"}
_RESULTS |= {"tight_b_star": "tight b⋆", "b_star_measured": "measured b⋆"}
_SLACK = "What each step of the paper's proof adds to the tight estimate"


class Assessments(list[theory.Assessment]):
    """A list with an `Assessment` for each run of a study. Print it to read them."""

    def __init__(self, assessments: Iterable[theory.Assessment], evidence: Evidence) -> None:
        super().__init__(assessments)
        self._evidence = evidence

    def to_rows(self) -> list[dict[str, Any]]:
        """Each run beside its assessment and its optimizer's measured b⋆, as JSON data."""
        measured = {}
        for label, sweep in self._evidence.series().items():
            points = points_of(sweep)
            cheapest = cheapest_point(points)
            measured[label] = (
                (cheapest.batch_size, cheapest in (points[0], points[-1]))
                if cheapest
                else (None, False)
            )
        rows = []
        for run, assessment in zip(self._evidence.runs, self, strict=True):
            row = {name: getattr(run, name) for name in (*_SETUP, "status", "steps")}
            row |= dataclasses.asdict(assessment)
            for name in "v_star_positive", "eps", "breach_share":
                row["inputs"][name] = getattr(run.statistics, name, None)
            size, at_edge = measured.get(run.series, (None, False))
            row |= {"b_star_measured": size, "b_star_measured_at_edge": at_edge}
            fields = dataclasses.fields(run.statistics) if run.statistics else ()
            shown = {x.name: getattr(run.statistics, x.name) for x in fields if x.repr}
            rows.append(plain(row | {"statistics": shown or None}))
        return rows

    def to_frame(self) -> pd.DataFrame:
        """A pandas data frame with a row for each run."""
        import pandas as pd

        return pd.json_normalize(self.to_rows())

    def __str__(self) -> str:
        runs = self._evidence.runs
        by_series: dict[str, list[dict[str, Any]]] = {}
        for run, row in zip(runs, self.to_rows(), strict=True):
            if not run.ramp:
                by_series.setdefault(run.series, []).append(row)
        parts = [_section(label, rows) for label, rows in by_series.items()]
        if any(run.ramp for run in runs):
            parts.append("Ramps are left out, since the theorem is about one batch size.")
        parts.append("The tight columns are ours, not the paper's. They are estimates, not bounds.")
        return "\n\n".join(parts)

    def __repr__(self) -> str:
        bounds = sum(assessment.bound is not None for assessment in self)
        return (
            f"Assessments of {counted(len(self), 'run')}, {bounds} with a bound; print to read them"
        )


def assess_all(evidence: Evidence, epsilon: float | None) -> Assessments:
    if epsilon is not None:
        check_number(option("epsilon"), epsilon, above=0)
    return Assessments((assess(run, epsilon) for run in evidence.runs), evidence)


def assess(run: Run, epsilon: float | None = None) -> theory.Assessment:
    """The theorem on one run, or the reason why it does not apply."""
    if run.stopping_rule in (REPORTED, ""):
        reason = "Your own trainer reports no gradients, from which the theorem's constants come."
    elif run.ramp:
        reason = "The run has a ramp, and the theorem is about one batch size."
    elif run.diverged:
        reason = "The run diverged, so its iterates are not bounded as the theorem assumes."
    elif run.status in (Status.RUNNING, Status.STOPPED):
        reason = "The run has not ended, so it has no last iterate yet."
    elif run.statistics is None:
        reason = "The run was trained with statistics switched off."
    else:
        return theory.assess(run.statistics, epsilon=epsilon)
    return theory.Assessment(inputs=theory.Inputs(), notes=(reason,))


def _section(label: str, rows: list[dict[str, Any]]) -> str:
    # A search lists its runs in the order that it chose them.
    rows = sorted(rows, key=lambda row: (row["batch_size"], row["seed"]))

    def table(title: str, columns: dict[str, str], part: str | None = None) -> str:
        lines = [["b", "seed", *columns.values()]]
        for row in rows:
            values = map((row[part] if part else row).get, columns)
            lines.append(list(map(_number, (row["batch_size"], row["seed"], *values))))
        return f"{title}\n{textwrap.indent(align(lines, range(len(lines[0]))), '  ')}"

    parts = [printable(label), table("Measured inputs", _INPUTS, "inputs")]
    parts.append(table("Theorem 3.1", _RESULTS))
    if steps := {step: step for row in rows for step in row["slack"]}:
        parts.append(table(_SLACK, steps, "slack"))
    sizes: dict[str, dict[int, None]] = {}
    for row in rows:
        for note in row["notes"]:
            sizes.setdefault(note, {})[row["batch_size"]] = None
    parts += [f"  b = {', '.join(map(str, where))}: {note}" for note, where in sizes.items()]
    if rows[0]["b_star_measured_at_edge"]:
        parts.append("  The measured b⋆ is at the edge of the grid.")
    return "\n".join(parts)


def _number(value: float | None) -> str:
    if value is None:
        return "–"
    return f"{value:,}" if isinstance(value, int) else f"{value:.3g}"
