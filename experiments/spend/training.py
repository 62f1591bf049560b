"""A plain optax loop that shares no code with a study's trainer. It trains no run twice."""

import functools
import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax

from experiments.spend.workloads import Batch, Data, Workload

WARMUP, _MOST_STEPS = 0.05, 2**21


class Trainable(Protocol):
    """A run, whose fields name it in the file of losses."""

    @property
    def width(self) -> int: ...

    @property
    def seed(self) -> int: ...

    def __iter__(self) -> Iterator[object]: ...

    def updates(self) -> tuple[np.ndarray, np.ndarray]:
        """The batch size and the rate of each."""


class Setting(NamedTuple):
    """A constant size, with warm-up and cosine decay."""

    width: int
    batch_size: int
    steps: int
    rate: float
    seed: int

    def updates(self) -> tuple[np.ndarray, np.ndarray]:
        step = np.arange(self.steps)
        warm = np.minimum((step + 1) / (WARMUP * self.steps), 1)
        rates = self.rate * warm * np.cos(np.pi / 2 * step / self.steps) ** 2
        return np.full(self.steps, self.batch_size), rates


class Runs:
    """The final held-out loss of each run of one workload, kept in a CSV file.

    Without `data`, the folder of the data sets, it knows only the runs that are kept.
    """

    def __init__(self, workload: Workload, folder: Path, data: Path | None = None) -> None:
        self.workload, self._file, self._folder = workload, folder / f"{workload.name}.csv", data
        self._programs = functools.cache(self._compile)
        lines = self._file.read_text().splitlines() if self._file.exists() else []
        self._losses = {name: float(x) for name, x in (line.rsplit(",", 1) for line in lines)}

    def loss(self, run: Trainable) -> float:
        """Infinite for a run that diverged."""
        name = ",".join(map(str, run))
        if name not in self._losses:
            loss = round(self._train(run), 6)
            self._losses[name] = loss if math.isfinite(loss) else math.inf
            with self._file.open("a") as file:
                print(name, self._losses[name], sep=",", file=file)
        return self._losses[name]

    def parameters(self, width: int) -> int:
        inputs = self._data.test[0][:1]
        shapes = jax.eval_shape(self.workload.model(width).init, jax.random.key(0), inputs)
        return sum(leaf.size for leaf in jax.tree.leaves(shapes))

    @functools.cached_property
    def _data(self) -> Data:
        if self._folder is None:
            raise SystemExit(f"{self.workload.name} needs a run that is not kept; give --data")
        return self.workload.data(self._folder)

    def _train(self, run: Trainable) -> float:
        # Batches are accumulated from a few shapes, since compiling takes longer than most runs.
        shapes = (16, 4, 1) if self.workload.tokens_per_example else (64, 16, 4, 1)
        init, train, evaluate = self._programs(run.width)
        seen, test = self._arrays
        sizes, own = run.updates()
        rates = jnp.asarray(np.pad(own, (0, _MOST_STEPS - len(own))))
        carry = init(jax.random.key(run.seed), test[0][:1], rates)
        start = int(np.random.default_rng(run.seed).integers(len(seen[0])))
        for size, stage in itertools.groupby(sizes.tolist()):
            steps = len(list(stage))
            micro = next(shape for shape in shapes if size % shape == 0)
            carry = train(carry, seen, start, steps, rates, size // micro, micro=micro)
            start += steps * size
        return float(evaluate(carry[0], test))

    def _compile(self, width: int) -> tuple[Any, Any, Any]:
        model, augment = self.workload.model(width), self._data.augment

        def loss(params: Any, batch: Batch) -> jax.Array:
            outputs, targets = jnp.asarray(model.apply(params, batch[0])), batch[1]
            if jnp.issubdtype(targets.dtype, jnp.floating):
                return jnp.mean((outputs - targets) ** 2)
            return jnp.mean(optax.softmax_cross_entropy_with_integer_labels(outputs, targets))

        def optimizer(rates: jax.Array) -> optax.GradientTransformation:
            return self.workload.optimizer(lambda count: rates[count])

        def init(key: jax.Array, inputs: jax.Array, rates: jax.Array) -> tuple[Any, Any]:
            params = model.init(key, inputs)
            return params, optimizer(rates).init(params)

        def train(
            carry: Any, seen: Batch, start: int, steps: int, rates: Any, parts: int, micro: int
        ) -> Any:
            def accumulate(params: Any, part: jax.Array, total: Any) -> Any:
                places = start + part * micro + jnp.arange(micro)
                rows = places % len(seen[0])
                grads = jax.grad(loss)(params, augment(places, (seen[0][rows], seen[1][rows])))
                return jax.tree.map(lambda x, grad: x + grad / parts, total, grads)

            def step(index: jax.Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
                params, state = carry
                add, zeros = functools.partial(accumulate, params), optax.tree.zeros_like(params)
                grads = jax.lax.fori_loop(index * parts, (index + 1) * parts, add, zeros)
                updates, state = optimizer(rates).update(grads, state, params)
                return optax.apply_updates(params, updates), state

            return jax.lax.fori_loop(0, steps, step, carry)

        return jax.jit(init), jax.jit(train, static_argnames="micro"), jax.jit(loss)

    @functools.cached_property
    def _arrays(self) -> tuple[Batch, Batch]:
        """The training examples in one shuffled order, in which each seed has its own start."""
        (inputs, targets), test = self._data.train, self._data.test
        order = np.random.default_rng(0).permutation(len(inputs))
        seen = jnp.asarray(inputs[order]), jnp.asarray(targets[order])
        return seen, (jnp.asarray(test[0]), jnp.asarray(test[1]))
