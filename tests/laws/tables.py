"""Tables of sweeps whose answers have closed forms."""

import itertools

import numpy as np

SIZES = [2**power for power in range(2, 12)]


def critical(examples):
    return examples**0.5


def steps_table(scales=((1e6, 1e4), (4e6, 4e4), (1.6e7, 1.6e5)), noise=0.0, seed=0):
    """McCandlish's form, where the least examples are D and b_crit is √D."""
    rng = np.random.default_rng(seed)
    return [
        {
            "parameters": n,
            "target": 1 / d,
            "batch_size": b,
            "steps": d / b * (1 + b / critical(d)) * np.exp(rng.normal(0, noise)),
        }
        for (n, d), b in itertools.product(scales, [1, 2, *SIZES])
    ]


def theorem_loss(n, d, b):
    """The shape of Theorem 3.1, which is least at b = √D / 10."""
    return 1.5 + 20 / n**0.3 + 2 * (b / d) ** 0.5 + 0.2 / b**0.5


def loss_table(models=(1e6, 4e6), budgets=(1e5, 4e5, 1.6e6), noise=0.0, seed=0, scales=None):
    rng = np.random.default_rng(seed)
    return [
        {
            "parameters": n,
            "examples": d,
            "batch_size": b,
            "final_loss": theorem_loss(n, d, b) + rng.normal(0, noise),
        }
        for (n, d), b in itertools.product(scales or itertools.product(models, budgets), SIZES)
    ]


def true_limit(d, factor=1.2):
    """The larger root of 2 √(b/D) + 0.2/√b = the least loss on D / factor."""
    least = 2 * (0.4 * (factor / d) ** 0.5) ** 0.5
    return max(np.roots([2 / d**0.5, -least, 0.2])) ** 2


def best_rate(n, d, b):
    return 1e-3 * (n / 1e6) ** -0.5 * (d / 1e5) ** 0.1 * (b / 64) ** 0.4


def with_rates(rows, rates=tuple(1e-3 * 2.0**x for x in range(-5, 6))):
    """Each run at several rates. Those far above the best go wrong."""

    def run(row, rate):
        off = np.log(rate / best_rate(row["parameters"], row["examples"], row["batch_size"]))
        loss = row["final_loss"] + 0.002 * off**2
        return row | {"learning_rate": rate, "final_loss": 7.0 if off > 2 else loss}

    return [run(row, rate) for row in rows for rate in rates]
