"""The published laws of the batch size for language models, which serve as a prior.

They are for dense transformers that AdamW trains for one pass, with a tuned and annealed rate.
Sizes here count tokens.
"""

import math

import numpy as np

from cbs_jax.core.curves import largest_within
from cbs_jax.core.run import Floats
from cbs_jax.core.sweep import Scale

# The tokens that the laws were fitted on.
FITTED = 2e9, 1e11
# The standard deviations of their log error on a new family of models, in the size and the rate.
SPREAD, RATE_SPREAD = 0.9, 0.7
# By this share of itself, a loss falls for a unit of log data, on the sweeps of Li et al. 2025.
PRICE, PRICE_SPREAD = 0.045, 0.5
# Their domain: the parameters, the tokens and the tokens of an example.
PARAMETERS, TOKENS, LENGTHS = (5e7, 2e12), (1e9, 1e14), (256, 2**17)
# On those same sweeps, the best rate grows with this power of the size.
_RATE_IN_SIZE = 0.2


def covers(scale: Scale, length: int | None) -> bool:
    """Whether a run lies in their domain. Its parameters may be unknown."""
    values = scale.parameters or PARAMETERS[0], scale.data, length or 0
    ranges = zip(values, (PARAMETERS, TOKENS, LENGTHS), strict=True)
    has_data = scale.unit == "tokens" and scale.data >= (scale.parameters or 0)
    return has_data and all(low <= x <= high for x, (low, high) in ranges)


def cheapest(tokens: float) -> float:
    """b⋆: the geometric mean of the laws of Li et al. 2025 and of Bergsma et al. 2025."""
    return math.sqrt(_of_li(tokens) * 2048 * 0.0306 * tokens**0.383)


def log_costs(tokens: float, sizes: Floats) -> Floats:
    """The log of the data that each size needs, over the least."""
    # The knee is halfway from the b_crit of Bergsma et al. to half of it, which Li et al. show.
    knee = 2048 * 0.0471 * tokens**0.462 / math.sqrt(2)
    costs = np.log1p((sizes + cheapest(tokens) ** 2 / sizes) / knee)
    return np.asarray(costs - costs.min())


def size(tokens: float, overhead: float) -> float:
    """The largest that needs at most this share more data than the cheapest."""
    sizes = cheapest(tokens) * np.exp(np.arange(0, 15, 0.05))
    return float(largest_within(sizes, log_costs(tokens, sizes)[None], math.log1p(overhead))[0])


def rate(parameters: float, tokens: float, size: float) -> float:
    """That of Li et al. 2025, moved from their batch size to this one."""
    best = 1.79 * parameters**-0.713 * tokens**0.307
    return float(best * (size / _of_li(tokens)) ** _RATE_IN_SIZE)


def _of_li(tokens: float) -> float:
    return float(0.58 * tokens**0.571)
