"""Holds today's code to the folders that the release fd29ab0 wrote."""

import json
import math
import os
import shutil
from pathlib import Path

import pytest

import cbs_jax as cbs
from cbs_jax.store.folder import Folder
from tests.folders import format_2

RECORDED = Path(format_2.__file__).with_name("fd29ab0")
RUNS = json.loads((RECORDED / "runs.json").read_text())


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RECORDED, tmp_path / "copy"))
    for file in Path().glob("*.py"):  # A clone does not keep their dates.
        os.utime(file, (0, 0))


def files_with_the_secret():
    files = (file for file in Path("command").rglob("*") if file.is_file())
    return [file.name for file in files if format_2.SECRET.encode() in file.read_bytes()]


@pytest.mark.parametrize("name", RUNS)
def test_a_folder_opens_whole_and_grows_by_its_own_rule(name, no_page):
    def has_recorded_runs(result):
        today = {run.run_id: run.to_dict() for run in result.runs}
        return all(today[run["run_id"]].items() >= run.items() for run in RUNS[name])

    assert has_recorded_runs(cbs.load(name))
    assert cbs.fit(name).groups[0].use
    grown = format_2.study(name, name, sizes=(4, 16, 64, 128))
    assert (has_recorded_runs(grown), {run.rate_rule for run in grown.runs}) == (True, {None})
    assert len(grown.runs) > len(RUNS[name])
    assert format_2.study(name, name, sizes=(4, 16, 64, 128)).runs == grown.runs


# The release's intervals were too narrow. These are today's, so that none moves unnoticed.
INTERVALS = {"own-code": [1, 43], "search": [1, 15], "function": [22, None], "command": [18, None]}


@pytest.mark.parametrize("name", RUNS)
def test_a_folder_gives_the_released_answer_within_an_interval_that_holds_the_released_one(name):
    released = json.loads((RECORDED / "answers.json").read_text())[name]
    (today,) = cbs.fit(name).to_dict()["groups"]
    assert (today["use"], today["recommended"]) == (released["use"], released["recommended"])
    assert today["recommended_interval"] == INTERVALS[name]
    (low, high), (old_low, old_high) = INTERVALS[name], released["recommended_interval"]
    assert low <= old_low <= old_high <= (high or math.inf)
    low, high = today["b_star_interval"]
    assert low <= released["b_star"] <= high


def test_a_checkpoint_goes_on(no_page):
    resumed = format_2.study("own-code", "own-code", max_steps=200).runs[0]
    unbroken = format_2.study("own-code", None, max_steps=200).runs[0]
    assert (resumed.status, resumed.steps) == ("reached", unbroken.steps)
    assert resumed.examples_checked > unbroken.examples_checked


def test_a_secret_in_it_is_never_shown_and_goes_when_it_is_next_written(cli):
    folder = shutil.copytree(RECORDED / "command", "command")
    assert len(files_with_the_secret()) == 5
    assert format_2.SECRET not in json.dumps(cbs.load(folder).settings)
    cli("report", folder)
    assert "report.html" not in files_with_the_secret()


def test_resuming_removes_the_secret(no_page):
    format_2.study("command", "command")
    assert files_with_the_secret() == []


def test_a_short_secret_leaves_the_numbers_of_its_runs_alone():
    folder = Path(shutil.copytree(RECORDED / "command", "short"))
    before = [(run.batch_size, run.steps) for run in cbs.load(folder).runs]
    settings = folder / "settings.json"
    size = before[0][0]
    settings.write_text(settings.read_text().replace(format_2.SECRET, f"x --password {size}"))
    opened = Folder(folder)
    opened.write_settings(opened.read_settings())
    assert [(run.batch_size, run.steps) for run in cbs.load(folder).runs] == before


def test_a_module_that_was_edited_since_is_noticed():
    Path("noise.py").write_text("NOISE = 800")
    with pytest.raises(cbs.InputError, match=r"has changed since, in noise\.py"):
        format_2.study("command", "command")


def test_after_an_upgrade_the_loss_is_compared_by_what_it_computes(no_page):
    file = Path("own-code/settings.json")
    settings = json.loads(file.read_text())
    settings["versions"]["jax"], settings["problem"]["code"] = "0.9.0", "traced otherwise"
    file.write_text(json.dumps(settings))
    with pytest.raises(cbs.InputError, match="has another loss"):
        format_2.study("own-code", "own-code", scale=1.01)
    assert len(format_2.study("own-code", "own-code", sizes=[128]).runs) == 4
