"""The setting that an answer leads with, and the words around it."""

import re

import numpy as np
import pytest

import cbs_jax as cbs
from cbs_jax.analysis.reading import practical_size, setting_at
from tests.made_up import answer_of, took

SIZES = [2**power for power in range(3, 11)]


def steps(size):
    """N is least at b = 49, and within 20% of that up to b = 159."""
    return 4000 * (size + 300) / (size - 6)


def fit(**options):
    rows = [
        {"batch_size": b, "steps": steps(b), "learning_rate": 0.25, "seed": seed}
        for b in SIZES
        for seed in range(5)
    ]
    return cbs.fit(rows, **options)


@pytest.mark.parametrize(
    ("limit", "multiple_of", "size"),
    [(103, None, 100), (99, None, 96), (95, None, 64), (1, None, 1), (103, 40, 80), (39, 40, None)],
)
def test_the_size_is_rounded_down_to_a_practical_one(limit, multiple_of, size):
    assert practical_size(limit, lambda size: True, [100], multiple_of) == size


def test_a_round_size_that_is_too_small_to_be_cheap_is_passed_over():
    assert practical_size(95, lambda size: size > 80, [], None) == 95
    assert practical_size(95, lambda size: size > 80, [], 64) is None


def test_the_answer_leads_with_the_setting_and_what_it_buys():
    result = fit()
    (group,) = result.to_dict()["groups"]
    assert group["use"] == {"batch_size": 128, "learning_rate": 0.25, "hyperparameters": {}}
    assert str(result).splitlines()[1] == (
        "  Use batch size 128, with learning rate 0.25; the rate was held at every size, and not "
        "tuned."
    )
    cheapest, words = round(group["b_star"]), group["recommendation"]
    assert f"the cheapest size, b⋆ = {cheapest}" in words
    taken, saved = re.search(r"about ([\d,]+) steps, (\d+)% fewer", words).groups()
    assert int(taken.replace(",", "")) == pytest.approx(steps(128), rel=0.05)
    assert int(saved) / 100 == pytest.approx(1 - steps(128) / steps(cheapest), abs=0.01)
    assert "b_crit" not in str(result)
    assert "b_crit" in result.details()


def test_each_doubling_is_that_of_the_curve():
    (group,) = fit().groups
    ratios = np.array([steps(2 * b) / steps(b) for b in (64, 128, 256, 512)])
    sizes, saved, added, _ = zip(*group.doublings, strict=True)
    assert sizes == (64, 128, 256, 512)
    np.testing.assert_allclose([saved, added], [1 - ratios, 2 * ratios - 1], atol=0.02)


def test_the_size_is_a_multiple_of_the_devices_or_there_is_none():
    assert fit(multiple_of=56).groups[0].use["batch_size"] == 112
    (group,) = fit(multiple_of=256).groups
    assert group.use is None
    assert group.recommendation.startswith("No multiple of 256")
    assert group.recommended == fit().groups[0].recommended


@pytest.mark.parametrize("multiple_of", [0, -8, 2.5, "8", True])
def test_a_bad_multiple_is_refused(multiple_of):
    with pytest.raises(cbs.InputError, match="multiple_of"):
        fit(multiple_of=multiple_of)


def test_the_rate_and_the_other_settings_follow_their_rules_between_sizes():
    def runs(**settings):
        return [
            took(
                b,
                1,
                learning_rate=0.001 * b**0.5,
                hyperparameters={name: rule(b) for name, rule in settings.items()},
            )
            for b in (64, 128)
        ]

    use = setting_at(96, runs(b1=lambda b: 0.9, b2=lambda b: 0.99 ** (b / 64)), "half-life")
    assert use["learning_rate"] == pytest.approx(0.001 * 96**0.5, rel=1e-3)
    assert use["hyperparameters"] == pytest.approx({"b1": 0.9, "b2": 0.99**1.5})
    # The timescale, b / (rate · decay), is the same at every size.
    use = setting_at(96, runs(weight_decay=lambda b: 0.01 * b**0.5), "timescale")
    assert use["hyperparameters"]["weight_decay"] == pytest.approx(0.01 * 96**0.5, rel=1e-3)


def fit_examples(examples, **options):
    """The group for N at doubling sizes from 16. None is a size that diverged."""
    sizes = [16 << doubling for doubling in range(len(examples))]
    runs = [
        took(b, 1000 * n / b) if n else took(b, None, "diverged")
        for b, n in zip(sizes, examples, strict=True)
    ]
    return answer_of(runs, **options)


def test_a_size_at_which_training_breaks_down_does_not_lower_the_sizes_before_it():
    group = fit_examples([100, 100, 101, 104, 900, 4000])
    assert 128 <= group.use["batch_size"] <= group.recommended.value < 256


def test_sizes_that_were_all_measured_as_plainly_cheap_are_within_the_limit():
    group = fit_examples([100, None, None, 100, 110, 200])
    assert group.use["batch_size"] == 256
    assert group.curves.extra(256) == pytest.approx(0.1, abs=0.06)


def test_no_size_is_used_at_or_next_to_one_that_failed():
    for failed in 400, None:
        group = fit_examples([100, 100, 102, failed, 112, 160, 260])
        assert not 64 < group.use["batch_size"] < 256
    assert "far higher at b = 128" in " ".join(fit_examples([100, 100, 102, 400, 112, 160]).caveats)


def test_a_rate_between_two_tuned_sizes_is_called_a_guess():
    rows = [
        {"batch_size": b, "steps": steps(b) * slower, "learning_rate": rate * b**0.5}
        for b in SIZES
        for rate, slower in ((0.01, 2), (0.02, 1), (0.04, 2))
    ]
    assert ["is a guess" in str(cbs.fit(rows, multiple_of=x)) for x in (56, 64)] == [True, False]
