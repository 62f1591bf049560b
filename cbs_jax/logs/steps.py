"""A table with a row for each finished run, or a column for each seed or optimizer."""

import re
from collections.abc import Iterator

import numpy as np
import pandas as pd

from cbs_jax.core.objective import Target
from cbs_jax.core.run import Floats, Run, Status
from cbs_jax.core.sweep import Sweep
from cbs_jax.logs import axis, names, numerals
from cbs_jax.logs.formats import study
from cbs_jax.logs.layouts import read_durations
from cbs_jax.logs.names import listed, quoted
from cbs_jax.logs.options import ReadingOptions
from cbs_jax.logs.settings import RunSettings, as_seed, read_settings, run_numbers
from cbs_jax.logs.sweeps import Labels, sweeps_to
from cbs_jax.logs.table import Table

_REACHED = "reached|converged|success|ok|finished|done|completed|true|yes|y|1"
_CENSORED = "exhausted|stopped|running|not reached|timeout|killed|crashed|failed|censored"
_CENSORED += "|false|no|n|0"
_SEED_COLUMN = re.compile(r"(steps|k)?(seed|run|trial|rep)\d+(steps)?|(steps|k)\d+")
_OPTIMIZER_COLUMN = re.compile(
    r"(steps)?(sgd|momentum|adam|amsgrad|rmsprop|lion|lamb(?!da)|muon)\w*"
)
_COUNT = r"[>≥=]*\s*([2-9]|1[\d., ])(?!.*[eE]-)"
# The values at which runs stop for one target are within this share of it.
_NEAR = 0.25
_UNKNOWN = (
    "so the steps to a target are unknown. Give their curves with --target; or, if they trained on "
    "equal data, their final losses without it, or curves with --last-loss; or, if these are such "
    "steps, only --steps-column"
)


def read_steps(table: Table, options: ReadingOptions) -> list[Sweep]:
    """The sweeps, with a run for each row and column of steps."""
    _turn_upright(table)
    columns, runs = _steps_columns(table, options), read_runs(table, options)
    rules = study.rate_rules(table)
    found: list[tuple[Labels, Run]] = []
    for column in columns:
        is_seed = len(columns) > 1 and _SEED_COLUMN.fullmatch(names.simplified(column))
        seed = {"seed": as_seed(column)} if is_seed else {}
        named = {"name": column} if len(columns) > 1 and not is_seed else {}
        outcomes = list(_outcomes(table, column, runs, options))
        seconds: list[float | None] = [None] * len(table)
        if len(columns) == 1:
            seconds = read_durations(table, np.array([steps for _, steps in outcomes]))
        for row, (status, steps) in enumerate(outcomes):
            rule = rules[row] or None
            outcome = {"status": status, "steps": steps, "seconds": seconds[row]}
            run = runs.run(row, rate_rule=rule, **outcome, **seed)
            found.append((runs.groups[row] | named | ({"lr": rule} if rule else {}), run))
    return sweeps_to(Target(), found)


def _outcomes(
    table: Table, column: str, runs: RunSettings, options: ReadingOptions
) -> Iterator[tuple[Status, float]]:
    """Each row's status and updates, by one column of steps."""
    succeeded, diverged = read_statuses(table)
    steps, is_bound = _steps(table, column)
    _refuse_curves(table, options, steps)
    reached = np.isfinite(steps) & ~is_bound & succeeded
    if cap := table.find("most steps"):
        reached &= ~(steps >= table.numbers(cap, "the most steps") - 1)
    table.require(~reached | (steps > 0), column, "leave it empty if the run never got there")
    unit, taken = axis.unit_of(table, column, options), np.where(reached, steps, np.nan)
    factors = axis.updates_in_one(unit, column, runs, options)
    _check_finished(table, options, column, runs.batch_sizes, taken * factors)
    if unit is None:
        axis.check_guess(column, runs, taken, options)
    statuses = np.select(
        [diverged, reached, np.isfinite(steps)],
        [Status.DIVERGED, Status.REACHED, Status.EXHAUSTED],
        Status.FAILED,
    )
    return zip(map(Status, statuses.tolist()), np.nan_to_num(steps * factors).tolist(), strict=True)


