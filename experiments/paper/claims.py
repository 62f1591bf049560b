"""The paper's claims, each with the measurement that decides it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from cbs_jax.core.run import Run
from cbs_jax.theory import Assessment
from experiments.paper import evidence
from experiments.paper.cells import Cell, cells_of, pairs
from experiments.paper.evidence import FAILS, HOLDS, NOTHING, UNDECIDED, Finding, sweep
from experiments.paper.studies import CIFAR, OPTIMIZERS, Results, Workload, equation_11

Test = Callable[[Sequence[Run]], Finding]


def workload_claims(workload: Workload) -> Iterator[tuple[str, Test]]:
    def of(optimizer: str, test: Callable[..., Finding], *arguments: Any) -> Test:
        return lambda runs: test(sweep(runs, optimizer), *arguments)

    b_star, estimate = workload.b_star, equation_11(workload.n, workload.d)
    yield (
        f"Adam's K halves as b doubles, up to {b_star}",
        of("adam", evidence.scales_perfectly, b_star),
    )
    yield f"Adam's N is least at {b_star}", of("adam", evidence.least_at, b_star)
    if workload is CIFAR:
        yield "There N is about 2^20", of("adam", evidence.costs_about, b_star, 20)
    yield f"Adam's time is least at {b_star}", of("adam", evidence.least_at, b_star, "seconds")
    yield (
        f"Adam's b⋆ is close above (11), {estimate:.0f}",
        of("adam", evidence.just_above, estimate),
    )
    yield "Adam's K falls with b, and is convex", of("adam", evidence.falls_convexly)
    if workload is CIFAR:
        for name, best, too_large in ("sgd", 4, 64), ("momentum", 8, 1024), ("heavy-ball", 8, 1024):
            title = OPTIMIZERS[name]
            yield f"{title}'s N is least at {best}", of(name, evidence.least_at, best)
            yield (
                f"{title} misses the target from {too_large}",
                of(name, evidence.misses_from, too_large),
            )
    for column, unit in ("steps", "steps"), ("sfo", "examples"):
        test = partial(evidence.adam_wins, size=b_star, column=column)
        yield f"Adam at {b_star} beats the others in {unit}", test


def theory_claims(results: Results) -> Iterator[tuple[str, Finding]]:
    # The runs of `schedules` are repeated, or continued, at equal steps.
    assessed = [each for name, x in results.items() if name != "schedules" for each in x.theory()]
    yield "Theorem 3.1 and A.4: VI is at most the bound", _bounded(assessed)
    yield "Theorem 3.1 gives a b⋆, at ε = the measured VI", _has_b_star(assessed)

    betas = cells_of(results["betas"])

    def of(*optimizers: str) -> list[Cell]:
        return [cell for cell in betas if cell.settings["optimizer"] in optimizers]

    rates = sorted({cell.settings["rate"] for cell in betas})
    smaller = [
        pair
        for index, large in enumerate(rates)
        for small in rates[:index]
        for pair in pairs(of("momentum", "adam-monotone"), {"rate": large}, {"rate": small})
    ]
    yield "3.1: a small α lowers the bound", _lower(smaller, "bound")
    for name, title in ("momentum", "Momentum"), ("adam-monotone", "Adam"):
        changed = pairs(of(name), {"b1": 0.1}, {"b1": 0.9})
        yield f"3.1: β1 near 1 lowers {title}'s bound", _lower(changed, "bound")
    # The argument rests on a factor beside √v* in (7), and eps hides that while v* is about 0.
    changed = pairs(of("adam-monotone"), {"b2": 0.1}, {"b2": 0.999})
    found = _lower(changed, "bound")._replace(verdict=f"{UNDECIDED}: v* = 0")
    yield "3.1: β2 near 1 lowers Adam's bound", found
    for name, title in (
        ("adam", "Adam"),
        ("adam-monotone", "Adam with (2)"),
        ("momentum", "Momentum"),
    ):
        changed = pairs(of(name), {"b1": 0.1, "b2": 0.1}, {"b1": 0.9, "b2": 0.999})
        yield (
            f"1.3.1: {title} does well with β near 1, read as fewer steps",
            _lower(changed, "steps"),
        )

    schedules = cells_of(results["schedules_at_equal_steps"])
    decay = {"schedule": "step-decay", "stages": 10, "gamma": 0.7}
    for name, title in ("constant", "a constant rate"), ("inverse-sqrt", "α/√k"):
        changed = pairs(schedules, {"schedule": name}, decay)
        yield f"A.4: step decay has a lower bound than {title}", _lower(changed, "bound")


def _lower(changes: Iterable[tuple[Cell, Cell]], column: str) -> Finding:
    """It holds if every change lowers that column."""
    ratios = [getattr(new, column) / getattr(old, column) for old, new in changes]
    if not ratios:
        return NOTHING
    lower = sum(ratio < 1 for ratio in ratios)
    return Finding(
        f"in {lower} of {len(ratios)} pairs; ratios {min(ratios):.3g} to {max(ratios):.3g}",
        HOLDS if lower == len(ratios) else FAILS,
    )


def _bounded(assessed: Sequence[Assessment]) -> Finding:
    known = [(each.vi, each.bound) for each in assessed if each.vi is not None and each.bound]
    inside = sum(vi <= bound for vi, bound in known)
    slack = min(bound / vi for vi, bound in known if vi > 0)
    return Finding(
        f"in {inside} of {len(known)} runs, the closest by a factor of {slack:.3g}",
        HOLDS if inside == len(known) else FAILS,
    )


def _has_b_star(assessed: Sequence[Assessment]) -> Finding:
    known = [each for each in assessed if each.C3]
    found = sum(each.b_star is not None for each in known)
    measured = f"ε > C3, as it assumes, in {found} of {len(known)} runs"
    return Finding(measured, HOLDS if found == len(known) else "does not apply")
