"""Evaluates a run's loss, and decides from that whether the run has ended.

A `StoppingRule` says which loss is watched. `measure` scores it over a data set, one evaluation
batch at a time, and gives up early once it is clearly on the wrong side of the target.
`with_eval_batches` chooses the size of those batches.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from scipy.special import stdtrit

from cbs_jax.core.run import Status
from cbs_jax.engine.control import when
from cbs_jax.engine.cpu import on_fast_path
from cbs_jax.engine.sampling import permute, permute_on_host
from cbs_jax.engine.timetable import GRID
from cbs_jax.engine.totals import Scoring, find_scoring, with_totals_of
from cbs_jax.errors import InputError, blaming
from cbs_jax.problem.model import Model, PyTree
from cbs_jax.problem.sources import batch_shapes, count_examples, take
from cbs_jax.stats.averaging import LossTrace

# The watched value, its standard error, and two means of the mini-batch losses: since the last
# evaluation, and over the last whole epoch.
CURVE = ("value", "error", "batch_loss", "epoch_mean")
_RUNNING = np.int32(Status.RUNNING.code)

EVAL_BATCH_SIZE = 128
# The one-sided level at which a partial pass is declared above the threshold.
FALSE_ALARM = 1e-3
_T_QUANTILES = stdtrit(np.arange(1, 129), 1 - FALSE_ALARM).astype(np.float32)
# Data may be sorted, so batches come from a permutation. It is the same for every run.
_ORDER = np.uint32(0x9E3779B9)
Score = Callable[[PyTree], tuple[jax.Array, jax.Array | None]]

# A network trained on large batches cannot bear the noisy statistics of small ones. Evaluating it
# in small batches would overstate its loss, and so count against large batch sizes.
NORMALISED_BATCH_SIZE = 2048


class Data(NamedTuple):
    train: PyTree
    validation: PyTree


class LossAndAccuracy(NamedTuple):
    """Means over the examples seen; NaN where unknown. `error` is that of the watched one."""

    loss: jax.Array
    accuracy: jax.Array
    error: jax.Array
    passed: jax.Array
    examples: jax.Array


class Tally(NamedTuple):
    """Sums of the mini-batch losses, kept at every step, and when each training rule passed."""

    since_check: jax.Array  # Since the last evaluation. Checkpoints hold it under this name.
    this_epoch: jax.Array
    epoch_start: jax.Array
    epoch_mean: jax.Array  # Of the last whole epoch; NaN before the first.
    epoch_mean_steps: jax.Array  # The first epoch's end whose mean met the target, or 0.
    full_loss_steps: jax.Array  # The first evaluation whose training loss met the target, or 0.


class Evaluations(NamedTuple):
    """What evaluations found. The curve has a row for each step in `GRID`, whatever the budget."""

    done: jax.Array
    last_step: jax.Array
    examples: jax.Array  # Evaluated so far; a float, since it can pass 2³¹.
    curve: jax.Array  # With the columns of `CURVE`.
    train: LossAndAccuracy
    validation: LossAndAccuracy


@dataclasses.dataclass(frozen=True)
class StoppingRule:
    name: str
    target: jax.Array | float
    metric: str = "loss"
    eval_examples: int | None = None
    eval_chunk: int | None = None  # The size of an evaluation batch.
    # Under a fixed budget, a run is scored once, at its end, and the target is never met.
    only_at_end: bool = False
    # If this is set, a loss over masked tokens weights the evaluation batches by their tokens.
    scoring: Scoring | None = None
    # How many batches an evaluation scores side by side. That changes nothing but rounding.
    batches_at_once: int = 1

    def start(self) -> tuple[Tally, Evaluations]:
        none = jnp.zeros((), jnp.int32)
        zero = jnp.zeros((), float)
        nan = jnp.full((), np.nan, float)
        unknown = LossAndAccuracy(nan, nan, nan, jnp.zeros((), bool), none)
        curve = jnp.full((len(GRID), len(CURVE)), np.nan, float)
        tally = Tally(zero, zero, none, nan, none, none)
        return tally, Evaluations(none, none, zero, curve, unknown, unknown)

    def count(
        self, tally: Tally, loss: jax.Array, step: jax.Array, epoch_ends: jax.Array
    ) -> tuple[Tally, jax.Array]:
        """Adds the mini-batch loss of step number `step`. Returns the status that it implies."""
        total = tally.this_epoch + loss
        mean = jnp.where(epoch_ends, total / (step - tally.epoch_start), tally.epoch_mean)
        passes = epoch_ends & (mean <= self.target) & (self.metric == "loss")
        tally = tally._replace(
            since_check=tally.since_check + loss,
            this_epoch=jnp.where(epoch_ends, 0, total),
            epoch_start=jnp.where(epoch_ends, step, tally.epoch_start),
            epoch_mean=mean,
            epoch_mean_steps=_first(tally.epoch_mean_steps, passes, step),
        )
        ends = tally.full_loss_steps > 0 if self.name == "both" else self.name == "epoch-mean"
        return tally, _status(~jnp.isfinite(loss), passes & ends, _RUNNING)

    def evaluate(
        self,
        model: Model,
        params: PyTree,
        state: PyTree,
        data: Data,
        tally: Tally,
        evaluations: Evaluations,
        *,
        status: jax.Array,
        step: jax.Array,
        last: jax.Array,
        wanted: jax.Array,
    ) -> tuple[Tally, Evaluations, jax.Array]:
        """Evaluates a run whose status so far is `status`; `last` says that its budget is spent.

        Under `vmap` this also runs for lanes where it is not `wanted`, which then score nothing.
        """

        def over(
            part: PyTree, complete: jax.Array | bool, needed: jax.Array, by_accuracy: bool = False
        ) -> LossAndAccuracy:
            n = count_examples(part)
            own = model
            examples = min(self.eval_examples or n, n)
            if self.scoring is not None:
                whole = measured_examples(part, examples)
                own = with_totals_of(whole, model, self.scoring, params, state)
            return measure(
                on_fast_path(functools.partial(own.evaluate, params, state)),
                part,
                examples=examples,
                target=self.target,
                by_accuracy=by_accuracy,
                turn=evaluations.done,
                complete=complete,
                batch_size=self.eval_chunk,
                at_once=self.batches_at_once,
                wanted=wanted & needed,
            )

        diverged = status == Status.DIVERGED.code
        reached = status == Status.REACHED.code
        train, validation = evaluations.train, evaluations.validation
        value = tally.epoch_mean
        error = jnp.full((), np.nan)
        examples = jnp.int32(0)
        part = data.validation if self.name == "validation" else data.train
        if self.only_at_end:
            ends = last & ~diverged
            found = when(ends, lambda _: over(part, True, ends), train)
            value = found.loss
            error = found.error
            examples = found.examples
            diverged |= ends & ~jnp.isfinite(found.loss)
            train, validation = (found, validation) if self.name == "full" else (train, found)
        elif self.name == "both":
            # Once the full loss has passed, each look at it would cost a complete pass.
            ends = (reached | last) & ~diverged
            looks = ends | (tally.full_loss_steps == 0)
            train = when(looks, lambda _: over(data.train, ends, looks), train)
            value, error = (jnp.where(looks, x, np.nan) for x in (train.loss, train.error))
            examples = jnp.where(looks, train.examples, 0)
            diverged |= ~jnp.isfinite(train.loss)
            reached |= train.passed & (tally.epoch_mean_steps > 0)
        elif self.name != "epoch-mean":
            found = over(part, last & ~diverged, wanted, self.metric == "accuracy")
            value = getattr(found, self.metric)
            error = found.error
            examples = found.examples
            diverged = diverged | ~jnp.isfinite(found.loss)
            reached = found.passed
            train, validation = (found, validation) if self.name == "full" else (train, found)
        if self.name in ("full", "both"):
            first = _first(tally.full_loss_steps, train.passed & ~diverged, step)
            tally = tally._replace(full_loss_steps=first)
        elif not self.only_at_end:
            ends = (reached | last) & ~diverged
            train = when(ends, lambda _: over(data.train, True, ends), train)

        batch_loss = tally.since_check / (step - evaluations.last_step)
        row = jnp.stack([value, error, batch_loss, tally.epoch_mean])
        evaluations = Evaluations(
            done=evaluations.done + 1,
            last_step=step,
            examples=evaluations.examples + examples,
            curve=evaluations.curve.at[evaluations.done].set(row),
            train=train,
            validation=validation,
        )
        tally = tally._replace(since_check=jnp.zeros_like(tally.since_check))
        spent = Status.COMPLETED if self.only_at_end else Status.EXHAUSTED
        return tally, evaluations, _status(diverged, reached, jnp.where(last, spent.code, _RUNNING))

    def final_loss(self, tally: Tally, evaluations: Evaluations) -> jax.Array:
        """The loss that this rule watches, at the latest evaluation."""
        if self.name == "epoch-mean":
            return tally.epoch_mean
        return (evaluations.validation if self.name == "validation" else evaluations.train).loss


def _first(known: jax.Array, passes: jax.Array, step: jax.Array) -> jax.Array:
    return jnp.where(passes & (known == 0), step, known)


def _status(diverged: jax.Array, reached: jax.Array, otherwise: ArrayLike) -> jax.Array:
    code = jnp.where(reached, np.int32(Status.REACHED.code), otherwise)
    return jnp.where(diverged, np.int32(Status.DIVERGED.code), code)


class _Sums(NamedTuple):
    examples: jax.Array
    loss: jax.Array
    accuracy: jax.Array
    values: jax.Array  # How many values of the watched quantity came: one an example or a batch.
    squares: jax.Array  # Their summed squared deviations from their mean.


def eval_batch_size(examples: int, asked: int | None) -> int:
    """The size that was `asked` for, or else a divisor of `examples` near the usual size."""
    if asked:
        return min(asked, examples)
    # A remainder would be one more shape to compile.
    usual = EVAL_BATCH_SIZE
    divisors = [size for size in range(usual // 2, 2 * usual) if examples % size == 0]
    return min(divisors, key=lambda size: abs(size - usual), default=min(usual, examples))


def measured_indices(examples: int, n: int) -> np.ndarray:
    """The indices of the `examples` that `measure` scores among `n`.

    They are in such an order that measuring those examples alone gives the same batches.
    """
    places = np.arange(examples)
    indices = np.empty(examples, np.int32)
    indices[permute_on_host(places, examples, _ORDER)] = permute_on_host(places, n, _ORDER)
    return indices


def measured_examples(data: PyTree, examples: int) -> PyTree:
    """All the `examples` of `data` that `measure` scores."""
    return take(data, permute(jnp.arange(examples), count_examples(data), jnp.asarray(_ORDER)))


def measure(
    score: Score,
    data: PyTree,
    *,
    examples: int,
    target: jax.Array | float,
    by_accuracy: bool,
    turn: jax.Array | int,
    complete: jax.Array | bool,
    batch_size: int | None = None,
    at_once: int = 1,
    wanted: jax.Array | bool = True,
) -> LossAndAccuracy:
    """Scores `examples` fixed examples of `data`, batch by batch.

    Unless `complete`, it stops once a t-test puts the mean on the wrong side of `target`. Only a
    complete pass can pass. Each `turn` starts at another batch, so that one unlucky batch does not
    mislead every evaluation. Scoring several batches `at_once` gives the same result in fewer
    turns of the loop: those after the deciding one are dropped.
    """
    n = count_examples(data)
    size = eval_batch_size(examples, batch_size)
    # A remainder joins the last batch, since BatchNorm means little on a handful of examples.
    batches = examples // size - bool(examples % size)
    sign = -1 if by_accuracy else 1

    def watched(sums: _Sums) -> jax.Array:
        return sums.accuracy if by_accuracy else sums.loss

    def mean(sums: _Sums) -> jax.Array:
        return watched(sums) / jnp.maximum(sums.examples, 1)

    def summed(first: jax.Array | int, count: int) -> _Sums:
        indices = permute(first + jnp.arange(count), n, jnp.asarray(_ORDER))
        loss, accuracy = (
            jnp.asarray(jnp.nan if x is None else x, float) for x in score(take(data, indices))
        )
        values = accuracy if by_accuracy else loss
        loss, accuracy = (x.sum() * (count / x.size) for x in (loss, accuracy))
        squares = values.var() * values.size
        return _Sums(jnp.int32(count), loss, accuracy, jnp.int32(values.size), squares)

    def join(a: _Sums, b: _Sums) -> _Sums:
        # Chan, Golub and LeVeque's update, which does not cancel as raw squares would.
        between = (mean(b) - mean(a)) ** 2 * (a.values / (a.values + b.values)) * b.values
        both = _Sums(*map(jnp.add, a, b))
        return both._replace(squares=both.squares + between)

    def error(sums: _Sums) -> jax.Array:
        unseen = (examples - sums.examples) / examples
        spread = jnp.sqrt(sums.squares / (sums.values - 1) / sums.values * unseen)
        return jnp.where(unseen == 0, 0, spread)

    def undecided(sums: _Sums) -> jax.Array:
        quantile = jnp.asarray(_T_QUANTILES)[jnp.clip(sums.values - 2, 0, len(_T_QUANTILES) - 1)]
        excess = sign * (watched(sums) / sums.examples - target)
        return wanted & (complete | (sums.values < 2) | (excess <= quantile * error(sums)))

    def goes_on(sums: _Sums) -> jax.Array:
        return (sums.examples < batches * size) & undecided(sums)

    def add_batches(sums: _Sums) -> _Sums:
        def later(ahead: jax.Array | int) -> _Sums:
            return summed((turn * 7919 + sums.examples // size + ahead) % batches * size, size)

        if min(at_once, batches) == 1:
            return join(sums, later(0))
        parts = jax.vmap(later)(jnp.arange(min(at_once, batches), dtype=jnp.int32))
        totals = join(sums, lax.associative_scan(join, parts))
        last = jnp.argmin(goes_on(totals).at[-1].set(False))
        return _Sums(*(x[last] for x in totals))

    none, zero = jnp.zeros((), jnp.int32), jnp.zeros((), float)
    sums = _Sums(none, zero, zero, none, zero)
    if batches:
        sums = lax.while_loop(goes_on, add_batches, sums)
    if rest := examples - batches * size:
        sums = when(undecided(sums), lambda s: join(s, summed(batches * size, rest)), sums)
    # Totals, not means: 950 of 1000 must pass a target of 0.95 whatever division rounds to.
    passed = (sums.examples == examples) & (sign * watched(sums) <= sign * target * examples)
    loss = sums.loss / sums.examples
    accuracy = sums.accuracy / sums.examples
    return LossAndAccuracy(loss, accuracy, error(sums), passed, sums.examples)


def with_eval_batches(
    rule: StoppingRule,
    model: Model,
    variables: tuple[PyTree, PyTree],
    data: Data,
    microbatch_size: int | None = None,
) -> StoppingRule:
    """`rule` with the size of the evaluation batches, and the way in which their scores add up."""
    scored = data.validation if rule.name == "validation" else data.train
    batch_size = rule.eval_chunk or normalised_batch_size(
        model, variables, scored, rule.eval_examples, microbatch_size
    )
    if model.paddable:
        return dataclasses.replace(rule, eval_chunk=batch_size)
    try:
        scoring = find_scoring(model, *variables, scored, batch_size or EVAL_BATCH_SIZE)
    except InputError:
        # Only all the examples at once give this loss, unless the user has set eval_chunk.
        whole = min(count_examples(scored), rule.eval_examples or count_examples(scored))
        return dataclasses.replace(rule, eval_chunk=rule.eval_chunk or whole)
    if scoring and scoring.loss and rule.name in ("epoch-mean", "both"):
        raise InputError(
            f"the stopping rule {rule.name!r} counts all batches equally, but this loss divides "
            "by a count that differs between them; use the rule 'full' or 'validation'"
        )
    return dataclasses.replace(rule, eval_chunk=batch_size, scoring=scoring)


def normalised_batch_size(
    model: Model,
    variables: tuple[PyTree, PyTree],
    data: PyTree,
    eval_examples: int | None,
    microbatch_size: int | None = None,
) -> int | None:
    """The large evaluation batch that a model with batch statistics needs; None for any other.

    Under accumulation a run takes its statistics from a micro-batch, so that size is enough.
    """
    examples = min(count_examples(data), eval_examples or count_examples(data))
    small = eval_batch_size(examples, None)
    least = min(NORMALISED_BATCH_SIZE, microbatch_size or examples, examples)
    if least <= max(small, EVAL_BATCH_SIZE) or not _normalises(model, variables, data, small):
        return None
    return next((size for size in range(least, least * 3 // 2) if examples % size == 0), least)


def _normalises(model: Model, variables: tuple[PyTree, PyTree], data: PyTree, size: int) -> bool:
    trace = jax.make_jaxpr(model.evaluate)
    with blaming("the loss"):
        small, large = (trace(*variables, batch_shapes(data, x)) for x in (size, 2 * size))
    return LossTrace(small, large, len(jax.tree.leaves(variables)), None).normalises
