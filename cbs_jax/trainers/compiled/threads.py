"""Starts a thread that may use JAX."""

import os
import threading
from collections.abc import Callable
from concurrent import futures
from typing import TypeVar

import jax

from cbs_jax.engine.control import unchecked

T = TypeVar("T")
# How long a thread waits for another before it looks for a request to stop.
POLL_SECONDS = 0.2


def cores() -> int:
    """Those that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_thread(
    fun: Callable[[], T], name: str | None = None, *, daemon: bool = False
) -> tuple[threading.Thread, futures.Future[T]]:
    """Starts `fun`, which must trace no user's code: a thread inherits none of JAX's settings."""
    x64 = jax.enable_x64.value
    outcome: futures.Future[T] = futures.Future()

    def run() -> None:
        try:
            with jax.enable_x64(x64), unchecked():
                outcome.set_result(fun())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, name=name, daemon=daemon)
    thread.start()
    return thread, outcome
