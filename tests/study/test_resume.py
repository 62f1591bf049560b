import errno
import json
import logging
import os
import shutil
import signal
import time
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import cbs_jax as cbs
from cbs_jax.core.evidence import Evidence
from cbs_jax.core.run import SETUP_COLUMNS
from cbs_jax.store import checkpoints
from cbs_jax.store.fingerprints import code_digest
from cbs_jax.store.folder import Folder
from cbs_jax.store.resuming import merge
from cbs_jax.trainers.compiled.worker import Worker
from tests.folders import own_code
from tests.problems import chaotic, fingerprint, regression, run_record
from tests.study.test_recognising import described

OPTIONS = {"batch_sizes": [4], "target": 0.0, "max_steps": 3000, "timing": False}

pytestmark = pytest.mark.usefixtures("no_page")


def scan(out, **changes):
    noisy = optax.chain(optax.add_noise(0.1, 0.1, 0), optax.sgd(0.5))  # Its state holds a key.
    arguments = {"problem": chaotic(), "optimizers": {"adam": "adam(lr=0.5)", "noisy": noisy}}
    return cbs.scan(**arguments | OPTIONS | {"reference": "twin"} | changes, out=out)


@pytest.fixture(scope="module")
def unbroken():
    return fingerprint(scan(None))


@pytest.fixture(scope="module")
def interrupted(tmp_path_factory):
    """A folder whose scan got Ctrl-C as it made the second save of a run."""
    folder, save = tmp_path_factory.mktemp("interrupted"), checkpoints.Checkpoints.save
    signalled = []

    def save_and_interrupt(self, name, arrays, last):
        save(self, name, arrays, last=last)
        if not (signalled or name.endswith("twin")) and len(self._saves(name)) == 2:
            signalled.append(name)
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(1)  # Until the main thread has heard.

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpoints.Checkpoints, "save", save_and_interrupt)
        # Slices of 1, 16, 256, … gradients, each followed by a save.
        advance = Worker._advance
        patch.setattr(Worker, "_advance", lambda worker, _: advance(worker, 1e3))
        with pytest.raises(KeyboardInterrupt):
            scan(folder, checkpoint_seconds=1e-3)
    return folder, signalled[0]


@pytest.fixture
def folder(interrupted, tmp_path):
    return shutil.copytree(interrupted[0], tmp_path / "copy")


@pytest.mark.slow
def test_an_unfinished_folder_opens_and_says_so(folder, cli):
    result = cbs.load(folder)
    assert not result.finished
    assert 0 < max(run.steps for run in result.runs) < 3000
    for command in "fit", "theory":
        code, out, _ = cli(command, folder)
        assert (code, "unfinished" in out) == (0, True)


@pytest.mark.slow
def test_a_damaged_checkpoint_falls_back_and_the_result_is_the_same(folder, interrupted, unbroken):
    newest = max((folder / "checkpoints" / interrupted[1]).iterdir(), key=lambda p: int(p.name))
    for file in (path for path in newest.rglob("d/*") if path.is_file()):
        file.write_bytes(file.read_bytes()[:-50] + bytes(50))
    with pytest.warns(RuntimeWarning, match="damaged.*using the one before"):
        result = scan(folder)
    assert fingerprint(result) == fingerprint(cbs.load(folder)) == unbroken


