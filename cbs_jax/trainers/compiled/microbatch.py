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
MULTIPLY_ADDS_PER_WEIGHT = 128
# Starting its operations costs as much as passes over this many weights.
LEAST_WEIGHTS = 2**15
# It also has at least so many examples for each core, or a lone run could not use them all.
LEAST_EXAMPLES = 8
# A loss with one of these may spend most of its time on work that each micro-batch would repeat.
_COSTLY = {"cholesky", "eigh", "lu", "qr", "svd", "triangular_solve", "sort", "fft", "while"}


def shared_microbatch(design: Design) -> int | None:
    """None where accumulating is of no use, or would change more than the rounding."""
    multiple = design.task.model.microbatch_multiple
    options = design.options
    is_vmapped = options.layout == "fused" or (options.lanes or 1) > 1
    is_users_choice = options.microbatch_size or design.mesh is not None or is_vmapped
    if jax.default_backend() != "cpu" or not multiple or is_users_choice:
        return None
    work = _work(design, 2 * multiple)
    # Work that does not grow with the examples is a product of weights alone.
    if not work or _work(design, 4 * multiple) != 2 * work:
        return None

    params, _ = parameter_shapes(design.problem)
    weights = max(sum(x.size for x in jax.tree.leaves(params)), LEAST_WEIGHTS)
    each_core = max(MULTIPLY_ADDS_PER_WEIGHT * weights / (work / (2 * multiple)), LEAST_EXAMPLES)
    doublings = round(math.log2(each_core * min(hosts.gather(cores())) / multiple))
    return multiple << max(doublings, 0)


def _work(design: Design, examples: int) -> int | None:
    """The multiply-adds of the loss on so many examples; None if it is better taken whole."""
    batch = batch_shapes(design.problem.data, examples)
    key = jax.eval_shape(jax.random.key, 0)
    variables = parameter_shapes(design.problem)
    traced = jax.make_jaxpr(design.task.model.train)(*variables, batch, key, None)
    loss, inputs_used = partial_eval.dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals))
    # Each micro-batch has a key of its own, so dropout would draw other masks.
    uses_key = inputs_used[-1]
    if uses_key or any(eqn.primitive.name in _COSTLY for eqn in equations(loss)):
        return None
    return sum(map(_multiply_adds, equations(loss)))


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
