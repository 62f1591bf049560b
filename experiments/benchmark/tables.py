"""The benchmark's tables in Markdown, from what `rounds.py` measured."""

import statistics
from typing import Any

from experiments.benchmark.ours import EVALUATION_PASSES, RUN_EXAMPLES, noise_sample_share
from experiments.markdown import ratios, table

NAMES = {"cbs_jax": "cbs_jax", "eager": "(a) eager", "tuned": "(b) tuned", "flax": "(c) Flax"}


def tables(results: dict[str, Any]) -> str:
    """`results` holds, by model: "contenders", "flops" an example and the "matrix_rate"."""
    present = {name for found in results.values() for name in found["contenders"]}
    peers = [name for name in NAMES if name in present and name != "cbs_jax"]
    against = [f"Against {NAMES[peer]}" for peer in peers]
    scans, sizes, costs = [], [], []
    for model, found in results.items():
        everyone = found["contenders"] | {"cbs_jax": _charged(found)}
        ours = everyone["cbs_jax"]
        scans.append([f"`{model}`", *(ratios(everyone[p]["scan"], ours["scan"]) for p in peers)])
        for size, times in ours["sizes"].items():
            against_each = (ratios(everyone[peer]["sizes"][size], times) for peer in peers)
            sizes.append(
                [f"`{model}`", size, f"{1 / statistics.median(times):,.0f}", *against_each]
            )
        for name, own in everyone.items():
            rate = len(own["sizes"]) * found["optimizers"] / statistics.median(own["scan"])
            share = rate * found["flops"]["gradient"] / found["matrix_rate"]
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


def _charged(found: dict[str, Any]) -> dict[str, Any]:
    """Our times, with what comes in lumps added: gradient-noise samples and evaluations."""
    ours, flops = found["contenders"]["cbs_jax"], found["flops"]
    # An evaluation batch has about 128 examples.
    eval_batch = min(ours["sizes"], key=lambda size: abs(int(size) - 128))
    evaluated = EVALUATION_PASSES * found["examples"] / RUN_EXAMPLES
    in_gradients = evaluated * flops["loss"] / flops["gradient"]
    evaluating = in_gradients * statistics.median(ours["sizes"][eval_batch])
    factors = {size: 1 + noise_sample_share(int(size)) for size in ours["sizes"]}
    sizes = {b: [factors[b] * t + evaluating for t in times] for b, times in ours["sizes"].items()}
    scan = [max(factors.values()) * t + evaluating * len(sizes) for t in ours["scan"]]
    return dict(ours, sizes=sizes, scan=scan)
