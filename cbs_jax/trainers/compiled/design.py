"""Joins a problem, optimizers and settings into a task and its runs, and reads lanes back."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import msgspec
import numpy as np

from cbs_jax.core.options import MAX_STEPS, Options
from cbs_jax.core.run import Run, Status, plain
from cbs_jax.core.statistics import Statistics
from cbs_jax.engine import noise_samples
from cbs_jax.engine.evaluation import CURVE, Data, StoppingRule, measured_indices, with_eval_batches
from cbs_jax.engine.gradient import default_precision
from cbs_jax.engine.lane import TRAINING, TWIN, Lane, Task
from cbs_jax.engine.optimizer_set import Choice
from cbs_jax.engine.task import data_of, make_task, parameter_shapes
from cbs_jax.engine.timetable import GRID
from cbs_jax.engine.totals import Accumulation, find_accumulation
from cbs_jax.errors import InputError, blaming, check_choice, option
from cbs_jax.optim.catalog import Factory
from cbs_jax.optim.ramping import check_can_ramp
from cbs_jax.optim.schedules import StagePosition
from cbs_jax.problem.meshes import mesh_of
from cbs_jax.problem.model import Model, PyTree
from cbs_jax.problem.problem import Problem
from cbs_jax.problem.sources import IndexedSource, Source, Stream, example_bytes
from cbs_jax.stats.summary import summarise
from cbs_jax.stats.view import Leaves, find_moment
from cbs_jax.text import in_bytes
from cbs_jax.trainers.compiled.optimizers import OptimizerSpec, arguments_of, specs_for
from cbs_jax.trainers.compiled.program import Start
from cbs_jax.trainers.runs import lay_out, stages_of

# Unless `eval_examples` is given, a stream is evaluated on this many examples.
SAMPLED = 4096
# Unless it is given, a data set that is longer than this is refused.
LONGEST = 2**20
# The most memory for the examples of a source that are held for evaluations.
MOST_BYTES = 2**32


@dataclasses.dataclass(frozen=True)
class Design:
    """What a study's compiled programs are made for."""

    problem: Problem
    options: Options
    task: Task
    params: PyTree  # Their shapes alone.
    data: Data  # The problem's arrays, or the examples of its sources that evaluations use.
    # The runs of a plain scan, or a run of each kind that a strategy may ask for.
    runs: tuple[Run, ...]
    optimizers: tuple[OptimizerSpec, ...]
    # By a run's label: its optimizer, and how many of that factory's arguments are traced.
    specs: Mapping[str, OptimizerSpec]
    traced: Mapping[OptimizerSpec, int]
    # The index in the task's set of optimizers of each spec, with the arguments that are not.
    indices: Mapping[tuple[Any, ...], int]
    # The theorem's θ: "last", "twin", or packed parameters.
    reference: str | Leaves

    @property
    def mesh(self) -> jax.sharding.Mesh | None:
        """The problem's mesh, if it has one. Each run then has all of its devices."""
        return mesh_of(self.problem)

    @functools.cached_property
    def parts(self) -> list[tuple[Run, int, Run]]:
        """What a plan places: each stage of each run, as that run, a first step and the stage."""
        return [(run, *x) for run in self.runs for x in self.stages(run).items()]

    def stages(self, run: Run) -> dict[int, Run]:
        return stages_of(run, self.options, self.problem.num_examples)

    def stage(self, run: Run, step: int) -> tuple[int, Run]:
        """The first step of the stage that a run is in after so many steps, and that stage."""
        stages = self.stages(run)
        first = max(x for x in stages if x <= step)
        return first, stages[first]

    def start(self, run: Run, step: int = 0, *, twin: bool = False) -> Start:
        """What a program needs to train that run, or its twin, in the stage that has that step."""
        first, own = self.stage(run, step)
        choice = Choice(self._index(own), own.learning_rate or 0.0, own.batch_size, run.max_steps)
        if self.task.has_ramps:
            choice = choice._replace(stage=self._position(run, first, own.max_steps))
        return Start(run.seed, choice, TWIN if twin else TRAINING)

    def _position(self, run: Run, first: int, total_steps: int) -> StagePosition:
        size = run.batch_size
        if not run.ramp:
            return StagePosition(0, MAX_STEPS + 1, 1.0, size, 0.0, total_steps, total_steps)
        stages = run.ramp.by_step
        end = min([MAX_STEPS + 1, *(step for step in stages if step > first)])
        # The length is a constant run's, so that ramps which begin alike have the same rates.
        length = max(self.stages(run)[0].max_steps, run.ramp.examples_at(run.max_steps) // size)
        length = min(length, MAX_STEPS)
        before, _, factor = stages[first]
        return StagePosition(first, end, factor, size, before / size, length, total_steps)

    def _index(self, run: Run) -> int:
        spec = self.specs[run.label]
        return self.indices[spec, *arguments_of(run)[self.traced[spec] :]]

    def statistics(self, run: Run, lane: Lane, twin: Leaves | None) -> Statistics | None:
        """The statistics of a run that has ended, from its whole lane on the host."""
        now = lane.training
        if now.trajectory is None or lane.noise_samples is None:
            return None
        noise, sums = noise_samples.ended_at(lane.noise_samples, int(now.step))
        reference = None if isinstance(self.reference, str) else self.reference
        state = self.task.optimizer_set.state(int(lane.choice.optimizer), now.pool)
        with np.errstate(all="ignore"):  # A run may have diverged.
            found = summarise(
                now.trajectory,
                noise,
                rule=self.specs[run.label].rule(arguments_of(run)),
                batch_size=None if run.ramp else run.batch_size,
                params=now.params,
                reference=twin or reference,
                m=find_moment(state, now.params, ("m",)) or [],
                sampled=sums,
            )
        varying = run.ramp and (run.scaled_hyperparameters or {}).keys() & {"b1", "b2", "eps"}
        return dataclasses.replace(found, **dict.fromkeys(varying or ()))  # type: ignore[arg-type]

    def record(self, run: Run, lane: Lane, step_seconds: dict[int, float] | None) -> Run:
        """The record of a run, from its lane on the host and its stages' seconds by first step."""
        now, evaluations = lane.training, lane.evaluations
        steps = int(now.step)
        status = list(Status)[int(now.status)]
        if status == Status.RUNNING and evaluations.last_step >= lane.limit:
            status = Status.STOPPED
        rows = np.asarray(evaluations.curve[: int(evaluations.done)], float)
        measured = {
            "final_loss": self.task.rule.final_loss(now.tally, evaluations),
            "train_loss": evaluations.train.loss,
            "train_accuracy": evaluations.train.accuracy,
            "validation_accuracy": evaluations.validation.accuracy,
        }
        # Only a run's last evaluation is a complete pass.
        known = status in (Status.REACHED, Status.EXHAUSTED, Status.COMPLETED)
        ends: dict[str, Any] = {
            name: plain(float(x)) if known else None for name, x in measured.items()
        }
        return dataclasses.replace(
            run,
            status=status,
            steps=steps,
            sfo=int(now.cursor.epoch) * self.task.sampler.n + int(now.cursor.offset),
            seconds=_seconds(step_seconds, steps) if step_seconds else None,
            epoch_mean_steps=int(now.tally.epoch_mean_steps) or None,
            full_loss_steps=int(now.tally.full_loss_steps) or None,
            examples_checked=int(evaluations.examples),
            curve={
                "steps": np.minimum(GRID[: len(rows)], steps),
                **dict(zip(CURVE, rows.T, strict=True)),
            },
            **ends,
        )


def make_design(problem: Problem, options: Options, *, any_ramp: bool = False) -> Design:
    """Checks all that needs no compiling. With `any_ramp`, it serves any over the given sizes."""
    params, state = parameter_shapes(problem)
    options = msgspec.structs.replace(options, precision=options.precision or default_precision())
    is_fixed = options.target is None
    specs = specs_for(options, params, problem.num_examples)
    laid_out = lay_out(specs, options, problem.num_examples)
    traced: dict[OptimizerSpec, int] = {}
    factories: dict[tuple[Any, ...], Factory] = {}
    for spec, run in laid_out:
        if spec not in traced:
            traced[spec] = spec.traceable(params, arguments_of(run))
        # A factory that refuses tracers, as most of optax's schedules do, is built for each value.
        for stage in stages_of(run, options, problem.num_examples).values():
            fixed = arguments_of(stage)[traced[spec] :]
            factories[spec, *fixed] = functools.partial(_partly_fixed, spec, fixed)
    ramped = {(run.label, run.ramp): (spec, run) for spec, run in laid_out if run.ramp}
    for spec, run in ramped.values():
        _check_stages(spec, params, run, stages_of(run, options, problem.num_examples).values())
    for spec, run in dict(laid_out).items() if any_ramp or ramped else ():
        spec.check_can_follow_examples(params, run)
    seedless = {(run.label, run.batch_size): (spec, run) for spec, run in laid_out}
    accumulation = {kind: spec.accumulation(params, run) for kind, (spec, run) in seedless.items()}
    rule = StoppingRule(
        options.stopping_rule,
        -math.inf if options.target is None else options.target,
        options.metric,
        options.eval_examples,
        options.eval_chunk,
        only_at_end=is_fixed,
    )
    task = make_task(
        problem, list(factories.values()), rule, options.sampling, options.all_sizes[-1]
    )
    task = dataclasses.replace(
        task,
        statistics=options.statistics,
        precision=options.precision,
        has_ramps=any_ramp or bool(options.ramps),
    )
    microbatch = options.microbatch_size
    if microbatch and microbatch < options.all_sizes[-1]:
        how = _accumulation(task.model, params, state, problem.data, microbatch)
        task = dataclasses.replace(task, accumulation=how)
    data = evaluation_data(problem, rule)
    rule = with_eval_batches(rule, task.model, (params, state), data, options.microbatch_size)
    options = msgspec.structs.replace(options, eval_chunk=rule.eval_chunk)
    task = dataclasses.replace(task, rule=rule)
    return Design(
        problem,
        options,
        task,
        params=params,
        data=data,
        runs=tuple(
            dataclasses.replace(run, accumulation=accumulation[run.label, run.batch_size])
            for _, run in laid_out
        ),
        optimizers=tuple(specs),
        specs={run.label: spec for spec, run in laid_out},
        traced=traced,
        indices={key: index for index, key in enumerate(factories)},
        reference=_reference(options.reference, params, task),
    )


def _seconds(step_seconds: dict[int, float], steps: int) -> float:
    ends = np.minimum([*step_seconds, steps], steps)
    return float(np.diff(ends) @ list(step_seconds.values()))


def _accumulation(
    model: Model, params: PyTree, state: PyTree, data: PyTree, microbatch: int
) -> Accumulation:
    if not model.paddable:
        return find_accumulation(model, params, state, data, microbatch)
    multiple = model.microbatch_multiple
    if multiple and microbatch % multiple:
        raise InputError(
            f"{option('microbatch_size')} must be a multiple of the ghost size, {multiple}"
        )
    return Accumulation(normalises=not multiple)


def _reference(reference: Any, params: PyTree, task: Task) -> str | Leaves:
    if not task.statistics and not (isinstance(reference, str) and reference == "last"):
        raise InputError("a reference point is for the statistics; switch them on, or drop it")
    if isinstance(reference, str):
        check_choice("reference", reference, ("last", "twin"))
        return reference
    leaves = [np.asarray(leaf) for leaf in jax.tree.leaves(reference)]
    shapes = [leaf.shape for leaf in jax.tree.leaves(params)]
    if [leaf.shape for leaf in leaves] != shapes or not all(np.isfinite(x).all() for x in leaves):
        raise InputError(
            f"{option('reference')} must be finite parameters with the shapes {shapes}"
        )
    return task.optimizer_set.packing.pack(leaves)


def _check_stages(spec: OptimizerSpec, params: PyTree, run: Run, stages: Iterable[Run]) -> None:
    """Raises unless the optimizer's state can pass from each stage of a ramp to the next."""
    assert run.ramp
    stages = {x.batch_size: x for x in stages}.values()
    with blaming(f"the optimizer {spec.name!r}"):
        states = [jax.eval_shape(spec.build(*arguments_of(x)).init, params) for x in stages]
    check_can_ramp(states[0], run.ramp)
    if any(jax.tree.leaves(x) != jax.tree.leaves(states[0]) for x in states):
        raise InputError(f"the state of {spec.name!r} differs with the batch size; drop the ramp")


def _partly_fixed(spec: OptimizerSpec, last: tuple[Any, ...], *traced: Any, **stage: Any) -> Any:
    return spec.build(*traced[: len(traced) - len(last)], *last, **stage)


def evaluation_data(problem: Problem, rule: StoppingRule) -> Data:
    """The data that `rule` evaluates on, as arrays. A data set or a stream is read once, here."""
    train, validation = data_of(problem, rule)
    if rule.name != "validation":
        return Data(_read(train, rule.eval_examples), None)
    # The training loss is then only reported, and under a fixed budget not even that.
    reported = rule.eval_examples or SAMPLED
    is_unused = rule.only_at_end and isinstance(train, Source)
    train = train.sample if is_unused else _read(train, reported)
    return Data(train, _read(validation, rule.eval_examples))


def _read(data: PyTree, asked: int | None) -> PyTree:
    if not isinstance(data, IndexedSource | Stream):
        return data
    count = min(asked or data.length, data.length) if data.length else (asked or SAMPLED)
    most = MOST_BYTES // example_bytes(data)
    if count > (most if asked else min(most, LONGEST)):
        raise InputError(
            f"evaluations would hold {count:,} examples of {data.name} in memory "
            f"({in_bytes(count * example_bytes(data))}); give an {option('eval_examples')} of "
            f"at most {most:,}"
        )
    if isinstance(data, Stream):
        return data.head(count)
    return data.read(measured_indices(count, data.length))
