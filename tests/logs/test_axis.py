"""An x axis in epochs, examples or tokens, and runs that did not stop at a target."""

import pytest

import cbs_jax as cbs
from cbs_jax.errors import InputError
from cbs_jax.logs.reading import read_logs
from tests.logs.runs import BY_EPOCH, CROSSINGS, EXAMPLES, crossings, curve, epochs, notes, write


def by_epoch(name="epoch", first=0):
    return [
        {"bs": b, name: i, "loss": x} for b in CROSSINGS for i, x in enumerate(epochs(b), first)
    ]


def by_data(name, length=1):
    return [{"bs": b, name: length * b * k, "loss": x} for b in CROSSINGS for k, x in curve(b)]


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("name", ["epoch", "step"])
def test_epochs_are_converted_or_asked_about(name, first):
    assert crossings(by_epoch(name, first), examples_per_epoch=EXAMPLES) == BY_EPOCH
    with pytest.raises(InputError, match="--examples-per-epoch"):
        crossings(by_epoch(name, first))


def test_every_second_epoch_from_0_is_1_3_5():
    rows = [row for row in by_epoch() if row["epoch"] % 2]
    assert crossings(rows, examples_per_epoch=EXAMPLES) == BY_EPOCH | {128: 48}


def test_an_epoch_0_before_any_training_is_asked_about():
    rows = [{"bs": b, "epoch": 0, "loss": 20} for b in CROSSINGS] + by_epoch(first=1)
    with pytest.raises(InputError, match="--first-epoch"):
        crossings(rows, examples_per_epoch=EXAMPLES)
    assert crossings(rows, examples_per_epoch=EXAMPLES, first_epoch=1) == BY_EPOCH


def test_examples_and_tokens_are_converted_or_asked_about():
    assert crossings(by_data("samples_seen")) == CROSSINGS
    assert crossings(by_data("step"), steps_unit="examples") == CROSSINGS
    assert crossings(by_data("tokens", 8), tokens_per_example=8) == CROSSINGS
    assert crossings([row | {"seq_len": 8} for row in by_data("tokens", 8)]) == CROSSINGS
    with pytest.raises(InputError, match="--tokens-per-example"):
        crossings(by_data("tokens", 8))
    with pytest.raises(InputError, match="do not fall"):
        crossings(by_data("step"))


