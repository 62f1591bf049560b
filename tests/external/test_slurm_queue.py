"""A queued search on a real Slurm of one node, which listens only on loopback."""

import getpass
import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

import cbs_jax as cbs
from tests.external import queued_trainer

PROGRAMS = "munged", "mungekey", "slurmctld", "slurmd", "sbatch"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not all(map(shutil.which, PROGRAMS)) or os.geteuid() != 0,
        reason="needs Debian's slurmctld, slurmd and munge, and root to start them",
    ),
]
SETTINGS = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthInfo=socket={folder}/munge
SlurmUser={user}
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/pgid
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs=16
PartitionName=all Nodes=localhost Default=YES
"""


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def wait_until(is_ready):
    deadline = time.monotonic() + 120
    while not is_ready():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def output(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout


@pytest.fixture
def slurm(monkeypatch):
    # A socket's path must be short.
    with tempfile.TemporaryDirectory() as folder:
        ports = free_port(), free_port()
        settings = Path(folder, "slurm.conf")
        settings.write_text(SETTINGS.format(folder=folder, ports=ports, user=getpass.getuser()))
        monkeypatch.setenv("SLURM_CONF", str(settings))
        subprocess.run(["mungekey", "--keyfile", f"{folder}/key"], check=True)
        files = {"key-file": "key", "socket": "munge", "pid-file": "pid", "seed-file": "seed"}
        munge = ["munged", "--foreground", "--force"]
        daemons = [subprocess.Popen([*munge, *(f"--{x}={folder}/{y}" for x, y in files.items())])]
        try:
            wait_until(Path(folder, "munge").exists)
            daemons.append(subprocess.Popen(["slurmctld", "-D"]))
            daemons.append(subprocess.Popen(["slurmd", "-D", "-N", "localhost"]))
            wait_until(lambda: "idle" in output("sinfo", "--noheader"))
            yield
        finally:
            for daemon in reversed(daemons):
                daemon.terminate()
                daemon.wait()


# The first job at b = 16 stops early in its run, and has Slurm cancel it.
TRAINER = """
import os, sys, time
from pathlib import Path
from queued_trainer import output

text = output(*sys.argv[1:])
if sys.argv[1] == "16" and not Path("cancelled").exists():
    Path("cancelled").touch()
    print(text[:500], flush=True)
    os.system("scancel ${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID")
    time.sleep(99)
print(text)
"""


def test_a_job_array_takes_a_search_to_its_answer(slurm, cli):
    shutil.copy(queued_trainer.__file__, ".")
    Path("train.py").write_text(TRAINER)
    command = f"{shlex.quote(sys.executable)} -S train.py"
    command += " {batch_size} {learning_rate} {seed} {max_steps}"
    flags = "--target 1 --max-steps 20000 --lr 0.1 --batch-sizes 16..512 --out out --queue --json"
    rounds = 0
    while not json.loads(cli("search", "--command", command, *flags.split())[1])["finished"]:
        subprocess.run(["sbatch", "out/next.sh"], check=True)
        wait_until(lambda: not output("squeue", "--noheader"))
        rounds += 1
        assert rounds <= 6

    result = cbs.load("out")
    assert 96 <= result.groups[0].use["batch_size"] <= 192
    assert "failed" not in {run.status for run in result.runs}
    assert list(Path("out/queue").glob("*-b16-*.2.log"))
    assert "Use batch size" in Path("out/report.html").read_text()
