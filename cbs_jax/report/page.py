"""Writes a report: its figures, its tables and a page that needs no other file or script."""

import base64
import contextlib
import os
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from PIL import Image

from cbs_jax.core.objective import Target, watched
from cbs_jax.core.options import MAX_STEPS, OWN_TRAINER_OPTIONS
from cbs_jax.core.ramp import as_rows
from cbs_jax.core.run import Status
from cbs_jax.core.sweep import Sweep
from cbs_jax.errors import InputError, check_local
from cbs_jax.planning.exports import TRAINERS
from cbs_jax.report import decisions, tables, wording
from cbs_jax.report.assessments import assess
from cbs_jax.report.figures import Section, Sheet, further_sheets, main_sheets
from cbs_jax.report.labels import missing_fonts
from cbs_jax.report.result import Result, checked_result
from cbs_jax.report.sheet import DPI, Drawing, draw, png
from cbs_jax.store import ladders
from cbs_jax.store.folder import Folder, write_atomically
from cbs_jax.text import counted, printable

PAGE, PREDICTION, PLAN = "report.html", "extrapolation.json", "plan.json"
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


def write_report(
    result: Result,
    folder: str | os.PathLike[str],
    *,
    complete: bool = True,
    target: float | None = None,
    overhead: float | None = None,
    multiple_of: int | None = None,
) -> Path:
    """Writes `report.html` and the answer's figure into `folder`.

    Args:
      result: of any study or logs, finished or not.
      folder: made if need be. The report's own files in it are replaced.
      complete: also write every figure as PNG and PDF under `figures/`, and every table as CSV
        and LaTeX under `tables/`. Without it the page has all the answers but only one figure.
      target: a looser target than the runs' own, to answer for.
      overhead: the share of extra examples to accept; by default the study's own, or 0.2.
      multiple_of: what the size to use must be a multiple of.

    Returns:
      The page's path.

    Examples:
      >>> cbs.report.write_report(cbs.load("results"), "out", complete=False).name
      'report.html'
    """
    if (target, overhead, multiple_of) != (None, None, None):
        result = checked_result(result).fit(
            target=target, overhead=overhead, multiple_of=multiple_of
        )
    return write_files(checked_result(result), Path(folder), complete)[-1]


def write_files(result: Result, folder: Path, complete: bool) -> list[Path]:
    """Returns what it wrote, the page last."""
    folder, written = check_local(folder), []
    check_free(folder, result)
    for name, content in _contents(result, complete):
        written.append(folder / name)
        write_atomically(written[-1], content)
    return written


def check_free(folder: Path, result: Result) -> None:
    """Raises if the result's page would take the place of one about other work."""
    is_law, has_law = result.question.names_a_run, (folder / PREDICTION).exists()
    is_own = result.folder is not None and result.folder.resolve() == folder.resolve()
    has_study, has_ladder = Folder(folder).holds_a_scan(), (folder / ladders.RECORD).exists()
    if result.is_plan:
        has_other_page = (folder / PAGE).exists() and not (folder / PLAN).exists()
        is_taken = not is_own and (has_study or has_other_page)
    elif is_law:
        is_taken = has_study or ((folder / PAGE).exists() and not (has_law or has_ladder))
    else:
        is_taken = not is_own and (has_study or has_law)
    if is_taken or (has_ladder and not is_own):
        raise InputError(
            f"{folder} holds other work, whose page would be lost; name another folder"
        )


def notes_with_fonts(result: Result) -> list[str]:
    """Its notes, and one for any label that no installed font can draw."""
    return [*result.notes, *missing_fonts(_labels(result))]


def _labels(result: Result) -> str:
    return "".join({*(x.label for x in result.groups), *(run.label for run in result.runs)})


