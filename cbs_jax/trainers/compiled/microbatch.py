"""Chooses the micro-batch in which a CPU accumulates every larger batch.

The gradient is then compiled once for all those sizes, and its arrays stay in the cache.
"""

import math
from typing import Any

import jax
from jax.interpreters import partial_eval

from cbs_jax import hosts
from cbs_jax.engine.task import parameter_shapes
from cbs_jax.problem.sources import batch_shapes
from cbs_jax.stats.jaxprs import equations
from cbs_jax.trainers.compiled.design import Design
from cbs_jax.trainers.compiled.threads import cores

# Each micro-batch costs a few passes over the weights. To outweigh those, it has so many
# multiply-adds for each weight and core.
WORK_A_WEIGHT = 128
# Starting its operations costs as much as passes over this many weights.
LEAST_WEIGHTS = 2**15
# It also has at least so many examples for each core.
LEAST_EXAMPLES = 4


def shared_microbatch(design: Design) -> int | None:
    """None where accumulating is of no use, or would change more than the rounding."""
    model = design.task.model
    if jax.default_backend() != "cpu" or design.mesh is not None or not model.paddable:
        return None
    if design.options.microbatch_size or not model.microbatch_multiple:
        return design.options.microbatch_size

    params, state = parameter_shapes(design.problem)
    examples = 2 * model.microbatch_multiple
    batch = batch_shapes(design.problem.data, examples)
    key = jax.eval_shape(jax.random.key, 0)
    traced = jax.make_jaxpr(model.train)(params, state, batch, key, None)
    loss, inputs_used = partial_eval.dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals))
    work = sum(map(_multiply_adds, equations(loss))) / examples
    # Each micro-batch has a key of its own, so dropout would draw other masks.
    if inputs_used[-1] or not work:
        return None

    weights = max(sum(x.size for x in jax.tree.leaves(params)), LEAST_WEIGHTS)
    ideal = max(WORK_A_WEIGHT * weights / work, LEAST_EXAMPLES) * min(hosts.gather(cores()))
    doublings = round(math.log2(ideal / model.microbatch_multiple))
    return model.microbatch_multiple << max(doublings, 0)


def _multiply_adds(eqn: Any) -> int:
    """Those of a matrix product or a convolution; 0 for any other equation."""
    if eqn.primitive.name == "dot_general":
        (summed, _), _ = eqn.params["dimension_numbers"]
        terms = math.prod(eqn.invars[0].aval.shape[axis] for axis in summed)
    elif eqn.primitive.name == "conv_general_dilated":
        kernel = eqn.invars[1].aval
        terms = kernel.size // kernel.shape[eqn.params["dimension_numbers"].rhs_spec[0]]
    else:
        return 0
    return int(terms * eqn.outvars[0].aval.size)
