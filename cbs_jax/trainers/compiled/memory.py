"""Finds a plan whose programs fit in a device's memory, by compiling them and asking XLA."""

import contextlib
import ctypes
import dataclasses
import functools
import math
import operator
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil

from cbs_jax import hosts
from cbs_jax.engine.control import on_gpu
from cbs_jax.engine.evaluation import EVAL_BATCH_SIZE, Data, eval_batch_size
from cbs_jax.engine.lane import Task
from cbs_jax.engine.task import parameter_shapes
from cbs_jax.errors import InputError, option
from cbs_jax.problem.problem import Problem
from cbs_jax.problem.sources import HostData, Source, batch_shapes, count_examples
from cbs_jax.stats.jaxprs import equations
from cbs_jax.text import in_bytes
from cbs_jax.trainers.compiled import caches, executables
from cbs_jax.trainers.compiled.block_program import BlockProgram
from cbs_jax.trainers.compiled.design import Design
from cbs_jax.trainers.compiled.placement import MeshRow, Rows, SharedRow, put_everywhere
from cbs_jax.trainers.compiled.plan import Costs, MemoryLimits, Plan, ProgramShape, make_plan
from cbs_jax.trainers.compiled.prefetch import buffer_shapes
from cbs_jax.trainers.compiled.program import LoopProgram, Program
from cbs_jax.trainers.compiled.reading import Reader, reader_for

# Of a CPU's memory, the rest is left to the compiler and the host's own copies.
HOST_SHARE = 0.6
# A CPU reads a larger mapped file where it lies, since its device would only hold a copy.
MAPPED_BYTES = 2**28
# A GPU scores at most this many evaluation batches at once, whose arrays take at most these bytes.
EVAL_BATCHES_AT_ONCE = 64
EVAL_BYTES_AT_ONCE = 2**33
# Calls a slow function and returns its result. It may use another thread, and give up waiting.
Waiter = Callable[[Callable[[], Any]], Any]


def device_memory() -> int:
    """Bytes on one device. Not what is free just now, so that a repeated scan plans alike."""
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return int(limit)
    total = psutil.virtual_memory().total
    with contextlib.suppress(OSError, ValueError):
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return int(HOST_SHARE * total / jax.local_device_count())


def check_weights_fit(problem: Problem, limit: int | None) -> None:
    """Refuses at once a model whose weights alone are too large for all the devices together."""
    needed = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(parameter_shapes(problem)))
    room = (limit or device_memory()) * jax.device_count()
    if needed > room:
        raise InputError(
            f"the model's weights alone need {in_bytes(needed)}, and the limit is "
            f"{in_bytes(room)}; use a smaller model, or give it more memory or devices"
        )


