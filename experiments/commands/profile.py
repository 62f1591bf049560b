"""Runs `cbs-jax` with these arguments, and adds the seconds of each phase to its JSON output."""

import collections
import contextlib
import importlib
import io
import json
import pkgutil
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

from cbs_jax.cli import main as run_command

COMPILED = "cbs_jax.trainers.compiled"
PHASES = {
    "Tracing": f"{COMPILED}.program.LoopProgram.lower",
    "Compiling": f"{COMPILED}.program.LoopProgram.compile",
    "Timing steps": f"{COMPILED}.preparation.time_steps",
    "Training": f"{COMPILED}.trainer.CompiledTrainer.wait",
    "The page": "cbs_jax.study.running.write_page",
}


def main() -> None:
    seconds: dict[str, float] = collections.defaultdict(float)

    def timed(phase: str, fun: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            started = time.perf_counter()
            result = fun(*arguments)
            seconds[phase] += time.perf_counter() - started
            return result

        return call

    timed("Importing", importlib.import_module)(f"{COMPILED}.trainer")
    for phase, name in PHASES.items():
        mock.patch(name, timed(phase, pkgutil.resolve_name(name))).start()
    with contextlib.redirect_stdout(io.StringIO()) as output:
        run_command()
    print(json.dumps(json.loads(output.getvalue()) | {"phases": seconds}))


if __name__ == "__main__":
    main()
