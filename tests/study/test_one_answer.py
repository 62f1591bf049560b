"""An answer is a function of a study's settings and runs, so all who read a folder agree."""

import html
import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest

import cbs_jax as cbs
from cbs_jax.core.options import STUDIES
from tests.problems import squared_errors

SIZES = [2, 4, 8, 16, 32, 64]


def train(trial):
    best = 0.1 / (1 + 20 / trial.batch_size)
    mistuned = (best / trial.learning_rate + trial.learning_rate / best) / 2
    rng = np.random.default_rng([trial.seed, trial.batch_size, int(1e7 * trial.learning_rate)])
    needed = 5 * mistuned / best * math.exp(0.1 * rng.normal())
    for step in np.unique(np.geomspace(1, trial.max_steps, 300).astype(int)):
        yield step, 0.5 + 0.5 * (needed / step) ** 0.5


def problem(size=6):
    """Its features are ever weaker, so more data keeps helping."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, 10 * size)) / np.arange(1, 10 * size + 1) ** 0.7
    data = np.float32(x), np.float32(x.sum(1) + 0.3 * rng.normal(size=2000))
    return cbs.Problem(
        init=lambda _: np.zeros(10 * size, "f"), example_loss=squared_errors, data=data
    )


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


OWN = {"learning_rates": 0.03}
COMPILED = {"optimizers": "sgd(lr=0.2)", "lr_scaling": "none", "timing": False}
RUNGS = {"model_sizes": 6, "fixed_examples": [400, 800, 1600], "examples": 5000}
# Only a Problem can be branched, ramped or grown, so the last three kinds have no other trainer.
CASES = {
    "scan-function-target": (cbs.scan, train, OWN | {"target": 1, "max_steps": 10**5}),
    "scan-function-budget": (cbs.scan, train, OWN | {"fixed_examples": 2**12}),
    "search-function-target": (cbs.search, train, OWN | {"target": 1, "max_steps": 10**5}),
    "search-function-budget": (cbs.search, train, OWN | {"fixed_examples": 2**12}),
    "scan-problem-target": (cbs.scan, problem(), COMPILED | {"target": 0.1}),
    "scan-problem-budget": (cbs.scan, problem(), COMPILED | {"fixed_examples": 2000}),
    "search-problem-target": (cbs.search, problem(), COMPILED | {"target": 0.1}),
    "search-problem-budget": (cbs.search, problem(), COMPILED | {"fixed_examples": 2000}),
    "estimate-problem-target": (cbs.estimate, problem(), COMPILED | {"target": 0.1}),
    "ramp-problem-target": (cbs.find_ramp, problem(), COMPILED | {"target": 0.1}),
    "ramp-problem-budget": (cbs.find_ramp, problem(), COMPILED | {"fixed_examples": 2000}),
    "ladder-problem-budget": (cbs.ladder, problem, COMPILED | RUNGS | {"lr_scaling": "tuned"}),
}


def test_every_kind_of_study_is_tried():
    assert {name.partition("-")[0] for name in CASES} == set(STUDIES)


QUICK = "scan-function-target", "search-function-budget", "scan-problem-budget"


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in QUICK else pytest.mark.slow) for x in CASES]
)
def test_the_terminal_the_json_the_page_load_and_fit_agree(name, cli):
    study, trainer, options = CASES[name]
    rng = np.random.default_rng(list(name.encode()))
    options = options | {"multiple_of": int(rng.integers(1, 3))}
    if study is not cbs.scan:
        options["overhead"] = float(rng.choice([0.3, 0.5, 1]))
    if study is not cbs.estimate:
        options |= {"seeds": 2, "statistics": False}
    found = study(trainer, batch_sizes=SIZES, out="out", **options)
    document = json.loads(json.dumps(found.to_dict()))
    assert any(group["use"] for group in document["groups"])

    assert cbs.load("out").to_dict() == document
    tables = sorted(Path("out").rglob("runs.csv"))
    if study is cbs.ladder:  # Each rung has a table, and the larger run is no part of those.
        from_tables = json.loads(cli("extrapolate", *tables, "--examples", 5000, "--json")[1])
        assert from_tables["groups"] == document["groups"]
        tables = []
    for source in "out", *tables:
        assert json.loads(cli("fit", source, "--json")[1]) == document
        assert cli("fit", source)[1] == f"{found}\n"

    if "target" in options:
        assert cbs.fit("out", target=options["target"]).to_dict() == document
    if study is not cbs.ladder:  # Beside another source, it keeps its answers.
        beside = cbs.fit(["out", Path(__file__).parents[1] / "folders/format-1"], overhead=0.7)
        alone = cbs.fit("out", overhead=0.7).groups
        asked = beside.fit(multiple_of=options["multiple_of"]).groups[: len(alone)]
        assert [x.recommendation for x in asked] == [x.recommendation for x in alone]
        assert all(f"out: {x.label}" in str(beside) for x in alone)

    terminal, page = " ".join(str(found).split()), Path("out/report.html").read_text()
    for group in found.groups:
        assert group.recommendation in terminal
        assert group.recommendation in html.unescape(page)
    assert cbs.report.write_report(cbs.load("out"), "again", complete=False).read_text() == page


def test_a_search_in_the_folder_of_a_scan_keeps_its_answer_at_the_best_rate(no_page):
    study = {"batch_sizes": SIZES, "learning_rates": [0.01, 0.03, 0.1], "target": 1, "seeds": 1}
    study |= {"max_steps": 10**5, "out": "out"}
    scanned = cbs.scan(train, **study).groups[-1]
    (searched,) = (x for x in cbs.search(train, **study).groups if x.is_headline)
    assert (searched.label, searched.use) == (scanned.label, scanned.use)


def test_a_table_that_was_copied_or_edited_is_read_as_it_stands(cli, no_page):
    options = {"target": 1, "max_steps": 10**5, "learning_rates": 0.03, "lr_scaling": "tuned"}
    (whole,) = cbs.scan(train, batch_sizes=[2, 8, 32, 128], seeds=3, out="out", **options).groups
    (copied,) = cbs.fit(shutil.copy("out/runs.csv", "copy.csv")).groups
    assert copied.use == whole.use
    rows = Path("out/runs.csv").read_text().splitlines(keepends=True)
    Path("out/runs.csv").write_text("".join(row for row in rows if "-b128-" not in row))
    assert [x.batch_size for x in cbs.fit("out/runs.csv").groups[0].points] == [2, 8, 32]
