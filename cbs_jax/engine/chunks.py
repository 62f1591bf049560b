"""How many examples a check scores at a time."""

import jax

from cbs_jax.errors import blaming
from cbs_jax.problem.feed import batch_shapes, count_examples
from cbs_jax.problem.model import Model, PyTree
from cbs_jax.stats.averaging import Analysis

CHUNK = 128
# A network trained on large batches cannot bear the noisy statistics of small ones. Small chunks
# would overstate its loss, and so count against large batch sizes.
NORMALISED_CHUNK = 2048


def chunk_size(examples: int, asked: int | None) -> int:
    """By default a divisor near `CHUNK`, since a remainder is one more shape to compile."""
    if asked:
        return min(asked, examples)
    divisors = [size for size in range(CHUNK // 2, 2 * CHUNK) if examples % size == 0]
    return min(divisors, key=lambda size: abs(size - CHUNK), default=min(CHUNK, examples))


def normalised_chunk(
    model: Model,
    variables: tuple[PyTree, PyTree],
    data: PyTree,
    eval_examples: int | None,
    microbatch_size: int | None = None,
) -> int | None:
    """The larger chunk that a model needs if it takes statistics from its batch, or else None.

    Under accumulation, no run takes them from more than a micro-batch, so neither need a check.
    """
    examples = min(count_examples(data), eval_examples or count_examples(data))
    small = chunk_size(examples, None)
    least = min(NORMALISED_CHUNK, microbatch_size or examples, examples)
    if least <= max(small, CHUNK) or not _normalises(model, variables, data, small):
        return None
    return next((size for size in range(least, least * 3 // 2) if examples % size == 0), least)


def _normalises(model: Model, variables: tuple[PyTree, PyTree], data: PyTree, size: int) -> bool:
    trace = jax.make_jaxpr(model.evaluate)
    with blaming("the loss"):
        small, large = (trace(*variables, batch_shapes(data, x)) for x in (size, 2 * size))
    return Analysis(small, large, len(jax.tree.leaves(variables)), None).normalises
