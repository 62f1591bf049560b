import json
import sys

import pytest


@pytest.fixture
def lines_in():
    """Reads the lines that a folder's starts wrote, in the order of the files' names."""

    def read(folder):
        files = sorted(folder.rglob("cbs_jax-*.jsonl"), key=lambda file: file.name)
        return [json.loads(line) for file in files for line in file.read_text().splitlines()]

    return read


@pytest.fixture(autouse=True, scope="module")
def _on_this_machine_only():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("MASTER_ADDR", "127.0.0.1")
        patch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
        yield
