import json
import math
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import cbs_jax as cbs
from tests.laws.tables import loss_table, theorem_loss
from tests.planning.curves import SIZES, fastest_size, hours_at, runs, steps_at, timings


def setups_of(source=None, **options):
    (answer,) = cbs.plan(source or runs(), **{"step_times": timings()} | options).groups
    return answer.setups


def words(result):
    return " ".join(str(result).split())


def test_each_setup_is_the_fastest_by_the_closed_form():
    found = setups_of(price=2.5)
    assert [setup.devices for setup in found] == [1, 8, 64]
    for setup in found:
        hours = hours_at(setup.batch_size, setup.devices)
        assert hours < 1.02 * hours_at(fastest_size(setup.devices), setup.devices)
        assert setup.steps == pytest.approx(steps_at(setup.batch_size), rel=0.04)
        assert setup.examples == setup.steps * setup.batch_size
        assert setup.hours_interval[0] < hours < setup.hours_interval[1] < 1.4 * hours
        assert setup.cost == pytest.approx(2.5 * setup.devices * hours, rel=0.04)
        assert setup.learning_rate == pytest.approx(1e-4 * setup.batch_size**0.5, rel=1e-3)


@pytest.mark.parametrize("seed", range(12))
def test_every_setup_divides_evenly_and_fits(seed):
    rng = np.random.default_rng(seed)
    counts = sorted({*rng.integers(1, 50, 3).tolist()})
    timed = sorted({*rng.integers(1, 100, 3).tolist()})
    memory, multiple = int(rng.integers(1, 120)), int(rng.choice([1, 2, 5]))
    table = timings(counts[1:] or counts, timed)
    options = {"device_counts": counts, "microbatch_size": memory, "multiple_of": multiple}
    found = setups_of(step_times=table, **options)
    assert [setup.devices for setup in found] == counts
    for setup in found:
        assert setup.batch_size == setup.devices * setup.microbatch_size * setup.accumulation
        assert setup.microbatch_size <= min(memory, timed[-1] if setup.hours else memory)
        assert setup.batch_size % multiple == 0
        assert SIZES[0] <= setup.batch_size <= SIZES[-1]


def test_accumulation_pays_for_the_sync_once():
    (setup,) = setups_of(device_counts=8, microbatch_size=4)
    assert (setup.microbatch_size, setup.accumulation > 4) == (4, True)
    assert setup.hours == pytest.approx(hours_at(setup.batch_size, 8), rel=0.04)


def test_more_devices_stop_paying_where_time_and_cost_are_least_together():
    counts = [1, 4, 16, 64, 256]
    plan = cbs.plan(runs(), step_times=timings(counts))
    best = min(counts, key=lambda n: n * hours_at(fastest_size(n), n) ** 2)
    assert plan.decisions[0].setup.devices == best == 16
    assert "More devices stop paying at 16: 64 would save" in words(plan)


def test_a_deadline_takes_the_cheapest_setup_that_meets_it():
    assert hours_at(fastest_size(1), 1) > 2 > hours_at(fastest_size(8), 8) > 0.5
    for deadline, devices in {"10h": 1, "2h": 8, "30m": 64}.items():
        plan = cbs.plan(runs(), step_times=timings(), deadline=deadline)
        assert plan.decisions[0].setup.devices == devices

    late = cbs.plan(runs(), step_times=timings(), deadline="5m")
    assert late.decisions[0].setup is None
    assert "No set-up meets the deadline of 5 minutes. The fastest, adam" in words(late)
    with pytest.raises(cbs.InputError, match="No set-up meets the deadline"):
        late.export("megatron")


def test_timings_do_not_carry_to_other_counts_or_larger_microbatches():
    plan = cbs.plan(runs(), step_times=timings([8], [2, 4]), device_counts=[8, 16])
    timed, untimed = plan.groups[0].setups
    assert timed.microbatch_size <= 4
    assert (untimed.hours, untimed.cost, untimed.batch_size % 16) == (None, None, 0)
    assert "For hours on 16 devices, time a micro-batch of" in words(plan)
    assert words(plan).count("Give --step-times") == 1


