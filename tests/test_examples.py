import runpy
from pathlib import Path

import pytest

EXAMPLES = sorted((Path(__file__).parents[1] / "examples").glob("*.py"))


@pytest.mark.parametrize("file", EXAMPLES, ids=lambda file: file.stem)
def test_each_loop_gives_the_theorems_constants(file):
    found = runpy.run_path(str(file))["main"]()
    assert min(found.C1, found.C2, found.C3) > 0
    assert 0 < found.tight_estimate < found.bound
