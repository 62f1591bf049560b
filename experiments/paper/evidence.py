"""What a few runs of a grid can say about a claim. A run that fell short is a lower bound."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cbs_jax.study.records import Run
from experiments.paper.studies import GRID, OPTIMIZERS

HOLDS, TIES, FAILS, NOT_RUN = "holds", "holds, but only as a tie", "does not hold", "not run"
# The paper states K and N as powers of two, so figures agree with it within this factor.
CLOSE = 2

Sweep = Mapping[int, Run]  # One optimizer's runs, by batch size.


class Finding(NamedTuple):
    measured: str
    verdict: str


NOTHING = Finding("–", NOT_RUN)


def sweep(runs: Sequence[Run], optimizer: str) -> Sweep:
    """Of the first seed."""
    chosen = (run for run in runs if run.optimizer == optimizer and run.seed == runs[0].seed)
    return {run.batch_size: run for run in sorted(chosen, key=lambda run: run.batch_size)}


def costs(runs: Sweep, column: str = "sfo") -> dict[int, float]:
    """At the sizes that reached the target."""
    return {b: getattr(run, column) for b, run in runs.items() if run.status == "reached"}


def cheapest(runs: Sweep, column: str = "sfo") -> list[int]:
    """The sizes that tie for the least cost."""
    known = costs(runs, column)
    return [size for size, cost in known.items() if cost == min(known.values())]


def where_least(runs: Sweep, column: str = "sfo") -> str:
    best = cheapest(runs, column)
    if len(best) > 2 and best == [size for size in runs if best[0] <= size <= best[-1]]:
        return f"equally least from {best[0]} to {best[-1]}"
    edge = ", the smallest run" * (best == [min(runs)] and min(runs) > GRID[0])
    return f"least at {listed(best)}{edge}"


def least_at(runs: Sweep, claimed: int, column: str = "sfo") -> Finding:
    """One cheaper size refutes it. To hold, it must also beat or tie its neighbours in the grid."""
    if not (best := cheapest(runs, column)) or claimed not in runs:
        return Finding(where_least(runs, column), NOT_RUN) if best else NOTHING
    least = getattr(runs[best[0]], column)
    ratio = _at_least(runs[claimed], column) / least
    if claimed in best:
        rivals = (b for b in GRID if b in (claimed // 2, 2 * claimed) or b in runs)
        beaten = all(b in runs and _at_least(runs[b], column) >= least for b in rivals)
        verdict = NOT_RUN if not beaten else HOLDS if len(best) == 1 else TIES
        return Finding(where_least(runs, column), verdict)
    sign = "" if runs[claimed].status == "reached" else "over "
    there = f"{sign}{ratio:.2f} times that" if math.isfinite(ratio) else "out of reach"
    return Finding(
        f"{where_least(runs, column)}; {there} at {claimed}", FAILS if ratio > 1 else NOT_RUN
    )


def scales_perfectly(runs: Sweep, up_to: int) -> Finding:
    """K halves as b doubles exactly where N is flat."""
    flat = {size: cost for size, cost in costs(runs).items() if size <= up_to}
    if len(flat) < 2:
        return NOTHING
    spread = max(flat.values()) / min(flat.values())
    verdict = FAILS if spread > CLOSE else HOLDS if up_to in flat else NOT_RUN
    return Finding(f"N varies {spread:.2f}-fold over b = {min(flat)} … {max(flat)}", verdict)


def costs_about(runs: Sweep, size: int, power: int) -> Finding:
    if not (examples := costs(runs).get(size)):
        return NOTHING
    return Finding(
        f"N = 2^{math.log2(examples):.1f}", _if(1 / CLOSE <= examples / 2**power <= CLOSE)
    )


def misses_from(runs: Sweep, smallest: int) -> Finding:
    """The smallest of those sizes has the most steps in its budget, so it is the hardest test."""
    large = {size: run for size, run in runs.items() if size >= smallest}
    if reached := costs(large):
        return Finding(f"reaches it at {listed(reached)}", FAILS)
    if missed := [size for size, run in large.items() if run.status != "stopped"]:
        return Finding(f"misses it at {listed(missed)}", HOLDS if smallest in missed else NOT_RUN)
    return Finding(f"cut short at {listed(large)}", NOT_RUN) if large else NOTHING


def adam_wins(runs: Sequence[Run], size: int, column: str) -> Finding:
    """Against the best run of any other optimizer. To hold, it needs a run of each."""
    adam = costs(sweep(runs, "adam"), column).get(size)
    others = [run for name in OPTIMIZERS if name != "adam" for run in sweep(runs, name).values()]
    if not (adam and (finite := [x for x in others if math.isfinite(_at_least(x, column))])):
        return NOTHING
    winners = [x for x in finite if x.status == "reached" and getattr(x, column) < adam]
    best = min(winners or finite, key=lambda run: getattr(run, column))
    ratio, sign = getattr(best, column) / adam, "" if best.status == "reached" else "over "
    complete = len({run.optimizer for run in others}) == len(OPTIMIZERS) - 1
    return Finding(
        f"{OPTIMIZERS[best.optimizer]} at {best.batch_size} takes {sign}{ratio:.2f} times as many",
        FAILS if winners else HOLDS if complete and ratio >= 1 else NOT_RUN,
    )


def just_above(runs: Sweep, estimate: float) -> Finding:
    """Whether b⋆ is above `estimate`, and close to it."""
    wanted = [size for size in GRID if estimate < size <= CLOSE * estimate]
    return least_at(runs, wanted[0])


def falls_convexly(runs: Sweep) -> Finding:
    steps = list(costs(runs, "steps").items())
    slopes = [(k2 - k1) / (b2 - b1) for (b1, k1), (b2, k2) in itertools.pairwise(steps)]
    if len(slopes) < 2:
        return NOTHING
    shape = "falls" if max(slopes) <= 0 else "rises somewhere"
    bend = "convex" if slopes == sorted(slopes) else "not convex"
    return Finding(f"{shape}, {bend}", _if((shape, bend) == ("falls", "convex")))


def listed(sizes: Sequence[int] | Mapping[int, object]) -> str:
    return ", ".join(map(str, sizes))


def _at_least(run: Run, column: str) -> float:
    """As in the paper, a run that has used up its epochs never arrives."""
    return getattr(run, column) or 0 if run.status in ("reached", "stopped") else math.inf


def _if(true: bool) -> str:
    return HOLDS if true else FAILS
