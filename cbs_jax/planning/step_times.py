"""The time of a step on one number of devices, from timings that were taken on that many.

Timings do not carry to other counts of devices, to larger micro-batches or to other models. So
this only interpolates, and where the timings leave a doubt it counts on the slower case.
"""

import itertools
import math
import re
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from cbs_jax.core.answer import NoAnswer
from cbs_jax.core.hardware import Timing
from cbs_jax.core.run import Floats
from cbs_jax.core.sweep import Sweep

# A micro-batch may be so many times smaller than the smallest that was timed.
REACH_BELOW = 2
# Timings carry to a model, or to sequences, whose size is within this factor.
SAME_MODEL = 1.15
# Timings contradict each other if repeats differ by the first factor, or if more work is quicker
# by the second.
_REPEATS, _QUICKER = 1.5, 2.0
# The standard deviation of a log time, and what is added to it where a step only waits.
_NOISE, _WAITING_NOISE = 0.04, 0.1


class StepTime(NamedTuple):
    """The seconds to count on, the least that they could be, and the noise in their log."""

    seconds: float
    least: float
    noise: float

    def draws(self, count: int, rng: np.random.Generator) -> Floats:
        """The logs of plausible seconds."""
        towards_least = rng.uniform(-1, 1, count).clip(min=0)
        doubt = towards_least * math.log(self.least / self.seconds)
        return np.asarray(math.log(self.seconds) + doubt + self.noise * rng.standard_normal(count))


class StepTimes:
    """A step pays for each of its micro-batches, and once for averaging and applying the gradient.

    That is the model of Qiao et al. 2021 (Pollux), with straight lines between micro-batches.

    Attributes:
        microbatches: Those that were timed, in rising order.
    """

    def __init__(self, timings: Sequence[Timing], noise: float = _NOISE) -> None:
        self._timed: dict[int, dict[int, float]] = {}
        repeats, syncs = _repeats(timings), dict[int, float]()
        for (microbatch, accumulation), own in sorted(repeats.items()):
            seconds = statistics.median(timing.seconds for timing in own)
            self._timed.setdefault(microbatch, {})[accumulation] = seconds
            stated = [x.sync / x.seconds for x in own if x.sync is not None]
            syncs |= {microbatch: seconds * statistics.median(stated)} if stated else {}
        self.microbatches = list(self._timed)
        self._syncs = syncs | {m: _intercept(own) for m, own in self._timed.items() if len(own) > 1}
        scatter = [
            np.log([x.seconds for x in own]).std(ddof=1) for own in repeats.values() if own[1:]
        ]
        self._noise = max(noise, np.median(scatter or [0]))
        self._best_pace = min(x.seconds / x.microbatch_size / x.accumulation for x in timings)

    def at(self, microbatch: float, accumulation: int) -> StepTime:
        """For a micro-batch that is no larger than the largest timed."""
        sizes = self.microbatches
        place = int(np.searchsorted(sizes, microbatch))
        upper, (seconds, least) = sizes[place], self._at_timed(sizes[place], accumulation)
        if microbatch == upper:
            return StepTime(seconds, least, self._noise)
        # No example is quicker in a smaller micro-batch, and no smaller micro-batch is slower.
        least *= microbatch / upper
        if place:
            lower = sizes[place - 1]
            below, least_below = self._at_timed(lower, accumulation)
            seconds = float(np.interp(microbatch, [lower, upper], [below, seconds]))
            least = min(max(least, least_below), seconds)
        waiting = max(1 - self._best_pace * microbatch * accumulation / seconds, 0)
        return StepTime(seconds, least, self._noise + _WAITING_NOISE * waiting)

    def _at_timed(self, microbatch: int, accumulation: int) -> tuple[float, float]:
        """The slower and the quicker case, which differ if what is paid once is unknown."""
        timed = self._timed[microbatch]
        nearest = min(max(accumulation, min(timed)), max(timed))
        seconds = float(np.interp(nearest, list(timed), list(timed.values())))
        syncs = (
            [self._syncs[microbatch]] if microbatch in self._syncs else self._sync_range(microbatch)
        )
        cases = [sync + (seconds - sync) * accumulation / nearest for sync in syncs]
        return max(cases), min(cases)

    def _sync_range(self, microbatch: int) -> list[float]:
        """It is at most what does not grow with the micro-batch, or else what one of them takes."""
        ((accumulation, seconds),) = self._timed[microbatch].items()
        steps = [(m, own[accumulation]) for m, own in self._timed.items() if accumulation in own]
        if len(steps) < 2:
            return [0, seconds / (accumulation + 1)]
        (smaller, before), (larger, after) = steps[-2:]
        growing = microbatch * (after - before) / (larger - smaller)
        return [0, float(np.clip(seconds - growing, 0, 0.9 * seconds))]


