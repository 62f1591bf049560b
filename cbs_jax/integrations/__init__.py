"""Callbacks for a user's trainer. They import only their framework and the standard library."""
