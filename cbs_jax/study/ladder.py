"""A ladder: a search at each of several model sizes and budgets, and then the prediction."""

import functools
import itertools
import math
import re
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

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
from cbs_jax.core.run import Status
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
from cbs_jax.trainers.external.command import fill, split

Family = Callable[[int], Any]
# A rung leaves out the batch sizes that would give it fewer steps than this.
FEWEST_STEPS = 10
_OWN_FILES = re.compile(
    r"size-\d+-examples-\d+|ladder\.json.*|report\.html.*|extrapolation\..*|figures|tables|\..*"
    r"|next\.sh.*"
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
        if self.options.queue:
            return super().strategy(driver)
        sizes, seeds, rungs = self.options.batch_sizes, self.options.seeds, []
        for series in driver.series:
            run = driver.run_of(series.spec(sizes[0], seeds[0]))
            guess = self._guesses.get(sweep_name(run))
            rungs.append(BudgetSearch(series, sizes, seeds, self.options.overhead, guess).rung())
        return together(rungs)


class Rung(NamedTuple):
    """One model on one budget, with the options of its search.

    Attributes:
        scale: For a user's own trainer, it has no parameters until a run has reported them.
        problem: A `Problem`, a user's function, or None for a command.
    """

    scale: Scale
    size: int
    problem: Any
    options: Options


def climb(
    family: Family | None,
    model_sizes: Sequence[int],
    paired: bool,
    question: Question,
    given: dict[str, Any],
) -> Result:
    """Runs a ladder, with the `given` options of its searches, for the run in `question`."""
    if others := {x for x in given if given[x] is not None} & STUDIES["ladder"].lacks:
        raise InputError(f"a ladder trains on fixed budgets; drop {option(min(others))}")
    started, out = time.monotonic(), _checked_folder(given.get("out"))
    rungs = _rungs(family, model_sizes, paired, given, out)
    first = rungs[0].options
    question = question.changed(overhead=first.overhead, multiple_of=first.multiple_of)
    _check_reach(rungs, question)

    parts: list[Evidence] = []
    for number, rung in enumerate(rungs, 1):
        options = rung.options
        if options.progress and not options.queue:
            print(f"Rung {number} of {len(rungs)}: {rung.scale}", file=sys.stderr)
        if options.time_limit:
            left = max(options.time_limit - (time.monotonic() - started), 1e-9)
            options = msgspec.structs.replace(options, time_limit=left)
        # A queue takes all the rungs at once, so none can start from the others.
        below = [] if options.queue else list(zip(rungs, parts, strict=False))
        guesses = hosts.decide(functools.partial(_guesses_for, rung, below, question))
        parts.append(running.run_study(RungSearch(options, guesses), rung.problem).evidence)
        evidence = ladder_of(parts, len(rungs), question, out)
        hosts.decide(functools.partial(_keep, evidence))
        _check_reports(parts[-1], question, needs_parameters=len(set(model_sizes)) > 1)
        if not (parts[-1].finished or options.queue):
            break
    if not evidence.finished:
        return result_of(evidence)
    try:
        return predicted(result_of(evidence))
    except InputError as error:
        kept = f". The ladder's runs are kept in {out}" if out else ""
        raise InputError(f"{error}{kept}") from None


def _keep(ladder: Evidence) -> None:
    write_ladder(ladder)
    running.write_script(ladder)


def _check_reports(rung: Evidence, question: Question, *, needs_parameters: bool) -> None:
    """Raises as soon as it shows that a user's own trainer does not report what the law needs."""
    for sweep in rung.sweeps:
        if not any(run.status == Status.COMPLETED for run in sweep.runs):
            continue
        if (needs_parameters or question.parameters) and not sweep.parameters:
            raise InputError(
                'the trainer does not say how large its model is; add "parameters" to its reports, '
                "as BatchSizeCallback does, and name another folder"
            )
        if question.tokens and not sweep.tokens_per_example:
            raise InputError(
                f"the trainer reports no fixed length of its examples; give {option('examples')} "
                f"in place of {option('tokens')}, which keeps the runs so far"
            )


def _guesses_for(
    rung: Rung, below: Sequence[tuple[Rung, Evidence]], question: Question
) -> dict[str, Guess]:
    sweeps = [ScaledSweep(sweep, question) for _, part in below for sweep in part.sweeps]
    scale = rung.scale
    if sweeps and scale.parameters is None:
        # The nearest model that has reported its size stands in for this one.
        _, nearest = min(below, key=lambda pair: abs(pair[0].size - rung.size))
        like = nearest.sweeps[0]
        scale = Scale(like.parameters, scale.data * (like.tokens_per_example or 1))
    return guesses_from(sweeps, scale, rung.options.batch_sizes)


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
    family: Family | None,
    model_sizes: Sequence[int],
    paired: bool,
    given: dict[str, Any],
    out: Path | None,
) -> list[Rung]:
    """Every rung, the cheapest first. All are checked before any is trained."""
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
    command = _command(family, given.get("command"), model_sizes)
    problems = {size: None if command else _problem(family, size) for size in model_sizes}
    if len(set(map(_tokens_per_example, problems.values()))) > 1:
        raise InputError("the models of a ladder must have the same tokens_per_example")

    def rung(size: int, budget: int) -> Rung:
        problem, length = problems[size], _tokens_per_example(problems[size])
        examples = budget // (length or 1) if names == ["fixed_tokens"] else budget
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
        if command:
            own["command"] = [fill(word, {"model_size": size}) for word in command]
        options = checking.checked_options(Search, problem, own)
        data = (examples * length, "tokens") if length else (examples, "examples")
        return Rung(Scale(_parameters(problem), *data), size, problem, options)

    rungs = itertools.starmap(rung, pairs)
    return sorted(rungs, key=lambda x: (x.scale.parameters or x.size) * x.scale.data)


