"""The tables of a result, which the terminal, the page, the files and `to_frame` all show.

Each function gives the rows about one answer or series, as dicts from a column to its value.
"""

import collections
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence

from cbs_jax.analysis.final_loss import LossFit
from cbs_jax.analysis.laws.predicting import LawFit
from cbs_jax.analysis.pilots import PilotFit
from cbs_jax.analysis.points import cheapest_point, points_of, summarise
from cbs_jax.analysis.ramps import FoundRamp, RampComparison
from cbs_jax.analysis.steps import StepsFit
from cbs_jax.core.answer import Answer
from cbs_jax.core.curves import CONFIDENCE, Estimate
from cbs_jax.core.evidence import Evidence
from cbs_jax.core.objective import Target
from cbs_jax.core.ramp import Ramp, as_text
from cbs_jax.core.run import Run, Status, grouped
from cbs_jax.core.sweep import Sweep
from cbs_jax.report import wording
from cbs_jax.report.assessments import assess
from cbs_jax.report.table import ReportTable, Row
from cbs_jax.text import number

_FROM = f"{CONFIDENCE:.0%} from"
_ONLY_REACHED = "Means over the seeds; a dash where any seed did not reach the target."
_MEDIANS = "Each figure is the median over the seeds that have one."
_THEORY = {"vi": "VI", "tight_estimate": "tight VI", "bound": "bound", "C1": "C1", "C2": "C2"}
_THEORY |= {"C3": "C3", "b_star": "b⋆", "tight_b_star": "tight b⋆"}
_STATISTICS = {"sigma2": "mean σ²", "max_sigma2": "largest σ²", "G": "G", "M": "M", "v_star": "v*"}
_STATISTICS |= {"Dist": "Dist", "D": "D", "noise_scale": "noise scale"}


def _estimate(name: str, estimate: Estimate, prefix: str = "") -> Row:
    low, high = estimate.interval or (None, None)
    return {name: estimate.value, f"{prefix}{_FROM}": low, f"{prefix}to": high}


def _steps(answer: Answer) -> Iterator[Row]:
    cheapest = cheapest_point(answer.points)
    least = cheapest.examples_at_least if cheapest else 1
    for point in answer.points if answer.basis_of(StepsFit) else ():
        yield {
            "batch size": point.batch_size,
            "rate": point.learning_rate,
            "runs": point.runs,
            "reached": point.reached,
            "diverged": point.diverged,
            "K": point.steps,
            "N": point.examples,
            "K exceeds": point.at_least,
            "N / least": point.examples and point.examples / least,
            "seconds": point.seconds,
        }


def _losses(answer: Answer) -> Iterator[Row]:
    length = answer.sweep.tokens_per_example
    for point in answer.points if answer.basis_of(LossFit) else ():
        setup = {
            "batch size": point.batch_size,
            "in tokens": length and length * point.batch_size,
            "steps": point.steps,
            "rate": point.learning_rate,
            "runs": point.runs,
        }
        known: Row = {name: value for name, value in setup.items() if value}
        yield known | {"final loss": point.final_loss, "above least": point.above_least}


def _predicted(answer: Answer) -> Iterator[Row]:
    pilot = answer.basis_of(PilotFit)
    for size, steps in pilot.steps.items() if pilot else ():
        yield {"batch size": size, **_estimate("predicted K", steps)}


def _estimates(answer: Answer) -> Iterator[Row]:
    estimates = answer.estimates
    if answer.basis_of(PilotFit):
        estimates |= {name: Estimate(getattr(answer, name)) for name in wording.PILOT_MEANINGS}
    for name, estimate in estimates.items():
        if estimate.value is not None or estimate.interval:
            row: Row = {"answer": name, **_estimate("batch size", estimate)}
            yield row | {"edge": estimate.edge or "", "meaning": wording.meanings(answer)[name]}


