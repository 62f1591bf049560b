"""Turns Ctrl-C and SIGTERM into a request to save and stop."""

import contextlib
import signal
import threading
from collections.abc import Iterator

SIGNALS = signal.SIGINT, signal.SIGTERM


@contextlib.contextmanager
def deferring(stop: threading.Event) -> Iterator[None]:
    """Sets `stop` on a signal, which takes effect after the block. A second one does not wait."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    caught: list[int] = []

    def handle(number: int, _: object) -> None:
        caught.append(number)
        stop.set()
        if len(caught) > 1:
            raise KeyboardInterrupt

    before = {number: signal.signal(number, handle) for number in SIGNALS}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler if handler is not None else signal.SIG_DFL)
    if caught:
        if callable(handler := before[signal.Signals(caught[0])]):
            handler(caught[0], None)
        else:
            raise KeyboardInterrupt if caught[0] == signal.SIGINT else SystemExit(128 + caught[0])