def _repeats(timings: Iterable[Timing]) -> dict[tuple[int, int], list[Timing]]:
    found: dict[tuple[int, int], list[Timing]] = {}
    for timing in timings:
        found.setdefault((timing.microbatch_size, timing.accumulation), []).append(timing)
    return found


def _intercept(seconds: dict[int, float]) -> float:
    """What is paid once an update, from the times of one micro-batch by their accumulation."""
    times = np.array(list(seconds.values()))
    return float(np.clip(np.polyfit(list(seconds), times, 1, w=1 / times)[1], 0, 0.9 * times.min()))


def is_same_model(size: float | None, other: float | None) -> bool:
    """Whether two counts of parameters, or of tokens in an example, are alike or are unknown."""
    return not (size and other) or 1 / SAME_MODEL <= size / other <= SAME_MODEL


def timings_for(timings: Sequence[Timing], sweep: Sweep, parameters: float | None) -> list[Timing]:
    """Those of a user's timings that were taken on this optimizer and on the model to train."""
    found = [x for x in timings if is_same_model(x.parameters, parameters)]
    if not found:
        raise NoAnswer("timings of another model", timed=timings[0].parameters, wanted=parameters)
    length, timed_length = sweep.tokens_per_example, found[0].tokens_per_example
    found = [x for x in found if is_same_model(x.tokens_per_example, length)]
    if not found:
        raise NoAnswer("timings of another length", timed=timed_length, wanted=length)
    own = {sweep.name, *sweep.labels.values(), *(run.optimizer for run in sweep.runs[:1])}
    for name in dict.fromkeys(name for timing in found for name in timing.labels):
        values = sorted({x.labels[name] for x in found if name in x.labels})
        if len({*map(_simplified, values)}) > 1:
            wanted = {*map(_simplified, own), ""}
            found = [x for x in found if _simplified(x.labels.get(name, "")) in wanted]
        if not found:
            raise NoAnswer("mixed timings", name=name, kinds=values, label=sweep.label)
    for name in "parameters", "tokens_per_example":
        counts = sorted({getattr(timing, name) for timing in found} - {None})
        if counts and counts[-1] > SAME_MODEL**2 * counts[0]:
            raise NoAnswer("mixed timings", name=name, kinds=counts, label=sweep.label)
    return found


def _simplified(label: str) -> str:
    return re.sub(r"^optax:|[\W_]", "", label.casefold())


def check_consistent(timings: Sequence[Timing]) -> None:
    """Raises if the timings of one number of devices cannot all be right."""
    repeats = _repeats(timings)
    for own in repeats.values():
        quick, slow = (pick(own, key=lambda timing: timing.seconds) for pick in (min, max))
        if slow.seconds > _REPEATS * quick.seconds:
            raise NoAnswer("timings differ", quick=quick, slow=slow)
    for less, more in itertools.combinations((own[0] for _, own in sorted(repeats.items())), 2):
        if less.accumulation <= more.accumulation and less.seconds > _QUICKER * more.seconds:
            raise NoAnswer("more work is quicker", less=less, more=more)
