"""A ladder of small transformers predicts the answer on eight times its data, and a scan checks it.

Run `python -m experiments.laws.ladder predict`, and only then `confirm`. Both can be stopped and
resumed. Without either it prints the kept results. The text is the source of Python's standard
library, so it differs a little between versions of Python.
"""

import argparse
import json
import random
import sysconfig
from pathlib import Path
from typing import Any

import jax

import cbs_jax as cbs
from cbs_jax.engine.task import parameter_shapes
from cbs_jax.store.folder import write_atomically
from experiments.language_model import adamw
from experiments.markdown import table

RESULTS = Path(__file__).parents[1] / "results" / "laws"
WIDTHS, BUDGETS, BEYOND, CONTEXT = (32, 64), (48_000, 144_000, 400_000), 8, 16
SCAN_SIZES, SCAN_SEEDS = (8, 16, 32, 64, 128, 256, 512), (10, 11, 12)
STUDY: dict[str, Any] = {
    "optimizers": adamw,
    "learning_rates": 0.005,
    "lr_scaling": "tuned",
    "statistics": False,
    "timing": False,
}
_COLUMNS = "batch_size", "learning_rate", "seed", "fixed_examples", "shortened_by", "final_loss"


def write_text(file: Path) -> None:
    """The library's modules in pieces of 4 KiB, shuffled so that the held-out end is typical."""
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = b"".join(module.read_bytes() for module in modules)
    pieces = [text[start : start + 4096] for start in range(0, len(text), 4096)]
    random.Random(0).shuffle(pieces)
    write_atomically(file, b"".join(pieces))


def problem_of(file: Path, width: int) -> cbs.Problem:
    text = cbs.load_text(file, context=CONTEXT)
    model = cbs.make_model("transformer", num_classes=text.num_classes, width=width)
    assert text.test
    return cbs.Problem.from_flax(
        model, data=text.train, eval_data=tuple(x[:4096] for x in text.test)
    )


def predict(text: Path, out: Path) -> None:
    widest = problem_of(text, max(WIDTHS))
    found = cbs.ladder(
        lambda width: problem_of(text, width),
        model_sizes=WIDTHS,
        fixed_tokens=BUDGETS,
        batch_sizes=[2**power for power in range(10)],
        seeds=2,
        parameters=sum(x.size for x in jax.tree.leaves(parameter_shapes(widest)[0])),
        tokens=BEYOND * max(BUDGETS),
        out=out,
        **STUDY,
    )
    print(found)
    _keep("ladder", [cbs.load(x) for x in sorted(out.glob("size-*"))], found.groups[0].to_dict())


def confirm(text: Path, out: Path) -> None:
    problem, tokens = problem_of(text, max(WIDTHS)), BEYOND * max(BUDGETS)
    result = cbs.scan(
        problem, batch_sizes=SCAN_SIZES, seeds=SCAN_SEEDS, fixed_tokens=tokens, out=out, **STUDY
    )
    print(result)
    _keep("scan", [result], result.fit().groups[0].to_dict())


def _keep(name: str, results: list[cbs.ScanResult], answer: dict[str, Any]) -> None:
    runs = [
        {"parameters": result.settings["problem"]["parameters"], "examples": run.sfo}
        | {column: getattr(run, column) for column in _COLUMNS}
        for result in results
        for run in result.runs
    ]
    write_atomically(RESULTS / f"{name}.json", json.dumps({"answer": answer, "runs": runs}))


def markdown() -> str:
    """The answers and the costs, with that of the scan's first seed, which tunes the rates."""
    ladder, scan = (json.loads((RESULTS / f"{x}.json").read_text()) for x in ("ladder", "scan"))
    one_seed = [run for run in scan["runs"] if run["seed"] == SCAN_SEEDS[0]]

    def row(name: str, answer: dict[str, Any], runs: list[dict[str, Any]]) -> list[str]:
        sizes = (
            "{:.0f} ({:.0f} to {:.0f})".format(answer[x], *answer[f"{x}_interval"])
            for x in ("recommended", "b_star")
        )
        use, tokens = answer["use"], CONTEXT * sum(run["examples"] for run in runs)
        work = CONTEXT * sum(run["examples"] * run["parameters"] for run in runs)
        setting = f"{use['batch_size']} at {use['learning_rate']:.2g}"
        return [name, *sizes, setting, f"{tokens / 1e6:.1f}M", f"{6 * work / 1e12:.1f}"]

    rows = [
        row("The ladder", ladder["answer"], ladder["runs"]),
        row("The scan", scan["answer"], scan["runs"]),
        ["Its first seed", "", "", "", *row("", scan["answer"], one_seed)[-2:]],
    ]
    return table(["", "`recommended`", "`b_star`", "`use`", "Tokens", "TFLOP"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", nargs="?", choices=["predict", "confirm"])
    parser.add_argument("--out", type=Path, default=Path("cbs-results-ladder"))
    arguments = parser.parse_args()
    if arguments.step is None:
        return print(markdown())
    write_text(text := arguments.out / "text")
    step = predict if arguments.step == "predict" else confirm
    return step(text, arguments.out / arguments.step)


if __name__ == "__main__":
    main()
