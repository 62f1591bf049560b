"""The measurements behind `docs/extrapolate.md`."""
