"""The tables of this folder's README, and the longer ones of each run, from the kept results."""

import json
import math
from collections.abc import Iterator
from pathlib import Path

import cbs_jax as cbs
from cbs_jax.core.run import Run
from experiments.markdown import table
from experiments.paper.cells import Cell, cells_of
from experiments.paper.claims import theory_claims, workload_claims
from experiments.paper.evidence import NOT_RUN, listed, sweep, where_least
from experiments.paper.rules import under
from experiments.paper.studies import (
    BORROWED,
    GRID,
    LARGE_EVAL_BATCH,
    MAIN,
    OPTIMIZERS,
    SMALL_EVAL_BATCH,
    Results,
    equation_11,
    full_loss_runs,
    load_results,
    prediction_file,
    published_stand_ins,
)

# The run whose statistics stand for a workload: the size of the pilot of `estimate`.
PILOT = 256
_CLAIMS = "Claim", "Measured", "Verdict"
_PREFACE = f"""# The runs behind the paper's verdicts

`python -m experiments.paper` writes this page, and [the record](../paper/README.md) has the method.

A `>` marks a lower bound. A ResNet's K follows the authors' rule. Its full loss was evaluated in
batches of {SMALL_EVAL_BATCH}, which overstates it at large sizes. Its seconds are K times the
time of a step, measured alone on the machine. Its last loss and accuracy are over the training set,
once both rules had passed.

The last two tables have medians of three seeds. A run fell short if 200 epochs did not suffice, or
in the last table 2,000 steps; the other columns there are from runs that took all of those steps.
A negative VI means that the loss mostly rose in the direction of the twin's end.
"""


def tables(folder: Path) -> dict[str, str]:
    """Those of the README, by name."""
    results, made = load_results(folder), {}
    for workload in MAIN:
        runs = under(results[workload.study], "epoch-mean").runs
        rows = [(claim, *test(runs)) for claim, test in workload_claims(workload)]
        made[workload.title] = table(_CLAIMS, rows)
    return made | {
        "The full loss": _full_loss(results, folder),
        "Estimates": _estimates(results, folder),
        "The theory": table(_CLAIMS, [(claim, *found) for claim, found in theory_claims(results)]),
    }


def long_tables(folder: Path) -> str:
    """The page of every run, which is kept beside the results."""
    results = load_results(folder)
    sections = {x.title: _runs(results[x.study]) for x in MAIN} | {
        "Equation (11) with the paper's guesses": _guesses(),
        "β1 and β2 (Section 3.1)": _betas(results["betas"]),
        "Decreasing rates (Appendix A.4)": _schedules(results),
    }
    body = "".join(f"\n## {title}\n\n{text}\n" for title, text in sections.items())
    return _PREFACE + stand_in_note(folder) + body


def stand_in_note(folder: Path) -> str:
    """A paragraph on the studies that are not the folder's own, if there are any."""
    names = ", ".join(published_stand_ins(folder))
    return names and f"\nThese show the project's published runs, and not yours: {names}.\n"


def _full_loss(results: Results, folder: Path) -> str:
    rows = []
    for workload in MAIN:
        small = sweep(under(results[workload.study], "full").runs, "adam")
        for size, large in sweep(full_loss_runs(folder, workload.study), "adam").items():
            before = _epochs(small[size], workload.n) if size in small else NOT_RUN
            rows.append([workload.title, size, before, _epochs(large, workload.n)])
    small_batches = f"Epochs, evaluated in batches of {SMALL_EVAL_BATCH}"
    return table(["Adam on", "b", small_batches, f"In batches of {LARGE_EVAL_BATCH:,}"], rows)


def _epochs(run: Run, n: int) -> str:
    if run.status == "diverged":
        return "–"
    return f"{'>' * (run.status != 'reached')}{run.sfo / n:.{3 if run.sfo < 10 * n else 4}g}"


