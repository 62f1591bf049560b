"""How the command ends when a scan is cut short."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from typing import NoReturn

from cbs_jax import redaction
from cbs_jax.errors import HostLost
from cbs_jax.study.signals import SIGNALS
from cbs_jax.trainers import COMPILER


def how_to_resume() -> str:
    # An installed command runs by its own name; a script or a module needs its interpreter.
    command = sys.orig_argv if sys.argv[0].endswith(".py") else sys.argv
    return f"To resume, repeat the command: {redaction.shown(command)}"


@contextlib.contextmanager
def leaving_promptly() -> Iterator[None]:
    """After a signal or a lost host, exits without waiting for a compiler or for other hosts."""
    earlier = set(threading.enumerate())
    try:
        yield
    except KeyboardInterrupt:
        _leave(128 + signal.SIGINT, f"Interrupted. {how_to_resume()}")
    except SystemExit as request:
        if not (isinstance(request.code, int) and request.code - 128 in SIGNALS):
            raise
        _leave(request.code, f"Terminated. {how_to_resume()}")
    except HostLost as error:
        _leave(1, f"error: {error}")
    if any(thread.name == COMPILER for thread in set(threading.enumerate()) - earlier):
        _leave(0, "The time ran out while compiling; without a longer limit, it will again.")


def _leave(code: int, message: str) -> NoReturn:
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    print(message, file=sys.stderr, flush=True)
    os._exit(code)
