"""What ramps were measured to give, in words and as the rows of a table."""

from collections.abc import Iterator, Sequence

from cbs_jax.analysis.ramps.comparing import RampComparison
from cbs_jax.analysis.results import CONFIDENCE
from cbs_jax.analysis.text import paragraph
from cbs_jax.core.ramp import Ramp, as_text
from cbs_jax.text import counted, printable


def measurement(found: RampComparison, *, fresh: bool = False) -> str:
    """What the ramp gave, and what the constant size that does as well takes."""
    seeds = counted(found.seeds, "fresh seed" if fresh else "seed")
    equal, saved = found.constant, found.steps_saved
    if found.steps is None:
        return f"Of {seeds}, not all got to the end: a run diverged, or fell short."
    if found.learning_rate and not fresh:
        seeds += f" at learning rate {found.learning_rate:.10g}"
    gave = (
        f"Over {seeds} it takes {found.steps:,.0f} steps on {found.examples:,.0f} examples, "
        f"to {found.loss:.5g}."
    )
    if late := [x for step, x in found.ramp.by_step.items() if step >= found.steps]:
        gave += f" That is before its stage at {late[0].examples:,} examples begins."
    if equal is None:
        return f"{gave} A comparison needs two constant sizes that ended well."
    size = f"{equal.batch_size:.3g}" if equal.batch_size < 100 else f"{equal.batch_size:.0f}"
    which = {
        None: f"The constant size that gives the same loss on the same data, about {size},",
        "lower": f"No constant size does as well on that data. The best, {size},",
        "upper": f"The nearest to it on that data is the largest constant size. That, {size},",
    }[saved.edge]
    bound = "at most " * (saved.edge == "upper")
    # Those who ask for a ramp are told this first.
    doubt = " It is not shown to win." * bool(
        not fresh and saved.interval and saved.interval[0] <= 0
    )
    saves = f"so the ramp saves {bound}{_share(found)}"
    return f"{gave} {which} takes {equal.steps:,.0f} steps, {saves}.{doubt}"


def _share(found: RampComparison) -> str:
    """The share of the steps saved, with its interval."""
    saved = found.steps_saved
    if found.needs_larger:
        return f"{saved.value:z.0%} (an interval needs larger constant sizes)"
    if not saved.interval:
        return f"{saved.value:z.0%} (one seed gives no interval)"
    low, high = saved.interval
    return f"{saved.value:z.0%} ({CONFIDENCE:.0%} interval {low:z.0%} to {high:z.0%})"


def advice_lines(label: str, recommendation: str, ramp: Ramp) -> Iterator[str]:
    """What to do with a ramp, and its stages."""
    yield from (printable(label), paragraph(recommendation), "")
    yield from (*(f"  {row}" for row in str(ramp).splitlines()), "")


def lines(comparisons: Sequence[RampComparison]) -> Iterator[str]:
    """A heading and a paragraph for each ramp."""
    for found in comparisons:
        yield printable(f"{found.label}, with the ramp {as_text(found.ramp)}")
        yield from (paragraph(measurement(found)), "")
