"""A study that measures a ramp. Its limit comes from a scan in its folder, or else a search."""

import itertools
import json
import math
import statistics
from pathlib import Path
from typing import Any

import msgspec

from cbs_jax.analysis.fit import fit_sweep
from cbs_jax.analysis.ramps import FoundRamp, find
from cbs_jax.core.answer import Question
from cbs_jax.core.evidence import Evidence
from cbs_jax.core.options import Options
from cbs_jax.core.ramp import as_document
from cbs_jax.core.run import Run, Status, constant, digest, plain
from cbs_jax.errors import InputError, option
from cbs_jax.report.result import Result
from cbs_jax.store.folder import write_atomically, writing
from cbs_jax.study.driver import Driver
from cbs_jax.study.kind import Demands, Study
from cbs_jax.study.ramp_check import Baseline, Scope, check_ramp
from cbs_jax.study.requests import Strategy, together
from cbs_jax.study.search import search_of
from cbs_jax.study.tuning import Series

# Fresh seeds count from here, and the limit is searched for on so many of the study's own.
FIRST_FRESH_SEED, SEARCHING_SEEDS = 1000, 2
_FEWEST_SIZES = 3


class RampStudy(Study):
    kind = "ramp"
    analyse = staticmethod(find)
    tunes_rate = True
    seeds = 3

    def check(self) -> None:
        super().check()
        self._scope = _scope(self.options)

    def demands(self) -> Demands:
        return Demands(any_ramp=True)

    def strategy(self, driver: Driver) -> Strategy[None]:
        if any(run.accumulation for run in driver.trainer.runs):
            raise InputError(
                "a ramp sets the whole batch; give it the optimizer without accumulation"
            )
        has_rule = self.options.lr_scaling in ("linear", "sqrt")
        scope = self._scope._replace(has_factors=not (has_rule or driver.trainer.has_eval_params))
        return together([self._find(series, scope, driver) for series in driver.series])

    @staticmethod
    def save(result: Result) -> None:
        """Each ramp that won goes to `ramp.json`, `ramp.2.json` and so on."""
        assert result.folder
        for answer in result.groups if result.finished else ():
            if found := answer.basis_of(FoundRamp):
                _replace_file(found, result.folder)

    def _find(self, series: Series, scope: Scope, driver: Driver) -> Strategy[None]:
        """The baseline is kept in the settings, since later runs would change it on a resume."""
        settings, overhead = driver.store.settings, self.options.overhead
        first = driver.run_of(series.spec(scope.sizes[0], scope.seeds[0]))
        settings["fresh_seeds"] = sorted({*settings.get("fresh_seeds", ()), *scope.fresh_seeds})
        key = digest([first.series, (scope.sizes, scope.stage_sizes, scope.seeds), overhead])
        known = settings.setdefault("ramp_evidence", {}).get(key)
        ended = {run.batch_size for run in _earlier_runs(first, driver) if run.status.has_ended}
        has_scan = ended >= set(scope.sizes) and not settings.get("unfinished")
        searches = known["searched"] if known else not has_scan
        if searches:
            yield from search_of(series, msgspec.structs.replace(self.options, seeds=scope.seeds))
        known = known or _baseline(Evidence(_earlier_runs(first, driver), settings), overhead)
        if not known:
            return
        settings["ramp_evidence"][key] = plain(known | {"searched": searches})
        rates = {int(size): rate for size, rate in known["rates"].items()}
        yield from check_ramp(series, scope, Baseline(known["limit"], known["examples"], rates))


def _scope(options: Options) -> Scope:
    stage_sizes = [x for x in options.batch_sizes if x % (options.multiple_of or 1) == 0]
    if len(stage_sizes) < _FEWEST_SIZES:
        kind = f" that are multiples of {options.multiple_of}" if options.multiple_of else ""
        raise InputError(f"a ramp needs sizes to grow through; give at least three{kind}")
    if options.sampling == "epochs":
        raise InputError(
            f"short batches would move a ramp's stages; use another {option('sampling')}"
        )
    if len(options.seeds) < 2:
        raise InputError("one seed cannot show that a ramp wins; give at least two")
    seeds = options.seeds[:SEARCHING_SEEDS]
    fresh = (x for x in range(FIRST_FRESH_SEED, 2**32) if x not in seeds)
    fresh_seeds = [seed for seed, _ in zip(fresh, options.seeds, strict=False)]
    return Scope(options.batch_sizes, stage_sizes, seeds, fresh_seeds, has_factors=True)


def _earlier_runs(first: Run, driver: Driver) -> list[Run]:
    """The constant runs of the series of `first`, whoever made them, but for any on fresh seeds."""
    fresh = driver.store.settings["fresh_seeds"]
    return [
        run
        for run in constant(driver.store.runs.values())
        if (run.label, run.fixed_examples) == (first.label, first.fixed_examples)
        and run.status != Status.RUNNING
        and run.seed not in fresh
    ]


def _baseline(evidence: Evidence, overhead: float) -> dict[str, Any] | None:
    """The fields of `Baseline`, if the constant runs of one series give any."""
    (sweep,) = evidence.series().values()
    score = sweep.objective.score
    cells = {b: x for b, x in sweep.best_runs.items() if max(map(score, x)) < math.inf}
    if len(cells) < 2:
        return None
    answer = fit_sweep(sweep, Question(overhead))
    if answer.refusal:
        return None
    first = sweep.runs[0]
    least = min(statistics.fmean(run.sfo for run in runs) for runs in cells.values())
    examples = first.fixed_examples or (1 + overhead) * least
    limit = answer.recommended.value or answer.b_star_measured.value or min(cells)
    rates = {
        size: statistics.median_low(run.learning_rate or 0 for run in runs)
        for size, runs in cells.items()
        if first.rate_rule == "tuned"
    }
    return Baseline(limit, examples, rates)._asdict()


def _replace_file(found: FoundRamp, folder: Path) -> None:
    """Replaces or removes the earlier file of its series, and leaves all others as they are."""
    own = next((x for x in folder.glob("ramp*.json") if _label_in(x) == found.label), None)
    if found.ramp and found.wins:
        names = ("ramp.json" if n == 1 else f"ramp.{n}.json" for n in itertools.count(1))
        file = own or next(folder / name for name in names if not (folder / name).exists())
        write_atomically(
            file, json.dumps({"label": found.label} | as_document(found.ramp), indent=1)
        )
    elif own:
        with writing(own):
            own.unlink()


def _label_in(file: Path) -> object:
    try:
        return json.loads(file.read_bytes())["label"]
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return None


STUDY = RampStudy
