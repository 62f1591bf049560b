"""How many examples a check scores at a time, and how those scores add up."""

import dataclasses

import jax

from cbs_jax.engine.evaluate import CHUNK, chunk_size
from cbs_jax.engine.stopping import Data, StoppingRule
from cbs_jax.engine.totals import find_scoring
from cbs_jax.errors import InputError, blaming
from cbs_jax.problem.feed import batch_shapes, count_examples
from cbs_jax.problem.model import Model, PyTree
from cbs_jax.stats.averaging import Analysis

# A network trained on large batches cannot bear the noisy statistics of small ones. Small chunks
# would overstate its loss, and so count against large batch sizes.
NORMALISED_CHUNK = 2048


def with_chunks(
    rule: StoppingRule,
    model: Model,
    variables: tuple[PyTree, PyTree],
    data: Data,
    microbatch_size: int | None = None,
) -> StoppingRule:
    """`rule` with the size of a check's chunks, and the way in which their scores add up."""
    scored = data.validation if rule.name == "validation" else data.train
    chunk = rule.eval_chunk or normalised_chunk(
        model, variables, scored, rule.eval_examples, microbatch_size
    )
    if model.paddable:
        return dataclasses.replace(rule, eval_chunk=chunk)
    try:
        scoring = find_scoring(model, *variables, scored, chunk or CHUNK)
    except InputError:
        # Only all the examples at once give this loss, unless the user has chosen chunks.
        whole = min(count_examples(scored), rule.eval_examples or count_examples(scored))
        return dataclasses.replace(rule, eval_chunk=rule.eval_chunk or whole)
    if scoring and scoring.loss and rule.name in ("epoch-mean", "both"):
        raise InputError(
            f"the stopping rule {rule.name!r} counts all batches equally, but this loss divides "
            "by a count that differs between them; use the rule 'full' or 'validation'"
        )
    return dataclasses.replace(rule, eval_chunk=chunk, scoring=scoring)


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
