"""The benchmark's tables in Markdown, from what `race` measured."""

import statistics
from collections.abc import Sequence
from typing import Any

from experiments.benchmark.ours import probe_share
from experiments.markdown import table

NAMES = {"cbs_jax": "cbs_jax", "eager": "(a) eager", "tuned": "(b) tuned", "flax": "(c) Flax"}


def tables(results: dict[str, Any]) -> str:
    """`results` holds, by model: "contenders", "flops" an example and the "matrix_rate"."""
    present = {name for found in results.values() for name in found["contenders"]}
    peers = [name for name in NAMES if name in present and name != "cbs_jax"]
    against = [f"Against {NAMES[peer]}" for peer in peers]
    scans, sizes, costs = [], [], []
    for model, found in results.items():
        everyone = _charged(found["contenders"])
        ours = everyone["cbs_jax"]
        scans.append([f"`{model}`", *(_ratio(everyone[p]["scan"], ours["scan"]) for p in peers)])
        for size, times in ours["sizes"].items():
            ratios = (_ratio(everyone[peer]["sizes"][size], times) for peer in peers)
            sizes.append([f"`{model}`", size, f"{1 / statistics.median(times):,.0f}", *ratios])
        for name, own in everyone.items():
            rate = len(own["sizes"]) * found["optimizers"] / statistics.median(own["scan"])
            share = rate * found["flops"] / found["matrix_rate"]
            gap = max(abs(a / b - 1) for a, b in zip(own["losses"], ours["losses"], strict=True))
            memory = f"{own['peak'] / 2**30:.1f}" if own["peak"] else "–"
            figures = f"{rate:,.0f}", f"{share:.1%}", f"{own['compile']:.0f}", memory
            costs.append([f"`{model}`", NAMES[name], *figures, f"{gap:.0e}" if gap else "–"])
    cost_columns = "Examples/s", "Of the product rate", "Compiling, s", "Peak, GiB", "Loss gap"
    return "\n\n".join(
        [
            table(["Whole scan", *against], scans),
            table(["Whole scan", "Contender", *cost_columns], costs),
            table(["One size", "b", "Examples/s", *against], sizes),
        ]
    )


def _charged(contenders: dict[str, Any]) -> dict[str, Any]:
    """With our probes added. A whole scan pays the largest share of any of its sizes."""
    ours = contenders["cbs_jax"]
    factors = {size: 1 + probe_share(int(size)) for size in ours["sizes"]}
    sizes = {size: [factors[size] * t for t in times] for size, times in ours["sizes"].items()}
    scan = [max(factors.values()) * seconds for seconds in ours["scan"]]
    return contenders | {"cbs_jax": ours | {"sizes": sizes, "scan": scan}}


def _ratio(theirs: Sequence[float], ours: Sequence[float]) -> str:
    ratios = [a / b for a, b in zip(theirs, ours, strict=True)]
    return f"{statistics.median(ratios):.2f}× ({min(ratios):.2f}–{max(ratios):.2f})"
