"""A scan whose runs a strategy chooses, a round at a time."""

import dataclasses
from collections.abc import Sequence

from cbs_jax.engine.plan import Group
from cbs_jax.errors import InputError
from cbs_jax.strategy.trials import RELEASE
from cbs_jax.study.design import Design
from cbs_jax.study.folder import Folder
from cbs_jax.study.preparation import Prepared
from cbs_jax.study.progress import Progress, Watcher
from cbs_jax.study.records import Run
from cbs_jax.study.scan import Scan
from cbs_jax.study.steering import Order, Steering


class SteeredScan(Scan):
    """`design` is the menu: its programs are compiled once, and serve every round."""

    def __init__(
        self, design: Design, folder: Folder | None, watcher: Watcher, steering: Steering
    ) -> None:
        if design.reference == "twin":
            raise InputError("a twin would double runs that may be stopped; use a plain scan")
        super().__init__(design, folder, watcher, steered=True)
        self._steering = steering
        self._prepared: Prepared | None = None

    def _runs(self) -> list[Run]:
        return list(self._design.runs)

    def _work(self) -> None:
        if self._steer():
            labels = {run.label for run in self._design.runs}
            self._ledger.pause([x.run_id for x in self._ledger.runs.values() if x.label in labels])
            self._ledger.begin(None, notes=self._notes())

    def _steer(self) -> bool:
        """Returns whether the strategy came to its end."""
        ledger = self._ledger
        while (orders := self._steering.next_orders(ledger.runs)) is not None:
            ledger.release([order.run.run_id for order in orders if order.limit == RELEASE])
            if due := [order for order in orders if self._is_due(order)]:
                if not (prepared := self._prepared_once()):
                    return False
                ledger.reopen([order.run for order in due])
                design = self._design.only([(x.recipe, x.run, x.limit) for x in due])
                if not self._train(design, self._arrange(prepared, design)):
                    return False
                self._after_round([ledger.runs[run.run_id] for run in design.runs])
        return True

    def _notes(self) -> list[str]:
        return self._steering.notes

    def _after_round(self, runs: Sequence[Run]) -> None:
        """For a subclass to look at the runs of a round."""

    def _prepared_once(self) -> Prepared | None:
        """Only when there is work, so that replaying a finished study compiles nothing."""
        if self._prepared is None:
            self._prepared = ready = self._prepare()
            self._ledger.begin(ready.description if ready else None, unfinished=True)
        return self._prepared

    def _is_due(self, order: Order) -> bool:
        run = self._ledger.runs.get(order.run.run_id)
        if order.limit == RELEASE or run is None:
            return order.limit != RELEASE
        checked = run.curve["steps"][-1] if len(run.curve.get("steps", ())) else 0
        return run.status in ("running", "stopped") and checked < order.limit

    def _arrange(self, prepared: Prepared, design: Design) -> Prepared:
        """The menu's plan and timings, for the runs of one round."""
        menu = {_kind(run): index for index, run in enumerate(self._design.runs)}
        twins = [menu[_kind(run)] for run in design.runs]
        homes = {index: group for group in prepared.plan.groups for index in group.runs}
        members: dict[Group, list[int]] = {}
        for index, twin in enumerate(twins):
            members.setdefault(homes[twin]._replace(runs=()), []).append(index)
        groups = [
            home._replace(runs=tuple(runs[first : first + home.shape.lanes]))
            for home, runs in members.items()
            for first in range(0, len(runs), home.shape.lanes)
        ]
        alone, paces = (
            {index: seconds[twin] for index, twin in enumerate(twins) if twin in seconds}
            for seconds in (prepared.alone, prepared.paces)
        )
        plan = dataclasses.replace(prepared.plan, groups=tuple(groups))
        return dataclasses.replace(prepared, plan=plan, alone=alone, paces=paces)

    def _progress(self, runs: Sequence[Run], seconds_left: float | None) -> Progress:
        return Progress(list(self._ledger.runs.values()), None, open_ended=True)


def _kind(run: Run) -> tuple[str, int]:
    return run.label, run.batch_size
