"""The answer for a run of which nothing has been swept, and the ladder that would improve it."""

import dataclasses
import math

import numpy as np

from cbs_jax.analysis import reading
from cbs_jax.analysis.laws import allotting, published
from cbs_jax.analysis.laws.backtest import REACH
from cbs_jax.analysis.laws.law import evenly_normal
from cbs_jax.analysis.laws.predicting import LEAN, LawFit
from cbs_jax.analysis.laws.trend import Measured, Normal, Trend
from cbs_jax.core.answer import Answer, Caveat, Question, Use
from cbs_jax.core.curves import CostCurves, Estimate
from cbs_jax.core.evidence import Evidence
from cbs_jax.core.sweep import Scale

_DRAWS = 400
# The suggested models are so many times narrower than the run's.
_NARROWER = 8, 4, 2
_COMMAND = (
    "python train.py --width {model_size} --batch-size {batch_size} --lr {learning_rate} "
    "--steps {max_steps}"
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class NextLadder:
    """The ladder to run, with a command for the user's trainer in place of `train.py`.

    Attributes:
        next_command: As a list of arguments.
        next_spend, next_flop: Its cost, as a share of the run and for a transformer in FLOP.
        next_interval_factor: The upper end of its expected interval over the lower.
    """

    next_command: tuple[str, ...]
    next_spend: float
    next_flop: float | None
    next_interval_factor: float


def predict_unswept(evidence: Evidence, question: Question) -> list[Answer]:
    """The evidence has one sweep with no runs, which gives the tokens of an example."""
    (sweep,) = evidence.sweeps
    length, examples = sweep.tokens_per_example, question.examples or 0
    scale = Scale(question.parameters, examples)
    if length or question.tokens:
        scale = Scale(question.parameters, question.tokens or examples * (length or 0), "tokens")
    basis = LawFit(tokens_per_example=length, scale=scale), _next_ladder(scale, length)
    label = f"a run of {scale}" if scale.parameters else f"a run on {scale}"
    if not (length and published.covers(scale, length)):
        is_length = not length and published.covers(scale, published.LENGTHS[0])
        refusal = Caveat("length unknown" if is_length else "outside the published laws")
        return [Answer(label=label, sweep=sweep, question=question, refusal=refusal, basis=basis)]

    def rate_at(size: int) -> float | None:
        rate = scale.parameters and published.rate(scale.parameters, scale.data, size * length)
        return rate and float(f"{rate:.3g}")

    def setting(size: int) -> Use:
        return Use(batch_size=size, learning_rate=rate_at(size), hyperparameters={})

    curves = _curves(scale, length)
    b_crit = curves.largest_efficient(1)
    answer = reading.read_answer(curves, sweep, question, b_crit=b_crit)
    answer = reading.with_setting(answer, setting, lean=LEAN)
    if rate := answer.use and answer.use["learning_rate"]:
        factor = math.exp(REACH * published.RATE_SPREAD)
        learning_rate = Estimate(rate, (rate / factor, rate * factor))
        basis = dataclasses.replace(basis[0], learning_rate=learning_rate), basis[1]
    warnings = (Caveat("published laws"),)
    return [dataclasses.replace(answer, label=label, basis=basis, warnings=warnings, doublings=())]


def _curves(scale: Scale, length: int) -> CostCurves:
    """The published curve, as doubtful as the prior is where no sweep has updated it."""
    beyond = np.log([1, scale.data / np.clip(scale.data, *published.FITTED)])
    steps = scale.data / published.cheapest(scale.data)
    _, variance = Trend(Measured(), steps, Normal(0, published.SPREAD**2)).at(beyond, np.zeros(2))
    sizes = np.geomspace(1, 1e3 * published.cheapest(scale.data) / length, 200)
    costs = published.log_costs(scale.data, sizes * length)
    return CostCurves(
        sizes=sizes,
        draws=np.broadcast_to(costs, (_DRAWS, len(costs))),
        centre=costs,
        stretch=np.exp(math.sqrt(variance) * evenly_normal(_DRAWS)),
        is_smooth=True,
    )


def _next_ladder(scale: Scale, length: int | None) -> NextLadder:
    # A transformer's width is about the cube root of 8 times its parameters.
    width = 2 ** round(math.log2(8 * (scale.parameters or 1)) / 3)
    widths = sorted({max(width // factor, 16) for factor in _NARROWER})
    models = {x: (scale.parameters or 1) * min(x / width, 1) ** 3 for x in widths}
    command = ["cbs-jax", "ladder", "--command", _COMMAND.replace("--width {model_size} ", "")]
    if scale.parameters:
        sizes = ",".join(map(str, widths))
        command[-1:] = _COMMAND, "--model-sizes", sizes, "--parameters", f"{scale.parameters:g}"
    spend = allotting.DEFAULT_SPEND
    *_, last = allotting.expected_rungs(models, scale, spend, allotting.RUNS, allotting.SHARES)
    is_transformer = scale.parameters and scale.unit == "tokens"
    return NextLadder(
        next_command=(*command, f"--{scale.unit}", f"{scale.data:g}", "--spend", f"{spend:g}"),
        next_spend=spend,
        next_flop=6 * spend * (scale.parameters or 0) * scale.data if is_transformer else None,
        next_interval_factor=allotting.expected_factor(last, scale, length or 1),
    )
