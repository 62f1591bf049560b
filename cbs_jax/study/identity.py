"""Describes a scan for its folder, and tells whether a later scan continues the same study."""

import dataclasses
import importlib.metadata
import platform
from typing import Any

import jax

from cbs_jax.engine.evaluate import chunk_size
from cbs_jax.engine.feed import batch_shapes
from cbs_jax.engine.model import PyTree
from cbs_jax.engine.precision import DEFAULT_PRECISION
from cbs_jax.engine.task import parameter_shapes
from cbs_jax.errors import InputError
from cbs_jax.study.design import Design
from cbs_jax.study.digests import code_digest, data_digest
from cbs_jax.study.optimizers import Recipe
from cbs_jax.study.records import Run, describe, digest, plain

# The same code may trace differently under other versions of these.
TRACERS = ("cbs-jax", "jax", "flax", "optax")
LIBRARIES = (*TRACERS, "jaxlib", "numpy", "orbax-checkpoint")
# The options that decide what a run is. All others may change as a study grows.
FIXED_OPTIONS = (
    *("target", "stopping_rule", "metric", "eval_examples", "eval_chunk"),
    *("sampling", "statistics", "reference", "precision", "lr_scaling", "lr_batch"),
)
# What a folder means if it does not list an option.
_IMPLIED = {"precision": DEFAULT_PRECISION, "lr_scaling": "none"}


def describe_scan(design: Design, *, recognisable: bool) -> dict[str, Any]:
    """The resolved settings as JSON data; if `recognisable`, with digests of the data and code."""
    problem, reference = design.problem, design.reference
    params, state = parameter_shapes(problem)
    description: dict[str, Any] = {
        "problem": {
            "model": design.task.model.name,
            "parameters": sum(leaf.size for leaf in jax.tree.leaves(params)),
            "examples": problem.num_examples,
            "shapes": digest([[x.shape, str(x.dtype)] for x in jax.tree.leaves((params, state))]),
        },
        "options": dataclasses.asdict(design.settings)
        | {"reference": reference if isinstance(reference, str) else data_digest(reference)},
        "versions": {"python": platform.python_version()} | {x: _version(x) for x in LIBRARIES},
        "runs": [listing(run) for run in design.runs],
    }
    if recognisable:
        description["problem"] |= _problem_digests(design)
        description["optimizers"] = {
            name: {"kind": recipe.kind, "code": _optimizer_digests(design, name, recipe, params)}
            for name, recipe in _recipes(design).items()
        }
    return dict(plain(description))


def speed_digest(design: Design, *details: Any) -> str:
    """Of all that decides how long a step takes."""
    problem, settings, device = design.problem, design.settings, jax.devices()[0]
    batch = [(x.shape, str(x.dtype)) for x in jax.tree.leaves(batch_shapes(problem.data, 1))]
    model = design.task.model.name or _model_digest(design)
    options = settings.statistics, settings.precision, jax.enable_x64.value
    machine = device.device_kind, device.client.platform_version, list(map(_version, LIBRARIES))
    return digest([model, batch, sorted(_recipes(design)), options, machine, details])


def merge(
    old: dict[str, Any], new: dict[str, Any], design: Design, where: object
) -> dict[str, Any]:
    """The description of the study `old` grown by the scan `new`, which it must agree with."""
    comparable = all(old["versions"][name] == new["versions"][name] for name in TRACERS)
    difference = _other_problem(old, new, comparable) or _other_optimizer(old, design, comparable)
    if difference := difference or _other_budget(old, design):
        raise InputError(f"{where} holds a different scan: {difference}; name another folder")
    runs = {run["run_id"]: run for run in old["runs"]} | {run["run_id"]: run for run in new["runs"]}
    if not new["runs"]:
        # A strategy may come back to any run of the kinds on its menu.
        budgets = {_budget_key(listing(run), design): run.max_steps for run in design.runs}
        runs = {
            name: run | {"max_steps": budgets.get(_budget_key(run, design), run["max_steps"])}
            for name, run in runs.items()
        }
    grid = {x: sorted({*old["options"][x], *new["options"][x]}) for x in ("batch_sizes", "seeds")}
    kept = {
        name: known if comparable else known | {"code": []}
        for name, known in old["optimizers"].items()
    }
    return (
        old
        | new
        | {
            "optimizers": kept | new["optimizers"],
            "options": new["options"] | grid,
            "runs": list(runs.values()),
        }
    )


