"""Every sentence, table, figure and page. Nothing here needs JAX.

Each `plot_` function draws on `ax`, or else on a new pyplot figure, and returns the axes.
"""

import importlib
from typing import TYPE_CHECKING

__all__ = [
    "plot_bound",
    "plot_final_loss",
    "plot_law",
    "plot_loss",
    "plot_sfo",
    "plot_statistic",
    "plot_steps",
    "plot_targets",
    "plot_theory",
    "plot_time",
    "plot_tradeoff",
    "write_report",
]

if TYPE_CHECKING:
    from cbs_jax.report.final_loss import plot_final_loss
    from cbs_jax.report.law import plot_law
    from cbs_jax.report.page import write_report
    from cbs_jax.report.scaling import plot_sfo, plot_steps, plot_targets, plot_time, plot_tradeoff
    from cbs_jax.report.theorem import plot_bound, plot_theory
    from cbs_jax.report.training import plot_loss, plot_statistic
else:
    _HOMES = "final_loss", "law", "page", "scaling", "theorem", "training"

    def __getattr__(name: str) -> object:
        """These load on first use, since text alone should not wait for matplotlib."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        homes = (importlib.import_module(f"{__name__}.{home}") for home in _HOMES)
        return next(getattr(home, name) for home in homes if hasattr(home, name))

    def __dir__() -> list[str]:
        return __all__
