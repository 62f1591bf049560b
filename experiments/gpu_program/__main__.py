"""Counts the kernels and the host's waits in a scan's step on an H100, with no GPU.

It needs XLA's CUDA compiler; experiments/benchmark/README.md says how to install that.
"""

import argparse
import collections
import json
import math
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax

import cbs_jax as cbs
from cbs_jax.engine.evaluation import eval_batch_size
from cbs_jax.engine.gradient import Width
from cbs_jax.engine.task import data_of
from cbs_jax.problem.sources import count_examples
from cbs_jax.study.checking import make_options
from cbs_jax.trainers.compiled.block_program import BlockProgram
from cbs_jax.trainers.compiled.design import Design, make_design
from cbs_jax.trainers.compiled.memory import MemoryPlanner, task_on_gpu
from cbs_jax.trainers.compiled.placement import Rows
from cbs_jax.trainers.compiled.plan import ProgramShape
from experiments.benchmark.workloads import stand_in
from experiments.gpu_program.compiler import compile_to_dump, h100
from experiments.markdown import table

STEPS, BATCH_SIZE, OPTIMIZERS = 5000, 256, "sgd,momentum,adam"
# A slice lasts a second, so this allows a step 4 ms.
SLICE_GRADIENTS = 250
H100_BYTES = 60 * 2**30
RECORDED = Path(__file__).parents[1] / "results/gpu_program.json"
COLUMNS = {
    "host_reads_per_step": "Host reads a step",
    "kernels_per_step": "Kernels a step",
    "plain_kernels_per_step": "In a plain Adam step",
    "reads_per_short_check": "Reads in a short evaluation",
    "reads_per_full_check": "In a full one",
}


def design_of(problem: cbs.Problem) -> Design:
    options = {"batch_sizes": [BATCH_SIZE], "target": -1, "max_steps": STEPS, "cache": False}
    options["eval_chunk"] = eval_batch_size(count_examples(problem.data), None)
    return make_design(
        problem, make_options(problem.num_examples, optimizers=OPTIMIZERS, **options)
    )


def calls_in_a_run() -> collections.Counter[str]:
    """How often the host makes each call. No model changes that, so a tiny one is trained."""
    problem = cbs.Problem(
        init=lambda key: jnp.zeros(()),
        example_loss=lambda w, x: (w - x) ** 2,
        data=np.ones(BATCH_SIZE),
    )
    design, width, made = design_of(problem), Width(BATCH_SIZE, False), collections.Counter[str]()
    planner = MemoryPlanner(design, H100_BYTES)
    program = planner.program(ProgramShape((width,), 1))
    assert isinstance(program, BlockProgram)

    def counting(path: Any, call: Any) -> Any:
        return lambda *arguments: made.update([path[1].name]) or call(*arguments)

    program.calls = jax.tree.map_with_path(counting, program.calls)
    rows = [program.put([program.start(design.start(design.runs[0]))], 0)]
    while program.get(rows[0])[0].training.step < STEPS:
        rows = program.advance(planner.data(program), rows, [(width, SLICE_GRADIENTS)])
    return made


def plain_kernels(name: str, data: Any, device: Any) -> int:
    """Of a jitted Flax step with optax's Adam, which is handed its batch."""
    model, optimizer = cbs.make_model(name), optax.adam(1e-3)

    def start(images: jax.Array) -> Any:
        variables = dict(model.init(jax.random.key(0), images))
        params = variables.pop("params")
        return params, variables, optimizer.init(params)

    def step(state: Any, images: jax.Array, labels: jax.Array) -> Any:
        def loss(params: Any) -> Any:
            variables = state[1] | {"params": params}
            logits, new = model.apply(variables, images, True, mutable=list(state[1]))
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), new

        (value, new), grads = jax.value_and_grad(loss, has_aux=True)(state[0])
        updates, moments = optimizer.update(grads, state[2])
        return (optax.apply_updates(state[0], updates), new, moments), value

    batch = [jnp.asarray(x[:BATCH_SIZE]) for x in data]
    there = jax.sharding.SingleDeviceSharding(device)
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=there),
        (jax.eval_shape(start, batch[0]), *batch),
    )
    return compile_to_dump(jax.jit(step, donate_argnums=0).lower(*shapes)).counts().kernels


