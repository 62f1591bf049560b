import dataclasses

import pytest

import cbs_jax as cbs

RUN = cbs.Statistics(
    steps=100, skipped=0, d=10, batch_size=4, rule="adam", learning_rate=0.1, b1=0.5, b2=0.75,
    eps=0.0, M=9, v_star=0.04, v_star_positive=0.04, v_max=1, breach_share=0, max_sigma2=16, G=3,
    Dist=2, D=0.5, initial_distance=4, vi=1,
)  # fmt: skip


@pytest.mark.parametrize(
    ("change", "words", "c2"),
    [
        ({}, "comes mostly from its term h", 16),
        ({"v_star": 1e-6}, "G²α/√v*", 3200),
        ({"rule": "sgd", "vi": 0.1}, "G²α/2", 0.8),
        ({"v_star": 0}, "v* = 0", 16),
        ({"v_star": 0, "v_star_positive": None}, "C2 and C3 are infinite", None),
        ({"breach_share": 0.5}, "Condition (2) fails", 16),
        ({"rule": None}, "does not cover", None),
        ({"b1": 0.0}, "divides by β1", None),
        ({"max_sigma2": None}, "need sigma2", None),
        ({"learning_rate": None}, "schedule", None),
        ({"vi": -1}, "No positive VI", 16),
    ],
)
def test_what_goes_wrong_is_said_in_words(change, words, c2):
    found = cbs.theory.assess(dataclasses.replace(RUN, **change))
    assert words in " ".join(found.notes)
    assert found.b_star is None
    assert pytest.approx(c2) == found.C2


def test_a_large_epsilon_gives_a_batch_size():
    found = cbs.theory.assess(RUN, epsilon=77)
    assert (found.bound, found.b_star) == pytest.approx((300 / 100 + 16 / 4 + 75, 2 * 16 / 2))
    assert not found.notes


def test_a_foreign_optimizer_can_be_vouched_for():
    found = cbs.theory.assess(dataclasses.replace(RUN, rule=None), rule="sgd", learning_rate=0.2)
    assert pytest.approx(1.6) == found.C2


def test_a_decreasing_rate_gets_the_appendixs_bound():
    means = {"rate": 0.2, "last_rate": 0.1}
    found = cbs.theory.assess(dataclasses.replace(RUN, rule="sgd", learning_rate=None, means=means))
    assert found.bound == pytest.approx(4 / (2 * 100 * 0.1) + 13 * 0.1)
