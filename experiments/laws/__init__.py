"""Measures how well `extrapolate` and `ladder` predict."""
