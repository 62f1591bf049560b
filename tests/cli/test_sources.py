"""Whatever takes runs takes all of them: a study's folder, a trainer's logs or a table."""

import html
import json
from pathlib import Path

import numpy as np
import pytest

import cbs_jax as cbs
from tests.logs.runs import write

SIZES = [2, 4, 8, 16, 32, 64, 128, 256]
BUDGETS = [2**12, 2**14, 2**16]


def final_loss(examples, size):
    """It is least at b = √examples / 10."""
    return 1 + 2 * (size / examples) ** 0.5 + 0.2 / size**0.5


def as_folders():
    def train(trial):
        yield trial.max_steps, final_loss(trial.max_steps * trial.batch_size, trial.batch_size)

    cbs.scan(train, batch_sizes=SIZES, fixed_examples=BUDGETS, out="study")
    return ["study"]


def as_logs():
    for examples in BUDGETS:
        for size in SIZES:
            steps = np.linspace(0, examples // size, 9, dtype=int)[1:]
            rows = ((size, step, final_loss(step * size, size)) for step in steps)
            write(Path(f"logs/{examples}-{size}.csv"), "batch_size,step,val_loss", *rows)
    return ["logs", "--last-loss"]


def as_a_table():
    rows = [(data, size, final_loss(data, size)) for data in BUDGETS for size in SIZES]
    return [write(Path("runs.csv"), "examples,batch_size,final_loss", *rows)]


@pytest.mark.parametrize("make", [as_folders, as_logs, as_a_table])
def test_fit_report_and_extrapolate_take_every_source(make, cli, no_page, monkeypatch):
    monkeypatch.setattr("cbs_jax.report.page.further_sheets", lambda result: ())
    source = make()

    def groups(command, *flags):
        code, out, err = cli(command, *source, *flags, "--json")
        assert code == 0, err
        return json.loads(out)["groups"]

    fitted = groups("fit")
    assert [x["b_star"] for x in fitted] == pytest.approx(np.sqrt(BUDGETS) / 10, rel=0.05)
    assert groups("report", "--out", "page") == fitted
    page = html.unescape(Path("page/report.html").read_text())
    assert all(group["recommendation"] in page for group in fitted)
    (predicted,) = groups("extrapolate", "--examples", 2**20)
    assert predicted["b_star"] == pytest.approx(2**10 / 10, rel=0.05)
