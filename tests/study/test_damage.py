"""Folders and file systems that are not as a scan left them."""

import errno
import fcntl
import json
import os
import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import cbs_jax as cbs
from cbs_jax.store import checkpoints as saving
from cbs_jax.store.checkpoints import Checkpoints
from cbs_jax.store.folder import Folder

RUN, OTHER = "runs/adam-83100a11-b16-s0.json", "runs/adam-83100a11-b64-s0.json"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(Path(__file__).parents[1] / "folders/format-1", tmp_path / "copy")


def edit(file, path, *value):
    """Sets the value at `path`, or with none given, deletes it."""
    node = document = json.loads(file.read_text())
    for key in path[:-1]:
        node = node[key]
    node.__setitem__(path[-1], *value) if value else node.pop(path[-1])
    file.write_text(json.dumps(document))


@pytest.mark.parametrize(
    "change",
    [
        *(("settings.json", [key]) for key in ("problem", "options", "runs", "plan", "versions")),
        ("settings.json", ["optimizers"]),
        ("settings.json", ["options", "target"]),
        ("settings.json", ["options", "target"], "low"),
        ("settings.json", ["problem", "examples"]),
        ("settings.json", ["runs", 0, "max_steps"]),
        ("settings.json", ["runs", 0, "run_id"], "../elsewhere"),
        ("settings.json", ["runs", 0, "run_id"], "adam-83100a11-b16-s0"),
        (RUN, ["status"]),
        (RUN, ["status"], "finished"),
        (RUN, ["steps"], "40"),
        (RUN, ["steps"], 1),
        (RUN, ["batch_size"], 32),
        (RUN, ["curve", "value"]),
        (RUN, ["curve", "value"], [1.0]),
        (RUN, ["curve", "value", 0], "high"),
        (RUN, ["statistics", "sigma2"], "large"),
    ],
    ids=str,
)
def test_a_damaged_file_is_named(folder, change, cli):
    edit(folder / change[0], *change[1:])
    code, _, err = cli("fit", folder)
    assert (code, err.count("\n")) == (2, 1)
    assert f"{folder / change[0]} is damaged" in err


@pytest.mark.parametrize("damage", [lambda other: other, lambda _: b"[" * 10**5, lambda x: x[:99]])
def test_a_file_that_is_not_that_runs_is_named(folder, damage):
    (folder / RUN).write_bytes(damage((folder / OTHER).read_bytes()))
    with pytest.raises(cbs.InputError, match=f"{RUN} is damaged.*delete it to train that run"):
        cbs.load(folder)


def test_another_runs_checkpoint_is_not_resumed(tmp_path):
    warned, state = [], {"x": np.arange(3)}
    checkpoints = Checkpoints(tmp_path, warned.append)
    checkpoints.save("one", state)
    shutil.copytree(tmp_path / "one", tmp_path / "other")
    assert checkpoints.load("other", state) is None
    assert "starting this run again" in warned[0]
    np.testing.assert_equal(checkpoints.load("one", state), state)


@pytest.mark.parametrize("failures", [2, 99])
def test_a_checkpoint_outlasts_errors_of_the_disk(tmp_path, monkeypatch, failures):
    state, checkpoints = {"x": np.arange(3)}, Checkpoints(tmp_path, pytest.fail)
    checkpoints.save("run", state)
    left = [failures]

    def failing(function, error):
        def call(*arguments, **options):
            left[0] -= 1
            if left[0] >= 0:
                raise error
            return function(*arguments, **options)

        return call

    # TensorStore reports a failing disk as it does a damaged file.
    monkeypatch.setattr(saving, "_restore", failing(saving._restore, ValueError("UNKNOWN")))
    if failures == 99:
        with monkeypatch.context() as patch:
            patch.setattr(Path, "open", failing(Path.open, OSError(errno.EIO, "I/O error")))
            with pytest.raises(cbs.InputError, match="I/O error.*it is kept"):
                checkpoints.load("run", state)
        left[0] = 0
    np.testing.assert_equal(checkpoints.load("run", state), state)


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_gets_a_warning(tmp_path, monkeypatch, code):
    def unsupported(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", unsupported)
    (tmp_path / ".lock").touch()
    with pytest.warns(UserWarning, match="cannot lock"), Folder(tmp_path).locked():
        assert (tmp_path / ".reserve").exists()


def test_a_checkpoint_that_cannot_fit_is_not_begun(tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=10**6)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(cbs.InputError, match="No space left on device"):
        Checkpoints(tmp_path, print).save("run", {"x": np.zeros(10**6)})
    assert not list(tmp_path.glob("run/*"))


def test_a_save_follows_one_of_format_1_and_keeps_every_dtype(folder):
    state = {"a.b": np.ones((2, 3), jnp.bfloat16), "flag": np.array(True), "none": np.zeros(0)}
    checkpoints, name = Checkpoints(folder / "checkpoints", pytest.fail), "adam-83100a11-b2-s0"
    for kept in ["1", "2"], ["2", "3"]:
        checkpoints.save(name, state)
        assert sorted(path.name for path in (folder / "checkpoints" / name).iterdir()) == kept
    np.testing.assert_equal(checkpoints.load(name, state), state)
