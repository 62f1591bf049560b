"""What to run: a module for each kind of study, and the one driver that serves them all."""
