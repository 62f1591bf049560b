import dataclasses
import json
from pathlib import Path

import numpy as np
import optax
import pytest

import cbs_jax as cbs
from cbs_jax.analysis.ramp_shapes import RampShape, early_growth, ramp_of
from cbs_jax.analysis.ramps import FoundRamp
from cbs_jax.core.curves import Estimate
from cbs_jax.core.objective import FixedData
from cbs_jax.core.scaling import RateGrid
from cbs_jax.study.ramp import _replace_file
from cbs_jax.study.ramp_search import Baseline, RampSearch, Scope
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


@pytest.mark.parametrize("seed", range(10))
def test_a_shape_grows_through_the_given_sizes_and_takes_the_steps_of_its_typical_one(seed):
    rng = np.random.default_rng(seed)
    shape, typical = RampShape(*rng.uniform(0.1, 0.5, 3)), rng.uniform(10, 100)
    ramp = ramp_of(shape, SIZES, examples := int(rng.integers(50_000, 10**6)), typical)
    _, sizes, factors = np.transpose(ramp.stages)
    assert (np.diff(sizes) > 0).all()
    assert set(sizes) <= set(SIZES)
    assert factors == pytest.approx((sizes / typical) ** shape.rate_power, rel=0.005)
    assert ramp.steps_within(examples) == pytest.approx(examples / typical, rel=0.05)
    assert 0 <= examples - ramp.examples_at(ramp.steps_within(examples)) < sizes[0]
    assert tuple(ramp.by_step.values()) == ramp.stages


@pytest.mark.parametrize("power", [0.5, 0.8])
def test_the_growth_is_half_that_of_the_critical_size_in_the_curves(power):
    least, curves = np.geomspace(10, 10**6, 300), {}
    for size in np.unique(np.geomspace(1, 4000, 60).astype(int)):
        examples = least * (1 + size / (1000 * (least / 10**6) ** power))
        curves[size] = examples / size, least**-0.3
    assert early_growth(curves, 10**6) == pytest.approx(power / 2, abs=0.03)


def test_it_chooses_on_the_first_seeds_and_measures_on_fresh_ones_until_it_is_bracketed():
    def loss(spec):
        """A ramp does as well as a constant 6, and every best rate is 0.4."""
        size, rate = 6 if spec.ramp else spec.batch_size, spec.learning_rate
        return 1 + 0.01 * size + np.log(rate / 0.4) ** 2

    def outcome(spec):
        return ended_at(spec.batch_size, loss(spec), spec.learning_rate, spec.seed)

    scope = Scope(SIZES, SIZES[1:], [0, 1], [7, 8], has_factors=True)
    series = Series(FixedData(10**5), rate_at=lambda size: 1, grid=RateGrid((1,)))
    strategy = RampSearch(series, scope, Baseline(30, 10**5, 0.3, {8: 0.1, 64: 0.2}), id).search()
    asked, runs = [], None
    with pytest.raises(StopIteration) as end:  # noqa: PT012
        while True:
            asked += (wanted := strategy.send(runs))
            runs = {x: dataclasses.replace(outcome(x), ramp=x.ramp) for x in wanted}
    fresh = [x for x in asked if x.seed > 1]
    assert {x._replace(seed=0) for x in fresh if x.ramp} == {end.value.value}
    assert {x.batch_size for x in fresh if not x.ramp} == {4, 8, 16, 32, 64}
    assert all(x.learning_rate == pytest.approx(0.4, rel=0.01) for x in fresh)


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
    assert all(x.ramp or x.seed >= 1000 for x in runs if x.run_id not in scanned)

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
    # Only the seeds that chose it are left out, and only for that optimizer.
    result = cbs.load("out")
    others = [dataclasses.replace(x, optimizer="other", seed=x.seed - 1000) for x in own]
    assert len(with_runs(result, runs + others).ramps) == 2
    page = Path("out/report.html").read_text()
    for text in page, cli("fit", "out")[1], str(cbs.load("out")):
        assert ("Use this ramp" in text, "Use batch size" in text) == (True, False)

    assert "a ramp from" in repr(result)
    assert (result.to_frame()["ramp"].notna().all(), len(result.to_frame("ramps"))) == (True, 1)
    coarser = cbs.fit("out", multiple_of=64)
    assert ("Use this ramp" in str(coarser), "no multiples of 64" in str(coarser)) == (False, True)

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
        (
            {
                "optimizers": lambda total_steps: optax.sgd(
                    optax.cosine_decay_schedule(1, total_steps)
                )
            },
            "traced batch_size or total_steps",
        ),
    ],
)
def test_a_search_that_could_not_find_a_ramp_is_refused(changes, words):
    study = {"problem": regression(), "optimizers": "sgd", "batch_sizes": [2, 4, 8], "target": 0.1}
    with pytest.raises(cbs.InputError, match=words):
        cbs.find_ramp(**study | changes)
