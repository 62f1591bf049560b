"""Pure JAX: a run's state, one step, the stopping rule, noise samples and the CPU's rewrites."""
