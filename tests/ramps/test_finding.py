import contextlib
import dataclasses
import json
from pathlib import Path

import numpy as np
import optax
import pytest

import cbs_jax as cbs
from cbs_jax.analysis.ramp_shape import ramp_for
from cbs_jax.analysis.ramps import FoundRamp
from cbs_jax.core.curves import Estimate
from cbs_jax.core.objective import FixedData
from cbs_jax.core.scaling import RateGrid
from cbs_jax.study.ramp import _replace_file
from cbs_jax.study.ramp_check import Baseline, Scope, check_ramp
from cbs_jax.study.tuning import Series
from cbs_jax.trainers.compiled.trainer import CompiledTrainer
from tests.made_up import ended_at, with_runs
from tests.problems import regression

SIZES = [2**power for power in range(1, 11)]
PROBLEM = """
from tests.problems import regression
def problem():
    return regression(4000, 60, 1.0)
"""


@pytest.mark.parametrize(
    ("equal", "sizes"), [(24, {16, 32, 64}), (12, {8, 16, 32, 64}), (3, {8, 16, 32, 64})]
)
def test_it_measures_on_fresh_seeds_until_it_is_bracketed_or_has_15_runs(equal, sizes):
    def outcome(spec):
        loss = 1 + 0.01 * (equal if spec.ramp else spec.batch_size)
        run = ended_at(spec.batch_size, loss, spec.learning_rate, spec.seed)
        return dataclasses.replace(run, ramp=spec.ramp)

    scope = Scope(SIZES, SIZES[1:], [0, 1], [7, 8, 9], has_factors=True)
    series = Series(FixedData(10**5), rate_at=lambda size: 1, grid=RateGrid((1,)))
    strategy = check_ramp(series, scope, Baseline(32, 10**5, {8: 0.1, 128: 0.4}))
    asked, runs = [], None
    with contextlib.suppress(StopIteration):
        while True:
            asked += (wanted := strategy.send(runs))
            runs = {spec: outcome(spec) for spec in wanted}
    assert ({x.seed for x in asked}, len(asked)) == ({7, 8, 9}, 3 + 3 * len(sizes))
    assert {x.batch_size for x in asked if not x.ramp} == sizes
    assert {(x.ramp, x.learning_rate) for x in asked if x.ramp} == {
        (ramp_for(32, 10**5, SIZES), 0.2)
    }


@pytest.mark.slow
def test_the_command_starts_from_a_scan_reports_fresh_seeds_and_repeats_itself(cli, monkeypatch):
    Path("own.py").write_text(PROBLEM)
    study = "--problem own.py:problem --optimizer sgd --lr 0.1 --lr-scaling sqrt --lr-batch 16"
    study += " --batch-sizes 3,4..256 --fixed-examples 4000 --no-timing --no-statistics --out out"
    assert cli("scan", *study.split())[0] == 0
    scanned = {run.run_id for run in cbs.load("out").runs}
    code, out, err = cli("ramp", *study.split(), "--multiple-of", 4, "--json")
    assert code == 0, err
    (group,), runs = json.loads(out)["groups"], cbs.load("out").runs
    assert all(x.seed >= 1000 for x in runs if x.run_id not in scanned)

    ramp, own = cbs.Ramp(group["ramp"]), [x for x in runs if x.ramp and x.seed >= 1000]
    assert all(stage.batch_size % 4 == 0 for stage in ramp.stages)
    first = ramp.stages[0].batch_size
    assert [x.rate_factor for x in ramp.stages] == pytest.approx(
        [(x.batch_size / first) ** 0.5 for x in ramp.stages], rel=1e-5
    )
    assert group["learning_rate"] == pytest.approx(0.1 * (first / 16) ** 0.5)
    assert (len(own), group["steps"]) == (3, own[0].steps)
    assert group["loss"] == pytest.approx(np.mean([x.final_loss for x in own]))
    assert group["steps_saved"] == pytest.approx(1 - group["steps"] / group["constant"]["steps"])
    assert group["wins"] == (group["steps_saved_interval"][0] > 0) == Path("out/ramp.json").exists()
    assert group["examples_to_measure"] == sum(x.sfo for x in runs if x.seed >= 1000)
    (shown,) = cbs.fit("out").ramps
    assert shown.steps_saved.value == group["steps_saved"]
    result = cbs.load("out")
    others = [dataclasses.replace(x, optimizer="other", seed=x.seed - 1000) for x in own]
    assert len(with_runs(result, runs + others).ramps) == 2
    page = Path("out/report.html").read_text()
    for text in page, cli("fit", "out")[1], str(cbs.load("out")):
        assert ("Use this ramp" in text) == ("Use batch size" not in text) == group["wins"]

    assert (
        ("a ramp from" in repr(result)) == result.to_frame()["ramp"].notna().all() == group["wins"]
    )
    assert len(result.to_frame("ramps")) == 1
    coarser = " ".join(str(cbs.fit("out", multiple_of=128)).split())
    assert ("Use this ramp" in coarser, "no multiples of 128" in coarser) == (False, True)

    monkeypatch.delattr(CompiledTrainer, "prepare")
    again = json.loads(cli("ramp", *study.split(), "--multiple-of", 4, "--json")[1])
    assert again["groups"] == [group]


