"""What a command prints: its help in sections, and its result as text or JSON."""

import collections
import json
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from cbs_jax.text import align, in_bytes, in_time, printable

if TYPE_CHECKING:
    from cbs_jax.report.result import Result

MAIN, OUTPUT = "Main options", "Output"
AsJson = Annotated[
    bool, typer.Option("--json", help="Print one JSON document.", rich_help_panel=OUTPUT)
]
Details = Annotated[
    bool,
    typer.Option(
        "--details",
        help="Also print the evidence, and every other definition.",
        rich_help_panel=OUTPUT,
    ),
]


class SectionedCommand(TyperCommand):
    """Lists each flag under the title that it names, with the main ones first."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], MAIN: []}
        for parameter in self.get_params(ctx):
            title = getattr(parameter, "rich_help_panel", None) or OUTPUT
            is_argument = parameter.param_type_name == "argument"
            if record := parameter.get_help_record(ctx):
                sections.setdefault("Arguments" if is_argument else title, []).append(record)
        for title, records in sections.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)


def to_json(document: Any) -> str:
    return json.dumps(document, indent=1, allow_nan=False)


def render(result: "Result", *, as_json: bool, details: bool) -> str:
    if as_json:
        return to_json(result.to_dict())
    parts = [str(result), result.details() if details and not result.next else ""]
    return "\n\n".join(filter(None, parts))


def say_where(result: "Result") -> None:
    """Ends the text of a command that has written into the result's folder, if there is one."""
    if result.next:
        return
    if result.folder is None:
        print("\nFor the figure and the page, add --out DIR.")
    else:
        page = "; open report.html there" if (result.folder / "report.html").exists() else ""
        print("\n" + printable(f"Results are in {result.folder}{page}."))


def describe_plan(result: "Result") -> str:
    """What a dry run prints."""
    plan = result.settings["plan"]
    if not plan["worst_case_seconds"]:
        return "Every run has ended; there is nothing to plan."
    counts: collections.Counter[tuple[Any, ...]] = collections.Counter()
    for group in plan["groups"]:
        size, padded, microbatches, rest = group["width"].values()
        counts[size, padded, microbatches + bool(rest), group["lanes"]] += len(group["runs"])
    rows = [[*map(str, kind), str(count)] for kind, count in counts.items()]
    return "\n".join(
        [
            f"Layout {plan['summary']}, on {plan['devices']} × {plan['device']}.",
            align([["width", "padded", "micro-batches", "lanes", "runs"], *rows], range(5)),
            f"Memory: {in_bytes(plan['memory'])} a device, of {in_bytes(plan['memory_limit'])}.",
            f"Worst case: {in_time(plan['worst_case_seconds'])} of steps, if no run ends early.",
        ]
    )
