"""How good a plan is. `README.md` has the record."""
