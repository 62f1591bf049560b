"""From sweeps at small scales to the batch size at a large one."""
