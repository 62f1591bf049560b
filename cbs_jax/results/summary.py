"""K(b) and N(b) as measured on the grid: the points that the fit starts from."""

import dataclasses
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from cbs_jax.analysis.advice import AFTER_DIVERGING
from cbs_jax.analysis.observations import Curve, Observation
from cbs_jax.analysis.results import Point
from cbs_jax.analysis.sample import summarise_sizes
from cbs_jax.core.ramp import Ramp, as_text
from cbs_jax.core.run import Run, Status, constant, describe

_SPOILT = Status.DIVERGED, Status.FAILED


def observation_of(run: Run) -> Observation:
    """A run as the fit reads it. Under accumulation, its batch and steps are those of updates."""
    curve, parts = run.curve, run.accumulation or 1
    # Steps after the end of its schedule say nothing of how many a run needs.
    steps = run.schedule_end or run.steps
    return Observation(
        batch_size=run.batch_size * parts,
        steps=None if run.status == Status.FAILED else steps // parts,
        reached=run.status == Status.REACHED,
        group={"optimizer": describe(run.optimizer, run.hyperparameters, run.rate_rule)},
        learning_rate=run.learning_rate,
        seed=run.seed,
        seconds=run.seconds,
        curve=Curve(curve["steps"] / parts, curve["value"], curve["error"]) if curve else None,
        diverged=run.status == Status.DIVERGED,
        stopped=run.status == Status.STOPPED,
        rate_varies=run.rate_rule is not None,
        hyperparameters=run.own_hyperparameters,
    )


@dataclasses.dataclass(frozen=True)
class Cell:
    """The seeds of one optimizer at one batch size."""

    point: Point
    runs: tuple[Run, ...]

    @property
    def batch_size(self) -> int:
        return self.point.batch_size

    @property
    def reached(self) -> bool:
        """Whether every seed did. A mean over just the lucky ones would flatter this size."""
        return all(run.status == Status.REACHED for run in self.runs)

    def mean(self, column: str) -> float | None:
        values = [getattr(run, column) for run in self.runs]
        return None if None in values else statistics.fmean(values)

    @property
    def outcome(self) -> str:
        return _outcome(self.runs)


@dataclasses.dataclass(frozen=True)
class Series:
    """One optimizer at one rate, across constant batch sizes, and with any ramps."""

    label: str
    cells: tuple[Cell, ...]
    ramps: dict[Ramp, tuple[Run, ...]] = dataclasses.field(default_factory=dict)

    @property
    def runs(self) -> list[Run]:
        cells = [cell.runs for cell in self.cells]
        return [run for own in (*cells, *self.ramps.values()) for run in own]

    @property
    def best(self) -> Cell | None:
        """Where N is least."""
        reached = (cell for cell in self.cells if cell.point.steps)
        # Examples that differ by rounding alone are equal, and the smaller size wins.
        return min(reached, key=lambda cell: float(f"{cell.point.examples:.9g}"), default=None)

    @property
    def at_edge(self) -> bool:
        return self.best in (*self.cells[:1], *self.cells[-1:])

    def to_dict(self) -> dict[str, Any]:
        size = self.best.batch_size if self.best else None
        return {"label": self.label, "b_star": size, "at_edge": self.at_edge, "summary": str(self)}

    def __str__(self) -> str:
        statuses = {run.status for run in constant(self.runs)}
        if not statuses:
            return f"{self.label}: only ramps were run, so there is no b⋆."
        if (best := self.best) is None:
            cure = "raise the budget, loosen the target or change the rate"
            if statuses == {Status.DIVERGED}:
                cure = AFTER_DIVERGING
            elif Status.RUNNING in statuses:
                cure = "finish the scan"
            return f"{self.label}: no batch size reached the target, so there is no b⋆; {cure}."
        least = best.point.examples or 0
        found = f"{self.label}: of the sizes run, N is least at b⋆ = {best.batch_size}"
        found += f" (N = {least:,.0f})"
        if len(self.cells) == 1:
            return f"{found}, but no other was run; add some to compare."
        if best.point.steps == 1:
            return f"{found}, but one step met the target; set a harder one."
        # A run cut short below the least N might still have beaten it.
        if unsure := [
            str(cell.batch_size)
            for cell in self.cells
            if not cell.point.steps
            and not cell.point.diverged
            and cell.batch_size * (cell.point.at_least or 0) < least
        ]:
            found += f", though b = {', '.join(unsure)} ended too early to rule out"
        if not self.at_edge:
            return f"{found}."
        side = "smaller" if best is self.cells[0] else "larger"
        if best.batch_size == 1:
            return (
                f"{found}, at the edge of the grid: N only rises from the smallest size there is."
            )
        return f"{found}, at the edge of the grid; the true minimum may lie at a {side} size."