def _command(family: Family | None, command: Any, model_sizes: Sequence[int]) -> list[str]:
    """The words of the command; none if the ladder has a family."""
    if (family is None) == (command is None):
        raise InputError(
            f"give a ladder either a function from a size to a Problem, or {option('command')}"
        )
    words = [] if command is None else split(command)
    if words and model_sizes[1:] and not any("{model_size}" in word for word in words):
        raise InputError("the command has no {model_size}; put that where it takes the value")
    return words


def _problem(family: Any, size: int) -> Any:
    """A `Problem`, or a user's function that trains."""
    if not callable(family):
        raise InputError(
            f"a ladder needs a function from a size to a Problem, not a {type(family).__name__}"
        )
    with blaming(f"making the problem of size {size}"):
        problem = family(size)
    if callable(problem):
        return problem
    from cbs_jax.problem.problem import Problem

    if not isinstance(problem, Problem):
        raise InputError(
            f"for size {size} the function gave a {type(problem).__name__}, and not a Problem or "
            "a function that trains"
        )
    return problem


def _tokens_per_example(problem: Any) -> int | None:
    return getattr(problem, "tokens_per_example", None)


def _parameters(problem: Any) -> int | None:
    if problem is None or callable(problem):
        return None
    import jax

    from cbs_jax.engine.task import parameter_shapes

    return sum(leaf.size for leaf in jax.tree.leaves(parameter_shapes(problem)[0]))


def _check_reach(rungs: Sequence[Rung], question: Question) -> None:
    """Raises if these rungs could not speak for the wanted run, whatever they showed."""
    span = Span([x.scale._replace(parameters=x.scale.parameters or x.size) for x in rungs])
    if span.is_one_scale:
        raise InputError("a ladder needs several scales; give budgets or model sizes further apart")
    if rungs[0].scale.parameters is None:
        return _check_named(span, question)
    try:
        data = data_asked_for(question, span.unit, rungs[0].problem.tokens_per_example)
        span.locate(question.parameters, data)
    except NoAnswer as reason:
        counts = {x.size: f"{x.scale.parameters:,} at size {x.size}" for x in rungs}
        listed = ", ".join(counts.values())
        raise InputError(
            f"{sentence(reason.caveat)}. The models' parameters are {listed}"
        ) from None


def _check_named(span: Span, question: Question) -> None:
    """What can be told before a user's own trainer has reported its models' sizes."""
    has_data, (models_vary, data_varies) = question.tokens or question.examples, span.varies
    if span.is_confounded:
        return
    if models_vary and not question.parameters:
        raise InputError(f"the answer depends on the parameters too; give {option('parameters')}")
    if data_varies and not has_data:
        amounts = f"{option('tokens')} or {option('examples')}"
        raise InputError(f"the answer depends on the data too; give {amounts}")


STUDY = Ladder
