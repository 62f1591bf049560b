"""What every figure shares: colours, axes and the marks for failed runs."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis

from cbs_jax.core.run import Floats

INK = "#444444"
# They stay apart under the common kinds of colour blindness. There are fewer markers than colours,
# so a pair repeats only after 56 curves.
COLOURS = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#882255", "#777777"
_MARKERS = "o", "s", "v", "p", "<", "h", ">"
_SUPERSCRIPT = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")

SHORT: dict[str, Any] = {"marker": "^", "markersize": 7, "markerfacecolor": "none", "ls": ""}
DIVERGED: dict[str, Any] = {"marker": "x", "markersize": 6, "markeredgewidth": 1.6, "ls": ""}
STAR: dict[str, Any] = {"marker": "*", "markersize": 13, "markeredgewidth": 0.7, "ls": ""}
DIAMOND: dict[str, Any] = {"marker": "D", "markersize": 6, "markeredgewidth": 0.7, "ls": ""}


class Pen(NamedTuple):
    color: str
    marker: str

    @classmethod
    def number(cls, index: int) -> "Pen":
        return cls(COLOURS[index % len(COLOURS)], _MARKERS[index % len(_MARKERS)])


def axes_or_new(ax: Axes | None) -> Axes:
    if ax is None:
        # Only pyplot's figures show by themselves in a notebook, or with `plt.show()`.
        from matplotlib import pyplot

        ax = pyplot.figure(layout="constrained").add_subplot()
    ax.grid(color="#888888", alpha=0.2, linewidth=0.6)
    ax.set_axisbelow(True)
    return ax


def floats(values: Iterable[float | None]) -> Floats:
    """With NaN for what is unknown, which matplotlib leaves as a gap."""
    return np.array(list(values), dtype=np.float64)


def positive(values: Floats) -> Floats:
    """What a log axis can show."""
    return np.where(np.isfinite(values) & (values > 0), values, np.nan)


def explain(ax: Axes, label: str, **look: Any) -> None:
    """Adds a mark to the legend once, in no curve's colour."""
    if label not in ax.get_legend_handles_labels()[1]:
        ax.plot([], [], color=INK, label=label, **look)


def finish(ax: Axes, xlabel: str, ylabel: str, *, if_empty: str) -> Axes:
    ax.set(xlabel=xlabel, ylabel=ylabel)
    if not np.isfinite(ax.dataLim.intervaly).all():
        ax.text(0.5, 0.45, if_empty, ha="center", va="center", color=INK, transform=ax.transAxes)
        ax.set_yticks([])
    if not np.isfinite(ax.dataLim.intervalx).all():
        ax.set_xticks([])
    if ax.get_legend_handles_labels()[0]:
        ax.legend(fontsize="small")
    return ax


def use_log(ax: Axes, *, x: int | None = None, y: int | None = None) -> None:
    """Gives the axes these bases, 2 or 10. Call it once the data is drawn."""
    for name, axis, base in ("x", ax.xaxis, x), ("y", ax.yaxis, y):
        if base is not None:
            _widen(ax, axis, base)
            (ax.set_xscale if name == "x" else ax.set_yscale)("log", base=base)
            axis.set_major_locator(_Powers(base))
            axis.set_major_formatter(_Numerals(base))
            axis.set_minor_locator(ticker.NullLocator())
    ax.autoscale_view()


def _widen(ax: Axes, axis: Axis, base: int) -> None:
    """Makes room for two ticks, so that one batch size or a flat curve can still be read."""
    low, high = axis.get_data_interval()
    if 0 < low <= high < (span := 4 if base == 2 else 3) * low:
        ends = math.sqrt(low * high) * np.array([span**-0.5, span**0.5])
        ax.update_datalim(np.c_[ends, ends], updatex=axis is ax.xaxis, updatey=axis is ax.yaxis)


class _Powers(ticker.Locator):
    """At most nine powers of the base, and in base 10 their doubles and fives if there is room."""

    def __init__(self, base: int) -> None:
        self.base = base

    def __call__(self) -> Sequence[float]:
        assert self.axis is not None
        return self.tick_values(*self.axis.get_view_interval())

    def tick_values(self, vmin: float, vmax: float) -> Sequence[float]:
        low, high = sorted(math.log(end, self.base) for end in (vmin, vmax))
        stride = max(math.ceil((high - low) / 9), 1)
        exponents = range(math.floor(low / stride) * stride, math.floor(high) + 1, stride)
        multiples = (1, 2, 5) if self.base == 10 and high - low < 2.5 else (1,)
        return [multiple * float(self.base) ** n for n in exponents for multiple in multiples]

    def nonsingular(self, v0: float, v1: float) -> tuple[float, float]:
        return (v0, v1) if 0 < v0 < v1 < math.inf else (1, self.base)


class _Numerals(ticker.Formatter):
    """Plain numbers while they are short, else powers. Mathtext would double the drawing time."""

    def __init__(self, base: int) -> None:
        self.base = base

    def __call__(self, x: float, pos: int | None = None) -> str:
        assert self.axis is not None
        low, high = sorted(self.axis.get_view_interval())
        if x <= 0 or (low > 2e-4 and high < 1e5):
            return f"{x:g}"
        exponent = math.floor(math.log(x, self.base) + 1e-9)
        multiple = f"{x / float(self.base) ** exponent:.3g}×".removeprefix("1×")
        return f"{multiple}{self.base}{str(exponent).translate(_SUPERSCRIPT)}"
