"""The fastest way to a loss on each number of devices, among the ways that a trainer can run."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from cbs_jax.analysis.laws.predicting import LawFit
from cbs_jax.core.answer import Caveat, NoAnswer, Use
from cbs_jax.core.curves import CONFIDENCE
from cbs_jax.core.hardware import Hardware, Setup, Timing, timings_of
from cbs_jax.core.run import Floats, Run
from cbs_jax.planning.needs import DRAWS, Needs
from cbs_jax.planning.step_times import (
    REACH_BELOW,
    StepTime,
    StepTimes,
    check_consistent,
    is_same_model,
    timings_for,
)

# Set-ups whose log times are this close tie, and the plainest of them is taken.
_TIE = 0.01
# A timing that was taken beside other work, during a study, has this noise in its log.
_OWN_NOISE = 0.1
# A step's time is worth measuring if it could be this share of what is counted on.
_DOUBTFUL = 0.75
_ROUND = sorted({factor << power for factor in (1, 3) for power in range(40)})
_ACCUMULATIONS = sorted({*range(1, 17), *_ROUND})


class Split(NamedTuple):
    """How each device takes its share of a batch."""

    microbatch_size: int
    accumulation: int


class Planned(NamedTuple):
    """A set-up, and if it was timed the logs of its central and then its plausible seconds."""

    setup: Setup
    times: Floats | None = None


class Planner:
    """Makes the set-ups of one answer.

    Attributes:
        counts: The numbers of devices to plan for.
        memory: The most examples that fit on a device, if that is known.
        warnings: What it has found so far that a user should know.
    """

    def __init__(self, needs: Needs, hardware: Hardware, seed: int) -> None:
        """The errors of its own timings are drawn from `seed`."""
        self._needs, self._hardware, self._answer = needs, hardware, needs.answer
        self.warnings: list[Caveat] = []
        self._timings = self._given_timings() if hardware.timings else self._own_timings()
        # Optimizers that share a table share its errors too.
        self._seed = 0 if hardware.timings else seed + 1
        self.counts = hardware.device_counts or sorted({x.devices for x in self._timings})
        timed = max((timing.microbatch_size for timing in self._timings), default=None)
        self.memory = hardware.microbatch_size or timed

    def plan(self, devices: int) -> Planned | None:
        """None if no size that the evidence speaks for divides over so many devices."""
        timings = [timing for timing in self._timings if timing.devices == devices]
        if self._hardware.timings:
            check_consistent(timings)
        found = self._fastest(devices, timings) if timings and self._needs.is_known else None
        found = found or self._untimed(devices)
        if found is None:
            smallest, largest = self._needs.size_range
            is_range = devices > largest or self._answer.question.multiple_of is None
            kind = "nothing divides" if is_range else "no multiple divides"
            self._warn(kind, devices=devices, smallest=smallest, largest=largest)
        return found

    def microbatch_of(self, share: int) -> int:
        """The largest that fits, and divides one device's `share` of a batch."""
        return _within(share, self.memory or share).microbatch_size

    def seconds_a_step(self, devices: int, size: float, microbatch: int | None = None) -> float:
        """On devices that were timed; by default in as few micro-batches as the timings allow."""
        times = StepTimes([timing for timing in self._timings if timing.devices == devices])
        most = min(times.microbatches[-1], microbatch or self.memory or math.inf)
        accumulation = math.ceil(size / devices / most)
        return times.at(size / devices / accumulation, accumulation).seconds

    def _given_timings(self) -> list[Timing]:
        return timings_for(self._hardware.timings, self._answer.sweep, self._needs.parameters)

    def _own_timings(self) -> list[Timing]:
        law = self._answer.basis_of(LawFit)
        sweeps = [own.sweep for own in law.sweeps] if law else [self._answer.sweep]
        alike = (x for x in sweeps if is_same_model(x.parameters, self._needs.parameters))
        runs: list[Run] = [run for sweep in alike for run in sweep.runs if run.seconds_per_step]
        if any(run.devices is None for run in runs):
            self._warn("devices unknown")
        return timings_of(runs)

    def _fastest(self, devices: int, timings: Sequence[Timing]) -> Planned | None:
        times = StepTimes(timings) if self._hardware.timings else StepTimes(timings, _OWN_NOISE)
        timed = times.microbatches
        most = min(timed[-1], self.memory or timed[-1])
        splits = list(self._splits(devices, math.ceil(timed[0] / REACH_BELOW), most, timed))
        sizes = np.array([devices * math.prod(split) for split in splits], float)
        paces = [times.at(*split) for split in splits]
        seconds = self._needs.central(sizes) - np.log(sizes / [pace.seconds for pace in paces])

        order = [x for x in np.argsort(seconds, kind="stable") if np.isfinite(seconds[x])]
        best = next((x for x in order if self._setting(int(sizes[x]))), None)
        if best is None:
            return None
        tied = [x for x in order if seconds[best] <= seconds[x] <= seconds[best] + _TIE]
        tied.sort(key=lambda x: _plainness(splits[x]))
        best = next(x for x in tied if self._setting(int(sizes[x])))
        if sizes[best] == sizes.max() and 1.5 * sizes[best] > self._needs.size_range[1]:
            self._warn("fastest at the largest", devices=devices)
        self._ask_for_timings(devices, splits[best], paces[best], timed)
        return self._with_times(self._setup(devices, splits[best]), paces[best])

    def _splits(self, devices: int, least: int, most: int, timed: Sequence[int]) -> Iterator[Split]:
        """Round or timed micro-batches, and those that make up a size which was run."""
        smallest, largest = self._needs.size_range
        multiple = math.lcm(devices, self._answer.question.multiple_of or 1) // devices
        run = [x.batch_size // devices for x in self._answer.points if x.batch_size % devices == 0]
        splits = {_within(size, most) for size in run}
        ends, multiples = (most, largest // devices), (x * multiple for x in _ROUND)
        for microbatch in {*_ROUND, *timed, *ends, *multiples}:
            if least <= microbatch <= most:
                least_parts = multiple // math.gcd(multiple, microbatch)
                splits |= {Split(microbatch, parts * least_parts) for parts in _ACCUMULATIONS}
        for split in sorted(splits):
            share = math.prod(split)
            is_known = smallest <= devices * share <= largest and split.microbatch_size >= least
            if is_known and share % multiple == 0:
                yield split

    def _untimed(self, devices: int) -> Planned | None:
        """The largest size that is efficient, or failing that the smallest."""
        answer, unit = self._answer, math.lcm(devices, self._answer.question.multiple_of or 1)
        limit = answer.use["batch_size"] if answer.use else answer.recommended.value or 1
        smallest, largest = self._needs.size_range
        shares = {*_ROUND, int(limit) // unit} if limit % unit == 0 else _ROUND
        sizes = sorted(unit * x for x in shares if smallest <= unit * x <= largest)
        in_turn = [x for x in reversed(sizes) if x <= limit] + [x for x in sizes if x > limit]
        size = next(filter(self._setting, in_turn), None)
        if size is None:
            return None
        split = _within(size // devices, self.memory or size)
        if size > (answer.recommended.value or math.inf):
            self._warn("too many devices", devices=devices, limit=answer.recommended.value)
        if self._needs.is_known:
            self._warn("no timings", devices=devices, splits=self._to_time(split))
        if not self.memory:
            self._warn("memory unknown")
        return Planned(self._setup(devices, split))

    def _ask_for_timings(
        self, devices: int, split: Split, pace: StepTime, timed: Sequence[int]
    ) -> None:
        """Names the timings that could change the set-up, or that would pin its hours down."""
        wanted = [split] if pace.least < _DOUBTFUL * pace.seconds else []
        if split.microbatch_size == timed[-1] < (self.memory or 0):
            larger = min(self.memory or 0, timed[-1] * max(split.accumulation, 2))
            is_in_range = devices * larger <= self._needs.size_range[1]
            wanted += [Split(larger, 1)] if is_in_range and self._hardware.microbatch_size else []
        if wanted:
            self._warn("more timings", devices=devices, splits=wanted)

    def _to_time(self, split: Split) -> list[Split]:
        """Two or three timings around a split, from which its neighbours follow too."""
        size, memory = split.microbatch_size, self.memory or math.inf
        larger = (
            Split(2 * size, 1) if 2 * size <= memory else Split(size, max(split.accumulation, 2))
        )
        return sorted({Split(max(size // 2, 1), 1), Split(size, 1), larger})

    def _setting(self, size: int) -> Use | None:
        try:
            return self._answer.setting(size)
        except NoAnswer:  # A rule for the other settings ends below that size.
            return None

    def _setup(self, devices: int, split: Split) -> Setup:
        size = devices * math.prod(split)
        use, steps = self._setting(size), None
        assert use
        if self._needs.is_known:
            steps = max(round(math.exp(self._needs.central([size])[0]) / size), 1)
        return Setup(
            label=self._answer.label,
            devices=devices,
            **split._asdict(),
            **use,
            steps=steps,
            examples=steps and steps * size,
        )

    def _with_times(self, setup: Setup, pace: StepTime) -> Planned:
        assert setup.steps
        rng = np.random.default_rng([setup.devices, self._seed])
        paces = np.append(math.log(pace.seconds), pace.draws(DRAWS, rng))
        times = self._needs.of_one_run(setup.batch_size) - math.log(setup.batch_size) + paces
        hours, tail = setup.steps * pace.seconds / 3600, (1 - CONFIDENCE) / 2
        ends = np.quantile(times[1:] - times[0], [tail, 1 - tail], method="nearest")
        low, high = hours * np.exp(ends.clip(max=10))
        price = self._hardware.price
        timed = dataclasses.replace(
            setup,
            hours=hours,
            hours_interval=(min(float(low), hours), max(float(high), hours)),
            device_hours=hours * setup.devices,
            cost=price and price * hours * setup.devices,
        )
        return Planned(timed, times)

    def _warn(self, kind: str, **values: object) -> None:
        warning = Caveat(kind, values, about="setups")
        self.warnings += [] if warning in self.warnings else [warning]


def _plainness(split: Split) -> tuple[int, ...]:
    """Orders the splits that tie: with little accumulation, round, and then small."""
    return split.accumulation, split.microbatch_size not in _ROUND, split.microbatch_size


def _within(share: int, most: int) -> Split:
    """One device's `share` of a batch, in the fewest equal micro-batches of at most `most`."""
    small = [x for x in range(1, math.isqrt(share) + 1) if share % x == 0]
    microbatch = max(x for x in (*small, *(share // x for x in small)) if x <= most)
    return Split(microbatch, share // microbatch)
