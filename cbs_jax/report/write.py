"""Writes a report's files."""

import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path

from cbs_jax.analysis.fit import Fit
from cbs_jax.errors import InputError, check_local
from cbs_jax.report.figures import Section, further_sheets, ramp_sheets, scaling_sheet
from cbs_jax.report.labels import missing_fonts
from cbs_jax.report.page import PAGE, PageFigure, page_figure, render_page
from cbs_jax.report.sheet import draw, png
from cbs_jax.report.tables import make_tables
from cbs_jax.results.scan import ScanResult, fit_if_possible, fit_of
from cbs_jax.store.folder import write_atomically


def write_report(
    result: ScanResult,
    folder: str | os.PathLike[str],
    *,
    complete: bool = True,
    target: float | None = None,
    overhead: float | None = None,
    multiple_of: int | None = None,
) -> Path:
    """Writes `report.html` and `scaling.png` into `folder`.

    Args:
      result: a scan, finished or not.
      folder: made if need be. The report's own files in it are replaced.
      complete: also write every figure as PNG and PDF under `figures/`, and every table as CSV
        and LaTeX under `tables/`. Without it the page has all the answers but only one figure.
      target: a looser target than the scan's, to answer for.
      overhead: the share of extra examples to accept; by default a search's own, or 0.2.
      multiple_of: what the size to use must be a multiple of.

    Returns:
      The page's path.

    Examples:
      >>> cbs.report.write_report(cbs.load("results"), "out", complete=False).name
      'report.html'
    """
    if not isinstance(result, ScanResult):
        raise InputError(
            f"cannot report on a {type(result).__name__}; give what cbs_jax.scan or load returns"
        )
    fit = fit_for_report(result, complete, target, overhead, multiple_of)
    return write_files(result, fit, Path(folder), complete)[-1]


def fit_for_report(
    result: ScanResult,
    complete: bool,
    target: float | None,
    overhead: float | None,
    multiple_of: int | None,
) -> Fit:
    """The fit, with a note for any label that no installed font can draw."""
    if (target, overhead, multiple_of) == (None, None, None):
        fit = fit_if_possible(result, looser_targets=complete)
    else:
        fit = fit_of(result, target, overhead, multiple_of=multiple_of, looser_targets=complete)
    return dataclasses.replace(fit, notes=(*fit.notes, *missing_fonts(_labels(result))))


def _labels(result: ScanResult) -> str:
    return "".join({run.label for run in result.runs})


def write_files(result: ScanResult, fit: Fit, folder: Path, complete: bool) -> list[Path]:
    """Returns what it wrote, the page last."""
    folder, written = check_local(folder), []
    for name, content in _contents(result, fit, complete):
        written.append(folder / name)
        write_atomically(written[-1], content)
    return written


def _contents(result: ScanResult, fit: Fit, complete: bool) -> Iterator[tuple[str, str | bytes]]:
    figures: dict[Section, list[PageFigure]] = {}
    further = further_sheets(result, fit) if complete else ()
    for sheet in [scaling_sheet(fit), *ramp_sheets(fit), *further]:
        drawing = draw(sheet.panels, _labels(result))
        image = png(drawing.whole)
        if sheet.section == "answer":
            yield f"{sheet.name}.png", image
        if complete:
            yield f"figures/{sheet.name}.png", image
            yield f"figures/{sheet.name}.pdf", drawing.pdf()
        if sheet.section:
            figures.setdefault(sheet.section, []).append(page_figure(sheet, drawing))
    tables = make_tables(result, fit)
    for name, table in tables.items() if complete else ():
        yield f"tables/{name}.csv", table.csv()
        yield f"tables/{name}.tex", table.latex()
    yield PAGE, render_page(result, fit, figures, tables, complete=complete)
