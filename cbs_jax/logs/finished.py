"""Checks that finished runs stopped at a target, and not merely at the end of their length."""

import re

import numpy as np

from cbs_jax.core.run import Floats
from cbs_jax.logs import names
from cbs_jax.logs.options import ReadingOptions
from cbs_jax.logs.table import Table

# The values at which runs stop for one target are within this share of it.
_NEAR = 0.25
_UNKNOWN = (
    "so the steps to a target are unknown. Give their curves with --target; or, if they trained on "
    "equal data, their final losses without it, or curves with --last-loss; or, if these are such "
    "steps, only --steps-column"
)


def speaks_of_a_target(table: Table) -> bool:
    """Whether the names or statuses of a table show that its runs stopped at a target."""
    steps, status = table.find("steps"), table.find("status")
    if (steps and names.rank(steps, "steps") == 0) or (
        status and names.rank(status, "status") == 1
    ):
        return True
    words = ["reached", "converged", "exhausted", "not reached"]
    is_named = any(re.search("target|stoppingrule", names.simplified(x)) for x in table.names)
    return is_named or bool(status and table.text(status).str.lower().isin(words).any())


def check_ended_at(table: Table, target: float, sizes: Floats, taken: Floats, ends: Floats) -> None:
    """For curves of one value each. `taken` is NaN for a run that did not reach the target."""
    is_far = np.abs(ends - target)[np.isfinite(taken)] > _NEAR * abs(target)
    if is_far.any() or _have_one_length(sizes, taken):
        raise table.error(f"each run has only the value that it ended with, {_UNKNOWN}")


def check_finished(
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
            raise table.error(f"drop --target, or give --loss-column {names.quoted(metrics[0])}")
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
