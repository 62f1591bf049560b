"""The kind of study that the page on architecture adds is a whole one."""

import json
import re
import sys
import types
from pathlib import Path

import cbs_jax as cbs
from cbs_jax.core import options
from cbs_jax.study import running
from tests.study.test_one_answer import train

PAGE = Path(__file__).parents[1] / "docs/architecture.md"


def test_a_new_kind_of_study_needs_no_other_code(cli, monkeypatch):
    strategy, row = re.findall(r"^```py\n(.*?)^```", PAGE.read_text(), re.M | re.S)
    module, rows = types.ModuleType("cbs_jax.study.ends"), {}
    exec(strategy, vars(module))
    exec(row, {"STUDIES": rows, "StudyKind": options.StudyKind})
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setitem(options.STUDIES, "ends", rows["ends"])

    given = {"batch_sizes": [2, 4, 8, 16, 32], "target": 1, "max_steps": 10**5, "out": "out"}
    found = running.run("ends", train, given | {"learning_rates": 0.03, "lr_scaling": "tuned"})
    (answer,) = found.groups
    assert [point.batch_size for point in answer.points] == [2, 8, 32]
    assert (
        json.loads(cli("fit", "out", "--json")[1]) == cbs.load("out").to_dict() == found.to_dict()
    )
    assert f"Use batch size {answer.use['batch_size']}" in Path("out/report.html").read_text()
