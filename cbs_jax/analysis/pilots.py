"""From a pilot run, or from a user's own loop, to a predicted batch size."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cbs_jax import theory
from cbs_jax.analysis import reading
from cbs_jax.analysis.fit import fit
from cbs_jax.analysis.forecast import Branch, BranchForecast, Forecast, Pilot, TunedForecast
from cbs_jax.analysis.points import points_of
from cbs_jax.core.answer import Answer, Caveat, NoAnswer, Question, Use
from cbs_jax.core.curves import Estimate
from cbs_jax.core.evidence import Evidence
from cbs_jax.core.objective import Target
from cbs_jax.core.run import Floats, Run
from cbs_jax.core.scaling import POWER_BELOW
from cbs_jax.core.statistics import Statistics
from cbs_jax.core.sweep import Sweep

# The constants that the paper guesses for its equation (11).
GUESSED_SIGMA2, GUESSED_EPSILON = 1e-2, 1e-3
FEWEST_STEPS, FEW_STEPS = 20, 100
# An interval that spans more than this factor decides nothing.
_UNKNOWING = 8
# The slope is fitted on the steps after this share of the run.
TAIL = 1 / 3
# Where no rate is known: the excess as a share of the slope, and how vague that leaves it.
_BLIND_EXCESS, _BLIND, _FOREIGN = 0.2, 1.3, 0.6


@dataclasses.dataclass(frozen=True, kw_only=True)
class PilotFit:
    """The basis of an answer from a pilot. None stands for what it could not measure.

    Attributes:
        steps: The predicted K at each size. A value is None where the target looks out of reach.
        paper_floor, paper_estimate, paper_estimate_measured, noise_scale: Other estimates of b⋆.
    """

    pilot_batch: int | None
    pilot_steps: int = 0
    branches: tuple[Branch, ...] = ()
    examples_used: int | None = 0
    steps: dict[int, Estimate] = dataclasses.field(default_factory=dict)
    paper_floor: float | None = None
    paper_estimate: float | None = None
    paper_estimate_measured: float | None = None
    noise_scale: float | None = None


def predict(evidence: Evidence, question: Question) -> list[Answer]:
    """An answer for each optimizer and rate of an estimate, unless another target is asked for."""
    if not evidence.has_target(question.target):
        return fit(evidence, question)
    series = dataclasses.replace(evidence, runs=evidence.asked_runs).series()
    unbegun = {label: Sweep(Target(), (), label) for label in evidence.study["labels"]}
    return [_predict(sweep, evidence, question) for sweep in (unbegun | series).values()]


def predict_for_loop(evidence: Evidence, question: Question) -> list[Answer]:
    """The answer for the loss that a loop has reached. Its one run has every step's loss."""
    (sweep,) = evidence.sweeps
    (run,) = sweep.runs
    statistics = run.statistics
    assert statistics
    basis = PilotFit(
        pilot_batch=statistics.batch_size,
        pilot_steps=statistics.steps,
        examples_used=run.sfo,
        **_other_estimates(statistics, None),
    )
    answer = Answer(label=sweep.label, sweep=sweep, question=question, basis=(basis,))
    try:
        if not run.curve:
            raise NoAnswer("no losses")
        pilot = pilot_of(statistics, slope_of(run.curve["steps"], run.curve["batch_loss"]))
        if not statistics.rule:
            raise NoAnswer("hidden rate")
        return [_forecast(answer, BranchForecast(pilot), evidence.study["batch_sizes"], [run])]
    except NoAnswer as reason:
        return [dataclasses.replace(answer, refusal=reason.caveat)]


