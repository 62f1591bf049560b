"""From labelled runs to sweeps: one for each group, and on equal data for each budget."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from cbs_jax.core.objective import FixedData, Target
from cbs_jax.core.options import DEFAULT_OVERHEAD
from cbs_jax.core.run import Run
from cbs_jax.core.sweep import Sweep
from cbs_jax.logs.names import GROUP_ROLES
from cbs_jax.logs.table import Table

Labels = dict[str, str]
# Runs whose examples differ by this share had equal data.
_EQUAL = 0.03
# A budget's shorter run has it divided by a factor in this range.
_LEAST_FACTOR, _MOST_FACTOR = 1.04, 2.05


class Ended(NamedTuple):
    """A run at its end, whose `max_steps` say how long it was.

    Attributes:
        length: The tokens in one of its examples.
        slack: The batches by which rounding may have moved it from its budget: one an epoch.
        is_planned: Whether it is known to have ended where it was meant to.
    """

    name: str
    labels: Labels
    run: Run
    length: int | None
    slack: float = 1
    is_planned: bool = True

    @property
    def examples(self) -> int:
        return self.run.batch_size * self.run.max_steps


def sweeps_to(target: Target, runs: Iterable[tuple[Labels, Run]]) -> list[Sweep]:
    """A sweep for each set of labels among some runs to a target."""
    groups: dict[frozenset[tuple[str, str]], tuple[Labels, list[Run]]] = {}
    for labels, run in runs:
        groups.setdefault(frozenset(labels.items()), (labels, []))[1].append(run)
    return [
        Sweep(target, own, _name_of(labels), labels, rate_varies=own[0].rate_rule is not None)
        for labels, own in groups.values()
    ]


def sweeps_on_budgets(runs: Iterable[tuple[Labels, FixedData, int | None, Run]]) -> list[Sweep]:
    """A sweep for each set of labels and budget. Each run comes with its tokens an example."""
    models: dict[tuple[str, int | None], dict[FixedData, tuple[Labels, list[Run]]]] = {}
    for labels, budget, length, run in runs:
        budgets = models.setdefault((_name_of(labels, counts_parameters=True), length), {})
        budgets.setdefault(budget, (labels, []))[1].append(run)
    return [
        Sweep(budget, budgets[budget][1], name, budgets[budget][0], tokens_per_example=length)
        for (name, length), budgets in models.items()
        for budget in sorted(budgets, key=lambda budget: budget.amount or 0)
    ]


def sweeps_on_equal_data(
    runs: Sequence[Ended], account: Table, overhead: float | None
) -> list[Sweep]:
    """Finds the budgets that runs share, and each budget's shorter runs."""
    budgets, asked = _budgets(runs), 1 + (overhead or DEFAULT_OVERHEAD)
    ended_at = [budget for budget, own in budgets.items() if not all(x.run.diverged for x in own)]
    shared = [budget for budget in ended_at if len(_sizes(budgets[budget])) > 1]
    placed, causes = [], dict[int, str]()
    for budget, own in budgets.items():
        longer = [x for x in shared if _are_shorter(own, budgets[x], x / budget, asked)]
        for ended in own:
            run, home = ended.run, min(longer, default=budget)
            if run.diverged and budget not in shared:  # It may have stopped on the way.
                home = min((x for x in shared if x > budget), default=budget)
            if home not in shared:
                causes[len(causes)] = (
                    f"{ended.name} at b = {run.batch_size} ends after {ended.examples:,} "
                    "examples, and none of another size does"
                )
                continue
            factor = float(f"{home / budget:.3g}") if longer else None
            if longer and run.max_steps == int(home / asked) // run.batch_size:
                factor = asked  # As a study records it, before rounding down to whole batches.
            run = dataclasses.replace(run, fixed_examples=home, shortened_by=factor)
            data = FixedData(home, ended.length and ended.length * home)
            placed.append((ended.labels, data, ended.length, run))
    if len(causes) > len(placed):
        raise account.error(f"{causes[0]}; judge runs on unequal data at a --target")
    account.leave_out(causes, runs)
    return sweeps_on_budgets(placed)


def _budgets(runs: Sequence[Ended]) -> dict[int, list[Ended]]:
    """The runs by their examples. Small batches round a budget least, so they name it."""
    budgets: dict[int, list[Ended]] = {}
    for ended in sorted(runs, key=lambda x: (x.run.batch_size, -x.examples)):
        reach = max(ended.slack * ended.run.batch_size, _EQUAL * ended.examples)
        near = [budget for budget in budgets if abs(budget - ended.examples) < reach]
        near.sort(key=lambda x: (len(_sizes(budgets[x])) == 1, abs(x - ended.examples)))
        budgets.setdefault(near[0] if near else max(ended.examples, 1), []).append(ended)
    return budgets


def _are_shorter(runs: Sequence[Ended], full: Sequence[Ended], factor: float, asked: float) -> bool:
    """Whether `runs` repeat a few of the `full` ones on a little less data."""
    sizes, others = _sizes(runs), _sizes(full)
    if not (sizes < others and factor >= _LEAST_FACTOR):
        return False
    # A search shortens each size that leads for a while.
    if abs(factor / asked - 1) < 0.05:
        return 2 * len(sizes) <= len(others) + 1
    # Unless its log says that it was meant to end there, a run may as well have crashed.
    return len(sizes) == 1 and factor <= _MOST_FACTOR and all(x.is_planned for x in runs)


def _sizes(runs: Iterable[Ended]) -> set[int]:
    return {ended.run.batch_size for ended in runs}


def _name_of(labels: Labels, *, counts_parameters: bool = False) -> str:
    """A group's labels in words."""
    forms = dict.fromkeys((*GROUP_ROLES, "name"), "{1}")
    if counts_parameters:
        forms["parameters"] = "{1} parameters"
    return ", ".join(forms.get(key, "{0}={1}").format(key, x) for key, x in labels.items())
