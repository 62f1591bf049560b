"""Find the critical batch size. Only the names in `__all__` are public.

Each loads on first use, so that reading logs or asking for help never imports JAX.
"""

import importlib
from typing import TYPE_CHECKING

__all__ = [
    "Answer",
    "Dataset",
    "Extrapolation",
    "Fit",
    "InputError",
    "LossTerms",
    "Prediction",
    "Problem",
    "Ramp",
    "RampResult",
    "Result",
    "Rule",
    "Run",
    "ScanResult",
    "SearchResult",
    "Statistics",
    "adam",
    "amsgrad",
    "estimate",
    "extrapolate",
    "find_ramp",
    "fit",
    "follow_ramp",
    "get_noise_scale",
    "get_statistics",
    "inverse_sqrt_schedule",
    "ladder",
    "load",
    "load_data",
    "load_text",
    "make_model",
    "momentum",
    "parallel_sgd",
    "plan",
    "report",
    "scan",
    "search",
    "sgd",
    "step_decay_schedule",
    "steps_to_target",
    "theory",
    "track_statistics",
    "value_and_grad",
    "with_eval_params",
]

if TYPE_CHECKING:
    from cbs_jax import report, theory
    from cbs_jax.api import estimate, extrapolate, find_ramp, fit, ladder, load, plan, scan, search
    from cbs_jax.core.answer import Answer
    from cbs_jax.core.ramp import Ramp
    from cbs_jax.core.run import Run
    from cbs_jax.core.statistics import Statistics
    from cbs_jax.data import Dataset, load_data, load_text
    from cbs_jax.engine.single import steps_to_target
    from cbs_jax.errors import InputError
    from cbs_jax.models import make_model
    from cbs_jax.optim.eval_params import with_eval_params
    from cbs_jax.optim.ramping import follow_ramp
    from cbs_jax.optim.rules import Rule, adam, amsgrad, momentum, parallel_sgd, sgd
    from cbs_jax.optim.schedules import inverse_sqrt_schedule, step_decay_schedule
    from cbs_jax.problem.model import LossTerms
    from cbs_jax.problem.problem import Problem
    from cbs_jax.report.result import Result
    from cbs_jax.stats.gradients import value_and_grad
    from cbs_jax.stats.transform import get_noise_scale, get_statistics, track_statistics

    Extrapolation = Fit = Prediction = RampResult = ScanResult = SearchResult = Result
else:
    # What each call returns has a name of its own, though all are one class.
    _RESULTS = "Extrapolation", "Fit", "Prediction", "RampResult", "ScanResult", "SearchResult"
    _HOMES = {
        "api": (
            "estimate",
            "extrapolate",
            "find_ramp",
            "fit",
            "ladder",
            "load",
            "plan",
            "scan",
            "search",
        ),
        "core.answer": ("Answer",),
        "report.result": ("Result",),
        "data": ("Dataset", "load_data", "load_text"),
        "problem.model": ("LossTerms",),
        "problem.problem": ("Problem",),
        "engine.single": ("steps_to_target",),
        "errors": ("InputError",),
        "models": ("make_model",),
        "optim.eval_params": ("with_eval_params",),
        "optim.ramping": ("follow_ramp",),
        "core.ramp": ("Ramp",),
        "optim.rules": ("Rule", "adam", "amsgrad", "momentum", "parallel_sgd", "sgd"),
        "optim.schedules": ("inverse_sqrt_schedule", "step_decay_schedule"),
        "stats.gradients": ("value_and_grad",),
        "core.statistics": ("Statistics",),
        "stats.transform": ("get_noise_scale", "get_statistics", "track_statistics"),
        "core.run": ("Run",),
    }

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        name = "Result" if name in _RESULTS else name
        for home, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"{__name__}.{home}"), name)
        return importlib.import_module(f"{__name__}.{name}")

    def __dir__() -> list[str]:
        return __all__