def _predict(sweep: Sweep, evidence: Evidence, question: Question) -> Answer:
    study, settings = evidence.study, evidence.settings
    size, best = study["pilot_batch"], [runs[0] for runs in sweep.best_runs.values()]
    pilot = next((run for run in best if run.batch_size == size), Run(batch_size=size))
    branches = tuple(Branch(*x) for x in settings.get("branches", {}).get(pilot.run_id, ()))
    statistics = pilot.statistics if pilot.reached else None
    basis = PilotFit(
        pilot_batch=size,
        pilot_steps=int(pilot.steps),
        branches=branches,
        examples_used=evidence.examples_used(sweep.runs),
        **(_other_estimates(statistics, settings["problem"]["examples"]) if statistics else {}),
    )
    anneals = pilot.optimizer_name in settings["annealed"]
    answer = Answer(
        label=sweep.label,
        sweep=sweep,
        question=question,
        points=points_of(sweep),
        basis=(basis,),
        warnings=(Caveat("annealed", {"name": pilot.optimizer_name}),) if anneals else (),
    )
    try:
        if not pilot.reached:
            raise NoAnswer(f"pilot {pilot.status}")
        # The runs that are still to come may move every answer.
        if not evidence.finished or (sweep.rate_varies and study.get("out_of_budget")):
            raise NoAnswer("pilot has runs to go")
        return _from_pilot(answer, pilot, best, study["batch_sizes"])
    except NoAnswer as reason:
        return dataclasses.replace(answer, refusal=reason.caveat)


def _from_pilot(answer: Answer, pilot: Run, best: Sequence[Run], sizes: Sequence[int]) -> Answer:
    """A tuned pilot is compared with the `best` runs of other sizes, and others with branches."""
    if answer.sweep.rate_varies:
        suited = [run for run in best if run.reached]
        if len(suited) < 2 <= len(sizes):
            raise NoAnswer("no second size")
        return _forecast(answer, TunedForecast(best), sizes, suited)
    assert isinstance(answer.sweep.objective, Target)
    forecast = BranchForecast(read_pilot(pilot, answer.sweep.objective), answer.branches)
    answer = _forecast(answer, forecast, sizes, [pilot])
    short = [Caveat("short pilot", {"steps": FEW_STEPS})] if pilot.steps < FEW_STEPS else []
    return dataclasses.replace(answer, warnings=(*answer.warnings, *short))


def _forecast(
    begun: Answer, forecast: Forecast, sizes: Sequence[int], runs: Sequence[Run]
) -> Answer:
    """Completes an answer, among `sizes` and with the settings of `runs`."""
    if len(sizes) < 2:
        raise NoAnswer("one size on offer")
    b_crit = forecast.critical(sizes)
    answer = reading.read_answer(
        forecast.curves(sizes),
        begun.sweep,
        begun.question,
        b_crit=b_crit,
        b_overhead=reading.overhead_rule(b_crit, begun.question),
        points=begun.points,
        basis=(dataclasses.replace(begun.basis[0], steps=forecast.steps(sizes)),),
    )
    is_tuned = begun.sweep.rate_varies
    setting = functools.partial(_guessed_setting if is_tuned else reading.setting_at, runs=runs)
    answer = reading.with_setting(answer, setting, sizes)

    warnings = []
    low, high = answer.recommended.interval or (1, 1)
    if (high or math.inf) > _UNKNOWING * low:
        warnings.append(Caveat("pilot does not know", {"low": low, "high": high or max(sizes)}))
    if is_tuned and answer.use and answer.use["batch_size"] not in (x.batch_size for x in runs):
        warnings.append(Caveat("rate guessed"))
    if answer.recommended.edge:
        side = "smallest" if answer.recommended.edge == "lower" else "largest"
        warnings.append(Caveat("at an end of the offer", {"side": side}))
    elif answer.b_star.edge == "lower" and min(sizes) > 1:
        warnings.append(Caveat("cheapest at the smallest", {"size": min(sizes)}))
    return dataclasses.replace(answer, warnings=(*answer.warnings, *warnings, *begun.warnings))


