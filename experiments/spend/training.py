"""A plain optax loop that shares no code with a study's trainer. It trains no run twice."""

import csv
import functools
import math
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from experiments.spend.workloads import Batch, Data, Workload

WARMUP = 0.05


class Setting(NamedTuple):
    width: int
    batch_size: int
    steps: int
    rate: float
    seed: int


class Runs:
    """The final held-out loss of each setting of one workload, kept in a CSV file.

    Without `data`, the folder of the data sets, it knows only the runs that are kept.
    """

    def __init__(self, workload: Workload, folder: Path, data: Path | None = None) -> None:
        self.workload, self._file, self._folder = workload, folder / f"{workload.name}.csv", data
        self.losses: dict[Setting, float] = {}
        self._programs = functools.cache(self._compile)
        if self._file.exists():
            for *counts, rate, seed, loss in csv.reader(self._file.read_text().splitlines()):
                width, size, steps = map(int, counts)
                self.losses[Setting(width, size, steps, float(rate), int(seed))] = float(loss)

    def loss(self, setting: Setting) -> float:
        """Infinite for a run that diverged."""
        if setting not in self.losses:
            loss = round(self._train(setting), 6)
            self.losses[setting] = loss if math.isfinite(loss) else math.inf
            with self._file.open("a") as file:
                print(*setting, self.losses[setting], sep=",", file=file)
        return self.losses[setting]

    def parameters(self, width: int) -> int:
        inputs = self._data.test[0][:1]
        shapes = jax.eval_shape(self.workload.model(width).init, jax.random.key(0), inputs)
        return sum(leaf.size for leaf in jax.tree.leaves(shapes))

    @functools.cached_property
    def _data(self) -> Data:
        if self._folder is None:
            raise SystemExit(f"{self.workload.name} needs a run that is not kept; give --data")
        return self.workload.data(self._folder)

    def _train(self, setting: Setting) -> float:
        # Batches are accumulated from a few shapes, since compiling takes longer than most runs.
        shapes = (16, 4, 1) if self.workload.tokens_per_example else (64, 16, 4, 1)
        micro = next(shape for shape in shapes if setting.batch_size % shape == 0)
        init, train, evaluate = self._programs(setting.width)
        (seen, test), seed = self._arrays, setting.seed
        params = init(jax.random.key(seed), test[0][:1])
        start = int(np.random.default_rng(seed).integers(len(seen[0])))
        parts = setting.batch_size // micro
        params = train(params, seen, start, setting.steps, setting.rate, parts, micro=micro)
        return float(evaluate(params, test))

    def _compile(self, width: int) -> tuple[Any, Any, Any]:
        model, augment = self.workload.model(width), self._data.augment

        def loss(params: Any, batch: Batch) -> jax.Array:
            outputs, targets = jnp.asarray(model.apply(params, batch[0])), batch[1]
            if jnp.issubdtype(targets.dtype, jnp.floating):
                return jnp.mean((outputs - targets) ** 2)
            return jnp.mean(optax.softmax_cross_entropy_with_integer_labels(outputs, targets))

        def train(
            params: Any, seen: Batch, start: int, steps: int, rate: float, parts: int, micro: int
        ) -> Any:
            def schedule(step: jax.Array) -> jax.Array:
                warm = jnp.minimum((step + 1) / (WARMUP * steps), 1)
                return rate * warm * jnp.cos(jnp.pi / 2 * step / steps) ** 2

            def accumulate(params: Any, part: jax.Array, total: Any) -> Any:
                places = start + part * micro + jnp.arange(micro)
                rows = places % len(seen[0])
                grads = jax.grad(loss)(params, augment(places, (seen[0][rows], seen[1][rows])))
                return jax.tree.map(lambda x, grad: x + grad / parts, total, grads)

            def step(index: jax.Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
                params, state = carry
                add, zeros = functools.partial(accumulate, params), optax.tree.zeros_like(params)
                grads = jax.lax.fori_loop(index * parts, (index + 1) * parts, add, zeros)
                updates, state = optimizer.update(grads, state, params)
                return optax.apply_updates(params, updates), state

            optimizer = self.workload.optimizer(schedule)
            return jax.lax.fori_loop(0, steps, step, (params, optimizer.init(params)))[0]

        return jax.jit(model.init), jax.jit(train, static_argnames="micro"), jax.jit(loss)

    @functools.cached_property
    def _arrays(self) -> tuple[Batch, Batch]:
        """The training examples in one shuffled order, in which each seed has its own start."""
        (inputs, targets), test = self._data.train, self._data.test
        order = np.random.default_rng(0).permutation(len(inputs))
        seen = jnp.asarray(inputs[order]), jnp.asarray(targets[order])
        return seen, (jnp.asarray(test[0]), jnp.asarray(test[1]))
