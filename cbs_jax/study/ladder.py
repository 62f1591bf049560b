"""A ladder: a search at each of several model sizes and budgets, and then the prediction."""

import dataclasses
import functools
import math
import re
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from cbs_jax import hosts
from cbs_jax.analysis.landscape import RateGuess
from cbs_jax.analysis.laws import allotting
from cbs_jax.analysis.laws.allotting import Allotment
from cbs_jax.analysis.laws.law import Law
from cbs_jax.analysis.laws.predicting import data_asked_for, extrapolate
from cbs_jax.analysis.laws.rates import rate_law
from cbs_jax.analysis.laws.span import Span
from cbs_jax.analysis.laws.sweeps import ScaledSweep
from cbs_jax.core.answer import NoAnswer, Question, Use
from cbs_jax.core.evidence import Evidence, sweep_name
from cbs_jax.core.option_types import POSITIVE
from cbs_jax.core.options import STUDIES
from cbs_jax.core.run import Status
from cbs_jax.core.sweep import Scale
from cbs_jax.errors import InputError, check_local, option
from cbs_jax.report.caveats import sentence
from cbs_jax.report.result import Result
from cbs_jax.store.ladders import ladder_of, write_ladder
from cbs_jax.study import running
from cbs_jax.study.budget_search import BudgetSearch, Guess
from cbs_jax.study.driver import Driver
from cbs_jax.study.kind import Study, result_of
from cbs_jax.study.purse import Purse
from cbs_jax.study.requests import Strategy, at_most, to_the_end, together
from cbs_jax.study.rungs import Family, Models, Rung, listed_rungs
from cbs_jax.study.search import Search, search_of
from cbs_jax.study.sources import predicted

# Sizes, rates and the costs of rungs are alike if they are within this factor.
_ALIKE = 2
# A decision is settled only if its interval spans at most this factor.
_SETTLED = 6
# The least standard deviation of the log rate that a rung starts from.
_RATE_DOUBT = 0.4
_OWN_FILES = re.compile(
    r"size-\d+-examples-\d+|ladder\.json.*|report\.html.*|extrapolation\..*|figures|tables|\..*"
    r"|next\.sh.*"
)


class _Said(NamedTuple):
    """An answer's setting, and the interval of its `recommended`."""

    use: Use | None
    interval: tuple[float, float | None] | None


class Ladder(Study):
    """It trains nothing itself: each of its rungs is a search, in a folder of its own."""

    kind = "ladder"
    analyse = staticmethod(extrapolate)


class RungSearch(Search):
    """A search that starts from a guess for each optimizer, and leaves enough for a law."""

    def __init__(self, rung: Rung, guesses: Mapping[str, Guess]) -> None:
        super().__init__(rung.options)
        self._rung, self._guesses = rung, guesses

    def record(self) -> dict[str, Any]:
        # Trying a failed run again would change what the later rungs can afford.
        tries_once = self._rung.most_runs is not None and not self.options.queue
        return super().record() | {"is_probe": self._rung.is_probe, "tries_once": tries_once}

    def strategy(self, driver: Driver) -> Strategy[None]:
        options, most = self.options, self._rung.most_runs
        sizes, seeds, searches = options.batch_sizes, options.seeds, []
        if self._rung.is_probe:
            return together([to_the_end([driver.series[0].spec(sizes[0], seeds[0])])])
        each = most and most // len(driver.series)
        first = Guess(_nearest(sizes, allotting.first_size((options.fixed_examples or [0])[0])))
        for series in driver.series:
            name = sweep_name(driver.run_of(series.spec(sizes[0], seeds[0])))
            guess = self._guesses.get(name, first)
            if options.queue:
                search = search_of(series, options)
            else:
                search = BudgetSearch(series, sizes, seeds, options.overhead, guess).rung(each)
            searches.append(at_most(each, search) if each else search)
        return together(searches)


