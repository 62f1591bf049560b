"""A trainer for the tests to queue. Its best rate is √b / 100, and b⋆ grows with the data."""

import json
import math
import random
import sys


def needed(size, rate):
    """N is within 20% of its least up to b = 159, at the best rate."""
    mistuned = 1 + 0.2 * math.log2(100 * rate / size**0.5) ** 2
    return 40 * (size + 300) / (size - 6) * mistuned if size > 6 else math.inf


def reports(size, rate, seed, steps, width=None):
    luck = math.exp(random.Random(f"{size} {rate} {seed} {steps}").gauss(0, 0.02))
    for step in sorted({math.ceil(steps * 0.97**power) for power in range(300)}):
        if width is None:
            yield {
                "step": step,
                "loss": 0.5 + 0.5 * min(luck * needed(size, rate) / step, 1e6) ** 0.5,
            }
        else:  # The shape of Theorem 3.1, which is least at b = √examples / 10.
            loss = 1 + 2 / width**0.5 + 2 / step**0.5 + 0.2 / size**0.5
            counts = {"examples": step * size, "tokens": 8 * step * size}
            yield {"step": step, "loss": loss, "parameters": 100 * width**2, **counts}


def output(size, rate, seed, steps, width=None):
    numbers = int(size), float(rate), int(seed), int(steps), width and int(width)
    return "starting\n" + "".join(f"{json.dumps(report)}\n" for report in reports(*numbers))


if __name__ == "__main__":
    print(output(*sys.argv[1:]), end="")
