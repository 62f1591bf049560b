"""The kind of study that the page on architecture adds is a whole one."""

import json
import re
import sys
import types
from pathlib import Path

import pytest

import cbs_jax as cbs
from cbs_jax.core import options
from cbs_jax.study import running
from tests.study.test_one_answer import train

PAGE = Path(__file__).parents[1] / "docs/architecture.md"


@pytest.mark.parametrize("goal", [{"target": 1, "max_steps": 10**5}, {"fixed_examples": 4096}])
def test_a_new_kind_of_study_needs_no_other_code(goal, cli, monkeypatch):
    strategy, row = re.findall(r"^```py\n(.*?)^```", PAGE.read_text(), re.M | re.S)
    module, rows = types.ModuleType("cbs_jax.study.ends"), {}
    exec(strategy, vars(module))
    exec(row, vars(options) | {"STUDIES": rows})
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setitem(options.STUDIES, "ends", rows["ends"])

    given = {"batch_sizes": [2, 4, 8, 16, 32], "out": "out"} | goal
    found = running.run("ends", train, given | {"learning_rates": 0.03, "lr_scaling": "tuned"})
    (answer,) = found.groups
    assert answer.recommended.value
    assert [point.batch_size for point in answer.points] == [2, 8, 32]
    assert (
        json.loads(cli("fit", "out", "--json")[1]) == cbs.load("out").to_dict() == found.to_dict()
    )
    assert f"Use batch size {answer.use['batch_size']}" in Path("out/report.html").read_text()