def climb(
    family: Family | None,
    model_sizes: Sequence[int],
    paired: bool,
    spend: float | None,
    question: Question,
    given: dict[str, Any],
) -> Result:
    """Runs a ladder, with the `given` options of its searches, for the run in `question`."""
    named = {name for name, value in given.items() if value is not None}
    if others := named & STUDIES["ladder"].lacks:
        raise InputError(f"a ladder trains on fixed budgets; drop {option(min(others))}")
    budgets = named & {"fixed_tokens", "fixed_examples"}
    if budgets and spend is not None:
        raise InputError(
            f"{option('spend')} chooses the budgets; drop it, or {option(min(budgets))}"
        )
    if not budgets:
        given = _for_spending(given, paired)
    out = _checked_folder(given.get("out"))
    models, done = Models(family, model_sizes, given, out), list[Evidence]()
    options = models.probe(model_sizes[0]).options
    question = question.changed(overhead=options.overhead, multiple_of=options.multiple_of)
    rungs: Iterable[Rung]
    if budgets:
        rungs = listed_rungs(models, paired)
        _check_reach(rungs, question)
        if given.get("dry_run"):
            return _dry_run(_of_listed(rungs, models, question), models, question)
    else:
        share = allotting.DEFAULT_SPEND if spend is None else POSITIVE.read("spend", spend)
        if share > 1:
            raise InputError(f"{option('spend')} is a share of the run, up to 1; for 5%, give 0.05")
        purse = Purse(models, question, share)
        if given.get("dry_run"):
            return _dry_run(purse.expected(), models, question, is_guess=bool(purse.probes))
        rungs = _bought_rungs(models, purse, question, done)

    evidence = _train(rungs, done, question, out)
    if not evidence.finished:
        return result_of(evidence)
    try:
        return predicted(result_of(evidence))
    except InputError as error:
        kept = f". The ladder's runs are kept in {out}" if out else ""
        raise InputError(f"{error}{kept}") from None


def _for_spending(given: dict[str, Any], paired: bool) -> dict[str, Any]:
    """The options, without the steps that timings and statistics would add to the cost."""
    if paired:
        raise InputError(f"{option('paired')} pairs models with budgets; give those, or drop it")
    if given.get("statistics"):
        raise InputError(f"statistics cost more gradients than {option('spend')} allows; drop them")
    return given | {"statistics": False, "timing": bool(given.get("timing"))}


def _train(
    rungs: Iterable[Rung], done: list[Evidence], question: Question, out: Path | None
) -> Evidence:
    """Runs each rung and adds it to `done`, from which the next may be chosen."""
    started, below = time.monotonic(), list[tuple[Rung, Evidence]]()
    total = f" of {len(rungs)}" if isinstance(rungs, list) else ""
    for rung in rungs:
        options = rung.options
        if options.progress and not options.queue:
            number = 1 + sum(not own.is_probe for own, _ in below)
            title = "Measuring the model" if rung.is_probe else f"Rung {number}{total}"
            which = rung.scale if rung.scale.parameters else f"size {rung.size} on {rung.scale}"
            print(f"{title}: {which}", file=sys.stderr)
        if options.time_limit:
            left = max(options.time_limit - (time.monotonic() - started), 1e-9)
            rung = rung._replace(options=msgspec.structs.replace(options, time_limit=left))
        # A queue takes all the rungs at once, so none can start from the others.
        known = [] if options.queue else below
        guesses = hosts.decide(functools.partial(_guesses_for, rung, known, question))
        done.append(running.run_study(RungSearch(rung, guesses), rung.problem).evidence)
        below.append((rung, done[-1]))
        hosts.decide(functools.partial(_keep, ladder_of(done, len(done) + 1, question, out)))
        has_models = len({own.size for own, _ in below}) > 1
        _check_reports(done[-1], question, needs_parameters=has_models)
        if not (done[-1].finished or options.queue):
            break
    is_whole = all(part.finished for part in done)
    evidence = ladder_of(done, len(done) + (not is_whole), question, out)
    hosts.decide(functools.partial(_keep, evidence))
    return evidence


def _bought_rungs(
    models: Models, purse: Purse, question: Question, done: Sequence[Evidence]
) -> Iterator[Rung]:
    """Chooses each rung once those before it are `done`, and ends when the decision is settled."""
    for probe in purse.probes:
        purse.check_probe(probe, done)
        yield probe
    if not all(part.finished for part in done):
        return
    purse.learn(done)
    before, last = list[_Said](), None
    for allotment in purse.allotments(done):
        answers: list[_Said] = hosts.decide(lambda: _answers(done, question)) if last else []
        is_settled = before and all(map(_is_settled, before, answers))
        if is_settled or (last and allotment.cost < _ALIKE * last.cost):
            return
        examples = int(allotment.data / purse.length)
        yield models.rung(allotment.model_size, examples)._replace(most_runs=allotment.runs)
        before, last = answers, allotment
        if done[-1].finished and not any(x.status == Status.COMPLETED for x in done[-1].runs):
            raise InputError(
                "every run of a rung diverged, so the ladder spends no more; check that the data "
                "and the initial loss are finite, then lower the learning rate"
            )


