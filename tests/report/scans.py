"""Made-up scans, so that no test of the report has to train."""

import dataclasses
import json
from pathlib import Path

import numpy as np

from cbs_jax.core.evidence import Evidence
from cbs_jax.core.run import Run, listing, run_id
from cbs_jax.core.statistics import Statistics
from cbs_jax.store.folder import Folder
from cbs_jax.store.migration import IMPLIED_OPTIONS
from cbs_jax.study.kind import result_of

SIZES = (8, 16, 32, 64, 128, 256)


def true_steps(batch_size):
    """The paper's form, with b⋆ = 12."""
    return 400 * batch_size / (batch_size - 6)


def make_run(optimizer="adam", batch_size=16, seed=0, rate=0.01, slowdown=1.0, **changes):
    steps = round(true_steps(batch_size) * slowdown * (1, 1.04, 0.96)[seed])
    checks = np.unique(np.geomspace(1, steps, 30).round())
    falling = 2 * 0.05 ** (checks / steps)
    statistics = Statistics(
        steps=steps,
        skipped=0,
        d=100,
        batch_size=batch_size,
        rule="adam",
        learning_rate=rate,
        b1=0.9,
        b2=0.999,
        eps=1e-8,
        M=2.0,
        v_star=1e-6,
        sigma2=20.0,
        max_sigma2=30.0,
        G=1.5,
        Dist=9.0,
        D=1.2,
        vi=0.5,
        initial_distance=8.0,
        history={"steps": checks, "grad_norm": falling, "update_norm": falling / 10},
        noise_history={"steps": checks, "sigma2": 10 * falling, "noise_scale": 50 / falling},
    )
    run = Run(
        run_id=run_id(optimizer, {}, rate, batch_size, seed),
        optimizer=optimizer,
        learning_rate=rate,
        hyperparameters={},
        seed=seed,
        batch_size=batch_size,
        steps=steps,
        sfo=steps * batch_size,
        max_steps=5000,
        stopping_rule="full",
        status="reached",
        final_loss=0.1,
        train_accuracy=0.9675,
        seconds=steps * (1e-3 + 1e-5 * batch_size),
        curve={"steps": checks, "value": falling, "error": 0 * checks, "batch_loss": falling},
        statistics=statistics,
    )
    return dataclasses.replace(run, **changes)


def make_runs(optimizer="adam", sizes=SIZES, seeds=2, **changes):
    return [make_run(optimizer, b, seed, **changes) for b in sizes for seed in range(seeds)]


def waiting(run):
    blank = dict.fromkeys(("final_loss", "train_accuracy", "seconds", "statistics"))
    return dataclasses.replace(run, status="running", steps=0, sfo=0, curve={}, **blank)


def diverged(run):
    values = np.array([2.0, 3.0, 1e30, np.nan])
    curve = {"steps": np.arange(1.0, 5), "value": values, "error": values / 10}
    lost = {"final_loss": None, "train_accuracy": None, "steps": 4, "sfo": 4 * run.batch_size}
    return dataclasses.replace(run, status="diverged", curve=curve, **lost)


def rescaled(run, transform):
    return dataclasses.replace(run, curve=run.curve | {"value": transform(run.curve["value"])})


def make_scan(runs=None, **options):
    options = {"target": 0.1, "metric": "loss", "stopping_rule": "full"} | options
    settings = {
        "options": IMPLIED_OPTIONS | options,
        "study": {"kind": "scan"},
        "problem": {"model": "MLP", "examples": 50_000, "parameters": 100},
        "annealed": [],
        "plan": {"layout": "fused"},
    }
    return result_of(Evidence(make_runs() if runs is None else runs, settings))


def mixed_scan():
    """b = 8 diverged, b = 128 ran out of steps, and b = 256 has not started."""
    return make_scan(
        [
            *map(diverged, make_runs(sizes=[8])),
            *make_runs(sizes=[16, 32, 64]),
            *make_runs(sizes=[128], status="exhausted", slowdown=0.5),
            *map(waiting, make_runs(sizes=[256])),
        ]
    )


def save(scan, path):
    folder = Folder(path)
    settings = json.loads(
        (Path(__file__).parents[1] / "folders/format-1/settings.json").read_text()
    )
    for name in "options", "problem", "plan":
        settings[name] |= scan.settings[name]
    folder.write_settings(settings | {"runs": list(map(listing, scan.runs))})
    for run in scan.runs:
        folder.write_run(run)
    return path


LABELS = (
    "<b>bold</b>",
    "$x_1$ & $\\frac{$",
    "=1+1",
    "_hidden",
    "优化器 Ω",
    "[long] " + "name" * 60,
)
AWKWARD = {
    "diverged": lambda: make_scan([diverged(run) for run in make_runs()]),
    "exhausted": lambda: make_scan(make_runs(status="exhausted")),
    "waiting": lambda: make_scan([waiting(run) for run in make_runs()]),
    "mixed": mixed_scan,
    "one run": lambda: make_scan([make_run()]),
    "bare": lambda: make_scan(make_runs(statistics=None, seconds=None, learning_rate=None)),
    "accuracy": lambda: make_scan(
        [rescaled(run, lambda loss: 1 - loss / 2) for run in make_runs(seeds=1)],
        target=0.95,
        metric="accuracy",
    ),
    "negative": lambda: make_scan(
        [rescaled(run, lambda loss: loss - 1) for run in make_runs(seeds=1)], target=-0.9
    ),
    "labels": lambda: make_scan(
        [run for i, x in enumerate(LABELS) for run in make_runs(x, (16, 64), 1, slowdown=1 + i)]
    ),
    "rates": lambda: make_scan(
        [
            run
            for i in range(1, 8)
            for run in make_runs(sizes=(16, 32, 64), seeds=1, rate=i / 100, slowdown=1 + abs(i - 3))
        ]
    ),
}