def _forms(answer: Answer) -> Iterator[Row]:
    for form in answer.forms if answer.basis_of(StepsFit) else ():
        yield {
            "form": form.name,
            "residual": form.residual,
            "AIC": round(form.score, 1),
            "K(b)": form.formula,
            "parameters": ", ".join(f"{name} = {x:.4g}" for name, x in form.parameters.items()),
        }


def _targets(answer: Answer) -> Iterator[Row]:
    for level in answer.looser_targets if answer.basis_of(StepsFit) else ():
        yield {
            "target": level.target,
            **_estimate("b⋆", level.b_star, prefix="b⋆ "),
            **_estimate("recommended", level.recommended),
        }


def _law(answer: Answer) -> Iterator[Row]:
    if not (answer.basis_of(LawFit) and answer.law):
        return
    for name, estimate in (answer.estimates | {"learning_rate": answer.learning_rate}).items():
        row: Row = {"answer": name, **_estimate("predicted", estimate)}
        for variable, exponent in answer.law.exponents.get(name, {}).items():
            low, high = exponent.interval
            column = f"exponent in {variable.replace('_', ' ')}"
            row[column] = f"{exponent.value:z.2f} ({low:z.2f} to {high:z.2f})"
        if estimate.value:
            yield row


def _backtest(answer: Answer) -> Iterator[Row]:
    for sweep in answer.backtest.sweeps if answer.basis_of(LawFit) and answer.law else ():
        rows: list[Row] = [
            {"answer": name, "predicted": x.predicted, "measured": x.measured, "error": x.error}
            for name, x in sweep.answers.items()
        ]
        regret = None if sweep.regret is None else f"{sweep.regret:.2%}"
        yield from ({"held out": str(sweep.scale), **x, "regret": regret} for x in rows or [{}])


def _sweeps(answer: Answer) -> Iterator[Row]:
    for own in answer.sweeps if answer.basis_of(LawFit) else ():
        sizes = wording.span((own.measured[0].batch_size, own.measured[-1].batch_size))
        row: Row = {"sweep": str(own.scale), "runs": len(own.sweep.runs), "sizes": sizes}
        names = (name for name in answer.law.exponents if name in own.answer.estimates)
        yield row | {f"its own {name}": own.answer.estimates[name].value for name in names}


def _surfaces(answer: Answer) -> Iterator[Row]:
    for form in answer.law.forms if answer.basis_of(LawFit) and answer.law else ():
        weight = f"{form.weight:.0%}"
        yield {
            "form": form.name,
            "formula": form.formula,
            "weight": weight,
            "median miss": form.residual,
        }


# By name, each table's rows and its caption.
OF_ANSWERS: dict[str, tuple[Callable[[Answer], Iterable[Row]], str]] = {
    "steps": (
        _steps,
        "Steps and examples to the target: geometric means that allow for runs that fell short.",
    ),
    "losses": (
        _losses,
        "The final loss at each size's best rate: a mean over seeds, or a dash if any diverged.",
    ),
    "predicted": (_predicted, "The steps that the pilot predicts; a dash where out of reach."),
    "law": (_law, "The prediction, and the exponents of its law with their intervals."),
    "backtest": (_backtest, "The error is the prediction over what the sweep itself shows."),
    "answers": (
        _estimates,
        "Each definition of the critical batch size. At an edge, the truth may lie beyond the "
        "sizes that were run. A dash for the upper end alone means that there is no bound.",
    ),
    "fits": (
        _forms,
        "The forms of K(b). The residual is the root mean square of log(measured / fitted), and "
        "AIC is counted from the best form's.",
    ),
    "targets": (_targets, "The answers at looser targets."),
    "sweeps": (_sweeps, "Each sweep, with what a fit says of it alone."),
    "surfaces": (_surfaces, "The forms across scales, with their shares in the answers."),
}


