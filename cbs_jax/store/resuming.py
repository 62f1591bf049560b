"""Tells whether a scan continues the study in its folder, and joins their descriptions."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from cbs_jax.core.options import MAX_STEPS, OPTIONS, Options, Role
from cbs_jax.core.run import Run, examples_at
from cbs_jax.errors import InputError, option

FIXED_OPTIONS = tuple(name for name, option in OPTIONS.items() if option.role is Role.FIXED)
# The same code may trace differently under other versions of these.
TRACERS = ("cbs-jax", "jax", "flax", "optax")
_CALLBACK_STEPS = 32
Description = dict[str, Any]


class Recognisable(Protocol):
    """What a folder has to know of a study to tell whether it is its own."""

    @property
    def options(self) -> Options: ...

    @property
    def examples(self) -> int | None:
        """The size of the training set, unless it is a stream."""

    @property
    def runs(self) -> Sequence[Run]:
        """The runs of a plain scan, or a run of each kind that a strategy may ask for."""

    def describe(self, *, with_digests: bool) -> Description:
        """The problem, optimizers, options and versions, as `settings.json` has them."""

    def update_digest(self, run: Run, *, with_eval_params: bool = True) -> str | None:
        """A digest of what the optimizer of that name computes in that run."""

    def accumulation(self, run: Run) -> int | None:
        """How many gradients that optimizer gathers for an update of the run, if several."""

    def had_varying_digest(self) -> bool:
        """Whether format 1 gave this same problem another digest in each process."""


class Rerun(NamedTuple):
    """A run of one of these optimizers must repeat its losses for so many steps."""

    optimizers: list[str]
    steps: int


class Merged(NamedTuple):
    settings: Description
    # The IDs of runs that were evaluated at the wrong weights, and so must be trained again.
    superseded: list[str]
    warnings: list[str]
    # Where the digests cannot tell whether today's code made the folder's runs.
    reruns: list[Rerun]
    # The differences that the user has said are none.
    assumed: list[str]


def if_unchanged() -> str:
    """The way out for a user who knows better than the digests."""
    return f"If the change cannot alter any run, say so with {option('assume_unchanged')}"


def merge(old: Description, new: Description, study: Recognisable, where: object) -> Merged:
    """The study `old` grown by the scan `new`. Raises if they are not the same study."""
    other_trainer = _other_trainer(old["problem"].get("trainer"), new["problem"].get("trainer"))
    are_own = "trainer" in old["problem"] and "trainer" in new["problem"]
    if other_trainer and not (are_own and study.options.assume_unchanged):
        raise InputError(f"{where} holds a different scan: {other_trainer}; name another folder")
    outdated = [
        name
        for name, known in old["optimizers"].items()
        if "eval_params" not in known and new["optimizers"].get(name, {}).get("eval_params")
    ]
    upgraded = bool(_upgrades(old, new))
    may_trace_otherwise = upgraded or (
        "gradient" not in old["problem"] and study.had_varying_digest()
    )
    changed_problem = list(_changed_problem(old["problem"], new["problem"]))
    changed_optimizers = list(_changed_optimizers(old, study))
    changed_code = (
        []
        if may_trace_otherwise
        else changed_problem
        + [
            f"its optimizer {name!r} computes something else"
            for name in changed_optimizers
            if not old["optimizers"][name].get("traced_earlier")
        ]
    )
    differences = [
        *_other_settings(old, new),
        *_other_problem(old["problem"], new["problem"]),
        *(
            f"its optimizer {name!r} computes something else"
            for name, known in new["optimizers"].items()
            if old["optimizers"].get(name, known)["kind"] != known["kind"]
        ),
    ]
    if difference := next(iter(differences or _other_budgets(old, study)), None):
        raise InputError(f"{where} holds a different scan: {difference}; name another folder")
    if changed_code and not study.options.assume_unchanged:
        raise InputError(
            f"{where} holds a different scan: {changed_code[0]}; name another folder. "
            f"{if_unchanged()}"
        )

    warnings = [
        f"the runs of {name!r} in {where} were evaluated at its training weights, not at those "
        "that it names for evaluation; they move to superseded/ and are trained again"
        for name in outdated
    ]
    sound = [name for name in old["optimizers"] if name not in outdated]
    reruns = [Rerun([name], MAX_STEPS) for name in changed_optimizers if name in sound]
    if changed_problem or _is_judged_otherwise(old, new):
        reruns.append(Rerun(sound, MAX_STEPS))
    elif new["problem"].get("calls_back"):  # What that does on the host is no part of a trace.
        reruns.append(Rerun(sound, _CALLBACK_STEPS))
    kept = {name: x for name, x in old["optimizers"].items() if name not in outdated}
    trainer = old["problem"].get("trainer")
    settings = (
        old
        | new
        | {
            "problem": new["problem"]
            | ({"trainer": trainer | new["problem"]["trainer"]} if trainer else {}),
            "optimizers": _joined_optimizers(kept, new["optimizers"], upgraded, changed_optimizers),
            "options": new["options"]
            | {
                x: sorted({*old["options"][x], *new["options"][x]})
                for x in ("batch_sizes", "seeds", "fixed_examples")
                if new["options"][x] is not None
            },
            "annealed": sorted({*old["annealed"], *new["annealed"]}),
            "runs": _brought_up_to_date(old["runs"], study),
        }
    )
    superseded = [x["run_id"] for x in old["runs"] if Run(**x).optimizer_name in outdated]
    for name in old.keys() & {"branches", "branch_checks"}:
        settings[name] = {k: x for k, x in old[name].items() if k not in superseded}
    assumed = ["the command"] if other_trainer else []
    if study.options.assume_unchanged and (changed_problem or changed_optimizers):
        assumed.append("the code")
    return Merged(settings, superseded, warnings, reruns, assumed)


def _joined_optimizers(
    old: Description, new: Description, upgraded: bool, changed: list[str]
) -> Description:
    """An optimizer that is not in this scan keeps its digests, and is checked when it returns."""
    joined = {
        name: known | {"traced_earlier": True} if upgraded else known for name, known in old.items()
    }
    for name, known in new.items():
        earlier = joined[name]["code"] if name in joined and name not in changed else ()
        uses = {tuple(use[:-1]): use for use in (*earlier, *known["code"])}
        joined[name] = known | {"code": list(uses.values())}
    return joined


def _brought_up_to_date(listed: list[Description], study: Recognisable) -> list[Description]:
    """The listed runs, with the budgets of `study` for those that it may come back to."""
    budgets = {_budget_key(run): run.max_steps for run in study.runs}
    names, runs = {run.optimizer_name for run in study.runs}, []
    for entry in listed:
        run = Run(**entry)
        # Format 1 did not record accumulation.
        if "accumulation" not in entry and run.optimizer_name in names:
            entry = entry | {"accumulation": study.accumulation(run)}
        runs.append(entry | {"max_steps": budgets.get(_budget_key(run), run.max_steps)})
    return runs


def _other_trainer(old: Description | None, new: Description | None) -> str | None:
    """Only what it is called. The trainer itself compares its files."""
    if old is None or new is None:
        is_same = old is new
    else:
        is_same = old.get("digest", old["text"]) == new.get("digest", new["text"])
    if is_same:
        return None
    return f"it was trained by {old['text']}" if old else "it is of a Problem"


def _other_settings(old: Description, new: Description) -> Iterator[str]:
    is_older = old.get("format", 3) < 3
    before = old["options"] | old.get("jax", new["jax"])
    for name, now in ({x: new["options"][x] for x in FIXED_OPTIONS} | new["jax"]).items():
        if name == "eval_chunk" and before[name] is None and now and is_older:
            yield (
                "its BatchNorm was evaluated in small batches, which can overstate the steps, so "
                "it can be read but cannot grow"
            )
        elif before.get(name) != now:
            yield f"its {name} is {before.get(name)}, not {now}"
    for run in (Run(**listed) for listed in old["runs"] if is_older):
        name = run.optimizer_name
        if run.ramp and name in old["annealed"] and not old["optimizers"][name]["kind"]:
            yield (
                f"in its ramps {name!r} annealed by steps, and not by examples, so it can be read "
                "but cannot grow"
            )


def _other_problem(old: Description, new: Description) -> Iterator[str]:
    for part in "data", "eval_data":
        if old[part] != new[part]:
            size = f"{old['examples']} training examples" if old["examples"] else "a stream"
            yield f"its {part} differs ({size} there)"
    if old.get("checked", new.get("checked")) != new.get("checked"):
        yield "its evaluation examples differ"
    if bool(old.get("augment")) != bool(new["augment"]):
        yield f"it has {'an' if old.get('augment') else 'no'} augment"
    if old["model"] != new["model"]:
        before, now = (x["model"] or "a custom one" for x in (old, new))
        yield f"its model is {before}, not {now}"
    if old.get("mesh") != new.get("mesh"):
        before, now = (f"the mesh {x['mesh']}" if "mesh" in x else "no mesh" for x in (old, new))
        yield f"its model is split over {before}, and this one over {now}"
    if old["shapes"] != new["shapes"]:
        yield f"its model or loss differs ({old['parameters']} parameters there)"


def _changed_problem(was: Description, now: Description) -> Iterator[str]:
    """Whatever of the user's own problem traces to another computation than it did."""
    if was["code"] != now["code"]:
        yield f"its model or loss differs ({was['parameters']} parameters there)"
    elif "gradient" in was and was["gradient"] != now["gradient"]:
        yield "its loss has another gradient"
    if was.get("augment") != now["augment"]:
        yield "its augment computes something else"


