"""The one shape of ramp, which needs only the largest efficient size: the *limit*.

The size grows as the root of the examples seen. `experiments/ramps` has how it was chosen.
"""

import bisect
import itertools
import math
from collections.abc import Sequence

import numpy as np

from cbs_jax.core.ramp import Ramp

# A ramp takes the steps of a constant size so many times the limit, its typical size.
TYPICAL = 1.2
# Its sizes lie within this factor of that one, and none is over this share of the run.
REACH, _LARGEST_SHARE = 4 * math.sqrt(2), 1 / 20
# Its rate is this multiple of the limit's, times a power of the size: below the limit, and above.
_RAISED, _POWER_BELOW, _POWER_ABOVE = 1.2, 0.75, 0.5
# A stage may begin at so many places in the run.
_PLACES = 400


def rate_factor(size: float, limit: float) -> float:
    """What multiplies the rate that suits the limit, in a stage of that size."""
    power = _POWER_BELOW if size < limit else _POWER_ABOVE
    return float(f"{_RAISED * (size / limit) ** power:.3g}")


def ramp_for(limit: float, examples: int, sizes: Sequence[int]) -> Ramp:
    """The ramp over some of those rising `sizes`. It keeps near the limit as far as they allow."""
    sizes = [size for size in sizes if size <= max(_LARGEST_SHARE * examples, sizes[1])]
    # It needs room on both sides of its typical size.
    typical = min(max(TYPICAL * limit, 1.3 * sizes[0]), sizes[-1] / 1.3)
    place = max(bisect.bisect(sizes, typical), 1)
    near = (size for size in sizes if 1 / REACH <= size / typical <= REACH)
    sizes = sorted({*sizes[place - 1 : place + 1], *near})

    growth, logs = np.log((np.arange(_PLACES) + 0.5) / _PLACES) / 2, np.log(sizes)
    levels = np.linspace(logs[0] - growth.max(), logs[-1] - growth.min(), 2000)
    options = np.array(sizes)[np.searchsorted((logs[1:] + logs[:-1]) / 2, levels[:, None] + growth)]
    chosen = options[np.abs((typical / options).mean(1) - 1).argmin()]
    starts = np.flatnonzero(np.diff(chosen, prepend=0)).tolist()
    stages = {
        start * examples // _PLACES: (size, rate_factor(size, limit))
        for start, size in zip(starts, chosen[starts].tolist(), strict=True)
    }
    return _in_whole_batches(Ramp(stages), examples)


def _in_whole_batches(ramp: Ramp, examples: int) -> Ramp:
    """Each stage begins where a batch ends, and smaller ones take up what the last leaves over."""
    firsts = [*ramp.by_step, math.inf]
    counts = np.diff(np.minimum(firsts, ramp.steps_within(examples))).astype(int).tolist()
    stages, left = [*ramp.by_step.values()], examples - ramp.examples_at(sum(counts))
    for index, stage in reversed(list(enumerate(stages))):
        more, left = divmod(left, stage.batch_size)
        counts[index] += more
    kept = [(x, count) for x, count in zip(stages, counts, strict=True) if count]
    starts = itertools.accumulate((x.batch_size * count for x, count in kept), initial=0)
    return Ramp({n: (x.batch_size, x.rate_factor) for n, (x, _) in zip(starts, kept, strict=False)})
