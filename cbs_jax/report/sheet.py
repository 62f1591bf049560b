"""A figure as equal panels above one key, so that a page can cut it up and reflow the parts."""

import contextlib
import dataclasses
import io
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.legend import Legend
from PIL import Image

from cbs_jax.report.labels import font_families
from cbs_jax.report.style import axes_or_new

DPI = 220
# In inches. A fixed layout takes one drawing pass, where an automatic one takes three.
_AXES_WIDTH, _AXES_HEIGHT = 3.05, 2.3
_LEFT, _RIGHT, _BELOW, _ABOVE, _LINE = 0.7, 0.15, 0.5, 0.1, 0.16
_WIDTH = _LEFT + _AXES_WIDTH + _RIGHT
_MOST_COLUMNS, _KEY_LINES = 3, 5

Panel = Callable[[Axes], object]


@dataclasses.dataclass(frozen=True)
class Drawing:
    """A sheet's pixels, whole and in parts."""

    figure: Figure
    fonts: Sequence[str]
    whole: Image.Image
    panels: list[tuple[Image.Image, str]]  # Each with a description.
    key: tuple[Image.Image, str] | None

    def pdf(self) -> bytes:
        stream = io.BytesIO()
        with _house_style(self.fonts):
            # With no date, the same runs give the same file.
            self.figure.savefig(stream, format="pdf", metadata={"CreationDate": None})
        return stream.getvalue()


def png(image: Image.Image) -> bytes:
    stream = io.BytesIO()
    image.save(stream, "png", dpi=(DPI, DPI), compress_level=3)
    return stream.getvalue()


def draw(panels: Sequence[Panel], labels: str = "") -> Drawing:
    """`labels` has the characters of the users' text, which decide the fonts."""
    fonts = font_families(labels)
    columns = 2 if len(panels) == 4 else min(len(panels), _MOST_COLUMNS)
    rows = math.ceil(len(panels) / columns)
    with _house_style(fonts):
        figure = Figure(figsize=(columns * _WIDTH, 1), dpi=DPI)
        canvas = FigureCanvasAgg(figure)
        axes = [figure.add_axes((0, 0, 1, 1)) for _ in panels]
        for panel, ax in zip(panels, axes, strict=True):
            panel(axes_or_new(ax))
        key = _shared_key(figure, axes)
        key_height = key.get_window_extent().height / DPI + 0.1 if key else 0
        title_lines = max(len(ax.get_title().splitlines()) for ax in axes)
        height = _BELOW + _AXES_HEIGHT + _ABOVE + _LINE * title_lines
        total = np.array([columns * _WIDTH, rows * height + key_height])
        figure.set_size_inches(*total)
        boxes = []
        for index, ax in enumerate(axes):
            left, top = index % columns * _WIDTH, index // columns * height
            corner = left + _LEFT, total[1] - top - height + _BELOW
            ax.set_position((*(corner / total), *((_AXES_WIDTH, _AXES_HEIGHT) / total)))
            boxes.append((left, top, left + _WIDTH, top + height))
        canvas.draw()  # type: ignore[no-untyped-call]
        whole = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")  # type: ignore[no-untyped-call]

        def cut(*inches: float) -> Image.Image:
            left, top, right, bottom = (round(DPI * x) for x in inches)
            return whole.crop((left, top, min(right, whole.width), min(bottom, whole.height)))

        parts = [(cut(*box), _describe(ax)) for box, ax in zip(boxes, axes, strict=True)]
        if key is None:
            return Drawing(figure, fonts, whole, parts, None)
        left, right = key.get_window_extent().intervalx / DPI
        names = "; ".join(text.get_text() for text in key.get_texts())
        strip = cut(max(left, 0), rows * height, right, total[1])
        return Drawing(figure, fonts, whole, parts, (strip, f"Key: {names}"))


@contextlib.contextmanager
def _house_style(fonts: Sequence[str]) -> Iterator[None]:
    """Sets the user's own style aside for a while; it may ask for TeX, or white on black."""
    # Publishers refuse Type 3 fonts, which are matplotlib's default.
    settings = {"font.family": list(fonts), "font.size": 9, "pdf.fonttype": 42}
    settings |= {"axes.spines.top": False, "axes.spines.right": False, "lines.linewidth": 1.4}
    settings |= {"xtick.labelsize": 8, "ytick.labelsize": 8, "axes.titlepad": 4}
    with matplotlib.style.context(["default", settings]):
        yield


def _shared_key(figure: Figure, axes: Sequence[Axes]) -> Legend | None:
    """One legend for all the panels: as narrow as one of them, unless that makes it tall."""
    entries: dict[tuple[str, int], Any] = {}
    for ax in axes:
        handles, labels = ax.get_legend_handles_labels()
        for index, (handle, label) in enumerate(zip(handles, labels, strict=True)):
            # Two long labels in one panel may be alike once shortened, and both must stay.
            entries.setdefault((label, labels[:index].count(label)), handle)
        if own := ax.get_legend():
            own.remove()
    if not entries:
        return None
    labels = [label for label, _ in entries]

    def place(columns: int) -> Legend:
        look: dict[str, Any] = {"frameon": False, "fontsize": 8, "columnspacing": 1.2}
        return figure.legend(entries.values(), labels, loc="lower center", ncols=columns, **look)

    trial = place(1)
    width = trial.get_window_extent().width / DPI + 0.05
    trial.remove()
    wanted = math.ceil(sum(label.count("\n") + 1 for label in labels) / _KEY_LINES)
    return place(max(int(_WIDTH / width), min(wanted, int(figure.get_figwidth() / width)), 1))


def _describe(ax: Axes) -> str:
    return f"{ax.get_ylabel()} against {ax.get_xlabel()}. {ax.get_title()}".strip()
