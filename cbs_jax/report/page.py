"""The HTML page. It needs no other file, no network and no script."""

import base64
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jinja2
from PIL import Image

from cbs_jax.analysis import budget_text
from cbs_jax.analysis.fit import BudgetFit, Fit
from cbs_jax.analysis.headline import doubling_rows
from cbs_jax.analysis.ramps.text import measurement
from cbs_jax.analysis.text import definitions
from cbs_jax.core.options import MAX_STEPS, OWN_TRAINER_OPTIONS
from cbs_jax.core.ramp import as_rows
from cbs_jax.core.run import Status
from cbs_jax.report.figures import Section, Sheet
from cbs_jax.report.sheet import DPI, Drawing, png
from cbs_jax.report.table import Table
from cbs_jax.results.readings import assess_runs, goal_of, watched
from cbs_jax.results.scan import ScanResult
from cbs_jax.results.summary import Series, series_of
from cbs_jax.text import counted, printable

PAGE = "report.html"
_PIXELS_AN_INCH = 108


class PageImage(NamedTuple):
    data: str  # A PNG in base 64.
    width: int
    height: int
    description: str


class PageFigure(NamedTuple):
    name: str
    caption: str
    panels: list[PageImage]
    key: PageImage | None


def page_figure(sheet: Sheet, drawing: Drawing) -> PageFigure:
    """A drawing, encoded for the page."""
    panels = [_image(*panel) for panel in drawing.panels]
    return PageFigure(
        sheet.name, sheet.caption, panels, _image(*drawing.key) if drawing.key else None
    )


def render_page(
    result: ScanResult,
    fit: Fit,
    figures: Mapping[Section, Sequence[PageFigure]],
    tables: Mapping[str, Table],
    *,
    complete: bool,
) -> str:
    """The page of a scan."""
    meanings = definitions(fit.overhead, fit.reference_batch)
    if isinstance(fit, BudgetFit):
        meanings = budget_text.definitions(fit.overhead)
    # A user's own trainer shows no gradients.
    assessed = [] if "trainer" in result.settings.get("problem", {}) else series_of(result.runs)
    return render(
        "page.html.jinja",
        subject=_subject(result, fit),
        fit=fit,
        figures=figures,
        tables=tables,
        complete=complete,
        definitions=meanings,
        theory_notes={x.label: list(_theory_notes(x)) for x in assessed},
        settings=dict(_settings(result.settings)),
    )


def render(template: str, **values: Any) -> str:
    """A page in which everyone's text is escaped, and has its control characters spelt out."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("cbs_jax.report", "."),
        autoescape=True,
        finalize=lambda x: printable(x) if isinstance(x, str) and not hasattr(x, "__html__") else x,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.globals |= {"doubling_rows": doubling_rows, "stage_rows": as_rows}
    environment.globals["measurement"] = measurement
    return environment.get_template(template).render(values).lstrip()


def _subject(result: ScanResult, fit: Fit) -> str:
    options, runs = result.settings["options"], result.runs
    done = sum(run.status in (Status.REACHED, Status.COMPLETED) for run in runs)
    what = f"trained to the end of a fixed budget, and are judged by their {watched(options)}"
    if options["target"] is not None:
        what = f"reached {goal_of(options, options['target'])}"
    if fit.target not in (None, options["target"]):
        what += f". The answers and costs are for {fit.target:g}, read from the runs' curves"
    model = result.settings.get("problem", {}).get("model")
    return f"{f'{model}: ' if model else ''}{done} of {counted(len(runs), 'run')} {what}."


def _theory_notes(series: Series) -> Iterator[str]:
    """Each note once, with the batch sizes that it is about."""
    places: dict[str, list[str]] = {}
    for cell in series.cells:
        notes = Counter(note for each in assess_runs(cell.runs, None) for note in each.notes)
        for note, count in notes.items():
            share = f" ({count} of {len(cell.runs)} seeds)" if count < len(cell.runs) else ""
            places.setdefault(note, []).append(f"{cell.batch_size}{share}")
    everywhere = [str(cell.batch_size) for cell in series.cells]
    for note, where in places.items():
        yield note if where == everywhere else f"b = {_joined(where)}: {note}"


def _settings(settings: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    problem = settings.get("problem", {})
    named = {name: problem.get(name) for name in ("model", "parameters", "examples")}
    named |= _applied(settings["options"]) if "trainer" in problem else settings["options"]
    named |= {"plan": settings.get("plan", {}).get("summary")}
    named["versions"] = [f"{name} {x}" for name, x in settings.get("versions", {}).items() if x]
    for name, value in named.items():
        if value is not None and value != []:
            yield name, _joined(value) if isinstance(value, list | tuple) else str(value)


def _applied(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that bear on a user's own trainer."""
    return {
        name: x for name, x in options.items() if name in OWN_TRAINER_OPTIONS and x != MAX_STEPS
    }


def _joined(values: Iterable[object]) -> str:
    return ", ".join(map(str, values))


def _image(image: Image.Image, description: str) -> PageImage:
    # A palette makes the page a third of the size, and a plot has few colours to lose.
    data = base64.b64encode(png(image.quantize(method=Image.Quantize.MAXCOVERAGE))).decode()
    width, height = (round(side * _PIXELS_AN_INCH / DPI) for side in image.size)
    words = description.replace(r"\$", "$").replace("\u200b", "").split()
    return PageImage(data, width, height, " ".join(words))
