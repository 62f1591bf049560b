import json

import jax
import numpy as np
import pytest

import cbs_jax as cbs
from cbs_jax.cli.flags import resolve
from cbs_jax.core.ramp import as_text


def sizes_by_loop(stages, steps):
    seen, sizes = 0, []
    for _ in range(steps):
        sizes.append(stages[max(start for start in stages if start <= seen)])
        seen += sizes[-1]
    return sizes


@pytest.mark.parametrize("seed", range(20))
def test_its_arithmetic_is_that_of_a_plain_loop(seed):
    rng = np.random.default_rng(seed)
    stages = {int(x): int(rng.integers(1, 40)) for x in [0, *rng.integers(300, size=6)]}
    ramp, totals = cbs.Ramp(stages), np.cumsum([0, *sizes_by_loop(stages, 400)])
    assert [ramp.examples_at(k) for k in range(401)] == totals.tolist()
    np.testing.assert_array_equal(ramp.examples_at(np.arange(401)), totals)
    within = np.searchsorted(totals, np.arange(400), "right") - 1
    assert [ramp.steps_within(n) for n in range(400)] == within.tolist()
    assert all(totals[step] == stage.examples for step, stage in ramp.by_step.items())


def test_examples_are_counted_under_jit_beyond_32_bits():
    ramp = cbs.Ramp({0: 2**10, 2**35: 2**20})
    assert jax.jit(ramp.examples_at)(2**25 + 2**20) == 2.0**35 + 2.0**40


def test_it_comes_back_from_json_flags_and_study_files(tmp_path):
    ramp = cbs.Ramp({0: 8, 20_000: (16, 1.5)}, tokens_per_example=64)
    ramp.save(file := tmp_path / "ramp.json")
    assert (cbs.Ramp.load(file), str(cbs.Ramp.load(file))) == (ramp, str(ramp))
    assert cbs.Ramp(json.loads(file.read_text())["ramp"]) == eval(repr(ramp), {"Ramp": cbs.Ramp})
    assert cbs.Ramp(ramp.stages) == cbs.Ramp(as_text(ramp)) == ramp
    assert cbs.Ramp({"0": 8, "20000": [16, 1.5]}) == ramp
    flags = {"batch_sizes": f"4..8,{as_text(ramp)},0:8/2e4:16x1.5,{file}"}
    assert resolve(None, flags)["batch_sizes"] == [4, 8, ramp, ramp, ramp]
    study = tmp_path / "study.toml"
    study.write_text('batch_sizes = [4, "ramp.json", {0 = 8, 20000 = [16, 1.5]}]')
    assert resolve(study, {"batch_sizes": None})["batch_sizes"] == [4, ramp, ramp]


@pytest.mark.parametrize(
    ("stages", "words"),
    [
        ({}, "begin at 0"),
        ({10: 8}, "begin at 0"),
        ([{"examples": 0, "batch_size": 1}] * 2, "each other later"),
        ({"0": 1, "5": 2, "05": 3}, "each other later"),
        ("0:8/16", "write one as"),
        ({0: 0}, "batch size must be"),
        ({0: 8, 1.5: 16}, "examples must be"),
        ({0: (8, 0)}, "factor must be"),
        ({0: (8, float("nan"))}, "factor must be"),
        ({0: (8, 1, 2)}, "maps examples"),
        ([8, 16], "maps examples"),
        (8, "maps examples"),
        (dict.fromkeys(range(1001), 8), "1,000 stages"),
    ],
)
def test_bad_stages_are_refused(stages, words):
    with pytest.raises(cbs.InputError, match=words):
        cbs.Ramp(stages)


@pytest.mark.parametrize("content", ["", "{", '{"ramp": 3}', '{"a": 1}', "[" * 10**5, " " * 2**21])
def test_a_bad_file_is_named(content, tmp_path):
    (file := tmp_path / "ramp.json").write_text(content)
    with pytest.raises(cbs.InputError, match="ramp.json is not a ramp"):
        cbs.Ramp.load(file)
