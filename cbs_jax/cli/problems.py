"""The problem that a scan's options name: a built-in model on a data set, or a user's file."""

import functools
import importlib.util
import sys
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numpy as np

from cbs_jax.cli.flags import ProblemFlags
from cbs_jax.data import Dataset, load_data, load_text
from cbs_jax.errors import InputError, blaming, check_count, unknown_name
from cbs_jax.models import make_model
from cbs_jax.problem.problem import Problem

HELD_OUT = 0.1


def make_problem(given: dict[str, Any], needs_validation: bool) -> Problem:
    """The problem that some of `ProblemFlags` name."""
    flags = ProblemFlags(**given)
    if flags.problem is not None:
        name, problem = _from_file(given)
        with blaming(f"{name}()"):
            problem = problem() if callable(problem) else problem
        if not isinstance(problem, Problem):
            raise InputError(
                f"{name}() must return a cbs_jax.Problem, not {type(problem).__name__}"
            )
        return problem

    shape = {
        name: getattr(flags, name) for name in ("hidden", "norm", "ghost_size", "width", "depth")
    }
    model = functools.partial(make_model, flags.model, **shape)
    model()  # A misspelt name should not wait for a download.
    dataset = _load(flags, "data" in given)
    train, validation = dataset.train, dataset.test
    if needs_validation and validation is None:
        validation, train = _split(train, max(round(HELD_OUT * len(train[1])), 1))
    if flags.train_examples is not None:
        train, _ = _split(
            train, check_count("--train-examples", flags.train_examples, len(train[1]))
        )
    return Problem.from_flax(
        model(num_classes=dataset.num_classes),
        data=train,
        eval_data=validation,
        running_averages=flags.running_averages,
    )


def make_family(given: dict[str, Any], needs_validation: bool) -> Callable[[int], Problem]:
    """From a size to a problem: the user's function, or the transformer of that width."""
    if "problem" in given:
        return cast(Callable[[int], Problem], _from_file(given)[1])
    if given["model"] != "transformer" or "width" in given:
        raise InputError(
            "--model-sizes are the widths of the transformer, so drop --model and --width; for "
            "another family, give --problem a function of the size"
        )
    return lambda width: make_problem(given | {"width": width}, needs_validation)


def _load(flags: ProblemFlags, has_data: bool) -> Dataset:
    if flags.model != "transformer":
        if (flags.context, flags.token_dtype) != (None, None):
            raise InputError("--context and --token-dtype belong to --model transformer")
        return load_data(flags.data, cache_dir=flags.cache_dir)
    if not has_data:
        raise InputError("a transformer needs --data FILE, with text or token IDs")
    context = 64 if flags.context is None else flags.context
    return load_text(flags.data, context=context, dtype=flags.token_dtype)


def _split(data: tuple[np.ndarray, np.ndarray], count: int) -> tuple[Any, Any]:
    """`count` examples drawn once and for all, and the rest."""
    # NumPy promises that this generator's stream never changes.
    chosen = np.random.RandomState(0).permutation(len(data[1])) < count
    return tuple(x[chosen] for x in data), tuple(x[~chosen] for x in data)


def _from_file(given: dict[str, Any]) -> tuple[str, Any]:
    """The name that --problem gives, and its value in that file."""
    if clash := [name.replace("_", "-") for name in given if name != "problem"]:
        raise InputError(f"--problem brings its own model and data; drop --{clash[0]}")
    reference = given["problem"]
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
    return name, getattr(module, name)


def read_reference(path: str) -> list[np.ndarray]:
    """The arrays of `np.savez(path, *jax.tree.leaves(params))`."""
    try:
        with np.load(Path(path).expanduser()) as arrays:
            return list(arrays.values())
    except (OSError, ValueError, EOFError, TypeError, zipfile.BadZipFile) as error:
        raise InputError(f"cannot read {path} as arrays ({error}); save it with np.savez") from None
