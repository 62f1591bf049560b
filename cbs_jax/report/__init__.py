"""Figures, tables and the HTML page. Nothing here needs JAX.

Each `plot_` function draws on `ax`, or else on a new pyplot figure, and returns the axes.
"""

from cbs_jax.report.extrapolation import plot_law
from cbs_jax.report.final_loss import plot_final_loss
from cbs_jax.report.scaling import plot_sfo, plot_steps, plot_targets, plot_time, plot_tradeoff
from cbs_jax.report.theorem import plot_bound, plot_theory
from cbs_jax.report.training import plot_loss, plot_statistic
from cbs_jax.report.write import write_report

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