def _other_problem(old: dict[str, Any], new: dict[str, Any], comparable: bool) -> str | None:
    for option in FIXED_OPTIONS:
        if (before := (_IMPLIED | old["options"]).get(option)) != (now := new["options"][option]):
            return f"its {option} is {before}, not {now}"
    was, problem = old["problem"], new["problem"]
    for part in "data", "eval_data":
        if was[part] != problem[part]:
            return f"its {part} differs ({was['examples']} training examples there)"
    if was["model"] != problem["model"]:
        before, now = (x["model"] or "a custom one" for x in (was, problem))
        return f"its model is {before}, not {now}"
    if was["shapes"] != problem["shapes"] or (comparable and was["code"] != problem["code"]):
        return f"its model or loss differs ({was['parameters']} parameters there)"
    return None


def _other_optimizer(old: dict[str, Any], design: Design, comparable: bool) -> str | None:
    params, _ = parameter_shapes(design.problem)
    for name, recipe in _recipes(design).items():
        known = old["optimizers"].get(name, {"kind": recipe.kind, "code": []})
        if known["kind"] != recipe.kind or (
            comparable
            and any(_step_digest(recipe, params, *at) != code for *at, code in known["code"])
        ):
            return f"its optimizer {name!r} computes something else"
    return None


def _other_budget(old: dict[str, Any], design: Design) -> str | None:
    budgets = {_budget_key(run, design): run["max_steps"] for run in old["runs"]}
    changes = {
        (_name(run), run.learning_rate, run.batch_size, before, run.max_steps): None
        for run in design.runs
        if (before := budgets.get(_budget_key(listing(run), design))) not in (None, run.max_steps)
    }
    params, _ = parameter_shapes(design.problem)
    for name, rate, size, before, now in changes:
        change = f"its budget at b = {size} is {before} steps, not {now}"
        if now < before:
            return f"{change}, and a budget can only grow"
        recipe = _recipes(design)[name]
        if len({_step_digest(recipe, params, rate, size, steps) for steps in (before, now)}) > 1:
            return f"{change}, and the schedule of {name!r} depends on it"
    return None


def _budget_key(listed: dict[str, Any], design: Design) -> Any:
    """Tuned runs are not known beforehand, so all of one optimizer and size share a budget."""
    if design.settings.lr_scaling != "tuned":
        return listed["run_id"]
    return describe(listed["optimizer"], listed["hyperparameters"], None), listed["batch_size"]


def _problem_digests(design: Design) -> dict[str, str | None]:
    problem, validated = design.problem, design.settings.stopping_rule == "validation"
    return {
        "code": None if design.task.model.name else _model_digest(design),
        "data": data_digest(problem.data),
        "eval_data": data_digest(problem.eval_data) if validated else None,
    }


def _model_digest(design: Design) -> str:
    problem, model = design.problem, design.task.model

    def behaviour(key: jax.Array, batch: PyTree) -> Any:
        params, state = model.init(key)
        return model.train(params, state, batch, key, None), model.evaluate(params, state, batch)

    batch = batch_shapes(problem.data, chunk_size(problem.num_examples, design.settings.eval_chunk))
    return code_digest(behaviour, jax.eval_shape(jax.random.key, 0), batch)


def _optimizer_digests(design: Design, name: str, recipe: Recipe, params: PyTree) -> list[Any]:
    """[rate, batch size, budget, digest] for each use of a user's own optimizer."""
    runs = () if recipe.kind else (run for run in design.runs if _name(run) == name)
    uses = dict.fromkeys((run.learning_rate, run.batch_size, run.max_steps) for run in runs)
    return [[*use, _step_digest(recipe, params, *use)] for use in uses]


def _step_digest(recipe: Recipe, params: PyTree, *arguments: Any) -> str | None:
    """None where the factory has no answer, as for a batch size that its table lacks."""
    try:
        return code_digest(lambda params: recipe.first_step(params, *arguments), params)
    except (LookupError, TypeError, ValueError):
        return None


def _recipes(design: Design) -> dict[str, Recipe]:
    return {describe(x.name, plain(x.hyperparameters), None): x for x in design.recipes}


def _name(run: Run) -> str:
    return describe(run.optimizer, run.hyperparameters, None)


def listing(run: Run) -> dict[str, Any]:
    """What a run is, without what became of it."""
    fields = (field for field in dataclasses.fields(run) if field.repr)
    names = [field.name for field in fields if field.default is dataclasses.MISSING]
    return {name: getattr(run, name) for name in (*names, "rate_rule")}


def _version(library: str) -> str | None:
    try:
        return importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:
        return None
