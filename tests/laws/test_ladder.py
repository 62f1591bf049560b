import json
import runpy
from pathlib import Path

import numpy as np
import pytest

import cbs_jax as cbs
from cbs_jax.analysis.laws.sweeps import ScaledSweep
from cbs_jax.core.answer import Question
from cbs_jax.core.objective import FixedData
from cbs_jax.core.scaling import RateGrid
from cbs_jax.core.sweep import Scale
from cbs_jax.logs.scales import read_across_scales
from cbs_jax.study import running
from cbs_jax.study.budget_search import BudgetSearch
from cbs_jax.study.ladder import guesses_from
from cbs_jax.study.tuning import Series
from tests.laws.tables import best_rate, loss_table, theorem_loss, with_rates
from tests.made_up import ended_at
from tests.problems import regression

FAMILY = """
import numpy as np, cbs_jax as cbs
from tests.problems import squared_errors

def family(size):
    # Its features are ever weaker, so more data keeps helping.
    x = np.random.default_rng(0).normal(size=(2000, 10 * size)) / np.arange(1, 10 * size + 1) ** 0.7
    data = np.float32(x), np.float32(x.sum(1))
    init = lambda key: np.zeros(10 * size, "f")
    return cbs.Problem(init=init, example_loss=squared_errors, data=data)
"""
STUDY = """
problem = "family.py:family"
optimizer = "sgd(lr=0.5)"
lr_scaling = "tuned"
model_sizes = [6]
fixed_examples = [400, 800, 1600]
batch_sizes = "1..64"
examples = 1e4
seeds = 2
statistics = false
timing = false
out = "ladder"
"""


def test_a_search_that_starts_from_the_rungs_below_needs_fewer_runs():
    sizes, grid = [2**power for power in range(14)], RateGrid((0.1,))
    below = read_across_scales(with_rates(loss_table([1e6]))).sweeps
    sweeps = [ScaledSweep(sweep, Question()) for sweep in below]
    (guess,) = guesses_from(sweeps, Scale(1e6, 1e8), sizes).values()
    assert guess.batch_size == 1024
    assert guess.rate.rate == pytest.approx(best_rate(1e6, 1e8, 1024), rel=0.4)

    def outcome(spec):
        off = np.log(spec.learning_rate / best_rate(1e6, 1e8, spec.batch_size))
        loss = theorem_loss(1e6, 1e8 / (spec.shortened_by or 1), spec.batch_size)
        loss += 0.002 * off**2
        return ended_at(spec.batch_size, loss, spec.learning_rate, 0, spec.shortened_by)

    def runs(guess):
        study = BudgetSearch(Series(FixedData(), grid=grid), sizes, [0], 0.2, guess)
        strategy, outcomes, seen = study.search(), None, {}
        with pytest.raises(StopIteration):  # noqa: PT012
            while True:
                seen |= (outcomes := {x: outcome(x) for x in strategy.send(outcomes)})
        return len(seen), min(seen, key=lambda x: seen[x].final_loss).batch_size

    (warm, best), (cold, _) = runs(guess), runs(None)
    assert (best, warm < 0.75 * cold) == (1024, True)


