"""Real processes, killed and restarted. They talk only over loopback."""

import contextlib
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import pytest

import cbs_jax as cbs
from tests.problems import fingerprint
from tests.sharded import on_own_mesh

ROOT = Path(__file__).parents[2]
STEPS = 60_000
FLAGS = (
    f"--optimizer adam(lr=0.5) --batch-sizes 4 --seeds 2 --target 0 --max-steps {STEPS} --no-timing"
)


@pytest.fixture
def launch(tmp_path):
    """The other tests compile with most of XLA's optimisations off. These have them on."""
    started = []
    shipped = {k: x for k, x in os.environ.items() if k != "JAX_DISABLE_MOST_OPTIMIZATIONS"}
    shipped["XDG_CACHE_HOME"] = str(tmp_path / "cache")

    def start(*extra, command="scan", **variables):
        problem = ROOT / "tests/problems.py:chaotic"
        command = [sys.executable, "-m", "cbs_jax", command, "--problem", problem]
        command += [*FLAGS.split(), "--out", tmp_path / "out", "--json", *extra]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        started.append(
            subprocess.Popen(list(map(str, command)), text=True, env=shipped | variables, **pipes)
        )
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.fixture(scope="module")
def unbroken():
    from tests.problems import chaotic

    options = {"batch_sizes": [4], "seeds": 2, "target": 0, "max_steps": STEPS, "timing": False}
    jax.config.update("jax_disable_most_optimizations", False)
    try:
        return cbs.scan(chaotic(), "adam(lr=0.5)", **options)
    finally:
        jax.config.update("jax_disable_most_optimizations", True)


def steps_saved(folder):
    with contextlib.suppress(cbs.InputError):
        return sum(run.steps for run in cbs.load(folder).runs)
    return 0


def wait_for_progress(folder, *processes):
    before, deadline = steps_saved(folder), time.monotonic() + 300
    while steps_saved(folder) <= before or not list(folder.glob("checkpoints/*/*[0-9]")):
        assert time.monotonic() < deadline
        for process in processes:
            assert process.poll() is None, process.communicate()
        time.sleep(0.02)


def test_the_command_to_repeat_is_that_of_a_program_which_calls_ours(tmp_path):
    (tmp_path / "study").mkdir()
    source = "from cbs_jax.cli.stopping import how_to_resume; print(how_to_resume())"
    (tmp_path / "study/__main__.py").write_text(source)
    command = [sys.executable, "-m", "study", "two words"]
    said = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert shlex.split(said.partition(": ")[2]) == command


@pytest.mark.slow
def test_sigterm_then_kill_then_the_same_result_bit_for_bit(launch, tmp_path, unbroken):
    folder = tmp_path / "out"
    process = launch("--checkpoint-seconds", 0.05)
    wait_for_progress(folder, process)
    process.terminate()
    _, err = process.communicate(timeout=120)
    assert process.returncode == 128 + signal.SIGTERM
    assert "To resume, repeat the command" in err
    assert f"--out {folder}" in err

    process = launch("--checkpoint-seconds", 0.05)
    wait_for_progress(folder, process)
    process.kill()
    process.wait()
    assert not cbs.load(folder).finished
    out, err = launch().communicate(timeout=300)
    assert json.loads(out)["finished"], err
    assert fingerprint(cbs.load(folder)) == fingerprint(unbroken)


def hosts(launch, *extra, own=((), ()), count=2, **options):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    return [
        launch(
            "--coordinator",
            address,
            "--processes",
            count,
            "--process-id",
            i,
            *extra,
            *own[i],
            **options,
        )
        for i in (0, 1)
    ]


on_loopback = pytest.mark.skipif(
    not Path("/etc/hosts").exists()
    or socket.gethostname()
    not in " ".join(
        line for line in Path("/etc/hosts").read_text().splitlines() if line.startswith("127.")
    ).split(),
    reason="JAX's CPU collectives listen on the host's own name, which is not loopback here",
)


@pytest.mark.slow
@on_loopback
@pytest.mark.parametrize(
    ("own", "message"),
    [
        ((["--budget", 1000], ["--budget", 9000]), "differ in their budget (1000 and 9000)"),
        (([], ["--optimizer", "adma"]), "did you mean 'adam'"),
    ],
)
def test_two_hosts_with_different_commands_both_say_why_they_stop(launch, own, message):
    for process in hosts(launch, own=own, command="search"):
        _, err = process.communicate(timeout=120)
        assert (process.returncode, message in err) == (2, True), err


@pytest.mark.slow
def test_hosts_say_so_when_a_third_never_joins(launch):
    for process in hosts(launch, "--join-seconds", 1, count=3):
        _, err = process.communicate(timeout=120)
        assert process.returncode == 1
        assert err.splitlines()[-1].startswith("error: not all the processes joined within 1 s")


@pytest.mark.slow
@on_loopback
def test_two_hosts_one_terminated_then_killed_and_restarted(launch, tmp_path, unbroken):
    folder = tmp_path / "out"
    leader, other = hosts(launch, "--checkpoint-seconds", 0.05)
    wait_for_progress(folder, leader, other)
    other.terminate()
    for process in leader, other:
        _, err = process.communicate(timeout=120)
        assert (process.returncode, "To resume" in err) == (128 + signal.SIGTERM, True), err

    leader, other = hosts(launch, "--checkpoint-seconds", 0.05)
    wait_for_progress(folder, leader, other)
    other.kill()
    _, err = leader.communicate(timeout=120)
    assert leader.returncode == 1
    assert "lost contact with another process" in err

    leader, other = hosts(launch)
    out, err = leader.communicate(timeout=300)
    assert (other.communicate(timeout=120)[0], other.returncode, leader.returncode) == ("", 0, 0), (
        err
    )
    assert json.loads(out)["plan"]["devices"] == 2
    assert fingerprint(cbs.load(folder)) == fingerprint(unbroken)
    assert not (tmp_path / "cache/cbs_jax/programs").exists()


@pytest.mark.slow
@on_loopback
def test_two_hosts_each_save_their_own_shards_and_one_resumes_them(launch, tmp_path):
    flags = ["--problem", ROOT / "tests/sharded.py:on_own_mesh", "--optimizer", "adam(lr=0.01)"]
    flags += ["--seeds", 1, "--eval-examples", 64, "--no-statistics"]
    quick = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1", "PYTHONPATH": str(ROOT)}
    for steps in 5, 10:
        for process in hosts(
            launch, *flags, "--max-steps", steps, JAX_NUM_CPU_DEVICES="2", **quick
        ):
            _, err = process.communicate(timeout=300)
            assert (process.returncode, "damaged" in err) == (0, False), err
    assert list(tmp_path.glob("out/checkpoints/*/*/default/ocdbt.process_1/d/*"))
    _, err = launch(*flags, "--max-steps", 15, JAX_NUM_CPU_DEVICES="4", **quick).communicate(
        timeout=300
    )
    assert "damaged" not in err
    options = {"batch_sizes": [4], "target": 0, "max_steps": 15, "eval_examples": 64}
    options |= {"statistics": False}
    (whole,) = cbs.scan(on_own_mesh(), "adam(lr=0.01)", timing=False, **options).runs
    (run,) = cbs.load(tmp_path / "out").runs
    assert run.final_loss == pytest.approx(whole.final_loss, rel=1e-3)