def about_answers(name: str, answers: Sequence[Answer]) -> ReportTable:
    """The table of that name, which may have no rows."""
    rows_of, caption = OF_ANSWERS[name]
    rows = [{"optimizer": answer.label} | row for answer in answers for row in rows_of(answer)]
    return ReportTable.of(name, caption, rows, digits=5 if name == "losses" else 3)


def of_group(answer: Answer) -> Row:
    """An answer as one row of a data frame."""
    use = answer.use or {"batch_size": None, "learning_rate": None}
    row: Row = {"label": answer.label, "use": use["batch_size"]}
    row["learning_rate"] = use["learning_rate"]
    if found := answer.basis_of(FoundRamp):
        row["ramp"] = as_text(found.ramp) if found.ramp and found.wins else None
    for name, estimate in answer.estimates.items():
        low, high = estimate.interval or (None, None)
        row |= {name: estimate.value, f"{name}_low": low, f"{name}_high": high}
    return row | {"recommendation": answer.recommendation}


def of_ramps(ramps: Sequence[RampComparison]) -> ReportTable:
    rows: list[Row] = [
        {
            "optimizer": found.label,
            "ramp": as_text(found.ramp) if found.ramp else None,
            "seeds": found.seeds,
            "steps": found.steps,
            "loss": found.loss,
            "equal constant size": found.constant.batch_size if found.constant else None,
            **_estimate("share of steps saved", found.steps_saved),
        }
        for found in ramps
    ]
    return ReportTable.of("ramps", "Each ramp beside the constant size that does as well.", rows)


def doublings(answer: Answer) -> ReportTable:
    def percent(share: float) -> str:
        return f"{round(100 * share)}%"

    rows: list[Row] = []
    for size, saved, examples, loss in answer.doublings:
        row: Row = {"doubling": f"{size} to {2 * size}", "steps saved": percent(saved)}
        if examples is None:
            rows.append(row | {"loss added": f"{loss:.2g}"})
        else:
            rows.append(row | {"examples added": percent(examples)})
    return ReportTable.of("doublings", "", rows)


def of_sizes(evidence: Evidence) -> ReportTable:
    """A row for each size and ramp of a study to a target, with how its runs ended."""
    ramps = grouped((run for run in evidence.runs if run.ramp), lambda x: (x.series, x.ramp))
    rows = [row for sweep in _series_to_target(evidence) for row in _sizes(sweep)]
    rows += [_ramp(runs) for runs in ramps.values() if not runs[0].fixed_examples]
    return ReportTable.of("series", "K and N are geometric means over the seeds.", rows)


def _series_to_target(evidence: Evidence) -> list[Sweep]:
    return [sweep for sweep in evidence.series().values() if isinstance(sweep.objective, Target)]


def _sizes(sweep: Sweep) -> Iterator[Row]:
    points = points_of(sweep)
    cheapest = cheapest_point(points)
    for point, runs in zip(points, sweep.best_runs.values(), strict=True):
        status = _outcome(runs) + (", least N" if point is cheapest else "")
        if sweep.rate_varies and all(run.reached for run in runs):
            rates = sorted({run.learning_rate or 0 for run in runs})
            status += f", at lr {' or '.join(f'{rate:.3g}' for rate in rates)}"
        bound, steps = ("", point.steps) if point.steps else (">", point.at_least or 0)
        is_known = point.steps or not (point.diverged or _outcome(runs) == Status.FAILED)
        seconds = point.seconds if point.steps else _mean(runs, "seconds")
        figures = (steps, steps * point.batch_size, seconds) if is_known else (None, None, None)
        yield _series_row(sweep.label, str(point.batch_size), bound, figures, status)


