"""Ladders that choose their own rungs, for a trainer whose every loss has a closed form."""

import json
import math
from pathlib import Path

import numpy as np
import pytest

import cbs_jax as cbs
from tests.laws.tables import best_rate, theorem_loss, true_limit
from tests.problems import regression
from tests.study.test_one_answer import problem

LENGTH = 16
RUN = {"model_sizes": [8, 16, 64], "parameters": 1e7, "learning_rates": 1e-3}


def loss_of(parameters, examples, size, rate):
    off = math.log(rate / best_rate(parameters, examples, size))
    return theorem_loss(parameters, examples * math.exp(-0.25 * off**2), size)


class Trainer:
    """It keeps its own account of the parameters × examples that it was asked for."""

    def __init__(self, noise=2e-4):
        self.noise, self.costs = noise, []

    def family(self, width):
        def train(trial):
            parameters, examples = 2500 * width**2, trial.batch_size * trial.max_steps
            self.costs.append(parameters * examples)
            rng = np.random.default_rng([trial.seed, width, examples, trial.batch_size])
            loss = loss_of(parameters, examples, trial.batch_size, trial.learning_rate)
            yield {
                "step": trial.max_steps,
                "loss": loss + self.noise * rng.normal(),
                "parameters": parameters,
                "examples": examples,
                "tokens": LENGTH * examples,
            }

        return train


def test_a_twentieth_of_the_run_gives_a_setting_that_wastes_little(tmp_path, no_page):
    trainer = Trainer()
    found = cbs.ladder(trainer.family, **RUN, tokens=LENGTH * 1e8, out=tmp_path)
    assert found.spent == pytest.approx(sum(trainer.costs) / 1e15)
    assert 0 < found.spent <= 0.05
    (answer,) = found.groups
    size, rate = answer.use["batch_size"], answer.use["learning_rate"]
    assert loss_of(1e7, 1e8, size, rate) < theorem_loss(1e7, 1e8 / 1.35, 860)
    assert size > 0.4 * true_limit(1e8)
    assert answer.recommended.interval[0] < true_limit(1e8) < answer.recommended.interval[1]

    started = len(trainer.costs)
    assert cbs.load(tmp_path).to_dict() == found.to_dict()
    assert cbs.plan(tmp_path).groups[0].use == answer.use
    again = cbs.ladder(trainer.family, **RUN, tokens=LENGTH * 1e8, out=tmp_path)
    assert (again.to_dict(), len(trainer.costs)) == (found.to_dict(), started)


@pytest.mark.parametrize("seed", range(4))
def test_it_never_spends_more_than_its_share(seed):
    rng, trainer = np.random.default_rng(seed), Trainer(noise=2e-3)
    spend, examples = 10 ** rng.uniform(-3, -1), 10 ** rng.uniform(6, 8)
    options = {"learning_rates": 10 ** rng.uniform(-6, 0), "seeds": 1 + seed % 2, "spend": spend}
    options["hyperparameters"] = {"decay": [0, 1][: 1 + seed // 2]}
    found = cbs.ladder(trainer.family, **RUN | options, examples=examples)
    assert found.spent == pytest.approx(sum(trainer.costs) / (1e7 * examples))
    assert 0 < found.spent <= spend


def test_it_stops_once_a_rung_leaves_the_decision_as_it_was():
    found = cbs.ladder(Trainer(noise=0).family, **RUN, examples=1e9, spend=1)
    assert found.spent < 0.25
    assert len(found.groups[0].sweeps) == 2


def test_a_dry_run_trains_nothing_and_says_what_would_repeat(tmp_path):
    study = {"model_sizes": [4, 16], "parameters": 16, "examples": 1e6, "out": tmp_path / "out"}
    found = cbs.ladder(lambda size: regression(d=size), "sgd", **study, dry_run=True)
    plan = found.to_dict()["plan"]
    assert (found.runs, (tmp_path / "out").exists()) == ([], False)
    assert sum(rung["share"] for rung in plan["rungs"]) == pytest.approx(0.05)
    assert "A rung would repeat" in str(found)
    assert "The larger run would repeat" in str(found)
    dearer = cbs.ladder(lambda size: regression(d=size), "sgd", **study, dry_run=True, spend=0.5)
    assert 1 < dearer.settings["plan"]["interval_factor"] < plan["interval_factor"]


def test_a_trainer_that_does_not_say_its_size_is_stopped_after_one_short_run():
    steps = []

    def train(trial):
        steps.append(trial.max_steps)
        yield trial.max_steps, 1.0

    with pytest.raises(cbs.InputError, match="does not say how large"):
        cbs.ladder(lambda size: train, **RUN, examples=1e8)
    assert steps == [20]


def test_a_queued_ladder_keeps_to_its_share_in_a_few_rounds(cli, no_page):
    words = "train {model_size} {batch_size} {learning_rate} {max_steps}"
    flags = "--model-sizes 8,16 --parameters 1e7 --examples 1e8 --lr 0.03 --queue --out out --json"
    cost = 0
    for _ in range(7):
        found = json.loads(cli("ladder", "--command", f"echo {words}", *flags.split())[1])
        for run in found["next"]:
            width, size, rate, steps = map(float, run["command"][-4:])
            parameters = int(2500 * width**2)
            cost += parameters * size * steps
            loss = loss_of(parameters, size * steps, size, rate)
            report = {"step": int(steps), "loss": loss, "parameters": parameters}
            Path(run["log"]).write_text(json.dumps(report) + "\n")
    assert found["finished"]
    assert found["spent"] == pytest.approx(cost / 1e15)
    assert found["spent"] <= 0.05
    assert 0.4 < found["groups"][0]["use"]["batch_size"] / true_limit(1e8) < 1.2


@pytest.mark.slow
def test_a_problems_ladder_counts_every_example(no_page):
    study = {"model_sizes": [6, 12], "parameters": 120, "examples": 2e5}
    found = cbs.ladder(problem, "sgd(lr=0.1)", **study)
    trained = sum(x.sweeps[0].parameters * run.sfo for x in found.evidence.parts for run in x.runs)
    assert trained / (120 * 2e5) == pytest.approx(found.spent)
    assert found.spent <= 0.05
    assert "passes over the training data" in " ".join(found.groups[0].caveats)


@pytest.mark.filterwarnings("ignore:.*The trainer raised")
def test_failed_runs_are_paid_for_and_a_repeat_spends_nothing(tmp_path, no_page):
    trainer = Trainer()

    def family(width):
        def train(trial):
            (report,) = trainer.family(width)(trial)
            if len(trainer.costs) % 5 == 0:
                raise RuntimeError("the node went down")
            yield report

        return train

    found = cbs.ladder(family, **RUN, examples=1e8, out=tmp_path)
    assert found.spent == pytest.approx(sum(trainer.costs) / 1e15)
    assert cbs.ladder(family, **RUN, examples=1e8, out=tmp_path).to_dict() == found.to_dict()
    assert found.spent == pytest.approx(sum(trainer.costs) / 1e15)


def test_it_spends_no_more_after_a_rung_that_only_diverged():
    examples = []

    def train(trial):
        examples.append(trial.batch_size * trial.max_steps)
        yield trial.max_steps, math.nan

    with pytest.raises(cbs.InputError, match="every run of a rung diverged"):
        cbs.ladder(lambda size: train, examples=1e8, learning_rates=0.1)
    assert sum(examples) < 0.003 * 1e8
