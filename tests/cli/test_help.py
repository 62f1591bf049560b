"""The command line speaks of flags, and shows the few that most people need first."""

import re
import shlex
from pathlib import Path

import pytest

import cbs_jax as cbs
from cbs_jax.cli.flags import FLAGS
from cbs_jax.core.options import STUDIES

FOLDER = shlex.quote(str(Path(__file__).parents[1] / "folders/format-1"))


@pytest.mark.parametrize("command", [*STUDIES, "fit", "report", "extrapolate"])
def test_help_leads_with_a_few_flags(command, cli):
    _, *sections = re.split(r"^(?=[A-Z][^\n]*:$)", cli(command, "--help")[1], flags=re.M)
    flags = {text.partition(":")[0]: re.findall(r"^  (--[\w-]+)", text, re.M) for text in sections}
    first, *others = (title for title in flags if flags[title])
    assert (first, len(others) >= 2) == ("Main options", True)
    assert len(flags[first]) <= 13


@pytest.mark.parametrize(
    ("arguments", "flag"),
    [
        ("scan --target 0.1 --fixed-examples 100", "--fixed-examples"),
        ("scan --max-steps 0", "--max-steps"),
        ("scan --lr-batch 8", "--lr-batch"),
        ("scan --eval-chunk 0", "--eval-chunk"),
        ("scan --microbatch-size -1", "--microbatch-size"),
        ("scan --hyper-scaling fast", "--hyper-scaling"),
        ("scan --stopping-rule validation --metric loss --eval-examples 0", "--eval-examples"),
        ("search --multiple-of 0", "--multiple-of"),
        ("estimate --pilot-batch 0", "--pilot-batch"),
        ("ramp --sampling epochs", "--sampling"),
        ("ladder --model-sizes 8", "--"),
        ("scan --command 'true {batch_size}' --target 1 --seeds 0", "--seeds"),
        (f"fit {FOLDER} --last-loss", "--last-loss"),
        ("fit runs.csv --multiple-of 0", "--multiple-of"),
        ("extrapolate runs.csv", "--tokens or --examples"),
    ],
)
def test_a_message_names_flags_and_no_python_argument(arguments, flag, cli):
    code, _, message = cli(*shlex.split(arguments))
    assert (code, flag in message) == (2, True), message
    assert [name for name in FLAGS if "_" in name and name in message] == []


def test_in_python_the_same_message_names_the_argument(cli):
    cli("fit", "runs.csv", "--multiple-of", 0)
    with pytest.raises(cbs.InputError, match="^multiple_of must"):
        cbs.fit({8: 100}, multiple_of=0)
