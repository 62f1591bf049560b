"""An ordinary JAX loop, on made-up data. It prints the callbacks' lines itself."""

import argparse
import json

import jax
import numpy as np

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--batch-size", type=int, default=32)
parser.add_argument("--lr", type=float, default=0.02)
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()


@jax.jit
def loss(weights: jax.Array, x: jax.Array) -> jax.Array:
    return ((x @ weights - x.sum(1)) ** 2).mean()


held_out = np.random.default_rng(0).normal(size=(512, 20))
rng = np.random.default_rng([1, args.seed])
weights, gradient = jax.numpy.zeros(20), jax.jit(jax.grad(loss))
run = {"global_batch_size": args.batch_size, "learning_rate": args.lr, "seed": args.seed}
run |= {"parameters": weights.size, "max_steps": args.steps, "held_out": True}
for step in range(1, args.steps + 1):
    weights -= args.lr * gradient(weights, rng.normal(size=(args.batch_size, 20)))
    if step % 5 == 0 or step == args.steps:
        line = {"step": step, "loss": float(loss(weights, held_out)), **run}
        print(json.dumps(line | {"examples": step * args.batch_size}), flush=True)
