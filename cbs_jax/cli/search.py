"""`cbs-jax search` and `cbs-jax estimate`: the flags of `scan`, and a few more."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any

from cbs_jax.cli.scan import Text, option, scan, train

_OVERHEAD = option("X", "The share of extra examples to accept (default 0.2).")
_BUDGET = option("N", "The most examples to use, over all runs.")


def _like_scan(name: str, summary: str, **extra: Any) -> Callable[..., None]:
    def command(**flags: Any) -> None:
        train(name, **flags)

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    study, *shared = inspect.signature(scan).parameters.values()
    own = {
        flag: inspect.Parameter(flag, kind, default=None, annotation=Annotated[Text, help_text])
        for flag, help_text in extra.items()
    }
    parameters = [
        study,
        *own.values(),
        *(flag for flag in shared if flag.name not in (*own, "dry_run")),
    ]
    command.__name__, command.__doc__ = name, summary
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return command


search = _like_scan(
    "search",
    "Find the batch size to use, from the few runs of a scan that decide it.",
    overhead=_OVERHEAD,
    budget=_BUDGET,
    seeds=option("N", "The most seeds to try at one size (default 3), or a list of them."),
)
estimate = _like_scan(
    "estimate",
    "Predict the batch size to use, from one pilot run.",
    lr_scaling=option("NAME", "How the rate follows b: none (default) or tuned."),
    overhead=_OVERHEAD,
    budget=_BUDGET,
    pilot_batch=option("N", "The pilot's batch size (default: the middle of the sizes)."),
    seeds=option("N,", "The pilot's seed, with a comma after it (default 0)."),
)
