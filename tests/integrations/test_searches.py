"""Real scripts go from a search to an answer and a page, with only the callback added."""

import csv
import json
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"
TWO_RANKS = ["-m", "torch.distributed.run", "--nproc-per-node", "2"]


class Case(NamedTuple):
    script: list
    flags: list
    target: list  # The only flags that a fit of the logs gets.
    devices: int
    accumulation: int


TRANSFORMERS = [*TWO_RANKS, EXAMPLES / "transformers_trainer.py", "--accumulation", "2"]
CASES = {
    "transformers": Case(
        [*TRANSFORMERS, "--steps", "{max_steps}"],
        ["--batch-sizes", "8,32,128", "--lr", "0.03", "--fixed-examples", "2560"],
        [],
        devices=2,
        accumulation=2,
    ),
    "transformers-to-a-target": Case(
        [*TRANSFORMERS, "--steps", "999"],
        ["--batch-sizes", "4,16,64,256", "--lr", "0.03"],
        ["--target", "1.55"],
        devices=2,
        accumulation=2,
    ),
    "lightning": Case(
        [EXAMPLES / "lightning_trainer.py", "--steps", "{max_steps}"],
        ["--batch-sizes", "2,8,32,128", "--lr", "0.25", "--fixed-examples", "2048"],
        [],
        devices=1,
        accumulation=1,
    ),
}


def answer(folder, *arguments):
    command = [sys.executable, "-m", "cbs_jax", *arguments, "--json"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-5000:]
    (group,) = json.loads(done.stdout)["groups"]
    return group


def search(folder, case):
    size = f"{{batch_size/{case.devices * case.accumulation}}}"
    words = [sys.executable, *case.script, "--batch-size", size, "--lr", "{learning_rate}"]
    command = shlex.join(map(str, words))
    usual = ["--lr-scaling", "none", "--seeds", "1", "--out", "study"]
    return answer(folder, "search", "--command", command, *usual, *case.flags, *case.target)


@pytest.fixture(scope="module", params=CASES)
def searched(request, tmp_path_factory):
    folder, case = tmp_path_factory.mktemp(request.param), CASES[request.param]
    return folder, case, search(folder, case)


def test_a_search_gives_an_answer_and_a_page(searched, lines_in):
    folder, case, found = searched
    assert found["recommended"] is not None
    page = (folder / "study/report.html").read_text()
    assert f"Use batch size {found['use']['batch_size']}" in page

    runs = list(csv.DictReader((folder / "study/runs.csv").read_text().splitlines()))
    assert "failed" not in {run["status"] for run in runs}
    lines = lines_in(folder / "runs")
    assert {x["global_batch_size"] for x in lines} == {int(run["batch_size"]) for run in runs}
    assert {(x["devices"], x["accumulation"]) for x in lines} == {(case.devices, case.accumulation)}


def test_repeating_it_trains_nothing(searched):
    folder, case, found = searched
    starts = set(folder.rglob("cbs_jax-*.jsonl"))
    assert search(folder, case) == found
    assert set(folder.rglob("cbs_jax-*.jsonl")) == starts


def test_a_fit_of_the_runs_own_folders_gives_the_same_size(searched):
    folder, case, found = searched
    # The search knew of this from {batch_size/4}.
    multiple = case.devices * case.accumulation
    flags = [*case.target, "--multiple-of", str(multiple)] if multiple > 1 else case.target
    fitted = answer(folder, "fit", "runs", *flags)
    assert fitted["use"]["learning_rate"] == found["use"]["learning_rate"]
    if case.target:
        # Steps this quick outrun the signal that stops a run, so its log gives a tighter bound.
        assert fitted["recommended"] == pytest.approx(found["recommended"], rel=0.25)
    else:
        for name in "recommended", "recommended_interval", "b_star":
            assert fitted[name] == pytest.approx(found[name])
        assert fitted["use"]["batch_size"] == found["use"]["batch_size"]
