"""The paper's formulas, on plain numbers.

First comes Theorem 3.1, VI(K, θ) ≤ C1/K + C2/b + C3, with the steps and batch size that follow from
it. Then come the sharper form for Adam, the bounds for decreasing rates, and the lower bound.
"""

import dataclasses
import math

import numpy as np
from numpy.typing import ArrayLike

from cbs_jax.errors import InputError, check_choice, check_count, check_number

COVERED = ("sgd", "momentum", "adam", "adam-monotone", "amsgrad")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Inputs:
    """What the theorem assumes about a run. Give those that your rule's constants use.

    Attributes:
      sigma2: bounds E‖one example's gradient − ∇f‖².
      G: sup ‖∇f(θ_k)‖.
      M: sup g_{k,i}².
      v_star: inf v_{k,i}; for AMSGrad, inf ṽ_{k,i}.
      Dist: sup ‖θ_k − θ‖.
      D: sup (θ_{k,i} − θ_i)².
      d: the number of parameters.
      initial_distance: ‖θ_1 − θ‖.

    Examples:
      >>> cbs.theory.Inputs(sigma2=4, G=1, initial_distance=2).sigma2
      4
    """

    sigma2: float | None = None
    G: float | None = None
    M: float | None = None
    v_star: float | None = None
    Dist: float | None = None
    D: float | None = None
    d: int | None = None
    initial_distance: float | None = None


@dataclasses.dataclass(frozen=True)
class Constants:
    """A bound C1/K + C2/b + C3. A method gives None where its quantity does not exist.

    `machines` is the P of Theorem A.1, for SGD averaged over P machines with a batch of b on each.

    Examples:
      >>> bound = cbs.theory.Constants(C1=10, C2=4, C3=0.5)
      >>> bound.b_star(epsilon=1.0), bound.steps(16, epsilon=1.0)
      (16.0, 40.0)
    """

    C1: float
    C2: float
    C3: float

    def bound(self, steps: float, batch_size: float, *, machines: int = 1) -> float:
        """The bound on VI(K, θ) after `steps` steps at `batch_size`."""
        steps = check_number("steps", steps, above=0)
        return self.C1 / steps + self.C2 / _total(batch_size, machines) + self.C3

    def steps(self, batch_size: float, epsilon: float, *, machines: int = 1) -> float | None:
        """K(b), equations (3) and (38): the steps at which the bound falls to ε."""
        room = _precision(epsilon) - self.C3 - self.C2 / _total(batch_size, machines)
        return self.C1 / room if room > 0 else None

    def sfo(self, batch_size: float, epsilon: float, *, machines: int = 1) -> float | None:
        """N(b) = b K(b), equations (4) and (39). It counts one machine's gradients."""
        steps = self.steps(batch_size, epsilon, machines=machines)
        return None if steps is None else steps * batch_size

    def b_star(self, epsilon: float, *, machines: int = 1) -> float | None:
        """The batch size where N is least, equations (5) and (9)."""
        room = _precision(epsilon) - self.C3
        return 2 * self.C2 / room / _total(1, machines) if room > 0 else None

    def least_sfo(self, epsilon: float, *, machines: int = 1) -> float | None:
        """N⋆ = N(b⋆), equation (40)."""
        size = self.b_star(epsilon, machines=machines)
        return None if size is None else 2 * self.C1 * size / (epsilon - self.C3)

    def b_star_floor(self, epsilon: float) -> float:
        """2 C2/ε, equation (10), which b⋆ exceeds."""
        return 2 * self.C2 / _precision(epsilon)