def count_case(
    design: Design, lanes: int, made: collections.Counter[str], device: Any
) -> dict[str, float]:
    """Vmapped lanes have other batch sizes beside them, so their width is padded."""
    shape, place = ProgramShape((Width(BATCH_SIZE, padded=lanes > 1),), lanes), Rows([device])
    task = task_on_gpu(design, lanes, H100_BYTES)
    program = BlockProgram(task, shape, place, data_of(design.problem, task.rule))
    calls = {path[0].name: x.lower() for path, x in jax.tree.leaves_with_path(program.trace(place))}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        dumps = dict(zip(calls, pool.map(compile_to_dump, calls.values()), strict=True))
    evaluation = dumps.pop("evaluate")
    counts = {name: x.counts() for name, x in dumps.items()}
    # The host itself reads each plan's agenda, and the lanes at the end of each slice.
    reads = made["plan"] + made["end"] + sum(made[name] * x.reads for name, x in counts.items())
    n = design.task.sampler.n
    groups = math.ceil(n // eval_batch_size(n, task.rule.eval_chunk) / task.rule.batches_at_once)
    return {
        "host_reads_per_step": reads / STEPS,
        "kernels_per_step": sum(made[name] * x.kernels for name, x in counts.items()) / STEPS,
        "checks": made["evaluate"],
        "reads_per_short_check": evaluation.counts([1, 1]).reads,
        "reads_per_full_check": evaluation.counts([1, groups]).reads,
    }


def count_cases(models: list[str]) -> list[dict[str, Any]]:
    cases, device = [], h100()
    with mock.patch.object(jax, "default_backend", return_value="gpu"):
        made = calls_in_a_run()
        for model in models:
            data = cbs.load_data("mnist5k").train if model == "mlp" else stand_in("cifar10")
            design = design_of(cbs.Problem.from_flax(cbs.make_model(model), data=data))
            plain = {"plain_kernels_per_step": plain_kernels(model, data, device)}
            for lanes in 1, 8:
                print(f"compiling {model} for {lanes} lanes", file=sys.stderr)
                counts = count_case(design, lanes, made, device)
                cases.append({"model": model, "lanes": lanes} | counts | plain)
    return cases


def markdown(cases: list[dict[str, Any]]) -> str:
    rows = [[f"`{x['model']}`", x["lanes"], *(f"{x[name]:.3g}" for name in COLUMNS)] for x in cases]
    return table(["Model", "Lanes", *COLUMNS.values()], rows)


def changes(cases: list[dict[str, Any]], recorded: list[dict[str, Any]]) -> list[str]:
    """A line for each count that is over 2% above the recorded one, or 20% below it.

    So large a fall is either worth recording, or a sign that XLA's dump is being misread.
    """
    before = {(x["model"], x["lanes"]): x for x in recorded}
    return [
        f"{x['model']} with {x['lanes']} lanes: {name} went from {old} to {x[name]}"
        for x in cases
        for name in COLUMNS
        if not 0.8 * (old := before[x["model"], x["lanes"]][name]) <= x[name] <= 1.02 * old
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["mlp", "resnet20-paper"])
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--check", action="store_true", help=f"fail if worse than {RECORDED.name}")
    options = parser.parse_args()
    cases = count_cases(options.models)
    print(json.dumps({"cases": cases}, indent=1) if options.json else markdown(cases))
    faults = changes(cases, json.loads(RECORDED.read_text())["cases"]) if options.check else []
    print(*faults, sep="\n", end="\n" * bool(faults), file=sys.stderr)
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
