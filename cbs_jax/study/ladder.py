"""A ladder: a search at each of several model sizes and budgets, and then the prediction."""

import functools
import itertools
import math
import re
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from cbs_jax import hosts
from cbs_jax.analysis.laws.law import Law
from cbs_jax.analysis.laws.predicting import data_asked_for, extrapolate
from cbs_jax.analysis.laws.rates import rate_law
from cbs_jax.analysis.laws.span import Span
from cbs_jax.analysis.laws.sweeps import FEWEST_SIZES, ScaledSweep
from cbs_jax.core.answer import NoAnswer, Question
from cbs_jax.core.evidence import Evidence, sweep_name
from cbs_jax.core.options import OPTIONS, STUDIES, Options
from cbs_jax.core.ramp import Ramp
from cbs_jax.core.sweep import MAX_SWEEPS, Scale
from cbs_jax.errors import InputError, blaming, check_count, check_local, option
from cbs_jax.report.caveats import sentence
from cbs_jax.report.result import Result
from cbs_jax.store.ladders import ladder_of, write_ladder
from cbs_jax.study import checking, running
from cbs_jax.study.budget_search import BudgetSearch, Guess
from cbs_jax.study.driver import Driver
from cbs_jax.study.kind import Study, result_of
from cbs_jax.study.requests import Strategy, together
from cbs_jax.study.search import Search
from cbs_jax.study.sources import predicted

if TYPE_CHECKING:
    from cbs_jax.problem.problem import Problem

# A rung leaves out the batch sizes that would give it fewer steps than this.
FEWEST_STEPS = 10
_OWN_FILES = re.compile(
    r"size-\d+-examples-\d+|ladder\.json.*|report\.html.*|extrapolation\..*|figures|tables|\..*"
)


class Ladder(Study):
    """It trains nothing itself: each of its rungs is a search, in a folder of its own."""

    kind = "ladder"
    analyse = staticmethod(extrapolate)


class RungSearch(Search):
    """A search that starts from a guess for each optimizer, and leaves enough for a law."""

    def __init__(self, options: Options, guesses: Mapping[str, Guess]) -> None:
        super().__init__(options)
        self._guesses = guesses

    def strategy(self, driver: Driver) -> Strategy[None]:
        sizes, seeds, rungs = self.options.batch_sizes, self.options.seeds, []
        for series in driver.series:
            run = driver.run_of(series.spec(sizes[0], seeds[0]))
            guess = self._guesses.get(sweep_name(run))
            rungs.append(BudgetSearch(series, sizes, seeds, self.options.overhead, guess).rung())
        return together(rungs)


class Rung(NamedTuple):
    """One model on one budget, with the options of its search."""

    scale: Scale
    size: int
    problem: "Problem"
    options: Options


def climb(
    family: Callable[[int], "Problem"],
    model_sizes: Sequence[int],
    paired: bool,
    question: Question,
    given: dict[str, Any],
) -> Result:
    """Runs a ladder, with the `given` options of its searches, for the run in `question`."""
    if others := {x for x in given if given[x] is not None} & STUDIES["ladder"].lacks:
        raise InputError(f"a ladder trains a Problem on fixed budgets; drop {option(min(others))}")
    started, out = time.monotonic(), _checked_folder(given.get("out"))
    rungs = _rungs(family, model_sizes, paired, given, out)
    first = rungs[0].options
    question = question.changed(overhead=first.overhead, multiple_of=first.multiple_of)
    _check_reach(rungs, question)

    parts: list[Evidence] = []
    for number, (scale, _, problem, options) in enumerate(rungs, 1):
        if options.progress:
            print(f"Rung {number} of {len(rungs)}: {scale}", file=sys.stderr)
        if options.time_limit:
            left = max(options.time_limit - (time.monotonic() - started), 1e-9)
            options = msgspec.structs.replace(options, time_limit=left)
        below = [ScaledSweep(sweep, question) for part in parts for sweep in part.sweeps]
        guesses = hosts.decide(functools.partial(guesses_from, below, scale, options.batch_sizes))
        parts.append(running.run_study(RungSearch(options, guesses), problem).evidence)
        evidence = ladder_of(parts, len(rungs), question, out)
        hosts.decide(functools.partial(write_ladder, evidence))
        if not parts[-1].finished:
            return result_of(evidence)
    try:
        return predicted(result_of(evidence))
    except InputError as error:
        kept = f". The ladder's runs are kept in {out}" if out else ""
        raise InputError(f"{error}{kept}") from None


def guesses_from(
    sweeps: Sequence[ScaledSweep], scale: Scale, sizes: Sequence[int]
) -> dict[str, Guess]:
    """For each name among the sweeps, a guess at `scale`, with one of `sizes`."""

    def guess(own: Sequence[ScaledSweep]) -> Guess:
        law, rates = Law(own), rate_law(own)
        point = law.span.point(scale)
        best = law.log_size("b_star", point).mean
        return Guess(
            min(sizes, key=lambda size: abs(math.log(size) - best)),
            {size: math.exp(rates.log_rate(point, size).mean) for size in sizes} if rates else {},
        )

    usable = [sweep for sweep in sweeps if sweep.has_shape]
    names = {own.sweep.name for own in usable}
    return {name: guess([own for own in usable if own.sweep.name == name]) for name in names}