def constants(
    rule: str,
    inputs: Inputs,
    *,
    learning_rate: float,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 0.0,
) -> Constants:
    """C1, C2 and C3 for `sgd`, `momentum`, `adam` (under condition (2)) or `amsgrad`.

    The paper has eps = 0. Otherwise H lies between √v* + eps and √(largest v̂) + eps, and the same
    proof goes through with those. With v* = 0 and eps = 0, C2 and C3 are infinite.

    Args:
      rule: One of those four, or `adam-monotone`.
      inputs: What was measured or assumed of the run.
      learning_rate: α.
      b1, b2: β1 and β2.
      eps: What Adam adds to its denominator; 0 in the paper.

    Returns:
      The constants of Theorem 3.1 and equation (6).

    Examples:
      >>> cbs.theory.constants("sgd", inputs, learning_rate=0.5)
      Constants(C1=4.0, C2=0.75, C3=0.25)
    """
    check_choice("rule", rule, COVERED)
    rate = check_number("learning_rate", learning_rate, above=0)
    sigma2, gradient = _need(inputs, "sigma2", "G")
    if rule == "sgd":
        (distance,) = _need(inputs, "initial_distance")
        return Constants(distance**2 / (2 * rate), sigma2 * rate / 2, gradient**2 * rate / 2)
    offset = h(inputs, b1=b1)
    if rule == "momentum":
        travel = _need(inputs, "initial_distance")[0] ** 2 / (2 * b1)
        gain = 1 / (2 * b1)
    else:
        travel, gain = _adaptive_factors(inputs, b1, b2, eps, corrected=rule != "amsgrad")
    if math.isinf(gain):
        return Constants(travel / rate, math.inf, math.inf)
    return Constants(travel / rate, sigma2 * rate * gain, gradient**2 * rate * gain + offset)


def h(inputs: Inputs, *, b1: float) -> float:
    """The part of C3 that no learning rate shrinks, equation (8).

    Args:
      inputs: What was measured or assumed of the run.
      b1: β1, strictly between 0 and 1.

    Returns:
      h(β1).

    Examples:
      >>> cbs.theory.h(inputs, b1=0.5)
      26.0
    """
    if not 0 < b1 < 1:
        raise InputError(f"the theorem needs 0 < b1 < 1, not {b1!r}; for b1 = 0 see the rule 'sgd'")
    sigma2, gradient, distance = _need(inputs, "sigma2", "G", "Dist")
    spread = 2 * math.sqrt(sigma2 + gradient**2) * (1 / b1 + 2 * (1 - b1))
    return distance * (gradient * (1 - b1) / b1 + spread)


def _adaptive_factors(
    inputs: Inputs, b1: float, b2: float, eps: float, *, corrected: bool = True
) -> tuple[float, float]:
    """α·C1 and C2/(ασ²), for Adam or, without bias correction, AMSGrad."""
    if not (0 <= b2 < 1 and 0 <= eps < math.inf):
        raise InputError(f"the theorem needs 0 ≤ b2 < 1 and eps ≥ 0, not {b2!r} and {eps!r}")
    d, widest, largest, least = _need(inputs, "d", "D", "M", "v_star")
    ceiling = math.sqrt(largest / (1 - b2) if corrected else largest) + eps
    floor = (math.sqrt(least) + eps) * (1 - b1 if corrected else 1)
    return d * widest * ceiling / (2 * b1), 1 / (2 * b1 * floor) if floor else math.inf


def _need(inputs: Inputs, *names: str) -> list[float]:
    values = [getattr(inputs, name) for name in names]
    for name, value in zip(names, values, strict=True):
        if value is None or not 0 <= value < math.inf:
            raise InputError(f"this formula needs {name}, a finite number ≥ 0, not {value!r}")
    return [float(value) for value in values]


def _total(batch_size: float, machines: int) -> float:
    if not (batch_size > 0 and machines >= 1):
        raise InputError(
            f"the batch size and machines must be positive, not {batch_size} and {machines}"
        )
    return batch_size * machines


def _precision(epsilon: float) -> float:
    return check_number("epsilon", epsilon, above=0)


