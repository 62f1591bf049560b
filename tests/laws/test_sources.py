"""What `extrapolate` reads, prints and writes."""

import functools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import cbs_jax as cbs
from tests.laws.tables import loss_table, steps_table

LOSSES, STEPS = pd.DataFrame(loss_table()), pd.DataFrame(steps_table())
WITH_STEPS = LOSSES.assign(steps=LOSSES.examples // LOSSES.batch_size)
WANTED = {"parameters": 4e7, "examples": 1e8}


def test_a_table_in_tokens_with_its_own_names_and_a_name_for_each_model():
    table = LOSSES.rename(columns={"parameters": "N", "examples": "D"}).assign(
        D=lambda x: 512 * x.D, seq_len=512, model=lambda x: x.N.map({1e6: "tiny", 4e6: "small"})
    )
    columns = {"parameters_column": "N", "tokens_column": "D"}
    (group,) = cbs.extrapolate(table, **WANTED, **columns).groups
    assert (group.scale.data, group.b_star.value) == (512e8, pytest.approx(1000, rel=0.03))
    assert "(786,432 tokens)" in group.recommendation
    with pytest.raises(cbs.InputError, match="how many parameters"):
        cbs.extrapolate(table[table.N == 1e6], **WANTED, tokens_column="D")
    table = table.rename(columns={"final_loss": "c4"})
    found = cbs.extrapolate(table, **WANTED, **columns, final_loss_column="c4")
    assert found.groups[0].b_star == group.b_star
    assert any("'small', 'tiny' are taken to be sizes of one family" in x for x in found.notes)
    apart = cbs.extrapolate(table, **WANTED, **columns, final_loss_column="c4", by="model")
    assert [x.label for x in apart.groups] == ["tiny", "small"]


@pytest.mark.parametrize("table", [LOSSES, STEPS])
def test_a_sweep_in_several_tables_is_one_and_a_copy_counts_once(table):
    small = table.batch_size < 64
    parts = (x for x in (table[small], table[~small], table.copy()))
    whole, joined = (cbs.extrapolate(x, parameters=1e9, examples=1e7) for x in (table, parts))
    assert joined.to_dict()["groups"] == whole.to_dict()["groups"]


def test_one_groups_targets_do_not_change_how_anothers_data_is_read():
    adam = STEPS.assign(examples=STEPS.parameters / 50, optimizer="adam")
    sgd = pd.concat([adam, adam.assign(target=1.0)]).assign(optimizer="sgd")
    alone, both = (cbs.extrapolate(x, examples=1e7) for x in (adam, pd.concat([adam, sgd[:48]])))
    assert both.groups[0].recommended == alone.groups[0].recommended
    with pytest.raises(cbs.InputError, match="one value of its own"):
        cbs.extrapolate(sgd, examples=1e7, examples_column="examples")


def test_steps_take_their_data_from_a_column_that_the_sizes_share():
    stated = STEPS.drop(columns="target").assign(tokens=20 * STEPS.parameters)
    (group,) = cbs.extrapolate(stated, parameters=1.6e9, tokens=3.2e10).groups
    assert group.b_crit.value == pytest.approx(4000, rel=0.1)
    consumed = STEPS.assign(examples=(STEPS.batch_size * STEPS.steps).round())
    (group,) = cbs.extrapolate(consumed, examples=1.6e7).groups
    assert group.b_crit.value == pytest.approx(4000, rel=0.03)


def test_each_optimizer_has_its_own_law_or_its_own_reason():
    doubled = LOSSES.assign(batch_size=2 * LOSSES.batch_size, optimizer="muon")
    table = pd.concat(
        [LOSSES.assign(optimizer="adam"), doubled, LOSSES[:2].assign(optimizer="sgd")]
    )
    adam, muon, sgd = cbs.extrapolate(table, **WANTED).groups
    assert muon.b_star.value / adam.b_star.value == pytest.approx(2, rel=0.02)
    assert (sgd.use, "add sizes" in sgd.recommendation) == (None, True)


@pytest.mark.parametrize(
    ("sources", "words"),
    [
        ([LOSSES, STEPS], "give one kind"),
        ([LOSSES, LOSSES[:30].drop(columns="parameters")], "only some sweeps"),
        ([LOSSES, LOSSES.assign(seq_len=8)], "tokens of an example"),
        (LOSSES.assign(parameters=[None, *LOSSES.parameters[1:]]), "give it for every run"),
        ([LOSSES, LOSSES.assign(final_loss=LOSSES.final_loss + 1)], "different results"),
        (LOSSES.rename(columns={"parameters": "N"}), "differ in 'N'"),
        (STEPS.rename(columns={"parameters": "N"}), "differ in 'N'"),
        (STEPS.assign(parameters=1e6).rename(columns={"target": "goal"}), "differ in 'goal'"),
        (LOSSES.rename(columns={"final_loss": "loss"}), "--final-loss-column"),
        (WITH_STEPS.rename(columns={"final_loss": "c4"}), "--final-loss-column"),
        (LOSSES.assign(examples=LOSSES.examples / 1000), "under a batch"),
        (WITH_STEPS.assign(batch_size=16 * LOSSES.batch_size), "far from the steps"),
        (LOSSES.assign(parameters="1B"), "not a number"),
        (LOSSES[LOSSES.examples == 1e5].drop(columns="examples"), "how much data"),
        (pd.DataFrame(loss_table(range(1, 202), [1e5])), "the limit is 200"),
    ],
)
def test_tables_that_cannot_be_joined_are_refused(sources, words):
    with pytest.raises(cbs.InputError, match=words):
        cbs.extrapolate(sources, **WANTED)


def test_scans_to_several_targets_and_their_folders(tmp_path, no_page):
    def scan(examples):
        def train(trial):
            needed = examples / trial.batch_size * (1 + trial.batch_size / (examples**0.5 / 4))
            yield from (
                (step, needed / step) for step in np.unique(np.geomspace(1, 1e6, 800).astype(int))
            )

        options = {"batch_sizes": [1, 4, 16, 64, 256], "target": 1, "max_steps": 10**6}
        return cbs.scan(train, **options, multiple_of=7, out=tmp_path / str(examples))

    scans = [scan(examples) for examples in (4000, 16_000, 64_000)]
    (group,) = cbs.extrapolate(scans, examples=1e6).groups
    assert group.b_crit.value == pytest.approx(250, rel=0.1)
    assert group.use["batch_size"] % 7 == 0
    (same,) = cbs.extrapolate([tmp_path, tmp_path / "4000"], examples=1e6).groups
    assert (len(same.sweeps), same.b_crit.value) == (3, pytest.approx(group.b_crit.value))
    with pytest.raises(cbs.InputError, match="whose page would be lost"):
        cbs.extrapolate(scans, examples=1e6, out=tmp_path / "4000")
    shutil.copytree(Path(__file__).parents[1] / "folders/format-1", tmp_path / "other")
    with pytest.raises(cbs.InputError, match="some scans watch"):
        cbs.extrapolate(tmp_path, examples=1e6)


@pytest.mark.slow
def test_the_command_prints_the_law_and_writes_a_page_that_leads_with_the_prediction(cli):
    LOSSES.assign(optimizer="<b>$x$").to_csv("runs.csv", index=False)
    arguments = "extrapolate", "runs.csv", "--parameters", "4e7", "--examples", "1e8"
    code, out, _ = cli(*arguments, "--details", "--out", "page")
    assert (code, out.splitlines()[1]) == (0, "  Use batch size 1536.")
    assert all(x in out for x in ("(examples / 1e8)^0.50", "Backtest", "regret", "median miss"))
    page = Path("page/report.html").read_text()
    assert page.index('<p class="size">1536') < page.index("<img") < page.index("Backtest")
    assert "<b>" not in page
    (group,) = json.loads(cli(*arguments, "--json")[1])["groups"]
    assert [group] == json.loads(Path("page/extrapolation.json").read_text())["groups"]
    names = "recommended", "b_star", "b_crit", "b_overhead"
    assert all(group[f"{x}_interval"][0] < group[x] < group[f"{x}_interval"][1] for x in names)
    assert cli(*arguments[:2])[0] == 2
    Path("runs.csv").rename("page/runs.csv")
    assert cli("extrapolate", "page", *arguments[2:], "--out", "page")[0] == 0
    Path("page/extrapolation.json").unlink()
    assert "would be lost" in cli("extrapolate", "page", *arguments[2:], "--out", "no/../page")[2]


def test_a_length_that_contradicts_the_tables_is_refused():
    for read in cbs.fit, functools.partial(cbs.extrapolate, **WANTED):
        with pytest.raises(cbs.InputError, match="drop --tokens-per-example"):
            read(LOSSES.assign(seq_len=8), tokens_per_example=16)


def test_the_figure_has_the_sweeps_the_law_and_the_prediction():
    found = cbs.extrapolate(LOSSES, **WANTED)
    ax = cbs.report.plot_law(found, Figure().add_subplot())
    lines = {line.get_gid(): line.get_xydata() for line in ax.lines}
    assert lines["b_star"].tolist() == [[1e8, found.groups[0].b_star.value]]
    for name in "law of b_star", "sweeps":
        np.testing.assert_allclose(lines[name][:, 1], lines[name][:, 0] ** 0.5 / 10, rtol=0.05)
    with pytest.raises(cbs.InputError, match="no such prediction"):
        cbs.report.plot_law(found, label="other")


def test_it_needs_no_jax():
    program = f"import sys, cbs_jax; cbs_jax.extrapolate({steps_table()}, parameters=1e9)"
    program = program.replace("np.float64", "") + "; assert 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