def test_a_larger_run_needs_more_data_at_a_size_beyond_its_best():
    scale = {"parameters": 1e7, "examples": 1e7}
    plan = cbs.plan(loss_table(noise=1e-4), step_times=timings([1, 256], [2, 8, 32]), **scale)
    few, many = plan.groups[0].setups
    least = theorem_loss(1e7, 1e7, 1e7**0.5 / 10)
    assert few.examples == pytest.approx(1e7, rel=0.2)
    assert many.examples > 1.3e7
    for setup in few, many:
        reached = theorem_loss(1e7, setup.examples, setup.batch_size)
        assert theorem_loss(1e7, 1.3e7, 360) < reached < least + 1e-3


def test_a_fixed_budget_is_planned_to_its_least_loss():
    table = loss_table(models=[1e6], budgets=[4e5, 1.6e6])
    plan = cbs.plan(table, step_times=timings([32], [2, 8, 32]))
    (setup,) = plan.groups[-1].setups
    reached = theorem_loss(1e6, setup.examples, setup.batch_size)
    assert setup.batch_size >= 256
    assert reached == pytest.approx(theorem_loss(1e6, 1.6e6, 128), abs=0.003)


def with_times(seconds):
    return [run | {"seconds": run["steps"] * seconds(run["batch_size"])} for run in runs()]


def test_use_is_never_slower_than_a_smaller_size():
    (free,) = cbs.fit(runs()).groups
    (saturated,) = cbs.fit(with_times(lambda size: 0.01 * size)).groups
    (idle,) = cbs.fit(with_times(lambda size: 0.2)).groups
    assert saturated.use["batch_size"] <= 32 < free.use["batch_size"] == idle.use["batch_size"]
    assert saturated.recommended == free.recommended
    assert "more devices could use it" in " ".join(saturated.caveats)


def test_times_in_which_more_work_is_quicker_do_not_lower_the_size():
    (free,) = cbs.fit(runs()).groups
    lucky = with_times(lambda size: (0.2 + 0.001 * size) / (4 if size == 32 else 1))
    (answer,) = cbs.fit(lucky).groups
    assert answer.use == free.use


def test_a_tables_own_times_serve_the_devices_that_they_were_taken_on():
    table = [x | {"num_gpus": 8} for x in with_times(lambda size: 0.2 + 0.01 * size / 8)]
    timed, other = cbs.plan(table, device_counts=[8, 64], devices=1).groups[0].setups
    assert timed.hours == pytest.approx(hours_at(fastest_size(8), 8), rel=0.05)
    assert other.hours is None


def changed(**values):
    return [timings([8])[0] | values, *timings([8])[1:]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device_counts": 5000}, "divides over 5,?000 devices. Give another"),
        ({"device_counts": 16, "deadline": "1h"}, "needs hours. For hours on 16 devices, time"),
        ({"step_times": None, "deadline": "1h"}, "needs hours.* give --device-counts"),
        ({"step_times": changed(microbatch_size=32, seconds_per_step=3)}, "takes both 0.52 and 3"),
        ({"step_times": changed(seconds_per_step=9)}, "takes 9 seconds, and .* only 0.52"),
        ({"step_times": changed(seconds_per_step=-1)}, "above 0"),
        ({"step_times": changed(seconds_in_sync=5)}, "give a part of"),
        ({"step_times": changed(devices=None)}, "in every row"),
        ({"step_times": changed(batch_size=7)}, "not devices ×"),
        ({"step_times": [{"devices": 1, "seconds_per_step": 1}]}, "no column microbatch_size"),
        ({"step_times": [x | {"gpu": y} for x in timings() for y in "AB"]}, "keep only its rows"),
        ({"device_counts": 0}, "device.counts"),
        ({"price": -1}, "price"),
        ({"deadline": "soon"}, "deadline"),
        ({"microbatch_size": 0.5}, "microbatch.size"),
    ],
)
def test_what_cannot_be_planned_names_its_cure(options, message):
    with pytest.raises(cbs.InputError, match=message):
        cbs.plan(runs(), **{"step_times": timings()} | options)


