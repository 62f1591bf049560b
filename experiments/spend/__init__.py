"""What a ladder gives for a share of the run that it advises. `README.md` has the record."""
