import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.parametrize(
    ("devices", "selection"),
    [(2, "(lanes or gpus) and not meshes"), (4, "not (gpus or meshes)"), (8, "meshes")],
)
def test_on_several_devices(devices, selection):
    """JAX fixes its devices when it starts, so these tests need processes of their own."""
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            Path(__file__).with_name("devices"),
            "-k",
            selection,
        ],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
