"""The figure of a plan: time against cost, over the numbers of devices."""

from matplotlib.axes import Axes

from cbs_jax.core.curves import CONFIDENCE
from cbs_jax.core.hardware import Setup
from cbs_jax.planning.decision import Decision
from cbs_jax.report import style
from cbs_jax.report.decisions import TimeUnit
from cbs_jax.report.labels import literal
from cbs_jax.report.style import Pen, explain, finish, use_log


def draw_frontier(decision: Decision, unit: TimeUnit, ax: Axes) -> Axes:
    hardware = decision.answers[0].question.hardware
    assert hardware

    def place(setup: Setup) -> tuple[float, float]:
        cost = setup.cost or (setup.device_hours or 0) * unit.per_hour
        return cost, (setup.hours or 0) * unit.per_hour

    for index, answer in enumerate(decision.answers):
        pen, timed = Pen.number(index), [setup for setup in answer.setups if setup.hours]
        if timed:
            costs, times = zip(*map(place, timed), strict=True)
            ax.plot(costs, times, lw=0.9, ms=4, label=literal(answer.label), **pen._asdict())
        for setup in timed:
            ends = [end * unit.per_hour for end in setup.hours_interval or ()]
            ax.plot([place(setup)[0]] * 2, ends, color=pen.color, lw=3, alpha=0.25, gid="interval")
    explain(ax, f"{CONFIDENCE:.0%} interval of the time", lw=3, alpha=0.25)
    for setup in decision.frontier:
        text = f"{setup.devices}"
        ax.annotate(text, place(setup), (7, 3), textcoords="offset points", fontsize=8)
    if decision.setup:
        ax.plot(*place(decision.setup), color="white", mec="black", gid="chosen", **style.STAR)
        explain(ax, "the set-up to run", mfc="white", **style.STAR)
    if hardware.deadline:
        deadline = hardware.deadline / 3600 * unit.per_hour
        ax.plot(ax.dataLim.intervalx, [deadline] * 2, alpha=0)  # Keeps the line within the axes.
        ax.axhline(deadline, color=style.INK, ls="--", lw=0.8, label="deadline")
    ax.margins(0.12)
    use_log(ax, x=10, y=10)
    return finish(ax, "cost" if hardware.price else f"device-{unit.name}", unit.name, if_empty="")