def _contents(result: Result, complete: bool) -> Iterator[tuple[str, str | bytes]]:
    figures: dict[Section, list[PageFigure]] = {}
    labels = _labels(result)
    for sheet in [*main_sheets(result), *(further_sheets(result) if complete else ())]:
        drawing = draw(sheet.panels, labels)
        image = png(drawing.whole)
        if sheet.section in ("plan", "answer", "law"):
            yield f"{sheet.name}.png", image
        if sheet.section == "law":  # It has no other figures, for which to ask for a whole report.
            yield f"{sheet.name}.pdf", drawing.pdf()
        if complete:
            yield f"figures/{sheet.name}.png", image
            yield f"figures/{sheet.name}.pdf", drawing.pdf()
        if sheet.section:
            figures.setdefault(sheet.section, []).append(_page_figure(sheet, drawing))
    shown = result.tables()
    for name, table in shown.items() if complete else ():
        yield f"tables/{name}.csv", table.csv()
        yield f"tables/{name}.tex", table.latex()

    is_study = bool(result.evidence.options)
    # A user's own trainer shows no gradients.
    has_theory = is_study and "trainer" not in result.settings["problem"]
    assessed = result.evidence.series().values() if has_theory else ()
    page = _render(
        result=result,
        notes=notes_with_fonts(result),
        subject=_subject(result) if is_study else "",
        figures=figures,
        unit=decisions.time_unit(result.decisions if result.is_plan else ()),
        exports=dict(_exports(result)),
        tables=shown,
        is_partial=is_study and not complete,
        theory_notes={sweep.label: list(_theory_notes(sweep)) for sweep in assessed},
        settings=dict(_settings(result.settings)) if is_study else {},
    )
    yield PAGE, page


def _exports(result: Result) -> Iterator[tuple[str, list[str]]]:
    """For each trainer that can take the plan's set-up, the lines of its settings."""
    has_setups = result.is_plan and any(decision.setup for decision in result.decisions)
    for trainer in TRAINERS if has_setups else ():
        with contextlib.suppress(InputError):
            yield trainer, result.export(trainer).split("\n")


def _page_figure(sheet: Sheet, drawing: Drawing) -> PageFigure:
    """A drawing, encoded for the page."""
    panels = [_image(*panel) for panel in drawing.panels]
    return PageFigure(
        sheet.name, sheet.caption, panels, _image(*drawing.key) if drawing.key else None
    )


def _render(**values: Any) -> str:
    """A page in which everyone's text is escaped, and has its control characters spelt out."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("cbs_jax.report", "."),
        autoescape=True,
        finalize=lambda x: printable(x) if isinstance(x, str) and not hasattr(x, "__html__") else x,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.globals |= {"wording": wording, "doublings": tables.doublings, "stages": as_rows}
    environment.globals |= {"decisions": decisions, "shell": shlex.join}
    return environment.get_template("page.html.jinja").render(values).lstrip()


def _subject(result: Result) -> str:
    options, runs = result.evidence.options, result.runs
    done = sum(run.status in (Status.REACHED, Status.COMPLETED) for run in runs)
    what = f"trained to the end of a fixed budget, and are judged by their {watched(options)}"
    if options["target"] is not None:
        what = f"reached {Target(options['target'], watched(options)).description}"
    if result.target != options["target"]:
        what += f". The answers and costs are for {result.target:g}, read from the runs' curves"
    model = result.settings["problem"]["model"]
    return f"{f'{model}: ' if model else ''}{done} of {counted(len(runs), 'run')} {what}."


def _theory_notes(sweep: Sweep) -> Iterator[str]:
    """Each note once, with the batch sizes that it is about."""
    places: dict[str, list[str]] = {}
    for size, runs in sweep.best_runs.items():
        notes = Counter(note for run in runs for note in assess(run).notes)
        for note, count in notes.items():
            share = f" ({count} of {len(runs)} seeds)" if count < len(runs) else ""
            places.setdefault(note, []).append(f"{size}{share}")
    everywhere = list(map(str, sweep.best_runs))
    for note, where in places.items():
        yield note if where == everywhere else f"b = {_joined(where)}: {note}"


def _settings(settings: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    problem = settings.get("problem", {})
    named = {name: problem.get(name) for name in ("model", "parameters", "examples")}
    options = _applied(settings["options"]) if "trainer" in problem else settings["options"]
    named |= dict(sorted(options.items()))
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
