"""`cbs-jax fit`, as a user runs it."""

import json
import subprocess
import sys

import pytest

STEPS = [46000, 23000, 13282, 7000, 3840, 2528, 1917, 1600, 1600]


def run(*arguments, flags=()):
    command = [sys.executable, *flags, "-m", "cbs_jax", "fit", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.fixture
def table(tmp_path):
    rows = (f"[bold]net,{64 * 2**i},{steps}\n" for i, steps in enumerate(STEPS))
    path = tmp_path / "steps.csv"
    path.write_text("model,Batch Size,K\n" + "".join(rows))
    return path


def test_text_leads_with_the_answer_and_says_how_the_file_was_read_without_loading_jax(table):
    result = run(table, flags=["-X", "importtime"])
    assert "'Batch Size' as batch size" in result.stdout
    assert result.stdout.startswith("[bold]net\n  Use batch size 512.\n")
    assert "b_overhead" not in result.stdout
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "numpy" in imported
    assert not {"jax", "matplotlib"} & imported


def test_details_has_the_other_definitions_and_a_multiple_moves_the_size(table):
    text = run(table, "--details", "--multiple-of", 80).stdout
    assert ("Use batch size 640." in text, "b_overhead" in text) == (True, True)


def test_json_is_one_strict_document(table):
    document = json.loads(run(table, "--json").stdout, parse_constant=pytest.fail)
    (group,) = document["groups"]
    assert group["b_overhead"] == pytest.approx(745.32, abs=0.005)
    for name in ("recommended", "b_star", "b_crit", "b_overhead"):
        low, high = group[f"{name}_interval"]
        assert low <= group[name] <= high


def test_flags_reach_the_reader(tmp_path):
    rows = (f"n{b},2,{k},{(1 + 8 / b) / k}\n" for b in (1, 2, 4, 8) for k in range(1, 20))
    path = tmp_path / "curves.csv"
    path.write_text("job,width,tick,ce\n" + "".join(rows))
    flags = (
        r"--target 1 --run-column job --pattern n(\d+) --steps-column tick --loss-column ce "
        "--by width --devices 4 --updates-per-step 10 --json"
    )
    (group,) = json.loads(run(path, *flags.split()).stdout)["groups"]
    assert group["label"] == "width=2"
    points = {point["batch_size"]: point["steps"] for point in group["points"]}
    assert points == {4: 90, 8: 50, 16: 30, 32: 20}


def test_bad_input_exits_with_2_and_names_the_cause(table):
    result = run(table, "--by", "colour")
    assert (result.returncode, result.stdout) == (2, "")
    assert "no column is named 'colour'" in result.stderr
    assert "Traceback" not in result.stderr
