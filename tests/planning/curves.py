"""Runs and timings whose best set-up has a closed form."""

import numpy as np

SIZES = [2**power for power in range(3, 13)]
LEAST_EXAMPLES, LEAST_STEPS = 1e6, 2000
FIXED, PER_EXAMPLE = 0.2, 0.01


def steps_at(size):
    return LEAST_STEPS + LEAST_EXAMPLES / size


def hours_at(size, devices):
    return steps_at(size) * (FIXED + PER_EXAMPLE * size / devices) / 3600


def fastest_size(devices):
    """Where the derivative of `hours_at` is 0."""
    return (LEAST_EXAMPLES * FIXED * devices / (LEAST_STEPS * PER_EXAMPLE)) ** 0.5


def runs(name="adam", steps=steps_at, noise=0.02, seeds=2, rng=None):
    rng = rng or np.random.default_rng(0)
    return [
        {
            "optimizer": name,
            "batch_size": size,
            "seed": seed,
            "learning_rate": 1e-4 * size**0.5,
            "steps": round(steps(size) * np.exp(noise * rng.normal())),
        }
        for size in SIZES
        for seed in range(seeds)
    ]


def timings(counts=(1, 8, 64), microbatches=(4, 32, 256)):
    return [
        {
            "devices": devices,
            "microbatch_size": size,
            "seconds_per_step": FIXED + PER_EXAMPLE * size,
            "seconds_in_sync": FIXED,
        }
        for devices in counts
        for size in microbatches
    ]
