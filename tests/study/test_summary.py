import numpy as np
import pytest

import cbs_jax as cbs
from cbs_jax.results.summary import series_of
from cbs_jax.store.folder import Folder
from tests.problems import run_record


@pytest.mark.parametrize(
    ("steps", "words"),
    [
        ({4: 100, 8: 40, 16: 30}, "least at b⋆ = 8 (N = 320)."),
        (
            {4: 50, 8: 40},
            "b⋆ = 4 (N = 200), at the edge of the grid; the true minimum may lie at a smaller",
        ),
        ({4: 100, 8: 40}, "at the edge of the grid; the true minimum may lie at a larger"),
        ({4: -10, 8: 40, 16: 30}, "b = 4 ended too early to rule out"),
        ({4: -10, 8: -10}, "no batch size reached the target"),
        ({4: 1, 8: 1}, "one step met the target"),
    ],
)
def test_the_sentence(steps, words):
    runs = (run_record(b, abs(k), "reached" if k > 0 else "exhausted") for b, k in steps.items())
    (series,) = series_of(runs)
    assert words in str(series)


def test_one_lucky_seed_does_not_make_the_minimum():
    runs = [run_record(4, 10), run_record(4, 999, "exhausted", seed=1), run_record(8, 40)]
    assert series_of(runs)[0].best.batch_size == 8


def test_labels_stay_text(tmp_path):
    result = cbs.ScanResult([run_record(4, 10, optimizer="=1+1<b>\x1b[2J")], {})
    assert "&lt;b&gt;" in result._repr_html_()
    assert "<b>" not in result._repr_html_()
    assert "\x1b" not in str(result)
    Folder(tmp_path).write_table(result.runs)
    assert ",'=1+1<b>" in (tmp_path / "runs.csv").read_text()


def test_no_size_above_the_data_is_suggested():
    settings = {"problem": {"examples": 40}, "options": {"target": 0.1, "metric": "loss"}}
    (group,) = cbs.ScanResult([run_record(b, 1600 // b) for b in (4, 8, 16)], settings).fit().groups
    assert max(group.next_batch_sizes) == 32


def test_the_series_and_the_fit_name_the_same_least_size():
    settings = {"problem": {"examples": 999}, "options": {"target": 0.1, "metric": "loss"}}
    # By arithmetic means 8 is the cheaper, with 400 against 416; by geometric ones 4, with 160.
    cases = [[run_record(b, k, seed=k) for b, k in [(4, 8), (4, 200), (8, 49), (8, 51)]]]
    rng = np.random.default_rng(0)
    for _ in range(20):
        steps = {(b, s): int(rng.lognormal(8, 0.5) / b) for b in (4, 8) for s in range(4)}
        cases.append(
            [
                run_record(
                    b, min(k, 4400 // b), "exhausted" if s and k * b > 4400 else "reached", s
                )
                for (b, s), k in steps.items()
            ]
        )
    for runs in cases:
        result = cbs.ScanResult(runs, settings)
        least = result.fit().groups[0].b_star_measured.value
        assert f"b⋆ = {least} " in str(series_of(runs)[0])
    assert "b⋆ = 4 (N = 160)" in str(series_of(cases[0])[0])
