"""What a few runs of a grid can say about a claim. A run that was cut short is a lower bound."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from cbs_jax.core.run import Run, describe
from experiments.paper.studies import GRID, OPTIMIZERS, RATE

HOLDS, TIES, FAILS = "holds", "holds, but only as a tie", "does not hold"
UNDECIDED, NOT_RUN = "undecided", "not run"
# The paper states K and N as powers of two, so figures agree with it within this factor.
CLOSE = 2
# Costs this close count as equal, since rounding alone has moved a run's steps by 6%.
NOISE = 1.1

Sweep = Mapping[int, Run]  # One optimizer's runs, by batch size.


class Finding(NamedTuple):
    measured: str
    verdict: str


NOTHING = Finding("–", NOT_RUN)


def sweep(runs: Sequence[Run], optimizer: str) -> Sweep:
    """At the paper's settings, with seed 0."""
    chosen = (x for x in runs if (x.label, x.seed) == (describe(optimizer, {}, RATE), 0))
    return {run.batch_size: run for run in sorted(chosen, key=lambda run: run.batch_size)}


def costs(runs: Sweep, column: str = "sfo") -> dict[int, float]:
    """At the sizes that reached the target."""
    reached = {b: getattr(run, column) for b, run in runs.items() if run.status == "reached"}
    return {size: cost for size, cost in reached.items() if cost is not None}


def cheapest(runs: Sweep, column: str = "sfo") -> list[int]:
    """The sizes that tie for the least cost."""
    known = costs(runs, column)
    return [size for size, cost in known.items() if cost <= NOISE * min(known.values())]


def where_least(runs: Sweep, column: str = "sfo") -> str:
    if not (best := cheapest(runs, column)):
        return f"unknown at {listed(runs)}" if runs else NOT_RUN
    if len(best) > 2 and best == [size for size in runs if best[0] <= size <= best[-1]]:
        return f"equally least from {best[0]} to {best[-1]}"
    edge = ", the smallest run" * (best == [min(runs)] and min(runs) > GRID[0])
    return f"least at {listed(best)}{edge}"


def least_at(runs: Sweep, claimed: int, column: str = "sfo") -> Finding:
    """One clearly cheaper size refutes it. To hold, it must beat or tie its neighbours too."""
    best, where = cheapest(runs, column), where_least(runs, column)
    if claimed not in runs:
        return Finding(where, NOT_RUN) if best else NOTHING
    if math.isinf(there := _at_least(runs[claimed], column)):
        return Finding(f"misses the target at {claimed}", FAILS)
    if not best:
        return Finding(where, UNDECIDED)
    least = min(costs(runs, column).values())
    if claimed in best:
        rivals = (b for b in GRID if b in (claimed // 2, 2 * claimed) or b in runs)
        if unknown := [b for b in rivals if b not in runs or _at_least(runs[b], column) < least]:
            return Finding(f"{where}; unknown at {listed(unknown)}", UNDECIDED)
        return Finding(where, HOLDS if len(best) == 1 else TIES)
    return Finding(
        f"{where}; {_over(runs[claimed])}{there / least:.2f} times that at {claimed}",
        FAILS if there > NOISE * least else UNDECIDED,
    )


def scales_perfectly(runs: Sweep, up_to: int) -> Finding:
    """K halves as b doubles exactly where N is flat."""
    small = {size: run for size, run in runs.items() if size <= up_to}
    if len(small) < 2 or not (reached := costs(small)):
        return NOTHING
    most_expensive = max(small.values(), key=lambda run: _at_least(run, "sfo"))
    if math.isinf(spread := _at_least(most_expensive, "sfo") / min(reached.values())):
        return Finding(f"misses the target at {most_expensive.batch_size}", FAILS)
    known = up_to in reached and len(reached) == len(small)
    return Finding(
        f"N varies {_over(most_expensive)}{spread:.2f}-fold from b = {min(small)} to {max(small)}",
        FAILS if spread > CLOSE else HOLDS if known else UNDECIDED,
    )


def costs_about(runs: Sweep, size: int, power: int) -> Finding:
    if not (run := runs.get(size)):
        return NOTHING
    if math.isinf(ratio := _at_least(run, "sfo") / 2**power):
        return Finding("misses the target", FAILS)
    measured = f"{_over(run)}2^{math.log2(run.sfo):.1f}"
    if run.status == "stopped" and ratio <= CLOSE:
        return Finding(measured, UNDECIDED)
    return Finding(measured, HOLDS if 1 / CLOSE <= ratio <= CLOSE else FAILS)


def misses_from(runs: Sweep, smallest: int) -> Finding:
    """The smallest of those sizes has the most steps in its budget, so it is the hardest test."""
    large = {size: run for size, run in runs.items() if size >= smallest}
    if reached := costs(large):
        return Finding(f"reaches it at {listed(reached)}", FAILS)
    if missed := [size for size, run in large.items() if run.status != "stopped"]:
        return Finding(f"misses it at {listed(missed)}", HOLDS if smallest in missed else UNDECIDED)
    return Finding(f"cut short at {listed(large)}", UNDECIDED) if large else NOTHING


def adam_wins(runs: Sequence[Run], size: int, column: str) -> Finding:
    """Against the best run of any other optimizer. To hold, it needs a run of each."""
    others = [run for name in OPTIMIZERS if name != "adam" for run in sweep(runs, name).values()]
    if not (others and (adam := sweep(runs, "adam").get(size))):
        return NOTHING
    own = _at_least(adam, column)
    reached = [run for run in others if run.status == "reached"]
    best = min(reached, key=lambda run: getattr(run, column), default=None)
    rival = getattr(best, column) if best else math.inf
    measured = "no other run reaches the target"
    if best:
        name = f"{OPTIMIZERS[best.optimizer]} at {best.batch_size}"
        measured = f"the best other, {name}, takes {rival / own:.1f} times as many"
    if adam.status != "reached":
        return Finding("Adam falls short", FAILS if NOISE * rival < own else UNDECIDED)
    if NOISE * rival < own:
        return Finding(measured, FAILS)
    complete = len({run.optimizer for run in others}) == len(OPTIMIZERS) - 1
    if not complete or any(x.status == "stopped" and getattr(x, column) < own for x in others):
        return Finding(measured, UNDECIDED)
    return Finding(measured, HOLDS if rival > NOISE * own else TIES)


def just_above(runs: Sweep, estimate: float) -> Finding:
    """Whether b⋆ is the first size of the grid above `estimate`."""
    return least_at(runs, min(size for size in GRID if size > estimate))


def falls_convexly(runs: Sweep) -> Finding:
    steps = list(costs(runs, "steps").items())
    slopes = [(k2 - k1) / (b2 - b1) for (b1, k1), (b2, k2) in itertools.pairwise(steps)]
    if len(slopes) < 2:
        return NOTHING
    falls, convex = max(slopes) <= 0, slopes == sorted(slopes)
    measured = f"{'falls' if falls else 'rises somewhere'}, {'convex' if convex else 'not convex'}"
    return Finding(measured, HOLDS if falls and convex else FAILS)


def listed(sizes: Iterable[int]) -> str:
    return ", ".join(map(str, sizes))


def _at_least(run: Run, column: str) -> float:
    """As in the paper, a run that has used up its epochs never reaches the target."""
    return (getattr(run, column) or 0) if run.status in ("reached", "stopped") else math.inf


def _over(run: Run) -> str:
    return "" if run.status == "reached" else "over "