def _changed_optimizers(old: Description, study: Recognisable) -> Iterator[str]:
    """The names of those that trace to another computation than they did."""
    for name, run in {run.optimizer_name: run for run in study.runs}.items():
        known = old["optimizers"].get(name, {"code": []})
        for rate, size, steps, digest in known["code"]:
            use = dataclasses.replace(run, learning_rate=rate, batch_size=size, max_steps=steps)
            if study.update_digest(use, with_eval_params="eval_params" in known) != digest:
                yield name
                break


def _is_judged_otherwise(old: Description, new: Description) -> bool:
    """Whether something that no digest shows may make today's runs unlike the folder's."""
    was, now = old["problem"], new["problem"]
    # Formats 1 and 2 ignored a loss's weights on the way to a target, and a data set's epochs.
    if any(now.get(name) and not was.get(name) for name in ("weighted", "varies_by_epoch")):
        return True
    # Format 1 did not record the PRNG.
    return "jax" not in old and new["jax"]["jax_default_prng_impl"] != "threefry2x32"


def _upgrades(old: Description, new: Description) -> list[str]:
    return [name for name in TRACERS if old["versions"].get(name) != new["versions"].get(name)]


def _other_budgets(old: Description, study: Recognisable) -> Iterator[str]:
    """A budget can grow, unless a schedule spans it: then all of an optimizer's runs share one."""
    names = {run.optimizer_name for run in study.runs}
    asked = {_budget_key(run) for run in study.runs}
    # One run stands for all the seeds that are, or are not, asked for again.
    earlier = {
        (
            run.label,
            run.ramp or run.batch_size,
            run.max_steps,
            _budget_key(run) in asked,
        ): run
        for run in (Run(**listed) for listed in old["runs"])
        if run.optimizer_name in names and not run.fixed_examples
    }
    for (_, size, before, again), run in earlier.items():
        if before == (now := study.options.step_budget(size, study.examples)):
            continue
        place = "for a ramp" if run.ramp else f"at b = {size}"
        change = f"its budget {place} is {before} steps, not {now}"
        if again and now < before:
            yield f"{change}, and a budget can only grow"
        elif (again or not _has_equal_examples(study, run)) and (
            study.update_digest(run) != study.update_digest(dataclasses.replace(run, max_steps=now))
        ):
            yield f"{change}, and the schedule of {run.optimizer_name!r} depends on it"


def _has_equal_examples(study: Recognisable, earlier: Run) -> bool:
    """Whether each run of `study` may take as many examples as `earlier`, to within a batch."""

    def span(run: Run) -> tuple[int, int]:
        total = examples_at(run, run.max_steps)
        return total, total - examples_at(run, run.max_steps - 1)

    total, batch = span(earlier)
    return all(abs(own - total) < max(size, batch) for own, size in map(span, study.runs))


def _budget_key(run: Run) -> Any:
    """Tuned runs are not known beforehand, so all of one optimizer and size share a budget."""
    if run.rate_rule != "tuned":
        return run.run_id
    return run.optimizer_name, run.ramp or run.batch_size, run.fixed_examples, run.shortened_by
