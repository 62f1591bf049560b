"""A ladder of small transformers predicts the answer on eight times its data, and a scan checks it.

Run `python -m experiments.laws.ladder predict`, and only then `confirm`. Both can be stopped and
resumed. Without either it answers again from the kept runs. The text is the source of Python's
standard library, so it differs a little between versions of Python.
"""

import argparse
import collections
import json
import random
import sysconfig
from pathlib import Path
from typing import Any

import jax

import cbs_jax as cbs
from cbs_jax.analysis.fit import fit
from cbs_jax.analysis.laws.predicting import extrapolate
from cbs_jax.core.answer import Question
from cbs_jax.core.curves import Estimate
from cbs_jax.core.evidence import Evidence
from cbs_jax.core.objective import FixedData
from cbs_jax.core.run import Status
from cbs_jax.core.sweep import Sweep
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
    """The library's modules in blocks of 4 KiB, shuffled so that the held-out end is typical."""
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = b"".join(module.read_bytes() for module in modules)
    blocks = [text[start : start + 4096] for start in range(0, len(text), 4096)]
    random.Random(0).shuffle(blocks)
    write_atomically(file, b"".join(blocks))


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
    _keep("ladder", [cbs.load(rung) for rung in sorted(out.glob("size-*"))], found)


def confirm(text: Path, out: Path) -> None:
    problem, tokens = problem_of(text, max(WIDTHS)), BEYOND * max(BUDGETS)
    result = cbs.scan(
        problem, batch_sizes=SCAN_SIZES, seeds=SCAN_SEEDS, fixed_tokens=tokens, out=out, **STUDY
    )
    print(result)
    _keep("scan", [result], result)


def _keep(name: str, results: list[cbs.Result], found: cbs.Result) -> None:
    """Keeps the runs, and the answer as it was when they ended."""
    (answer,) = found.to_dict()["groups"]
    runs = [
        {"parameters": result.settings["problem"]["parameters"], "examples": run.sfo}
        | {column: getattr(run, column) for column in _COLUMNS}
        for result in results
        for run in result.runs
    ]
    write_atomically(RESULTS / f"{name}.json", json.dumps({"answer": answer, "runs": runs}))


def evidence_of(rows: list[dict[str, Any]]) -> Evidence:
    """The kept runs, as a sweep for each model and budget."""
    by_scale = collections.defaultdict(list)
    for row in rows:
        run = cbs.Run(
            **{column: row[column] for column in _COLUMNS},
            status=Status.DIVERGED if row["final_loss"] is None else Status.COMPLETED,
            max_steps=row["examples"] // row["batch_size"],
        )
        by_scale[row["parameters"], row["fixed_examples"]].append(run)
    sweeps = [
        Sweep(
            FixedData(examples, CONTEXT * examples),
            runs,
            parameters=parameters,
            tokens_per_example=CONTEXT,
            rate_varies=True,
        )
        for (parameters, examples), runs in by_scale.items()
    ]
    return Evidence.of_sweeps(sweeps)


def markdown() -> str:
    """The answers and the costs, with that of the scan's first seed, which tunes the rates."""
    ladder = json.loads((RESULTS / "ladder.json").read_text())["runs"]
    scan = json.loads((RESULTS / "scan.json").read_text())["runs"]
    larger_run = Question(parameters=scan[0]["parameters"], tokens=BEYOND * max(BUDGETS))
    (predicted,) = extrapolate(evidence_of(ladder), larger_run)
    (measured,) = fit(evidence_of(scan), Question())
    first_seed = [run for run in scan if run["seed"] == SCAN_SEEDS[0]]
    rows = [
        ["The ladder", *_sizes(predicted), *_costs(ladder)],
        ["The scan", *_sizes(measured), *_costs(scan)],
        ["Its first seed", "", "", "", *_costs(first_seed)],
    ]
    return table(["", "`recommended`", "`b_star`", "`use`", "Tokens", "TFLOP"], rows)


def _sizes(answer: cbs.Answer) -> list[str]:
    def with_interval(size: Estimate) -> str:
        assert size.interval
        low, high = size.interval
        return f"{size.value:.0f} ({low:.0f} to {high:.0f})"

    assert answer.use
    setting = f"{answer.use['batch_size']} at {answer.use['learning_rate']:.2g}"
    return [with_interval(answer.recommended), with_interval(answer.b_star), setting]


def _costs(runs: list[dict[str, Any]]) -> list[str]:
    tokens = CONTEXT * sum(run["examples"] for run in runs)
    flops = 6 * CONTEXT * sum(run["examples"] * run["parameters"] for run in runs)
    return [f"{tokens / 1e6:.1f}M", f"{flops / 1e12:.1f}"]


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
