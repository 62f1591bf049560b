"""Finds ramps on small workloads, and sets them beside published rules."""
