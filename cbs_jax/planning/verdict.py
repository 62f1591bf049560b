"""Which of several optimizers is better: at each batch size, on each set of devices, and in all."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from cbs_jax.core.curves import Estimate
from cbs_jax.core.run import Floats
from cbs_jax.planning.needs import Needs

Measure = Literal["examples", "time", "loss"]
# That of a verdict's interval is higher than usual, since the leader was picked for its lead.
LEVEL = 0.95
_MOST_SIZES = 16
# Nobody trains at a size where every optimizer needs so many times the least data.
_WASTEFUL = 2


@dataclasses.dataclass(frozen=True, kw_only=True)
class Comparison:
    """The optimizer that leads at one batch size, on one number of devices, or else over all sizes.

    Attributes:
        saving: The share of the runner-up's examples or time that the leader saves. Where the
            worth of a loss in data is unknown, it is the difference of their final losses.
        winner: The leader, if it is shown to be better than every other.
    """

    batch_size: int | None = None
    devices: int | None = None
    leader: str
    runner_up: str
    measure: Measure
    saving: Estimate
    winner: str | None


def compare(rows: Mapping[str, Floats], measure: Measure, has_noise: bool) -> Comparison:
    """By label, `rows` has the central log cost, or the loss, and then its plausible values."""
    leader, *others = sorted(rows, key=lambda label: rows[label][0])

    def saving(other: str) -> Estimate:
        with np.errstate(invalid="ignore", over="ignore"):
            gaps = np.nan_to_num(rows[other] - rows[leader], posinf=1e3, neginf=-1e2)
            value, *draws = gaps if measure == "loss" else -np.expm1(-gaps)
        low, high = np.quantile(draws, [(1 - LEVEL) / 2, (1 + LEVEL) / 2])
        interval = float(min(low, value)), float(max(high, value))
        return Estimate(float(value), interval if has_noise else None)

    savings = list(map(saving, others))
    is_shown = all(own.interval and own.interval[0] > 0 for own in savings)
    return Comparison(
        leader=leader,
        runner_up=others[0],
        measure=measure,
        saving=savings[0],
        winner=leader if is_shown else None,
    )


def by_size(rivals: Sequence[Needs]) -> tuple[list[Comparison], Comparison | None]:
    """The comparison at each size that two or more speak for, and over the usable ones."""
    is_priced = all(x.answer.curves and x.answer.curves.is_priced for x in rivals)
    measure: Measure = "examples" if is_priced else "loss"
    has_noise, sizes = all(own.has_noise for own in rivals), _sizes(rivals)
    rows, found = {}, []
    for own in rivals:
        values = own.rows(sizes) if is_priced else own.losses(sizes)
        is_inside = (own.size_range[0] <= sizes) & (sizes <= own.size_range[1])
        rows[own.answer.label] = np.where(is_inside, values, np.nan)
    for place, size in enumerate(sizes.tolist()):
        known = {label: x[:, place] for label, x in rows.items() if np.isfinite(x[0, place])}
        if len(known) > 1:
            found.append(dataclasses.replace(compare(known, measure, has_noise), batch_size=size))
    is_shared = np.isfinite([x[0] for x in rows.values()]).all(axis=0)
    if not is_shared.any():
        return found, None
    if is_priced:
        least = np.where(is_shared, np.min([x[0] for x in rows.values()], axis=0), math.inf)
        is_shared &= least <= least.min() + math.log(_WASTEFUL)
    means = {label: x[:, is_shared].mean(axis=1) for label, x in rows.items()}
    overall = compare(means, measure, has_noise)
    # An optimizer that is worse at some size, or at its own best, wins only on some hardware.
    best = compare({label: np.nanmin(x, axis=1) for label, x in rows.items()}, measure, has_noise)
    if any(own.winner not in (None, overall.winner) for own in (*found, best)):
        overall = dataclasses.replace(overall, winner=None)
    return found, overall


def _sizes(rivals: Sequence[Needs]) -> np.ndarray:
    """The sizes that were run, or for a prediction the doublings around its answers."""
    sizes = sorted({point.batch_size for own in rivals for point in own.answer.points})
    if any(len(own.answer.points) < 3 for own in rivals):
        limits = [x.answer.recommended.value or x.answer.b_star.value or 1 for x in rivals]
        powers = range(max(int(min(limits)).bit_length() - 3, 0), int(max(limits)).bit_length() + 2)
        sizes = sorted({*sizes, *(2**power for power in powers)})
    return np.array(sizes[:: math.ceil(len(sizes) / _MOST_SIZES)])
