"""What a study or an extrapolation prints at the end."""

import collections
import json
from typing import Any

from cbs_jax.analysis.laws.extrapolation import Extrapolation
from cbs_jax.results.scan import ScanResult, fit_if_possible
from cbs_jax.text import align, in_bytes, in_time, printable


def render(result: Any, *, as_json: bool, details: bool, dry_run: bool) -> str:
    if as_json:
        return json.dumps(result.to_dict(), indent=1, allow_nan=False)
    if dry_run:
        return _describe_plan(result)
    is_scan = isinstance(result, ScanResult)
    evidence = (fit_if_possible(result) if is_scan else result).details() if details else ""
    has_page = result.runs if is_scan else isinstance(result, Extrapolation) and result.groups
    page = "; open report.html there" if has_page else ""
    where = printable(f"Results are in {result.folder}{page}.")
    if result.folder is None:
        where = "For the figure and the page, add --out DIR."
    return "\n\n".join(filter(None, (str(result), evidence, where)))


def _describe_plan(result: ScanResult) -> str:
    plan = result.settings["plan"]
    if not plan["worst_case_seconds"]:
        return "Every run has ended; there is nothing to plan."
    counts: collections.Counter[tuple[Any, ...]] = collections.Counter()
    for group in plan["groups"]:
        size, padded, pieces, rest = group["width"].values()
        counts[size, padded, pieces + bool(rest), group["lanes"]] += len(group["runs"])
    rows = [[*map(str, kind), str(count)] for kind, count in counts.items()]
    return "\n".join(
        [
            f"Layout {plan['summary']}, on {plan['devices']} × {plan['device']}.",
            align([["width", "padded", "pieces", "lanes", "runs"], *rows], range(5)),
            f"Memory: {in_bytes(plan['memory'])} a device, of {in_bytes(plan['memory_limit'])}.",
            f"Worst case: {in_time(plan['worst_case_seconds'])} of steps, if no run ends early.",
        ]
    )
