import jax.numpy as jnp
import numpy as np
import pytest

import cbs_jax as cbs
from cbs_jax.core.option_types import split_list
from cbs_jax.optim import catalog


def rates(steps, batch_size=10, name="sgd", **options):
    """The step lengths under a gradient of 1."""
    optimizer = catalog.named_factory(name, **options)(1.0, batch_size, steps)
    state, lengths = optimizer.init(jnp.zeros(())), []
    for _ in range(steps):
        update, state = optimizer.update(jnp.ones(()), state)
        lengths.append(-float(update))
    return lengths


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"schedule": "inverse-sqrt"}, [1, 2**-0.5, 3**-0.5, 0.5]),
        ({"schedule": "step-decay", "stages": 2, "gamma": 0.1}, [1, 1, 0.1, 0.1]),
        ({"schedule": "cosine"}, [1, 0.75, 0.25]),
        ({"warmup_examples": 25}, [0.4, 0.8, 1, 1]),
        ({"warmup_examples": 25, "batch_size": 5}, [0.2, 0.4, 0.6, 0.8, 1, 1]),
        ({"name": "heavy-ball", "b1": 0.5}, [1, 1.5, 1.75]),
    ],
)
def test_step_lengths(options, expected):
    np.testing.assert_allclose(rates(len(expected), **options), expected, rtol=1e-6)


def test_step_decay_stops_at_its_floor():
    schedule = cbs.step_decay_schedule(1.0, stage_steps=2, gamma=0.5, floor=0.2)
    np.testing.assert_allclose(schedule(jnp.arange(8)), [1, 1, 0.5, 0.5, 0.25, 0.25, 0.2, 0.2])


def test_parses_settings():
    first, second = split_list("sgd, optax:adamw(nesterov=true, lr=[1e-3, 0.01])")
    assert catalog.parse(first) == ("sgd", {})
    assert catalog.parse(second) == ("optax:adamw", {"nesterov": True, "lr": [1e-3, 0.01]})


def test_an_optimizer_with_a_rate_of_its_own_keeps_it():
    names = "prodigy", "dog", "dadapt_adamw", "polyak_sgd", "adadelta", "momo_adam", "adamw"
    assert [catalog.default_rate(f"optax:{name}") for name in names] == [1] * 5 + [0.01, 0.001]
