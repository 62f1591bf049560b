"""`cbs-jax theory`."""

import json
import textwrap
from pathlib import Path
from typing import Annotated, Any

import typer

from cbs_jax.text import align, printable

_SLACK = "What each step of the paper's proof adds to the tight estimate"


def theory(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A scan's folder.")],
    epsilon: Annotated[
        float | None, typer.Option(metavar="E", help="The precision ε (default: the measured VI).")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON document.")] = False,
) -> None:
    """Set Theorem 3.1, with measured constants, beside what each run did."""
    from cbs_jax.results.readings import theory_rows
    from cbs_jax.results.scan import notes_on
    from cbs_jax.results.summary import series_label
    from cbs_jax.store.folder import load

    result = load(folder)
    rows, notes = theory_rows(result.runs, result.theory(epsilon=epsilon)), notes_on(result)
    if as_json:
        document = {"finished": result.finished, "notes": notes, "runs": rows}
        print(json.dumps(document, indent=1, allow_nan=False))
        return
    by_label: dict[str, list[dict[str, Any]]] = {}
    for run, row in zip(result.runs, rows, strict=True):
        if not run.ramp:
            by_label.setdefault(series_label(run), []).append(row)
    sections = [_section(label, members) for label, members in by_label.items()]
    closing = "The tight columns are ours, not the paper's. They are estimates, not bounds."
    if any(run.ramp for run in result.runs):
        notes.append("Ramps are left out, since the theorem is about one batch size.")
    print("\n\n".join([*notes, *sections, closing]))


def _section(label: str, rows: list[dict[str, Any]]) -> str:
    # A search lists its runs in the order that it chose them.
    rows = sorted(rows, key=lambda row: (row["batch_size"], row["seed"]))

    def table(title: str, columns: dict[str, Any], part: str | None = None) -> str:
        cells = [
            [
                row["batch_size"],
                row["seed"],
                *((row[part] if part else row).get(k) for k in columns),
            ]
            for row in rows
        ]
        text = [["b", "seed", *columns.values()], *([_number(x) for x in row] for row in cells)]
        return f"{title}\n{textwrap.indent(align(text, range(len(text[0]))), '  ')}"

    inputs = {"sigma2": "σ²", "G": "G", "M": "M", "v_star": "v*", "v_star_positive": "least v>0"}
    inputs |= {
        "Dist": "Dist",
        "D": "D",
        "d": "d",
        "initial_distance": "‖θ1−θ‖",
        "breach_share": "breaks (2)",
    }
    results = {"steps": "K", "C1": "C1", "C2": "C2", "C3": "C3", "vi": "VI", "bound": "bound"}
    results |= {"tight_estimate": "tight VI", "epsilon": "ε", "b_star": "b⋆"}
    results |= {"tight_b_star": "tight b⋆", "b_star_measured": "measured b⋆"}
    parts = [
        printable(label),
        table("Measured inputs", inputs, "inputs"),
        table("Theorem 3.1", results),
    ]
    if steps := {step: step for row in rows for step in row["slack"]}:
        parts.append(table(_SLACK, steps, "slack"))
    sizes: dict[str, dict[int, None]] = {}
    for row in rows:
        for note in row["notes"]:
            sizes.setdefault(note, {})[row["batch_size"]] = None
    parts += [f"  b = {', '.join(map(str, where))}: {note}" for note, where in sizes.items()]
    if rows[0]["b_star_measured_at_edge"]:
        parts.append("  The measured b⋆ is at the edge of the grid.")
    return "\n".join(parts)


def _number(value: float | None) -> str:
    return "–" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.3g}"
