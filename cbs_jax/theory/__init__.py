"""Theorem 3.1 of Iiduka (2022) and its appendix, with the paper's equation numbers.

Throughout, `learning_rate` is α, `b1` and `b2` are β1 and β2, `steps` is K and `batch_size` is b.
`epsilon` is the precision ε, and `eps` is what Adam adds to its denominator.
"""

from cbs_jax.theory.assessment import Assessment, assess
from cbs_jax.theory.theorem import (
    Constants,
    Inputs,
    adam_bound,
    adam_decreasing_bound,
    adam_inverse_sqrt_bound,
    adam_step_decay_bound,
    b_star_estimate,
    constants,
    h,
    sgd_decreasing_bound,
    sgd_lower_bound,
)

__all__ = [
    "Assessment",
    "Constants",
    "Inputs",
    "adam_bound",
    "adam_decreasing_bound",
    "adam_inverse_sqrt_bound",
    "adam_step_decay_bound",
    "assess",
    "b_star_estimate",
    "constants",
    "h",
    "sgd_decreasing_bound",
    "sgd_lower_bound",
]