def test_timings_of_a_small_model_do_not_serve_a_large_one():
    table = [timing | {"parameters": 4e6} for timing in timings()]
    with pytest.raises(cbs.InputError, match="do not carry to one with 1e8"):
        cbs.plan(loss_table(), parameters=1e8, examples=1e7, step_times=table)


@pytest.mark.parametrize(
    "text",
    [
        "devices,microbatch_size,seconds_per_step\n8,4,0.24\n8,256,2.76\n",
        "Our cluster\n\nGPUs;Micro batch size;Seconds per step\n8;4;0,24\n;;\n8;256;2,76\n",
        "devices\tmicrobatch_size\tseconds_per_step\n8\t256\t2.76\n8\t4\t0.24\n8\t512\tOOM\n",
    ],
)
def test_a_table_of_times_is_read_as_people_save_it(text, tmp_path):
    (tmp_path / "times.csv").write_text(text)
    clean = {"devices": [8, 8], "microbatch_size": [4, 256], "seconds_per_step": [0.24, 2.76]}
    ((found,), (expected,)) = (setups_of(step_times=x) for x in (tmp_path / "times.csv", clean))
    assert (found.batch_size, found.hours) == (expected.batch_size, pytest.approx(expected.hours))


def test_the_callbacks_logs_give_step_times(tmp_path):
    for timing in timings([8]):
        size = timing["microbatch_size"]
        line = timing | {"step": 50, "loss": 2.0, "accumulation": 1, "global_batch_size": 8 * size}
        del line["seconds_in_sync"]
        (tmp_path / f"run{size}").mkdir()
        (tmp_path / f"run{size}/cbs_jax-1.jsonl").write_text(json.dumps(line) + "\n")
    (setup,) = setups_of(step_times=tmp_path)
    assert setup.hours == pytest.approx(hours_at(fastest_size(8), 8), rel=0.05)


def test_the_command_its_json_and_its_page_agree(cli, tmp_path):
    pd.DataFrame(runs("<b>adam")).to_csv("runs.csv", index=False)
    pd.DataFrame(timings()).to_csv("times.csv", index=False)
    command = "plan", "runs.csv", "--step-times", "times.csv", "--device-counts", "8,64"
    code, out, _ = cli(*command, "--price", 2, "--json", "--out", "page")
    document = json.loads(out)
    setup = document["decisions"][0]["setup"]
    assert (code, document["winner"], document["groups"][0]["setups"][1]) == (0, None, setup)
    assert math.isclose(setup["cost"], 2 * setup["device_hours"])
    assert json.loads((tmp_path / "page/plan.json").read_text()) == document

    headline = f"on 64 devices, with batch size {setup['batch_size']},"
    page = (tmp_path / "page/report.html").read_text()
    assert headline in cli(*command)[1]
    assert page.index(headline) < page.index("<figure") < page.index("--global-batch-size")
    assert "<b>adam" not in page
    assert cli(*command, "--export", "Megatron")[1].startswith("# <b>adam")


def test_planning_imports_no_jax():
    program = f"""
import sys, cbs_jax
print(cbs_jax.plan({runs()!r}, step_times={timings()!r}).export("optax"))
assert not {{"jax", "matplotlib"}} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_without_timings_the_most_devices_that_waste_no_data_are_chosen():
    plan = cbs.plan(runs(), device_counts=[8, 32, 64, 4096], overhead=0.08)
    assert 32 <= plan.groups[0].recommended.value < 64
    assert plan.decisions[0].setup.devices == 32
    assert "On 4,096 devices, even the smallest batch is beyond" in words(plan)
