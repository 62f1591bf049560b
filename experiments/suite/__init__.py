"""Scores `search` and `estimate` against full scans. Run it with `python -m experiments.suite`."""
