"""How a later scan recognises the study in a folder.

`describe_scan` gives the digests that the folder records. The same code can trace differently under
another JAX, so where they differ, `repeats` trains an earlier run again and compares its losses.
"""

import functools
import importlib.metadata
import math
import platform
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import msgspec
import numpy as np

from cbs_jax.core.options import OPTIONS, Options
from cbs_jax.core.run import Run, describe, digest, listing, plain
from cbs_jax.engine.evaluation import eval_batch_size
from cbs_jax.engine.gradient import loss_and_gradient
from cbs_jax.engine.task import data_of, parameter_shapes
from cbs_jax.optim.eval_params import has_eval_params
from cbs_jax.problem.model import PyTree
from cbs_jax.problem.problem import Problem, model_of, with_model
from cbs_jax.problem.sources import IndexedSource, Source, Stream, batch_shapes, count_examples
from cbs_jax.stats.jaxprs import equations
from cbs_jax.store.fingerprints import code_digest, data_digest, trace_digest
from cbs_jax.store.resuming import TRACERS
from cbs_jax.trainers.compiled.design import Design
from cbs_jax.trainers.compiled.optimizers import OptimizerSpec, arguments_of

LIBRARIES = (*TRACERS, "jaxlib", "numpy", "orbax-checkpoint")
_CALLBACKS = "pure_callback", "io_callback"
# These settings of JAX's decide a run's random numbers and precision.
_JAX_SETTINGS = (
    "jax_default_prng_impl",
    "jax_threefry_partitionable",
    "jax_random_seed_offset",
    "jax_enable_x64",
)

# Losses agree if they are within this share of each other, beside what rounding can grow to.
_TOLERANCE = 2e-4
# Initial weights that are off by this share show how far rounding errors grow.
_NUDGE = 1e-5
# This many times that growth is allowed.
_MARGIN = 10
# An evaluation that gave up early has a standard error. This many of those are allowed.
_ERRORS = 4
# A changed loss shows at once, so these few steps come first.
_FIRST_STEPS = 8
# (problem, options, run, step) -> that run, trained up to that step
Retrain = Callable[[Problem, Options, Run, int], Run]


def describe_scan(design: Design, *, with_digests: bool) -> dict[str, Any]:
    """The study as JSON data. Digests read all the data, so they can be left out."""
    problem, reference = design.problem, design.reference
    params, state = parameter_shapes(problem)
    description: dict[str, Any] = {
        "problem": {
            "model": design.task.model.name,
            "parameters": sum(leaf.size for leaf in jax.tree.leaves(params)),
            "examples": problem.num_examples,
            "tokens_per_example": problem.tokens_per_example,
            "shapes": _shapes_digest((params, state)),
            "example_shapes": _shapes_digest(batch_shapes(problem.data, 1)),
        }
        | _remarks(design),
        "options": {
            name: getattr(design.options, name) for name, x in OPTIONS.items() if x.recorded
        }
        | {"reference": reference if isinstance(reference, str) else data_digest(reference)},
        "annealed": [name for name, spec in specs_by_name(design).items() if spec.anneals],
        "optimizers": {name: {"kind": spec.kind} for name, spec in specs_by_name(design).items()},
        "versions": versions(),
    }
    if with_digests:
        description["problem"] |= _problem_digests(design)
        description["jax"] = {name: getattr(jax.config, name) for name in _JAX_SETTINGS}
        description["optimizers"] = {
            name: _describe_optimizer(design, name, spec, params)
            for name, spec in specs_by_name(design).items()
        }
    return dict(plain(description))


def speed_digest(design: Design, *details: Any) -> str:
    """Of all that decides how long a step takes."""
    problem = design.problem
    options = design.options
    device = jax.devices()[0]
    batch = [(x.shape, str(x.dtype)) for x in jax.tree.leaves(batch_shapes(problem.data, 1))]
    model = design.task.model.name or _model_digest(design)
    if augment := design.task.model.augment:
        model += code_digest(jax.vmap(augment, (None, 0)), *_key_and_batch(design))
    arithmetic = options.statistics, options.precision, jax.enable_x64.value
    machine = device.device_kind, device.client.platform_version, list(map(_version, LIBRARIES))
    return digest([model, batch, sorted(specs_by_name(design)), arithmetic, machine, details])


def _shapes_digest(tree: PyTree) -> str:
    return digest([[x.shape, str(x.dtype)] for x in jax.tree.leaves(tree)])


