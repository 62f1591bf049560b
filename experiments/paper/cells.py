"""The small studies, as one cell of medians over the seeds for each setting."""

import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import cbs_jax as cbs
from cbs_jax.core.run import grouped
from cbs_jax.report.assessments import assess


class Cell(NamedTuple):
    settings: dict[str, Any]  # "optimizer", "rate" and the hyperparameters.
    steps: float  # Infinite if most seeds fell short.
    loss: float
    vi: float
    bound: float


def cells_of(result: cbs.Result) -> list[Cell]:
    cells = []
    ended = [run for run in result.runs if run.status != "running"]
    for runs in grouped(ended, lambda run: run.series).values():
        first = runs[0]
        assessed = [assess(run) for run in runs]
        cells.append(
            Cell(
                {"optimizer": first.optimizer, "rate": first.learning_rate} | first.hyperparameters,
                _median(run.steps if run.status == "reached" else None for run in runs),
                _median(run.train_loss for run in runs),
                _median(each.vi for each in assessed),
                _median(each.bound for each in assessed),
            )
        )
    return cells


def pairs(
    cells: Sequence[Cell], before: dict[str, Any], after: dict[str, Any]
) -> Iterator[tuple[Cell, Cell]]:
    """Cells that differ only in the settings named, as far as their optimizer has them."""

    def has(cell: Cell, wanted: dict[str, Any]) -> bool:
        shared = wanted.keys() & cell.settings.keys()
        return bool(shared) and all(cell.settings[name] == wanted[name] for name in shared)

    def rest(cell: Cell) -> dict[str, Any]:
        return {name: x for name, x in cell.settings.items() if name not in before | after}

    for old in (cell for cell in cells if has(cell, before)):
        yield from ((old, new) for new in cells if has(new, after) and rest(new) == rest(old))


def _median(values: Iterable[float | None]) -> float:
    return statistics.median(math.inf if value is None else value for value in values)
