"""From training runs to a critical batch size, with NumPy and SciPy alone."""

from cbs_jax.analysis.fitting import fit_observations
from cbs_jax.analysis.from_logs import fit_logs
from cbs_jax.analysis.logs import Logs, read_logs
from cbs_jax.analysis.observations import Curve, Observation
from cbs_jax.analysis.prediction import Prediction
from cbs_jax.analysis.results import Estimate, Fit, FormFit, GroupFit, Point, TargetFit
from cbs_jax.analysis.targets import at_target

__all__ = [
    "Curve",
    "Estimate",
    "Fit",
    "FormFit",
    "GroupFit",
    "Logs",
    "Observation",
    "Point",
    "Prediction",
    "TargetFit",
    "at_target",
    "fit_logs",
    "fit_observations",
    "read_logs",
]
