"""All that an answer may rest on: a study's settings and runs, or the runs in someone's logs."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cbs_jax.core.objective import objective_of
from cbs_jax.core.run import REPORTED, Run, Status, constant, describe, digest, grouped
from cbs_jax.core.sweep import Sweep

# Reports are rare if the last two are more than this share of the steps apart.
_RARE = 0.2
_OF_THE_TASK = "model", "shapes", "data", "eval_data"


@dataclasses.dataclass(frozen=True, eq=False)
class Evidence:
    """Some runs, and what is known about them.

    Attributes:
        settings: A study's, as `settings.json` has them. Logs have none.
        folder: Where the study is kept.
        name: That of the file or folder of any logs.
        prefix: What its sweeps' names start with, to tell them from those of other parts.
        notes: How any logs were read.
        given_sweeps: Without these, its sweeps follow from a study's runs and settings.
        parts: The studies and logs that it joins, if there are several.
        read_for: The target for which any logs were read.
        read_again: Reads them for another, which may call for another loss or other runs.
    """

    runs: list[Run]
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    folder: Path | None = None
    name: str = ""
    prefix: str = ""
    notes: Sequence[str] = ()
    given_sweeps: Sequence[Sweep] = ()
    parts: Sequence["Evidence"] = ()
    read_for: float | None = None
    read_again: Callable[[float], "Evidence"] | None = None

    @classmethod
    def of_sweeps(cls, sweeps: Sequence[Sweep], notes: Sequence[str] = ()) -> "Evidence":
        runs = [run for sweep in sweeps for run in sweep.runs]
        return cls(runs, notes=notes, given_sweeps=sweeps)

    @classmethod
    def joining(cls, parts: Sequence["Evidence"]) -> "Evidence":
        runs = [run for part in parts for run in part.runs]
        sweeps = [sweep for part in parts for sweep in part.sweeps]
        return cls(runs, given_sweeps=sweeps, parts=parts)

    @property
    def options(self) -> dict[str, Any]:
        """Those of its study; none unless it is exactly one."""
        return dict(self.settings.get("options", {}))

    @property
    def study(self) -> Mapping[str, Any]:
        """The record of the latest study: its `kind`, what it was given and what it asked for."""
        study: Mapping[str, Any] = self.settings.get("study", {})
        return study

    def has_target(self, asked: float | None) -> bool:
        """Whether its study's runs stopped at the target that is `asked` for, if any is."""
        return asked is None or asked == self.options.get("target")

    def for_target(self, target: float | None) -> "Evidence":
        """With any logs as they are read for `target`. A study's runs stay as they are."""
        parts = [part.for_target(target) for part in self.parts]
        if parts != list(self.parts):
            return dataclasses.replace(Evidence.joining(parts), folder=self.folder)
        if self.read_again is None or target is None or target == self.read_for:
            return self
        return dataclasses.replace(self.read_again(target), name=self.name, prefix=self.prefix)

    @property
    def finished(self) -> bool:
        """Whether every run has ended, and no strategy has more to choose."""
        is_running = any(run.status == Status.RUNNING for run in self.runs)
        has_more = self.settings.get("unfinished") or not all(x.finished for x in self.parts)
        return not (is_running or has_more)

    @property
    def wanted(self) -> list[dict[str, Any]]:
        """The runs that a queue is to start next, each with its `command` and `log`."""
        return [run for part in self.parts or [self] for run in part.study.get("next", ())]

    @property
    def asked_runs(self) -> list[Run]:
        """Those that the latest study wanted, among any of earlier ones. Without a record, all."""
        asked = self.study.get("asked")
        return [run for run in self.runs if asked is None or run.run_id in asked]

    def examples_used(self, runs: Iterable[Run]) -> int | None:
        """What the latest study spent on the steps, noise samples and branches of some runs."""
        asked = self.study.get("asked")
        return None if asked is None else sum(asked.get(run.run_id, 0) for run in runs)

    @functools.cached_property
    def sweeps(self) -> Sequence[Sweep]:
        """One for each optimizer, model and objective."""
        sweeps = self.given_sweeps or (self._sweeps_of_study() if self.options else ())
        return list(map(self._with_prefix, sweeps))

    def _with_prefix(self, sweep: Sweep) -> Sweep:
        if not self.prefix:
            return sweep
        name = f"{self.prefix}: {sweep.name}" if sweep.name else self.prefix
        return dataclasses.replace(sweep, name=name, labels={**sweep.labels, "source": self.prefix})

    def _sweeps_of_study(self) -> list[Sweep]:
        groups = grouped(constant(self.runs), lambda x: (sweep_name(x), x.fixed_examples or 0))
        names = list(dict.fromkeys(name for name, _ in groups))
        in_order = sorted(groups, key=lambda key: (names.index(key[0]), key[1]))
        return [self._sweep(groups[key]) for key in in_order]

    def series(self) -> dict[str, Sweep]:
        """By `Run.series`: a sweep for each optimizer, given rate and budget of one study."""
        runs = constant(self.runs) if self.options else []
        budgets = grouped(runs, lambda run: (run.label, run.fixed_examples))
        found = {}
        for (label, _), own in budgets.items():
            objective = objective_of(own[0], self.options)
            sweep = dataclasses.replace(self._sweep(own), name=label, objective=objective)
            found[sweep.label] = self._with_prefix(sweep)
        return found

    def _is_scanned(self, runs: Sequence[Run]) -> bool:
        """Whether a scan made them, even if another study has used its folder since."""
        if self.study.get("kind", "scan") == "scan":
            return True
        cells = {(run.learning_rate, run.batch_size) for run in runs}
        every = {(rate, size) for rate, _ in cells for size in self.options["batch_sizes"]}
        return bool(self.study.get("follows_others")) and cells >= every

    def _sweep(self, runs: Sequence[Run]) -> Sweep:
        name = sweep_name(runs[0])
        options, problem = self.options, self.settings["problem"]
        # A user's own trainer may report these.
        length = problem.get("tokens_per_example") or _shared(x.tokens_per_example for x in runs)
        parameters = problem["parameters"] or _shared(run.parameters for run in runs)
        known = self.settings.get("optimizers", {}).get(runs[0].optimizer_name, {})
        was_stopped = any(run.status == Status.STOPPED for run in runs)
        return Sweep(
            objective_of(runs[0], options, length),
            as_measured(list(map(self._placed, runs)), options["target"]),
            name=name,
            labels={"optimizer": name},
            parameters=parameters,
            tokens_per_example=length,
            rate_varies=runs[0].rate_rule is not None,
            rate_is_held=True,
            hyper_scaling=options["hyper_scaling"],
            is_sparse=was_stopped or not self._is_scanned(runs),
            largest_batch=problem["examples"] or math.inf,
            task=problem.get("data") and digest([problem.get(name) for name in _OF_THE_TASK]),
            named_optimizer=known.get("kind"),
        )

    def _placed(self, run: Run) -> Run:
        """With the devices and the micro-batch on which a compiled run was timed."""
        plan = self.settings.get("plan") or {}
        if not (run.seconds and plan.get("groups")):
            return run
        # Each limit of memory that holds for a size holds for the larger ones too.
        groups = [x for x in plan["groups"] if x["width"]["size"] <= run.batch_size]
        devices = plan["devices"] if any(group.get("split") for group in groups) else 1
        widths = [group["width"] for group in groups if group["width"].get("pieces", 1) > 1]
        pieces = [(width["size"] - width["rest"]) // width["pieces"] for width in widths]
        # A micro-batch that was chosen only for speed says nothing of what fits.
        limits = set(pieces) - {plan.get("shared_microbatch")}
        at_once = max(limits, default=run.batch_size)
        return dataclasses.replace(run, devices=devices, microbatch_size=at_once // devices or 1)


def sweep_name(run: Run) -> str:
    """Its label without any fixed rate, since a sweep takes each size at its best."""
    return describe(run.optimizer, run.hyperparameters, run.rate_rule)


def _shared(values: Iterable[int | None]) -> int | None:
    """The value of those that are known, if they agree."""
    known = set(values) - {None}
    return known.pop() if len(known) == 1 else None


def is_untimed(run: Run) -> bool:
    """Whether it met the target at its first report, and so at any step before that."""
    is_reported = run.stopping_rule == REPORTED and run.reached
    return is_reported and run.steps > 1 and np.count_nonzero(run.curve["steps"]) == 1


def is_coarse(run: Run) -> bool:
    """Whether it met the target somewhere in a long stretch between two reports."""
    if run.stopping_rule != REPORTED or not run.reached:
        return False
    steps = run.curve["steps"]
    return bool(steps[-1] == run.steps and 0 < steps[:-1].max(initial=0) < (1 - _RARE) * run.steps)


def as_measured(runs: Sequence[Run], target: float) -> list[Run]:
    """The runs in whole updates, without the steps that rare reports would overstate."""
    untimed = {(run.label, run.batch_size) for run in runs if is_untimed(run)}

    def measured(run: Run) -> Run:
        if untimed and (run.label, run.batch_size) in untimed:
            return dataclasses.replace(run, status=Status.FAILED, curve={}, seconds=None)
        if is_coarse(run):
            steps = crossing(run.curve["steps"], run.curve["value"], target)
            return dataclasses.replace(run, steps=steps)
        return _in_updates(run)

    return list(map(measured, runs))


def crossing(steps: np.ndarray, losses: np.ndarray, target: float) -> float:
    """The step between the last two reports at which the target was met."""
    steps, losses = steps[:-3:-1], losses[:-3:-1]
    # On log axes a curve is nearly straight.
    scale = np.log if min(*losses, target) > 0 else np.asarray
    return math.exp(np.interp(scale(target), scale(losses), np.log(steps)))


def _in_updates(run: Run) -> Run:
    """An optimizer that accumulates makes one update from several of the trainer's steps."""
    parts = run.accumulation or 1
    if parts == 1 and run.schedule_end is None:
        return run
    return dataclasses.replace(
        run,
        batch_size=run.batch_size * parts,
        # Steps after the end of its schedule say nothing of how many a run needs.
        steps=(run.schedule_end or run.steps) // parts,
        max_steps=run.max_steps // parts,
        schedule_end=run.schedule_end and run.schedule_end // parts,
        curve=run.curve and run.curve | {"steps": run.curve["steps"] / parts},
    )
