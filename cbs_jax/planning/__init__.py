"""From answers and step times to what to run. Nothing here needs JAX."""
