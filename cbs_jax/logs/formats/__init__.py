"""A module for each tool, whose `read` turns its files into a `Log` for each run."""