def b_star_estimate(
    *, sigma2: float, n: int, d: float, learning_rate: float, epsilon: float, b1: float = 0.9
) -> float:
    """Equation (11): Adam's b⋆ as estimated before training, for n examples and d weights.

    Args:
      sigma2: σ², the variance of one example's gradient.
      n: The number of training examples.
      d: The number of weights.
      learning_rate: α.
      epsilon: The precision ε.
      b1: β1.

    Returns:
      The estimate of b⋆.

    Examples:
      >>> paper = dict(sigma2=1e-2, learning_rate=1e-3, epsilon=1e-3)
      >>> round(cbs.theory.b_star_estimate(n=50_000, d=1.1e7, **paper))
      1675
    """
    given = {"sigma2": sigma2, "n": n, "d": d, "learning_rate": learning_rate, "epsilon": epsilon}
    for name, value in (given | {"b1": b1, "1 − b1": 1 - b1}).items():
        check_number(name, value, above=0)
    return sigma2 * n * learning_rate / (b1 * (1 - b1) * math.sqrt(d) * epsilon**2)


def adam_bound(
    inputs: Inputs,
    *,
    learning_rate: float,
    steps: int,
    batch_size: float,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 0.0,
) -> float:
    """Equation (7): Theorem 3.1 for Adam, with the factors √(1−β2^k) kept.

    Args:
      inputs: What was measured or assumed of the run.
      learning_rate: α.
      steps: K.
      batch_size: b.
      b1, b2: β1 and β2.
      eps: What Adam adds to its denominator; 0 in the paper.

    Returns:
      The bound on VI(K, θ).

    Examples:
      >>> round(cbs.theory.adam_bound(inputs, learning_rate=0.1, steps=100, batch_size=8))
      18
    """
    rates = np.full(check_count("steps", steps), learning_rate)
    return adam_decreasing_bound(inputs, rates=rates, batch_size=batch_size, b1=b1, b2=b2, eps=eps)


def adam_decreasing_bound(
    inputs: Inputs,
    *,
    rates: ArrayLike,
    batch_size: float,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 0.0,
) -> float:
    """Equation (34): Adam under condition (2), at the `rates` α_1 ≥ α_2 ≥ … ≥ α_K.

    Args:
      inputs: What was measured or assumed of the run.
      rates: The rate of each step.
      batch_size: b.
      b1, b2: β1 and β2.
      eps: What Adam adds to its denominator; 0 in the paper.

    Returns:
      The bound on VI(K, θ).

    Examples:
      >>> round(cbs.theory.adam_decreasing_bound(inputs, rates=[0.2, 0.1], batch_size=8))
      362
    """
    rates = _decreasing(rates)
    root = math.sqrt(_need(inputs, "v_star")[0])
    kept = np.sqrt(1 - b2 ** np.arange(1, len(rates) + 1))
    if eps:
        kept *= (root + eps) / (root + kept * eps)
    total = rates[-1] * len(rates)
    mean = float(np.mean(rates * kept))
    return adam_at(inputs, total, mean, batch_size, b1, b2, eps)


def adam_inverse_sqrt_bound(
    inputs: Inputs,
    *,
    steps: int,
    batch_size: float,
    learning_rate: float = 1.0,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 0.0,
) -> float:
    """Equation (35): Adam under condition (2), at the rate α/√k.

    Args:
      inputs: What was measured or assumed of the run.
      steps: K.
      batch_size: b.
      learning_rate: α.
      b1, b2: β1 and β2.
      eps: What Adam adds to its denominator; 0 in the paper.

    Returns:
      The bound on VI(K, θ).

    Examples:
      >>> round(cbs.theory.adam_inverse_sqrt_bound(inputs, steps=100, batch_size=8))
      21
    """
    root = math.sqrt(check_count("steps", steps))
    return adam_at(inputs, learning_rate * root, 2 * learning_rate / root, batch_size, b1, b2, eps)


