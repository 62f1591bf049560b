import numpy as np
import pytest

from cbs_jax.trainers.compiled.preparation import seconds_each


class Clock:
    """Calls that cost `call` seconds, `mapping` more if they take any step, and `step` a step."""

    def __init__(self, step, call, mapping=0.0, delays=()):
        self.costs, self.delays, self.calls = (call, mapping, step), dict(delays), []

    def __call__(self, steps):
        delay = self.delays.get(len(self.calls), 0)
        self.calls.append(np.dot(self.costs, (1, steps > 0, steps)) + delay)
        return self.calls[-1]


@pytest.mark.parametrize(
    ("step", "call", "mapping"),
    [(1e-6, 3e-4, 0), (1e-5, 5e-3, 0), (1e-3, 3e-4, 0), (0.03, 0.005, 0.01), (0.3, 0.01, 0.1)],
)
def test_a_calls_own_cost_hardly_counts_in_the_time_of_a_step(step, call, mapping):
    assert seconds_each(Clock(step, call, mapping)) == pytest.approx(step, rel=0.05)


@pytest.mark.parametrize("delay", [0.02, 0.5, 2])
@pytest.mark.parametrize("slow_call", range(7))
def test_one_interruption_does_not_spoil_the_time_of_a_quick_step(slow_call, delay):
    clock = Clock(1e-4, 5e-4, delays={slow_call: delay})
    assert seconds_each(clock) == pytest.approx(1e-4, rel=0.05)


def test_a_quick_step_is_timed_in_hundredths_of_a_second():
    seconds_each(clock := Clock(1e-4, 5e-4))
    assert sum(clock.calls) < 0.03


def test_a_step_of_several_seconds_is_taken_once():
    assert seconds_each(clock := Clock(5.0, 0.01)) == pytest.approx(5.0)
    assert sum(clock.calls) < 5.1
