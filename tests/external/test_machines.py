"""A command's devices, ports and processes, and a disk that fills up."""

import errno
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import cbs_jax as cbs
from cbs_jax.trainers.external.trainer import DrivenTrainer

pytestmark = pytest.mark.usefixtures("no_page", "cli")
TRAINER = """
import json, os, sys, time
with open("seen", "a") as file:
    names = "CUDA_VISIBLE_DEVICES", "MASTER_PORT", "PET_MASTER_PORT"
    print(json.dumps([*map(os.environ.get, names), *sys.argv[2:]]), file=file)
while len(open("seen").readlines()) < 2:
    time.sleep(0.01)
print(json.dumps(dict(step=1, loss=0.5)))
"""


def scan(command, jobs=2):
    Path("train.py").write_text(TRAINER)
    command = command.replace("TRAIN", f"{sys.executable} train.py {{batch_size}}")
    cbs.scan(command=command, batch_sizes=[1, 2], target=1, jobs=jobs, out="out")
    return sorted(map(json.loads, Path("seen").read_text().splitlines()))


@pytest.mark.parametrize(
    ("allotted", "expected"),
    [("4,5,6", ["4", "5"]), ("GPU-a, GPU-b", ["GPU-a", "GPU-b"]), (None, ["0", "1"])],
)
def test_each_job_has_an_allotted_device_and_a_port_of_its_own(allotted, expected, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if allotted:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", allotted)
    one, other = scan("env CUDA_VISIBLE_DEVICES={job} TRAIN {port} --device=cuda:{job}")
    assert [one[0], other[0]] == expected
    assert one[1] == one[2] == one[3] != other[1] == other[2] == other[3]
    assert [one[4], other[4]] == ["--device=cuda:0", "--device=cuda:1"]


@pytest.mark.parametrize(
    ("command", "jobs", "message"),
    [
        ("env CUDA_VISIBLE_DEVICES={job} TRAIN", 3, "allots 2 devices"),
        ("sh run.sh {job} {batch_size}", 2, "run.sh sets CUDA_VISIBLE_DEVICES itself"),
        ("TRAIN --rdzv-endpoint localhost:29500", 2, "write {port}"),
        ("sh -c 'CUDA_VISIBLE_DEVICES=$((2*{job})) TRAIN'", 2, "the command sets CUDA"),
        ("TRAIN --master-port 29500", 2, "write {port}"),
    ],
)
def test_jobs_that_would_collide_are_refused(command, jobs, message, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5")
    Path("run.sh").write_text("export CUDA_VISIBLE_DEVICES=$1")
    with pytest.raises(cbs.InputError, match=message):
        scan(command, jobs)
    assert not Path("seen").exists()


@pytest.mark.slow
def test_a_trainer_and_its_children_end_when_the_study_is_killed():
    child = (
        "import os, time; open('pid', 'w').write(f'{os.getpid()} {os.getppid()}.'); time.sleep(99)"
    )
    Path("train.py").write_text(
        "import subprocess, sys\n"
        f"subprocess.run([sys.executable, '-c', {child!r}], start_new_session=True)"
    )
    command = ["--command", f"{sys.executable} train.py {{batch_size}}", "--target", "1"]
    program = [sys.executable, "-m", "cbs_jax", "scan", *command]
    with subprocess.Popen(program, start_new_session=True) as study:
        while study.poll() is None and not (
            Path("pid").exists() and "." in Path("pid").read_text()
        ):
            time.sleep(0.05)
        processes = [psutil.Process(int(x)) for x in Path("pid").read_text()[:-1].split()]
        os.killpg(study.pid, signal.SIGKILL)
    _, alive = psutil.wait_procs(processes, timeout=15)
    assert [x for x in alive if x.status() != psutil.STATUS_ZOMBIE] == []


@pytest.mark.parametrize("whose", ["the log's", "the trainer's"])
def test_a_full_disk_stops_the_study_at_once(whose, monkeypatch):
    failure = f"OSError({errno.ENOSPC}, {os.strerror(errno.ENOSPC)!r})"
    Path("train.py").write_text(f"raise {failure}")
    started, log_of = [], DrivenTrainer._log_of

    def log(self, run):
        started.append(run)
        return Path("/dev/full").open("w", 1) if whose == "the log's" else log_of(self, run)

    monkeypatch.setattr(DrivenTrainer, "_log_of", log)
    with pytest.raises(cbs.InputError, match="cannot write.*No space left"):
        cbs.scan(
            command=f"{sys.executable} train.py {{batch_size}}", batch_sizes=[1, 2, 4], target=1
        )
    assert len(started) == 1
