"""cbs_jax with its default settings, in the middle of a scan.

The runs of a real scan last minutes or hours. So each lane is set halfway through a run of
`RUN_EXAMPLES`, and goes on from there with its statistics and slices. Gradient-noise samples and
evaluations come in lumps that a short window would hit or miss, so the tables charge them at their
share of such a run.
"""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

import cbs_jax as cbs
from cbs_jax.core.run import Status
from cbs_jax.engine import timetable
from cbs_jax.engine.evaluation import eval_batch_size
from cbs_jax.engine.lane import Lane
from cbs_jax.engine.timetable import GRID
from cbs_jax.study.checking import make_options
from cbs_jax.trainers.compiled.design import Design, make_design
from cbs_jax.trainers.compiled.plan import Group
from cbs_jax.trainers.compiled.preparation import prepare
from cbs_jax.trainers.compiled.snapshots import without_weights
from cbs_jax.trainers.compiled.worker import slice_seconds
from cbs_jax.trainers.protocol import Watcher
from experiments.benchmark.contest import RATE, Workload
from experiments.benchmark.flax_peer import jax_peak

# The least N in the paper's experiment on CIFAR-10.
RUN_EXAMPLES = 2**20
# What evaluations came to in real runs on CIFAR-10, in passes over the data; see README.md.
EVALUATION_PASSES = 4.5


def design_of(
    model: str, data: Any, batch_sizes: Sequence[int], optimizers: Sequence[str]
) -> Design:
    """A scan whose runs never end: no loss is below its target."""
    problem = cbs.Problem.from_flax(cbs.make_model(model), data=data)
    options = {"batch_sizes": batch_sizes, "target": -1, "max_steps": 2**30, "learning_rates": RATE}
    # Evaluations are charged at the speed of small batches, so they use those under BatchNorm too.
    options["eval_chunk"] = eval_batch_size(len(data[1]), None)
    return make_design(
        problem, make_options(problem.num_examples, optimizers=optimizers, **options)
    )


def noise_sample_share(batch_size: int) -> float:
    """The gradients that noise samples take for each step of a run of `RUN_EXAMPLES`."""
    steps = RUN_EXAMPLES // batch_size
    return timetable.gradients_within(steps) / steps


class Ours:
    def __init__(self, workload: Workload) -> None:
        data = workload.images, workload.labels
        self.design = design = design_of(
            workload.model, data, workload.batch_sizes, workload.optimizers
        )
        self.prepared = prepare(design, design.runs, Watcher())
        self.rows: dict[Group, Lane] = {}
        for group in self.prepared.plan.groups:
            program = self.prepared.planner.program(group.shape)
            lanes = [
                _halfway(program.start(design.start(design.runs[index]))) for index in group.runs
            ]
            self.rows[group] = program.put(lanes, 0)

    def first_losses(self, batch_size: int, steps: int) -> list[float]:
        index = max(i for i, run in enumerate(self.design.runs) if run.batch_size == batch_size)
        (group,) = (group for group in self.rows if index in group.runs)
        program = self.prepared.planner.program(group.shape)
        row, lane = (
            program.put([program.start(self.design.start(self.design.runs[index]))], 0),
            None,
        )
        while lane is None or lane.evaluations.done < steps:
            row, (lane, *_) = self._slice(group, row, 1)
        return [float(loss) for loss in lane.evaluations.curve[:steps, 2]]

    def train(self, batch_sizes: Sequence[int], examples: int) -> None:
        """Like a scan's workers, each core takes the next group in line."""

        def work(group: Group) -> None:
            sizes = {self.design.runs[index].batch_size for index in group.runs} & {*batch_sizes}
            left = examples // min(sizes) if sizes else 0
            pace = self.prepared.alone[group.runs[0]]
            while left > 0:
                asked, before = min(math.ceil(slice_seconds(pace) / pace), left), self._taken(group)
                self.rows[group], _ = self._slice(group, self.rows[group], asked)
                left -= self._taken(group) - before

        for shape in self.prepared.plan.shapes:
            with ThreadPoolExecutor(self.prepared.workers(shape)) as workers:
                list(workers.map(work, [group for group in self.rows if group.shape == shape]))

    def device_peak(self) -> int | None:
        return jax_peak()

    def _taken(self, group: Group) -> int:
        return int(np.asarray(self.rows[group].training.step)[0])

    def _slice(self, group: Group, row: Lane, gradients: int) -> tuple[Lane, list[Lane]]:
        program = self.prepared.planner.program(group.shape)
        (row,) = program.advance(
            self.prepared.planner.data(program), [row], [(group.width, gradients)]
        )
        lanes = program.get(without_weights(row))
        if any(lane.training.status == Status.DIVERGED.code for lane in lanes):
            raise RuntimeError("a run diverged, and would have done less work than its peers")
        return row, lanes


def _halfway(lane: Any) -> Any:
    step = RUN_EXAMPLES // 2 // int(lane.choice.batch_size)
    passed = lane.evaluations._replace(done=np.searchsorted(GRID, step, "right"), last_step=step)
    far_off = lane.noise_samples._replace(done=np.searchsorted(timetable.MIDDLES, 2**29))
    moved = lane._replace(
        training=lane.training._replace(step=step), evaluations=passed, noise_samples=far_off
    )
    return jax.tree.map(lambda new, old: np.asarray(new, old.dtype), moved, lane)