def _checked_folder(out: Any) -> Path | None:
    if out is None:
        return None
    path = check_local(out)
    if others := [x.name for x in path.glob("*") if not _OWN_FILES.fullmatch(x.name)]:
        raise InputError(
            f"{path} holds other work ({min(others)}), not a ladder; name another folder"
        )
    return path


def _rungs(
    family: Callable[[int], "Problem"],
    model_sizes: Sequence[int],
    paired: bool,
    given: dict[str, Any],
    out: Path | None,
) -> list[Rung]:
    """Every rung, the cheapest first. All are checked before any is trained."""
    import jax

    from cbs_jax.engine.task import parameter_shapes

    names = [name for name in ("fixed_tokens", "fixed_examples") if given.get(name) is not None]
    if len(names) != 1:
        either = f"{option('fixed_tokens')} or {option('fixed_examples')}"
        raise InputError(f"give a ladder its budgets, as either {either}")
    budgets = OPTIONS[names[0]].type.check(option(names[0]), given[names[0]])
    if paired and len(budgets) != len(model_sizes):
        raise InputError(f"{option('paired')} needs as many different budgets as model sizes")
    pairs = [*(zip if paired else itertools.product)(model_sizes, budgets)]
    if len(pairs) > MAX_SWEEPS:
        raise InputError(
            f"that makes {len(pairs):,} sweeps, and the limit is {MAX_SWEEPS}; give fewer"
        )
    batch_sizes = OPTIONS["batch_sizes"].type.check("batch_sizes", given["batch_sizes"])
    if any(isinstance(size, Ramp) for size in batch_sizes):
        raise InputError("a ladder chooses among constant sizes; give ramps to scan")
    if out and given.get("lr_scaling") is None:  # Added rungs keep to the rule of the others.
        rules = hosts.decide(
            lambda: [checking.rule_of_folder(x) for x in sorted(out.glob("size-*"))]
        )
        kept: dict[str, Any] = next(filter(None, rules), {})
        given = given | {name: value for name, value in kept.items() if given.get(name) is None}
    problems = {size: _problem(family, size) for size in model_sizes}
    if len({problem.tokens_per_example for problem in problems.values()}) > 1:
        raise InputError("the models of a ladder must have the same tokens_per_example")

    def rung(size: int, budget: int) -> Rung:
        problem, length = problems[size], problems[size].tokens_per_example or 1
        examples = budget // length if names == ["fixed_tokens"] else budget
        sizes = {
            x
            for x in (check_count("a batch size", b) for b in batch_sizes)
            if x * FEWEST_STEPS <= examples
        }
        if len(sizes) < FEWEST_SIZES:
            raise InputError(
                f"a rung needs {FEWEST_SIZES} batch sizes that take {FEWEST_STEPS} steps or more "
                f"on its {examples:,} examples; give more or smaller sizes, or larger budgets"
            )
        folder = out and out / f"size-{size}-examples-{examples}"
        own = given | {names[0]: budget, "batch_sizes": sorted(sizes), "out": folder}
        options = checking.checked_options(Search, problem, own)
        parameters = sum(leaf.size for leaf in jax.tree.leaves(parameter_shapes(problem)[0]))
        return Rung(
            Scale(
                parameters,
                examples * length,
                "tokens" if problem.tokens_per_example else "examples",
            ),
            size,
            problem,
            options,
        )

    rungs = itertools.starmap(rung, pairs)
    return sorted(rungs, key=lambda x: (x.scale.parameters or 0) * x.scale.data)


def _problem(family: Callable[[int], "Problem"], size: int) -> "Problem":
    from cbs_jax.problem.problem import Problem

    if not callable(family):
        raise InputError(
            f"a ladder needs a function from a size to a Problem, not a {type(family).__name__}"
        )
    with blaming(f"making the problem of size {size}"):
        problem = family(size)
    if not isinstance(problem, Problem):
        raise InputError(
            f"for size {size} the function gave a {type(problem).__name__}, and not a Problem"
        )
    return problem


def _check_reach(rungs: Sequence[Rung], question: Question) -> None:
    """Raises if these rungs could not speak for the wanted run, whatever they showed."""
    span = Span([rung.scale for rung in rungs])
    if span.is_one_scale:
        raise InputError("a ladder needs several scales; give budgets or model sizes further apart")
    try:
        data = data_asked_for(question, span.unit, rungs[0].problem.tokens_per_example)
        span.locate(question.parameters, data)
    except NoAnswer as reason:
        counts = {x.size: f"{x.scale.parameters:,} at size {x.size}" for x in rungs}
        listed = ", ".join(counts.values())
        raise InputError(
            f"{sentence(reason.caveat)}. The models' parameters are {listed}"
        ) from None


STUDY = Ladder
