"""A scan's runs as sweeps, from which a law across scales is fitted. Nothing here needs JAX."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from cbs_jax.analysis.laws.sweeps import Sweep, sweeps_of_final_losses, sweeps_of_steps
from cbs_jax.analysis.question import Question
from cbs_jax.core.run import Status, constant
from cbs_jax.errors import InputError
from cbs_jax.results import readings
from cbs_jax.results.objections import objection_to
from cbs_jax.results.reported import refined
from cbs_jax.results.scan import ScanResult, has_fixed_budget
from cbs_jax.results.summary import observation_of

# Two things grow alike if the logarithms of their growth are within this share of each other.
_SAME_GROWTH = 0.25


def sweeps_of(result: ScanResult, question: Question) -> list[Sweep]:
    """One for each optimizer and budget. A scan with runs to go has none that can be trusted."""
    if not result.finished:
        raise InputError(f"{_place(result)} is unfinished; finish it, or leave it out")
    problem, options = result.settings["problem"], result.settings["options"]
    parameters, length = problem["parameters"], problem.get("tokens_per_example")
    question = dataclasses.replace(question, hyper_scaling=options.get("hyper_scaling", "none"))
    runs = constant(result.runs)
    if objection := objection_to(runs, question.overhead):
        raise InputError(f"{_place(result)} gives no answer: {objection}")
    if has_fixed_budget(result):
        ended = (x for x in runs if x.status.has_ended and x.status != Status.FAILED)
        losses = [readings.final_loss_of(run, length) for run in ended]
        return list(sweeps_of_final_losses(losses, parameters, question))
    observed = refined(list(map(observation_of, runs)), runs, options["target"])
    return list(sweeps_of_steps(observed, parameters, length, f"{options['target']:g}", question))


def check_comparable(results: Sequence[ScanResult], assume_unchanged: bool) -> None:
    """Raises unless the scans judge their runs alike, and differ in nothing but their scale."""
    measures = sorted({readings.watched(result.settings["options"]) for result in results})
    if measures[1:]:
        raise InputError(f"some scans watch the {' and others the '.join(measures)}; give one kind")
    for one, other in () if assume_unchanged else itertools.combinations(results, 2):
        for difference in _differences(one, other):
            raise InputError(
                f"{_place(one)} and {_place(other)} {difference}, so no one law holds for both; "
                "extrapolate from each kind alone, or give --assume-unchanged if they are one"
            )


def _place(result: ScanResult) -> str:
    return str(result.folder or "a scan")


def _differences(*results: ScanResult) -> Iterator[str]:
    one, other = (result.settings for result in results)
    problems = one["problem"], other["problem"]
    if any("trainer" in problem for problem in problems):
        yield from _of_trainers(one, other, _data(results[1]) / _data(results[0]))
        return

    def differ(name: str) -> bool:
        return len({str(problem.get(name)) for problem in problems}) > 1

    families = {
        (problem["model"] or "").split("(")[0].rstrip("0123456789 ") for problem in problems
    }
    if len(families) > 1:
        yield "trained different kinds of model"
    # Data sets of different lengths may be parts of one, and other models may have other inputs.
    are_alike = not (differ("examples") or differ("example_shapes"))
    if are_alike and all(problem.get("data") for problem in problems) and differ("data"):
        yield "trained on different data"
    if (
        not differ("shapes")
        and differ("example_shapes")
        and all("example_shapes" in x for x in problems)
    ):
        yield "trained on different data"
    for name in one.get("optimizers", {}).keys() & other.get("optimizers", {}).keys():
        known = one["optimizers"][name], other["optimizers"][name]
        for part in "kind", "state":
            if all(part in x for x in known) and known[0][part] != known[1][part]:
                yield f"have different optimizers under the label {name!r}"


def _data(result: ScanResult) -> float:
    """Its least budget, or the fewest examples that reached its target."""
    ended = (x for x in result.runs if x.status in (Status.REACHED, Status.COMPLETED))
    return min((run.fixed_examples or run.sfo for run in ended), default=1) or 1


def _inputs_of(settings: dict[str, Any], kind: str) -> dict[str, str]:
    """Files go by their paths in the project, so that two copies of it are compared."""
    inputs = settings.get("inputs", {})
    project = inputs.get("working_folder", "") + "/"
    return {name.removeprefix(project): x for name, x in inputs.get(kind, {}).items()}


def _of_trainers(one: dict[str, Any], other: dict[str, Any], growth: float) -> Iterator[str]:
    """A number that grows as the data does, by `growth`, is the scale itself."""

    def is_scale(before: str, after: str) -> bool:
        try:
            ratio = float(after.rpartition("=")[2]) / float(before.rpartition("=")[2])
        except (ValueError, ZeroDivisionError):
            return False
        return ratio > 0 and abs(math.log(ratio / growth)) < _SAME_GROWTH * abs(math.log(growth))

    trainers = [x["problem"].get("trainer", {"text": "a Problem"}) for x in (one, other)]
    if len({trainer.get("digest", trainer["text"]) for trainer in trainers}) > 1:
        pairs = itertools.zip_longest(*(x["text"].split() for x in trainers), fillvalue="")
        changed = [pair for pair in pairs if pair[0] != pair[1]]
        if not (changed and all(itertools.starmap(is_scale, changed))):
            yield f"had different trainers, {trainers[0]['text']} and {trainers[1]['text']}"
    if all("code" in x for x in trainers) and trainers[0]["code"] != trainers[1]["code"]:
        yield "had different trainers, since its code was changed"
    for kind in "files", "variables", "values":
        before, after = (_inputs_of(x, kind) for x in (one, other))
        for name in sorted(before.keys() & after.keys()):
            if before[name] != after[name] and not is_scale(before[name], after[name]):
                yield f"had different trainers, since {name} was changed"
