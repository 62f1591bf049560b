"""The problem that a scan's options name: a built-in model on a data set, or a user's file."""

import importlib.util
import sys
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from cbs_jax.data import load_data
from cbs_jax.engine.problem import Problem
from cbs_jax.errors import InputError, blaming, check_count, unknown_name
from cbs_jax.models import make_model

MODEL_OPTIONS = ("hidden", "norm", "ghost_size")
OPTIONS = (
    "problem",
    "data",
    "cache_dir",
    "train_examples",
    "model",
    "running_averages",
    *MODEL_OPTIONS,
)
HELD_OUT = 0.1


def make_problem(options: dict[str, Any]) -> Problem:
    if "problem" in options:
        if clash := [name for name in OPTIONS[1:] if name in options]:
            flag = clash[0].replace("_", "-")
            raise InputError(f"--problem brings its own model and data; drop --{flag}")
        return _from_file(options["problem"])

    name = options.get("model", "mlp")
    shape = {key: options[key] for key in MODEL_OPTIONS if key in options}
    make_model(name, **shape)  # A misspelt name should not wait for a download.
    dataset = load_data(options.get("data", "mnist5k"), cache_dir=options.get("cache_dir"))
    train, validation = dataset.train, dataset.test
    if options.get("stopping_rule") == "validation" and validation is None:
        validation, train = _split(train, max(round(HELD_OUT * len(train[1])), 1))
    if "train_examples" in options:
        count = check_count("--train-examples", options["train_examples"], len(train[1]))
        train, _ = _split(train, count)
    return Problem.from_flax(
        make_model(name, num_classes=dataset.num_classes, **shape),
        data=train,
        eval_data=validation,
        running_averages=options.get("running_averages", False),
    )


def _split(data: tuple[np.ndarray, np.ndarray], count: int) -> tuple[Any, Any]:
    """`count` examples drawn once and for all, and the rest."""
    # NumPy promises that this generator's stream never changes.
    chosen = np.random.RandomState(0).permutation(len(data[1])) < count
    return tuple(x[chosen] for x in data), tuple(x[~chosen] for x in data)


def _from_file(reference: str) -> Problem:
    path, _, name = reference.rpartition(":")
    file = Path(path).expanduser().absolute()
    spec = importlib.util.spec_from_file_location("cbs_jax_problem", file)
    if not (name.isidentifier() and spec and spec.loader):
        raise InputError(f"--problem takes file.py:function, not {reference!r}")
    if not file.is_file():
        raise InputError(f"there is no file {path}; check the path in --problem")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    # As when Python runs the file, it can import its neighbours.
    sys.path.insert(0, str(file.parent))
    with blaming(f"loading {path}"):
        spec.loader.exec_module(module)
    if not hasattr(module, name):
        raise unknown_name(f"function in {path}:", name, [x for x in vars(module) if x[0] != "_"])
    with blaming(f"{name}()"):
        problem = getattr(module, name)
        problem = problem() if callable(problem) else problem
    if not isinstance(problem, Problem):
        raise InputError(f"{name}() must return a cbs_jax.Problem, not {type(problem).__name__}")
    return problem


def read_reference(path: str) -> list[np.ndarray]:
    """The arrays of `np.savez(path, *jax.tree.leaves(params))`."""
    try:
        with np.load(Path(path).expanduser()) as arrays:
            return list(arrays.values())
    except (OSError, ValueError, EOFError, TypeError, zipfile.BadZipFile) as error:
        raise InputError(f"cannot read {path} as arrays ({error}); save it with np.savez") from None