def _problem_digests(design: Design) -> dict[str, Any]:
    problem = design.problem
    validated = design.options.stopping_rule == "validation"
    built_in, augment = design.task.model.name, design.task.model.augment
    fun, *shapes = forward_pass(design)
    traced = None if built_in else jax.make_jaxpr(fun)(*shapes)
    return {
        "code": traced and trace_digest(traced),
        "calls_back": bool(traced)
        and any(x.primitive.name in _CALLBACKS for x in equations(traced)),
        "checked": _evaluated_digest(design),
        "gradient": None if built_in else _gradient_digest(design),
        "data": _data_digest(problem.data),
        "eval_data": _data_digest(problem.eval_data) if validated else None,
        "augment": augment and code_digest(jax.vmap(augment, (None, 0)), *_key_and_batch(design)),
    }


def _data_digest(data: PyTree) -> str:
    """A source is recognised by its length, and by as much of its sample as is not random."""
    if not isinstance(data, Source):
        return data_digest(data)
    leaves = enumerate(jax.tree.leaves(data.sample))
    return digest(
        [data.length, data_digest([x[:0] if i in data.random_fields else x for i, x in leaves])]
    )


def _evaluated_digest(design: Design) -> str | None:
    """Of what evaluations have read of any source, which is far more than its sample."""
    parts = zip(data_of(design.problem, design.task.rule), design.data, strict=True)
    leaves = [
        leaf
        for source, examples in parts
        if isinstance(source, Source)
        for place, leaf in enumerate(jax.tree.leaves(examples))
        if place not in source.random_fields
    ]
    return data_digest(leaves) if leaves else None


def _remarks(design: Design) -> dict[str, Any]:
    """What a reader of the results may have to be told of the problem."""
    data = design.problem.data
    _, state = parameter_shapes(design.problem)
    sources = [x for x in data_of(design.problem, design.task.rule) if isinstance(x, Source)]
    options = design.options
    evaluated = design.problem.eval_data if design.data.validation is not None else data
    accumulates = (options.microbatch_size or math.inf) < options.all_sizes[-1]
    scoring = design.task.rule.scoring
    found: dict[str, Any] = {
        "random_fields": [name for x in sources for name in x.random_fields.values()],
        "ignores_seed": isinstance(data, Stream) and data.ignores_seed,
        "stream_sample": isinstance(evaluated, Stream)
        and count_examples(design.data.train if evaluated is data else design.data.validation),
        "normalises_pieces": design.task.accumulation.normalises,
        "auxiliary_by_piece": design.task.accumulation.has_auxiliary,
        "weighted": bool(scoring and (scoring.accuracy or options.target is not None)),
        "varies_by_epoch": isinstance(data, IndexedSource) and data.varies_by_epoch,
        "state_by_piece": accumulates and bool(jax.tree.leaves(state)),
    }
    partitioning = design.task.model.partitioning
    if partitioning and partitioning.split_axes:
        found["mesh"] = dict(partitioning.mesh.shape)
    elif partitioning:
        found["whole_on_mesh"] = partitioning.mesh.size > 1
    return {name: value for name, value in found.items() if value}


def _model_digest(design: Design) -> str:
    return code_digest(*forward_pass(design))


def forward_pass(design: Design) -> tuple[Any, ...]:
    """A function that initialises, trains and evaluates the model, and its arguments' shapes."""
    model = design.task.model

    def behaviour(key: jax.Array, batch: PyTree) -> Any:
        params, state = model.init(key)
        return model.train(params, state, batch, key, None), model.evaluate(params, state, batch)

    return behaviour, *_key_and_batch(design)


def _gradient_digest(design: Design) -> str:
    """A custom derivative leaves no mark on the forward pass."""
    gradient = functools.partial(loss_and_gradient, design.task.model)
    key, batch = _key_and_batch(design)
    return code_digest(gradient, *parameter_shapes(design.problem), batch, key, None)


def _key_and_batch(design: Design) -> tuple[Any, PyTree]:
    size = eval_batch_size(design.task.sampler.n, design.options.eval_chunk)
    return jax.eval_shape(jax.random.key, 0), batch_shapes(design.problem.data, size)


