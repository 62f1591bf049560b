import csv
import json
import re
import tomllib
from pathlib import Path

import pytest

import cbs_jax as cbs
from cbs_jax.cli.flags import resolve

PROBLEM = """
from tests.problems import regression

def make():
    print("chatter")
    return regression()

def broken():
    return 1 / 0
"""


def test_a_study_file_scans_the_embedded_data(cli):
    Path("study.toml").write_text(
        'optimizer = ["adam"]\nlr = 0.01\nbatch-sizes = [32, 128]\ntarget = 9.0\nhidden = [8]\n'
        'train_examples = 500\nout = "results"\n[hyper]\nb1 = 0.8\n'
    )
    code, out, err = cli("scan", "study.toml", "--target", "0.8")
    assert code == 0
    assert "\n  Use batch size 32, with learning rate 0.01, b1=0.8; the rate was held" in out
    assert "To reach a training loss of 0.8" in out
    assert "N is least at the edge" in out
    assert "auto: one compiled program" in err
    assert "Too few batch sizes reached the target (2)" in out
    assert "2 of 2 runs done" in err
    assert "\x1b" not in err
    rows = list(csv.DictReader(Path("results/runs.csv").read_text().splitlines()))
    assert [row["batch_size"] for row in rows] == ["32", "128"]
    for row in rows:
        assert int(row["sfo"]) == int(row["steps"]) * int(row["batch_size"])
        assert float(row["final_loss"]) <= 0.8
        assert float(row["train_accuracy"]) > 0.6
        assert json.loads(row["hyperparameters"]) == {"b1": 0.8}
    settings = cbs.load("results").settings
    assert (settings["problem"]["examples"], settings["options"]["target"]) == (500, 0.8)
    assert settings["versions"]["jax"]
    assert Path("results/scaling.png").read_bytes().startswith(b"\x89PNG")
    assert cli("fit", ".") == cli("fit", "results")


def test_the_version_is_the_projects(cli):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert cli("--version")[:2] == (0, f"cbs-jax {project['version']}\n")


