"""Where the search of a ladder's rung starts, going by the rungs below it."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cbs_jax.analysis.laws.law import Law
from cbs_jax.analysis.laws.rates import rate_law
from cbs_jax.analysis.laws.sweeps import Scale, Sweep


class Guess(NamedTuple):
    """The batch size that is expected to have the least loss, and the best rate at each size."""

    batch_size: int
    rates: Mapping[int, float]


def guesses_from(sweeps: Sequence[Sweep], scale: Scale, sizes: Sequence[int]) -> dict[str, Guess]:
    """For each name among the sweeps, a guess at `scale`, with one of `sizes`."""

    def guess(own: Sequence[Sweep]) -> Guess:
        law, rates = Law(own), rate_law(own)
        point = law.span.point(scale)
        best = law.log_size("b_star", point).mean
        return Guess(
            min(sizes, key=lambda size: abs(math.log(size) - best)),
            {size: math.exp(rates.log_rate(point, size).mean) for size in sizes} if rates else {},
        )

    usable = [sweep for sweep in sweeps if sweep.has_shape]
    return {name: guess([x for x in usable if x.name == name]) for name in {x.name for x in usable}}
