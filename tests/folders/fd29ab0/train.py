import json
import sys

from noise import NOISE

print("started with", sys.argv[1:])
for step in range(10, 5000, 10):
    print(json.dumps({"step": step, "loss": 20 * (1 + NOISE / int(sys.argv[1])) / step}))
