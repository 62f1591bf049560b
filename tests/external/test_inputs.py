"""A folder notices when its trainer has changed, and only then."""

import dataclasses
import functools
import json
import os
import shutil
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import cbs_jax as cbs

pytestmark = pytest.mark.usefixtures("no_page", "in_project")
LOOP = """
import json, sys
for step in range(1, 2000):
    print(json.dumps(dict(step=step, loss=(10 + NOISE / int(sys.argv[1])) / step)))
"""
PYTHON = f"{sys.executable} train.py {{batch_size}}"
SHELL = f'exec_python() {{ {sys.executable} -S train.py "$1"; }}\n'
# The command, the files, and the one in which 400 becomes 800.
EDITS = {
    "a module's module": (
        PYTHON,
        {
            "train.py": "from a import NOISE" + LOOP,
            "a.py": "from b.c import *",
            "b/c.py": "NOISE = 400",
        },
        "b/c.py",
    ),
    "a module elsewhere": (
        f"env PYTHONPATH=../library {PYTHON}",
        {"train.py": "from far import NOISE" + LOOP, "../library/far.py": "NOISE = 400"},
        "../library/far.py",
    ),
    "a computed path": (
        PYTHON,
        {
            "train.py": "NOISE = int(open('..' + '/se' + 'ttings').read())" + LOOP,
            "../settings": "400",
        },
        "../settings",
    ),
    "what another program reads": (
        PYTHON,
        {"train.py": "import os\nNOISE = int(os.popen('cat n.txt').read())" + LOOP, "n.txt": "400"},
        "n.txt",
    ),
    "settings that the trainer writes back": (
        PYTHON,
        {
            "train.py": "NOISE = int(open('n').read())\nopen('n', 'w').write(str(NOISE))" + LOOP,
            "n": "400",
        },
        "n",
    ),
    "JSON that the trainer saves in its own layout": (
        PYTHON,
        {
            "train.py": "import json\nNOISE = json.load(open('n.json'))[0]\n"
            "open('n.json', 'w').write(json.dumps([NOISE], indent=1))" + LOOP,
            "n.json": "[400]",
        },
        "n.json",
    ),
    "a file opened for update": (
        PYTHON,
        {"train.py": "NOISE = int(open('da' + 'ta', 'r+').read())" + LOOP, "data": "400"},
        "data",
    ),
    "settings with a secret's name": (
        PYTHON,
        {"train.py": "NOISE = eval(open('token.json').read())[0]" + LOOP, "token.json": "[400]"},
        "token.json",
    ),
    "a program that cannot be watched": (
        "sh run.sh {batch_size}",
        {
            "run.sh": SHELL + 'exec_python "$1"',
            "train.py": "NOISE = int(open('no' + 'ise').read())" + LOOP,
            "noise": "400",
        },
        "noise",
    ),
}


@pytest.fixture
def in_project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def steps(trainer, sizes=(4,), **options):
    given = {"command": trainer} if isinstance(trainer, str) else {"problem": trainer}
    result = cbs.scan(**given, batch_sizes=sizes, target=1, max_steps=2000, out="out", **options)
    return [run.steps for run in result.runs]


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_to_whatever_a_command_reads_is_noticed(name):
    command, files, edited = EDITS[name]
    write(files)
    assert steps(command) == steps(command) == [110]
    write({edited: files[edited].replace("400", "800")})
    with pytest.raises(cbs.InputError, match=f"has changed since, in .*{Path(edited).name};"):
        steps(command)
    write({edited: files[edited]})
    assert steps(command, [4, 8]) == [110, 60]


def test_a_variable_and_a_file_that_was_not_there_are_noticed(monkeypatch):
    noise = "import os\nNOISE = int(os.environ.get('NOISE', 400)) * (1 + os.path.exists('double'))"
    write({"train.py": noise + LOOP})
    steps(PYTHON)
    with monkeypatch.context() as patch:
        patch.setenv("NOISE", "800")
        with pytest.raises(cbs.InputError, match="the variable NOISE"):
            steps(PYTHON)
    write({"double": ""})
    with pytest.raises(cbs.InputError, match="in double"):
        steps(PYTHON)


@pytest.mark.parametrize("command", [PYTHON, "sh run.sh {batch_size}"])
def test_what_the_trainer_writes_and_what_it_never_reads_do_not_block(command, monkeypatch):
    writing = """
import os, sys
NOISE = 400
open('.env').read(), os.environ.get('SLURM_JOB_ID'), os.environ.get('HF_TOKEN')
os.makedirs('saved', exist_ok=True)
open('starts.txt', 'a').write('x')
open('saved/' + sys.argv[1], 'w').write(str(len(open('starts.txt').read())))
os.system('date +%N > native.bin')
"""
    files = {"train.py": writing + LOOP, "run.sh": SHELL + 'exec_python "$1"', "native.bin": "old"}
    write(files | {"starts.txt": "", "saved/4": "", ".env": f"HF_TOKEN=hf_{'aB3' * 11}"})
    steps(command)
    write(
        {"slurm-7.out": "", "saved/99": "", "native.bin": "", ".env": f"HF_TOKEN=hf_{'cD4' * 11}"}
    )
    monkeypatch.setenv("SLURM_JOB_ID", "8")
    monkeypatch.setenv("HF_TOKEN", "renewed")
    assert steps(command, [4, 8]) == steps(command, [4, 8]) == [110, 60]
    assert Path("starts.txt").read_text() == "xx"


