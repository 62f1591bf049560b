"""No file, folder name or message holds a secret that came through a command."""

import json
import shlex
import sys
from pathlib import Path

import pytest

import cbs_jax as cbs
from cbs_jax import redaction
from cbs_jax.store.migration import command_identity

OLD, NEW = "madeUp-4f9c2b71e0", "madeUp-renewed-77aa"
SPELLINGS = [
    "HF_TOKEN={}",
    "PGPASSWORD={}",
    "AWS_SECRET_ACCESS_KEY={}",
    "--api-key {}",
    "--apiKey={}",
    "--hub_token {}",
    "+wandb.key={}",
    "-e WANDB_API_KEY={}",
    "--export=ALL,HF_TOKEN={},A=1",
    "--data https://me:{}@example.invalid/set",
    "--data https://{}@example.invalid/set",
    "--data 'https://example.invalid/set?a=1&X-Amz-Signature={}'",
    "--header 'Authorization: Bearer {}'",
    """--config '{{"logger": {{"password": "{}"}}}}'""",
    "-c 'TOKEN={} python train.py'",
    "-u me:{}",
    "--user=me:{}",
    "--set db.password {}",
    "--env HF_TOKEN {}",
    "API_KEY_PROD={}",
    "--password-db {}",
]
TRAINER = """
import json, os, sys
print(sys.argv, json.dumps(sys.argv), dict(os.environ))
if sys.argv[1] == "64":
    sys.exit(f"cannot log in with {sys.argv[2:]}")
for step in range(1, 999):
    print(json.dumps(dict(step=step, loss=(10 + 400 / int(sys.argv[1])) / step)))
"""


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_secret_is_hidden_and_can_be_renewed(spelling):
    old, new = (command_identity(shlex.split(f"run {spelling.format(x)}")) for x in (OLD, NEW))
    assert old == new
    assert ("madeUp" in old["text"], "***" in old["text"]) == (False, True)


@pytest.mark.parametrize(
    "spelling",
    [
        "--max-tokens {}",
        "--max-token {}",
        "--tokenizer gpt{}",
        "--eos-token {}",
        "--sort-key field{}",
        "--key-dim {}",
        "--key c4_short_v{}",
        "--second-pass adamw_lr{}",
        "MAX_TOKEN={}",
        "--tokenizer-revision 3f2a9c1d5e7b4a608c9d1e2f3a4b5c6d7e8f{}",
        "--token [{}]",
        "--model hf_llama_{}b_instruct_chat",
        "--revision 3f2a9c1d5e7b4a608c9d1e2f3a4b5c6d7e8f{}",
        "--use-auth-token --lr {}",
    ],
)
def test_a_setting_with_a_suspect_name_still_tells_studies_apart(spelling):
    one, other = (command_identity(shlex.split(f"run {spelling.format(x)}")) for x in (1024, 2048))
    assert one["digest"] != other["digest"]


def test_a_token_is_known_by_its_form_under_any_name():
    for token in "hf_" + "aB3" * 11, "9f8e7d6c5b4a39281706f5e4d3c2b1a0":
        assert redaction.shown(["run", "-k", token]) == "run -k '***'"


@pytest.mark.parametrize(
    ("spelling", "secret"),
    [
        ("OPENAI_KEY={}", "0b9f6c1e-7a52-4d3b-9e18-5c2f4a6d8b70"),
        ("--s3-key {}", "mAdeUp7Xk/Q2vLrT9/zPw4NcYb8HsJd1"),
        ("TOKEN_HF={}", "made123up456"),
        ("--db postgres://me:{}@host/db", "p@ss/w0rd"),
        ("--db me:{}@host:5432/db", "madeUp"),
    ],
)
def test_a_secret_under_a_less_telling_name_is_hidden(spelling, secret):
    shown = redaction.shown(spelling.format(secret).split())
    assert shlex.split(shown) == spelling.format("***").split()


def test_a_secret_that_a_script_exports_stays_out_of_the_logs(no_page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(TRAINER)
    Path("run.sh").write_text(f"set -x\nexport WANDB_API_KEY={OLD}\n{sys.executable} train.py $1")
    cbs.scan(command="sh run.sh {batch_size}", batch_sizes=[4], target=1, out="out")
    log = next(Path("out/logs").iterdir()).read_text()
    assert (OLD in log, "WANDB_API_KEY=***" in log) == (False, True)


@pytest.mark.slow
def test_nothing_that_a_study_writes_or_says_holds_a_secret(cli, tmp_path, monkeypatch):
    Path("train.py").write_text(TRAINER)
    monkeypatch.setenv("OTHER_API_KEY", "madeUp-inherited-1")

    def study(secret):
        command = f"{sys.executable} train.py {{batch_size}} --password '{secret} \"é'"
        return cli(
            "scan", "--command", command, "--batch-sizes", "4,16,64", "--target", 1, "--json"
        )

    outputs = [study(OLD), study(NEW)]
    (folder,) = tmp_path.glob("cbs-results/*")
    assert [run["status"] for run in json.loads(outputs[1][1])["runs"]][1:] == ["reached", "failed"]
    assert next(folder.glob("logs/*-b4-*")).read_text().count("cbs_jax starts") == 1
    files = [file.read_bytes() for file in folder.rglob("*") if file.is_file()]
    assert [x for x in (*files, repr(outputs).encode()) if b"madeUp" in x] == []


@pytest.mark.parametrize(
    "arguments",
    [
        ["--command", f"HF_TOKEN={OLD} true {{batch_size}}"],
        ["--command", "env", "x.toml", f"HF_TOKEN={OLD}"],
        ["--command", "true {batch_size} {token}", "--hyper", f"token={OLD}"],
    ],
)
def test_a_refusal_does_not_repeat_a_secret(cli, arguments):
    code, _, err = cli("scan", "--target", 1, *arguments)
    assert (code, OLD in err) == (2, False)


def test_the_advice_to_resume_does_not_repeat_a_secret(cli, monkeypatch, no_page):
    Path("train.py").write_text(TRAINER)
    command = f"env TOKEN={OLD} {sys.executable} train.py {{batch_size}}"
    arguments = ["scan", "--command", command, "--target", "1", "--time-limit", "1e-9"]
    monkeypatch.setattr(sys, "argv", ["cbs-jax", *arguments])
    _, _, err = cli(*arguments)
    assert ("To resume" in err, "TOKEN=***" in err, OLD in err) == (True, True, False)


def test_python_gets_the_same_refusal():
    with pytest.raises(cbs.InputError, match=r"no program 'HF_TOKEN=\*\*\*'"):
        cbs.scan(command=f"HF_TOKEN={OLD} true {{batch_size}}", batch_sizes=[1], target=1)