def series_label(run: Run) -> str:
    """The run's label, with its budget if that is fixed."""
    if not run.fixed_examples:
        return run.label
    return f"{run.label} on {run.fixed_examples / (run.shortened_by or 1):,.0f} examples"


def series_of(runs: Iterable[Run]) -> list[Series]:
    grouped: dict[str, dict[Any, list[Run]]] = {}
    for run in runs:
        size = run.ramp or run.batch_size * (run.accumulation or 1)
        grouped.setdefault(series_label(run), {}).setdefault(size, []).append(run)
    all_series = []
    for label, sizes in grouped.items():
        ramps = {x: _winners(sizes.pop(x)) for x in list(sizes) if isinstance(x, Ramp)}
        winners = {size: _winners(sizes[size]) for size in sorted(sizes)}
        sample = summarise_sizes({b: list(map(observation_of, x)) for b, x in winners.items()})
        all_series.append(Series(label, tuple(map(Cell, sample.points, winners.values())), ramps))
    return all_series


def _winners(runs: Sequence[Run]) -> tuple[Run, ...]:
    """One run for each seed. Of tuned candidates, that is the first to arrive, or the lowest."""

    def rank(run: Run) -> tuple[bool, bool, float]:
        if run.status == Status.COMPLETED:
            return False, False, run.final_loss or 0
        return run.status != Status.REACHED, run.status in _SPOILT, run.steps

    if runs[0].rate_rule != "tuned":
        return tuple(runs)
    seeds = dict.fromkeys(run.seed for run in runs)
    return tuple(min((run for run in runs if run.seed == seed), key=rank) for seed in seeds)


def table_of(all_series: Sequence[Series]) -> list[list[str]]:
    """A header, then a row for each cell. K and N are geometric means over seeds."""
    rows = [["optimizer", "batch size", "steps K", "examples N", "seconds", "status"]]
    for series in all_series:
        for cell in series.cells:
            point = cell.point
            bound, count = ("", point.steps) if point.steps else (">", point.at_least or 0)
            known = point.steps or not (point.diverged or cell.outcome == Status.FAILED)
            steps, sfo = (
                f"{bound}{x:,.0f}" if known else "–" for x in (count, count * cell.batch_size)
            )
            seconds = point.seconds if point.steps else cell.mean("seconds") if known else None
            time = "–" if seconds is None else f"{bound}{seconds:,.{2 if seconds < 100 else 0}f}"
            status = cell.outcome + (", least N" if cell is series.best else "")
            if cell.runs[0].rate_rule and cell.reached:
                rates = sorted({run.learning_rate or 0 for run in cell.runs})
                status += f", at lr {' or '.join(f'{rate:.3g}' for rate in rates)}"
            rows.append([series.label, str(cell.batch_size), steps, sfo, time, status])
        rows += (_ramp_row(series.label, *each) for each in series.ramps.items())
    return rows


def _ramp_row(label: str, ramp: Ramp, runs: Sequence[Run]) -> list[str]:
    """A row of `table_of` for a ramp, whose figures are bounds unless every seed arrived."""
    bound = "" if all(run.status == Status.REACHED for run in runs) else ">"
    steps, sfo, seconds = ([getattr(x, name) for x in runs] for name in ("steps", "sfo", "seconds"))
    counts = (f"{bound}{statistics.geometric_mean(x) if all(x) else 0:,.0f}" for x in (steps, sfo))
    time = "–" if None in seconds else f"{bound}{statistics.fmean(seconds):,.2f}"
    name = text if len(text := as_text(ramp)) <= 30 else f"{text[:14]}…{text[-15:]}"
    return [label, name, *counts, time, _outcome(runs)]


def _outcome(runs: Sequence[Run]) -> str:
    counts = Counter(run.status for run in runs)
    if len(counts) == 1:
        return runs[0].status
    return ", ".join(f"{count} {status}" for status, count in counts.items())
