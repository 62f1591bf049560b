import pytest

from cbs_jax.trainers.compiled.preparation import enough_steps


@pytest.mark.parametrize(("step", "call"), [(1e-5, 3e-4), (1e-3, 3e-4), (0.03, 0.01), (0.3, 0.1)])
def test_a_timed_call_grows_until_the_calls_own_cost_is_negligible(step, call):
    steps = 1
    while steps != (steps := enough_steps(steps, call + steps * step)):
        pass
    assert call / (steps * step) < 0.05
    assert steps * step < 3


def test_a_step_of_several_seconds_is_timed_alone():
    assert enough_steps(1, 5.0) == 1
