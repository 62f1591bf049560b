"""The statistics of a run, as plain numbers. Nothing here needs JAX."""

import dataclasses

import numpy as np


@dataclasses.dataclass(frozen=True, kw_only=True)
class Statistics:
    """What was measured over a run. The manual's page on statistics defines each field.

    None stands for what is unknown, and `notes` says why.

    Examples:
      >>> statistics = cbs.load("results").runs[0].statistics
      >>> statistics.rule, statistics.sigma2 > 0
      ('adam', True)
    """

    steps: int
    skipped: int
    d: int
    batch_size: int | None = None  # None along a ramp.
    # The optimizer, if it is one of the paper's; "own" for a `Rule` with a preconditioner.
    rule: str | None = None
    learning_rate: float | None = None  # None under a schedule.
    b1: float | None = None
    b2: float | None = None
    eps: float | None = None

    # From every step.
    grad_norm: float | None = None
    max_grad_norm: float | None = None
    M: float | None = None
    m_norm: float | None = None
    max_m_norm: float | None = None
    update_norm: float | None = None
    max_update_norm: float | None = None
    v_star: float | None = None
    v_star_positive: float | None = None
    v_max: float | None = None
    breach_share: float | None = None
    distance: float | None = None
    max_distance: float | None = None
    path_length: float | None = None

    # From several gradients at one θ.
    sigma2: float | None = None
    sigma2_error: float | None = None
    max_sigma2: float | None = None
    max_sigma2_error: float | None = None
    full_grad_norm2: float | None = None
    full_grad_norm2_error: float | None = None
    G: float | None = None
    G_error: float | None = None
    noise_scale: float | None = None
    noise_scale_lower_bound: float | None = None
    preconditioned_noise_scale: float | None = None
    preconditioned_sigma2: float | None = None

    # About the reference point θ.
    initial_distance: float | None = None
    Dist: float | None = None
    D: float | None = None
    vi: float | None = None

    # Means over the steps, for the tight estimate and the bounds under a schedule.
    means: dict[str, float] = dataclasses.field(default_factory=dict, repr=False)
    history: dict[str, np.ndarray] = dataclasses.field(
        default_factory=dict, repr=False, compare=False
    )
    noise_history: dict[str, np.ndarray] = dataclasses.field(
        default_factory=dict, repr=False, compare=False
    )
    layers: dict[str, dict[str, float | None]] = dataclasses.field(default_factory=dict, repr=False)
    notes: tuple[str, ...] = ()
