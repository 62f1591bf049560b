"""Holds today's code to what the release c7dba48 offered, computed and wrote."""

import json
import math
import re
import shutil
from pathlib import Path

import pytest

import cbs_jax as cbs
from cbs_jax.store.checkpoints import Checkpoints
from tests.folders import studies

RECORDED = Path(studies.__file__).with_name("c7dba48")
RESULTS = json.loads((RECORDED / "results.json").read_text())
# These describe the machine, or are sentences, whose wording is free to change.
IGNORED = {"plan", "folder", "summary", "label", "recommendation", "verdict", "accuracy"}
IGNORED |= {"meanings", "caveats", "next_batch_sizes"}
# These now default to None, which stands for a folder's own value, or else for that one.
NONE_BY_DEFAULT = {
    f"KEYWORD_ONLY {x}"
    for x in (
        "target",
        "stopping_rule='full'",
        "num_classes=10",
        "overhead=0.2",
        "seeds=3",
        "lr_scaling='none'",
    )
} | {f"POSITIONAL_OR_KEYWORD {x}" for x in ("problem", "optimizers")}


def assert_includes(found, recorded, path=""):
    """Everything that was recorded is there, with the same value up to rounding."""
    if isinstance(recorded, dict):
        assert found.keys() >= recorded.keys(), path
        path += " of a pilot" * ("pilot_batch" in recorded)
        for key in recorded.keys() - IGNORED:
            value = recorded.get(key.removesuffix("_interval"))
            if key.endswith("_interval") and recorded[key] is None and value is not None:
                # The release gave no interval from so few runs. Today's must hold its answer.
                low, high = found[key]
                assert low <= value <= (high or math.inf), f"{path}.{key}"
            else:
                assert_includes(found[key], recorded[key], f"{path}.{key}")
    elif isinstance(recorded, list):
        assert len(found) == len(recorded), path
        for index, pair in enumerate(zip(found, recorded, strict=True)):
            assert_includes(*pair, f"{path}[{index}]")
    elif re.search(r"\.(recommended|b_star)(_interval\[.\])?$", path) and "pilot" in path:
        # The release rounded a pilot's sizes to the nearest. Today a limit is rounded down.
        assert abs(found - recorded) <= 1, path
    else:
        expected = pytest.approx(recorded, rel=0.01) if type(recorded) is float else recorded
        assert found == expected, path


# Under another JAX than the folder's, the code is traced differently.
@pytest.mark.filterwarnings("ignore:cannot tell whether the code")
@pytest.mark.parametrize("name", RESULTS)
def test_a_released_folder_goes_on_to_the_released_result(name, tmp_path, no_page, monkeypatch):
    folder = shutil.copytree(RECORDED / name, tmp_path / name)
    assert cbs.load(folder).runs
    loaded, load = [], Checkpoints.load

    def watched(self, run_id, like):
        state = load(self, run_id, like)
        loaded.extend([run_id] * (state is not None))
        return state

    monkeypatch.setattr(Checkpoints, "load", watched)
    assert_includes(json.loads(json.dumps(studies.study(name, folder).to_dict())), RESULTS[name])
    going_on = {run.run_id for run in cbs.load(RECORDED / name).runs if run.status == "running"}
    assert going_on & {x.name for x in (RECORDED / name).glob("checkpoints/*")} <= set(loaded)


def test_an_estimate_from_scratch_is_the_released_one():
    assert_includes(studies.study("estimate", None).to_dict(), RESULTS["estimate"])


def test_every_flag_and_argument_is_still_there():
    today = studies.surface()
    for name, recorded in json.loads((RECORDED / "surface.json").read_text()).items():
        if name.startswith("cbs-jax"):  # Nobody types the name of a positional argument.
            recorded = [x for x in recorded if x.startswith("-")]
        now = {x.removesuffix("=None") for x in today[name]}
        assert all(x.partition("=")[0] in now for x in set(recorded) - set(today[name])), name
        assert set(recorded) - set(today[name]) <= NONE_BY_DEFAULT, name
        positional = [x for x in recorded if x.startswith("POSITIONAL")]
        first = today[name][: len(positional)]
        assert all(x in (old, f"{old}=None") for x, old in zip(first, positional, strict=True)), (
            name
        )