def test_json_is_one_strict_document_even_when_a_run_diverges(cli):
    Path("mine.py").write_text(PROBLEM)
    flags = "--optimizer sgd --lr 0.1,100 --batch-sizes 8 --target 0.01 --json"
    code, out, _ = cli("scan", "--problem", "mine.py:make", *flags.split())
    good, bad = json.loads(out, parse_constant=pytest.fail)["runs"]
    assert (code, good["status"], bad["status"], bad["final_loss"]) == (
        0,
        "reached",
        "diverged",
        None,
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model resnet20-papr", "did you mean 'resnet20-paper'"),
        ("--model resnet21", "6n+2"),
        ("--norm group", "mlp has no normalisation"),
        ("--data mnits", "did you mean 'mnist'"),
        ("--optimizer optax:adamww", "did you mean 'optax:adamw'"),
        ("--batch-sizes 0,8", "from 1 to 5000"),
        ("--batch-sizes 8,x", "--batch-sizes takes whole numbers"),
        ("--lr nan", "finite"),
        ("--target inf", "finite"),
        ("--hyper b1", "--hyper takes NAME=VALUE"),
        ("--batch-size 8", "--batch-sizes"),
        ("missing.toml", "cannot read the study file"),
        ("typo.toml", "did you mean 'max_epochs'"),
        ("mine.py", "is not TOML"),
        ("--problem mine.py", "file.py:function"),
        ("--problem mine.py:mkae", "did you mean 'make'"),
        ("--problem mine.py:broken", "mine.py:9 with ZeroDivisionError"),
        ("--problem mine.py:make --model cnn", "drop --model"),
        ("--out .", "holds other work"),
        ("--out mine.py", "is a file"),
        ("--out gs://bucket/run", "is a URL"),
        ("--data mnist --cache-dir s3://bucket", "is a URL"),
        ("--seeds 100000000", "from 1 to 100000"),
        ("--hidden 100000000", "weights alone need 296.2 GiB"),
        ("--model resnet60000002", "at most 1202 layers"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(cli, flags, message, compilations):
    Path("typo.toml").write_text("max_epoch = 3")
    Path("mine.py").write_text(PROBLEM)
    code, out, err = cli("scan", *flags.split())
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert not compilations
    assert {path.name for path in Path().iterdir()} - {"__pycache__"} == {"typo.toml", "mine.py"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_study_file_as_windows_saves_it(tmp_path, encoding):
    study = tmp_path / "study.toml"
    study.write_bytes('batch_sizes = "4..20,100"\r\nout = "here"\r\n'.encode(encoding))
    assert resolve(study, {"batch_sizes": None, "out": None}) == {
        "batch_sizes": [4, 8, 16, 100],
        "out": str(tmp_path / "here"),
    }


def test_a_dry_run_prints_the_plan_and_writes_nothing(cli):
    Path("mine.py").write_text(PROBLEM)
    code, out, _ = cli(
        "scan", "--problem", "mine.py:make", "--batch-sizes", 8, "--memory", "1GiB", "--dry-run"
    )
    assert code == 0
    for words in "one compiled program", "a device, of 1 GiB", "Worst case: 0:":
        assert words in out
    assert not Path("cbs-results").exists()


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("memory", "1.5GiB", 3 * 2**29),
        ("memory", "500 MB", 5e8),
        ("time_limit", "30m", 1800),
        ("time_limit", "1:30:05", 5405),
    ],
)
def test_units(name, text, value):
    assert resolve(None, {name: text}) == {name: value}


@pytest.mark.slow
@pytest.mark.parametrize("command", ["search", "estimate"])
def test_search_and_estimate_share_the_flags_and_account_for_every_optimizer(cli, command):
    Path("mine.py").write_text(PROBLEM)
    flags = "--problem", "mine.py:make", "--batch-sizes", "2..64", "--target", 0.01, "--no-timing"
    flags += "--optimizer", "sgd(lr=0.02),sgd(lr=0.03)", "--out", "results"
    code, out, _ = cli(command, *flags, "--budget", 1)
    assert (code, "sgd (lr=0.03)" in out, "budget" in out) == (0, True, True)
    assert "report.html" not in out
    code, out, _ = cli(command, *flags, "--json")
    document = json.loads(out)
    assert (code, len(document["groups"]), document["examples_used"] > 0) == (0, 2, True)
    for name in "recommended", "b_star", "b_crit", "b_overhead":
        assert {name, f"{name}_interval"} <= document["groups"][0].keys()
    assert 2 <= document["groups"][0]["recommended"] <= 64
    assert json.loads(cli("fit", "results", "--json")[1])["groups"] == document["groups"]
    sizes = re.findall(r"^ +(\d+) +\d+ ", cli("theory", "results")[1].split("Theorem")[0], re.M)
    assert sizes == sorted(sizes, key=int) != []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lr = " + "[" * 5000 + "]" * 5000, "more than 16 deep"),
        ("[hyper" + ".a" * 20 + "]", "more than 16 deep"),
        ("#" * 2**21, "over the limit of 1 MiB"),
        ('out = "gs://bucket/run"', "is a URL"),
    ],
    ids=["arrays", "tables", "size", "url"],
)
def test_a_study_file_past_a_limit_is_refused(cli, text, message):
    Path("study.toml").write_text(text)
    code, _, err = cli("scan", "study.toml")
    assert (code, err.count("\n"), message in err) == (2, 1, True)


def test_the_answer_is_printed_before_the_page_is_drawn(cli, capsys, monkeypatch):
    printed = []
    monkeypatch.setattr(
        "cbs_jax.study.running.write_page", lambda _: printed.append(capsys.readouterr().out)
    )
    flags = "--optimizer", "adam", "--batch-sizes", "64", "--max-steps", "2", "--no-statistics"
    code, out, _ = cli("scan", *flags, "--out", "here")
    assert code == 0
    assert printed[0].startswith("adam")
    assert out == "\nResults are in here.\n"