def _ramp(runs: Sequence[Run]) -> Row:
    """Its figures are bounds unless every seed reached the target."""
    runs = Sweep(Target(), runs, rate_varies=runs[0].rate_rule == "tuned").at_best_rate(runs)
    bound = "" if all(run.reached for run in runs) else ">"
    steps, examples = (
        statistics.geometric_mean(counts) if all(counts) else 0
        for counts in ([run.steps for run in runs], [run.sfo for run in runs])
    )
    assert isinstance(runs[0].ramp, Ramp)
    text = as_text(runs[0].ramp)
    name = text if len(text) <= 30 else f"{text[:14]}…{text[-15:]}"
    figures = steps, examples, _mean(runs, "seconds")
    return _series_row(runs[0].series, name, bound, figures, _outcome(runs))


def _series_row(
    label: str, size: str, bound: str, figures: Sequence[float | None], status: str
) -> Row:
    steps, examples, seconds = figures
    return {
        "optimizer": label,
        "batch size": size,
        "steps K": steps if steps is None else f"{bound}{steps:,.0f}",
        "examples N": examples if examples is None else f"{bound}{examples:,.0f}",
        "seconds": seconds if seconds is None else f"{bound}{number(seconds)}",
        "status": status,
    }


def _outcome(runs: Sequence[Run]) -> str:
    counts = collections.Counter(run.status for run in runs)
    if len(counts) == 1:
        return runs[0].status
    return ", ".join(f"{count} {status}" for status, count in counts.items())


def _mean(runs: Sequence[Run], column: str) -> float | None:
    values = [getattr(run, column) for run in runs]
    return None if None in values else statistics.fmean(values)


def at_the_target(evidence: Evidence) -> Iterator[ReportTable]:
    """The paper's Tables 3 to 10: a row for each optimizer and a column for each batch size."""
    series = _series_to_target(evidence)
    sizes = sorted({size for sweep in series for size in sweep.by_size})
    for name, column, factor, digits, what in (
        ("time", "seconds", 1, 3, "Seconds to the target"),
        ("accuracy", "train_accuracy", 100, 4, "Training accuracy at the target, in per cent"),
        ("validation", "validation_accuracy", 100, 4, "Validation accuracy there, in per cent"),
    ):
        rows: list[Row] = []
        for sweep in series:
            # A mean over just the lucky seeds would flatter a size.
            cells = {b: x for b, x in sweep.best_runs.items() if all(run.reached for run in x)}
            means = {b: _mean(cells[b], column) if b in cells else None for b in sizes}
            rows.append(
                {"optimizer": sweep.label}
                | {f"b = {b}": x and x * factor for b, x in means.items()}
            )
        if any(row[f"b = {size}"] is not None for row in rows for size in sizes):
            yield ReportTable.of(name, f"{what}. {_ONLY_REACHED}", rows, digits)


def of_statistics(evidence: Evidence) -> Iterator[ReportTable]:
    """What was measured of the gradients, and what the theorem makes of it."""
    measured: list[Row] = []
    predicted: list[Row] = []
    for sweep in evidence.series().values():
        cheapest = cheapest_point(summarise(sweep.best_runs).points)
        for size, runs in sweep.best_runs.items():
            start: Row = {"optimizer": sweep.label, "batch size": size}
            records = [run.statistics for run in runs if run.statistics and not run.diverged]
            statistics_row = _medians(records, _STATISTICS)
            theory_row = _medians(list(map(assess, runs)), _THEORY)
            if any(statistics_row.values()):
                measured.append(start | statistics_row)
            if any(theory_row.values()):
                best = cheapest.batch_size if cheapest else None
                predicted.append(start | theory_row | {"measured b⋆": best})
    yield ReportTable.of("statistics", f"The statistics of whole runs. {_MEDIANS}", measured)
    caption = (
        "Theorem 3.1 with measured constants, at a precision equal to the measured VI. The tight "
        f"columns are ours, not the paper's, and are not bounds. {_MEDIANS}"
    )
    yield ReportTable.of("theory", caption, predicted)


def _medians(records: Sequence[object], columns: dict[str, str]) -> Row:
    row: Row = {}
    for name, column in columns.items():
        values = [x for record in records if (x := getattr(record, name)) is not None]
        row[column] = statistics.median(values) if values else None
    return row