@pytest.mark.slow
def test_without_a_scan_it_searches_first_and_says_so_if_no_ramp_wins(tmp_path, no_page):
    study = {"batch_sizes": SIZES[1:], "target": 0.507, "statistics": False, "timing": False}
    found = cbs.find_ramp(
        regression(4000, 20, 1.0), "sgd(lr=0.02)", **study, max_epochs=20, out=tmp_path
    )
    (group,) = found.groups
    assert group.loss == 0.507
    assert group.ramp.examples_at(group.steps) == pytest.approx(group.examples)
    assert found.examples_used == sum(run.sfo for run in found.runs)
    assert (group.wins, (tmp_path / "ramp.json").exists()) == (False, False)
    assert f"No ramp is shown to win. Use batch size {group.use['batch_size']}," in str(found)


def test_each_group_keeps_its_own_file_and_leaves_the_users_alone(tmp_path):
    def save(label, size, wins=True):
        saved = Estimate(0.2, (0.1 if wins else -0.1, 0.3))
        _replace_file(FoundRamp(label=label, ramp=cbs.Ramp({0: size}), steps_saved=saved), tmp_path)
        return {x.name: cbs.Ramp.load(x).stages[0].batch_size for x in tmp_path.iterdir()}

    cbs.Ramp({0: 1}).save(tmp_path / "ramp.json")
    save("sgd", 2), save("adam", 3)
    assert save("sgd", 4) == {"ramp.json": 1, "ramp.2.json": 4, "ramp.3.json": 3}
    assert save("sgd", 4, wins=False) == {"ramp.json": 1, "ramp.3.json": 3}


def test_the_tuned_runs_of_its_search_serve_again_and_are_counted_once():
    study = {"batch_sizes": [8, 32, 128], "statistics": False, "timing": False, "seeds": 2}
    found = cbs.find_ramp(
        regression(), "sgd(lr=0.1)", **study, fixed_examples=2000, lr_scaling="tuned", time_limit=60
    )
    assert found.finished
    assert found.examples_used == sum(run.sfo for run in found.runs)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"multiple_of": 8}, "three that are multiples of 8"),
        ({"seeds": 1}, "at least two"),
        ({"batch_sizes": [2, 4, 8, cbs.Ramp({0: 2})]}, "give ramps to scan"),
        ({"sampling": "epochs"}, "another sampling"),
        ({"dry_run": True}, "use dry_run with scan"),
        ({"problem": lambda spec: []}, "for your own trainer, use search"),
        ({"optimizers": optax.MultiSteps(optax.sgd(0.1), 2)}, "without accumulation"),
    ],
)
def test_a_search_that_could_not_find_a_ramp_is_refused(changes, words):
    study = {"problem": regression(), "optimizers": "sgd", "batch_sizes": [2, 4, 8], "target": 0.1}
    with pytest.raises(cbs.InputError, match=words):
        cbs.find_ramp(**study | changes)


@pytest.mark.slow
def test_a_factory_on_optaxs_schedules_gets_the_named_optimizers_result():
    def factory(learning_rate, total_steps):
        return optax.adam(optax.cosine_decay_schedule(learning_rate, total_steps))

    study = {"batch_sizes": [4, 8, 16, 32, 64], "fixed_examples": 1920, "lr_scaling": "none"}
    study |= {"learning_rates": 0.05, "statistics": False, "timing": False}
    own, named = (cbs.find_ramp(regression(), x, **study).groups[0] for x in (factory, "adam"))
    assert (own.ramp, own.steps) == (named.ramp, named.steps)
    assert own.loss == pytest.approx(named.loss, rel=0.01)
