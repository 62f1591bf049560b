"""Turns the running sums into a `Statistics` record, on the host and in float64.

The estimates of σ² and ‖∇f‖² are noisy, so they are smoothed and given standard errors.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from cbs_jax.core.statistics import Statistics
from cbs_jax.errors import InputError
from cbs_jax.hosts import is_sharded
from cbs_jax.optim.rules import OWN
from cbs_jax.stats.history import FIRST_STEPS, History
from cbs_jax.stats.noise import NOISE_COLUMNS
from cbs_jax.stats.trajectory import COLUMNS, UNSEEN, Trajectory
from cbs_jax.stats.view import KINDS, Leaves, widen

NO_NOISE = (
    "σ² and ‖∇f‖² are unknown, because one mean gradient a step cannot tell them apart. Pass "
    "noise= from cbs_jax.value_and_grad, or give batch_size= and an optax.MultiSteps as inner=."
)
CHANGED = (
    "The gradients were changed, as by clipping, before track_statistics got them. σ² and ‖∇f‖² "
    "are those of the function given to value_and_grad, so any scale in that loss is in both, "
    "squared; the noise scale is unaffected."
)

# Each smoothed value is a mean over this many neighbouring rows of the history.
WINDOW = 5


class GradientSums(NamedTuple):
    """Σ_k ∇f(θ_k) and Σ_k ∇f(θ_k)ᵀ(θ_k − θ_1), estimated from batches that took no step."""

    gradient: Leaves
    product: Any


def summarise(
    trajectory: Trajectory,
    noise: History,
    *,
    rule: Any,
    batch_size: int | None,
    params: Leaves | None,
    reference: Leaves | None,
    m: Leaves,
    sampled: GradientSums | None = None,
    layers: dict[str, dict[str, float | None]] | None = None,
    accumulates: bool = False,
) -> Statistics:
    """`params` and `m` are the latest; θ is `reference`, or else `params`."""
    steps, skipped = int(trajectory.steps), int(trajectory.skipped)
    sizes: dict[str, Any] = {
        "steps": steps,
        "skipped": skipped,
        "d": sum(x.size for x in trajectory.start),
    }
    notes = [f"Steps skipped for a NaN or an infinity: {skipped}."] if skipped else []
    if not steps:
        return Statistics(**sizes, notes=(*notes, "No step has been recorded."))

    weights = np.asarray(trajectory.history.weights, float)
    rows = _named(np.asarray(trajectory.history.means)[weights > 0], trajectory)
    mean = {name: values @ weights[weights > 0] / steps for name, values in rows.items()}
    latest, extreme = _named(trajectory.latest, trajectory), _named(trajectory.extremes, trajectory)
    fields = _readable(latest) | {f"max_{name}": x for name, x in _readable(extreme).items()}
    fields = {name: x for name, x in fields.items() if name.endswith(("norm", "distance"))}
    fields |= {
        "M": extreme["max |g|"] ** 2,
        "v_star": extreme["min v"],
        "v_star_positive": _readable(extreme)["v_min_positive"],
        "v_max": extreme["max v"],
        "breach_share": mean["breaches"],
        "path_length": mean["|u|"] * steps,
    }
    means = {"g2": mean["g·g"], "m2": mean["m·m"], "m_update": mean["m·u"]}
    # Under a schedule the bounds need a rate that never rises, its mean and its last value.
    if (np.diff(rows["rate"]) <= 1e-6 * extreme["rate"]).all():
        means |= {"rate": mean["rate"], "last_rate": latest["rate"]}
    if (rows["rate"] == extreme["rate"]).all():
        fields["learning_rate"] = float(f"{extreme['rate']:.7g}")
    number, *complements, eps = (float(f"{x:.7g}") for x in np.asarray(rule))
    name = KINDS[int(number) - 1] if number else None
    if name:
        b1, b2 = (round(1 - x, 15) for x in complements)
        fields["b1"] = 0.0 if name == "sgd" else b1
        if name not in ("sgd", "momentum"):
            fields |= {"eps": eps} if name == OWN else {"b2": b2, "eps": eps}

    noise_history: dict[str, np.ndarray] = {}
    shares = np.asarray(noise.weights, float)
    if shares.any():
        columns = dict(
            zip(NOISE_COLUMNS, np.asarray(noise.means, float)[shares > 0].T, strict=True)
        )
        shares = shares[shares > 0]
        # A noise sample is one estimate that stands for many steps.
        counts = shares if sampled is None else np.ones_like(shares)
        found, noise_history = summarise_noise(columns, shares, counts)
        fields |= found
        if name is None:
            # A foreign v gives H only up to a factor, which cancels in the ratio.
            del fields["preconditioned_sigma2"]
            if reason := _why_h_is_unknown(latest, layers or {}):
                del fields["preconditioned_noise_scale"]
                del noise_history["preconditioned_noise_scale"]
                notes.append(f"{reason}, so the preconditioned noise is unknown.")
        if math.isnan(found["noise_scale"]):
            notes.append("The noise scale is unknown: ‖∇f‖² is within two standard errors of 0.")
        if sampled is None:
            frozen = [name for name, layer in (layers or {}).items() if _is_frozen(layer)]
            notes += _notes_on_loop(noise_history, frozen)
            if not accumulates and _were_changed(trajectory, noise):
                notes.append(CHANGED)
    else:
        notes.append(NO_NOISE)

    if math.isnan(latest["x·x"]):
        notes.append("Distances are unknown, because update() was not given params.")
    elif params is None:
        notes.append("Dist and D need a point θ: pass the current params to get_statistics.")
    else:
        about = _about(trajectory, params, params if reference is None else reference, m, sampled)
        means["m_midpoint"] = mean["m·x"] - mean["m·u"] / 2 - about.pop("m_sum") / steps
        means["m_boundary"] = about.pop("m_last") / steps
        fields |= about

    last_steps = np.minimum(np.concatenate([FIRST_STEPS[1:] - 1, [steps]]), steps)[weights > 0]
    return Statistics(
        **sizes,
        **{key: _number(value) for key, value in fields.items()},  # type: ignore[arg-type]
        batch_size=batch_size,
        rule=name,
        means={key: float(value) for key, value in means.items() if math.isfinite(value)},
        history={"steps": last_steps}
        | {k: x for k, x in _readable(rows).items() if np.isfinite(x).any()},
        noise_history=noise_history,
        layers=layers or {},
        notes=tuple(notes),
    )


def _why_h_is_unknown(
    latest: dict[str, Any], layers: dict[str, dict[str, float | None]]
) -> str | None:
    if math.isnan(latest["max v"]):
        return "The optimizer shows no v"
    if any(x["v_max"] is None and x["sigma2"] for x in layers.values()):
        return "Some arrays have no v"
    return None


def _is_frozen(layer: dict[str, float | None]) -> bool:
    """Whether an array has a gradient, and yet no part in the noise."""
    return bool(layer["grad_norm"]) and layer["sigma2"] == layer["full_grad_norm2"] == 0


def _notes_on_loop(history: dict[str, np.ndarray], frozen: list[str]) -> Iterator[str]:
    """What the noise of a user's own loop does not show at first sight."""
    if np.isnan(history["noise_scale"]).any():
        first = history["steps"][np.isnan(history["noise_scale"])][0]
        yield (
            f"At some steps, first near {first:,.0f}, ‖∇f‖² is within two standard errors of 0. "
            "There noise_history has NaN for the noise scale, and only noise_scale_lower_bound."
        )
    if frozen:
        yield (
            f"σ² and ‖∇f‖² leave out the frozen arrays ({len(frozen)}, such as {frozen[0]}); "
            "grad_norm, M and d include them."
        )


