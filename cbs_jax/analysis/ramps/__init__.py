"""Ramps of batch sizes: which to try, and what one saves against a constant size."""
