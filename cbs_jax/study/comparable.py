"""Tells whether some studies differ in nothing but their scale, as one law needs."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from cbs_jax.core.evidence import Evidence
from cbs_jax.core.objective import watched
from cbs_jax.core.run import Status
from cbs_jax.errors import InputError, option

# Two things grow alike if the logarithms of their growth are within this share of each other.
_SAME_GROWTH = 0.25


def check_comparable(studies: Sequence[Evidence], assume_unchanged: bool) -> None:
    """Raises unless they are finished, judge their runs alike, and trained the same thing."""
    for study in studies:
        if not study.finished:
            raise InputError(f"{name_of(study)} is unfinished; finish it, or leave it out")
    measures = sorted({watched(study.options) for study in studies})
    if measures[1:]:
        raise InputError(f"some scans watch the {' and others the '.join(measures)}; give one kind")
    for one, other in () if assume_unchanged else itertools.combinations(studies, 2):
        for difference in _differences(one, other):
            raise InputError(
                f"{name_of(one)} and {name_of(other)} {difference}, so no one law holds for "
                f"both; extrapolate from each kind alone, or give {option('assume_unchanged')} "
                "if they are one"
            )


def name_of(study: Evidence) -> str:
    return str(study.folder or study.name or "a scan")


def _differences(*studies: Evidence) -> Iterator[str]:
    one, other = (study.settings for study in studies)
    problems = one["problem"], other["problem"]
    if any("trainer" in problem for problem in problems):
        models = [{sweep.parameters for sweep in study.sweeps} - {None} for study in studies]
        is_resized = all(models) and models[0].isdisjoint(models[1])
        yield from _of_trainers(one, other, _data(studies[1]) / _data(studies[0]), is_resized)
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


def _data(study: Evidence) -> float:
    """Its least budget, or the fewest examples that reached its target."""
    ended = (x for x in study.runs if x.status in (Status.REACHED, Status.COMPLETED))
    return min((run.fixed_examples or run.sfo for run in ended), default=1) or 1


def _inputs_of(settings: dict[str, Any], kind: str) -> dict[str, str]:
    """Files go by their paths in the project, so that two copies of it are compared."""
    inputs = settings.get("inputs", {})
    project = inputs.get("working_folder", "") + "/"
    return {name.removeprefix(project): x for name, x in inputs.get(kind, {}).items()}


def _of_trainers(
    one: dict[str, Any], other: dict[str, Any], growth: float, is_resized: bool
) -> Iterator[str]:
    """A number that grows as the data does, by `growth`, is the scale itself.

    So is any whole number, such as a width, if the model `is_resized`.
    """

    def is_scale(before: str, after: str) -> bool:
        before, after = before.rpartition("=")[2], after.rpartition("=")[2]
        if is_resized and before.isdigit() and after.isdigit():
            return True
        try:
            ratio = float(after) / float(before)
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