def test_updates_are_not_taken_for_epochs():
    rows = [{"bs": b, "step": k, "loss": x} for b in CROSSINGS for k, x in curve(b)]
    with pytest.raises(InputError, match="fall as updates do"):
        crossings(rows, examples_per_epoch=EXAMPLES)
    assert crossings([x | {"epoch": x["step"] * x["bs"] // EXAMPLES} for x in rows]) == CROSSINGS


def test_a_table_of_steps_has_units_too():
    def steps(table, **options):
        return [run.steps for run in read_logs({"bs": [16, 64]} | table, **options).runs]

    assert steps({"epochs": [8, 10]}, examples_per_epoch=EXAMPLES) == [200, 70]
    assert steps({"n": [3200, 4480], "unit": "samples"}, steps_column="n") == [200, 70]
    assert steps({"steps": [70, 70]}) == [70, 70]
    assert steps({"steps": [8, 12]}, steps_unit="updates") == [8, 12]
    with pytest.raises(InputError, match="do not fall"):
        steps({"steps": [8, 12]})


TRACKED = {"Name": list("abcd"), "State": "finished", "batch_size": [16, 64, 256, 1024]}
LOSSES = {"train_loss": [0.31, 0.42, 0.93, 1.71]}


@pytest.mark.parametrize("target", [None, 0.5])
@pytest.mark.parametrize(
    "columns",
    [
        {"_step": [6400, 1600, 400, 104]},
        {"_step": [900] * 4} | LOSSES,
        {"_step": [900, 700, 200, 150]} | LOSSES,
        {"_step": [900, 700, 200, 150], "max_steps": [900, 700, 200, 150]},
        {"_step": [6400, 3200, 400, 100], "epochs": [8, 16, 8, 8]},
        LOSSES | {"warmup": 5},
    ],
)
def test_runs_of_a_fixed_length_have_not_thereby_reached_a_target(columns, target):
    with pytest.raises(InputError, match="steps"):
        cbs.fit(TRACKED | columns, target=target)


def test_runs_of_fixed_epochs_are_a_fixed_budget_and_have_no_target():
    table = TRACKED | LOSSES | {"_step": [6400, 1600, 400, 100], "epochs": 8}
    (group,) = cbs.fit(table).to_dict()["groups"]
    assert (group["fixed_examples"], group["b_star_measured"]) == (102_400, 16)
    with pytest.raises(InputError, match="only the value that it ended with"):
        cbs.fit(table, target=0.5)


def test_runs_that_stopped_at_the_target_are_steps_to_it_and_to_no_other():
    table = TRACKED | {"_step": [900, 300, 200, 150]}
    assert crossings(table | {"loss": [0.49, 0.5, 0.48, 0.49]}, 0.5)[64] == 300
    assert crossings(table | {"target": 0.5}, 0.5)[64] == 300
    with pytest.raises(InputError, match="stopped at about 0\\.5"):
        crossings(table | {"target": 0.5}, 0.7)
    with pytest.raises(InputError, match="--loss-column 'map50'"):
        crossings(table | {"map50": [0.2, 0.4, 0.6, 0.7]}, 0.5)


def test_a_summary_is_not_taken_for_the_curve():
    rows = [{"bs": b, "step": k, "loss": x} for b in CROSSINGS for k, x in curve(b)]
    rows += [{"bs": b, "step": 1200, "train_loss": 0.9} for b in CROSSINGS]
    assert crossings(rows) == CROSSINGS
    with pytest.raises(InputError, match="only the value"):
        crossings(rows, loss_column="train_loss")


@pytest.mark.parametrize(("name", "sign"), [("mAP50", -1), ("score", -1), ("eval_accuracy", 1)])
def test_a_metric_improves_the_way_that_its_curves_go(name, sign):
    rows = [{"bs": b, "step": k, name: sign * x} for b in CROSSINGS for k, x in curve(b)]
    assert crossings(rows, sign, loss_column=name) == CROSSINGS


def test_a_metric_that_goes_both_ways_is_asked_about():
    rows = [{"bs": b, "step": k, "q": x * (b - 50)} for b in CROSSINGS for k, x in curve(b)]
    with pytest.raises(InputError, match="--higher-is-better"):
        crossings(rows, loss_column="q")


@pytest.mark.parametrize(
    "tail", ["16,30,0", "16,30,0.", "16,30,0.9", "16,3", '{"bs": 16, "step": 30, "loss": 0.']
)
def test_a_last_row_that_was_cut_is_left_out(tmp_path, tail):
    rows = [{"bs": 16, "step": 10, "loss": 0.9932}, {"bs": 16, "step": 20, "loss": 0.9871}]
    lines = rows if "{" in tail else [tuple(rows[0]), *(tuple(row.values()) for row in rows)]
    file = write(tmp_path / "log", *lines)
    file.write_text(file.read_text() + tail)
    assert (crossings(file, 0.9), "cut short" in notes(file, 0.9)) == ({}, True)


def test_a_whole_last_row_needs_no_line_end(tmp_path):
    (file := tmp_path / "log.csv").write_text("bs,step,loss\n16,10,0.99\n16,20,0.98\n16,30,0.89")
    assert crossings(file, 0.9) == {16: 30}


def test_two_splits_under_one_name_are_no_restart():
    rows = [{"bs": 16, "step": k, "loss": x} for k, x in curve(16)]
    rows += [{"bs": 16, "step": k, "loss": 0.1} for k, _ in curve(16, 50)]
    with pytest.raises(InputError, match="several values at step 50"):
        crossings(sorted(rows, key=lambda row: row["step"]))


def test_a_run_at_its_cap_has_not_reached_the_target():
    table = {"bs": [4, 16, 64], "steps": [900, 300, 100], "max_steps": 900}
    assert crossings(table, None) == {16: 300, 64: 100}


def test_what_a_restart_discarded_does_not_count():
    lost = [(10, 3), (20, 2), (30, 1.5), (40, 1.4), (45, 0.5)]
    rows = [{"bs": 8, "step": k, "loss": x} for k, x in [*lost, (40, 1.3), (50, 1.2), (60, 0.9)]]
    assert crossings(rows) == {8: 60}