def _were_changed(trajectory: Trajectory, noise: History) -> bool:
    """Whether the tracker got other gradients than those whose noise was measured.

    A mean gradient's square is its estimate of ‖∇f‖² plus σ²/b, so the two histories must agree.
    """
    columns = dict(zip(NOISE_COLUMNS, np.asarray(noise.means, float).T, strict=True))
    rows = (np.asarray(noise.weights) == trajectory.history.weights) & (columns["batch_size"] > 0)
    measured = columns["signal"][rows] + columns["sigma2"][rows] / columns["batch_size"][rows]
    given = _named(trajectory.history.means, trajectory)["g·g"][rows]
    # Frozen arrays, and a batch size that changes, can only raise `given`.
    return bool((given < 0.98 * measured).any())


def summarise_layer(
    row: Any, trajectory: Trajectory, size: int, estimates: float
) -> dict[str, float | None]:
    """One array's values at the latest step, and its parts of σ² and ‖∇f‖² over the run."""
    sigma2, signal = np.asarray(row[-2:], float) / (estimates or math.nan)
    values = _readable(_named(row, trajectory)) | {"sigma2": sigma2, "full_grad_norm2": signal}
    values["breach_share"] /= max(size, 1)
    del values["learning_rate"]
    if values["v_min"] >= UNSEEN:
        values |= dict.fromkeys(("v_min", "v_max"), math.nan)
    return {name: _number(value) for name, value in values.items()}


