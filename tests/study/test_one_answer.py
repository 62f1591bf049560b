"""The terminal, the page, `load` and `fit` agree about a folder."""

import json
import math
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import cbs_jax as cbs


def train(trial):
    best = 0.1 / (1 + 600 / trial.batch_size)
    mistuned = (best / trial.learning_rate + trial.learning_rate / best) / 2
    rng = np.random.default_rng([trial.seed, trial.batch_size, int(1e7 * trial.learning_rate)])
    needed = mistuned / best * math.exp(0.1 * rng.normal())
    for step in np.unique(np.geomspace(1, trial.max_steps, 300).astype(int)):
        yield step, 0.5 + 0.5 * (needed / step) ** 0.5


@pytest.mark.parametrize("goal", [{"target": 1, "max_steps": 10**5}, {"fixed_examples": 2**14}])
def test_every_reader_of_a_search_gives_its_answer(goal, cli):
    sizes = [4 << doubling for doubling in range(9)]
    found = cbs.search(
        train, batch_sizes=sizes, learning_rates=1e-3, overhead=1.0, out="out", **goal
    )
    (answer,) = json.loads(json.dumps(found.to_dict()))["groups"]
    assert answer["use"] != cbs.fit("out", overhead=0.2).groups[0].use
    for source in "out", "out/runs.csv":
        assert json.loads(cli("fit", source, "--json")[1])["groups"] == [answer]
    assert cbs.load("out").to_dict()["groups"] == [answer]
    for _ in range(2):
        on_page = re.search(r"Use batch size (\d+)", Path("out/report.html").read_text())[1]
        assert int(on_page) == answer["use"]["batch_size"]
        cli("report", "out")


def test_a_table_that_was_copied_or_edited_is_read_as_it_stands(cli, no_page):
    options = {"target": 1, "max_steps": 10**5, "learning_rates": 0.003, "lr_scaling": "tuned"}
    (whole,) = (
        cbs.scan(train, batch_sizes=[8, 32, 128, 512], seeds=3, out="out", **options).fit().groups
    )
    (copied,) = cbs.fit(shutil.copy("out/runs.csv", "copy.csv")).groups
    assert copied.use == whole.use
    rows = Path("out/runs.csv").read_text().splitlines(keepends=True)
    Path("out/runs.csv").write_text("".join(row for row in rows if "-b512-" not in row))
    assert [x.batch_size for x in cbs.fit("out/runs.csv").groups[0].points] == [8, 32, 128]
