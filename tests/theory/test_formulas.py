import dataclasses
import math

import numpy as np
import pytest
from scipy import optimize

import cbs_jax as cbs
from cbs_jax import theory

INPUTS = theory.Inputs(sigma2=16, G=3, M=9, v_star=0.04, Dist=2, D=0.5, d=10, initial_distance=4)
# With β1 = 1/2: h = 2 · (3 + 2·5·(2 + 1)).
H, BETAS = 66, {"b1": 0.5, "b2": 0.75}
P1, P2, MOMENT = 10 * 0.5 * 3 / (2 * 0.5 * 0.5), 1 / (2 * 0.2 * 0.25), 16 / 4 + 9


@pytest.mark.parametrize(
    ("rule", "eps", "expected"),
    [
        ("sgd", 0, (80, 0.8, 0.45)),
        ("momentum", 0, (160, 1.6, 0.9 + H)),
        ("adam", 0, (300, 16, 9 + H)),
        ("amsgrad", 0, (150, 8, 4.5 + H)),
        ("adam", 0.2, (310, 8, 4.5 + H)),
        ("amsgrad", 0.2, (160, 4, 2.25 + H)),
    ],
)
def test_constants_worked_by_hand(rule, eps, expected):
    found = theory.constants(rule, INPUTS, learning_rate=0.1, eps=eps, **BETAS)
    assert dataclasses.astuple(found) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("n", "d", "expected"),
    [
        (50_000, 1.1e7, 1675.06),
        (60_000, 1.0e7, 2108.19),
        (60_000, 7.7e6, 2402.50),
        (50_000, 2.0e7, 1242.26),
    ],
)
def test_equation_11_on_the_papers_workloads(n, d, expected):
    found = theory.b_star_estimate(sigma2=1e-2, n=n, d=d, learning_rate=1e-3, epsilon=1e-3)
    assert found == pytest.approx(expected, abs=0.005)


@pytest.mark.parametrize("seed", range(25))
def test_steps_are_convex_and_decreasing_and_b_star_minimises_sfo(seed):
    rng = np.random.default_rng(seed)
    c = theory.Constants(*np.exp(rng.normal(size=3) * 2))
    epsilon, machines = c.C3 * (1 + rng.exponential()), int(rng.integers(1, 9))
    pole = c.C2 / (epsilon - c.C3) / machines
    sizes = pole * np.linspace(1.05, 30, 200)
    steps = np.array([c.steps(b, epsilon, machines=machines) for b in sizes])
    assert (np.diff(steps) < 0).all()
    assert (np.diff(steps, 2) > 0).all()
    assert c.bound(steps[7], sizes[7], machines=machines) == pytest.approx(epsilon)
    least = optimize.minimize_scalar(
        lambda x: c.sfo(x * pole, epsilon, machines=machines), bounds=(1.01, 30), method="bounded"
    )
    assert c.b_star(epsilon, machines=machines) == pytest.approx(least.x * pole, rel=1e-4)
    assert c.least_sfo(epsilon, machines=machines) == pytest.approx(least.fun)
    assert c.b_star_floor(epsilon) < c.b_star(epsilon)
    assert c.steps(0.99 * pole, epsilon, machines=machines) is None
    assert c.b_star(c.C3) is c.least_sfo(c.C3) is None


def test_the_appendix_worked_by_hand():
    options = {"batch_size": 4, **BETAS}
    kept = 0.5, math.sqrt(1 - 0.75**2)
    assert theory.adam_bound(INPUTS, learning_rate=0.1, steps=2, **options) == pytest.approx(
        P1 / 0.2 + P2 * MOMENT * 0.1 * sum(kept) / 2 + H
    )
    assert theory.adam_decreasing_bound(INPUTS, rates=[0.5], eps=0.2, **options) == pytest.approx(
        31 / 0.5 + MOMENT * 0.5 * 2 * 0.5 / (0.2 + 0.5 * 0.2) + H
    )
    assert theory.adam_inverse_sqrt_bound(INPUTS, steps=25, **options) == pytest.approx(
        (P1 + 2 * P2 * 9) / 5 + 2 * P2 * 16 / (4 * 5) + H
    )
    assert theory.adam_step_decay_bound(
        INPUTS, learning_rate=0.4, gamma=0.5, stages=3, stage_steps=10, **options
    ) == pytest.approx(P1 / (0.1 * 30) + P2 * 0.4 * MOMENT / 1.5 + H)
    assert theory.sgd_decreasing_bound(INPUTS, rates=[0.3, 0.1], batch_size=4) == pytest.approx(
        4 / 0.4 + MOMENT * 0.1
    )
    lower = theory.sgd_lower_bound(progress=6, variance=8, learning_rate=0.5)
    assert (lower.steps(4, 1), lower.b_star(1), lower.least_sfo(1)) == (12, 4, 48)


def test_each_closed_form_is_above_the_sum_that_it_bounds():
    def general(rates):
        return theory.adam_decreasing_bound(INPUTS, rates=rates, batch_size=4)

    k, options = np.arange(60), {"learning_rate": 0.3, "batch_size": 4}
    assert general([0.3] * 60) < theory.constants("adam", INPUTS, learning_rate=0.3).bound(60, 4)
    assert general(0.3 / np.sqrt(k + 1)) < theory.adam_inverse_sqrt_bound(
        INPUTS, steps=60, **options
    )
    assert general(0.3 * 0.5 ** (k // 20)) < theory.adam_step_decay_bound(
        INPUTS, gamma=0.5, stages=3, stage_steps=20, **options
    )


def test_a_zero_floor_gives_infinity_and_no_batch_size():
    found = theory.constants("adam", dataclasses.replace(INPUTS, v_star=0, G=0), learning_rate=0.1)
    assert (found.C2, found.C3, found.b_star(1e9)) == (math.inf, math.inf, None)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: theory.constants("adam", theory.Inputs(sigma2=1, G=1), learning_rate=1), "Dist"),
        (lambda: theory.constants("momentum", INPUTS, learning_rate=1, b1=0), "b1"),
        (lambda: theory.sgd_decreasing_bound(INPUTS, rates=[1, 2], batch_size=1), "never rise"),
        (lambda: theory.Constants(1, 1, 1).b_star(math.nan), "epsilon"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(cbs.InputError, match=message):
        call()