def _answers(done: Sequence[Evidence], question: Question) -> list[_Said]:
    found = extrapolate(Evidence.joining(done), question)
    return [_Said(x.use, x.recommended.interval) for x in found]


def _is_settled(before: _Said, now: _Said) -> bool:
    """Whether the latest rung left the setting as it was, within a narrow interval."""
    if not (before.use and now.use and now.interval):
        return False
    low, high = now.interval
    sizes = now.use["batch_size"] / before.use["batch_size"]
    rates = (now.use["learning_rate"] or 1) / (before.use["learning_rate"] or 1)
    is_alike = all(1 / _ALIKE <= ratio <= _ALIKE for ratio in (sizes, rates))
    return is_alike and (high or math.inf) <= _SETTLED * low


def _of_listed(rungs: Sequence[Rung], models: Models, question: Question) -> list[Allotment]:
    parameters, length = models.parameters_for(question), models.length_for(question)
    return [
        Allotment(
            x.size,
            parameters[x.size],
            (x.options.fixed_examples or [0])[0] * length,
            allotting.RUNS * len(x.options.seeds) * models.count_series(x),
        )
        for x in rungs
    ]


def _dry_run(
    rungs: Sequence[Allotment], models: Models, question: Question, *, is_guess: bool = False
) -> Result:
    """A ladder with no runs, whose settings have the `plan` of its rungs."""
    last, length = rungs[-1], models.length_for(question)
    data = question.tokens or question.examples or last.data
    run = Scale(question.parameters or last.parameters, data)
    cost, available = (run.parameters or 1) * data, models.examples * length
    plan = {
        "rungs": [
            x._asdict() | {"share": x.cost / cost, "passes": x.data / available} for x in rungs
        ],
        "unit": "tokens" if question.tokens else "examples",
        "passes": data / available,
        "interval_factor": allotting.expected_factor(last, run, length),
        "is_guess": is_guess,
    }
    evidence = ladder_of([], len(rungs), question, None)
    return result_of(dataclasses.replace(evidence, settings=evidence.settings | {"plan": plan}))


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
    sweeps = [ScaledSweep(x, question) for own, part in below for x in part.sweeps if x.by_size]
    scale = rung.scale
    if sweeps and scale.parameters is None:
        # The nearest model that has reported its size stands in for this one.
        _, nearest = min(below, key=lambda pair: abs(pair[0].size - rung.size))
        like = nearest.sweeps[0]
        unit = "tokens" if like.tokens_per_example else "examples"
        scale = Scale(like.parameters, scale.data * (like.tokens_per_example or 1), unit)
    return guesses_from(sweeps, scale, rung.options.batch_sizes)


def guesses_from(
    sweeps: Sequence[ScaledSweep], scale: Scale, sizes: Sequence[int]
) -> dict[str, Guess]:
    """For each name among the sweeps, a guess at `scale`, with one of `sizes`."""

    def guess(own: Sequence[ScaledSweep]) -> Guess:
        law, rates = Law(own), rate_law(own)
        point = law.span.point(scale)
        # Half of the limit is about as good as b⋆, takes fewer steps, and is better known.
        name, share = ("recommended", 0.5) if law.prices_data else ("b_star", 1)
        size = _nearest(sizes, share * math.exp(min(law.log_size(name, point).mean, 40)))
        if rates is None:
            return Guess(size)
        mean, variance = rates.log_rate(point, size)
        return Guess(size, RateGuess(size, math.exp(mean), math.sqrt(variance + _RATE_DOUBT**2)))

    usable = [sweep for sweep in sweeps if sweep.has_shape]
    names = {own.sweep.name for own in usable}
    return {name: guess([own for own in usable if own.sweep.name == name]) for name in names}


def _nearest(sizes: Sequence[int], wanted: float) -> int:
    return min(sizes, key=lambda size: abs(math.log(size / wanted)))


def _checked_folder(out: Any) -> Path | None:
    if out is None:
        return None
    path = check_local(out)
    if others := [x.name for x in path.glob("*") if not _OWN_FILES.fullmatch(x.name)]:
        raise InputError(
            f"{path} holds other work ({min(others)}), not a ladder; name another folder"
        )
    return path


def _check_reach(rungs: Sequence[Rung], question: Question) -> None:
    """Raises if these rungs could not speak for the wanted run, whatever they showed."""
    span = Span([x.scale._replace(parameters=x.scale.parameters or x.size) for x in rungs])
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
    if (data_varies or not models_vary) and not has_data:
        amounts = f"{option('tokens')} or {option('examples')}"
        raise InputError(f"the answer depends on the data too; give {amounts}")


STUDY = Ladder
