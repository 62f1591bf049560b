"""Update rules, the optax transformations built from them, and schedules."""
