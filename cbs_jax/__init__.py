"""Find the critical batch size. Only the names in `__all__` are public.

Each loads on first use, so that reading logs or asking for help never imports JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cbs_jax.api import scan

_EXPORTS = {
    "api": ("scan",),
    "data": ("Dataset", "load_data"),
    "engine.problem": ("Problem",),
    "engine.single": ("steps_to_target",),
    "errors": ("InputError",),
    "models": ("make_model",),
    "optim.alias": ("adam", "amsgrad", "momentum", "sgd"),
    "optim.rules": ("Rule",),
    "optim.schedules": ("inverse_sqrt_schedule", "step_decay_schedule"),
    "study.records": ("Run",),
    "study.result": ("ScanResult", "load"),
}
__all__ = sorted(name for names in _EXPORTS.values() for name in names)


def __getattr__(name: str) -> Any:
    for module, names in _EXPORTS.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
