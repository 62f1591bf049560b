"""A trainer for the tests to drive. Its loss is 1 after `needed` steps, at its best rate."""

import json
import math
import os
import signal
import subprocess
import sys
import time


def needed(size, rate=None):
    """N is within 20% of its least up to b = 84, for sizes from 4. The best rate is √b / 100."""
    return 20 * (1 + 400 / size) * (1 + math.log2(100 * rate / size**0.5) ** 2 if rate else 1)


def main(size, notes, behaviour="", *_):
    stubborn = "import signal, time; signal.signal(15, signal.SIG_IGN); time.sleep(99)"

    child = ["-c", stubborn if "stubborn" in behaviour else "import time; time.sleep(99)"]
    pids = [os.getpid()]
    if "children" in behaviour:
        pids.append(subprocess.Popen([sys.executable, "-S", *child], start_new_session=True).pid)
    with open(notes, "a") as file:  # noqa: PTH123
        print(json.dumps({"size": int(size), "pids": pids, "argv": sys.argv[3:]}), file=file)
    print("starting {up}")
    bad = behaviour if size == "16" else ""
    for step in range(10, 10**7, 10):
        if step == 30 and "crash" in bad:
            sys.exit("CUDA out of memory")
        if step == 30 and "killed" in bad:
            os.kill(os.getpid(), signal.SIGKILL)
        if step == 30 and "hang" in bad:
            time.sleep(99)
        if "mute" in bad:
            return print("loss 0.3")
        report = {"step": step % 40 if "epochs" in bad else step, "loss": needed(int(size)) / step}
        print("0:", json.dumps(report))
    return None


if __name__ == "__main__":
    main(*sys.argv[1:])