def test_a_project_can_move_and_have_its_notes_edited(monkeypatch):
    write({"train.py": "from a import NOISE" + LOOP, "a.py": "NOISE = 400", "notes.md": "one"})
    steps(PYTHON)
    monkeypatch.chdir(shutil.copytree(".", "../moved"))
    write({"notes.md": "two", "plot.py": ""})
    assert steps(PYTHON, [4, 8]) == [110, 60]
    write({"a.py": "NOISE = 8"})
    with pytest.raises(cbs.InputError, match=r"in a\.py"):
        steps(PYTHON)


def test_no_run_starts_after_an_edit_during_the_study():
    edit = "import os, time\ntime.sleep(0.6)\nos.system('echo NOISE = 8000 > a.py')"
    write({"train.py": f"from a import NOISE\n{edit}" + LOOP, "a.py": "NOISE = 400"})
    with pytest.raises(cbs.InputError, match=r"during the study, in a\.py"):
        steps(PYTHON, [4, 8])
    assert [run.steps for run in cbs.load("out").runs] == [110, 0]


def test_the_user_can_say_that_a_change_is_none():
    write({"train.py": "NOISE = 400" + LOOP})
    steps(PYTHON)
    write({"train.py": "NOISE = 400  # A comment." + LOOP})
    assert steps(PYTHON, [4, 8], assume_unchanged=True) == steps(PYTHON) == [110, 60]
    assert "before a change in train.py" in str(cbs.load("out"))


NOISE = 400


def curve(trial, noise):
    return ((step, (10 + noise / trial.batch_size) / step) for step in range(1, 2000))


def from_module(trial):
    return curve(trial, NOISE)


@dataclasses.dataclass
class Counting:
    settings: dict
    calls: list = dataclasses.field(default_factory=list)
    lock: object = dataclasses.field(default_factory=threading.Lock)

    def __call__(self, trial):
        self.calls.append(trial)
        self.settings["latest"] = trial.batch_size
        return curve(trial, self.settings["data"]["noise"][0])


def closure(noise):
    return lambda trial: curve(trial, noise.item())


def defined(noise):
    scope = {"curve": curve, "__name__": "__main__"}
    exec(f"def helper(): return {noise}\ndef train(trial): return curve(trial, helper())", scope)
    return scope["train"]


def in_a_class(noise):
    scope = {"curve": curve, "__name__": __name__}
    exec(f"class Model:\n @classmethod\n def noise(cls): return {noise}", scope)
    exec("def train(trial): return curve(trial, Model.noise())", scope)
    return scope["train"]


def reading(noise):
    write({"settings.json": json.dumps(noise)})
    return lambda trial: curve(trial, json.loads(Path("sett" + "ings.json").read_text()))


def patched(noise):
    globals()["NOISE"] = noise
    return from_module


@pytest.mark.parametrize(
    "make",
    [
        patched,
        defined,
        in_a_class,
        reading,
        lambda noise: closure(np.array([noise])),
        lambda noise: Counting({"data": {"noise": [noise]}}),
        lambda noise: functools.partial(
            lambda trial, x: curve(trial, x["noise"]), x={"noise": noise}
        ),
    ],
)
def test_a_change_in_whatever_a_function_reaches_is_noticed(make):
    train = make(400)
    assert steps(train) == [110]
    assert steps(train, [4, 8]) == steps(make(400), [4, 8]) == [110, 60]
    with pytest.raises(cbs.InputError, match="trainer has changed"):
        steps(make(800))


def test_the_arguments_that_a_function_parses_are_noticed(monkeypatch):
    def train(trial):
        return curve(trial, int(sys.argv[1]))

    monkeypatch.setattr(sys, "argv", ["study.py", "400"])
    assert steps(train) == [110]
    monkeypatch.setattr(sys, "argv", ["study.py", "800"])
    with pytest.raises(cbs.InputError, match=r"has changed since, in sys\.argv"):
        steps(train)


def test_a_refusal_after_a_kill_stands_when_the_command_is_repeated():
    write({"train.py": "NOISE = open('n', 'rb').read()[1] * 4" + LOOP})
    Path("n").write_bytes(bytes([255, 100]))
    assert steps(PYTHON) == [110]
    Path("out/.opened").touch()  # As a study leaves it that was killed long ago.
    os.utime("out/.opened", (0, 0))
    Path("n").write_bytes(bytes([255, 200]))
    for _ in range(2):
        with pytest.raises(cbs.InputError, match="has changed since, in n;"):
            steps(PYTHON)


def test_extrapolate_refuses_copies_of_a_project_that_differ(tmp_path, monkeypatch):
    def budget(examples, noise):
        (tmp_path / f"copy-{examples}").mkdir()
        monkeypatch.chdir(tmp_path / f"copy-{examples}")
        write({"train.py": f"NOISE = {noise}" + LOOP})
        command = PYTHON + " {max_steps}"
        return cbs.scan(command=command, batch_sizes=[2, 8], fixed_examples=examples)

    with pytest.raises(cbs.InputError, match=r"different trainers, since train\.py"):
        cbs.extrapolate([budget(800, 400), budget(3200, 800)], examples=1e6)


def test_extrapolate_takes_one_trainer_and_refuses_two():
    def budget(examples, noise):
        def train(trial):
            cost = 1 + 2 / trial.batch_size + trial.batch_size / noise
            yield trial.max_steps, 2 + (1e4 * cost / (trial.batch_size * trial.max_steps)) ** 0.3

        return cbs.scan(train, batch_sizes=[2, 8, 32, 128, 512], fixed_examples=examples)

    same = [budget(10**5, 100), budget(4 * 10**5, 100)]
    assert len(cbs.extrapolate(same, examples=1e6).groups) == 1
    with pytest.raises(cbs.InputError, match=r"different trainers, since train\.noise"):
        cbs.extrapolate([same[0], budget(4 * 10**5, 800)], examples=1e6)