def _about(
    trajectory: Trajectory,
    params: Leaves,
    reference: Leaves,
    m: Leaves,
    sampled: GradientSums | None,
) -> dict[str, float]:
    """All that depends on θ. Arrays are widened one at a time, to spare memory."""
    shapes = [x.shape for x in trajectory.start]
    if [np.shape(x) for x in params] != shapes or [np.shape(x) for x in reference] != shapes:
        raise InputError(
            "params and reference must have the shapes of the parameters being trained"
        )
    initial = box = widest = m_sum = m_last = gradient = 0.0
    for i, leaf in enumerate(reference):
        xp = jnp if is_sharded(trajectory.start[i]) else np
        theta = _widened(leaf)
        start, low, high, last = (
            _widened(x[i]) - theta
            for x in (trajectory.start, trajectory.low, trajectory.high, params)
        )
        farthest = xp.maximum(low**2, high**2)
        initial += _dot(start, start)
        box += float(farthest.sum())
        widest = max(widest, float(farthest.max(initial=0)))
        m_sum -= _dot(trajectory.m_sum[i], start) if trajectory.m_sum else 0
        m_last += _dot(m[i], last) if m and m[i] is not None else 0
        gradient += _dot(sampled.gradient[i], start) if sampled else 0
    initial = math.sqrt(initial)
    # Two upper bounds on Dist: the far corner of the box that holds the path, and the triangle.
    triangle = initial + math.sqrt(_named(trajectory.extremes, trajectory)["x·x"])
    return {
        "initial_distance": initial,
        "Dist": min(math.sqrt(box), triangle),
        "D": widest,
        "vi": (float(sampled.product) + gradient) / int(trajectory.steps) if sampled else math.nan,
        "m_sum": m_sum,
        "m_last": m_last,
    }


def _dot(a: Any, b: Any) -> float:
    return float((_widened(a) * b).sum())


def _widened(array: Any) -> Any:
    """In float64 on the host, unless it lies in shards, which stay where they are."""
    return widen(array) if is_sharded(array) else np.asarray(array, float)


def _named(values: Any, trajectory: Trajectory) -> dict[str, Any]:
    """Values by column, with NaN for the columns that were not measured."""
    masked = np.where(np.asarray(trajectory.known), np.asarray(values, float), np.nan)
    return dict(zip(COLUMNS, masked.T, strict=True))


def _readable(columns: dict[str, Any]) -> dict[str, Any]:
    positive = columns["min positive v"]
    return {
        "grad_norm": np.sqrt(columns["g·g"]),
        "largest_squared_entry": columns["max |g|"] ** 2,
        "m_norm": np.sqrt(columns["m·m"]),
        "update_norm": np.sqrt(columns["u·u"]),
        "v_min": columns["min v"],
        "v_min_positive": np.where(positive <= columns["max v"], positive, np.nan),
        "v_max": columns["max v"],
        "breach_share": columns["breaches"],
        "distance": np.sqrt(columns["x·x"]),
        "learning_rate": columns["rate"],
    }


def _number(value: Any) -> float | None:
    return float(value) if math.isfinite(value) else None