@pytest.mark.slow
def test_a_full_disk_is_named_and_loses_nothing(folder, unbroken, monkeypatch, caplog):
    def full(manager, step, _):
        (manager.directory / f"{step}.orbax-checkpoint-tmp").mkdir()
        logging.getLogger("absl").exception("As Orbax does, at length.")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = set(folder.glob("checkpoints/*/*"))
    with monkeypatch.context() as patch:
        patch.setattr("orbax.checkpoint.CheckpointManager.save", full)
        with pytest.raises(cbs.InputError, match="No space left on device.*intact"):
            scan(folder, checkpoint_seconds=1e-3)
    assert set(folder.glob("checkpoints/*/*")) == before
    assert not caplog.records
    assert fingerprint(scan(folder)) == unbroken


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"target": 0.5}, "its target is 0.0, not 0.5"),
        ({"stopping_rule": "epoch-mean"}, "its stopping_rule is full"),
        ({"problem": regression(n=100)}, "its data differs"),
        ({"problem": regression(opaque=True)}, "its model or loss differs"),
        ({"optimizers": {"noisy": optax.sgd(0.4)}}, "optimizer 'noisy' computes something else"),
        ({"optimizers": {"adam": cbs.sgd(0.5)}}, "optimizer 'adam' computes something else"),
        ({"max_steps": 10}, "a budget can only grow"),
        ({"reference": "last"}, "its reference is twin"),
    ],
)
def test_another_scan_is_refused_with_the_difference_named(folder, change, message, compilations):
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    with pytest.raises(cbs.InputError, match=message):
        scan(folder, **change)
    assert before == {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_second_scan_on_the_folder_is_refused(folder):
    with Folder(folder).locked(), pytest.raises(cbs.InputError, match="another process"):
        scan(folder)


def test_a_study_grows_and_reuses_what_is_finished(tmp_path, compilations):
    def grown(out, optimizers="sgd(lr=[0.2,0.01])", **options):
        return cbs.scan(regression(), optimizers, target=0.01, timing=False, out=out, **options)

    first = grown(tmp_path, batch_sizes=[8], max_steps=100)
    reached, exhausted = first.runs
    assert (reached.status, exhausted.status) == ("reached", "exhausted")
    assert [path.name for path in tmp_path.glob("checkpoints/*")] == [exhausted.run_id]
    stamp = (tmp_path / "runs" / f"{reached.run_id}.json").stat().st_mtime_ns
    larger = {"batch_sizes": [8, 32], "max_steps": 2000, "seeds": 2}
    larger["optimizers"] = "adam(lr=0.1),sgd(lr=[0.2,0.01])"

    resumed = {run.run_id: run for run in grown(tmp_path, **larger).runs}
    for run in grown(None, **larger).runs:
        assert (run.status, run.steps) == ("reached", resumed[run.run_id].steps)
        for column in "steps", "batch_loss":
            np.testing.assert_allclose(
                run.curve[column], resumed[run.run_id].curve[column], rtol=1e-4
            )
    # The check at the old budget is the trace that the run went on and did not start again.
    assert resumed[exhausted.run_id].examples_checked == 200 + next(
        run.examples_checked for run in grown(None, batch_sizes=[8], max_steps=2000).runs[1:]
    )
    assert (tmp_path / "runs" / f"{reached.run_id}.json").stat().st_mtime_ns == stamp
    assert not list(tmp_path.glob("checkpoints/*"))
    compilations.clear()
    assert len(grown(tmp_path, batch_sizes=[8], max_steps=2000).runs) == 12
    assert not compilations


def test_a_time_limit_returns_and_a_schedule_pins_the_budget(tmp_path):
    def cosine(**options):
        return cbs.scan(regression(), "sgd(schedule=cosine)", **OPTIONS | options, out=tmp_path)

    assert not cosine(max_steps=10**9, time_limit=0.01).finished
    with pytest.raises(cbs.InputError, match="the schedule of .* depends on it"):
        cosine(max_steps=2 * 10**9)


def test_code_is_recognised_at_the_arguments_that_it_really_gets():
    def listed(power=1.0, shift=0.0, warmup=lambda steps: 1, steps=5000):
        def mine(batch_size, total_steps):
            rate = {4: 0.01}[batch_size] * batch_size**power
            return optax.sgd(optax.linear_schedule(0, rate, warmup(total_steps)))

        offsets = np.full(5, shift, np.float32)
        loss = jax.jit(lambda w, batch: ((w - offsets) ** 2).sum())
        problem = cbs.Problem(init=lambda key: np.ones(5), loss=loss, data=np.ones(8))
        return described(problem, optimizers=mine, target=0, max_epochs=None, max_steps=steps)

    def capped(steps):
        return min(1000, steps // 10)

    assert merge(listed()[0], *listed(steps=9000), "here").settings["runs"][0]["max_steps"] == 9000
    for old, new, message in [
        ({}, {"power": 0.5}, "computes something else"),
        ({}, {"shift": 1.0}, "model or loss differs"),
        ({"warmup": capped}, {"warmup": capped, "steps": 9000}, "depends on it"),
    ]:
        with pytest.raises(cbs.InputError, match=message):
            merge(listed(**old)[0], *listed(**new), "here")


def test_code_is_recognised_on_a_terminal_too(monkeypatch):
    plain, text = code_digest(lambda x: 2 * x, 1.0), str(jax.make_jaxpr(lambda x: 2 * x)(1.0))
    traced = type(jax.make_jaxpr(abs)(1.0))
    monkeypatch.setattr(traced, "__str__", lambda self: self.pretty_print(use_color=True))
    assert str(jax.make_jaxpr(lambda x: 2 * x)(1.0)) != text
    assert code_digest(lambda x: 2 * x, 1.0) == plain


def test_a_record_is_written_into_the_reserve_when_the_disk_is_full(tmp_path, monkeypatch):
    def full_while_reserved(descriptor):
        if (tmp_path / ".reserve").exists():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full_while_reserved)
    with Folder(tmp_path).locked():
        Folder(tmp_path).write_run(run_record(4, 7))
    assert [json.loads(file.read_text())["steps"] for file in tmp_path.glob("runs/*")] == [7]


def test_a_scan_goes_on_however_long_a_step_takes(monkeypatch):
    monkeypatch.setattr("cbs_jax.trainers.compiled.worker.SLICE_SECONDS", 1e-200)
    options = OPTIONS | {"max_steps": 5, "time_limit": 60, "statistics": False}
    assert cbs.scan(regression(), "sgd", **options).finished


def test_a_folder_of_format_1_opens_whole(cli):
    folder = Path(__file__).parents[1] / "folders" / "format-1"
    result = cbs.load(folder)
    assert {run.status for run in result.runs} == {"reached", "exhausted", "diverged"}
    for run in result.runs:
        stored = json.loads((folder / "runs" / f"{run.run_id}.json").read_text())
        found = json.loads(fingerprint(Evidence([run]))[0])
        assert (found["statistics"] or {}).pop("noise_scale_lower_bound", None) is None
        later_setup = set(SETUP_COLUMNS) - stored.keys()
        unknown = ["seconds", "full_loss_steps", "failure", "schedule_end", *later_setup]
        unknown += "devices", "microbatch_size", "parameters", "tokens_per_example"
        assert stored | dict.fromkeys(unknown) | {"examples_repeated": 0} == found
    assert result.fit().groups[0].use
    assert result.theory()[0].bound > result.theory()[0].vi > 0


@pytest.mark.slow
def test_a_released_folder_of_a_users_own_code_resumes(tmp_path, recwarn):
    folder = shutil.copytree(Path(own_code.__file__).with_name("format-1-own-code"), tmp_path / "x")
    assert "its steps are wrong" in str(cbs.load(folder))
    resumed, unbroken = own_code.scan(folder, 80), own_code.scan(None, 80)
    for a, b in zip(resumed.runs, unbroken.runs, strict=True):
        np.testing.assert_allclose(a.curve["batch_loss"], b.curve["batch_loss"], rtol=1e-3)
    # Only the schedule-free run, which that release checked at the wrong weights, starts again.
    assert [x.name[:4] for x in folder.glob("superseded/*/*")] == ["free", "free"]
    assert sum("trained again" in str(x.message) for x in recwarn) == 1
    assert not any("damaged" in str(x.message) for x in recwarn)
    assert "its steps are wrong" not in str(cbs.load(folder))


def test_a_newer_format_is_refused(folder):
    file = folder / "settings.json"
    file.write_text(file.read_text().replace('"format": 3', '"format": 99'))
    with pytest.raises(cbs.InputError, match="format 99.*upgrade"):
        cbs.load(folder)
