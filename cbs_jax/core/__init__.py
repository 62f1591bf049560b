"""The types that all the other parts share. Nothing here needs JAX."""
