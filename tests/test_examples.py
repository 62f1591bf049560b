import runpy
import sys
from pathlib import Path

import pytest

import cbs_jax as cbs

FOLDER = Path(__file__).parents[1] / "examples"
WHOLE_WAY = FOLDER / "ladder_to_run.py"
# `integrations/test_searches.py` drives the two that have callbacks.
EXAMPLES = sorted(set(FOLDER.glob("*.py")) - {*FOLDER.glob("*_trainer.py"), WHOLE_WAY})


@pytest.mark.slow
@pytest.mark.parametrize("file", EXAMPLES, ids=lambda file: file.stem)
def test_each_loop_gives_the_theorems_constants(file):
    found = runpy.run_path(str(file))["main"]()
    assert min(found.C1, found.C2, found.C3) > 0
    assert 0 < found.tight_estimate < found.bound


@pytest.mark.slow
@pytest.mark.parametrize("name", ["jax_trainer.py", "pytorch_trainer.py"])
def test_a_plain_loop_can_be_driven(name):
    command = [sys.executable, FOLDER / name, "--batch-size", "{batch_size}"]
    (run,) = cbs.scan(command=command, batch_sizes=[64], target=0.4).runs
    assert (run.status, run.steps < 200) == ("reached", True)


@pytest.mark.slow
def test_a_loop_goes_from_a_ladder_to_its_large_run(capsys):
    loss = runpy.run_path(str(WHOLE_WAY))["main"](tokens=600_000)
    printed = capsys.readouterr().out
    assert ("adamw" in printed, "muon" in printed, "rate factor" in printed) == (True, True, True)
    assert loss < 2  # Guessing each byte by its frequency gives over 3.
