"""What every result shows: its text, its `repr`, its data frames and its JSON."""

import ast
import string
from pathlib import Path

import numpy as np
import pytest

import cbs_jax as cbs
from cbs_jax.report.caveats import SENTENCES
from cbs_jax.store.folder import Folder
from tests.laws.tables import loss_table
from tests.problems import run_record
from tests.report import scans


def scan_of(steps, **options):
    """A negative count of steps is that of a run which fell short."""
    runs = [run_record(b, abs(k), "reached" if k > 0 else "exhausted") for b, k in steps.items()]
    return scans.make_scan(runs, **options)


@pytest.mark.parametrize(
    ("steps", "words"),
    [
        ({4: 100, 8: 40, 16: 30}, "least at b⋆ = 8 (N = 320)."),
        ({4: 50, 8: 40}, "b⋆ = 4 (N = 200), at the edge of the grid"),
        ({4: -10, 8: -10}, "no batch size reached the target"),
    ],
)
def test_the_json_says_where_the_measured_examples_are_least(steps, words):
    assert words in scan_of(steps).to_dict()["series"][0]["summary"]


@pytest.mark.parametrize(
    ("steps", "words"),
    [
        ({4: 50, 8: 40}, "A smaller size may need fewer examples"),
        ({4: 100, 8: 40}, "larger ones may be efficient too"),
        ({4: -10, 8: 40, 16: 30}, "b = 4 fell short of the target"),
        ({4: 1, 8: 1}, "One step met the target"),
    ],
)
def test_the_text_says_what_the_runs_cannot_tell(steps, words):
    assert words in " ".join(str(scan_of(steps)).split())


def test_one_lucky_seed_does_not_make_the_minimum():
    runs = [run_record(4, 10), run_record(4, 999, "exhausted", seed=1), run_record(8, 40)]
    assert scans.make_scan(runs).to_dict()["series"][0]["b_star"] == 8


def test_the_series_and_the_fit_name_the_same_least_size():
    def run(size, seed, rng):
        steps, most = int(rng.lognormal(8, 0.5) / size), 4400 // size
        status = "exhausted" if seed and steps > most else "reached"
        return run_record(size, min(steps, most), status, seed)

    # By arithmetic means 8 is the cheaper, with 400 against 416; by geometric ones 4, with 160.
    skewed = [run_record(b, k, seed=k) for b, k in [(4, 8), (4, 200), (8, 49), (8, 51)]]
    assert "b⋆ = 4 (N = 160)" in scans.make_scan(skewed).to_dict()["series"][0]["summary"]
    for rng in map(np.random.default_rng, range(20)):
        found = scans.make_scan([run(b, seed, rng) for b in (4, 8) for seed in range(4)]).to_dict()
        assert found["series"][0]["b_star"] == found["groups"][0]["b_star_measured"]


def test_labels_stay_text(tmp_path):
    result = scans.make_scan([run_record(4, 10, optimizer="=1+1<b>\x1b[2J")])
    assert "&lt;b&gt;" in result._repr_html_()
    assert "<b>" not in result._repr_html_()
    assert "\x1b" not in str(result) + repr(result) + result.details()
    Folder(tmp_path).write_table(result.runs)
    assert ",'=1+1<b>" in (tmp_path / "runs.csv").read_text()


def test_no_size_above_the_data_is_suggested():
    (group,) = scan_of({b: 2**20 // b for b in (2**12, 2**13, 2**14)}).groups
    assert max(group.next_batch_sizes) == 2**15  # Of its 50,000 examples.


def test_a_repr_stays_short_however_much_there_is():
    runs = [run for i in range(20) for run in scans.make_runs(f"adam{i}", (16, 64), seeds=1)]
    scan = scans.make_scan(runs)
    predicted = cbs.extrapolate(loss_table([1e6]), examples=1e8)
    for shown in scan, scan.theory(), scan.groups[0], scan.runs[0], predicted, predicted.groups:
        assert len(repr(shown)) < 600
    assert f"use {scan.groups[0].use['batch_size']}" in repr(scan)


def test_data_frames_hold_what_the_json_does():
    scan = scans.make_scan()
    (group,), (row,) = scan.to_dict()["groups"], scan.to_frame().to_dict("records")
    assert (row["use"], row["recommended"]) == (group["use"]["batch_size"], group["recommended"])
    assert [row["recommended_low"], row["recommended_high"]] == group["recommended_interval"]
    assert list(scan.to_frame("runs")["steps"]) == [run.steps for run in scan.runs]
    assert list(scan.to_frame("steps")["K"]) == [point["steps"] for point in group["points"]]
    assert list(scan.theory().to_frame()["bound"]) == [each.bound for each in scan.theory()]
    with pytest.raises(cbs.InputError, match="did you mean 'steps'"):
        scan.to_frame("step")


def test_a_page_does_not_replace_that_of_another_study(tmp_path):
    folder = scans.save(scans.make_scan(), tmp_path)
    with pytest.raises(cbs.InputError, match="holds other work"):
        cbs.report.write_report(cbs.fit({16: 660, 64: 180, 256: 60}), folder)
    assert not (folder / "report.html").exists()


def caveats_in_the_source():
    """Each kind that the package names outright, with the values that it gives."""
    for file in Path(cbs.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            name = getattr(getattr(node, "func", None), "id", None)
            if name in ("Caveat", "NoAnswer") and isinstance(node.args[0], ast.Constant):
                kind, *values = node.args
                given = {keyword.arg for keyword in node.keywords}
                for mapping in values:
                    given |= {key.value for key in getattr(mapping, "keys", ())}
                yield kind.value, given if all(isinstance(x, ast.Dict) for x in values) else None


def test_every_caveat_has_a_sentence_and_gives_what_that_mentions():
    found = list(caveats_in_the_source())
    assert len(found) > 50
    for kind, given in found:
        fields = (field for _, field, _, _ in string.Formatter().parse(SENTENCES[kind]) if field)
        mentioned = {field.partition(".")[0] for field in fields}
        assert given is None or None in given or mentioned <= given, kind
