"""The trainer that drives a user's own function or command. Nothing here needs JAX."""
