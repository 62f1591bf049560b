"""The host side: lay out a scan's runs, drive them, and keep their folder."""

# The name of the thread that compiles. A scan that is stopped early leaves it behind.
COMPILER = "cbs_jax compiler"