def adam_step_decay_bound(
    inputs: Inputs,
    *,
    learning_rate: float,
    gamma: float,
    stages: int,
    stage_steps: int,
    batch_size: float,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 0.0,
) -> float:
    """Appendix A.4: Adam under condition (2), in stages at the rates α, γα, γ²α, …

    Args:
      inputs: What was measured or assumed of the run.
      learning_rate: α.
      gamma: γ, in (0, 1).
      stages: Their number.
      stage_steps: The length of each.
      batch_size: b.
      b1, b2: β1 and β2.
      eps: What Adam adds to its denominator; 0 in the paper.

    Returns:
      The bound on VI(K, θ).

    Examples:
      >>> schedule = dict(learning_rate=0.1, gamma=0.5, stages=4, stage_steps=25)
      >>> round(cbs.theory.adam_step_decay_bound(inputs, batch_size=8, **schedule))
      68
    """
    if not 0 < gamma < 1:
        raise InputError(f"gamma must be in (0, 1), not {gamma!r}")
    steps = check_count("stages", stages) * check_count("stage_steps", stage_steps)
    lowest = learning_rate * gamma ** (stages - 1)
    mean = learning_rate / ((1 - gamma) * stages)
    return adam_at(inputs, lowest * steps, mean, batch_size, b1, b2, eps)


def sgd_decreasing_bound(inputs: Inputs, *, rates: ArrayLike, batch_size: float) -> float:
    """Appendix A.6: SGD at decreasing `rates`. The paper prints D where the proof needs Dist².

    Args:
      inputs: What was measured or assumed of the run.
      rates: The rate of each step.
      batch_size: b.

    Returns:
      The bound on VI(K, θ).

    Examples:
      >>> cbs.theory.sgd_decreasing_bound(inputs, rates=[1.5, 0.5], batch_size=3)
      3.0
    """
    rates = _decreasing(rates)
    return sgd_at(inputs, rates[-1] * len(rates), float(rates.mean()), batch_size)


def sgd_lower_bound(*, progress: float, variance: float, learning_rate: float) -> Constants:
    """Appendix A.7: at a stationary θ, SGD has VI ≥ D1/K + D2/b.

    Args:
      progress: At most ‖θ_1 − θ‖² − ‖θ_{K+1} − θ‖².
      variance: At most that of one example's gradient.
      learning_rate: α.

    Returns:
      D1 and D2 as C1 and C2, whose `steps` is then a lower bound on K.

    Examples:
      >>> cbs.theory.sgd_lower_bound(progress=4, variance=3, learning_rate=0.5)
      Constants(C1=4.0, C2=0.75, C3=0.0)
    """
    rate = check_number("learning_rate", learning_rate, above=0)
    if not (progress >= 0 and variance >= 0):
        raise InputError(f"progress and variance must be ≥ 0, not {progress!r} and {variance!r}")
    return Constants(progress / (2 * rate), variance * rate / 2, 0.0)


def adam_at(
    inputs: Inputs,
    reach: float,
    mean_rate: float,
    batch_size: float,
    b1: float,
    b2: float,
    eps: float,
) -> float:
    """(34), from `reach` = K·α_K and a bound on the mean of α_k √(1−β2^k)."""
    offset = h(inputs, b1=b1)
    travel, gain = _adaptive_factors(inputs, b1, b2, eps)
    noise = gain if math.isinf(gain) else gain * _second_moment(inputs, batch_size) * mean_rate
    return travel / check_number("the last rate", reach, above=0) + noise + offset


def sgd_at(inputs: Inputs, reach: float, mean_rate: float, batch_size: float) -> float:
    """A.6, from `reach` = K·α_K and the mean of α_k."""
    (distance,) = _need(inputs, "Dist")
    return float(distance**2 / (2 * reach) + _second_moment(inputs, batch_size) * mean_rate / 2)


def _second_moment(inputs: Inputs, batch_size: float) -> float:
    sigma2, gradient = _need(inputs, "sigma2", "G")
    return sigma2 / check_number("batch_size", batch_size, above=0) + gradient**2


def _decreasing(rates: ArrayLike) -> np.ndarray:
    rates = np.asarray(rates, float)
    usable = rates.ndim == 1 and rates.size and np.isfinite(rates).all() and rates[-1] > 0
    if not usable or (np.diff(rates) > 0).any():
        raise InputError("rates must be one positive number a step, and must never rise")
    return rates
