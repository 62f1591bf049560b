"""How a strategy asks for runs.

A strategy is a generator. It yields new requests, each the step at which a run should pause, and is
sent the runs that have come in since, which may be few, late and in any order. A run that is
`stopped` could go on. A strategy knows nothing else, so replaying it over saved runs resumes it.
"""

from collections.abc import Generator, Iterable, Sequence
from typing import TypeAlias, TypeVar

from cbs_jax.core.options import MAX_STEPS
from cbs_jax.core.run import Run, RunSpec

T = TypeVar("T")
Requests: TypeAlias = dict[RunSpec, int]
Strategy: TypeAlias = Generator[Requests, dict[RunSpec, Run], T]
# As a request: this run will not be asked for again, so its state can go.
RELEASE = 0


def ask(requests: Requests) -> Strategy[dict[RunSpec, Run]]:
    """Requests some runs, and returns them once all have come in."""
    runs: dict[RunSpec, Run] = {}
    new = requests
    while len(runs) < len(requests):
        received = yield new
        runs |= {spec: run for spec, run in received.items() if spec in requests}
        new = {}
    return runs


def to_the_end(specs: Iterable[RunSpec]) -> Strategy[dict[RunSpec, Run]]:
    """Trains each run until it ends."""
    return ask(dict.fromkeys(specs, MAX_STEPS))


def together(strategies: Sequence[Strategy[object]]) -> Strategy[None]:
    """Joins the requests of independent strategies, so that their runs share the machine."""
    first_requests = {strategy: next(strategy, None) for strategy in strategies}
    asking = {strategy: own for strategy, own in first_requests.items() if own is not None}
    while asking:
        runs = yield {spec: steps for own in asking.values() for spec, steps in own.items()}
        for strategy in list(asking):
            try:
                asking[strategy] = strategy.send(runs)
            except StopIteration:
                del asking[strategy]


def middle(sizes: Sequence[int]) -> int:
    """The size to start at when nothing is known."""
    return sizes[(len(sizes) - 1) // 2]


def at_most(count: int, strategy: Strategy[object]) -> Strategy[None]:
    """Follows a strategy whose runs go to their ends, until it wants more than so many."""
    asked: set[RunSpec] = set()
    requests = next(strategy, None)
    while requests is not None:
        new = [spec for spec in requests if spec not in asked]
        asked.update(new[: count - len(asked)])
        if not asked.issuperset(new):
            yield from ask({spec: requests[spec] for spec in new if spec in asked})
            return
        runs = yield requests
        try:
            requests = strategy.send(runs)
        except StopIteration:
            return
