"""Standard streams that lack characters, or that fail."""

import errno
import io
import os
import subprocess
import sys
from pathlib import Path

import pytest

import cbs_jax as cbs
from cbs_jax.cli import main

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "tests/folders/format-1"


def narrow_stdout(monkeypatch, encoding):
    monkeypatch.setattr(sys, "stdout", stream := io.TextIOWrapper(io.BytesIO(), encoding))
    return stream


@pytest.mark.parametrize("encoding", ["cp1252", "latin-1"])
@pytest.mark.parametrize(
    ("arguments", "words"),
    [(["scan", "--help"], "--reference theta"), (["theory", str(FOLDER)], "tight b*")],
)
def test_notation_is_spelt_out_where_the_encoding_lacks_it(monkeypatch, encoding, arguments, words):
    stream = narrow_stdout(monkeypatch, encoding)
    assert main(arguments) == 0
    text = stream.buffer.getvalue().decode(encoding)
    assert words in text
    assert "\\u" not in text


def test_a_result_can_be_printed_in_any_encoding(monkeypatch):
    result, stream = cbs.load(FOLDER), narrow_stdout(monkeypatch, "ascii")
    print(result, result.fit(), flush=True)
    assert b"b* = " in stream.buffer.getvalue()


def test_a_full_disk_under_the_output_gets_one_line(monkeypatch, capsys):
    class Full(io.StringIO):
        def write(self, text):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(sys, "stdout", Full())
    assert main(["theory", str(FOLDER)]) == 2
    assert capsys.readouterr().err == "error: cannot write the output: No space left on device\n"


@pytest.mark.slow
def test_a_scan_outlives_the_reader_of_its_output(tmp_path):
    flags = [
        "--optimizer",
        "sgd",
        "--batch-sizes",
        "8",
        "--target",
        "0.01",
        "--no-timing",
        "--no-statistics",
    ]
    command = [sys.executable, "-m", "cbs_jax", "scan", *flags, "--out", tmp_path, "--problem"]
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run(
        [*command, ROOT / "tests/problems.py:regression"], stdout=writing, stderr=writing
    )
    os.close(writing)
    assert done.returncode == 1
    assert [run.status for run in cbs.load(tmp_path).runs] == ["reached"]
    assert (tmp_path / "report.html").exists()
