"""K(b) and N(b) as measured on the grid, with no fit."""

import dataclasses
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from cbs_jax.study.records import Run


@dataclasses.dataclass(frozen=True)
class Cell:
    """The seeds of one optimizer at one batch size."""

    batch_size: int
    runs: tuple[Run, ...]

    @property
    def reached(self) -> bool:
        """Whether every seed did. A mean over just the lucky ones would flatter this size."""
        return all(run.status == "reached" for run in self.runs)

    def mean(self, column: str) -> float | None:
        values = [getattr(run, column) for run in self.runs]
        return None if None in values else statistics.fmean(values)

    @property
    def outcome(self) -> str:
        counts = Counter(run.status for run in self.runs)
        if len(counts) == 1:
            return self.runs[0].status
        return ", ".join(f"{count} {status}" for status, count in counts.items())


@dataclasses.dataclass(frozen=True)
class Series:
    """One optimizer at one rate, across batch sizes."""

    label: str
    cells: tuple[Cell, ...]

    @property
    def runs(self) -> list[Run]:
        return [run for cell in self.cells for run in cell.runs]

    @property
    def best(self) -> Cell | None:
        """Where N is least."""
        reached = (cell for cell in self.cells if cell.reached)
        return min(reached, key=lambda cell: cell.mean("sfo") or 0, default=None)

    @property
    def at_edge(self) -> bool:
        return self.best in (self.cells[0], self.cells[-1])

    def to_dict(self) -> dict[str, Any]:
        size = self.best.batch_size if self.best else None
        return {"label": self.label, "b_star": size, "at_edge": self.at_edge, "summary": str(self)}

    def __str__(self) -> str:
        statuses = {run.status for run in self.runs}
        if (best := self.best) is None:
            cure = "lower the learning rate" if statuses == {"diverged"} else None
            cure = cure or ("finish the scan" if "running" in statuses else None)
            return (
                f"{self.label}: no batch size reached the target with every seed, so there is no "
                f"b⋆; {cure or 'raise the budget, loosen the target or change the rate'}."
            )
        least = best.mean("sfo") or 0
        found = f"{self.label}: of the sizes run, N is least at b⋆ = {best.batch_size}"
        found += f" (N = {least:,.0f})"
        if len(self.cells) == 1:
            return f"{found}, but no other was run; add some to compare."
        if best.mean("steps") == 1:
            return f"{found}, but one step met the target; set a harder one."
        # A run cut short below the least N might still have beaten it.
        if unsure := [
            str(cell.batch_size)
            for cell in self.cells
            if not cell.reached
            and "diverged" not in cell.outcome
            and (cell.mean("sfo") or 0) < least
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


def series_of(runs: Iterable[Run]) -> list[Series]:
    grouped: dict[str, dict[int, list[Run]]] = {}
    for run in runs:
        grouped.setdefault(run.label, {}).setdefault(run.batch_size, []).append(run)
    return [
        Series(label, tuple(Cell(size, _winners(sizes[size])) for size in sorted(sizes)))
        for label, sizes in grouped.items()
    ]


def _winners(runs: Sequence[Run]) -> tuple[Run, ...]:
    """One run for each seed. Of a tuned seed's candidates, that is the first to arrive."""

    def rank(run: Run) -> tuple[bool, bool, int]:
        return run.status != "reached", run.status == "diverged", run.steps

    if runs[0].rate_rule != "tuned":
        return tuple(runs)
    seeds = dict.fromkeys(run.seed for run in runs)
    return tuple(min((run for run in runs if run.seed == seed), key=rank) for seed in seeds)


def table_of(all_series: Sequence[Series]) -> list[list[str]]:
    """A header, then a row for each cell. K and N are means over seeds."""
    rows = [["optimizer", "batch size", "steps K", "examples N", "seconds", "status"]]
    for series in all_series:
        for cell in series.cells:
            bound = "" if cell.reached else ">"
            known = "diverged" not in cell.outcome
            steps, sfo = (f"{bound}{cell.mean(c):,.0f}" if known else "–" for c in ("steps", "sfo"))
            seconds = cell.mean("seconds") if known else None
            time = "–" if seconds is None else f"{bound}{seconds:,.{2 if seconds < 100 else 0}f}"
            status = cell.outcome + (", least N" if cell is series.best else "")
            if cell.runs[0].rate_rule and cell.reached:
                rates = sorted({run.learning_rate or 0 for run in cell.runs})
                status += f", at lr {' or '.join(f'{rate:.3g}' for rate in rates)}"
            rows.append([series.label, str(cell.batch_size), steps, sfo, time, status])
    return rows