def _guessed_setting(size: int, runs: Sequence[Run]) -> Use:
    """Below the sizes that were tuned, their rate would be too large for the noise."""
    use = reading.setting_at(size, runs)
    if size in (run.batch_size for run in runs):
        return use
    share = min(size / min(run.batch_size for run in runs), 1)
    rate = (use["learning_rate"] or 0) * share**POWER_BELOW
    return use | {"learning_rate": float(f"{rate:.3g}")}


def read_pilot(run: Run, target: Target) -> Pilot:
    """What a forecast needs of a run that has reached its target."""
    if run.statistics is None:
        raise NoAnswer("no gradient noise")
    if run.stopping_rule == "full":
        slope = slope_of(run.curve["steps"], run.curve["value"], target.value)
    else:
        slope = slope_of(run.curve["steps"], run.curve["batch_loss"])
    return pilot_of(run.statistics, slope, run.learning_rate)


def slope_of(steps: Floats, losses: Floats, final: float | None = None) -> float:
    """The slope of c + slope·K/k, fitted to a run's tail, and through `final` if that is exact."""
    if not len(steps) or steps[-1] < FEWEST_STEPS:
        raise NoAnswer("pilot too short", steps=FEWEST_STEPS)
    tail = (steps >= TAIL * steps[-1]) & np.isfinite(losses)
    x, y = steps[-1] / steps[tail] - 1, losses[tail]
    if len(x) > 2:
        x, y = (x - x.mean(), y - y.mean()) if final is None else (x, y - final)
        slope = float(x @ y / (x @ x))
        if slope > 2 * math.sqrt(np.sum((y - slope * x) ** 2) / (len(x) - 2) / (x @ x)):
            return slope
    raise NoAnswer("loss not falling")


def noise_scale_of(statistics: Statistics) -> float | None:
    """σ²/‖∇f‖² under H⁻¹. Where ‖∇f‖² cannot be told from 0, the least that it could be."""
    scale = statistics.preconditioned_noise_scale or statistics.noise_scale
    if scale:
        return scale
    noise, error = statistics.sigma2, statistics.full_grad_norm2_error
    return noise / (2 * error) if noise and error else None


def pilot_of(statistics: Statistics, slope: float, rate: float | None = None) -> Pilot:
    """`rate` stands in where the statistics have none, as under an optimizer of optax's."""
    noise = statistics.noise_history.get("preconditioned_sigma2", np.empty(0))
    scale = noise_scale_of(statistics)
    if not (len(noise) and statistics.batch_size and scale and math.isfinite(noise[-1])):
        raise NoAnswer("no gradient noise")
    if statistics.rule and statistics.learning_rate is None:
        raise NoAnswer("rate on a schedule")
    rate, size = statistics.learning_rate or rate, statistics.batch_size
    return Pilot(
        batch_size=size,
        steps=statistics.steps,
        slope=slope,
        excess=rate * float(noise[-1]) / (4 * size) if rate else _BLIND_EXCESS * slope,
        adaptive=statistics.v_max is not None,
        noise_scale=scale,
        vagueness=0 if statistics.rule else _FOREIGN if rate else _BLIND,
    )


def _other_estimates(statistics: Statistics, n: int | None) -> dict[str, Any]:
    """The paper's estimates and the noise scale. `n` is the number of training examples."""
    assessed, rate, b1 = theory.assess(statistics), statistics.learning_rate, statistics.b1

    def eleven(sigma2: float | None, epsilon: float | None) -> float | None:
        if not (statistics.v_max is not None and n and rate and b1 and sigma2 and epsilon):
            return None
        return theory.b_star_estimate(
            sigma2=sigma2, n=n, d=statistics.d, learning_rate=rate, epsilon=epsilon, b1=b1
        )

    found = {
        "paper_floor": assessed.b_star_floor,
        "paper_estimate": eleven(GUESSED_SIGMA2, GUESSED_EPSILON),
        "paper_estimate_measured": eleven(statistics.max_sigma2, assessed.epsilon),
        "noise_scale": statistics.noise_scale,
    }
    return {name: x if x and math.isfinite(x) else None for name, x in found.items()}
