"""Pure JAX: the problem, one step, the stopping rule, lanes and plans."""
