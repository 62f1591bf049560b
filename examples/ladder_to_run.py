"""The whole way in your own optax loop: a ladder for AdamW and Muon, a plan, its ramp, the run.

It trains a small language model on Python's own manual, in a few minutes on a CPU.
"""

import functools
import pydoc_data.topics
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

import cbs_jax as cbs

CONTEXT, WIDTHS, TOKENS = 16, [16, 32], 2_000_000
OPTIMIZERS = {"adamw": optax.adamw, "muon": optax.contrib.muon}
text = cbs.load_text(pydoc_data.topics.__file__, context=CONTEXT)
assert text.test
data, held_out = (jax.tree.map(lambda x: jnp.asarray(x, int), x) for x in (text.train, text.test))


def model_of(width: int) -> Any:
    return cbs.make_model("transformer", num_classes=text.num_classes, width=width, depth=1)


def parameters_of(width: int) -> int:
    shapes = jax.eval_shape(model_of(width).init, jax.random.key(0), data[0][:1])
    return sum(leaf.size for leaf in jax.tree.leaves(shapes))


def rate_at(share: Any, peak: float) -> Any:
    """Warm-up and cosine decay, by the share of the data that has been seen."""
    return peak * jnp.minimum(share / 0.02, 1) * jnp.cos(jnp.pi / 2 * share) ** 2


def final_loss(width: int, optimizer: Any, size: int, batches: int, seed: int) -> Any:
    """Your loop: it calls the optimizer with the gradients of so many batches of that size."""
    model, key = model_of(width), jax.random.key(seed)

    def loss(params: Any, inputs: jax.Array, labels: jax.Array) -> Any:
        logits = model.apply(params, inputs)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def step(index: jax.Array, carry: Any) -> Any:
        params, state = carry
        rows = jax.random.randint(jax.random.fold_in(key, index), (size,), 0, len(data[0]))
        grads = jax.grad(loss)(params, data[0][rows], data[1][rows])
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    params = model.init(key, data[0][:1])
    params, _ = jax.lax.fori_loop(0, batches, step, (params, optimizer.init(params)))
    return loss(params, *held_out)


@functools.partial(jax.jit, static_argnames=("width", "name", "size"))
def at_one_size(width: int, name: str, size: int, steps: int, peak: float, seed: int) -> Any:
    optimizer = OPTIMIZERS[name](lambda count: rate_at((count + 0.5) / steps, peak))
    return final_loss(width, optimizer, size, steps, seed)


def family(width: int) -> Callable[[Any], Iterator[dict[str, float]]]:
    def train(trial: Any) -> Iterator[dict[str, float]]:
        name, size, steps = trial.hyperparameters["optimizer"], trial.batch_size, trial.max_steps
        loss = at_one_size(width, name, size, steps, trial.learning_rate, trial.seed)
        counts = {"examples": size * steps, "tokens": size * steps * CONTEXT}
        yield {"step": steps, "loss": float(loss), "parameters": parameters_of(width), **counts}

    return train


def main(tokens: int = TOKENS) -> float:
    # 1. The ladder. A run this small needs a larger share than the usual 5%.
    ladder = cbs.ladder(
        family,
        model_sizes=WIDTHS,
        parameters=parameters_of(WIDTHS[-1]),
        tokens=tokens,
        learning_rates=0.003,
        hyperparameters={"optimizer": list(OPTIMIZERS)},
        spend=0.25,
    )

    # 2. The plan, with a ramp for each optimizer, and the verdict between them.
    plan = cbs.plan(ladder, device_counts=1, ramp=True)
    print(plan)
    (decision,) = plan.decisions
    assert decision.setup
    chosen = decision.answer_for(decision.setup)
    name = decision.setup.hyperparameters["optimizer"]

    # 3. The large run. Where no ramp is offered, it has one stage.
    ramp = chosen.ramp or cbs.Ramp({0: decision.setup.batch_size})
    peak = ramp.learning_rate or decision.setup.learning_rate or 0.003
    examples, microbatch = tokens // CONTEXT, ramp.stages[0].batch_size
    inner = OPTIMIZERS[name](lambda count: rate_at(ramp.examples_at(count + 0.5) / examples, peak))
    optimizer = cbs.follow_ramp(inner, ramp, microbatch_size=microbatch)
    loss = float(final_loss(WIDTHS[-1], optimizer, microbatch, examples // microbatch, seed=1))
    print(f"\n{name} took {ramp.steps_within(examples):,} steps, to a held-out loss of {loss:.3f}.")
    return loss


if __name__ == "__main__":
    main()
