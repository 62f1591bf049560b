"""A ladder: a search at each of several model sizes and budgets, and then the prediction."""

import dataclasses
import functools
import itertools
import re
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import msgspec

from cbs_jax import hosts
from cbs_jax.analysis.laws.extrapolation import Extrapolation, Wanted, check_sweep_count
from cbs_jax.analysis.laws.span import Span
from cbs_jax.analysis.laws.sweeps import FEWEST_SIZES, Scale, Sweep
from cbs_jax.analysis.question import Question
from cbs_jax.core.options import OPTIONS, Options
from cbs_jax.core.ramp import Ramp
from cbs_jax.engine.task import parameter_shapes
from cbs_jax.errors import InputError, blaming, check_count, check_local
from cbs_jax.problem.problem import Problem
from cbs_jax.results.scan import ScanResult
from cbs_jax.results.sweeps import sweeps_of
from cbs_jax.store.folder import write_atomically
from cbs_jax.strategy.guesses import guesses_from
from cbs_jax.study import studies
from cbs_jax.study.extrapolating import UNFINISHED, extrapolate
from cbs_jax.study.rate_rules import rule_of_folder, with_rate_rule

# A rung leaves out the batch sizes that would give it fewer steps than this.
FEWEST_STEPS = 10
_OWN_FILES = re.compile(r"size-\d+-examples-\d+|report\.html.*|extrapolation\..*|\..*")


class Rung(NamedTuple):
    """One model on one budget, with the options of its search."""

    scale: Scale
    size: int
    problem: Problem
    options: Options


def ladder(
    family: Callable[[int], Problem],
    model_sizes: Sequence[int],
    paired: bool,
    wanted: Wanted,
    given: dict[str, Any],
    keep: studies.Keep,
) -> Extrapolation:
    """Runs the ladder with a search's `given` options, and calls `keep` with each rung's result."""
    started, out = time.monotonic(), _checked_folder(given.get("out"))
    rungs = _rungs(family, model_sizes, paired, given, out)
    options, length = rungs[0].options, rungs[0].problem.tokens_per_example
    unit, question = (
        "tokens" if length else "examples",
        Question(options.overhead, options.multiple_of),
    )
    _check_reach(rungs, wanted, unit, length)
    results: list[ScanResult] = []
    sweeps: list[Sweep] = []
    used = 0
    for number, (scale, _, problem, own) in enumerate(rungs, 1):
        if own.progress:
            print(f"Rung {number} of {len(rungs)}: {scale.describe(unit)}", file=sys.stderr)
        if own.time_limit:
            left = max(own.time_limit - (time.monotonic() - started), 1e-9)
            own = msgspec.structs.replace(own, time_limit=left)
        guesses = hosts.decide(functools.partial(guesses_from, sweeps, scale, own.batch_sizes))
        results.append(result := studies.search(problem, own, keep, guesses))
        used += result.examples_used
        if not result.finished:
            note = (
                f"The ladder is unfinished, at rung {number} of {len(rungs)}; repeat it to go on."
            )
            return Extrapolation((), options.overhead, 256, (note,), out, False, used)
        sweeps += sweeps_of(result, question)
        hosts.decide(functools.partial(_mark, out, number < len(rungs)))
    try:
        found = extrapolate(results, wanted, options.overhead, options.multiple_of, 256, {}, True)
    except InputError as error:
        kept = f". The ladder's runs are kept in {out}" if out else ""
        raise InputError(f"{error}{kept}") from None
    note = f"The ladder's {len(rungs)} searches used {used:,} examples."
    return dataclasses.replace(found, notes=(*found.notes, note), folder=out, examples_used=used)


def _mark(out: Path | None, is_unfinished: bool) -> None:
    """Between two rungs, nothing else in the folder shows that more are to come."""
    if out and is_unfinished:
        write_atomically(out / UNFINISHED, "")
    elif out:
        (out / UNFINISHED).unlink(missing_ok=True)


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
    family: Callable[[int], Problem],
    model_sizes: Sequence[int],
    paired: bool,
    given: dict[str, Any],
    out: Path | None,
) -> list[Rung]:
    """Every rung, the cheapest first. All are checked before any is trained."""
    names = [name for name in ("fixed_tokens", "fixed_examples") if given.get(name) is not None]
    if len(names) != 1:
        raise InputError("give a ladder its budgets, as either fixed_tokens or fixed_examples")
    budgets = OPTIONS[names[0]].type.check(names[0], given[names[0]])
    if paired and len(budgets) != len(model_sizes):
        raise InputError("paired needs as many different budgets as model sizes")
    pairs = [*(zip if paired else itertools.product)(model_sizes, budgets)]
    check_sweep_count(len(pairs))
    batch_sizes = OPTIONS["batch_sizes"].type.check("batch_sizes", given["batch_sizes"])
    if any(isinstance(size, Ramp) for size in batch_sizes):
        raise InputError("a ladder chooses among constant sizes; give ramps to scan")
    if out and given.get("lr_scaling") is None:  # Added rungs keep to the rule of the others.
        rules = hosts.decide(lambda: [rule_of_folder(x) for x in sorted(out.glob("size-*"))])
        given = with_rate_rule("ladder", given, next(filter(None, rules), {}), lambda: False)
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
        options = studies.checked_options("search", problem, own)
        parameters = sum(leaf.size for leaf in jax.tree.leaves(parameter_shapes(problem)[0]))
        return Rung(Scale(parameters, examples * length), size, problem, options)

    rungs = itertools.starmap(rung, pairs)
    return sorted(rungs, key=lambda x: (x.scale.parameters or 0) * x.scale.data)


def _problem(family: Callable[[int], Problem], size: int) -> Problem:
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


def _check_reach(rungs: Sequence[Rung], wanted: Wanted, unit: str, length: int | None) -> None:
    """Raises if these rungs could not speak for the wanted run, whatever they showed."""
    span = Span([rung.scale for rung in rungs], unit)
    if span.is_one_scale:
        raise InputError("a ladder needs several scales; give budgets or model sizes further apart")
    try:
        span.locate(wanted.parameters, wanted.data(unit, length))
    except InputError as error:
        counts = {x.size: f"{x.scale.parameters:,} at size {x.size}" for x in rungs}
        listed = ", ".join(counts.values())
        raise InputError(f"{error}. The models' parameters are {listed}") from None