@pytest.mark.slow
def test_a_ladder_stops_resumes_and_ends_with_the_prediction(cli, no_page, monkeypatch):
    Path("family.py").write_text(FAMILY)
    Path("study.toml").write_text(STUDY)
    search, starts = running.run_study, []

    def stopping(study, problem):
        starts.append(study._guesses)
        if len(starts) == 2:
            raise cbs.InputError("the power failed")
        return search(study, problem)

    monkeypatch.setattr(running, "run_study", stopping)
    assert "the power failed" in cli("ladder", "study.toml")[2]
    assert "is unfinished; repeat" in cli("extrapolate", "ladder", "--examples", "1e4")[2]
    first = {x: x.stat().st_mtime_ns for x in Path("ladder").glob("*/runs/*")}
    code, out, err = cli("ladder", "study.toml", "--json")
    assert (code, "Rung 3 of 3: 60 parameters on 1600 examples" in err) == (0, True), err
    assert first
    assert first == {x: x.stat().st_mtime_ns for x in first}
    assert [len(x) for x in starts] == [0, 1, 0, 1, 1]
    assert starts[1] == starts[3]

    found, rungs = json.loads(out), [cbs.load(x) for x in Path("ladder").glob("size-*")]
    assert found["examples_used"] == sum(run.sfo for rung in rungs for run in rung.runs)
    assert max(run.batch_size for run in cbs.load("ladder/size-6-examples-400").runs) <= 32
    (group,) = cbs.extrapolate("ladder", examples=1e4).groups
    assert found["groups"][0]["use"] == group.use
    assert all(len({run.batch_size for run in x.runs if run.seed == 1}) > 3 for x in rungs)

    study = {"model_sizes": 6, "batch_sizes": [1, 2, 4], "fixed_examples": [2000, 4000]}
    options = {
        "lr_scaling": "tuned",
        "statistics": False,
        "timing": False,
        "out": "ladder",
        "time_limit": 1e-6,
    }
    family = runpy.run_path("family.py")["family"]
    stopped = cbs.ladder(family, "sgd(lr=0.5)", examples=1e4, **study, **options)
    assert (stopped.finished, stopped.groups) == (False, ())
    with pytest.raises(cbs.InputError, match="is unfinished; repeat it"):
        cbs.extrapolate("ladder", examples=1e4)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"parameters": None}, "give --parameters.*4 at size 4, 16 at size 16"),
        ({"spend": 0.1}, "chooses the budgets"),
        ({"paired": True, "model_sizes": [4]}, "as many"),
        ({"fixed_examples": [20, 400]}, "10 steps or more on its 20 examples"),
        (
            {"fixed_examples": None, "spend": 1e-3},
            r"cannot pay for one rung.*spend 0.00\d+ or more",
        ),
        ({"fixed_examples": None, "spend": -1}, "spend"),
        ({"fixed_examples": None, "spend": 5}, "for 5%, give 0.05"),
        ({"fixed_examples": None, "examples": None}, "give its tokens or examples"),
        ({"fixed_examples": None, "examples": None, "tokens": 1e6}, "has no tokens"),
        ({"fixed_examples": None, "statistics": True}, "statistics cost more"),
        ({"max_steps": 5}, "drop max_steps"),
        ({"lr_scaling": "lineer"}, "linear"),
        ({"family": regression()}, "a function from a size"),
        ({"family": lambda size: 1 / (size - 4)}, "size 4 failed.*ZeroDivisionError"),
        ({"family": str}, "gave a str"),
        ({"out": Path(__file__).parent}, "holds other work"),
    ],
)
def test_a_ladder_that_cannot_answer_is_refused_before_it_trains(changes, words, monkeypatch):
    monkeypatch.setattr(running, "run_study", pytest.fail)
    study = {"family": lambda size: regression(d=size), "optimizers": "sgd", "model_sizes": [4, 16]}
    study |= {
        "batch_sizes": [1, 2, 4],
        "fixed_examples": [100, 400],
        "parameters": 64,
        "examples": 1e4,
    }
    with pytest.raises(cbs.InputError, match=words):
        cbs.ladder(**study | changes)


def test_the_commands_family_is_the_transformer_by_width(cli):
    arguments = "ladder", "--data", __file__, "--context", "4", "--fixed-tokens", "1e3,4e3"
    options = "--model-sizes", "8,16", "--depth", "1", "--batch-sizes", "1..8", "--tokens", "1e5"
    counts = [2 * 256 * w + 4 * w + 12 * w * w + 3 * w for w in (8, 16)]
    assert "{:,} at size 8, {:,} at size 16".format(*counts) in cli(*arguments, *options)[2]
    assert "drop --model and --width" in cli(*arguments, *options, "--width", "8")[2]
    assert "--model-sizes" in cli(*arguments)[2]
