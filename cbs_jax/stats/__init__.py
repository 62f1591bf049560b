"""Statistics of a training run, as pure functions and as an optax transformation."""
