"""Our estimate of VI, from the identity that the paper's proof starts from. It is not a bound."""

from typing import NamedTuple

from cbs_jax.core.statistics import Statistics
from cbs_jax.theory.theorem import Constants


class Tight(NamedTuple):
    """The identity's terms, each as a mean over the steps."""

    travel: float  # Σ m_kᵀ((θ_k+θ_{k+1})/2 − θ)
    boundary: float  # β1/(1−β1) · (θ_{K+1}−θ)ᵀ m_K
    motion: float  # α(1+β1)/(2(1−β1)) · Σ ‖m_k‖²_{H⁻¹}/c_k, where each α‖m‖²/c is −mᵀ(update)


def tight_terms(statistics: Statistics) -> Tight | None:
    means, b1 = statistics.means, statistics.b1
    if b1 is None or not means.keys() >= {"m_midpoint", "m_boundary", "m_update"}:
        return None
    return Tight(
        travel=means["m_midpoint"],
        boundary=b1 / (1 - b1) * means["m_boundary"],
        motion=-(1 + b1) / (2 * (1 - b1)) * means["m_update"],
    )


def tight_constants(statistics: Statistics, terms: Tight) -> Constants | None:
    """The terms in the theorem's form. Noise accounts for α·tr(H⁻¹Σ)/(2b) of the motion."""
    rate, noise, size = (
        statistics.learning_rate,
        statistics.preconditioned_sigma2,
        statistics.batch_size,
    )
    if rate is None or noise is None or size is None:
        return None
    c2 = rate * noise / 2
    return Constants(
        statistics.steps * (terms.travel + terms.boundary), c2, terms.motion - c2 / size
    )


def tight_b_star(statistics: Statistics, constants: Constants, epsilon: float) -> float | None:
    """b⋆ if the terms keep their values at other batch sizes.

    Where noise dominates v, H shrinks as 1/√b, so an adaptive rule's noise term is C/√b.
    """
    size = constants.b_star(epsilon)
    if size is None or statistics.v_max is None or statistics.batch_size is None:
        return size
    return (0.75 * size) ** 2 / statistics.batch_size


def slack(
    statistics: Statistics, terms: Tight, literal: Constants, gain: float, offset: float
) -> dict[str, float]:
    """What each step of the paper's proof adds. The estimate and these sum to the bound.

    `gain` is the theorem's factor on σ²/b + G², and `offset` its h.
    """
    means, share = statistics.means, statistics.b1 or 1.0
    assert statistics.batch_size is not None
    # The proof solves for m_{k−1}, so it divides its first two terms by β1.
    travel, motion = terms.travel / share, -means["m_update"] / (2 * share)
    supremum = literal.C2 / statistics.batch_size + literal.C3 - offset
    steps = {
        "telescoping the distances to θ": literal.C1 / statistics.steps - travel,
        "H at its floor √v*": gain * means["m2"] - motion,
        "‖m‖² as large as ‖g‖²": gain * (means["g2"] - means["m2"]),
        "suprema for averages": supremum - gain * means["g2"],
        "Cauchy-Schwarz, giving h": offset - (sum(terms) - travel - motion),
    }
    unused = [] if statistics.v_max is not None else ["H at its floor √v*"]
    unused += ["‖m‖² as large as ‖g‖²", "Cauchy-Schwarz, giving h"] * (statistics.rule == "sgd")
    rounding = 1e-5 * abs(sum(terms))
    return {
        step: x if abs(x) > rounding else 0.0 for step, x in steps.items() if step not in unused
    }
