"""What the default scan's runs would cost in any program that uses JAX, Flax and optax.

Its arguments are the examples that the runs trained on, and those that they evaluated.
"""

import importlib
import json
import sys
import time

PIXELS, HIDDEN, CLASSES = 784, 64, 10
FORWARD = 2 * (PIXELS + CLASSES) * HIDDEN
# The gradients of both layers' weights, and of the second layer's inputs.
BACKWARD = FORWARD + 2 * HIDDEN * CLASSES


def main() -> None:
    trained, evaluated = map(float, sys.argv[1:])
    started = time.perf_counter()
    for library in "jax", "flax.linen", "optax":
        importlib.import_module(library)
    importing = time.perf_counter() - started

    from experiments.benchmark.workloads import matrix_product_rate

    operations = trained * (FORWARD + BACKWARD) + evaluated * FORWARD
    print(json.dumps({"Importing": importing, "Training": operations / matrix_product_rate()}))


if __name__ == "__main__":
    main()
