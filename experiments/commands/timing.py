"""Times a command from its start to its exit."""

import compileall
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]


def timed(command: list[str], cache: str) -> tuple[float, dict[str, Any]]:
    """The seconds that `python -m` takes on a module with its arguments, and the JSON printed."""
    # An installed package has its bytecode, as the peers' libraries do.
    compileall.compile_dir(ROOT / "cbs_jax", quiet=1)
    started, environment = time.perf_counter(), os.environ | {"XDG_CACHE_HOME": cache}
    done = subprocess.run(
        [sys.executable, "-m", *command], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{done.stderr}")
    return time.perf_counter() - started, json.loads(done.stdout)
