"""Describes a scan for its folder, and tells whether a later scan continues the same study."""

import dataclasses
import hashlib
import importlib.metadata
import platform
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cbs_jax.engine.evaluate import chunk_size
from cbs_jax.engine.feed import batch_shapes
from cbs_jax.engine.model import PyTree
from cbs_jax.engine.task import parameter_shapes
from cbs_jax.errors import InputError
from cbs_jax.study.design import Design
from cbs_jax.study.optimizers import Recipe
from cbs_jax.study.records import Run, describe, digest, plain

LIBRARIES = ("cbs-jax", "jax", "jaxlib", "flax", "optax", "numpy", "orbax-checkpoint")
# The options that decide what a run is. All others may change as a study grows.
FIXED_OPTIONS = (
    "target",
    "stopping_rule",
    "metric",
    "eval_examples",
    "sampling",
    "statistics",
    "reference",
)
# Larger arrays are recognised by evenly spaced rows.
HASHED_BYTES = 2**28


def describe_scan(design: Design) -> dict[str, Any]:
    """The resolved settings of a scan, as JSON data."""
    problem, model = design.problem, design.task.model
    params, state = parameter_shapes(problem)
    batch = batch_shapes(problem.data, chunk_size(problem.num_examples))

    def behaviour(key: jax.Array, batch: PyTree) -> Any:
        params, state = model.init(key)
        return model.train(params, state, batch, key, None), model.evaluate(params, state, batch)

    reference = design.reference
    reference = (
        reference
        if isinstance(reference, str)
        else f"fixed ({_data_digest([np.ravel(x) for x in reference])})"
    )
    validated = design.settings.stopping_rule == "validation"
    description = {
        "problem": {
            "model": model.name,
            "parameters": sum(leaf.size for leaf in jax.tree.leaves(params)),
            "examples": problem.num_examples,
            "shapes": digest([[x.shape, str(x.dtype)] for x in jax.tree.leaves((params, state))]),
            "code": None
            if model.name
            else _code_digest(behaviour, jax.eval_shape(jax.random.key, 0), batch),
            "data": _data_digest(problem.data),
            "eval_data": _data_digest(problem.eval_data) if validated else None,
        },
        "optimizers": {
            _name(recipe): _describe_optimizer(recipe, params) for recipe in design.recipes
        },
        "options": dataclasses.asdict(design.settings) | {"reference": reference},
        "versions": {"python": platform.python_version()} | {x: _version(x) for x in LIBRARIES},
        "runs": [_listing(run) for run in design.runs],
    }
    return dict(plain(description))


def merge(old: dict[str, Any], new: dict[str, Any], where: object) -> dict[str, Any]:
    """The description of the study `old` grown by the scan `new`, which it must agree with."""
    if difference := _difference(old, new):
        raise InputError(f"{where} holds a different scan: {difference}; name another folder")
    runs = {run["run_id"]: run for run in old["runs"]} | {run["run_id"]: run for run in new["runs"]}
    grid = {
        key: sorted({*old["options"][key], *new["options"][key]})
        for key in ("batch_sizes", "seeds")
    }
    return new | {
        "optimizers": old["optimizers"] | new["optimizers"],
        "options": new["options"] | grid,
        "runs": list(runs.values()),
    }


def _difference(old: dict[str, Any], new: dict[str, Any]) -> str | None:
    for option in FIXED_OPTIONS:
        if (before := old["options"].get(option)) != (now := new["options"][option]):
            return f"its {option} is {before}, not {now}"
    was, problem = old["problem"], new["problem"]
    for part in "data", "eval_data":
        if was[part] != problem[part]:
            return f"its {part} differs ({was['examples']} training examples there)"
    if was["model"] != problem["model"]:
        return (
            f"its model is {was['model'] or 'a custom one'}, not {problem['model'] or 'this one'}"
        )
    # Libraries trace the same code differently from version to version.
    comparable = old["versions"] == new["versions"]
    if was["shapes"] != problem["shapes"] or (comparable and was["code"] != problem["code"]):
        return f"its model or loss differs ({was['parameters']} parameters there)"
    for name in old["optimizers"].keys() & new["optimizers"].keys():
        if comparable and old["optimizers"][name]["code"] != new["optimizers"][name]["code"]:
            return f"its optimizer {name!r} computes something else"
    budgets = {run["run_id"]: run["max_steps"] for run in old["runs"]}
    for run in new["runs"]:
        before = budgets.get(run["run_id"], run["max_steps"])
        name = describe(run["optimizer"], run["hyperparameters"], None)
        change = f"its budget at b = {run['batch_size']} is {before} steps, not {run['max_steps']}"
        if before > run["max_steps"]:
            return f"{change}, and a budget can only grow"
        if before != run["max_steps"] and new["optimizers"][name]["depends_on_budget"]:
            return f"{change}, and the schedule of {name!r} depends on it"
    return None


def _name(recipe: Recipe) -> str:
    return describe(recipe.name, plain(recipe.hyperparameters), None)


def _describe_optimizer(recipe: Recipe, params: PyTree) -> dict[str, Any]:
    def code(total_steps: int) -> str:
        return _code_digest(lambda params: recipe.first_step(params, 0.5, 1, total_steps), params)

    short, long = code(10**8), code(10**9)
    return {"code": None if recipe.named else short, "depends_on_budget": short != long}


def _listing(run: Run) -> dict[str, Any]:
    fields = (field for field in dataclasses.fields(run) if field.repr)
    return {f.name: getattr(run, f.name) for f in fields if f.default is dataclasses.MISSING}


def _code_digest(fun: Callable[..., Any], *shapes: Any) -> str:
    traced = jax.make_jaxpr(fun)(*shapes)
    text = re.sub(r" at 0x[0-9a-f]+| at \S+:\d+", "", str(traced))
    constants = [x for x in traced.consts if not jnp.issubdtype(x.dtype, jax.dtypes.prng_key)]
    return digest([text, _data_digest([np.atleast_1d(x) for x in constants])])


def _data_digest(data: PyTree | Sequence[Any]) -> str:
    hashed = hashlib.sha256()
    for leaf in jax.tree.leaves(data):
        rows = np.ascontiguousarray(leaf[:: leaf.nbytes // HASHED_BYTES + 1], jnp.result_type(leaf))
        hashed.update(f"{leaf.shape} {rows.dtype}".encode())
        hashed.update(rows.view(np.uint8).data)
    return hashed.hexdigest()[:16]


def _version(library: str) -> str | None:
    try:
        return importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:
        return None
