"""Callbacks for a user's trainer. They need no other package than its framework."""
