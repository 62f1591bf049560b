"""The share of a run's time that goes to evaluating the loss.

python -m experiments.evaluation_cost [--data NAME|PATH] [--model NAME] [--optimizer SPEC]

Each run is timed as it is, then again for the same steps with no evaluations. That second pass
takes no gradient-noise samples either, so their gradients are counted at the price of a step.
"""

import argparse
import time

import cbs_jax as cbs
from cbs_jax.core.options import MAX_STEPS
from cbs_jax.engine.noise_samples import gradients_taken
from cbs_jax.problem.sources import count_examples
from cbs_jax.study.checking import make_options
from cbs_jax.trainers.compiled.design import make_design
from cbs_jax.trainers.compiled.memory import MemoryPlanner, device_memory
from experiments.markdown import table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="mnist5k")
    parser.add_argument("--model", default="mlp")
    parser.add_argument("--optimizer", default="sgd(lr=0.1),adam(lr=0.01)")
    parser.add_argument("--batch-sizes", default="16,64,512")
    parser.add_argument("--target", type=float, default=0.1)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    problem = cbs.Problem.from_flax(
        cbs.make_model(arguments.model), data=cbs.load_data(arguments.data).train
    )
    n, sizes = count_examples(problem.data), list(map(int, arguments.batch_sizes.split(",")))
    options = {"optimizers": arguments.optimizer, "batch_sizes": sizes, "target": arguments.target}
    design = make_design(problem, make_options(n, lanes=1, **options))
    planner = MemoryPlanner(design, device_memory())
    print(table(["Optimizer", "b", "Epochs", "Evaluated, in passes", "Share of the time"], []))
    for shape, width, (index,) in sorted(planner.plan().groups, key=lambda group: group.runs):
        program, work = planner.program(shape), MAX_STEPS
        times: dict[bool, list[float]] = {False: [], True: []}
        for steps_only in [False, True] * arguments.repeats:
            rows = [program.put([program.start(design.start(design.runs[index]))], 0)]
            work, started = work if steps_only else MAX_STEPS, time.perf_counter()
            rows = program.advance(
                planner.data(program), rows, [(width, work)], steps_only=steps_only
            )
            times[steps_only].append(time.perf_counter() - started)
            if not steps_only:
                (lane,) = program.get(rows[0])
                assert lane.noise_samples is not None
                run = design.record(design.runs[index], lane, None)
                work = int(run.steps) + int(gradients_taken(lane.noise_samples))
        share = 1 - min(times[True]) / min(times[False])
        cells = f"{run.sfo / n:.1f} | {run.examples_checked / n:.1f} | {share:.0%}"
        print(f"| {run.label} | {run.batch_size} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
