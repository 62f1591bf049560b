"""Which tables a report has. Each begins with a column of labels."""

import statistics
from collections.abc import Iterable, Iterator, Sequence

from cbs_jax.analysis import budget_text
from cbs_jax.analysis.fit import BudgetFit, Fit
from cbs_jax.analysis.results import CONFIDENCE, Estimate
from cbs_jax.core.run import Status
from cbs_jax.report.table import Table, Value
from cbs_jax.results.readings import assess_runs
from cbs_jax.results.scan import ScanResult
from cbs_jax.results.summary import Cell, Series, series_of

_INTERVAL = f"{CONFIDENCE:.0%} from", "to"
_ONLY_REACHED = "Means over the seeds; a dash where any seed did not reach the target."
_MEDIANS = "Each figure is the median over the seeds that have one."
_THEORY = {"vi": "VI", "tight_estimate": "tight VI", "bound": "bound", "C1": "C1", "C2": "C2"}
_THEORY |= {"C3": "C3", "b_star": "b⋆", "tight_b_star": "tight b⋆"}
_STATISTICS = {"sigma2": "mean σ²", "max_sigma2": "largest σ²", "G": "G", "M": "M", "v_star": "v*"}
_STATISTICS |= {"Dist": "Dist", "D": "D", "noise_scale": "noise scale"}


def make_tables(result: ScanResult, fit: Fit) -> dict[str, Table]:
    """By name, those that have a figure to show."""
    series = series_of(result.runs)
    evidence = _of_final_losses(fit) if isinstance(fit, BudgetFit) else _of_fit(fit)
    # Times and accuracies were recorded at the scan's own target, and at no other.
    at_end = _by_batch_size(
        series if fit.target in (None, result.settings["options"]["target"]) else ()
    )
    tables = [_answers(fit), *evidence, *at_end, *_of_statistics(series)]
    return {table.name: table for table in tables if table.rows}


def _cells(estimate: Estimate) -> list[Value]:
    return [estimate.value, *(estimate.interval or (None, None))]


def _answers(fit: Fit) -> Table:
    return Table(
        "answers",
        "Each definition of the critical batch size. At an edge, the truth may lie beyond the "
        "sizes that were run. A dash for the upper end alone means that there is no bound.",
        ["optimizer", "answer", "batch size", *_INTERVAL, "edge"],
        [
            [group.label, name, *_cells(estimate), estimate.edge or ""]
            for group in fit.groups
            for name, estimate in group.answers.items()
            if estimate.value is not None or estimate.interval
        ],
    )


def _of_final_losses(fit: BudgetFit) -> Iterator[Table]:
    columns = [budget_text.columns(group) for group in fit.groups]
    header = list(dict.fromkeys(name for own in columns for name in own))
    yield Table(
        "losses",
        "The final loss at each size's best rate: a mean over seeds, or a dash if any diverged.",
        ["optimizer", *header],
        [
            [group.label, *(own[name][row] if name in own else None for name in header)]
            for group, own in zip(fit.groups, columns, strict=True)
            for row in range(len(group.points))
        ],
        digits=5,
    )


def _of_fit(fit: Fit) -> Iterator[Table]:
    yield Table(
        "steps",
        "Steps and examples to the target: geometric means that allow for the runs that fell "
        "short. Where none got there, K exceeds the last column.",
        ["optimizer", "batch size", "rate", "runs", "reached", "diverged", "K", "N", "K exceeds"],
        [
            [
                *(group.label, p.batch_size, p.learning_rate, p.runs, p.reached, p.diverged),
                *(p.steps, p.examples, p.at_least),
            ]
            for group in fit.groups
            for p in group.points
        ],
    )
    yield Table(
        "fits",
        "The forms of K(b). The residual is the root mean square of log(measured / fitted), and "
        "AIC is counted from the best form's.",
        ["optimizer", "form", "residual", "AIC", "K(b)", "parameters"],
        [
            [
                *(group.label, form.name, form.residual, round(form.score, 1), form.formula),
                ", ".join(f"{name} = {value:.4g}" for name, value in form.parameters.items()),
            ]
            for group in fit.groups
            for form in group.forms
        ],
    )
    yield Table(
        "targets",
        "The answers at looser targets.",
        [
            "optimizer",
            "target",
            "b⋆",
            *(f"b⋆ {end}" for end in _INTERVAL),
            "recommended",
            *_INTERVAL,
        ],
        [
            [group.label, rung.target, *_cells(rung.b_star), *_cells(rung.recommended)]
            for group in fit.groups
            for rung in group.looser_targets
        ],
    )


def _by_batch_size(all_series: Sequence[Series]) -> Iterator[Table]:
    """The paper's Tables 3 to 10: a row for each optimizer and a column for each batch size."""
    sizes = sorted({cell.batch_size for series in all_series for cell in series.cells})
    header = ["optimizer", *(f"b = {size}" for size in sizes)]
    for name, column, scale, digits, what in (
        ("time", "seconds", 1, 3, "Seconds to the target"),
        ("accuracy", "train_accuracy", 100, 4, "Training accuracy at the target, in per cent"),
        ("validation", "validation_accuracy", 100, 4, "Validation accuracy there, in per cent"),
    ):
        rows: list[list[Value]] = []
        for series in all_series:
            means = {cell.batch_size: cell.mean(column) for cell in series.cells if cell.reached}
            values = (means.get(size) for size in sizes)
            rows.append([series.label, *(x if x is None else x * scale for x in values)])
        if any(value is not None for row in rows for value in row[1:]):
            yield Table(name, f"{what}. {_ONLY_REACHED}", header, rows, digits)


def _of_statistics(all_series: Sequence[Series]) -> Iterator[Table]:
    measured: list[list[Value]] = []
    predicted: list[list[Value]] = []
    for series in all_series:
        best = series.best.batch_size if series.best else None
        for cell in series.cells:
            start: list[Value] = [series.label, cell.batch_size]
            if any(values := _medians(_records(cell), _STATISTICS)):
                measured.append([*start, *values])
            if any(values := _medians(assess_runs(cell.runs, None), _THEORY)):
                predicted.append([*start, *values, best])
    yield Table(
        "statistics",
        f"The statistics of whole runs. {_MEDIANS}",
        ["optimizer", "batch size", *_STATISTICS.values()],
        measured,
    )
    yield Table(
        "theory",
        "Theorem 3.1 with measured constants, at a precision equal to the measured VI. The tight "
        f"columns are ours, not the paper's, and are not bounds. {_MEDIANS}",
        ["optimizer", "batch size", *_THEORY.values(), "measured b⋆"],
        predicted,
    )


def _records(cell: Cell) -> list[object]:
    return [run.statistics for run in cell.runs if run.statistics and run.status != Status.DIVERGED]


def _medians(records: Sequence[object], names: Iterable[str]) -> list[float | None]:
    columns = ([getattr(record, name) for record in records] for name in names)
    known = ([value for value in column if value is not None] for column in columns)
    return [statistics.median(values) if values else None for values in known]
