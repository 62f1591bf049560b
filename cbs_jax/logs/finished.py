"""Checks that finished runs stopped at a target, and not merely at the end of their length."""

import re

import numpy as np

from cbs_jax.analysis.observations import Floats
from cbs_jax.logs import names
from cbs_jax.logs.options import Options
from cbs_jax.logs.table import Table

# The values at which runs stop for one target are within this share of it.
_NEAR = 0.25
_UNKNOWN = (
    "so the steps to a target are unknown. Give their curves with --target; or, if they trained on "
    "equal data, their final losses without it; or, if these are such steps, only --steps-column"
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


def check_finished(table: Table, options: Options, name: str, sizes: Floats, taken: Floats) -> None:
    """For a table whose column `name` is about to be read as the steps to a target."""
    loss, target = table.find("final loss") or table.find("loss"), options.target
    ends = table.numbers(loss)[np.isfinite(taken)] if loss else np.empty(0)
    if names.is_known(name) and not (options.steps_column or speaks_of_a_target(table)):
        # Two bare columns may scale perfectly. A tracker's table that does so had fixed epochs.
        signs = [loss, target, re.match("_|.*global", name), *map(table.find, ("epochs", "status"))]
        cap = table.find("most steps")
        is_capped = cap and (taken >= table.numbers(cap) - 1).any()
        if is_capped or (any(signs) and _have_one_length(sizes, taken)):
            raise table.error(f"the runs have a fixed length, {_UNKNOWN}")
        if np.isfinite(ends).any() and np.nanmax(ends) - np.nanmin(ends) > _NEAR * abs(
            np.nanmin(ends)
        ):
            raise table.error(f"the runs ended at different losses, {_UNKNOWN}")
        others = [x for x in table.names if not names.is_known(x) and x not in table.used]
        if target is not None and others:
            raise table.error(
                f"drop --target, or name its metric among {names.listed(others)} with --loss-column"
            )
    stated = table.find("target")
    own = np.fmax.reduce(table.numbers(stated) if stated else ends, initial=-np.inf)
    if (
        target is not None
        and np.isfinite(own)
        and not 0 <= target - own <= _NEAR * abs(target) * (not stated)
    ):
        raise table.error(f"these runs stopped at about {own:g}, and have no curves; drop --target")
    if target is not None or options.smooth:
        table.notes.append("These are steps to a target already, so no other is applied.")


def _have_one_length(sizes: Floats, taken: Floats) -> bool:
    """Whether runs of several sizes took the same steps, or the same examples to within a batch."""
    sizes, taken = sizes[np.isfinite(taken)], taken[np.isfinite(taken)]
    if not (sizes.size and np.ptp(sizes)):
        return False
    same_examples = (sizes * (taken - 1)).max() <= 1.05 * (sizes * (taken + 1)).min()
    return bool(same_examples or np.ptp(taken) <= 1)
