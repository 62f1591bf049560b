"""The callbacks on two ranks, and in an environment that has only their framework."""

import json
import math
import os
import re
import socket
import statistics
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

from cbs_jax.logs.reports import fields_in

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
FRAMEWORKS = "transformers", "lightning"


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    """The folder, each rank's notes, and the lines that were printed."""
    folder = tmp_path_factory.mktemp("ranks")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    script = [f"--master-port={port}", "-m", "tests.integrations.on_two_ranks", folder]
    done = subprocess.run(launcher + script, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-5000:]
    notes = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]
    return folder, notes, list(filter(None, map(fields_in, done.stdout.splitlines())))


@pytest.mark.parametrize(
    ("name", "size"),
    [("transformers/held-out", 16), ("transformers/split", 8), ("lightning/held-out", 16)],
)
def test_a_line_covers_both_ranks(two_ranks, lines_in, name, size):
    folder, notes, _ = two_ranks
    last = lines_in(folder / name)[-1]
    seen = [rank[name]["seen"] for rank in notes]
    assert sum(microbatch[0] for rank in seen for microbatch in rank[:2]) == size
    names = "step", "global_batch_size", "microbatch_size", "accumulation", "devices"
    assert [last[name] for name in names] == [11, size, size // 4, 2, 2]
    assert last["examples"] == sum(microbatch[0] for rank in seen for microbatch in rank)
    assert last["loss"] == pytest.approx(notes[0][name]["loss"])
    if name.startswith("transformers"):
        assert last["tokens"] == sum(microbatch[1] for rank in seen for microbatch in rank)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_training_loss_is_the_mean_of_both(two_ranks, lines_in, framework):
    folder, notes, _ = two_ranks
    name = f"{framework}/training"
    (line,) = lines_in(folder / name)
    losses = [microbatch[-1] for rank in notes for microbatch in rank[name]["seen"]]
    assert line["loss"] == pytest.approx(statistics.mean(losses))


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_nan_on_the_second_rank_is_reported(two_ranks, lines_in, framework):
    first = lines_in(two_ranks[0] / framework / "nan")[0]
    assert (first["step"], math.isnan(first["loss"])) == (3, True)


def test_ranks_that_share_their_examples_count_them_once(two_ranks, lines_in):
    folder, notes, _ = two_ranks
    last = lines_in(folder / "lightning/tensor-parallel")[-1]
    seen = [count for count, _ in notes[0]["lightning/tensor-parallel"]["seen"]]
    assert (last["global_batch_size"], last["examples"]) == (sum(seen[:2]), sum(seen))
    assert last["devices"] == 2


def test_a_ramps_sizes_count_both_ranks(two_ranks):
    # Of 11 × 16 examples, three updates take 8 each, and six take 24.
    assert [rank["ramps"] for rank in two_ranks[1]] == [[9, 21, 9, 21]] * 2


def test_one_rank_prints_and_writes(two_ranks, lines_in):
    folder, _, printed = two_ranks
    assert len(list(folder.rglob("*.jsonl"))) == 8
    assert json.dumps(printed) == json.dumps(lines_in(folder))


@pytest.mark.parametrize("keeps_parameters", [False, True])
def test_sharded_parameters_are_all_counted(two_ranks, keeps_parameters):
    local, counted = two_ranks[1][0][f"sharded/{keeps_parameters}"]
    assert local < counted == 77


def install_only(names, site):
    """Links those packages into the folder, with all that installing them brings."""
    done, waiting = set(), set(names)
    while waiting:
        name = waiting.pop()
        done.add(name)
        for package in list(metadata.distributions(name=name))[:1]:
            for top in {file.parts[0] for file in package.files}:
                if not os.path.lexists(site / top):
                    (site / top).symlink_to(package.locate_file(top))
            required = (x for x in package.requires or [] if "extra ==" not in x)
            waiting |= {re.match(r"[\w.-]+", x)[0] for x in required} - done


@pytest.mark.parametrize(
    ("framework", "packages"),
    [("transformers", ["transformers", "accelerate"]), ("lightning", ["lightning"])],
)
def test_a_script_needs_none_of_our_dependencies(framework, packages, lines_in, tmp_path):
    site = tmp_path / "site"
    site.mkdir()
    (site / "cbs_jax").symlink_to(ROOT / "cbs_jax")
    install_only(packages, site)
    ours = {"jax", "flax", "optax", "msgspec", "pandas", "scipy", "matplotlib", "pyarrow"}
    assert ours.isdisjoint(x.name for x in site.iterdir())

    # With -S, Python does not see the environment's own packages.
    script = [sys.executable, "-S", ROOT / f"examples/{framework}_trainer.py", "--steps", "3"]
    variables = os.environ | {"PYTHONPATH": str(site)}
    done = subprocess.run(script, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-5000:]
    assert lines_in(tmp_path / "runs")[-1]["step"] == 3