def _describe_optimizer(design: Design, name: str, spec: OptimizerSpec, params: PyTree) -> Any:
    """Its "code" is [rate, batch size, budget, digest] for each use, unless its name says all."""
    uses = {arguments_of(run): run for run in design.runs if run.optimizer_name == name}
    state = jax.eval_shape(lambda params: spec.build(*next(iter(uses))).init(params), params)
    return {
        "kind": spec.kind,
        "code": []
        if is_named(spec)
        else [[*x, update_digest(spec, params, uses[x])] for x in uses],
        "eval_params": has_eval_params(state),
        # By these, optimizers under one label are told apart whatever their models and budgets.
        "state": sorted({*re.findall(r"namedtuple\[(\w+)\]", str(jax.tree.structure(state)))}),
    }


def is_named(spec: OptimizerSpec) -> bool:
    """Whether its kind and hyperparameters say all that it does."""
    values = jax.tree.leaves(spec.hyperparameters)
    is_literal = all(isinstance(value, str | int | float) for value in values)
    return bool(spec.kind and is_literal and not spec.scale)


def update_digest(
    spec: OptimizerSpec, params: PyTree, run: Run, with_eval_params: bool = True
) -> str | None:
    """A digest of one update. None if the factory has no answer, as for a size that it lacks."""

    def update(params: PyTree) -> Any:
        return spec.first_step(params, *arguments_of(run), with_eval_params=with_eval_params)

    try:
        return code_digest(update, params)
    except (LookupError, TypeError, ValueError):
        return None


def specs_by_name(design: Design) -> dict[str, OptimizerSpec]:
    return {describe(x.name, plain(x.hyperparameters), None): x for x in design.optimizers}


def versions() -> dict[str, str | None]:
    return {"python": platform.python_version()} | {name: _version(name) for name in LIBRARIES}


def _version(library: str) -> str | None:
    try:
        return importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:
        return None


def repeats(earlier: Run, problem: Problem, options: Options, most: int, train: Retrain) -> bool:
    """Whether the `earlier` run's losses come out again, over at `most` so many steps."""
    own = _options_for(earlier, options)
    fresh = Run(**listing(earlier))
    last = min(int(earlier.curve["steps"][-1]), most)
    for step in sorted({min(_FIRST_STEPS, last), last}):
        again = train(problem, own, fresh, step)
        if _agree(earlier, again, None):
            continue
        if not _agree(earlier, again, train(_nudged(problem), own, fresh, step)):
            return False
    return True


def _options_for(run: Run, options: Options) -> Options:
    """Those of a study of just that run's size and seed, which keeps nothing."""
    budget: dict[str, Any] = {"max_steps": run.max_steps, "max_epochs": None, "max_examples": None}
    if run.fixed_examples:
        budget = {
            "fixed_examples": tuple(sorted({run.fixed_examples, *(options.fixed_examples or ())}))
        }
    return msgspec.structs.replace(
        options,
        batch_sizes=(run.batch_size,),
        ramps=(),
        seeds=(run.seed,),
        lanes=1,
        out=None,
        timing=False,
        statistics=False,
        reference="last",
        **budget,
    )


def _nudged(problem: Problem) -> Problem:
    model = model_of(problem)

    def nudge(x: jax.Array) -> jax.Array:
        share = max(_NUDGE, 2 * float(jnp.finfo(x.dtype).eps))  # type: ignore[no-untyped-call]
        return x * (1 + share * jnp.sin(x / _NUDGE))

    def init(key: jax.Array) -> Any:
        params, state = model.init(key)
        return jax.tree.map(nudge, params), state

    return with_model(problem, model._replace(init=init, name=None))


def _agree(earlier: Run, again: Run, nudged: Run | None) -> bool:
    curves = [run.curve for run in (earlier, again, nudged or again)]
    rows = min(len(curve["steps"]) for curve in curves)
    before, now, other = ({name: x[:rows] for name, x in curve.items()} for curve in curves)
    # A run's last evaluation may fall between the usual ones.
    is_shared = before["steps"] == now["steps"]
    errors = _ERRORS * np.nan_to_num(before["error"] + now["error"])
    drift = np.fmax.accumulate(np.abs(other["batch_loss"] - now["batch_loss"]))
    for name, slack in ("batch_loss", 0), ("value", errors):
        allowed = _TOLERANCE * np.abs(before[name]) + _MARGIN * drift + slack
        if np.any(is_shared & (np.abs(now[name] - before[name]) > allowed)):
            return False
    is_lost = np.isnan(now["batch_loss"]) & np.isfinite(before["batch_loss"])
    return not np.any(is_shared & is_lost)