def task_on_gpu(design: Design, lanes: int, limit: int) -> Task:
    """The design's task, with evaluations that score enough batches at once to keep a GPU busy."""
    task = design.task
    if design.mesh is not None:
        return task
    data = design.data.validation if task.rule.name == "validation" else design.data.train
    n = count_examples(data)
    size = eval_batch_size(min(task.rule.eval_examples or n, n), task.rule.eval_chunk)
    shapes = *parameter_shapes(design.problem), batch_shapes(data, size)
    traced = jax.make_jaxpr(task.model.evaluate)(*shapes)
    stacked = jax.tree.map(lambda x: x.update(shape=(2, *x.shape)), shapes[2])
    try:
        jax.eval_shape(jax.vmap(task.model.evaluate, (None, None, 0)), *shapes[:2], stacked)
    except (NotImplementedError, ValueError):  # A callback, for one, may have no rule for vmap.
        return task
    written = sum(4 * getattr(x.aval, "size", 0) for eqn in equations(traced) for x in eqn.outvars)
    batches = min(EVAL_BYTES_AT_ONCE, limit // 8) // max(lanes * written, 1)
    rule = dataclasses.replace(
        task.rule, batches_at_once=max(min(batches, EVAL_BATCHES_AT_ONCE), 1)
    )
    return dataclasses.replace(task, rule=rule)


class MemoryPlanner:
    """Plans a design within `limit` bytes a device, and keeps the programs that it compiles."""

    def __init__(
        self,
        design: Design,
        limit: int,
        wait_for: Waiter = operator.call,
        shared_microbatch: int | None = None,
    ) -> None:
        self._design = design
        self.limit = limit
        self.shared_microbatch = shared_microbatch
        self._wait_for = wait_for
        self._data = design.data
        self.data_bytes = sum(
            x.size * jnp.result_type(x).itemsize for x in jax.tree.leaves(self._data)
        )
        is_mapped = any(isinstance(x, np.memmap) for x in jax.tree.leaves(self._data))
        most = MAPPED_BYTES if is_mapped and jax.default_backend() == "cpu" else math.inf
        if self.data_bytes > min(limit / 2, most):
            self._data = Data(*(part if part is None else HostData(part) for part in self._data))
            self.data_bytes = 0
        self.has_buffers = isinstance(design.problem.data, Source) or isinstance(
            self._data.train, HostData
        )
        self._programs: dict[ProgramShape, Program] = {}
        self._too_large: set[ProgramShape] = set()
        self._placed: dict[Any, Data] = {}
        self._limits = MemoryLimits()

    def plan(self, costs: Costs | None = None, *, alone: bool = False) -> Plan:
        """A plan that fits. `alone` asks for one lane a call, for timing."""
        options = self._design.options
        model = self._design.task.model
        draft = functools.partial(
            make_plan,
            [stage.batch_size for *_, stage in self._design.parts],
            paddable=model.paddable,
            short_batches=options.sampling == "epochs",
            layout="fused" if alone else options.layout,
            lanes=1 if alone else options.lanes,
            costs=costs,
            rows=jax.device_count(),
            on_mesh=self._design.mesh is not None,
            microbatch_size=options.microbatch_size,
        )
        while True:
            plan = draft(limits=self._limits, shared_microbatch=self.shared_microbatch)
            shape = next((x for x in reversed(plan.shapes) if not self.fits(x)), None)
            if shape is None:
                return plan
            if self.shared_microbatch:
                # Accumulating holds a second gradient, which may be what does not fit.
                self.shared_microbatch = None
            else:
                self._limits = self._tightened(self._programs[shape], self._needs(shape))

    def fits(self, shape: ProgramShape) -> bool:
        return self._needs(shape) <= self.limit

    def program(self, shape: ProgramShape) -> Program:
        """The program for that shape. It is compiled, unless the compiler ran out of memory."""
        if shape not in self._programs:
            with jax.set_mesh(self._design.mesh):
                program = self._new_program(shape)
            file = None if self.has_buffers else executables.file_for(self._design, shape)
            if not (file and isinstance(program, LoopProgram)):
                self._compile(program, in_jaxs_cache=self._design.options.cache)
            elif kept := executables.load(file):
                program.executables = kept
            else:
                self._compile(program, in_jaxs_cache=False)  # One copy on the disk is enough.
                if shape not in self._too_large:
                    executables.save(file, program.executables)
            self._programs[shape] = program
            trim_heap()
        return self._programs[shape]

    def data(self, program: Program) -> Data:
        """The data as `program` takes it."""
        sharding = program.place.everywhere
        if sharding not in self._placed:
            data = self._data
            given = (self._design.problem.data, self._design.problem.eval_data)
            # Processes that share a row need the very same examples, however a source augments.
            if program.shape.split and any(
                isinstance(x, Source) and x.random_fields for x in given
            ):
                data = hosts.decide(lambda: self._data) if jax.tree.leaves(data) else data
            self._placed[sharding] = jax.tree.map(functools.partial(put_everywhere, sharding), data)
        return self._placed[sharding]

    def reader(self, runs: int) -> Reader | None:
        """A reader of the examples that are not on the device, for so many `runs` at once."""
        design = self._design
        return reader_for(design.problem.data, self._data.train, design.task.sampler, runs)

    def _new_program(self, shape: ProgramShape) -> Program:
        widest = max(width.size for width in shape.widths)
        buffer = (
            buffer_shapes(self._design.problem.data, widest, self.limit)
            if self.has_buffers
            else None
        )
        rest = shape, self._place(shape), self._data, buffer
        if on_gpu():
            return BlockProgram(task_on_gpu(self._design, shape.lanes, self.limit), *rest)
        return LoopProgram(self._design.task, *rest)

    def _compile(self, program: Program, *, in_jaxs_cache: bool) -> None:
        with jax.set_mesh(self._design.mesh):
            compile = functools.partial(program.compile, program.lower())
        try:
            # Only process 0 would write the cache, and then skip autotuning that others wait for.
            if in_jaxs_cache and hosts.count() == 1:
                caches.compile_cached(compile, self._wait_for)
            else:
                self._wait_for(compile)
        except jax.errors.JaxRuntimeError as error:
            # A TPU's compiler refuses a program that is too large, as can a GPU's autotuning.
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            self._too_large.add(program.shape)

    def _place(self, shape: ProgramShape) -> Rows:
        if partitioning := self._design.task.model.partitioning:
            return MeshRow(partitioning, *parameter_shapes(self._design.problem))
        if shape.split:
            return SharedRow(jax.devices(), model=shape.split == "model")
        return Rows(jax.local_devices())

    def _needs(self, shape: ProgramShape) -> float:
        """The same in every process, since all must come to the same plan."""
        program = self.program(shape)
        return max(hosts.gather(math.inf if shape in self._too_large else program.bytes_needed))

    def _tightened(self, program: Program, total: float) -> MemoryLimits:
        """The next thing to give up: lanes, then whole batches, then a device to each run."""
        shape = program.shape
        now = self._limits
        microbatch_multiple = self._design.task.model.microbatch_multiple
        room = self.limit - self.data_bytes
        # Where the need is unknown, each try has half the size of the one before.
        needed = int(total - self.data_bytes) if total < math.inf else 2 * room
        if shape.lanes > 1:
            return dataclasses.replace(now, lanes=max(shape.lanes * room // needed, 1))

        # Beyond the lane's own state, memory is taken to grow in step with the batch.
        state = program.lane_bytes
        widest = max(width.microbatch for width in shape.widths)
        fitting = max(int(widest * (room - state) / max(needed - state, 1)), 0)
        fitting = min(fitting, widest - 1)
        if microbatch_multiple and microbatch_multiple <= fitting:
            # The largest size that fits and is that multiple times a power of two.
            doublings = (fitting // microbatch_multiple).bit_length() - 1
            return dataclasses.replace(now, microbatch=microbatch_multiple << doublings)
        if jax.device_count() > 1 and not shape.split:
            return dataclasses.replace(now, alone=fitting, model=now.model or 2 * state > room)
        if shape.split == "batch":
            return dataclasses.replace(now, model=True)
        raise InputError(self._refusal(total, fitting))

    def _refusal(self, needed: float, fitting: int) -> str:
        options = self._design.options
        if fitting:
            ways = [f"keep to batch sizes up to about {fitting}"]
        else:
            ways = ["use a smaller model"]
        if fitting and not self._design.task.model.microbatch_multiple:
            ways.append(f"accumulate with a {option('microbatch_size')} of up to about {fitting}")
        if fitting < (options.eval_chunk or EVAL_BATCH_SIZE):
            ways.append(f"lower {option('eval_chunk')}")
        if options.statistics:
            ways.append("switch statistics off")
        amount = in_bytes(int(needed)) if needed < math.inf else "more than the compiler could get"
        return (
            f"batch size {options.all_sizes[-1]} needs {amount} on a device, and the "
            f"limit is {in_bytes(self.limit)}; {', '.join(ways)}, or give it more memory or devices"
        )


def trim_heap() -> None:
    """Hands freed memory back to the system. glibc can keep gigabytes after a compilation."""
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        if hasattr(libc, "malloc_trim"):
            libc.malloc_trim(0)