def _runs(result: cbs.Result) -> str:
    n, rows, missing = result.settings["problem"]["examples"], [], []

    def cost(run: Run) -> list[str]:
        sign = "" if run.status == "reached" else ">"
        return ["diverged" if run.status == "diverged" else f"{sign}{run.steps:,}", _epochs(run, n)]

    for name, title in OPTIMIZERS.items():
        theirs, full = (sweep(under(result, rule).runs, name) for rule in ("epoch-mean", "full"))
        for size, run in theirs.items():
            sign = "" if run.status == "reached" else ">"
            seconds = f"{sign}{run.seconds:,.0f}" if run.seconds else "–"
            loss = "–" if run.train_loss is None else f"{run.train_loss:.3f}"
            accuracy = "–" if run.train_accuracy is None else f"{run.train_accuracy:.1%}"
            rows.append([title, size, *cost(run), *cost(full[size]), seconds, loss, accuracy])
        if left := [size for size in GRID if size not in theirs]:
            missing.append(
                f"| {title} | {listed(left) if theirs else 'all'} | {NOT_RUN} |{' |' * 6}"
            )
    header = ["Optimizer", "b", "K", "Epochs", "K, full loss", "Epochs, full loss", "Seconds"]
    return "\n".join([table([*header, "Last loss", "Accuracy"], rows), *missing])


def _guesses() -> str:
    rows = [
        [x.title, f"{x.n:,}", _figure(x.d), f"{equation_11(x.n, x.d):.0f}", x.estimate, x.b_star]
        for x in (*MAIN, *BORROWED)
    ]
    return table(["Workload", "n", "Guessed d", "(11)", "As the paper rounds it", "Its b⋆"], rows)


def _estimates(results: Results, folder: Path) -> str:
    columns = [
        dict(_estimates_of(results[x.study], prediction_file(folder, x.study))) for x in MAIN
    ]
    names = max(columns, key=len)
    rows = [[name, *(column.get(name, NOT_RUN) for column in columns)] for name in names]
    return table(["", *(workload.title for workload in MAIN)], rows)


def _estimates_of(result: cbs.Result, prediction: Path) -> Iterator[tuple[str, str]]:
    n, d = (result.settings["problem"][name] for name in ("examples", "parameters"))
    yield "Measured d", f"{d:,}"
    yield "(11) with that d", f"{equation_11(n, d):,.0f}"
    pilot = sweep(result.runs, "adam").get(PILOT)
    if pilot and (found := pilot.statistics) and found.max_sigma2 and found.vi:
        yield "Measured σ², the largest", _figure(found.max_sigma2)
        yield "(11) with that σ² too", _figure(equation_11(n, d, found.max_sigma2))
        yield "Measured VI", _figure(found.vi)
        yield "(11) with that for ε too", _figure(equation_11(n, d, found.max_sigma2, found.vi))
    if prediction.exists():
        (group,) = json.loads(prediction.read_text())["groups"]
        for name, title in ("b_star", "b⋆"), ("recommended", "recommended size"):
            interval = group[f"{name}_interval"]
            shown = "none" if not interval else "{} ({}-{})".format(group[name], *interval)
            yield f"`estimate`'s {title}, with its 90% interval", shown
    runs = sweep(under(result, "full").runs, "adam")
    yield "Measured N, with the same evaluations", where_least(runs)


def _betas(result: cbs.Result) -> str:
    rows = []
    for cell in cells_of(result):
        name, rate, b1 = (cell.settings[x] for x in ("optimizer", "rate", "b1"))
        measured = _steps(cell), _figure(cell.vi), _figure(cell.bound)
        rows.append([f"`{name}`", rate, b1, cell.settings.get("b2", ""), *measured])
    rows.sort(key=lambda row: (row[0].strip("`"), *row[1:4]))
    return table(["Optimizer", "α", "β1", "β2", "K", "VI", "Bound"], rows)


def _schedules(results: Results) -> str:
    to_target, fixed = (cells_of(results[x]) for x in ("schedules", "schedules_at_equal_steps"))
    rows = [
        [
            cell.settings["rate"],
            f"`{cell.settings['schedule']}`",
            _steps(cell),
            *map(_figure, (end.loss, end.vi, end.bound)),
        ]
        for cell in to_target
        for end in fixed
        if cell.settings == end.settings
    ]
    header = ["α", "Schedule", "K", "Loss at 2,000 steps", "VI there", "Bound there"]
    return table(header, sorted(rows, key=lambda row: row[0]))


def _steps(cell: Cell) -> str:
    return f"{cell.steps:,.0f}" if math.isfinite(cell.steps) else "fell short"


def _figure(value: float) -> str:
    if 100 <= abs(value) < 1e5:
        return f"{value:,.0f}"
    digits, _, power = f"{value:.3g}".partition("e")
    return f"{digits}e{int(power)}" if power else digits