def read_runs(table: Table, options: ReadingOptions) -> RunSettings:
    """The settings of a table in which each row is a run."""
    # Merged cells leave the label on the first row alone, and the rest would be pooled.
    for name in () if options.by else filter(None, map(table.find, names.GROUP_ROLES)):
        if (filled := table.text(name).ne("").to_numpy(bool)).any():
            table.require(filled, name, "give every row its label")
    return read_settings(table, options)


def read_statuses(table: Table) -> tuple[np.ndarray, np.ndarray]:
    """Which rows reached the target, if they have steps, and which diverged."""
    if not (name := table.find("status")):
        return np.full(len(table), True), np.full(len(table), False)
    words = table.labels(name, "status").str.lower()
    reached, diverged = (words.str.fullmatch(x).to_numpy(bool) for x in (_REACHED, "diverged"))
    known = reached | diverged | words.str.fullmatch(_CENSORED).to_numpy(bool)
    table.require(known, name, "give reached, exhausted, stopped, running or diverged")
    return reached, diverged


def wide_columns(table: Table) -> list[str]:
    """Those for each seed or optimizer, where there is no one column of steps."""
    if table.find("steps"):
        return []
    seeds, optimizers = (
        [name for name in table.names if kind.fullmatch(names.simplified(name))]
        for kind in (_SEED_COLUMN, _OPTIMIZER_COLUMN)
    )
    # Momentum and adam_beta1 are settings, and their values are no counts.
    optimizers = [x for x in optimizers if table.text(x).str.match(_COUNT).any()]
    return seeds or (optimizers if optimizers[1:] or not table.axis() else [])


def _turn_upright(table: Table) -> None:
    """Turns a table whose header lists the batch sizes, as papers print them."""
    first, *sizes = table.frame.columns
    if sizes and all(map(numerals.is_number, sizes)) and names.best([first], "batch size"):
        turned = table.frame.iloc[:, 1:].set_axis(table.text(first).tolist()).T
        table.frame, table.place = turned.reset_index(names=first), "row"
        table.notes.append("The header lists the batch sizes, so each row is read as a column.")


def _steps_columns(table: Table, options: ReadingOptions) -> list[str]:
    if columns := list(map(table.named, options.steps_column)) or wide_columns(table):
        return columns
    if name := table.axis():
        return [name]
    if all(map(numerals.is_number, table.names)):
        raise table.error("there is no header; add a first line such as batch_size,steps")
    raise table.error(
        f"found no steps among {listed(table.names)}; name them with --steps-column. Final losses "
        "on equal data need --loss-column or a column of examples, and a text log --line-pattern"
    )


def _steps(table: Table, name: str) -> tuple[Floats, np.ndarray]:
    """The steps, and which were written as a bound: >5000."""
    is_bound = np.full(len(table), False)
    if table.cells(name).dtype.kind not in "iuf":
        is_bound = table.text(name).str.match("[>≥]").to_numpy(bool)
        table = table.holding(table.frame.assign(**{name: table.text(name).str.lstrip(">≥=")}))
    steps = table.numbers(name, "steps", counts="epoch" not in name.lower())
    table.require(~(steps < 0), name, "leave it empty if the run never got there")
    return steps, is_bound


def _refuse_curves(table: Table, options: ReadingOptions, steps: Floats) -> None:
    """Read as finished runs, the rows of a curve would give a plausible and wrong answer."""
    others = [table.find(role) for role in ("learning rate", "parameters", "target", "benchmark")]
    others += names.having(table.names, "tuned setting")
    top = table.holding(table.frame.iloc[:50_000])
    repeats = pd.Series(steps[: len(top)]).groupby(run_numbers(top, options, *others))
    if not (sizes := repeats.size()[lambda x: x > 1]).size:
        return
    if loss := table.own(options.loss_column) or table.find("loss"):
        raise table.error(
            f"this looks like curves of {quoted(loss)}, so give --target or --last-loss; if each "
            "row is a finished run, add a seed column or rename that column final_loss"
        )
    # Seeds may be sorted, but they do not also differ threefold.
    is_sorted = repeats.is_monotonic_increasing | repeats.is_monotonic_decreasing
    is_curve = (is_sorted & (repeats.max() >= 3 * repeats.min()))[sizes.index]
    if (is_curve & (sizes >= (4 if options.target is None else 2))).mean() > 0.5:
        raise table.error(
            "the steps run on from row to row as in a loss curve; give --target and --loss-column, "
            "or add a seed column if each row is a finished run"
        )
    table.notes.append("Rows with the same batch size, group and rate are taken as seeds.")


