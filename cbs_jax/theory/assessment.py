"""The theorem applied to a measured run, with what goes wrong said in words.

Beside the paper's bound it gives our *tight* estimate of VI, from the identity that the proof
starts from. That estimate is not a bound.
"""

import dataclasses
from typing import Any, NamedTuple

from cbs_jax.core.statistics import Statistics
from cbs_jax.errors import InputError, check_choice, check_number
from cbs_jax.theory.theorem import COVERED, Constants, Inputs, adam_at, constants, h, sgd_at

_NEEDS = {
    "sgd": ("sigma2", "G", "initial_distance"),
    "momentum": ("sigma2", "G", "initial_distance", "Dist"),
}
_ADAPTIVE_NEEDS = ("sigma2", "G", "Dist", "D", "M", "v_star")
NOT_COVERED = (
    "The theorem does not cover this optimizer as given. It covers cbs_jax's own sgd, momentum, "
    "adam and amsgrad, and any Rule, with nothing chained to them; other transformations hide "
    "their rule."
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Assessment:
    """Theorem 3.1 on one run. None stands for what does not exist, and `notes` says why.

    Attributes:
      inputs: the theorem's inputs, as measured.
      vi: the measured VI(K, θ).
      epsilon: the precision at which `b_star` is taken.
      C1, C2, C3, h: the constants of (6) and (8).
      bound: C1/K + C2/b + C3, at the run's K and b.
      b_star, b_star_floor: equations (5) and (10).
      tight_estimate, tight_constants, tight_b_star: ours, not the paper's; estimates, not bounds.
      slack: what each step of the proof adds to `tight_estimate`.

    Examples:
      >>> cbs.load("results").theory()[0].inputs.d
      5
    """

    inputs: Inputs
    vi: float | None = None
    epsilon: float | None = None
    C1: float | None = None
    C2: float | None = None
    C3: float | None = None
    h: float | None = None
    bound: float | None = None
    b_star: float | None = None
    b_star_floor: float | None = None
    tight_estimate: float | None = None
    tight_constants: Constants | None = None
    tight_b_star: float | None = None
    slack: dict[str, float] = dataclasses.field(default_factory=dict)
    notes: tuple[str, ...] = ()


class Tight(NamedTuple):
    """The identity's terms, each as a mean over the steps."""

    travel: float  # Σ m_kᵀ((θ_k+θ_{k+1})/2 − θ)
    boundary: float  # β1/(1−β1) · (θ_{K+1}−θ)ᵀ m_K
    motion: float  # α(1+β1)/(2(1−β1)) · Σ ‖m_k‖²_{H⁻¹}/c_k, where each α‖m‖²/c is −mᵀ(update)


def assess(
    source: Any,
    params: Any = None,
    *,
    epsilon: float | None = None,
    rule: str | None = None,
    **hyperparameters: float,
) -> Assessment:
    """The theorem's constants, bound and b⋆ for a run.

    Args:
      source: a `Statistics`, or an optimizer state that holds `track_statistics`.
      params: with an optimizer state, the current parameters, which serve as θ.
      epsilon: the precision; by default the measured VI, or failing that the tight estimate.
      rule: vouches that a foreign optimizer follows this rule, as `optax.adam` does `adam`.
      **hyperparameters: with `rule`: its `learning_rate`, and `b1`, `b2`, `eps` unless the usual.

    Returns:
      The assessment, whose `notes` explain whatever is missing from it.

    Examples:
      >>> found = cbs.theory.assess(cbs.load("results").runs[0].statistics)
      >>> found.vi < found.bound
      True
    """
    if not isinstance(source, Statistics):
        from cbs_jax.stats.transform import get_statistics

        source = get_statistics(source, params)
    run: Statistics = (
        source if rule is None and not hyperparameters else _vouched(source, rule, hyperparameters)
    )
    inputs = Inputs(
        sigma2=run.max_sigma2,
        **{f.name: getattr(run, f.name) for f in dataclasses.fields(Inputs) if f.name != "sigma2"},
    )
    terms = tight_terms(run) if rule is None else None
    estimate = terms and sum(terms)
    notes = list(run.notes)
    measured = estimate if run.vi is None else run.vi
    if epsilon is not None:
        epsilon = check_number("epsilon", epsilon, above=0)
    elif measured is not None and measured > 0:
        epsilon = measured
    elif run.rule:
        notes.append("No positive VI was measured to serve as ε, so there is no b⋆; give epsilon.")

    found: dict[str, Any] = {"vi": run.vi, "epsilon": epsilon, "tight_estimate": estimate or None}
    ours = tight_constants(run, terms) if terms else None
    if ours:
        found["tight_constants"] = ours
        found["tight_b_star"] = epsilon and tight_b_star(run, ours, epsilon)
    try:
        found |= _literal(run, inputs, epsilon, terms, notes)
    except OverflowError:
        notes.append("The run's statistics are too large for the constants to be computed.")
    return Assessment(inputs=inputs, notes=tuple(notes), **found)


def _vouched(run: Statistics, rule: str | None, given: dict[str, float]) -> Statistics:
    for name in given:
        check_choice("hyperparameter", name, ("learning_rate", "b1", "b2", "eps"))
    if rule is None or "learning_rate" not in given:
        raise InputError("to describe a foreign optimizer, give both rule= and learning_rate=")
    check_choice("rule", rule, COVERED)
    values: dict[str, Any] = {"b1": 0.9, "b2": 0.999, "eps": 1e-8} | given
    return dataclasses.replace(run, rule=rule, **values)


def _literal(
    run: Statistics,
    inputs: Inputs,
    epsilon: float | None,
    terms: Tight | None,
    notes: list[str],
) -> dict[str, Any]:
    """The paper's own figures. Appends to `notes` the reason for any that are missing."""
    if not run.steps:
        return {}
    if run.rule is None:
        notes.append(NOT_COVERED)
        return {}
    rule = "sgd" if run.rule == "momentum" and not run.b1 else run.rule
    if rule == "own":
        # AMSGrad's proof uses only that H never falls and has these bounds, of which M is one.
        rule, inputs = "amsgrad", dataclasses.replace(inputs, M=run.v_max)
    b1 = run.b1 or 0.0
    if missing := [x for x in _NEEDS.get(rule, _ADAPTIVE_NEEDS) if getattr(inputs, x) is None]:
        notes.append(f"The constants need {', '.join(missing)}, which this run did not measure.")
        return {}
    if rule != "sgd" and not b1:
        notes.append(
            "The theorem divides by β1, so it does not cover an adaptive rule with β1 = 0."
        )
        return {}
    if rule not in _NEEDS:
        inputs = dataclasses.replace(inputs, v_star=_usable_floor(run, notes))
        if not (inputs.v_star or run.eps):
            notes.append(
                "With v* = 0 and eps = 0, C2 and C3 are infinite: the theorem says nothing."
            )
            return {}
        if run.breach_share:
            notes.append(
                "Condition (2) fails: v̂ falls in some coordinates (breach_share), so C1 and the "
                "bound are not guaranteed." + " adam-monotone enforces it." * (rule == "adam")
            )
        elif run.breach_share is None and rule == "adam":
            notes.append(
                "Condition (2), on which C1 rests, was not measured; plain Adam breaks it."
            )
    options = {"b1": b1, "b2": run.b2 or 0.0, "eps": run.eps or 0.0}
    if run.learning_rate is None:
        return _scheduled(run, rule, inputs, options, notes)
    if not run.learning_rate:
        notes.append("The learning rate is 0, so C1 is infinite.")
        return {}

    literal = constants(rule, inputs, learning_rate=run.learning_rate, **options)
    offset = 0.0 if rule == "sgd" else h(inputs, b1=b1)
    found: dict[str, Any] = dataclasses.asdict(literal) | {"h": offset}
    if run.batch_size:
        found["bound"] = literal.bound(run.steps, run.batch_size)
        if terms:
            unit = dataclasses.replace(inputs, sigma2=1.0)
            gain = constants(rule, unit, learning_rate=run.learning_rate, **options).C2
            found["slack"] = slack(run, terms, literal, gain, offset)
    if found.get("slack", {}).get("suprema for averages", 0) < 0:
        notes.append(
            "The few gradient-noise samples of this run understate σ² or G, so its bound may be "
            "too low."
        )
    if epsilon is not None:
        found |= {"b_star": literal.b_star(epsilon), "b_star_floor": literal.b_star_floor(epsilon)}
        if found["b_star"] is None:
            notes.append(_blame(rule, literal, offset))
    return found


def _usable_floor(run: Statistics, notes: list[str]) -> float:
    """A coordinate with v = 0 has m = 0 too, and adds nothing to the proof's Lemma A.3."""
    if run.v_star or not (run.b2 and run.v_star_positive):
        return run.v_star or 0.0
    notes.append(
        "v* = 0, because some weights had no gradient, so the paper's C2 and C3 are infinite. "
        "These use the least positive v instead, and add eps to its root."
    )
    return run.v_star_positive


def _scheduled(
    run: Statistics, rule: str, inputs: Inputs, options: dict[str, float], notes: list[str]
) -> dict[str, float]:
    opening = "The rate follows a schedule, so there are no constants and no b⋆"
    reach = run.means.get("last_rate", 0) * run.steps
    size = run.batch_size
    if not (reach > 0 and size) or rule in ("momentum", "amsgrad"):
        notes.append(
            f"{opening}. The paper bounds only SGD and Adam at positive, decreasing rates."
        )
        return {}
    notes.append(f"{opening}. The bound is that of Appendix {'A.6' if rule == 'sgd' else 'A.4'}.")
    if rule == "sgd":
        return {"bound": sgd_at(inputs, reach, run.means["rate"], size)}
    return {"bound": adam_at(inputs, reach, run.means["rate"], size, **options)}


def _blame(rule: str, literal: Constants, offset: float) -> str:
    if offset >= literal.C3 / 2:
        cause = "its term h, which no learning rate shrinks"
    elif rule in _NEEDS:
        cause = "its term G²α/2, which a smaller rate would shrink"
    else:
        cause = "its term in G²α/√v*, since v* is tiny"
    return f"ε ≤ C3, so the theorem gives no b⋆. C3 comes mostly from {cause}."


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
    rate = statistics.learning_rate
    noise = statistics.preconditioned_sigma2
    size = statistics.batch_size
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
    means = statistics.means
    share = statistics.b1 or 1.0
    assert statistics.batch_size is not None
    # The proof solves for m_{k−1}, so it divides its first two terms by β1.
    travel = terms.travel / share
    motion = -means["m_update"] / (2 * share)
    supremum = literal.C2 / statistics.batch_size + literal.C3 - offset
    steps = {
        "telescoping the distances to θ": literal.C1 / statistics.steps - travel,
        "H at its floor √v*": gain * means["m2"] - motion,
        "‖m‖² as large as ‖g‖²": gain * (means["g2"] - means["m2"]),
        "suprema for averages": supremum - gain * means["g2"],
        "Cauchy-Schwarz, giving h": offset - (sum(terms) - travel - motion),
    }
    unused = [] if statistics.v_max is not None else ["H at its floor √v*"]
    if statistics.rule == "sgd":
        unused += ["‖m‖² as large as ‖g‖²", "Cauchy-Schwarz, giving h"]
    rounding = 1e-5 * abs(sum(terms))
    return {
        step: x if abs(x) > rounding else 0.0 for step, x in steps.items() if step not in unused
    }