def mean_and_error(values: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """A weighted mean of independent estimates, and its standard error; NaN from one estimate.

    Each estimate's variance comes from its differences with its neighbours, so a slow trend does
    not count as noise (von Neumann 1941).
    """
    shares = weights / weights.sum()
    if len(values) < 2:
        return float(values[0]), math.nan
    gaps = np.pad(np.diff(values) ** 2 / 2, 1, mode="edge")
    return float(shares @ values), math.sqrt(shares**2 @ ((gaps[:-1] + gaps[1:]) / 2))


def smooth(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """For each row, the mean and standard error of the window around it."""
    return np.array([mean_and_error(values[rows], weights[rows]) for rows in _windows(len(values))])


def _windows(rows: int) -> list[slice]:
    firsts = np.clip(np.arange(rows) - WINDOW // 2, 0, max(rows - WINDOW, 0))
    return [slice(first, first + WINDOW) for first in firsts]


def ratio(noise: Any, signal: Any, signal_error: Any) -> Any:
    """noise / signal, or NaN where the signal is within two standard errors of 0."""
    return noise / np.where(signal > 2 * signal_error, signal, np.nan)


def least_ratio(noise: Any, signal: Any, signal_error: Any) -> Any:
    """noise / signal if the signal were two standard errors higher; NaN if it could only be 0."""
    highest = np.maximum(signal, 0) + 2 * signal_error
    return noise / np.where(highest > 0, highest, np.nan)


def peak(values: np.ndarray, smoothed: np.ndarray) -> tuple[float, float]:
    """The smoothed value with the highest lower error bar; the largest one is mostly luck.

    Its error includes the scatter within its window, which may hide a higher peak.
    """
    row = int(np.argmax(smoothed[:, 0] - np.nan_to_num(smoothed[:, 1])))
    value, error = smoothed[row]
    return float(value), math.hypot(error, values[_windows(len(values))[row]].std())


def summarise_noise(
    columns: dict[str, np.ndarray], weights: np.ndarray, counts: np.ndarray
) -> tuple[dict[str, float], dict[str, np.ndarray]]:
    """Fields of `Statistics`, and the smoothed history. Each row holds `counts` estimates."""
    names = "sigma2", "signal", "sigma2_h", "signal_h"
    if columns["step"][0] == 1 and len(weights) > 1:
        # The first H is |g| itself, whose inverse has no finite mean.
        columns = columns | {x: np.append(columns[x][1], columns[x][1:]) for x in names[2:]}
    whole = {name: mean_and_error(columns[name], weights) for name in names}
    local = {name: smooth(columns[name], counts) for name in names}
    # Smoothing flattens a large gradient at the start, so a clear lone estimate may stand instead.
    alone = zip(columns["signal"], np.sqrt(columns["signal_variance"] / counts), strict=True)
    clear = [(x, error) for x, error in alone if x > 2 * error]
    largest, largest_error = max([peak(columns["signal"], local["signal"]), *clear])
    norm = math.sqrt(max(largest, 0))
    max_sigma2, max_sigma2_error = peak(columns["sigma2"], local["sigma2"])
    fields = {
        "sigma2": whole["sigma2"][0],
        "sigma2_error": whole["sigma2"][1],
        "max_sigma2": max_sigma2,
        "max_sigma2_error": max_sigma2_error,
        "full_grad_norm2": whole["signal"][0],
        "full_grad_norm2_error": whole["signal"][1],
        "G": norm,
        "G_error": math.sqrt(norm**2 + largest_error) - norm,
        "noise_scale": ratio(whole["sigma2"][0], *whole["signal"]),
        "noise_scale_lower_bound": least_ratio(whole["sigma2"][0], *whole["signal"]),
        "preconditioned_noise_scale": ratio(whole["sigma2_h"][0], *whole["signal_h"]),
        "preconditioned_sigma2": whole["sigma2_h"][0],
    }
    history = {
        "steps": columns["step"],
        "sigma2": local["sigma2"][:, 0],
        "sigma2_error": local["sigma2"][:, 1],
        "full_grad_norm2": local["signal"][:, 0],
        "full_grad_norm2_error": local["signal"][:, 1],
        "preconditioned_sigma2": local["sigma2_h"][:, 0],
        "noise_scale": ratio(local["sigma2"][:, 0], *local["signal"].T),
        "noise_scale_lower_bound": least_ratio(local["sigma2"][:, 0], *local["signal"].T),
        "preconditioned_noise_scale": ratio(local["sigma2_h"][:, 0], *local["signal_h"].T),
    }
    return fields, history
