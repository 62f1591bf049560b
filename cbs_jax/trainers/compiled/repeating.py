"""Tells whether today's code computes what an earlier run's did, by training that run again.

The same code can trace differently under another JAX, so a trace cannot settle that.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import msgspec
import numpy as np

from cbs_jax.core.options import Options
from cbs_jax.core.run import Run, listing
from cbs_jax.problem.problem import Problem, model_of, with_model

# Losses agree if they are within this share of each other, beside what rounding can grow to.
_TOLERANCE = 2e-4
# How far rounding grows is seen from initial weights that are off by this share, times a margin.
_NUDGE, _MARGIN = 1e-5, 10
# A check that gave up early has an error, of which so many are allowed.
_ERRORS = 4
# A changed loss shows at once, so these few steps come first.
_FIRST_STEPS = 8

# (problem, options, run, step) -> that run, trained up to that step
Train = Callable[[Problem, Options, Run, int], Run]


def repeats(earlier: Run, problem: Problem, options: Options, most: int, train: Train) -> bool:
    """Whether the `earlier` run's losses come out again, over at `most` so many steps."""
    own, fresh = _options_for(earlier, options), Run(**listing(earlier))
    last = min(int(earlier.curve["steps"][-1]), most)
    for step in sorted({min(_FIRST_STEPS, last), last}):
        again = train(problem, own, fresh, step)
        if _agree(earlier, again, None):
            continue
        if not _agree(earlier, again, train(_nudged(problem), own, fresh, step)):
            return False
    return True


def _options_for(run: Run, options: Options) -> Options:
    """Those of a study of just that run's size and seed, which keeps nothing."""
    budget: dict[str, Any] = {"max_steps": run.max_steps, "max_epochs": None, "max_examples": None}
    if run.fixed_examples:
        budget = {
            "fixed_examples": tuple(sorted({run.fixed_examples, *(options.fixed_examples or ())}))
        }
    return msgspec.structs.replace(
        options,
        batch_sizes=(run.batch_size,),
        ramps=(),
        seeds=(run.seed,),
        lanes=1,
        out=None,
        timing=False,
        statistics=False,
        reference="last",
        **budget,
    )


def _nudged(problem: Problem) -> Problem:
    model = model_of(problem)

    def nudge(x: jax.Array) -> jax.Array:
        share = max(_NUDGE, 2 * float(jnp.finfo(x.dtype).eps))  # type: ignore[no-untyped-call]
        return x * (1 + share * jnp.sin(x / _NUDGE))

    def init(key: jax.Array) -> Any:
        params, state = model.init(key)
        return jax.tree.map(nudge, params), state

    return with_model(problem, model._replace(init=init))


def _agree(earlier: Run, again: Run, nudged: Run | None) -> bool:
    curves = [run.curve for run in (earlier, again, nudged or again)]
    rows = min(len(curve["steps"]) for curve in curves)
    before, now, other = ({name: x[:rows] for name, x in curve.items()} for curve in curves)
    # A run's last check may fall between the usual ones.
    is_shared = before["steps"] == now["steps"]
    errors = _ERRORS * np.nan_to_num(before["error"] + now["error"])
    drift = np.fmax.accumulate(np.abs(other["batch_loss"] - now["batch_loss"]))
    for name, slack in ("batch_loss", 0), ("value", errors):
        allowed = _TOLERANCE * np.abs(before[name]) + _MARGIN * drift + slack
        if np.any(is_shared & (np.abs(now[name] - before[name]) > allowed)):
            return False
    is_lost = np.isnan(now["batch_loss"]) & np.isfinite(before["batch_loss"])
    return not np.any(is_shared & is_lost)