def speaks_of_a_target(table: Table) -> bool:
    """Whether the names or statuses of a table show that its runs stopped at a target."""
    steps, status = table.find("steps"), table.find("status")
    if steps and names.rank(steps, "steps") == 0:  # Such as steps_to_target.
        return True
    if status and names.rank(status, "status") == 1:  # Such as reached.
        return True
    words = ["reached", "converged", "exhausted", "not reached"]
    is_named = any(re.search("target|stoppingrule", names.simplified(x)) for x in table.names)
    return is_named or bool(status and table.text(status).str.lower().isin(words).any())


def check_ended_at(table: Table, target: float, sizes: Floats, taken: Floats, ends: Floats) -> None:
    """For curves of one value each. `taken` is NaN for a run that did not reach the target."""
    is_far = np.abs(ends - target)[np.isfinite(taken)] > _NEAR * abs(target)
    if is_far.any() or _have_one_length(sizes, taken):
        raise table.error(f"each run has only the value that it ended with, {_UNKNOWN}")


def _check_finished(
    table: Table, options: ReadingOptions, name: str, sizes: Floats, taken: Floats
) -> None:
    """For a table whose column `name` is about to be read as the steps to a target."""
    loss, target = table.find("final loss") or table.find("loss"), options.target
    ends = table.numbers(loss)[np.isfinite(taken)] if loss else np.empty(0)
    ends = ends[np.isfinite(ends)]
    if names.is_known(name) and not (options.steps_column or speaks_of_a_target(table)):
        metrics = [x for x in table.names if names.is_loss(x) or names.is_score(x)]
        is_tracked = re.match("_|.*global", name) or table.find("status") or table.find("epochs")
        # Two bare columns may scale perfectly. With more beside them, that means fixed epochs.
        is_fixed = (metrics or is_tracked or target) and _have_one_length(sizes, taken)
        all_at_cap = table.find("most steps") and np.isnan(taken).all()
        if is_fixed or all_at_cap or _ran_their_epochs(table, name, sizes * taken):
            raise table.error(f"the runs have a fixed length, {_UNKNOWN}")
        if ends.size and np.ptp(ends) > (_NEAR if is_tracked else 1) * abs(ends.min()):
            raise table.error(f"the runs ended at different losses, {_UNKNOWN}")
        if target is not None and metrics and not loss:
            raise table.error(f"drop --target, or give --loss-column {quoted(metrics[0])}")
    if target is not None:
        stated = table.find("target")
        own = np.fmax.reduce(table.numbers(stated) if stated else ends, initial=-np.inf)
        if np.isfinite(own) and not 0 <= target - own <= (0 if stated else _NEAR * abs(target)):
            raise table.error(f"these runs stopped at about {own:g}; drop --target")
    if target is not None or options.smooth:
        table.notes.append("These are steps to a target already, so no other is applied.")


def _ran_their_epochs(table: Table, name: str, examples: Floats) -> bool:
    """Whether most runs took examples in proportion to the epochs that they were set."""
    column = next((x for x in table.names if names.rank(x, "epochs") == 1 and x != name), None)
    each = examples / np.maximum(table.numbers(column), 1e-9) if column else np.empty(0)
    each = each[np.isfinite(each)]
    return each.size > 2 and bool(np.mean(np.abs(each / np.median(each) - 1) < 0.1) > 0.7)


def _have_one_length(sizes: Floats, taken: Floats) -> bool:
    """Whether runs of several sizes took the same steps, or the same examples to within a batch."""
    sizes, taken = sizes[np.isfinite(taken)], taken[np.isfinite(taken)]
    if not (sizes.size and np.ptp(sizes)):
        return False
    same_examples = (sizes * (taken - 1)).max() <= 1.05 * (sizes * (taken + 1)).min()
    return bool(same_examples or np.ptp(taken) <= max(taken.min() / 200, 1))
